//! Finds the parameters that a kernel provably writes through.
//!
//! A value is *based on* a parameter if, on every path, it is that parameter plus terms that have nothing to do
//! with it. A store to such an address writes the parameter's array, or else is out of bounds. Whatever is in
//! doubt, such as an address that went through memory or an opaque instruction, is based on nothing.

use super::MOST_PASSES;
use super::origins::{Origins, Traced};
use crate::ir::{FlowGraph, Instruction, Op, Program, Pure, Register};
use crate::module::Place;
use crate::types::Space;

/// Each such parameter, with its first store.
pub fn parameters(program: &Program) -> Vec<(usize, Place)> {
    let traced = Traced::new(program);
    // A register starts as based on everything, and each write of it takes away what does not hold.
    let mut bases = vec![0; program.registers];
    let outputs = program.code.iter().flat_map(|instruction| instruction.outputs());
    outputs.for_each(|output| bases[output.index()] = !0u64);
    let mut narrow = |_| {
        let mut has_changed = false;
        for instruction in &program.code {
            let kept = given_by(instruction, program, &traced, &bases);
            for output in instruction.outputs() {
                has_changed |= bases[output.index()] & !kept != 0;
                bases[output.index()] &= kept;
            }
        }
        has_changed
    };
    if (0..MOST_PASSES).all(&mut narrow) {
        return Vec::new();
    }

    let (mut found, mut known) = (Vec::new(), Origins::UNKNOWN.0);
    let is_reached = FlowGraph::new(program).reachable([0]);
    for (instruction, _) in program.code.iter().zip(is_reached).filter(|one| one.1) {
        if let Some((access, true)) = instruction.op.access()
            && matches!(access.space, None | Some(Space::Global))
            && let address @ Register { is_constant: false, .. } = instruction.inputs()[0]
        {
            let new = bases[address.index()] & traced.of(address).0 & !known;
            known |= new;
            found.extend((0..63).filter(|bit| new >> bit & 1 == 1).map(|n| (n, instruction.place)));
        }
    }
    found
}

fn given_by(instruction: &Instruction, program: &Program, traced: &Traced, bases: &[u64]) -> u64 {
    let inputs = instruction.inputs();
    let base = |place: usize| match inputs[place] {
        Register { is_constant: false, is_wide: true, number } => bases[number as usize],
        _ => 0,
    };
    let apart_from = |place: usize| !traced.of(inputs[place]).0;
    match instruction.op {
        Op::Parameter { index, slot, .. } if program.parameters[index].bytes == slot.bytes => {
            Origins::parameter(index).0
        }
        Op::Pure(Pure::Copy) => base(0),
        Op::Pure(Pure::Select) => base(0) & base(1),
        Op::Pure(Pure::Add) => base(0) & apart_from(1) | base(1) & apart_from(0),
        Op::Pure(Pure::Sub) => base(0) & apart_from(1),
        Op::Pure(Pure::MulAdd) => base(2) & apart_from(0) & apart_from(1),
        // Clearing low bits aligns an address.
        Op::Pure(Pure::And) if program.constant(inputs[1]).is_some_and(|mask| !mask < 256) => {
            base(0)
        }
        _ => 0,
    }
}
