//! The memory of arrays that grow in place.
//!
//! Each has a reservation of its own, which is a region of the [`GROWABLE`] heap. The array holds the
//! pages at its start, and the heap has the rest. A dropped array's pages are cached there with their
//! work, as blocks are in the other heaps, so the next array in that reservation need not map them.

use std::collections::{BTreeMap, VecDeque};

use super::{ALIGNMENT, Block, GROWABLE, Locked, Pool, State, User};
use crate::base::error::{Outcome, unsupported};
use crate::base::sync::MutexGuard;
use crate::order::Stamps;

/// How many of the reservations that were vacated last are tried for one that needs no wait.
const NEWEST_TRIED: usize = 48;

/// The addresses of the reservations that no array has, by size. The oldest come first.
pub(super) type Vacant = BTreeMap<usize, VecDeque<usize>>;

impl Pool {
    /// Addresses for an array that may grow to `most` bytes, and is about to grow to `first`.
    pub fn take_addresses(&self, first: usize, most: usize, user: User) -> Outcome<usize> {
        if self.page.is_none() {
            let device = self.timelines.backend.info().id;
            let lacks = "has no virtual memory management, which an array needs to grow in place";
            return Err(unsupported(format!("{device} {lacks}")));
        }
        let mut resizing = self.resizing.lock();
        let state = &mut self.state.lock();
        let span = self.span(state, most);
        let first = self.in_pages(first).min(span);
        self.forget_finished_work(state)?;
        // Only an array in the same reservation can use its cached pages, so their number is limited. But unmapping
        // may wait for every stream, so none is given back while a gate is closed.
        if !self.timelines.backend.has_lowered_flag() {
            let surplus = state.heaps[GROWABLE].idle_bytes().saturating_sub(self.allowance(first));
            self.release_idle_in(state, GROWABLE, surplus)?;
        }
        if let Some(address) = self.take_vacant(state, span, first, user) {
            return Ok(address);
        }
        let reserve = |state: &mut Locked| loop {
            let address =
                MutexGuard::unlocked(state, || self.timelines.backend.pages().reserve(span))?;
            if address.is_some() || !self.release_addresses(state)? {
                return Ok(address);
            }
        };
        let address = self
            .make_room(&mut resizing, state, span, true, reserve)?
            .ok_or_else(|| self.out_of_memory(state, most))?;
        state.heaps[GROWABLE].add_region(address..address + span, false);
        Ok(address)
    }

    /// Grows the array at `address`, which came from [`take_addresses`](Self::take_addresses), from
    /// `old` bytes to `new`. Returns the work that earlier arrays have left on its new pages.
    pub fn extend(&self, address: usize, old: usize, new: usize) -> Outcome<Stamps> {
        let more = new.next_multiple_of(ALIGNMENT) - old.next_multiple_of(ALIGNMENT);
        let (start, len) = (address + self.in_pages(old), self.in_pages(new) - self.in_pages(old));
        let mut resizing = (len > 0).then(|| self.resizing.lock());
        let state = &mut self.state.lock();
        let map = |state: &mut Locked| self.map_for_growth(state, start, len);
        let is_mapped = match &mut resizing {
            Some(resizing) if state.admits(more) => {
                self.make_room(resizing, state, len, true, map)?.is_some()
            }
            _ => true,
        };
        // Other threads may have allocated while the lock was let go.
        if !is_mapped || !state.admits(more) {
            return Err(self.out_of_memory(state, new - old));
        }
        state.stats.live += more;
        state.stats.peak_live = state.stats.peak_live.max(state.stats.live);
        self.report_to_profiler(state);
        Ok(if len > 0 { state.heaps[GROWABLE].take(start, len).stamps } else { Stamps::default() })
    }

