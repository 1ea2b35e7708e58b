//! cuBLASLt: products with epilogues, and changes of layout. There is one algorithm, which needs no workspace.

mod descriptors;
pub mod logger;
mod product;

use self::descriptors::{ALGORITHM, Descriptor, LAYOUT, TRANSFORM};
use self::product::Product;
use super::blas::{
    INTERNAL_ERROR, INVALID_VALUE, NOT_INITIALIZED, NOT_SUPPORTED, count, element, is_transposed,
    refused, valid,
};
use super::boundary::{Handles, Pointer, Status, require};
use super::matrix::{Matrix, Type};
use super::operands::{Batch, Scalar, routine};
use crate::core::streams::Wait;
use crate::core::{devices, library};

/// Each has its device.
static HANDLES: Handles<usize> = Handles::new();

/// A handle of cuBLAS serves as well.
fn check(handle: usize) -> Status {
    HANDLES.with(handle, |_| ()).map_or_else(|| super::blas::settings(handle).map(drop), Ok)
}

/// The batch of matrices that a layout describes at `address`, and its number of members.
fn layout(layout: Pointer, address: usize) -> Status<((Matrix, Batch), usize)> {
    let layout = Descriptor::at(layout, &LAYOUT)?;
    let [kind, order, rows, columns, leading, members, stride, plane, mode] =
        std::array::from_fn(|i| layout.get(i as u32));
    require(order <= 1 && plane == 0, NOT_SUPPORTED)?;
    let [rows, columns] = if order == 1 { [columns, rows] } else { [rows, columns] };
    valid(leading >= rows && matches!(mode, 0 | 1))?;
    let stored =
        Matrix::new(address, element(kind as u32)?, [count(rows)?, count(columns)?], leading);
    let batch = if mode == 1 { Batch::Table } else { Batch::Stride(stride) };
    Ok(((stored.transposed_if(order == 1), batch), count(members)?))
}

/// A factor in the host's memory, or with a pointer mode other than 0, in the device's.
fn factor(pointer: Pointer, kind: Type, mode: i64) -> Status<Scalar> {
    valid(pointer.address() != 0)?;
    match mode {
        0 => pointer.number(kind, 0).map(Scalar::Known).ok_or(INVALID_VALUE),
        _ => Ok(Scalar::OnDevice(Matrix::scalar(pointer.address(), kind))),
    }
}

/// The addresses of operands, unless some are in a table.
fn pointers(operands: &[(Matrix, Batch)]) -> Option<Vec<usize>> {
    operands
        .iter()
        .map(|(matrix, batch)| matches!(batch, Batch::Stride(_)).then_some(matrix.address))
        .collect()
}

/// A `cublasLtMatmulHeuristicResult_t`: the algorithm, its workspace, a status of 0 and one wave.
const BEST: [u64; 12] = [0, 0, 0, 0, 0, 0, 0, 0, 0, (1f32.to_bits() as u64) << 32, 0, 0];

