//! The built-in operations, on 1 GiB.

use anabranch::{Array, Config, Device, Number, Stream};
use anyhow::{Result, ensure};

use crate::{Sampler, sampler};

const LEN: usize = 1 << 28;

/// A stream, and an array of the bits of random floats in (0, 1].
fn random<T: Number>(config: &Config) -> Result<(Stream, Array<T>)> {
    let stream = Device::open(config.clone())?.streams().compute();
    let mut array = stream.alloc::<T>(LEN)?;
    stream.uniform(&mut stream.rng(1)?, &mut array.view_mut().cast()?)?;
    Ok((stream, array))
}

fn range<T: Number>((stream, array): &(Stream, Array<T>)) -> Result<[Option<T>; 2]> {
    Ok([stream.min(array)?.wait()?, stream.max(array)?.wait()?])
}

/// Runs `step` once, checks the array's least and greatest values, and then times it.
fn timed<T: Number>(
    mut state: (Stream, Array<T>),
    step: impl Fn(&mut (Stream, Array<T>)) -> Result<()> + 'static,
    right: impl Fn(T, T) -> bool,
) -> Result<Sampler> {
    step(&mut state)?;
    ensure!(
        matches!(range(&state)?, [Some(least), Some(most)] if right(least, most)),
        "the result is wrong"
    );
    let repeats = if state.0.device().is_gpu() { 20 } else { 1 };
    Ok(sampler(state, repeats, step, |(stream, _)| Ok(stream.synchronize()?)))
}

pub(crate) fn fill(config: &Config) -> Result<Sampler> {
    const VALUE: i32 = 0x1234_5678;
    timed(
        random(config)?,
        |(stream, x)| Ok(stream.fill(x, VALUE)?),
        |least, most| [least, most] == [VALUE; 2],
    )
}

pub(crate) fn add(config: &Config) -> Result<Sampler> {
    let state = random::<i32>(config)?;
    let before = range(&state)?;
    timed(
        state,
        |(stream, x)| Ok(stream.add_scalar(x, 3)?),
        |least, most| [Some(least - 3), Some(most - 3)] == before,
    )
}

pub(crate) fn min(config: &Config) -> Result<Sampler> {
    let mut state = random::<i32>(config)?;
    state.0.fill(&mut state.1.slice_mut(LEN - 7..LEN - 6)?, -5)?;
    timed(state, |(stream, x)| Ok(stream.min(x).map(drop)?), |least, _| least == -5)
}

pub(crate) fn uniform(config: &Config) -> Result<Sampler> {
    let mut state = random::<f32>(config)?;
    state.0.zero(&mut state.1)?;
    let rng = std::cell::RefCell::new(state.0.rng(2)?);
    let right = |least, most| least > 0.0 && least < 1e-6 && most > 0.999 && most <= 1.0;
    timed(state, move |(stream, x)| Ok(stream.uniform(&mut rng.borrow_mut(), x)?), right)
}

pub(crate) fn sequence(config: &Config) -> Result<Sampler> {
    timed(
        random(config)?,
        |(stream, x)| Ok(stream.sequence(x, 0)?),
        |least, most| [least, most] == [0, LEN as i32 - 1],
    )
}
