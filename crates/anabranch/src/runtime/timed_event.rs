//! The timers that a program records itself. Each is an operation of its timeline that joins no run.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use super::{DeviceCore, StreamCore};
use crate::backend::{Operation, Queue, Shared, Timer};
use crate::base::error::{Call, Outcome};
use crate::base::sync::{Mutex, Rank};
use crate::order::Stamp;

/// How many timers of dropped events a device keeps.
const MOST_SPARE: usize = 256;

/// The timers of dropped events. Some may not have run yet.
pub(super) struct SpareTimers(Mutex<VecDeque<Shared<Timer>>>);

impl SpareTimers {
    pub fn new() -> Self {
        Self(Mutex::new(Rank::Leaf, VecDeque::new()))
    }

    /// The first timer if it has run, and otherwise a new one. The driver is called under no lock.
    fn take(&self, queue: &Queue) -> Outcome<Shared<Timer>> {
        let first = self.0.lock().pop_front();
        match first {
            Some(timer) if timer.has_run() => return Ok(timer),
            Some(pending) => self.0.lock().push_back(pending),
            None => {}
        }
        Timer::new(queue).map(Shared::new)
    }
}

/// A timer that has been recorded.
pub(crate) struct TimedEventCore {
    device: Arc<DeviceCore>,
    /// The timer has run once this operation has finished.
    pub stamp: Stamp,
    /// It is taken only by `drop`.
    timer: Option<Shared<Timer>>,
}

impl StreamCore {
    /// Records a timer after all the work so far on this stream.
    pub fn record_timed_event(&self, call: Call) -> Outcome<TimedEventCore> {
        let timer = self.device.spare_timers().take(&self.timeline.queue)?;
        self.submit_ordering(call, Operation::RecordTime(timer.clone()), &[])?;
        let stamp = self.timeline.latest();
        // With an event here, a wait for the timer does not last through later work.
        self.device.timelines().event_after(stamp)?;
        Ok(TimedEventCore { device: self.device.clone(), stamp, timer: Some(timer) })
    }
}

impl TimedEventCore {
    /// Waits for both timers, and gives the time between them.
    pub fn since(&self, start: &Self) -> Outcome<Duration> {
        self.device.check_owns("start event", &start.device)?;
        self.device.wait(&[start.stamp, self.stamp])?;
        let timers = self.timer.as_ref().zip(start.timer.as_ref());
        timers.map_or(Ok(Duration::ZERO), |(end, start)| end.since(start))
    }
}

/// Destroying a timer may block, and a host function must not do it, so that is left to another thread.
impl Drop for TimedEventCore {
    fn drop(&mut self) {
        let Some(timer) = self.timer.take() else { return };
        if !self.device.is_forked() {
            let mut spare = self.device.spare_timers().0.lock();
            if spare.len() < MOST_SPARE {
                return spare.push_back(timer);
            }
        }
        self.device.drop_after(self.stamp.into(), Box::new(timer));
    }
}
