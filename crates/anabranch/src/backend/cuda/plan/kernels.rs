//! The kernels of `kernels/plain.cu` and `kernels/attention.cu`, and what they can be launched on.

use std::ffi::c_void;

use crate::backend::Work;
use crate::backend::cuda::{Context, Function, Launcher, Queue};
use crate::base::error::Outcome;
use crate::base::grid::Grid;
use crate::base::shape::ElementKind;

/// A module of shipped PTX. Each is loaded only when it is needed, since the driver must compile it.
pub(super) struct Module {
    pub ptx: &'static str,
    pub kernels: &'static [&'static str],
}

pub(super) const MODULES: [Module; 2] = [
    Module {
        ptx: concat!(include_str!("../kernels/plain.ptx"), "\0"),
        kernels: &["solve", "finish", "copy", "widen", "noise", "compare", "erase", "expect_ones"],
    },
    Module {
        ptx: concat!(include_str!("../kernels/attention.ptx"), "\0"),
        kernels: &["attend", "compare_attention"],
    },
];

/// In the order of the names in [`MODULES`].
#[derive(Clone, Copy)]
pub(super) enum Kernel {
    Solve,
    Finish,
    Copy,
    Widen,
    Noise,
    Compare,
    Erase,
    ExpectOnes,
    Attend,
    CompareAttention,
}

impl Kernel {
    /// The place of its module, and its own there.
    pub fn place(self) -> (usize, usize) {
        (self as usize)
            .checked_sub(Self::Attend as usize)
            .map_or((0, self as usize), |place| (1, place))
    }
}

impl Context {
    /// Loads all the kernels that a plan for `work` may use, which may wait for all streams.
    pub(super) fn load_plain_kernels(&self, work: &Work) -> Outcome {
        let count = if matches!(work, Work::Attention(_)) { 2 } else { 1 };
        (0..count).try_for_each(|module| self.plain_module(module).map(drop))
    }

    fn plain_module(&self, place: usize) -> Outcome<&[Function]> {
        if let Some(functions) = self.plain[place].get() {
            return Ok(functions);
        }
        let Module { ptx, kernels } = MODULES[place];
        // SAFETY: the image is terminated text.
        let module = unsafe { self.module("plain", ptx.as_bytes())? };
        let functions =
            kernels.iter().map(|name| self.function(&module, name)).collect::<Outcome<_>>()?;
        Ok(self.plain[place].get_or_init(|| functions))
    }
}

/// A GPU's queue or, in tests, the PTX machine.
pub(super) trait Runner {
    /// # Safety
    /// The queue contract, and each pointer is to a value of the size of its parameter.
    unsafe fn launch(&self, kernel: Kernel, grid: &Grid, parameters: &[*const c_void]) -> Outcome;

    /// # Safety
    /// The queue contract.
    unsafe fn set_bytes(&self, to: usize, bytes: usize, value: u8) -> Outcome;
}

impl Runner for Queue {
    unsafe fn launch(&self, kernel: Kernel, grid: &Grid, parameters: &[*const c_void]) -> Outcome {
        let (module, place) = kernel.place();
        // SAFETY: the caller's promise.
        unsafe { Queue::launch(self, &self.context.plain_module(module)?[place], grid, parameters) }
    }

    unsafe fn set_bytes(&self, to: usize, bytes: usize, value: u8) -> Outcome {
        // SAFETY: the caller's promise.
        unsafe { self.fill(to, bytes, &[value]) }
    }
}

/// The kernels' struct of the same name.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Elements {
    address: usize,
    kind: usize,
}

impl Elements {
    pub fn new(address: usize, kind: ElementKind) -> Self {
        Self { address, kind: kind as usize }
    }
}
