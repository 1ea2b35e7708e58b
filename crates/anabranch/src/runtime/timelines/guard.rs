//! Issuing one operation on a timeline: its number, the waits before it, and the event after it.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use smallvec::SmallVec;

use super::progress::Stage;
use super::{Answer, Offer, RecordedEvent, Timeline, Timelines};
use crate::base::error::{Cause, Outcome};
use crate::base::sync::{AtomicU64, MutexGuard};
use crate::order::{Clock, Rule, Stamp, Stamps};

/// What belongs to the thread that is issuing on a timeline.
#[derive(Default)]
pub(super) struct State {
    clock: Clock,
    /// Whether the timeline has ever had work.
    active: bool,
    /// The operations on other timelines that the current one has yet to wait for.
    needs: Stamps,
    /// An event that can be recorded again.
    spare_event: Option<Arc<RecordedEvent>>,
}

/// The exclusive right to issue a timeline's next operation.
///
/// Once its [`stamp`](Self::stamp) has been put into a history, others may wait for it, so the holder
/// must go on to call [`enqueue_waits`](Self::enqueue_waits), and then [`finish`](Self::finish) unless
/// the batch takes the operation.
pub(in crate::runtime) struct SubmitGuard<'a> {
    timelines: &'a Timelines,
    timeline: &'a Timeline,
    state: MutexGuard<'a, State>,
    stamp: Stamp,
}

impl Timelines {
    #[inline(always)]
    pub fn lock<'a>(&'a self, timeline: &'a Timeline) -> Outcome<SubmitGuard<'a>> {
        let mut state = timeline.state.lock();
        if !state.active {
            state.active = true;
            self.activate()?;
        }
        if timeline.progress.is_awaited.load(Ordering::Relaxed) {
            timeline.progress.is_awaited.store(false, Ordering::Relaxed);
            let last = timeline.enqueued();
            if timeline.finished() < last {
                timeline.event_after(last)?;
            }
        }
        let last = timeline.latest();
        Ok(SubmitGuard {
            timelines: self,
            timeline,
            state,
            stamp: Stamp { number: last.number + 1, ..last },
        })
    }

    /// Counts a timeline that has its first work. When the second timeline starts, the first gets an event
    /// at once, before more is queued behind the operations that it has issued without any.
    #[cold]
    fn activate(&self) -> Outcome {
        if self.active.fetch_add(1, Ordering::Relaxed) == 1 {
            for last in self.latest().iter().filter(|last| !self.is_finished(**last)) {
                self.timeline(last.timeline).request_event()?;
            }
        }
        Ok(())
    }
}

impl Timeline {
    /// Whether work issued here from now on comes after `stamp`. May say no while the timeline is in use.
    pub(in crate::runtime) fn has_waited_for(&self, stamp: Stamp) -> bool {
        stamp.timeline == self.index
            || self.state.try_lock().is_some_and(|state| state.clock.covers(stamp))
    }

    /// Frees the clock and the spare event of a timeline whose work has finished, unless it is in use.
    pub(super) fn forget_waits(&self) {
        if let Some(mut state) = self.state.try_lock() {
            *state = State { active: state.active, ..State::default() };
        }
    }
}

