//! Says where the elements of a library's operand lie in memory. A vector is a matrix of one column.

use std::ops::Range;

use half::{bf16, f16};

/// The types of elements, with the numbers of `cudaDataType`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Type {
    F32 = 0,
    F64 = 1,
    F16 = 2,
    I8 = 3,
    U8 = 8,
    I32 = 10,
    BF16 = 14,
    I64 = 24,
}

/// Evaluates `$body` with the Rust type of `$kind` as `$T`, and its conversions from and to `f64`.
macro_rules! with_type {
    ($kind:expr, |$T:ident, $widen:ident, $narrow:ident| $body:expr) => {
        with_type!(@ $kind, $T, $widen, $narrow, $body,
            F32: f32, f64::from, |x| x as f32;
            F64: f64, |x| x, |x| x;
            F16: f16, f16::to_f64, f16::from_f64;
            BF16: bf16, bf16::to_f64, bf16::from_f64;
            I8: i8, f64::from, |x: f64| x.round_ties_even() as i8;
            U8: u8, f64::from, |x| x as u8;
            // Sums of integers wrap around.
            I32: i32, f64::from, |x| x as i64 as i32;
            I64: i64, |x| x as f64, |x| x as i64;)
    };
    (@ $kind:expr, $T:ident, $widen:ident, $narrow:ident, $body:expr, $($name:ident: $type:ty, $up:expr, $down:expr;)*) => {
        match $kind {
            $(Type::$name => {
                type $T = $type;
                let ($widen, $narrow) = (($up), ($down));
                let _: (fn($T) -> f64, fn(f64) -> $T) = ($widen, $narrow);
                $body
            })*
        }
    };
}

impl Type {
    pub fn named(number: u32) -> Option<Self> {
        use Type::*;
        [F32, F64, F16, I8, U8, I32, BF16].into_iter().find(|&kind| kind as u32 == number)
    }

    pub fn bytes(self) -> usize {
        with_type!(self, |T, _widen, _narrow| size_of::<T>())
    }

    pub fn is_float(self) -> bool {
        matches!(self, Self::F32 | Self::F64 | Self::F16 | Self::BF16)
    }

    /// Reads elements that follow one another.
    ///
    /// # Safety
    ///
    /// As many elements as `values` has must be readable at `address`.
    pub unsafe fn read(self, address: usize, values: &mut [f64]) {
        with_type!(self, |T, widen, _narrow| {
            let first = std::ptr::with_exposed_provenance::<T>(address);
            for (i, value) in values.iter_mut().enumerate() {
                // SAFETY: the caller's promise. Every bit pattern is a number.
                *value = widen(unsafe { first.add(i).read_unaligned() });
            }
        })
    }

    /// Rounds and writes elements that follow one another.
    ///
    /// # Safety
    ///
    /// As many elements as `values` has must be writable at `address`.
    pub unsafe fn write(self, address: usize, values: &[f64]) {
        with_type!(self, |T, _widen, narrow| {
            let first = std::ptr::with_exposed_provenance_mut::<T>(address);
            for (i, &value) in values.iter().enumerate() {
                // SAFETY: the caller's promise.
                unsafe { first.add(i).write_unaligned(narrow(value)) };
            }
        })
    }
}

/// Which triangle of a square matrix is stored, and what the rest means.
#[derive(Clone, Copy)]
pub struct Triangle {
    pub is_upper: bool,
    /// The other triangle mirrors this one. Otherwise it is zero.
    pub is_symmetric: bool,
    /// The diagonal is not stored, and consists of ones.
    pub has_unit_diagonal: bool,
    /// The stored parts of the columns follow one another without gaps.
    pub is_packed: bool,
}

/// A column-major matrix in memory.
#[derive(Clone, Copy)]
pub struct Matrix {
    pub address: usize,
    pub kind: Type,
    /// The rows and columns as stored, before any transposition.
    pub rows: usize,
    pub columns: usize,
    /// The distance in elements from one row to the next, and from one column to the next.
    pub steps: [i64; 2],
    pub triangle: Option<Triangle>,
    pub is_transposed: bool,
    /// A matrix that is not used is neither read nor written, and counts as zeros.
    pub is_used: bool,
}

impl Matrix {
    pub fn new(address: usize, kind: Type, [rows, columns]: [usize; 2], leading: i64) -> Self {
        let steps = [1, leading];
        Self {
            address,
            kind,
            rows,
            columns,
            steps,
            triangle: None,
            is_transposed: false,
            is_used: true,
        }
    }

    /// With a negative step, the first element is the last in memory, as in BLAS.
    pub fn vector(address: usize, kind: Type, length: usize, step: i64) -> Self {
        let back = step.min(0).wrapping_mul(1 - length.max(1) as i64);
        Self { steps: [step, 0], ..Self::new(address, kind, [length, 1], 0).moved(back) }
    }

    pub fn scalar(address: usize, kind: Type) -> Self {
        Self::vector(address, kind, 1, 1)
    }

    /// The matrix that lies this many elements further on.
    pub fn moved(self, elements: i64) -> Self {
        let bytes = elements.wrapping_mul(self.kind.bytes() as i64);
        Self { address: self.address.wrapping_add(bytes as usize), ..self }
    }

    pub fn transposed_if(self, condition: bool) -> Self {
        Self { is_transposed: self.is_transposed != condition, ..self }
    }

    pub fn used_if(self, condition: bool) -> Self {
        Self { is_used: self.is_used && condition, ..self }
    }

    /// The rows and columns after any transposition.
    pub fn shape(&self) -> [usize; 2] {
        if self.is_transposed { [self.columns, self.rows] } else { [self.rows, self.columns] }
    }

    /// Each run of elements that follow one another in memory: its bytes, and its indices in the whole matrix as
    /// stored. A run that would pass the last address ends there.
    pub fn runs(self) -> impl Iterator<Item = (Range<usize>, Range<usize>)> {
        let Self { rows, steps: [down, across], triangle, .. } = self;
        let is_solid = triangle.is_none() && down == 1 && across == rows as i64;
        let (height, width) =
            if is_solid { (rows.saturating_mul(self.columns), 1) } else { (rows, self.columns) };
        (0..if self.is_used && rows > 0 { width } else { 0 }).flat_map(move |j| {
            let diagonal = usize::from(triangle.is_some_and(|one| one.has_unit_diagonal));
            let (stored, packed) = match triangle {
                None => (0..height, 0),
                Some(Triangle { is_upper: true, .. }) => (0..j + 1 - diagonal, j * (j + 1) / 2),
                Some(_) => (j + diagonal..rows, j * (2 * rows - j - 1) / 2),
            };
            let is_packed = triangle.is_some_and(|one| one.is_packed);
            let column = if is_packed { packed as i64 } else { across.wrapping_mul(j as i64) };
            let length = if down == 1 { stored.len().max(1) } else { 1 };
            stored.step_by(length).map(move |i| {
                let start = self.moved(column.wrapping_add(down.wrapping_mul(i as i64))).address;
                let end = start.saturating_add(length.saturating_mul(self.kind.bytes()));
                (start..end, j * rows + i..j * rows + i + length)
            })
        })
    }
}
