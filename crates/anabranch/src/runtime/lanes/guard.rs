//! Issuing one operation on a lane: its number, the waits before it, and the event after it.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use smallvec::SmallVec;

use super::progress::Stage;
use super::{Answer, Lane, Lanes, Offer, RecordedEvent};
use crate::base::error::{Cause, Outcome};
use crate::base::sync::{AtomicU64, MutexGuard};
use crate::order::{Clock, Rule, Stamp, Stamps};

/// What belongs to the thread that is issuing on a lane.
#[derive(Default)]
pub(super) struct State {
    clock: Clock,
    /// Whether the lane has ever had work.
    active: bool,
    /// The operations on other lanes that the current one has yet to wait for.
    needs: Stamps,
    /// An event that can be recorded again.
    spare_event: Option<Arc<RecordedEvent>>,
}

/// The exclusive right to issue a lane's next operation.
///
/// Once its [`stamp`](Self::stamp) has been put into a history, others may wait for it, so the holder
/// must go on to call [`enqueue_waits`](Self::enqueue_waits), and then [`finish`](Self::finish) unless
/// the batch takes the operation.
pub(in crate::runtime) struct SubmitGuard<'a> {
    lanes: &'a Lanes,
    lane: &'a Lane,
    state: MutexGuard<'a, State>,
    stamp: Stamp,
}

impl Lanes {
    #[inline(always)]
    pub fn lock<'a>(&'a self, lane: &'a Lane) -> Outcome<SubmitGuard<'a>> {
        let mut state = lane.state.lock();
        if !state.active {
            state.active = true;
            self.activate()?;
        }
        if lane.progress.is_awaited.load(Ordering::Relaxed) {
            lane.progress.is_awaited.store(false, Ordering::Relaxed);
            let last = lane.enqueued();
            if lane.finished() < last {
                lane.event_after(last)?;
            }
        }
        let last = lane.latest();
        Ok(SubmitGuard {
            lanes: self,
            lane,
            state,
            stamp: Stamp { number: last.number + 1, ..last },
        })
    }

    /// Counts a lane that has its first work. When the second lane starts, the first gets an event
    /// at once, before more is queued behind the operations that it has issued without any.
    #[cold]
    fn activate(&self) -> Outcome {
        if self.active.fetch_add(1, Ordering::Relaxed) == 1 {
            for last in self.latest().iter().filter(|last| !self.is_finished(**last)) {
                self.lane(last.lane).request_event()?;
            }
        }
        Ok(())
    }
}

impl Lane {
    /// Whether work issued here from now on comes after `stamp`. May say no while the lane is in use.
    pub(in crate::runtime) fn has_waited_for(&self, stamp: Stamp) -> bool {
        stamp.lane == self.index
            || self.state.try_lock().is_some_and(|state| state.clock.covers(stamp))
    }

    /// Frees the clock and the spare event of a lane whose work has finished, unless it is in use.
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
        stamp.lane != self.stamp.lane
            && !self.state.clock.covers(stamp)
            && !self.lanes.is_finished(stamp)
    }

    /// Enqueues the fewest waits that put the lane after all that it must follow, and reports the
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
            if let Some(recorded) = self.lanes.event_after(need)? {
                events.push((need, recorded));
            }
        }
        events.sort_unstable_by_key(|(_, recorded)| std::cmp::Reverse(recorded.clock.depth()));
        for (need, recorded) in &events {
            if !clock.covers(*need) {
                self.lane.queue.wait((**recorded).as_ref())?;
                add(&self.lane.counts.waits, 1);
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
        if self.lanes.wait_for_work(&self.state.needs).is_err() {
            self.lanes.backend.fault().set(cause.clone());
        }
        cause
    }

    /// Sends what the lane is holding, because something comes next that cannot join a run.
    #[inline(always)]
    pub fn end_run(&mut self) {
        let is_holding = || self.lane.enqueued() + 1 < self.stamp.number;
        if (self.lane.batches() || is_holding()) && Rule::Flush.holds() {
            self.lanes.batcher(self.lane).end_run();
        }
    }

    /// Offers the operation to the lane's batch, once its waits have been enqueued.
    ///
    /// # Safety
    /// The queue contract.
    #[inline]
    pub unsafe fn offer(&mut self, offer: Offer) -> Answer {
        // SAFETY: the caller's promise.
        unsafe { self.lanes.batcher(self.lane).offer(offer, self.stamp.number, &self.state.clock) }
    }

    /// Keeps an operation that the device has refused from ever being held, so that its error stays at its call.
    #[cold]
    pub fn abandon_run(&mut self) {
        self.lanes.batcher(self.lane).abandon_run();
    }

    /// Makes sure that an event follows the lane's earlier work, which has all been enqueued. One that
    /// was recorded on demand would come behind this operation, and so wait for as long as that blocks.
    #[inline(never)]
    pub fn record_event_before(&mut self) -> Outcome {
        self.lane.event_after(self.stamp.number - 1).map(drop)
    }

    /// Has the next operation record an event before it, unless this one is known to have finished by then.
    pub fn expect_host_to_wait(&mut self) {
        self.lane.progress.is_awaited.store(true, Ordering::Relaxed);
    }

    /// Lets others wait for the operation, which has been enqueued.
    #[inline(always)]
    pub fn finish(mut self, touches_host: bool) -> Outcome {
        let State { clock, spare_event, .. } = &mut *self.state;
        let stage = Stage::Enqueued { clock, spare_event, touches_host };
        self.lanes.publish(self.lane, self.stamp.number, stage)
    }
}

/// Adds to a counter that only the holder of some lock changes, without a locked instruction.
#[inline]
pub(super) fn add(counter: &AtomicU64, count: u64) {
    counter.store(counter.load(Ordering::Relaxed) + count, Ordering::Relaxed);
}
