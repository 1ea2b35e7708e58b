//! Shuffles, votes and the other instructions in which a warp's lanes take part together.
//!
//! Each lane names its members in a mask, and waits for those that have not ended. They may be at other
//! instructions of the same kind.

use std::array::from_fn;

use smallvec::SmallVec;

use super::block::Context;
use super::gang::{Gang, State};
use super::{Attempt, mistake};
use crate::checks::Event;
use crate::error::FaultKind;
use crate::ir::{Exchange, Op};
use crate::kernel::Step;
use crate::masks::Masks;
use crate::registers::{BITS, LANES, Registers, Word, first_lane, groups, lanes_of, mask_of};
use crate::vectors::vector_functions;

/// The places of such an instruction's operands.
const RESULT: usize = 0;
const FLAG: usize = 1;
const MEMBERS: usize = 2;
const VALUE: usize = 3;
const LANE: usize = 4;
const CLAMP: usize = 5;

/// Whether the lanes of `mask` need wait for no others.
#[inline(always)]
pub fn is_complete(step: &Step, registers: &Registers, mask: u32, live: u32) -> Attempt<bool> {
    let members = u32::row(registers, step.operands[MEMBERS]);
    let [named, in_own] = named_lanes(members, mask);
    if let Some(lane) = lanes_of(mask & !in_own).next() {
        let message = format!("lane {lane} is not in its own mask, {:#010x}", members[lane]);
        return mistake(FaultKind::Barrier, lane, message);
    }
    Ok(named & live & !mask == 0)
}

/// Takes `new` in the lanes of `mask`.
#[inline(always)]
fn blend<T: Copy>(words: &mut [T; LANES], mask: u32, new: &[T; LANES]) {
    for lane in 0..LANES {
        words[lane] = if mask & BITS[lane] != 0 { new[lane] } else { words[lane] };
    }
}

impl Gang {
    /// Lets the lanes go on whose members have all arrived, and says whether there were any.
    pub fn finish_exchanges(&mut self, registers: &mut Registers, context: &mut Context) -> bool {
        let is_exchanging = |state| state == State::Exchanging;
        let paths = self.paths.iter().filter(|path| is_exchanging(path.state));
        let (waiting, mut has_any) =
            (paths.fold(Masks::default(), |all, path| all | path.lanes), false);
        registers.for_each(&waiting, |registers, waiting| {
            let (warp, mut parts) = (registers.warp, SmallVec::<[_; 4]>::new());
            let ready = Masks::of(warp, self.ready_lanes(registers, context, waiting));
            self.release(ready, is_exchanging, |pc, lanes| parts.push((pc, lanes.0[warp])));
            if !parts.is_empty() {
                exchange(self, registers, context, &parts);
                has_any = true;
            }
        });
        has_any
    }

    /// Those of a warp's `waiting` lanes whose members all wait at instructions of the same kind.
    fn ready_lanes(&self, registers: &Registers, context: &Context, waiting: u32) -> u32 {
        let (code, warp) = (&context.run.kernel.code, registers.warp);
        let (mut kinds, mut members, mut ready) = ([None; LANES], [0; LANES], waiting);
        for path in self.paths.iter().filter(|path| path.lanes.0[warp] & waiting != 0) {
            let (Op::Exchange(kind), lanes) = (&code[path.pc].op, path.lanes.0[warp]) else {
                continue;
            };
            blend(&mut members, lanes, u32::row(registers, code[path.pc].operands[MEMBERS]));
            blend(&mut kinds, lanes, &[Some(*kind); LANES]);
        }
        let must_wait = |lane: usize, ready: u32| {
            let members = members[lane] & self.live.0[warp];
            members & !ready != 0 || lanes_of(members).any(|other| kinds[other] != kinds[lane])
        };
        while let Some(lane) = lanes_of(ready).find(|&lane| must_wait(lane, ready)) {
            ready &= !BITS[lane];
        }
        ready
    }
}

