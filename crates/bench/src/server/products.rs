//! The products of a model's layers, and the attention of a long prompt.

use anabranch::{
    Attention, AttentionInputs, Config, Device, Epilogue, F8E4M3, Matmul, Stream, bf16,
};
use anyhow::{Result, ensure};

use crate::{Sampler, noise, sampler};

/// Values from −1 to 1.
pub(super) fn random<T>(len: usize, seed: u64, convert: impl Fn(f32) -> T) -> Vec<T> {
    noise(len, seed).iter().map(|&byte| convert(f32::from(byte) / 127.5 - 1.0)).collect()
}

fn dot<T: Copy + Into<f32>>(a: &[T], b: &[T]) -> f32 {
    a.iter().zip(b).map(|(&a, &b)| a.into() * b.into()).sum()
}

fn timed(stream: Stream, step: impl FnMut(&Stream) -> anabranch::Result<()> + 'static) -> Sampler {
    let repeats = if stream.device().is_gpu() { 20 } else { 1 };
    sampler(
        (stream, step),
        repeats,
        |(stream, step)| Ok(step(stream)?),
        |(stream, _)| Ok(stream.synchronize()?),
    )
}

/// The time of `step`, of which a graph holds ten. It has run once.
pub(super) fn in_a_graph(
    stream: &Stream,
    mut step: impl FnMut(&Stream) -> anabranch::Result<()>,
) -> Result<Sampler> {
    let repeats = if stream.device().is_gpu() { 10 } else { 1 };
    let options = anabranch::CaptureOptions::default().in_order(true);
    let graph =
        stream.device().capture_with(options, |s| (0..repeats).try_for_each(|_| step(s)))?;
    stream.replay(&graph)?;
    let mut all = timed(stream.clone(), move |s| s.replay(&graph));
    Ok(Box::new(move || Ok(all()? / f64::from(repeats))))
}

/// The four products of a layer of Llama 3.2 1B, two of them with a residual, at 1, 4 and 16 rows.
pub fn short_products(config: &Config) -> Result<Sampler> {
    const LAYER: [(usize, usize, bool); 4] =
        [(3072, 2048, false), (2048, 2048, true), (16_384, 2048, false), (2048, 8192, true)];
    let stream = Device::open(config.clone())?.streams().compute();
    let values = |len, seed| random(len, seed, |x| bf16::from_f32(x / 4.0));
    let (x, weights) = (values(16 * 8192, 1), LAYER.map(|(n, k, _)| values(n * k, n as u64)));
    let (input, mut out) = (stream.array_from(&x)?, stream.alloc::<bf16>(16 * 16_384)?);
    let matrices =
        weights.iter().map(|one| stream.array_from(one)).collect::<Result<Vec<_>, _>>()?;
    let sampler = in_a_graph(&stream, |s| {
        for m in [1, 4, 16] {
            for ((n, k, has_residual), matrix) in LAYER.into_iter().zip(&matrices) {
                let (a, residual) = (input.slice(..m * k)?, input.slice(..m * n.min(2048))?);
                let epilogue = Epilogue::new();
                let epilogue = if has_residual { epilogue.residual(&residual) } else { epilogue };
                let product = Matmul::new(m, n, k).transpose_b(true);
                s.matmul_fused(&product, &a, matrix, epilogue, &mut out.slice_mut(..m * n)?)?;
            }
        }
        Ok(())
    })?;

    let last_row = stream.to_vec(&out.slice(15 * 2048..16 * 2048)?)?.wait()?;
    for (at, (found, column)) in last_row.iter().zip(weights[3].chunks(8192)).enumerate() {
        let expected = dot(&x[15 * 8192..], column) + x[15 * 2048 + at].to_f32();
        let is_close = (found.to_f32() - expected).abs() < 0.01 * (1.0 + expected.abs());
        ensure!(is_close, "a product is {found}, not {expected}");
    }
    Ok(sampler)
}

/// E4M3 with scales, to `bf16`.
pub fn matmul_fp8(config: &Config) -> Result<Sampler> {
    const N: usize = 8192;
    let stream = Device::open(config.clone())?.streams().compute();
    let values = [1, 2].map(|seed| random(N * N, seed, F8E4M3::from_f32));
    let (a, b, scale) =
        (stream.array_from(&values[0])?, stream.array_from(&values[1])?, stream.full(1, 0.5)?);
    let product = Matmul::new(N, N, N).transpose_b(true);
    let mut c = stream.alloc::<bf16>(N * N)?;
    let multiply = move |s: &Stream, c: &mut _| {
        s.matmul_fp8(&product, (&a, &scale), (&b, &scale), Epilogue::new(), c)
    };
    multiply(&stream, &mut c)?;

    let last_row = stream.to_vec(&c.slice(N * N - N..)?)?.wait()?;
    for (found, column) in last_row.iter().zip(values[1].chunks(N)).step_by(61) {
        let expected = 0.25 * dot(&values[0][N * N - N..], column);
        ensure!((found.to_f32() - expected).abs() < 0.25, "a product is {found}, not {expected}");
    }
    Ok(timed(stream, move |s| multiply(s, &mut c)))
}

/// Causal, in `bf16`, with the heads of Llama 3 8B.
pub fn attention(config: &Config) -> Result<Sampler> {
    let (tokens, heads, key_heads, dim) = (4096, 32, 8, 128);
    let stream = Device::open(config.clone())?.streams().compute();
    let sizes = [(1, heads), (2, key_heads), (3, key_heads)];
    let values =
        sizes.map(|(seed, heads)| random(tokens * heads * dim, seed, |x| bf16::from_f32(3.0 * x)));
    let [q, k, v] = values.each_ref().map(|values| stream.array_from(values));
    let (q, k, v, mut out) = (q?, k?, v?, stream.alloc::<bf16>(tokens * heads * dim)?);
    let shape = Attention::new([1, tokens, heads, dim], tokens).key_heads(key_heads).causal(true);
    let attend =
        move |s: &Stream, out: &mut _| s.attention(&shape, AttentionInputs::new(&q, &k, &v), out);
    attend(&stream, &mut out)?;

    // The first element of the first head, for a query in the middle.
    let (position, [q, k, v]) = (tokens / 2, &values);
    let (query, keys) =
        (&q[position * heads * dim..][..dim], k.chunks(key_heads * dim).take(position + 1));
    let weights = Vec::from_iter(keys.map(|key| (dot(query, key) / (dim as f32).sqrt()).exp()));
    let sum: f32 = weights
        .iter()
        .zip(v.iter().step_by(key_heads * dim))
        .map(|(weight, v)| weight * v.to_f32())
        .sum();
    let expected = sum / weights.iter().sum::<f32>();
    let found = stream.to_vec(&out.slice(position * heads * dim..)?)?.wait()?[0];
    ensure!((found.to_f32() - expected).abs() < 0.03, "a result is {found}, not {expected}");
    Ok(timed(stream, move |s| attend(s, &mut out)))
}
