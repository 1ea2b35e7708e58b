//! Matrix products, convolutions and attention, as the back ends see them.

use std::hash::Hash;

use std::sync::Arc;

use super::{Backend, Either, Kept, Queue, Scalar, Shared, Work, cuda};
use crate::base::config::Tuning;
use crate::base::error::{Cause, Outcome};
use crate::base::shape::{Activation, ElementKind};
use crate::order::Bits;

/// A value for each operand that any problem has, at the places below.
pub(crate) type PerOperand<T> = [T; 11];
pub(super) const A: usize = 0;
pub(super) const B: usize = 1;
pub(super) const OUT: usize = 2;
pub(super) const BIAS: usize = 3;
pub(super) const RESIDUAL: usize = 4;
pub(super) const SCALE_A: usize = 5;
pub(super) const SCALE_B: usize = 6;
pub(super) const VALUES: usize = 7;
pub(super) const QUERY_LENS: usize = 8;
pub(super) const KEY_LENS: usize = 9;
pub(super) const PAGE_TABLE: usize = 10;

/// The values of α or β that a library may treat differently.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Factor {
    Zero,
    One,
    Other,
}

impl From<f32> for Factor {
    fn from(value: f32) -> Self {
        match value {
            0.0 => Self::Zero,
            1.0 => Self::One,
            _ => Self::Other,
        }
    }
}

/// All that decides which plan is right: `out = activation(alpha·work + beta·out + residual + bias)`.
/// The result is never empty. In attention `alpha` is positive, and scales the scores instead.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Problem {
    pub work: Work,
    /// The type of `a`, and of `b` unless they are the two types of fp8, or `b` is a cache in fp8.
    pub kind: ElementKind,
    pub b_kind: ElementKind,
    /// The type of the result, the bias and the residual.
    pub result_kind: ElementKind,
    /// Whether `alpha` is multiplied by an `f32` for each of `a` and `b`. In attention those multiply the keys
    /// and the values instead.
    pub scaled: bool,
    pub tf32: bool,
    pub alpha: Factor,
    pub beta: Factor,
    pub bias: bool,
    pub residual: bool,
    pub activation: Activation,
    /// A power of two, up to 256, that divides each operand's address.
    pub alignments: PerOperand<u16>,
}

impl Problem {
    /// A problem with no epilogue, whose operands all have this type and are fully aligned.
    pub fn new(work: Work, kind: ElementKind) -> Self {
        Self {
            work,
            kind,
            b_kind: kind,
            result_kind: kind,
            scaled: false,
            tf32: false,
            alpha: Factor::One,
            beta: Factor::Zero,
            bias: false,
            residual: false,
            activation: Activation::Identity,
            alignments: [256; _],
        }
    }

    /// The places of the operands that the problem has, in the order of those of its operation.
    #[inline]
    pub fn operands(&self) -> impl Iterator<Item = usize> + use<> {
        let Self { bias, residual, scaled, .. } = *self;
        let [values, query_lens, key_lens, table] = match self.work {
            Work::Attention(s) => [true, s.has_query_lens, s.has_key_lens, s.is_paged()],
            _ => [false; 4],
        };
        let has =
            [true, true, true, bias, residual, scaled, scaled, values, query_lens, key_lens, table];
        (0..has.len()).filter(move |&operand| has[operand])
    }

    pub fn kinds(&self) -> PerOperand<ElementKind> {
        let (result, scale, index) = (self.result_kind, ElementKind::F32, ElementKind::I32);
        [
            self.kind,
            self.b_kind,
            result,
            result,
            result,
            scale,
            scale,
            self.b_kind,
            index,
            index,
            index,
        ]
    }

    /// The length of each operand, which is 0 for one that the problem lacks.
    pub fn lens(&self) -> PerOperand<usize> {
        let [a, b, out, bias] = self.work.lens();
        let [batch, table] = match self.work {
            Work::Attention(s) => [s.batch, s.batch * s.table_len()],
            _ => [0; 2],
        };
        let (all, mut lens) = ([a, b, out, bias, out, 1, 1, b, batch, batch, table], [0; _]);
        self.operands().for_each(|operand| lens[operand] = all[operand]);
        lens
    }

    /// The size of the inputs and the result together.
    pub(super) fn bytes(&self) -> usize {
        let [a, b, out, _] = self.work.lens();
        (a + b) * self.kind.size() + out * self.result_kind.size()
    }

    pub(super) fn has_epilogue(&self) -> bool {
        self.bias || self.residual || self.activation != Activation::Identity
    }
}

/// A problem, with what limits the choice of a plan for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct PlanRequest {
    pub problem: Problem,
    pub tuning: Tuning,
    pub workspace_limit: usize,
}

impl PlanRequest {
    pub fn new(problem: Problem, tuning: Tuning) -> Self {
        Self { problem, tuning, workspace_limit: usize::MAX }
    }

