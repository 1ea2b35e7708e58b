//! `config.json` and `generation_config.json`.

use std::f64::consts::TAU;
use std::path::Path;

use serde_json::{Value, json};

use super::Result;
use super::sampler::Filter;
use super::settings::Settings;

/// These limits keep every size within the kernels' 32-bit indices, and attention's sums in registers.
const MAX_WIDTH: usize = 1 << 20;
const MAX_HEADS: usize = 1024;
const MAX_HEAD_DIM: usize = 256;
const MAX_LAYERS: usize = 1024;
const MAX_TOKENS: usize = 1 << 24;

/// The settings of a model, all of which are supported.
#[derive(Clone, Debug)]
pub struct LlamaConfig {
    pub(super) vocabulary: usize,
    pub(super) hidden: usize,
    pub(super) intermediate: usize,
    pub(super) layers: usize,
    pub(super) heads: Heads,
    pub(super) context: usize,
    pub(super) norm_epsilon: f32,
    pub(super) tied: bool,
    /// How far each pair of a head's values turns from one position to the next, in radians.
    pub(super) frequencies: Vec<f32>,
    pub(super) end_tokens: Vec<u32>,
    pub(super) repetition_penalty: f32,
    pub(super) filter: Filter,
}

/// The shape of attention. Neighbouring query heads share a head of keys and values.
#[derive(Clone, Copy, Debug)]
pub(super) struct Heads {
    pub query: usize,
    pub key: usize,
    pub dim: usize,
}

impl Heads {
    /// The length of one token's queries.
    pub fn query_len(self) -> usize {
        self.query * self.dim
    }

    /// The length of one token's keys, and of its values.
    pub fn key_len(self) -> usize {
        self.key * self.dim
    }

    /// The length of one token's queries, keys and values together.
    pub fn qkv_len(self) -> usize {
        self.query_len() + 2 * self.key_len()
    }
}

impl LlamaConfig {
    /// Reads `config.json` in `folder`, and `generation_config.json` if it is there.
    pub fn read(folder: impl AsRef<Path>) -> Result<Self> {
        let model = Settings::read(folder.as_ref().join("config.json"))?;
        check_architecture(&model)?;
        let path = folder.as_ref().join("generation_config.json");
        // Older models keep the settings of generation in `config.json`.
        let generation = if path.exists() { &Settings::read(path)? } else { &model };
        check_decoding(generation)?;

        let vocabulary = model.integer("vocab_size", 1..=MAX_TOKENS, None)?;
        let hidden = model.integer("hidden_size", 1..=MAX_WIDTH, None)?;
        let heads = heads(&model, hidden)?;
        let context = model.integer("max_position_embeddings", 2..=MAX_TOKENS, Some(2048))?;
        let mut end_tokens = generation.tokens("eos_token_id", vocabulary)?;
        let more = match model.tokens("eos_token_id", vocabulary) {
            // transformers then never looks at this one, so it may be nonsense.
            Err(_) if !end_tokens.is_empty() => Vec::new(),
            more => more?,
        };
        end_tokens.extend(more);
        end_tokens.sort_unstable();
        end_tokens.dedup();
        let tied = model.get("tie_word_embeddings").map_or(Some(false), Value::as_bool);
        Ok(Self {
            vocabulary,
            hidden,
            intermediate: model.integer("intermediate_size", 1..=MAX_WIDTH, None)?,
            layers: model.integer("num_hidden_layers", 1..=MAX_LAYERS, None)?,
            heads,
            context,
            norm_epsilon: model.real("rms_norm_eps", 0.0..=1.0, Some(1e-6))? as f32,
            tied: tied.ok_or_else(|| model.refuse("tie_word_embeddings", "true or false"))?,
            frequencies: frequencies(&model, heads.dim, context)?,
            end_tokens,
            repetition_penalty: generation.real("repetition_penalty", 1e-3..=1e3, Some(1.0))?
                as f32,
            filter: Filter {
                top_k: generation.integer("top_k", 0..=MAX_TOKENS, Some(50))?,
                top_p: generation.real("top_p", 0.0..=1.0, Some(1.0))?,
                min_p: generation.real("min_p", 0.0..=1.0, Some(0.0))?,
            },
        })
    }

    /// The most tokens that a prompt and its reply can have together.
    pub fn context(&self) -> usize {
        self.context
    }

