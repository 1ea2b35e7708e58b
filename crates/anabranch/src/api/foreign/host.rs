//! Host functions as operations.

use std::sync::Arc;

use super::operands::{Operands, Saved};
use crate::api::kernel::Accesses;
use crate::api::stream::Stream;
use crate::backend::{ArgumentList, Operation};
use crate::base::error::{Result, invalid};
use crate::base::memory::Space;
use crate::runtime::Access;

impl Stream {
    /// Runs `function` on another host thread when its turn comes, with the operands as slices.
    ///
    /// On a GPU the operands must be pinned. The function holds up its stream, may be run one at a
    /// time with those of other streams, and cannot use any device. It can fan out with `rayon`, on
    /// threads of its own that cannot use a device either. It must not wait for any other thread that
    /// uses one, since that thread may be waiting for it. If it panics, the device fails.
    ///
    /// Dropping a device's last handle waits for the functions that are still queued. Where it cannot, as in a
    /// host function, the exit of the process does. For a device that is still open, or a GPU that is still
    /// waiting for the CPU's work, the exit may give up after two seconds, so that a stuck program can end.
    ///
    /// ```
    /// let device = anabranch::Device::global()?;
    /// let stream = device.streams().compute();
    /// let mut values = device.pinned::<i32>(3)?;
    /// stream.sequence(&mut values, 1)?;
    /// stream.host_function("reverse", &mut values, |values| values.reverse())?;
    /// assert_eq!(*values.read()?, [3, 2, 1]);
    /// # Ok::<(), anabranch::Error>(())
    /// ```
    #[track_caller]
    pub fn host_function<'a, O: Operands<'a>>(
        &self,
        name: &str,
        operands: O,
        function: impl for<'s> Fn(O::Slices<'s>) + Send + Sync + 'static,
    ) -> Result<()> {
        self.enter("host_function", |call| {
            let (mut accesses, mut list) = (Accesses::default(), ArgumentList::default());
            let saved = operands.bind(&mut accesses, &mut list);
            let is_pinned = accesses.0.iter().all(|access| access.buffer.space() == Space::Pinned);
            if !is_pinned && !self.core.device().backend().capabilities().runs_on_host {
                return Err(invalid(
                    "operand",
                    "on a GPU, a host function can use only pinned arrays",
                ));
            }
            let given = accesses.0.iter().map(Access::extent).collect();
            let pool = self.core.device().cpu_pool().clone();
            let bound = Arc::new(move |at: &[usize]| {
                // SAFETY: this is called only while the operation runs, with its addresses.
                function(unsafe { saved.slices(&list, at) })
            });
            let operation = Operation::host_function(name, given, move |at| {
                let (bound, at) = (bound.clone(), at.to_vec());
                pool.run_host_function(move || bound(&at))
            });
            // SAFETY: the function gets the accesses as slices, and the host can address them all.
            unsafe { self.core.submit(call.labelled(name), &operation, &accesses.0) }
        })
    }
}
