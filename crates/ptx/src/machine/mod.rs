//! Runs a kernel.
//!
//! Each thread of the pool takes one block after another. A block's warps take turns, and a warp runs
//! the lanes that are at the same instruction together.

mod block;
mod call;
mod exchange;
mod memory;
mod print;
mod regions;
mod step;
mod warp;

use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use rayon::prelude::*;

use crate::error::{Fault, FaultKind};
use crate::lanes::{LANES, Row};
pub(crate) use crate::launch::{Blocks, Launch, Operand, Outcome, Role};
use crate::program::Kernel;
use block::Block;
use regions::Regions;

/// A [`Fault`] that has yet to get its thread and place.
#[derive(Debug)]
struct Mistake {
    kind: FaultKind,
    message: String,
    parameter: Option<usize>,
    offset: Option<i64>,
    lane: usize,
}

type Step<T = ()> = Result<T, Box<Mistake>>;

#[cold]
fn mistake<T>(kind: FaultKind, lane: usize, message: String) -> Step<T> {
    Err(Box::new(Mistake { kind, message, parameter: None, offset: None, lane }))
}

/// What the blocks of a launch share.
struct Run<'a> {
    kernel: &'a Kernel,
    launch: &'a Launch<'a>,
    regions: Regions<'a>,
    /// The arguments, each at its offset.
    parameters: Vec<u64>,
    /// `threadIdx` along each axis, for each warp.
    thread_indices: Vec<[Row<u32>; 3]>,
    /// The first fault, which stops the other blocks.
    fault: OnceLock<Fault>,
}

/// The place along x, y and z of the item with this number.
fn unflatten(number: u64, [x, y, _]: [u32; 3]) -> [u32; 3] {
    let (x, y) = (u64::from(x), u64::from(y));
    [number % x, number / x % y, number / (x * y)].map(|index| index as u32)
}

impl Kernel {
    /// Runs the kernel on the threads of the current `rayon` pool, and returns the number of
    /// thread-instructions that it took. After a fault the operands may be partly written.
    ///
    /// # Safety
    /// Each operand is readable memory until this returns, and writable if it says so. Nothing else
    /// writes any of them meanwhile or reads the written ones, and those overlap no other operand.
    /// Of an operand with [`blocks`](Operand::blocks), only those count.
    pub unsafe fn run(&self, launch: &Launch) -> Result<Outcome, Box<Fault>> {
        self.check(launch).map_err(|message| Fault {
            kind: FaultKind::Other,
            message,
            parameter: None,
            offset: None,
            address: None,
            other: None,
            sequel: String::new(),
            block: [0; 3],
            thread: [0; 3],
            place: "the launch".into(),
        })?;
        let end = self.parameters.last().map_or(0, |slot| slot.offset + slot.bytes);
        let mut parameters = vec![0; end.div_ceil(8)];
        for (slot, argument) in self.parameters.iter().zip(launch.arguments) {
            bytemuck::cast_slice_mut(&mut parameters)[slot.offset..][..slot.bytes]
                .copy_from_slice(argument);
        }
        let warp = |first: u32| {
            let lanes: [_; LANES] = std::array::from_fn(|lane| {
                unflatten(u64::from(first) + lane as u64, launch.threads)
            });
            [0, 1, 2].map(|axis| Row(lanes.map(|indices| indices[axis])))
        };
        let run = Run {
            kernel: self,
            launch,
            regions: Regions::new(&self.module, launch.operands),
            parameters,
            thread_indices: (0..launch.threads.iter().product()).step_by(LANES).map(warp).collect(),
            fault: OnceLock::new(),
        };
        let (order, taken) = (Order::new(launch), AtomicU64::new(0));
        let work = |_| {
            let mut block = Block::new(&run);
            while let (Some(number), None) =
                (order.nth(taken.fetch_add(1, Relaxed)), run.fault.get())
            {
                if let Err(fault) = block.run(number) {
                    let _ = run.fault.set(*fault);
                }
            }
            block.finish()
        };
        let workers = order.count.min(rayon::current_num_threads() as u64) as usize;
        let executed =
            if workers == 1 { work(0) } else { (0..workers).into_par_iter().map(work).sum() };
        run.fault
            .into_inner()
            .map_or(Ok(Outcome { thread_instructions: executed, footprint: Vec::new() }), |fault| {
                Err(fault.into())
            })
    }

    fn check(&self, launch: &Launch) -> Result<(), String> {
        self.check_block(launch.threads.map(|count| count as usize), launch.shared_bytes)?;
        let given = launch.arguments.iter().map(|argument| argument.len());
        if !given.clone().eq(self.parameters.iter().map(|slot| slot.bytes)) {
            let (needed, given) = (self.parameter_sizes(), given.collect::<Vec<_>>());
            return Err(format!("the kernel takes arguments of {needed:?} bytes, not {given:?}"));
        }
        match launch.blocks {
            [..0x8000_0000, ..0x1_0000, ..0x1_0000] => Ok(()),
            blocks => Err(format!("a grid cannot have {blocks:?} blocks")),
        }
    }
}

/// The order of a launch's blocks: from `first` in steps of `stride`, which shares no factor with `count`.
struct Order {
    count: u64,
    first: u64,
    stride: u64,
}

impl Order {
    fn new(launch: &Launch) -> Self {
        let count = launch.blocks.iter().map(|&blocks| u64::from(blocks)).product();
        let (Some(seed), 2..) = (launch.shuffle, count) else {
            return Self { count, first: 0, stride: 1 };
        };
        let mut dice = fastrand::Rng::with_seed(seed);
        loop {
            let stride = dice.u64(1..count);
            let (mut divisor, mut rest) = (count, stride);
            while rest != 0 {
                (divisor, rest) = (rest, divisor % rest);
            }
            if divisor == 1 {
                return Self { count, first: dice.u64(..count), stride };
            }
        }
    }

    fn nth(&self, place: u64) -> Option<u64> {
        let steps = u128::from(place) * u128::from(self.stride) + u128::from(self.first);
        (place < self.count).then(|| (steps % u128::from(self.count)) as u64)
    }
}
