//! The forward pass, the backward pass and the optimiser.

use std::ops::Range;

use anabranch::{
    Array, Communicator, Conv2d, Device, Error, Layout, Matmul, Pending, Reduction, Result, Stream,
};

use super::kernels::{Kernels, Pooled, Verdicts};
use super::weights::{CONV1, CONV2_BIAS, CONV2_WEIGHT, FC1_WEIGHT, HEAD, PARAMETERS};
use super::{Batch, CnnWeights, FEATURES, HIDDEN, NARROW, STEM_LEN, STEM_SIDE, WIDE, WIDE_LEN};

const RATE: f32 = 0.05;
const MOMENTUM: f32 = 0.9;
/// The first dense layer's result is too small to occupy a GPU, so its long sums are cut into this
/// many products, which the head adds up.
const GPU_PARTS: usize = 28;
/// Each layer's gradients, in the order in which the backward pass finishes them. The loss goes with
/// the first.
const LAYERS: [Range<usize>; 4] =
    [HEAD.start..HEAD.end + 1, FC1_WEIGHT, CONV2_WEIGHT.start..CONV2_BIAS.end, CONV1];

/// A small network for 28×28 grey images in ten classes, with its optimiser, on one device.
///
/// Two 3×3 convolutions of 32 and 64 channels, each with ReLU and 2×2 max-pooling, lead to a dense
/// layer of 128 units with ReLU and one of 10. It learns by gradient descent on the softmax
/// cross-entropy, at a rate of 0.05 with a momentum of 0.9. [`Trainer`](super::Trainer) runs whole
/// epochs.
///
/// ```
/// use anabranch::Device;
/// use anabranch_models::{Batch, Cnn, CnnWeights};
///
/// let device = Device::global()?;
/// let mut cnn = Cnn::new(device, &CnnWeights::random(1))?;
/// let mut batch = Batch::new(device, 2)?;
/// batch.load(&[(&[0; 784], 3), (&[255; 784], 7)])?;
///
/// let step = device.capture(|s| cnn.step(s, &batch))?;
/// device.streams().compute().replay(&step)?;
/// let before = cnn.loss()?;
/// device.streams().compute().replay(&step)?;
/// assert!(cnn.loss()? < before);
/// # Ok::<(), anabranch::Error>(())
/// ```
#[derive(Debug)]
pub struct Cnn {
    kernels: Kernels,
    parameters: Array<f32>,
    velocities: Array<f32>,
    /// Laid out like the parameters, and followed by the loss.
    gradients: Array<f32>,
    tf32: bool,
    pub(super) world: Option<Communicator>,
}

/// What the backward pass needs of the forward pass.
struct Activations {
    stem: Pooled,
    features: Pooled,
    verdicts: Verdicts,
}

impl Cnn {
    /// Loads the kernels and uploads the weights.
    pub fn new(device: &Device, weights: &CnnWeights) -> Result<Self> {
        let s = device.streams().compute();
        Ok(Self {
            kernels: Kernels::load(device)?,
            parameters: s.array_from(&weights.0)?,
            velocities: s.zeros(PARAMETERS)?,
            gradients: s.zeros(PARAMETERS + 1)?,
            tf32: true,
            world: None,
        })
    }

    /// One rank's copy of a network that all ranks of `world` train together, from rank 0's `weights`.
    ///
    /// The ranks add up their gradients in each step, so their weights stay identical. Each layer's
    /// all-reduce overlaps the rest of the backward pass.
    pub fn data_parallel(world: &Communicator, weights: &CnnWeights) -> Result<Self> {
        let mut cnn = Self::new(world.device(), weights)?;
        world.device().streams().compute().broadcast(world, 0, &mut cnn.parameters)?;
        Ok(Self { world: Some(world.clone()), ..cnn })
    }

    /// Whether a GPU may round the second convolution's inputs to TF32. As in PyTorch, it may by
    /// default, and the dense layers never do.
    #[must_use]
    pub fn tf32(self, tf32: bool) -> Self {
        Self { tf32, ..self }
    }

    /// The device that the network is on.
    pub fn device(&self) -> &Device {
        self.parameters.device()
    }

    /// Issues the forward pass, and gives each example's likeliest class.
    pub fn classify(&self, s: &Stream, batch: &Batch) -> Result<Array<u8>> {
        Ok(self.forward(s, batch, 1.0)?.verdicts.guesses)
    }

    /// Issues one step of training on the batch's mean loss: forward, backward and update.
    ///
    /// If the network is [data-parallel](Self::data_parallel), all ranks' batches must be equally long.
    pub fn step(&mut self, s: &Stream, batch: &Batch) -> Result<()> {
        let ranks = self.world.as_ref().map_or(1, Communicator::size);
        self.step_on_share(s, batch, ranks * batch.len())
    }

    /// A step on `total` examples, of which this rank has those in `batch`, if any.
    pub(super) fn step_on_share(&mut self, s: &Stream, batch: &Batch, total: usize) -> Result<()> {
        if total == 0 {
            return Err(Error::other("a step needs at least one example"));
        }
        if batch.is_empty() {
            s.zero(&mut self.gradients)?;
            LAYERS
                .into_iter()
                .try_for_each(|layer| add_ranks(s, &self.world, &mut self.gradients, layer))?;
        } else {
            let activations = self.forward(s, batch, 1.0 / total as f32)?;
            self.backward(s, batch, activations)?;
        }
        let state = [&mut self.velocities, &mut self.parameters];
        self.kernels.descend(s, self.gradients.slice(..PARAMETERS)?, state, [RATE, MOMENTUM])
    }

