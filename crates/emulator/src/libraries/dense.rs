//! The arithmetic of the libraries, on copies of their operands.

use anabranch::Matmul;
use rayon::prelude::*;

/// A matrix of `f64`, which holds every value of every element type but the greatest `i64`s.
#[derive(Clone)]
pub struct Dense {
    pub rows: usize,
    pub columns: usize,
    /// The values go row by row. Otherwise they go column by column.
    is_by_rows: bool,
    values: Vec<f64>,
}

impl Dense {
    /// `values` go column by column.
    pub fn new([rows, columns]: [usize; 2], values: Vec<f64>) -> Self {
        Self { rows, columns, is_by_rows: false, values }
    }

    pub fn from_fn(shape: [usize; 2], value: impl Fn(usize, usize) -> f64) -> Self {
        let mut values = Vec::with_capacity(shape[0] * shape[1]);
        (0..shape[1]).for_each(|j| values.extend((0..shape[0]).map(|i| value(i, j))));
        Self::new(shape, values)
    }

    pub fn scalar(value: f64) -> Self {
        Self::new([1, 1], vec![value])
    }

    pub fn shape(&self) -> [usize; 2] {
        [self.rows, self.columns]
    }

    #[inline]
    pub fn at(&self, i: usize, j: usize) -> f64 {
        self.values[if self.is_by_rows { i * self.columns + j } else { j * self.rows + i }]
    }

    pub fn transposed_if(self, condition: bool) -> Self {
        let Self { rows, columns, is_by_rows, values } = self;
        let [rows, columns] = if condition { [columns, rows] } else { [rows, columns] };
        Self { rows, columns, is_by_rows: is_by_rows != condition, values }
    }

    pub fn transposed(self) -> Self {
        self.transposed_if(true)
    }

    /// The values column by column.
    pub fn into_values(self) -> Vec<f64> {
        match self.is_by_rows && self.rows > 1 && self.columns > 1 {
            true => Self::from_fn(self.shape(), |i, j| self.at(i, j)).values,
            false => self.values,
        }
    }

    pub fn map(mut self, change: impl Fn(f64) -> f64) -> Self {
        self.values.iter_mut().for_each(|value| *value = change(*value));
        self
    }

    /// `alpha · self + beta · other`.
    pub fn blend(self, alpha: f64, beta: f64, other: Self) -> Self {
        let (shape, mut values) = (self.shape(), self.into_values());
        values.iter_mut().zip(other.into_values()).for_each(|(x, y)| *x = alpha * *x + beta * y);
        Self::new(shape, values)
    }

    /// The sum of each row.
    pub fn row_sums(&self) -> Self {
        Self::from_fn([self.rows, 1], |i, _| (0..self.columns).map(|j| self.at(i, j)).sum())
    }

    /// The product. In single precision it is the CPU device's.
    pub fn times(self, right: Self, in_single: bool) -> Self {
        let [m, k, n] = [self.rows, self.columns, right.columns];
        if m == 0 || k == 0 || n == 0 {
            return Self::new([m, n], vec![0.0; m * n]);
        }
        if in_single {
            let narrow = |one: &Self| one.values.iter().map(|&x| x as f32).collect::<Vec<_>>();
            // To a row-major routine, each column-major matrix is its transpose.
            let product =
                Matmul::new(n, m, k).transpose_a(right.is_by_rows).transpose_b(self.is_by_rows);
            let mut c = vec![0.0; m * n];
            product.on_host(&narrow(&right), &narrow(&self), &mut c).expect("the shapes fit");
            return Self::new([m, n], c.into_iter().map(f64::from).collect());
        }
        let (left, mut values) = (self.into_values(), vec![0.0; m * n]);
        // A job has enough columns to be worth handing to another thread.
        let columns = values.par_chunks_mut(m).with_min_len((1 << 18) / (m * k) + 1);
        columns.enumerate().for_each(|(j, sums)| {
            for (l, column) in left.chunks(m).enumerate() {
                let factor = right.at(l, j);
                sums.iter_mut().zip(column).for_each(|(sum, x)| *sum += x * factor);
            }
        });
        Self::new([m, n], values)
    }

    /// The product of one triangle of this matrix with `right`, or with `inverse`, that of the triangle's inverse.
    /// The other triangle takes no part, so it does not spread an infinity.
    pub fn triangle_times(self, is_upper: bool, inverse: bool, right: Self) -> Self {
        let (n, shape) = (self.rows, right.shape());
        let (triangle, mut values) = (self.into_values(), right.into_values());
        values.par_chunks_mut(n.max(1)).with_min_len((1 << 18) / (n * n + 1) + 1).for_each(|x| {
            for step in 0..n {
                // A product uses each element before anything is added to it, and a solve after all is.
                let j = if is_upper == inverse { n - 1 - step } else { step };
                let column = &triangle[j * n..][..n];
                let (factor, own) = match inverse {
                    true => (-x[j] / column[j], x[j] / column[j]),
                    false => (x[j], x[j] * column[j]),
                };
                x[j] = own;
                let others = if is_upper { 0..j } else { j + 1..n };
                x[others.clone()]
                    .iter_mut()
                    .zip(&column[others])
                    .for_each(|(x, a)| *x += a * factor);
            }
        });
        Self::new(shape, values)
    }
}
