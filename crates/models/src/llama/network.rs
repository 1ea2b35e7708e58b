//! The weights on a device, and the forward pass.

use std::fmt;
use std::path::Path;

use anabranch::{Array, AttentionInputs, Device, Matmul, OwnedView, Stream};
use rayon::prelude::*;

use super::cache::{Batch, Cache, PAGE};
use super::checkpoint::Checkpoint;
use super::kernels::{Fused, Kernels};
use super::{LlamaConfig, LlamaFloat, Result};

/// A language model whose weights are on a device, as `f32` or `bf16`.
///
/// ```no_run
/// use anabranch::{Device, bf16};
/// use anabranch_models::{GenerateOptions, Llama};
///
/// let llama = Llama::<bf16>::load(Device::global()?, "SmolLM2-135M-Instruct")?;
/// let prompts = [vec![1, 9690, 198], vec![1, 4093]];
/// for step in llama.generate(&prompts, &GenerateOptions::new().max_tokens(20))? {
///     for token in step? {
///         println!("prompt {} goes on with {}", token.prompt, token.id);
///     }
/// }
/// # Ok::<(), anabranch_models::LlamaError>(())
/// ```
pub struct Llama<T: LlamaFloat> {
    device: Device,
    config: LlamaConfig,
    pub(super) kernels: Kernels<T>,
    /// For steps of one row, on a GPU.
    pub(super) fused: Option<Fused<T>>,
    frequencies: Array<f32>,
    embedding: OwnedView<T>,
    layers: Vec<Layer<T>>,
    norm: OwnedView<T>,
    /// The embedding may serve as this too.
    output: OwnedView<T>,
}

/// Matrices that share an input are stacked, so that one product serves them.
struct Layer<T> {
    attention_norm: OwnedView<T>,
    qkv: OwnedView<T>,
    attention_out: OwnedView<T>,
    mlp_norm: OwnedView<T>,
    gate_up: OwnedView<T>,
    down: OwnedView<T>,
}

impl<T: LlamaFloat> Llama<T> {
    /// Loads a folder with `config.json` and safetensors weights, sharded or not.
    pub fn load(device: &Device, folder: impl AsRef<Path>) -> Result<Self> {
        const EMBEDDING: &str = "model.embed_tokens.weight";
        const OUTPUT: &str = "lm_head.weight";
        let config = LlamaConfig::read(&folder)?;
        let stream = &device.streams().upload();
        let file = Checkpoint::open(stream, folder.as_ref())?;
        let kernels = Kernels::load(device, &config)?;
        let fused = device.is_gpu().then(|| Fused::load(device, &config)).transpose()?;

        let shape = &[config.vocabulary, config.hidden];
        // A tied matrix may be stored under either name.
        let name = if config.tied && !file.has(EMBEDDING) && file.has(OUTPUT) {
            OUTPUT
        } else {
            EMBEDDING
        };
        let embedding = file.take(&[(name, shape)])?;
        let has_output = !config.tied || file.has(OUTPUT);
        let output = if has_output { file.take(&[(OUTPUT, shape)])? } else { embedding.clone() };
        // One layer has too few pieces to keep all threads reading.
        let layers =
            (0..config.layers).into_par_iter().map(|index| Layer::load(&file, &config, index));
        let layers = layers.collect::<Vec<_>>().into_iter().collect::<Result<_>>()?;
        let norm = file.take(&[("model.norm.weight", &[config.hidden])])?;
        file.finish()?;

        let (device, frequencies) = (device.clone(), stream.array_from(&config.frequencies)?);
        // The fused kernels read the weights without waiting for earlier work.
        stream.synchronize()?;
        Ok(Self { device, config, kernels, fused, frequencies, embedding, layers, norm, output })
    }

    /// The device that holds the weights.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// The model's settings.
    pub fn config(&self) -> &LlamaConfig {
        &self.config
    }

