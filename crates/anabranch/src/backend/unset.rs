//! What the layers above tell a device that [follows unset values](super::Capabilities::follows_unset).
//!
//! Such a device keeps a mark for each byte, which each operation updates when it runs. It cannot see for
//! itself when memory passes to a new array, or what other code writes.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use anabranch_ptx::{Mark, Marks};

use super::{Either, Queue};
use crate::base::error::Outcome;
use crate::order::Bits;

/// How much of an array's memory has been marked as unset.
///
/// That cannot be done when the array is made, since the work of the memory's earlier owner may still be
/// pending. But each operation on the array comes after that work, so the first of them to run does it.
pub(crate) struct NewMemory {
    /// The address at which the marked part ends.
    marked_to: AtomicUsize,
    /// Keeps a second operation from starting while the first is still marking.
    marking: parking_lot::Mutex<()>,
}

impl NewMemory {
    pub fn at(address: usize) -> Self {
        Self { marked_to: address.into(), marking: parking_lot::Mutex::new(()) }
    }

    /// Acquire, because the caller goes on to use the marks.
    pub fn is_marked_to(&self, end: usize) -> bool {
        self.marked_to.load(Ordering::Acquire) >= end
    }

    /// Marks the bytes before the address `end` that have not been marked yet.
    pub(super) fn mark_to(&self, end: usize, marks: &Marks) {
        if !self.is_marked_to(end) {
            let _marking = self.marking.lock();
            marks.mark(self.marked_to.load(Ordering::Relaxed).min(end)..end, Mark::UNSET);
            self.marked_to.fetch_max(end, Ordering::Release);
        }
    }
}

/// An operand's array, which must have been marked up to the address `end` before the operation runs.
#[derive(Clone)]
pub(crate) struct Unmarked {
    pub memory: Arc<NewMemory>,
    pub end: usize,
}

/// The bytes of an operand that other code is given.
#[derive(Clone)]
pub(crate) struct Extent {
    pub bytes: usize,
    pub is_written: bool,
    /// For a paged operand: the size of a block, and the blocks that are written, or else those that are read.
    pub blocks: Option<(usize, Arc<Bits>)>,
}

impl Extent {
    /// The addresses of those bytes, if the operand starts at `start`.
    pub fn ranges(&self, start: usize) -> impl Iterator<Item = Range<usize>> {
        let whole = self.blocks.is_none().then_some(start..start + self.bytes);
        let blocks = self.blocks.iter().flat_map(move |(size, blocks)| {
            Bits::numbers(blocks.words()).map(move |n| start + n * size..start + (n + 1) * size)
        });
        whole.into_iter().chain(blocks)
    }
}

impl Queue {
    /// Has the device mark `new` arrays as unset, and then the ranges that other code writes as `set`.
    /// The waits of the operation that has them have been enqueued.
    ///
    /// If work `follows` as a part of that operation, this takes no place of its own in the queue.
    pub fn enqueue_marks(
        &self,
        new: Vec<Unmarked>,
        set: Vec<Range<usize>>,
        follows: bool,
    ) -> Outcome {
        match &self.0 {
            Either::Cpu(queue) if !(new.is_empty() && set.is_empty()) => {
                queue.enqueue_marks(new, set, follows)
            }
            _ => Ok(()),
        }
    }
}
