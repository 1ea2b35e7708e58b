//! The routine of a tensor core's product.
//!
//! It gathers the fragments into matrices of `f64`, which hold every element and every sum of integers
//! exactly, and rounds each result once. A GPU truncates its sums in `f32`, so their last bits can differ.

use std::array::from_fn;
use std::sync::LazyLock;

use crate::float::{Format, Rounding, quick};
use crate::ir::{Fragments, Matrix, Mma};
use crate::masks::Masks;
use crate::registers::{LANES, Location, Registers, Routine, Word, Work, vectorised};
use crate::types::{Type, ones};

pub fn routine(mma: &Mma) -> Routine {
    let layouts = [Matrix::A, Matrix::B, Matrix::C, Matrix::D].map(|matrix| {
        let fragments = mma.fragments(matrix);
        let index = |element, lane| {
            let [product, row, column] = fragments.place(lane, element);
            ((product * fragments.rows + row) * fragments.columns + column) as u16
        };
        let elements = 0..fragments.registers() * fragments.packed();
        Layout { fragments, indices: elements.map(|at| from_fn(|lane| index(at, lane))).collect() }
    });
    vectorised(Product { mma: *mma, layouts })
}

struct Product {
    mma: Mma,
    layouts: [Layout; 4],
}

struct Layout {
    fragments: Fragments,
    /// For each element of a fragment, where each lane's is in the matrix, counted along its rows.
    indices: Vec<[u16; LANES]>,
}

impl Work<()> for Product {
    #[inline(always)]
    fn apply(&self, registers: &mut Registers, operands: &[Location], lanes: &Masks) {
        for (warp, _) in lanes.iter() {
            registers.warp = warp;
            self.multiply(registers, operands);
        }
    }
}

impl Product {
    #[inline(always)]
    fn multiply(&self, registers: &mut Registers, operands: &[Location]) {
        let (Mma { m, n, k, .. }, [a, b, c, d]) = (self.mma, &self.layouts);
        let (outputs, mut inputs) = operands.split_at(d.fragments.registers());
        let mut left = a.gather(registers, &mut inputs);
        let right = b.gather(registers, &mut inputs);
        let mut sums = c.gather(registers, &mut inputs);
        if let (Some(selector), &[metadata]) = (self.mma.sparse_selector, inputs) {
            left = spread(&self.mma, &left, u32::row(registers, metadata), selector);
        }
        for (row, sums) in sums.chunks_exact_mut(n).enumerate() {
            let (left, right) = (&left[row * k..][..k], &right[row / m * k * n..][..k * n]);
            for (start, sums) in (0..).step_by(8).zip(sums.as_chunks_mut::<8>().0) {
                let mut eight = *sums;
                for (&x, right) in left.iter().zip(right.chunks_exact(n)) {
                    // For bits, x xor y is x + (1 − 2x)·y.
                    let (factor, term) =
                        if self.mma.is_xor { (1.0 - 2.0 * x, x) } else { (x, -0.0) };
                    for (sum, y) in eight.iter_mut().zip(&right[start..start + 8]) {
                        *sum = factor.mul_add(*y, *sum) + term;
                    }
                }
                *sums = eight;
            }
        }
        d.scatter(registers, outputs, &sums, self.mma.saturates);
    }
}

