//! One block: its registers and shared memory, the turns of its warps, and its barriers.

use super::regions::Region;
use super::step::prepare;
use super::warp::{State, TURN, Warp};
use super::{Attempt, Run, mistake, unflatten};
use crate::checks::{Checks, Event};
use crate::error::{Fault, FaultKind};
use crate::ir::{BarrierKind, Op, Slot};
use crate::registers::{LANES, Registers, Row, first_lane, lanes_of};

/// What the warps of a block share, apart from their registers.
pub struct Context<'a> {
    pub run: &'a Run<'a>,
    pub index: [u32; 3],
    pub shared: Vec<u64>,
    /// The place in that memory of each of the kernel's shared variables.
    pub shared_slots: Vec<Slot>,
    /// For each site, the region that it used last.
    pub regions: Vec<Region<'a>>,
    pub checks: Checks<'a>,
    /// The thread-instructions of all the blocks that have run here.
    pub executed: u64,
    /// Whether a thread has looked at global memory by a strong access in this round of turns, and whether
    /// one has stored to it.
    pub has_polled: bool,
    pub has_stored: bool,
}

/// The warps that have reached one of the 16 barriers since it last let them go.
#[derive(Clone, Copy, Default)]
struct Arrivals {
    /// A bit for each warp that is held.
    waiting: u32,
    warps: u32,
    threads: u32,
    /// How many threads it waits for, or 0 for all that have not ended.
    count: u32,
    /// The threads whose predicate was true.
    votes: u32,
    /// The instruction at which all threads must arrive, if they must.
    pc: Option<usize>,
}

/// Why a block has stopped running.
pub enum Pause {
    /// It has ended, or the launch has failed.
    Ended,
    /// It seems to be waiting for another block.
    Polling,
}

/// Runs one block after another, in the same memory.
pub struct Block<'a> {
    context: Context<'a>,
    number: u64,
    rows: Vec<Row>,
    warps: Vec<Warp>,
    /// A bit for each warp that has not ended, and the number of such threads.
    live_warps: u32,
    live_threads: u32,
    barriers: [Arrivals; 16],
    /// A bit for each barrier that has arrivals.
    busy_barriers: u32,
    dice: Option<fastrand::Rng>,
    /// The count of thread-instructions at which the block fails.
    limit: u64,
}

impl<'a> Block<'a> {
    pub fn new(run: &'a Run<'a>) -> Self {
        let (kernel, mut end) = (run.kernel, 0);
        let place = |bytes: usize| {
            let offset = end;
            end += bytes.next_multiple_of(64);
            Slot { offset, bytes }
        };
        let fixed = kernel.shared[1..].iter().map(|variable| variable.bytes);
        let shared_slots =
            std::iter::once(run.launch.shared_bytes).chain(fixed).map(place).collect();
        let context = Context {
            run,
            index: [0; 3],
            shared: vec![0; end / 8],
            shared_slots,
            regions: vec![Region::NONE; kernel.sites.len()],
            checks: Checks::new(run, end),
            executed: 0,
            has_polled: false,
            has_stored: false,
        };
        let mut rows = vec![Row::default(); kernel.base(run.warps()) as usize];
        let mut registers = Registers { rows: &mut rows, base: 0 };
        kernel.constants.iter().for_each(|&(at, bits)| registers.fill(at, u32::MAX, bits));
        prepare(&kernel.prologues[0], &mut registers, &context, 0);
        for warp in 0..run.warps() {
            registers.base = kernel.base(warp);
            prepare(&kernel.prologues[2], &mut registers, &context, warp);
        }
        Self {
            context,
            number: 0,
            rows,
            warps: (0..run.warps()).map(|index| Warp::new(kernel, index)).collect(),
            live_warps: 0,
            live_threads: 0,
            barriers: Default::default(),
            busy_barriers: 0,
            dice: None,
            limit: 0,
        }
    }

    /// Returns the number of thread-instructions.
    pub fn finish(self) -> u64 {
        self.context.checks.finish();
        self.context.executed
    }

    pub fn start(&mut self, number: u64) {
        let (run, context) = (self.context.run, &mut self.context);
        (self.number, context.index) = (number, unflatten(number, run.launch.blocks));
        // What was never written reads as NaN or −1, rather than as the last block's values.
        context.shared.fill(!0);
        context.checks.start(number);
        for (slot, _) in
            context.shared_slots.iter().zip(&run.kernel.shared).filter(|one| one.1.is_reserved)
        {
            context.shared[slot.offset / 8..][..slot.bytes / 8].fill(0);
            context.checks.tell(Event::SharedIsSet(slot.offset..slot.offset + slot.bytes));
        }
        prepare(
            &run.kernel.prologues[1],
            &mut Registers { rows: &mut self.rows, base: 0 },
            context,
            0,
        );
        let threads = run.threads();
        for warp in &mut self.warps {
            warp.start(context, u32::MAX >> (LANES - (threads - warp.index * LANES).min(LANES)));
        }
        (self.live_warps, self.live_threads) =
            (u32::MAX >> (32 - self.warps.len()), threads as u32);
        lanes_of(std::mem::take(&mut self.busy_barriers))
            .for_each(|at| self.barriers[at] = Arrivals::default());
        self.dice = run.launch.shuffle.map(|seed| fastrand::Rng::with_seed(seed ^ number));
        self.limit =
            run.launch.instruction_limit.unwrap_or(u64::MAX).saturating_add(context.executed);
    }

