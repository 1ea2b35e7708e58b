//! Taking samples and their medians.

use std::sync::Barrier;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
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
    Box::new(move || time(&mut state, repeats, &step, &finish))
}

/// Like [`sampler`] on a thread for each of `states`, all at once, after `enter` has run on each.
/// A sample is the slowest thread's time, shared among all the steps.
pub fn sampler_on_threads<S: Send + 'static>(
    mut states: Vec<S>,
    repeats: usize,
    enter: impl Fn(&mut S) -> Result<()> + Sync + 'static,
    step: impl Fn(&mut S) -> Result<()> + Sync + 'static,
    finish: impl Fn(&mut S) -> Result<()> + Sync + 'static,
) -> Sampler {
    let (count, ready) = (states.len(), Barrier::new(states.len()));
    Box::new(move || {
        let work = |state: &mut S| {
            let entered = enter(state);
            ready.wait();
            entered.and_then(|()| time(state, repeats, &step, &finish))
        };
        std::thread::scope(|scope| {
            let threads: Vec<_> = states.iter_mut().map(|one| scope.spawn(|| work(one))).collect();
            threads.into_iter().try_fold(0.0, |most: f64, thread| {
                let time = thread.join().map_err(|_| anyhow!("a thread panicked"))??;
                Ok(most.max(time / count as f64))
            })
        })
    })
}

fn time<S>(
    state: &mut S,
    repeats: usize,
    step: impl Fn(&mut S) -> Result<()>,
    finish: impl Fn(&mut S) -> Result<()>,
) -> Result<f64> {
    let start = Instant::now();
    (0..repeats).try_for_each(|_| step(state))?;
    finish(state)?;
    Ok(start.elapsed().as_secs_f64() * 1e6 / repeats as f64)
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
