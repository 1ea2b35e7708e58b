//! The kernels' bodies for the CPU. Examples go to threads, and channels to vector lanes. No result
//! depends on the number of either.

use std::array::from_fn;

use anabranch::Signature;
use rayon::prelude::*;

use super::{
    Descend, ERRORS, Head, HeadGradients, PoolBackward, PoolForward, StemBackward, StemForward,
    SumParts,
};
use crate::cnn::{
    CLASSES, FEATURES, HIDDEN, NARROW, PIXELS, SIDE, STEM_LEN, STEM_SIDE, WIDE, WIDE_LEN,
};

type Host<'a, S> = <S as Signature>::Host<'a>;

const PADDED: usize = SIDE + 2;
/// A pooling window's choice when ReLU lets none of its four values through.
const NONE: u8 = 4;

/// Defines a function that is also compiled for AVX2, and takes that form where the processor has it.
macro_rules! vectorised {
    (fn $name:ident($($argument:ident: $type:ty),* $(,)?) $body:block) => {
        fn $name($($argument: $type),*) {
            #[cfg(target_arch = "x86_64")]
            if is_x86_feature_detected!("avx2") {
                #[target_feature(enable = "avx2")]
                fn avx2($($argument: $type),*) $body
                // SAFETY: the processor has AVX2.
                return unsafe { avx2($($argument),*) };
            }
            $body
        }
    };
}

#[inline(always)]
fn add_scaled(sums: &mut [f32], terms: &[f32], scale: f32) {
    sums.iter_mut().zip(terms).for_each(|(sum, term)| *sum += scale * term);
}

/// ReLU of each channel's largest value plus its bias. The first of equal values is chosen.
#[inline(always)]
fn pool<const N: usize>(
    window: [&[f32; N]; 4],
    biases: &[f32; N],
    values: &mut [f32; N],
    choices: &mut [u8; N],
) {
    for channel in 0..N {
        let (mut best, mut choice) = (window[0][channel], 0u32);
        for at in 1..4 {
            let value = window[at as usize][channel];
            (best, choice) = if value > best { (value, at) } else { (best, choice) };
        }
        best += biases[channel];
        values[channel] = if best <= 0.0 { 0.0 } else { best };
        choices[channel] = if best <= 0.0 { NONE } else { choice as u8 };
    }
}

/// The gradients of the channels that chose pixel `at` of their window, and zeros.
#[inline(always)]
fn chosen<const N: usize>(gradients: &[f32; N], choices: &[u8; N], at: usize) -> [f32; N] {
    let mut kept = [0.0; N];
    for ((kept, &gradient), &choice) in kept.iter_mut().zip(gradients).zip(choices) {
        *kept = if choice == at as u8 { gradient } else { 0.0 };
    }
    kept
}

/// The top left pixel of a pooling window, in an image whose rows are `pitch` apart.
#[inline(always)]
fn corner(window: usize, windows_in_row: usize, pitch: usize) -> usize {
    window / windows_in_row * 2 * pitch + window % windows_in_row * 2
}

/// How far element `index` of a square of this `side` is from its first.
#[inline(always)]
fn offset(index: usize, side: usize, pitch: usize) -> usize {
    index / side * pitch + index % side
}

#[inline(always)]
fn padded(pixels: &[u8]) -> [f32; PADDED * PADDED] {
    let mut image = [0.0; PADDED * PADDED];
    for (row, pixels) in image[PADDED + 1..].chunks_mut(PADDED).zip(pixels.chunks_exact(SIDE)) {
        row.iter_mut().zip(pixels).for_each(|(to, &pixel)| *to = f32::from(pixel) * (1.0 / 255.0));
    }
    image
}

