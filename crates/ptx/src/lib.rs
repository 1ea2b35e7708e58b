//! Runs PTX on the CPU, and checks it for stray accesses, races and unset values.
//!
//! This crate is an internal part of Anabranch, and may change in any release. Programs use it
//! through `anabranch::Kernel`.
//!
//! [`Module::parse`] reads the declarations (`syntax`). [`Module::kernel`] then turns one entry point, and the
//! functions that it calls, into a typed IR (`lower`, `ir`). With what `analysis` finds there, `compile` makes
//! steps that each work on all 32 lanes of a warp. [`Kernel::run`] spreads the blocks over the current `rayon`
//! pool (`machine`), while `checks` watch.

mod analysis;
mod checks;
mod compile;
mod error;
mod float;
mod free_ranges;
mod heap;
mod ir;
mod kernel;
mod launch;
mod limits;
mod link;
mod lower;
mod machine;
mod marks;
mod masks;
mod module;
mod registers;
mod syntax;
mod types;
mod vectors;

pub use error::{Fault, FaultKind, LoadError};
pub use free_ranges::FreeRanges;
pub use heap::Heap;
pub use kernel::Kernel;
pub use launch::{Allocation, Blocks, Launch, Operand, Outcome, Role, Touched};
pub use limits::RESIDENT_BLOCKS;
pub use link::{LinkError, link};
pub use marks::{Mark, Marks};
pub use module::{Module, Variable, demangle, signatures};
