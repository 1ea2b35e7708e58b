//! Counts a GPU's unfinished host functions, for which an exiting process waits.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use crate::backend::{Backlog, wait_at_exit};

/// A replay of a graph with host functions counts as one.
#[derive(Default)]
pub(super) struct HostFunctions {
    queued: AtomicU64,
    done: AtomicU64,
    is_closed: AtomicBool,
}

/// Counts one host function as unfinished, until it is dropped.
pub(super) struct Unfinished(Arc<HostFunctions>);

impl HostFunctions {
    pub fn add(self: &Arc<Self>) -> Unfinished {
        if self.queued.fetch_add(1, Ordering::AcqRel) == 0 {
            wait_at_exit(Arc::<Self>::downgrade(self));
        }
        Unfinished(self.clone())
    }

    /// Notes that the device's last handle has been dropped.
    pub fn close(&self) {
        self.is_closed.store(true, Ordering::Release);
    }
}

impl Backlog for HostFunctions {
    fn may_be_waited_for(&self) -> bool {
        true
    }

    fn end_of_host_functions(&self) -> u64 {
        self.queued.load(Ordering::Acquire)
    }

    fn progress(&self) -> (u64, bool) {
        (self.done.load(Ordering::Acquire), self.is_closed.load(Ordering::Acquire))
    }
}

impl Drop for Unfinished {
    fn drop(&mut self) {
        self.0.done.fetch_add(1, Ordering::AcqRel);
    }
}
