//! Making room for a request that the limit or the driver has refused.
//!
//! Idle pages are given back first, and then those whose work the host has waited for. Other threads go
//! on allocating during that wait, and can keep any cached memory busy for ever. So a request that is
//! still short *evicts* pages: it takes them out of the heaps, waits for their work, and gives them back.
//! It fails only if no whole page was left to take, and no other request is evicting.

use super::{Block, Locked, Pool, Resizing};
use crate::base::error::Outcome;
use crate::base::sync::MutexGuard;
use crate::order::Stamps;

/// One eviction is enough, unless another thread takes the new memory first. A request that lacks
/// something else, such as addresses, must end too.
const MOST_EVICTIONS: usize = 16;

impl Pool {
    /// Gives cached memory back to the driver until `attempt`, which needs `len` bytes, succeeds.
    pub(super) fn make_room<T>(
        &self,
        resizing: &mut MutexGuard<Resizing>,
        state: &mut Locked,
        len: usize,
        may_wait: bool,
        attempt: impl Fn(&mut Locked) -> Outcome<Option<T>>,
    ) -> Outcome<Option<T>> {
        let found = self.attempt_with_idle(state, len, &attempt)?;
        if found.is_some() || !may_wait {
            return Ok(found);
        }
        self.wait_for_cached(resizing, state)?;
        let (mut evictions, mut is_exhausted) = (0, false);
        loop {
            let found = self.attempt_with_idle(state, len, &attempt)?;
            let is_spent = is_exhausted || evictions >= MOST_EVICTIONS;
            if found.is_some() || (is_spent && resizing.evictions == 0) {
                return Ok(found);
            }
            if is_spent {
                MutexGuard::unlocked(state, || self.evicted.wait(resizing));
            }
            is_exhausted = self.evict(resizing, state, len)? < len;
            evictions += usize::from(!is_exhausted);
        }
    }

    /// Waits, with neither lock, for the work on all cached memory.
    pub(super) fn wait_for_cached(
        &self,
        resizing: &mut MutexGuard<Resizing>,
        state: &mut Locked,
    ) -> Outcome {
        let work = state.outstanding();
        self.wait_unlocked(resizing, state, &work)?;
        self.forget_finished_work(state)
    }

    /// Repeats `attempt` for as long as there are idle pages or unused addresses to give back.
    fn attempt_with_idle<T>(
        &self,
        state: &mut Locked,
        len: usize,
        attempt: &impl Fn(&mut Locked) -> Outcome<Option<T>>,
    ) -> Outcome<Option<T>> {
        loop {
            // An attempt that fails may have mapped a few pages, and giving those back is no progress.
            let reserved = state.stats.reserved;
            state.move_recent_to_heaps();
            if let Some(found) = attempt(state)? {
                return Ok(Some(found));
            }
            self.forget_finished_work(state)?;
            self.release_idle(state, len)?;
            if state.stats.reserved >= reserved && !self.release_addresses(state)? {
                return Ok(None);
            }
        }
    }

    /// Gives back about `wanted` bytes of cached memory whatever its work, and returns how many it found.
    fn evict(
        &self,
        resizing: &mut MutexGuard<Resizing>,
        state: &mut Locked,
        wanted: usize,
    ) -> Outcome<usize> {
        let (mut taken, mut bytes) = (Vec::<(usize, Block)>::new(), 0);
        resizing.evictions += 1;
        // More may have been freed by the end of each wait.
        let mut outcome = loop {
            state.move_recent_to_heaps();
            let mut work = Stamps::default();
            for heap in (0..state.heaps.len()).rev() {
                for block in state.heaps[heap].take_units(wanted.saturating_sub(bytes), self.page) {
                    bytes += block.len;
                    work.merge(&block.stamps);
                    taken.push((heap, block));
                }
            }
            if work.is_empty() {
                break Ok(());
            }
            if let Err(cause) = self.wait_unlocked(resizing, state, &work) {
                break Err(cause);
            }
        };
        resizing.evictions -= 1;
        self.evicted.notify_all();
        for (heap, block) in taken {
            if outcome.is_err() {
                state.heaps[heap].free(block);
                continue;
            }
            state.heaps[heap].forget(&block.range(), self.page);
            // SAFETY: the block is whole pages or a whole region, out of the heap, whose work has finished.
            outcome = unsafe { self.give_to_driver(state, heap, block.range()) };
        }
        outcome.map(|()| bytes)
    }

    fn wait_unlocked(
        &self,
        resizing: &mut MutexGuard<Resizing>,
        state: &mut Locked,
        work: &Stamps,
    ) -> Outcome {
        MutexGuard::unlocked(state, || MutexGuard::unlocked(resizing, || self.timelines.wait(work)))
    }
}
