//! Copies between arrays and ordinary host memory.

use bytemuck::Pod;

use super::{Array, AsView, AsViewMut, PinnedArray, View, ViewMut, bytes_of, bytes_of_mut};
use crate::api::stream::{Pending, Stream};
use crate::base::error::{Call, Outcome, Result, check_len, system};
use crate::transfer;

impl Stream {
    /// A new array that holds a copy of `values`. See [`upload`](Self::upload).
    #[track_caller]
    pub fn array_from<T: Pod>(&self, values: &[T]) -> Result<Array<T>> {
        self.enter("array_from", |call| self.uploaded(call, values))
    }

    /// Copies `values` to an array or view of the same length, and returns once they may be reused.
    ///
    /// Up to 4 MiB are set aside at once. More are fed to the device in pieces, so the call then
    /// lasts until this stream has taken most of them. In a capture, the graph keeps a copy.
    ///
    /// Other threads' work comes before all the pieces or after them. For that, the pieces of an array that
    /// a graph or a pointer table also has are gathered in device memory first. If the pool is nearly full
    /// they go one at a time instead, which is slower. The same holds for downloads.
    ///
    /// The values pass through pinned memory. If other threads' copies have taken all that the
    /// [limit](crate::Config::pinned_limit) allows, this waits for its turn, as downloads do.
    #[track_caller]
    pub fn upload<T: Pod>(&self, values: &[T], to: &mut impl AsViewMut<T>) -> Result<()> {
        self.enter("upload", |call| self.upload_to(call, values, to.as_view_mut()))
    }

    /// Copies an array or view to a slice of the same length, and blocks until it is there.
    #[track_caller]
    pub fn download<T: Pod>(&self, from: &impl AsView<T>, values: &mut [T]) -> Result<()> {
        self.enter_uncaptured("download", |call| self.download_from(call, from.as_view(), values))
    }

    /// Starts to copy an array or view to a new `Vec`, without blocking.
    ///
    /// All of it passes through pinned memory at once; [`download`](Self::download) needs little.
    #[track_caller]
    pub fn to_vec<T: Pod>(&self, from: &impl AsView<T>) -> Result<Pending<Vec<T>>> {
        let from = from.as_view();
        self.enter_uncaptured("to_vec", |call| {
            self.fetch(call, from, |values| {
                let mut vec = Vec::new();
                vec.try_reserve_exact(values.len())
                    .map_err(|error| system("allocate a Vec", error))?;
                vec.extend_from_slice(values);
                Ok(vec)
            })
        })
    }

    /// Starts a download whose result is what `convert` makes of the elements.
    pub(crate) fn fetch<T: Pod, R>(
        &self,
        call: Call,
        from: View<T>,
        convert: impl FnOnce(&[T]) -> Outcome<R> + Send + Sync + 'static,
    ) -> Outcome<Pending<R>> {
        self.check_owns("array", from.device())?;
        let mut staged = PinnedArray::<T>::new(call, self.device(), from.len())?;
        self.copy_view(call, from, staged.view_mut())?;
        let all = staged.view().read();
        let stamps = all.buffer.pending(all.range, false);
        Ok(Pending::new(call, self.device(), stamps, move || convert(&staged.borrow()?)))
    }

    pub(crate) fn uploaded<T: Pod>(&self, call: Call, values: &[T]) -> Outcome<Array<T>> {
        let mut array = self.allocate(call, values.len())?;
        self.upload_to(call, values, array.view_mut())?;
        Ok(array)
    }

    pub(super) fn upload_to<T: Pod>(&self, call: Call, values: &[T], to: ViewMut<T>) -> Outcome {
        check_len("the destination", values.len(), to.len())?;
        transfer::upload(call, &self.core, bytes_of(values), to.write())
    }

    pub(crate) fn download_from<T: Pod>(
        &self,
        call: Call,
        from: View<T>,
        values: &mut [T],
    ) -> Outcome {
        check_len("the destination", from.len(), values.len())?;
        transfer::download(call, &self.core, from.read(), bytes_of_mut(values))
    }
}
