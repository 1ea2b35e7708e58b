//! The network's own kernels, as safe calls: `kernels.cu` on a GPU and [`cpu`] on the CPU.
//!
//! They do everything but the second convolution and the first dense layer's products, fused so that
//! each large array is passed over once. Sums over a batch are taken as a *part* for each example,
//! and the parts are then added in a fixed order.

mod cpu;

use anabranch::{
    Array, Device, Grid, In, Kernel, KernelBuilder, Out, Result, Signature, Stream, View, ViewMut,
};

use super::weights::{CONV1, CONV2_BIAS, HEAD, PARAMETERS};
use super::{Batch, CLASSES, FEATURES, HIDDEN, NARROW, STEM_LEN, STEM_SIDE, WIDE, WIDE_LEN};

/// An example's errors: the gradient of each logit, then its share of the loss.
const ERRORS: usize = CLASSES + 1;

type StemForward = (In<u8>, In<f32>, Out<f32>, Out<u8>);
type StemBackward = (In<u8>, In<f32>, In<u8>, Out<f32>);
type PoolForward = (In<f32>, In<f32>, Out<f32>, Out<u8>);
type PoolBackward = (In<f32>, In<u8>, Out<f32>, Out<f32>);
type Head = (In<f32>, i32, In<f32>, In<u8>, f32, Out<f32>, Out<f32>, Out<f32>, Out<u8>);
type HeadGradients = (In<f32>, In<f32>, In<f32>, i32, Out<f32>);
type SumParts = (In<f32>, i32, i32, Out<f32>);
type Descend = (In<f32>, Out<f32>, Out<f32>, f32, f32, i32);

#[derive(Debug)]
pub struct Kernels {
    stem_forward: Kernel<StemForward>,
    stem_backward: Kernel<StemBackward>,
    pool_forward: Kernel<PoolForward>,
    pool_backward: Kernel<PoolBackward>,
    head: Kernel<Head>,
    head_gradients: Kernel<HeadGradients>,
    sum_parts: Kernel<SumParts>,
    descend: Kernel<Descend>,
}

/// The result of ReLU and 2×2 max-pooling.
pub struct Pooled {
    pub values: Array<f32>,
    /// Which of its window's four pixels each value is, or 4 if ReLU stopped them all.
    choices: Array<u8>,
}

/// What the head finds for each example.
pub struct Verdicts {
    hidden: Array<f32>,
    /// The gradient of the first dense layer's product.
    pub d_hidden: Array<f32>,
    errors: Array<f32>,
    /// The likeliest class.
    pub guesses: Array<u8>,
}

fn kernel<'a, S: Signature>(device: &'a Device, name: &'a str) -> KernelBuilder<'a, S> {
    device.kernel(name).cuda(include_str!("kernels.cu"))
}

fn block_each(examples: usize, threads: usize) -> Grid {
    Grid::new([examples, 1, 1], [threads, 1, 1])
}

fn sums(len: usize) -> Grid {
    Grid::new([len.div_ceil(32), 1, 1], [32, 32, 1])
}

const STEM_THREADS: usize = 2 * STEM_SIDE * NARROW;
const POOL_THREADS: usize = FEATURES / 4;

impl Kernels {
    pub fn load(device: &Device) -> Result<Self> {
        Ok(Self {
            stem_forward: kernel(device, "stem_forward").cpu(cpu::stem_forward).load()?,
            stem_backward: kernel(device, "stem_backward").cpu(cpu::stem_backward).load()?,
            pool_forward: kernel(device, "pool_forward").cpu(cpu::pool_forward).load()?,
            pool_backward: kernel(device, "pool_backward").cpu(cpu::pool_backward).load()?,
            head: kernel(device, "head").cpu(cpu::head).load()?,
            head_gradients: kernel(device, "head_gradients").cpu(cpu::head_gradients).load()?,
            sum_parts: kernel(device, "sum_parts").cpu(cpu::sum_parts).load()?,
            descend: kernel(device, "descend").cpu(cpu::descend).load()?,
        })
    }

    /// Scales the pixels, and applies the first convolution, ReLU and pooling.
    pub fn stem_forward(&self, s: &Stream, batch: &Batch, all: &Array<f32>) -> Result<Pooled> {
        let len = batch.len() * STEM_LEN;
        let (mut values, mut choices) = (s.alloc(len)?, s.alloc(len)?);
        let arguments = (&batch.pixels()?, &all.slice(CONV1)?, &mut values, &mut choices);
        // SAFETY: each block keeps to its own example's part of each array.
        unsafe { s.launch(&self.stem_forward, block_each(batch.len(), STEM_THREADS), arguments)? };
        Ok(Pooled { values, choices })
    }

