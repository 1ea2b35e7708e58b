//! A ResNet's parameters on the host, ready for inference.

use std::fmt;

use super::architecture::{BlockShape, CLASSES, ConvShape, STEM};
use super::checkpoint::{Checkpoint, all_finite};
use super::{Architecture, WeightsError};

/// PyTorch's default, which checkpoints do not record.
const BATCH_NORM_EPSILON: f64 = 1e-5;

/// The parameters of a 1000-class ResNet, with each batch norm folded into its convolution.
///
/// ```
/// use anabranch_models::{Architecture, ResNetWeights};
///
/// let weights = ResNetWeights::random(Architecture::ResNet18, 7);
/// assert_eq!(weights.architecture().name(), "resnet18");
/// ```
#[derive(Clone, PartialEq)]
pub struct ResNetWeights {
    architecture: Architecture,
    pub(crate) stem: ConvWeights,
    pub(crate) blocks: Vec<BlockWeights>,
    /// Laid out as `[class, feature]`.
    pub(crate) fc_weight: Vec<f32>,
    pub(crate) fc_bias: Vec<f32>,
}

/// A residual block: `relu(convs(x) + shortcut(x))`, with a ReLU between the convolutions.
#[derive(Clone, PartialEq)]
pub(crate) struct BlockWeights {
    pub convs: Vec<ConvWeights>,
    /// `None` where the shortcut is the identity.
    pub shortcut: Option<ConvWeights>,
}

/// A square convolution with a bias.
#[derive(Clone, PartialEq)]
pub(crate) struct ConvWeights {
    pub out_channels: usize,
    pub in_channels: usize,
    pub size: usize,
    pub stride: usize,
    pub padding: usize,
    /// Laid out as `[output, row, column, input]`.
    pub filter: Vec<f32>,
    pub bias: Vec<f32>,
}

impl ResNetWeights {
    /// Reads a safetensors file with timm's or torchvision's tensor names, in f32, f16 or bf16,
    /// and detects its architecture.
    ///
    /// # Errors
    ///
    /// Fails unless the file holds exactly a 1000-class ResNet-18 or ResNet-50 with finite values.
    pub fn from_safetensors(bytes: &[u8]) -> Result<Self, WeightsError> {
        let mut checkpoint = Checkpoint::parse(bytes)?;
        let bottleneck = checkpoint.names().any(|name| name.ends_with(".conv3.weight"));
        let architecture = if bottleneck { Architecture::ResNet50 } else { Architecture::ResNet18 };

        let stem = ConvWeights::read(&mut checkpoint, "conv1", "bn1", STEM)?;
        let blocks = architecture
            .blocks()
            .iter()
            .map(|block| BlockWeights::read(&mut checkpoint, block))
            .collect::<Result<_, _>>()?;
        let fc_weight = checkpoint.take("fc.weight", &[CLASSES, architecture.features()])?;
        let fc_bias = checkpoint.take("fc.bias", &[CLASSES])?;

        // ResNet-34 has every tensor of ResNet-18, and ResNet-101 every tensor of ResNet-50, so
        // only what is left over tells them apart.
        if let Some(name) = checkpoint.names().find(|name| !name.ends_with(".num_batches_tracked"))
        {
            return Err(WeightsError::UnexpectedTensor { name: name.to_owned(), architecture });
        }
        Ok(Self { architecture, stem, blocks, fc_weight, fc_bias })
    }

    /// Makes untrained weights for benchmarks and tests. A seed gives the same weights everywhere.
    ///
    /// Activations stay about as large as the input in every layer, well within the range of f16.
    pub fn random(architecture: Architecture, seed: u64) -> Self {
        let mut rng = SplitMix64(seed);
        let stem = ConvWeights::random(&mut rng, STEM, 1.0);
        let blocks = architecture
            .blocks()
            .iter()
            .map(|block| BlockWeights::random(&mut rng, block))
            .collect();
        let features = architecture.features();
        let fc_weight = rng.uniform(CLASSES * features, (3.0 / features as f32).sqrt());
        let fc_bias = rng.uniform(CLASSES, RANDOM_BIAS);
        Self { architecture, stem, blocks, fc_weight, fc_bias }
    }

    /// The network that these weights belong to.
    pub fn architecture(&self) -> Architecture {
        self.architecture
    }
}

