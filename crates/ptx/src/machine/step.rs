//! Runs the steps of one path.

use std::array::from_fn;
use std::sync::LazyLock;
use std::sync::atomic::{Ordering, fence};
use std::time::Instant;

use super::block::Context;
use super::gang::{Gang, Path, State, TURN};
use super::memory::Memory;
use super::transfer::extend;
use super::{Attempt, exchange, mistake, unflatten};
use crate::checks::Event;
use crate::error::FaultKind;
use crate::ir::{Exchange, Op, Special};
use crate::kernel::Step;
use crate::masks::Masks;
use crate::registers::{LANES, Registers, Word, first_lane, groups};
use crate::types::window;

/// Calls `work` for each warp that has any of the `lanes`, with the registers turned to that warp.
#[inline(always)]
pub fn each_warp(
    registers: &mut Registers,
    lanes: &Masks,
    mut work: impl FnMut(&mut Registers, u32) -> Attempt,
) -> Attempt {
    for (warp, lanes) in lanes.iter() {
        registers.warp = warp;
        work(registers, lanes).map_err(|mut mistake| {
            mistake.lane += warp * LANES;
            mistake
        })?;
    }
    Ok(())
}

impl Gang {
    /// Runs `path` until it parts, waits or ends, or gets as far as `meeting`, where another is ready.
    /// Its live lanes are then among the gang's paths again.
    #[inline(always)]
    pub fn follow(
        &mut self,
        registers: &mut Registers,
        context: &mut Context,
        mut path: Path,
        meeting: usize,
        turn: &mut u32,
    ) -> Attempt {
        let (kernel, first) = (context.run.kernel, self.first);
        let threads = u64::from(path.lanes.count());
        while path.pc < meeting {
            let (step, pc) = (&kernel.code[path.pc], path.pc);
            context.executed += threads * u64::from(step.count);
            let lanes = match step.guard {
                None => path.lanes,
                Some((predicate, true)) => path.lanes & registers.masks(predicate),
                Some((predicate, false)) => path.lanes & !registers.masks(predicate),
            };
            if context.checks.follows_steps() {
                registers.for_each(&path.lanes, |registers, all| {
                    context.checks.before(
                        first + registers.warp,
                        pc,
                        registers,
                        all,
                        lanes.0[registers.warp],
                    )
                });
            }
            (self.pc, path.pc) = (pc, pc + 1);
            if let (Some(routine), Op::Pure(_)) = (&step.routine, &step.op) {
                routine(registers, &step.operands, &lanes);
                continue;
            }
            let others = path.lanes & !lanes;
            match &step.op {
                _ if lanes.is_empty() => {}
                Op::Load(_) | Op::LoadPrefix(_) | Op::Store(_) | Op::Atomic(..) => {
                    Memory::new(self, context, path.frame).access(step, registers, &lanes)?;
                    // A loop with such an access may be polling, so its turn is short.
                    if kernel.sites[step.site as usize].observes {
                        *turn = turn.saturating_sub(TURN / 4).max(1);
                    }
                }
                Op::Branch(targets) if others.is_empty() && step.operands.is_empty() => {
                    path.pc = targets[0];
                    if path.pc <= pc && spend(turn) {
                        path.state = State::Yielded;
                        break;
                    }
                }
                Op::Exchange(kind) if *kind != Exchange::ActiveMask => {
                    let mut waiting = Masks::default();
                    each_warp(registers, &lanes, |registers, lanes| {
                        let live = self.live.0[registers.warp];
                        match exchange::is_complete(step, registers, lanes, live)? {
                            true => exchange::exchange(self, registers, context, &[(pc, lanes)]),
                            false => waiting.0[registers.warp] = lanes,
                        }
                        Ok(())
                    })?;
                    if !waiting.is_empty() {
                        self.push(Path { pc, lanes: waiting, state: State::Exchanging, ..path });
                        path.lanes = path.lanes & !waiting;
                        break;
                    }
                }
                Op::Branch(_)
                | Op::Call(_)
                | Op::Return
                | Op::Exit
                | Op::Yield
                | Op::Barrier(_) => {
                    self.push(Path { lanes: others, ..path });
                    return self.divert(registers, context, step, Path { pc, lanes, ..path }, turn);
                }
                _ => self.run_other(registers, context, step, &Path { lanes, ..path })?,
            }
        }
        self.push(path);
        Ok(())
    }

