//! The general product `C = alpha · A · B + beta · C`, of which many routines are a form, and the family of `gemm`.

use super::call::Call;
use super::{INVALID_VALUE, NOT_SUPPORTED, count, element, valid};
use crate::libraries::boundary::{Pointer, Status, require};
use crate::libraries::matrix::Matrix;
use crate::libraries::matrix::Type::{self, BF16, F16, F32, F64, I8, I32};
use crate::libraries::operands::{Batch, Scalar};

/// The operands of a single product.
pub const ALONE: ([Batch; 3], i64) = ([Batch::Stride(0); 3], 1);

/// Enqueues a batch of products. As in BLAS, an operand whose factor is zero is not read.
pub fn multiply(
    call: &Call,
    [alpha, beta]: [Scalar; 2],
    [a, b, c]: [Matrix; 3],
    (batches, members): ([Batch; 3], i64),
) -> Status {
    let members = count(members)?;
    if members == 0 || c.rows == 0 || c.columns == 0 {
        return Ok(());
    }
    call.enqueue(move |memory| {
        let [alpha, beta] = [memory.scalar(alpha)?, memory.scalar(beta)?];
        let has_product = alpha != 0.0 && a.shape()[1] > 0;
        for i in (0..members).filter(|_| has_product || beta != 1.0) {
            let a = memory.member((a.used_if(has_product), batches[0]), i)?;
            let b = memory.member((b.used_if(has_product), batches[1]), i)?;
            let c = memory.member((c, batches[2]), i)?;
            // The rule is documented for products of matrices, and not for those with a vector.
            if has_product && matches!(batches[0], Batch::Table) && c.columns > 1 {
                [a, b].iter().try_for_each(|&one| memory.check_tabled_factor(one, a.shape()[1]))?;
            }
            let in_single = !matches!(c.kind, F64 | I32);
            let inputs = [a, b, c.used_if(beta != 0.0)];
            memory.apply(inputs, [c], |[a, b, c]| [a.times(b, in_single).blend(alpha, beta, c)])?;
        }
        Ok(())
    })
}

/// The type of the factors, if cuBLAS has a product with this `cublasComputeType_t` and these types of A, B and C.
/// Older programs give a `cudaDataType` as the first.
pub fn scale_type(compute: u32, [a, b, c]: [Type; 3]) -> Status<Type> {
    require(a == b, NOT_SUPPORTED)?;
    match (compute, a, c) {
        (2 | 64 | 65, F16, F16) => Ok(F16),
        (1 | 70 | 71 | 79, F64, F64) => Ok(F64),
        (10 | 72 | 73, I8, I32) => Ok(I32),
        (0 | 68 | 69 | 74 | 75 | 77 | 78, F16 | BF16 | F32 | I8, _)
            if c == F32 || (c == a && a != I8) =>
        {
            Ok(F32)
        }
        _ => Err(NOT_SUPPORTED),
    }
}

/// The arguments that all forms of `gemm` have.
struct Gemm {
    operations: [u32; 2],
    sizes: [i64; 3],
    /// The address, the type and the leading dimension of A, B and C.
    operands: [(usize, Type, i64); 3],
}

impl Gemm {
    fn matrices(&self, call: &mut Call) -> Status<[Matrix; 3]> {
        let Self { operations: [on_a, on_b], sizes: [m, n, k], operands: [a, b, c] } = *self;
        let mut matrix = |(address, kind, leading), operation, shape| {
            call.matrix(address, kind, operation, shape, leading)
        };
        Ok([matrix(a, on_a, [m, k])?, matrix(b, on_b, [k, n])?, matrix(c, 0, [m, n])?])
    }

    /// Without a compute type, it is that of the elements.
    fn run(
        self,
        call: &mut Call,
        compute: Option<u32>,
        [alpha, beta]: [Pointer; 2],
        batch: ([Batch; 3], i64),
    ) -> Status {
        let matrices @ [a, b, c] = self.matrices(call)?;
        let scale = scale_type(compute.unwrap_or(c.kind as u32), [a.kind, b.kind, c.kind])?;
        let is_aligned = |one: Matrix| one.address.is_multiple_of(4) && one.steps[1] % 4 == 0;
        require(scale != I32 || (is_aligned(a) && is_aligned(b)), NOT_SUPPORTED)?;
        let factors = [call.scalar(alpha, scale)?, call.scalar(beta, scale)?];
        multiply(call, factors, matrices, batch)
    }
}

