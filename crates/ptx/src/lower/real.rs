//! Floating-point arithmetic.
//!
//! 16-bit operations are done in `f32`, which has so many more bits that rounding twice changes no sum or
//! product. That does not hold for `fma`.

use super::builder::Builder;
use super::statement::{Statement, other_form};
use crate::error::Checked;
use crate::float::{Format, Rounding};
use crate::ir::{Pure, RealOp, Register};
use crate::types::Type;

/// The types that arithmetic and comparisons take.
pub fn is_arithmetic(of: Type) -> bool {
    matches!(of.format(), Some(Format::F16 | Format::Bf16 | Format::F32 | Format::F64))
}

/// The modifiers that limit a result.
#[derive(Clone, Copy)]
pub struct Limits {
    pub flushes: bool,
    saturates: bool,
    rectifies: bool,
}

impl Limits {
    pub fn of(s: &Statement) -> Self {
        Self { flushes: s.has("ftz"), saturates: s.has("sat"), rectifies: s.has("relu") }
    }

    pub fn on_input(self, b: &mut Builder, format: Format, x: Register) -> Register {
        if self.flushes { b.apply(Pure::Flush(format), &[x]) } else { x }
    }

    pub fn on_result(self, b: &mut Builder, format: Format, result: Register) -> Register {
        let result = self.on_input(b, format, result);
        if !self.saturates && !self.rectifies {
            return result;
        }
        let (x, wide) = b.widen(format, result);
        let op = if self.saturates { RealOp::Saturate } else { RealOp::Rectify };
        let limited = b.apply(Pure::Real(op, wide, Rounding::Nearest), &[x]);
        b.convert(wide, limited, format)
    }
}

pub fn lower(b: &mut Builder, s: &Statement) -> Checked {
    use RealOp::*;
    let (of, keeps_nan) = (s.of_type(is_arithmetic)?, s.has("NaN"));
    let (op, count) = match s.opcode {
        "fma" | "mad" => (Fma, 3),
        "add" => (Add, 2),
        "sub" => (Sub, 2),
        "mul" => (Mul, 2),
        "div" => (Div, 2),
        "min" => (Min { keeps_nan }, 2),
        "max" => (Max { keeps_nan }, 2),
        "copysign" => (CopySign, 2),
        "abs" => (Abs, 1),
        "neg" => (Neg, 1),
        "rcp" => (Reciprocal, 1),
        "sqrt" => (Sqrt, 1),
        "rsqrt" => (ReciprocalSqrt, 1),
        "ex2" => (Exp2, 1),
        "lg2" => (Log2, 1),
        "sin" => (Sin, 1),
        "cos" => (Cos, 1),
        _ => (Tanh, 1),
    };
    if s.operands.len() != 1 + count {
        return s.miscounted();
    }
    let inputs =
        s.operands[1..].iter().map(|input| b.input(input, of)).collect::<Checked<Vec<_>>>()?;
    let (limits, rounding) = (Limits::of(s), s.rounding("").unwrap_or(Rounding::Nearest));
    s.one_of(&["approx", "full"]);
    let Some(format) = of.format() else { return other_form() };
    let can_round =
        format.bits() > 16 && matches!(op, Add | Sub | Mul | Fma | Div | Reciprocal | Sqrt);
    if rounding == Rounding::NearestAway || (rounding != Rounding::Nearest && !can_round) {
        return other_form();
    }
    let is_widened = format.bits() == 16 && !matches!(op, Fma | Abs | Neg | CopySign);
    let working = if is_widened { Format::F32 } else { format };
    let one = |b: &mut Builder, inputs: Vec<Register>| {
        let inputs: Vec<_> = inputs.into_iter().map(|x| limits.on_input(b, format, x)).collect();
        let inputs: Vec<_> = inputs.into_iter().map(|x| b.convert(format, x, working)).collect();
        let result = b.apply(Pure::Real(op, working, rounding), &inputs);
        let result = b.convert(working, result, format);
        limits.on_result(b, format, result)
    };
    let mut result = one(b, inputs.clone());
    if let Type::Pair(_) = of {
        let upper = inputs.into_iter().map(|input| b.part(input, 16, 16)).collect();
        let upper = one(b, upper);
        result = b.join([result, upper], 16);
    }
    b.assign(&s.operands[0], of, result)
}