vector_functions! {
    /// The lanes that those of `mask` name, and the lanes that name themselves.
    fn named_lanes(members: &[u32; LANES], mask: u32) -> [u32; 2] {
        let (mut named, mut in_own) = (0, 0);
        for lane in 0..LANES {
            named |= members[lane] & truth(mask & BITS[lane] != 0);
            in_own |= members[lane] & BITS[lane];
        }
        [named, in_own]
    }

    /// Does the exchanges of lanes that are all here, in one warp. Each part is a step, and the lanes that are at it.
    pub fn exchange(gang: &Gang, registers: &mut Registers, context: &mut Context, parts: &[(usize, u32)]) {
        let (code, warp) = (&context.run.kernel.code, gang.first + registers.warp);
        let present = parts.iter().fold(0, |all, part| all | part.1);
        let (mut members, mut values) = ([0; LANES], [0; LANES]);
        for &(pc, mask) in parts {
            blend(&mut members, mask, u32::row(registers, code[pc].operands[MEMBERS]));
            blend(&mut values, mask, &registers.get(code[pc].operands[VALUE]));
        }
        members.iter_mut().for_each(|members| *members &= present);
        for (lanes, _) in groups(members, present) {
            context.checks.tell(Event::Met {
                warp,
                lanes,
                is_whole: lanes == gang.live.0[registers.warp],
            });
        }
        // For each lane, those on whose values its result depends.
        let mut sources = members;
        for &(pc, mask) in parts {
            let step = &code[pc];
            let Op::Exchange(kind) = step.op else { continue };
            let [results, flags] = match kind {
                Exchange::Sync => continue,
                Exchange::ShuffleUp
                | Exchange::ShuffleDown
                | Exchange::ShuffleButterfly
                | Exchange::ShuffleIndex => {
                    let (from, flags) = shuffle_sources(kind, step, registers);
                    let mut results = [0; LANES];
                    for lane in 0..LANES {
                        results[lane] = values[from[lane] as usize % LANES] as u32;
                    }
                    for lane in 0..LANES {
                        let source = 1 << (from[lane] % 32) & members[lane];
                        // What an absent lane gives is undefined. A GPU gives 0 for one that has ended.
                        results[lane] &= truth(source != 0);
                        sources[lane] = if mask & BITS[lane] != 0 { source } else { sources[lane] };
                    }
                    [results, flags]
                }
                _ => combine(kind, &values, members, mask),
            };
            u32::write(registers, step.operands[RESULT], mask, results);
            u32::write(registers, step.operands[FLAG], mask, flags);
        }
        let absent = present & mask_of(|lane| sources[lane] == 0);
        context.checks.exchanged(warp, parts, &sources, absent);
    }
}

#[inline(always)]
fn truth(is_true: bool) -> u32 {
    u32::from(is_true).wrapping_neg()
}

/// The lane that each lane reads, and whether that is the one it asked for. If not, it is the lane itself.
#[inline(always)]
fn shuffle_sources(
    kind: Exchange,
    step: &Step,
    registers: &Registers,
) -> ([u32; LANES], [u32; LANES]) {
    let (by, clamp) =
        (u32::row(registers, step.operands[LANE]), u32::row(registers, step.operands[CLAMP]));
    let (mut from, mut flags) = ([0; LANES], [0; LANES]);
    for at in 0..LANES {
        let (lane, by, clamp) = (at as i32, by[at] as i32 & 31, clamp[at] as i32);
        let segment = clamp >> 8 & 31;
        let edge = lane & segment | clamp & 31 & !segment;
        let source = match kind {
            Exchange::ShuffleUp => lane - by,
            Exchange::ShuffleDown => lane + by,
            Exchange::ShuffleButterfly => lane ^ by,
            _ => lane & segment | by & !segment,
        };
        let is_inside = if kind == Exchange::ShuffleUp { source >= edge } else { source <= edge };
        (from[at], flags[at]) = (if is_inside { source } else { lane } as u32, truth(is_inside));
    }
    (from, flags)
}

/// The results and the flags of a vote, a match or a reduction, for the lanes of `mask`.
fn combine(
    kind: Exchange,
    values: &[u64; LANES],
    members: [u32; LANES],
    mask: u32,
) -> [[u32; LANES]; 2] {
    let matching = |lane: usize| members[lane] & mask_of(|other| values[other] == values[lane]);
    if kind == Exchange::MatchAny {
        return [from_fn(matching), [0; LANES]];
    }
    let mut results = [0; LANES];
    for (members, lanes) in groups(members, mask) {
        let fold = |combine: fn(u32, u32) -> u32| {
            lanes_of(members).map(|member| values[member] as u32).reduce(combine).unwrap_or(0)
        };
        let ballot = members & mask_of(|lane| values[lane] != 0);
        let result = match kind {
            Exchange::VoteAll => truth(ballot == members),
            Exchange::VoteAny => truth(ballot != 0),
            Exchange::VoteUniform => truth(ballot == members || ballot == 0),
            Exchange::MatchAll => members & truth(matching(first_lane(lanes)) == members),
            Exchange::Sum => fold(u32::wrapping_add),
            Exchange::And => fold(|x, y| x & y),
            Exchange::Or => fold(|x, y| x | y),
            Exchange::Xor => fold(|x, y| x ^ y),
            Exchange::Min { is_signed: false } => fold(u32::min),
            Exchange::Max { is_signed: false } => fold(u32::max),
            Exchange::Min { is_signed: true } => fold(|x, y| (x as i32).min(y as i32) as u32),
            Exchange::Max { is_signed: true } => fold(|x, y| (x as i32).max(y as i32) as u32),
            _ => ballot,
        };
        blend(&mut results, lanes, &[result; LANES]);
    }
    [results, results.map(|result| truth(result != 0))]
}
