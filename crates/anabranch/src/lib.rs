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

mod api;
mod backend;
mod base;
mod order;
mod runtime;
mod trace;
mod transfer;

pub use api::array::{
    Array, AsView, AsViewMut, BlockSet, HostMut, HostRef, OwnedView, OwnedViewMut, Paged, PagedMut,
    PinnedArray, PointerTable, Resize, View, ViewMut,
};
pub use api::collective::{Communicator, CommunicatorBuilder, CommunicatorId};
pub use api::device::Device;
pub use api::foreign::{Foreign, Loan, Operands};
pub use api::graph::{CaptureOptions, Graph, GraphPool};
pub use api::kernel::{
    Argument, Arguments, Blocks, BlocksMut, Bool, Dynamic, DynamicArguments, HostArgument, In,
    InMap, InPaged, InTable, Kernel, KernelBuilder, Mapped, MappedMut, Optional, Ordered, Out,
    OutMap, OutPaged, OutTable, Parameter, Signature, TensorMap,
};
pub use api::ops::{
    Attention, AttentionInputs, Broadcast, Comparison, Conv2d, Epilogue, LibraryCall, Matmul,
    Mismatch, Rng,
};
pub use api::profile::{ProfileRange, Profiler};
pub use api::stream::{AuxStream, Event, Gate, Pending, Stream, StreamGroup, TimedEvent};
pub use api::{current, dlpack, formats};
pub use backend::{DeviceInfo, LibraryInfo, Probe, Reduction};
pub use base::config::{
    Config, CpuChecks, CpuKernels, DeviceSelector, MemoryLimit, StreamMerge, Tuning, Without,
};
pub use base::cpu_pool::CpuPool;
pub use base::error::{Caller, Error, ErrorKind, KernelMistake, Result};
pub use base::fp8::{F8E4M3, F8E5M2, Fp8};
pub use base::grid::Grid;
pub use base::memory_report::{LiveArrays, MemoryReport};
pub use base::number::{Float, Number};
pub use base::shape::Layout;
pub use bytemuck::{Pod, Zeroable};
pub use half::{bf16, f16};
#[cfg(feature = "sabotage")]
#[doc(hidden)]
pub use order::sabotage;
pub use runtime::{Counters, MemoryStats};
pub use trace::{Profile, Timing};

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
struct Readme;

#[cfg(doctest)]
#[doc = include_str!("../guide.md")]
struct Guide;
