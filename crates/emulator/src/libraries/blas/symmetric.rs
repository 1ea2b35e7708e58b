//! The routines on symmetric matrices, in full and in packed storage.

use super::call::{Call, flag};
use super::products::{ALONE, multiply};
use crate::libraries::boundary::{Pointer, Status};
use crate::libraries::matrix::Matrix;
use crate::libraries::matrix::Type::{self, F32, F64};
use crate::libraries::operands::Scalar;

/// `y = alpha · A · x + beta · y`. Each vector is an address and a step.
fn times_vector(
    call: &mut Call,
    [alpha, beta]: [Pointer; 2],
    a: Matrix,
    [x, y]: [(usize, i64); 2],
) -> Status {
    let (kind, n) = (a.kind, a.rows as i64);
    let operands = [a, call.vector(x.0, kind, n, x.1)?, call.vector(y.0, kind, n, y.1)?];
    let factors = [call.scalar(alpha, kind)?, call.scalar(beta, kind)?];
    multiply(call, factors, operands, ALONE)
}

/// `C = alpha · A · Bᵀ + beta · C`. With `twice`, it also adds `alpha · B · Aᵀ`.
fn update(call: &Call, [alpha, beta]: [Scalar; 2], [a, b, c]: [Matrix; 3], twice: bool) -> Status {
    multiply(call, [alpha, beta], [a, b.transposed_if(true), c], ALONE)?;
    let again = [alpha, Scalar::Known(1.0)];
    if twice { multiply(call, again, [b, a.transposed_if(true), c], ALONE) } else { Ok(()) }
}

/// The same for one or two vectors, with a `beta` of 1.
fn update_by_vectors(
    call: &mut Call,
    alpha: Pointer,
    vectors: &[(usize, i64)],
    a: Matrix,
) -> Status {
    let mut vector = |(address, step)| call.vector(address, a.kind, a.rows as i64, step);
    let operands = [vector(vectors[0])?, vector(vectors[vectors.len() - 1])?, a];
    let factors = [call.scalar(alpha, a.kind)?, Scalar::Known(1.0)];
    update(call, factors, operands, vectors.len() == 2)
}

routines! {
    ["Ssymv_v2" F32, "Dsymv_v2" F64] |call, kind: Type| (
        fill: u32, n: Int, alpha: Pointer, a: usize, lda: Int, x: usize, dx: Int, beta: Pointer, y: usize, dy: Int,
    ) {
        let a = call.symmetric(a, kind, fill, n, Some(lda))?;
        times_vector(call, [alpha, beta], a, [(x, dx), (y, dy)])
    }
    ["Sspmv_v2" F32, "Dspmv_v2" F64] |call, kind: Type| (
        fill: u32, n: Int, alpha: Pointer, a: usize, x: usize, dx: Int, beta: Pointer, y: usize, dy: Int,
    ) {
        let a = call.symmetric(a, kind, fill, n, None)?;
        times_vector(call, [alpha, beta], a, [(x, dx), (y, dy)])
    }
    ["Ssyr_v2" F32, "Dsyr_v2" F64] |call, kind: Type| (
        fill: u32, n: Int, alpha: Pointer, x: usize, dx: Int, a: usize, lda: Int,
    ) {
        let a = call.symmetric(a, kind, fill, n, Some(lda))?;
        update_by_vectors(call, alpha, &[(x, dx)], a)
    }
    ["Sspr_v2" F32, "Dspr_v2" F64] |call, kind: Type| (fill: u32, n: Int, alpha: Pointer, x: usize, dx: Int, a: usize) {
        let a = call.symmetric(a, kind, fill, n, None)?;
        update_by_vectors(call, alpha, &[(x, dx)], a)
    }
    ["Ssyr2_v2" F32, "Dsyr2_v2" F64] |call, kind: Type| (
        fill: u32, n: Int, alpha: Pointer, x: usize, dx: Int, y: usize, dy: Int, a: usize, lda: Int,
    ) {
        let a = call.symmetric(a, kind, fill, n, Some(lda))?;
        update_by_vectors(call, alpha, &[(x, dx), (y, dy)], a)
    }
    ["Sspr2_v2" F32, "Dspr2_v2" F64] |call, kind: Type| (
        fill: u32, n: Int, alpha: Pointer, x: usize, dx: Int, y: usize, dy: Int, a: usize,
    ) {
        let a = call.symmetric(a, kind, fill, n, None)?;
        update_by_vectors(call, alpha, &[(x, dx), (y, dy)], a)
    }
    ["Ssymm_v2" F32, "Dsymm_v2" F64] |call, kind: Type| (
        side: u32, fill: u32, m: Int, n: Int, alpha: Pointer, a: usize, lda: Int, b: usize, ldb: Int, beta: Pointer,
        c: usize, ldc: Int,
    ) {
        let is_right = flag(side)?;
        let a = call.symmetric(a, kind, fill, if is_right { n } else { m }, Some(lda))?;
        let [b, c] = [call.matrix(b, kind, 0, [m, n], ldb)?, call.matrix(c, kind, 0, [m, n], ldc)?];
        let factors = [call.scalar(alpha, kind)?, call.scalar(beta, kind)?];
        multiply(call, factors, if is_right { [b, a, c] } else { [a, b, c] }, ALONE)
    }
    ["Ssyrk_v2" F32, "Dsyrk_v2" F64] |call, kind: Type| (
        fill: u32, operation: u32, n: Int, k: Int, alpha: Pointer, a: usize, lda: Int, beta: Pointer, c: usize, ldc: Int,
    ) {
        let [a, c] = [call.matrix(a, kind, operation, [n, k], lda)?, call.symmetric(c, kind, fill, n, Some(ldc))?];
        let factors = [call.scalar(alpha, kind)?, call.scalar(beta, kind)?];
        update(call, factors, [a, a, c], false)
    }
    ["Ssyrkx" (F32, false), "Dsyrkx" (F64, false), "Ssyr2k_v2" (F32, true), "Dsyr2k_v2" (F64, true)]
    |call, (kind, twice): (Type, bool)| (
        fill: u32, operation: u32, n: Int, k: Int, alpha: Pointer, a: usize, lda: Int, b: usize, ldb: Int,
        beta: Pointer, c: usize, ldc: Int,
    ) {
        let [a, b] = [call.matrix(a, kind, operation, [n, k], lda)?, call.matrix(b, kind, operation, [n, k], ldb)?];
        let c = call.symmetric(c, kind, fill, n, Some(ldc))?;
        let factors = [call.scalar(alpha, kind)?, call.scalar(beta, kind)?];
        update(call, factors, [a, b, c], twice)
    }
}
