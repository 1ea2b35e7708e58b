//! What can be known of a [`Program`](crate::ir::Program) without running it. Each file computes one thing.

pub mod early_loads;
pub mod idioms;
pub mod origins;
pub mod uniform;
pub mod webs;
pub mod written;

/// Each pass of an iterative analysis carries its facts around one more loop. Compiled code needs two or
/// three, and an analysis that needs more than this concludes nothing.
const MOST_PASSES: usize = 32;
