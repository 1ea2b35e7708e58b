//! Automatic graphs: a timeline holds back the operations of a run that it has seen before, and replays
//! them as one [`Chain`](crate::backend::Chain).
//!
//! A held operation has been stamped and counts as issued, but it has not been enqueued. It is *sent*
//! when its run ends, when the timeline gets something that cannot join the run, when anyone
//! [demands](Timelines::demand) it, or when the [`Flusher`] finds that it has waited long enough.

mod chains;
mod cuts;
mod flusher;
mod pace;
mod runs;

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Instant;

pub(super) use chains::Chains;
pub(in crate::runtime) use flusher::Flusher;

use super::guard::add;
use super::progress::Stage;
use super::{RecordedEvent, Timeline, Timelines};
use crate::backend::{Operation, Step, Unmarked};
use crate::base::sync::{MutexGuard, poll_until};
use crate::order::{Clock, Stamp};

/// With up to this many unfinished operations, sending more cannot block. A GPU's queue takes about a thousand
/// kernels, and an operation may have a few.
const SAFE_BACKLOG: u64 = 192;

#[derive(Default)]
pub(super) struct Batch {
    runs: runs::Runs,
    credit: chains::Credit,
    /// The number of the current run's first operation.
    first: u64,
    /// Whether all of the current run's operations so far are held.
    is_holding: bool,
    held: Vec<Step>,
    /// When the timeline last began to hold a run, while the flusher is watching it.
    since: Option<Instant>,
    /// What the timeline had waited for when it began to hold the run. Waits come only before the first operation of a
    /// run.
    clock: Clock,
    spare_event: Option<Arc<RecordedEvent>>,
}

/// An operation that may join a run.
pub(in crate::runtime) struct Offer<'a> {
    pub operation: &'a Operation,
    pub pattern: u64,
    pub addresses: &'a [usize],
    pub unmarked: &'a [Unmarked],
    /// The size of its operands, if other timelines may come to wait for it.
    pub bytes: usize,
    /// `None` if it must be enqueued at once.
    pub flusher: Option<&'a Flusher>,
}

/// What became of an [`Offer`].
#[derive(Clone, Copy, PartialEq)]
pub(in crate::runtime) enum Answer {
    Held,
    /// The caller must enqueue it. If it belongs to a run that repeats, this has the number of that
    /// run's first operation.
    Declined(Option<u64>),
}

/// A timeline's batch, locked.
pub(super) struct Batcher<'a> {
    timelines: &'a Timelines,
    timeline: &'a Timeline,
    batch: MutexGuard<'a, Batch>,
}

impl Timelines {
    pub(super) fn batcher<'a>(&'a self, timeline: &'a Timeline) -> Batcher<'a> {
        Batcher { timelines: self, timeline, batch: timeline.batch.lock() }
    }

    /// `None` while another thread has the batch, and may be blocked in sending it.
    fn try_batcher<'a>(&'a self, timeline: &'a Timeline) -> Option<Batcher<'a>> {
        Some(Batcher { timelines: self, timeline, batch: timeline.batch.try_lock()? })
    }

    /// Returns once the operation has been enqueued.
    ///
    /// A thread that has stamped an operation waits only for those that were stamped before, and one
    /// that is sending waits for no other. So no two threads wait for each other here.
    #[inline]
    pub(super) fn demand(&self, Stamp { timeline, number }: Stamp) {
        let timeline = self.timeline(timeline);
        if !timeline.note_demand(number) {
            poll_until(|| timeline.latest().number >= number);
            let mut batcher = self.batcher(timeline);
            if timeline.enqueued() < number {
                batcher.end_run();
            }
        }
    }

    /// Like [`demand`](Self::demand), but gives up rather than wait for another thread or a full queue.
    pub(super) fn try_demand(&self, Stamp { timeline, number }: Stamp) -> bool {
        let timeline = self.timeline(timeline);
        if !timeline.note_demand(number)
            && timeline.latest().number >= number
            && let Some(mut batcher) = self.try_batcher(timeline)
            && timeline.enqueued() < number
            && batcher.try_send()
        {
            batcher.end_run();
        }
        timeline.enqueued() >= number
    }
}

impl Timeline {
    /// Notes that someone is waiting for operation `number`, and says whether it has been enqueued. Its run ends
    /// there even if it has, so that a later pass which holds the operation ends at the same place. Two threads may
    /// store `demanded` at once, and the lower number may win. Then one run ends too late, and one pass is issued
    /// eagerly.
    #[inline]
    fn note_demand(&self, number: u64) -> bool {
        if self.progress.demanded.load(Ordering::Relaxed) < number {
            self.progress.demanded.store(number, Ordering::Relaxed);
        }
        if (self.finished() + 1..self.latest().number).contains(&number)
            && self.batches()
            && let Some(mut batch) = self.batch.try_lock()
        {
            batch.runs.cuts.add(number);
        }
        self.enqueued() >= number
    }

    /// Frees what a timeline whose work has finished has learnt, unless it is in use.
    pub(super) fn forget_runs(&self) {
        if let Some(mut batch) = self.batch.try_lock()
            && batch.held.is_empty()
        {
            *batch = Batch { since: batch.since, ..Batch::default() };
        }
    }
}

