//! The CUDA back end.
//!
//! No files import each other in a circle. At the bottom are the bindings ([`sys`], [`libraries`]), and above them
//! the plain state that a GPU has ([`properties`](mod@properties), [`holdings`], [`module`], [`owned`], [`primary`]).
//! A [`Context`] gathers that state, and a [`Queue`] is a stream in it. The other files add methods to those two.

mod builtin;
mod chain;
mod compiler;
mod context;
mod disk_cache;
mod enqueue;
mod entered;
mod extended;
mod foreign;
mod graph;
mod handles;
mod holdings;
mod host;
mod kernel;
pub(crate) mod libraries;
mod loading;
mod module;
mod nccl;
mod nvtx;
mod owned;
mod pages;
mod patience;
mod peers;
mod places;
mod plan;
mod primary;
mod properties;
mod queue;
mod recorder;
mod retired;
mod room;
mod search;
mod sys;
mod template;
mod width;

use std::sync::{Arc, OnceLock};
use std::time::Duration;

pub(crate) use builtin::{BUILTIN_PTX, Builtins, Launcher, bias_gradient_parts};
pub(crate) use chain::ChainGraph;
pub(crate) use compiler::{Compiler, Request, Target};
pub(crate) use context::Context;
pub(crate) use graph::Graph;
pub(crate) use loading::no_such_kernel;
pub(crate) use module::Function;
pub(crate) use nccl::Member;
pub(crate) use nvtx::ProfilerRange;
use parking_lot::Mutex;
pub(crate) use plan::{GpuPlan, Planner};
pub(crate) use properties::{OLDEST_GPU, Properties, properties, visible_ordinals};
pub(crate) use queue::{Event, Queue};
pub(crate) use recorder::Place;
pub(crate) use template::Template;

use super::flag::{keep_gpus_unstalled, may_stall_a_gpu};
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
    room: room::Room,
    context: Arc<Context>,
    compiler: Compiler,
}

impl Gpu {
    pub fn open(ordinal: usize, config: &Config) -> Outcome<Self> {
        let context = Context::open(ordinal, config)?;
        // Loading a kernel may wait for all streams, so it is done while none has work.
        context.builtins()?;
        let compiler = Compiler::new(config.library_path.clone(), config.cache_dir.clone());
        Ok(Self {
            planner: Planner::new(),
            private: Mutex::default(),
            printer: OnceLock::new(),
            room: if config.auto_graphs { room::Room::new(&context) } else { Default::default() },
            context,
            compiler,
        })
    }

    /// Lends a queue for trying plans out, so that this neither waits for users' work nor joins it.
    pub fn with_private_queue<R>(
        &self,
        body: impl FnOnce(&super::Queue) -> Outcome<R>,
    ) -> Outcome<R> {
        let _current = self.context.enter()?;
        let idle = self.private.lock().pop();
        let queue = match idle {
            Some(queue) => queue,
            None => super::Queue(Either::Cuda(self.queue(false)?)),
        };
        let result = body(&queue);
        self.private.lock().push(queue);
        crate::base::exit::renew();
        result
    }

    pub fn queue(&self, urgent: bool) -> Outcome<Queue> {
        self.avoid_waiting();
        Queue::new(&self.context, urgent)
    }

    /// Keeps the making of the next stream or graph from waiting for all streams, if one may be stalled.
    pub fn avoid_waiting(&self) {
        if may_stall_a_gpu() {
            self.room.give_up_one();
        }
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

impl Drop for Gpu {
    /// Freeing memory and code waits for all the GPU's streams, so while one may be stalled a thread does it.
    fn drop(&mut self) {
        if may_stall_a_gpu() {
            let context = self.context.clone();
            let free = move || {
                let _unstalled = loop {
                    match keep_gpus_unstalled() {
                        Some(guard) => break guard,
                        None => std::thread::sleep(Duration::from_millis(1)),
                    }
                };
                drop(context);
            };
            let _ = std::thread::Builder::new().name("anabranch-closer".into()).spawn(free);
        }
    }
}
