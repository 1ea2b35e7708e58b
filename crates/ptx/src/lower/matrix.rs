//! The instructions that move the fragments of matrices: `ldmatrix`, `stmatrix`, `movmatrix`, and the loads and
//! stores of `wmma`.
//!
//! They become shuffles and plain accesses, so each check sees them as it sees any others.

use super::builder::Builder;
use super::memory::locate;
use super::mma::is_wmma_shape;
use super::statement::{Statement, other_form};
use crate::error::{Checked, malformed};
use crate::float::Format::{F16, F32, F64};
use crate::ir::{Access, Fragments, Matrix, Op, Ordering, Pure, Register, Relation, Special};
use crate::types::{B32, Type};

impl Builder<'_, '_> {
    /// Which group of four lanes this one is in, and its place there.
    fn group_and_member(&mut self) -> [Register; 2] {
        let lane = self.read_special(Special::Lane);
        [self.part(lane, 2, 3), self.part(lane, 0, 2)]
    }

    fn scaled(&mut self, x: Register, factor: usize, term: Register) -> Register {
        let factor = self.constant(factor as u64, false);
        self.apply(Pure::MulAdd, &[x, factor, term])
    }

    /// Transposes an 8×8 matrix of 16-bit elements, of which each group has a row.
    fn transposed(&mut self, pairs: Register) -> Register {
        let [group, member] = self.group_and_member();
        let (pair, is_upper) = (self.part(group, 1, 2), self.part(group, 0, 1));
        let first = self.scaled(member, 8, pair);
        let second = self.apply_with(Pure::Add, first, 4);
        let lower_halves = self.constant(0x5410, false);
        let selector = self.scaled(is_upper, 0x2222, lower_halves);
        let inputs = [self.shuffle(pairs, first), self.shuffle(pairs, second), selector];
        self.apply(Pure::Permute(None), &inputs)
    }

    /// The sum of an address and a narrow count of bytes.
    fn advance(&mut self, address: Register, bytes: Register) -> Register {
        let bytes = self.resize(bytes, B32, address.is_wide);
        self.apply(Pure::Add, &[address, bytes])
    }
}

pub fn transpose(b: &mut Builder, s: &Statement) -> Checked {
    let [output, input] = s.operands()?;
    if s.shape()? != [8, 8, 0] || !s.has("trans") || !s.has("b16") {
        return other_form();
    }
    let result = b.input(input, B32).map(|input| b.transposed(input))?;
    b.assign(output, B32, result)
}

/// `ldmatrix` and `stmatrix`. Each eight lanes give the addresses of one matrix's rows.
pub fn transfer(b: &mut Builder, s: &Statement) -> Checked {
    let (is_load, [first, second]) = (s.opcode == "ldmatrix", s.operands()?);
    let (address, registers) = match is_load {
        true => (second, b.outputs(first, B32)?),
        false => (first, b.inputs(second, B32)?),
    };
    let (count, transposes) = (s.choose(&[("x1", 1), ("x2", 2), ("x4", 4)]), s.has("trans"));
    if s.shape()? != [8, 8, 0] || !s.has("b16") || count != Some(registers.len()) {
        return other_form();
    }
    let (base, access) = locate(b, s.access(Ordering::Weak), address, B32)?;
    let lane = b.read_special(Special::Lane);
    let gives_row = b.compare_with(Relation::LESS, lane, 8 * registers.len() as u64);
    b.only_if(gives_row, |b| b.require_alignment(base, access, 16));

    // Shared memory has 32-bit addresses, whether or not they are generic.
    let access = Access { space: Some(crate::types::Space::Shared), ..access };
    let (rows, [group, member]) = (b.part(base, 0, 32), b.group_and_member());
    for (register, matrix) in registers.into_iter().zip(0..) {
        let from = b.apply_with(Pure::Add, group, 8 * matrix);
        let row = b.shuffle(rows, from);
        let address = b.scaled(member, 4, row);
        if is_load {
            let pairs = b.value(Op::Load(access), false, &[address]);
            let pairs = if transposes { b.transposed(pairs) } else { pairs };
            b.move_to(register, pairs);
        } else {
            let pairs = if transposes { b.transposed(register) } else { register };
            b.emit(Op::Store(access), &[], &[address, pairs]);
        }
    }
    b.sync_warp();
    Ok(())
}

