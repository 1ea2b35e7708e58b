//! The library's tests, through its public API alone. `ANABRANCH_DEVICE` chooses the device, and the
//! default is the CPU.
//!
//! Ignored tests say in their names what they need: `gpu_only`, `large_memory` or `soak`.

mod capture;
mod collectives;
mod common;
mod conv;
mod golden;
mod kaldi;
mod matmul;
mod memory;
mod memory_report;
mod ordering;
mod pinned;
mod profile;
mod sizes;
#[cfg(feature = "tensorflow")]
mod tensorflow;
