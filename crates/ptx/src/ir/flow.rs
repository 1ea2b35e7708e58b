//! The control-flow graph. A call counts as an ordinary instruction, so no edge leaves a function.

use std::ops::Range;

use smallvec::SmallVec;

use super::{Op, Program};

pub struct FlowGraph {
    /// The instructions of each basic block, in the order of the code.
    pub blocks: Vec<Range<usize>>,
    pub successors: Vec<SmallVec<[u32; 2]>>,
    pub predecessors: Vec<SmallVec<[u32; 2]>>,
}

impl FlowGraph {
    pub fn new(program: &Program) -> Self {
        let code = &program.code;
        let mut starts = vec![0, code.len()];
        for (at, instruction) in code.iter().enumerate() {
            match &instruction.op {
                Op::Branch(targets) => starts.extend(targets.iter().copied().chain([at + 1])),
                Op::Return | Op::Exit => starts.push(at + 1),
                _ => {}
            }
        }
        starts.sort_unstable();
        starts.dedup();
        let blocks: Vec<_> = starts.windows(2).map(|pair| pair[0]..pair[1]).collect();
        let edges = vec![SmallVec::new(); blocks.len()];
        let mut graph = Self { blocks, successors: edges.clone(), predecessors: edges };
        for from in 0..graph.blocks.len() {
            let end = graph.blocks[from].end;
            let (targets, leaves) = match &code[end - 1].op {
                Op::Branch(targets) => (&targets[..], true),
                op => (&[][..], matches!(op, Op::Return | Op::Exit)),
            };
            let falls_through = !leaves || code[end - 1].guard.is_some();
            for target in targets.iter().copied().chain(falls_through.then_some(end)) {
                let to = graph.block_of(target);
                graph.successors[from].push(to as u32);
                graph.predecessors[to].push(from as u32);
            }
        }
        graph
    }

    pub fn block_of(&self, instruction: usize) -> usize {
        self.blocks.partition_point(|block| block.end <= instruction)
    }

    /// For each instruction, whether control can get there from any of `starts`.
    pub fn reachable(&self, starts: impl IntoIterator<Item = usize>) -> Vec<bool> {
        let mut is_reached = vec![false; self.blocks.last().map_or(0, |last| last.end)];
        let mut pending: Vec<_> = starts.into_iter().collect();
        while let Some(start) = pending.pop() {
            if !is_reached[start] {
                let block = self.block_of(start);
                is_reached[start..self.blocks[block].end].fill(true);
                let next = self.successors[block].iter();
                pending.extend(next.map(|&next| self.blocks[next as usize].start));
            }
        }
        is_reached
    }
}
