//! One block: its registers and shared memory, the turns of its gangs, and its barriers.

use super::gang::{Gang, State, TURN};
use super::spread::Window;
use super::step::prepare;
use super::{Attempt, Run, mistake, unflatten};
use crate::checks::{Checks, Event};
use crate::error::{Fault, FaultKind};
use crate::ir::{BarrierKind, Op, Slot};
use crate::masks::{GANG, Masks};
use crate::registers::{LANES, Registers, Row, first_lane, lanes_of};
use crate::types::ones;
use crate::vectors::vector_functions;

/// What the warps of a block share, apart from their registers.
pub struct Context<'a> {
    pub run: &'a Run<'a>,
    pub index: [u32; 3],
    pub shared: Vec<u64>,
    /// The place in that memory of each of the kernel's shared variables.
    pub shared_slots: Vec<Slot>,
    /// For each site, the window that it used last.
    pub windows: Vec<Window<'a>>,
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
    gangs: Vec<Gang>,
    /// The lanes with which each gang starts.
    threads: Vec<Masks>,
    /// A bit for each gang that has not ended, and for each warp that a barrier has counted and holds.
    live_gangs: u32,
    held_warps: u32,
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
            windows: vec![Window::NONE; kernel.sites.len()],
            checks: Checks::new(run, end),
            executed: 0,
            has_polled: false,
            has_stored: false,
        };
        let mut rows = vec![Row::default(); kernel.base(run.warps())];
        let mut shared = Registers { rows: &mut rows, base: 0, warps: 1, warp: 0 };
        kernel.constants.iter().for_each(|&(at, bits)| shared.fill(at, u32::MAX, bits));
        prepare(&kernel.prologues[0], &mut shared, &context, 0);
        // A shuffled order is to tell each warp from the others.
        let size = if run.launch.shuffle.is_some() { 1 } else { GANG };
        let firsts = (0..run.warps()).step_by(size);
        let gangs: Vec<_> =
            firsts.map(|first| Gang::new(kernel, first, size.min(run.warps() - first))).collect();
        let threads = gangs.iter().map(|gang| {
            prepare(&kernel.prologues[2], &mut gang.registers(&mut rows), &context, gang.first);
            let lanes = |warp: usize| {
                ones(run.threads().saturating_sub((gang.first + warp) * LANES) as u64) as u32
            };
            Masks(std::array::from_fn(lanes)) & Masks::of_warps(!(!0 << gang.warps.len()))
        });
        Self {
            threads: threads.collect(),
            context,
            number: 0,
            rows,
            gangs,
            live_gangs: 0,
            held_warps: 0,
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
        let mut shared = Registers { rows: &mut self.rows, base: 0, warps: 1, warp: 0 };
        prepare(&run.kernel.prologues[1], &mut shared, context, 0);
        self.gangs
            .iter_mut()
            .zip(&self.threads)
            .for_each(|(gang, &lanes)| gang.start(context, lanes));
        (self.live_gangs, self.held_warps) = (ones(self.gangs.len() as u64) as u32, 0);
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
        while self.live_gangs != 0 && run.fault.get().is_none() {
            let (mut left, mut has_run) = (self.live_gangs, false);
            while left != 0 {
                let skipped = self.dice.as_mut().map_or(0, |dice| dice.u32(..left.count_ones()));
                let index = lanes_of(left).nth(skipped as usize).unwrap_or_default();
                left &= !(1 << index);
                if self.gangs[index].can_run() {
                    self.take_turn(index).map_err(|mistake| self.fault(index, *mistake))?;
                    has_run = true;
                }
            }
            if !has_run {
                let index = first_lane(self.live_gangs);
                self.deadlock(index).map_err(|mistake| self.fault(index, *mistake))?;
            }
            let has_polled = u32::from(std::mem::take(&mut self.context.has_polled));
            let has_stored = std::mem::take(&mut self.context.has_stored);
            (polls, idle_polls) =
                (polls + has_polled, if has_stored { 0 } else { idle_polls + has_polled });
            if self.live_gangs != 0 && (idle_polls >= 2 || polls >= 256) {
                return Ok(Pause::Polling);
            }
        }
        Ok(Pause::Ended)
    }

    fn take_turn(&mut self, index: usize) -> Attempt {
        let turn = self.dice.as_mut().map_or(TURN, |dice| 1 << dice.u32(..=TURN.ilog2()));
        let gang = &mut self.gangs[index];
        run_gang(gang, &mut self.rows, &mut self.context, turn)?;
        if self.context.executed > self.limit {
            return mistake(
                FaultKind::Other,
                0,
                "the block has passed the limit on instructions".into(),
            );
        }
        self.live_gangs &= !(u32::from(gang.paths.is_empty()) << index);
        let mut place = 0;
        while let Some(path) = self.gangs[index].paths.get(place) {
            if let State::AtBarrier { number, count } = path.state {
                self.arrive(index, place, number.into(), count)?;
            }
            place += 1;
        }
        // A barrier does not wait for threads that have ended, so any turn may fill one.
        lanes_of(self.busy_barriers).for_each(|number| self.open_if_full(number));
        Ok(())
    }

    /// Counts those of a gang's warps as having arrived whose lanes are all at the barrier of one of its paths.
    fn arrive(&mut self, index: usize, place: usize, number: usize, count: u32) -> Attempt {
        let (kernel, gang) = (self.context.run.kernel, &mut self.gangs[index]);
        let first = gang.paths[place];
        let alike = || gang.paths.iter().filter(|path| path.state == first.state);
        let elsewhere = alike().fold(gang.live, |others, path| others & !path.lanes);
        let warps = first.lanes.warps() & !elsewhere.warps() & !(self.held_warps >> gang.first);
        let (Op::Barrier(barrier), 1..) = (&kernel.code[first.pc].op, warps) else { return Ok(()) };
        let (arrivals, arriving) = (&mut self.barriers[number], Masks::of_warps(warps));
        for path in alike().filter(|path| !(path.lanes & arriving).is_empty()) {
            if barrier.is_aligned && count == 0 && *arrivals.pc.get_or_insert(path.pc) != path.pc {
                let other = kernel.describe(arrivals.pc.unwrap_or_default());
                let (thread, pc) = (first_thread(path.lanes & arriving), path.pc);
                gang.pc = pc;
                let message = format!("not all threads reach this barrier: others wait at {other}");
                return mistake(FaultKind::Barrier, thread, message);
            }
            if barrier.kind != BarrierKind::Sync {
                let votes = gang.registers(&mut self.rows).masks(kernel.code[path.pc].operands[3]);
                arrivals.votes += (votes & path.lanes & arriving).count();
            }
        }
        (arrivals.warps, arrivals.count) = (arrivals.warps + warps.count_ones(), count);
        self.busy_barriers |= 1 << number;
        for warp in lanes_of(if count == 0 { 0 } else { warps << gang.first }) {
            self.context.checks.tell(Event::Arrived { warp, barrier: number });
        }
        if barrier.kind == BarrierKind::Arrive {
            gang.pass_barrier(kernel, &mut self.rows, warps, [0; 2]);
        } else {
            arrivals.waiting |= warps << gang.first;
            self.held_warps |= warps << gang.first;
        }
        Ok(())
    }

    fn open_if_full(&mut self, number: usize) {
        let Arrivals { waiting, warps, count, votes, .. } = self.barriers[number];
        if count == 0 && self.gangs.iter().any(Gang::can_run) || 32 * warps < count {
            return;
        }
        let is_whole = waiting
            == self.gangs.iter().fold(0, |live, gang| live | gang.live.warps() << gang.first);
        if count == 0 && !is_whole {
            return;
        }
        self.barriers[number] = Arrivals::default();
        self.busy_barriers &= !(1 << number);
        self.held_warps &= !waiting;
        self.context.checks.tell(Event::Opened { barrier: number, warps: waiting, is_whole });
        let held = |gang: &Gang| (gang.live & Masks::of_warps(waiting >> gang.first)).count();
        let threads = if votes == 0 { u32::MAX } else { self.gangs.iter().map(held).sum() };
        for gang in &mut self.gangs {
            gang.pass_barrier(
                self.context.run.kernel,
                &mut self.rows,
                waiting >> gang.first,
                [votes, threads],
            );
        }
    }

    /// Explains why a gang that has not ended can never go on.
    fn deadlock(&mut self, index: usize) -> Attempt {
        let paths = self.gangs[index].paths.iter();
        let Some(&path) = paths.min_by_key(|path| first_thread(path.lanes)) else { return Ok(()) };
        let live: u32 = self.gangs.iter().map(|gang| gang.live.count()).sum();
        let message = match path.state {
            State::AtBarrier { count, .. } => {
                let paths = self.gangs.iter().flat_map(|gang| &gang.paths);
                let alike = paths.filter(|other| other.state == path.state);
                format!(
                    "not all threads reach this barrier: {} of {} wait at it, and {} have ended",
                    alike.map(|path| path.lanes.count()).sum::<u32>(),
                    if count == 0 { live } else { count },
                    self.context.run.threads() as u32 - live,
                )
            }
            _ => "not all the lanes that its mask names reach this warp-wide instruction".into(),
        };
        self.gangs[index].pc = path.pc;
        mistake(FaultKind::Barrier, first_thread(path.lanes), message)
    }

    fn fault(&self, gang: usize, mistake: super::Mistake) -> Box<Fault> {
        let Gang { first, pc, .. } = self.gangs[gang];
        self.context.run.blame(mistake, self.number, first, pc).into()
    }
}

vector_functions! {
    fn run_gang(gang: &mut Gang, rows: &mut [Row], context: &mut Context, turn: u32) -> Attempt {
        gang.run(&mut gang.registers(rows), context, turn)
    }
}

/// The first of some lanes, counted through their gang.
fn first_thread(lanes: Masks) -> usize {
    lanes.iter().next().map_or(0, |(warp, lanes)| warp * LANES + first_lane(lanes))
}
