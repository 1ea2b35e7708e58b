//! Stands in for CUDA's runtime, driver and libraries on the CPU, and reports the program's mistakes.
//!
//! This crate is an internal part of Anabranch. Programs get it from `anabranch emulate`, as one shared
//! library that exports the C functions of every front. `docs/emulator.md` is its manual.
//!
//! - `core` holds the emulated devices, runs their work, and finds the mistakes.
//! - `report` puts those into words, with their places in the program's source.
//! - The other modules are fronts: each translates one of NVIDIA's interfaces into calls of the core.

#![cfg(target_os = "linux")]

pub mod core;
mod libraries;
mod report;
#[macro_use]
mod runtime;
// It uses the runtime's macro.
mod driver;
