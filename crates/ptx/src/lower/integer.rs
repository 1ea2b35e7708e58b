//! Integer arithmetic.

use super::builder::Builder;
use super::statement::{Statement, other_form};
use crate::error::Checked;
use crate::ir::{Pure, Relation, Video, VideoOp};
use crate::types::{B32, Type};

pub fn arithmetic(b: &mut Builder, s: &Statement) -> Checked {
    let of = s.integer_type()?;
    let (output, result) = match (s.opcode, &s.operands[..]) {
        ("add" | "sub", _) if s.has("sat") => {
            return b.lower(
                s,
                Pure::Saturating { of, subtracts: s.opcode == "sub" },
                of,
                &[of, of],
            );
        }
        ("add", _) => return b.lower(s, Pure::Add, of, &[of, of]),
        ("sub", _) => return b.lower(s, Pure::Sub, of, &[of, of]),
        ("neg" | "abs", [d, x]) => {
            let inputs = [b.constant(0, of.bits() == 64), b.input(x, of)?];
            (d, b.apply(if s.opcode == "neg" { Pure::Sub } else { Pure::Distance(of) }, &inputs))
        }
        ("sad", [d, x, y, z]) => {
            let inputs = [b.input(x, of)?, b.input(y, of)?];
            let terms = [b.apply(Pure::Distance(of), &inputs), b.input(z, of)?];
            (d, b.apply(Pure::Add, &terms))
        }
        ("min" | "max" | "div" | "rem", [d, x, y]) => {
            let inputs = [b.integer_input(x, of)?, b.integer_input(y, of)?];
            let pure = match s.opcode {
                "min" => Pure::Min(of),
                "max" => Pure::Max(of),
                "div" => Pure::Div(of),
                _ => Pure::Rem(of),
            };
            (d, b.apply(pure, &inputs))
        }
        _ => return s.miscounted(),
    };
    b.assign(output, of, result)
}

pub fn product(b: &mut Builder, s: &Statement) -> Checked {
    let (of, part) = (s.integer_type()?, s.one_of(&["lo", "hi", "wide"]));
    let (output, x, y, addend) = match (s.opcode.starts_with("mad"), &s.operands[..]) {
        (false, [d, x, y]) => (d, x, y, None),
        (true, [d, x, y, z]) => (d, x, y, Some(z)),
        _ => return s.miscounted(),
    };
    let inputs = [b.input(x, of)?, b.input(y, of)?];
    let (mut result_type, is_24) = (of, s.opcode.ends_with("24"));
    let mut result = match (part, of.bits()) {
        (Some(part @ ("lo" | "hi")), 32) if is_24 => {
            let of = if of.is_signed() { Type::Signed(24) } else { Type::Unsigned(24) };
            b.apply(Pure::MulHigh { of, shift: if part == "hi" { 16 } else { 0 } }, &inputs)
        }
        _ if is_24 => return other_form(),
        (Some("lo"), _) if addend.is_some() => return b.lower(s, Pure::MulAdd, of, &[of; 3]),
        (Some("lo"), _) => b.apply(Pure::Mul, &inputs),
        (Some("hi"), shift) => b.apply(Pure::MulHigh { of, shift }, &inputs),
        (Some("wide"), bits @ (16 | 32)) => {
            result_type = Type::Bits(2 * bits);
            let inputs = inputs.map(|input| b.resize(input, of, false));
            match bits {
                16 => b.apply(Pure::Mul, &inputs),
                _ => b.compute(Pure::MulWide { is_signed: of.is_signed() }, true, &inputs),
            }
        }
        _ => return other_form(),
    };
    if let Some(addend) = addend {
        let terms = [result, b.input(addend, result_type)?];
        let saturates = result_type == Type::Signed(32) && s.has("sat");
        let sum = if saturates { Pure::Saturating { of, subtracts: false } } else { Pure::Add };
        result = b.apply(sum, &terms);
    }
    b.assign(output, result_type, result)
}

/// The instructions that read or write the carry flag. After a subtraction it holds the borrow.
pub fn with_carry(b: &mut Builder, s: &Statement) -> Checked {
    let of = s.of_type(|of| of.is_integer() && of.bits() >= 32)?;
    let (output, x, y) = match (s.opcode.starts_with("mad"), &s.operands[..]) {
        (false, [d, x, y]) => (d, b.input(x, of)?, b.input(y, of)?),
        (true, [d, x, y, z]) => {
            let Some(shift) = s.choose(&[("lo", 0), ("hi", of.bits())]) else {
                return other_form();
            };
            let factors = [b.input(x, of)?, b.input(y, of)?];
            (d, b.apply(Pure::MulHigh { of, shift }, &factors), b.input(z, of)?)
        }
        _ => return s.miscounted(),
    };
    let flag = b.carry.unwrap_or_else(|| b.register(false, false));
    b.carry = Some(flag);
    let inputs = [x, y, if s.opcode.ends_with('c') { flag } else { b.constant(0, false) }];
    let (bits, subtracts) = (of.bits(), s.opcode.starts_with("sub"));
    let result = b.apply(Pure::Carry { bits, subtracts, gives_carry: false }, &inputs);
    if s.has("cc") {
        let carry = b.compute(Pure::Carry { bits, subtracts, gives_carry: true }, false, &inputs);
        b.move_to(flag, carry);
    }
    b.assign(output, of, result)
}

/// Takes `.s32` or `.u32`, and says which.
fn is_signed_word(s: &Statement) -> Checked<bool> {
    s.of_type(|of| matches!(of, Type::Signed(32) | Type::Unsigned(32))).map(Type::is_signed)
}

pub fn dot_product(b: &mut Builder, s: &Statement) -> Checked {
    let are_signed = [is_signed_word(s)?, is_signed_word(s)?];
    let first_byte = s.choose(&[("lo", 0), ("hi", 2)]);
    if first_byte.is_some() != (s.opcode == "dp2a") {
        return other_form();
    }
    b.lower(s, Pure::Dot { are_signed, first_byte }, B32, &[B32; 3])
}

/// Arithmetic on the two halves or four bytes of a word.
pub fn video(b: &mut Builder, s: &Statement) -> Checked {
    let (operation, count) = s.opcode.split_at(s.opcode.len() - 1);
    let are_signed =
        [operation != "vset" && is_signed_word(s)?, is_signed_word(s)?, is_signed_word(s)?];
    let op = match operation {
        "vadd" => VideoOp::Add,
        "vsub" => VideoOp::Sub,
        "vavrg" => VideoOp::Average,
        "vabsdiff" => VideoOp::Distance,
        "vmin" => VideoOp::Min,
        "vmax" => VideoOp::Max,
        _ => VideoOp::Compare(s.take(Relation::named).map_or_else(other_form, Ok)?),
    };
    let bits = if count == "4" { 8 } else { 16 };
    let video = Video { op, bits, are_signed, saturates: s.has("sat"), accumulates: s.has("add") };
    b.lower(s, Pure::Video(video), B32, &[B32; 3])
}
