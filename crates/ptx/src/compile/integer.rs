//! The routines of integer arithmetic, and of comparisons.

use super::{either, integers};
use crate::float::Format;
use crate::ir::{Pure, Relation, Video, VideoOp};
use crate::registers::{Lane, Routine, lane_by_lane, vectorised};
use crate::types::Type;

/// `None` if the operation is of another kind.
pub fn routine(pure: Pure, is_wide: bool, takes_wide: bool) -> Option<Routine> {
    Some(match pure {
        Pure::Add => either!(is_wide, T: u32 | u64 => vectorised(T::wrapping_add)),
        Pure::Sub => either!(is_wide, T: u32 | u64 => vectorised(T::wrapping_sub)),
        Pure::Mul => either!(is_wide, T: u32 | u64 => vectorised(T::wrapping_mul)),
        Pure::MulAdd => either!(is_wide, T: u32 | u64 => {
            vectorised(|x: T, y: T, z: T| x.wrapping_mul(y).wrapping_add(z))
        }),
        Pure::MulWide { is_signed: true } => {
            vectorised(|x: i32, y: i32| i64::from(x) * i64::from(y))
        }
        Pure::MulWide { .. } => vectorised(|x: u32, y: u32| u64::from(x) * u64::from(y)),
        // Compilers divide by a constant with these two.
        Pure::MulHigh { of: Type::Signed(32), shift: 32 } => {
            vectorised(|x: i32, y: i32| ((i64::from(x) * i64::from(y)) >> 32) as i32)
        }
        Pure::MulHigh { of: Type::Unsigned(32), shift: 32 } => {
            vectorised(|x: u32, y: u32| ((u64::from(x) * u64::from(y)) >> 32) as u32)
        }
        Pure::MulHigh { of, shift } => {
            lane_by_lane(move |[x, y, ..]| (of.value(x).wrapping_mul(of.value(y)) >> shift) as u64)
        }
        Pure::Saturating { of, subtracts } => lane_by_lane(move |[x, y, ..]| {
            of.clamp(of.value(x) + if subtracts { -of.value(y) } else { of.value(y) }) as u64
        }),
        Pure::Carry { bits, subtracts, gives_carry } => lane_by_lane(move |[x, y, carry, _]| {
            let term = i128::from(y) + i128::from(carry & 1);
            let exact = i128::from(x) + if subtracts { -term } else { term };
            if gives_carry { (exact >> bits) as u64 & 1 } else { exact as u64 }
        }),
        Pure::Distance(of) => {
            lane_by_lane(move |[x, y, ..]| of.value(x).abs_diff(of.value(y)) as u64)
        }
        Pure::Min(of) => integers!(is_wide, of.is_signed(), T => vectorised(<T as Ord>::min)),
        Pure::Max(of) => integers!(is_wide, of.is_signed(), T => vectorised(<T as Ord>::max)),
        // Dividing by zero gives an unspecified value, which on a GPU has all bits set.
        Pure::Div(of) => integers!(is_wide, of.is_signed(), T => {
            vectorised(|x: T, y: T| if y == 0 { !0 } else { x.wrapping_div(y) })
        }),
        Pure::Rem(of) => integers!(is_wide, of.is_signed(), T => {
            vectorised(|x: T, y: T| if y == 0 { !0 } else { x.wrapping_rem(y) })
        }),
        Pure::Clamp { from, to } => lane_by_lane(move |[x, ..]| to.clamp(from.value(x)) as u64),
        Pure::Dot { are_signed, first_byte } => dot(are_signed, first_byte),
        Pure::Video(video) => lane_by_lane(move |[x, y, z, _]| in_parts(video, x, y, z)),
        Pure::Compare(relation, Type::Float(format)) => {
            either!(format == Format::F64, T: f32 | f64 => compare::<T>(relation))
        }
        Pure::Compare(relation, of) => {
            integers!(takes_wide, of.is_signed(), T => compare::<T>(relation))
        }
        _ => return None,
    })
}

fn compare<T: Lane + PartialOrd>(relation: Relation) -> Routine {
    let Relation { less, equal, greater, unordered } = relation;
    let word = |is_true: bool| u32::from(is_true).wrapping_neg();
    // Each outcome flips the answer for numbers that are not ordered, if its own is another.
    let [less, equal, greater] = [less, equal, greater].map(|holds| word(holds != unordered));
    let otherwise = word(unordered);
    vectorised(move |x: T, y: T| {
        otherwise ^ word(x < y) & less ^ word(x == y) & equal ^ word(x > y) & greater
    })
}

fn dot([x_is_signed, y_is_signed]: [bool; 2], first_byte: Option<u32>) -> Routine {
    let part = |word: u32, index: u32, bits: u32, is_signed: bool| {
        let raised = word << (32 - bits - index * bits);
        if is_signed { raised as i32 >> (32 - bits) } else { (raised >> (32 - bits)) as i32 }
    };
    match first_byte {
        None => vectorised(move |x: u32, y: u32, z: i32| {
            let term = |i| part(x, i, 8, x_is_signed) * part(y, i, 8, y_is_signed);
            z.wrapping_add(term(0) + term(1) + term(2) + term(3))
        }),
        Some(first) => vectorised(move |x: u32, y: u32, z: i32| {
            let term = |i| part(x, i, 16, x_is_signed) * part(y, first + i, 8, y_is_signed);
            z.wrapping_add(term(0) + term(1))
        }),
    }
}

fn in_parts(video: Video, x: u64, y: u64, z: u64) -> u64 {
    let bits = u32::from(video.bits);
    let [result, x_part, y_part] = video
        .are_signed
        .map(|is_signed| if is_signed { Type::Signed(bits) } else { Type::Unsigned(bits) });
    (0..32).step_by(bits as usize).fold(if video.accumulates { z } else { 0 }, |word, shift| {
        let (x, y) = (x_part.value(x >> shift), y_part.value(y >> shift));
        let exact = match video.op {
            VideoOp::Add => x + y,
            VideoOp::Sub => x - y,
            VideoOp::Average => (x + y + i128::from(x + y >= 0)) >> 1,
            VideoOp::Distance => (x - y).abs(),
            VideoOp::Min => x.min(y),
            VideoOp::Max => x.max(y),
            VideoOp::Compare(relation) => relation.holds(x, y).into(),
        };
        let value = if video.saturates { result.clamp(exact) } else { exact } as u64;
        match video.accumulates {
            true => word.wrapping_add(value),
            false => word | (value & !(!0 << bits)) << shift,
        }
    })
}