/// `wmma.load` and `wmma.store`. The fragments are laid out as those of `mma` are.
pub fn wmma_transfer(b: &mut Builder, s: &Statement) -> Checked {
    let matrix =
        s.choose(&[("a", Matrix::A), ("b", Matrix::B), ("c", Matrix::C), ("d", Matrix::D)]);
    let is_load = matrix != Some(Matrix::D);
    let (Some(matrix), Some(of), true) =
        (matrix, s.take(Type::of_element), s.has(if is_load { "load" } else { "store" }))
    else {
        return other_form();
    };
    let (shape @ [m, n, k], in_rows) = (s.shape()?, s.is_in_rows()?);
    let (rows, columns, input) = match (matrix, of) {
        (Matrix::A, _) => (m, k, of),
        (Matrix::B, _) => (k, n, of),
        (_, Type::Float(F64)) => (m, n, of),
        (_, Type::Float(F32)) if k == 8 => (m, n, Type::Float(crate::float::Format::Tf32)),
        (_, Type::Signed(32)) if k > 16 => (m, n, Type::Unsigned(if k == 32 { 4 } else { 1 })),
        (_, Type::Float(F16 | F32) | Type::Signed(32)) => (m, n, Type::Float(F16)),
        _ => return other_form(),
    };
    // A register's elements are neighbours in memory if the matrix is stored along them.
    let is_whole = in_rows != (matrix == Matrix::B);
    if !is_wmma_shape(shape, input) || (of.bits() < 8 && !is_whole) {
        return other_form();
    }
    let fragments = Fragments { matrix, rows, columns, of, quarters: None };
    let (data, address, stride) = match (is_load, &s.operands[..]) {
        (true, [data, address, stride @ ..]) | (false, [address, data, stride @ ..]) => {
            (data, address, stride.first())
        }
        _ => return s.miscounted(),
    };
    let register_type = fragments.register_type();
    let registers =
        if is_load { b.outputs(data, register_type) } else { b.inputs(data, register_type) }?;
    if registers.len() != fragments.wmma_registers() {
        return malformed(format!("the fragment has {} registers", fragments.wmma_registers()));
    }
    let dense = b.constant(if in_rows { columns } else { rows } as u64, false);
    let stride = stride.map_or(Ok(dense), |stride| b.input(stride, B32))?;
    let unit = if is_whole || of.bits() > 16 { register_type } else { Type::Bits(of.bits()) };
    let (base, access) = locate(b, s.access(Ordering::Weak), address, unit)?;

    // Each element's place is that of the lane's first, plus a step that is the same for all lanes.
    let (lane_parts, zero) = (b.group_and_member(), b.constant(0, false));
    let ordered =
        |[_, row, column]: [usize; 3]| if in_rows { [row, column] } else { [column, row] };
    let [by_group, by_member] = [4, 1].map(|lane| ordered(fragments.place(lane, 0)));
    let first = [0, 1].map(|axis| {
        let of_member = b.scaled(lane_parts[1], by_member[axis], zero);
        b.scaled(lane_parts[0], by_group[axis], of_member)
    });
    let address_of = |b: &mut Builder, element: usize| {
        let step = ordered(fragments.place(0, element));
        let [line, along] =
            [0, 1].map(|axis| b.apply_with(Pure::Add, first[axis], step[axis] as u64));
        let index = b.apply(Pure::MulAdd, &[line, stride, along]);
        let bytes = match of.bits() {
            bits @ 8.. => b.apply_with(Pure::Mul, index, (bits / 8).into()),
            bits => b.apply_with(
                Pure::ShiftRight { is_signed: false },
                index,
                (3 - bits.ilog2()).into(),
            ),
        };
        b.advance(base, bytes)
    };

    b.sync_warp();
    let (parts, mut values) = (register_type.bits() / unit.bits(), Vec::new());
    for (index, &register) in registers[..fragments.registers()].iter().enumerate() {
        let mut whole = None;
        for part in 0..parts {
            let address = address_of(b, index * fragments.packed() + part as usize);
            if is_load {
                let value = b.value(Op::Load(access), register.is_wide, &[address]);
                whole = Some(whole.map_or(value, |low| b.join([low, value], part * unit.bits())));
            } else {
                let value = if parts == 1 {
                    register
                } else {
                    b.part(register, part * unit.bits(), unit.bits())
                };
                b.emit(Op::Store(access), &[], &[address, value]);
            }
        }
        values.extend(whole);
    }
    for (&register, &value) in registers.iter().zip(values.iter().cycle()) {
        b.emit(Op::Pure(Pure::Copy), &[register], &[value]);
    }
    b.sync_warp();
    Ok(())
}
