//! The CUDA back end.

mod builtin;
mod chain;
mod compiler;
mod context;
mod disk_cache;
mod enqueue;
mod extended;
mod foreign;
mod graph;
mod handles;
mod host;
mod kernel;
pub(crate) mod libraries;
mod module;
mod nccl;
mod nvtx;
mod pages;
mod patience;
mod peers;
mod places;
mod plan;
mod queue;
mod retired;
mod search;
mod sys;
mod width;

use std::sync::{Arc, OnceLock};

pub(crate) use builtin::{BUILTIN_PTX, Builtins, Launcher, bias_gradient_parts};
pub(crate) use chain::Chain;
pub(crate) use compiler::{Compiler, Request, Target};
pub(crate) use context::{Context, OLDEST_GPU, Properties, properties, visible_ordinals};
pub(crate) use graph::{Graph, Template};
pub(crate) use module::{Function, no_such_kernel};
pub(crate) use nccl::Member;
pub(crate) use nvtx::ProfilerRange;
use parking_lot::Mutex;
pub(crate) use plan::{Plan, Planner};
pub(crate) use queue::{Event, Queue};

use super::{Either, Pages};
use crate::base::config::Config;
use crate::base::error::{Fault, Outcome};

/// An opened GPU.
pub(crate) struct Gpu {
    pub planner: Planner,
    /// The idle queues of [`with_private_queue`](Self::with_private_queue). There are as many as have
    /// been in use at once. Declared after the plans, which were made with their handles.
    private: Mutex<Vec<super::Queue>>,
    /// The idle queue of [`flush_printed`](Self::flush_printed). It is made with the first kernel that
    /// may print, since making a stream may wait for all the others.
    printer: OnceLock<Queue>,
    context: Arc<Context>,
    compiler: Compiler,
}

impl Gpu {
    pub fn open(ordinal: usize, config: &Config) -> Outcome<Self> {
        let context = Context::open(ordinal, config)?;
        let compiler = Compiler::new(config.library_path.clone(), config.cache_dir.clone());
        Ok(Self {
            planner: Planner::new(),
            private: Mutex::default(),
            printer: OnceLock::new(),
            context,
            compiler,
        })
    }

    /// Lends a queue for trying plans out or building graphs, so that neither waits for users' work or joins it.
    pub fn with_private_queue<R>(
        &self,
        body: impl FnOnce(&super::Queue) -> Outcome<R>,
    ) -> Outcome<R> {
        let _current = self.context.enter()?;
        let idle = self.private.lock().pop();
        let queue = match idle {
            Some(queue) => queue,
            None => super::Queue(Either::Cuda(Queue::new(&self.context, false)?)),
        };
        let result = body(&queue);
        self.private.lock().push(queue);
        result
    }

    pub fn context(&self) -> &Arc<Context> {
        &self.context
    }

    #[inline]
    pub fn fault(&self) -> &Fault {
        &self.context.fault
    }

    pub fn pages(&self) -> &dyn Pages {
        &*self.context
    }
}
