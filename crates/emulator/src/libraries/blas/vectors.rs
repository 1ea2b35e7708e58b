//! Level 1: routines on vectors.

use super::call::Call;
use super::{NOT_SUPPORTED, element};
use crate::libraries::boundary::{Pointer, Status, require};
use crate::libraries::matrix::Matrix;
use crate::libraries::matrix::Type::{self, F32, F64};

/// Gives the size of a vector, by some norm.
type Measure = fn([Vec<f64>; 1]) -> f64;

/// The one type of the vectors and the result of an `Ex` routine. `others` are those of its factors and arithmetic.
fn types<const N: usize>(vectors: [u32; N], others: &[u32]) -> Status<(Type, Type)> {
    let kind = element(vectors[0])?;
    let wide = if kind == F64 { F64 } else { F32 };
    let agree = vectors.iter().all(|&one| one == kind as u32)
        && others.iter().all(|&one| one == wide as u32);
    require(kind.is_float() && agree, NOT_SUPPORTED).map(|()| (kind, wide))
}

/// Routines of one vector take it to be empty unless its step is positive.
fn forward(call: &mut Call, address: usize, kind: Type, length: i64, step: i64) -> Matrix {
    call.sequence(address, kind, if step > 0 { length } else { 0 }, step)
}

fn dot([x, y]: [Vec<f64>; 2]) -> f64 {
    x.iter().zip(y).map(|(x, y)| x * y).sum()
}

fn sum([x]: [Vec<f64>; 1]) -> f64 {
    x.iter().map(|x| x.abs()).sum()
}

/// The elements are scaled first, so that their squares neither overflow nor vanish.
fn norm([x]: [Vec<f64>; 1]) -> f64 {
    let most = x.iter().fold(0.0, |most, x| x.abs().max(most));
    let scale = if most.is_normal() { most } else { 1.0 };
    scale * x.iter().map(|x| (x / scale).powi(2)).sum::<f64>().sqrt()
}

/// The place, counted from 1, of the first element of the greatest magnitude, or with a `sign` of -1, the least.
fn extreme(sign: f64) -> impl Fn([Vec<f64>; 1]) -> f64 {
    move |[x]| {
        let better =
            |best: usize, i: usize| if sign * x[i].abs() > sign * x[best].abs() { i } else { best };
        (0..x.len()).reduce(better).map_or(0.0, |best| best as f64 + 1.0)
    }
}

fn scale(call: &mut Call, (alpha, kind): (Pointer, Type), x: Matrix) -> Status {
    let alpha = call.scalar(alpha, kind)?;
    call.enqueue(move |memory| {
        let alpha = memory.scalar(alpha)?;
        memory.apply([x], [x], |[x]| [x.map(|x| alpha * x)])
    })
}

fn add(call: &mut Call, (alpha, kind): (Pointer, Type), x: Matrix, y: Matrix) -> Status {
    let alpha = call.scalar(alpha, kind)?;
    call.enqueue(move |memory| match memory.scalar(alpha)? {
        0.0 => Ok(()),
        alpha => memory.apply([x, y], [y], |[x, y]| [x.blend(alpha, 1.0, y)]),
    })
}

