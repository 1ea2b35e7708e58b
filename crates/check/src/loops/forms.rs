//! Chooses the calls of a loop. Planning is slow on a GPU, so each call has only a few forms.

use anabranch::Layout;
use fastrand::Rng;

use super::step::{Attention, Builtin, Call, Convolution, FEWEST_KEYS, Form, Product, Types};
use crate::shapes::case::{Activation, Element, Epilogue, Pass};

/// The most elements of a built-in.
pub const LONGEST: usize = 1500;
const ELEMENTS: [Element; 3] = [Element::F32, Element::F16, Element::Bf16];

/// The forms of each call of the loop that `seed` stands for. A call starts in its first form.
///
/// The seed's remainder chooses the kind of loop, so that any eight seeds in a row have every kind.
pub fn calls(seed: u64, rng: &mut Rng) -> Vec<Vec<Form>> {
    if seed == 0 {
        return known_to_mislead();
    }
    let element = pick(rng, &ELEMENTS);
    let narrow = pick(rng, &ELEMENTS[1..]);
    let mut calls: Vec<Vec<Form>> = Vec::new();
    for _ in 0..rng.usize(4..=7) {
        let first = match (seed % 4, rng.u8(..10)) {
            // Like the layers of a model, which share their plans.
            (_, 0..3) if !calls.is_empty() => {
                calls.push(calls[rng.usize(..calls.len())].clone());
                continue;
            }
            (0, _) => decoder_product(rng, narrow),
            (1, _) | (_, 0..5) => product(rng, element),
            (_, 5..8) => convolution(rng, element),
            _ => attention(rng, element),
        };
        let mut forms = vec![first];
        for _ in 0..rng.usize(1..=3) {
            let only_sizes = rng.u8(..10) < if seed.is_multiple_of(4) { 8 } else { 3 };
            forms.push(relative(rng, first, only_sizes));
        }
        calls.push(forms);
    }
    if seed % 8 == 6 {
        calls[0] = large_attention(rng, narrow);
    }
    // The other loops have only library calls, so the count of their patches is exact.
    for _ in 0..if seed % 4 == 3 || seed % 8 == 1 { rng.usize(1..=4) } else { 0 } {
        let forms = [element, pick(rng, &ELEMENTS)].map(|element| builtin(rng, element));
        calls.insert(rng.usize(..=calls.len()), forms.into());
    }
    calls
}

/// cuBLASLt runs the last product's two forms in different clusters, which a patch does not change.
fn known_to_mislead() -> Vec<Vec<Form>> {
    let form = |sizes, beta| {
        let shape = Product { sizes, batch: 1, transposed: [false, true], types: Types::Same };
        Form { factors: [1.0, beta], ..plain(Call::Product(shape), Element::Bf16) }
    };
    let mut calls = vec![vec![form([8, 64, 64], 0.0)]; 3];
    calls.push(vec![form([5, 64, 128], 1.0), form([8, 64, 64], 1.0)]);
    calls
}

pub fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}

/// A factor that is neither 0 nor 1. All such factors share a plan.
pub fn factor(rng: &mut Rng) -> f32 {
    (rng.i32(-64..64) as f32 + 0.5) / 32.0
}

fn plain(call: Call, element: Element) -> Form {
    Form { call, element, epilogue: Epilogue::default(), factors: [1.0, 0.0], offsets: [0; 5] }
}

/// A few rows of 16-bit activations by transposed weights.
fn decoder_product(rng: &mut Rng, element: Element) -> Form {
    let shape = Product {
        sizes: round_sizes(rng),
        batch: 1,
        transposed: [false, true],
        types: Types::Same,
    };
    Form { factors: factors(rng), ..plain(Call::Product(shape), element) }
}

fn round_sizes(rng: &mut Rng) -> [usize; 3] {
    let [n, k] = [(); 2].map(|()| pick(rng, &[64, 64, 128, 128, 192, 256]));
    // A GPU's library gets only products with at least 256 results.
    let most = pick(rng, &[8, 24, 40, 64]);
    [rng.usize(256usize.div_ceil(n)..=most), n, k]
}

fn product(rng: &mut Rng, element: Element) -> Form {
    let types = match rng.u8(..10) {
        0 if element != Element::F32 => Types::ToF32,
        1 | 2 => Types::Fp8,
        _ => Types::Same,
    };
    // A GPU's routines for FP8 need round sizes, and only the second input transposed.
    let is_round = types == Types::Fp8 || rng.bool();
    let shape = Product {
        sizes: if is_round { round_sizes(rng) } else { [(); 3].map(|()| rng.usize(12..60)) },
        batch: if is_round { 1 } else { pick(rng, &[1, 1, 2, 3]) },
        transposed: if types == Types::Fp8 { [false, true] } else { [rng.bool(), rng.bool()] },
        types,
    };
    Form {
        call: Call::Product(shape),
        element,
        epilogue: epilogue(rng),
        factors: factors(rng),
        offsets: offsets(rng),
    }
}

