//! Borrowed ranges of arrays.

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Bound, RangeBounds};
use std::sync::Arc;

use bytemuck::Pod;

use crate::api::device::Device;
use crate::api::stream::Pending;
use crate::base::error::{Call, ErrorKind, Outcome, Result, invalid};
use crate::runtime::{Access, Buffer, Mode};

/// A range of an array that operations may read.
pub struct View<'a, T> {
    buffer: &'a Arc<Buffer>,
    /// In bytes.
    start: usize,
    len: usize,
    _elements: PhantomData<fn() -> T>,
}

/// A range of an array that operations may write. Work on disjoint views is independent.
pub struct ViewMut<'a, T>(pub(super) View<'a, T>);

pub trait Sealed<T> {}
pub trait SealedMut<T> {}

/// What an operation can read: an array, a pinned array or a view.
pub trait AsView<T>: Sealed<T> {
    /// All the elements.
    fn as_view(&self) -> View<'_, T>;
}

/// What an operation can write: an array, a pinned array or a mutable view. Nothing else can implement it.
///
/// ```compile_fail,E0277
/// struct Local;
/// impl anabranch::AsViewMut<Local> for anabranch::View<'_, Local> {
///     fn as_view_mut(&mut self) -> anabranch::ViewMut<'_, Local> { unimplemented!() }
/// }
/// ```
pub trait AsViewMut<T>: AsView<T> + SealedMut<T> {
    /// All the elements.
    fn as_view_mut(&mut self) -> ViewMut<'_, T>;
}

impl<'a, T> View<'a, T> {
    #[inline]
    pub(super) fn new(buffer: &'a Arc<Buffer>, start: usize, len: usize) -> Self {
        Self { buffer, start, len, _elements: PhantomData }
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The device that owns the memory.
    pub fn device(&self) -> &'a Device {
        Device::from_ref(self.buffer.device())
    }

    /// A part of this view.
    #[track_caller]
    pub fn slice(self, range: impl RangeBounds<usize>) -> Result<Self> {
        Call::run("slice", |_| self.part(range))
    }

    /// The same bytes as elements of another type, whose size must divide their number and offset.
    #[track_caller]
    pub fn cast<U: Pod>(self) -> Result<View<'a, U>> {
        Call::run("cast", |_| {
            let (start, bytes, size) = (self.start, self.bytes(), size_of::<U>());
            super::size_in_bytes::<U>(0)?;
            if size == 0 || !start.is_multiple_of(size) || !bytes.is_multiple_of(size) {
                return Err(invalid(
                    "cast",
                    format!(
                        "{bytes} bytes at offset {start} are not whole elements of {size} bytes"
                    ),
                ));
            }
            let (found, needed) = (self.read().alignment(), align_of::<U>());
            if found < needed {
                let reason = format!("the memory is aligned to {found} bytes, not {needed}");
                return Err(invalid("cast", reason));
            }
            Ok(View::new(self.buffer, start, bytes / size))
        })
    }

    /// Resolves once all the writes issued so far to these elements have finished.
    #[track_caller]
    pub fn ready(self) -> Pending<()> {
        Pending::until_free(Call::new("ready"), self.read())
    }

    /// The same elements, for operations to write. This serves bindings to other languages, which check
    /// at run time what `&mut` proves here. From then on, large [uploads](crate::Stream::upload) and
    /// downloads of the array allow for other threads' work on it.
    ///
    /// # Safety
    /// The memory may be written: it is not that of a [`ReadOnlyArray`](crate::dlpack::ReadOnlyArray). No
    /// operation or pointer table gets the result together with another operand that overlaps it, unless both are
    /// written and become raw pointers, as they do for CUDA code and foreign code but not for a Rust body.
    #[doc(hidden)]
    #[inline]
    pub unsafe fn assume_mut(self) -> ViewMut<'a, T> {
        self.buffer.mark_aliased();
        ViewMut(self)
    }

    pub(crate) fn part(self, range: impl RangeBounds<usize>) -> Outcome<Self> {
        let start = match range.start_bound() {
            Bound::Included(&start) => Some(start),
            Bound::Excluded(start) => start.checked_add(1),
            Bound::Unbounded => Some(0),
        };
        let end = match range.end_bound() {
            Bound::Included(last) => last.checked_add(1),
            Bound::Excluded(&end) => Some(end),
            Bound::Unbounded => Some(self.len),
        };
        match (start, end) {
            (Some(start), Some(end)) if start <= end && end <= self.len => {
                Ok(Self::new(self.buffer, self.start + start * size_of::<T>(), end - start))
            }
            _ => {
                let [start, end] = [start, end].map(|bound| bound.unwrap_or(usize::MAX));
                Err(Box::new(ErrorKind::OutOfBounds { start, end, len: self.len }))
            }
        }
    }

    #[inline]
    pub(crate) fn bytes(self) -> usize {
        self.len * size_of::<T>()
    }

    #[inline]
    pub(crate) fn read(self) -> Access<'a> {
        Access {
            buffer: self.buffer,
            range: self.start..self.start + self.bytes(),
            mode: Mode::Read,
            paging: None,
        }
    }
}

impl<'a, T> ViewMut<'a, T> {
    /// The number of elements.
    pub fn len(&self) -> usize {
        self.0.len
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.0.len == 0
    }

