//! A training step of the small CNN.

use anabranch::{Config, Device, DeviceSelector};
use anabranch_models::{Batch, Cnn, CnnWeights, Example};
use anyhow::{Result, ensure};

use crate::{Sampler, noise, sampler};

const BATCH: usize = 128;

/// A network and a batch of random examples, on a device of their own.
fn prepared(config: Config) -> Result<(Cnn, Batch)> {
    let device = Device::open(config)?;
    let (pixels, labels) = (noise(BATCH * 784, 8), noise(BATCH, 9));
    let examples: Vec<Example> =
        pixels.as_chunks().0.iter().zip(labels.iter().map(|label| label % 10)).collect();
    let mut batch = Batch::new(&device, BATCH)?;
    batch.load(&examples)?;
    Ok((Cnn::new(&device, &CnnWeights::random(1))?.tf32(true), batch))
}

/// The convolutions may use TF32, as PyTorch's do by default.
pub(crate) fn train_step(config: &Config) -> Result<Sampler> {
    let (mut cnn, batch) = prepared(config.clone())?;
    let stream = cnn.device().streams().compute();
    let graph = stream.device().capture(|stream| cnn.step(stream, &batch))?;

    let mut on_cpu = Config::default();
    on_cpu.device = DeviceSelector::Cpu;
    let (mut reference, same_batch) = prepared(on_cpu)?;
    for _ in 0..5 {
        stream.replay(&graph)?;
        reference.step(&reference.device().streams().compute(), &same_batch)?;
    }
    let (loss, expected) = (cnn.loss()?, reference.loss()?);
    // The loss has fallen by 0.19. Rounding to TF32 moves it by up to 0.002, depending on the plans.
    ensure!(
        (loss - expected).abs() < 5e-3,
        "the loss is {loss}, but {expected} in eager steps on the CPU"
    );
    let repeats = if stream.device().is_gpu() { 100 } else { 10 };
    Ok(sampler(
        stream,
        repeats,
        move |stream| Ok(stream.replay(&graph)?),
        |stream| Ok(stream.synchronize()?),
    ))
}
