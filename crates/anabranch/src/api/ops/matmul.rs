//! Matrix products.

use super::library::{Epilogue, Request};
use crate::api::array::{AsView, AsViewMut};
use crate::api::stream::Stream;
use crate::backend::{Work, multiply_on_host};
use crate::base::config::Tuning;
use crate::base::error::{Call, Outcome, Result, invalid};
use crate::base::number::Float;
use crate::base::shape::{MatmulShape, MatrixShape};

/// The shape and settings of `c = α·a·b + β·c`, for row-major matrices.
///
/// Arrays must have exactly the length that the shape implies. With
/// [leading dimensions](Self::leading) or [strides](Self::strides) they may be longer.
///
/// ```
/// use anabranch::{Device, Matmul};
///
/// let stream = Device::global()?.streams().compute();
/// let a = stream.array_from(&[1.0f32, 2.0, 3.0, 4.0])?;
/// let mut c = stream.alloc(4)?;
/// stream.matmul(&Matmul::new(2, 2, 2).transpose_b(true), &a, &a, &mut c)?;
/// assert_eq!(stream.to_vec(&c)?.wait()?, [5.0, 11.0, 11.0, 25.0]);
/// # Ok::<(), anabranch::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct Matmul {
    m: usize,
    n: usize,
    k: usize,
    batch: usize,
    transpose_a: bool,
    transpose_b: bool,
    leading: Option<[usize; 3]>,
    strides: Option<[usize; 3]>,
    alpha: f32,
    beta: f32,
    tf32: bool,
    tuning: Option<Tuning>,
}

impl Matmul {
    /// `c` is `m × n`, `a` is `m × k` and `b` is `k × n`. α is 1 and β is 0.
    pub const fn new(m: usize, n: usize, k: usize) -> Self {
        Self {
            m,
            n,
            k,
            batch: 1,
            transpose_a: false,
            transpose_b: false,
            leading: None,
            strides: None,
            alpha: 1.0,
            beta: 0.0,
            tf32: false,
            tuning: None,
        }
    }

    /// Whether `a` is stored as `k × m`.
    pub const fn transpose_a(self, transpose_a: bool) -> Self {
        Self { transpose_a, ..self }
    }

    /// Whether `b` is stored as `n × k`, as a dense layer's weights usually are.
    pub const fn transpose_b(self, transpose_b: bool) -> Self {
        Self { transpose_b, ..self }
    }

    /// The distance in elements between the stored rows of each matrix.
    pub const fn leading(self, a: usize, b: usize, c: usize) -> Self {
        Self { leading: Some([a, b, c]), ..self }
    }

    /// Does this many products, whose matrices follow one another.
    pub const fn batch(self, batch: usize) -> Self {
        Self { batch, ..self }
    }

    /// The distance in elements between the matrices of a batch. 0 shares one `a` or `b`. Results
    /// may follow one another or lie side by side, but not overlap.
    pub const fn strides(self, a: usize, b: usize, c: usize) -> Self {
        Self { strides: Some([a, b, c]), ..self }
    }

    /// Sets α and β. If α is 0, `a` and `b` are not read. If β is 0, `c` is not read.
    pub const fn scaled(self, alpha: f32, beta: f32) -> Self {
        Self { alpha, beta, ..self }
    }

    /// Whether a GPU may round `f32` inputs to TF32, which has 10 bits of mantissa and is much faster.
    pub const fn tf32(self, tf32: bool) -> Self {
        Self { tf32, ..self }
    }

    /// How a GPU chooses the plan for this product, instead of [`Config::tuning`](crate::Config::tuning).
    pub const fn tuning(self, tuning: Tuning) -> Self {
        Self { tuning: Some(tuning), ..self }
    }

