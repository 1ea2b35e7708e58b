//! Entering and leaving functions.
//!
//! A function's registers have fixed rows. So a lane that enters a function which it is already in saves
//! them, and gets them back when it leaves.

use super::block::Context;
use super::gang::{Frame, Gang, Path};
use super::{Attempt, mistake};
use crate::checks::{Event, stack_place};
use crate::error::FaultKind;
use crate::ir::{Call, Op, Slot};
use crate::kernel::Kernel;
use crate::limits::{CALL_DEPTH, REGISTERS, STACK_BYTES};
use crate::masks::Masks;
use crate::registers::{LANES, Location, Registers, first_lane, groups, lanes_of};
use crate::types::window;

/// The calls that one lane is in.
#[derive(Clone, Default)]
pub struct Calls {
    /// For each: the step that made it, the function, and whether that function's registers were saved.
    made: Vec<(usize, usize, bool)>,
    saved: Vec<u64>,
}

fn registers_of(kernel: &Kernel, function: usize) -> impl DoubleEndedIterator<Item = Location> {
    let [narrow, wide] = kernel.frames[function].clone();
    let wide = wide.step_by(2).map(|row| Location::new(row, true, true));
    narrow.map(|row| Location::new(row, false, true)).chain(wide)
}

impl Gang {
    /// Takes the lanes of `path`, which are of one warp and at `call`, into the function. An indirect one is at `address`.
    pub fn call(
        &mut self,
        registers: &mut Registers,
        context: &mut Context,
        call: &Call,
        address: u64,
        path: Path,
    ) -> Attempt {
        let (kernel, warp) = (context.run.kernel, registers.warp);
        let mask = path.lanes.0[warp];
        let fail = |message| mistake(FaultKind::Other, first_lane(mask), message);
        let indirect =
            || kernel.linked.get(&(address.wrapping_sub(window::FUNCTIONS) as usize)).copied();
        let Some(function @ 1..) = call.callee.or_else(indirect) else {
            return fail(format!("a call to {address:#x}, which is no function's address"));
        };
        let (caller, callee) = (&kernel.functions[call.caller], &kernel.functions[function]);
        let agree = |ours: &[Slot], theirs: &[Slot]| {
            ours.iter().map(|one| one.bytes).eq(theirs.iter().map(|one| one.bytes))
        };
        if !agree(&call.arguments, &callee.parameters) || !agree(&call.results, &callee.results) {
            return fail("a call to a function with other parameters".into());
        }
        let (depth, stack) = (path.frame.depth + 1, path.frame.stack + caller.stack_bytes as u32);
        self.warps[warp].calls.resize_with(LANES, Calls::default);
        for lane in lanes_of(mask) {
            let calls = &mut self.warps[warp].calls[lane];
            let saves = calls.made.iter().rev().any(|made| made.1 == function);
            calls.made.push((path.pc, function, saves));
            if saves {
                calls
                    .saved
                    .extend(registers_of(kernel, function).map(|at| registers.lane(at, lane)));
            }
            if depth > CALL_DEPTH
                || calls.saved.len() > REGISTERS
                || stack as usize + callee.stack_bytes > STACK_BYTES
            {
                return fail(format!(
                    "a stack overflow: a thread has at most {CALL_DEPTH} calls, {REGISTERS} registers and {STACK_BYTES} bytes"
                ));
            }
        }
        let frame = Frame { function: function as u32, depth, stack };
        let inner = Path { pc: callee.code.start, frame, ..path };
        self.enter(context, &inner);
        self.copy_slots(
            context,
            (warp, mask),
            (path.frame, &call.arguments),
            (frame, &callee.parameters),
        );
        self.push(inner);
        Ok(())
    }

    /// Takes each lane that `path` has in one warp back to where it was called from.
    pub fn leave(&mut self, registers: &mut Registers, context: &mut Context, path: Path) {
        let (kernel, inner, mut callers) = (context.run.kernel, path.frame, [0; LANES]);
        let (warp, mask) = (registers.warp, path.lanes.0[registers.warp]);
        for lane in lanes_of(mask) {
            let calls = &mut self.warps[warp].calls[lane];
            let (pc, function, has_saved) = calls.made.pop().unwrap_or_default();
            callers[lane] = pc;
            for at in registers_of(kernel, function).rev().take_while(|_| has_saved) {
                registers.set_lane(at, lane, calls.saved.pop().unwrap_or_default());
                context.checks.tell(Event::Restored {
                    warp: self.first + warp,
                    lane,
                    register: at,
                });
            }
        }
        for (pc, mask) in groups(callers, mask) {
            let Op::Call(call) = &kernel.code[pc].op else { continue };
            let stack = inner.stack - kernel.functions[call.caller].stack_bytes as u32;
            let frame = Frame { function: call.caller as u32, depth: inner.depth - 1, stack };
            let results = &kernel.functions[inner.function as usize].results;
            self.copy_slots(context, (warp, mask), (inner, results), (frame, &call.results));
            self.push(Path { pc: pc + 1, lanes: Masks::of(warp, mask), frame, ..path });
        }
    }

    /// Each slot starts at a multiple of 8 bytes, and has the rest of its last word to itself.
    fn copy_slots(
        &mut self,
        context: &mut Context,
        (warp, lanes): (usize, u32),
        from: (Frame, &[Slot]),
        to: (Frame, &[Slot]),
    ) {
        for (source, target) in from.1.iter().zip(to.1) {
            for word in (0..source.bytes).step_by(8) {
                let from = from.0.stack as usize + source.offset + word;
                let to = to.0.stack as usize + target.offset + word;
                for lane in lanes_of(lanes) {
                    self.warps[warp].stack[stack_place(to, lane) / 8] =
                        self.warps[warp].stack[stack_place(from, lane) / 8];
                }
                context.checks.tell(Event::Passed { warp: self.first + warp, lanes, from, to });
            }
        }
    }
}