routines! {
    ["Sgemm_v2" F32, "Dgemm_v2" F64, "Hgemm" F16] |call, kind: Type| (
        on_a: u32, on_b: u32, m: Int, n: Int, k: Int, alpha: Pointer, a: usize, lda: Int, b: usize, ldb: Int,
        beta: Pointer, c: usize, ldc: Int,
    ) {
        let operands = [(a, kind, lda), (b, kind, ldb), (c, kind, ldc)];
        Gemm { operations: [on_a, on_b], sizes: [m, n, k], operands }.run(call, None, [alpha, beta], ALONE)
    }
    ["SgemmStridedBatched" F32, "DgemmStridedBatched" F64, "HgemmStridedBatched" F16] |call, kind: Type| (
        on_a: u32, on_b: u32, m: Int, n: Int, k: Int, alpha: Pointer, a: usize, lda: Int, a_stride: i64, b: usize,
        ldb: Int, b_stride: i64, beta: Pointer, c: usize, ldc: Int, c_stride: i64, members: Int,
    ) {
        let operands = [(a, kind, lda), (b, kind, ldb), (c, kind, ldc)];
        let batch = ([a_stride, b_stride, c_stride].map(Batch::Stride), members);
        Gemm { operations: [on_a, on_b], sizes: [m, n, k], operands }.run(call, None, [alpha, beta], batch)
    }
    ["SgemmBatched" F32, "DgemmBatched" F64, "HgemmBatched" F16] |call, kind: Type| (
        on_a: u32, on_b: u32, m: Int, n: Int, k: Int, alpha: Pointer, a: usize, lda: Int, b: usize, ldb: Int,
        beta: Pointer, c: usize, ldc: Int, members: Int,
    ) {
        let (operands, batch) = ([(a, kind, lda), (b, kind, ldb), (c, kind, ldc)], ([call.tables(); 3], members));
        Gemm { operations: [on_a, on_b], sizes: [m, n, k], operands }.run(call, None, [alpha, beta], batch)
    }
    ["SgemmEx" F32] |call, compute: Type| (
        on_a: u32, on_b: u32, m: Int, n: Int, k: Int, alpha: Pointer, a: usize, a_type: u32, lda: Int, b: usize,
        b_type: u32, ldb: Int, beta: Pointer, c: usize, c_type: u32, ldc: Int,
    ) {
        let operands = [(a, element(a_type)?, lda), (b, element(b_type)?, ldb), (c, element(c_type)?, ldc)];
        let gemm = Gemm { operations: [on_a, on_b], sizes: [m, n, k], operands };
        gemm.run(call, Some(compute as u32), [alpha, beta], ALONE)
    }
    ["GemmEx" ()] |call, _: ()| (
        on_a: u32, on_b: u32, m: Int, n: Int, k: Int, alpha: Pointer, a: usize, a_type: u32, lda: Int, b: usize,
        b_type: u32, ldb: Int, beta: Pointer, c: usize, c_type: u32, ldc: Int, compute: u32, _algorithm: i32,
    ) {
        let operands = [(a, element(a_type)?, lda), (b, element(b_type)?, ldb), (c, element(c_type)?, ldc)];
        Gemm { operations: [on_a, on_b], sizes: [m, n, k], operands }.run(call, Some(compute), [alpha, beta], ALONE)
    }
    ["GemmStridedBatchedEx" ()] |call, _: ()| (
        on_a: u32, on_b: u32, m: Int, n: Int, k: Int, alpha: Pointer, a: usize, a_type: u32, lda: Int, a_stride: i64,
        b: usize, b_type: u32, ldb: Int, b_stride: i64, beta: Pointer, c: usize, c_type: u32, ldc: Int, c_stride: i64,
        members: Int, compute: u32, _algorithm: i32,
    ) {
        let operands = [(a, element(a_type)?, lda), (b, element(b_type)?, ldb), (c, element(c_type)?, ldc)];
        let batch = ([a_stride, b_stride, c_stride].map(Batch::Stride), members);
        Gemm { operations: [on_a, on_b], sizes: [m, n, k], operands }.run(call, Some(compute), [alpha, beta], batch)
    }
    ["GemmBatchedEx" ()] |call, _: ()| (
        on_a: u32, on_b: u32, m: Int, n: Int, k: Int, alpha: Pointer, a: usize, a_type: u32, lda: Int, b: usize,
        b_type: u32, ldb: Int, beta: Pointer, c: usize, c_type: u32, ldc: Int, members: Int, compute: u32,
        _algorithm: i32,
    ) {
        let operands = [(a, element(a_type)?, lda), (b, element(b_type)?, ldb), (c, element(c_type)?, ldc)];
        let batch = ([call.tables(); 3], members);
        Gemm { operations: [on_a, on_b], sizes: [m, n, k], operands }.run(call, Some(compute), [alpha, beta], batch)
    }
    ["SgemmGroupedBatched" F32, "DgemmGroupedBatched" F64] |call, kind: Type| (
        on_a: Pointer, on_b: Pointer, m: Pointer, n: Pointer, k: Pointer, alpha: Pointer, a: usize, lda: Pointer,
        b: usize, ldb: Pointer, beta: Pointer, c: usize, ldc: Pointer, groups: Int, members: Pointer,
    ) {
        let operands = [(a, kind, lda), (b, kind, ldb), (c, kind, ldc)];
        grouped(call, [on_a, on_b, m, n, k, alpha, beta, members], operands, groups, kind as u32)
    }
    ["GemmGroupedBatchedEx" ()] |call, _: ()| (
        on_a: Pointer, on_b: Pointer, m: Pointer, n: Pointer, k: Pointer, alpha: Pointer, a: usize, a_type: u32,
        lda: Pointer, b: usize, b_type: u32, ldb: Pointer, beta: Pointer, c: usize, c_type: u32, ldc: Pointer,
        groups: Int, members: Pointer, compute: u32,
    ) {
        let operands = [(a, element(a_type)?, lda), (b, element(b_type)?, ldb), (c, element(c_type)?, ldc)];
        grouped(call, [on_a, on_b, m, n, k, alpha, beta, members], operands, groups, compute)
    }
}

