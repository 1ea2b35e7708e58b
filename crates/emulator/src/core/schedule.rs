//! Runs each operation once those that it waits for have ended, and keeps what the host knows.
//!
//! Every operation that is ready gets a thread at once, so one that blocks or spins holds up no other.
//!
//! The host has one clock for all its threads, since we do not see how they synchronise with each other. It
//! advances when the program waits or asks, and never merely because some work has ended.

use std::collections::{BTreeMap, VecDeque};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use parking_lot::Condvar;

use super::clock::{Clock, Stamp};
use super::job::Job;
use super::streams::Label;
use super::work::Work;
use super::{Error, Locked, Result, STATE, State, guards, kernel};
use crate::report::Site;

/// The most operations that run at a time, like the resident grids of a GPU.
const WORKERS: usize = 128;
/// A call that finds this many operations pending gives them time to run.
const BACKLOG: usize = 4096;
/// Past this many timelines, one is used again even if the host has not waited for it, which may hide a conflict.
const TIMELINES: usize = 256;

/// Is signalled when an operation starts or ends.
static PROGRESS: Condvar = Condvar::new();
/// Is signalled when an operation is ready for a worker.
static READY: Condvar = Condvar::new();

/// One run of a piece of work.
pub struct Operation {
    /// Its place in the order of issue, over all streams.
    pub serial: u64,
    /// Its place in its timeline.
    pub stamp: Stamp,
    /// The device that runs it.
    pub device: usize,
    /// The stream that it, or its graph, was issued to.
    pub stream: Arc<Label>,
    /// The call that issued it, or that made its node.
    pub site: Site,
    /// The call that launched its graph. All the operations of one launch share it.
    pub graph: Option<Arc<Site>>,
    /// The name of its kernel.
    pub kernel: Option<Arc<str>>,
    /// When it ended, and its clock by then.
    end: OnceLock<(Instant, Arc<Clock>)>,
}

impl Operation {
    /// When it ended, if it has.
    pub fn ended(&self) -> Option<Instant> {
        self.end.get().map(|end| end.0)
    }

    /// Itself and all that came before it, once it has ended.
    pub(super) fn clock(&self) -> Option<&Arc<Clock>> {
        self.end.get().map(|end| &end.1)
    }
}

/// Where an operation comes from, and the timeline that it joins.
#[derive(Clone)]
pub(super) struct Origin {
    pub timeline: usize,
    pub device: usize,
    pub stream: Arc<Label>,
    pub site: Site,
    pub graph: Option<Arc<Site>>,
}

struct Pending {
    operation: Arc<Operation>,
    work: Work,
    /// It grows as the operations that it waits for end.
    clock: Clock,
    /// What the host knew when it was issued.
    host: Arc<Clock>,
    waits: usize,
    dependents: Vec<u64>,
}

#[derive(Default)]
pub(super) struct Schedule {
    issued: u64,
    /// The operations that have not ended. These three go by serial numbers.
    pending: BTreeMap<u64, Pending>,
    ready: VecDeque<u64>,
    /// Each has the time after which it is taken to be waiting for the host.
    running: BTreeMap<u64, Instant>,
    /// The threads that we have started, and how many of them have no operation.
    workers: usize,
    idle: usize,
    host: Arc<Clock>,
    /// The last operation of each timeline.
    tips: Vec<Option<Arc<Operation>>>,
    free_timelines: VecDeque<usize>,
    /// The last operation that a call lingered for, and when it would have ended had the call taken no time.
    lingered: Option<(u64, Instant)>,
}

impl Schedule {
    pub fn take_timeline(&mut self) -> usize {
        let is_free = |&timeline: &usize| {
            self.tips[timeline].as_ref().is_none_or(|tip| {
                tip.ended().is_some() && (self.host.has(tip.stamp) || self.tips.len() >= TIMELINES)
            })
        };
        let found = self.free_timelines.iter().position(is_free);
        found.and_then(|at| self.free_timelines.remove(at)).unwrap_or_else(|| {
            self.tips.push(None);
            self.tips.len() - 1
        })
    }

    pub fn free_timeline(&mut self, timeline: usize) {
        self.free_timelines.push_back(timeline);
    }

    pub fn tip(&self, timeline: usize) -> Option<Arc<Operation>> {
        self.tips[timeline].clone()
    }

    pub fn is_known(&self, operation: &Operation) -> bool {
        operation.ended().is_some() && self.host.has(operation.stamp)
    }

    fn learn(&mut self, clock: &Clock) {
        Arc::make_mut(&mut self.host).join(clock);
        guards::lift(&self.host);
    }

    /// Lets the host know of operations that have ended.
    pub fn observe(&mut self, operations: &[Arc<Operation>]) {
        operations.iter().filter_map(|one| one.clock()).for_each(|clock| self.learn(clock));
    }

