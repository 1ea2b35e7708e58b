//! Launches the kernels of `kernels/short.cu`, for products of a few rows with a transposed matrix.

use super::plain::Finish;
use crate::backend::Problem;
use crate::backend::cuda::Launcher;
use crate::backend::cuda::builtin::launch;
use crate::backend::library::{A, B, PlanArguments};
use crate::base::error::{Outcome, unsupported};
use crate::base::grid::Grid;
use crate::base::shape::{ElementKind, MatmulShape};

const MOST_ROWS: usize = 16;
/// The columns of the result that a block takes.
const COLUMNS: usize = 16;
/// The elements that a lane copies at once.
const CHUNK: usize = 8;
/// The rings of a block's warps, for up to 8 rows and for more.
const SHARED_BYTES: [usize; 2] = [72 << 10, 64 << 10];

/// The kernels' struct of the same name.
#[repr(C)]
struct Factors {
    addresses: [usize; 2],
    leading: [usize; 2],
    strides: [usize; 2],
    chunks: usize,
}

pub(super) fn suits(shape: &MatmulShape, problem: &Problem) -> bool {
    let MatmulShape { m, n, k, batch, a, b, .. } = *shape;
    let steps = [k, a.leading, b.leading].into_iter();
    let strides = [a.stride, b.stride].into_iter().filter(|_| batch > 1);
    matches!(problem.kind, ElementKind::F16 | ElementKind::Bf16)
        && m <= MOST_ROWS
        && shape.transpose_b
        && !shape.transpose_a
        && steps.chain(strides).all(|step| step.is_multiple_of(CHUNK))
        && problem.alignments[A].min(problem.alignments[B]) >= 16
        && n.max(k) <= i32::MAX as usize
        && batch <= 65_535
        // One block does the whole of a sum, so long sums need many columns to fill the GPU.
        && (1..=(16 * n).max(16_384)).contains(&k)
}

/// # Safety
/// The queue contract, for a problem that the kernels [suit](suits).
pub(super) unsafe fn multiply<L: Launcher>(
    launcher: &L,
    kernels: &[L::Function; 2],
    problem: &Problem,
    arguments: &PlanArguments,
) -> Outcome {
    let shape = problem.work.as_matmul().ok_or_else(|| unsupported("this is no product"))?;
    let factors = Factors {
        addresses: [A, B].map(|operand| arguments.at[operand]),
        leading: [shape.a, shape.b].map(|matrix| matrix.leading / CHUNK),
        strides: [shape.a, shape.b].map(|matrix| matrix.stride / CHUNK),
        chunks: shape.k / CHUNK,
    };
    let (which, finish) = (usize::from(shape.m > 8), Finish::new(problem, arguments));
    let grid = Grid::new([shape.n.div_ceil(COLUMNS), shape.batch, 1], [256, 1, 1]);
    let (kernel, grid) = (&kernels[which], grid.with_shared_bytes(SHARED_BYTES[which]));
    // SAFETY: the caller's promise.
    unsafe { launch!(launcher, kernel, grid, factors, finish) }
}
