//! The CPU back end: each queue has a worker thread, and kernels fan out over one pool.

mod attention;
mod builtin;
mod collective;
mod execute;
mod graph;
mod hostile;
pub(super) mod library;
mod math;
mod pages;
mod ptx;
mod queue;
mod unset;

use std::sync::mpsc::{Sender, channel};
use std::sync::{Arc, OnceLock};

pub(super) use collective::Member;
pub(super) use graph::Graph;
pub(super) use ptx::PtxKernel;
pub(super) use queue::{Event, Queue};

use super::{Interface, Kept, KernelSource, Pages};
use crate::base::config::Config;
use crate::base::cpu_pool::CpuPool;
use crate::base::error::{Fault, Outcome, unsupported};
use crate::base::panic::contain;

/// Waking the pool costs more than it saves on fewer bytes than this.
const GRAIN: usize = 256 << 10;

/// What a CPU device's queues share. Workers hold it, so memory outlives the work queued on it.
pub(super) struct Cpu {
    pool: CpuPool,
    pages: pages::HostPages,
    pub machine: ptx::Machine,
    hostile: Option<hostile::Hostile>,
    /// After a failure, as on a GPU, all later work is skipped and every wait reports it.
    fault: Fault,
    /// The way to the thread of [`drop_elsewhere`](Self::drop_elsewhere), once that has been needed.
    disposal: OnceLock<Sender<Kept>>,
}

impl Cpu {
    pub fn threads(&self) -> usize {
        self.pool.threads()
    }

    pub fn new(pool: &CpuPool, config: &Config) -> Arc<Self> {
        Arc::new(Self {
            pool: pool.clone(),
            pages: pages::HostPages::new(config),
            machine: ptx::Machine::new(config),
            hostile: config.hostile_schedule.map(hostile::Hostile::new),
            fault: Fault::default(),
            disposal: OnceLock::new(),
        })
    }

    pub fn pages(&self) -> &dyn Pages {
        &self.pages
    }

    #[inline]
    pub fn fault(&self) -> &Fault {
        &self.fault
    }

    pub fn check_may_wait(&self) -> Outcome {
        match self.pool.runs_kernels_on_this_thread() {
            true => Err(unsupported("a CPU device's kernel cannot wait for that device")),
            false => Ok(()),
        }
    }

    /// `None` if the kernel has neither source nor PTX.
    pub fn load_ptx(&self, kernel: &KernelSource) -> Outcome<Option<(PtxKernel, Interface)>> {
        self.machine.load(kernel, self.pages.marks.as_ref())
    }

    /// Runs a kernel in the pool, and turns its panic into an error.
    fn run_in_pool(&self, name: &str, kernel: impl FnOnce() + Send) -> Outcome {
        let pool = self.pool.for_kernels()?;
        contain(name, || pool.install(kernel))
    }

    /// The same for the PTX machine, which reports a kernel's mistakes as errors.
    fn run_ptx(&self, launch: impl FnOnce(&ptx::Machine) -> Outcome + Send) -> Outcome {
        let mut outcome = Ok(());
        self.run_in_pool("PTX", || outcome = launch(&self.machine)).and(outcome)
    }

    /// Drops a value that owns objects of a GPU, on a thread that no queue depends on.
    ///
    /// Destroying such an object can block until the GPU is idle, for instance while another thread
    /// creates a stream. The GPU, in turn, may be waiting for a flag that this worker raises next.
    fn drop_elsewhere(&self, value: Kept) {
        let disposal = self.disposal.get_or_init(|| {
            let (sender, values) = channel();
            let thread = std::thread::Builder::new().name("anabranch-disposal".into());
            let _ = thread.spawn(move || {
                super::mark_background_thread();
                values.into_iter().for_each(drop);
            });
            sender
        });
        // Without the thread, a leak is better than a hang.
        disposal.send(value).unwrap_or_else(std::mem::forget);
    }
}