    /// Answers a query. Time for which a call lingered does not count, so work seems as asynchronous as ever.
    pub fn have_ended(&self, operations: &[Arc<Operation>]) -> bool {
        let is_early = |one: &Operation| {
            self.lingered.is_some_and(|(serial, end)| one.serial >= serial && Instant::now() < end)
        };
        operations.iter().all(|one| self.is_known(one) || one.ended().is_some() && !is_early(one))
    }

    /// Ends an operation, and with it each marker that waited for nothing else.
    fn end(&mut self, serial: u64, clock: Arc<Clock>) {
        let mut ended = vec![(serial, clock)];
        while let Some((serial, clock)) = ended.pop() {
            let Some(pending) = self.pending.remove(&serial) else { continue };
            for serial in pending.dependents {
                let Some(dependent) = self.pending.get_mut(&serial) else { continue };
                dependent.clock.join(&clock);
                dependent.waits -= 1;
                match (dependent.waits, &dependent.work) {
                    (0, Work::Marker) => ended.push((serial, dependent.take_clock())),
                    (0, _) => self.ready.push_back(serial),
                    _ => {}
                }
            }
            let _ = pending.operation.end.set((Instant::now(), clock));
        }
    }

    /// Finds a thread for each ready operation, but for the `own` few that the calling worker will take.
    fn dispatch(&mut self, own: usize) {
        while self.idle < self.ready.len() && self.workers < WORKERS {
            // The program's host functions run on these threads, so they get a stack of the usual size.
            let thread = std::thread::Builder::new().name("anabranch".into()).stack_size(8 << 20);
            if let Err(error) = thread.spawn(work) {
                crate::report::say(&format!("cannot start a thread: {error}"));
                break;
            }
            (self.workers, self.idle) = (self.workers + 1, self.idle + 1);
        }
        for _ in own..self.ready.len().min(self.idle) {
            READY.notify_one();
        }
    }
}

impl Pending {
    fn take_clock(&mut self) -> Arc<Clock> {
        Arc::new(std::mem::take(&mut self.clock))
    }
}

impl State {
    /// Makes an operation that follows its timeline's last and those in `after`. [`start`] must be called next.
    pub(super) fn issue(
        &mut self,
        origin: Origin,
        work: Work,
        after: &[Arc<Operation>],
    ) -> Arc<Operation> {
        self.issue_knowing(origin, work, after, Clock::default())
    }

    /// Makes a marker for the point that a running operation with this clock has reached.
    pub(super) fn issue_within(&mut self, origin: Origin, clock: &Clock) -> Arc<Operation> {
        self.issue_knowing(origin, Work::Marker, &[], clock.clone())
    }

    fn issue_knowing(
        &mut self,
        origin: Origin,
        work: Work,
        after: &[Arc<Operation>],
        mut clock: Clock,
    ) -> Arc<Operation> {
        let (schedule, Origin { timeline, device, stream, site, graph }) =
            (&mut self.schedule, origin);
        schedule.issued += 1;
        let (serial, tip) = (schedule.issued, schedule.tips[timeline].take());
        let stamp = Stamp { timeline, number: tip.as_ref().map_or(0, |tip| tip.stamp.number) + 1 };
        let kernel = match &work {
            Work::Kernel(launch) => Some(launch.function.name.clone()),
            _ => None,
        };
        let end = OnceLock::new();
        let operation =
            Arc::new(Operation { serial, stamp, device, stream, site, graph, kernel, end });
        let (host, dependents) = (schedule.host.clone(), Vec::new());
        clock.join(&host);
        let mut new =
            Pending { operation: operation.clone(), work, clock, host, waits: 0, dependents };
        new.clock.add(stamp);
        for earlier in after.iter().chain(&tip) {
            if let Some(pending) = schedule.pending.get_mut(&earlier.serial) {
                pending.dependents.push(serial);
                new.waits += 1;
            } else if let Some(clock) = earlier.clock() {
                new.clock.join(clock);
            }
        }
        if let (0, Work::Marker) = (new.waits, &new.work) {
            let _ = operation.end.set((Instant::now(), new.take_clock()));
        } else {
            schedule.ready.extend((new.waits == 0).then_some(serial));
            schedule.pending.insert(serial, new);
        }
        schedule.tips[timeline] = Some(operation.clone());
        self.devices[device].tails.insert(timeline, operation.clone());
        operation
    }
}

/// Sets going what has been issued, of which `last` is the latest.
///
/// The host's access to shared memory is noticed only once the operation has run and placed its guards. So if
/// the work `may_share` memory with the host, the call lingers until then, whatever the speed of the threads.
pub(super) fn start(state: &mut Locked, last: &Operation, may_share: bool) {
    let schedule = &mut state.schedule;
    if schedule.ready == [last.serial] && schedule.pending[&last.serial].work.is_brief() {
        schedule.ready.clear();
        run(state, last.serial);
    }
    state.schedule.dispatch(0);
    if may_share && last.ended().is_none() {
        let began = Instant::now();
        linger(state, last.serial, |_| last.ended().is_some());
        state.schedule.lingered = Some((last.serial, Instant::now() + began.elapsed()));
    } else if state.schedule.pending.len() > BACKLOG {
        linger(state, last.serial, |schedule| schedule.pending.len() < BACKLOG / 2);
    }
}

