//! How the host waits for timelines, and learns how far they have come.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::{Kind, RecordedEvent, Timeline, Timelines};
use crate::base::error::Outcome;
use crate::base::sync::before_waiting;
use crate::order::Stamp;

/// What can tell the host that an operation has finished.
enum Witness {
    /// Nothing is needed: the host knows already.
    Known,
    /// Nothing is queued behind the operation, so the queue itself tells, and no event is spent.
    Queue,
    Event(Arc<RecordedEvent>),
}

impl Timelines {
    /// Blocks until the operations have finished.
    pub fn wait(&self, stamps: &[Stamp]) -> Outcome {
        self.check_caller()?;
        self.wait_for_work(stamps)
    }

    /// Like [`wait`](Self::wait), for a caller that has been checked.
    pub(super) fn wait_for_work(&self, stamps: &[Stamp]) -> Outcome {
        before_waiting();
        // All are sent before any is waited for.
        stamps.iter().for_each(|&stamp| self.demand(stamp));
        for &Stamp { timeline, number } in stamps.iter().filter(|stamp| !self.is_finished(**stamp))
        {
            self.backend.check_may_wait()?;
            let timeline = self.timeline(timeline);
            let mut witness = timeline.witness(number)?;
            if matches!(witness, Witness::Queue) {
                timeline.progress.is_awaited.store(true, Ordering::Relaxed);
                // Another thread may have put a blocking operation on the queue, which does not count as enqueued
                // yet. It records an event first, so such an event means that ours is no longer the last.
                let is_last =
                    || timeline.enqueued() == number && timeline.recorded_event(number).is_none();
                if !timeline.queue.wait_briefly(is_last)? {
                    witness = timeline.event_after(number)?.map_or(Witness::Known, Witness::Event);
                }
            }
            match &witness {
                Witness::Known => continue,
                Witness::Queue => {}
                Witness::Event(recorded) => (**recorded).as_ref().synchronize()?,
            }
            timeline.counts.host_waits.fetch_add(1, Ordering::Relaxed);
            self.learn(timeline, number, &witness);
        }
        self.timers.collect();
        self.check_fault()
    }

    /// Blocks until the CPU's host functions have run. The notifier keeps those of a GPU, and waits for them.
    pub fn wait_for_host_functions(&self) {
        self.all.iter().for_each(|(_, timeline)| timeline.queue.wait_for_host_functions());
    }

    /// Whether the operations have finished. Asks the device if need be, but does not block.
    pub fn poll(&self, stamps: &[Stamp]) -> Outcome<bool> {
        self.check_caller()?;
        let mut done = true;
        stamps.iter().for_each(|&stamp| done &= self.try_demand(stamp));
        for &stamp in stamps {
            done = done && (self.is_finished(stamp) || self.poll_device(stamp)?);
        }
        self.timers.collect();
        self.check_fault().map(|()| done)
    }

    fn poll_device(&self, Stamp { timeline, number }: Stamp) -> Outcome<bool> {
        let timeline = self.timeline(timeline);
        // Without an event the queue is needed, on which a thread that is issuing may be blocked.
        let (witness, _alone) = match timeline.recorded_event(number) {
            Some(recorded) => (Witness::Event(recorded), None),
            None => match timeline.try_alone() {
                Some(alone) => (timeline.witness(number)?, Some(alone)),
                None => return timeline.request_event().map(|()| false),
            },
        };
        let done = match &witness {
            Witness::Known => true,
            Witness::Queue => timeline.queue.is_idle()?,
            Witness::Event(recorded) => (**recorded).as_ref().is_done()?,
        };
        if done {
            self.learn(timeline, number, &witness);
        }
        Ok(done)
    }

    /// Finds out how far a timeline has come. It records nothing, and does not block.
    pub fn refresh(&self, timeline: u32) -> Outcome {
        let timeline = self.timeline(timeline);
        let last = timeline.enqueued();
        if timeline.finished() >= last {
            return Ok(());
        }
        if timeline.kind != Kind::Borrowed
            && let Some(_alone) = timeline.try_alone()
            && timeline.queue.is_idle()?
        {
            timeline.set_finished(last);
        } else {
            timeline.poll_events();
        }
        Ok(())
    }

    /// Notes that operation `number` has finished, and so has all that its witness comes after.
    fn learn(&self, timeline: &Timeline, number: u64, witness: &Witness) {
        if let Witness::Event(recorded) = witness {
            for stamp in recorded.clock.stamps() {
                self.timeline(stamp.timeline).set_finished(stamp.number);
            }
            timeline.set_finished(recorded.number);
        }
        timeline.set_finished(number);
    }

    /// An event after the operation, or `None` if that is known to have finished.
    #[inline]
    pub fn event_after(&self, stamp: Stamp) -> Outcome<Option<Arc<RecordedEvent>>> {
        self.demand(stamp);
        self.timeline(stamp.timeline).event_after(stamp.number)
    }
}

impl Timeline {
    /// Operation `number` must have been enqueued.
    fn witness(&self, number: u64) -> Outcome<Witness> {
        if self.kind != Kind::Borrowed && self.recorded_event(number).is_none() {
            let latest = self.enqueued();
            if latest == number {
                return Ok(Witness::Queue);
            }
            if self.queue.is_idle()? {
                self.set_finished(latest);
            } else {
                self.progress.host_overlaps.store(true, Ordering::Relaxed);
            }
        }
        Ok(self.event_after(number)?.map_or(Witness::Known, Witness::Event))
    }
}

/// The device's memory is freed next, so borrowed timelines must finish. Each of the other queues
/// finishes its own work when it is dropped.
impl Drop for Timelines {
    fn drop(&mut self) {
        for (_, timeline) in self.all.iter().filter(|(_, timeline)| timeline.kind == Kind::Borrowed)
        {
            if self.process.check().is_ok()
                && let Ok(Some(recorded)) = timeline.event_after(timeline.latest().number)
            {
                let _ = (*recorded).as_ref().synchronize();
            }
        }
    }
}
