//! Graphs on the CPU: each node runs in the pool once its predecessors have.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};

use smallvec::SmallVec;

use super::Cpu;
use super::hostile::Dice;
use crate::backend::{NewMemory, Node, Operation};
use crate::base::error::Outcome;

pub(crate) struct Graph {
    vertices: Vec<Vertex>,
    /// The addresses of each temporary, which is unset at the start of its life in each replay.
    temporaries: Vec<Range<usize>>,
}

struct Vertex {
    operation: Operation,
    addresses: SmallVec<[usize; 6]>,
    predecessors: usize,
    successors: Vec<usize>,
    /// The places of the temporaries that it uses.
    temporaries: Vec<usize>,
}

impl Graph {
    pub fn new(nodes: &[Node]) -> Self {
        let mut vertices: Vec<Vertex> = Vec::with_capacity(nodes.len());
        let (mut temporaries, mut places) = (Vec::new(), HashMap::new());
        for (index, node) in nodes.iter().enumerate() {
            let place = |(number, range): &(usize, Range<usize>)| {
                *places.entry(*number).or_insert_with(|| {
                    temporaries.push(range.clone());
                    temporaries.len() - 1
                })
            };
            node.predecessors.iter().for_each(|&before| vertices[before].successors.push(index));
            vertices.push(Vertex {
                operation: node.operation.clone(),
                addresses: node.addresses.clone(),
                predecessors: node.predecessors.len(),
                successors: Vec::new(),
                temporaries: node.temporaries.iter().map(place).collect(),
            });
        }
        Self { vertices, temporaries }
    }

    /// Runs all the nodes: at once where the edges allow, or one at a time if there are `dice`.
    ///
    /// # Safety
    /// The queue contract, for all the graph's work, and what the replay must follow has finished.
    pub(super) unsafe fn run(&self, cpu: &Cpu, dice: Option<Dice>) -> Outcome {
        let vertices = &self.vertices;
        let waiting = vertices.iter().map(|vertex| AtomicUsize::new(vertex.predecessors)).collect();
        let new = |range: &Range<usize>| (NewMemory::at(range.start), range.end);
        let temporaries = self.temporaries.iter().map(new).collect();
        let run = &Run { cpu, vertices, waiting, temporaries };
        let roots = (0..vertices.len()).filter(|&index| vertices[index].predecessors == 0);
        match dice {
            Some(dice) => run.shuffled(roots.collect(), dice),
            None => cpu.pool.for_kernels()?.scope(|scope| {
                roots.for_each(|root| scope.spawn(move |scope| run.chain_from(root, scope)));
            }),
        }
        cpu.fault.check()
    }
}

/// One replay, whose caller has kept the promise of [`Graph::run`].
struct Run<'a> {
    cpu: &'a Cpu,
    vertices: &'a [Vertex],
    /// For each vertex, how many of its predecessors have not finished.
    waiting: Vec<AtomicUsize>,
    /// Each temporary, with the address at which it ends.
    temporaries: Vec<(NewMemory, usize)>,
}

impl Run<'_> {
    /// Runs a vertex whose predecessors have finished, and reports each vertex that is then ready.
    fn step(&self, index: usize, mut ready: impl FnMut(usize)) {
        let vertex = &self.vertices[index];
        if let Some(marks) = &self.cpu.pages.marks {
            // Each user of a temporary follows all the earlier users of its place.
            let temporaries = vertex.temporaries.iter().map(|&place| &self.temporaries[place]);
            temporaries.for_each(|(memory, end)| memory.mark_to(*end, marks));
        }
        // SAFETY: the edges order every two nodes that conflict, and the replay's turn has come.
        if let Err(cause) = unsafe { self.cpu.execute(&vertex.operation, &vertex.addresses) } {
            self.cpu.fault.set(cause);
            return;
        }
        for &successor in &vertex.successors {
            // The last predecessor to finish acquires what the others wrote.
            if self.waiting[successor].fetch_sub(1, Ordering::AcqRel) == 1 {
                ready(successor);
            }
        }
    }

    /// Follows one chain on this thread, and hands each branch to the pool.
    fn chain_from<'s>(&'s self, start: usize, scope: &rayon::Scope<'s>) {
        let mut next = Some(start);
        while let Some(index) = next.take() {
            self.step(index, |ready| match next {
                None => next = Some(ready),
                Some(_) => scope.spawn(move |scope| self.chain_from(ready, scope)),
            });
        }
    }

    /// Runs the vertices in some order that the edges allow, most often far from the written one.
    fn shuffled(&self, mut ready: Vec<usize>, mut dice: Dice) {
        while !ready.is_empty() {
            let index = ready.swap_remove(dice.below(ready.len()));
            self.step(index, |next| ready.push(next));
        }
    }
}
