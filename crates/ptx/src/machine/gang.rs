//! A *gang* of up to eight warps, and the choice of which of its lanes run next.
//!
//! Lanes that are at the same instruction form a *path*. The path that is furthest behind runs first, so
//! lanes that have parted meet again where their branches join. One that has used up a turn goes after
//! the others, so a lane may wait for another of its own warp, as it may on a GPU.

use super::Attempt;
use super::block::Context;
use super::call::Calls;
use crate::checks::{Event, stack_place};
use crate::ir::{Barrier, BarrierKind, Op};
use crate::kernel::Kernel;
use crate::masks::Masks;
use crate::registers::{Registers, Row};

/// A gang's turn ends after this many backward branches, since it may be waiting for another gang.
pub const TURN: u32 = 4096;

/// One call of a function.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Frame {
    pub function: u32,
    pub depth: u32,
    /// Where its part of the stack starts.
    pub stack: u32,
}

#[derive(Clone, Copy)]
pub struct Path {
    pub pc: usize,
    /// Never empty.
    pub lanes: Masks,
    pub frame: Frame,
    pub state: State,
}

#[derive(Clone, Copy, PartialEq)]
pub enum State {
    Ready,
    /// Ready, once the other paths have had a turn.
    Yielded,
    /// Waits for other lanes to reach a shuffle, a vote or the like.
    Exchanging,
    /// A count of 0 stands for all the block's threads.
    AtBarrier {
        number: u8,
        count: u32,
    },
}

impl Path {
    pub fn can_run(&self) -> bool {
        matches!(self.state, State::Ready | State::Yielded)
    }
}

#[derive(Default)]
pub struct Warp {
    /// The stacks of all its lanes, as [`stack_place`] interleaves them.
    pub stack: Vec<u64>,
    /// Each lane's calls, once any lane has made one.
    pub calls: Vec<Calls>,
}

#[derive(Default)]
pub struct Gang {
    /// The number in the block of its first warp.
    pub first: usize,
    pub warps: Vec<Warp>,
    /// The first of its own rows.
    base: usize,
    /// The lanes that have not ended.
    pub live: Masks,
    /// The step that ran last, to which a mistake belongs.
    pub pc: usize,
    /// All the live lanes, apart from those that are running.
    pub paths: Vec<Path>,
}

impl Gang {
    pub fn new(kernel: &Kernel, first: usize, warps: usize) -> Self {
        let warps = (0..warps).map(|_| Warp::default()).collect();
        Self { first, warps, base: kernel.base(first), ..Self::default() }
    }

    pub fn start(&mut self, context: &mut Context, live: Masks) {
        let path = Path { pc: 0, lanes: live, frame: Frame::default(), state: State::Ready };
        self.live = live;
        self.paths.push(path);
        if context.run.kernel.functions.len() > 1 {
            self.warps.iter_mut().for_each(|warp| warp.calls.clear());
        }
        self.enter(context, &path);
    }

    /// Gives the function that `path` has entered its part of the stack.
    #[inline]
    pub fn enter(&mut self, context: &mut Context, path: &Path) {
        let bytes = context.run.kernel.functions[path.frame.function as usize].stack_bytes;
        if bytes == 0 {
            return;
        }
        for (warp, lanes) in path.lanes.iter() {
            let (stack, words) = (
                path.frame.stack as usize..path.frame.stack as usize + bytes,
                &mut self.warps[warp].stack,
            );
            words.resize(words.len().max(stack_place(stack.end, 0) / 8), 0);
            context.checks.tell(Event::Entered { warp: self.first + warp, lanes, stack });
        }
    }