    /// Computes the product of slices at once, with the CPU device's routine on the current `rayon` pool.
    ///
    /// ```
    /// let mut c = [0.0; 2];
    /// anabranch::Matmul::new(2, 1, 2).on_host(&[1.0, 2.0, 3.0, 4.0], &[10.0, 1.0], &mut c)?;
    /// assert_eq!(c, [12.0, 34.0]);
    /// assert!(anabranch::Matmul::new(2, 1, 2).on_host(&[1.0], &[10.0, 1.0], &mut c).is_err());
    /// # Ok::<(), anabranch::Error>(())
    /// ```
    #[track_caller]
    pub fn on_host(&self, a: &[f32], b: &[f32], c: &mut [f32]) -> Result<()> {
        Call::run("Matmul::on_host", |_| {
            let mut shape = self.shape()?;
            let operands =
                [("a", shape.a, a.len()), ("b", shape.b, b.len()), ("c", shape.c, c.len())];
            for (name, matrix, len) in operands {
                let span = matrix.span(shape.batch);
                if len < span {
                    let reason = format!("{name} spans {span} elements, but its slice has {len}");
                    return Err(invalid("matrix product", reason));
                }
            }
            if self.alpha == 0.0 {
                shape.k = 0;
            }
            multiply_on_host(&shape, [self.alpha, self.beta], a, b, c);
            Ok(())
        })
    }

    fn shape(&self) -> Outcome<MatmulShape> {
        let Self { m, n, k, batch, transpose_a, transpose_b, .. } = *self;
        let matrix = |which: usize, rows: usize, columns: usize, transpose: bool| {
            let (rows, columns) = if transpose { (columns, rows) } else { (rows, columns) };
            let leading = self.leading.map_or(columns, |leading| leading[which]);
            if leading < columns {
                let name = ["a", "b", "c"][which];
                let reason =
                    format!("{name} has {columns} columns, but a leading dimension of {leading}");
                return Err(invalid("matrix product", reason));
            }
            // A distance that is never stepped may be anything, so it is not passed on.
            let stride =
                self.strides.map_or(rows.saturating_mul(leading), |strides| strides[which]);
            let leading = if rows > 1 { leading } else { columns };
            Ok(MatrixShape { rows, columns, leading, stride: if batch > 1 { stride } else { 0 } })
        };
        let (a, b, c) =
            (matrix(0, m, k, transpose_a)?, matrix(1, k, n, transpose_b)?, matrix(2, m, n, false)?);
        let side_by_side = c.stride >= n && MatrixShape { rows: 1, ..c }.span(batch) <= c.leading;
        if batch > 1 && c.stride < c.span(1) && !side_by_side {
            let reason = format!(
                "with a stride of {} the results overlap, as each spans {}",
                c.stride,
                c.span(1)
            );
            return Err(invalid("matrix product", reason));
        }
        Ok(MatmulShape { m, n, k, batch, transpose_a, transpose_b, a, b, c })
    }

    pub(super) fn check(&self) -> Outcome<Request> {
        let Self { alpha, beta, tf32, .. } = *self;
        let work = Work::Matmul(self.shape()?);
        let strided = self.leading.is_some() || self.strides.is_some();
        Ok(Request {
            work,
            names: ["a", "b", "c"],
            strided,
            tf32,
            tuning: self.tuning,
            alpha,
            beta,
        })
    }
}

impl Stream {
    /// A matrix product, summed in `f32` and rounded once. On a GPU, the first use of a shape
    /// [chooses](crate::Tuning) a plan.
    #[track_caller]
    pub fn matmul<T: Float>(
        &self,
        product: &Matmul,
        a: &impl AsView<T>,
        b: &impl AsView<T>,
        c: &mut impl AsViewMut<T>,
    ) -> Result<()> {
        self.enter("matmul", |call| {
            self.solve(
                call,
                product.check()?,
                [a.as_view(), b.as_view()],
                Epilogue::new(),
                c.as_view_mut(),
            )
        })
    }

    /// Like [`matmul`](Self::matmul), with an epilogue.
    #[track_caller]
    pub fn matmul_fused<T: Float>(
        &self,
        product: &Matmul,
        a: &impl AsView<T>,
        b: &impl AsView<T>,
        epilogue: Epilogue<T>,
        c: &mut impl AsViewMut<T>,
    ) -> Result<()> {
        self.enter("matmul_fused", |call| {
            self.solve(
                call,
                product.check()?,
                [a.as_view(), b.as_view()],
                epilogue,
                c.as_view_mut(),
            )
        })
    }
}
