//! Gives the registers their rows.
//!
//! Compilers give nearly every value a register of its own, which would not fit in the cache. So registers
//! whose lives do not overlap share a row. Each function has rows of its own.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::ops::Range;

use crate::analysis::uniform::Varies;
use crate::ir::{Instruction, Op, Program, Register};
use crate::registers::Location;

#[derive(Default)]
pub struct Layout {
    registers: Vec<Option<Location>>,
    /// `None` for those that no instruction uses.
    pub constants: Vec<Option<Location>>,
    pub shared_rows: usize,
    pub private_rows: usize,
    /// The narrow and the wide rows of each function.
    pub frames: Vec<[Range<usize>; 2]>,
}

/// The instructions from the first that names a register to the last.
#[derive(Clone, Copy)]
struct Life {
    register: Register,
    first: usize,
    last: usize,
    /// Whether no lane can read it without having written it since the last label.
    is_local: bool,
}

impl Layout {
    pub fn of(&self, register: Register) -> Location {
        let all = if register.is_constant { &self.constants } else { &self.registers };
        all[register.index()].unwrap_or_default()
    }

    fn add(&mut self, is_wide: bool, is_private: bool) -> Location {
        let count = if is_private { &mut self.private_rows } else { &mut self.shared_rows };
        let row = std::mem::replace(count, *count + 1 + usize::from(is_wide));
        Location::new(row, is_wide, is_private)
    }

    /// Places lives of one width, which are in the order of their starts.
    fn place(&mut self, lives: &[Life], is_wide: bool) -> Range<usize> {
        let (start, mut free) = (self.private_rows, Vec::new());
        let mut taken = BinaryHeap::<Reverse<(usize, u32)>>::new();
        for life in lives.iter().filter(|life| life.register.is_wide == is_wide) {
            while let Some(&Reverse((_, ended))) = taken.peek().filter(|next| next.0.0 < life.first)
            {
                free.extend(self.registers[ended as usize]);
                taken.pop();
            }
            let location = free.pop().unwrap_or_else(|| self.add(is_wide, true));
            self.registers[life.register.index()] = Some(location);
            taken.push(Reverse((life.last, life.register.number)));
        }
        start..self.private_rows
    }
}

pub fn assign(program: &mut Program, varies: &[Varies]) -> Layout {
    let (registers, constants) =
        (vec![None; program.registers], vec![None; program.constants.len()]);
    let mut layout = Layout { registers, constants, ..Layout::default() };
    for (instruction, &varies) in program.code.iter().zip(varies) {
        for constant in instruction.registers.iter().filter(|one| one.is_constant) {
            if layout.constants[constant.index()].is_none() {
                layout.constants[constant.index()] = Some(layout.add(constant.is_wide, false));
            }
        }
        if let (false, [output]) = (varies == Varies::Freely, instruction.outputs()) {
            layout.registers[output.index()] =
                Some(layout.add(output.is_wide, varies == Varies::ByThread));
        }
    }
    let mut numbers = vec![None; program.registers];
    for function in &program.functions {
        let mut lives = lives(&mut program.code, function.code.clone(), &mut numbers);
        lives.retain(|life| layout.registers[life.register.index()].is_none());
        lives.sort_by_key(|life| life.first);
        let frame = [false, true].map(|is_wide| layout.place(&lives, is_wide));
        layout.frames.push(frame);
    }
    layout
}

/// `numbers` has the place of each register among its function's lives.
fn lives(
    code: &mut [Instruction],
    function: Range<usize>,
    numbers: &mut [Option<u32>],
) -> Vec<Life> {
    let (mut is_label, mut spans) = (vec![false; function.len()], Vec::new());
    for at in function.clone() {
        if let Op::Branch(targets) = &code[at].op {
            targets.iter().for_each(|target| is_label[target - function.start] = true);
            spans
                .extend(targets.iter().filter(|&&target| target <= at).map(|&target| (target, at)));
        }
    }
    // The ranges of the code within which control can go backwards.
    let mut loops = Vec::<(usize, usize)>::new();
    spans.sort_unstable();
    for (start, end) in spans {
        match loops.last_mut() {
            Some(last) if start <= last.1 => last.1 = last.1.max(end),
            _ => loops.push((start, end)),
        }
    }

    let (mut lives, mut label) = (Vec::<Life>::new(), function.start);
    for (at, is_label) in function.zip(is_label) {
        label = if is_label { at } else { label };
        let is_guarded = code[at].guard.is_some();
        for (&mut register, is_output) in code[at].variables() {
            let number = *numbers[register.index()].get_or_insert_with(|| {
                lives.push(Life {
                    register,
                    first: at,
                    last: at,
                    is_local: is_output && !is_guarded,
                });
                lives.len() as u32 - 1
            });
            let life = &mut lives[number as usize];
            (life.last, life.is_local) = (at, life.is_local && life.first >= label);
        }
    }
    let around = |at: usize| {
        let next = loops.get(loops.partition_point(|span| span.1 < at));
        next.copied().filter(|span| span.0 <= at).unwrap_or((at, at))
    };
    for life in lives.iter_mut().filter(|life| !life.is_local) {
        (life.first, life.last) = (around(life.first).0, around(life.last).1);
    }
    lives
}
