//! Use of a buffer outside any operation: by the host, or by other code that has it on loan.
//!
//! Such a *claim* takes its place in the order of issue when it is made. It comes after the work
//! issued before, and conflicting work is refused until it ends.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::{Buffer, Mode, Source};
use crate::base::error::{Cause, ErrorKind, Outcome};
use crate::base::memory::Space;
use crate::order::Rule;
use crate::runtime::User;

/// The count of claims while the host, or the holder of a loan, may be writing.
pub(super) const EXCLUSIVE: usize = usize::MAX;
/// The same, for a guard that was taken through a shared reference.
const WRITING: usize = EXCLUSIVE - 1;

/// What the host does with a pinned array.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum HostUse {
    Read,
    /// The caller has the array by `&mut`, so no other guard is alive.
    Write,
    /// Other guards may be alive, in which case this one is refused.
    WriteIfFree,
}

/// The host's claim on a pinned buffer. No conflicting work is unfinished while it lives.
pub(crate) struct HostGuard<'a> {
    buffer: &'a Buffer,
    address: usize,
}

impl HostGuard<'_> {
    pub fn address(&self) -> usize {
        self.address
    }
}

impl Drop for HostGuard<'_> {
    fn drop(&mut self) {
        self.buffer.end_claim();
    }
}

impl Buffer {
    /// Claims a pinned buffer for the host, and then waits for the work that conflicts with that use.
    pub fn host_guard(&self, how: HostUse) -> Outcome<HostGuard<'_>> {
        let write = how != HostUse::Read;
        self.device.check_caller()?;
        self.refuse_if_recorded(0..self.bytes, write)?;
        let address = self.address(User::Host)?;
        let mut state = self.state.lock();
        let claim = |count| match (how, count) {
            // A guard that Rust's rules say cannot be alive now was forgotten, and no longer counts.
            (HostUse::Write, _) => Some(EXCLUSIVE),
            (HostUse::Read, EXCLUSIVE) => Some(1),
            (HostUse::WriteIfFree, 0 | EXCLUSIVE) => Some(WRITING),
            (HostUse::Read, _) if count < WRITING => Some((count + 1).min(WRITING - 1)),
            _ => None,
        };
        // Acquire, because an earlier guard may have been another thread's.
        self.claims
            .fetch_update(Ordering::AcqRel, Ordering::Relaxed, claim)
            .map_err(|_| self.refusal())?;
        let guard = HostGuard { buffer: self, address };
        let pending = self.pending_in(&mut state, 0..self.bytes, write);
        drop(state);
        let rule = if write { Rule::PinnedWrite } else { Rule::PinnedRead };
        self.device.wait(if rule.holds() { &pending } else { &[] })?;
        Ok(guard)
    }

    /// Lends the buffer to other code until [`end_claim`](Self::end_claim). Meanwhile it refuses all accesses but the
    /// [borrower's](Mode::Borrower). A loan for reading refuses only writes.
    pub fn start_loan(&self, write: bool) -> Outcome {
        let _state = self.state.lock();
        self.check_claims(if write { Mode::Write } else { Mode::Read })?;
        self.count_claims(|readers| if write { EXCLUSIVE } else { readers + 1 });
        Ok(())
    }

    /// Notes that other code has an address in the buffer, and may keep it.
    pub fn expose(&self) {
        self.is_exposed.store(true, Ordering::Relaxed);
    }

    /// Whether other code may use the memory after waiting for the device in its own way. Work on it is
    /// then never held back.
    #[inline]
    pub fn is_reachable(&self) -> bool {
        matches!(self.source, Source::Foreign) || self.is_exposed.load(Ordering::Relaxed)
    }

    pub fn end_claim(&self) {
        self.count_claims(|count| if count >= WRITING { 0 } else { count.saturating_sub(1) });
    }

    /// Whether another thread could issue work that conflicts with a borrow of the buffer's array: by a
    /// graph or a pointer table that also has the buffer, or from a language with no borrow checker.
    pub fn is_shared(self: &Arc<Self>) -> bool {
        !self.is_alone() || self.is_aliased.load(Ordering::Relaxed)
    }

    /// Makes the buffer count as [shared](Self::is_shared) from now on.
    #[inline]
    pub fn mark_aliased(&self) {
        if !self.is_aliased.load(Ordering::Relaxed) {
            self.is_aliased.store(true, Ordering::Relaxed);
        }
    }

    /// Fails if a claim forbids this kind of access. The caller holds the lock.
    #[inline(always)]
    pub(super) fn check_claims(&self, mode: Mode) -> Outcome {
        match (self.claims.load(Ordering::Acquire), mode) {
            (0, _) | (..WRITING, Mode::Read) | (_, Mode::Borrower) => Ok(()),
            _ => Err(self.refusal()),
        }
    }

    /// Release, so that work which finds no claim comes after what the claim's holder did.
    fn count_claims(&self, change: impl Fn(usize) -> usize) {
        let update = |count| Some(change(count));
        let _ = self.claims.fetch_update(Ordering::Release, Ordering::Relaxed, update);
    }

    #[cold]
    fn refusal(&self) -> Cause {
        Box::new(match self.space {
            Space::Device => ErrorKind::Lent,
            Space::Pinned => ErrorKind::HostBorrowed,
        })
    }
}
