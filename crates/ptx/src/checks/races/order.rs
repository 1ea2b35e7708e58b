//! Which accesses happen before those that a block's threads make now.
//!
//! A block has one time, which goes up when any of its threads synchronise. Nearly all order comes from the
//! last barrier of the whole block and the last meeting of each whole warp, and those are two plain numbers.
//! The rest is in [`Clock`]s, which are empty in a kernel that has no fences and no partial barriers.

use std::array::from_fn;

use super::clock::Clock;
use super::record::Record;
use crate::ir::Scope;
use crate::registers::{LANES, lanes_of};

/// What some threads know beyond their block's barrier and their warp's meeting.
#[derive(Clone, Default)]
struct View {
    /// The accesses that happen before theirs.
    known: Clock,
    /// What strong reads have seen released. A fence makes it known.
    observed: Clock,
    /// What has been fenced, by these threads or by any that they have waited for. A strong write releases it.
    fenced: Released,
}

/// Accesses that have been made visible to the block, and those among them that are visible to the device.
#[derive(Clone, Default)]
pub struct Released {
    pub block: Clock,
    pub device: Clock,
}

#[derive(Clone, Default)]
struct WarpOrder {
    /// The time at which all its lanes last met.
    met: u32,
    /// Disjoint sets of lanes, with their views. Other lanes have an empty one.
    views: Vec<(u32, View)>,
}

pub struct Order {
    pub block: u64,
    time_bits: u32,
    /// The stamp of this block's time 0.
    first_stamp: u32,
    now: u32,
    /// Whether an access has been stamped with the present time.
    is_now_used: bool,
    /// The time at which the whole block last met.
    barrier: u32,
    warps: Vec<WarpOrder>,
    /// What the warps have brought to each barrier that has a count of threads.
    arrivals: [View; 16],
    /// Whether any of these has a view.
    has_views: bool,
}

impl View {
    fn join(&mut self, other: &Self) {
        self.known.join(&other.known);
        self.observed.join(&other.observed);
        self.fenced.block.join(&other.fenced.block);
        self.fenced.device.join(&other.fenced.device);
    }
}

impl WarpOrder {
    #[inline]
    fn view(&self, lane: usize) -> Option<&View> {
        self.views.iter().find(|(lanes, _)| lanes >> lane & 1 == 1).map(|(_, view)| view)
    }

    /// All that any of the lanes has.
    fn joined(&self, lanes: u32) -> View {
        let mut all = View::default();
        self.views.iter().filter(|one| one.0 & lanes != 0).for_each(|(_, view)| all.join(view));
        all
    }

    fn set(&mut self, lanes: u32, view: View) {
        self.views.retain_mut(|(others, _)| {
            *others &= !lanes;
            *others != 0
        });
        self.views.push((lanes, view));
    }
}

impl Order {
    pub fn new(warps: usize, time_bits: u32) -> Self {
        Self {
            block: 0,
            time_bits,
            first_stamp: 0,
            now: 0,
            is_now_used: false,
            barrier: 0,
            warps: vec![WarpOrder::default(); warps],
            arrivals: Default::default(),
            has_views: false,
        }
    }

    pub fn start(&mut self, block: u64) {
        (self.block, self.first_stamp) = (block, (block << self.time_bits) as u32);
        (self.now, self.barrier, self.is_now_used) = (0, 0, false);
        self.warps.iter_mut().for_each(|warp| warp.met = 0);
        if std::mem::take(&mut self.has_views) {
            self.warps.iter_mut().for_each(|warp| warp.views.clear());
            self.arrivals = Default::default();
        }
    }

    /// The stamp for an access that is made now. There is none once the block's time has outgrown its bits.
    #[inline(always)]
    pub fn stamp(&mut self) -> Option<u32> {
        self.is_now_used = true;
        (self.now >> self.time_bits == 0 && self.time_bits > 0)
            .then_some(self.first_stamp | self.now)
    }

    #[inline(always)]
    pub fn block_of(&self, record: Record) -> u64 {
        (record.stamp() >> self.time_bits).into()
    }

    /// Whether all the lanes of a warp know the same.
    #[inline(always)]
    pub fn is_plain(&self, warp: usize) -> bool {
        matches!(self.warps[warp].views[..], [] | [(u32::MAX, _)])
    }

    /// Whether `old` happens before `new`, which is being made now.
    #[inline(always)]
    pub fn precedes(&self, old: Record, new: Record) -> bool {
        // For another block's record, this is more than any time.
        let time = old.stamp() ^ self.first_stamp;
        let warp = &self.warps[new.warp()];
        let limit = match (old.thread() == new.thread(), old.warp() == new.warp()) {
            (true, _) => self.now + 1,
            (_, true) => warp.met.max(self.barrier),
            _ => self.barrier,
        };
        time < limit || (self.has_views && self.is_known(old, new))
    }

