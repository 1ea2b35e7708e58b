//! Small products, convolutions and attention of random shapes, for the tests of both back ends.

use fastrand::Rng;

use super::library::{Factor, KEY_LENS, PAGE_TABLE, PlanArguments, QUERY_LENS};
use super::{Problem, Work};
use crate::base::memory::slice_mut;
use crate::base::shape::ElementKind::{self, I8};
use crate::base::shape::{Activation, AttentionShape, ConvShape, Layout, MatmulShape, MatrixShape};

pub fn product(rng: &mut Rng) -> Work {
    let [m, n, k, batch] = [20, 24, 90, 3].map(|most| rng.usize(1..most));
    let [transpose_a, transpose_b] = [rng.bool(), rng.bool()];
    let sizes = [
        if transpose_a { [k, m] } else { [m, k] },
        if transpose_b { [n, k] } else { [k, n] },
        [m, n],
    ];
    let [a, b, c] = sizes.map(|[rows, columns]| {
        let leading = columns + rng.usize(..2);
        MatrixShape { rows, columns, leading, stride: if batch > 1 { rows * leading } else { 0 } }
    });
    Work::Matmul(MatmulShape { m, n, k, batch, transpose_a, transpose_b, a, b, c })
}

fn convolution(rng: &mut Rng) -> Work {
    let [input, filter, stride, dilation] =
        [5..9, 1..3, 1..4, 1..3].map(|range| [(); 2].map(|()| rng.usize(range.clone())));
    let output = [0, 1]
        .map(|axis| (input[axis] + 1 - dilation[axis] * (filter[axis] - 1)) / stride[axis] + 1);
    let (layout, groups) = ([Layout::Nchw, Layout::Nhwc][rng.usize(..2)], rng.usize(1..3));
    let [in_channels, out_channels] = [(); 2].map(|()| groups * rng.usize(1..5));
    let shape = ConvShape {
        layout,
        batch: 2,
        in_channels,
        out_channels,
        groups,
        input,
        filter,
        output,
        stride,
        padding: [1; 2],
        dilation,
    };
    [Work::Conv, Work::ConvData, Work::ConvFilter][rng.usize(..3)](shape)
}

pub fn problem(rng: &mut Rng, [kind, b_kind, result_kind]: [ElementKind; 3]) -> Problem {
    let work = if kind == result_kind && rng.bool() { convolution(rng) } else { product(rng) };
    let mut problem =
        Problem { b_kind, result_kind, scaled: kind.is_fp8(), ..Problem::new(work, kind) };
    if matches!(work, Work::Matmul(_)) {
        let factors = [Factor::Zero, Factor::One, Factor::Other];
        let count = if kind == I8 { 2 } else { 3 };
        (problem.alpha, problem.beta) = (factors[rng.usize(1..count)], factors[rng.usize(..count)]);
    }
    if matches!(work, Work::Matmul(_) | Work::Conv(_)) && kind != I8 {
        (problem.bias, problem.residual) = (rng.bool(), rng.bool());
        problem.activation =
            [Activation::Identity, Activation::Relu, Activation::Gelu][rng.usize(..3)];
    }
    problem.alignments =
        problem.kinds().map(|kind| if rng.bool() { 256 } else { kind.size() as u16 });
    problem
}

pub fn attention_shape(rng: &mut Rng) -> AttentionShape {
    let (key_heads, page_len) = (rng.usize(1..3), [0, 0, 1, 5, 16][rng.usize(..5)]);
    let (is_packed, window) = (rng.bool(), [0, 0, 1, 40][rng.usize(..4)]);
    AttentionShape {
        is_packed,
        window,
        batch: rng.usize(1..4),
        queries: rng.usize(if is_packed { 3..12 } else { 1..6 }),
        keys: rng.usize(6..70),
        heads: key_heads * rng.usize(1..3),
        key_heads,
        dim: [1, 8, 33, 64][rng.usize(..4)],
        causal: window > 0 || rng.bool(),
        has_query_lens: is_packed || rng.bool(),
        has_key_lens: rng.bool(),
        page_len,
        pages: if page_len > 0 { rng.usize(2..20) } else { 0 },
    }
}

pub fn attending(shape: AttentionShape, kind: ElementKind) -> Problem {
    Problem { alpha: Factor::Other, ..Problem::new(Work::Attention(shape), kind) }
}

/// Gives a call lengths that fit, and pages that exist.
pub fn make_up_sequences(shape: &AttentionShape, arguments: &PlanArguments, rng: &mut Rng) {
    let most_queries = if shape.is_packed { shape.queries / shape.batch } else { shape.queries };
    for (operand, len, values) in [
        (QUERY_LENS, shape.batch * usize::from(shape.has_query_lens), 1..most_queries + 1),
        (KEY_LENS, shape.batch * usize::from(shape.has_key_lens), 1..shape.keys + 1),
        (PAGE_TABLE, shape.batch * shape.table_len(), 0..shape.pages),
    ] {
        // SAFETY: the operand is the test's own, and has this length.
        unsafe { slice_mut(arguments.at[operand], len) }
            .fill_with(|| rng.usize(values.clone()) as u32);
    }
}
