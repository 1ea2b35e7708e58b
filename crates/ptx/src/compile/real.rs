//! The routines of floating-point arithmetic. The approximate ones are at least as exact as a GPU's.

use super::{either, half};
use crate::float::quick::{self, fma_directed, fma_to_odd, from_bf16, to_bf16};
use crate::float::{Format, Real, Rounding};
use crate::ir::RealOp;
use crate::registers::{Routine, lane_by_lane, vectorised};

pub fn routine(op: RealOp, format: Format, rounding: Rounding) -> Routine {
    match (op, format, rounding) {
        (RealOp::Abs | RealOp::Neg | RealOp::CopySign, ..) => on_sign(op, format),
        (RealOp::Fma, Format::F16, _) => half::fma(),
        (RealOp::Fma, Format::Bf16, _) => vectorised(|x: u32, y: u32, z: u32| {
            to_bf16(fma_to_odd(from_bf16(x), from_bf16(y), from_bf16(z)))
        }),
        (RealOp::Exp2, Format::F32, _) => vectorised(quick::exp2),
        (_, _, Rounding::Nearest) => natively(op, format),
        // `expf` has one of these.
        (RealOp::Fma, Format::F32, _) => {
            vectorised(move |x: f32, y: f32, z: f32| fma_directed(x, y, z, rounding))
        }
        _ => lane_by_lane(move |words| {
            let [x, y, z] = [0, 1, 2].map(|place| format.decode(words[place]));
            let exact = match op {
                RealOp::Add => x.plus(y, rounding),
                RealOp::Sub => x.plus(y.negate(), rounding),
                RealOp::Mul => x.times(y),
                RealOp::Fma => x.times(y).plus(z, rounding),
                RealOp::Div => x.over(y),
                RealOp::Reciprocal => Real::from_integer(1).over(x),
                _ => x.square_root(),
            };
            format.encode(exact, rounding)
        }),
    }
}

fn on_sign(op: RealOp, format: Format) -> Routine {
    either!(format == Format::F64, T: u32 | u64 => {
        let sign: T = 1 << (format.bits() - 1);
        match op {
            RealOp::Abs => vectorised(move |x: T| x & !sign),
            RealOp::Neg => vectorised(move |x: T| x ^ sign),
            _ => vectorised(move |from: T, to: T| from & sign | to & !sign),
        }
    })
}

/// Uses the host's arithmetic, which rounds to the nearest.
fn natively(op: RealOp, format: Format) -> Routine {
    either!(format == Format::F64, T: f32 | f64 => match op {
        RealOp::Fma => vectorised(T::mul_add),
        RealOp::Add => vectorised(|x: T, y: T| x + y),
        RealOp::Sub => vectorised(|x: T, y: T| x - y),
        RealOp::Mul => vectorised(|x: T, y: T| x * y),
        RealOp::Div => vectorised(|x: T, y: T| x / y),
        RealOp::Min { keeps_nan } | RealOp::Max { keeps_nan } => {
            let is_max = matches!(op, RealOp::Max { .. });
            // Unlike Rust's `min` and `max`, these put −0 below +0.
            vectorised(move |x: T, y: T| {
                let is_greater = (x > y) | (x == y) & y.is_sign_negative();
                let chosen = if (is_greater == is_max) & !x.is_nan() | y.is_nan() { x } else { y };
                if keeps_nan & (x.is_nan() | y.is_nan()) { T::NAN } else { chosen }
            })
        }
        RealOp::Reciprocal => vectorised(T::recip),
        RealOp::Sqrt => vectorised(T::sqrt),
        RealOp::ReciprocalSqrt => vectorised(|x: T| x.sqrt().recip()),
        RealOp::Saturate => vectorised(|x: T| if x > 0.0 { x.min(1.0) } else { 0.0 }),
        RealOp::Rectify => vectorised(|x: T| if x <= 0.0 { 0.0 } else { x }),
        _ => vectorised(match op {
            RealOp::Exp2 => T::exp2 as fn(T) -> T,
            RealOp::Log2 => T::log2,
            RealOp::Sin => T::sin,
            RealOp::Cos => T::cos,
            _ => T::tanh,
        }),
    })
}
