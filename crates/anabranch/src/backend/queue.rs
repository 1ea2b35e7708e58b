//! Queues and events.

use super::{Backend, Either, Operation, cpu, cuda, either};
use crate::base::error::Outcome;

/// A value that must live until an operation has finished.
pub(crate) type Kept = Box<dyn Send + Sync>;

/// Work that runs in order, asynchronously.
pub(crate) struct Queue(pub(super) Either<cpu::Queue, cuda::Queue>);

/// A point in a queue, which can be recorded again.
pub(crate) struct Event(pub(super) Either<cpu::Event, cuda::Event>);

impl Queue {
    /// Enqueues `operation`, whose operands start at the addresses `at`. On a GPU this blocks while
    /// the queue is full. The result holds the host functions that a GPU will call, if there are any.
    ///
    /// # Safety
    /// The queue contract. The operation's objects belong to this device, and the caller keeps the
    /// result until the operation has finished.
    #[inline(always)]
    pub unsafe fn enqueue(&self, operation: &Operation, at: &[usize]) -> Outcome<Option<Kept>> {
        // SAFETY: the caller's promise.
        unsafe {
            match &self.0 {
                Either::Cpu(queue) => queue.enqueue(operation, at).map(|()| None),
                Either::Cuda(queue) => queue.enqueue(operation, at),
            }
        }
    }

    /// Blocks while the queue is too long, if enqueuing does not do that itself. The caller must
    /// hold no lock, since the queue may need the threads that wait for it.
    #[inline]
    pub fn throttle(&self) {
        if let Either::Cpu(queue) = &self.0 {
            queue.throttle();
        }
    }

    /// Blocks until the host functions that [`enqueue`](Self::enqueue) did not give to its caller have run.
    pub fn wait_for_host_functions(&self) {
        if let Either::Cpu(queue) = &self.0 {
            queue.wait_for_host_functions();
        }
    }

    /// Gives up the threads of a queue that will not be used for a while. Using it starts them again.
    pub fn stop_threads(&self) {
        if let Either::Cpu(queue) = &self.0 {
            queue.stop_worker();
        }
    }

    /// An event for this queue alone to record.
    pub fn event(&self) -> Outcome<Event> {
        Ok(Event(match &self.0 {
            Either::Cpu(queue) => Either::Cpu(queue.event()),
            Either::Cuda(queue) => Either::Cuda(queue.event(false)?),
        }))
    }

    /// Makes `event` stand for all the work enqueued so far.
    #[inline]
    pub fn record(&self, event: &Event) -> Outcome {
        match &self.0 {
            Either::Cpu(_) => event.0.cpu().map(cpu::Event::record),
            Either::Cuda(queue) => queue.record(event.0.cuda()?),
        }
    }

    /// Holds later work until what `event` now stands for has finished. The event is this device's.
    #[inline]
    pub fn wait(&self, event: &Event) -> Outcome {
        match &self.0 {
            Either::Cpu(queue) => queue.wait(event.0.cpu()?),
            Either::Cuda(queue) => queue.wait(event.0.cuda()?),
        }
    }

    /// Whether all the work has finished. On a GPU this blocks for as long as another thread is
    /// blocked in enqueuing here.
    pub fn is_idle(&self) -> Outcome<bool> {
        either!(&self.0, queue => queue.is_idle())
    }

    pub fn synchronize(&self) -> Outcome {
        either!(&self.0, queue => queue.synchronize())
    }

    /// Like [`synchronize`](Self::synchronize), but may give up and return `false`: if the wait is a long
    /// one, or `is_last` says that more work has been enqueued. An event must then be waited for.
    pub fn wait_briefly(&self, is_last: impl Fn() -> bool) -> Outcome<bool> {
        match &self.0 {
            Either::Cpu(queue) => queue.synchronize_if(is_last),
            Either::Cuda(queue) => queue.wait_briefly(is_last),
        }
    }

    /// Copies between the memory of two devices, of which this queue's is one, and runs on the host.
    ///
    /// # Safety
    /// The queue contract, where each address belongs to the device beside it, and the host can reach both.
    pub unsafe fn copy_on_host(
        &self,
        from: (&Backend, usize),
        to: (&Backend, usize),
        copy: &Operation,
    ) -> Outcome {
        let &Operation::Copy { bytes, offset, .. } = copy else { return Err(super::mixed()) };
        let ends = [from, to].map(|(owner, address)| (owner.device.cpu().ok().cloned(), address));
        // SAFETY: the caller's promise.
        unsafe { self.0.cpu()?.copy_between(ends, bytes, offset) }
    }

    /// Copies between the device memory of two devices that are [peers](Backend::is_peer_of).
    ///
    /// # Safety
    /// The queue contract, where each address belongs to the device beside it. The queue is one of theirs.
    pub unsafe fn copy_between(
        &self,
        (source, from): (&Backend, usize),
        (destination, to): (&Backend, usize),
        bytes: usize,
    ) -> Outcome {
        let (source, destination) = (source.device.cuda()?, destination.device.cuda()?);
        // SAFETY: the caller's promise.
        unsafe {
            self.0.cuda()?.copy_between(
                (source.context(), from),
                (destination.context(), to),
                bytes,
            )
        }
    }
}

impl Event {
    pub fn is_done(&self) -> Outcome<bool> {
        either!(&self.0, event => event.is_done())
    }

    pub fn synchronize(&self) -> Outcome {
        either!(&self.0, event => event.synchronize())
    }
}

impl AsRef<Self> for Event {
    fn as_ref(&self) -> &Self {
        self
    }
}
