//! The network's parameters: one flat array, and its translation to PyTorch's tensors.

use std::fmt;
use std::ops::Range;

use safetensors::Dtype;
use safetensors::tensor::TensorView;

use super::{CLASSES, FEATURES, HIDDEN, NARROW, WIDE};

const fn after(before: Range<usize>, len: usize) -> Range<usize> {
    before.end..before.end + len
}

// Each of these starts at a multiple of 256 bytes, which the libraries' fastest routines need.

/// A row of channels for each of the nine taps, then one of biases.
pub(super) const CONV1: Range<usize> = 0..10 * NARROW;
pub(super) const CONV2_WEIGHT: Range<usize> = after(CONV1, WIDE * 9 * NARROW);
pub(super) const CONV2_BIAS: Range<usize> = after(CONV2_WEIGHT, WIDE);
pub(super) const FC1_WEIGHT: Range<usize> = after(CONV2_BIAS, HIDDEN * FEATURES);
/// The first dense layer's biases, then the second's weights and biases.
pub(super) const HEAD: Range<usize> = after(FC1_WEIGHT, HIDDEN + CLASSES * HIDDEN + CLASSES);
pub(super) const PARAMETERS: usize = HEAD.end;

/// One of PyTorch's layers, and where its parameters lie in the flat array.
struct Layer {
    name: &'static str,
    shape: &'static [usize],
    /// The place of the weight for an output and one of its inputs, as PyTorch counts those.
    weight: fn(usize, usize) -> usize,
    biases: usize,
}

const LAYERS: [Layer; 4] = [
    Layer {
        name: "conv1",
        shape: &[NARROW, 1, 3, 3],
        weight: |output, tap| CONV1.start + tap * NARROW + output,
        biases: CONV1.end - NARROW,
    },
    Layer {
        name: "conv2",
        shape: &[WIDE, NARROW, 3, 3],
        weight: |output, input| CONV2_WEIGHT.start + channels_last(output, input, NARROW, 9),
        biases: CONV2_BIAS.start,
    },
    Layer {
        name: "fc1",
        shape: &[HIDDEN, FEATURES],
        weight: |output, input| {
            FC1_WEIGHT.start + channels_last(output, input, WIDE, FEATURES / WIDE)
        },
        biases: HEAD.start,
    },
    Layer {
        name: "fc2",
        shape: &[CLASSES, HIDDEN],
        weight: |output, input| HEAD.start + HIDDEN + output * HIDDEN + input,
        biases: HEAD.end - CLASSES,
    },
];

fn channels_last(output: usize, input: usize, channels: usize, places: usize) -> usize {
    (output * places + input % places) * channels + input / places
}

impl Layer {
    fn inputs(&self) -> usize {
        self.shape[1..].iter().product()
    }

    fn weight_places(&self) -> impl Iterator<Item = usize> {
        let inputs = self.inputs();
        (0..self.shape[0] * inputs).map(move |index| (self.weight)(index / inputs, index % inputs))
    }

    fn bias_places(&self) -> Range<usize> {
        self.biases..self.biases + self.shape[0]
    }
}

/// A value on the host for each parameter of a [`Cnn`](super::Cnn).
#[derive(Clone, PartialEq)]
pub struct CnnWeights(pub(super) Vec<f32>);

impl CnnWeights {
    /// Weights to start training from. They are uniform within ±√(6/inputs) before a ReLU, which is
    /// He's rule, and ±√(1/inputs) in the last layer. Biases are zero. A seed gives the same weights
    /// on every machine.
    pub fn random(seed: u64) -> Self {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut values = vec![0.0; PARAMETERS];
        for (layer, gain) in LAYERS.iter().zip([6.0, 6.0, 6.0, 1.0]) {
            let bound = (gain / layer.inputs() as f32).sqrt();
            for place in layer.weight_places() {
                values[place] = bound * (f32::from(rng.i16(..)) / 32768.0);
            }
        }
        Self(values)
    }

    /// The name, shape and values of each tensor, as in the `state_dict` of a PyTorch module with
    /// layers `conv1`, `conv2`, `fc1` and `fc2`.
    pub fn tensors(&self) -> impl Iterator<Item = (String, &'static [usize], Vec<f32>)> {
        LAYERS.iter().flat_map(|layer| {
            let weights = layer.weight_places().map(|place| self.0[place]).collect();
            let biases = self.0[layer.bias_places()].to_vec();
            [
                (format!("{}.weight", layer.name), layer.shape, weights),
                (format!("{}.bias", layer.name), &layer.shape[..1], biases),
            ]
        })
    }

    /// The [tensors](Self::tensors) as a safetensors file.
    pub fn to_safetensors(&self) -> Vec<u8> {
        let tensors: Vec<_> = self.tensors().collect();
        let views = tensors.iter().map(|(name, shape, values)| {
            let view = TensorView::new(Dtype::F32, shape.to_vec(), bytemuck::cast_slice(values));
            (name, view.expect("each tensor fills its shape"))
        });
        safetensors::serialize(views, None).expect("the header is small and valid")
    }
}

impl fmt::Debug for CnnWeights {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "CnnWeights({} values)", self.0.len())
    }
}