/// Batches of different shapes. Each pointer is to an array in the host's memory with an element for each batch.
fn grouped(
    call: &mut Call,
    [on_a, on_b, m, n, k, alpha, beta, members]: [Pointer; 8],
    operands: [(usize, Type, Pointer); 3],
    groups: i64,
    compute: u32,
) -> Status {
    require(!call.has_factors_on_device(), NOT_SUPPORTED)?;
    let scale = scale_type(compute, operands.map(|(_, kind, _)| kind))?;
    let (tables, index_type) = ([call.tables(); 3], call.index_type);
    let (mut checked, mut earlier) = (Vec::new(), 0usize);
    for group in 0..count(groups)? {
        let number = |array: Pointer, kind| array.number(kind, group).ok_or(INVALID_VALUE);
        let size = |array| number(array, index_type).map(|size| size as i64);
        let [a, b, c] = operands.map(|(table, kind, leading)| {
            size(leading)
                .map(|leading| (table.wrapping_add(earlier.wrapping_mul(8)), kind, leading))
        });
        let operations = [number(on_a, I32)? as u32, number(on_b, I32)? as u32];
        let gemm =
            Gemm { operations, sizes: [size(m)?, size(n)?, size(k)?], operands: [a?, b?, c?] };
        let factors = [number(alpha, scale)?, number(beta, scale)?].map(Scalar::Known);
        let members = size(members)?;
        valid(members >= 0)?;
        checked.push((factors, gemm.matrices(call)?, members));
        earlier = earlier.wrapping_add(members as usize);
    }
    checked
        .into_iter()
        .try_for_each(|(factors, all, members)| multiply(call, factors, all, (tables, members)))
}
