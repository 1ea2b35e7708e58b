//! What each operation does on the CPU.

use std::ops::Range;
use std::sync::Arc;

use rayon::prelude::*;
use smallvec::SmallVec;

use super::unset::{End, follow_copy};
use super::{Cpu, GRAIN, Queue, builtin, library};
use crate::backend::kernel::CpuKernel;
use crate::backend::library::PlanArguments;
use crate::backend::{Either, Launch, Operation, Step, Unmarked, mixed};
use crate::base::error::Outcome;
use crate::base::memory::{slice, slice_mut};
use crate::base::sync::poll_until;

impl Queue {
    /// # Safety
    /// The queue contract.
    pub unsafe fn enqueue(&self, operation: &Operation, at: &[usize]) -> Outcome {
        let pushed = match operation.clone() {
            Operation::Nothing | Operation::After(_) => Ok(()),
            // This waits even after a failure here, since the other device may be using our memory.
            Operation::WaitForEvent(remote) => {
                let mut remote = Some(remote);
                self.push(move |cpu| {
                    let Some(remote) = remote.take() else { return Ok(()) };
                    let outcome = remote.event().synchronize().and_then(|()| remote.check_source());
                    if let Either::Cuda(_) = remote.event().0 {
                        cpu.drop_elsewhere(Box::new(remote));
                    }
                    outcome
                })
            }
            Operation::WaitForFlag(flag) => self.push(move |cpu| {
                poll_until(|| flag.is_raised() || cpu.fault.check().is_err());
                Ok(())
            }),
            Operation::RaiseFlag(flag, waiter) => {
                let mut flag = Some(flag);
                self.push(move |cpu| {
                    let Some(flag) = flag.take() else { return Ok(()) };
                    if let Err(cause) = cpu.fault.check() {
                        waiter.set(cause);
                    }
                    flag.raise();
                    cpu.drop_elsewhere(Box::new(flag));
                    Ok(())
                })
            }
            Operation::RecordTime(timer) => timer.record_on_cpu(self),
            Operation::Replay(graph) => {
                let dice = self.dice();
                // SAFETY: the caller's promise, and the task runs in the operation's turn.
                self.push(move |cpu| unsafe { graph.0.0.cpu()?.run(cpu, dice.clone()) })
            }
            operation => {
                let at = SmallVec::<[usize; 6]>::from_slice(at);
                // SAFETY: as above.
                self.push(move |cpu| unsafe { cpu.execute(&operation, &at) })
            }
        };
        if pushed.is_ok() && operation.runs_host_function() {
            self.finish_before_exit();
        }
        pushed
    }

    /// Copies between two addresses, each with the CPU device that owns it, if it is not a GPU's.
    ///
    /// # Safety
    /// The queue contract.
    pub(in crate::backend) unsafe fn copy_between(
        &self,
        ends: [(Option<Arc<Cpu>>, usize); 2],
        bytes: usize,
        offset: usize,
    ) -> Outcome {
        self.push(move |cpu| {
            let [from, to] = ends
                .each_ref()
                .map(|(owner, address)| End { address: *address, owner: owner.as_deref() });
            // SAFETY: the caller's promise, and the task runs in the operation's turn.
            cpu.fault.check().and_then(|()| unsafe { cpu.copy(from, to, bytes, offset) })
        })
    }

    pub(in crate::backend) fn enqueue_marks(
        &self,
        new: Vec<Unmarked>,
        set: Vec<Range<usize>>,
        is_part_of_next: bool,
    ) -> Outcome {
        self.push_operations(u64::from(!is_part_of_next), move |cpu| {
            cpu.mark_new(&new);
            if let Some(tracker) = cpu.tracker() {
                set.iter().for_each(|range| tracker.set(range.clone()));
            }
            Ok(())
        })
    }

