//! The routines of moves, logic, shifts and bit fields.

use super::{either, integers};
use crate::ir::Pure;
use crate::registers::{Routine, lane_by_lane, vectorised};
use crate::types::{Type, by_table, ones};

/// Takes each operation that the other files do not.
pub fn routine(pure: Pure, is_wide: bool, takes_wide: bool) -> Routine {
    let limit = |count: u64, wraps: bool| if wraps { count % 32 } else { count.min(32) };
    match pure {
        Pure::Resize(of) => resize(of, is_wide, takes_wide),
        Pure::Join(32) => vectorised(|low: u32, high: u32| u64::from(high) << 32 | u64::from(low)),
        Pure::Join(bits) => {
            vectorised(move |low: u32, high: u32| high << bits | low & !(!0 << bits))
        }
        Pure::Part { shift, bits } => {
            let kept = ones(bits.into()) as u32;
            match takes_wide {
                true => vectorised(move |x: u64| (x >> shift) as u32 & kept),
                false => vectorised(move |x: u32| x >> shift & kept),
            }
        }
        Pure::Select => either!(is_wide, T: u32 | u64 => {
            vectorised(|x: T, y: T, by: bool| if by { x } else { y })
        }),
        Pure::And => either!(is_wide, T: u32 | u64 => vectorised(|x: T, y: T| x & y)),
        Pure::Or => either!(is_wide, T: u32 | u64 => vectorised(|x: T, y: T| x | y)),
        Pure::Xor => either!(is_wide, T: u32 | u64 => vectorised(|x: T, y: T| x ^ y)),
        Pure::Not => either!(is_wide, T: u32 | u64 => vectorised(|x: T| !x)),
        Pure::Table(table) => vectorised(move |x: u32, y: u32, z: u32| {
            by_table(table, [x, y, z].map(u64::from)) as u32
        }),
        Pure::ShiftLeft => either!(is_wide, T: u32 | u64 => vectorised(T::unbounded_shl)),
        Pure::ShiftRight { is_signed } => {
            integers!(is_wide, is_signed, T => vectorised(T::unbounded_shr))
        }
        Pure::Funnel { is_left, clamps } => vectorised(move |low: u32, high: u32, by: u32| {
            let by = if clamps { by.min(32) } else { by % 32 };
            ((u64::from(high) << 32 | u64::from(low)) >> if is_left { 32 - by } else { by }) as u32
        }),
        Pure::CountOnes => either!(takes_wide, T: u32 | u64 => vectorised(T::count_ones)),
        Pure::LeadingZeros(of) => {
            lane_by_lane(move |[x, ..]| (x.leading_zeros() + of.bits() - 64).into())
        }
        Pure::Reverse(of) => lane_by_lane(move |[x, ..]| x.reverse_bits() >> (64 - of.bits())),
        Pure::HighestBit { of, from_top } => lane_by_lane(move |[x, ..]| {
            let place = of.value(x).max(!of.value(x)).checked_ilog2();
            place.map_or(!0, |place| if from_top { of.bits() - 1 - place } else { place }.into())
        }),
        Pure::Extract(of) => lane_by_lane(move |[x, start, len, _]| {
            extend(of, of.value(x) >> (start & 255).min(64), len & 255)
        }),
        Pure::Insert => lane_by_lane(|[x, into, start, len]| {
            let raise = |word: u64| word.unbounded_shl(start as u32 & 255);
            raise(x & ones(len & 255)) | into & !raise(ones(len & 255))
        }),
        Pure::Mask { wraps } => {
            lane_by_lane(move |[start, len, ..]| ones(limit(len, wraps)) << limit(start, wraps))
        }
        Pure::Extend { of, wraps } => {
            lane_by_lane(move |[x, len, ..]| extend(of, x.into(), limit(len, wraps)))
        }
        Pure::NthBit => lane_by_lane(|[mask, base, nth, _]| {
            let (is_set, base) = (|place: &u64| mask >> place & 1 == 1, base % 32);
            match nth as i32 {
                0 => Some(base).filter(is_set),
                nth @ 1.. => (base..32).filter(is_set).nth(nth as usize - 1),
                nth => (0..=base).rev().filter(is_set).nth(!nth as usize),
            }
            .unwrap_or(!0)
        }),
        Pure::Permute(None) => vectorised(permute),
        Pure::Permute(Some(selectors)) => lane_by_lane(move |[low, high, control, _]| {
            permute(low as u32, high as u32, selectors[control as usize % 4].into()).into()
        }),
        _ => either!(is_wide, T: u32 | u64 => vectorised(|x: T| x)),
    }
}

fn resize(of: Type, is_wide: bool, takes_wide: bool) -> Routine {
    let spare = 32u32.saturating_sub(of.bits());
    either!(takes_wide, From: u32 | u64 => match (is_wide, of.is_signed()) {
        (false, false) => vectorised(move |x: From| (x as i32).cast_unsigned() << spare >> spare),
        (false, true) => vectorised(move |x: From| (x as i32) << spare >> spare),
        (true, false) => vectorised(move |x: From| u64::from((x as i32).cast_unsigned() << spare >> spare)),
        (true, true) => vectorised(move |x: From| i64::from((x as i32) << spare >> spare)),
    })
}

/// The lowest `len` bits of `value`, extended with their sign if `of` is signed.
fn extend(of: Type, value: i128, len: u64) -> u64 {
    let is_negative = of.is_signed() && len > 0 && value >> (len - 1).min(127) & 1 == 1;
    if is_negative { value as u64 | !ones(len) } else { value as u64 & ones(len) }
}

#[inline(always)]
fn permute(low: u32, high: u32, selector: u32) -> u32 {
    let byte = |place: u32| {
        let choice = selector >> (4 * place);
        let byte = if choice & 4 == 0 { low } else { high } >> (8 * (choice & 3)) & 255;
        (if choice & 8 == 0 { byte } else { 255 * (byte >> 7) }) << (8 * place)
    };
    byte(0) | byte(1) | byte(2) | byte(3)
}
