//! Runs the steps of one path.

use std::array::from_fn;
use std::sync::LazyLock;
use std::sync::atomic::{Ordering, fence};
use std::time::Instant;

use super::block::Context;
use super::memory::Memory;
use super::transfer::extend;
use super::warp::{Path, State, TURN, Warp};
use super::{Attempt, exchange, mistake, unflatten};
use crate::checks::Event;
use crate::error::FaultKind;
use crate::ir::{Exchange, Op, Special};
use crate::kernel::Step;
use crate::registers::{LANES, Registers, Word, first_lane, groups};
use crate::types::window;

impl Warp {
    /// Runs `path` until it parts, waits or ends, or gets as far as `meeting`, where another is ready.
    /// Its live lanes are then among the warp's paths again.
    #[inline(always)]
    pub fn follow(
        &mut self,
        registers: &mut Registers,
        context: &mut Context,
        mut path: Path,
        meeting: usize,
        turn: &mut u32,
    ) -> Attempt {
        let (kernel, warp) = (context.run.kernel, self.index);
        let threads = u64::from(path.mask.count_ones());
        while path.pc < meeting {
            let (step, pc) = (&kernel.code[path.pc], path.pc);
            context.executed += threads * u64::from(step.count);
            let mask = match step.guard {
                None => path.mask,
                Some((predicate, true)) => path.mask & registers.mask(predicate),
                Some((predicate, false)) => path.mask & !registers.mask(predicate),
            };
            context.checks.before(warp, pc, registers, path.mask, mask);
            (self.pc, path.pc) = (pc, pc + 1);
            if mask == 0 {
                continue;
            }
            if let (Some(routine), Op::Pure(_)) = (&step.routine, &step.op) {
                routine(registers, &step.operands, mask);
                continue;
            }
            match &step.op {
                Op::Load(_) | Op::LoadPrefix(_) | Op::Store(_) | Op::Atomic(..) => {
                    Memory::new(self, context, path.frame).access(step, registers, mask)?;
                    // A loop with such an access may be polling, so its turn is short.
                    if kernel.sites[step.site as usize].observes {
                        *turn = turn.saturating_sub(TURN / 4).max(1);
                    }
                }
                Op::Branch(targets) if mask == path.mask && step.operands.is_empty() => {
                    path.pc = targets[0];
                    if path.pc <= pc && spend(turn) {
                        path.state = State::Yielded;
                        break;
                    }
                }
                Op::Exit if mask == path.mask => {
                    self.live &= !mask;
                    return Ok(());
                }
                Op::Special(_) | Op::Parameter { .. } => read(step, registers, context, warp, mask),
                Op::StackAddress(offset) => {
                    let start = window::LOCAL + u64::from(path.frame.stack);
                    registers.fill(step.operands[0], mask, start.wrapping_add(*offset as u64));
                }
                Op::Fence(scope) => {
                    fence(Ordering::SeqCst);
                    context.checks.tell(Event::Fenced { warp, lanes: mask, scope: *scope });
                }
                Op::Copies(copies) => {
                    context.checks.tell(Event::Copies { warp, lanes: mask, copies: *copies })
                }
                Op::WaitForGrids => {}
                Op::External(function) => {
                    Memory::new(self, context, path.frame).call(*function, step, registers, mask)?
                }
                Op::Mma(_) => match &step.routine {
                    Some(routine) if mask == u32::MAX => routine(registers, &step.operands, mask),
                    _ => {
                        let message = "not all 32 lanes of the warp reach this instruction of the tensor cores";
                        return mistake(FaultKind::Barrier, first_lane(mask), message.into());
                    }
                },
                Op::Exchange(Exchange::ActiveMask) => {
                    registers.fill(step.operands[0], mask, mask.into())
                }
                Op::Exchange(_) if exchange::is_complete(step, registers, mask, self.live)? => {
                    self.exchange(registers, context, &[(pc, mask)]);
                }
                _ => {
                    self.push(Path { mask: path.mask & !mask, ..path });
                    return self.divert(registers, context, step, Path { pc, mask, ..path }, turn);
                }
            }
        }
        self.push(path);
        Ok(())
    }

