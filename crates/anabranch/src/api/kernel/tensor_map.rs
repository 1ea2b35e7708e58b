//! Tensor maps, by which a kernel's bulk copies (TMA) find an array.

use std::fmt;
use std::marker::PhantomData;

use bytemuck::{Pod, Zeroable};

use super::signature::Sealed;
use super::{Accesses, Argument, In, Out, Parameter};
use crate::api::array::{AsView, AsViewMut, View};
use crate::backend::{ArgumentList, MAP_BYTES, Tiling};
use crate::base::error::{Call, Outcome, Result, invalid};
use crate::base::number::Number;
use crate::runtime::Mode;

/// How a kernel's bulk copies cut an array into tiles. Dimensions go from the fastest to the slowest, as
/// the kernel's coordinates do.
///
/// It holds no address. Each launch makes a `CUtensorMap` of it and of an array, and is ordered as for
/// any other use of that array. The GPU needs compute capability 9.0.
///
/// ```
/// # let stream = anabranch::Device::global()?.streams().compute();
/// // 100 rows of 64 columns, in tiles of 16 rows and 32 columns.
/// let map = anabranch::TensorMap::new([64, 100], [32, 16]).swizzle(128);
/// let matrix = stream.zeros::<f32>(100 * 64)?;
/// let argument = map.of(&matrix)?; // for a parameter `InMap<f32>`
/// # Ok::<(), anabranch::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct TensorMap<const RANK: usize> {
    sizes: [usize; RANK],
    tile: [usize; RANK],
    strides: Option<[usize; RANK]>,
    swizzle: usize,
}

/// A parameter for an array that is read through a [`TensorMap`]. On a GPU it is a
/// `const __grid_constant__ CUtensorMap`, and on the CPU `&[T]`.
#[derive(Debug)]
pub struct InMap<T>(PhantomData<fn() -> T>);

/// The same for an array that is written, and may be read: `&mut [T]` on the CPU.
#[derive(Debug)]
pub struct OutMap<T>(PhantomData<fn() -> T>);

/// An array with its [`TensorMap`], to read.
pub struct Mapped<'a, T>(View<'a, T>, Tiling);

/// An array with its [`TensorMap`], to write.
#[derive(Debug)]
pub struct MappedMut<'a, T>(Mapped<'a, T>);

impl<const RANK: usize> TensorMap<RANK> {
    /// A dense tensor of from 1 to 5 dimensions, and the sizes of a tile, which are from 1 to 256.
    ///
    /// The array must start at a multiple of 16 bytes, and a row of the tensor and of a tile be one too.
    /// A load from outside the tensor gives zeros, and a store there is dropped.
    pub const fn new(sizes: [usize; RANK], tile: [usize; RANK]) -> Self {
        Self { sizes, tile, strides: None, swizzle: 0 }
    }

    /// The distance in elements between neighbours along each dimension. The first must be 1.
    pub const fn strides(self, strides: [usize; RANK]) -> Self {
        Self { strides: Some(strides), ..self }
    }

    /// Swizzles a tile in shared memory, over 32, 64 or 128 bytes. A tile's row must not be longer.
    pub const fn swizzle(self, bytes: usize) -> Self {
        Self { swizzle: bytes, ..self }
    }

