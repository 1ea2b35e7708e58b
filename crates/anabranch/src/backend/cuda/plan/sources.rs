//! Where candidates for a plan come from, and which problems the libraries are trusted with.

use std::ffi::c_int;

use super::choices::Listing;
use super::classes::{Class, Classes, bucket};
use super::stages::{FEWEST_TO_PROVE, Route, Stages};
use super::{GpuPlan, Method, Routine, attention, conv, engine, matmul};
use crate::backend::cuda::Queue;
use crate::backend::cuda::sys::cudnn::{
    CUDNN_HEUR_MODE_A, CUDNN_HEUR_MODE_B, CUDNN_HEUR_MODE_FALLBACK,
};
use crate::backend::gates::wait_for_gates;
use crate::backend::library::{BIAS, PlanRequest};
use crate::backend::{Problem, Work};
use crate::base::config::Tuning;
use crate::base::error::Outcome;
use crate::base::shape::{ConvShape, ElementKind, MatmulShape};

/// The most workspace that a library may ask for, unless the operands are larger still.
const WORKSPACE: usize = 32 << 20;
/// Some routines fault on an operand that is less aligned than this, whatever they were told.
const VECTOR: usize = 16;
/// Some engines keep a stride, padding or dilation in 16 bits, and fault or abort past that.
const LARGEST_SETTING: usize = i16::MAX as usize;
/// The engines for the input gradient of a strided convolution fault, abort or hang if the stride is
/// larger than this, or comes with a dilation.
const LARGEST_GRADIENT_STRIDE: usize = 32;

/// On a few sums of up to so many terms, the plain routine is about as fast as a library.
const SHORT_SUM: usize = 4096;

/// A stored choice is a place in this list, and one among that source's candidates.
pub(super) const SOURCES: [Source; 10] = [
    Source { library: Library::CublasLt, route: Route::Fused },
    Source { library: Library::Cudnn(CUDNN_HEUR_MODE_A), route: Route::Fused },
    Source { library: Library::Cudnn(CUDNN_HEUR_MODE_B), route: Route::Fused },
    Source { library: Library::CublasLt, route: Route::Apart },
    Source { library: Library::Cudnn(CUDNN_HEUR_MODE_A), route: Route::Apart },
    Source { library: Library::Cudnn(CUDNN_HEUR_MODE_A), route: Route::Widened },
    Source { library: Library::Cudnn(CUDNN_HEUR_MODE_FALLBACK), route: Route::Fused },
    Source { library: Library::Cudnn(CUDNN_HEUR_MODE_FALLBACK), route: Route::Apart },
    Source { library: Library::Cudnn(CUDNN_HEUR_MODE_FALLBACK), route: Route::Widened },
    Source { library: Library::CublasLt, route: Route::Widened },
];

