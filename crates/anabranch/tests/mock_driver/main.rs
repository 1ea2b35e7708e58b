//! The real CUDA back end, on stand-ins for NVIDIA's libraries. These tests need a C compiler, and no GPU.

#![cfg(target_os = "linux")]

mod chains;
mod choosing;
#[allow(unused_imports)]
#[path = "../suite/common/mod.rs"]
mod common;
mod dlpack;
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
mod peers;
mod plans;
mod rows;
mod sequences;
mod serving;
mod temporaries;
mod tuning;
mod waiting;
mod wheels;
