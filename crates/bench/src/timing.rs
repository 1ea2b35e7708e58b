//! Taking samples and their medians.

use std::time::{Duration, Instant};

use anyhow::Result;
use rayon::prelude::*;

/// Takes one sample: the microseconds of one unit of work.
pub type Sampler = Box<dyn FnMut() -> Result<f64>>;

/// Times `repeats` calls of `step` and one of `finish`, which waits for the work, on the host's clock.
pub fn sampler<S: 'static>(
    mut state: S,
    repeats: usize,
    step: impl Fn(&mut S) -> Result<()> + 'static,
    finish: impl Fn(&mut S) -> Result<()> + 'static,
) -> Sampler {
    Box::new(move || {
        let start = Instant::now();
        (0..repeats).try_for_each(|_| step(&mut state))?;
        finish(&mut state)?;
        Ok(start.elapsed().as_secs_f64() * 1e6 / repeats as f64)
    })
}

/// Samples each in turn, after one round of warming up, and gives their medians. There are at least
/// 3 rounds, and up to 401 while `budget` lasts.
pub fn medians(samplers: &mut [Sampler], budget: Duration) -> Result<Vec<f64>> {
    samplers.iter_mut().try_for_each(|sampler| sampler().map(drop))?;
    let mut samples = vec![Vec::new(); samplers.len()];
    let start = Instant::now();
    for round in (0..401).take_while(|&round| round < 3 || start.elapsed() < budget) {
        // Each goes first equally often.
        for index in
            (0..samplers.len()).map(|index| (index + round) % samples.len()).collect::<Vec<_>>()
        {
            samples[index].push(samplers[index]()?);
        }
    }
    let median = |mut times: Vec<f64>| {
        times.sort_by(f64::total_cmp);
        times[times.len() / 2]
    };
    Ok(samples.into_iter().map(median).collect())
}

/// `len` bytes that look random, and differ with `seed`.
pub fn noise(len: usize, seed: u64) -> Vec<u8> {
    let mut bytes = vec![0; len];
    bytes.par_chunks_mut(8).enumerate().for_each(|(index, chunk)| {
        let word = (index as u64 ^ seed << 40).wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let word = (word ^ word >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        chunk.copy_from_slice(&(word ^ word >> 32).to_le_bytes()[..chunk.len()]);
    });
    bytes
}
