//! What the host pays for a product whose number of rows is new, as it is at most steps of a server.

use std::time::Instant;

use anabranch::{Config, Device, Epilogue, Matmul, Tuning, bf16};
use anyhow::{Context, Result, ensure};

use crate::Sampler;

/// The outputs and inputs of each product in a layer of Llama 3.2 1B, and whether it has a residual.
const LAYER: [(usize, usize, bool); 4] =
    [(3072, 2048, false), (2048, 2048, true), (16_384, 2048, false), (2048, 8192, true)];
const FEWEST_ROWS: usize = 17;
const MOST_ROWS: usize = 4096;
const COUNTS: usize = MOST_ROWS + 1 - FEWEST_ROWS;
/// It has no factor in common with `COUNTS`, so each count comes once.
const STRIDE: usize = 1237;

/// A sample is the median time of a call, over the layer's products at eight row counts that are new.
pub fn new_rows(config: &Config) -> Result<Sampler> {
    let mut config = config.clone();
    config.tuning = Tuning::Stored;
    let stream = Device::open(config)?.streams().compute();
    let x = stream.full(MOST_ROWS * 8192, bf16::ONE)?;
    let weights = stream.full(16_384 * 2048, bf16::ONE)?;
    let residual = stream.full(MOST_ROWS * 2048, bf16::from_f32(1024.0))?;
    let mut out = stream.alloc::<bf16>(MOST_ROWS * 16_384)?;
    let mut counts = (0..COUNTS).map(|turn| FEWEST_ROWS + turn * STRIDE % COUNTS);
    let per_sample = if stream.device().is_gpu() { 8 } else { 1 };
    Ok(Box::new(move || {
        let mut times = Vec::new();
        for _ in 0..per_sample {
            let m = counts.next().context("every row count has been used")?;
            for (n, k, has_residual) in LAYER {
                let (a, b) = (x.slice(..m * k)?, weights.slice(..n * k)?);
                let (added, mut c) = (residual.slice(..m * 2048)?, out.slice_mut(..m * n)?);
                let epilogue = Epilogue::new();
                let epilogue = if has_residual { epilogue.residual(&added) } else { epilogue };
                let (product, start) = (Matmul::new(m, n, k).transpose_b(true), Instant::now());
                stream.matmul_fused(&product, &a, &b, epilogue, &mut c)?;
                times.push(start.elapsed().as_secs_f64() * 1e6);

                let expected = bf16::from_f32((k + 1024 * usize::from(has_residual)) as f32);
                let ends = [stream.min(&c)?.wait()?, stream.max(&c)?.wait()?];
                ensure!(ends == [Some(expected); 2], "{m}×{n}×{k} gave {ends:?}");
            }
        }
        times.sort_by(f64::total_cmp);
        Ok(times[times.len() / 2])
    }))
}
