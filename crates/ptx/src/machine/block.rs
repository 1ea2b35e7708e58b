//! One block: its shared memory, the turns of its warps, and its barriers.

use std::cell::Cell;

use super::warp::{State, Warp};
use super::{Mistake, Run, Step, mistake, unflatten};
use crate::error::{Fault, FaultKind};
use crate::lanes::{LANES, lanes_of};
use crate::program::{BarrierKind, Op, Slot};

/// A warp's turn ends after this many backward branches, since it may be waiting for another warp.
const TURN: u32 = 4096;
/// A thread keeps warps of up to this many bytes between launches.
const MOST_KEPT_BYTES: usize = 8 << 20;

thread_local! {
    static KEPT_WARPS: Cell<Vec<Warp>> = const { Cell::new(Vec::new()) };
}

/// What the warps of a block share.
pub struct Context<'a> {
    pub run: &'a Run<'a>,
    pub index: [u32; 3],
    pub shared: Vec<u64>,
    /// The place in that memory of each of the kernel's shared variables.
    pub shared_slots: Vec<Slot>,
    /// The thread-instructions of all the blocks that this thread has run.
    pub executed: u64,
}

/// The warps that have reached one of the 16 barriers since it last let them go.
#[derive(Clone, Copy, Default)]
struct Arrivals {
    /// A bit for each warp that is held.
    waiting: u32,
    warps: u32,
    threads: u32,
    /// The threads whose predicate was true.
    votes: u32,
    /// The instruction at which all threads must arrive, if they must.
    pc: Option<usize>,
}

/// Runs one block after another, in the same memory.
pub struct Block<'a> {
    context: Context<'a>,
    threads: u32,
    warps: Vec<Warp>,
    barriers: [Arrivals; 16],
}

impl<'a> Block<'a> {
    pub fn new(run: &'a Run<'a>) -> Self {
        let fixed = run.kernel.shared[1..].iter().map(|(_, bytes)| *bytes);
        let mut end = 0;
        let place = |bytes: usize| {
            let offset = end;
            end += bytes.next_multiple_of(8);
            Slot { offset, bytes }
        };
        let shared_slots =
            std::iter::once(run.launch.shared_bytes).chain(fixed).map(place).collect();
        let mut warps = KEPT_WARPS.try_with(Cell::take).unwrap_or_default();
        warps.resize_with(warps.len().max(run.thread_indices.len()), Warp::default);
        Self {
            context: Context {
                run,
                index: [0; 3],
                shared: vec![0; end / 8],
                shared_slots,
                executed: 0,
            },
            threads: run.launch.threads.iter().product(),
            warps,
            barriers: Default::default(),
        }
    }

    /// Returns the number of thread-instructions.
    pub fn finish(self) -> u64 {
        if self.warps.iter().map(Warp::bytes).sum::<usize>() <= MOST_KEPT_BYTES {
            let _ = KEPT_WARPS.try_with(|kept| kept.set(self.warps));
        }
        self.context.executed
    }

    pub fn run(&mut self, number: u64) -> Result<(), Box<Fault>> {
        let run = self.context.run;
        self.context.index = unflatten(number, run.launch.blocks);
        // What was never written reads as NaN or −1, rather than as the last block's values.
        self.context.shared.fill(!0);
        self.barriers = Default::default();
        let mut order: Vec<usize> = (0..run.thread_indices.len()).collect();
        for &index in &order {
            let lanes = (self.threads - (index * LANES) as u32).min(32);
            self.warps[index].start(run.kernel, index, u32::MAX >> (32 - lanes));
        }
        let mut dice = run.launch.shuffle.map(|seed| fastrand::Rng::with_seed(seed ^ number));
        let limit =
            run.launch.instruction_limit.unwrap_or(u64::MAX).saturating_add(self.context.executed);
        while run.fault.get().is_none() {
            order.retain(|&index| self.warps[index].live != 0);
            dice.iter_mut().for_each(|dice| dice.shuffle(&mut order));
            let mut has_run = false;
            for &index in &order {
                if self.warps[index].can_run() {
                    let turn = dice.as_mut().map_or(TURN, |dice| 1 << dice.u32(..=TURN.ilog2()));
                    self.take_turn(index, turn, limit)
                        .map_err(|mistake| self.fault(index, *mistake))?;
                    has_run = true;
                }
            }
            if !has_run {
                let Some(&index) = order.iter().min() else { break };
                return self.deadlock(index).map_err(|mistake| self.fault(index, *mistake));
            }
        }
        Ok(())
    }

