//! The events that a timeline has recorded, which are reused once their operations have finished.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::Timeline;
use crate::backend::Event;
use crate::base::error::Outcome;
use crate::order::Clock;

/// The device is asked how far it has come each time this many more events are outstanding.
const BATCH: usize = 128;

/// An event that comes after one of a timeline's operations. It is not recorded again while it is shared.
pub(crate) struct RecordedEvent {
    pub(super) number: u64,
    /// What the timeline had waited for by then, as far as that is known.
    pub(super) clock: Clock,
    event: Event,
}

impl AsRef<Event> for RecordedEvent {
    #[inline]
    fn as_ref(&self) -> &Event {
        &self.event
    }
}

/// In the order of their operations.
pub(super) type Ring = VecDeque<Arc<RecordedEvent>>;

impl Timeline {
    /// The earliest event that has been recorded at or after operation `number`.
    #[inline]
    pub(super) fn recorded_event(&self, number: u64) -> Option<Arc<RecordedEvent>> {
        let ring = self.events.lock();
        match ring.back() {
            Some(latest) if latest.number == number => Some(latest.clone()),
            _ => ring.get(ring.partition_point(|recorded| recorded.number < number)).cloned(),
        }
    }

    /// An event that comes after operation `number`, or `None` if that is known to have finished.
    /// The operation has been enqueued. If it has no event yet, one is recorded after all that have.
    #[inline]
    pub(super) fn event_after(&self, number: u64) -> Outcome<Option<Arc<RecordedEvent>>> {
        loop {
            // Looked up first: an event leaves the ring only after its operation has finished.
            let recorded = self.recorded_event(number);
            if self.finished() >= number {
                return Ok(None);
            }
            if recorded.is_some() {
                return Ok(recorded);
            }
            // Only the thread that is issuing can read the clock. An empty one at worst costs a needless wait.
            self.record_event(self.enqueued(), &Clock::default(), &mut None)?;
        }
    }

    /// Records an event after operation `number`, which has been put on the queue. It uses `spare` if
    /// it can, and leaves an old event there for the next time.
    ///
    /// Creating, recording and destroying an event may all block, so none is done under the ring's lock.
    #[inline]
    pub(super) fn record_event(
        &self,
        number: u64,
        clock: &Clock,
        spare: &mut Option<Arc<RecordedEvent>>,
    ) -> Outcome {
        let recorded = loop {
            if let Some(mut recorded) = spare.take()
                && let Some(unshared) = Arc::get_mut(&mut recorded)
            {
                self.queue.record(&unshared.event)?;
                unshared.number = number;
                unshared.clock.assign(clock);
                break recorded;
            }
            *spare = Some(self.another_event()?);
        };
        let mut ring = self.events.lock();
        super::guard::add(&self.counts.event_records, 1);
        if ring.len() % BATCH == BATCH - 1 {
            self.poll_middle_event(&ring);
        }
        // Another thread has recorded an event meanwhile, which serves for this operation too. Ours was recorded
        // later, perhaps behind an operation that blocks, so it is kept as the spare.
        if ring.back().is_some_and(|latest| latest.number >= number) {
            *spare = Some(recorded);
            return Ok(());
        }
        if ring.front().is_some_and(|oldest| oldest.number <= self.finished()) {
            *spare = ring.pop_front();
        }
        ring.push_back(recorded);
        Ok(())
    }

    /// An old event if there is one, since the driver makes none while a thread is blocked on a full queue.
    #[cold]
    fn another_event(&self) -> Outcome<Arc<RecordedEvent>> {
        let mut ring = self.events.lock();
        if ring.front().is_some_and(|oldest| oldest.number <= self.finished())
            && let Some(oldest) = ring.pop_front()
        {
            return Ok(oldest);
        }
        drop(ring);
        Ok(Arc::new(RecordedEvent {
            number: 0,
            clock: Clock::default(),
            event: self.queue.event()?,
        }))
    }

    /// If no event can be reused, finds out whether half of them can.
    #[inline]
    fn poll_middle_event(&self, ring: &Ring) {
        let middle = &ring[ring.len() / 2];
        if ring[0].number > self.finished() && middle.event.is_done() == Ok(true) {
            self.set_finished(middle.number);
        }
    }

    /// Finds the last event that has happened. One that cannot be queried counts as pending, and the
    /// next wait reports why.
    pub(super) fn poll_events(&self) {
        let (ring, finished) = (self.events.lock(), self.finished());
        let done = ring.partition_point(|recorded| {
            recorded.number <= finished || recorded.event.is_done() == Ok(true)
        });
        if let Some(last) = done.checked_sub(1) {
            self.set_finished(ring[last].number);
        }
    }

    /// Destroys the events of a timeline if all their work has finished.
    pub(super) fn drop_events(&self) {
        let mut ring = self.events.lock();
        let is_idle = ring.back().is_none_or(|latest| latest.number <= self.finished());
        let events = is_idle.then(|| std::mem::take(&mut *ring));
        drop((ring, events));
    }

    /// Has an event recorded after the last enqueued operation, without ever blocking behind a thread
    /// that is issuing here. If there is such a thread, it records the event when it is done.
    pub(super) fn request_event(&self) -> Outcome {
        let Some(_alone) = self.try_alone() else {
            self.progress.event_wanted.store(true, Ordering::Relaxed);
            return Ok(());
        };
        self.event_after(self.enqueued()).map(drop)
    }
}
