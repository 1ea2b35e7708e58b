//! The allocation policy.
//!
//! A request takes, in this order of preference:
//! 1. cached memory that its user need not wait for;
//! 2. new memory, unless much cached memory is only waiting for work to finish;
//! 3. cached memory behind a wait: on the device for a stream, on the spot for the host;
//! 4. new memory, after cached pages elsewhere have been given back to end the [shortage].
//!
//! Huge blocks are mapped in [large] pages, of which other blocks avoid taking a part.
//!
//! The state's lock is never held across a wait or a call to the driver, so freeing never blocks on one.

mod checked;
mod growable;
mod large;
mod resize;
mod shortage;

use std::sync::Arc;

pub(in crate::runtime) use self::checked::{Bounds, MARGIN};
use self::growable::Vacant;
use super::{Block, Heap, Ledger, MemoryStats};
use crate::base::error::{Cause, ErrorKind, Outcome};
use crate::base::memory::Space;
use crate::base::sync::{Condvar, Mutex, MutexGuard, Rank};
use crate::order::{Stamp, Stamps};
use crate::runtime::timelines::{Timeline, Timelines};

/// Every block starts at a multiple of this, which is what NVIDIA's libraries want.
pub(crate) const ALIGNMENT: usize = 256;
/// Smaller blocks have a heap of their own, so that they cannot pin down the large ones' pages.
const SMALL: usize = 1 << 20;
/// How many freed blocks are kept whole, for a next request of the same size.
const RECENT: usize = 8;
/// The heap of the reservations of arrays that grow in place. It comes after those of blocks.
const GROWABLE: usize = 2;

/// Who will use a new block first.
#[derive(Clone, Copy)]
pub(crate) enum User<'a> {
    Stream(&'a Timeline),
    /// Gets only blocks with no unfinished work, and may wait for that.
    Host,
    /// The host, while queued work may be waiting for it. Waiting for a block could then hang, so the request fails
    /// instead.
    HostAtOnce,
}

impl User<'_> {
    #[inline]
    fn timeline(self) -> Option<u32> {
        match self {
            Self::Stream(timeline) => Some(timeline.index),
            Self::Host | Self::HostAtOnce => None,
        }
    }

    fn has_waited_for(self, stamp: Stamp) -> bool {
        matches!(self, Self::Stream(timeline) if timeline.has_waited_for(stamp))
    }
}

pub(in crate::runtime) struct Pool {
    space: Space,
    page: Option<usize>,
    timelines: Arc<Timelines>,
    state: Mutex<State>,
    /// Held, before `state`, while the driver is asked to give or take memory. That memory is then in
    /// no heap, and a request that did not wait for it could fail needlessly.
    resizing: Mutex<Resizing>,
    /// Signalled under `resizing` when an eviction ends.
    evicted: Condvar,
    /// The list of live arrays, if they are tracked. Each buffer enters and removes itself.
    pub ledger: Option<Ledger>,
    pub bounds: Bounds,
}

#[derive(Default)]
struct Resizing {
    /// How many requests have taken cached memory out of the heaps, and are waiting for its work.
    evictions: usize,
}

#[derive(Default)]
struct State {
    /// For small blocks, for large ones, and for [growable] arrays.
    heaps: [Heap; 3],
    /// The blocks that were freed last, which are in no heap yet.
    recent: Vec<Block>,
    vacant: Vacant,
    /// The freed blocks, if their bounds are [exact](Bounds::Exact).
    retired: Vec<Block>,
    stats: MemoryStats,
}

type Locked<'a> = MutexGuard<'a, State>;

impl State {
    #[inline]
    fn admits(&self, len: usize) -> bool {
        len <= self.stats.headroom()
    }

    fn heap(&mut self, len: usize) -> &mut Heap {
        &mut self.heaps[usize::from(len >= SMALL)]
    }

    fn move_recent_to_heaps(&mut self) {
        while let Some(block) = self.recent.pop() {
            self.heap(block.len).free(block);
        }
    }

    /// The latest work on any cached memory, from each timeline.
    fn outstanding(&mut self) -> Stamps {
        self.move_recent_to_heaps();
        let mut work = Stamps::default();
        self.heaps.iter_mut().for_each(|heap| work.merge(&heap.outstanding()));
        self.retired.iter().for_each(|block| work.merge(&block.stamps));
        work
    }
}

impl Pool {
    pub fn new(space: Space, timelines: &Arc<Timelines>, limit: usize) -> Self {
        let page = timelines.backend.pages().page_size().filter(|_| space == Space::Device);
        let stats = MemoryStats { limit: limit.min(isize::MAX as usize), ..MemoryStats::default() };
        Self {
            space,
            page,
            timelines: timelines.clone(),
            state: Mutex::new(Rank::Pool, State { stats, ..State::default() }),
            resizing: Mutex::new(Rank::PoolResize, Resizing::default()),
            evicted: Condvar::default(),
            ledger: None,
            bounds: Bounds::Packed,
        }
    }

    pub fn stats(&self) -> MemoryStats {
        self.state.lock().stats
    }

    pub fn reset_peaks(&self) {
        let stats = &mut self.state.lock().stats;
        (stats.peak_live, stats.peak_reserved) = (stats.live, stats.reserved);
    }

    /// Gives a profile that has just begun its first reading of this pool.
    pub fn sample(&self) {
        self.report_to_profiler(&self.state.lock());
    }

    #[inline]
    fn report_to_profiler(&self, State { stats, .. }: &State) {
        let timers = &self.timelines.timers;
        if timers.is_on() {
            timers.sample(self.space, stats.live, stats.reserved.saturating_sub(stats.live));
        }
    }