impl Batcher<'_> {
    /// Adds operation `number` to the current run. The timeline has enqueued its waits, and has this `clock`.
    ///
    /// # Safety
    /// The queue contract.
    #[inline]
    pub unsafe fn offer(&mut self, offer: Offer, number: u64, clock: &Clock) -> Answer {
        let (timelines, timeline) = (self.timelines, self.timeline);
        if self.batch.runs.is_complete()
            || timeline.progress.demanded.load(Ordering::Relaxed) >= self.batch.first
        {
            self.end_run();
        }
        let batch = &mut *self.batch;
        if batch.runs.is_empty() {
            if timeline.finished() + 1 == number {
                batch.runs.start_short();
            }
            batch.first = number;
            // A stalled queue may fill up, and would then block whichever thread came to send.
            batch.is_holding = batch.runs.pace.may_hold() && !timelines.backend.may_be_stalled();
        }
        let is_expected =
            batch.runs.push(number, offer.pattern, offer.bytes, offer.operation.is_library_call());
        let holds = is_expected
            && batch.is_holding
            && offer.flusher.is_some_and(|flusher| self.prepare_to_hold(flusher, clock));
        if !holds {
            self.send(None);
            return Answer::Declined(is_expected.then_some(self.batch.first));
        }
        let (operation, addresses) = (offer.operation.clone(), offer.addresses.into());
        self.batch.held.push(Step { operation, addresses, unmarked: offer.unmarked.into() });
        let _ = timelines.publish(timeline, number, Stage::Held);
        if self.batch.runs.is_complete() {
            self.end_run();
        }
        Answer::Held
    }

    /// Has the flusher watch the timeline, if this is the first operation to be held. Returns false if it cannot, since
    /// nothing would then send the run in time.
    #[inline]
    fn prepare_to_hold(&mut self, flusher: &Flusher, clock: &Clock) -> bool {
        let batch = &mut *self.batch;
        if batch.held.is_empty() {
            if batch.since.is_none() && !flusher.watch(self.timeline.index) {
                return false;
            }
            batch.runs.pace.note_holding(*batch.since.insert(Instant::now()));
            batch.clock.assign(clock);
        }
        true
    }

    /// Sends what is held. The next operation starts another run.
    pub fn end_run(&mut self) {
        if self.batch.runs.is_empty() {
            return;
        }
        if !self.batch.held.is_empty() {
            self.send(self.batch.runs.known());
        }
        if self.batch.runs.end() {
            // The run has been issued eagerly by now, so its libraries have registered their exit handlers.
            crate::base::exit::renew();
        }
    }

    /// Forgets the current run, of which nothing is held, because its last operation was refused.
    pub fn abandon_run(&mut self) {
        self.batch.runs.abandon();
    }

    /// Sends what has been held for too long. If a known run ends at this operation, so does the current one.
    /// Otherwise its remainder is issued eagerly.
    fn send_late(&mut self) {
        match (self.try_send(), self.batch.runs.known()) {
            (true, Some(_)) => self.end_run(),
            (true, None) => self.batch.runs.pace.note_cutting_short(),
            (false, _) => {}
        }
    }

    /// Sends what is held, for a thread that must not block. So it builds and patches nothing, and it
    /// refuses while the queue may be full, in which case the work could not start yet anyway.
    fn try_send(&mut self) -> bool {
        let (timeline, last) = (self.timeline, self.timeline.enqueued());
        let is_deep = || last.saturating_sub(timeline.finished()) > SAFE_BACKLOG;
        if is_deep() {
            timeline.poll_events();
        }
        if is_deep() && timeline.queue.is_idle() == Ok(false) {
            return false;
        }
        self.send(None);
        true
    }

    /// Enqueues what is held, as a chain if it is the whole of a known `run`. The rest of the current
    /// run is not held.
    fn send(&mut self, run: Option<u64>) {
        let (timelines, timeline, batch) = (self.timelines, self.timeline, &mut *self.batch);
        batch.is_holding = false;
        if batch.held.is_empty() {
            return;
        }
        let (backend, count) = (&timelines.backend, batch.held.len() as u64);
        let (at, (level, cost), mut launches) = (Instant::now(), batch.runs.level_and_cost(), 0);
        let prepared = run.and_then(|run| {
            timelines.chains.prepare(backend, (timeline.index, run), &batch.held, &mut batch.credit)
        });
        if prepared.as_ref().is_some_and(|prepared| prepared.patched.is_none()) {
            timelines.graph_building.add(at.elapsed());
        }
        let chain = prepared.as_ref().and_then(chains::Prepared::chain);
        // SAFETY: the promise made to `offer` holds until the steps have finished, since nobody can
        // learn that they have before they are enqueued.
        match unsafe { timeline.queue.enqueue_steps(&mut batch.held, chain) } {
            Ok(replayed) => {
                if let Some(prepared) = prepared.filter(|_| replayed) {
                    launches = cost;
                    add(&timeline.counts.replayed, count);
                    match prepared.patched {
                        Some(patched) => add(&timeline.counts.patched, patched as u64),
                        None => add(&timeline.counts.graphs_built, 1),
                    }
                }
            }
            // The calls that issued the steps have returned, so only the device can report this.
            Err(cause) => _ = backend.fault().set(cause),
        }
        let held_for = at - batch.since.unwrap_or(at);
        batch.runs.pace.note_sending(pace::Sent { at, held_for, launches, level });
        let Batch { clock, spare_event, .. } = batch;
        // An event that is missing is recorded when it is needed, and that reports the error.
        let stage = Stage::Enqueued { clock, spare_event, touches_host: false };
        let _ = timelines.publish(timeline, timeline.latest().number, stage);
    }
}