    /// The argument for an [`InMap`]. The tensor must lie within `array`.
    #[track_caller]
    pub fn of<'a, T: Number>(&self, array: &'a impl AsView<T>) -> Result<Mapped<'a, T>> {
        Call::run("TensorMap::of", |_| self.apply(array.as_view()))
    }

    /// The argument for an [`OutMap`].
    #[track_caller]
    pub fn of_mut<'a, T: Number>(
        &self,
        array: &'a mut impl AsViewMut<T>,
    ) -> Result<MappedMut<'a, T>> {
        let view = array.as_view_mut().into_view();
        Call::run("TensorMap::of_mut", |_| self.apply(view).map(MappedMut))
    }

    /// Checks all that the driver would, so that the CPU refuses the same maps.
    fn apply<'a, T: Number>(&self, view: View<'a, T>) -> Outcome<Mapped<'a, T>> {
        let refuse = |reason: &str| Err(invalid("tensor map", format!("{self:?}: {reason}")));
        let Self { sizes, tile, swizzle, .. } = *self;
        let dense =
            |axis: usize| sizes[..axis].iter().fold(1, |all: usize, &n| all.saturating_mul(n));
        let strides = self.strides.unwrap_or_else(|| std::array::from_fn(dense));
        let bytes = |len: usize| len.saturating_mul(size_of::<T>());
        if !(1..=5).contains(&RANK) || sizes.iter().any(|size| !(1..=1 << 32).contains(size)) {
            return refuse("it needs from 1 to 5 sizes, each from 1 to 2³²");
        }
        if tile.iter().any(|size| !(1..=256).contains(size)) || bytes(tile[0]) % 16 != 0 {
            return refuse(
                "a tile's sizes must be from 1 to 256, and its row a multiple of 16 bytes",
            );
        }
        // A store moves 16 bytes at a time, and would reach past a shorter row.
        if bytes(sizes[0]) % 16 != 0 {
            return refuse("the tensor's row must be a multiple of 16 bytes");
        }
        let is_odd = |&stride: &usize| bytes(stride) % 16 != 0 || bytes(stride) >= 1 << 40;
        if strides[0] != 1 || strides[1..].iter().any(is_odd) {
            return refuse(
                "the first stride must be 1, and the others multiples of 16 bytes below 2⁴⁰",
            );
        }
        if swizzle != 0 && (![32, 64, 128].contains(&swizzle) || bytes(tile[0]) > swizzle) {
            return refuse(
                "the swizzle must be 32, 64 or 128 bytes, and no shorter than a tile's row",
            );
        }
        let reaches =
            sizes.iter().zip(strides).map(|(size, stride)| (size - 1).saturating_mul(stride));
        let span = reaches.fold(1, usize::saturating_add);
        if span > view.len() {
            return refuse(&format!("it spans {span} elements, but the array has {}", view.len()));
        }
        if view.read().alignment() < 16 {
            return refuse("the array must start at a multiple of 16 bytes");
        }
        let (rank, swizzle) = (RANK as u32, swizzle as u32);
        let mut tiling = Tiling { rank, swizzle, kind: T::KIND as u32, ..Tiling::zeroed() };
        for axis in 0..RANK {
            tiling.sizes[axis] = sizes[axis] as u64;
            tiling.stride_bytes[axis] = bytes(strides[axis]) as u64;
            tiling.tile[axis] = tile[axis] as u32;
        }
        Ok(Mapped(view, tiling))
    }
}

impl<'a, T> Mapped<'a, T> {
    fn push(self, mode: Mode, accesses: &mut Accesses<'a>, list: &mut ArgumentList) {
        list.push_map::<T>(mode == Mode::Write, accesses.0.len(), self.0.len(), &self.1);
        accesses.0.push(self.0.read().with_mode(mode));
    }
}

macro_rules! maps {
    ($parameter:ident, $like:ident, $argument:ident, $mode:expr $(, $inner:tt)?) => {
        impl<T> Sealed for $parameter<T> {}
        impl<T> Sealed<($parameter<T>,)> for $argument<'_, T> {}

        impl<T: Pod> Parameter for $parameter<T> {
            type Host<'a> = <$like<T> as Parameter>::Host<'a>;
            const SIZE: Option<usize> = Some(MAP_BYTES);

            unsafe fn host<'a>(list: &ArgumentList, index: usize, at: &[usize]) -> Self::Host<'a> {
                // SAFETY: the caller's promise, and a map's argument starts as an array's does.
                unsafe { $like::<T>::host(list, index, at) }
            }
        }

        impl<'a, T: Pod> Argument<'a, $parameter<T>> for $argument<'a, T> {
            fn bind(self, accesses: &mut Accesses<'a>, list: &mut ArgumentList) {
                self$(.$inner)?.push($mode, accesses, list);
            }
        }
    };
}

maps!(InMap, In, Mapped, Mode::Read);
maps!(OutMap, Out, MappedMut, Mode::Write, 0);

impl<T> fmt::Debug for Mapped<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Mapped({:?})", self.0)
    }
}