pub fn stem_forward((pixels, parameters, pooled, choices): Host<StemForward>) {
    vectorised! {
        fn one(pixels: &[u8], parameters: &[[f32; NARROW]], pooled: &mut [f32], choices: &mut [u8]) {
            let (image, taps, biases) = (padded(pixels), &parameters[..9], &parameters[9]);
            let outputs = pooled.as_chunks_mut().0.iter_mut().zip(choices.as_chunks_mut().0);
            for (window, (values, choices)) in outputs.enumerate() {
                let mut sums = [[0.0; NARROW]; 4];
                for (at, sums) in sums.iter_mut().enumerate() {
                    let first = corner(window, STEM_SIDE, PADDED) + offset(at, 2, PADDED);
                    let patch = &image[first..first + 2 * PADDED + 3];
                    for (tap, weights) in taps.iter().enumerate() {
                        add_scaled(sums, weights, patch[offset(tap, 3, PADDED)]);
                    }
                }
                pool(sums.each_ref(), biases, values, choices);
            }
        }
    }
    (pixels.par_chunks(PIXELS), pooled.par_chunks_mut(STEM_LEN), choices.par_chunks_mut(STEM_LEN))
        .into_par_iter()
        .for_each(|(pixels, pooled, choices)| {
            one(pixels, parameters.as_chunks().0, pooled, choices)
        });
}

pub fn stem_backward((pixels, d_pooled, choices, parts): Host<StemBackward>) {
    vectorised! {
        fn one(pixels: &[u8], d_pooled: &[f32], choices: &[u8], part: &mut [f32]) {
            let (image, mut sums) = (padded(pixels), [[0.0; NARROW]; 10]);
            let outputs = d_pooled.as_chunks::<NARROW>().0.iter().zip(choices.as_chunks().0);
            for (window, (gradients, choices)) in outputs.enumerate() {
                let mut passed = [[0.0; NARROW]; 4];
                for (at, passed) in passed.iter_mut().enumerate() {
                    *passed = chosen(gradients, choices, at);
                }
                let first = corner(window, STEM_SIDE, PADDED);
                for (tap, sums) in sums.iter_mut().enumerate() {
                    let [a, b, c, d] = match tap {
                        9 => [1.0; 4],
                        _ => from_fn(|at| image[first + offset(tap, 3, PADDED) + offset(at, 2, PADDED)]),
                    };
                    for (i, sum) in sums.iter_mut().enumerate() {
                        *sum += (a * passed[0][i] + b * passed[1][i]) + (c * passed[2][i] + d * passed[3][i]);
                    }
                }
            }
            part.copy_from_slice(sums.as_flattened());
        }
    }
    let (d_pooled, choices) = (d_pooled.par_chunks(STEM_LEN), choices.par_chunks(STEM_LEN));
    (pixels.par_chunks(PIXELS), d_pooled, choices, parts.par_chunks_mut(10 * NARROW))
        .into_par_iter()
        .for_each(|(pixels, d_pooled, choices, part)| one(pixels, d_pooled, choices, part));
}

#[inline(always)]
fn in_window(window: usize, at: usize) -> usize {
    corner(window, STEM_SIDE / 2, STEM_SIDE) + offset(at, 2, STEM_SIDE)
}

pub fn pool_forward((wide, biases, pooled, choices): Host<PoolForward>) {
    vectorised! {
        fn one(wide: &[[f32; WIDE]], biases: &[f32; WIDE], pooled: &mut [f32], choices: &mut [u8]) {
            let outputs = pooled.as_chunks_mut().0.iter_mut().zip(choices.as_chunks_mut().0);
            for (window, (values, choices)) in outputs.enumerate() {
                pool(from_fn(|at| &wide[in_window(window, at)]), biases, values, choices);
            }
        }
    }
    let biases = &biases.as_chunks().0[0];
    (wide.par_chunks(WIDE_LEN), pooled.par_chunks_mut(FEATURES), choices.par_chunks_mut(FEATURES))
        .into_par_iter()
        .for_each(|(wide, pooled, choices)| one(wide.as_chunks().0, biases, pooled, choices));
}

pub fn pool_backward((d_pooled, choices, d_wide, parts): Host<PoolBackward>) {
    vectorised! {
        fn one(d_pooled: &[f32], choices: &[u8], d_wide: &mut [[f32; WIDE]], part: &mut [f32]) {
            let mut sums = [0.0; WIDE];
            let outputs = d_pooled.as_chunks().0.iter().zip(choices.as_chunks().0);
            for (window, (gradients, choices)) in outputs.enumerate() {
                for at in 0..4 {
                    let passed = chosen(gradients, choices, at);
                    add_scaled(&mut sums, &passed, 1.0);
                    d_wide[in_window(window, at)] = passed;
                }
            }
            part.copy_from_slice(&sums);
        }
    }
    let (d_pooled, choices) = (d_pooled.par_chunks(FEATURES), choices.par_chunks(FEATURES));
    (d_pooled, choices, d_wide.par_chunks_mut(WIDE_LEN), parts.par_chunks_mut(WIDE))
        .into_par_iter()
        .for_each(|(d_pooled, choices, d_wide, part)| {
            one(d_pooled, choices, d_wide.as_chunks_mut().0, part)
        });
}

