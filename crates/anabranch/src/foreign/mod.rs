//! Working with code, streams and memory that are not ours.

mod call;
mod host;
mod operands;

pub use call::Foreign;
pub use operands::Operands;
