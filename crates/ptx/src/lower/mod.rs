//! Turns the text of an entry point, and of the functions that it calls, into a [`Program`].
//!
//! All checks of types and names are made here, so later stages can trust that a register is of the width
//! that its instruction expects.

mod asynchronous;
mod atomic;
mod bits;
mod body;
mod builder;
mod call;
mod compare;
mod convert;
mod integer;
mod matrix;
mod memory;
mod mma;
mod operands;
mod real;
mod statement;
mod sync;

use std::collections::HashMap;

use crate::analysis::webs;
use crate::error::{Checked, LoadError, at_most};
use crate::ir::{Function, Program, Register, SharedVariable};
use crate::limits;
use crate::module::{Module, demangle};
use crate::syntax::Declaration;
use crate::types::window;

/// `entry` is the number of an entry point that has a body.
pub fn program(module: &Module, entry: usize) -> Result<Program, LoadError> {
    let mut linker = Linker::default();
    let dynamic = SharedVariable { name: "the dynamic shared memory".into(), ..Default::default() };
    linker.program.shared.push(dynamic);
    linker.link(entry);
    let mut next = 0;
    while let Some(&number) = linker.numbers.get(next) {
        body::lower(module, &mut linker, number, next)?;
        next += 1;
    }
    let mut program = Program { registers: linker.temporaries.len(), ..linker.program };
    webs::split(&mut program);
    Ok(program)
}

/// The program so far, with what its functions share.
#[derive(Default)]
struct Linker {
    program: Program,
    /// The module's number for each of the program's functions.
    numbers: Vec<usize>,
    /// For each register, whether it is a temporary.
    temporaries: Vec<bool>,
    constants: HashMap<(u64, bool), Register>,
    /// The addresses of the module's shared variables that are in use, by their numbers.
    shared: HashMap<usize, u64>,
    /// The instructions, branch targets and arguments so far.
    size: usize,
    has_all_functions: bool,
}

impl Linker {
    /// The place of a function among the program's. It is lowered later if it is new.
    fn link(&mut self, number: usize) -> usize {
        *self.program.linked.entry(number).or_insert_with(|| {
            self.numbers.push(number);
            self.program.functions.push(Function::default());
            self.numbers.len() - 1
        })
    }

    /// An address that was stored by another kernel may be that of any function.
    fn link_all(&mut self, module: &Module) {
        if !std::mem::replace(&mut self.has_all_functions, true) {
            for (number, function) in module.outline.functions.iter().enumerate() {
                if !function.is_entry && function.body.is_some() {
                    self.link(number);
                }
            }
        }
    }

    fn constant(&mut self, bits: u64, is_wide: bool) -> Register {
        let (all, bits) =
            (&mut self.program.constants, if is_wide { bits } else { bits << 32 >> 32 });
        *self.constants.entry((bits, is_wide)).or_insert_with(|| {
            all.push(bits);
            Register { number: all.len() as u32 - 1, is_wide, is_constant: true }
        })
    }

    /// Gives a shared variable its address. All those of no size are the dynamic shared memory.
    fn place_shared(&mut self, variable: &Declaration) -> Checked<u64> {
        if variable.bytes == 0 {
            return Ok(window::shared_variable(0));
        }
        // The symbol of a variable in a function starts with that function's name.
        let name = demangle(&variable.name);
        let name = format!("the shared variable {}", name.rsplit("::").next().unwrap_or(&name));
        self.add_shared(SharedVariable { name, bytes: variable.bytes, is_reserved: false })
    }

    /// The address of the shared memory that cooperative groups use for tiles of several warps.
    fn reserved_shared(&mut self) -> Checked<u64> {
        if let Some(index) = self.program.shared.iter().position(|one| one.is_reserved) {
            return Ok(window::shared_variable(index));
        }
        let name = "the shared memory of cooperative groups".into();
        self.add_shared(SharedVariable { name, bytes: 1024, is_reserved: true })
    }

    fn add_shared(&mut self, variable: SharedVariable) -> Checked<u64> {
        let shared = &mut self.program.shared;
        at_most(shared.len(), limits::SHARED_VARIABLES, "shared variables")?;
        let bytes = shared.iter().fold(variable.bytes, |sum, one| sum + one.bytes);
        at_most(bytes, limits::SHARED_BYTES, "the bytes of shared memory")?;
        shared.push(variable);
        Ok(window::shared_variable(shared.len() - 1))
    }

    fn check_size(&self) -> Checked {
        at_most(self.size, limits::INSTRUCTIONS, "the instructions of a kernel")?;
        at_most(self.temporaries.len(), 4 * limits::INSTRUCTIONS, "the registers of a kernel")?;
        at_most(self.constants.len(), 16 * limits::REGISTERS, "the constants of a kernel")
    }
}
