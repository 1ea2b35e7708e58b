//! The library's tests, through its public API alone. `ANABRANCH_DEVICE` chooses the device, and the
//! default is the CPU.
//!
//! Ignored tests say in their names what they need: `gpu_only`, `large_memory` or `soak`.

mod arrays;
mod attention;
mod auto_graphs;
mod auxiliary;
mod block_copies;
mod capture;
mod checking;
mod collectives;
mod common;
mod conv;
mod copies;
mod current;
mod devices;
mod dlpack;
mod dropping;
mod faults;
mod flatness;
mod foreign;
mod forks;
mod futures;
mod golden;
mod graphs;
mod growable;
mod growth;
mod handles;
mod kaldi;
mod kernel_arguments;
mod kernel_checks;
mod kernel_loading;
mod kernel_source;
mod kernels;
mod launches;
mod matmul;
mod memory;
mod memory_report;
mod migrating;
mod mixed;
mod numbers;
mod ordering;
mod owned;
mod paged;
mod peers;
mod pinned;
mod plans;
mod prepare;
mod profile;
mod progress;
mod random;
mod raw;
mod reentry;
mod sizes;
mod streams;
#[cfg(feature = "tensorflow")]
mod tensorflow;
mod threads;
mod timed_events;
mod unseen;
mod unset;