    /// The tokens that end a reply: all that either file names.
    pub fn end_tokens(&self) -> &[u32] {
        &self.end_tokens
    }
}

fn check_architecture(model: &Settings) -> Result<()> {
    if model.get("model_type") != Some(&json!("llama")) {
        return Err(model.refuse("model_type", "\"llama\""));
    }
    model.allow_only(json!({
        "architectures": [["LlamaForCausalLM"], ["LLaMAForCausalLM"]],
        "hidden_act": ["silu", "swish"],
        "attention_bias": [false],
        "mlp_bias": [false],
        "is_causal": [true],
        "rope_interleaved": [false],
        "partial_rotary_factor": [1],
        "sliding_window": [],
        "quantization_config": [],
        "compression_config": [],
    }))
}

fn check_decoding(generation: &Settings) -> Result<()> {
    generation.allow_only(json!({
        "num_beams": [1],
        "num_return_sequences": [1],
        "encoder_repetition_penalty": [1],
        "no_repeat_ngram_size": [0],
        "encoder_no_repeat_ngram_size": [0],
        "min_length": [0],
        "min_new_tokens": [0],
        "typical_p": [1],
        "epsilon_cutoff": [0],
        "eta_cutoff": [0],
        "top_h": [],
        "guidance_scale": [1],
        "penalty_alpha": [0],
        "token_healing": [false],
        "dola_layers": [],
        "bad_words_ids": [[]],
        "force_words_ids": [[]],
        "suppress_tokens": [[]],
        "begin_suppress_tokens": [[]],
        "stop_strings": [[]],
        "max_time": [],
        "sequence_bias": [],
        "forced_bos_token_id": [],
        "forced_eos_token_id": [],
        "exponential_decay_length_penalty": [],
        "watermarking_config": [],
    }))
}

fn heads(model: &Settings, hidden: usize) -> Result<Heads> {
    let query = model.integer("num_attention_heads", 1..=MAX_HEADS, None)?;
    let key = model.integer("num_key_value_heads", 1..=query, Some(query))?;
    if query % key != 0 {
        return Err(model.refuse("num_key_value_heads", format!("a divisor of the {query} heads")));
    }
    let dim = model.integer("head_dim", 2..=MAX_HEAD_DIM, Some(hidden / query))?;
    if dim % 2 != 0 || !(2..=MAX_HEAD_DIM).contains(&dim) {
        let accepted = format!("an even number from 2 to {MAX_HEAD_DIM}, which {dim} is not");
        return Err(model.refuse("head_dim", accepted));
    }
    Ok(Heads { query, key, dim })
}

/// Transformers 4 writes `rope_theta` and `rope_scaling`, and 5 joins them in `rope_parameters`.
fn frequencies(model: &Settings, dim: usize, context: usize) -> Result<Vec<f32>> {
    let is_old = model.get("rope_scaling").is_some();
    let rope = model.section(if is_old { "rope_scaling" } else { "rope_parameters" })?;
    rope.allow_only(json!({ "partial_rotary_factor": [1] }))?;
    let theta = model.real("rope_theta", 1.0..=1e15, Some(10_000.0))?;
    let theta = rope.real("rope_theta", 1.0..=1e15, Some(theta))?;
    let plain = (0..dim / 2).map(|pair| theta.powf(-2.0 * pair as f64 / dim as f64));

    let kind = if rope.get("rope_type").is_some() { "rope_type" } else { "type" };
    match rope.get(kind).map(Value::as_str) {
        None | Some(Some("default")) => return Ok(plain.map(|turn| turn as f32).collect()),
        Some(Some("llama3")) => {}
        Some(_) => return Err(rope.refuse(kind, "\"default\" or \"llama3\"")),
    }
    let factor = rope.real("factor", 1.0..=1e6, None)?;
    let low = rope.real("low_freq_factor", 0.0..=1e6, None)?;
    let high = rope.real("high_freq_factor", low..=1e6, None)?;
    let trained = "original_max_position_embeddings";
    let trained = rope.integer(trained, 1..=MAX_TOKENS, Some(context))? as f64;
    // Pairs that turn few times within the trained context slow down, and fast ones stay as they are.
    let scale = |frequency: f64| {
        let kept = ((trained * frequency / TAU - low) / (high - low)).clamp(0.0, 1.0);
        (frequency * (kept + (1.0 - kept) / factor)) as f32
    };
    Ok(plain.map(scale).collect())
}
