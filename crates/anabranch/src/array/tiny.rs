//! Copies of a few kilobytes between a GPU and ordinary host memory.
//!
//! Such a copy takes less time than handing over from one stream to another. So the copy streams leave
//! it to the compute stream, if that delays neither the copy nor anything else.

use std::sync::atomic::{AtomicU32, Ordering};

use super::PinnedArray;
use crate::backend::Space;
use crate::backend::cpu::slice;
use crate::device::Access;
use crate::error::{Call, Outcome};
use crate::memory::User;
use crate::stream::Stream;
use crate::timeline::Lane;

const TINY: usize = 4 << 10;
/// How often the host looks for a download's flag before it asks the driver, which reports faults.
const LOOKS: usize = 2000;

fn variant() -> u32 {
    static V: std::sync::OnceLock<u32> = std::sync::OnceLock::new();
    *V.get_or_init(|| std::env::var("VARIANT").map_or(1, |v| v.parse().unwrap()))
}

impl Stream {
    /// The compute stream, if this is the idle `copy_lane` and the copy would have nothing ahead of it
    /// there but the operation that it must follow anyway.
    pub(super) fn shortcut(&self, copy_lane: &Lane, array: &Access) -> Option<Stream> {
        let (core, lane) = (&self.device.0, &*self.lane);
        let eligible = variant() > 0
            && (1..=TINY).contains(&array.range.len())
            && array.buffer.space == Space::Device
            && std::ptr::eq(lane, copy_lane)
            && self.device.is_gpu()
            && array.buffer.device == self.device
            && self.check_usable().is_ok()
            && self.active_recording().is_none();
        if !eligible {
            return None;
        }
        let (compute, idle) =
            (&core.group.compute, |lane: &Lane| core.timelines.is_finished(lane.latest()));
        let direct = match array.buffer.pending(array.range.clone(), array.write)[..] {
            [] => idle(compute),
            [only] => only == compute.latest(),
            _ => false,
        };
        (direct && (std::ptr::eq(lane, &**compute) || idle(lane)))
            .then(|| Stream::permanent(&self.device, compute))
    }

    /// Downloads, and learns of the end from a flag behind the bytes, which is sooner than from the driver.
    pub(super) fn download_tiny(&self, call: Call, from: Access, bytes: &mut [u8]) -> Outcome {
        let (len, flag_offset) = (bytes.len(), bytes.len().next_multiple_of(size_of::<u32>()));
        let mut staged =
            PinnedArray::<u8>::new(call, &self.device, flag_offset + size_of::<u32>())?;
        let to = staged.view_mut().write();
        let address = to.buffer.address(User::Host)?;
        // SAFETY: the flag is aligned, in a block that is idle and ours until this returns.
        let flag = unsafe {
            AtomicU32::from_ptr(std::ptr::with_exposed_provenance_mut(address + flag_offset))
        };
        flag.store(0, Ordering::Release);
        // SAFETY: the copy and the flag lie in the two accesses, and the host only loads the flag.
        let stamp = self.issue(call, &[from, to], None, |queue, at| unsafe {
            queue.copy(at[0], at[1], len, variant() == 2)?;
            if variant() == 3 {
                return Ok(());
            }
            queue.cuda()?.raise(at[1] + flag_offset)
        })?;
        let raised = || {
            std::hint::spin_loop();
            flag.load(Ordering::Acquire) == 1
        };
        let timelines = &self.device.0.timelines;
        if variant() != 3 && (0..LOOKS).any(|_| raised()) {
            timelines.seen(stamp)?
        } else {
            timelines.wait(stamp)?
        }
        // SAFETY: the copy has finished, and nobody else knows the block.
        bytes.copy_from_slice(unsafe { slice(address, len) });
        Ok(())
    }
}
