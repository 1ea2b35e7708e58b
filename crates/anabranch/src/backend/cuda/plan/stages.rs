//! What a library is asked to do for a problem, and the kernels of ours that run before and after it.
//!
//! A library never sees an operand that is less aligned than it can be trusted with, and never rounds
//! a sum that is then worked on. It works on stand-ins in the workspace instead.

use super::kernels::{Elements, Kernel, Runner};
use super::plain;
use crate::backend::cuda::builtin::{covering, launch};
use crate::backend::library::{Factor, OUT, PerOperand, PlanArguments};
use crate::backend::{Problem, Work};
use crate::base::error::Outcome;
use crate::base::shape::{Activation, ElementKind, MatmulShape, MatrixShape};

/// The alignment of each stand-in, and of the library's own workspace.
const ALIGNMENT: usize = 256;
/// A probe with fewer results than this may pass a wrong routine by luck.
pub(super) const FEWEST_TO_PROVE: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Route {
    /// The library applies the epilogue too.
    Fused,
    /// The library gives sums in `f32` or `i32`, and a kernel of ours does the rest.
    Apart,
    /// Like `Apart`, but the inputs are first made `f32`. TF32 holds each narrower float exactly.
    Widened,
}

#[derive(Clone, Copy)]
pub(super) struct Stages {
    route: Route,
    /// The problem that the library gets.
    pub inner: Problem,
    /// Where in the workspace each operand's stand-in starts, if it has one.
    stand_ins: PerOperand<Option<usize>>,
    /// The size of the stand-ins, after which the library's own workspace starts.
    pub bytes: usize,
}

impl Stages {
    /// `None` if the route does not suit the problem. `least` is the alignment that each operand needs.
    pub fn new(problem: &Problem, route: Route, least: PerOperand<usize>) -> Option<Self> {
        let is_aligned =
            |operand: usize| usize::from(problem.alignments[operand]) >= least[operand];
        let is_narrow = !matches!(problem.kind, ElementKind::F32 | ElementKind::I8);
        let results = problem.work.results();
        let is_provable = results >= FEWEST_TO_PROVE;
        let mut inner = match route {
            Route::Fused => {
                let may_round_unseen = could_round_early(problem) && !is_provable;
                // Beside fp8 inputs and a result in `f32`, cuBLASLt takes the bias for `bf16`.
                let misreads_bias = problem.kind.is_fp8()
                    && problem.bias
                    && problem.result_kind == ElementKind::F32;
                (is_aligned(OUT) && !may_round_unseen && !misreads_bias).then_some(*problem)?
            }
            _ if matches!(problem.work, Work::Attention(_)) => return None,
            Route::Apart => bare(problem),
            Route::Widened => is_narrow.then_some(Problem {
                kind: ElementKind::F32,
                b_kind: ElementKind::F32,
                tf32: true,
                ..bare(problem)
            })?,
        };
        // Some routines round sums to TF32 too.
        inner.tf32 &= is_provable;
        let mut stages = Self { route, inner, stand_ins: [None; _], bytes: 0 };
        let (lens, kinds) = (inner.lens(), inner.kinds());
        for operand in inner.operands().filter(|&operand| operand != OUT) {
            if lens[operand] > 0 && (route == Route::Widened || !is_aligned(operand)) {
                stages.add_stand_in(operand, lens[operand] * kinds[operand].size());
            }
        }
        let can_hold_sums = inner.result_kind == problem.result_kind
            && inner.work == problem.work
            && problem.beta == Factor::Zero
            && is_aligned(OUT);
        if route != Route::Fused && !can_hold_sums {
            stages.add_stand_in(OUT, results * size_of::<f32>());
        }
        Some(stages)
    }

    fn add_stand_in(&mut self, operand: usize, bytes: usize) {
        self.stand_ins[operand] = Some(self.bytes);
        self.inner.alignments[operand] = ALIGNMENT as u16;
        self.bytes += bytes.next_multiple_of(ALIGNMENT);
    }

    /// Enqueues all the stages. `library` enqueues its own, for the inner problem.
    ///
    /// # Safety
    /// The queue contract, for `problem` and a workspace that has room for the stand-ins.
    pub unsafe fn execute(
        &self,
        runner: &impl Runner,
        problem: &Problem,
        arguments: &PlanArguments,
        library: impl FnOnce(&PlanArguments) -> Outcome,
    ) -> Outcome {
        let mut inner = PlanArguments { workspace: arguments.workspace + self.bytes, ..*arguments };
        for (operand, offset) in self.stand_ins.iter().enumerate() {
            let Some(offset) = offset else { continue };
            let (from, to) = (arguments.at[operand], arguments.workspace + offset);
            inner.at[operand] = to;
            if operand != OUT {
                let kernel =
                    if self.route == Route::Widened { Kernel::Widen } else { Kernel::Copy };
                let from = Elements::new(from, problem.kinds()[operand]);
                let len = self.inner.lens()[operand];
                // SAFETY: the caller's promise, and the stand-in has room for so many elements.
                unsafe { launch!(runner, kernel, covering(len / 4), from, to, len)? };
            }
        }
        if self.route == Route::Fused {
            return library(&inner);
        }
        library(&PlanArguments { beta: 0.0, ..inner })?;
        // SAFETY: the caller's promise, and the library has stored the sums.
        unsafe { plain::finish(runner, problem, arguments, inner.at[OUT]) }
    }
}

/// Whether a routine that rounds its sums to the result's type, and then goes on, would be wrong.
pub(super) fn could_round_early(problem: &Problem) -> bool {
    let adds = problem.bias || problem.residual || problem.beta != Factor::Zero;
    let scales = problem.alpha == Factor::Other || problem.activation == Activation::Gelu;
    problem.result_kind.size() == 2
        && (adds || scales)
        && !matches!(problem.work, Work::Attention(_))
}

/// The problem's sums alone, as a dense result in `f32` or `i32`.
fn bare(problem: &Problem) -> Problem {
    let work = match problem.work {
        Work::Matmul(shape) => {
            let dense = MatrixShape::dense(shape.m, shape.n);
            let stride = if shape.batch > 1 { dense.stride } else { 0 };
            Work::Matmul(MatmulShape { c: MatrixShape { stride, ..dense }, ..shape })
        }
        convolution => convolution,
    };
    Problem {
        work,
        result_kind: if problem.kind == ElementKind::I8 {
            ElementKind::I32
        } else {
            ElementKind::F32
        },
        scaled: false,
        beta: Factor::Zero,
        bias: false,
        residual: false,
        activation: Activation::Identity,
        ..*problem
    }
}