exports! { INTERNAL_ERROR;
    "cublasLtCreate" (handle: Pointer) {
        HANDLES.create(handle, library::current_device().or(Err(NOT_INITIALIZED))?).ok_or(INVALID_VALUE)
    }
    "cublasLtDestroy" (handle: usize) {
        // It waits for the device. A fault there is for the runtime's next call to return.
        _ = devices::synchronize(HANDLES.with(handle, |device| *device).ok_or(NOT_INITIALIZED)?);
        HANDLES.destroy(handle).ok_or(NOT_INITIALIZED)
    }
    "cublasLtMatmul" (
        handle: usize, description: Pointer, alpha: Pointer, a: usize, a_layout: Pointer, b: usize, b_layout: Pointer,
        beta: Pointer, c: usize, c_layout: Pointer, d: usize, d_layout: Pointer, _algorithm: usize, workspace: usize,
        workspace_bytes: usize, stream: usize,
    ) {
        check(handle)?;
        valid(workspace != 0 || workspace_bytes == 0)?;
        Product::new(description, [a_layout, b_layout, c_layout, d_layout], [a, b, c, d])?.enqueue(alpha, beta, stream)
    }
    "cublasLtMatmulAlgoGetHeuristic" (
        handle: usize, description: Pointer, a: Pointer, b: Pointer, c: Pointer, d: Pointer, preference: usize,
        wanted: i32, results: Pointer, found: Pointer,
    ) {
        check(handle)?;
        valid(wanted > 0 && preference != 0)?;
        found.set(0, 0i32).ok_or(INVALID_VALUE)?;
        Product::new(description, [a, b, c, d], [0; 4])?;
        results.set(0, BEST).and_then(|()| found.set(0, 1i32)).ok_or(INVALID_VALUE)
    }
    "cublasLtMatmulAlgoCheck" (
        handle: usize, description: Pointer, a: Pointer, b: Pointer, c: Pointer, d: Pointer, algorithm: usize,
        result: Pointer,
    ) {
        check(handle)?;
        valid(algorithm != 0)?;
        Product::new(description, [a, b, c, d], [0; 4])?;
        // The result's algorithm stays as it is.
        (8..BEST.len()).try_for_each(|i| result.set(i, BEST[i])).ok_or(INVALID_VALUE)
    }
    "cublasLtMatmulAlgoGetIds" (
        handle: usize, compute: u32, scale: u32, a: u32, b: u32, c: u32, d: u32, wanted: i32, ids: Pointer,
        found: Pointer,
    ) {
        check(handle)?;
        valid(wanted > 0)?;
        let exists = product::check_types(compute, element(scale)?, [element(a)?, element(b)?, element(c)?, element(d)?]);
        ids.set(0, 0i32).and_then(|()| found.set(0, i32::from(exists.is_ok()))).ok_or(INVALID_VALUE)
    }
    "cublasLtMatmulAlgoInit" (
        handle: usize, compute: u32, scale: u32, a: u32, b: u32, c: u32, d: u32, id: i32, algorithm: Pointer,
    ) {
        check(handle)?;
        product::check_types(compute, element(scale)?, [element(a)?, element(b)?, element(c)?, element(d)?])?;
        require(id == 0, NOT_SUPPORTED)?;
        ALGORITHM.initialise(algorithm, 64, &[])
    }
    "cublasLtMatrixTransform" (
        handle: usize, description: Pointer, alpha: Pointer, a: usize, a_layout: Pointer, beta: Pointer, b: usize,
        b_layout: Pointer, c: usize, c_layout: Pointer, stream: usize,
    ) {
        check(handle)?;
        let description = Descriptor::at(description, &TRANSFORM)?;
        let (scale, mode) = (element(description.get(0) as u32)?, description.get(1));
        require(mode <= 1, NOT_SUPPORTED)?;
        let (c, members) = layout(c_layout, c)?;
        // An input that is left out counts as zeros.
        let input = |factor_pointer: Pointer, address, its_layout: Pointer, attribute| {
            if address == 0 || factor_pointer.address() == 0 {
                return Ok((Scalar::Known(0.0), c));
            }
            let ((matrix, batch), its_members) = layout(its_layout, address)?;
            let matrix = matrix.transposed_if(is_transposed(description.get(attribute) as u32)?);
            valid(matrix.shape() == c.0.shape() && its_members == members)?;
            Status::Ok((factor(factor_pointer, scale, mode)?, (matrix, batch)))
        };
        let [(alpha, a), (beta, b)] = [input(alpha, a, a_layout, 2)?, input(beta, b, b_layout, 3)?];
        let work = routine(pointers(&[a, b, c]).as_deref(), move |memory| {
            let [alpha, beta] = [memory.scalar(alpha)?, memory.scalar(beta)?];
            (0..members).try_for_each(|i| {
                let used = [(a.0.used_if(alpha != 0.0), a.1), (b.0.used_if(beta != 0.0), b.1), c];
                let [a, b, c] = used.map(|operand| memory.member(operand, i));
                memory.apply([a?, b?], [c?], |[a, b]| [a.blend(alpha, beta, b)])
            })
        });
        work.submit(stream, Wait::No).map_err(refused)
    }
}
