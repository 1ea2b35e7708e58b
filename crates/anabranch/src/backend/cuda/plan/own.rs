//! Our routines for tensor cores. They need no search and no probe, so a new shape costs next to nothing.

use super::attention::tiled::Tiles;
use super::short;
use crate::backend::cuda::module::OWN_MODULES;
use crate::backend::cuda::{Context, Function, Launcher};
use crate::backend::library::PlanArguments;
use crate::backend::{Problem, Work};
use crate::base::error::Outcome;
use crate::base::shape::ElementKind;

/// Shipped PTX, in which 16-bit numbers are `bf16`. The driver compiles each only when it is needed. Those
/// for attention are in the order of its [size classes](Tiles::size_class).
const MODULES: [&str; OWN_MODULES] = [
    include_str!("../kernels/short.ptx"),
    include_str!("../kernels/tiled_1_128.ptx"),
    include_str!("../kernels/tiled_1_256.ptx"),
    include_str!("../kernels/tiled_2_64.ptx"),
    include_str!("../kernels/tiled_2_128.ptx"),
    include_str!("../kernels/tiled_2_256.ptx"),
    include_str!("../kernels/tiled_4_128.ptx"),
    include_str!("../kernels/tiled_4_256.ptx"),
];

pub(crate) struct Own {
    kernels: [Function; 2],
    /// `None` for a short product.
    tiles: Option<Tiles>,
}

impl Own {
    /// `None` if no such routine suits the problem or the GPU. Loading one may wait for all streams.
    pub(super) fn new(
        context: &Context,
        problem: &Problem,
        has_workspace: bool,
    ) -> Outcome<Option<Self>> {
        let lacks_type = problem.kind == ElementKind::Bf16 && context.without.bf16;
        let tiles = match &problem.work {
            _ if lacks_type || context.properties.capability < (8, 0) => return Ok(None),
            Work::Matmul(shape) if short::suits(shape, problem) => None,
            Work::Attention(shape) => {
                match Tiles::new(&context.properties, shape, problem, has_workspace) {
                    None => return Ok(None),
                    tiles => tiles,
                }
            }
            _ => return Ok(None),
        };
        let module = tiles.as_ref().map_or(0, |tiles| 1 + tiles.size_class);
        Ok(Some(Self { kernels: context.own_kernels(module, problem.kind)?.clone(), tiles }))
    }

    pub(super) fn workspace_bytes(&self) -> usize {
        self.tiles.as_ref().map_or(0, |tiles| tiles.workspace_bytes)
    }

    /// # Safety
    /// The queue contract, and `problem` is the one that the routine was made for.
    pub(in crate::backend::cuda) unsafe fn execute(
        &self,
        launcher: &impl Launcher<Function = Function>,
        problem: &Problem,
        arguments: &PlanArguments,
    ) -> Outcome {
        // SAFETY: the caller's promise, and these are the routine's kernels.
        unsafe {
            match (&problem.work, &self.tiles) {
                (Work::Attention(shape), Some(tiles)) => {
                    tiles.attend(launcher, &self.kernels, shape, problem, arguments)
                }
                _ => short::multiply(launcher, &self.kernels, problem, arguments),
            }
        }
    }
}

/// The terminated text of one of the [`MODULES`] for this type, and the names of its kernels.
pub(super) fn code(module: usize, kind: ElementKind) -> (String, [&'static str; 2]) {
    let names = match module {
        0 => ["multiply_8_rows", "multiply_16_rows"],
        _ => ["attend_in_tiles", "join_parts"],
    };
    let word = if kind == ElementKind::F16 { "f16" } else { "bf16" };
    (MODULES[module].replace("bf16", word) + "\0", names)
}

impl Context {
    fn own_kernels(&self, module: usize, kind: ElementKind) -> Outcome<&[Function; 2]> {
        let slot = &self.own[module][usize::from(kind == ElementKind::F16)];
        if let Some(kernels) = slot.get() {
            return Ok(kernels);
        }
        let (text, [first, second]) = code(module, kind);
        // SAFETY: the image is terminated text.
        let module = unsafe { self.module("tensor cores", text.as_bytes())? };
        let kernels = [self.function(&module, first)?, self.function(&module, second)?];
        Ok(slot.get_or_init(|| kernels))
    }
}
