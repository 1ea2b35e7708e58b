//! A warp, and the choice of which of its lanes run next.
//!
//! Lanes that are at the same instruction form a *path*. The path that is furthest behind runs first, so
//! lanes that have parted meet again where their branches join. One that has used up a turn goes after
//! the others, so a lane may wait for another of its own warp, as it may on a GPU.

use std::cmp::Reverse;

use super::Attempt;
use super::block::Context;
use super::call::Calls;
use crate::checks::{Event, stack_place};
use crate::ir::{Barrier, BarrierKind, Op};
use crate::kernel::Kernel;
use crate::registers::{LANES, Registers, Row};

/// A warp's turn ends after this many backward branches, since it may be waiting for another warp.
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
    pub mask: u32,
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
    /// Its number in the block.
    pub index: usize,
    /// The first of its own rows.
    pub base: u32,
    /// The lanes that have not ended.
    pub live: u32,
    /// The step that ran last, to which a mistake belongs.
    pub pc: usize,
    /// All the live lanes, apart from those that are running.
    pub paths: Vec<Path>,
    /// The stacks of all lanes, as [`stack_place`] interleaves them.
    pub stack: Vec<u64>,
    /// Each lane's calls, once any lane has made one.
    pub calls: Vec<Calls>,
}

impl Warp {
    pub fn new(kernel: &Kernel, index: usize) -> Self {
        Self { index, base: kernel.base(index), ..Self::default() }
    }

    pub fn start(&mut self, context: &mut Context, live: u32) {
        let path = Path { pc: 0, mask: live, frame: Frame::default(), state: State::Ready };
        self.live = live;
        self.calls.clear();
        self.paths.push(path);
        self.enter(context, path);
    }

    /// Gives the function that `path` has entered its part of the stack.
    pub fn enter(&mut self, context: &mut Context, path: Path) {
        let bytes = context.run.kernel.functions[path.frame.function as usize].stack_bytes;
        if bytes > 0 {
            let stack = path.frame.stack as usize..path.frame.stack as usize + bytes;
            self.stack.resize(self.stack.len().max(stack_place(stack.end, 0) / 8), 0);
            context.checks.tell(Event::Entered { warp: self.index, lanes: path.mask, stack });
        }
    }

    #[inline(always)]
    pub fn registers<'a>(&self, rows: &'a mut [Row]) -> Registers<'a> {
        Registers { rows, base: self.base }
    }

    pub fn can_run(&self) -> bool {
        self.paths.iter().any(Path::can_run)
    }

    /// Runs until all lanes have ended or wait, or until `turn` backward branches have been taken.
    pub fn run(&mut self, rows: &mut [Row], context: &mut Context, turn: u32) -> Attempt {
        let registers = &mut self.registers(rows);
        #[cfg(target_arch = "x86_64")]
        if crate::registers::has_avx2() {
            #[target_feature(enable = "avx2,fma")]
            fn with_avx2(
                warp: &mut Warp,
                registers: &mut Registers,
                context: &mut Context,
                turn: u32,
            ) -> Attempt {
                warp.run_paths(registers, context, turn)
            }
            // SAFETY: the processor has both features.
            return unsafe { with_avx2(self, registers, context, turn) };
        }
        self.run_paths(registers, context, turn)
    }

    /// This and the hot code below it are inlined, so that they get the target features of their caller.
    #[inline(always)]
    fn run_paths(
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
    fn take_next(
        &mut self,
        registers: &mut Registers,
        context: &mut Context,
    ) -> Option<(Path, usize)> {
        let is_ready = |path: &&Path| path.state == State::Ready;
        if !self.paths.iter().any(|path| is_ready(&path))
            && !self.finish_exchanges(registers, context)
        {
            let yielded = self.paths.iter_mut().filter(|path| path.can_run());
            yielded.for_each(|path| path.state = State::Ready);
        }
        let ready = self.paths.iter().filter(is_ready);
        let mut next = *ready.min_by_key(|path| (Reverse(path.frame.depth), path.pc))?;
        self.paths.retain(|path| {
            let joins = path.can_run() && path.pc == next.pc && path.frame == next.frame;
            next.mask |= if joins { path.mask } else { 0 };
            !joins
        });
        let ahead = self.paths.iter().filter(is_ready).filter(|other| other.frame == next.frame);
        Some((next, ahead.map(|other| other.pc).min().unwrap_or(usize::MAX)))
    }

    /// Sets some lanes aside, if there are any.
    #[inline(always)]
    pub fn push(&mut self, path: Path) {
        if path.mask != 0 {
            self.paths.push(path);
        }
    }

    /// Lets all lanes go on from their barrier, which `threads` have reached, `votes` of them with a
    /// true predicate.
    pub fn pass_barrier(
        &mut self,
        kernel: &Kernel,
        registers: &mut Registers,
        votes: u32,
        threads: u32,
    ) {
        for path in &mut self.paths {
            let step = &kernel.code[path.pc];
            (path.pc, path.state) = (path.pc + 1, State::Ready);
            let result = match step.op {
                Op::Barrier(Barrier { kind: BarrierKind::Count, .. }) => votes.into(),
                Op::Barrier(Barrier { kind: BarrierKind::All, .. }) => {
                    u64::from(votes == threads).wrapping_neg()
                }
                Op::Barrier(Barrier { kind: BarrierKind::Any, .. }) => {
                    u64::from(votes > 0).wrapping_neg()
                }
                _ => continue,
            };
            registers.set(step.operands[0], path.mask, [result; LANES]);
        }
    }
}
