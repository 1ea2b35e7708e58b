//! The sizes past which a module is refused or a launch fails. `docs/kernels.md` lists them.

pub const TEXT_BYTES: usize = 256 << 20;
/// Of braces, parentheses and operators.
pub const NESTING: usize = 64;
/// Of one instruction, or of one vector or list in it.
pub const OPERANDS: usize = 4096;
/// Of a kernel and the functions that it calls, after lowering.
pub const INSTRUCTIONS: usize = 1 << 22;
/// Of all the `.global` and `.const` variables of a module.
pub const VARIABLE_BYTES: usize = 1 << 30;
/// The next three are those of an H100.
pub const PARAMETER_BYTES: usize = 32_764;
pub const SHARED_BYTES: usize = 227 << 10;
pub const STACK_BYTES: usize = 512 << 10;
pub const SHARED_VARIABLES: usize = 2000;
/// Of one thread, once those whose lives do not overlap have been merged. A wide one counts twice.
pub const REGISTERS: usize = 1 << 16;
pub const CALL_DEPTH: u32 = 1024;
/// Of a format or a string that is printed, and of the width or precision of a conversion.
pub const PRINTED_BYTES: usize = 1 << 16;
/// How many blocks can wait for each other: those of a cooperative launch, or those that poll.
pub const RESIDENT_BLOCKS: usize = 256;
