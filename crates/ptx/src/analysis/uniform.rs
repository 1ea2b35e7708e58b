//! Finds the values that many threads have in common, so that the machine can compute each of them once.

use crate::ir::{Op, Program, Register, Special};

/// What a value depends on. It is a set, whose bits stand for the block and for the thread's place in it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Varies {
    /// It is the same throughout a launch.
    Never = 0,
    /// It is the same for all the threads of a block.
    ByBlock = 1,
    /// It is the same for the threads that have the same place in their blocks.
    ByThread = 2,
    /// It may differ between any two threads, or change as one runs.
    Freely = 3,
}

impl Varies {
    fn with(self, other: Self) -> Self {
        [Self::Never, Self::ByBlock, Self::ByThread, Self::Freely][self as usize | other as usize]
    }
}

/// So many values of each kind are found at most, since each keeps its register throughout a launch.
const MOST: usize = 1024;

/// How the result of each instruction varies. One that does not vary freely has no guard, cannot fail, is the
/// only one to write its register, and comes after those that give its inputs.
pub fn of_instructions(program: &Program) -> Vec<Varies> {
    let (definitions, mut counts) = (program.definitions(), [0; 4]);
    let mut registers = vec![Varies::Freely; program.registers];
    let instructions = program.code.iter().map(|instruction| {
        let of_input = |input: &Register| match input.is_constant {
            true => Varies::Never,
            false => registers[input.index()],
        };
        let varies = match instruction.op {
            Op::Pure(_) => {
                instruction.inputs().iter().map(of_input).fold(Varies::Never, Varies::with)
            }
            Op::Special(Special::Nanoseconds) => Varies::Freely,
            Op::Special(Special::Thread(_) | Special::Lane | Special::Warp) => Varies::ByThread,
            Op::Special(Special::Block(_)) => Varies::ByBlock,
            Op::Special(_) | Op::Parameter { .. } => Varies::Never,
            _ => Varies::Freely,
        };
        let output = instruction.outputs().first().map(|output| output.index());
        match output.filter(|&output| definitions[output].is_some()) {
            Some(output) if counts[varies as usize] < MOST => {
                counts[varies as usize] += 1;
                registers[output] = varies;
                varies
            }
            _ => Varies::Freely,
        }
    });
    instructions.collect()
}
