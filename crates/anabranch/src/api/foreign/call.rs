//! Foreign code as an operation.

use std::cell::{Cell, RefCell};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use super::handles::{Foreign, Way};
use super::operands::{Operands, Saved};
use crate::api::kernel::Accesses;
use crate::api::stream::{Gate, Stream};
use crate::backend::ArgumentList;
use crate::base::error::{Call, Outcome, Result, unsupported};
use crate::base::reentry::InsideOperation;
use crate::runtime::{Access, Submission, Suspect};

impl Stream {
    /// Lets other CUDA code enqueue work, which is ordered and captured like any operation.
    ///
    /// `body` runs at once, on this thread, with a device pointer for each operand. It cannot use any
    /// device through this library, and other threads' calls on the stream or the operands wait until it
    /// ends. [`Error::other`](crate::Error::other) reports its failures.
    ///
    /// In a capture `body` runs only that once. Its scratch memory, and its operands that are
    /// temporaries, pass their memory on once they are dropped. An array that is made in the capture but
    /// outlives it may have been given such memory, and the graph then copies it there and back.
    /// One that is made beforehand is never copied.
    ///
    /// On the CPU the call waits for its turn, and `body` does its work on the spot. That cannot be
    /// captured; a [`host_function`](Self::host_function) can.
    ///
    /// # Safety
    /// `body` and the work that it enqueues use the pointers only within the operands, and write only
    /// to those given by `&mut`. All that work goes to [`Foreign::stream`] or joins it before `body`
    /// ends. Nothing from [`Foreign`] is destroyed, and only the stream's handle is used afterwards. In a capture, whatever else the
    /// work uses must outlive the graph's replays.
    #[track_caller]
    pub unsafe fn foreign<'a, O: Operands<'a>, R>(
        &self,
        name: &str,
        operands: O,
        body: impl FnOnce(&Foreign, O::Pointers) -> Result<R>,
    ) -> Result<R> {
        let call = self.enter("foreign", Ok)?;
        let (mut accesses, mut list) = (Accesses::default(), ArgumentList::default());
        let saved = operands.bind(&mut accesses, &mut list);
        accesses.0.iter().for_each(|access| access.buffer.expose());
        let (body, result) = (Cell::new(Some(body)), Cell::new(None));
        let run = |way: Way, at: &[usize]| {
            let body =
                body.take().ok_or_else(|| unsupported("the foreign code has run already"))?;
            let _current = self.core.device().backend().enter()?;
            let _inside = InsideOperation::enter();
            // After a panic the operation must still be completed, and a capture be ended.
            let run_body = || body(&Foreign::new(self, way), saved.pointers(&list, at));
            let returned = catch_unwind(AssertUnwindSafe(run_body));
            let has_failed = !matches!(returned, Ok(Ok(_)));
            result.set(Some(returned));
            if has_failed { Err(unsupported("the foreign code failed")) } else { Ok(()) }
        };
        // SAFETY: the caller vouches for the work, whose memory is these accesses and the scratch.
        let submit = |accesses: &[Access]| unsafe {
            if self.core.device().backend().capabilities().raw_streams {
                let code = |one: &Submission| run(Way::Enqueues(one), one.addresses());
                self.core.submit_code(call.labelled(name), &code, accesses)
            } else {
                self.run_on_host(call, name, accesses, run)
            }
        };
        let outcome = if self.core.device().config().check_kernels {
            let suspect = Suspect { name, parameter: &|operand| operand };
            self.core.watch(call, suspect, &accesses.0, &submit)
        } else {
            submit(&accesses.0)
        };
        let returned =
            result.into_inner().map(|one| one.unwrap_or_else(|panic| resume_unwind(panic)));
        let value = returned.transpose()?;
        outcome
            .and_then(|()| value.ok_or_else(|| unsupported("the foreign code did not run")))
            .map_err(|cause| call.blame(cause))
    }

    /// Submits an operation that holds the stream at a gate, and calls `run` when it has got there.
    /// No lock is held meanwhile, so other threads can go on issuing to the stream.
    ///
    /// # Safety
    /// `run` touches only the accesses, and the device runs on the host.
    unsafe fn run_on_host(
        &self,
        call: Call,
        name: &str,
        accesses: &[Access],
        run: impl Fn(Way, &[usize]) -> Outcome,
    ) -> Outcome {
        let device = self.core.device();
        device.backend().check_may_wait()?;
        let (earlier, gate) = (device.latest_with_events()?, Gate::closed(call, self.device())?);
        let arrival = Cell::new(None);
        let hold = |submission: &Submission| {
            let event = submission.queue().event()?;
            submission.queue().record(&event)?;
            arrival.set(Some((event, submission.addresses().to_vec())));
            // SAFETY: on this device a gate's flag owns its memory.
            unsafe { submission.enqueue(&gate.core.wait_operation(), &[]) }
        };
        // SAFETY: the operation lasts until the gate opens, which is after `run`.
        unsafe { self.core.submit_code(call.labelled(name), &hold, accesses)? };
        let Some((event, addresses)) = arrival.into_inner() else { return Ok(()) };
        event.synchronize()?;
        run(Way::OnHost { earlier: &earlier, scratch: &RefCell::default() }, &addresses)
    }
}
