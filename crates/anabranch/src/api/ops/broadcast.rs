//! Sums in which one term is repeated.

use smallvec::SmallVec;

use crate::api::array::{AsView, AsViewMut, View, ViewMut};
use crate::api::stream::Stream;
use crate::backend::{self, Builtin, MAX_RANK, Operation, Scalar};
use crate::base::error::{Call, Outcome, Result, check_len, invalid};
use crate::base::number::Float;

/// The shapes and factors of `c = α·a + β·b`, where `b` is repeated to the shape of `a` and `c`.
#[derive(Clone, Debug, PartialEq)]
#[must_use]
pub struct Broadcast {
    shape: SmallVec<[usize; MAX_RANK]>,
    b_shape: SmallVec<[usize; MAX_RANK]>,
    alpha: f32,
    beta: f32,
}

impl Broadcast {
    /// Shapes have up to 8 dimensions, slowest first. They are aligned at their ends, as in NumPy,
    /// and each size of `b` is 1 or that of `a`. Both factors are 1.
    pub fn new(shape: &[usize], b_shape: &[usize]) -> Self {
        Self { shape: shape.into(), b_shape: b_shape.into(), alpha: 1.0, beta: 1.0 }
    }

    /// Sets the factors of `a` and `b`.
    pub fn scaled(self, alpha: f32, beta: f32) -> Self {
        Self { alpha, beta, ..self }
    }

    /// The work, and the length of `b`.
    fn check(&self) -> Outcome<(backend::Broadcast, usize)> {
        let Self { shape, b_shape, alpha, beta } = self;
        let refuse = |why| Err(invalid("broadcast", format!("{b_shape:?} to {shape:?}: {why}")));
        if shape.len() > MAX_RANK || b_shape.len() > shape.len() {
            return refuse("a may have up to 8 dimensions, and b no more than a");
        }
        let (sizes, strides) = ([1; MAX_RANK], [0; MAX_RANK]);
        let mut work = backend::Broadcast {
            len: 1,
            rank: 0,
            sizes,
            strides,
            alpha: Scalar(*alpha),
            beta: Scalar(*beta),
        };
        let mut b_len = 1usize;
        for (&size, &b_size) in
            shape.iter().rev().zip(b_shape.iter().rev().chain(std::iter::repeat(&1)))
        {
            if b_size != 1 && b_size != size {
                return refuse("each size of b must be 1 or that of a");
            }
            let stride = if b_size == 1 { 0 } else { b_len };
            // Neighbours that are both repeated, or both not, are one dimension.
            match work.rank.checked_sub(1) {
                _ if size == 1 => {}
                Some(last) if (work.strides[last] == 0) == (stride == 0) => {
                    work.sizes[last] = work.sizes[last].saturating_mul(size);
                }
                _ => {
                    (work.sizes[work.rank], work.strides[work.rank]) = (size, stride);
                    work.rank += 1;
                }
            }
            work.len = work.len.saturating_mul(size);
            b_len = b_len.saturating_mul(b_size);
        }
        Ok((work, b_len))
    }
}

impl Stream {
    /// `c = α·a + β·b` with `b` broadcast, computed in `f32`.
    #[track_caller]
    pub fn add_broadcast<T: Float>(
        &self,
        sum: &Broadcast,
        a: &impl AsView<T>,
        b: &impl AsView<T>,
        c: &mut impl AsViewMut<T>,
    ) -> Result<()> {
        self.enter("add_broadcast", |call| {
            self.broadcast_sum(call, sum, Some(a.as_view()), b.as_view(), c.as_view_mut())
        })
    }

    /// `a = α·a + β·b` with `b` broadcast, computed in `f32`.
    #[track_caller]
    pub fn add_broadcast_assign<T: Float>(
        &self,
        sum: &Broadcast,
        a: &mut impl AsViewMut<T>,
        b: &impl AsView<T>,
    ) -> Result<()> {
        self.enter("add_broadcast_assign", |call| {
            self.broadcast_sum(call, sum, None, b.as_view(), a.as_view_mut())
        })
    }

    fn broadcast_sum<T: Float>(
        &self,
        call: Call,
        sum: &Broadcast,
        a: Option<View<T>>,
        b: View<T>,
        c: ViewMut<T>,
    ) -> Outcome {
        let (shape, b_len) = sum.check()?;
        let a = a.unwrap_or(c.as_view());
        check_len("a", shape.len, a.len())?;
        check_len("b", b_len, b.len())?;
        check_len("c", shape.len, c.len())?;
        if shape.len == 0 {
            return Ok(());
        }
        let sum = Operation::Builtin(Builtin::Broadcast { kind: T::FLOAT_KIND, shape });
        // SAFETY: the lengths fit the shape, and `a` is either `c` itself or apart from it.
        unsafe { self.core.submit(call, &sum, &[a.read(), b.read(), c.write()]) }
    }
}
