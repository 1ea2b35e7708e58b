//! The library's tests, through its public API alone. `ANABRANCH_DEVICE` chooses the device, and the
//! default is the CPU.
//!
//! Ignored tests say in their names what they need: `gpu_only`, `large_memory` or `soak`.

mod common;
mod golden;
mod kaldi;
#[cfg(feature = "tensorflow")]
mod tensorflow;
