//! Times one device's operations, by a timer on its queue before and after each.
//!
//! The timers are read whenever the host learns that work has finished. So all the work whose result
//! a program has seen is in its sessions by the time that it exits, when the driver cannot be asked.
//!
//! A failure here never fails an operation, which is only counted as untimed.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::Buffer;
use super::timelines::Timeline;
use crate::backend::{Backend, Origin, Queue, Timer};
use crate::base::error::{Label, Outcome};
use crate::base::fork::Process;
use crate::base::memory::Space;
use crate::base::sync::{Mutex, Rank};
use crate::order::{Rule, Stamp};
use crate::trace::{
    Operation, Range, Sample, Session, Source, Subject, Wait, now, ranges, shorten,
};

/// Issuing reads timers too once a timeline has this many unread, for programs that seldom wait.
const BACKLOG: usize = 1024;

pub(crate) struct Timers {
    on: AtomicBool,
    /// Present while a session listens. Never held while enqueuing, which may block.
    state: Mutex<Option<State>>,
}

struct State {
    process: Process,
    source: Arc<Source>,
    sessions: Arc<[Arc<Session>]>,
    origin: Origin,
    timelines: BTreeMap<u32, Backlog>,
    spare: Vec<[Timer; 2]>,
}

/// The operations of one timeline whose timers have not been read.
#[derive(Default)]
struct Backlog {
    unread: VecDeque<Begun>,
    /// When the last operation that has been read ended.
    busy_until: u64,
}

/// An operation whose first timer has been enqueued.
pub(super) struct Begun {
    subject: Subject,
    ranges: Vec<Arc<Range>>,
    /// The sessions that were listening when it was issued.
    sessions: Arc<[Arc<Session>]>,
    timers: [Timer; 2],
}

/// What an operation that is being submitted waits for, and why.
#[derive(Default)]
pub(super) struct Observed<'a> {
    /// The first conflict that was found with each earlier operation, by timeline and number.
    conflicts: HashMap<(u32, u64), (Rule, &'a Buffer)>,
    waits: Vec<Wait>,
}

impl<'a> Observed<'a> {
    #[cold]
    pub fn add_conflict(&mut self, earlier: Stamp, rule: Rule, buffer: &'a Buffer) {
        self.conflicts.entry((earlier.timeline, earlier.number)).or_insert((rule, buffer));
    }

    #[cold]
    pub fn add_wait(&mut self, producer: Stamp) {
        let conflict = self.conflicts.get(&(producer.timeline, producer.number));
        let cause = conflict.map(|&(rule, buffer)| (rule, buffer.description()));
        self.waits.push(Wait { producer, cause });
    }
}

impl Timers {
    pub(super) fn new() -> Self {
        Self { on: AtomicBool::new(false), state: Mutex::new(Rank::Timers, None) }
    }

    #[inline]
    pub fn is_on(&self) -> bool {
        self.on.load(Ordering::Relaxed)
    }

    pub(super) fn attach(
        &self,
        session: &Arc<Session>,
        backend: &Backend,
        source: Source,
    ) -> Outcome {
        let origin = Origin::new(backend)?;
        let mut state = self.state.lock();
        let state = state.get_or_insert_with(|| State {
            process: Process::current(),
            source: Arc::new(source),
            sessions: Arc::default(),
            origin,
            timelines: BTreeMap::new(),
            spare: Vec::new(),
        });
        state.sessions = state.sessions.iter().chain([session]).cloned().collect();
        self.on.store(true, Ordering::Relaxed);
        Ok(())
    }

    pub fn detach(&self, session: &Arc<Session>) {
        let mut slot = self.state.lock();
        let Some(state) = &mut *slot else { return };
        let others = state.sessions.iter().filter(|other| !Arc::ptr_eq(other, session));
        state.sessions = others.cloned().collect();
        if state.sessions.is_empty() {
            self.on.store(false, Ordering::Relaxed);
            // Destroying a timer may block.
            let state = slot.take();
            drop((slot, state));
        }
    }

