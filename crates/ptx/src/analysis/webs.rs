//! Gives each value that a register holds in turn a register of its own.
//!
//! A *web* is a set of writes of one register, with the reads that they reach. Two writes are in one web if
//! they reach the same read. Once each web has its own register, an analysis can describe a register by one
//! fact and still tell apart, say, the two arrays whose addresses it holds one after the other.

use std::collections::HashMap;

use crate::ir::{FlowGraph, Program};

/// Past so many pairs of a block and a register that is live in it, the registers stay as they are.
const MOST_LIVE: usize = 1 << 21;

/// Disjoint sets of writes, and of the values that registers have at the starts of blocks.
#[derive(Default)]
struct Sets(Vec<u32>);

impl Sets {
    fn add(&mut self) -> u32 {
        self.0.push(self.0.len() as u32);
        self.0.len() as u32 - 1
    }

    fn find(&mut self, mut member: u32) -> u32 {
        while self.0[member as usize] != member {
            self.0[member as usize] = self.0[self.0[member as usize] as usize];
            member = self.0[member as usize];
        }
        member
    }

    fn merge(&mut self, one: u32, other: u32) {
        let (one, other) = (self.find(one), self.find(other));
        self.0[one.max(other) as usize] = one.min(other);
    }
}

pub fn split(program: &mut Program) {
    let graph = FlowGraph::new(program);
    let mut writes = vec![0u8; program.registers];
    for output in program.code.iter().flat_map(|instruction| instruction.outputs()) {
        writes[output.index()] = writes[output.index()].saturating_add(1);
    }

    // For a block and a register: its value at the block's end. `incoming` has those at the starts.
    let (mut sets, mut outgoing, mut incoming) = (Sets::default(), HashMap::new(), Vec::new());
    let mut mentions = Vec::new();
    for (block, range) in (0u32..).zip(&graph.blocks) {
        for instruction in &mut program.code[range.clone()] {
            let is_guarded = instruction.guard.is_some();
            let shared = instruction.variables().filter(|(one, _)| writes[one.index()] > 1);
            for (register, is_output) in shared {
                let key = (block, register.number);
                // A write with a guard leaves the old value in some lanes, so it joins that value's web.
                if is_output && !is_guarded {
                    outgoing.insert(key, sets.add());
                }
                mentions.push(*outgoing.entry(key).or_insert_with(|| {
                    incoming.push((key, sets.add()));
                    incoming[incoming.len() - 1].1
                }));
            }
        }
    }
    while let Some(((block, register), value)) = incoming.pop() {
        if outgoing.len() > MOST_LIVE {
            return;
        }
        for &before in &graph.predecessors[block as usize] {
            let earlier = *outgoing.entry((before, register)).or_insert_with(|| {
                incoming.push(((before, register), sets.add()));
                incoming[incoming.len() - 1].1
            });
            sets.merge(value, earlier);
        }
    }

    let (mut numbers, count) = (HashMap::new(), &mut program.registers);
    let all = program.code.iter_mut().flat_map(|instruction| instruction.variables());
    for ((register, _), mention) in all.filter(|(one, _)| writes[one.index()] > 1).zip(mentions) {
        register.number = *numbers.entry(sets.find(mention)).or_insert_with(|| {
            *count += 1;
            *count as u32 - 1
        });
    }
}
