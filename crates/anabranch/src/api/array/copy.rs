//! Copies between arrays, on one device or two.

use bytemuck::Pod;

use super::{Array, AsView, AsViewMut, View, ViewMut};
use crate::api::stream::Stream;
use crate::base::error::{Call, Outcome, Result, check_len};
use crate::transfer;

impl Stream {
    /// Copies between two arrays, pinned arrays or views of the same length, without blocking.
    ///
    /// One of the two may belong to another device, whose device-to-device stream then takes part.
    #[track_caller]
    pub fn copy<T: Pod>(&self, from: &impl AsView<T>, to: &mut impl AsViewMut<T>) -> Result<()> {
        self.enter("copy", |call| self.copy_view(call, from.as_view(), to.as_view_mut()))
    }

    /// A new array on this stream's device, with the contents of `from`.
    #[track_caller]
    pub fn duplicate<T: Pod>(&self, from: &impl AsView<T>) -> Result<Array<T>> {
        let from = from.as_view();
        self.enter("duplicate", |call| {
            let mut to = self.allocate(call, from.len())?;
            self.copy_view(call, from, to.view_mut())?;
            Ok(to)
        })
    }

    #[inline]
    pub(super) fn copy_view<T>(&self, call: Call, from: View<T>, to: ViewMut<T>) -> Outcome {
        check_len("the destination", from.len(), to.len())?;
        // SAFETY: the lengths are equal, and a mutable view overlaps no other.
        unsafe { transfer::copy(call, &self.core, from.read(), to.write()) }
    }
}
