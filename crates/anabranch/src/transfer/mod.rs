//! Moves data: between arrays, between devices, and to and from ordinary host memory.
//!
//! Everything here is made of operations that the runtime submits and orders like any others.

mod across;
mod shared;
mod staging;
mod threads;
mod turns;
mod uncached;

pub(crate) use across::wait_for;
pub(crate) use staging::{download, pinned_buffer, upload};

use crate::backend::Operation;
use crate::base::error::{Call, Outcome};
use crate::base::memory::Space;
use crate::runtime::{Access, StreamCore};

/// What this layer keeps for each device.
#[derive(Default)]
struct State {
    threads: threads::CopyThreads,
    turns: turns::Turns,
}

/// Copies between two ranges, one of which may belong to another device than the stream's.
///
/// # Safety
/// `to` is a write. The ranges have the same length and do not overlap.
#[inline]
pub(crate) unsafe fn copy(call: Call, stream: &StreamCore, from: Access, to: Access) -> Outcome {
    if from.range.is_empty() {
        return Ok(());
    }
    // SAFETY: the caller's promise.
    unsafe {
        if std::sync::Arc::ptr_eq(from.buffer.device(), to.buffer.device()) {
            stream.submit(call, &copy_operation(&from, &to), &[from, to])
        } else {
            across::copy(call, stream, from, to)
        }
    }
}

#[inline]
fn copy_operation(from: &Access, to: &Access) -> Operation {
    let both_pinned = [from.buffer.space(), to.buffer.space()] == [Space::Pinned; 2];
    Operation::Copy { bytes: from.range.len(), both_pinned, offset: from.range.start }
}
