//! Explicit ordering, for what reads and writes do not express.

use std::fmt;
use std::future::IntoFuture;
use std::sync::Arc;

use super::{Pending, Stream};
use crate::api::device::Device;
use crate::base::error::{Call, ErrorKind, Outcome, Result};
use crate::order::{Stamp, Stamps};
use crate::runtime::Recording;
use crate::transfer;

/// A point in a stream's work, which the host or another stream can wait for. It can be awaited.
///
/// Work on arrays needs no events: it is ordered by what it reads and writes.
///
/// An event of a capturing stream never happens. It serves only to make other streams
/// [forks](Device::capture) of that capture.
#[derive(Clone)]
pub struct Event {
    device: Device,
    point: Point,
}

#[derive(Clone)]
enum Point {
    After(Stamp),
    In(Arc<Recording>),
}

impl Event {
    pub(super) fn after(device: &Device, stamp: Stamp) -> Self {
        Self { device: device.clone(), point: Point::After(stamp) }
    }

    /// Blocks until the work before the event has finished.
    #[track_caller]
    pub fn wait(&self) -> Result<()> {
        Call::run("Event::wait", |_| self.device.core.wait(&[self.stamp()?]))
    }

    /// Whether the work before the event has finished.
    #[track_caller]
    pub fn is_done(&self) -> Result<bool> {
        Call::run("Event::is_done", |_| self.device.core.poll(&[self.stamp()?]))
    }

    fn stamp(&self) -> Outcome<Stamp> {
        match self.point {
            Point::After(stamp) => Ok(stamp),
            Point::In(_) => Err(ErrorKind::IllegalInCapture.into()),
        }
    }
}

impl IntoFuture for Event {
    type Output = Result<()>;
    type IntoFuture = Pending<()>;

    #[track_caller]
    fn into_future(self) -> Pending<()> {
        let stamp = self.stamp();
        let stamps = stamp.as_ref().map_or_else(|_| Stamps::default(), |&stamp| stamp.into());
        Pending::new(Call::new("Event::await"), &self.device, stamps, || stamp.map(drop))
    }
}

impl fmt::Debug for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.point {
            Point::After(stamp) => write!(f, "Event(after {stamp:?} on {})", self.device),
            Point::In(_) => write!(f, "Event(in a capture on {})", self.device),
        }
    }
}

impl Stream {
    /// An event after all the work issued so far on this stream.
    #[track_caller]
    pub fn record_event(&self) -> Result<Event> {
        self.enter("record_event", |call| {
            let point = match self.core.recording() {
                Some(recording) => Point::In(recording),
                None => Point::After(self.core.record_event(call)?),
            };
            Ok(Event { device: self.device().clone(), point })
        })
    }

    /// Makes later work on this stream wait for `event`, which may be another device's.
    ///
    /// If the event belongs to an open capture, this stream becomes a [fork](Device::capture) of it.
    /// A capturing stream can wait for no other event.
    #[track_caller]
    pub fn wait_event(&self, event: &Event) -> Result<()> {
        self.enter("wait_event", |call| match event.point {
            Point::In(ref recording) => self.core.fork_from(recording),
            Point::After(stamp) => {
                self.core.refuse_in_capture()?;
                transfer::wait_for(call, &self.core, &event.device.core, stamp)
            }
        })
    }

    /// Makes later work on this stream wait for all the work issued so far on `other`, which may be
    /// another device's.
    ///
    /// If `other` is capturing, this stream becomes a [fork](Device::capture) of its capture. A wait
    /// adds no edge to a graph, since reads and writes give them all.
    #[track_caller]
    pub fn wait_for(&self, other: &Stream) -> Result<()> {
        self.enter("wait_for", |call| {
            if let Some(recording) = other.core.recording() {
                return self.core.fork_from(&recording);
            }
            if self.core.is_capturing() && self.device() == other.device() {
                return self.core.check_join(call, &other.core);
            }
            self.core.refuse_in_capture().and_then(|()| self.join(call, other))
        })
    }

    /// Makes later work on this stream wait for the work so far on `other`, even in a capture.
    pub(super) fn join(&self, call: Call, other: &Stream) -> Outcome {
        if self == other {
            return Ok(());
        }
        transfer::wait_for(call, &self.core, other.core.device(), other.core.end(call)?)
    }
}
