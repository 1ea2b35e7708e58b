//! Events. Each holds the point at which it was last recorded.

use std::sync::Arc;

use super::error::require;
use super::graph::Action;
use super::schedule::{self, Operation};
use super::work::Work;
use super::{Error, Handle, Result, State, contexts, lock, new_handle};

/// Where an event was last recorded.
#[derive(Clone)]
pub(super) enum Point {
    /// Nowhere, so it counts as complete.
    Never,
    /// At this marker.
    Marker(Arc<Operation>),
    /// In this capture, after these nodes.
    Captured(Handle, Vec<Handle>),
}

pub(super) struct Event {
    pub device: usize,
    /// The context that owns it.
    pub context: Handle,
    is_timed: bool,
    pub point: Point,
}

impl State {
    /// Makes an event on the current device.
    pub fn create_event(&mut self, is_timed: bool) -> Result<Handle> {
        let (handle, device) = (new_handle(), self.usable_device()?);
        let context = contexts::owner_on(device);
        self.events.insert(handle, Event { device, context, is_timed, point: Point::Never });
        Ok(handle)
    }

    /// Waits that were issued for it are not affected.
    pub fn destroy_event(&mut self, handle: Handle) -> Result {
        self.events.remove(&handle).map(drop).ok_or(Error::InvalidResourceHandle)
    }

    pub(super) fn event(&mut self, handle: Handle) -> Result<&mut Event> {
        self.events.get_mut(&handle).ok_or(Error::InvalidResourceHandle)
    }

    /// Records an event. In a capture, an external one becomes a node that records it at each launch.
    pub fn record(&mut self, event: Handle, stream: Handle, is_external: bool) -> Result {
        let stream = self.resolve(stream)?;
        let context = self.owner(self.streams[&stream].context);
        require(self.event(event)?.context == context, Error::InvalidResourceHandle)?;
        self.event(event)?.point = match (self.is_capturing(stream)?, is_external) {
            (true, true) => return self.capture(stream, Action::Record(event)),
            (true, false) => self.captured_point(stream)?,
            (false, true) => return Err(Error::IllegalState),
            (false, false) => Point::Marker(self.append(stream, Work::Marker, &[])),
        };
        Ok(())
    }

    /// Makes a stream's later work wait for the point that an event holds now.
    pub fn wait_for_event(&mut self, stream: Handle, event: Handle, is_external: bool) -> Result {
        let stream = self.resolve(stream)?;
        let point = self.event(event)?.point.clone();
        match (point, self.is_capturing(stream)?) {
            (_, true) if is_external => self.capture(stream, Action::Wait(event)),
            _ if is_external => Err(Error::IllegalState),
            (Point::Never, _) => Ok(()),
            (Point::Captured(capture, nodes), _) => self.join_capture(stream, capture, nodes),
            (Point::Marker(_), true) => self.spoil_stream(stream, Error::StreamCaptureIsolation),
            (Point::Marker(marker), false) => {
                self.append(stream, Work::Marker, &[marker]);
                Ok(())
            }
        }
    }

    /// The marker of an event that the host wants to wait for or to ask about, if it has one.
    fn marker(&mut self, event: Handle) -> Result<Option<Arc<Operation>>> {
        match self.event(event)?.point.clone() {
            Point::Never => Ok(None),
            Point::Marker(marker) => Ok(Some(marker)),
            Point::Captured(capture, _) => self.spoil(capture, Error::CapturedEvent),
        }
    }

    /// Fails with [`Error::NotReady`] until the event has been reached.
    pub fn query_event(&mut self, event: Handle) -> Result {
        let (marker, device) = (self.marker(event)?, self.event(event)?.device);
        self.poll(marker.as_slice(), device)
    }

    /// The milliseconds from one event to another, which are negative if the second came first.
    pub fn elapsed(&mut self, events: [Handle; 2]) -> Result<f32> {
        let mut markers = Vec::new();
        for event in events {
            let marker = self.marker(event)?.filter(|_| self.events[&event].is_timed);
            markers.push(marker.ok_or(Error::InvalidResourceHandle)?);
        }
        require(markers[0].device == markers[1].device, Error::InvalidResourceHandle)?;
        self.poll(&markers, markers[0].device)?;
        let (start, end) = markers[0].ended().zip(markers[1].ended()).ok_or(Error::NotReady)?;
        Ok(1e3 * ((end - start).as_secs_f32() - (start - end).as_secs_f32()))
    }
}

/// Waits until an event has been reached.
pub fn synchronize(event: Handle) -> Result {
    let mut state = lock()?;
    let (marker, device) = (state.marker(event)?, state.event(event)?.device);
    schedule::wait(&mut state, marker.as_slice());
    state.surface_fault(device)
}
