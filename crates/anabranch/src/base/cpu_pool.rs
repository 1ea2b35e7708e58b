//! The threads that CPU kernels fan out over.

use std::cell::Cell;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;
use rayon::{ThreadPool, ThreadPoolBuilder};

use crate::base::config::{MAX_THREADS, setting};
use crate::base::error::{Call, Outcome, Result, system};
use crate::base::fork::Process;
use crate::base::host_pools::HostPools;
use crate::base::reentry::InsideOperation;

thread_local! {
    /// The number of the pool whose kernels this thread runs, or 0.
    static RUNS_KERNELS_OF: Cell<u64> = const { Cell::new(0) };
}

/// A device's pool of host threads, started on first use.
///
/// The CPU device runs kernels here, so `rayon` calls in a kernel's body use these threads. Work that
/// is [installed](Self::install) gets as many threads again. It may therefore wait for the device,
/// whose kernels never queue behind it.
#[derive(Clone)]
pub struct CpuPool(Arc<Shared>);

struct Shared {
    number: u64,
    process: Process,
    current: Mutex<Threads>,
}

struct Threads {
    count: usize,
    /// The threads of each [`Job`], once started.
    started: [Option<Arc<ThreadPool>>; 3],
    for_host_functions: Arc<HostPools>,
}

#[derive(Clone, Copy, PartialEq)]
enum Job {
    Kernels,
    Installed,
    /// Installed from within an operation, which waits for it. These threads may not use a device.
    InsideOperation,
}

impl Threads {
    fn new(count: usize) -> Self {
        let cores = || std::thread::available_parallelism().map_or(1, usize::from);
        let count = if count == 0 { cores() } else { count };
        Self {
            count,
            started: Default::default(),
            for_host_functions: Arc::new(HostPools::new(count)),
        }
    }
}

impl CpuPool {
    pub(crate) fn new(threads: usize) -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(1);
        let number = NEXT.fetch_add(1, Ordering::Relaxed);
        Self(Arc::new(Shared {
            number,
            process: Process::current(),
            current: Mutex::new(Threads::new(threads)),
        }))
    }

    /// The number of threads.
    pub fn threads(&self) -> usize {
        self.0.current.lock().count
    }

    /// Sets the number of threads, up to 1024; 0 means one for each usable core. Work that has
    /// started ends on the old threads.
    #[track_caller]
    pub fn resize(&self, threads: usize) -> Result<()> {
        Call::run("CpuPool::resize", |_| {
            if threads > MAX_THREADS {
                return Err(setting("threads", threads, format!("from 0 to {MAX_THREADS}")));
            }
            *self.0.current.lock() = Threads::new(threads);
            Ok(())
        })
    }

    /// Runs `work` in the pool, so that its `rayon` calls use the pool's threads.
    ///
    /// If the caller is a host function or foreign code, `work` cannot use a device either.
    #[track_caller]
    pub fn install<R: Send>(&self, work: impl FnOnce() -> R + Send) -> Result<R> {
        let job = match InsideOperation::refuse() {
            _ if self.runs_kernels_on_this_thread() => Job::Kernels,
            Ok(()) => Job::Installed,
            Err(_) => Job::InsideOperation,
        };
        Call::run("CpuPool::install", |_| Ok(self.started(job)?.install(work)))
    }

    /// The threads that run kernels.
    pub(crate) fn for_kernels(&self) -> Outcome<Arc<ThreadPool>> {
        self.started(Job::Kernels)
    }

    /// Runs a user's host function where none of its `rayon` jobs can wait for the device.
    pub(crate) fn run_host_function(&self, function: impl FnOnce() + Send + 'static) -> Outcome {
        // The checker of interleavings knows only its own threads.
        if cfg!(shuttle) {
            function();
            return Ok(());
        }
        let pools = self.0.current.lock().for_host_functions.clone();
        pools.run(Box::new(function))
    }

    fn started(&self, job: Job) -> Outcome<Arc<ThreadPool>> {
        self.0.process.check()?;
        let Threads { count, started, .. } = &mut *self.0.current.lock();
        if let Some(pool) = &started[job as usize] {
            return Ok(pool.clone());
        }
        let (name, number) = match job {
            Job::Kernels => ("cpu", self.0.number),
            Job::Installed | Job::InsideOperation => ("pool", 0),
        };
        let built = ThreadPoolBuilder::new()
            .num_threads(*count)
            .thread_name(move |index| format!("anabranch-{name}-{index}"))
            .start_handler(move |_| {
                RUNS_KERNELS_OF.set(number);
                if job == Job::InsideOperation {
                    std::mem::forget(InsideOperation::enter());
                }
            })
            .build()
            .map_err(|error| system("start the CPU pool", error))?;
        Ok(started[job as usize].insert(Arc::new(built)).clone())
    }

    pub(crate) fn runs_kernels_on_this_thread(&self) -> bool {
        RUNS_KERNELS_OF.get() == self.0.number
    }
}

impl fmt::Debug for CpuPool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CpuPool").field("threads", &self.threads()).finish()
    }
}