impl Layout {
    /// Takes this matrix's registers from the front of `inputs`.
    #[inline(always)]
    fn gather(&self, registers: &Registers, inputs: &mut &[Location]) -> Vec<f64> {
        static BYTES: LazyLock<[[f64; 256]; 2]> = LazyLock::new(|| {
            [Format::E4m3, Format::E5m2].map(|format| {
                let wide = |byte| Format::F64.encode(format.decode(byte as u64), Rounding::Nearest);
                from_fn(|byte| f64::from_bits(wide(byte)))
            })
        });
        let (of, packed) = (self.fragments.of, self.fragments.packed());
        let mut matrix = vec![0.0; LANES * self.indices.len()];
        for (element, indices) in self.indices.iter().enumerate() {
            let (at, shift) = (inputs[element / packed], (element % packed) as u32 * of.bits());
            let (words, spare) = (u32::row(registers, at), 32u32.saturating_sub(of.bits()));
            let mut values = [0.0; LANES];
            macro_rules! each {
                ($word:ident => $value:expr) => {
                    for (value, word) in values.iter_mut().zip(words) {
                        let $word = word >> shift;
                        *value = $value.into();
                    }
                };
            }
            match of {
                Type::Float(Format::F64) => values = bytemuck::cast(*u64::row(registers, at)),
                Type::Float(Format::F32) => each!(word => f32::from_bits(word)),
                Type::Float(Format::Tf32) => each!(word => f32::from_bits(word >> 13 << 13)),
                Type::Float(Format::F16) => each!(word => quick::from_f16(word)),
                Type::Float(Format::Bf16) => each!(word => quick::from_bf16(word)),
                Type::Float(format) => {
                    let table = &BYTES[usize::from(format == Format::E5m2)];
                    each!(word => table[word as usize % 256])
                }
                Type::Signed(_) => each!(word => (word << spare) as i32 >> spare),
                _ => each!(word => (word << spare >> spare) as i32),
            }
            indices.iter().zip(values).for_each(|(&index, value)| matrix[index as usize] = value);
        }
        *inputs = &inputs[self.fragments.registers()..];
        matrix
    }

    #[inline(always)]
    fn scatter(
        &self,
        registers: &mut Registers,
        outputs: &[Location],
        sums: &[f64],
        saturates: bool,
    ) {
        let of = self.fragments.of;
        let encode = |sum: f64| match of {
            Type::Float(Format::F64) => sum.to_bits(),
            Type::Float(Format::F16) => quick::to_f16(sum as f32).into(),
            Type::Float(_) if sum.is_nan() => ones(31),
            Type::Float(_) => (sum as f32).to_bits().into(),
            _ if saturates => (sum as i32) as u64,
            _ => (sum as i64) as u64,
        };
        for (&output, elements) in outputs.iter().zip(self.indices.chunks(self.fragments.packed()))
        {
            let mut words = [0; LANES];
            for (indices, shift) in elements.iter().zip([0, 16]) {
                for (word, &index) in words.iter_mut().zip(indices) {
                    *word |= encode(sums[index as usize]) << shift;
                }
            }
            registers.set(output, u32::MAX, words);
        }
    }
}

/// Puts the columns of a sparse A where its metadata says.
///
/// A row is in chunks of four units, of which two are kept, and two bits name each of those. A unit has 16
/// bits, or 8 for the smaller types. Each lane's word serves 16 units: half of them in each of its two rows for
/// the larger types, and all in one row for the others.
fn spread(mma: &Mma, kept: &[f64], metadata: &[u32; LANES], selector: usize) -> Vec<f64> {
    let bits = mma.types[0].bits() as usize;
    let unit_bits = if bits >= 16 { 16 } else { 8 };
    let lanes = mma.k / 2 * bits / unit_bits / 8;
    let mut dense = vec![0.0; mma.m * mma.k];
    for (index, &value) in kept.iter().enumerate() {
        let (row, bit) = (index / (mma.k / 2), index % (mma.k / 2) * bits);
        let unit = bit / unit_bits;
        let (member, field) = match unit_bits {
            16 => (unit / 8, row / 8 * 8 + unit % 8),
            _ => (unit / 16 * 2 + row / 8, unit % 16),
        };
        let word = metadata[row % 8 * 4 + (selector * lanes + member) % 4];
        let place = unit / 2 * 4 + (word >> (2 * field) & 3) as usize;
        dense[row * mma.k + (place * unit_bits + bit % unit_bits) / bits] = value;
    }
    dense
}
