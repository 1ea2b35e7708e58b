//! Runs PTX on the CPU, and checks each access against the operands of the launch.
//!
//! This crate is an internal part of Anabranch, and may change in any release. Programs use it
//! through `anabranch::Kernel`.
//!
//! [`Module::parse`] reads the declarations. [`Module::kernel`] then lowers one entry point, and the
//! functions that it calls, to instructions that each work on all 32 lanes of a warp.
//! [`Kernel::run`] spreads the blocks over the current `rayon` pool.

mod error;
mod float;
mod heap;
mod lanes;
mod launch;
mod limits;
mod link;
mod lower;
mod machine;
mod marks;
mod module;
mod program;
mod syntax;
mod types;

pub use error::{Fault, FaultKind, LoadError};
pub use heap::Heap;
pub use launch::{Allocation, Blocks, Launch, Operand, Outcome, Role, Touched};
pub use limits::RESIDENT_BLOCKS;
pub use link::{LinkError, link};
pub use marks::{Mark, Marks};
pub use module::{Module, Variable, demangle, signatures};
pub use program::Kernel;
