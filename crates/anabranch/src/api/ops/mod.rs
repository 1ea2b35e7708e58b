//! The operations that come with the library.

mod attention;
mod broadcast;
mod compare;
mod conv;
mod elementwise;
mod library;
mod matmul;
mod mixed;
mod prepare;
mod random;

pub use attention::{Attention, AttentionInputs};
pub use broadcast::Broadcast;
pub use compare::{Comparison, Mismatch};
pub use conv::Conv2d;
pub use library::Epilogue;
pub use matmul::Matmul;
pub use prepare::LibraryCall;
pub use random::Rng;