    /// A block of at least `bytes`, which is from 1 to `isize::MAX`.
    #[inline]
    pub fn allocate(&self, bytes: usize, user: User) -> Outcome<Block> {
        match self.bounds {
            Bounds::Packed => self.allocate_packed(bytes, user),
            _ => self.allocate_checked(bytes, user),
        }
    }

    #[inline]
    pub fn free(&self, block: Block) {
        match self.bounds {
            Bounds::Packed => self.free_packed(block),
            _ => self.free_checked(block),
        }
    }

    #[inline]
    fn allocate_packed(&self, bytes: usize, user: User) -> Outcome<Block> {
        let len = bytes.next_multiple_of(ALIGNMENT);
        let mut state = self.state.lock();
        if !state.admits(len) {
            return Err(self.out_of_memory(&state, bytes));
        }
        let timeline = user.timeline();
        let ready =
            |stamp: &Stamp| Some(stamp.timeline) == timeline || self.timelines.is_finished(*stamp);
        let block = match state
            .recent
            .iter()
            .rposition(|block| block.len == len && block.stamps.iter().all(ready))
        {
            Some(at) => state.recent.swap_remove(at),
            None => {
                let mut address = self.choose(&mut state, len, user)?;
                if state.heap(len).has_large_pages()
                    && let Some(first) = address
                {
                    address = self.spare_large_pages(&mut state, first, len, user)?;
                }
                // Other threads may have allocated while the search let go of the lock.
                let address = address
                    .filter(|_| state.admits(len))
                    .ok_or_else(|| self.out_of_memory(&state, bytes))?;
                state.heap(len).take(address, len)
            }
        };
        state.stats.live += len;
        state.stats.peak_live = state.stats.peak_live.max(state.stats.live);
        self.report_to_profiler(&state);
        drop(state);
        if timeline.is_none()
            && !block.stamps.is_empty()
            && let Err(cause) = self.timelines.wait(&block.stamps)
        {
            self.free_packed(block);
            return Err(cause);
        }
        Ok(block)
    }

    #[inline]
    fn free_packed(&self, mut block: Block) {
        block.stamps.remove_if(|stamp| self.timelines.is_finished(stamp));
        let mut state = self.state.lock();
        state.stats.live -= block.len;
        self.report_to_profiler(&state);
        if state.recent.len() == RECENT {
            state.move_recent_to_heaps();
        }
        state.recent.push(block);
    }

    /// The address of `len` free, mapped bytes, by the policy above.
    #[inline(always)]
    fn choose(&self, state: &mut Locked, len: usize, user: User) -> Outcome<Option<usize>> {
        state.move_recent_to_heaps();
        let (heap, timeline) = (state.heap(len), user.timeline());
        let lowest = timeline.and_then(|timeline| heap.lowest_fit(len, timeline));
        let fit = lowest.or_else(|| heap.best_fit(len, timeline));
        fit.map_or_else(|| self.find(state, len, user), |fit| Ok(Some(fit)))
    }

    /// Steps 2 to 4 of the policy, for when no cached block is known to be free of work.
    #[cold]
    fn find(&self, state: &mut Locked, len: usize, user: User) -> Outcome<Option<usize>> {
        let ready = |stamp| user.has_waited_for(stamp);
        self.forget_finished_work(state)?;
        let heap = state.heap(len);
        let cached = heap.best_fit(len, None).or_else(|| match heap.busy_bytes() {
            0 => None,
            _ => heap.find_run(len, false, ready),
        });
        let may_wait = !matches!(user, User::HostAtOnce);
        let crowded = may_wait && heap.busy_bytes() >= self.allowance(len);
        if let Some(address) = cached.or_else(|| crowded.then(|| heap.oldest_busy(len))?) {
            return Ok(Some(address));
        }
        let mut resizing = MutexGuard::unlocked(state, || self.resizing.lock());
        let grown = self.grow(state, len, &ready)?;
        if let Some(address) =
            grown.or_else(|| may_wait.then(|| state.heap(len).oldest_busy(len))?)
        {
            return Ok(Some(address));
        }
        self.make_room(&mut resizing, state, len, may_wait, |state| {
            self.grow(state, len, &|_| may_wait)
        })
    }

    /// How much cached memory may be waiting for work before a request of `len` bytes waits too. It is
    /// enough for a few batches in flight, but a bound on how far the host can run ahead.
    fn allowance(&self, len: usize) -> usize {
        len.saturating_mul(4).max(if self.space == Space::Device { 256 << 20 } else { 64 << 20 })
    }

    /// Asks the device which of the work on cached memory has finished, and drops its stamps.
    fn forget_finished_work(&self, state: &mut Locked) -> Outcome {
        let work = state.outstanding();
        if work.is_empty() {
            return Ok(());
        }
        let refresh = || work.iter().try_for_each(|stamp| self.timelines.refresh(stamp.timeline));
        MutexGuard::unlocked(state, refresh)?;
        state.move_recent_to_heaps();
        for heap in &mut state.heaps {
            heap.forget_finished(|stamp| self.timelines.is_finished(stamp));
        }
        Ok(())
    }

    fn out_of_memory(&self, state: &State, requested: usize) -> Cause {
        let pool = if self.space == Space::Device { "device" } else { "pinned" };
        let MemoryStats { live, limit, .. } = state.stats;
        Box::new(ErrorKind::OutOfMemory {
            pool,
            requested,
            live,
            cached: state.stats.cached(),
            limit,
            arrays: self.ledger.as_ref().map(Ledger::report),
        })
    }
}
