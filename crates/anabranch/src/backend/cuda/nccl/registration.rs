//! Keeps NCCL from registering mapped memory in a way that corrupts it.
//!
//! NCCL registers the operands of a captured collective, so that peers use them in place. Before 2.28 it
//! maps only an operand's first physical allocation for a peer in the same process, and a pool's arrays
//! may span many. For a peer in another process the registration fails, and NCCL does without it.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::{Context, Id, Outcome, Queue, unsupported};
use crate::backend::cuda::sys::driver::CU_STREAM_CAPTURE_STATUS_NONE;
use crate::backend::{Collective, Pages};

/// A member's place among the ranks of its communicator that are in this process.
pub(super) struct Neighbours {
    /// Has an owner for each of those ranks.
    ranks: Arc<Id>,
    /// The number of all ranks.
    size: usize,
    may_misregister: bool,
}

impl Neighbours {
    /// Each rank calls this before it joins, so all have done so once any has joined.
    pub fn join(id: Id, size: usize, context: &Context, nccl_version: &[usize]) -> Self {
        static ALL: Mutex<Vec<Weak<Id>>> = Mutex::new(Vec::new());
        let mut all = ALL.lock();
        all.retain(|ranks| ranks.strong_count() > 0);
        let known = all.iter().filter_map(Weak::upgrade).find(|ranks| **ranks == id);
        let ranks = known.unwrap_or_else(|| {
            let ranks = Arc::new(id);
            all.push(Arc::downgrade(&ranks));
            ranks
        });
        // The library cannot set the variable itself, since other threads may be reading the environment.
        let registers = std::env::var("NCCL_GRAPH_REGISTER").map_or(true, |value| value != "0");
        let is_old = nccl_version < &[2, 28][..];
        Self { ranks, size, may_misregister: is_old && registers && context.page_size().is_some() }
    }

    /// Fails if a collective on `queue`, with its input and result at these addresses, would be
    /// registered wrongly.
    pub fn check(&self, queue: &Queue, call: Collective, at: [usize; 2]) -> Outcome {
        let mut status = CU_STREAM_CAPTURE_STATUS_NONE;
        let spans = |(start, bytes)| queue.context.holdings.spans_mappings(start, bytes);
        if self.may_misregister
            && Arc::strong_count(&self.ranks) > 1
            && at.into_iter().zip(call.bytes(self.size)).any(spans)
        {
            // SAFETY: the stream is alive, and the call stores one value.
            unsafe { queue.enter()?.cuStreamIsCapturing(queue.raw, &mut status)? };
        }
        match status {
            CU_STREAM_CAPTURE_STATUS_NONE => Ok(()),
            _ => Err(unsupported(
                "NCCL before 2.28 can corrupt the arrays of a captured collective whose ranks share a \
                 process; install a later one, or start the program with NCCL_GRAPH_REGISTER=0",
            )),
        }
    }
}
