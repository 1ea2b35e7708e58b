//! Taking memory from the driver, and giving it back.
//!
//! All of this happens under the pool's `resizing` lock. The state's lock is let go for each call
//! to the driver.

use std::ops::Range;

use super::large::HUGE;
use super::{Locked, Pool, SMALL, State};
use crate::backend::Pages;
use crate::base::error::Outcome;
use crate::base::sync::MutexGuard;
use crate::order::Stamp;

/// The unit of growth where pages cannot be mapped.
const REGION_STEP: usize = 2 << 20;
/// Addresses are reserved in pieces of at least this size.
const RESERVATION: usize = 8 << 30;

impl Pool {
    /// Takes memory from the driver until `bytes` are reserved.
    pub fn reserve(&self, bytes: usize) -> Outcome {
        let _resizing = self.resizing.lock();
        let mut state = self.state.lock();
        if bytes > state.stats.limit {
            return Err(self.out_of_memory(&state, bytes));
        }
        let step = self.page.unwrap_or(REGION_STEP);
        let missing = bytes.saturating_sub(state.stats.reserved).next_multiple_of(step);
        let small = if missing > step { (missing / 64).next_multiple_of(step) } else { missing };
        for (heap, len) in [(0, small), (1, missing - small)] {
            if len > 0 && !self.add_region(&mut state, heap, len, len)? {
                return Err(self.out_of_memory(&state, bytes));
            }
        }
        Ok(())
    }

    /// Gives all idle cached memory and unused reservations back to the driver, and returns how much
    /// memory that was.
    pub fn trim(&self) -> Outcome<usize> {
        let _resizing = self.resizing.lock();
        let mut state = self.state.lock();
        self.forget_finished_work(&mut state)?;
        let released = self.release_idle(&mut state, usize::MAX)?;
        self.report_to_profiler(&state);
        self.release_addresses(&mut state).map(|_| released)
    }

    /// Takes memory from the driver until there is a run of `len` bytes whose stamps pass `accept`.
    pub(super) fn grow(
        &self,
        state: &mut Locked,
        len: usize,
        accept: &dyn Fn(Stamp) -> bool,
    ) -> Outcome<Option<usize>> {
        let heap = usize::from(len >= SMALL);
        // Each step lets go of the lock, so other threads may take what it added.
        loop {
            if let Some(address) = state.heaps[heap].find_run(len, false, accept) {
                return Ok(Some(address));
            }
            let grown = match (self.page, state.heaps[heap].find_run(len, true, accept)) {
                (Some(page), Some(start)) => {
                    let holes = state.heaps[heap].holes_in(start..start + len, page);
                    // In a large heap, this search may find a mapped run that the first one missed.
                    if holes.is_empty() {
                        return Ok(Some(start));
                    }
                    self.map(state, heap, holes, if len >= HUGE { start + len } else { 0 })?
                }
                _ => self.add_region(state, heap, len, 0)?,
            };
            if !grown {
                return Ok(None);
            }
        }
    }

    /// Adds a region that can hold `len` bytes. If the pool maps pages, it maps only the first
    /// `mapped` bytes.
    fn add_region(
        &self,
        state: &mut Locked,
        heap: usize,
        len: usize,
        mapped: usize,
    ) -> Outcome<bool> {
        let len = len.next_multiple_of(self.page.unwrap_or(REGION_STEP));
        if self.page.is_none() {
            let mut start = None;
            self.take_from_driver(state, len, |pages| {
                start = pages.allocate(self.space, len)?;
                Ok(start.is_some())
            })?;
            return Ok(start
                .map(|start| state.heaps[heap].add_region(start..start + len, true))
                .is_some());
        }
        // If a generous reservation fails, the exact size is tried, since the process may have few addresses.
        for size in [len.saturating_mul(2).max(RESERVATION), len] {
            if let Some(start) =
                MutexGuard::unlocked(state, || self.timelines.backend.pages().reserve(size))?
            {
                state.heaps[heap].add_region(start..start + size, false);
                let hole = std::iter::once(start..start + mapped).collect();
                return Ok(mapped == 0 || self.map(state, heap, hole, 0)?);
            }
        }
        Ok(false)
    }

