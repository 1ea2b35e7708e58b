//! Operations whose work is not known beforehand: the caller enqueues it piece by piece.

use std::cell::RefCell;
use std::sync::Arc;

use smallvec::SmallVec;

use super::buffer::stamp_accesses;
use super::recording::Payload;
use super::timelines::SubmitGuard;
use super::timing::{Begun, Observed};
use super::{Access, Buffer, StreamCore, unset};
use crate::backend::{Operation, Queue};
use crate::base::error::{ErrorKind, Label, Outcome};
use crate::order::Stamp;

/// An operation that has its stamp, and whose waits have been enqueued. Its timeline stays locked until it is closed
/// or dropped.
pub(crate) struct OpenOperation<'a> {
    stream: &'a StreamCore,
    stamp: Stamp,
    addresses: SmallVec<[usize; 16]>,
    touches_host: bool,
    /// `None` once the operation is closed.
    guard: RefCell<Option<SubmitGuard<'a>>>,
    timed: Option<Box<Begun>>,
    /// Kept until then, so that no block is freed with a stamp that is not yet enqueued.
    scratch: RefCell<Vec<Arc<Buffer>>>,
}

/// What code gets while it enqueues an operation's work, eagerly or in a capture.
pub(crate) struct Submission<'a> {
    pub(super) stream: &'a StreamCore,
    pub(super) queue: &'a Queue,
    pub(super) addresses: &'a [usize],
    /// `None` in a capture.
    pub(super) stamp: Option<Stamp>,
    pub(super) add_write: &'a dyn Fn(&Arc<Buffer>) -> Outcome<usize>,
}

impl StreamCore {
    /// Like [`submit`](Self::submit), for code that enqueues the work itself. That runs once, before this returns.
    ///
    /// # Safety
    /// As for `submit`.
    pub unsafe fn submit_code(
        &self,
        label: Label,
        code: &dyn Fn(&Submission) -> Outcome,
        accesses: &[Access],
    ) -> Outcome {
        if self.is_recorded(label, Payload::Code(code), accesses)? {
            return Ok(());
        }
        let open = self.open(label, accesses, None)?;
        let OpenOperation { stamp, ref addresses, .. } = open;
        let (queue, add_write) = (&self.timeline.queue, &|buffer: &_| open.add_write(buffer));
        let enqueued =
            code(&Submission { stream: self, queue, addresses, stamp: Some(stamp), add_write });
        enqueued.and_then(|()| open.close_and_wait_if_debugging())
    }

    /// Starts an operation on arrays of this device, which no capture records. It may lie within an `outer` one of a
    /// device whose timelines come earlier in the lock order.
    pub fn open(
        &self,
        label: Label,
        accesses: &[Access],
        outer: Option<&OpenOperation>,
    ) -> Outcome<OpenOperation<'_>> {
        let (timelines, timeline, mut addresses) =
            (self.device.timelines(), &*self.timeline, SmallVec::new());
        let touches_host = self.find_addresses(accesses, &mut addresses)?;
        let follows_unset = timelines.backend.capabilities().follows_unset;
        let unmarked = follows_unset.then(|| unset::unmarked(accesses));
        let mut observed = timelines.timers.is_on().then(Observed::default);
        // An outer operation holds its timeline's lock, so it alone may block for the two of them.
        if outer.is_none() {
            timeline.queue.throttle();
        }
        let mut guard = timelines.lock(timeline)?;
        let stamp = guard.stamp();
        stamp_accesses(accesses, &mut guard, observed.as_mut())?;
        let mut waited_for = |producer| observed.iter_mut().for_each(|one| one.add_wait(producer));
        let waited = guard.enqueue_waits(&mut waited_for);
        guard.end_run();
        // Nothing is known of the work, so it may block for good.
        let is_ready = waited
            .and_then(|()| timelines.check_fault())
            .and_then(|()| guard.record_event_before());

        let (guard, scratch) = (Some(guard).into(), RefCell::default());
        let mut open = OpenOperation {
            stream: self,
            stamp,
            addresses,
            touches_host,
            guard,
            timed: None,
            scratch,
        };
        is_ready?;
        if let Some(unmarked) = unmarked {
            unset::enqueue_marks(&timeline.queue, unmarked, false, accesses, &open.addresses)?;
        }
        open.timed = observed
            .and_then(|one| timelines.timers.begin(timeline, label, stamp, false, None, one));
        Ok(open)
    }
}

impl<'a> OpenOperation<'a> {
    pub fn stream(&self) -> &'a StreamCore {
        self.stream
    }

    pub fn queue(&self) -> &'a Queue {
        &self.stream.timeline.queue
    }

    /// Where the access with this number starts.
    pub fn address(&self, access: usize) -> usize {
        self.addresses[access]
    }

    /// Enqueues `operation` as a part of this one.
    ///
    /// # Safety
    /// The queue contract.
    pub unsafe fn enqueue(&self, operation: &Operation, at: &[usize]) -> Outcome {
        // SAFETY: the caller's promise.
        unsafe { self.stream.enqueue(self.stamp, operation, at) }
    }

    /// Ends the operation, and lets others wait for it.
    pub fn close(mut self) -> Outcome {
        self.finish()
    }

    /// Like [`close`](Self::close), for an operation that lies within no other.
    pub fn close_and_wait_if_debugging(self) -> Outcome {
        let Self { stream, stamp, .. } = self;
        self.close().and_then(|()| stream.wait_if_debugging(stamp))
    }

    fn finish(&mut self) -> Outcome {
        if let Some(timed) = self.timed.take() {
            self.stream.device.timelines().timers.end(self.queue(), timed);
        }
        self.guard.take().map_or(Ok(()), |guard| guard.finish(self.touches_host))
    }

    fn add_write(&self, buffer: &Arc<Buffer>) -> Outcome<usize> {
        self.scratch.borrow_mut().push(buffer.clone());
        if let Some(guard) = &mut *self.guard.borrow_mut() {
            stamp_accesses(&[buffer.write()], guard, None)?;
            guard.enqueue_waits(&mut |_| ())?;
        }
        buffer.address(self.stream.user())
    }
}

/// An operation counts even if it fails, since others may be waiting for it.
impl Drop for OpenOperation<'_> {
    fn drop(&mut self) {
        let _ = self.finish();
    }
}

impl Submission<'_> {
    /// The queue to enqueue on, which in a capture is not the stream's own.
    pub fn queue(&self) -> &Queue {
        self.queue
    }

    /// Notes that other code is given the queue's handle, and may keep it.
    pub fn lend_queue(&self) -> &Queue {
        if self.stamp.is_some() {
            self.stream.timeline.set_lent(true);
        }
        self.queue
    }

    /// The address at which each of the operation's accesses starts.
    pub fn addresses(&self) -> &[usize] {
        self.addresses
    }

    /// Adds a write of `buffer` to the operation, and returns its address. No other operation that is
    /// being submitted may use the buffer.
    pub fn add_scratch(&self, buffer: &Arc<Buffer>) -> Outcome<usize> {
        (self.add_write)(buffer)
    }

    /// Enqueues `operation` as a part of this one. That cannot be captured.
    ///
    /// # Safety
    /// The queue contract.
    pub unsafe fn enqueue(&self, operation: &Operation, at: &[usize]) -> Outcome {
        let stamp = self.stamp.ok_or(ErrorKind::IllegalInCapture)?;
        // SAFETY: the caller's promise.
        unsafe { self.stream.enqueue(stamp, operation, at) }
    }
}
