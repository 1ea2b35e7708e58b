//! Anabranch's interface for C, on the public Rust API. `include/anabranch.h` is generated from this
//! crate, with its doc comments.
//!
//! The top of that header is the contract of every function here, and "the header's contract" in a safety
//! comment means that: each pointer is null or valid. Handles arrive as `Option<&T>` or `Option<Box<T>>`,
//! which have a pointer's layout, so only text, buffers and structs that can grow need `unsafe`.

#![allow(non_camel_case_types)]

// The header follows this order.
mod status;

mod device;
mod stream;

mod array;
mod copy;
mod pinned;

mod argument;
mod kernel;

mod foreign;

mod element;

mod conv;
mod matmul;
mod place;
mod prepare;

mod graph;
mod profile;

mod dlpack;
mod input;
