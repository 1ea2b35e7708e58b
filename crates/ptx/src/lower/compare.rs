//! Comparisons and selections.

use super::builder::Builder;
use super::operands::both;
use super::real::{Limits, is_arithmetic};
use super::statement::{Statement, other_form};
use crate::error::Checked;
use crate::float::{Format, Real, Rounding};
use crate::ir::{Pure, Register, Relation};
use crate::types::{F32, Type};

/// How a comparison is joined with a further predicate.
struct Combination(Option<(Pure, Register)>);

impl Combination {
    fn apply(&self, b: &mut Builder, p: Register) -> Register {
        self.0.map_or(p, |(logic, q)| b.apply(logic, &[p, q]))
    }
}

/// Compares the inputs of `set` or `setp`. A pair gives a predicate for each half.
fn compare(b: &mut Builder, s: &Statement) -> Checked<(Vec<Register>, Combination)> {
    let of = s.of_type(|of| of.is_integer() || is_arithmetic(of))?;
    let Some(relation) = s.take(Relation::named) else { return other_form() };
    let logic = s.choose(&[("and", Pure::And), ("or", Pure::Or), ("xor", Pure::Xor)]);
    let (x, y, combination) = match (logic, &s.operands[..]) {
        (None, [_, x, y]) => (x, y, None),
        (Some(logic), [_, x, y, q]) => (x, y, Some((logic, b.input(q, Type::Predicate)?))),
        _ => return s.miscounted(),
    };
    let Some(format) = of.format() else {
        let inputs = [b.integer_input(x, of)?, b.integer_input(y, of)?];
        let result = b.compute(Pure::Compare(relation, of), false, &inputs);
        return Ok((vec![result], Combination(combination)));
    };
    let (mut halves, limits) = (vec![[b.input(x, of)?, b.input(y, of)?]], Limits::of(s));
    if let Type::Pair(_) = of {
        halves.push(halves[0].map(|input| b.part(input, 16, 16)));
    }
    let one = |inputs: [Register; 2]| {
        let [(x, wide), (y, _)] =
            inputs.map(|x| limits.on_input(b, format, x)).map(|x| b.widen(format, x));
        b.compute(Pure::Compare(relation, Type::Float(wide)), false, &[x, y])
    };
    Ok((halves.into_iter().map(one).collect(), Combination(combination)))
}

pub fn setp(b: &mut Builder, s: &Statement) -> Checked {
    let (results, combination) = compare(b, s)?;
    let first = combination.apply(b, results[0]);
    if !matches!(s.operands[0], crate::syntax::Operand::Both(..)) {
        return b.assign(&s.operands[0], Type::Predicate, first);
    }
    let second = results.get(1).copied().unwrap_or_else(|| b.apply(Pure::Not, &results[..1]));
    let second = combination.apply(b, second);
    let [p, q] = both(&s.operands[0]);
    b.assign(&p, Type::Predicate, first).and_then(|()| b.assign(&q, Type::Predicate, second))
}

pub fn set(b: &mut Builder, s: &Statement) -> Checked {
    let to = s.of_type(|to| matches!(to.bits(), 16 | 32))?;
    let (results, combination) = compare(b, s)?;
    let one = |format: Format| format.encode(Real::from_integer(1), Rounding::Nearest);
    let truth = to.format().map_or(!0, one);
    let mut values = Vec::new();
    for result in results {
        let result = combination.apply(b, result);
        values.push(b.apply_with(Pure::And, result, truth));
    }
    let result = if let [low, high] = values[..] { b.join([low, high], 16) } else { values[0] };
    b.assign(&s.operands[0], to, result)
}

pub fn select(b: &mut Builder, s: &Statement) -> Checked {
    let of = s.of_type(|of| of.bits() >= 16)?;
    let [output, x, y, by] = s.operands()?;
    let (x, y) = (b.input(x, of)?, b.input(y, of)?);
    let by = match (s.opcode, s.take(Type::named)) {
        ("selp", None) => b.input(by, Type::Predicate)?,
        ("slct", Some(of @ (Type::Signed(32) | F32))) => {
            let by = b.input(by, of)?;
            let by = if of == F32 { Limits::of(s).on_input(b, Format::F32, by) } else { by };
            b.apply_with(Pure::Compare(Relation::AT_LEAST, of), by, 0)
        }
        _ => return other_form(),
    };
    let result = b.apply(Pure::Select, &[x, y, by]);
    b.assign(output, of, result)
}

pub fn testp(b: &mut Builder, s: &Statement) -> Checked {
    let of = s.of_type(|of| matches!(of, Type::Float(Format::F32 | Format::F64)))?;
    let classes = s.choose(&[
        ("finite", 0b00111),
        ("infinite", 0b01000),
        ("number", 0b01111),
        ("notanumber", 0b10000),
        ("normal", 0b00101),
        ("subnormal", 0b00010),
    ]);
    let (Some(classes), Some(format)) = (classes, of.format()) else { return other_form() };
    b.lower(s, Pure::Classify(format, classes), Type::Predicate, &[of])
}