    /// Runs a batch through the layers, adds its keys and values to their caches, and returns its
    /// hidden states.
    ///
    /// # Safety
    /// Each row's token is in the vocabulary or is a place in `likeliest`. The caches were made for this
    /// model and have all the batch's pages, and no two rows have the same slot.
    pub(super) unsafe fn forward(
        &self,
        stream: &Stream,
        batch: &Batch,
        likeliest: &Array<u32>,
        caches: &mut [Cache<T>],
    ) -> anabranch::Result<Array<T>> {
        let (kernels, Batch { rows, table, .. }) = (&self.kernels, batch);
        // SAFETY: the caller vouches for the tokens.
        let mut x = unsafe { kernels.embed(stream, rows, likeliest, &self.embedding)? };
        let (layers, count) = (self.layers.iter().zip(caches), rows.len());
        if let (Some(fused), 1) = (&self.fused, count) {
            for (layer, cache) in layers {
                let (place, qkv) = ((rows, &self.frequencies), [&layer.attention_norm, &layer.qkv]);
                // SAFETY: the caller vouches for the position and the table, and nothing writes the weights.
                unsafe {
                    let q = fused.project(stream, place, &x, qkv, cache)?;
                    let attended = kernels.attend(stream, rows, table, &q, cache)?;
                    fused.add_attention(stream, &attended, &layer.attention_out, &mut x)?;
                    fused.add_mlp(
                        stream,
                        [&layer.mlp_norm, &layer.gate_up, &layer.down],
                        &mut x,
                    )?;
                }
            }
            return Ok(x);
        }
        for (layer, cache) in layers {
            let normed = kernels.rms_norm(stream, &x, &layer.attention_norm)?;
            let qkv = dense(stream, count, &normed, &layer.qkv)?;
            // SAFETY: the caller vouches for the slots.
            let q = unsafe { kernels.rotate(stream, rows, &self.frequencies, &qkv, cache)? };
            let attended = if count == 1 {
                // SAFETY: the caller vouches for the table.
                unsafe { kernels.attend(stream, rows, table, &q, cache)? }
            } else {
                let inputs = AttentionInputs::new(&q, &cache.keys, &cache.values)
                    .query_lens(&batch.query_lens)
                    .key_lens(&batch.key_lens)
                    .pages(PAGE, table);
                let mut attended = stream.alloc(q.len())?;
                stream.attention(&batch.attention(self.config.heads), inputs, &mut attended)?;
                attended
            };
            add_dense(stream, count, &attended, &layer.attention_out, &mut x)?;

            let normed = kernels.rms_norm(stream, &x, &layer.mlp_norm)?;
            let gated = kernels.swiglu(stream, &dense(stream, count, &normed, &layer.gate_up)?)?;
            add_dense(stream, count, &gated, &layer.down, &mut x)?;
        }
        Ok(x)
    }

    /// Each hidden state's logits for the next token.
    pub(super) fn logits(&self, stream: &Stream, x: &Array<T>) -> anabranch::Result<Array<T>> {
        match (&self.fused, x.len() / self.config.hidden) {
            // SAFETY: nothing writes the weights.
            (Some(fused), 1) => unsafe { fused.logits(stream, x, [&self.norm, &self.output]) },
            (_, count) => {
                dense(stream, count, &self.kernels.rms_norm(stream, x, &self.norm)?, &self.output)
            }
        }
    }
}

impl<T: LlamaFloat> Layer<T> {
    fn load(file: &Checkpoint<T>, config: &LlamaConfig, index: usize) -> Result<Self> {
        let &LlamaConfig { hidden, intermediate, heads, .. } = config;
        let name = |part| format!("model.layers.{index}.{part}.weight");
        Ok(Self {
            attention_norm: file.take(&[(&name("input_layernorm"), &[hidden])])?,
            qkv: file.take(&[
                (&name("self_attn.q_proj"), &[heads.query_len(), hidden]),
                (&name("self_attn.k_proj"), &[heads.key_len(), hidden]),
                (&name("self_attn.v_proj"), &[heads.key_len(), hidden]),
            ])?,
            attention_out: file
                .take(&[(&name("self_attn.o_proj"), &[hidden, heads.query_len()])])?,
            mlp_norm: file.take(&[(&name("post_attention_layernorm"), &[hidden])])?,
            gate_up: file.take(&[
                (&name("mlp.gate_proj"), &[intermediate, hidden]),
                (&name("mlp.up_proj"), &[intermediate, hidden]),
            ])?,
            down: file.take(&[(&name("mlp.down_proj"), &[hidden, intermediate])])?,
        })
    }
}

/// `x · weightsᵀ`, for an `x` of `rows` rows.
fn dense<T: LlamaFloat>(
    stream: &Stream,
    rows: usize,
    x: &Array<T>,
    weights: &OwnedView<T>,
) -> anabranch::Result<Array<T>> {
    let inputs = x.len() / rows;
    let outputs = weights.len() / inputs;
    let mut y = stream.alloc(rows * outputs)?;
    stream.matmul(&Matmul::new(rows, outputs, inputs).transpose_b(true), x, weights, &mut y)?;
    Ok(y)
}

/// `y += x · weightsᵀ`.
fn add_dense<T: LlamaFloat>(
    stream: &Stream,
    rows: usize,
    x: &Array<T>,
    weights: &OwnedView<T>,
    y: &mut Array<T>,
) -> anabranch::Result<()> {
    let product = Matmul::new(rows, y.len() / rows, x.len() / rows).transpose_b(true);
    stream.matmul(&product.scaled(1.0, 1.0), x, weights, y)
}

impl<T: LlamaFloat> fmt::Debug for Llama<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Llama({} layers on {})", self.layers.len(), self.device)
    }
}
