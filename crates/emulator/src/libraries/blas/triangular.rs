//! The routines that multiply by a triangular matrix or by its inverse.

use super::call::{Call, flag};
use super::{count, is_transposed};
use crate::libraries::boundary::{Pointer, Status};
use crate::libraries::matrix::Type::{self, F32, F64};
use crate::libraries::matrix::{Matrix, Triangle};
use crate::libraries::operands::{Batch, Scalar};

/// How a routine uses its triangle.
#[derive(Clone, Copy)]
struct Form {
    side: u32,
    fill: u32,
    operation: u32,
    diagonal: u32,
    inverse: bool,
}

const ALONE: (Batch, i64) = (Batch::Stride(0), 1);

/// `C = alpha · A · B`, or as `form` varies that. `a` is an address and a leading dimension, unless it is packed.
fn multiply(
    call: &mut Call,
    form: Form,
    alpha: Scalar,
    a: (usize, Option<i64>),
    [b, c]: [Matrix; 2],
    (batch, members): (Batch, i64),
) -> Status {
    // B · A is the transpose of Aᵀ · Bᵀ.
    let is_right = flag(form.side)?;
    let [b, c] = [b, c].map(|matrix| matrix.transposed_if(is_right));
    let a = call.symmetric(a.0, b.kind, form.fill, b.shape()[0] as i64, a.1)?;
    let has_unit_diagonal = flag(form.diagonal)?;
    let triangle =
        a.triangle.map(|stored| Triangle { is_symmetric: false, has_unit_diagonal, ..stored });
    let a = Matrix { triangle, ..a }.transposed_if(is_transposed(form.operation)? != is_right);
    let (is_upper, members) = (flag(form.fill)? != a.is_transposed, count(members)?);
    if c.rows == 0 || c.columns == 0 {
        return Ok(());
    }
    call.enqueue(move |memory| {
        let alpha = memory.scalar(alpha)?;
        (0..members).try_for_each(|i| {
            let [a, b, c] = [a.used_if(alpha != 0.0), b.used_if(alpha != 0.0), c]
                .map(|one| memory.member((one, batch), i));
            memory.apply([a?, b?], [c?], |[a, b]| match alpha {
                0.0 => [b],
                _ => [a.triangle_times(is_upper, form.inverse, b).map(|x| alpha * x)],
            })
        })
    })
}

routines! {
    ["Strmv_v2" (F32, false), "Dtrmv_v2" (F64, false), "Strsv_v2" (F32, true), "Dtrsv_v2" (F64, true)]
    |call, (kind, inverse): (Type, bool)| (
        fill: u32, operation: u32, diagonal: u32, n: Int, a: usize, lda: Int, x: usize, dx: Int,
    ) {
        let (form, x) = (Form { side: 0, fill, operation, diagonal, inverse }, call.vector(x, kind, n, dx)?);
        multiply(call, form, Scalar::Known(1.0), (a, Some(lda)), [x, x], ALONE)
    }
    ["Stpmv_v2" (F32, false), "Dtpmv_v2" (F64, false), "Stpsv_v2" (F32, true), "Dtpsv_v2" (F64, true)]
    |call, (kind, inverse): (Type, bool)| (fill: u32, operation: u32, diagonal: u32, n: Int, a: usize, x: usize, dx: Int) {
        let (form, x) = (Form { side: 0, fill, operation, diagonal, inverse }, call.vector(x, kind, n, dx)?);
        multiply(call, form, Scalar::Known(1.0), (a, None), [x, x], ALONE)
    }
    ["Strmm_v2" F32, "Dtrmm_v2" F64] |call, kind: Type| (
        side: u32, fill: u32, operation: u32, diagonal: u32, m: Int, n: Int, alpha: Pointer, a: usize, lda: Int,
        b: usize, ldb: Int, c: usize, ldc: Int,
    ) {
        let (form, alpha) = (Form { side, fill, operation, diagonal, inverse: false }, call.scalar(alpha, kind)?);
        let others = [call.matrix(b, kind, 0, [m, n], ldb)?, call.matrix(c, kind, 0, [m, n], ldc)?];
        multiply(call, form, alpha, (a, Some(lda)), others, ALONE)
    }
    ["Strsm_v2" F32, "Dtrsm_v2" F64] |call, kind: Type| (
        side: u32, fill: u32, operation: u32, diagonal: u32, m: Int, n: Int, alpha: Pointer, a: usize, lda: Int,
        b: usize, ldb: Int,
    ) {
        let (form, alpha) = (Form { side, fill, operation, diagonal, inverse: true }, call.scalar(alpha, kind)?);
        let b = call.matrix(b, kind, 0, [m, n], ldb)?;
        multiply(call, form, alpha, (a, Some(lda)), [b, b], ALONE)
    }
    ["StrsmBatched" F32, "DtrsmBatched" F64] |call, kind: Type| (
        side: u32, fill: u32, operation: u32, diagonal: u32, m: Int, n: Int, alpha: Pointer, a: usize, lda: Int,
        b: usize, ldb: Int, members: Int,
    ) {
        let (form, alpha) = (Form { side, fill, operation, diagonal, inverse: true }, call.scalar(alpha, kind)?);
        let (b, batch) = (call.matrix(b, kind, 0, [m, n], ldb)?, (call.tables(), members));
        multiply(call, form, alpha, (a, Some(lda)), [b, b], batch)
    }
}