    /// Waits for the latest step, and gives its loss from before the update.
    pub fn loss(&self) -> Result<f32> {
        Ok(self.request_loss()?.wait()?[0])
    }

    /// Waits for the latest step, and gives its gradients.
    pub fn gradients(&self) -> Result<CnnWeights> {
        self.download(&self.gradients)
    }

    /// Waits for the latest step, and gives the weights.
    pub fn weights(&self) -> Result<CnnWeights> {
        self.download(&self.parameters)
    }

    pub(super) fn request_loss(&self) -> Result<Pending<Vec<f32>>> {
        self.device().streams().download().to_vec(&self.gradients.slice(PARAMETERS..)?)
    }

    fn download(&self, all: &Array<f32>) -> Result<CnnWeights> {
        self.device().streams().download().to_vec(&all.slice(..PARAMETERS)?)?.wait().map(CnnWeights)
    }

    fn conv2(&self, examples: usize) -> Conv2d {
        Conv2d::new([examples, NARROW, STEM_SIDE, STEM_SIDE], [WIDE, NARROW, 3, 3])
            .padding([1, 1])
            .layout(Layout::Nhwc)
            .tf32(self.tf32)
    }

    fn forward(&self, s: &Stream, batch: &Batch, loss_scale: f32) -> Result<Activations> {
        let (Self { kernels, parameters, .. }, examples) = (self, batch.len());
        let stem = kernels.stem_forward(s, batch, parameters)?;
        let mut wide = s.alloc(examples * WIDE_LEN)?;
        s.conv2d(&self.conv2(examples), &stem.values, &parameters.slice(CONV2_WEIGHT)?, &mut wide)?;
        let features = kernels.pool_forward(s, &wide, parameters)?;

        let count = if self.device().is_gpu() { GPU_PARTS } else { 1 };
        let depth = FEATURES / count;
        let fc1 = Matmul::new(examples, HIDDEN, depth)
            .transpose_b(true)
            .leading(FEATURES, FEATURES, HIDDEN)
            .batch(count)
            .strides(depth, depth, examples * HIDDEN);
        let mut parts = s.alloc(count * examples * HIDDEN)?;
        s.matmul(&fc1, &features.values, &parameters.slice(FC1_WEIGHT)?, &mut parts)?;
        let verdicts = kernels.head(s, batch, &parts, parameters, loss_scale)?;
        Ok(Activations { stem, features, verdicts })
    }

    /// At each layer the gradient of the data goes to an auxiliary stream, beside that of the weights.
    fn backward(&mut self, s: &Stream, batch: &Batch, activations: Activations) -> Result<()> {
        let (examples, conv2) = (batch.len(), self.conv2(batch.len()));
        let Self { kernels, parameters, gradients, world, .. } = self;
        let [head_layer, fc1_layer, conv2_layer, conv1_layer] = LAYERS;
        let Activations { stem, features, verdicts } = &activations;

        let (d_wide, bias_parts) = s.with_aux(|aux| {
            let (d_hidden, mut d_features) = (&verdicts.d_hidden, aux.alloc(examples * FEATURES)?);
            let by_data = Matmul::new(examples, FEATURES, HIDDEN);
            aux.matmul(&by_data, d_hidden, &parameters.slice(FC1_WEIGHT)?, &mut d_features)?;
            let unpooled = kernels.pool_backward(aux, features, &d_features)?;

            kernels.head_gradients(s, verdicts, gradients)?;
            add_ranks(s, world, gradients, head_layer)?;
            let by_weight = Matmul::new(HIDDEN, FEATURES, examples).transpose_a(true);
            s.matmul(
                &by_weight,
                d_hidden,
                &features.values,
                &mut gradients.slice_mut(FC1_WEIGHT)?,
            )?;
            add_ranks(s, world, gradients, fc1_layer)?;
            Ok(unpooled)
        })?;

        s.with_aux(|aux| {
            let mut d_stem = aux.alloc(examples * STEM_LEN)?;
            aux.conv2d_backward_data(
                &conv2,
                &d_wide,
                &parameters.slice(CONV2_WEIGHT)?,
                &mut d_stem,
            )?;

            let mut d_filter = gradients.slice_mut(CONV2_WEIGHT)?;
            s.conv2d_backward_filter(&conv2, &d_wide, &stem.values, &mut d_filter)?;
            kernels.sum_parts(s, &bias_parts, gradients.slice_mut(CONV2_BIAS)?)?;
            add_ranks(s, world, gradients, conv2_layer)?;

            let stem_parts = kernels.stem_backward(aux, batch, stem, &d_stem)?;
            kernels.sum_parts(aux, &stem_parts, gradients.slice_mut(CONV1)?)?;
            add_ranks(s, world, gradients, conv1_layer)
        })
    }
}

/// Sums a layer's gradients over the ranks, if there are any, on a stream that computes nothing.
fn add_ranks(
    s: &Stream,
    world: &Option<Communicator>,
    all: &mut Array<f32>,
    layer: Range<usize>,
) -> Result<()> {
    let Some(world) = world else { return Ok(()) };
    let stream = world.device().streams().device_to_device(0);
    // In a capture, this makes the stream a fork.
    stream.wait_for(s)?;
    stream.all_reduce_in_place(world, Reduction::Sum, &mut all.slice_mut(layer)?)
}
