//! The threads on which host functions run.
//!
//! A function that fans out with `rayon` waits for its jobs, and its stream waits for it. In the global pool,
//! such a job could wait for that stream, or queue behind others that do. So each running function gets a
//! separate pool, whose threads may not use a device.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::mpsc::{Receiver, Sender, channel};

use parking_lot::Mutex;
use rayon::ThreadPoolBuilder;

use super::error::{Outcome, system};
use super::reentry::InsideOperation;

const MOST_IDLE: usize = 64;
/// What the driver's own thread has for a callback on Linux.
const STACK: usize = 8 << 20;

type Function = Box<dyn FnOnce() + Send>;

pub(super) struct HostPools(Mutex<State>);

struct State {
    /// Sorted by size.
    idle: Vec<Pool>,
    /// The size of the next pool. It halves each time, since functions that run at once share the cores.
    threads: usize,
}

/// One of a pool's threads only runs functions, so jobs that earlier ones have spawned cannot delay the next.
/// The threads end once this is dropped and those jobs are done.
struct Pool {
    threads: usize,
    functions: Sender<Function>,
    ends: Receiver<std::thread::Result<()>>,
}

impl HostPools {
    pub fn new(threads: usize) -> Self {
        Self(Mutex::new(State { idle: Vec::new(), threads }))
    }

    /// Returns once `function` has ended, and passes on its panic.
    pub fn run(&self, function: Function) -> Outcome {
        let pool = self.take()?;
        _ = pool.functions.send(function);
        let end = pool.ends.recv().map_err(|error| system("run a host function", error))?;
        end.unwrap_or_else(|panic| resume_unwind(panic));
        let idle = &mut self.0.lock().idle;
        idle.push(pool);
        idle.sort_by_key(|pool| pool.threads);
        idle.drain(..idle.len().saturating_sub(MOST_IDLE));
        Ok(())
    }

    fn take(&self) -> Outcome<Pool> {
        let State { idle, threads } = &mut *self.0.lock();
        if let Some(pool) = idle.pop() {
            return Ok(pool);
        }
        // With two threads, a function can wait for a job that it has spawned.
        let pool = Pool::start((*threads).max(2));
        *threads /= 2;
        pool
    }
}

impl Pool {
    fn start(threads: usize) -> Outcome<Self> {
        let ((functions, received), (ended, ends)) = (channel::<Function>(), channel());
        ThreadPoolBuilder::new()
            .num_threads(threads)
            .stack_size(STACK)
            .thread_name(|index| format!("anabranch-host-{index}"))
            .start_handler(|_| std::mem::forget(InsideOperation::enter()))
            .build()
            .map_err(|error| system("start the threads of a host function", error))?
            .spawn(move || {
                for function in received {
                    _ = ended.send(catch_unwind(AssertUnwindSafe(function)));
                }
            });
        Ok(Self { threads, functions, ends })
    }
}