routines! {
    ["Sdot_v2" F32, "Ddot_v2" F64] |call, kind: Type| (n: Int, x: usize, dx: Int, y: usize, dy: Int, result: Pointer) {
        let vectors = [call.sequence(x, kind, n, dx), call.sequence(y, kind, n, dy)];
        call.reduce(vectors, (result, kind), dot)
    }
    ["DotEx" (), "DotcEx" ()] |call, _: ()| (
        n: Int, x: usize, x_type: u32, dx: Int, y: usize, y_type: u32, dy: Int, result: Pointer, result_type: u32,
        arithmetic: u32,
    ) {
        let (kind, _) = types([x_type, y_type, result_type], &[arithmetic])?;
        let vectors = [call.sequence(x, kind, n, dx), call.sequence(y, kind, n, dy)];
        call.reduce(vectors, (result, kind), dot)
    }
    ["Sasum_v2" (F32, sum), "Dasum_v2" (F64, sum), "Snrm2_v2" (F32, norm), "Dnrm2_v2" (F64, norm)]
    |call, (kind, measure): (Type, Measure)| (n: Int, x: usize, dx: Int, result: Pointer) {
        let x = forward(call, x, kind, n, dx);
        call.reduce([x], (result, kind), measure)
    }
    ["AsumEx" sum, "Nrm2Ex" norm] |call, measure: fn([Vec<f64>; 1]) -> f64| (
        n: Int, x: usize, x_type: u32, dx: Int, result: Pointer, result_type: u32, arithmetic: u32,
    ) {
        let (kind, _) = types([x_type, result_type], &[arithmetic])?;
        let x = forward(call, x, kind, n, dx);
        call.reduce([x], (result, kind), measure)
    }
    ["Isamax_v2" (F32, 1.0), "Idamax_v2" (F64, 1.0), "Isamin_v2" (F32, -1.0), "Idamin_v2" (F64, -1.0)]
    |call, (kind, sign): (Type, f64)| (n: Int, x: usize, dx: Int, result: Pointer) {
        let x = forward(call, x, kind, n, dx);
        call.reduce([x], (result, call.index_type), extreme(sign))
    }
    ["Sscal_v2" F32, "Dscal_v2" F64] |call, kind: Type| (n: Int, alpha: Pointer, x: usize, dx: Int) {
        let x = forward(call, x, kind, n, dx);
        scale(call, (alpha, kind), x)
    }
    ["ScalEx" ()] |call, _: ()| (
        n: Int, alpha: Pointer, alpha_type: u32, x: usize, x_type: u32, dx: Int, arithmetic: u32,
    ) {
        let (kind, wide) = types([x_type], &[alpha_type, arithmetic])?;
        let x = forward(call, x, kind, n, dx);
        scale(call, (alpha, wide), x)
    }
    ["Saxpy_v2" F32, "Daxpy_v2" F64] |call, kind: Type| (n: Int, alpha: Pointer, x: usize, dx: Int, y: usize, dy: Int) {
        let [x, y] = [call.sequence(x, kind, n, dx), call.sequence(y, kind, n, dy)];
        add(call, (alpha, kind), x, y)
    }
    ["AxpyEx" ()] |call, _: ()| (
        n: Int, alpha: Pointer, alpha_type: u32, x: usize, x_type: u32, dx: Int, y: usize, y_type: u32, dy: Int,
        arithmetic: u32,
    ) {
        let (kind, wide) = types([x_type, y_type], &[alpha_type, arithmetic])?;
        let [x, y] = [call.sequence(x, kind, n, dx), call.sequence(y, kind, n, dy)];
        add(call, (alpha, wide), x, y)
    }
    ["Scopy_v2" (F32, false), "Dcopy_v2" (F64, false), "Sswap_v2" (F32, true), "Dswap_v2" (F64, true)]
    |call, (kind, both_ways): (Type, bool)| (n: Int, x: usize, dx: Int, y: usize, dy: Int) {
        let [x, y] = [call.sequence(x, kind, n, dx), call.sequence(y, kind, n, dy)];
        call.enqueue(move |memory| memory.exchange(x, y, both_ways))
    }
    ["Srot_v2" F32, "Drot_v2" F64] |call, kind: Type| (
        n: Int, x: usize, dx: Int, y: usize, dy: Int, cosine: Pointer, sine: Pointer,
    ) {
        let vectors = [call.sequence(x, kind, n, dx), call.sequence(y, kind, n, dy)];
        let [cosine, sine] = [call.scalar(cosine, kind)?, call.scalar(sine, kind)?];
        call.enqueue(move |memory| {
            let [c, s] = [memory.scalar(cosine)?, memory.scalar(sine)?];
            memory.apply(vectors, vectors, |[x, y]| [x.clone().blend(c, s, y.clone()), y.blend(c, -s, x)])
        })
    }
}
