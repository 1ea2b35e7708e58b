//! A ResNet on a device.

use std::fmt;

use anabranch::{
    Array, AsView, AsViewMut, Conv2d, Device, Epilogue, Error, Layout, Matmul, Result, Stream, f16,
};

use super::architecture::CLASSES;
use super::kernels::{Kernels, Value};
use super::stem::{self, CELL, FOLDED, SIDE};
use super::weights::{BlockWeights, ConvWeights, ResNetWeights};

/// The type in which weights and activations are stored. Sums are always made in `f32`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Precision {
    /// 32-bit floats, with no rounding to TF32.
    #[default]
    F32,
    /// 16-bit floats.
    F16,
}

/// A ResNet whose weights are on a device.
pub struct ResNet {
    device: Device,
    layers: Typed,
}

enum Typed {
    F32(Layers<f32>),
    F16(Layers<f16>),
}

impl ResNet {
    /// The bytes of one image: 224 rows of 224 RGB pixels.
    pub const IMAGE_BYTES: usize = SIDE * SIDE * 3;
    /// The logits for one image.
    pub const CLASSES: usize = CLASSES;

    /// Uploads the weights and loads the kernels.
    pub fn new(device: &Device, weights: &ResNetWeights, precision: Precision) -> Result<Self> {
        Self::with_stem(device, weights, precision, device.is_gpu())
    }

    fn with_stem(
        device: &Device,
        weights: &ResNetWeights,
        precision: Precision,
        folded: bool,
    ) -> Result<Self> {
        let layers = match precision {
            Precision::F32 => Typed::F32(Layers::new(device, weights, folded)?),
            Precision::F16 => Typed::F16(Layers::new(device, weights, folded)?),
        };
        Ok(Self { device: device.clone(), layers })
    }

    /// The device that holds the weights.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// Computes the logits of a batch of images.
    pub fn forward(
        &self,
        stream: &Stream,
        pixels: &impl AsView<u8>,
        logits: &mut impl AsViewMut<f32>,
    ) -> Result<()> {
        let (batch, room) = (batch_of(pixels.as_view().len())?, logits.as_view().len());
        if room != batch * CLASSES {
            return Err(Error::other(format!(
                "{batch} images have {} logits, not {room}",
                batch * CLASSES
            )));
        }
        match &self.layers {
            Typed::F32(layers) => layers.forward(stream, batch, pixels, logits),
            Typed::F16(layers) => layers.forward(stream, batch, pixels, logits),
        }
    }
}

impl fmt::Debug for ResNet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ResNet(on {})", self.device)
    }
}

pub(super) fn batch_of(bytes: usize) -> Result<usize> {
    match bytes % ResNet::IMAGE_BYTES {
        0 => Ok(bytes / ResNet::IMAGE_BYTES),
        _ => Err(Error::other(format!("{bytes} bytes are not whole 224×224 RGB images"))),
    }
}

struct Layers<T: Value> {
    kernels: Kernels<T>,
    stem: Conv<T>,
    /// The rows and columns that `stem` sees.
    stem_input: [usize; 2],
    blocks: Vec<Block<T>>,
    features: usize,
    fc_weight: Array<T>,
    fc_bias: Array<T>,
}

struct Block<T> {
    convs: Vec<Conv<T>>,
    shortcut: Option<Conv<T>>,
}

struct Conv<T> {
    shape: [usize; 4],
    stride: usize,
    padding: usize,
    filter: Array<T>,
    bias: Array<T>,
}

/// A batch of images, channels last.
struct Images<T> {
    values: Array<T>,
    batch: usize,
    size: [usize; 2],
}

fn upload<T: Value>(stream: &Stream, values: &[f32]) -> Result<Array<T>> {
    stream.array_from(&values.iter().map(|&value| T::narrow(value)).collect::<Vec<_>>())
}

impl<T: Value> Layers<T> {
    fn new(device: &Device, weights: &ResNetWeights, folded: bool) -> Result<Self> {
        let stream = &device.streams().upload();
        let (stem, stem_input) = if folded {
            let (shape, filter, bias) = stem::fold(&weights.stem);
            let (filter, bias) = (upload(stream, &filter)?, upload(stream, &bias)?);
            (
                Conv { shape, stride: 1, padding: 0, filter, bias },
                [FOLDED[0], FOLDED[1] * CELL / shape[1]],
            )
        } else {
            (Conv::new(stream, &weights.stem)?, [SIDE; 2])
        };
        Ok(Self {
            kernels: Kernels::load(device, folded)?,
            stem,
            stem_input,
            blocks: weights
                .blocks
                .iter()
                .map(|block| Block::new(stream, block))
                .collect::<Result<_>>()?,
            features: weights.architecture().features(),
            fc_weight: upload(stream, &weights.fc_weight)?,
            fc_bias: upload(stream, &weights.fc_bias)?,
        })
    }

    fn forward(
        &self,
        stream: &Stream,
        batch: usize,
        pixels: &impl AsView<u8>,
        logits: &mut impl AsViewMut<f32>,
    ) -> Result<()> {
        let mut x = Images {
            values: self.kernels.normalise(stream, pixels)?,
            batch,
            size: self.stem_input,
        };
        x = self.stem.apply(stream, &x, Epilogue::new().relu())?;
        x = Images {
            values: self.kernels.max_pool(stream, &x.values)?,
            batch,
            size: [SIDE / 4; 2],
        };
        for block in &self.blocks {
            x = block.apply(stream, &x)?;
        }
        let features = self.kernels.mean_pool(stream, &x.values, self.features)?;
        let mut scores = stream.alloc(batch * CLASSES)?;
        let dense = Matmul::new(batch, CLASSES, self.features).transpose_b(true);
        stream.matmul_fused(
            &dense,
            &features,
            &self.fc_weight,
            Epilogue::new().bias(&self.fc_bias),
            &mut scores,
        )?;
        self.kernels.to_f32(stream, &scores, logits)
    }
}

