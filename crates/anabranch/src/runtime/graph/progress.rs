//! Tells which node of a graph was running when the device failed, for
//! [`debug_sync`](crate::Config::debug_sync).
//!
//! The nodes run one at a time, with a host function between each two. None is called after a fault.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::backend::{Backend, Executable, Node, Operation};
use crate::base::error::Outcome;

/// The index of the node that is running. While none is, it is past the last index.
pub(super) struct Progress(Arc<AtomicUsize>);

impl Progress {
    pub fn new() -> Self {
        Self(Arc::new(AtomicUsize::new(usize::MAX)))
    }

    pub fn running(&self) -> usize {
        self.0.load(Ordering::Relaxed)
    }

    /// Makes a graph of `nodes` that reports here. It follows their order instead of their edges.
    pub fn build(&self, backend: &Backend, nodes: &[Node]) -> Outcome<Executable> {
        let mark = |place| {
            let running = self.0.clone();
            Operation::host_function("debug_sync", Vec::new(), move |_| {
                running.store(place, Ordering::Relaxed);
                Ok(())
            })
        };
        let marks = Vec::from_iter((0..=nodes.len()).map(mark));
        let places = Vec::from_iter(0..2 * nodes.len());
        let link = |place: usize| {
            let predecessors = &places[place.saturating_sub(1)..place];
            match nodes.get(place / 2).filter(|_| place % 2 == 1) {
                Some(node) => Node { predecessors, ..node.clone() },
                None => Node {
                    operation: &marks[place / 2],
                    addresses: [][..].into(),
                    predecessors,
                    temporaries: Vec::new(),
                },
            }
        };
        backend.build(&Vec::from_iter((0..=places.len()).map(link)))
    }
}
