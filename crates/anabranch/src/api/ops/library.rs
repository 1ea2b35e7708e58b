//! What matrix products, convolutions and attention share: epilogues, plans and workspaces.

use smallvec::SmallVec;

use crate::api::array::{AsView, View, ViewMut};
use crate::api::stream::Stream;
use crate::backend::{DeclaredBlocks, Operation, PlanRequest, Problem, Scalar, Shared, Work};
use crate::base::config::Tuning;
use crate::base::error::{Call, Outcome, check_len};
use crate::base::number::Float;
use crate::base::shape::{Activation, ElementKind};
use crate::runtime::{Access, Mode, Paging};

/// What a matrix product or convolution does to its result: `activation(result + residual + bias)`.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Epilogue<'a, T> {
    bias: Option<View<'a, T>>,
    residual: Option<View<'a, T>>,
    activation: Activation,
}

impl<T> Default for Epilogue<'_, T> {
    fn default() -> Self {
        Self { bias: None, residual: None, activation: Activation::Identity }
    }
}

impl<'a, T> Epilogue<'a, T> {
    /// An epilogue that does nothing.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds one value for each column of a product, or each output channel of a convolution.
    pub fn bias(self, bias: &'a impl AsView<T>) -> Self {
        Self { bias: Some(bias.as_view()), ..self }
    }

    /// Adds an array that is laid out like the result.
    pub fn residual(self, residual: &'a impl AsView<T>) -> Self {
        Self { residual: Some(residual.as_view()), ..self }
    }

    /// Ends with ReLU.
    pub fn relu(self) -> Self {
        Self { activation: Activation::Relu, ..self }
    }

    /// Ends with GELU, in its tanh approximation.
    pub fn gelu(self) -> Self {
        Self { activation: Activation::Gelu, ..self }
    }
}

/// A checked shape, with its settings.
pub(super) struct Request {
    pub work: Work,
    /// What the caller calls the two inputs and the result.
    pub names: [&'static str; 3],
    /// Whether arrays may go on past the last element that is used.
    pub strided: bool,
    pub tf32: bool,
    /// `None` leaves it to the device.
    pub tuning: Option<Tuning>,
    pub alpha: f32,
    pub beta: f32,
}

impl Request {
    /// The problem for these types of the inputs and the result, with no epilogue.
    #[inline]
    pub fn problem(&self, [kind, b_kind, result_kind]: [ElementKind; 3]) -> Problem {
        let Self { work, tf32, alpha, beta, .. } = *self;
        Problem {
            b_kind,
            result_kind,
            scaled: kind.is_fp8() && alpha != 0.0,
            tf32: tf32 && kind == ElementKind::F32,
            alpha: alpha.into(),
            beta: beta.into(),
            ..Problem::new(if alpha == 0.0 { work.without_terms() } else { work }, kind)
        }
    }
}

/// What a plan is told of an alignment of up to 256. There are few classes, so that views at many offsets
/// share plans.
#[inline]
pub(super) fn alignment_class(alignment: usize) -> u16 {
    match alignment {
        16..256 => 16,
        alignment => alignment as u16,
    }
}

/// The inputs of a product or a convolution, whatever their types.
pub(super) struct Inputs<'a, A, B> {
    pub a: View<'a, A>,
    pub b: View<'a, B>,
    /// One `f32` for each of those, if they are in fp8.
    pub scales: Option<[View<'a, f32>; 2]>,
    /// The types of `a`, `b` and the result.
    pub kinds: [ElementKind; 3],
}

impl Stream {
    pub(super) fn solve<'a, T: Float>(
        &self,
        call: Call,
        request: Request,
        [a, b]: [View<'a, T>; 2],
        epilogue: Epilogue<'a, T>,
        out: ViewMut<'a, T>,
    ) -> Outcome {
        let inputs = Inputs { a, b, scales: None, kinds: [T::FLOAT_KIND.into(); 3] };
        self.solve_mixed(call, request, inputs, epilogue, out)
    }

