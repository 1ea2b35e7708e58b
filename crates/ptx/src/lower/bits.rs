//! Moves, logic, shifts and bit fields.

use super::builder::Builder;
use super::statement::{Statement, other_form};
use crate::error::{Checked, malformed};
use crate::ir::{Pure, Relation};
use crate::syntax::Operand;
use crate::types::{B32, Type};

pub fn mov(b: &mut Builder, s: &Statement) -> Checked {
    let of = s.of_type(|_| true)?;
    let part_of = |parts: &[Operand]| match (parts.len() as u32, of.bits()) {
        (count @ 2, 16) | (count @ (2 | 4), 32 | 64) => Ok(Type::Bits(of.bits() / count)),
        (count, bits) => malformed(format!("{bits} bits cannot have {count} parts")),
    };
    match s.operands()? {
        [Operand::List(outputs), input] => {
            let (whole, part) = (b.input(input, of)?, part_of(outputs)?);
            // No output is the input, since their sizes differ.
            outputs.iter().zip(0..).try_for_each(|(output, index)| {
                let value = b.part(whole, index * part.bits(), part.bits());
                b.assign(output, part, value)
            })
        }
        [output, Operand::List(inputs)] => {
            let part = part_of(inputs)?;
            let parts =
                inputs.iter().map(|input| b.input(input, part)).collect::<Checked<Vec<_>>>()?;
            let mut whole = b.join([parts[0], parts[1]], part.bits());
            if let [_, _, third, fourth] = parts[..] {
                let high = b.join([third, fourth], part.bits());
                whole = b.join([whole, high], 2 * part.bits());
            }
            b.assign(output, of, whole)
        }
        [output, input] => b.input(input, of).and_then(|value| b.assign(output, of, value)),
    }
}

pub fn logic(b: &mut Builder, s: &Statement) -> Checked {
    let of = s.of_type(|of| of.is_integer() || (of == Type::Predicate && s.opcode != "cnot"))?;
    match (s.opcode, &s.operands[..]) {
        ("not", _) => b.lower(s, Pure::Not, of, &[of]),
        ("and", _) => b.lower(s, Pure::And, of, &[of, of]),
        ("or", _) => b.lower(s, Pure::Or, of, &[of, of]),
        ("xor", _) => b.lower(s, Pure::Xor, of, &[of, of]),
        ("cnot", [output, x]) => {
            let x = b.integer_input(x, of)?;
            let is_zero = b.compare_with(Relation::EQUAL, x, 0);
            let result = b.compute(Pure::Resize(Type::Unsigned(1)), x.is_wide, &[is_zero]);
            b.assign(output, of, result)
        }
        ("lop3", [output, x, y, z, Operand::Number(table)]) if of == B32 => {
            let inputs = [b.input(x, of)?, b.input(y, of)?, b.input(z, of)?];
            let result = b.apply(Pure::Table(table.bits_as(of)? as u8), &inputs);
            b.assign(output, of, result)
        }
        _ => s.miscounted(),
    }
}

pub fn shift(b: &mut Builder, s: &Statement) -> Checked {
    let of = s.integer_type()?;
    match (s.opcode, s.one_of(&["l", "r"]), s.one_of(&["clamp", "wrap"])) {
        ("shl", None, None) => b.lower(s, Pure::ShiftLeft, of, &[of, B32]),
        ("shr", None, None) => {
            let [output, x, by] = s.operands()?;
            let inputs = [b.integer_input(x, of)?, b.input(by, B32)?];
            let result = b.apply(Pure::ShiftRight { is_signed: of.is_signed() }, &inputs);
            b.assign(output, of, result)
        }
        ("shf", Some(way), Some(mode)) if of == B32 => {
            b.lower(s, Pure::Funnel { is_left: way == "l", clamps: mode == "clamp" }, of, &[of; 3])
        }
        _ => other_form(),
    }
}

pub fn scan(b: &mut Builder, s: &Statement) -> Checked {
    let of = s.of_type(|of| of.is_integer() && of.bits() >= 32)?;
    match s.opcode {
        "popc" => b.lower(s, Pure::CountOnes, B32, &[of]),
        "clz" => b.lower(s, Pure::LeadingZeros(of), B32, &[of]),
        "brev" => b.lower(s, Pure::Reverse(of), of, &[of]),
        _ => b.lower(s, Pure::HighestBit { of, from_top: s.has("shiftamt") }, B32, &[of]),
    }
}

pub fn field(b: &mut Builder, s: &Statement) -> Checked {
    let of = s.of_type(|of| of.is_integer() && of.bits() >= 32)?;
    match (s.opcode, s.one_of(&["clamp", "wrap"]).map(|mode| mode == "wrap")) {
        ("bfe", None) => b.lower(s, Pure::Extract(of), of, &[of, B32, B32]),
        ("bfi", None) => b.lower(s, Pure::Insert, of, &[of, of, B32, B32]),
        ("bmsk", Some(wraps)) => b.lower(s, Pure::Mask { wraps }, of, &[B32, B32]),
        ("szext", Some(wraps)) => b.lower(s, Pure::Extend { of, wraps }, of, &[of, B32]),
        ("fns", None) => b.lower(s, Pure::NthBit, of, &[B32; 3]),
        _ => other_form(),
    }
}

pub fn permute(b: &mut Builder, s: &Statement) -> Checked {
    s.of_type(|of| of == B32)?;
    // Each mode stands for four selectors of the general form.
    let selectors = s.take(|mode| match mode {
        "f4e" => Some([0x3210, 0x4321, 0x5432, 0x6543]),
        "b4e" => Some([0x5670, 0x6701, 0x7012, 0x0123]),
        "rc8" => Some([0x0000, 0x1111, 0x2222, 0x3333]),
        "ecl" => Some([0x3210, 0x3211, 0x3222, 0x3333]),
        "ecr" => Some([0x0000, 0x1110, 0x2210, 0x3210]),
        "rc16" => Some([0x1010, 0x3232, 0x1010, 0x3232]),
        _ => None,
    });
    b.lower(s, Pure::Permute(selectors), B32, &[B32; 3])
}