    /// The device that owns the memory.
    pub fn device(&self) -> &'a Device {
        self.0.device()
    }

    /// A part of this view, to read.
    #[track_caller]
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<View<'_, T>> {
        self.0.slice(range)
    }

    /// A part of this view, to write.
    #[track_caller]
    pub fn slice_mut(&mut self, range: impl RangeBounds<usize>) -> Result<ViewMut<'_, T>> {
        self.0.slice(range).map(ViewMut)
    }

    /// The elements before `middle`, and the rest.
    #[track_caller]
    pub fn split_at(self, middle: usize) -> Result<(Self, Self)> {
        Call::run("split_at", |_| Ok((Self(self.0.part(..middle)?), Self(self.0.part(middle..)?))))
    }

    /// Like [`View::cast`].
    #[track_caller]
    pub fn cast<U: Pod>(self) -> Result<ViewMut<'a, U>> {
        self.0.cast().map(ViewMut)
    }

    pub(crate) fn into_view(self) -> View<'a, T> {
        self.0
    }

    #[inline]
    pub(crate) fn write(&self) -> Access<'a> {
        self.0.read().with_mode(Mode::Write)
    }
}

impl<T> Clone for View<'_, T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for View<'_, T> {}

impl<T> fmt::Debug for View<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "[{}; {}] on {}", std::any::type_name::<T>(), self.len, self.device())
    }
}

impl<T> fmt::Debug for ViewMut<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl<T> Sealed<T> for View<'_, T> {}

impl<T> AsView<T> for View<'_, T> {
    fn as_view(&self) -> View<'_, T> {
        *self
    }
}

impl<T> Sealed<T> for ViewMut<'_, T> {}
impl<T> SealedMut<T> for ViewMut<'_, T> {}

impl<T> AsView<T> for ViewMut<'_, T> {
    fn as_view(&self) -> View<'_, T> {
        self.0
    }
}

impl<T> AsViewMut<T> for ViewMut<'_, T> {
    fn as_view_mut(&mut self) -> ViewMut<'_, T> {
        ViewMut(self.0)
    }
}

impl<T, V: AsView<T>> Sealed<T> for Arc<V> {}

impl<T, V: AsView<T>> AsView<T> for Arc<V> {
    #[inline]
    fn as_view(&self) -> View<'_, T> {
        V::as_view(self)
    }
}

/// Gives a type its views. Its `parts` method returns its buffer and its length.
macro_rules! owner {
    ($name:ident) => {
        impl<T> $name<T> {
            /// The number of elements.
            pub fn len(&self) -> usize {
                self.parts().1
            }

            /// Whether there are no elements.
            pub fn is_empty(&self) -> bool {
                self.len() == 0
            }

            /// The device that owns the memory.
            pub fn device(&self) -> &crate::Device {
                self.view().device()
            }

            /// Names the array in [traces](crate::Profiler) and
            /// [memory reports](crate::Device::memory_report). The first 200 characters count.
            pub fn set_name(&self, name: &str) {
                self.parts().0.set_name(Some(crate::trace::shorten(name).into()));
            }

            /// Calls [`set_name`](Self::set_name), and returns the array.
            #[must_use]
            pub fn named(self, name: &str) -> Self {
                self.set_name(name);
                self
            }

            /// All the elements, for operations to read.
            #[inline]
            pub fn view(&self) -> View<'_, T> {
                let (buffer, len) = self.parts();
                View::new(buffer, 0, len)
            }

            /// All the elements, for operations to write.
            #[inline]
            pub fn view_mut(&mut self) -> ViewMut<'_, T> {
                ViewMut(self.view())
            }

            /// Some of the elements, for operations to read.
            #[track_caller]
            pub fn slice(&self, range: impl std::ops::RangeBounds<usize>) -> Result<View<'_, T>> {
                self.view().slice(range)
            }

            /// Some of the elements, for operations to write.
            #[track_caller]
            pub fn slice_mut(
                &mut self,
                range: impl std::ops::RangeBounds<usize>,
            ) -> Result<ViewMut<'_, T>> {
                self.view().slice(range).map(ViewMut)
            }

            /// The elements before `middle` and the rest, which can be written independently.
            #[track_caller]
            pub fn split_at_mut(
                &mut self,
                middle: usize,
            ) -> Result<(ViewMut<'_, T>, ViewMut<'_, T>)> {
                self.view_mut().split_at(middle)
            }

            /// Resolves once all the writes issued so far to this array have finished.
            #[track_caller]
            pub fn ready(&self) -> crate::Pending<()> {
                self.view().ready()
            }
        }

        impl<T> crate::api::array::view::Sealed<T> for $name<T> {}
        impl<T> crate::api::array::view::SealedMut<T> for $name<T> {}

        impl<T> AsView<T> for $name<T> {
            #[inline]
            fn as_view(&self) -> View<'_, T> {
                self.view()
            }
        }

        impl<T> AsViewMut<T> for $name<T> {
            #[inline]
            fn as_view_mut(&mut self) -> ViewMut<'_, T> {
                self.view_mut()
            }
        }

        impl<T> fmt::Debug for $name<T> {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, "{}({:?})", stringify!($name), self.view())
            }
        }
    };
}
pub(super) use owner;
