//! `mma` and `wmma.mma`.

use super::builder::Builder;
use super::statement::{Statement, other_form};
use crate::error::{Checked, malformed};
use crate::float::Format::{Bf16, E4m3, E5m2, F16, F32, F64, Tf32};
use crate::ir::{Fragments, Matrix, Mma, Op, Register};
use crate::syntax::Operand;
use crate::types::Type::{self, Float, Signed, Unsigned};
use crate::types::{B32, B64};

impl Statement<'_> {
    /// Takes `.sync.aligned`, and a shape such as `.m16n8k16`.
    pub fn shape(&self) -> Checked<[usize; 3]> {
        let shape = self.take(|name| {
            let (m, rest) = name.strip_prefix('m')?.split_once('n')?;
            let (n, k) = rest.split_once('k').unwrap_or((rest, "0"));
            Some([m.parse().ok()?, n.parse().ok()?, k.parse().ok()?])
        });
        self.has("aligned");
        shape.filter(|_| self.has("sync")).map_or_else(other_form, Ok)
    }

    /// Takes a layout, and says whether it is in rows.
    pub fn is_in_rows(&self) -> Checked<bool> {
        self.choose(&[("row", true), ("col", false)]).map_or_else(other_form, Ok)
    }
}

impl Fragments {
    pub fn register_type(&self) -> Type {
        if self.of.bits() == 64 { B64 } else { B32 }
    }

    /// How many registers `wmma` has for it. It repeats the inputs in `f16` until they fill eight.
    pub fn wmma_registers(&self) -> usize {
        let is_input = matches!(self.matrix, Matrix::A | Matrix::B);
        if is_input && self.of == Float(F16) { 8 } else { self.registers() }
    }
}

/// Whether `wmma` has this shape for inputs of this type.
pub fn is_wmma_shape(shape: [usize; 3], of: Type) -> bool {
    match of {
        Float(F16 | Bf16) | Signed(8) | Unsigned(8) => {
            matches!(shape, [16, 16, 16] | [32, 8, 16] | [8, 32, 16])
        }
        Float(Tf32) => shape == [16, 16, 8],
        Float(F64) => shape == [8, 8, 4],
        Signed(4) | Unsigned(4 | 1) => shape == [8, 8, 128 / of.bits() as usize],
        _ => false,
    }
}

/// Takes the modifiers that both instructions have. `wmma` in `f16` names only the types of its sums.
fn describe(s: &Statement) -> Checked<Mma> {
    let [m, n, k] = s.shape()?;
    let types: Vec<_> = std::iter::from_fn(|| s.take(Type::of_element)).collect();
    let types = match types[..] {
        [d, a, b, c] => [a, b, c, d],
        [d, c] if s.opcode == "wmma" => [Float(F16), Float(F16), c, d],
        _ => return other_form(),
    };
    let is_known = match types {
        [Float(F16), Float(F16), Float(F16 | F32), Float(F16 | F32)] => true,
        [Float(E4m3 | E5m2), Float(E4m3 | E5m2), Float(F16 | F32), Float(F16 | F32)] => true,
        [a @ Float(Bf16 | Tf32), b, Float(F32), Float(F32)] => a == b,
        [Float(F64), Float(F64), Float(F64), Float(F64)] => true,
        [Signed(a) | Unsigned(a), Signed(b) | Unsigned(b), Signed(32), Signed(32)] => {
            a == b && matches!(a, 1 | 4 | 8)
        }
        _ => false,
    };
    let logic = s.one_of(&["xor", "and"]).filter(|_| s.has("popc"));
    if !is_known || logic.is_some() != (types[0].bits() == 1) {
        return other_form();
    }
    s.has("rn");
    let (saturates, is_xor) = (types[3].is_integer() && s.has("satfinite"), logic == Some("xor"));
    Ok(Mma { m, n, k, types, quarters: None, saturates, is_xor, sparse_selector: None })
}

pub fn mma(b: &mut Builder, s: &Statement) -> Checked {
    let (mut mma, layouts) = (describe(s)?, [s.is_in_rows()?, s.is_in_rows()?]);
    let is_sparse = s.one_of(&["sp", "sp::ordered_metadata"]).is_some();
    // How many registers' worth of elements each group of four lanes has of a row of A.
    let (packed, is_double) = (mma.fragments(Matrix::A).packed(), mma.types[0] == Float(F64));
    let depth = if mma.k % (4 * packed) == 0 { mma.k / (4 * packed) } else { 0 };
    match (mma.m, mma.n, depth, is_sparse) {
        (8, 8, 0, false) if mma.k == 4 && mma.types[0] == Float(F16) => {
            mma.quarters = Some(layouts)
        }
        _ if layouts != [true, false] => return other_form(),
        (8, 8, 1, false) if is_double || mma.types[0].is_integer() => {}
        (16, 8, 1 | 2, false) => {}
        (16, 8, 4, false) if is_double => {}
        (16, 8, 2 | 4, true) if !is_double && packed < 32 => {}
        _ => return other_form(),
    }
    match (is_sparse, &s.operands[..]) {
        (false, operands @ [_, _, _, _]) => emit(b, mma, operands, Fragments::registers, None),
        (true, [operands @ .., metadata, Operand::Number(selector)]) if operands.len() == 4 => {
            mma.sparse_selector = Some(selector.bits_as(B32)? as usize % 4);
            let metadata = b.input(metadata, B32)?;
            emit(b, mma, operands, Fragments::registers, Some(metadata))
        }
        _ => s.miscounted(),
    }
}

pub fn wmma(b: &mut Builder, s: &Statement) -> Checked {
    s.has("mma");
    // The layouts only say how the fragments were loaded, and here those are the same either way.
    let (mma, _) = (describe(s)?, [s.is_in_rows()?, s.is_in_rows()?]);
    if !is_wmma_shape([mma.m, mma.n, mma.k], mma.types[0]) {
        return other_form();
    }
    emit(b, mma, s.operands::<4>()?, Fragments::wmma_registers, None)
}

/// `operands` are D, A, B and C, and `written` says how many registers each has in the text.
fn emit(
    b: &mut Builder,
    mma: Mma,
    operands: &[Operand],
    written: fn(&Fragments) -> usize,
    metadata: Option<Register>,
) -> Checked {
    let mut registers = Vec::new();
    for (operand, matrix) in operands.iter().zip([Matrix::D, Matrix::A, Matrix::B, Matrix::C]) {
        let fragments = mma.fragments(matrix);
        let of = if fragments.packed() == 1 { fragments.of } else { B32 };
        let given =
            if matrix == Matrix::D { b.outputs(operand, of) } else { b.inputs(operand, of) }?;
        if given.len() != written(&fragments) {
            return malformed(format!("{matrix:?} has {} registers", written(&fragments)));
        }
        registers.extend(&given[..fragments.registers()]);
    }
    registers.extend(metadata);
    let (outputs, inputs) = registers.split_at(mma.fragments(Matrix::D).registers());
    b.sync_warp();
    b.emit(Op::Mma(Box::new(mma)), outputs, inputs);
    Ok(())
}