    pub(super) fn solve_mixed<'a, A, B, C>(
        &self,
        call: Call,
        request: Request,
        Inputs { a, b, scales, kinds }: Inputs<'a, A, B>,
        Epilogue { bias, residual, activation }: Epilogue<'a, C>,
        out: ViewMut<'a, C>,
    ) -> Outcome {
        let Request { work, names, strided, tuning, alpha, beta, .. } = request;
        let problem = Problem {
            bias: bias.is_some(),
            residual: residual.is_some(),
            activation,
            ..request.problem(kinds)
        };
        let [a_len, b_len, out_len, bias_len] = work.lens();
        let mut accesses = SmallVec::<[Access; 6]>::new();
        accesses.push(self.operand(names[0], a_len, strided, a)?);
        accesses.push(self.operand(names[1], b_len, strided, b)?);
        accesses.push(
            self.operand(names[2], out_len, strided, out.into_view())?.with_mode(Mode::Write),
        );
        if let Some(bias) = bias {
            accesses.push(self.operand("the bias", bias_len, false, bias)?);
        }
        if let Some(residual) = residual {
            accesses.push(self.operand("the residual", out_len, strided, residual)?);
        }
        for (name, scale) in
            ["a's scale", "b's scale"].into_iter().zip(scales.into_iter().flatten())
        {
            accesses.extend(Some(self.operand(name, 1, false, scale)?).filter(|_| problem.scaled));
        }
        // SAFETY: each access has the length and type that the problem states, and the result was
        // borrowed mutably, so it overlaps no other.
        unsafe { self.submit_problem(call, problem, tuning, [alpha, beta], &accesses) }
    }

    /// A read of an operand that must have `len` elements, or at least so many if it is `strided`.
    pub(super) fn operand<'a, T>(
        &self,
        name: &'static str,
        len: usize,
        strided: bool,
        view: View<'a, T>,
    ) -> Outcome<Access<'a>> {
        self.check_owns("array", view.device())?;
        check_len(name, len, if strided { view.len().min(len) } else { view.len() })?;
        Ok(view.part(..len)?.read())
    }

    /// Plans `problem` for the alignments of its operands and submits it, unless its result is empty.
    ///
    /// # Safety
    /// The accesses are the problem's operands, of which the result overlaps no other.
    pub(super) unsafe fn submit_problem(
        &self,
        call: Call,
        mut problem: Problem,
        tuning: Option<Tuning>,
        [alpha, beta]: [f32; 2],
        accesses: &[Access],
    ) -> Outcome {
        if accesses[2].range.is_empty() {
            return Ok(());
        }
        for (operand, access) in problem.operands().zip(accesses) {
            problem.alignments[operand] = alignment_class(access.alignment());
        }
        let tuning = tuning.unwrap_or(self.core.device().config().tuning);
        let (plan, workspace) = self.core.plan(call, PlanRequest::new(problem, tuning))?;
        let workspace = workspace.as_ref().map(|workspace| workspace.write());
        let accesses: SmallVec<[Access; 6]> = accesses.iter().cloned().chain(workspace).collect();
        let declare = |(operand, access): (usize, &Access)| {
            let Paging { block_bytes, choice, .. } = access.paging?;
            Some(DeclaredBlocks { operand, block_bytes: *block_bytes, used: choice.used.clone() })
        };
        let is_told = accesses[1].paging.is_some()
            && self.core.device().backend().capabilities().runs_on_host;
        let blocks =
            is_told.then(|| Shared::new(accesses.iter().enumerate().filter_map(declare).collect()));
        let operation =
            Operation::Library { plan, alpha: Scalar(alpha), beta: Scalar(beta), blocks };
        // SAFETY: the caller's promise, and the plan is for these alignments.
        unsafe { self.core.submit(call, &operation, &accesses) }
    }
}
