//! Runs a kernel.
//!
//! Each thread of the pool takes one block after another. A block's warps are in gangs, which take turns, and a
//! gang runs the lanes that are at the same instruction together.

mod block;
mod call;
mod exchange;
mod external;
mod gang;
mod grid;
mod memory;
mod print;
mod regions;
mod spread;
mod step;
mod transfer;

use std::sync::OnceLock;
use std::sync::atomic::AtomicU64;

use parking_lot::Mutex;
use rayon::prelude::*;

use crate::checks::LaunchChecks;
use crate::error::{Fault, FaultKind};
use crate::kernel::Kernel;
use crate::launch::{Launch, Outcome};
use crate::limits::RESIDENT_BLOCKS;
use crate::registers::LANES;
use regions::Regions;
pub use regions::{Area, Name, Region};

/// A [`Fault`] that has yet to get its thread and place.
#[derive(Debug)]
pub struct Mistake {
    pub kind: FaultKind,
    pub message: String,
    /// It is counted from the first lane of the warp that [`Run::blame`] is given.
    pub lane: usize,
    pub parameter: Option<usize>,
    pub offset: Option<i64>,
    pub address: Option<usize>,
}

type Attempt<T = ()> = Result<T, Box<Mistake>>;

impl Mistake {
    pub fn new(kind: FaultKind, lane: usize, message: String) -> Self {
        Self { kind, message, lane, parameter: None, offset: None, address: None }
    }

    /// Adds the place in memory that it concerns.
    pub fn at(self, name: Name, offset: i64) -> Self {
        let parameter = if let Name::Operand(parameter, _) = name { Some(parameter) } else { None };
        let address = if let Name::Allocation(address) = name { Some(address) } else { None };
        Self { parameter, address, offset: Some(offset), ..self }
    }
}

#[cold]
fn mistake<T>(kind: FaultKind, lane: usize, message: String) -> Attempt<T> {
    Err(Box::new(Mistake::new(kind, lane, message)))
}

/// What the blocks of a launch share.
pub struct Run<'a> {
    pub kernel: &'a Kernel,
    pub launch: &'a Launch<'a>,
    pub checks: LaunchChecks,
    /// The first fault, which stops all the blocks.
    pub fault: OnceLock<Fault>,
    regions: Regions<'a>,
    /// The arguments, each at its offset.
    parameters: Vec<u64>,
    /// The address of the words with which a cooperative grid synchronises, or 0.
    grid_workspace: usize,
    /// Makes a strong access to a vector one step, as CUB's scans expect of 16 bytes.
    vectors: Mutex<()>,
}

/// The place along x, y and z of the item with this number.
pub fn unflatten(number: u64, [x, y, _]: [u32; 3]) -> [u32; 3] {
    let (x, y) = (u64::from(x), u64::from(y));
    if number < x {
        return [number as u32, 0, 0];
    }
    [number % x, number / x % y, number / (x * y)].map(|index| index as u32)
}

impl Run<'_> {
    pub fn threads(&self) -> usize {
        self.launch.threads.iter().product::<u32>() as usize
    }

    pub fn warps(&self) -> usize {
        self.threads().div_ceil(LANES)
    }

    /// The fault for a mistake that a warp of a block has made at the step `pc`.
    pub fn blame(&self, mistake: Mistake, block: u64, warp: usize, pc: usize) -> Fault {
        let Mistake { kind, message, lane, parameter, offset, address } = mistake;
        Fault {
            kind,
            message,
            parameter,
            offset,
            address,
            block: unflatten(block, self.launch.blocks),
            thread: unflatten((warp * LANES + lane) as u64, self.launch.threads),
            place: self.kernel.describe(pc),
            other: None,
            sequel: String::new(),
        }
    }
}

impl Kernel {
    /// Runs the kernel on the threads of the current `rayon` pool. After a fault the operands may be partly
    /// written.
    ///
    /// # Safety
    /// Each operand, and each allocation that the launch gives, is readable memory until this returns, and
    /// writable if it says so. Nothing else writes any of them meanwhile or reads the written ones, except by
    /// atomics, and those overlap no operand that is only read. Of an operand with [`blocks`](crate::Operand::blocks), only
    /// those count.
    pub unsafe fn run(&self, launch: &Launch) -> Result<Outcome, Box<Fault>> {
        self.check(launch).map_err(|message| Fault {
            kind: FaultKind::Other,
            message,
            parameter: None,
            offset: None,
            address: None,
            block: [0; 3],
            thread: [0; 3],
            place: "the launch".into(),
            other: None,
            sequel: String::new(),
        })?;
        let end = self.parameters.last().map_or(0, |slot| slot.offset + slot.bytes);
        let mut parameters = vec![0; end.div_ceil(8)];
        for (slot, argument) in self.parameters.iter().zip(launch.arguments) {
            bytemuck::cast_slice_mut(&mut parameters)[slot.offset..][..slot.bytes]
                .copy_from_slice(argument);
        }
        let workspace = AtomicU64::new(0);
        let grid_workspace =
            if launch.is_cooperative { workspace.as_ptr().expose_provenance() } else { 0 };
        let blocks = grid::Blocks::new(launch);
        let run = Run {
            kernel: self,
            launch,
            checks: LaunchChecks::new(launch, blocks.count),
            fault: OnceLock::new(),
            regions: Regions::new(&self.module, launch, grid_workspace),
            parameters,
            grid_workspace,
            vectors: Mutex::new(()),
        };
        let work = |_| blocks.work(&run);
        let workers = blocks.count.min(rayon::current_num_threads() as u64) as usize;
        let thread_instructions =
            if workers == 1 { work(0) } else { (0..workers).into_par_iter().map(work).sum() };
        match run.fault.into_inner() {
            Some(fault) => Err(fault.into()),
            None => Ok(Outcome { thread_instructions, footprint: run.checks.footprint(self) }),
        }
    }

    fn check(&self, launch: &Launch) -> Result<(), String> {
        self.check_block(launch.threads.map(|count| count as usize), launch.shared_bytes)?;
        let given = launch.arguments.iter().map(|argument| argument.len());
        if !given.clone().eq(self.parameters.iter().map(|slot| slot.bytes)) {
            let (needed, given) = (self.parameter_sizes(), given.collect::<Vec<_>>());
            return Err(format!("the kernel takes arguments of {needed:?} bytes, not {given:?}"));
        }
        let blocks @ [..0x8000_0000, ..0x1_0000, ..0x1_0000] = launch.blocks else {
            return Err(format!("a grid cannot have {:?} blocks", launch.blocks));
        };
        match blocks.iter().map(|&count| u64::from(count)).product::<u64>() {
            count if launch.is_cooperative && count > RESIDENT_BLOCKS as u64 => {
                Err(format!("a cooperative grid has at most {RESIDENT_BLOCKS} blocks, not {count}"))
            }
            _ => Ok(()),
        }
    }
}
