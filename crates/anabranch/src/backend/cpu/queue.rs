//! An ordered queue of tasks with a worker thread.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

use super::Cpu;
use super::hostile::{Dice, Hostile};
use crate::backend::{Backlog, wait_at_exit};
use crate::base::error::{Outcome, system};
use crate::base::reentry::InsideOperation;
use crate::base::sync::{Condvar, Mutex, MutexGuard, Rank, before_waiting, thread};

/// Issuing blocks while this many operations are unfinished, as it does on a GPU, to bound memory.
const DEPTH: u64 = 8192;

/// Called once, even after a failure. An error fails the device.
type Task = Box<dyn FnMut(&Cpu) -> Outcome + Send>;

pub(crate) struct Queue(Arc<Shared>);

struct Shared {
    cpu: Arc<Cpu>,
    state: Mutex<State>,
    arrived: Condvar,
    progressed: Condvar,
    /// Tells a worker that is delaying a task that somebody waits for it.
    wanted: Condvar,
}

#[derive(Default)]
struct State {
    /// Each with its number of operations, which is what the other fields count.
    tasks: VecDeque<(Task, u64)>,
    pushed: u64,
    done: u64,
    /// The least `done` that a sleeping thread waits for, or 0: waking it sooner would be wasted.
    wake_at: u64,
    has_worker: bool,
    /// Tells the worker to end once it has no task left.
    stopping: bool,
    /// What `pushed` was after the last task that runs a host function, or 0.
    end_of_host_functions: u64,
    /// Present under a hostile schedule.
    dice: Option<Dice>,
    /// Tasks to delay: how many come before each, and until when.
    delays: VecDeque<(u64, Instant)>,
}

impl Queue {
    pub(in crate::backend) fn new(cpu: &Arc<Cpu>) -> Self {
        let dice = cpu.hostile.as_ref().map(Hostile::dice);
        Self(Arc::new(Shared {
            cpu: cpu.clone(),
            state: Mutex::new(Rank::CpuQueue, State { dice, ..State::default() }),
            wanted: Condvar::default(),
            arrived: Condvar::default(),
            progressed: Condvar::default(),
        }))
    }

    /// Enqueues `task`, to run on the worker. This never blocks; see [`throttle`](Self::throttle).
    pub(in crate::backend) fn push(
        &self,
        task: impl FnMut(&Cpu) -> Outcome + Send + 'static,
    ) -> Outcome {
        self.push_operations(1, task)
    }

    /// Enqueues a task that does so many operations. One that does none is a part of the next task, since
    /// nothing can wait for it alone.
    pub(super) fn push_operations(
        &self,
        count: u64,
        task: impl FnMut(&Cpu) -> Outcome + Send + 'static,
    ) -> Outcome {
        let task = Box::new(task);
        let mut state = self.0.state.lock();
        if !state.has_worker {
            let shared = self.0.clone();
            let worker = thread::Builder::new().name("anabranch-stream".into());
            worker.spawn(move || shared.work()).map_err(|error| system("start a worker", error))?;
        }
        (state.has_worker, state.stopping) = (true, false);
        if let Some(delay) = state.dice.as_mut().filter(|_| count > 0).and_then(Dice::delay) {
            let earlier = state.pushed;
            state.delays.push_back((earlier, Instant::now() + delay));
        }
        state.tasks.push_back((task, count));
        state.pushed += count;
        drop(state);
        self.0.arrived.notify_one();
        Ok(())
    }

    /// Has the process wait at exit for the tasks so far, of which the last runs a host function.
    pub(super) fn finish_before_exit(&self) {
        let mut state = self.0.state.lock();
        let is_first = state.end_of_host_functions == 0;
        state.end_of_host_functions = state.pushed;
        drop(state);
        if is_first {
            wait_at_exit(Arc::<Shared>::downgrade(&self.0));
        }
    }

    pub fn wait_for_host_functions(&self) {
        self.0.wait_until_done(self.0.end_of_host_functions());
    }

    /// Lets a full queue drain by half. A kernel that issues work goes on, since the tasks may need its thread.
    pub fn throttle(&self) {
        let State { pushed, done, .. } = *self.0.state.lock();
        if pushed - done >= DEPTH && self.0.cpu.check_may_wait().is_ok() {
            self.0.wait_until_done(pushed - DEPTH / 2);
        }
    }

    /// Ends the worker once it has run all the tasks. The next task starts another.
    pub fn stop_worker(&self) {
        self.0.state.lock().stopping = true;
        self.0.arrived.notify_one();
    }