    /// Runs a step after which the lanes of `path` may not go on together.
    #[inline(always)]
    fn divert(
        &mut self,
        registers: &mut Registers,
        context: &mut Context,
        step: &Step,
        path: Path,
        turn: &mut u32,
    ) -> Attempt {
        let (operands, lane) = (&step.operands, first_lane(path.mask));
        let mut jump = |warp: &mut Self, pc: usize, mask: u32| {
            let state = if pc <= path.pc && spend(turn) { State::Yielded } else { State::Ready };
            warp.push(Path { pc, mask, state, ..path });
        };
        match &step.op {
            Op::Branch(targets) if operands.is_empty() => jump(self, targets[0], path.mask),
            Op::Branch(targets) => {
                for (index, mask) in groups(*u32::row(registers, operands[0]), path.mask) {
                    let Some(&pc) = targets.get(index as usize) else {
                        let message = format!("a branch to target {index} of {}", targets.len());
                        return mistake(FaultKind::Other, first_lane(mask), message);
                    };
                    jump(self, pc, mask);
                }
            }
            Op::Call(call) => {
                let addresses = operands.first().map_or([0; LANES], |&at| registers.get(at));
                let state = if spend(turn) { State::Yielded } else { State::Ready };
                for (address, mask) in groups(addresses, path.mask) {
                    self.call(registers, context, call, address, Path { mask, state, ..path })?;
                }
            }
            Op::Return => self.leave(registers, context, path),
            Op::Exit => self.live &= !path.mask,
            Op::Yield => {
                *turn = 0;
                self.push(Path { pc: path.pc + 1, state: State::Yielded, ..path });
            }
            Op::Barrier(_) => {
                let number = u32::row(registers, operands[1])[lane];
                let count = u32::row(registers, operands[2])[lane];
                if number >= 16 || count % 32 != 0 {
                    let message = format!("there is no barrier {number} for {count} threads");
                    return mistake(FaultKind::Barrier, lane, message);
                }
                self.push(Path { state: State::AtBarrier { number: number as u8, count }, ..path });
            }
            Op::Trap(kind, message) => return mistake(*kind, lane, (*message).into()),
            _ => self.push(Path { state: State::Exchanging, ..path }),
        }
        Ok(())
    }
}

/// Counts a step towards the end of a turn, and says whether that has come.
#[inline(always)]
fn spend(turn: &mut u32) -> bool {
    *turn = turn.saturating_sub(1);
    *turn == 0
}

/// Runs one of the kernel's prologues for all the lanes of a warp.
pub fn prepare(steps: &[Step], registers: &mut Registers, context: &Context, warp: usize) {
    for step in steps {
        match &step.routine {
            Some(routine) => routine(registers, &step.operands, u32::MAX),
            None => read(step, registers, context, warp, u32::MAX),
        }
    }
}

/// Reads a parameter or a special register.
fn read(step: &Step, registers: &mut Registers, context: &Context, warp: usize, mask: u32) {
    static START: LazyLock<Instant> = LazyLock::new(Instant::now);
    let (run, output) = (context.run, step.operands[0]);
    let word = match step.op {
        Op::Parameter { slot, is_signed, .. } => {
            let bytes =
                &bytemuck::cast_slice::<_, u8>(&run.parameters)[slot.offset..][..slot.bytes];
            let word = bytes.iter().rfold(0, |word, &byte| word << 8 | u64::from(byte));
            extend(word, slot.bytes, is_signed)
        }
        Op::Special(Special::Thread(axis)) => {
            let index = |lane| unflatten((warp * LANES + lane) as u64, run.launch.threads)[axis];
            return u32::write(registers, output, mask, from_fn(index));
        }
        Op::Special(Special::Lane) => {
            return u32::write(registers, output, mask, from_fn(|lane| lane as u32));
        }
        Op::Special(Special::Block(axis)) => context.index[axis].into(),
        Op::Special(Special::Threads(axis)) => run.launch.threads[axis].into(),
        Op::Special(Special::Blocks(axis)) => run.launch.blocks[axis].into(),
        Op::Special(Special::Warp) => warp as u64,
        Op::Special(Special::DynamicSharedBytes) => run.launch.shared_bytes as u64,
        Op::Special(Special::GridWorkspace) => run.grid_workspace as u64,
        _ => START.elapsed().as_nanos() as u64,
    };
    registers.fill(output, mask, word);
}