pub fn head((parts, _, parameters, labels, scale, hidden, d_hidden, errors, guesses): Host<Head>) {
    let (first_biases, rest) = parameters.split_at(HIDDEN);
    let (weights, biases) = rest.as_chunks::<HIDDEN>();
    let (hidden, d_hidden) = (hidden.par_chunks_mut(HIDDEN), d_hidden.par_chunks_mut(HIDDEN));
    let rows = (hidden, d_hidden, errors.par_chunks_mut(ERRORS), guesses).into_par_iter();
    rows.enumerate().with_min_len(16).for_each(|(example, (hidden, d_hidden, errors, guess))| {
        hidden.copy_from_slice(first_biases);
        for part in parts.chunks(HIDDEN).skip(example).step_by(labels.len()) {
            add_scaled(hidden, part, 1.0);
        }
        hidden.iter_mut().for_each(|unit| *unit = if *unit <= 0.0 { 0.0 } else { *unit });
        let logits: [f32; CLASSES] = from_fn(|class| {
            biases[class] + weights[class].iter().zip(&*hidden).map(|(w, h)| w * h).sum::<f32>()
        });

        let label = usize::from(labels[example]);
        let best = (1..CLASSES).fold(0, |best, k| if logits[k] > logits[best] { k } else { best });
        let odds = logits.map(|logit| (logit - logits[best]).exp());
        let total: f32 = odds.iter().sum();
        *guess = best as u8;
        errors[CLASSES] = (total.ln() + (logits[best] - logits[label])) * scale;

        d_hidden.fill(0.0);
        for (class, weights) in weights.iter().enumerate() {
            errors[class] = flush((odds[class] / total - f32::from(class == label)) * scale);
            add_scaled(d_hidden, weights, errors[class]);
        }
        for (gradient, &unit) in d_hidden.iter_mut().zip(&*hidden) {
            *gradient = if unit <= 0.0 { 0.0 } else { *gradient };
        }
    });
}

pub fn head_gradients((hidden, d_hidden, errors, _, gradients): Host<HeadGradients>) {
    gradients.fill(0.0);
    let (first_biases, rest) = gradients.split_at_mut(HIDDEN);
    let (weights, biases_and_loss) = rest.as_chunks_mut::<HIDDEN>();
    let rows = hidden.chunks(HIDDEN).zip(d_hidden.chunks(HIDDEN)).zip(errors.chunks(ERRORS));
    for ((hidden, d_hidden), errors) in rows {
        add_scaled(first_biases, d_hidden, 1.0);
        weights.iter_mut().zip(errors).for_each(|(row, &error)| add_scaled(row, hidden, error));
        add_scaled(biases_and_loss, errors, 1.0);
    }
}

pub fn sum_parts((parts, _, _, sums): Host<SumParts>) {
    sums.fill(0.0);
    parts.chunks(sums.len()).for_each(|part| add_scaled(sums, part, 1.0));
}

pub fn descend((gradients, velocities, parameters, rate, momentum, _): Host<Descend>) {
    const JOB: usize = 1 << 15;
    (gradients.par_chunks(JOB), velocities.par_chunks_mut(JOB), parameters.par_chunks_mut(JOB))
        .into_par_iter()
        .for_each(|(gradients, velocities, parameters)| {
            for ((gradient, velocity), parameter) in
                gradients.iter().zip(velocities).zip(parameters)
            {
                *velocity = flush(momentum * *velocity + gradient);
                *parameter -= rate * *velocity;
            }
        });
}

/// Zero for a value too small to move a weight. A dead unit's velocity and a hopeless class's error
/// would otherwise become subnormal, and arithmetic on those is many times slower.
#[inline(always)]
fn flush(value: f32) -> f32 {
    if value.abs() < 1e-25 { 0.0 } else { value }
}
