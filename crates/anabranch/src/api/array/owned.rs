//! Ranges of arrays that own their share of the memory.

use std::fmt;
use std::marker::PhantomData;
use std::ops::RangeBounds;
use std::sync::Arc;

use super::view::Sealed;
use super::{Array, AsView, AsViewMut, PinnedArray, View, ViewMut};
use crate::api::device::Device;
use crate::base::error::{Call, Outcome, Result, invalid};
use crate::base::memory::Space;
use crate::runtime::Buffer;

/// A range of an array that operations may read, and that can be cloned, stored and sent to other
/// threads. It is made [from](From) an [`Array`], a [`PinnedArray`] or an [`OwnedViewMut`].
///
/// All the array's memory stays allocated while any view of it lives. The last view can become the
/// array again, by [`TryFrom`].
pub struct OwnedView<T> {
    whole: Arc<Whole>,
    /// In bytes.
    start: usize,
    len: usize,
    _elements: PhantomData<fn() -> T>,
}

/// Like an [`OwnedView`], but operations may write it, and no other view has its elements. Work on
/// the parts of one array is independent.
///
/// ```
/// use anabranch::{Array, Device, OwnedViewMut};
///
/// let device = Device::global()?;
/// let stream = device.streams().compute();
/// let mut left = OwnedViewMut::from(stream.alloc::<i32>(4)?);
/// let mut right = left.split_off(2)?;
/// let other = device.new_stream()?;
/// let thread = std::thread::spawn(move || other.fill(&mut right, 2));
/// stream.fill(&mut left, 1)?;
/// thread.join().unwrap()?;
/// let whole = Array::try_from(left).unwrap();
/// assert_eq!(stream.to_vec(&whole)?.wait()?, [1, 1, 2, 2]);
/// # Ok::<(), anabranch::Error>(())
/// ```
pub struct OwnedViewMut<T>(OwnedView<T>);

/// The array that was given up. Only its views count here, whereas graphs also share its buffer.
struct Whole {
    buffer: Arc<Buffer>,
    len: usize,
}

impl<T> OwnedView<T> {
    fn of((buffer, len): (&Arc<Buffer>, usize)) -> Self {
        let whole = Arc::new(Whole { buffer: buffer.clone(), len });
        Self { whole, start: 0, len, _elements: PhantomData }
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
    pub fn device(&self) -> &Device {
        self.view().device()
    }

    /// All the elements, for operations to read.
    #[inline]
    pub fn view(&self) -> View<'_, T> {
        View::new(&self.whole.buffer, self.start, self.len)
    }

    /// A part of this view, which does not borrow it.
    #[track_caller]
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<Self> {
        Call::run("slice", |_| self.part(range))
    }

    fn part(&self, range: impl RangeBounds<usize>) -> Outcome<Self> {
        let part = self.view().part(range)?;
        Ok(Self { start: part.read().range.start, len: part.len(), ..self.clone() })
    }

    /// The array, if it lies in `space` and has no other view.
    fn into_whole(self, space: Space) -> Result<Whole, Self> {
        if self.whole.buffer.space() != space {
            return Err(self);
        }
        Arc::try_unwrap(self.whole).map_err(|whole| Self { whole, ..self })
    }
}

impl<T> OwnedViewMut<T> {
    /// The number of elements.
    pub fn len(&self) -> usize {
        self.0.len
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The device that owns the memory.
    pub fn device(&self) -> &Device {
        self.0.device()
    }

    /// All the elements, for operations to read.
    #[inline]
    pub fn view(&self) -> View<'_, T> {
        self.0.view()
    }

    /// All the elements, for operations to write.
    #[inline]
    pub fn view_mut(&mut self) -> ViewMut<'_, T> {
        ViewMut(self.0.view())
    }

    /// Takes away the elements from `middle` on.
    #[track_caller]
    pub fn split_off(&mut self, middle: usize) -> Result<Self> {
        Call::run("split_off", |_| {
            self.0.view().part(..middle)?;
            let rest = self.0.part(middle..)?;
            self.0.len = middle;
            Ok(Self(rest))
        })
    }

    /// Takes away the first `len` elements.
    #[track_caller]
    pub fn split_to(&mut self, len: usize) -> Result<Self> {
        Call::run("split_to", |_| {
            let first = self.0.part(..len)?;
            self.0 = self.0.part(len..)?;
            Ok(Self(first))
        })
    }

    /// Takes all the elements of `next`, which must start where this view ends, and leaves it empty.
    /// It still counts as a view of the array until it is dropped.
    #[track_caller]
    pub fn append(&mut self, next: &mut Self) -> Result<()> {
        Call::run("append", |_| {
            let (end, start) = (self.view().read().range.end, next.0.start);
            if !Arc::ptr_eq(&self.0.whole, &next.0.whole) {
                return Err(invalid("view", "it is a part of another array"));
            }
            if end != start {
                return Err(invalid("view", format!("it starts at byte {start}, not at {end}")));
            }
            self.0.len += next.len();
            next.0 = next.0.part(next.len()..)?;
            Ok(())
        })
    }
}

macro_rules! conversions {
    ($array:ident, $space:expr) => {
        impl<T> From<$array<T>> for OwnedView<T> {
            fn from(array: $array<T>) -> Self {
                Self::of(array.parts())
            }
        }

        impl<T> From<$array<T>> for OwnedViewMut<T> {
            fn from(array: $array<T>) -> Self {
                Self(array.into())
            }
        }

        /// All the array that the view was made from. The view is given back if another still
        /// lives, or if that array was of the other kind.
        impl<T> TryFrom<OwnedView<T>> for $array<T> {
            type Error = OwnedView<T>;

            fn try_from(view: OwnedView<T>) -> Result<Self, Self::Error> {
                view.into_whole($space).map(|Whole { buffer, len }| Self::of(buffer, len))
            }
        }

        /// As for an [`OwnedView`].
        impl<T> TryFrom<OwnedViewMut<T>> for $array<T> {
            type Error = OwnedViewMut<T>;

            fn try_from(view: OwnedViewMut<T>) -> Result<Self, Self::Error> {
                view.0.try_into().map_err(OwnedViewMut)
            }
        }
    };
}

conversions!(Array, Space::Device);
conversions!(PinnedArray, Space::Pinned);

impl<T> From<OwnedViewMut<T>> for OwnedView<T> {
    fn from(view: OwnedViewMut<T>) -> Self {
        view.0
    }
}

impl<T> Clone for OwnedView<T> {
    fn clone(&self) -> Self {
        Self { whole: self.whole.clone(), ..*self }
    }
}

impl<T> Sealed<T> for OwnedView<T> {}

impl<T> AsView<T> for OwnedView<T> {
    #[inline]
    fn as_view(&self) -> View<'_, T> {
        self.view()
    }
}

impl<T> Sealed<T> for OwnedViewMut<T> {}
impl<T> super::view::SealedMut<T> for OwnedViewMut<T> {}

impl<T> AsView<T> for OwnedViewMut<T> {
    #[inline]
    fn as_view(&self) -> View<'_, T> {
        self.view()
    }
}

impl<T> AsViewMut<T> for OwnedViewMut<T> {
    #[inline]
    fn as_view_mut(&mut self) -> ViewMut<'_, T> {
        self.view_mut()
    }
}

impl<T> fmt::Debug for OwnedView<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "OwnedView({:?})", self.view())
    }
}

impl<T> fmt::Debug for OwnedViewMut<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "OwnedViewMut({:?})", self.view())
    }
}
