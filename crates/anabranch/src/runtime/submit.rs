//! The one path of every operation: check, stamp, wait, and enqueue or hold back.

use std::cell::RefCell;
use std::sync::Arc;

use smallvec::SmallVec;

use super::buffer::stamp_accesses;
use super::lanes::{Answer, Offer, SubmitGuard};
use super::timing::Observed;
use super::{Access, Buffer, StreamCore, unset};
use crate::backend::{Builtin, Kept, Operation, Queue, Unmarked};
use crate::base::error::{Call, Cause, ErrorKind, Label, Outcome};
use crate::base::memory::Space;
use crate::order::Stamp;

/// What is submitted.
#[derive(Clone, Copy)]
pub(crate) enum Payload<'a> {
    Operation(&'a Operation),
    /// Code that enqueues work itself, and must not panic. It runs once, before the call returns. In a
    /// capture, what it enqueues becomes an [`Operation::Foreign`].
    Code(&'a dyn Fn(&Submission) -> Outcome),
}

impl Payload<'_> {
    /// See [`Operation::may_block`]. Nothing is known of what code enqueues.
    #[inline]
    fn may_block(self) -> bool {
        match self {
            Self::Operation(operation) => operation.may_block(),
            Self::Code(_) => true,
        }
    }

    /// Whether it is a copy to pinned memory, for which the host is about to wait.
    #[inline]
    fn is_download(self, accesses: &[Access]) -> bool {
        matches!(
            self,
            Self::Operation(Operation::Copy { .. } | Operation::Builtin(Builtin::CopyBlocks(_)))
        ) && accesses.last().is_some_and(|to| to.buffer.space() == Space::Pinned)
    }
}

impl<'a> From<&'a Operation> for Payload<'a> {
    #[inline]
    fn from(operation: &'a Operation) -> Self {
        Self::Operation(operation)
    }
}

/// An operation that is being submitted: what it must follow has been enqueued.
pub(crate) struct Submission<'a> {
    pub(super) stream: &'a StreamCore,
    pub(super) queue: &'a Queue,
    pub(super) addresses: &'a [usize],
    /// `None` in a capture.
    pub(super) stamp: Option<Stamp>,
    pub(super) add_write: &'a dyn Fn(&Arc<Buffer>) -> Outcome<usize>,
}

