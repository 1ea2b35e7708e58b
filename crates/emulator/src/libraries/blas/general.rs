//! The routines on general matrices, apart from `gemm`.

use super::call::{Call, flag};
use super::products::{ALONE, multiply};
use super::{is_transposed, valid};
use crate::libraries::boundary::{Pointer, Status};
use crate::libraries::dense::Dense;
use crate::libraries::matrix::Type::{self, BF16, F16, F32, F64};
use crate::libraries::operands::{Batch, Scalar};

/// `y = alpha · A · x + beta · y`. Each operand is an address and a step. A is stored as `m` by `n`.
fn gemv(
    call: &mut Call,
    [input, output]: [Type; 2],
    (operation, [m, n]): (u32, [i64; 2]),
    [alpha, beta]: [Pointer; 2],
    [a, x, y]: [(usize, i64); 3],
    (batches, members): ([Batch; 3], i64),
) -> Status {
    let shape @ [rows, columns] = if is_transposed(operation)? { [n, m] } else { [m, n] };
    let a = call.matrix(a.0, input, operation, shape, a.1)?;
    let operands =
        [a, call.vector(x.0, input, columns, x.1)?, call.vector(y.0, output, rows, y.1)?];
    let scale = if input == F64 { F64 } else { F32 };
    let factors = [call.scalar(alpha, scale)?, call.scalar(beta, scale)?];
    // Unlike `gemm`, it does not scale its output if the matrix is empty.
    multiply(
        call,
        factors,
        operands,
        (batches, if columns == 0 { members.min(0) } else { members }),
    )
}

routines! {
    ["Sgemv_v2" F32, "Dgemv_v2" F64] |call, kind: Type| (
        operation: u32, m: Int, n: Int, alpha: Pointer, a: usize, lda: Int, x: usize, dx: Int, beta: Pointer, y: usize,
        dy: Int,
    ) {
        gemv(call, [kind; 2], (operation, [m, n]), [alpha, beta], [(a, lda), (x, dx), (y, dy)], ALONE)
    }
    [
        "SgemvBatched" [F32; 2], "DgemvBatched" [F64; 2], "HSHgemvBatched" [F16; 2], "HSSgemvBatched" [F16, F32],
        "TSTgemvBatched" [BF16; 2], "TSSgemvBatched" [BF16, F32]
    ] |call, kinds: [Type; 2]| (
        operation: u32, m: Int, n: Int, alpha: Pointer, a: usize, lda: Int, x: usize, dx: Int, beta: Pointer, y: usize,
        dy: Int, members: Int,
    ) {
        let batch = ([call.tables(); 3], members);
        gemv(call, kinds, (operation, [m, n]), [alpha, beta], [(a, lda), (x, dx), (y, dy)], batch)
    }
    [
        "SgemvStridedBatched" [F32; 2], "DgemvStridedBatched" [F64; 2], "HSHgemvStridedBatched" [F16; 2],
        "HSSgemvStridedBatched" [F16, F32], "TSTgemvStridedBatched" [BF16; 2], "TSSgemvStridedBatched" [BF16, F32]
    ] |call, kinds: [Type; 2]| (
        operation: u32, m: Int, n: Int, alpha: Pointer, a: usize, lda: Int, a_stride: i64, x: usize, dx: Int,
        x_stride: i64, beta: Pointer, y: usize, dy: Int, y_stride: i64, members: Int,
    ) {
        let batch = ([a_stride, x_stride, y_stride].map(Batch::Stride), members);
        gemv(call, kinds, (operation, [m, n]), [alpha, beta], [(a, lda), (x, dx), (y, dy)], batch)
    }
    ["Sger_v2" F32, "Dger_v2" F64] |call, kind: Type| (
        m: Int, n: Int, alpha: Pointer, x: usize, dx: Int, y: usize, dy: Int, a: usize, lda: Int,
    ) {
        let [x, y] = [call.vector(x, kind, m, dx)?, call.vector(y, kind, n, dy)?];
        let operands = [x, y.transposed_if(true), call.matrix(a, kind, 0, [m, n], lda)?];
        let factors = [call.scalar(alpha, kind)?, Scalar::Known(1.0)];
        multiply(call, factors, operands, ALONE)
    }
    ["Sgeam" F32, "Dgeam" F64] |call, kind: Type| (
        on_a: u32, on_b: u32, m: Int, n: Int, alpha: Pointer, a: usize, lda: Int, beta: Pointer, b: usize, ldb: Int,
        c: usize, ldc: Int,
    ) {
        // An input can be the output only if it is laid out in the same way.
        valid([(a, on_a, lda), (b, on_b, ldb)].iter().all(|&one| one.0 != c || one == (c, 0, ldc)))?;
        let [a, b] = [call.matrix(a, kind, on_a, [m, n], lda)?, call.matrix(b, kind, on_b, [m, n], ldb)?];
        let c = call.matrix(c, kind, 0, [m, n], ldc)?;
        let [alpha, beta] = [call.scalar(alpha, kind)?, call.scalar(beta, kind)?];
        call.enqueue(move |memory| {
            let [alpha, beta] = [memory.scalar(alpha)?, memory.scalar(beta)?];
            memory.apply([a.used_if(alpha != 0.0), b.used_if(beta != 0.0)], [c], |[a, b]| [a.blend(alpha, beta, b)])
        })
    }
    ["Sdgmm" F32, "Ddgmm" F64] |call, kind: Type| (
        side: u32, m: Int, n: Int, a: usize, lda: Int, x: usize, dx: Int, c: usize, ldc: Int,
    ) {
        let is_right = flag(side)?;
        let [a, c] = [call.matrix(a, kind, 0, [m, n], lda)?, call.matrix(c, kind, 0, [m, n], ldc)?];
        let x = call.sequence(x, kind, if is_right { n } else { m }, dx).used_if(m > 0 && n > 0);
        call.enqueue(move |memory| {
            memory.apply([a, x], [c], |[a, x]| {
                [Dense::from_fn(a.shape(), |i, j| a.at(i, j) * x.at(if is_right { j } else { i }, 0))]
            })
        })
    }
}