impl SubmitGuard<'_> {
    /// The stamp of the operation that is being issued.
    #[inline(always)]
    pub fn stamp(&self) -> Stamp {
        self.stamp
    }

    /// Notes that the operation must come after `stamp`.
    #[inline(always)]
    pub fn follow(&mut self, stamp: Stamp) {
        if self.would_wait_for(stamp) {
            self.state.needs.insert(stamp);
        }
    }

    /// Whether coming after `stamp` takes a wait.
    #[inline(always)]
    pub fn would_wait_for(&self, stamp: Stamp) -> bool {
        stamp.timeline != self.stamp.timeline
            && !self.state.clock.covers(stamp)
            && !self.timelines.is_finished(stamp)
    }

    /// Enqueues the fewest waits that put the timeline after all that it must follow, and reports the
    /// operation that each is for.
    #[inline(always)]
    pub fn enqueue_waits(&mut self, waited_for: &mut dyn FnMut(Stamp)) -> Outcome {
        if self.state.needs.is_empty() {
            return Ok(());
        }
        self.end_run();
        let outcome = self.wait_for_needs(waited_for).map_err(|cause| self.wait_on_host(cause));
        self.state.needs.clear();
        outcome
    }

    #[inline(never)]
    fn wait_for_needs(&mut self, waited_for: &mut dyn FnMut(Stamp)) -> Outcome {
        let State { clock, needs, .. } = &mut *self.state;
        let mut events = SmallVec::<[_; 8]>::new();
        for &need in needs.iter() {
            if let Some(recorded) = self.timelines.event_after(need)? {
                events.push((need, recorded));
            }
        }
        events.sort_unstable_by_key(|(_, recorded)| std::cmp::Reverse(recorded.clock.depth()));
        for (need, recorded) in &events {
            if !clock.covers(*need) {
                self.timeline.queue.wait((**recorded).as_ref())?;
                add(&self.timeline.counts.waits, 1);
                clock.follow(Stamp { number: recorded.number, ..*need }, &recorded.clock);
                waited_for(*need);
            }
        }
        Ok(())
    }

    /// The histories already say that this operation comes after its needs, and later ones rely on
    /// that. So if the device cannot be made to wait for them the host does, or else the device fails.
    #[cold]
    fn wait_on_host(&self, cause: Cause) -> Cause {
        if self.timelines.wait_for_work(&self.state.needs).is_err() {
            self.timelines.backend.fault().set(cause.clone());
        }
        cause
    }

    /// Sends what the timeline is holding, because something comes next that cannot join a run.
    #[inline(always)]
    pub fn end_run(&mut self) {
        let is_holding = || self.timeline.enqueued() + 1 < self.stamp.number;
        if (self.timeline.batches() || is_holding()) && Rule::Flush.holds() {
            self.timelines.batcher(self.timeline).end_run();
        }
    }

    /// Offers the operation to the timeline's batch, once its waits have been enqueued.
    ///
    /// # Safety
    /// The queue contract.
    #[inline]
    pub unsafe fn offer(&mut self, offer: Offer) -> Answer {
        // SAFETY: the caller's promise.
        unsafe {
            self.timelines.batcher(self.timeline).offer(offer, self.stamp.number, &self.state.clock)
        }
    }

    /// Keeps an operation that the device has refused from ever being held, so that its error stays at its call.
    #[cold]
    pub fn abandon_run(&mut self) {
        self.timelines.batcher(self.timeline).abandon_run();
    }

    /// Makes sure that an event follows the timeline's earlier work, which has all been enqueued. One that
    /// was recorded on demand would come behind this operation, and so wait for as long as that blocks.
    #[inline(never)]
    pub fn record_event_before(&mut self) -> Outcome {
        self.timeline.event_after(self.stamp.number - 1).map(drop)
    }

    /// Notes that the host is about to wait for this operation. The next one then records an event before itself, so
    /// that the wait does not last through it.
    pub fn expect_host_to_wait(&mut self) {
        self.timeline.progress.is_awaited.store(true, Ordering::Relaxed);
    }

    /// Lets others wait for the operation, which has been enqueued.
    #[inline(always)]
    pub fn finish(mut self, touches_host: bool) -> Outcome {
        let State { clock, spare_event, .. } = &mut *self.state;
        let stage = Stage::Enqueued { clock, spare_event, touches_host };
        self.timelines.publish(self.timeline, self.stamp.number, stage)
    }
}

/// Adds to a counter that only the holder of some lock changes, without a locked instruction.
#[inline]
pub(super) fn add(counter: &AtomicU64, count: u64) {
    counter.store(counter.load(Ordering::Relaxed) + count, Ordering::Relaxed);
}
