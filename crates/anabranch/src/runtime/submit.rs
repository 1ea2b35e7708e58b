//! The path of an operation: stamp, wait, and enqueue or hold back.

use smallvec::SmallVec;

use super::buffer::stamp_accesses;
use super::recording::Payload;
use super::timelines::{Answer, Offer};
use super::timing::Observed;
use super::{Access, StreamCore, unset};
use crate::backend::{Builtin, Kept, Operation, Unmarked};
use crate::base::error::{Call, Cause, Label, Outcome};
use crate::base::memory::Space;
use crate::order::Stamp;

impl StreamCore {
    /// Issues an operation, or records it if this stream is capturing. The public call has been
    /// checked at its entry.
    ///
    /// The operation gets the address at which each access starts. It may rely on the queue contract
    /// for those ranges: each is valid and ordered against all other work, and stays so until the
    /// operation has finished.
    ///
    /// # Safety
    /// The accesses are the operation's operands, in its order, and it touches no other memory. Whether
    /// two of them may overlap is for the caller to know. The operation's objects are this device's.
    #[inline]
    pub unsafe fn submit<'a>(
        &self,
        label: impl Into<Label<'a>>,
        operation: &Operation,
        accesses: &[Access],
    ) -> Outcome {
        // SAFETY: the caller's promise.
        unsafe { self.submit_operation(label.into(), operation, accesses) }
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

    /// # Safety
    /// As for [`submit`](Self::submit).
    unsafe fn submit_operation(
        &self,
        label: Label,
        operation: &Operation,
        accesses: &[Access],
    ) -> Outcome {
        let (timelines, timeline) = (self.device.timelines(), &*self.timeline);
        if self.is_recorded(label, Payload::Operation(operation), accesses)? {
            return Ok(());
        }
        let mut addresses = SmallVec::new();
        let touches_host = self.find_addresses(accesses, &mut addresses)?;
        let follows_unset = timelines.backend.capabilities().follows_unset;
        let unmarked = if follows_unset { unset::unmarked(accesses) } else { Vec::new() };
        let mut observed = timelines.timers.is_on().then(Box::<Observed>::default);

        timeline.queue.throttle();
        let mut guard = timelines.lock(timeline)?;
        let stamp = guard.stamp();
        stamp_accesses(accesses, &mut guard, observed.as_deref_mut())?;
        if let Operation::After(earlier) = *operation {
            guard.follow(earlier);
        }

        // From here on the operation counts even if it fails, since others may be waiting for it.
        let mut waited_for = |producer| observed.iter_mut().for_each(|one| one.add_wait(producer));
        let waited = guard.enqueue_waits(&mut waited_for);
        let run = match self.offer(operation, accesses, &addresses, &unmarked, observed.is_some()) {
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
        // Sending the timeline's held operations may have failed the device.
        let enqueued = waited.and_then(|()| timelines.check_fault()).and_then(|()| {
            if operation.may_block() {
                guard.record_event_before()?;
            }
            if follows_unset {
                unset::enqueue_marks(
                    &timeline.queue,
                    unmarked,
                    operation.can_be_captured(),
                    accesses,
                    &addresses,
                )?;
            }
            let only_orders = matches!(operation, Operation::After(_));
            let timed = observed.and_then(|one| {
                timelines.timers.begin(timeline, label, stamp, only_orders, run, *one)
            });
            // SAFETY: as above.
            let enqueued = unsafe { self.enqueue(stamp, operation, &addresses) };
            timed.into_iter().for_each(|timed| timelines.timers.end(&timeline.queue, timed));
            enqueued.inspect_err(|_| guard.abandon_run())
        });
        if touches_host && is_download(operation, accesses) {
            guard.expect_host_to_wait();
        }
        let finished = guard.finish(touches_host);
        enqueued.and(finished).and_then(|()| self.wait_if_debugging(stamp))
    }

    /// Checks that the arrays are this device's. If the stream is capturing, it records the payload and returns true.
    #[inline(always)]
    pub(super) fn is_recorded(
        &self,
        label: Label,
        payload: Payload,
        accesses: &[Access],
    ) -> Outcome<bool> {
        for access in accesses {
            self.device.check_owns("array", access.buffer.device())?;
        }
        Ok(self.device.captures.any() && self.try_to_record(label, payload, accesses)?)
    }

    /// Adds where each access starts, and says whether any is in pinned memory. A buffer may get its memory only
    /// now, which can block, so the caller holds no lock.
    #[inline(always)]
    pub(super) fn find_addresses(
        &self,
        accesses: &[Access],
        addresses: &mut SmallVec<[usize; 16]>,
    ) -> Outcome<bool> {
        let mut touches_host = false;
        for access in accesses {
            addresses.push(access.address(self.user())?);
            touches_host |= access.buffer.space() == Space::Pinned;
        }
        Ok(touches_host)
    }

    #[inline(always)]
    pub(super) fn wait_if_debugging(&self, stamp: Stamp) -> Outcome {
        let waits = self.device.config().debug_sync && !self.device.backend().has_lowered_flag();
        if waits { self.device.wait(&[stamp]) } else { Ok(()) }
    }

    /// The operation as the timeline's batch takes it, unless it cannot be part of a run.
    #[inline(always)]
    fn offer<'a>(
        &'a self,
        operation: &'a Operation,
        accesses: &[Access],
        addresses: &'a [usize],
        unmarked: &'a [Unmarked],
        is_timed: bool,
    ) -> Option<Offer<'a>> {
        let device = &*self.device;
        if !self.timeline.batches() || accesses.iter().any(|access| access.buffer.is_reachable()) {
            return None;
        }
        let sizes = accesses.iter().map(Access::bytes);
        let bytes =
            if device.timelines().is_shared() { sizes.fold(0, usize::saturating_add) } else { 0 };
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
    pub(super) unsafe fn enqueue(
        &self,
        stamp: Stamp,
        operation: &Operation,
        at: &[usize],
    ) -> Outcome {
        // SAFETY: the caller's promise, and what the back end returns is kept for long enough.
        let kept = unsafe {
            self.timeline
                .queue
                .enqueue(operation, at)
                .or_else(|cause| self.retry(operation, at, cause))?
        };
        if let Some(kept) = kept {
            self.device.keep_host_functions(stamp, kept);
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
        if goes_on { unsafe { self.timeline.queue.enqueue(operation, at) } } else { Err(cause) }
    }
}

/// Whether it is a copy to pinned memory, for which the host is about to wait.
#[inline]
fn is_download(operation: &Operation, accesses: &[Access]) -> bool {
    matches!(operation, Operation::Copy { .. } | Operation::Builtin(Builtin::CopyBlocks(_)))
        && accesses.last().is_some_and(|to| to.buffer.space() == Space::Pinned)
}