/// Waits until `is_enough`, or until all the operations up to `serial` that run seem to be waiting for the host.
/// The host learns nothing by this.
fn linger(state: &mut Locked, serial: u64, is_enough: impl Fn(&Schedule) -> bool) {
    while !is_enough(&state.schedule) {
        let Schedule { ready, running, idle, .. } = &state.schedule;
        let deadline = running.range(..=serial).map(|running| *running.1).max();
        match deadline.filter(|&deadline| deadline > Instant::now()) {
            Some(deadline) => drop(PROGRESS.wait_until(state, deadline)),
            None if *idle > 0 && ready.iter().any(|&one| one <= serial) => PROGRESS.wait(state),
            None => return,
        }
    }
}

/// Waits until the operations have ended, without the host's learning of it.
pub(super) fn wait_unseen(state: &mut Locked, operations: &[Arc<Operation>]) {
    for operation in operations {
        while operation.ended().is_none() {
            PROGRESS.wait(state);
        }
    }
}

/// Waits for the operations, as the program has asked. That is also when the output of kernels appears.
pub(super) fn wait(state: &mut Locked, operations: &[Arc<Operation>]) {
    wait_unseen(state, operations);
    state.schedule.observe(operations);
    Locked::unlocked(state, kernel::flush_output);
}

/// Runs work that is in no stream, and so follows just what the host knows.
pub(super) fn run_alone(mut state: Locked, device: usize, work: Work) -> Result {
    let (timeline, stream) = (state.schedule.take_timeline(), Arc::new(Label::Host));
    let origin = Origin { timeline, device, stream, site: Site::here(), graph: None };
    let operation = state.issue(origin, work, &[]);
    state.schedule.free_timeline(timeline);
    start(&mut state, &operation, false);
    wait(&mut state, &[operation]);
    Ok(())
}

/// Lets the host know all that a running operation comes after, since the operation may tell it so.
pub(super) fn publish(clock: &Clock) {
    STATE.lock().schedule.learn(clock);
}

/// Gives the other operations that are running the time to end, unless they seem to be waiting for the host.
pub(super) fn let_others_end(own: &Operation) {
    let (mut state, latest) = (STATE.lock(), Instant::now() + Duration::from_millis(250));
    let others = state.schedule.running.clone().into_iter().filter(|one| one.0 != own.serial);
    for (serial, deadline) in others {
        while state.schedule.running.contains_key(&serial)
            && !PROGRESS.wait_until(&mut state, deadline.min(latest)).timed_out()
        {}
    }
}

/// Gives the work that is left when the process exits the time to run, so that its mistakes are reported.
pub(super) fn drain() {
    if !super::work::is_in_host_call() {
        let mut state = STATE.lock();
        let last = state.schedule.issued;
        linger(&mut state, last, |schedule| schedule.pending.is_empty());
    }
    kernel::flush_output();
}

/// The life of a worker.
fn work() {
    let mut state = STATE.lock();
    loop {
        let Some(serial) = state.schedule.ready.pop_front() else {
            READY.wait(&mut state);
            continue;
        };
        state.schedule.idle -= 1;
        run(&mut state, serial);
        state.schedule.idle += 1;
        state.schedule.dispatch(1);
    }
}

/// Runs a ready operation with the state unlocked, checks it, and ends it.
fn run(state: &mut Locked, serial: u64) {
    let schedule = &mut state.schedule;
    let horizon = schedule.pending.values().next().map(|oldest| oldest.host.clone());
    let (Some(horizon), Some(pending)) = (horizon, schedule.pending.get_mut(&serial)) else {
        return;
    };
    let work = std::mem::replace(&mut pending.work, Work::Marker);
    let mut job = Job::new(pending.operation.clone(), pending.take_clock());
    schedule.running.insert(serial, Instant::now() + work.patience());
    PROGRESS.notify_all();
    let fault = state.devices[job.operation.device].fault;
    let (outcome, new_guards) = Locked::unlocked(state, || {
        let run = || {
            let outcome = work.run(&mut job, fault);
            if job.follows_host {
                Arc::make_mut(&mut job.clock).join(&STATE.lock().schedule.host);
            }
            (outcome, job.check(&horizon))
        };
        catch_unwind(AssertUnwindSafe(run)).unwrap_or((Err(Error::Unknown), Vec::new()))
    });
    let Job { operation, clock, in_use, .. } = job;
    if !state.schedule.host.has(operation.stamp) {
        guards::place(new_guards);
    }
    drop(in_use);
    let fault = &mut state.devices[operation.device].fault;
    *fault = fault.or(outcome.err());
    state.schedule.running.remove(&serial);
    state.schedule.end(serial, clock);
    PROGRESS.notify_all();
}
