//! Gives an operation its place in the order of issue.

use std::cell::RefCell;
use std::sync::Arc;

use smallvec::SmallVec;

use super::{Access, Paging, State};
use crate::base::error::Outcome;
use crate::base::sync::MutexGuard;
use crate::order::History;
use crate::runtime::timelines::SubmitGuard;
use crate::runtime::timing::Observed;

/// Tells `guard` what the accesses must follow, and puts its stamp into their buffers' histories.
/// If one of them is refused, nothing changes.
///
/// All the buffers are locked at once, so any two operations have the same order in all the buffers
/// that they share. The locks are let go before anything is enqueued, which may block.
#[inline(always)]
pub(in crate::runtime) fn stamp_accesses<'a>(
    accesses: &[Access<'a>],
    guard: &mut SubmitGuard,
    mut observed: Option<&mut Observed<'a>>,
) -> Outcome {
    let mut locks = Locks { guards: SmallVec::new(), places: SmallVec::new() };
    locks.acquire(accesses);
    for access in accesses {
        access.buffer.check_claims(access.mode)?;
    }
    for (index, access) in accesses.iter().enumerate() {
        let (buffer, range, write) = (access.buffer, &access.range, access.is_write());
        let (history, timelines) = (&mut locks.state(index).history, buffer.device.timelines());
        if let Some(paging) = access.paging {
            stamp_blocks(access, paging, history, guard, observed.as_deref_mut());
            continue;
        }
        history.compact(
            range.len() == buffer.bytes,
            |stamp| timelines.is_finished(stamp),
            || !timelines.is_shared(),
        );
        history.conflicts(range.clone(), write, |rule, earlier| {
            if rule.holds() {
                guard.follow(earlier);
            }
            if let Some(observed) = &mut observed {
                observed.add_conflict(earlier, rule, buffer);
            }
        });
        history.record(range.clone(), write, guard.stamp());
    }
    Ok(())
}

/// Does what [`stamp_accesses`] does, for one access that uses only some blocks of its range.
#[cold]
#[inline(never)]
fn stamp_blocks<'a>(
    access: &Access<'a>,
    paging: &Paging,
    history: &mut History,
    guard: &mut SubmitGuard,
    mut observed: Option<&mut Observed<'a>>,
) {
    let (timelines, stamp, guard) =
        (access.buffer.device.timelines(), guard.stamp(), RefCell::new(guard));
    let finished = |stamp| timelines.is_finished(stamp);
    history.compact(false, finished, || !timelines.is_shared());
    for (blocks, write) in paging.parts(access.range.start, access.is_write()) {
        let matters = |earlier| guard.borrow().would_wait_for(earlier);
        history.scattered_conflicts(&blocks, write, &matters, &mut |rule, earlier| {
            if rule.holds() {
                guard.borrow_mut().follow(earlier);
            }
            if let Some(observed) = &mut observed {
                observed.add_conflict(earlier, rule, access.buffer);
            }
        });
        history.record_scattered(blocks, write, stamp, &finished);
    }
}

/// The locks of one operation's buffers.
struct Locks<'a> {
    guards: SmallVec<[MutexGuard<'a, State>; 16]>,
    /// For each access, the index of its buffer's guard. It is empty if access `n` has guard `n`.
    places: SmallVec<[usize; 16]>,
}

impl<'a> Locks<'a> {
    /// First tries each lock without waiting, which cannot deadlock in any order. That fails only if another thread
    /// has one, or if a buffer is named twice.
    #[inline(always)]
    fn acquire(&mut self, accesses: &[Access<'a>]) {
        for access in accesses {
            match access.buffer.state.try_lock() {
                Some(guard) => self.guards.push(guard),
                None => return self.acquire_by_address(accesses),
            }
        }
    }

    #[cold]
    fn acquire_by_address(&mut self, accesses: &[Access<'a>]) {
        self.guards.clear();
        let address = |&index: &usize| Arc::as_ptr(accesses[index].buffer);
        let mut order: SmallVec<[usize; 16]> = (0..accesses.len()).collect();
        order.sort_unstable_by_key(address);
        self.places.resize(accesses.len(), 0);
        for one_buffer in order.chunk_by(|a, b| address(a) == address(b)) {
            one_buffer.iter().for_each(|&index| self.places[index] = self.guards.len());
            self.guards.push(accesses[one_buffer[0]].buffer.state.lock());
        }
    }

    #[inline(always)]
    fn state(&mut self, access: usize) -> &mut State {
        &mut self.guards[self.places.get(access).copied().unwrap_or(access)]
    }
}
