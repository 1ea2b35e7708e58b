//! The functions that CUDA provides to kernels.

use super::memory::Memory;
use super::print::Thread;
use super::{Attempt, mistake};
use crate::checks::Event;
use crate::error::FaultKind;
use crate::ir::External;
use crate::kernel::Step;
use crate::limits::PRINTED_BYTES;
use crate::registers::{Registers, lanes_of};

impl Memory<'_, '_> {
    pub fn call(
        &mut self,
        function: External,
        step: &Step,
        registers: &mut Registers,
        mask: u32,
    ) -> Attempt {
        let launch = self.context.run.launch;
        self.warp = registers.warp;
        for lane in lanes_of(mask) {
            let argument = |place: usize| registers.lane(step.inputs()[place], lane);
            let mut thread = Thread { memory: self, lane };
            let result = match function {
                External::Print => {
                    let format = thread.string(argument(0), PRINTED_BYTES)?;
                    let (text, count) = thread.format(&format, argument(1))?;
                    launch.print.inspect(|print| print(&text));
                    count
                }
                External::AssertionFailed => {
                    let condition = thread.string(argument(0), PRINTED_BYTES)?;
                    let (file, line) = (thread.string(argument(1), PRINTED_BYTES)?, argument(2));
                    let message = format!("the assertion `{condition}` of {file}:{line} failed");
                    return mistake(FaultKind::Assertion, lane, message);
                }
                External::Malloc => {
                    let bytes = argument(0) as usize;
                    let start = launch.heap.and_then(|heap| heap.allocate(bytes));
                    start.inspect(|&start| {
                        self.context.checks.tell(Event::Allocated(start..start + bytes))
                    });
                    start.unwrap_or(0) as u64
                }
                External::Free => match argument(0) as usize {
                    address
                        if address == 0 || launch.heap.is_some_and(|heap| heap.free(address)) =>
                    {
                        0
                    }
                    address => {
                        let message = format!(
                            "a free of {address:#x}, which malloc did not give or is already free"
                        );
                        return mistake(FaultKind::Other, lane, message);
                    }
                },
            };
            registers.set_lane(step.operands[0], lane, result);
        }
        Ok(())
    }
}
