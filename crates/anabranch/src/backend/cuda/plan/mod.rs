//! Plans for matrix products, convolutions and attention: which routine runs, and how it is chosen.

mod attention;
mod choices;
mod classes;
mod conv;
mod descriptor;
mod engine;
mod kernels;
mod matmul;
mod own;
mod plain;
mod planner;
mod probe;
mod refusal;
mod sample;
mod search;
mod short;
mod sources;
mod stages;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

pub(crate) use planner::Planner;

use super::owned::Owned;
use super::{Context, Queue};
use crate::backend::Work;
use crate::backend::gates::wait_for_gates;
use crate::backend::library::{PlanArguments, PlanRequest};
use crate::base::error::{ErrorKind, Outcome};
use own::Own;
use stages::Stages;

pub(crate) struct GpuPlan {
    request: PlanRequest,
    method: Method,
    has_run: AtomicBool,
    /// Cleared if there is no green context, or the routine cannot be recorded in one.
    can_be_recorded: AtomicBool,
    context: Arc<Context>,
}

// A plan is always behind a pointer.
#[allow(clippy::large_enum_variant)]
enum Method {
    /// The routine that takes any problem, slowly.
    Plain,
    Own(Own),
    Library(Stages, Routine),
}

enum Routine {
    Matmul(matmul::Routine),
    Cudnn(engine::Routine),
}

impl Routine {
    fn workspace_bytes(&self) -> usize {
        match self {
            Self::Matmul(routine) => routine.workspace_bytes(),
            Self::Cudnn(routine) => routine.workspace_bytes,
        }
    }
}

impl GpuPlan {
    fn new(context: &Arc<Context>, request: &PlanRequest, method: Method) -> Self {
        Self {
            request: *request,
            method,
            has_run: AtomicBool::new(false),
            can_be_recorded: context.green.is_some().into(),
            context: context.clone(),
        }
    }

    pub fn request(&self) -> &PlanRequest {
        &self.request
    }

    pub fn joins_chains(&self) -> bool {
        self.has_run.load(Ordering::Relaxed) && (self.own().is_some() || self.can_be_recorded())
    }

    /// The routine of ours that does the work, whose kernels need no recording.
    pub(super) fn own(&self) -> Option<&Own> {
        match &self.method {
            Method::Own(own) => Some(own),
            _ => None,
        }
    }

    fn can_be_recorded(&self) -> bool {
        self.can_be_recorded.load(Ordering::Relaxed)
    }

    /// Keeps the plan out of the green context from now on, if that may be the cause.
    pub(super) fn note_failure_to_record(&self, cause: &ErrorKind) {
        if self.context.may_be_due_to_green(cause) {
            log::debug!("{:?} cannot be recorded: {cause}", self.request.problem);
            self.can_be_recorded.store(false, Ordering::Relaxed);
        }
    }

    pub fn workspace_bytes(&self) -> usize {
        match &self.method {
            Method::Plain => 0,
            Method::Own(own) => own.workspace_bytes(),
            Method::Library(stages, routine) => stages.bytes + routine.workspace_bytes(),
        }
    }

    /// # Safety
    /// The queue contract, for the extents and alignments in the problem and for the workspace.
    pub unsafe fn execute(&self, queue: &Queue, arguments: &PlanArguments) -> Outcome {
        let (_current, problem) = (self.context.enter()?, &self.request.problem);
        // A library loads its kernels when it first runs them.
        let loads =
            matches!(self.method, Method::Library(..)) && !self.has_run.load(Ordering::Relaxed);
        let _loading = loads.then(wait_for_gates).transpose()?;
        // SAFETY: the caller's promise. The handles are this queue's, and locked.
        unsafe {
            match &self.method {
                Method::Plain => plain::solve(queue, problem, arguments)?,
                Method::Own(own) => own.execute(queue, problem, arguments)?,
                Method::Library(stages, routine) => {
                    let mut handles = queue.handles.lock();
                    stages.execute(queue, problem, arguments, |inner| {
                        queue.at_home(|| match (routine, &problem.work) {
                            (Routine::Matmul(routine), _) => {
                                routine.execute(handles.cublas_lt(queue)?, queue, inner)
                            }
                            (Routine::Cudnn(routine), Work::Attention(shape)) => {
                                attention::graph::execute(
                                    routine,
                                    handles.cudnn(queue)?,
                                    shape,
                                    inner,
                                )
                            }
                            (Routine::Cudnn(routine), _) => {
                                let tensors =
                                    stages.inner.operands().map(|one| (one, inner.at[one]));
                                routine.execute(handles.cudnn(queue)?, tensors, inner.workspace)
                            }
                        })
                    })?;
                }
            }
        }
        self.has_run.store(true, Ordering::Relaxed);
        Ok(())
    }
}

impl Drop for GpuPlan {
    fn drop(&mut self) {
        // A cuDNN plan may own a module, whose kernels may still be queued.
        if let Method::Library(_, Routine::Cudnn(routine)) =
            std::mem::replace(&mut self.method, Method::Plain)
        {
            self.context.retire(Box::new(routine));
        }
    }
}
