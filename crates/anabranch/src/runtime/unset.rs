//! Tells a device that follows unset values which of an operation's bytes are new, and which other code writes.

use std::ops::Range;
use std::sync::Arc;

use super::Access;
use crate::backend::{Extent, Queue, Unmarked};
use crate::base::error::Outcome;

impl Access<'_> {
    /// The bytes that it writes, or else those that it reads.
    pub fn extent(&self) -> Extent {
        let (is_written, usable) = (self.is_write(), self.buffer.usable_bytes());
        let blocks = self.paging.map(|paging| {
            let blocks = if is_written { &paging.choice.written } else { &paging.choice.used };
            (paging.block_bytes, Arc::clone(blocks))
        });
        let bytes = self.range.end.min(usable).saturating_sub(self.range.start);
        Extent { bytes, is_written, blocks }
    }
}

/// The arrays among `accesses` that have bytes which no operation has marked yet.
///
/// This is asked before the accesses are stamped. An array that grows afterwards may gain memory with
/// pending work, for which the operation does not wait.
#[inline(never)]
pub(super) fn unmarked(accesses: &[Access]) -> Vec<Unmarked> {
    // An empty access waits for nothing.
    let used = accesses.iter().filter(|access| access.bytes() > 0);
    used.filter_map(|access| access.buffer.unmarked()).collect()
}

/// Enqueues the changes to the marks that come before an operation, whose accesses start at `addresses`.
/// `is_our_work` says that the device will run it, and so see what it writes.
#[inline(never)]
pub(super) fn enqueue_marks(
    queue: &Queue,
    new: Vec<Unmarked>,
    is_our_work: bool,
    accesses: &[Access],
    addresses: &[usize],
) -> Outcome {
    let mut set = Vec::<Range<usize>>::new();
    // Foreign code, a loan and the start of a wrapped array stand for writes that the device does not see.
    for (access, &address) in accesses.iter().zip(addresses) {
        if !is_our_work && access.is_write() && access.buffer.is_reachable() {
            set.extend(access.extent().ranges(address));
        }
    }
    queue.enqueue_marks(new, set, is_our_work)
}