    /// Each example's part of the gradients of the stem's parameters.
    pub fn stem_backward(
        &self,
        s: &Stream,
        batch: &Batch,
        stem: &Pooled,
        d_stem: &Array<f32>,
    ) -> Result<Array<f32>> {
        assert_eq!([d_stem.len(), stem.choices.len()], [batch.len() * STEM_LEN; 2]);
        let mut parts = s.alloc(batch.len() * CONV1.len())?;
        let arguments = (&batch.pixels()?, d_stem, &stem.choices, &mut parts);
        // SAFETY: each block keeps to its own example's part of each array.
        unsafe { s.launch(&self.stem_backward, block_each(batch.len(), STEM_THREADS), arguments)? };
        Ok(parts)
    }

    /// Applies the second convolution's bias, ReLU and pooling.
    pub fn pool_forward(&self, s: &Stream, wide: &Array<f32>, all: &Array<f32>) -> Result<Pooled> {
        let examples = wide.len() / WIDE_LEN;
        let len = examples * FEATURES;
        let (mut values, mut choices) = (s.alloc(len)?, s.alloc(len)?);
        let arguments = (wide, &all.slice(CONV2_BIAS)?, &mut values, &mut choices);
        // SAFETY: each block keeps to its own example's part of each array, and all are aligned for
        // vectors of four.
        unsafe { s.launch(&self.pool_forward, block_each(examples, POOL_THREADS), arguments)? };
        Ok(Pooled { values, choices })
    }

    /// The gradient of the second convolution's output, and each example's part of its bias's.
    pub fn pool_backward(
        &self,
        s: &Stream,
        features: &Pooled,
        d_features: &Array<f32>,
    ) -> Result<(Array<f32>, Array<f32>)> {
        assert_eq!(d_features.len(), features.choices.len());
        let examples = d_features.len() / FEATURES;
        let (mut d_wide, mut parts) = (s.alloc(examples * WIDE_LEN)?, s.alloc(examples * WIDE)?);
        let arguments = (d_features, &features.choices, &mut d_wide, &mut parts);
        // SAFETY: as for `pool_forward`.
        unsafe { s.launch(&self.pool_backward, block_each(examples, POOL_THREADS), arguments)? };
        Ok((d_wide, parts))
    }

    /// Goes from the first dense layer's product to the loss, and back. The product is the sum of the
    /// matrices in `parts`, and the loss is `scale` times the sum of the examples'.
    pub fn head(
        &self,
        s: &Stream,
        batch: &Batch,
        parts: &Array<f32>,
        all: &Array<f32>,
        scale: f32,
    ) -> Result<Verdicts> {
        let examples = batch.len();
        let (mut hidden, mut d_hidden) = (s.alloc(examples * HIDDEN)?, s.alloc(examples * HIDDEN)?);
        let (mut errors, mut guesses) = (s.alloc(examples * ERRORS)?, s.alloc(examples)?);
        let arguments = (
            parts,
            parts.len().checked_div(hidden.len()).unwrap_or(0) as i32,
            &all.slice(HEAD)?,
            &batch.labels()?,
            scale,
            &mut hidden,
            &mut d_hidden,
            &mut errors,
            &mut guesses,
        );
        // SAFETY: each block keeps to its own example's rows, and no label is used as an index.
        unsafe { s.launch(&self.head, block_each(examples, 4 * HIDDEN), arguments)? };
        Ok(Verdicts { hidden, d_hidden, errors, guesses })
    }

    /// Writes the gradients of the head's parameters to their place in `all`, and the loss after them.
    pub fn head_gradients(&self, s: &Stream, of: &Verdicts, all: &mut Array<f32>) -> Result<()> {
        let mut to = all.slice_mut(HEAD.start..=HEAD.end)?;
        let grid = sums(to.len());
        let arguments = (&of.hidden, &of.d_hidden, &of.errors, of.guesses.len() as i32, &mut to);
        // SAFETY: `head` gave the inputs a row for each guess, and one thread writes each sum.
        unsafe { s.launch(&self.head_gradients, grid, arguments) }
    }

    /// Adds up parts that are each as long as `to`.
    pub fn sum_parts(&self, s: &Stream, parts: &Array<f32>, mut to: ViewMut<f32>) -> Result<()> {
        let len = to.len();
        let arguments = (parts, (parts.len() / len) as i32, len as i32, &mut to);
        // SAFETY: the kernel reads whole parts, and one thread writes each sum.
        unsafe { s.launch(&self.sum_parts, sums(len), arguments) }
    }

    /// One step of gradient descent with momentum, as PyTorch defines it.
    pub fn descend(
        &self,
        s: &Stream,
        gradients: View<f32>,
        [velocities, parameters]: [&mut Array<f32>; 2],
        [rate, momentum]: [f32; 2],
    ) -> Result<()> {
        assert_eq!([gradients.len(), velocities.len(), parameters.len()], [PARAMETERS; 3]);
        let arguments = (&gradients, velocities, parameters, rate, momentum, PARAMETERS as i32);
        // SAFETY: a thread touches one element of each array, below their length.
        unsafe { s.launch(&self.descend, Grid::for_len(PARAMETERS), arguments) }
    }
}
