//! A training step of the small CNN.

use anabranch::{Config, Device, DeviceSelector, Graph, Stream};
use anabranch_models::{Batch, Cnn, CnnWeights, Example};
use anyhow::{Result, ensure};

use crate::{Sampler, noise, sampler};

const BATCH: usize = 128;
const CHECKED_STEPS: usize = 5;

/// A network and a batch of random examples, on a device of their own.
fn prepared(config: Config, tf32: bool) -> Result<(Cnn, Batch)> {
    let device = Device::open(config)?;
    let (pixels, labels) = (noise(BATCH * 784, 8), noise(BATCH, 9));
    let examples: Vec<Example> =
        pixels.as_chunks().0.iter().zip(labels.iter().map(|label| label % 10)).collect();
    let mut batch = Batch::new(&device, BATCH)?;
    batch.load(&examples)?;
    Ok((Cnn::new(&device, &CnnWeights::random(1))?.tf32(tf32), batch))
}

/// The loss after `CHECKED_STEPS` eager steps on the CPU, by when it has fallen by 0.19.
fn expected_loss() -> Result<f32> {
    let mut on_cpu = Config::default();
    on_cpu.device = DeviceSelector::Cpu;
    let (mut cnn, batch) = prepared(on_cpu, false)?;
    let stream = cnn.device().streams().compute();
    (0..CHECKED_STEPS).try_for_each(|_| cnn.step(&stream, &batch))?;
    Ok(cnn.loss()?)
}

/// A network that takes steps, by replaying a graph unless it is `eager`.
struct Stepper {
    cnn: Cnn,
    batch: Batch,
    stream: Stream,
    graph: Graph,
    eager: bool,
}

impl Stepper {
    fn step(&mut self) -> Result<()> {
        match self.eager {
            true => Ok(self.cnn.step(&self.stream, &self.batch)?),
            false => Ok(self.stream.replay(&self.graph)?),
        }
    }
}

/// A stepper that has reached the `expected` loss.
fn checked(config: &Config, tf32: bool, eager: bool, expected: f32) -> Result<Stepper> {
    let (mut cnn, batch) = prepared(config.clone(), tf32)?;
    let stream = cnn.device().streams().compute();
    let graph = stream.device().capture(|stream| cnn.step(stream, &batch))?;
    let mut stepper = Stepper { cnn, batch, stream, graph, eager };
    (0..CHECKED_STEPS).try_for_each(|_| stepper.step())?;
    // Rounding to TF32 moves the loss by up to 0.002, depending on the plans.
    let (loss, limit) = (stepper.cnn.loss()?, if tf32 { 5e-3 } else { 1e-3 });
    ensure!(
        (loss - expected).abs() < limit,
        "the loss is {loss} with TF32 {}, but {expected} in eager steps on the CPU",
        if tf32 { "on" } else { "off" }
    );
    Ok(stepper)
}

/// The convolutions may use TF32, as PyTorch's do by default.
pub(crate) fn train_step(config: &Config, eager: bool) -> Result<Sampler> {
    let expected = expected_loss()?;
    // A lost data gradient moves the loss by only 0.003, so the step is also checked without TF32.
    checked(config, false, eager, expected)?;
    let stepper = checked(config, true, eager, expected)?;
    let repeats = if stepper.stream.device().is_gpu() { 100 } else { 10 };
    Ok(sampler(stepper, repeats, Stepper::step, |stepper| Ok(stepper.stream.synchronize()?)))
}