#[derive(Clone, Copy, Debug)]
pub(super) struct Source {
    library: Library,
    pub route: Route,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Library {
    CublasLt,
    /// With the mode of its heuristics.
    Cudnn(c_int),
}

/// A library's suggestion, which may still fail to build.
pub(super) struct Candidate {
    stages: Stages,
    suggestion: Suggestion,
    /// Whether it was suggested for the bucket, and so may not suit the problem itself.
    of_bucket: bool,
}

enum Suggestion {
    Matmul(matmul::Routine),
    Cudnn(engine::Engine),
}

/// Whether a library may see `problem` at all. A probe cannot protect against a fault or an abort, and
/// proves little if there are few results.
pub(super) fn is_trusted(problem: &Problem) -> bool {
    let work = &problem.work;
    if work.results() < FEWEST_TO_PROVE && work.terms() <= SHORT_SUM {
        return false;
    }
    match work {
        Work::Matmul(shape) => shape.k > 0,
        Work::Attention(shape) => attention::is_trusted(shape, problem),
        Work::ConvData(shape) | Work::ConvFilter(shape) if has_idle_outputs(shape) => false,
        Work::ConvData(shape) if shape.stride != [1; 2] => (0..2).all(|axis| {
            shape.stride[axis] <= LARGEST_GRADIENT_STRIDE
                && shape.dilation[axis] == 1
                && shape.padding[axis] <= LARGEST_SETTING
        }),
        Work::Conv(shape) | Work::ConvData(shape) | Work::ConvFilter(shape) => {
            let settings = [shape.stride, shape.padding, shape.dilation];
            settings.as_flattened().iter().all(|&setting| setting <= LARGEST_SETTING)
        }
    }
}

/// Whether the padding is so wide that some outputs see nothing else. The engines for gradients fault on that.
fn has_idle_outputs(shape: &ConvShape) -> bool {
    (0..2).any(|axis| shape.padding[axis] > shape.dilation[axis] * (shape.filter[axis] - 1))
}

/// cuBLASLt 12.0 accepts a dimension of more tiles than a grid has rows, and then fails or is wrong.
fn is_too_large_for_12_0(shape: &MatmulShape) -> bool {
    let MatmulShape { m, n, k, a, b, c, .. } = *shape;
    [m, n, k, a.leading, b.leading, c.leading].iter().any(|&size| size >= 65_535 * 32)
}

/// cuBLASLt's routines for bytes move whole vectors.
fn has_whole_vectors(shape: &MatmulShape) -> bool {
    [shape.a, shape.b].iter().all(|matrix| (matrix.leading | matrix.stride) % VECTOR == 0)
}

impl Source {
    /// Whether this source is worth timing only if the earlier ones have given nothing.
    pub fn is_last_resort(&self) -> bool {
        self.library == Library::Cudnn(CUDNN_HEUR_MODE_FALLBACK) || self.route == Route::Widened
    }

    /// The likeliest first. Only a thorough search gets those that are slow to find or to build.
    pub fn candidates(
        &self,
        queue: &Queue,
        request: &PlanRequest,
        Listing { only_first, of_bucket }: Listing,
        classes: &Classes,
    ) -> Outcome<Vec<Candidate>> {
        let thorough = request.tuning == Tuning::Thorough;
        let (kind, is_cublas) = (request.problem.kind, self.library == Library::CublasLt);
        if is_cublas && self.route == Route::Widened && !kind.is_fp8() {
            return Ok(Vec::new());
        }
        let mut least = [if is_cublas && kind.size() > 1 { 1 } else { VECTOR }; _];
        least[BIAS] = VECTOR;
        let stages = Stages::new(&request.problem, self.route, least);
        let Some(stages) = stages.filter(|stages| stages.bytes <= request.workspace_limit) else {
            return Ok(Vec::new());
        };
        let (problem, mut handles) = (&stages.inner, queue.handles.lock());
        if queue.context.without.bf16
            && [problem.kind, problem.result_kind].contains(&ElementKind::Bf16)
        {
            return Ok(Vec::new());
        }
        let _loading = wait_for_gates()?;
        let suggestions = match (self.library, problem.work.as_matmul(), problem.work) {
            (Library::CublasLt, Some(shape), _) => {
                let workspace = WORKSPACE.min(request.workspace_limit - stages.bytes);
                let (handle, most) = (handles.cublas_lt(queue)?, if thorough { 32 } else { 8 });
                if (handle.library.version[..] < [12, 1][..] && is_too_large_for_12_0(&shape))
                    || c_int::try_from(shape.batch).is_err()
                    || (problem.kind.size() == 1 && !has_whole_vectors(&shape))
                {
                    return Ok(Vec::new());
                }
                let wanted = if only_first { 1 } else { most };
                let ask = |problem: &Problem| {
                    let shape = problem.work.as_matmul().unwrap_or(shape);
                    matmul::suggest(handle, &shape, problem, workspace, wanted)
                };
                let suggestions = match bucket(problem).filter(|_| of_bucket) {
                    Some(bucket) => classes.suggestions(&bucket, wanted, || ask(&bucket))?,
                    None => ask(problem)?,
                };
                let routines = matmul::routines(handle, &shape, problem, suggestions)?;
                routines.into_iter().map(Suggestion::Matmul).collect()
            }
            (
                Library::Cudnn(mode),
                _,
                Work::Conv(shape) | Work::ConvData(shape) | Work::ConvFilter(shape),
            ) if thorough || mode != CUDNN_HEUR_MODE_B => {
                let handle = handles.cudnn(queue)?;
                let graph = conv::GraphBuilder { cudnn: handle.library, shape: &shape, problem };
                let mut engines = engine::suggest(handle, &graph.operations()?, problem, mode)?;
                engines.retain(|engine| thorough || !engine.compiles);
                // A transform's error spoils small results, and hides from a probe in the rounding of the others.
                engines.retain(|engine| kind == ElementKind::F32 || !engine.transforms);
                engines.into_iter().map(Suggestion::Cudnn).collect()
            }
            (Library::Cudnn(mode @ CUDNN_HEUR_MODE_A), _, Work::Attention(shape)) => {
                let handle = handles.cudnn(queue)?;
                if handle.library.version[..] < attention::graph::OLDEST_CUDNN[..]
                    || queue.context.properties.capability < (8, 0)
                {
                    return Ok(Vec::new());
                }
                let operations = attention::graph::operations(handle.library, &shape, problem)?;
                let engines = engine::suggest(handle, &operations, problem, mode)?.into_iter();
                engines.filter(|engine| engine.deterministic).map(Suggestion::Cudnn).collect()
            }
            _ => Vec::new(),
        };
        let candidate = |suggestion| Candidate { stages, suggestion, of_bucket };
        Ok(suggestions.into_iter().map(candidate).collect())
    }
}

impl Candidate {
    /// Whether building it runs a compiler, which takes a second or so, where another candidate might not.
    pub fn compiles(&self) -> bool {
        matches!(&self.suggestion, Suggestion::Cudnn(engine) if engine.compiles)
            && !matches!(self.stages.inner.work, Work::Attention(_))
    }