impl StreamCore {
    /// Issues an operation, or records it if this stream is capturing.
    ///
    /// The payload gets the address at which each access starts. It may rely on the queue contract
    /// for those ranges: each is valid and ordered against all other work, and stays so until the
    /// operation has finished.
    ///
    /// # Safety
    /// The accesses are the payload's operands, in its order, and it touches no other memory. Whether
    /// two of them may overlap is for the caller to know. The payload's objects are this device's.
    #[inline]
    pub unsafe fn submit<'a>(
        &self,
        label: impl Into<Label<'a>>,
        payload: impl Into<Payload<'a>>,
        accesses: &[Access],
    ) -> Outcome {
        // SAFETY: the caller's promise.
        unsafe { self.submit_within(None, label.into(), payload.into(), accesses) }
    }

    /// Submits an operation that only orders work, and so touches no memory. A capture does not
    /// record it.
    pub fn submit_ordering(
        &self,
        call: Call,
        operation: Operation,
        accesses: &[Access],
    ) -> Outcome {
        if operation.can_be_captured() {
            return Err(crate::base::error::unsupported("this operation does more than order"));
        }
        // SAFETY: such an operation reads at most a flag, which owns its memory.
        unsafe { self.submit(call, &operation, accesses) }
    }

    /// [`submit`](Self::submit), perhaps from the code of an `outer` operation on another device,
    /// whose lanes come earlier in the lock order. The outer operation must wait for this one.
    ///
    /// # Safety
    /// As for `submit`.
    pub unsafe fn submit_within(
        &self,
        outer: Option<&Submission>,
        label: Label,
        payload: Payload,
        accesses: &[Access],
    ) -> Outcome {
        let (device, lane) = (&*self.device, &*self.lane);
        let lanes = device.lanes();
        lanes.check_caller()?;
        for access in accesses {
            device.check_owns("array", access.buffer.device())?;
        }
        if device.captures.any() && self.try_to_record(label, payload, accesses)? {
            return Ok(());
        }
        lanes.check_fault()?;

        // A buffer may get its memory only now, which can block, so no lock is held yet.
        let (mut addresses, mut touches_host) = (SmallVec::<[usize; 16]>::new(), false);
        for access in accesses {
            addresses.push(access.address(self.user())?);
            touches_host |= access.buffer.space() == Space::Pinned;
        }
        let follows_unset = lanes.backend.capabilities().follows_unset;
        let unmarked = if follows_unset { unset::unmarked(accesses) } else { Vec::new() };
        // Declared before the guard, so that no block is freed with a stamp that is not yet enqueued.
        let scratch = RefCell::new(Vec::new());
        let mut observed = lanes.timers.is_on().then(Box::<Observed>::default);

        // An outer operation holds its lane's lock, so it alone may block for the two of them.
        if outer.is_none() {
            lane.queue.throttle();
        }
        let mut guard = lanes.lock(lane)?;
        let stamp = guard.stamp();
        stamp_accesses(accesses, &mut guard, observed.as_deref_mut())?;
        let follows = match payload {
            Payload::Operation(&Operation::After(earlier)) => Some(earlier),
            _ => None,
        };
        follows.into_iter().for_each(|earlier| guard.follow(earlier));

        // From here on the operation counts even if it fails, since others may be waiting for it.
        let mut waited_for = |producer| observed.iter_mut().for_each(|one| one.add_wait(producer));
        let waited = guard.enqueue_waits(&mut waited_for);
        let run = match self.offer(payload, accesses, &addresses, &unmarked, observed.is_some()) {
            // SAFETY: the caller's promise, and the operation is now ordered against all others.
            Some(offer) if waited.is_ok() && !touches_host => match unsafe { guard.offer(offer) } {
                Answer::Held => return Ok(()),
                Answer::Declined(run) => run,
            },
            _ => {
                guard.end_run();
                None
            }
        };
        // Sending the lane's held operations may have failed the device.
        let enqueued = waited.and_then(|()| lanes.check_fault()).and_then(|()| {
            if payload.may_block() {
                guard.record_event_before()?;
            }
            if follows_unset {
                unset::enqueue_marks(&lane.queue, unmarked, payload, accesses, &addresses)?;
            }
            let timed = observed.and_then(|one| {
                lanes.timers.begin(lane, label, stamp, follows.is_some(), run, *one)
            });
            let enqueued = match payload {
                // SAFETY: as above.
                Payload::Operation(operation) => unsafe {
                    self.enqueue(stamp, operation, &addresses)
                },
                Payload::Code(code) => self.run_code(code, &mut guard, &addresses, &scratch),
            };
            timed.into_iter().for_each(|timed| lanes.timers.end(&lane.queue, timed));
            enqueued.inspect_err(|_| guard.abandon_run())
        });
        if touches_host && payload.is_download(accesses) {
            guard.expect_host_to_wait();
        }
        let finished = guard.finish(touches_host);
        enqueued.and(finished)?;

        if device.config().debug_sync && outer.is_none() && !lanes.backend.has_lowered_flag() {
            lanes.wait(&[stamp])?;
        }
        Ok(())
    }

    /// The payload as the lane's batch takes it, unless it cannot be part of a run.
    #[inline(always)]
    fn offer<'a>(
        &'a self,
        payload: Payload<'a>,
        accesses: &[Access],
        addresses: &'a [usize],
        unmarked: &'a [Unmarked],
        is_timed: bool,
    ) -> Option<Offer<'a>> {
        let (device, true, Payload::Operation(operation)) =
            (&*self.device, self.lane.batches(), payload)
        else {
            return None;
        };
        if accesses.iter().any(|access| access.buffer.is_reachable()) {
            return None;
        }
        let sizes = accesses.iter().map(Access::bytes);
        let bytes =
            if device.lanes().is_shared() { sizes.fold(0, usize::saturating_add) } else { 0 };
        let flusher = (!is_timed && !device.config().debug_sync).then(|| device.flusher());
        Some(Offer {
            operation,
            pattern: operation.pattern()?,
            addresses,
            unmarked,
            bytes,
            flusher,
        })
    }

    /// # Safety
    /// The queue contract, as a part of the operation `stamp`.
    #[inline(always)]
    unsafe fn enqueue(&self, stamp: Stamp, operation: &Operation, at: &[usize]) -> Outcome {
        // SAFETY: the caller's promise, and what the back end returns is kept for long enough.
        let kept = unsafe {
            self.lane
                .queue
                .enqueue(operation, at)
                .or_else(|cause| self.retry(operation, at, cause))?
        };
        if let Some(kept) = kept {
            self.device.drop_after(stamp.into(), kept);
        }
        Ok(())
    }

    /// Enqueues an operation again, if it lacked memory that the pool can give back.
    ///
    /// # Safety
    /// The queue contract.
    #[cold]
    #[inline(never)]
    unsafe fn retry(
        &self,
        operation: &Operation,
        at: &[usize],
        cause: Cause,
    ) -> Outcome<Option<Kept>> {
        let goes_on = operation.can_be_retried(&cause) && self.device.make_room_after(&cause);
        // SAFETY: the caller's promise.
        if goes_on { unsafe { self.lane.queue.enqueue(operation, at) } } else { Err(cause) }
    }

    /// Runs the code of an operation, and puts the buffers that it adds to that into `scratch`.
    #[inline(never)]
    fn run_code(
        &self,
        code: &dyn Fn(&Submission) -> Outcome,
        guard: &mut SubmitGuard,
        addresses: &[usize],
        scratch: &RefCell<Vec<Arc<Buffer>>>,
    ) -> Outcome {
        let (stamp, guard) = (Some(guard.stamp()), RefCell::new(guard));
        let add_write = &|buffer: &Arc<Buffer>| {
            let guard = &mut **guard.borrow_mut();
            scratch.borrow_mut().push(buffer.clone());
            stamp_accesses(&[buffer.write()], guard, None)?;
            guard.enqueue_waits(&mut |_| ()).and_then(|()| buffer.address(self.user()))
        };
        code(&Submission { stream: self, queue: &self.lane.queue, addresses, stamp, add_write })
    }
}

impl Submission<'_> {
    pub fn stream(&self) -> &StreamCore {
        self.stream
    }

    /// The queue to enqueue on, which in a capture is not the stream's own.
    pub fn queue(&self) -> &Queue {
        self.queue
    }

    /// Notes that other code is given the queue's handle, and may keep it.
    pub fn lend_queue(&self) -> &Queue {
        if self.stamp.is_some() {
            self.stream.lane.set_lent(true);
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
