//! The element types, and their conversion to and from the `f32` that all arithmetic uses.

use half::{bf16, f16};

use super::simd::{MAX_LANES, Simd};

/// An element of a matrix product or convolution.
pub(crate) trait Real: bytemuck::Pod + Default + Send + Sync {
    fn widen(self) -> f32;

    /// Rounds to the nearest value, ties to even.
    fn narrow(value: f32) -> Self;

    /// The same slice, if it needs no conversion.
    fn as_f32(_values: &[Self]) -> Option<&[f32]> {
        None
    }

    /// Loads the first `S::LANES` values, or as many as there are followed by zeros.
    fn load<S: Simd>(simd: S, from: &[Self]) -> S::Vector;

    /// Stores as many lanes as fit.
    fn store<S: Simd>(simd: S, vector: S::Vector, to: &mut [Self]);
}

impl Real for f32 {
    #[inline(always)]
    fn widen(self) -> f32 {
        self
    }

    #[inline(always)]
    fn narrow(value: f32) -> Self {
        value
    }

    fn as_f32(values: &[Self]) -> Option<&[f32]> {
        Some(values)
    }

    #[inline(always)]
    fn load<S: Simd>(simd: S, from: &[Self]) -> S::Vector {
        simd.load(from)
    }

    #[inline(always)]
    fn store<S: Simd>(simd: S, vector: S::Vector, to: &mut [Self]) {
        simd.store(vector, to);
    }
}

impl Real for f16 {
    #[inline(always)]
    fn widen(self) -> f32 {
        self.to_f32()
    }

    #[inline(always)]
    fn narrow(value: f32) -> Self {
        Self::from_f32(value)
    }

    #[inline(always)]
    fn load<S: Simd>(simd: S, from: &[Self]) -> S::Vector {
        simd.load_f16(&padded::<S, _>(from))
    }

    #[inline(always)]
    fn store<S: Simd>(simd: S, vector: S::Vector, to: &mut [Self]) {
        let mut lanes = [Self::ZERO; MAX_LANES];
        simd.store_f16(vector, &mut lanes);
        copy_lanes::<S, _>(&lanes, to);
    }
}

impl Real for bf16 {
    /// A bare shift, unlike `to_f32`, which also quiets NaNs.
    #[inline(always)]
    fn widen(self) -> f32 {
        f32::from_bits(u32::from(self.to_bits()) << 16)
    }

    /// Has no branches, unlike `from_f32`, so that it vectorises.
    #[inline(always)]
    fn narrow(value: f32) -> Self {
        let bits = value.to_bits();
        let rounded = bits.wrapping_add(0x7fff + ((bits >> 16) & 1));
        let quiet = bits | 0x0040_0000;
        Self::from_bits((if value.is_nan() { quiet } else { rounded } >> 16) as u16)
    }

    #[inline(always)]
    fn load<S: Simd>(simd: S, from: &[Self]) -> S::Vector {
        simd.load(&map_lanes(padded::<S, _>(from), Self::widen))
    }

    #[inline(always)]
    fn store<S: Simd>(simd: S, vector: S::Vector, to: &mut [Self]) {
        copy_lanes::<S, _>(&map_lanes(simd.to_array(vector), Self::narrow), to);
    }
}

/// `array::map`, but certain to be inlined, and so compiled for the caller's instruction set.
#[inline(always)]
pub fn map_lanes<T: Real, U: Real>(from: [T; MAX_LANES], f: impl Fn(T) -> U) -> [U; MAX_LANES] {
    let mut to = [U::default(); MAX_LANES];
    for i in 0..MAX_LANES {
        to[i] = f(from[i]);
    }
    to
}

#[inline(always)]
fn padded<S: Simd, T: Real>(from: &[T]) -> [T; MAX_LANES] {
    let mut lanes = [T::default(); MAX_LANES];
    if from.len() >= S::LANES {
        lanes[..S::LANES].copy_from_slice(&from[..S::LANES]);
    } else {
        lanes[..from.len()].copy_from_slice(from);
    }
    lanes
}

#[inline(always)]
fn copy_lanes<S: Simd, T: Real>(lanes: &[T; MAX_LANES], to: &mut [T]) {
    if to.len() >= S::LANES {
        to[..S::LANES].copy_from_slice(&lanes[..S::LANES]);
    } else {
        to.copy_from_slice(&lanes[..to.len()]);
    }
}
