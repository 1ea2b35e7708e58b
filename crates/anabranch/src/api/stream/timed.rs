//! Events that measure the device's time.

use std::fmt;
use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

use super::{Event, Stream};
use crate::base::error::{Call, Result};
use crate::runtime::TimedEventCore;

/// An [`Event`] that also notes when the device came to it. It may outlive its stream.
#[derive(Clone)]
pub struct TimedEvent {
    event: Event,
    core: Arc<TimedEventCore>,
}

impl Stream {
    /// A timed event after all the work issued so far on this stream. It cannot be captured.
    ///
    /// It needs no profiler, and [automatic graphs](Self::set_auto_graphs) still replay the work on
    /// either side of it.
    #[track_caller]
    pub fn record_timed_event(&self) -> Result<TimedEvent> {
        self.enter_uncaptured("record_timed_event", |call| {
            let core = Arc::new(self.core.record_timed_event(call)?);
            Ok(TimedEvent { event: Event::after(self.device(), core.stamp), core })
        })
    }
}

impl TimedEvent {
    /// The device's time from `start` to this event, or zero if `start` happened later. It blocks
    /// until both have happened. They may be on any streams of one device.
    #[track_caller]
    pub fn duration_since(&self, start: &Self) -> Result<Duration> {
        Call::run("TimedEvent::duration_since", |_| self.core.since(&start.core))
    }
}

impl Deref for TimedEvent {
    type Target = Event;

    fn deref(&self) -> &Event {
        &self.event
    }
}

impl fmt::Debug for TimedEvent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Timed{:?}", self.event)
    }
}