    fn is_known(&self, old: Record, new: Record) -> bool {
        let time = old.stamp() & !(!0 << self.time_bits);
        let view = self.warps[new.warp()].view(new.thread() % LANES);
        view.is_some_and(|view| view.known.knows(self.block_of(old), old.thread(), time))
    }

    /// Whether a warp knows of some thread's accesses only by a clock.
    #[inline(always)]
    pub fn has_clock(&self, warp: usize) -> bool {
        self.has_views
            && (!self.is_plain(warp)
                || self.warps[warp].views.iter().any(|one| !one.1.known.is_empty()))
    }

    /// 0 for two accesses of one warp, 1 for two of one block, and 2 for others.
    #[inline(always)]
    pub fn distance(&self, one: Record, other: Record) -> u8 {
        if self.block_of(one) == self.block_of(other) {
            (one.warp() != other.warp()).into()
        } else {
            2
        }
    }

    /// Gives a time that is after all accesses so far.
    #[inline(always)]
    fn tick(&mut self) -> u32 {
        self.now =
            (self.now + u32::from(std::mem::take(&mut self.is_now_used))).min(1 << self.time_bits);
        self.now
    }

    /// What some lanes of a warp have done so far, and what they know of the others by their last meeting.
    fn past_of(&mut self, warp: usize, lanes: u32) -> Clock {
        let (now, met) = (self.tick(), self.warps[warp].met);
        Clock::of_warp(
            self.block,
            warp,
            from_fn(|lane| if lanes >> lane & 1 == 1 { now } else { met }),
        )
    }

    fn set(&mut self, warp: usize, lanes: u32, view: View) {
        self.has_views = true;
        self.warps[warp].set(lanes, view);
    }

    /// Lanes that have ended count as having met the others.
    #[inline]
    pub fn meet(&mut self, warp: usize, lanes: u32, is_whole: bool) {
        if is_whole {
            self.warps[warp].met = self.tick();
            if !self.is_plain(warp) {
                self.set(warp, u32::MAX, self.warps[warp].joined(u32::MAX));
            }
        } else if lanes.count_ones() > 1 {
            let mut view = self.warps[warp].joined(lanes);
            view.known.join(&self.past_of(warp, lanes));
            self.set(warp, lanes, view);
        }
    }

    pub fn arrive(&mut self, warp: usize, barrier: usize) {
        let mut view = self.warps[warp].joined(u32::MAX);
        view.known.join(&self.past_of(warp, u32::MAX));
        self.arrivals[barrier].join(&view);
        self.has_views = true;
    }

    pub fn open(&mut self, barrier: usize, warps: u32, is_whole: bool) {
        if is_whole {
            self.barrier = self.tick();
        }
        if self.has_views {
            let mut all = std::mem::take(&mut self.arrivals[barrier]);
            if is_whole {
                self.warps.iter().for_each(|warp| all.join(&warp.joined(u32::MAX)));
            }
            lanes_of(warps).for_each(|warp| self.warps[warp].set(u32::MAX, all.clone()));
        }
    }

    /// All that happens before the present of some lanes, which have this view.
    fn all_before(&mut self, warp: usize, lanes: u32, view: &View) -> Clock {
        let mut all = self.past_of(warp, lanes);
        all.join(&Clock::of_block(self.block, self.barrier));
        all.join(&view.known);
        all
    }

    /// A GPU fences for all the lanes that run the instruction together, and so does this.
    pub fn fence(&mut self, warp: usize, lanes: u32, scope: Scope) {
        let mut view = self.warps[warp].joined(lanes);
        view.known.join(&std::mem::take(&mut view.observed));
        view.fenced.block = self.all_before(warp, lanes, &view);
        if scope == Scope::Device {
            view.fenced.device = view.fenced.block.clone();
        }
        self.set(warp, lanes, view);
    }

    /// What a thread's strong write makes visible to those who read it. One that `releases` has its own fence.
    pub fn released_by(&mut self, thread: usize, scope: Scope, releases: bool) -> Released {
        let (warp, lane) = (thread / LANES, thread % LANES);
        let mut view = self.warps[warp].view(lane).cloned().unwrap_or_default();
        if releases {
            let all = self.all_before(warp, 1 << lane, &view);
            view.fenced = Released { block: all.clone(), device: all };
        }
        if scope == Scope::Block {
            view.fenced.device = Clock::default();
        }
        view.fenced
    }

    /// A thread's strong read has seen a write that released `clock`. Unless it `acquires`, that takes effect
    /// at the thread's next fence.
    pub fn observe(&mut self, thread: usize, clock: &Clock, acquires: bool) {
        let (warp, lane) = (thread / LANES, thread % LANES);
        let mut view = self.warps[warp].view(lane).cloned().unwrap_or_default();
        let ours = if acquires { &mut view.known } else { &mut view.observed };
        let before = ours.clone();
        ours.join(clock);
        if !ours.is(&before) {
            self.set(warp, 1 << lane, view);
        }
    }
}
