//! Llama models with random weights, as Hugging Face stores them.

use std::borrow::Cow;

use anabranch::bf16;
use anyhow::Result;
use rayon::prelude::*;
use safetensors::{Dtype, View};
use serde_json::json;
use tempfile::TempDir;

use crate::noise;

/// A model with heads of 64 elements, whose embedding is its output layer too.
#[derive(Clone, Copy)]
pub struct Shape {
    layers: usize,
    hidden: usize,
    intermediate: usize,
    key_heads: usize,
    vocabulary: usize,
}

pub const LLAMA_1B: Shape =
    Shape { layers: 16, hidden: 2048, intermediate: 8192, key_heads: 8, vocabulary: 128_256 };
pub const SMOL_135M: Shape =
    Shape { layers: 30, hidden: 576, intermediate: 1536, key_heads: 3, vocabulary: 49_152 };

const HEAD: usize = 64;

/// Its values are made only when it is written.
struct Random {
    sizes: Vec<usize>,
    seed: u64,
}

impl View for Random {
    fn dtype(&self) -> Dtype {
        Dtype::BF16
    }

    fn shape(&self) -> &[usize] {
        &self.sizes
    }

    fn data(&self) -> Cow<'_, [u8]> {
        let (middle, spread) = match self.sizes[..] {
            [_, inputs] => (0.0, (3.0 / inputs as f32).sqrt()),
            _ => (1.0, 0.1),
        };
        let value = |byte: &u8| {
            bf16::from_f32(middle + spread * (f32::from(*byte) / 127.5 - 1.0)).to_le_bytes()
        };
        let values: Vec<_> = noise(self.data_len() / 2, self.seed).par_iter().map(value).collect();
        values.into_flattened().into()
    }

    fn data_len(&self) -> usize {
        2 * self.sizes.iter().product::<usize>()
    }
}

impl Shape {
    /// The size of its matrices in `bf16`.
    pub fn weight_bytes(self) -> usize {
        let layer = 2 * self.hidden + 2 * self.key_heads * HEAD + 3 * self.intermediate;
        2 * self.hidden * (self.layers * layer + self.vocabulary)
    }

    /// The size of one token's keys and values in `bf16`.
    pub fn cache_bytes(self) -> usize {
        2 * self.layers * 2 * self.key_heads * HEAD
    }

    /// A folder with the model, which has no end token.
    pub fn save(self) -> Result<TempDir> {
        let (Self { layers, hidden, intermediate, key_heads, vocabulary }, folder) =
            (self, tempfile::tempdir()?);
        let config = json!({
            "model_type": "llama",
            "vocab_size": vocabulary,
            "hidden_size": hidden,
            "intermediate_size": intermediate,
            "num_hidden_layers": layers,
            "num_attention_heads": hidden / HEAD,
            "num_key_value_heads": key_heads,
            "tie_word_embeddings": true,
            "eos_token_id": null,
        });
        std::fs::write(folder.path().join("config.json"), config.to_string())?;
        let mut tensors = vec![
            ("embed_tokens".to_owned(), vec![vocabulary, hidden]),
            ("norm".into(), vec![hidden]),
        ];
        for layer in 0..layers {
            let parts = [
                ("input_layernorm", vec![hidden]),
                ("self_attn.q_proj", vec![hidden, hidden]),
                ("self_attn.k_proj", vec![key_heads * HEAD, hidden]),
                ("self_attn.v_proj", vec![key_heads * HEAD, hidden]),
                ("self_attn.o_proj", vec![hidden, hidden]),
                ("post_attention_layernorm", vec![hidden]),
                ("mlp.gate_proj", vec![intermediate, hidden]),
                ("mlp.up_proj", vec![intermediate, hidden]),
                ("mlp.down_proj", vec![hidden, intermediate]),
            ];
            tensors.extend(parts.map(|(part, sizes)| (format!("layers.{layer}.{part}"), sizes)));
        }
        let tensors = (0..)
            .zip(tensors)
            .map(|(seed, (name, sizes))| (format!("model.{name}.weight"), Random { sizes, seed }));
        safetensors::serialize_to_file(tensors, None, &folder.path().join("model.safetensors"))?;
        Ok(folder)
    }
}
