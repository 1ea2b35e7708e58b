//! A kernel in the form that the machine runs.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use crate::analysis::origins::Origins;
use crate::ir::{Access, Function, Op, SharedVariable, Slot};
use crate::limits;
use crate::module::{Module, Place};
use crate::registers::{Location, Routine};

/// An entry point that is ready to run.
pub struct Kernel {
    pub(crate) module: Arc<Module>,
    /// Demangled.
    pub(crate) name: String,
    pub(crate) code: Vec<Step>,
    /// Where each step was written.
    pub(crate) places: Vec<Place>,
    pub(crate) constants: Vec<(Location, u64)>,
    /// The steps that were taken out of the code since they need to run only once: for the whole launch, for
    /// each block, and for each place that a warp has in a block.
    pub(crate) prologues: [Vec<Step>; 3],
    /// How many rows the warps of a block share, and how many each has of its own.
    pub(crate) shared_rows: usize,
    pub(crate) private_rows: usize,
    /// The entry point, then the functions that it can call. Their ranges are of steps.
    pub(crate) functions: Vec<Function>,
    /// The narrow and the wide rows of each of those.
    pub(crate) frames: Vec<[Range<usize>; 2]>,
    /// The place in those lists of each function, by its number in the module.
    pub(crate) linked: HashMap<usize, usize>,
    pub(crate) sites: Vec<Site>,
    /// The distinct lines that have accesses.
    pub(crate) lines: Vec<Place>,
    /// Whether it can order some of a block's threads, or of the grid's, without ordering the others.
    pub(crate) synchronises_in_parts: bool,
    pub(crate) parameters: Vec<Slot>,
    pub(crate) shared: Vec<SharedVariable>,
    pub(crate) most_threads: Option<usize>,
    pub(crate) required_threads: Option<[usize; 3]>,
}

/// An instruction of the IR whose registers have their rows.
pub struct Step {
    /// Does the work of a computation.
    pub routine: Option<Routine>,
    /// The outputs, then the inputs.
    pub operands: Box<[Location]>,
    pub guard: Option<(Location, bool)>,
    /// How many instructions of PTX it stands for.
    pub count: u32,
    pub outputs: u32,
    /// For an access to memory, its place among the kernel's sites.
    pub site: u32,
    pub op: Op,
}

/// An instruction that accesses memory, with what the analyses have found.
pub struct Site {
    pub access: Access,
    pub reads: bool,
    pub writes: bool,
    /// Whether it is strong and its thread looks at the value that it reads.
    pub observes: bool,
    pub origins: Origins,
    /// Its place among the kernel's lines.
    pub line: u32,
}

impl Step {
    #[inline(always)]
    pub fn outputs(&self) -> &[Location] {
        &self.operands[..self.outputs as usize]
    }

    #[inline(always)]
    pub fn inputs(&self) -> &[Location] {
        &self.operands[self.outputs as usize..]
    }
}

impl Kernel {
    /// The size of each parameter in bytes.
    pub fn parameter_sizes(&self) -> Vec<usize> {
        self.parameters.iter().map(|slot| slot.bytes).collect()
    }

    /// The place of each parameter in a buffer that holds them all.
    pub fn parameter_ranges(&self) -> Vec<Range<usize>> {
        self.parameters.iter().map(|slot| slot.offset..slot.offset + slot.bytes).collect()
    }

    /// The bytes of its shared variables.
    pub fn static_shared_bytes(&self) -> usize {
        self.shared.iter().filter(|one| !one.is_reserved).map(|one| one.bytes).sum()
    }

    /// The most threads that a block may have.
    pub fn most_threads(&self) -> usize {
        self.most_threads.unwrap_or(usize::MAX).min(1024)
    }

    /// Says why a GPU would refuse a block of this shape with this much dynamic shared memory.
    pub fn check_block(&self, threads: [usize; 3], shared_bytes: usize) -> Result<(), String> {
        let (count, most) =
            (threads.into_iter().fold(1, usize::saturating_mul), self.most_threads());
        let shared = self.static_shared_bytes().saturating_add(shared_bytes);
        match self.required_threads {
            Some(required) if required != threads => {
                Err(format!("the kernel needs blocks of {required:?} threads, not {threads:?}"))
            }
            _ if !(1..=most).contains(&count) => {
                Err(format!("the kernel allows 1 to {most} threads in a block, not {count}"))
            }
            _ if shared > limits::SHARED_BYTES => Err(format!(
                "a block has at most {} bytes of shared memory, not {shared}",
                limits::SHARED_BYTES
            )),
            _ => Ok(()),
        }
    }

    /// How many rows come before those of a warp, if it is the first of its gang.
    #[inline(always)]
    pub(crate) fn base(&self, warp: usize) -> usize {
        self.shared_rows + warp * self.private_rows
    }

    pub(crate) fn describe(&self, pc: usize) -> String {
        self.module.describe(self.places[pc])
    }
}
