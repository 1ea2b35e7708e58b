//! Changing an array's length, and copies that do.

use bytemuck::Pod;

use super::{Array, AsView, ViewMut};
use crate::api::stream::Stream;
use crate::base::error::{Call, Outcome, Result, system};
use crate::base::memory::Space;
use crate::runtime::Buffer;

/// What an array holds after [`Stream::resize`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Resize {
    /// Zeros, even if the length did not change.
    Zeroed,
    /// Any values.
    Unspecified,
    /// Its old elements, as far as they fit, then zeros.
    Kept,
}

impl<T> Array<T> {
    /// Frees the memory and leaves the array empty.
    pub fn clear(&mut self) {
        let old = self.parts().0;
        let empty = Buffer::deferred(Call::new("clear"), old.device(), Space::Device, 0);
        empty.set_name(old.name());
        *self = Self::of(empty, 0);
    }
}

impl Stream {
    /// Gives `array` a new length. If that fails, the array is as it was.
    ///
    /// A different length means different memory: graphs and pointer tables keep the old, and the
    /// new cannot [`grow`](Self::grow) in place.
    ///
    /// In a capture the length changes at once, and stays so even if the capture fails. Until a replay,
    /// an array that had elements before the capture holds them as far as they fit, then zeros.
    #[track_caller]
    pub fn resize<T: Pod>(&self, array: &mut Array<T>, len: usize, contents: Resize) -> Result<()> {
        self.enter("resize", |call| {
            let keeps = contents == Resize::Kept;
            self.refit(call, array, len, keeps, |old, new| match (contents, old) {
                (Resize::Kept, Some(old)) => self.carry_over(call, old, new),
                (Resize::Zeroed, _) => self.fill_with(call, new.view_mut(), T::zeroed()),
                _ => Ok(()),
            })
        })
    }

    /// Like [`copy`](Self::copy), but gives `to` the length of `from`.
    #[track_caller]
    pub fn assign<T: Pod>(&self, from: &impl AsView<T>, to: &mut Array<T>) -> Result<()> {
        let from = from.as_view();
        self.enter("assign", |call| {
            self.refit(call, to, from.len(), false, |_, to| {
                self.copy_view(call, from, to.view_mut())
            })
        })
    }

    /// Like [`upload`](Self::upload), but gives `to` the length of `values`.
    #[track_caller]
    pub fn assign_slice<T: Pod>(&self, values: &[T], to: &mut Array<T>) -> Result<()> {
        self.enter("assign_slice", |call| {
            self.refit(call, to, values.len(), false, |_, to| {
                self.upload_to(call, values, to.view_mut())
            })
        })
    }

    /// Like [`download`](Self::download), but gives `values` the length of `from`.
    #[track_caller]
    pub fn download_vec<T: Pod>(&self, from: &impl AsView<T>, values: &mut Vec<T>) -> Result<()> {
        let from = from.as_view();
        self.enter_uncaptured("download_vec", |call| {
            self.check_owns("array", from.device())?;
            let missing = from.len().saturating_sub(values.len());
            values.try_reserve(missing).map_err(|error| system("grow a Vec", error))?;
            values.resize(from.len(), T::zeroed());
            self.download_from(call, from, values)
        })
    }

    /// Lets `write` fill `array`, or a new one of `len` elements, which then replaces the old one.
    /// It `keeps` the old elements, or ignores them.
    fn refit<T: Pod>(
        &self,
        call: Call,
        array: &mut Array<T>,
        len: usize,
        keeps: bool,
        write: impl FnOnce(Option<&Array<T>>, &mut Array<T>) -> Outcome,
    ) -> Outcome {
        self.check_owns("array", array.device())?;
        if len == array.len() {
            return write(None, array);
        }
        let mut new = self.allocate(call, len)?;
        new.buffer.set_name(array.buffer.name());
        write(Some(array), &mut new)?;
        // A failed capture cannot give the old memory back, since others may have seen the new length
        // by then. So what a second attempt would need goes into the new memory now.
        if self.core.is_capturing() && (array.buffer.has_memory() || keeps && array.is_empty()) {
            Self { core: self.core.ignoring_captures() }.carry_over(call, array, &mut new)?;
        }
        *array = new;
        Ok(())
    }

    /// Fills `new` with the elements of `old`, as far as they fit, then zeros.
    fn carry_over<T: Pod>(&self, call: Call, old: &Array<T>, new: &mut Array<T>) -> Outcome {
        let kept = old.len().min(new.len());
        self.copy_view(call, old.view().part(..kept)?, ViewMut(new.view().part(..kept)?))?;
        self.fill_with(call, ViewMut(new.view().part(kept..)?), T::zeroed())
    }
}
