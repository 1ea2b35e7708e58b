//! Memory that other code has allocated.

use std::any::{Any, type_name};
use std::sync::Arc;
use std::time::Duration;

use bytemuck::Pod;

use crate::api::array::{Array, size_in_bytes};
use crate::api::device::Device;
use crate::api::stream::Stream;
use crate::backend::Operation;
use crate::base::error::{Call, Outcome, Result, invalid};
use crate::runtime::Buffer;

impl Device {
    /// Blocks until the owners of all the [wrapped](Stream::wrap) and [imported](Stream::import_dlpack)
    /// arrays that are gone have been dropped, which is after their work. It does not wait for arrays that go later.
    ///
    /// Call this before the code that they need shuts down, as a Python interpreter does. Hold nothing that
    /// they wait for, such as the GIL, and do not call it from one of them.
    #[track_caller]
    pub fn wait_for_deleters(&self) -> Result<()> {
        self.enter("wait_for_deleters", |_| {
            let are_dropped = self.core.owners.barrier();
            while !are_dropped() {
                self.core.backend().check_may_wait()?;
                // A device that has failed leaks its owners, so its error ends the wait.
                self.core.poll(&self.core.latest())?;
                std::thread::sleep(Duration::from_micros(100));
            }
            Ok(())
        })
    }
}

impl Stream {
    /// Makes an array of `len` elements at `pointer`, with no copy and no wait on the host.
    ///
    /// Its contents are those that the work so far on this stream leaves, so call this on the
    /// [borrowed](crate::Device::borrow_stream) stream that last used the memory. On the CPU device
    /// that is host memory.
    ///
    /// `owner` is dropped, on another thread, once the array and the graphs that use it are gone and
    /// their work has finished. A destructor that blocks there delays the device's futures. The owner is
    /// also dropped if the call fails, and is leaked if the device does.
    ///
    /// ```
    /// let mut config = anabranch::Config::default();
    /// config.device = anabranch::DeviceSelector::Cpu;
    /// let stream = anabranch::Device::open(config)?.streams().compute();
    /// let mut values = vec![1, 2, 3];
    /// // SAFETY: the vector's elements stay in place, and nothing else uses them until the wait.
    /// let values: Vec<i32> = unsafe {
    ///     let mut array = stream.wrap(values.as_mut_ptr(), values.len(), values)?;
    ///     stream.add_scalar(&mut array, 10)?;
    ///     stream.synchronize()?;
    ///     stream.release(&mut array)?
    /// };
    /// assert_eq!(values, [11, 12, 13]);
    /// # Ok::<(), anabranch::Error>(())
    /// ```
    ///
    /// # Safety
    /// The device can read and write the elements until `owner` is dropped, and on the CPU they are
    /// initialised. Other uses of them are ordered before this point of the stream, or after
    /// [`release`](Self::release), or go through the array, as [`lend`](Self::lend) does.
    #[track_caller]
    pub unsafe fn wrap<T: Pod>(
        &self,
        pointer: *mut T,
        len: usize,
        owner: impl Send + 'static,
    ) -> Result<Array<T>> {
        // SAFETY: the caller's promise.
        self.enter_uncaptured("wrap", |call| unsafe { self.wrapped(call, pointer, len, owner) })
    }

    /// # Safety
    /// As for [`wrap`](Self::wrap). If nothing writes the array, the memory need only be readable.
    pub(crate) unsafe fn wrapped<T: Pod>(
        &self,
        call: Call,
        pointer: *mut T,
        len: usize,
        owner: impl Send + 'static,
    ) -> Outcome<Array<T>> {
        let (address, bytes) = (pointer.expose_provenance(), size_in_bytes::<T>(len)?);
        if bytes > 0 {
            let usable = address > 0 && pointer.is_aligned();
            let last = address.checked_add(bytes).filter(|_| usable).ok_or_else(|| {
                let (name, alignment) = (type_name::<T>(), align_of::<T>());
                let what = format!("{len} of {name}, which are aligned to {alignment}");
                invalid("pointer", format!("{address:#x} cannot be the address of {what}"))
            })? - 1;
            let backend = self.core.device().backend();
            [address, last].into_iter().try_for_each(|at| backend.check_memory(at))?;
        }
        let buffer = Buffer::foreign(call, self.core.device(), address, bytes, Box::new(owner));
        self.core.submit_ordering(call, Operation::Nothing, &[buffer.write()])?;
        Ok(Array::of(buffer, len))
    }

    /// Gives back the owner of a [wrapped](Self::wrap) array, which is left empty. Later work on this
    /// stream comes after all the work on the array, with no wait on the host.
    ///
    /// Fails, and changes nothing, if the owner is not an `O` or if a graph or pointer table still has
    /// the array.
    ///
    /// # Safety
    /// The memory is used or freed only after this point of the stream.
    #[track_caller]
    pub unsafe fn release<O: Any>(&self, array: &mut Array<impl Pod>) -> Result<O> {
        self.enter_uncaptured("release", |call| {
            if Arc::get_mut(array.buffer_mut()).is_none() {
                return Err(invalid("array", "a graph, pointer table or loan still has it"));
            }
            let buffer = &*array.buffer_mut();
            let wrong = || invalid("array", format!("it does not wrap a {}", type_name::<O>()));
            if !buffer.is_owned_by::<O>() {
                return Err(wrong());
            }
            self.core.submit_ordering(call, Operation::Nothing, &[buffer.write()])?;
            let owner = buffer.take_owner().and_then(|owner| owner.downcast().ok());
            array.clear();
            owner.map(|owner| *owner).ok_or_else(wrong)
        })
    }
}