    /// Maps memory into `holes`, and says whether the limit and the driver allowed all of it. It uses a large page
    /// wherever one would end at or before the address `large_until`.
    pub(super) fn map(
        &self,
        state: &mut Locked,
        heap: usize,
        holes: Vec<Range<usize>>,
        large_until: usize,
    ) -> Outcome<bool> {
        let mut granted =
            Ok(holes.iter().map(Range::len).sum::<usize>() <= self.reservable_bytes(state));
        holes.iter().for_each(|hole| drop(state.heaps[heap].take(hole.start, hole.len())));
        for hole in holes {
            let large = self.large_pages_in((hole.start..hole.end.min(large_until)).len());
            if granted == Ok(true) {
                // SAFETY: the hole is whole unmapped pages, and is out of the heap meanwhile.
                granted = self.take_from_driver(state, hole.len(), |pages| unsafe {
                    pages.map_with_large(hole.start, hole.len(), large)
                });
            }
            if granted == Ok(true) {
                state.heaps[heap].note_large_pages(hole.start, large);
            }
            state.heaps[heap].add(hole, granted == Ok(true));
        }
        granted
    }

    /// How much more the limit lets the pool take from the driver.
    pub(super) fn reservable_bytes(&self, state: &State) -> usize {
        let most = state.stats.limit.next_multiple_of(self.page.unwrap_or(REGION_STEP));
        most.saturating_sub(state.stats.reserved)
    }

    /// Counts `len` bytes against the limit, and asks the driver for them outside the lock.
    pub(super) fn take_from_driver(
        &self,
        state: &mut Locked,
        len: usize,
        ask: impl FnOnce(&dyn Pages) -> Outcome<bool>,
    ) -> Outcome<bool> {
        if len > self.reservable_bytes(state) {
            return Ok(false);
        }
        state.stats.reserved += len;
        let granted = MutexGuard::unlocked(state, || ask(self.timelines.backend.pages()));
        let stats = &mut state.stats;
        if granted == Ok(true) {
            stats.driver_allocations += 1;
            stats.peak_reserved = stats.peak_reserved.max(stats.reserved);
        } else {
            stats.reserved -= len;
        }
        granted
    }

    /// Gives back about `wanted` bytes of idle memory, and returns how many it found.
    pub(super) fn release_idle(&self, state: &mut Locked, wanted: usize) -> Outcome<usize> {
        let mut released = self.free_retired(state)?;
        for heap in (0..state.heaps.len()).rev() {
            released += self.release_idle_in(state, heap, wanted.saturating_sub(released))?;
        }
        Ok(released)
    }

    /// Like [`release_idle`](Self::release_idle), for one heap.
    pub(super) fn release_idle_in(
        &self,
        state: &mut Locked,
        heap: usize,
        wanted: usize,
    ) -> Outcome<usize> {
        // Freeing a whole allocation waits for all streams.
        if self.page.is_none() && self.timelines.backend.may_wait_for_gate() {
            return Ok(0);
        }
        let (mut released, mut outcome) = (0, Ok(()));
        for range in state.heaps[heap].take_idle(wanted, self.page) {
            released += range.len();
            // SAFETY: the range is idle, whole pages or a whole region, and is out of the heap.
            outcome = outcome.and(unsafe { self.give_to_driver(state, heap, range) });
        }
        outcome.map(|()| released)
    }

    /// # Safety
    /// The range is idle, whole pages or a whole region, and has been taken out of the heap.
    pub(super) unsafe fn give_to_driver(
        &self,
        state: &mut Locked,
        heap: usize,
        range: Range<usize>,
    ) -> Outcome {
        let pages = self.timelines.backend.pages();
        // SAFETY: the caller's promise.
        let given = MutexGuard::unlocked(state, || unsafe {
            if self.page.is_some() {
                pages.unmap(range.start, range.len())
            } else {
                pages.free(range.start)
            }
        });
        state.stats.reserved -= range.len();
        // After a failure the range's state is unknown, so it is never used again.
        if given.is_ok() && self.page.is_some() {
            state.heaps[heap].add(range, false);
        }
        given
    }
}
