//! The routines that convert and classify numbers.

use std::num::FpCategory;

use super::{either, integers};
use crate::float::Format::{Bf16, F16, F32, F64};
use crate::float::Rounding::{Down, Nearest, Up, Zero};
use crate::float::{Real, quick};
use crate::ir::Pure;
use crate::registers::{Routine, lane_by_lane, vectorised};
use crate::types::Type;

/// `None` if the operation is of another kind.
pub fn routine(pure: Pure, takes_wide: bool) -> Option<Routine> {
    Some(match pure {
        Pure::Convert { from, to, rounding, stays_finite } => match (from, to, rounding) {
            _ if stays_finite => {
                lane_by_lane(move |[x, ..]| to.encode_finite(from.decode(x), rounding))
            }
            (F16, F32, _) => vectorised(quick::from_f16),
            (Bf16, F32, _) => vectorised(|x: u32| x << 16),
            (F32, F64, _) => vectorised(|x: f32| f64::from(x)),
            (F64, F32, Nearest) => vectorised(|x: f64| (x as f32).to_bits()),
            (F32, F16, Nearest) => vectorised(quick::to_f16),
            (F32, Bf16, Nearest) => vectorised(quick::to_bf16),
            _ => lane_by_lane(move |[x, ..]| to.encode(from.decode(x), rounding)),
        },
        Pure::Round(format @ (F32 | F64), rounding @ (Nearest | Zero | Down | Up)) => {
            either!(format == F64, T: f32 | f64 => match rounding {
                Zero => vectorised(T::trunc),
                Down => vectorised(T::floor),
                Up => vectorised(T::ceil),
                _ => vectorised(T::round_ties_even),
            })
        }
        Pure::Round(format, rounding) => {
            lane_by_lane(move |[x, ..]| format.encode(format.decode(x).round(rounding), Nearest))
        }
        Pure::ToInteger { from: F32, to: Type::Signed(32), rounding: Zero } => {
            vectorised(|x: f32| x as i32)
        }
        Pure::ToInteger { from: F32, to: Type::Signed(32), rounding: Nearest } => {
            vectorised(|x: f32| x.round_ties_even() as i32)
        }
        Pure::ToInteger { from, to, rounding } => {
            let for_nan = if from == F64 || to.bits() == 64 { 1 << (to.bits() - 1) } else { 0 };
            lane_by_lane(move |[x, ..]| {
                from.decode(x).to_integer(rounding).map_or(for_nan, |value| to.clamp(value) as u64)
            })
        }
        Pure::FromInteger { from, to: to @ (F32 | F64), rounding: Nearest } => {
            either!(to == F64, T: f32 | f64 => {
                integers!(takes_wide, from.is_signed(), I => vectorised(|x: I| x as T))
            })
        }
        Pure::FromInteger { from, to, rounding } => {
            lane_by_lane(move |[x, ..]| to.encode(Real::from_integer(from.value(x)), rounding))
        }
        Pure::Flush(F32) => vectorised(|x: u32| if x & 0x7f80_0000 == 0 { x & 1 << 31 } else { x }),
        Pure::Flush(format) => lane_by_lane(move |[x, ..]| format.flush(x)),
        Pure::Classify(format, classes) => either!(format == F64, T: f32 | f64 => {
            vectorised(move |x: T| classes >> class(x.classify()) & 1 == 1)
        }),
        _ => return None,
    })
}

/// The bit that stands for a class in [`Pure::Classify`].
fn class(category: FpCategory) -> u8 {
    match category {
        FpCategory::Zero => 0,
        FpCategory::Subnormal => 1,
        FpCategory::Normal => 2,
        FpCategory::Infinite => 3,
        FpCategory::Nan => 4,
    }
}
