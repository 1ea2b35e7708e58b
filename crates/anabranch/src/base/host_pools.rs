//! The threads on which host functions run.
//!
//! A function that fans out with `rayon` waits for its jobs, and its stream waits for it. In the global pool,
//! such a job could wait for that stream, or queue behind others that do. So each running function has a pool
//! to itself, whose threads may not use a device.

use parking_lot::Mutex;
use rayon::{ThreadPool, ThreadPoolBuilder};

use super::error::{Outcome, system};
use super::reentry::InsideOperation;

const MOST_IDLE: usize = 64;
/// What the driver's own thread has for a callback on Linux.
const STACK: usize = 8 << 20;

pub(super) struct HostPools(Mutex<State>);

struct State {
    /// Sorted by size.
    idle: Vec<ThreadPool>,
    /// The size of the next pool. It halves each time, since functions that run at once share the cores.
    threads: usize,
}

impl HostPools {
    pub fn new(threads: usize) -> Self {
        Self(Mutex::new(State { idle: Vec::new(), threads }))
    }

    pub fn run(&self, function: impl FnOnce() + Send) -> Outcome {
        let pool = self.take()?;
        pool.install(function);
        let idle = &mut self.0.lock().idle;
        idle.push(pool);
        idle.sort_by_key(ThreadPool::current_num_threads);
        idle.drain(..idle.len().saturating_sub(MOST_IDLE));
        Ok(())
    }

    fn take(&self) -> Outcome<ThreadPool> {
        let State { idle, threads } = &mut *self.0.lock();
        if let Some(pool) = idle.pop() {
            return Ok(pool);
        }
        // With two threads, a function can wait for a job that it has spawned.
        let builder = ThreadPoolBuilder::new().num_threads((*threads).max(2));
        *threads /= 2;
        builder
            .stack_size(STACK)
            .thread_name(|index| format!("anabranch-host-{index}"))
            .start_handler(|_| std::mem::forget(InsideOperation::enter()))
            .build()
            .map_err(|error| system("start the threads of a host function", error))
    }
}
