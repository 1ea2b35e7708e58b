//! Matrix products whose result has another type than their inputs.

use super::library::{Inputs, Request};
use super::{Epilogue, Matmul};
use crate::api::array::{AsView, AsViewMut};
use crate::api::stream::Stream;
use crate::base::error::{Outcome, Result, invalid};
use crate::base::fp8::Fp8;
use crate::base::number::Float;
use crate::base::shape::ElementKind;

impl Stream {
    /// Like [`matmul_fused`](Self::matmul_fused), but the result and the epilogue are in `f32`, so the
    /// sums of 16-bit inputs are not rounded.
    #[track_caller]
    pub fn matmul_to_f32<T: Float>(
        &self,
        product: &Matmul,
        a: &impl AsView<T>,
        b: &impl AsView<T>,
        epilogue: Epilogue<f32>,
        c: &mut impl AsViewMut<f32>,
    ) -> Result<()> {
        self.enter("matmul_to_f32", |call| {
            let kinds = [T::FLOAT_KIND.into(), T::FLOAT_KIND.into(), ElementKind::F32];
            let inputs = Inputs { a: a.as_view(), b: b.as_view(), scales: None, kinds };
            self.solve_mixed(call, product.check()?, inputs, epilogue, c.as_view_mut())
        })
    }

    /// A product of 8-bit floats. Each input comes with an array of one `f32`, by which it is multiplied.
    /// The product of α and the two scales must fit in an `f32`.
    ///
    /// A GPU is fastest with compute capability 8.9 or more, `b` transposed, rows of a multiple of 16
    /// elements, and at least one input in E4M3. Its tensor cores then keep about 13 bits within each short
    /// run of terms. Otherwise the inputs are widened first.
    ///
    /// ```
    /// use anabranch::{Device, Epilogue, F8E4M3, Matmul};
    ///
    /// let stream = Device::global()?.streams().compute();
    /// let x = stream.array_from(&[1.0, 2.0].map(F8E4M3::from_f32))?;
    /// let (scale, mut y) = (stream.array_from(&[0.5])?, stream.alloc::<f32>(1)?);
    /// let product = Matmul::new(1, 1, 2).transpose_b(true);
    /// stream.matmul_fp8(&product, (&x, &scale), (&x, &scale), Epilogue::new(), &mut y)?;
    /// assert_eq!(stream.to_vec(&y)?.wait()?, [1.25]);
    /// # Ok::<(), anabranch::Error>(())
    /// ```
    #[track_caller]
    pub fn matmul_fp8<A: Fp8, B: Fp8, T: Float>(
        &self,
        product: &Matmul,
        (a, a_scale): (&impl AsView<A>, &impl AsView<f32>),
        (b, b_scale): (&impl AsView<B>, &impl AsView<f32>),
        epilogue: Epilogue<T>,
        c: &mut impl AsViewMut<T>,
    ) -> Result<()> {
        self.enter("matmul_fp8", |call| {
            let scales = Some([a_scale.as_view(), b_scale.as_view()]);
            let kinds = [A::KIND, B::KIND, T::FLOAT_KIND.into()];
            let inputs = Inputs { a: a.as_view(), b: b.as_view(), scales, kinds };
            self.solve_mixed(call, product.check()?, inputs, epilogue, c.as_view_mut())
        })
    }

    /// A product of bytes, which is exact unless a sum leaves the range of `i32`. α and β must each be 0 or 1.
    ///
    /// A GPU is fastest with `b` transposed. It is slow unless the rows have a multiple of 16 elements.
    #[track_caller]
    pub fn matmul_i8(
        &self,
        product: &Matmul,
        a: &impl AsView<i8>,
        b: &impl AsView<i8>,
        c: &mut impl AsViewMut<i32>,
    ) -> Result<()> {
        self.enter("matmul_i8", |call| {
            let request = product.check()?;
            check_integer_factors(&request)?;
            let kinds = [ElementKind::I8, ElementKind::I8, ElementKind::I32];
            let inputs = Inputs { a: a.as_view(), b: b.as_view(), scales: None, kinds };
            self.solve_mixed(call, request, inputs, Epilogue::new(), c.as_view_mut())
        })
    }
}

pub(super) fn check_integer_factors(&Request { alpha, beta, .. }: &Request) -> Outcome {
    if ![alpha, beta].iter().all(|factor| [0.0, 1.0].contains(factor)) {
        let reason = format!("for integers α and β must be 0 or 1, not {alpha} and {beta}");
        return Err(invalid("matrix product", reason));
    }
    Ok(())
}