impl<T: Value> Block<T> {
    fn new(stream: &Stream, weights: &BlockWeights) -> Result<Self> {
        Ok(Self {
            convs: weights
                .convs
                .iter()
                .map(|conv| Conv::new(stream, conv))
                .collect::<Result<_>>()?,
            shortcut: weights.shortcut.as_ref().map(|conv| Conv::new(stream, conv)).transpose()?,
        })
    }

    /// Written in one line of work. In a graph, the shortcut runs beside the other convolutions.
    fn apply(&self, stream: &Stream, x: &Images<T>) -> Result<Images<T>> {
        let relu = Epilogue::new().relu();
        let shortcut = self
            .shortcut
            .as_ref()
            .map(|conv| conv.apply(stream, x, Epilogue::new()))
            .transpose()?;
        let last = self.convs.len() - 1;
        let mut y = self.convs[0].apply(stream, x, relu)?;
        for conv in &self.convs[1..last] {
            y = conv.apply(stream, &y, relu)?;
        }
        self.convs[last].apply(stream, &y, relu.residual(&shortcut.as_ref().unwrap_or(x).values))
    }
}

impl<T: Value> Conv<T> {
    fn new(stream: &Stream, weights: &ConvWeights) -> Result<Self> {
        let ConvWeights { out_channels, in_channels, size, stride, padding, .. } = *weights;
        let (filter, bias) = (upload(stream, &weights.filter)?, upload(stream, &weights.bias)?);
        Ok(Self { shape: [out_channels, in_channels, size, size], stride, padding, filter, bias })
    }

    fn apply(&self, stream: &Stream, x: &Images<T>, epilogue: Epilogue<T>) -> Result<Images<T>> {
        let conv = Conv2d::new([x.batch, self.shape[1], x.size[0], x.size[1]], self.shape)
            .stride([self.stride; 2])
            .padding([self.padding; 2])
            .layout(Layout::Nhwc);
        let mut values = stream.alloc(conv.output_len()?)?;
        stream.conv2d_fused(
            &conv,
            &x.values,
            &self.filter,
            epilogue.bias(&self.bias),
            &mut values,
        )?;
        let [batch, _, rows, columns] = conv.output_shape()?;
        Ok(Images { values, batch, size: [rows, columns] })
    }
}

#[cfg(test)]
mod tests {
    use anabranch::{Config, DeviceSelector, Tuning};

    use super::*;
    use crate::{Architecture, Classifier};

    fn open(chosen: bool) -> Device {
        let mut config = Config::from_env().unwrap();
        if !chosen || config.device == DeviceSelector::Auto {
            config.device = DeviceSelector::Cpu;
        }
        config.tuning = Tuning::Off;
        Device::open(config).unwrap()
    }

    fn distance(actual: &[f32], expected: &[f32]) -> f32 {
        assert_eq!(actual.len(), expected.len());
        let squares: f32 = actual.iter().zip(expected).map(|(a, e)| (a - e).powi(2)).sum();
        (squares / expected.iter().map(|e| e * e).sum::<f32>()).sqrt()
    }

    #[test]
    fn folded_batches_in_graphs_match_the_plain_network_on_the_cpu() {
        let weights = ResNetWeights::random(Architecture::ResNet18, 3);
        let pixels: Vec<u8> =
            (0..2 * ResNet::IMAGE_BYTES).map(|i| (i * i / 1009 % 251) as u8).collect();
        let cpu = open(false).streams().compute();
        let mut logits = cpu.alloc(2 * CLASSES).unwrap();
        let plain = ResNet::with_stem(cpu.device(), &weights, Precision::F32, false).unwrap();
        plain.forward(&cpu, &cpu.array_from(&pixels).unwrap(), &mut logits).unwrap();
        let expected = cpu.to_vec(&logits).unwrap().wait().unwrap();
        assert!(
            distance(&expected[..CLASSES], &expected[CLASSES..]) > 1e-3,
            "the images must differ"
        );

        for (precision, tolerance) in [(Precision::F32, 1e-5), (Precision::F16, 5e-3)] {
            let mut classifier =
                Classifier::new(ResNet::with_stem(&open(true), &weights, precision, true).unwrap());
            let batches = [1..2, 0..2, 0..1, 0..0];
            let submit = |images: &std::ops::Range<usize>| {
                classifier
                    .submit(
                        &pixels
                            [images.start * ResNet::IMAGE_BYTES..images.end * ResNet::IMAGE_BYTES],
                    )
                    .unwrap()
            };
            let pending: Vec<_> = batches.iter().map(submit).collect();
            let actual: Vec<f32> =
                pending.into_iter().flat_map(|logits| logits.wait().unwrap()).collect();
            let expected: Vec<f32> = batches
                .into_iter()
                .flat_map(|at| &expected[at.start * CLASSES..at.end * CLASSES])
                .copied()
                .collect();
            assert!(
                distance(&actual, &expected) < tolerance,
                "{precision:?}: {}",
                distance(&actual, &expected)
            );
        }
    }

    #[test]
    fn partial_images_are_refused() {
        let network = ResNet::new(
            &open(false),
            &ResNetWeights::random(Architecture::ResNet18, 3),
            Precision::F32,
        );
        let error = Classifier::new(network.unwrap()).submit(&[0; 5]).unwrap_err();
        assert!(error.to_string().contains("5 bytes are not whole"), "{error}");
    }
}
