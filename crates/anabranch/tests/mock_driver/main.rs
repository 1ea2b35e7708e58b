//! The real CUDA back end, on stand-ins for NVIDIA's libraries. These tests need a C compiler, and no GPU.
//!
//! The stand-ins fail on demand, count calls, and imitate other GPUs and installations. They run no kernel, so a test
//! of results or of ordering belongs in the suite, which `scripts/check-driver` runs on the emulator.

#![cfg(target_os = "linux")]

mod chains;
mod choosing;
#[allow(unused_imports)]
#[path = "../suite/common/mod.rs"]
mod common;
mod failures;
mod installations;
mod interop;
mod lacking;
mod large_pages;
mod launches;
mod loading;
mod memory;
mod mock;
mod neighbours;
mod plans;
mod rows;
mod sequences;
mod serving;
mod tuning;
mod waiting;
mod wheels;