    /// Takes back the addresses of an array that could grow to `most` bytes, and had `grown` so far.
    #[cold]
    pub fn vacate(&self, address: usize, most: usize, grown: usize, mut stamps: Stamps) {
        stamps.remove_if(|stamp| self.timelines.is_finished(stamp));
        let mut state = self.state.lock();
        state.stats.live -= grown.next_multiple_of(ALIGNMENT);
        self.report_to_profiler(&state);
        if grown > 0 {
            state.heaps[GROWABLE].free(Block { address, len: self.in_pages(grown), stamps });
        }
        let span = self.span(&state, most);
        state.vacant.entry(span).or_default().push_back(address);
    }

    /// Gives back the vacant reservations that have no pages, and says whether there were any.
    pub(super) fn release_addresses(&self, state: &mut Locked) -> Outcome<bool> {
        let (State { heaps, vacant, .. }, mut unmapped) = (&mut **state, Vec::new());
        for (span, addresses) in vacant {
            addresses.retain(|&address| {
                let is_removed = heaps[GROWABLE].remove_region_if_unmapped(address..address + span);
                unmapped.extend(is_removed.then_some(address));
                !is_removed
            });
        }
        if unmapped.is_empty() {
            return Ok(false);
        }
        // SAFETY: each is a whole reservation with no pages, which neither an array nor the heap has.
        let release = |address| unsafe { self.timelines.backend.pages().unreserve(address) };
        let release_all = || unmapped.into_iter().map(release).fold(Ok(()), Outcome::and);
        MutexGuard::unlocked(state, release_all).map(|()| true)
    }

    /// A vacant reservation of `span` bytes, for an array that starts with `first`. As for a block, it is
    /// one that `user` need not wait for, unless much memory is only waiting for work, or none is left.
    fn take_vacant(
        &self,
        state: &mut State,
        span: usize,
        first: usize,
        user: User,
    ) -> Option<usize> {
        let is_crowded = state.heaps[GROWABLE].busy_bytes() >= self.allowance(first)
            || self.reservable_bytes(state) < first.max(1);
        let (heap, addresses) = (&state.heaps[GROWABLE], state.vacant.get_mut(&span)?);
        let work = |at: usize| heap.work_on(addresses[at]..addresses[at] + span);
        let is_ready = |&at: &usize| {
            work(at).is_some_and(|work| {
                // A busy large page cannot be divided, so a part of it would pin the whole.
                let cut = || heap.large_pages_cut_by(addresses[at]..addresses[at] + first);
                work.is_empty()
                    || (work.iter().all(|&stamp| user.has_waited_for(stamp)) && cut().is_empty())
            })
        };
        let newest = (0..addresses.len()).rev().take(NEWEST_TRIED);
        let mut oldest = (0..addresses.len()).take(NEWEST_TRIED);
        let ready = newest.chain(oldest.clone()).find(is_ready);
        let at = ready.or_else(|| oldest.find(|&at| is_crowded && work(at).is_some()))?;
        addresses.remove(at)
    }

    /// Maps what is missing of the `len` bytes at `start`, where an array's pages end.
    fn map_for_growth(&self, state: &mut Locked, start: usize, len: usize) -> Outcome<Option<()>> {
        let pages = start..start + len;
        // Another request may be evicting some of them.
        if state.heaps[GROWABLE].work_on(pages.clone()).is_none() {
            return Ok(None);
        }
        for page in state.heaps[GROWABLE].large_pages_cut_by(pages.clone()) {
            self.divide(state, GROWABLE, page)?;
        }
        let holes = state.heaps[GROWABLE].holes_in(pages, self.in_pages(1));
        Ok(self.map(state, GROWABLE, holes, start + len)?.then_some(()))
    }

    /// The size of the reservation for up to `bytes`. There are few sizes, so that each is used again.
    fn span(&self, state: &State, bytes: usize) -> usize {
        self.in_pages(bytes.min(state.stats.limit).max(1).next_power_of_two())
    }

    fn in_pages(&self, bytes: usize) -> usize {
        bytes.next_multiple_of(self.page.unwrap_or(1))
    }
}
