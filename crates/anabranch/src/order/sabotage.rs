//! Removes one kind of ordering, so that tests can show that they would notice.

use std::sync::atomic::{AtomicU8, Ordering};

pub use super::Rule;

const NONE: u8 = u8::MAX;
static REMOVED: AtomicU8 = AtomicU8::new(NONE);

/// Removes `rule` from every device of the process, and restores the one removed before.
///
/// # Safety
/// Work races from now on. Memory may also be reused or unmapped while work still uses it.
pub unsafe fn remove(rule: Rule) {
    REMOVED.store(rule as u8, Ordering::Relaxed);
}

/// Restores the rule that was removed.
pub fn restore() {
    REMOVED.store(NONE, Ordering::Relaxed);
}

#[inline]
pub(super) fn is_removed(rule: Rule) -> bool {
    REMOVED.load(Ordering::Relaxed) == rule as u8
}
