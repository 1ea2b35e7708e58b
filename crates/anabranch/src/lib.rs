//! A device runtime for deep-learning software: streams that cannot race, on CUDA 12, CUDA 13 or
//! the CPU.
//!
//! Each operation says what it reads (`&`) and writes (`&mut`). The result is that of running the
//! operations in the order in which they were issued, on any number of streams, eagerly or as a graph.
//!
//! ```
//! use anabranch::{Config, Device};
//!
//! let device = Device::open(Config::from_env()?)?;
//! let streams = device.streams();
//! let mut x = streams.upload().array_from(&[1, 2, 3])?;
//! streams.compute().add_scalar(&mut x, 10)?;
//! assert_eq!(streams.download().to_vec(&x)?.wait()?, [11, 12, 13]);
//! # Ok::<(), anabranch::Error>(())
//! ```
//!
//! Start with [`Device`], then see [`Stream`] for the operations, [`Kernel`] for your own, and
//! [`Device::capture`] for graphs.

mod array;
mod backend;
mod collective;
mod config;
pub mod current;
mod device;
mod error;
mod foreign;
mod fork;
pub mod formats;
mod graph;
mod grid;
mod kernel;
mod memory;
mod number;
mod ops;
mod order;
mod profile;
mod shape;
mod stream;
mod sync;
mod timeline;

pub use array::{
    Array, AsView, AsViewMut, HostMut, HostRef, PinnedArray, PointerTable, Resize, View, ViewMut,
};
pub use backend::Reduction;
pub use backend::cpu::CpuPool;
pub use bytemuck::{Pod, Zeroable};
pub use collective::{Communicator, CommunicatorBuilder, CommunicatorId};
pub use config::{Config, DeviceSelector, MemoryLimit, StreamMerge, Tuning};
pub use device::{Counters, Device, DeviceInfo, LibraryInfo, Probe};
pub use error::{Error, ErrorKind, Result};
pub use foreign::{Foreign, Loan, Operands};
pub use graph::{CaptureOptions, Graph, GraphPool};
pub use grid::Grid;
pub use half::{bf16, f16};
pub use kernel::{
    Argument, Arguments, In, InTable, Kernel, KernelBuilder, Out, OutTable, Parameter, Signature,
};
pub use memory::{LiveArrays, MemoryReport, MemoryStats};
pub use number::{Float, Number};
pub use ops::{Broadcast, Comparison, Conv2d, Epilogue, Matmul, Mismatch, Rng};
#[cfg(feature = "sabotage")]
#[doc(hidden)]
pub use order::sabotage;
pub use profile::{Profile, ProfileRange, Profiler, Timing};
pub use shape::Layout;
pub use stream::{AuxStream, Event, Gate, Pending, Stream, StreamGroup};

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
struct Readme;
