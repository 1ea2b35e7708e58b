//! Working memory that each thread keeps between calls.

use std::cell::RefCell;

use bytemuck::{Pod, Zeroable};

/// A thread keeps no more than this, so that one huge operation does not pin its memory for ever.
const MAX_KEPT_BYTES: usize = 32 << 20;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
struct CacheLine([u8; 64]);

thread_local! {
    static FREE: RefCell<Vec<Vec<CacheLine>>> = const { RefCell::new(Vec::new()) };
}

/// Lends `f` a buffer of `len` arbitrary values that starts on a cache line.
///
/// The buffer leaves the thread's list while it is lent: a thread that waits inside `f` for other
/// rayon jobs may run one that needs a buffer too.
pub fn with_scratch<T: Pod, R>(len: usize, f: impl FnOnce(&mut [T]) -> R) -> R {
    let lines = len.div_ceil(size_of::<CacheLine>() / size_of::<T>());
    let mut buffer = FREE.with_borrow_mut(Vec::pop).unwrap_or_default();
    if buffer.len() < lines {
        buffer = bytemuck::zeroed_vec(lines);
    }
    let result = f(&mut bytemuck::cast_slice_mut(&mut buffer)[..len]);
    FREE.with_borrow_mut(|free| {
        let kept = buffer.len() + free.iter().map(Vec::len).sum::<usize>();
        if kept * size_of::<CacheLine>() <= MAX_KEPT_BYTES {
            free.push(buffer);
        }
    });
    result
}
