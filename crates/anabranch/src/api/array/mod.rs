//! Typed arrays in device and pinned memory, and the copies between them.

mod block_copy;
mod copy;
mod growable;
mod host;
mod owned;
mod paged;
mod pinned;
mod resize;
mod table;
mod view;

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use bytemuck::Pod;
pub use owned::{OwnedView, OwnedViewMut};
pub use paged::{BlockSet, Paged, PagedMut};
pub use pinned::{HostMut, HostRef, PinnedArray};
pub use resize::Resize;
use smallvec::SmallVec;
pub use table::PointerTable;
pub(crate) use view::Sealed;
pub use view::{AsView, AsViewMut, View, ViewMut};

use crate::api::stream::Stream;
use crate::backend::{Builtin, Operation};
use crate::base::error::{Call, ErrorKind, Outcome, Result, invalid};
use crate::runtime::{ALIGNMENT, Buffer};

/// Elements in a device's memory, usable on any of its streams and from any thread.
///
/// Dropping an array never blocks, and its memory is reused only in order after the work that uses it.
pub struct Array<T> {
    buffer: Arc<Buffer>,
    len: usize,
    _elements: PhantomData<fn() -> T>,
}

view::owner!(Array);

impl<T> Array<T> {
    /// `buffer` is in device space, and has the size and alignment of `len` elements.
    pub(crate) fn of(buffer: Arc<Buffer>, len: usize) -> Self {
        Self { buffer, len, _elements: PhantomData }
    }

    /// The buffer and the number of elements.
    #[inline]
    fn parts(&self) -> (&Arc<Buffer>, usize) {
        (&self.buffer, self.len)
    }

    pub(crate) fn buffer_mut(&mut self) -> &mut Arc<Buffer> {
        &mut self.buffer
    }
}

impl Stream {
    /// An array whose contents are unspecified, but safe to read. This stream can use it soonest.
    #[track_caller]
    #[inline]
    pub fn alloc<T: Pod>(&self, len: usize) -> Result<Array<T>> {
        self.device().enter("alloc", |call| self.allocate(call, len))
    }

    #[inline]
    pub(crate) fn allocate<T: Pod>(&self, call: Call, len: usize) -> Outcome<Array<T>> {
        Ok(Array::of(self.core.allocate(call, size_in_bytes::<T>(len)?)?, len))
    }

    pub(crate) fn fill_with<T: Pod>(&self, call: Call, to: ViewMut<T>, value: T) -> Outcome {
        let (len, access) = (to.len(), to.write());
        if access.range.is_empty() {
            return Ok(());
        }
        let element = SmallVec::from_slice(bytemuck::bytes_of(&value));
        let fill = Operation::Builtin(Builtin::Fill { len, element });
        // SAFETY: the fill writes the one access.
        unsafe { self.core.submit(call, &fill, &[access]) }
    }
}

#[inline]
pub(crate) fn size_in_bytes<T>(len: usize) -> Outcome<usize> {
    if align_of::<T>() > ALIGNMENT {
        let reason =
            format!("it needs an alignment of {} bytes, over {ALIGNMENT}", align_of::<T>());
        return Err(invalid("element type", reason));
    }
    let element_size = size_of::<T>();
    let bytes = len.checked_mul(element_size).filter(|&bytes| bytes <= isize::MAX as usize);
    bytes.ok_or_else(|| Box::new(ErrorKind::SizeOverflow { len, element_size }))
}

/// Unlike `bytemuck`'s cast, this takes elements of no size.
fn bytes_of<T: Pod>(values: &[T]) -> &[u8] {
    bytemuck::try_cast_slice(values).unwrap_or_default()
}

fn bytes_of_mut<T: Pod>(values: &mut [T]) -> &mut [u8] {
    bytemuck::try_cast_slice_mut(values).unwrap_or_default()
}
