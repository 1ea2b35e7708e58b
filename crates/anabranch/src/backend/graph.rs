//! Turning operations into graphs.

use std::ops::Range;

use smallvec::SmallVec;

use super::{Backend, Either, Operation, Queue, cpu, cuda};
use crate::base::error::{Outcome, unsupported};

/// One operation of a graph.
#[derive(Clone)]
pub(crate) struct Node<'a> {
    pub operation: &'a Operation,
    /// The addresses of its operands.
    pub addresses: SmallVec<[usize; 6]>,
    /// The places of the earlier nodes that it must follow.
    pub predecessors: &'a [usize],
    /// The number and the addresses of each temporary that it uses, if the device follows unset values.
    pub temporaries: Vec<(usize, Range<usize>)>,
}

/// A graph that is ready to run.
pub(crate) struct Executable(pub(super) Either<cpu::Graph, cuda::Graph>, pub(super) Contents);

/// Whether the [`Operation`] methods of these names hold for any of a graph's nodes.
pub(super) struct Contents {
    pub may_block: bool,
    pub runs_host_function: bool,
}

/// The work that foreign code enqueued in a capture.
pub(crate) struct Captured(pub(super) cuda::Template);

impl Backend {
    /// Makes a graph of `nodes`. Nothing runs.
    pub fn build(&self, nodes: &[Node]) -> Outcome<Executable> {
        let contents = Contents {
            may_block: nodes.iter().any(|node| node.operation.may_block()),
            runs_host_function: nodes.iter().any(|node| node.operation.runs_host_function()),
        };
        let graph = match &self.device {
            Either::Cpu(_) => Either::Cpu(cpu::Graph::new(nodes)),
            Either::Cuda(gpu) => {
                gpu.avoid_waiting();
                Either::Cuda(cuda::Graph::build(gpu.context(), nodes)?)
            }
        };
        Ok(Executable(graph, contents))
    }

    /// Lends `code` a queue, and keeps what it enqueues there instead of running it. It must not panic.
    pub fn capture(&self, code: impl FnOnce(&Queue) -> Outcome) -> Outcome<Captured> {
        let Either::Cuda(gpu) = &self.device else {
            return Err(unsupported("the CPU cannot capture foreign code; use a host function"));
        };
        gpu.context().record(gpu.context().place_for_capture(), code).map(Captured)
    }
}
