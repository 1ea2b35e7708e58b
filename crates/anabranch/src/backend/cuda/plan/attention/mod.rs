//! Attention on a GPU: by our [tiled] routine, by the plain one, or by cuDNN.

pub(super) mod graph;
#[cfg(test)]
mod tests;
pub(super) mod tiled;

use super::kernels::{Elements, Kernel, Runner};
use super::sample::Comparison;
use crate::backend::Problem;
use crate::backend::cuda::builtin::{covering, launch};
use crate::backend::library::{
    A, B, KEY_LENS, OUT, PAGE_TABLE, PlanArguments, QUERY_LENS, SCALE_A, SCALE_B, VALUES,
};
use crate::base::error::Outcome;
use crate::base::shape::{AttentionShape, ElementKind};

const WARP: usize = 32;
/// With fewer queries than this, reading the keys takes most of the time, and our routine is as fast.
const FEWEST_QUERIES: usize = 128;

/// The kernels' struct `Attention`.
#[repr(C)]
pub(super) struct Parameters {
    batch: usize,
    queries: usize,
    keys: usize,
    heads: usize,
    key_heads: usize,
    dim: usize,
    causal: usize,
    window: usize,
    is_packed: usize,
    page_len: usize,
    pages: usize,
    table_len: usize,
    inputs: [usize; 3],
    out: Elements,
    indices: [usize; 3],
    scales: [usize; 2],
    scale: f32,
    parts: u32,
    workspace: usize,
}

/// Whether cuDNN may see the problem, and is faster than we are. It trusts lengths and pages, and multiplies
/// unused keys by zero, so it gets only dense shapes.
pub(super) fn is_trusted(shape: &AttentionShape, problem: &Problem) -> bool {
    problem.kind != ElementKind::F32
        && !problem.scaled
        && !shape.is_indirect()
        && shape.window == 0
        && shape.queries >= FEWEST_QUERIES
        && [A, B, VALUES].iter().all(|&operand| problem.alignments[operand] >= 16)
        && shape.dim.is_multiple_of(8)
        && shape.dim <= 256
        // A probe would not see an offset that overflows 32 bits.
        && shape.key_len().max(shape.query_len()) <= i32::MAX as usize
        && shape.batch.max(shape.heads) <= 65_535
        && (!shape.causal || shape.queries <= shape.keys)
}

impl Parameters {
    pub fn new(shape: &AttentionShape, problem: &Problem, arguments: &PlanArguments) -> Self {
        let &AttentionShape {
            batch, queries, keys, heads, key_heads, dim, page_len, pages, ..
        } = shape;
        let address = |operand: usize| arguments.at[operand];
        Self {
            batch,
            queries,
            keys,
            heads,
            key_heads,
            dim,
            causal: shape.causal.into(),
            window: shape.window,
            is_packed: shape.is_packed.into(),
            page_len,
            pages,
            table_len: shape.table_len(),
            inputs: [A, B, VALUES].map(address),
            out: Elements::new(address(OUT), problem.result_kind),
            indices: [QUERY_LENS, KEY_LENS, PAGE_TABLE].map(address),
            scales: [SCALE_A, SCALE_B].map(address),
            scale: arguments.alpha,
            parts: 1,
            workspace: arguments.workspace,
        }
    }

    fn rows(&self) -> usize {
        (if self.is_packed == 1 { 1 } else { self.batch }) * self.queries * self.heads
    }

    /// The plain routine.
    ///
    /// # Safety
    /// The queue contract.
    pub unsafe fn attend(self, runner: &impl Runner) -> Outcome {
        // SAFETY: the caller's promise.
        unsafe { launch!(runner, Kernel::Attend, covering(WARP * self.rows()), self) }
    }

    /// Sets the word at `wrong` if a row that the comparison picks differs from the plain routine's.
    ///
    /// # Safety
    /// The queue contract.
    pub unsafe fn compare(
        self,
        runner: &impl Runner,
        comparison: Comparison,
        wrong: usize,
    ) -> Outcome {
        let grid = covering(WARP * self.rows().div_ceil(comparison.step));
        // SAFETY: the caller's promise.
        unsafe { launch!(runner, Kernel::CompareAttention, grid, self, comparison, wrong) }
    }
}