    /// Under a hostile schedule, dice for one task's own choices.
    pub(super) fn dice(&self) -> Option<Dice> {
        self.0.cpu.hostile.as_ref()?;
        self.0.state.lock().dice.as_mut().map(Dice::fork)
    }

    pub fn event(&self) -> Event {
        Event { queue: self.0.clone(), count: AtomicU64::new(0) }
    }

    pub fn wait(&self, event: &Event) -> Outcome {
        let (other, count) = (event.queue.clone(), event.count());
        self.push(move |_| {
            other.wait_until_done(count);
            Ok(())
        })
    }

    pub fn is_idle(&self) -> Outcome<bool> {
        self.0.has_done(self.0.pushed())
    }

    pub fn synchronize(&self) -> Outcome {
        self.0.synchronize(self.0.pushed())
    }

    /// Like [`synchronize`](Self::synchronize), unless `is_last` says that more work has been enqueued.
    pub fn synchronize_if(&self, is_last: impl Fn() -> bool) -> Outcome<bool> {
        // Read first, so that work which comes after the question is not waited for.
        let pushed = self.0.pushed();
        if is_last() { self.0.synchronize(pushed).map(|()| true) } else { Ok(false) }
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        self.stop_worker();
    }
}

impl Shared {
    fn work(&self) {
        let mut state = self.state.lock();
        loop {
            let Some((mut task, count)) = state.tasks.pop_front() else {
                if state.stopping {
                    (state.has_worker, state.tasks) = (false, VecDeque::new());
                    return;
                }
                self.arrived.wait(&mut state);
                continue;
            };
            if count > 0 {
                self.delay(&mut state);
            }
            drop(state);
            // A task owns users' values, whose destructors may panic; waiters must not hang then.
            let run = AssertUnwindSafe(move || {
                let outcome = task(&self.cpu);
                // Nor may those destructors wait for this queue, which is waiting for them.
                let _inside = InsideOperation::enter();
                drop(task);
                outcome
            });
            let lost = |_| Err(system("finish a task", "a destructor panicked"));
            if let Err(cause) = catch_unwind(run).unwrap_or_else(lost) {
                self.cpu.fault.set(cause);
            }
            state = self.state.lock();
            state.done += count;
            if (1..=state.done).contains(&state.wake_at) {
                state.wake_at = 0;
                self.progressed.notify_all();
            }
        }
    }

    /// Lets the next task's delay pass, if it has one, or as much of it as nobody waits for.
    fn delay(&self, state: &mut MutexGuard<State>) {
        if let Some(&(earlier, until)) = state.delays.front()
            && earlier == state.done
        {
            state.delays.pop_front();
            if state.wake_at == 0 {
                self.wanted.wait_for(state, until.saturating_duration_since(Instant::now()));
            }
        }
    }

    fn pushed(&self) -> u64 {
        self.state.lock().pushed
    }

    fn wait_until_done(&self, count: u64) {
        before_waiting();
        let mut state = self.state.lock();
        while state.done < count {
            state.wake_at = if state.wake_at == 0 { count } else { state.wake_at.min(count) };
            self.wanted.notify_one();
            self.progressed.wait(&mut state);
        }
    }

    fn has_done(&self, count: u64) -> Outcome<bool> {
        // Read first: a task that fails sets the fault before it counts as done.
        let reached = self.state.lock().done >= count;
        self.cpu.fault.check().map(|()| reached)
    }

    fn synchronize(&self, count: u64) -> Outcome {
        self.cpu.check_may_wait()?;
        self.wait_until_done(count);
        self.cpu.fault.check()
    }
}

impl Backlog for Shared {
    fn may_be_waited_for(&self) -> bool {
        self.cpu.check_may_wait().is_ok()
    }

    fn end_of_host_functions(&self) -> u64 {
        self.state.lock().end_of_host_functions
    }

    fn unfinished(&self, end: u64) -> u64 {
        end.saturating_sub(self.state.lock().done)
    }
}

/// A number of operations of one queue.
pub(crate) struct Event {
    queue: Arc<Shared>,
    count: AtomicU64,
}

impl Event {
    // Relaxed is enough: the lock under which the runtime publishes an event orders this too.
    fn count(&self) -> u64 {
        self.count.load(Ordering::Relaxed)
    }

    pub fn record(&self) {
        self.count.store(self.queue.pushed(), Ordering::Relaxed);
    }

    pub fn is_done(&self) -> Outcome<bool> {
        self.queue.has_done(self.count())
    }

    pub fn synchronize(&self) -> Outcome {
        self.queue.synchronize(self.count())
    }
}
