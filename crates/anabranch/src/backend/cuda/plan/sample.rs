//! Made-up operands for a problem, and the check of a result against the plain routine.
//!
//! The operands are as aligned as the real ones. All memory around and between their elements is NaN,
//! so a stray read spoils the result, and a stray write is seen afterwards.

use std::ops::Range;

use super::attention;
use super::kernels::{Elements, Kernel, Runner};
use super::plain::{self, Finish, Matrices, Sum};
use crate::backend::cuda::builtin::{covering, launch};
use crate::backend::library::{
    A, B, Factor, OUT, PlanArguments, QUERY_LENS, RESIDUAL, SCALE_A, SCALE_B,
};
use crate::backend::{Problem, Work};
use crate::base::error::Outcome;
use crate::base::shape::{ElementKind, MatrixShape};

/// The bytes that are watched on each side of an operand.
pub(super) const GUARD: usize = 16 << 10;
/// Of a larger problem only some results are compared, though every element must have been written.
const MOST_COMPARED_TERMS: usize = 1 << 27;
/// Sums of up to so many terms are exact in `f32` even if their inputs have all of `bf16`'s digits.
const SHORT_SUM: usize = 256;
/// A routine may round a 16-bit sum early only where its tiles meet. So a small problem is tried on several
/// sets of values, which give about so many results in all.
const ENOUGH_RESULTS: usize = 1 << 14;
const MOST_ROUNDS: usize = 16;

// The kernels' structs of the same names say what the fields mean.

#[repr(C)]
pub(super) struct Noise {
    salt: u32,
    mantissa: u32,
    scale: f32,
}

#[repr(C)]
pub(super) struct Comparison {
    pub step: usize,
    rounding: f32,
    slack: f32,
    old_result: Noise,
}

#[derive(Clone)]
pub(super) struct Sample {
    problem: Problem,
    /// Each round has other values.
    round: u32,
    pub arguments: PlanArguments,
    /// The result with its guards.
    watched: Range<usize>,
    /// The address of its memory, which starts with the word that a kernel sets if it finds a mistake.
    pub verdict: usize,
}

/// The binary digits of a float of this type.
fn digits(kind: ElementKind) -> i32 {
    match kind {
        ElementKind::F16 => 11,
        ElementKind::Bf16 => 8,
        ElementKind::E4m3 => 4,
        ElementKind::E5m2 => 3,
        _ => 24,
    }
}

/// Each operand that has any elements, and its size with its offset and guards.
fn rooms(problem: &Problem) -> impl Iterator<Item = (usize, usize)> {
    let sizes =
        problem.lens().into_iter().zip(problem.kinds()).map(|(len, kind)| len * kind.size());
    let sizes = sizes.enumerate().filter(|(_, bytes)| *bytes > 0);
    sizes.map(|(operand, bytes)| (operand, bytes.next_multiple_of(256) + 2 * GUARD))
}

impl Sample {
    pub fn bytes(problem: &Problem) -> usize {
        256 + rooms(problem).map(|(_, room)| room).sum::<usize>()
    }

    /// Lays the operands out in the [`bytes`](Self::bytes) at `address`, which is a multiple of 256.
    pub fn new(problem: &Problem, address: usize) -> Self {
        let problem = *problem;
        let value = |factor| match factor {
            Factor::Zero => 0.0,
            Factor::One => 1.0,
            // This makes a few keys outweigh the rest, so that a wrong one shows.
            Factor::Other if matches!(problem.work, Work::Attention(_)) => 0.75,
            // No power of two, so that rounding a sum before it is scaled shows.
            Factor::Other => -0.75,
        };
        let (alpha, beta) = (value(problem.alpha), value(problem.beta));
        let mut arguments = PlanArguments { at: [0; _], workspace: 0, alpha, beta };
        let (mut start, mut watched) = (address + 256, 0..0);
        for (operand, room) in rooms(&problem) {
            arguments.at[operand] = start + GUARD + usize::from(problem.alignments[operand]) % 256;
            if operand == OUT {
                watched = start..start + room;
            }
            start += room;
        }
        Self { problem, round: 0, arguments, watched, verdict: address }
    }

    /// Gives the inputs their values.
    ///
    /// # Safety
    /// The queue contract, for all the sample's memory.
    pub unsafe fn prepare(&self, runner: &impl Runner) -> Outcome {
        // SAFETY: the caller's promise.
        unsafe {
            runner.set_bytes(self.verdict, Self::bytes(&self.problem), 0xff)?;
            self.fill_inputs(runner)
        }
    }

    /// Leaves the verdict at zero if what `execute` enqueues writes every element of the result,
    /// correctly, and nothing beside it or past its workspace.
    ///
    /// # Safety
    /// The queue contract, for all the sample's memory, and for the workspace and a [`GUARD`] after it.
    /// That starts and ends at multiples of 256.
    pub unsafe fn judge(
        &self,
        runner: &impl Runner,
        workspace: Range<usize>,
        execute: impl Fn() -> Outcome,
    ) -> Outcome {
        let Problem { work, result_kind, .. } = self.problem;
        let rounds = match work {
            Work::Attention(_) => 1,
            _ if result_kind.size() != 2 => 1,
            _ => ENOUGH_RESULTS.div_ceil(work.results().max(1)).min(MOST_ROUNDS),
        };
        // SAFETY: the caller's promise.
        unsafe {
            runner.set_bytes(self.verdict, size_of::<u32>(), 0)?;
            (0..rounds as u32).try_for_each(|round| {
                let sample = Self { round, ..self.clone() };
                if rounds > 1 {
                    sample.fill_inputs(runner)?;
                }
                sample.judge_once(runner, workspace.clone(), &execute)
            })
        }
    }