    /// Starts timing. The caller holds the timeline's lock until it has called [`end`](Self::end).
    #[cold]
    pub(super) fn begin(
        &self,
        timeline: &Timeline,
        Label { name, location }: Label,
        stamp: Stamp,
        only_orders: bool,
        run: Option<u64>,
        Observed { waits, .. }: Observed,
    ) -> Option<Box<Begun>> {
        let (queue, name) = (&timeline.queue, shorten(name).into());
        let subject =
            Subject { name, location, stamp, stream: timeline.name(), only_orders, run, waits };
        let (sessions, ranges, timers) = {
            let mut state = self.state.lock();
            let state = state.as_mut()?;
            (state.sessions.clone(), ranges::open_on(&state.source), state.spare.pop())
        };
        sessions.iter().for_each(|session| session.expect_operation());
        let timers = timers.or_else(|| Some([Timer::new(queue).ok()?, Timer::new(queue).ok()?]))?;
        timers[0].record(queue).ok()?;
        Some(Box::new(Begun { subject, ranges, sessions, timers }))
    }

    #[cold]
    #[expect(clippy::boxed_local, reason = "the hot path then holds one word, not the whole value")]
    pub(super) fn end(&self, queue: &Queue, begun: Box<Begun>) {
        if begun.timers[1].record(queue).is_ok()
            && let Some(state) = &mut *self.state.lock()
        {
            let unread =
                &mut state.timelines.entry(begun.subject.stamp.timeline).or_default().unread;
            unread.push_back(*begun);
            if unread.len() >= BACKLOG {
                state.read();
            }
        }
    }

    /// Hands the operations that have finished to their sessions.
    #[inline]
    pub fn collect(&self) {
        if self.is_on() {
            self.state.lock().iter_mut().for_each(State::read);
        }
    }

    #[cold]
    pub(super) fn sample(&self, space: Space, live: usize, cached: usize) {
        if let Some(State { source, sessions, .. }) = &*self.state.lock() {
            let time = now();
            for session in sessions.iter() {
                session.add_sample(Sample { source: source.clone(), space, time, live, cached });
            }
        }
    }

    pub fn begin_range(&self, name: &str) -> Option<Arc<Range>> {
        let source = self.state.lock().as_ref()?.source.clone();
        Some(Arc::new(Range { source, name: name.to_owned(), start: now() }))
    }

    pub fn end_range(&self, range: &Arc<Range>) {
        let state = self.state.lock();
        let ours = state.iter().filter(|state| Arc::ptr_eq(&state.source, &range.source));
        ours.flat_map(|state| state.sessions.iter()).for_each(|one| one.add_range(range, now()));
    }
}

impl Drop for Timers {
    fn drop(&mut self) {
        if let Some(state) = self.state.get_mut()
            && state.process.check().is_ok()
        {
            let last = state.timelines.values().filter_map(|timeline| timeline.unread.back());
            last.for_each(|begun| begun.timers[1].wait_before_closing());
            state.read();
        }
    }
}

impl State {
    fn read(&mut self) {
        for timeline in self.timelines.values_mut().filter(|timeline| !timeline.unread.is_empty()) {
            while timeline.unread.front().is_some_and(|begun| begun.timers[1].has_run())
                && let Some(Begun { subject, ranges, sessions, mut timers }) =
                    timeline.unread.pop_front()
            {
                let Ok((start, end)) = self.origin.interval(&mut timers) else { continue };
                self.spare.push(timers);
                // A trace viewer attaches an arrow to whichever operation spans its time, so two operations must not
                // start together.
                let start = start.max(timeline.busy_until + 1);
                let end = end.max(start + 2);
                timeline.busy_until = end;
                let source = self.source.clone();
                let operation = Arc::new(Operation { source, subject, ranges, start, end });
                sessions.iter().for_each(|session| session.add_operation(&operation));
            }
        }
    }
}
