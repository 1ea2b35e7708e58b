//! The private interface to the two back ends.
//!
//! A back end enqueues an [`Operation`] and reports errors. It neither validates nor tracks: the
//! layers above do that once, for both. Those layers cannot tell which back end they have. Where the
//! two differ, they ask for a device's [`Capabilities`].
//!
//! # The queue contract
//!
//! Every `unsafe` method that enqueues work asks the same of its caller. Each address is valid on
//! this device for the extent that the work implies, and aligned for its elements. Until the work
//! has finished, the memory stays allocated, and nothing unordered with it writes what it reads or
//! touches what it writes. What it writes does not overlap its other operands, unless stated.

mod arguments;
mod builtin;
mod chain;
mod collective;
mod cpu;
mod cuda;
mod device;
mod exit;
mod flag;
mod foreign;
mod gates;
mod graph;
mod kernel;
mod library;
mod operation;
mod pages;
mod probe;
mod ptx_text;
mod queue;
#[cfg(test)]
mod random_problems;
mod timer;
mod unset;
mod work;

pub(crate) use arguments::{ArgumentKind, ArgumentList, BlockList, MAP_BYTES, Tiling};
pub(crate) use builtin::{BlockCopy, Broadcast, Builtin, MAX_RANK, Numbers};
pub(crate) use chain::{Chain, Step};
pub use collective::Reduction;
pub(crate) use collective::{Collective, Id, Member, Message, Reduce, Seat, nonce};
pub(crate) use cpu::library::multiply_on_host;
pub(crate) use cuda::ProfilerRange;
pub(crate) use device::Backend;
pub(crate) use exit::{
    Backlog, Closer, is_background_thread, mark_background_thread, wait_at_exit,
};
pub(crate) use flag::Flag;
pub(crate) use gates::ProgramsGate;
pub(crate) use graph::{Captured, Executable, Node};
pub(crate) use kernel::{Function, Image, Interface, KernelSource, Launch, Manner};
pub(crate) use library::{
    DeclaredBlocks, Factor, Lent, Occasion, Plan, PlanRequest, Problem, Scratch,
};
pub(crate) use operation::{Operation, RemoteEvent, Scalar, Shared};
pub(crate) use pages::{LARGE_PAGE, Pages};
pub use probe::{DeviceInfo, LibraryInfo, Probe};
pub(crate) use queue::{Event, Kept, Queue};
pub(crate) use timer::{Origin, Timer};
pub(crate) use unset::{Extent, NewMemory, Unmarked};
pub(crate) use work::Work;

use crate::base::error::{Cause, Outcome, unsupported};

/// What a device can do, where the back ends differ.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Capabilities {
    /// The device's memory is ordinary host memory, and its work runs on host threads. So host code
    /// can use any of its arrays, and it can wait for any other device's events.
    pub runs_on_host: bool,
    /// Other code can enqueue work on the device's queues, through their raw handles.
    pub raw_streams: bool,
    /// The device knows which bytes have been set, and so must be told of [new arrays](Unmarked).
    pub follows_unset: bool,
}

/// A value of one back end or the other. Each type that the layers above see hides one of these.
#[derive(Clone, Debug, PartialEq)]
enum Either<C, G> {
    Cpu(C),
    Cuda(G),
}

impl<C, G> Either<C, G> {
    #[inline]
    fn cpu(&self) -> Outcome<&C> {
        match self {
            Self::Cpu(value) => Ok(value),
            Self::Cuda(_) => Err(unsupported("this needs the CPU device")),
        }
    }

    #[inline]
    fn cuda(&self) -> Outcome<&G> {
        match self {
            Self::Cuda(value) => Ok(value),
            Self::Cpu(_) => Err(unsupported("this needs a CUDA device")),
        }
    }
}

/// Evaluates the same expression for whichever back end's value an [`Either`] holds.
macro_rules! either {
    ($value:expr, $inner:ident => $body:expr) => {
        match $value {
            $crate::backend::Either::Cpu($inner) => $body,
            $crate::backend::Either::Cuda($inner) => $body,
        }
    };
}
use either;

fn mixed() -> Cause {
    unsupported("an object of one back end was given to the other")
}
