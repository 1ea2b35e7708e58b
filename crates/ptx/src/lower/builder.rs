//! Collects the instructions of one function.
//!
//! Most instructions are lowered as expressions: each step gives a new *temporary*, and the last is then
//! assigned to the instruction's output.

use std::collections::HashMap;

use smallvec::SmallVec;

use super::Linker;
use crate::error::{Checked, at_most};
use crate::ir::{Instruction, Op, Pure, Register, Relation, Slot};
use crate::limits;
use crate::module::{Module, Place};
use crate::types::Type;

/// Each function's part of the stack starts at a multiple of this.
pub const STACK_ALIGNMENT: usize = 256;

pub struct Builder<'a, 'l> {
    pub module: &'a Module,
    pub(super) linker: &'l mut Linker,
    /// The function's place among the kernel's.
    pub function: usize,
    pub code: Vec<Instruction>,
    pub scopes: Vec<Scope<'a>>,
    /// The bytes of the stack that are in use here, and the most that have been.
    pub stack: (usize, usize),
    /// The results that are declared as registers, and where a return leaves them.
    pub register_results: Vec<(Register, Slot)>,
    /// The register of the carry flag, once that has been used.
    pub carry: Option<Register>,
    /// The next three describe the instruction that is being lowered.
    pub guard: Option<(Register, bool)>,
    pub place: Place,
    pub counts: bool,
}

/// What is declared between a pair of braces.
#[derive(Default)]
pub struct Scope<'a> {
    pub symbols: HashMap<String, Symbol<'a>>,
    /// The prefix, count and type of each `%r<n>`. Its registers become symbols as they are used.
    pub ranges: HashMap<String, (usize, Type)>,
    pub labels: HashMap<&'a str, usize>,
    /// The branches whose labels are yet to be found: the label, the instruction, and which of its targets.
    pub branches: Vec<(String, usize, usize)>,
    /// The bytes of the stack that were in use at the opening brace.
    pub stack: usize,
}

#[derive(Clone)]
pub enum Symbol<'a> {
    Register(Register, Type),
    /// A local variable, or a parameter or result of a call.
    Stack(Slot),
    /// One of the kernel's.
    Parameter(usize),
    /// The address of a shared variable.
    Shared(u64),
    /// The address of a global or constant variable.
    Global(u64),
    /// The number of a function in the module.
    Function(usize),
    BranchTargets(std::rc::Rc<[&'a str]>),
}

impl Builder<'_, '_> {
    pub fn register(&mut self, is_wide: bool, is_temporary: bool) -> Register {
        self.linker.temporaries.push(is_temporary);
        Register { number: self.linker.temporaries.len() as u32 - 1, is_wide, is_constant: false }
    }

    pub fn temporary(&mut self, is_wide: bool) -> Register {
        self.register(is_wide, true)
    }

    pub fn constant(&mut self, bits: u64, is_wide: bool) -> Register {
        self.linker.constant(bits, is_wide)
    }

    pub fn reserve_stack(&mut self, bytes: usize, alignment: usize) -> Checked<Slot> {
        at_most(alignment, STACK_ALIGNMENT, "the alignment of a local variable")?;
        // Compilers read and write small parameters as words.
        let offset = self.stack.0.next_multiple_of(alignment.max(8));
        self.stack = (offset + bytes, self.stack.1.max(offset + bytes));
        at_most(self.stack.1, limits::STACK_BYTES, "the bytes of a thread's stack")?;
        Ok(Slot { offset, bytes })
    }

    pub fn emit(&mut self, op: Op, outputs: &[Register], inputs: &[Register]) {
        self.linker.size += 1;
        self.code.push(Instruction {
            op,
            registers: outputs.iter().chain(inputs).copied().collect::<SmallVec<_>>(),
            outputs: outputs.len(),
            guard: self.guard,
            counts: std::mem::take(&mut self.counts),
            place: self.place,
        });
    }

    /// Emits an instruction whose one output is a new temporary.
    pub fn value(&mut self, op: Op, is_wide: bool, inputs: &[Register]) -> Register {
        let output = self.temporary(is_wide);
        self.emit(op, &[output], inputs);
        output
    }

    /// Emits a computation. It needs no guard, since it cannot fail and writes only a new temporary.
    pub fn compute(&mut self, pure: Pure, is_wide: bool, inputs: &[Register]) -> Register {
        self.guarded_by(None, |b| b.value(Op::Pure(pure), is_wide, inputs))
    }

    /// The same, with a result as wide as the first input.
    pub fn apply(&mut self, pure: Pure, inputs: &[Register]) -> Register {
        self.compute(pure, inputs[0].is_wide, inputs)
    }

    /// The same, for a register and a constant.
    pub fn apply_with(&mut self, pure: Pure, x: Register, bits: u64) -> Register {
        let is_shift = matches!(pure, Pure::ShiftLeft | Pure::ShiftRight { .. });
        let constant = self.constant(bits, x.is_wide && !is_shift);
        self.apply(pure, &[x, constant])
    }

    /// Compares an unsigned integer that fills its register with a constant.
    pub fn compare_with(&mut self, relation: Relation, x: Register, bits: u64) -> Register {
        let (of, y) = (Type::Unsigned(32 << u8::from(x.is_wide)), self.constant(bits, x.is_wide));
        self.compute(Pure::Compare(relation, of), false, &[x, y])
    }

    fn guarded_by<T>(
        &mut self,
        guard: Option<(Register, bool)>,
        emit: impl FnOnce(&mut Self) -> T,
    ) -> T {
        let outer = std::mem::replace(&mut self.guard, guard);
        let result = emit(self);
        self.guard = outer;
        result
    }

    /// Emits instructions for only those of the lanes in which `condition` is true.
    pub fn only_if<T>(&mut self, condition: Register, emit: impl FnOnce(&mut Self) -> T) -> T {
        let both = self.guard.map_or(condition, |(guard, wanted)| {
            let guard = if wanted { guard } else { self.apply(Pure::Not, &[guard]) };
            self.apply(Pure::And, &[guard, condition])
        });
        self.guarded_by(Some((both, true)), emit)
    }

    /// Makes `to` equal `from`, which is as wide. If that is a temporary, it must not be used again.
    pub fn move_to(&mut self, to: Register, from: Register) {
        let is_temporary = !from.is_constant && self.linker.temporaries[from.index()];
        let is_latest = |last: &Instruction| last.outputs() == [from];
        if !(is_temporary && self.code.last().is_some_and(is_latest)) {
            self.apply(Pure::Copy, &[from]);
        }
        if let Some(last) = self.code.last_mut() {
            (last.registers[0], last.guard) = (to, self.guard);
        }
    }

    /// The integer of type `of` in the low bits of `from`, extended or cut to a whole register.
    pub fn resize(&mut self, from: Register, of: Type, is_wide: bool) -> Register {
        match from.is_wide == is_wide && of.bits() >= if is_wide { 64 } else { 32 } {
            true => from,
            false => self.compute(Pure::Resize(of), is_wide, &[from]),
        }
    }

    /// Puts two values of `bits` each side by side.
    pub fn join(&mut self, halves: [Register; 2], bits: u32) -> Register {
        self.compute(Pure::Join(bits), bits == 32, &halves)
    }

    /// A narrow register that has so many `bits` of `whole`, from place `shift` on.
    pub fn part(&mut self, whole: Register, shift: u32, bits: u32) -> Register {
        self.compute(Pure::Part { shift, bits }, false, &[whole])
    }
}
