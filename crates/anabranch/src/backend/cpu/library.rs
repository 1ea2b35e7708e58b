//! Hands matrix products, convolutions and attention to the CPU's own routines.

use half::{bf16, f16};
use rayon::prelude::*;

use super::{GRAIN, attention, math};
use crate::backend::library::{A, B, BIAS, OUT, PlanArguments, RESIDUAL, SCALE_A, SCALE_B};
use crate::backend::{Problem, Work};
use crate::base::fp8::{F8E4M3, F8E5M2};
use crate::base::memory::{slice, slice_mut};
use crate::base::shape::{ElementKind, MatmulShape};

/// Evaluates `$body` with `$type` standing for the type of a `FloatKind`.
macro_rules! with_float {
    ($kind:expr, $type:ident => $body:expr) => {
        with_float!($kind, $type, $body, F32 f32, F16 half::f16, Bf16 half::bf16)
    };
    ($kind:expr, $type:ident, $body:expr, $($variant:ident $real:ty),*) => {
        match $kind {$(
            crate::base::shape::FloatKind::$variant => {
                type $type = $real;
                $body
            }
        )*}
    };
}
pub(super) use with_float;

/// # Safety
/// The queue contract, and all the work that this must follow has finished.
pub(in crate::backend) unsafe fn solve(problem: &Problem, arguments: &PlanArguments) {
    let (PlanArguments { at, beta, .. }, [a_len, b_len, out_len, _]) =
        (arguments, problem.work.lens());
    // SAFETY: the caller's promise, and these are the extents that the problem implies.
    unsafe {
        match (problem.result_kind, &problem.work) {
            (ElementKind::I32, Work::Matmul(shape)) => {
                let (a, b) = (slice(at[A], a_len), slice(at[B], b_len));
                math::matmul_i8(shape, a, b, *beta != 0.0, slice_mut(at[OUT], out_len));
            }
            (ElementKind::F16, _) => solve_as::<f16>(problem, arguments),
            (ElementKind::Bf16, _) => solve_as::<bf16>(problem, arguments),
            _ => solve_as::<f32>(problem, arguments),
        }
    }
}

/// # Safety
/// As for [`solve`], and the result is of `T`.
unsafe fn solve_as<T: math::Real>(problem: &Problem, arguments: &PlanArguments) {
    let (&PlanArguments { at, alpha, beta, .. }, [a_len, b_len, out_len, bias_len]) =
        (arguments, problem.work.lens());
    // SAFETY: these are the extents and types that the problem implies.
    unsafe {
        let epilogue = &math::Epilogue::<T> {
            bias: problem.bias.then(|| slice(at[BIAS], bias_len)),
            residual: problem.residual.then(|| slice(at[RESIDUAL], out_len)),
            activation: problem.activation,
        };
        let (a, b) = (|| slice::<T>(at[A], a_len), || slice::<T>(at[B], b_len));
        let out = slice_mut(at[OUT], out_len);
        match &problem.work {
            Work::Matmul(shape) if problem.kind == problem.result_kind => {
                math::matmul(shape, alpha, beta, a(), b(), epilogue, out);
            }
            // Each type of result holds every fp8 exactly.
            Work::Matmul(shape) if problem.kind.is_fp8() => {
                let a = widen::<T>(problem.kind, slice(at[A], a_len));
                let b = widen::<T>(problem.b_kind, slice(at[B], b_len));
                let scale =
                    |operand| if problem.scaled { slice::<f32>(at[operand], 1)[0] } else { 1.0 };
                math::matmul(
                    shape,
                    alpha * scale(SCALE_A) * scale(SCALE_B),
                    beta,
                    &a,
                    &b,
                    epilogue,
                    out,
                );
            }
            Work::Matmul(shape) => {
                let (bias, residual) = (epilogue.bias, epilogue.residual);
                let [bias, residual] = [bias, residual].map(|one| one.map(bytemuck::cast_slice));
                let epilogue = &math::Epilogue { bias, residual, activation: problem.activation };
                let out: &mut [f32] = bytemuck::cast_slice_mut(out);
                if problem.kind == ElementKind::F16 {
                    let (a, b) = (slice::<f16>(at[A], a_len), slice(at[B], b_len));
                    math::matmul(shape, alpha, beta, a, b, epilogue, out);
                } else {
                    let (a, b) = (slice::<bf16>(at[A], a_len), slice(at[B], b_len));
                    math::matmul(shape, alpha, beta, a, b, epilogue, out);
                }
            }
            Work::Conv(shape) => math::conv2d(shape, a(), b(), epilogue, out),
            Work::ConvData(shape) => math::conv2d_backward_data(shape, a(), b(), out),
            Work::ConvFilter(shape) => math::conv2d_backward_filter(shape, a(), b(), out),
            Work::Attention(shape) if problem.scaled => {
                let scales = [SCALE_A, SCALE_B].map(|operand| slice::<f32>(at[operand], 1)[0]);
                let table: [f32; 256] =
                    std::array::from_fn(|bits| F8E4M3::from_bits(bits as u8).to_f32());
                attention::attend(
                    shape,
                    arguments,
                    scales,
                    |bits: u8| table[usize::from(bits)],
                    out,
                )
            }
            Work::Attention(shape) => attention::attend(shape, arguments, [1.0; 2], T::widen, out),
        }
    }
}

fn widen<T: math::Real>(kind: ElementKind, bytes: &[u8]) -> Vec<T> {
    let table: [T; 256] = std::array::from_fn(|bits| {
        T::narrow(match kind {
            ElementKind::E4m3 => F8E4M3::from_bits(bits as u8).to_f32(),
            _ => F8E5M2::from_bits(bits as u8).to_f32(),
        })
    });
    bytes.par_iter().with_min_len(GRAIN).map(|&bits| table[usize::from(bits)]).collect()
}

/// `c = alpha · a · b + beta · c`, on slices that hold what `shape` spans.
pub(crate) fn multiply_on_host(
    shape: &MatmulShape,
    [alpha, beta]: [f32; 2],
    a: &[f32],
    b: &[f32],
    c: &mut [f32],
) {
    math::matmul(shape, alpha, beta, a, b, &math::Epilogue::default(), c);
}