    pub fn run(&mut self) -> Result<Pause, Box<Fault>> {
        let run = self.context.run;
        // The rounds that polled, and those of them since the last store.
        let (mut polls, mut idle_polls) = (0, 0);
        while self.live_warps != 0 && run.fault.get().is_none() {
            let (mut left, mut has_run) = (self.live_warps, false);
            while left != 0 {
                let skipped = self.dice.as_mut().map_or(0, |dice| dice.u32(..left.count_ones()));
                let index = lanes_of(left).nth(skipped as usize).unwrap_or_default();
                left &= !(1 << index);
                if self.warps[index].can_run() {
                    self.take_turn(index).map_err(|mistake| self.fault(index, *mistake))?;
                    has_run = true;
                }
            }
            if !has_run {
                let index = first_lane(self.live_warps);
                self.deadlock(index).map_err(|mistake| self.fault(index, *mistake))?;
            }
            let has_polled = u32::from(std::mem::take(&mut self.context.has_polled));
            let has_stored = std::mem::take(&mut self.context.has_stored);
            (polls, idle_polls) =
                (polls + has_polled, if has_stored { 0 } else { idle_polls + has_polled });
            if self.live_warps != 0 && (idle_polls >= 2 || polls >= 256) {
                return Ok(Pause::Polling);
            }
        }
        Ok(Pause::Ended)
    }

    fn take_turn(&mut self, index: usize) -> Attempt {
        let turn = self.dice.as_mut().map_or(TURN, |dice| 1 << dice.u32(..=TURN.ilog2()));
        let (before, warp) = (self.warps[index].live, &mut self.warps[index]);
        warp.run(&mut self.rows, &mut self.context, turn)?;
        if self.context.executed > self.limit {
            return mistake(
                FaultKind::Other,
                0,
                "the block has passed the limit on instructions".into(),
            );
        }
        self.live_threads -= (before & !warp.live).count_ones();
        self.live_warps &= !(u32::from(warp.live == 0) << index);
        self.arrive(index)?;
        // A barrier does not wait for threads that have ended.
        lanes_of(self.busy_barriers).for_each(|number| self.open_if_full(number));
        Ok(())
    }

    /// Counts a warp as having arrived if all its lanes are at one barrier.
    fn arrive(&mut self, index: usize) -> Attempt {
        let (kernel, warp) = (self.context.run.kernel, &mut self.warps[index]);
        let Some(first) = warp.paths.first().copied() else { return Ok(()) };
        let (State::AtBarrier { number, count }, Op::Barrier(barrier)) =
            (first.state, &kernel.code[first.pc].op)
        else {
            return Ok(());
        };
        if warp.paths.iter().any(|path| path.state != first.state) {
            return Ok(());
        }
        let (number, mut registers) = (usize::from(number), warp.registers(&mut self.rows));
        let arrivals = &mut self.barriers[number];
        for path in &warp.paths {
            if barrier.is_aligned && count == 0 && *arrivals.pc.get_or_insert(path.pc) != path.pc {
                let other = kernel.describe(arrivals.pc.unwrap_or_default());
                let message = format!("not all threads reach this barrier: others wait at {other}");
                warp.pc = path.pc;
                return mistake(FaultKind::Barrier, first_lane(path.mask), message);
            }
            if barrier.kind != BarrierKind::Sync {
                let predicate = kernel.code[path.pc].operands[3];
                arrivals.votes += (registers.mask(predicate) & path.mask).count_ones();
            }
        }
        (arrivals.warps, arrivals.count) = (arrivals.warps + 1, count);
        arrivals.threads += warp.live.count_ones();
        self.busy_barriers |= 1 << number;
        if count != 0 {
            self.context.checks.tell(Event::Arrived { warp: index, barrier: number });
        }
        match barrier.kind {
            BarrierKind::Arrive => warp.pass_barrier(kernel, &mut registers, 0, 0),
            _ => arrivals.waiting |= 1 << index,
        }
        Ok(())
    }

    fn open_if_full(&mut self, number: usize) {
        let Arrivals { waiting, warps, threads, count, votes, .. } = self.barriers[number];
        if if count == 0 { threads < self.live_threads } else { 32 * warps < count } {
            return;
        }
        self.barriers[number] = Arrivals::default();
        self.busy_barriers &= !(1 << number);
        let is_whole = waiting == self.live_warps && waiting.count_ones() == warps;
        self.context.checks.tell(Event::Opened { barrier: number, warps: waiting, is_whole });
        for held in lanes_of(waiting) {
            let mut registers = self.warps[held].registers(&mut self.rows);
            self.warps[held].pass_barrier(self.context.run.kernel, &mut registers, votes, threads);
        }
    }

    /// Explains why a warp that has not ended can never go on.
    fn deadlock(&mut self, index: usize) -> Attempt {
        let path = self.warps[index].paths[0];
        let message = match path.state {
            State::AtBarrier { count, .. } => {
                let paths = self.warps.iter().flat_map(|warp| &warp.paths);
                let alike = paths.filter(|other| other.state == path.state);
                format!(
                    "not all threads reach this barrier: {} of {} wait at it, and {} have ended",
                    alike.map(|path| path.mask.count_ones()).sum::<u32>(),
                    if count == 0 { self.live_threads } else { count },
                    self.context.run.threads() as u32 - self.live_threads,
                )
            }
            _ => "not all the lanes that its mask names reach this warp-wide instruction".into(),
        };
        self.warps[index].pc = path.pc;
        mistake(FaultKind::Barrier, first_lane(path.mask), message)
    }

    fn fault(&self, warp: usize, mistake: super::Mistake) -> Box<Fault> {
        self.context.run.blame(mistake, self.number, warp, self.warps[warp].pc).into()
    }
}
