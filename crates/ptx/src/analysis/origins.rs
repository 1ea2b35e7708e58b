//! Finds the parameters from which each address may have been computed.
//!
//! Arrays lie side by side, so an overrun of one often lands in another operand. An access whose
//! address can have come only from certain parameters is therefore checked against those alone.

use super::MOST_PASSES;
use crate::ir::{Exchange, Instruction, Op, Program, Pure, Register};

/// The parameters from which a value may have been computed, with a bit for each of the first 63.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Origins(pub u64);

impl Origins {
    /// The value may be an address that came another way, such as from memory.
    pub const UNKNOWN: Self = Self(1 << 63);

    pub fn parameter(index: usize) -> Self {
        Self(1 << index.min(63))
    }
}

/// The origins of each register.
pub struct Traced<'a> {
    program: &'a Program,
    registers: Vec<u64>,
}

impl<'a> Traced<'a> {
    pub fn new(program: &'a Program) -> Self {
        let mut traced = Self { program, registers: vec![0; program.registers] };
        if (0..MOST_PASSES).all(|_| traced.propagate()) {
            traced.registers.fill(!0);
        }
        traced
    }

    pub fn of(&self, register: Register) -> Origins {
        match self.program.constant(register) {
            // A constant of this size may be the address of a variable.
            Some(bits) if (1 << 32..1 << 56).contains(&bits) => Origins::UNKNOWN,
            Some(_) => Origins(0),
            None => Origins(self.registers[register.index()]),
        }
    }

    /// Adds what each instruction gives to its outputs, and says whether that changed any.
    fn propagate(&mut self) -> bool {
        let mut has_changed = false;
        for instruction in &self.program.code {
            let added = self.given_by(instruction);
            for output in instruction.outputs() {
                let old = &mut self.registers[output.index()];
                has_changed |= added & !*old != 0;
                *old |= added;
            }
        }
        has_changed
    }

    fn given_by(&self, instruction: &Instruction) -> u64 {
        let (inputs, unknown) = (instruction.inputs(), Origins::UNKNOWN.0);
        let of = |inputs: &[Register]| inputs.iter().fold(0, |all, &one| all | self.of(one).0);
        // The upper half of an address that no parameter gave must have come from elsewhere.
        let as_upper_half = |half: Register| match (self.of(half).0, half.is_constant) {
            (0, false) => unknown,
            (origins, _) => origins,
        };
        match instruction.op {
            Op::Pure(Pure::Join(32)) => of(&inputs[..1]) | as_upper_half(inputs[1]),
            Op::Pure(Pure::ShiftLeft) if self.program.constant(inputs[1]) == Some(32) => {
                as_upper_half(inputs[0])
            }
            Op::Pure(Pure::Insert) => of(inputs) | unknown,
            // What is multiplied or divided is an index, even if it was loaded from memory.
            Op::Pure(Pure::MulAdd) => of(&inputs[..2]) & !unknown | of(&inputs[2..]),
            Op::Pure(
                Pure::Mul
                | Pure::MulWide { .. }
                | Pure::MulHigh { .. }
                | Pure::ShiftLeft
                | Pure::Div(_)
                | Pure::Rem(_),
            ) => of(inputs) & !unknown,
            Op::Pure(Pure::Select) => of(&inputs[..2]),
            Op::Pure(Pure::Compare(..)) | Op::Special(_) => 0,
            Op::Pure(_) => of(inputs),
            Op::Exchange(Exchange::Ballot | Exchange::ActiveMask) => 0,
            Op::Exchange(_) => of(&inputs[1..2]),
            Op::Parameter { index, slot, .. } if slot.bytes == 8 => Origins::parameter(index).0,
            Op::Parameter { .. } => 0,
            Op::Load(access) | Op::Atomic(access, _) if access.bytes < 8 => 0,
            _ => unknown,
        }
    }
}