impl fmt::Debug for ResNetWeights {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResNetWeights")
            .field("architecture", &self.architecture)
            .finish_non_exhaustive()
    }
}

impl BlockWeights {
    fn read(checkpoint: &mut Checkpoint, block: &BlockShape) -> Result<Self, WeightsError> {
        let mut read = |conv: &str, norm: &str, shape| {
            let [conv, norm] = [conv, norm].map(|layer| format!("{}.{layer}", block.name));
            ConvWeights::read(checkpoint, &conv, &norm, shape)
        };
        let convs = (1..)
            .zip(&block.convs)
            .map(|(n, &shape)| read(&format!("conv{n}"), &format!("bn{n}"), shape))
            .collect::<Result<_, _>>()?;
        let shortcut =
            block.shortcut.map(|shape| read("downsample.0", "downsample.1", shape)).transpose()?;
        Ok(Self { convs, shortcut })
    }

    fn random(rng: &mut SplitMix64, block: &BlockShape) -> Self {
        // A branch at full strength would double the variance in every block.
        let gain = |n| if n == block.convs.len() { 0.25 } else { 1.0 };
        let convs = (1..).zip(&block.convs);
        Self {
            convs: convs.map(|(n, &shape)| ConvWeights::random(rng, shape, gain(n))).collect(),
            shortcut: block.shortcut.map(|shape| ConvWeights::random(rng, shape, 1.0)),
        }
    }
}

impl ConvWeights {
    fn new(shape: ConvShape, filter: Vec<f32>, bias: Vec<f32>) -> Self {
        let ConvShape { in_channels, out_channels, size, stride } = shape;
        Self { out_channels, in_channels, size, stride, padding: size / 2, filter, bias }
    }

    /// Reads the convolution named `conv` and folds the batch norm named `norm` into it.
    fn read(
        checkpoint: &mut Checkpoint,
        conv: &str,
        norm: &str,
        shape: ConvShape,
    ) -> Result<Self, WeightsError> {
        let ConvShape { in_channels, out_channels, size, .. } = shape;
        let source =
            checkpoint.take(&format!("{conv}.weight"), &[out_channels, in_channels, size, size])?;
        let mut take = |field| checkpoint.take(&format!("{norm}.{field}"), &[out_channels]);
        let (gamma, beta) = (take("weight")?, take("bias")?);
        let (mean, variance) = (take("running_mean")?, take("running_var")?);

        let taps = size * size;
        let mut filter = Vec::with_capacity(source.len());
        let mut bias = Vec::with_capacity(out_channels);
        for (output, planes) in source.chunks_exact(shape.fan_in()).enumerate() {
            let deviation = (f64::from(variance[output]) + BATCH_NORM_EPSILON).sqrt();
            let scale = f64::from(gamma[output]) / deviation;
            for tap in 0..taps {
                let inputs = planes.chunks_exact(taps);
                filter.extend(inputs.map(|plane| (f64::from(plane[tap]) * scale) as f32));
            }
            bias.push((f64::from(beta[output]) - f64::from(mean[output]) * scale) as f32);
        }
        if !all_finite(&filter) || !all_finite(&bias) {
            return Err(WeightsError::InvalidBatchNorm { name: norm.to_owned() });
        }
        Ok(Self::new(shape, filter, bias))
    }

    /// He's uniform initialisation, which keeps the signal's size through a ReLU, times `gain`.
    fn random(rng: &mut SplitMix64, shape: ConvShape, gain: f32) -> Self {
        let bound = gain * (6.0 / shape.fan_in() as f32).sqrt();
        let filter = rng.uniform(shape.out_channels * shape.fan_in(), bound);
        Self::new(shape, filter, rng.uniform(shape.out_channels, RANDOM_BIAS))
    }
}

/// The bound of random biases: small, but enough for a test to notice one that is dropped.
const RANDOM_BIAS: f32 = 0.1;

/// Steele, Lea and Flood's generator.
struct SplitMix64(u64);

impl SplitMix64 {
    fn next(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let z = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let z = (z ^ (z >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        z ^ (z >> 31)
    }

    /// Draws `count` values from `-bound..bound`.
    fn uniform(&mut self, count: usize, bound: f32) -> Vec<f32> {
        let step = bound / (1 << 23) as f32;
        (0..count).map(|_| (self.next() as i64 >> 40) as f32 * step).collect()
    }
}

#[cfg(test)]
mod tests;
