//! Conversions and arithmetic without branches or tables, so that a loop over lanes is vectorised.

use super::Rounding;

/// What a GPU makes of any NaN in a 16-bit format.
pub const HALF_NAN: u32 = 0x7fff;

/// Takes the low half of a word.
#[inline(always)]
pub fn from_f16(word: u32) -> f32 {
    let magnitude = (word & 0x7fff) << 13;
    // A subnormal number is given the leading bit of the least normal one, which is then taken away.
    let tiny = (f32::from_bits(magnitude + (113 << 23)) - f32::from_bits(113 << 23)).to_bits();
    let bits = match magnitude >> 23 {
        0 => tiny,
        31 => magnitude | 0x7f80_0000,
        _ => magnitude + (112 << 23),
    };
    f32::from_bits(bits | (word & 0x8000) << 16)
}

#[inline(always)]
pub fn to_f16(x: f32) -> u32 {
    let bits = x.abs().to_bits();
    // Beside 0.5, the last place of an `f32` is that of a subnormal `f16`.
    let tiny = (x.abs() + 0.5).to_bits().wrapping_sub(0.5f32.to_bits());
    let normal = bits.wrapping_sub(112 << 23).wrapping_add(0xfff + (bits >> 13 & 1)) >> 13;
    let magnitude = if bits < 113 << 23 { tiny } else { normal.min(0x7c00) };
    if x.is_nan() { HALF_NAN } else { magnitude | x.to_bits() >> 16 & 0x8000 }
}

#[inline(always)]
pub fn from_bf16(word: u32) -> f32 {
    f32::from_bits(word << 16)
}

#[inline(always)]
pub fn to_bf16(x: f32) -> u32 {
    let bits = x.to_bits();
    if x.is_nan() { HALF_NAN } else { bits.wrapping_add(0x7fff + (bits >> 16 & 1)) >> 16 }
}

/// The nearest `f32` to `x`·`y` + `z`, and a number with the sign of what the exact result has beyond that.
#[inline(always)]
fn fused(x: f32, y: f32, z: f32) -> (f32, f64) {
    let (product, term) = (f64::from(x) * f64::from(y), f64::from(z));
    let sum = product + term;
    // Knuth's two-sum gives the error of the addition.
    let moved = sum - product;
    let error = (product - (sum - moved)) + (term - moved);
    (sum as f32, (sum - f64::from(sum as f32)) + error)
}

/// The neighbour of `x` on the side that has the sign of `excess`.
#[inline(always)]
fn towards(x: f32, excess: f64) -> f32 {
    let grows = (excess < 0.0) == x.is_sign_negative();
    f32::from_bits(x.to_bits().wrapping_add(if grows { 1 } else { !0 }))
}

/// `x`·`y` + `z`, rounded down, up or towards zero.
#[inline(always)]
pub fn fma_directed(x: f32, y: f32, z: f32, rounding: Rounding) -> f32 {
    // Rounding down is rounding the negation up, which also gives a zero its right sign.
    let flip = |x: f32| f32::from_bits(x.to_bits() ^ u32::from(rounding == Rounding::Down) << 31);
    let (near, excess) = fused(flip(x), y, flip(z));
    let side = if rounding == Rounding::Zero { -f64::from(near) } else { 1.0 };
    flip(if excess * side > 0.0 { towards(near, excess) } else { near })
}

/// `x`·`y` + `z`, rounded to the neighbour with an odd last bit unless it is exact. Rounding that to a
/// 16-bit format gives what rounding the exact result would.
#[inline(always)]
pub fn fma_to_odd(x: f32, y: f32, z: f32) -> f32 {
    let (near, excess) = fused(x, y, z);
    if excess.abs() > 0.0 && near.to_bits() & 1 == 0 { towards(near, excess) } else { near }
}

/// `x`·`y` + `z` in `f16`. The product of two such numbers is exact in `f32`, so this needs no wider lanes.
#[inline(always)]
pub fn fma_f16(x: u32, y: u32, z: u32) -> u32 {
    to_f16(sum_to_odd(from_f16(x) * from_f16(y), from_f16(z)))
}

