//! Issues the passes of a loop on one stream.

use anabranch::{
    Array, AttentionInputs, Broadcast, Conv2d, Device, Epilogue, F8E4M3, Float, Matmul,
    PinnedArray, Pod, Result, Stream, View, ViewMut, bf16, f16,
};
use fastrand::Rng;

use super::passes::{ALIGNMENT, INPUT_PLACES};
use super::step::{
    Attention, Builtin, Call, Convolution, FEWEST_KEYS, PAGE_LEN, PAGES, Product, Step, Types,
};
use crate::shapes::case::{Activation, Element, Pass, RESULT};
use crate::shapes::stored::Stored;

/// The largest operand is a 256×256 matrix of `f32`.
const INPUT_BYTES: usize = (256 << 10) + (INPUT_PLACES + 1) * ALIGNMENT;
const BIAS: usize = 3;
const RESIDUAL: usize = 4;

/// What a loop only reads.
pub struct Inputs {
    numbers: Array<u8>,
    key_lens: Array<u32>,
    pages: Array<u32>,
    /// What the array of results holds when a pass starts. A copy from pinned memory joins no
    /// automatic graph, so it is never counted as patched.
    first_results: PinnedArray<u8>,
}

impl Inputs {
    pub fn new(device: &Device, seed: u64, result_bytes: usize) -> Result<Self> {
        let (stream, rng) = (device.streams().compute(), &mut Rng::with_seed(seed));
        let mut indices = |most: usize| {
            let values = (0..(INPUT_PLACES + 1) * ALIGNMENT).map(|_| rng.u32(..=most as u32));
            stream.array_from(&Vec::from_iter(values))
        };
        Ok(Self {
            key_lens: indices(FEWEST_KEYS)?,
            pages: indices(PAGES - 1)?,
            numbers: stream.array_from(&numbers(rng, INPUT_BYTES))?,
            first_results: device.pinned_from(&numbers(rng, result_bytes))?,
        })
    }
}

/// Random bytes that are numbers below 2 in magnitude, whether they are read as `f32`, `f16`, `bf16` or E4M3.
fn numbers(rng: &mut Rng, bytes: usize) -> Vec<u8> {
    let word = |_| ((rng.u16(0x3d00..0x4000) & !0x40) | (rng.u16(..2) << 15)).to_ne_bytes();
    (0..bytes / 2).flat_map(word).collect()
}

/// A stream with an array of results of its own.
pub struct Runner<'a> {
    stream: Stream,
    inputs: &'a Inputs,
    results: Array<u8>,
}

impl<'a> Runner<'a> {
    pub fn new(device: &Device, inputs: &'a Inputs, auto_graphs: bool) -> Result<Self> {
        let stream = device.new_stream()?;
        stream.set_auto_graphs(auto_graphs);
        let mut results = stream.alloc(inputs.first_results.len())?;
        stream.copy(&inputs.first_results, &mut results)?;
        stream.synchronize()?;
        Ok(Self { stream, inputs, results })
    }

    /// Issues all of `passes` before it waits. Returns the array of results as each one left it.
    pub fn run(&mut self, passes: &[Vec<Step>]) -> Result<Vec<Vec<u8>>> {
        let mut downloads = Vec::new();
        for pass in passes {
            for step in pass {
                match step.form.element {
                    Element::F32 => self.issue::<f32>(step)?,
                    Element::F16 => self.issue::<f16>(step)?,
                    Element::Bf16 => self.issue::<bf16>(step)?,
                }
            }
            downloads.push(self.stream.to_vec(&self.results)?);
            self.stream.copy(&self.inputs.first_results, &mut self.results)?;
        }
        self.stream.synchronize()?;
        downloads.into_iter().map(|download| download.wait()).collect()
    }

    fn issue<T: Float + Stored>(&mut self, step: &Step) -> Result<()> {
        let (earlier, mut rest) = self.results.split_at_mut(step.at[RESULT])?;
        let operands = Operands { step, inputs: self.inputs, earlier: earlier.slice(..)? };
        let (stream, out) = (&self.stream, rest.slice_mut(..step.form.bytes(RESULT))?);
        match step.form.call {
            Call::Product(shape) => operands.product::<T>(stream, shape, out),
            Call::Convolution(shape) => operands.convolution::<T>(stream, shape, &mut out.cast()?),
            Call::Attention(shape) => operands.attention::<T>(stream, shape, &mut out.cast()?),
            Call::Builtin(builtin, _) => operands.builtin::<T>(stream, builtin, &mut out.cast()?),
        }
    }
}

/// What one step may read.
struct Operands<'a> {
    step: &'a Step,
    inputs: &'a Inputs,
    /// The results before its own.
    earlier: View<'a, u8>,
}

