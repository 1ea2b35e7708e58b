//! The kernels' bodies for the CPU. `mod.rs` says what each computes.

use rayon::prelude::*;

use super::{Candidate, Heads, LlamaFloat, NO_TOKEN, PAGE, PARTS, Row};

/// Fewer values than this are not worth handing to another thread.
const MIN_JOB: usize = 1 << 14;

pub fn embed<T: LlamaFloat>(
    hidden: usize,
    rows: &[Row],
    likeliest: &[u32],
    embedding: &[T],
    x: &mut [T],
) {
    let vocabulary = embedding.len() / hidden;
    let token = |row: &Row| match (row.token as usize).checked_sub(vocabulary) {
        Some(place) => likeliest[place].min(vocabulary as u32 - 1),
        None => row.token,
    };
    gather(hidden, &Vec::from_iter(rows.iter().map(token)), embedding, x);
}

pub fn gather<T: LlamaFloat>(hidden: usize, rows: &[u32], x: &[T], y: &mut [T]) {
    for (&row, y) in rows.iter().zip(y.chunks_exact_mut(hidden)) {
        y.copy_from_slice(&x[row as usize * hidden..][..hidden]);
    }
}

pub fn rms_norm<T: LlamaFloat>(x: &[T], weights: &[T], y: &mut [T], epsilon: f32) {
    let hidden = weights.len();
    let rows = y.par_chunks_mut(hidden).zip(x.par_chunks(hidden));
    rows.with_min_len(MIN_JOB.div_ceil(hidden)).for_each(|(y, x)| {
        let scale = (dot(x, x) / hidden as f32 + epsilon).sqrt().recip();
        for ((y, x), weight) in y.iter_mut().zip(x).zip(weights) {
            *y = T::narrow(x.wide() * scale * weight.wide());
        }
    });
}

pub fn rotate<T: LlamaFloat>(
    heads: Heads,
    rows: &[Row],
    frequencies: &[f32],
    qkv: &[T],
    q: &mut [T],
    [all_keys, all_values]: [&mut [T]; 2],
) {
    let (dim, half) = (heads.dim, heads.dim / 2);
    let vectors = qkv.chunks_exact(heads.qkv_len()).zip(q.chunks_exact_mut(heads.query_len()));
    for (row, (qkv, q)) in rows.iter().zip(vectors) {
        let turn = |frequency: &f32| (row.position as f32 * frequency).sin_cos();
        let turns: Vec<_> = frequencies.iter().map(turn).collect();
        let rotate = |from: &[T], to: &mut [T]| {
            for (pair, (sin, cos)) in turns.iter().enumerate() {
                let (a, b) = (from[pair].wide(), from[half + pair].wide());
                to[pair] = T::narrow(a * cos - b * sin);
                to[half + pair] = T::narrow(b * cos + a * sin);
            }
        };
        let (queries, rest) = qkv.split_at(heads.query_len());
        let (keys, values) = rest.split_at(heads.key_len());
        queries.chunks(dim).zip(q.chunks_mut(dim)).for_each(|(from, to)| rotate(from, to));
        let at = row.slot as usize * heads.key_len();
        keys.chunks(dim)
            .zip(all_keys[at..].chunks_mut(dim))
            .for_each(|(from, to)| rotate(from, to));
        all_values[at..][..values.len()].copy_from_slice(values);
    }
}

pub fn attend<T: LlamaFloat>(
    heads: Heads,
    row: Row,
    table: &[u32],
    q: &[T],
    [keys, values]: [&[T]; 2],
    y: &mut [T],
) {
    let (dim, len) = (heads.dim, row.position as usize + 1);
    let slot = |position: usize| table[position / PAGE] as usize * PAGE + position % PAGE;
    let starts = Vec::from_iter((0..len).map(|position| slot(position) * heads.key_len()));
    y.par_chunks_mut(dim).zip(q.par_chunks(dim)).enumerate().for_each(|(index, (y, q))| {
        let head = index / (heads.query / heads.key) * dim;
        let q: Vec<f32> = q.iter().map(|q| q.wide() / (dim as f32).sqrt()).collect();
        let mut weights =
            Vec::from_iter(starts.iter().map(|at| dot(&q, &keys[at + head..][..dim])));
        let most = weights.iter().copied().fold(f32::MIN, f32::max);
        weights.iter_mut().for_each(|weight| *weight = (*weight - most).exp());

        let mut sums = vec![0.0; dim];
        for (at, weight) in starts.iter().zip(&weights) {
            let value = &values[at + head..][..dim];
            sums.iter_mut().zip(value).for_each(|(sum, value)| *sum += weight * value.wide());
        }
        let total: f32 = weights.iter().sum();
        y.iter_mut().zip(sums).for_each(|(y, sum)| *y = T::narrow(sum / total));
    });
}

pub fn swiglu<T: LlamaFloat>(width: usize, gate_up: &[T], y: &mut [T]) {
    let rows = y.par_chunks_mut(width).zip(gate_up.par_chunks(2 * width));
    rows.with_min_len(MIN_JOB.div_ceil(4 * width)).for_each(|(y, gate_up)| {
        let (gates, ups) = gate_up.split_at(width);
        for ((y, gate), up) in y.iter_mut().zip(gates).zip(ups) {
            *y = T::narrow(gate.wide() / (1.0 + (-gate.wide()).exp()) * up.wide());
        }
    });
}

pub fn argmax<T: LlamaFloat>(vocabulary: usize, logits: &[T], best: &mut [Candidate]) {
    let part_len = vocabulary.div_ceil(PARTS);
    let parts = best.par_iter_mut().enumerate().with_min_len(MIN_JOB.div_ceil(part_len));
    parts.for_each(|(index, best)| {
        let (row, first) = (&logits[index / PARTS * vocabulary..], index % PARTS * part_len);
        let candidates = (first..vocabulary.min(first + part_len)).map(|token| {
            let logit = Some(row[token].wide()).filter(|logit| logit.is_finite());
            Candidate { logit: logit.unwrap_or(f32::INFINITY), token: token as u32 }
        });
        *best = candidates.fold(Candidate::NONE, Candidate::or_greater);
    });
}

pub fn pick(parts: &[Candidate], tokens: &mut [u32]) {
    for (parts, token) in parts.chunks_exact(PARTS).zip(tokens) {
        let best = parts.iter().copied().fold(Candidate::NONE, Candidate::or_greater);
        *token = if best.logit.is_finite() { best.token } else { NO_TOKEN };
    }
}

/// Keeps 16 separate sums, which lets the compiler use vectors.
#[inline]
fn dot<A: LlamaFloat, B: LlamaFloat>(a: &[A], b: &[B]) -> f32 {
    let ((a, a_rest), (b, b_rest)) = (a.as_chunks::<16>(), b.as_chunks::<16>());
    let mut sums = [0.0; 16];
    for (a, b) in a.iter().zip(b) {
        for lane in 0..16 {
            sums[lane] += a[lane].wide() * b[lane].wide();
        }
    }
    let fours: [f32; 4] =
        std::array::from_fn(|i| sums[i] + sums[i + 4] + sums[i + 8] + sums[i + 12]);
    let rest = a_rest.iter().zip(b_rest).map(|(a, b)| a.wide() * b.wide());
    fours.into_iter().chain(rest).sum()
}
