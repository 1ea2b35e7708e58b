//! Follows values that were never set, and reports one that decides a branch or an address.
//!
//! Each byte of memory has a [`Mark`], and each bit of a register is known to be set or not. A warp is *tainted*
//! from its first load of an unset byte, and until then its registers need no following. Copying such a value
//! or masking it away is no mistake. What is computed from it gets a mark that names the read, so that whoever
//! takes the result to the host can report that.

mod memory;
mod rules;
mod steps;

use rustc_hash::FxHashMap;

use super::findings::{Finding, Findings};
use super::{Event, stack_place};
use crate::error::FaultKind;
use crate::machine::{Mistake, Name, Run};
use crate::marks::{Mark, Marks};
use crate::registers::{LANES, Location, lanes_of};
use memory::Memory;

/// The unset bits of one lane's register.
#[derive(Clone, Copy)]
struct Taint<'a> {
    bits: u64,
    /// Whether they come of arithmetic, and are no mere copy.
    is_computed: bool,
    source: Source<'a>,
}

#[derive(Clone, Copy)]
enum Source<'a> {
    Read {
        pc: u32,
        thread: u16,
        name: Name<'a>,
        offset: usize,
    },
    /// A shuffle that read a lane which took no part.
    Shuffle {
        pc: u32,
        thread: u16,
    },
    /// A computed mark in memory.
    Marked(Mark),
}

const CLEAN: Taint = Taint { bits: 0, is_computed: false, source: Source::Marked(Mark::SET) };

/// The taints of one row of registers.
#[derive(Default)]
struct RowTaints<'a> {
    /// The lanes that have any.
    lanes: u32,
    taints: Option<Box<[Taint<'a>; LANES]>>,
}

pub struct Unset<'a> {
    run: &'a Run<'a>,
    marks: &'a Marks,
    memory: Memory<'a>,
    /// A bit for each warp that is tainted.
    tainted: u32,
    /// For each row of each warp, once any warp has been.
    rows: Vec<RowTaints<'a>>,
    /// The mark for what is computed from the reads of a step.
    origins: FxHashMap<u32, Mark>,
}

impl<'a> Unset<'a> {
    pub fn new(run: &'a Run<'a>, marks: &'a Marks, shared_bytes: usize) -> Self {
        let memory = Memory::new(marks, shared_bytes, run.warps());
        Self { run, marks, memory, tainted: 0, rows: Vec::new(), origins: FxHashMap::default() }
    }

    pub fn start(&mut self) {
        self.memory.shared.fill(Mark::UNSET.0);
        if std::mem::take(&mut self.tainted) != 0 {
            self.rows.iter_mut().for_each(|row| row.lanes = 0);
        }
    }

    #[inline(always)]
    pub fn is_tainted(&self, warp: usize) -> bool {
        self.tainted >> warp & 1 == 1
    }

    #[inline(always)]
    pub fn has_taints(&self) -> bool {
        self.tainted != 0
    }

    #[inline]
    pub fn tell(&mut self, event: &Event) {
        match *event {
            Event::Allocated(ref bytes) => self.marks.mark(bytes.clone(), Mark::UNSET),
            Event::SharedIsSet(ref bytes) => self.memory.shared[bytes.clone()].fill(Mark::SET.0),
            Event::Entered { warp, lanes, ref stack } => {
                let marks = &mut self.memory.stacks[warp];
                marks.resize(marks.len().max(stack_place(stack.end, 0)), 0);
                for offset in stack.clone().step_by(32) {
                    lanes_of(lanes).for_each(|lane| {
                        marks[stack_place(offset, lane)..][..32].fill(Mark::UNSET.0)
                    });
                }
            }
            Event::Passed { warp, lanes, from, to } => {
                for (from, to) in
                    lanes_of(lanes).map(|lane| (stack_place(from, lane), stack_place(to, lane)))
                {
                    self.memory.stacks[warp].copy_within(from..from + 8, to);
                }
            }
            Event::Restored { warp, lane, register } => self.clean(warp, register, 1 << lane),
            _ => {}
        }
    }