impl<'a> Operands<'a> {
    fn get<T: Pod>(&self, operand: usize) -> Result<View<'a, T>> {
        let Self { step, inputs, earlier } = *self;
        let from = if operand == 0 && step.follows { earlier } else { inputs.numbers.view() };
        from.slice(step.at[operand]..step.at[operand] + step.form.bytes(operand))?.cast()
    }

    /// An aligned place that moves with an operand, for the small arrays that only some calls have.
    fn place_of(&self, operand: usize) -> usize {
        self.step.at[operand] / ALIGNMENT * ALIGNMENT
    }

    fn with_epilogue<T: Pod>(&self, call: impl FnOnce(Epilogue<T>) -> Result<()>) -> Result<()> {
        let (wanted, bias, residual) =
            (self.step.form.epilogue, self.get(BIAS)?, self.get(RESIDUAL)?);
        let mut epilogue = match wanted.activation {
            None => Epilogue::new(),
            Some(Activation::Relu) => Epilogue::new().relu(),
            Some(Activation::Gelu) => Epilogue::new().gelu(),
        };
        if wanted.bias {
            epilogue = epilogue.bias(&bias);
        }
        if wanted.residual {
            epilogue = epilogue.residual(&residual);
        }
        call(epilogue)
    }

    fn product<T: Float>(&self, stream: &Stream, shape: Product, out: ViewMut<u8>) -> Result<()> {
        let Product { sizes: [m, n, k], batch, transposed: [a, b], types } = shape;
        let [alpha, beta] = self.step.form.factors;
        let product =
            &Matmul::new(m, n, k).batch(batch).transpose_a(a).transpose_b(b).scaled(alpha, beta);
        match types {
            Types::Same => self.with_epilogue::<T>(|epilogue| {
                let (a, b) = (&self.get(0)?, &self.get(1)?);
                stream.matmul_fused(product, a, b, epilogue, &mut out.cast()?)
            }),
            Types::ToF32 => self.with_epilogue(|epilogue| {
                let (a, b) = (&self.get::<T>(0)?, &self.get(1)?);
                stream.matmul_to_f32(product, a, b, epilogue, &mut out.cast()?)
            }),
            Types::Fp8 => self.with_epilogue::<T>(|epilogue| {
                let scale = |at: usize| self.inputs.numbers.slice(at..at + 4)?.cast::<f32>();
                let a = (&self.get::<F8E4M3>(0)?, &scale(self.place_of(BIAS))?);
                let b = (&self.get::<F8E4M3>(1)?, &scale(self.place_of(RESIDUAL))?);
                stream.matmul_fp8(product, a, b, epilogue, &mut out.cast()?)
            }),
        }
    }

    fn convolution<T: Float>(
        &self,
        stream: &Stream,
        shape: Convolution,
        out: &mut ViewMut<T>,
    ) -> Result<()> {
        let [input, filter, _] = shape.tensors();
        let conv = Conv2d::new(input, filter).layout(shape.layout).stride([shape.stride; 2]);
        let (conv, a, b) = (&conv.padding([shape.filter / 2; 2]), &self.get(0)?, &self.get(1)?);
        match shape.pass {
            Pass::InputGradient => stream.conv2d_backward_data(conv, a, b, out),
            Pass::FilterGradient => stream.conv2d_backward_filter(conv, a, b, out),
            _ => self.with_epilogue(|epilogue| stream.conv2d_fused(conv, a, b, epilogue, out)),
        }
    }

    fn attention<T: Float>(
        &self,
        stream: &Stream,
        Attention { sizes, keys, key_heads, causal, has_lens, is_paged }: Attention,
        out: &mut ViewMut<T>,
    ) -> Result<()> {
        let shape = anabranch::Attention::new(sizes, keys).key_heads(key_heads).causal(causal);
        let (at, batch) = (self.place_of(RESIDUAL), sizes[0]);
        let lens = self.inputs.key_lens.slice(at..at + batch)?;
        let table = self.inputs.pages.slice(at..at + batch * keys.div_ceil(PAGE_LEN))?;
        let (queries, keys, values) = (self.get(0)?, self.get(1)?, self.get(BIAS)?);
        let mut inputs = AttentionInputs::new(&queries, &keys, &values);
        if has_lens {
            inputs = inputs.key_lens(&lens);
        }
        if is_paged {
            inputs = inputs.pages(PAGE_LEN, &table);
        }
        stream.attention(&shape.scale(self.step.form.factors[0]), inputs, out)
    }

    fn builtin<T: Float + Stored>(
        &self,
        stream: &Stream,
        builtin: Builtin,
        out: &mut ViewMut<T>,
    ) -> Result<()> {
        let [alpha, beta] = self.step.form.factors;
        match builtin {
            Builtin::Copy => stream.copy(&self.get(0)?, out),
            Builtin::Fill => stream.fill(out, T::from_value(alpha)),
            Builtin::Sequence => stream.sequence(out, T::from_value(alpha)),
            Builtin::AddScalar => stream.add_scalar(out, T::from_value(alpha)),
            Builtin::AddBroadcast => {
                let sum = Broadcast::new(&[out.len()], &[1]).scaled(alpha, beta);
                stream.add_broadcast(&sum, &self.get(0)?, &self.get(1)?, out)
            }
        }
    }
}