    /// Runs one of the rarer steps, after which all lanes go on together.
    #[inline(never)]
    fn run_other(
        &mut self,
        registers: &mut Registers,
        context: &mut Context,
        step: &Step,
        path: &Path,
    ) -> Attempt {
        each_warp(registers, &path.lanes, |registers, lanes| {
            let warp = self.first + registers.warp;
            match &step.op {
                Op::Special(_) | Op::Parameter { .. } => {
                    read(step, registers, context, warp, lanes)
                }
                Op::StackAddress(offset) => {
                    let start = window::LOCAL + u64::from(path.frame.stack);
                    registers.fill(step.operands[0], lanes, start.wrapping_add(*offset as u64));
                }
                Op::Exchange(_) => registers.fill(step.operands[0], lanes, lanes.into()),
                Op::Fence(scope) => {
                    fence(Ordering::SeqCst);
                    context.checks.tell(Event::Fenced { warp, lanes, scope: *scope });
                }
                Op::Copies(copies) => {
                    context.checks.tell(Event::Copies { warp, lanes, copies: *copies })
                }
                Op::External(function) => Memory::new(self, context, path.frame)
                    .call(*function, step, registers, lanes)?,
                Op::Mma(_) if lanes != u32::MAX => {
                    let message =
                        "not all 32 lanes of the warp reach this instruction of the tensor cores";
                    return mistake(FaultKind::Barrier, first_lane(lanes), message.into());
                }
                Op::Trap(kind, message) => {
                    return mistake(*kind, first_lane(lanes), (*message).into());
                }
                _ => {}
            }
            Ok(())
        })?;
        step.routine.iter().for_each(|routine| routine(registers, &step.operands, &path.lanes));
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
        let operands = &step.operands;
        let mut jump = |gang: &mut Self, pc: usize, lanes: Masks| {
            let state = if pc <= path.pc && spend(turn) { State::Yielded } else { State::Ready };
            gang.push(Path { pc, lanes, state, ..path });
        };
        match &step.op {
            Op::Branch(targets) if operands.is_empty() => jump(self, targets[0], path.lanes),
            Op::Branch(targets) => each_warp(registers, &path.lanes, |registers, lanes| {
                for (index, lanes) in groups(*u32::row(registers, operands[0]), lanes) {
                    let Some(&pc) = targets.get(index as usize) else {
                        let message = format!("a branch to target {index} of {}", targets.len());
                        return mistake(FaultKind::Other, first_lane(lanes), message);
                    };
                    jump(self, pc, Masks::of(registers.warp, lanes));
                }
                Ok(())
            })?,
            Op::Call(call) => {
                let state = if spend(turn) { State::Yielded } else { State::Ready };
                each_warp(registers, &path.lanes, |registers, lanes| {
                    let addresses = operands.first().map_or([0; LANES], |&at| registers.get(at));
                    groups(addresses, lanes).try_for_each(|(address, lanes)| {
                        let lanes = Masks::of(registers.warp, lanes);
                        self.call(registers, context, call, address, Path { lanes, state, ..path })
                    })
                })?
            }
            Op::Return => {
                registers.for_each(&path.lanes, |registers, _| self.leave(registers, context, path))
            }
            Op::Exit => self.live = self.live & !path.lanes,
            Op::Yield => {
                *turn = 0;
                self.push(Path { pc: path.pc + 1, state: State::Yielded, ..path });
            }
            // Each warp names its own barrier, unless that is uniform.
            _ => {
                let is_uniform = !operands[1].is_private() && !operands[2].is_private();
                let deciding = match is_uniform {
                    true => path.lanes & Masks::of_warps(1 << path.lanes.warps().trailing_zeros()),
                    false => path.lanes,
                };
                each_warp(registers, &deciding, |registers, lanes| {
                    let lane = first_lane(lanes);
                    let [number, count] =
                        [1, 2].map(|place| u32::row(registers, operands[place])[lane]);
                    if number >= 16 || count % 32 != 0 {
                        let message = format!("there is no barrier {number} for {count} threads");
                        return mistake(FaultKind::Barrier, lane, message);
                    }
                    let lanes =
                        if is_uniform { path.lanes } else { Masks::of(registers.warp, lanes) };
                    self.push(Path {
                        lanes,
                        state: State::AtBarrier { number: number as u8, count },
                        ..path
                    });
                    Ok(())
                })?
            }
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

/// Runs one of the kernel's prologues for all the lanes of a gang, whose first warp has this number.
pub fn prepare(steps: &[Step], registers: &mut Registers, context: &Context, first: usize) {
    let all = Masks::of_warps(!(!0 << registers.warps));
    for step in steps {
        match &step.routine {
            Some(routine) => routine(registers, &step.operands, &all),
            None => registers.for_each(&all, |registers, lanes| {
                read(step, registers, context, first + registers.warp, lanes)
            }),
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
