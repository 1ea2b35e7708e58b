//! The checks that watch a launch, beside that of bounds, which the machine makes itself.
//!
//! The machine tells a block's [`Checks`] of each access, as a [`Touch`], and of all else that matters, as an
//! [`Event`]. Each check has its own files, and changes nothing that the kernel can see. It reports only what is
//! a mistake whatever the schedule, so where it cannot be sure it keeps quiet.

mod findings;
mod footprint;
mod races;
mod unset;

use std::ops::Range;

use parking_lot::Mutex;

use crate::ir::{Copies, Scope};
use crate::kernel::{Kernel, Site, Step};
use crate::launch::{Launch, Touched};
use crate::machine::{Area, Region, Run};
use crate::registers::{LANES, Location, Registers};
use crate::vectors::vector_functions;
use findings::{Findings, Reported};
use footprint::Footprint;
use races::{GlobalShadow, Races};
use unset::Unset;

/// The accesses that some lanes of a warp are about to make in one region.
pub struct Touch<'t, 'a> {
    pub site: &'t Site,
    pub step: &'t Step,
    pub pc: usize,
    pub warp: usize,
    pub lanes: u32,
    /// Of each lane's access.
    pub bytes: usize,
    /// The registers that the elements go to or come from.
    pub data: &'t [Location],
    pub region: Region<'a>,
    /// Each lane's access is at the host's address `host` plus its offset. The lanes that take no part have the
    /// offset of one that does.
    pub host: usize,
    pub offsets: [u32; LANES],
    /// Whether all 32 lanes take part, and each one's bytes follow those of the one before.
    pub is_run: bool,
}

impl Touch<'_, '_> {
    #[inline(always)]
    pub fn host(&self, lane: usize) -> usize {
        self.host + self.offsets[lane % LANES] as usize
    }

    /// The host's addresses from the first byte that any lane touches to the last.
    #[inline(always)]
    fn span(&self) -> Range<usize> {
        let (least, greatest) = match self.is_run {
            true => (self.offsets[0], self.offsets[LANES - 1]),
            false => extremes(&self.offsets),
        };
        self.host + least as usize..self.host + greatest as usize + self.bytes
    }
}

vector_functions! {
    fn extremes(offsets: &[u32; LANES]) -> (u32, u32) {
        (offsets.iter().fold(u32::MAX, |least, &x| least.min(x)), offsets.iter().fold(0, |most, &x| most.max(x)))
    }
}

/// Makes the accesses of a [`Touch`], when the checks are ready for them.
pub trait Transfer {
    fn run(&mut self, lanes: u32);

    /// A bit for each of a lane's bytes that its write would change.
    fn changes(&self, lane: usize) -> u32;
}

pub enum Event {
    /// Some lanes have waited for each other. They are *whole* if the warp has no others left.
    Met {
        warp: usize,
        lanes: u32,
        is_whole: bool,
    },
    /// A warp has reached a barrier that has a count of threads.
    Arrived {
        warp: usize,
        barrier: usize,
    },
    /// A barrier lets some warps go. They are *whole* if the block has no others left.
    Opened {
        barrier: usize,
        warps: u32,
        is_whole: bool,
    },
    Fenced {
        warp: usize,
        lanes: u32,
        scope: Scope,
    },
    Copies {
        warp: usize,
        lanes: u32,
        copies: Copies,
    },
    /// `malloc` has given these addresses.
    Allocated(Range<usize>),
    /// These bytes of shared memory have values before the block starts.
    SharedIsSet(Range<usize>),
    /// A function has been entered, and has this part of the stack.
    Entered {
        warp: usize,
        lanes: u32,
        stack: Range<usize>,
    },
    /// Eight bytes of an argument or a result have been copied within the stack.
    Passed {
        warp: usize,
        lanes: u32,
        from: usize,
        to: usize,
    },
    /// A register has got its value back after a recursive call.
    Restored {
        warp: usize,
        lane: usize,
        register: Location,
    },
}

/// Where a byte of one lane's stack is among those of its warp. The lanes take turns, 32 bytes at a time.
#[inline(always)]
pub fn stack_place(offset: usize, lane: usize) -> usize {
    (offset / 32 * LANES + lane) * 32 + offset % 32
}

