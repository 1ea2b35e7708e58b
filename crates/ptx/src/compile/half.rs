//! `fma` in `f16`. Converting takes most of its time, so the processor does that where it can.

use crate::float::quick;
use crate::registers::{Routine, vectorised};

pub fn fma() -> Routine {
    #[cfg(target_arch = "x86_64")]
    if crate::vectors::has_avx2() && is_x86_feature_detected!("f16c") {
        // SAFETY: the processor has both features.
        return unsafe { f16c::fma() };
    }
    vectorised(quick::fma_f16)
}

#[cfg(target_arch = "x86_64")]
mod f16c {
    use std::arch::x86_64::*;

    use bytemuck::{cast, cast_ref};

    use crate::float::quick::{HALF_NAN, sum_to_odd};
    use crate::registers::{LANES, Routine, Word};

    #[target_feature(enable = "avx2,f16c")]
    pub fn fma() -> Routine {
        Box::new(|registers, operands, lanes| {
            let [output, x, y, z] = [0, 1, 2, 3].map(|at| u32::locate(registers, operands[at]));
            let rows = &mut *registers.rows;
            for (warp, mask) in lanes.iter() {
                let mut sums = widen(u32::at(rows, z, warp));
                let (x, y) = (widen(u32::at(rows, x, warp)), widen(u32::at(rows, y, warp)));
                for lane in 0..LANES {
                    sums[lane] = sum_to_odd(x[lane] * y[lane], sums[lane]);
                }
                u32::blend(u32::at_mut(rows, output, warp), mask, narrow(sums));
            }
        })
    }

    /// Takes the low half of each word.
    #[inline]
    #[target_feature(enable = "avx2,f16c")]
    fn widen(words: &[u32; LANES]) -> [f32; LANES] {
        let mut wide = [_mm256_setzero_ps(); LANES / 8];
        for (to, from) in wide.iter_mut().zip(cast_ref::<_, [[u32; 8]; LANES / 8]>(words)) {
            let low = _mm256_and_si256(cast(*from), _mm256_set1_epi32(0xffff));
            let [first, second]: [__m128i; 2] = cast(low);
            *to = _mm256_cvtph_ps(_mm_packus_epi32(first, second));
        }
        cast(wide)
    }

    #[inline]
    #[target_feature(enable = "avx2,f16c")]
    fn narrow(values: [f32; LANES]) -> [u32; LANES] {
        let mut words = [_mm256_setzero_si256(); LANES / 8];
        for (to, from) in words.iter_mut().zip(cast::<_, [__m256; LANES / 8]>(values)) {
            let halves = _mm256_cvtepu16_epi32(_mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(from));
            let is_nan = _mm256_castps_si256(_mm256_cmp_ps::<_CMP_UNORD_Q>(from, from));
            *to = _mm256_blendv_epi8(halves, _mm256_set1_epi32(HALF_NAN as i32), is_nan);
        }
        cast(words)
    }
}

#[cfg(test)]
mod tests {
    use std::array::from_fn;

    use super::*;
    use crate::masks::Masks;
    use crate::registers::{LANES, Location, Registers, Row, Word};

    #[test]
    fn the_processors_conversions_give_the_same_bits() {
        let (routine, mut dice) = (fma(), fastrand::Rng::with_seed(1));
        let operands: [_; 4] = from_fn(|row| Location::new(row, false, false));
        let registers =
            &mut Registers { rows: &mut [Row::default(); 4], base: 4, warps: 1, warp: 0 };
        let mut lanes = Masks::default();
        for _ in 0..30_000 {
            // The masks make zeros, infinities and subnormal numbers common.
            let mut word = || dice.u32(..) & [!0, 0xfc00, 0x83ff, 0xbfff][dice.usize(..4)];
            let [old, x, y, z]: [[u32; LANES]; 4] = from_fn(|_| from_fn(|_| word()));
            for (at, words) in operands.into_iter().zip([old, x, y, z]) {
                u32::write(registers, at, !0, words);
            }
            lanes.0[0] = dice.u32(..);
            routine(registers, &operands, &lanes);
            let expected: [_; LANES] = from_fn(|lane| match lanes.0[0] >> lane & 1 {
                1 => quick::fma_f16(x[lane], y[lane], z[lane]),
                _ => old[lane],
            });
            assert_eq!(*u32::row(registers, operands[0]), expected);
        }
    }
}
