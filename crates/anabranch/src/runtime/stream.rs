//! A handle to one timeline of a device.

use std::ffi::c_void;
use std::sync::Arc;

use super::recording::Membership;
use super::timelines::{Kind, Timeline};
use super::{Buffer, DeviceCore, Role, User};
use crate::backend::{Operation, RemoteEvent};
use crate::base::error::{Call, Outcome};
use crate::base::memory::Space;
use crate::base::sync::{Mutex, Rank};
use crate::order::Stamp;

#[derive(Clone)]
pub(crate) struct StreamCore {
    pub(super) device: Arc<DeviceCore>,
    pub(super) timeline: Arc<Timeline>,
    /// What the clones of one handle share. It gives the timeline up when the last of them is dropped,
    /// unless the timeline lives as long as its device.
    pub(super) lease: Arc<dyn Send + Sync>,
    pub(super) membership: Membership,
}

impl StreamCore {
    pub fn standard(device: &Arc<DeviceCore>, role: Role) -> Self {
        Self::on(device, device.standard_timeline(role).clone(), Arc::new(()))
    }

    pub fn numbered(device: &Arc<DeviceCore>, number: usize) -> Outcome<Self> {
        Ok(Self::on(device, device.numbered_timeline(number)?, Arc::new(())))
    }

    pub fn new(device: &Arc<DeviceCore>, urgent: bool) -> Outcome<Self> {
        let kind = if urgent { Kind::Urgent } else { Kind::Ordinary };
        Ok(Self::leased(device, device.acquire_timeline(kind, None, "")?))
    }

    /// A new stream of the same priority. The caller makes it wait for this one.
    pub fn auxiliary(&self) -> Outcome<Self> {
        let kind = if self.timeline.kind == Kind::Urgent { Kind::Urgent } else { Kind::Ordinary };
        let timeline = self.device.acquire_timeline(kind, Some(&self.timeline), "auxiliary")?;
        Ok(Self::leased(&self.device, timeline))
    }

    /// A stream that enqueues on another's. `owner` is dropped once the handles and their work are gone.
    ///
    /// # Safety
    /// `raw` is a stream until then.
    pub unsafe fn borrowed(
        device: &Arc<DeviceCore>,
        raw: *mut c_void,
        owner: Box<dyn Send>,
    ) -> Outcome<Self> {
        // SAFETY: the caller's promise. The lease records the last event before the owner goes.
        let timeline = unsafe { device.timelines().borrow(raw)? };
        let owner = Mutex::new(Rank::Leaf, owner);
        let lease = BorrowedLease { device: device.clone(), timeline: timeline.clone(), owner };
        Ok(Self::on(device, timeline, Arc::new(lease)))
    }

    fn leased(device: &Arc<DeviceCore>, timeline: Arc<Timeline>) -> Self {
        let lease = Lease { device: device.clone(), timeline: timeline.clone() };
        Self::on(device, timeline, Arc::new(lease))
    }

    fn on(device: &Arc<DeviceCore>, timeline: Arc<Timeline>, lease: Arc<dyn Send + Sync>) -> Self {
        Self { device: device.clone(), timeline, lease, membership: Membership::IfForked }
    }

    /// Whether the two handles are clones of one. Equal handles to a standard stream need not be.
    pub(super) fn is_clone_of(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.lease, &other.lease)
    }

    #[inline]
    pub fn device(&self) -> &Arc<DeviceCore> {
        &self.device
    }

    /// The stream's number among those of its device.
    pub fn index(&self) -> u32 {
        self.timeline.index
    }

    /// Whether other code made the stream, and works on it too.
    pub fn is_borrowed(&self) -> bool {
        self.timeline.kind == Kind::Borrowed
    }

    pub fn set_name(&self, name: &str) {
        if !self.device.is_forked() {
            self.timeline.set_name(name);
        }
    }

    pub fn set_batches(&self, on: bool) {
        self.timeline.set_batches(on);
    }

    /// Tells a pool that this stream will be the first to use a block.
    #[inline]
    pub fn user(&self) -> User<'_> {
        User::Stream(&self.timeline)
    }

    /// Device memory that this stream can use soonest. In a capture the buffer gets its memory later,
    /// once it is known whether it is one of the graph's temporaries.
    #[inline]
    pub fn allocate(&self, call: Call, bytes: usize) -> Outcome<Arc<Buffer>> {
        match self.is_capturing() {
            true => Ok(Buffer::deferred(call, &self.device, Space::Device, bytes)),
            false => Buffer::new(call, &self.device, Space::Device, bytes, self.user()),
        }
    }

    /// An operation that comes after all the work so far on this stream. On a borrowed stream that
    /// includes other code's work, so a new operation is issued behind it.
    pub fn end(&self, call: Call) -> Outcome<Stamp> {
        self.device.check_caller()?;
        if self.timeline.kind == Kind::Borrowed {
            self.submit_ordering(call, Operation::After(self.timeline.latest()), &[])?;
        }
        Ok(self.timeline.latest())
    }

    /// Like [`end`](Self::end), and what waits for the result does not wait for later work too.
    pub fn record_event(&self, call: Call) -> Outcome<Stamp> {
        let stamp = self.end(call)?;
        self.device.timelines().event_after(stamp).map(|_| stamp)
    }

    /// Whether all the work so far on this stream has finished, other code's included.
    pub fn is_idle(&self) -> Outcome<bool> {
        match self.timeline.kind {
            Kind::Borrowed => {
                self.device.check_usable().and_then(|()| self.timeline.queue.is_idle())
            }
            _ => self.device.poll(&[self.timeline.latest()]),
        }
    }
}

impl DeviceCore {
    /// An event by which another device can wait for `stamp`, unless that is known to have finished.
    pub fn export(&self, stamp: Stamp) -> Outcome<Option<RemoteEvent>> {
        self.check_caller()?;
        let recorded = self.timelines().event_after(stamp)?;
        let remote = recorded.map(|recorded| RemoteEvent::new(self.backend(), recorded));
        self.timelines().check_fault().map(|()| remote)
    }
}

/// Two handles are equal if they name the same timeline.
impl PartialEq for StreamCore {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.timeline, &other.timeline)
    }
}

struct Lease {
    device: Arc<DeviceCore>,
    timeline: Arc<Timeline>,
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.device.release_timeline(&self.timeline);
    }
}

struct BorrowedLease {
    device: Arc<DeviceCore>,
    timeline: Arc<Timeline>,
    /// The lock only makes it `Sync`.
    owner: Mutex<Box<dyn Send>>,
}

impl Drop for BorrowedLease {
    fn drop(&mut self) {
        let (owner, last) =
            (std::mem::replace(self.owner.get_mut(), Box::new(())), self.timeline.latest());
        // With an event after its last operation, nothing needs to ask the stream itself again.
        if !self.device.is_forked() && self.device.timelines().event_after(last).is_ok() {
            self.device.release_timeline(&self.timeline);
            self.device.drop_after(last.into(), owner);
        } else {
            std::mem::forget(owner);
        }
    }
}