/// A sum that is rounded as [`fma_to_odd`] rounds.
#[inline(always)]
pub fn sum_to_odd(product: f32, term: f32) -> f32 {
    let sum = product + term;
    let moved = sum - product;
    let error = (product - (sum - moved)) + (term - moved);
    // An inexact sum is cut towards zero and made odd.
    let is_too_large = (error.to_bits() ^ sum.to_bits()) >> 31;
    let odd = sum.to_bits().wrapping_sub(is_too_large) | 1;
    if error.abs() > 0.0 { f32::from_bits(odd) } else { sum }
}

/// 2^`x`, within two units of the last place, as a GPU's is.
#[inline(always)]
pub fn exp2(x: f32) -> f32 {
    // Adding this leaves the nearest integer in the low bits.
    const ROUNDER: f32 = 12_582_912.0;
    const TAYLOR: [f32; 7] = [
        1.525_273_4e-5,
        1.540_353e-4,
        1.333_355_8e-3,
        9.618_129e-3,
        5.550_411e-2,
        0.240_226_5,
        std::f32::consts::LN_2,
    ];
    let x = x.clamp(-160.0, 130.0);
    let rounded = x + ROUNDER;
    let (whole, fraction) =
        (rounded.to_bits().wrapping_sub(ROUNDER.to_bits()) as i32, x - (rounded - ROUNDER));
    let series = TAYLOR.iter().fold(0.0, |sum, term| (sum + term) * fraction) + 1.0;
    // Two factors keep each exponent in range.
    let power = |exponent: i32| f32::from_bits((exponent.wrapping_add(127) as u32) << 23);
    series * power(whole >> 1) * power(whole.wrapping_sub(whole >> 1))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::float::Format::{self, Bf16, F16, F32};

    fn exact_fma(format: Format, words: [u32; 3], rounding: Rounding) -> u32 {
        let [x, y, z] = words.map(|word| format.decode(word.into()));
        format.encode(x.times(y).plus(z, rounding), rounding) as u32
    }

    /// Random bits, of which many are near the ends of the range or have few ones.
    fn word(dice: &mut fastrand::Rng) -> u32 {
        let masks = [!0, 0xff80_0000, 0x807f_ffff, 0xbfff_0000, 0xfff0_0001];
        dice.u32(..) & masks[dice.usize(..5)] | [0, 0, 0x3f00_0000, 0x7f00_0000][dice.usize(..4)]
    }

    fn bits(x: f32) -> u32 {
        if x.is_nan() { 0x7fff_ffff } else { x.to_bits() }
    }

    #[test]
    fn the_quick_routines_equal_the_exact_ones() {
        let convert = |from: Format, word: u32, to: Format| {
            to.encode(from.decode(word.into()), Rounding::Nearest) as u32
        };
        (0..1 << 16).for_each(|half| assert_eq!(bits(from_f16(half)), convert(F16, half, F32)));
        let mut dice = fastrand::Rng::with_seed(1);
        for _ in 0..1_000_000 {
            let words = [(); 3].map(|()| word(&mut dice));
            let [x, y, z] = words.map(f32::from_bits);
            assert_eq!([to_f16(x), to_bf16(x)], [F16, Bf16].map(|to| convert(F32, words[0], to)));
            for rounding in [Rounding::Zero, Rounding::Down, Rounding::Up] {
                let found = bits(fma_directed(x, y, z, rounding));
                assert_eq!(found, exact_fma(F32, words, rounding), "{words:x?} {rounding:?}");
            }
            let halves = words.map(|word| word >> 16);
            let ([x, y, z], [u, v, w]) = (halves, halves.map(from_bf16));
            let found = [fma_f16(x, y, z), to_bf16(fma_to_odd(u, v, w))];
            assert_eq!(found, [F16, Bf16].map(|of| exact_fma(of, halves, Rounding::Nearest)));
            let power = 320.0 * (dice.f32() - 0.5) * [1.0, 0.01][dice.usize(..2)];
            let exact = f64::from(power).exp2() as f32;
            assert!(exp2(power).to_bits().abs_diff(exact.to_bits()) <= 2, "{power}");
        }
        assert_eq!([f32::NEG_INFINITY, 3.0, f32::INFINITY].map(exp2), [0.0, 8.0, f32::INFINITY]);
        assert!(exp2(f32::NAN).is_nan());
    }
}
