//! `cvt`.

use super::builder::Builder;
use super::real::Limits;
use super::statement::{Statement, other_form};
use crate::error::Checked;
use crate::float::{Format, Rounding};
use crate::ir::{Pure, Register};
use crate::types::{B32, F32, Type};

impl Builder<'_, '_> {
    /// The same number as an `f32`, unless it is an `f64`.
    pub fn widen(&mut self, format: Format, x: Register) -> (Register, Format) {
        let wide = if format == Format::F64 { format } else { Format::F32 };
        (self.convert(format, x, wide), wide)
    }

    /// The nearest number in another format.
    pub fn convert(&mut self, from: Format, x: Register, to: Format) -> Register {
        let pure = Pure::Convert { from, to, rounding: Rounding::Nearest, stays_finite: false };
        if from == to { x } else { self.compute(pure, to == Format::F64, &[x]) }
    }
}

pub fn lower(b: &mut Builder, s: &Statement) -> Checked {
    let is_number = |of| of != Type::Predicate;
    let (to, from) = (s.of_type(is_number)?, s.of_type(is_number)?);
    let (output, inputs) = match (to, from, &s.operands[..]) {
        // The first input goes to the upper half.
        (Type::Pair(_), F32, [d, high, low]) => {
            (d, vec![b.input(low, from)?, b.input(high, from)?])
        }
        (Type::Pair(_), Type::Pair(format), [d, pair]) => {
            let pair = b.input(pair, from)?;
            (d, vec![pair, b.part(pair, format.bits(), format.bits())])
        }
        (Type::Pair(_), ..) | (_, Type::Pair(_), _) => return other_form(),
        (_, _, [d, x]) => (d, vec![b.low_input(x, from)?]),
        _ => return s.miscounted(),
    };
    let output = b.output(output, to, true)?;
    let result = match (to.format(), from.format()) {
        (None, None) => between_integers(b, s, from, inputs[0], to),
        (None, Some(from)) => to_integer(b, s, from, inputs[0], to)?,
        (Some(to), None) => from_integer(b, s, from, inputs[0], to),
        (Some(to), Some(from)) => between_floats(b, s, from, &inputs, to),
    };
    let result = b.resize(result, to, output.is_wide);
    b.move_to(output, result);
    Ok(())
}

fn between_integers(b: &mut Builder, s: &Statement, from: Type, x: Register, to: Type) -> Register {
    match s.has("sat") {
        true => b.compute(Pure::Clamp { from, to }, to.bits() == 64, &[x]),
        false => b.resize(x, from, to.bits() == 64),
    }
}

fn to_integer(
    b: &mut Builder,
    s: &Statement,
    from: Format,
    x: Register,
    to: Type,
) -> Checked<Register> {
    let Some(rounding) = s.rounding("i") else { return other_form() };
    // The result is always clamped, so `.sat` adds nothing.
    let x = Limits::of(s).on_input(b, from, x);
    Ok(b.compute(Pure::ToInteger { from, to, rounding }, to.bits() == 64, &[x]))
}

fn from_integer(b: &mut Builder, s: &Statement, from: Type, x: Register, to: Format) -> Register {
    let (x, rounding) = (b.resize(x, from, x.is_wide), s.rounding("").unwrap_or(Rounding::Nearest));
    let result = b.compute(Pure::FromInteger { from, to, rounding }, to == Format::F64, &[x]);
    Limits::of(s).on_result(b, to, result)
}

fn between_floats(
    b: &mut Builder,
    s: &Statement,
    from: Format,
    inputs: &[Register],
    to: Format,
) -> Register {
    let (whole, rounding) = (s.rounding("i"), s.rounding("").unwrap_or(Rounding::Nearest));
    let (limits, stays_finite) = (Limits::of(s), s.has("satfinite"));
    // Here `.ftz` applies to `f32` alone.
    let limits_in = |format| {
        let mut limits = limits;
        limits.flushes &= format == Format::F32;
        limits
    };
    let one = |b: &mut Builder, x| {
        let x = limits_in(from).on_input(b, from, x);
        let x = whole.map_or(x, |whole| b.apply(Pure::Round(from, whole), &[x]));
        let pure = Pure::Convert { from, to, rounding, stays_finite };
        let result = if from == to { x } else { b.compute(pure, to == Format::F64, &[x]) };
        limits_in(to).on_result(b, to, result)
    };
    let low = one(b, inputs[0]);
    let Some(&high) = inputs.get(1) else { return low };
    let high = one(b, high);
    b.join([low, high], to.bits())
}

/// `cvt.pack`, which clamps two integers and puts them below what is left of a third.
pub fn pack(b: &mut Builder, s: &Statement) -> Checked {
    let (true, true, Some(to @ (Type::Signed(2..=16) | Type::Unsigned(2..=16)))) =
        (s.has("pack"), s.has("sat"), s.take(Type::of_element))
    else {
        return other_form();
    };
    let from = s.of_type(|of| of == Type::Signed(32))?;
    let (output, high, low, rest) = match (to.bits(), &s.operands[..]) {
        (16, [output, high, low]) => (output, high, low, None),
        (..16, [output, high, low, rest]) if s.has("b32") => (output, high, low, Some(rest)),
        _ => return s.miscounted(),
    };
    let halves = [b.input(low, from)?, b.input(high, from)?];
    let halves = halves.map(|half| b.apply(Pure::Clamp { from, to }, &[half]));
    let mut result = b.join(halves, to.bits());
    if let Some(rest) = rest {
        let rest = b.input(rest, B32)?;
        result = b.join([result, rest], 2 * to.bits());
    }
    b.assign(output, B32, result)
}