    /// The lanes in which a register has unset bits.
    #[inline]
    fn lanes(&self, warp: usize, register: Location) -> u32 {
        self.rows.get(register.row(self.run.kernel.base(warp), 1)).map_or(0, |row| row.lanes)
    }

    fn get(&self, warp: usize, register: Location, lane: usize) -> Taint<'a> {
        match self.rows.get(register.row(self.run.kernel.base(warp), 1)) {
            Some(RowTaints { lanes, taints: Some(taints) }) if lanes >> lane & 1 == 1 => {
                taints[lane]
            }
            _ => CLEAN,
        }
    }

    #[inline]
    fn clean(&mut self, warp: usize, register: Location, lanes: u32) {
        if let Some(row) = self.rows.get_mut(register.row(self.run.kernel.base(warp), 1)) {
            row.lanes &= !lanes;
        }
    }

    fn set(&mut self, warp: usize, register: Location, lane: usize, mut taint: Taint<'a>) {
        taint.bits &= if register.is_wide() { u64::MAX } else { u32::MAX.into() };
        if taint.bits == 0 {
            return self.clean(warp, register, 1 << lane);
        }
        let kernel = self.run.kernel;
        self.tainted |= 1 << warp;
        self.rows.resize_with(kernel.base(self.run.warps()), RowTaints::default);
        let row = &mut self.rows[register.row(kernel.base(warp), 1)];
        row.lanes |= 1 << lane;
        row.taints.get_or_insert_with(|| Box::new([CLEAN; LANES]))[lane] = taint;
    }

    /// The mark that a byte gets from a taint.
    fn mark_of(&mut self, findings: &Findings, taint: Taint) -> Mark {
        match taint.source {
            Source::Marked(mark) => mark,
            _ if !taint.is_computed => Mark::UNSET,
            Source::Read { pc, .. } | Source::Shuffle { pc, .. } => match self.origins.get(&pc) {
                Some(&mark) => mark,
                None => {
                    let kernel = self.run.kernel;
                    let reader = format!("{} {}", kernel.name, kernel.describe(pc as usize));
                    let mark =
                        self.marks.computed(&reader, || self.describe(findings, taint.source));
                    self.origins.insert(pc, mark);
                    mark
                }
            },
        }
    }

    fn describe(&self, findings: &Findings, source: Source) -> String {
        let kernel = self.run.kernel;
        let (what, pc, thread) = match source {
            Source::Marked(mark) => return self.marks.origin(mark),
            Source::Read { pc, thread, name, offset } => {
                (format!("a read at offset {offset} of {name}"), pc, thread)
            }
            Source::Shuffle { pc, thread } => {
                ("a shuffle from a lane that is outside its mask or has ended".into(), pc, thread)
            }
        };
        let (thread, place) =
            (findings.thread(findings.block, thread.into()), kernel.describe(pc as usize));
        format!("{what}, in {thread} of kernel {}, at {place}", kernel.name)
    }

    /// `user` is what the value decides, such as "a branch".
    #[cold]
    fn report(
        &self,
        findings: &mut Findings,
        warp: usize,
        lane: usize,
        pc: usize,
        user: &str,
        source: Source,
    ) {
        let (key, advice) = match source {
            Source::Read { pc, .. } => {
                (pc.into(), "A write of that memory, or a test of bounds, is probably missing")
            }
            Source::Shuffle { pc, .. } => {
                (pc.into(), "The shuffle probably needs all its lanes, or a test of its source")
            }
            Source::Marked(mark) => {
                (!u64::from(mark.0), "A write of what was read there is probably missing")
            }
        };
        findings.add(warp, pc, key, |findings| {
            let mistake = Mistake::new(
                FaultKind::Unset,
                lane,
                format!("{user} depends on a value that was never set"),
            );
            let (mistake, other) = match source {
                Source::Read { pc, name, offset, .. } => {
                    (mistake.at(name, offset as i64), Some(pc))
                }
                Source::Shuffle { pc, .. } => (mistake, Some(pc)),
                Source::Marked(_) => (mistake, None),
            };
            let sequel = format!(". It comes from {}. {advice}", self.describe(findings, source));
            Finding {
                mistake,
                other: other.map(|pc| self.run.kernel.describe(pc as usize)),
                sequel,
            }
        });
    }
}