fn convolution(rng: &mut Rng, element: Element) -> Form {
    let pass =
        pick(rng, &[Pass::Forward, Pass::Forward, Pass::InputGradient, Pass::FilterGradient]);
    let shape = Convolution {
        pass,
        layout: pick(rng, &[Layout::Nchw, Layout::Nhwc]),
        batch: rng.usize(1..=2),
        channels: [(); 2].map(|()| pick(rng, &[3, 8, 16, 16, 32])),
        side: rng.usize(6..=12),
        filter: pick(rng, &[1, 3, 3]),
        stride: pick(rng, &[1, 1, 2]),
    };
    let epilogue = if pass == Pass::Forward { epilogue(rng) } else { Epilogue::default() };
    Form { epilogue, offsets: offsets(rng), ..plain(Call::Convolution(shape), element) }
}

fn attention(rng: &mut Rng, element: Element) -> Form {
    let shape = Attention {
        sizes: [rng.usize(1..=2), pick(rng, &[1, 1, 4]), 4, pick(rng, &[8, 16, 32])],
        keys: rng.usize(FEWEST_KEYS..=48),
        key_heads: pick(rng, &[1, 2, 4]),
        causal: rng.bool(),
        has_lens: rng.bool(),
        is_paged: rng.bool(),
    };
    let form = plain(Call::Attention(shape), element);
    Form { factors: [factor(rng).abs(), 0.0], offsets: offsets(rng), ..form }
}

/// Two forms with enough keys for a GPU to split them.
fn large_attention(rng: &mut Rng, element: Element) -> Vec<Form> {
    let (causal, has_lens, is_paged) = (rng.bool(), rng.bool(), rng.bool());
    let form = |(queries, keys)| {
        let sizes = [1, queries, 4, 64];
        let shape = Attention { sizes, keys, key_heads: 2, causal, has_lens, is_paged };
        Form { factors: [0.125, 0.0], ..plain(Call::Attention(shape), element) }
    };
    [(17, 128), (9, 256)].map(form).into()
}

fn builtin(rng: &mut Rng, element: Element) -> Form {
    use Builtin::{AddBroadcast, AddScalar, Copy, Fill, Sequence};
    let builtin = pick(rng, &[Copy, Copy, Fill, Sequence, AddScalar, AddBroadcast]);
    Form { factors: [factor(rng), factor(rng)], ..plain(Call::Builtin(builtin, LONGEST), element) }
}

fn epilogue(rng: &mut Rng) -> Epilogue {
    let activation = pick(rng, &[None, None, Some(Activation::Relu), Some(Activation::Gelu)]);
    Epilogue { bias: rng.bool(), residual: rng.u8(..3) == 0, activation }
}

fn factors(rng: &mut Rng) -> [f32; 2] {
    let [alpha, beta] = [factor(rng), factor(rng)];
    [pick(rng, &[1.0, alpha]), pick(rng, &[0.0, 1.0, beta])]
}

fn offsets(rng: &mut Rng) -> [usize; 5] {
    [(); 5].map(|()| if rng.u8(..8) == 0 { pick(rng, &[1, 2, 4, 8, 16]) } else { 0 })
}

/// A form that differs from `first` in one respect. A runtime is likeliest to confuse such a pair.
fn relative(rng: &mut Rng, first: Form, only_sizes: bool) -> Form {
    loop {
        let (mut form, element) = (first, pick(rng, &ELEMENTS));
        let other = match first.call {
            Call::Product(_) => product(rng, element),
            Call::Convolution(_) => convolution(rng, element),
            _ => attention(rng, element),
        };
        match (if only_sizes { 0 } else { rng.u8(1..7) }, &mut form.call, other.call) {
            (0, Call::Product(shape), Call::Product(other)) => {
                let is_round = shape.sizes[1].is_multiple_of(64);
                shape.sizes = if is_round { round_sizes(rng) } else { other.sizes };
            }
            (0, Call::Convolution(shape), Call::Convolution(other)) => {
                (shape.batch, shape.side, shape.stride) = (other.batch, other.side, other.stride);
            }
            (0, Call::Attention(shape), Call::Attention(other)) => {
                shape.sizes[..2].copy_from_slice(&other.sizes[..2]);
                shape.keys = other.keys;
            }
            (1, Call::Product(shape), Call::Product(other)) => shape.transposed = other.transposed,
            (1, Call::Convolution(shape), Call::Convolution(other)) => shape.layout = other.layout,
            (1, Call::Attention(shape), Call::Attention(other)) => {
                *shape = Attention { sizes: shape.sizes, keys: shape.keys, ..other };
            }
            (2, Call::Product(shape), Call::Product(other)) => {
                (shape.types, form.element) = (other.types, element);
            }
            (2, ..) => form.element = element,
            (
                3,
                Call::Product(_) | Call::Convolution(Convolution { pass: Pass::Forward, .. }),
                _,
            ) => {
                form.epilogue = epilogue(rng);
            }
            (4, Call::Product(_), _) => form.factors = other.factors,
            (5, ..) => form.offsets = other.offsets,
            (6, ..) => form = other,
            _ => {}
        }
        if form != first {
            return form;
        }
    }
}