    /// The request to make next if its plan's workspace is larger than the `room` that there is: first one
    /// whose limit is a power of two, so that a pool whose free memory varies needs few plans, and then one
    /// with no workspace.
    pub fn smaller(self, room: usize) -> Self {
        let power = room.checked_ilog2().filter(|_| self.workspace_limit == usize::MAX);
        Self { workspace_limit: power.map_or(0, |power| 1 << power), ..self }
    }

    /// Whether a call may take another plan, with other bits, when there is no room for its own.
    pub fn may_fall_back(&self) -> bool {
        self.tuning == Tuning::Adaptive
    }

    /// Whether a search on this `occasion` times the candidates. With a limit there is no memory for that.
    pub(super) fn is_tuned_on(&self, occasion: Occasion) -> bool {
        self.workspace_limit == usize::MAX
            && match self.tuning {
                Tuning::Off | Tuning::Deterministic => false,
                Tuning::Stored => occasion == Occasion::Prepare,
                Tuning::Adaptive => occasion != Occasion::Call,
                Tuning::Quick | Tuning::Thorough => true,
            }
    }
}

/// What a plan is wanted for.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Occasion {
    Call,
    /// A call in a capture.
    Capture,
    Prepare,
}

/// The addresses and factors of one execution. Operands that the problem lacks are zero.
#[derive(Clone, Copy, Debug)]
pub(super) struct PlanArguments {
    pub at: PerOperand<usize>,
    pub workspace: usize,
    pub alpha: f32,
    pub beta: f32,
}

impl PlanArguments {
    /// `at` holds the addresses of the operands of [`Operation::Library`](super::Operation::Library).
    pub fn new(
        problem: &Problem,
        at: &[usize],
        Scalar(alpha): Scalar,
        Scalar(beta): Scalar,
    ) -> Self {
        let (mut given, mut at) = (at.iter().copied(), [0; _]);
        problem.operands().zip(&mut given).for_each(|(operand, address)| at[operand] = address);
        Self { at, workspace: given.next().unwrap_or(0), alpha, beta }
    }
}

/// The blocks of a paged operand that attention has declared. Only the CPU is told of them.
#[derive(Clone, Debug)]
pub(crate) struct DeclaredBlocks {
    /// The operand's number in its operation.
    pub operand: usize,
    pub block_bytes: usize,
    pub used: Arc<Bits>,
}

/// A way to solve one [`Problem`].
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Plan(pub(super) Either<PlanRequest, Shared<cuda::GpuPlan>>);

impl Plan {
    pub fn request(&self) -> &PlanRequest {
        match &self.0 {
            Either::Cpu(request) => request,
            Either::Cuda(plan) => plan.request(),
        }
    }

    /// Whether the library is known to accept the plan, and it can be recorded.
    pub(super) fn joins_chains(&self) -> bool {
        match &self.0 {
            Either::Cpu(_) => true,
            Either::Cuda(plan) => plan.joins_chains(),
        }
    }

    pub fn workspace_bytes(&self) -> usize {
        match &self.0 {
            Either::Cpu(_) => 0,
            Either::Cuda(plan) => plan.workspace_bytes(),
        }
    }
}

/// Lends idle device memory, in which plans are tried out.
pub(crate) trait Scratch {
    /// `None` if so much cannot be spared.
    fn take(&self, bytes: usize) -> Outcome<Option<Lent>>;

    /// The error for when [`take`](Self::take) has not given so much.
    fn lack(&self, bytes: usize) -> Cause;

    /// If the call that is being planned cannot have a workspace of `bytes`, about how much it can have.
    fn room_if_short_of(&self, bytes: usize) -> Outcome<Option<usize>>;
}

/// Memory at a multiple of 256, which goes back when this is dropped. No work may be using it then.
pub(crate) struct Lent {
    pub address: usize,
    pub _owner: Kept,
}

impl Backend {
    /// The plan for `request`, unless [`plan`](Self::plan) must be asked.
    pub fn known_plan(&self, request: &PlanRequest) -> Option<Plan> {
        Some(Plan(match &self.device {
            Either::Cpu(_) => Either::Cpu(*request),
            Either::Cuda(gpu) => Either::Cuda(Shared(gpu.planner.known(request)?)),
        }))
    }

    /// The plan for `request`, whose bits are the same each time. The first time, it tries candidates in
    /// memory from `scratch`. This may wait for all streams.
    pub fn plan(
        &self,
        request: &PlanRequest,
        occasion: Occasion,
        scratch: &dyn Scratch,
    ) -> Outcome<Plan> {
        let Either::Cuda(gpu) = &self.device else { return Ok(Plan(Either::Cpu(*request))) };
        let search = |queue: &Queue| gpu.planner.plan(queue.0.cuda()?, request, occasion, scratch);
        Ok(Plan(Either::Cuda(Shared(gpu.with_private_queue(search)?))))
    }
}
