//! What each operation asks of the driver.

use std::ffi::c_void;

use smallvec::SmallVec;

use super::Queue;
use crate::backend::cuda::Launcher;
use crate::backend::library::PlanArguments;
use crate::backend::{Kept, Launch, Operation, mixed};
use crate::base::error::Outcome;

impl Queue {
    /// # Safety
    /// As for [`Queue::enqueue`](crate::backend::Queue::enqueue).
    #[inline(always)]
    pub unsafe fn enqueue(&self, operation: &Operation, at: &[usize]) -> Outcome<Option<Kept>> {
        // SAFETY: the caller's promise.
        unsafe {
            match *operation {
                Operation::Nothing | Operation::After(_) => {}
                Operation::WaitForEvent(ref remote) => {
                    self.wait(remote.event().0.cuda()?)?;
                    if let Some(source) = remote.fault.clone() {
                        return self.call(move || source.check()).map(Some);
                    }
                }
                Operation::WaitForFlag(ref flag) => self.wait_for_flag(flag.address())?,
                Operation::RaiseFlag(..) => return Err(mixed()),
                Operation::RecordTime(ref timer) => self.record(timer.0.0.cuda()?)?,
                // Given two host addresses, the driver would block until it had done the copy itself.
                Operation::Copy { bytes, both_pinned: true, .. } => {
                    self.copy_by_kernel(at[0], at[1], bytes)?;
                }
                Operation::Copy { bytes, .. } => self.copy(at[0], at[1], bytes)?,
                Operation::Builtin(ref work) => self.builtin(work, at)?,
                Operation::Launch(ref launch) if launch.is_extended() => {
                    self.launch_extended(launch, at)?
                }
                Operation::Launch(Launch { ref function, ref grid, ref arguments }) => {
                    let mut pointers = SmallVec::<[*const c_void; 16]>::new();
                    for pointer in arguments.pointers(at) {
                        pointers.push(pointer.cast());
                    }
                    self.launch(function.0.cuda()?, grid, &pointers)?;
                }
                Operation::Library { ref plan, alpha, beta, .. } => {
                    let arguments = PlanArguments::new(&plan.request().problem, at, alpha, beta);
                    plan.0.cuda()?.execute(self, &arguments)?;
                }
                Operation::Collective { ref member, call, offsets } => {
                    let [from, to] = call.addresses(at, offsets);
                    (**member).as_ref().0.cuda()?.enqueue(self, call, from, to)?;
                }
                Operation::HostFunction(ref function) => {
                    let (function, at) = (function.clone(), at.to_vec());
                    return self.call(move || function.call(&at)).map(Some);
                }
                Operation::Replay(ref executable) => {
                    let graph = executable.0.0.cuda()?;
                    self.replay(graph)?;
                    if graph.must_outlive_replays() {
                        return Ok(Some(Box::new(executable.clone())));
                    }
                }
                Operation::Foreign(ref captured) => self.embed(&captured.0.0)?,
            }
        }
        Ok(None)
    }
}