/// What the checks of a launch's blocks share.
pub struct LaunchChecks {
    shadow: Option<GlobalShadow>,
    reported: Mutex<Reported>,
    footprint: Mutex<Footprint>,
}

impl LaunchChecks {
    pub fn new(launch: &Launch, blocks: u64) -> Self {
        let shadow = launch.finds_races.then(|| GlobalShadow::new(blocks));
        Self { shadow, reported: Mutex::default(), footprint: Mutex::default() }
    }

    pub fn footprint(self, kernel: &Kernel) -> Vec<Touched> {
        self.footprint.into_inner().into_ranges(kernel)
    }
}

/// The checks of one block after another.
pub struct Checks<'a> {
    findings: Findings<'a>,
    races: Option<Box<Races<'a>>>,
    unset: Option<Box<Unset<'a>>>,
    footprint: Option<Footprint>,
}

impl<'a> Checks<'a> {
    pub fn new(run: &'a Run<'a>, shared_bytes: usize) -> Self {
        Self {
            findings: Findings::new(run),
            races: run
                .checks
                .shadow
                .as_ref()
                .map(|global| Races::new(run, global, shared_bytes).into()),
            unset: run.launch.marks.map(|marks| Unset::new(run, marks, shared_bytes).into()),
            footprint: run.launch.takes_footprint.then(Footprint::default),
        }
    }

    pub fn start(&mut self, block: u64) {
        self.findings.block = block;
        self.races.iter_mut().for_each(|races| races.start(block));
        self.unset.iter_mut().for_each(|unset| unset.start());
    }

    pub fn finish(self) {
        if let Some(footprint) = self.footprint {
            self.findings.run.checks.footprint.lock().merge(footprint);
        }
    }

    #[inline(always)]
    pub fn tell(&mut self, event: Event) {
        if let Some(races) = &mut self.races {
            races.tell(&event);
        }
        if let Some(unset) = &mut self.unset {
            unset.tell(&event);
        }
    }

    /// Whether [`before`](Self::before) must be called.
    #[inline(always)]
    pub fn follows_steps(&self) -> bool {
        self.unset.as_ref().is_some_and(|unset| unset.has_taints())
    }

    /// Comes before a step. The lanes of `path` are at it, and those of `lanes` pass its guard.
    pub fn before(&mut self, warp: usize, pc: usize, registers: &Registers, path: u32, lanes: u32) {
        if let Some(unset) = self.unset.as_mut().filter(|unset| unset.is_tainted(warp)) {
            unset.follow(&mut self.findings, warp, pc, registers, path, lanes);
        }
    }

    /// Has `transfer` make each lane's access, once.
    #[inline(always)]
    pub fn access(&mut self, touch: &Touch<'_, 'a>, transfer: &mut impl Transfer) {
        if let Some(footprint) =
            self.footprint.as_mut().filter(|_| touch.region.area == Area::Global)
        {
            footprint.add(touch);
        }
        if let Some(unset) = &mut self.unset {
            unset.access(&self.findings, touch);
        }
        // Only one thread has a stack, and nobody writes what may only be read.
        let can_race = touch.region.is_writable && touch.region.area != Area::Local;
        match self.races.as_mut().filter(|_| can_race) {
            Some(races) => races.access(&mut self.findings, touch, transfer),
            None => transfer.run(touch.lanes),
        }
    }

    /// Follows a shuffle, a vote or the like. Each part is a step and its lanes. A lane's result depends on the
    /// values of its `sources`, and the lanes of `absent` have read one that took no part.
    #[inline(always)]
    pub fn exchanged(
        &mut self,
        warp: usize,
        parts: &[(usize, u32)],
        sources: &[u32; LANES],
        absent: u32,
    ) {
        if let Some(unset) =
            self.unset.as_mut().filter(|unset| absent != 0 || unset.is_tainted(warp))
        {
            unset.exchange(warp, parts, sources);
        }
    }

    /// `printf` shows the byte at `host`.
    pub fn printed(&mut self, warp: usize, lane: usize, pc: usize, region: &Region, host: usize) {
        if let Some(unset) = &mut self.unset {
            unset.print(&mut self.findings, warp, lane, pc, region, host);
        }
    }
}