    fn take_turn(&mut self, index: usize, turn: u32, limit: u64) -> Step {
        self.warps[index].run(&mut self.context, turn)?;
        if self.context.executed > limit {
            return mistake(
                FaultKind::Other,
                0,
                "the block has passed the limit on instructions".into(),
            );
        }
        self.arrive(index)
    }

    /// Counts a warp as having arrived if all its lanes are at one barrier, and opens that if it is full.
    fn arrive(&mut self, index: usize) -> Step {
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
        let arrivals = &mut self.barriers[number];
        for path in warp.paths.clone() {
            if barrier.is_aligned && count == 0 && *arrivals.pc.get_or_insert(path.pc) != path.pc {
                let other =
                    kernel.module.describe(kernel.code[arrivals.pc.unwrap_or_default()].place);
                let message = format!("not all threads reach this barrier: others wait at {other}");
                warp.pc = path.pc;
                return mistake(FaultKind::Barrier, path.first_lane(), message);
            }
            let predicate = kernel.code[path.pc].registers[3];
            arrivals.votes +=
                (warp.registers(kernel, path.frame).mask(predicate) & path.mask).count_ones();
        }
        arrivals.warps += 1;
        arrivals.threads += warp.live.count_ones();
        match barrier.kind {
            BarrierKind::Arrive => warp.pass_barrier(kernel, 0, 0),
            _ => arrivals.waiting |= 1 << index,
        }
        let is_full = if count == 0 {
            arrivals.threads == self.threads
        } else {
            32 * arrivals.warps >= count
        };
        if is_full {
            let Arrivals { waiting, threads, votes, .. } = std::mem::take(arrivals);
            lanes_of(waiting)
                .for_each(|held| self.warps[held].pass_barrier(kernel, votes, threads));
        }
        Ok(())
    }

    /// Explains why a warp that has not ended can never go on.
    fn deadlock(&mut self, index: usize) -> Step {
        let Some(path) = self.warps[index].paths.first().copied() else { return Ok(()) };
        let with_state = |warp: &Warp| -> u32 {
            let paths = warp.paths.iter().filter(|other| other.state == path.state);
            paths.map(|path| path.mask.count_ones()).sum()
        };
        let warps = &self.warps[..self.context.run.thread_indices.len()];
        let message = match path.state {
            State::AtBarrier { count, .. } => {
                let ended =
                    self.threads - warps.iter().map(|warp| warp.live.count_ones()).sum::<u32>();
                format!(
                    "not all threads reach this barrier: {} of {} wait at it, and {ended} have ended",
                    warps.iter().map(with_state).sum::<u32>(),
                    if count == 0 { self.threads } else { count },
                )
            }
            _ => "not all the lanes that its mask names reach this warp-wide instruction".into(),
        };
        self.warps[index].pc = path.pc;
        mistake(FaultKind::Barrier, path.first_lane(), message)
    }

    fn fault(
        &self,
        warp: usize,
        Mistake { kind, message, parameter, offset, lane }: Mistake,
    ) -> Box<Fault> {
        let Run { kernel, thread_indices, .. } = self.context.run;
        Box::new(Fault {
            kind,
            message,
            parameter,
            offset,
            address: None,
            other: None,
            sequel: String::new(),
            block: self.context.index,
            thread: thread_indices[warp].map(|row| row.0[lane]),
            place: kernel.module.describe(kernel.code[self.warps[warp].pc].place),
        })
    }
}
