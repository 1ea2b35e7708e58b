//! Finds the loads that NVIDIA's assembler may move above a kernel's wait for the kernel before it.

use crate::ir::{FlowGraph, Op, Program};
use crate::module::Place;

/// The non-coherent loads that can run after `griddepcontrol.wait`.
pub fn find(program: &Program) -> Vec<Place> {
    let code = || program.code.iter().enumerate();
    let mut starts: Vec<_> =
        code().filter(|(_, one)| matches!(one.op, Op::WaitForGrids)).map(|(at, _)| at).collect();
    // The graph does not follow calls. So a function may run after any wait, and may hold one itself.
    if let Some(&last) = starts.last() {
        let skipped = usize::from(program.functions[0].code.contains(&last));
        starts.extend(program.functions[skipped..].iter().map(|function| function.code.start));
    }
    let is_after = FlowGraph::new(program).reachable(starts);
    let is_early = |op: &Op| matches!(op, Op::Load(access) if access.is_non_coherent);
    code()
        .filter(|&(at, one)| is_after[at] && is_early(&one.op))
        .map(|(_, one)| one.place)
        .collect()
}