    #[inline(always)]
    pub fn registers<'a>(&self, rows: &'a mut [Row]) -> Registers<'a> {
        Registers { rows, base: self.base, warps: self.warps.len(), warp: 0 }
    }

    pub fn can_run(&self) -> bool {
        self.paths.iter().any(Path::can_run)
    }

    /// Runs until all lanes have ended or wait, or until `turn` backward branches have been taken.
    #[inline(always)]
    pub fn run(
        &mut self,
        registers: &mut Registers,
        context: &mut Context,
        mut turn: u32,
    ) -> Attempt {
        while turn > 0 {
            let (path, meeting) = match self.paths[..] {
                [] | [Path { state: State::AtBarrier { .. }, .. }] => return Ok(()),
                [path @ Path { state: State::Ready, .. }] => {
                    self.paths.clear();
                    (path, usize::MAX)
                }
                _ => match self.take_next(registers, context) {
                    Some(next) => next,
                    None => return Ok(()),
                },
            };
            self.follow(registers, context, path, meeting, &mut turn)?;
        }
        self.finish_exchanges(registers, context);
        Ok(())
    }

    /// Removes the ready path that is furthest behind, with all the others that have got to the same place.
    /// Also gives the next place at which a path is ready.
    #[inline(always)]
    fn take_next(
        &mut self,
        registers: &mut Registers,
        context: &mut Context,
    ) -> Option<(Path, usize)> {
        let is_ready = |path: &Path| matches!(path.state, State::Ready);
        if !self.paths.iter().any(is_ready) && !self.finish_exchanges(registers, context) {
            let yielded = self.paths.iter_mut().filter(|path| path.can_run());
            yielded.for_each(|path| path.state = State::Ready);
        }
        let key = |path: &Path| u64::from(!path.frame.depth) << 32 | path.pc as u64;
        let ready = self.paths.iter().enumerate().filter(|(_, path)| is_ready(path));
        let mut next = self.paths.swap_remove(ready.min_by_key(|(_, path)| key(path))?.0);
        let mut meeting = usize::MAX;
        for place in (0..self.paths.len()).rev() {
            match &self.paths[place] {
                other if other.frame != next.frame => {}
                other if other.pc == next.pc && other.can_run() => {
                    next.lanes = next.lanes | self.paths.swap_remove(place).lanes
                }
                other if is_ready(other) => meeting = meeting.min(other.pc),
                _ => {}
            }
        }
        Some((next, meeting))
    }

    /// Sets some lanes aside, if there are any.
    #[inline(always)]
    pub fn push(&mut self, path: Path) {
        if !path.lanes.is_empty() {
            self.paths.push(path);
        }
    }

    /// Takes those of `lanes` that wait in a state which `is_chosen` on to the next step. `pass` gets each
    /// step that they leave, and the lanes that were at it.
    pub fn release(
        &mut self,
        lanes: Masks,
        is_chosen: impl Fn(State) -> bool,
        mut pass: impl FnMut(usize, Masks),
    ) {
        for place in 0..self.paths.len() {
            let path = self.paths[place];
            let (leaving, staying) = (path.lanes & lanes, path.lanes & !lanes);
            if is_chosen(path.state) && !leaving.is_empty() {
                pass(path.pc, leaving);
                self.paths[place] =
                    Path { pc: path.pc + 1, lanes: leaving, state: State::Ready, ..path };
                self.push(Path { lanes: staying, ..path });
            }
        }
    }

    /// Lets some warps go on from their barrier, which `threads` have reached, `votes` of them with a true
    /// predicate.
    pub fn pass_barrier(
        &mut self,
        kernel: &Kernel,
        rows: &mut [Row],
        warps: u32,
        [votes, threads]: [u32; 2],
    ) {
        let mut registers = self.registers(rows);
        let is_held = |state| matches!(state, State::AtBarrier { .. });
        self.release(Masks::of_warps(warps), is_held, |pc, lanes| {
            let step = &kernel.code[pc];
            let result = match step.op {
                Op::Barrier(Barrier { kind: BarrierKind::Count, .. }) => votes.into(),
                Op::Barrier(Barrier { kind: BarrierKind::All, .. }) => {
                    u64::from(votes == threads).wrapping_neg()
                }
                Op::Barrier(Barrier { kind: BarrierKind::Any, .. }) => {
                    u64::from(votes > 0).wrapping_neg()
                }
                _ => return,
            };
            registers.for_each(&lanes, |registers, lanes| {
                registers.fill(step.operands[0], lanes, result)
            });
        });
    }
}