    /// # Safety
    /// That of [`judge`](Self::judge).
    unsafe fn judge_once(
        &self,
        runner: &impl Runner,
        workspace: Range<usize>,
        execute: impl Fn() -> Outcome,
    ) -> Outcome {
        let &Self { ref problem, ref arguments, ref watched, verdict: wrong, .. } = self;
        let (finish, comparison) = (Finish::new(problem, arguments), self.comparison());
        let (result, out, [a, b]) = (finish.result, finish.out, plain::inputs(problem, arguments));
        // SAFETY: the caller's promise, and each kernel gets the parameters that it declares.
        unsafe {
            runner.set_bytes(watched.start, watched.len(), 0xff)?;
            runner.set_bytes(workspace.start, workspace.len() + GUARD, 0xff)?;
            if problem.beta != Factor::Zero {
                self.fill_with_noise(runner, OUT)?;
            }
            execute()?;
            if let Work::Attention(shape) = &problem.work {
                attention::Parameters::new(shape, problem, arguments)
                    .compare(runner, comparison, wrong)?;
            } else {
                let samples = result.count().div_ceil(comparison.step);
                let sum = Sum::new(&problem.work, samples);
                let grid = covering(samples * sum.lanes);
                launch!(runner, Kernel::Compare, grid, sum, finish, comparison, a, b, wrong)?;
            }
            launch!(runner, Kernel::Erase, covering(result.count() / 4), result, out, wrong)?;
            for (start, bytes) in [(watched.start, watched.len()), (workspace.end, GUARD)] {
                launch!(
                    runner,
                    Kernel::ExpectOnes,
                    covering(bytes / 64),
                    start,
                    bytes / 16,
                    wrong
                )?;
            }
        }
        Ok(())
    }

    /// Whether the problem needs all of `f32`'s precision. If not, the inputs have so few digits that
    /// their sums are exact in `f32`, in any order.
    fn is_strict(&self) -> bool {
        self.problem.kind == ElementKind::F32 && !self.problem.tf32
    }

    /// Brings the sums to a size of about 1, as that of what is added to them. A sum that is rounded
    /// too early then shows, also through an activation.
    fn scale(&self) -> f32 {
        match self.problem.work {
            Work::Attention(_) => 1.0,
            work => 0.5f32.powi(work.terms().max(1).ilog2() as i32 / 2),
        }
    }

    fn noise(&self, operand: usize) -> Noise {
        let most = match operand {
            SCALE_A | SCALE_B => 2,
            _ if operand >= OUT || self.is_strict() => 24,
            _ if self.problem.work.terms() <= SHORT_SUM => digits(ElementKind::Bf16),
            _ => 6,
        };
        let mantissa =
            0x7f_ffff & (u32::MAX << (24 - most.min(digits(self.problem.kinds()[operand]))));
        // An fp8 has too little range to be scaled itself.
        let scaled = if self.problem.kind.is_fp8() { SCALE_A } else { A };
        Noise {
            salt: operand as u32 + 16 * self.round,
            mantissa,
            scale: if operand == scaled { self.scale() } else { 1.0 },
        }
    }

    /// # Safety
    /// The queue contract, for the inputs.
    unsafe fn fill_inputs(&self, runner: &impl Runner) -> Outcome {
        let mut inputs = (0..QUERY_LENS).filter(|&one| one != OUT && self.arguments.at[one] != 0);
        // SAFETY: the caller's promise.
        inputs.try_for_each(|operand| unsafe { self.fill_with_noise(runner, operand) })
    }

    /// # Safety
    /// The queue contract, for the operand.
    unsafe fn fill_with_noise(&self, runner: &impl Runner, operand: usize) -> Outcome {
        let (batch, matrix) = match (self.problem.work, operand) {
            (Work::Matmul(shape), A) => (shape.batch, shape.a),
            (Work::Matmul(shape), B) => (shape.batch, shape.b),
            (Work::Matmul(shape), OUT | RESIDUAL) => (shape.batch, shape.c),
            _ => (1, MatrixShape::dense(1, self.problem.lens()[operand])),
        };
        let matrices = Matrices::new(if matrix.stride == 0 { 1 } else { batch }, matrix);
        let to = Elements::new(self.arguments.at[operand], self.problem.kinds()[operand]);
        // SAFETY: the caller's promise. Where matrices overlap, all threads store the same value.
        unsafe {
            launch!(
                runner,
                Kernel::Noise,
                covering(matrices.count() / 4),
                matrices,
                self.noise(operand),
                to
            )
        }
    }

    fn comparison(&self) -> Comparison {
        let Problem { work, kind, result_kind, .. } = self.problem;
        let (terms, error) = (work.terms(), |digits: i32, size: f32| size * 0.5f32.powi(digits));
        // In attention a whole head is compared at once.
        let together = if let Work::Attention(shape) = work { shape.dim } else { 1 };
        let samples = (MOST_COMPARED_TERMS / terms.max(32) / together).max(1024);
        let (step, rounding) =
            ((work.results() / together).div_ceil(samples), error(digits(result_kind), 1.0));
        let sum_digits = match kind {
            // Only these have room for the error of Winograd's or Fourier's transform.
            ElementKind::F32 => 16,
            // Tensor cores keep about 13 bits within a run of these.
            ElementKind::E4m3 | ElementKind::E5m2 => 10,
            _ => 20,
        };
        let growth_digits = if self.is_strict() { 24 } else { 27 };
        let slack = match work {
            // The weights are rounded too, and no value is over 1.
            Work::Attention(_) => rounding + error(14, 1.0),
            _ => {
                error(sum_digits, self.scale() * (terms as f32).sqrt())
                    + error(growth_digits, self.scale() * terms as f32)
            }
        };
        Comparison { step, rounding, slack, old_result: self.noise(OUT) }
    }
}