    /// Whether it gives the same bits each time, which one that adds with atomics does not.
    pub fn is_deterministic(&self) -> bool {
        !matches!(&self.suggestion, Suggestion::Cudnn(engine) if !engine.deterministic)
    }

    /// What shares the verdict of a probe with this candidate for `problem`, which comes by `route`.
    pub fn class(&self, problem: &Problem, route: Route) -> Option<Class> {
        match &self.suggestion {
            Suggestion::Matmul(routine) => Class::new(problem, route, routine),
            Suggestion::Cudnn(_) => None,
        }
    }

    /// `None` if it does not suit the problem, or the plan would need too large a workspace.
    pub fn build(&self, queue: &Queue, request: &PlanRequest) -> Outcome<Option<GpuPlan>> {
        let _loading = wait_for_gates()?;
        let routine = match &self.suggestion {
            Suggestion::Matmul(routine) if self.of_bucket => {
                match routine.checked(queue.handles.lock().cublas_lt(queue)?)? {
                    Some(routine) => Routine::Matmul(routine),
                    None => return Ok(None),
                }
            }
            Suggestion::Matmul(routine) => Routine::Matmul(routine.clone()),
            Suggestion::Cudnn(engine) => {
                Routine::Cudnn(engine.build(queue.handles.lock().cudnn(queue)?)?)
            }
        };
        let is_modest = routine.workspace_bytes() <= WORKSPACE.max(2 * self.stages.inner.bytes());
        let plan = GpuPlan::new(&queue.context, request, Method::Library(self.stages, routine));
        Ok(is_modest.then_some(plan))
    }
}

impl std::fmt::Display for Candidate {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match &self.suggestion {
            Suggestion::Matmul(routine) => write!(f, "cuBLASLt's algorithm {}", routine.number()),
            Suggestion::Cudnn(engine) => write!(f, "cuDNN's engine {}", engine.number),
        }
    }
}
