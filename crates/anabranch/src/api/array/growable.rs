//! Arrays that grow in place.

use bytemuck::Pod;

use super::{Array, size_in_bytes};
use crate::api::stream::Stream;
use crate::base::error::{Result, invalid};
use crate::runtime::Buffer;

impl Stream {
    /// Like [`alloc`](Self::alloc), for an array that can [`grow`](Self::grow) to `max_len` elements.
    ///
    /// It sets aside addresses for them all, but takes memory only for those that it has. A GPU with
    /// no virtual memory management gives [`Unsupported`](crate::ErrorKind::Unsupported).
    ///
    /// Each such array has pages of its own, so one that is not empty takes at least 2 MiB.
    ///
    /// ```
    /// let stream = anabranch::Device::global()?.streams().compute();
    /// let mut x = stream.alloc_growable::<i32>(2, 1 << 30)?;
    /// stream.fill(&mut x, 1)?;
    /// stream.grow(&mut x, 3)?;
    /// stream.fill(&mut x.slice_mut(2..)?, 5)?;
    /// assert_eq!(stream.to_vec(&x)?.wait()?, [1, 1, 5]);
    /// # Ok::<(), anabranch::Error>(())
    /// ```
    #[track_caller]
    pub fn alloc_growable<T: Pod>(&self, len: usize, max_len: usize) -> Result<Array<T>> {
        self.device().enter("alloc_growable", |call| {
            if len > max_len {
                return Err(invalid("length", format!("{len} is over the most, {max_len}")));
            }
            let (most, user) = (size_in_bytes::<T>(max_len)?, self.core.user());
            let buffer =
                Buffer::growable(call, self.core.device(), len * size_of::<T>(), most, user)?;
            Ok(Array::of(buffer, len))
        })
    }

    /// Lengthens an array from [`alloc_growable`](Self::alloc_growable) to `len` elements, of which the
    /// new ones are unspecified. If that fails, the array is as it was.
    ///
    /// Nothing moves, so pending work, graphs and pointer tables go on using the elements that they
    /// had. This cannot be done in a capture.
    #[track_caller]
    pub fn grow<T: Pod>(&self, array: &mut Array<T>, len: usize) -> Result<()> {
        self.enter_uncaptured("grow", |_| {
            self.check_owns("array", array.device())?;
            let (old, bytes) = (array.len(), size_in_bytes::<T>(len)?);
            let buffer = array.buffer_mut();
            if !buffer.is_growable() {
                return Err(invalid("array", "it does not come from `alloc_growable`"));
            }
            if len < old {
                return Err(invalid("length", format!("{len} is less than the array's {old}")));
            }
            if bytes > buffer.bytes() {
                let most = buffer.bytes() / size_of::<T>();
                return Err(invalid("length", format!("{len} is over the most, {most}")));
            }
            buffer.grow(bytes)?;
            array.len = len;
            Ok(())
        })
    }
}