    /// Enqueues `steps` as one task. If they are `replayed`, they only keep that copy's kernels alive.
    ///
    /// # Safety
    /// The queue contract.
    pub unsafe fn enqueue_steps(
        &self,
        steps: Vec<Step>,
        replayed: Option<Arc<Vec<Step>>>,
    ) -> Outcome {
        self.push_operations(steps.len() as u64, move |cpu| {
            let (issued, steps) = (&steps, replayed.as_deref().unwrap_or(&steps));
            let execute = |(step, issued): (&Step, &Step)| {
                cpu.mark_new(&issued.unmarked);
                // SAFETY: the caller's promise, and each step runs when the one before has finished.
                unsafe { cpu.execute(&step.operation, &step.addresses) }
            };
            let execute_all = || steps.iter().zip(issued).try_for_each(execute);
            let needs_pool = |step: &Step| {
                matches!(step.operation, Operation::Launch(_) | Operation::Library { .. })
            };
            // Entering the pool takes longer than a small kernel does, so it is done once.
            match steps.iter().any(needs_pool) {
                true => cpu.pool.for_kernels()?.install(execute_all),
                false => execute_all(),
            }
        })
    }
}

impl Cpu {
    /// Does the work of an operation that a graph can hold, unless the device has failed.
    ///
    /// # Safety
    /// The queue contract, and all the work that the operation must follow has finished.
    pub(super) unsafe fn execute(&self, operation: &Operation, at: &[usize]) -> Outcome {
        self.fault.check()?;
        let tracker = self.tracker();
        // SAFETY: the caller's promise.
        unsafe {
            match *operation {
                Operation::Copy { bytes, offset, .. } => {
                    let end = |address| End { address, owner: Some(self) };
                    self.copy(end(at[0]), end(at[1]), bytes, offset)
                }
                Operation::Builtin(ref work) => {
                    if self.machine.runs_all {
                        self.run_ptx(|machine| machine.builtin(work, at))?;
                    } else if builtin::is_small(work) {
                        builtin::perform(work, at);
                    } else {
                        self.run_in_pool("built-in", || builtin::perform(work, at))?;
                    }
                    tracker.map_or(Ok(()), |tracker| tracker.after_builtin(self, work, at))
                }
                Operation::Launch(Launch { ref function, ref grid, ref arguments }) => {
                    match &*function.0.cpu()?.kernel()? {
                        CpuKernel::Rust(name, body) => {
                            tracker.inspect(|tracker| tracker.set_written(arguments, at));
                            self.run_in_pool(name, || body(arguments, at))
                        }
                        CpuKernel::Ptx(kernel) => {
                            let marks = tracker.map(|tracker| tracker.marks);
                            self.run_ptx(|ptx| ptx.launch(kernel, grid, arguments, at, marks))?;
                            tracker.map_or(Ok(()), |one| one.after_ptx(&kernel.name, arguments, at))
                        }
                    }
                }
                Operation::Library { ref plan, alpha, beta, ref blocks } => {
                    let problem = &plan.0.cpu()?.problem;
                    let arguments = PlanArguments::new(problem, at, alpha, beta);
                    if let Some(blocks) = blocks {
                        super::attention::check_blocks(problem, &arguments, blocks)?;
                    }
                    self.run_in_pool("library", || library::solve(problem, &arguments))?;
                    tracker.map_or(Ok(()), |one| one.after_library_call(problem, &arguments))
                }
                Operation::Collective { ref member, call, offsets } => {
                    let ([from, to], member) =
                        (call.addresses(at, offsets), (**member).as_ref().0.cpu()?);
                    tracker.inspect(|one| one.set(to..to + call.bytes(member.ranks())[1]));
                    member.take_part(self, call, from, to)
                }
                Operation::HostFunction(ref function) => {
                    if let Some(tracker) = tracker {
                        tracker.before_host_function(&function.name, &function.given, at)?;
                    }
                    function.call(at)
                }
                _ => Err(mixed()),
            }
        }
    }

    /// The source starts `offset` bytes into its array.
    ///
    /// # Safety
    /// As for [`execute`](Self::execute).
    unsafe fn copy(&self, from: End, to: End, bytes: usize, offset: usize) -> Outcome {
        follow_copy(from, to, bytes, offset)?;
        // SAFETY: the caller's promise.
        let (from, to) =
            unsafe { (slice::<u8>(from.address, bytes), slice_mut(to.address, bytes)) };
        if bytes <= 4 * GRAIN {
            to.copy_from_slice(from);
            return Ok(());
        }
        let pieces = to.par_chunks_mut(GRAIN).zip(from.par_chunks(GRAIN));
        self.run_in_pool("copy", || pieces.for_each(|(to, from)| to.copy_from_slice(from)))
    }
}
