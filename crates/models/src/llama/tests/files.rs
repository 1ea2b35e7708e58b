//! The forms that a model's files take, and those that are refused.

use std::fs;
use std::path::Path;

use safetensors::Dtype;
use serde_json::json;

use super::super::{Llama, LlamaConfig};
use super::{Model, bf16, device, logits};

fn answer(folder: &Path) -> Vec<Vec<f64>> {
    logits(&Llama::<bf16>::load(&device(), folder).unwrap(), &[vec![3, 1, 4]], 3)
}

#[track_caller]
fn assert_refused(folder: &Path, cause: &str) {
    let message = Llama::<f32>::load(&device(), folder).unwrap_err().to_string();
    let names_the_file = message.contains(folder.to_str().unwrap());
    assert!(message.contains(cause) && names_the_file, "no {cause:?} in {message:?}");
}

#[test]
fn every_type_and_sharding_gives_the_same_logits() {
    // The embedding is larger than the pieces in which tensors are read.
    let model = Model::new(json!({ "vocab_size": 33_000, "tie_word_embeddings": true }));
    super::check_logits::<f32>(&model, &[3], 2e-5);
    let expected = answer(model.save().path());
    for (dtype, shards) in [(Dtype::F16, 1), (Dtype::BF16, 1), (Dtype::F32, 2), (Dtype::BF16, 3)] {
        assert!(answer(model.save_as(dtype, shards).path()) == expected, "{dtype} in {shards}");
    }
}

#[test]
fn a_tied_matrix_may_have_either_name_or_both() {
    let mut model = Model::new(json!({ "tie_word_embeddings": true }));
    let expected = answer(model.save().path());
    model
        .tensors
        .insert("lm_head.weight".into(), model.tensors["model.embed_tokens.weight"].clone());
    assert_eq!(answer(model.save().path()), expected);
    model.tensors.remove("model.embed_tokens.weight");
    assert_eq!(answer(model.save().path()), expected);
}

#[test]
fn what_changes_nothing_is_accepted() {
    let mut model = Model::new(json!({}));
    let expected = answer(model.save().path());
    model
        .tensors
        .insert("model.layers.0.self_attn.rotary_emb.inv_freq".into(), (vec![1], vec![1.0]));
    model.set(json!({
        "hidden_size": 32.0,
        "head_dim": null,
        "pretraining_tp": 2,
        "partial_rotary_factor": 1.0,
        "repetition_penalty": 1.0,
        "rope_theta": null,
        "rope_parameters": { "rope_type": "default", "rope_theta": 1000.0 },
    }));
    let folder = model.save();
    let text = format!("\u{feff}{:#}\n", model.config).replace('\n', "\r\n");
    fs::write(folder.path().join("config.json"), text).unwrap();
    assert_eq!(answer(folder.path()), expected);
}

#[test]
fn end_tokens_come_from_both_files() {
    let mut model = Model::new(json!({ "eos_token_id": 2 }));
    for (generation, expected) in [
        (None, &[2][..]),
        (Some(json!({})), &[2]),
        (Some(json!({ "eos_token_id": [9, 7] })), &[2, 7, 9]),
    ] {
        model.generation = generation;
        assert_eq!(LlamaConfig::read(model.save().path()).unwrap().end_tokens(), expected);
    }
}

#[test]
fn a_setting_that_would_change_the_result_is_named() {
    let plain = Model::new(json!({}));
    for (settings, cause) in [
        (json!({ "model_type": "qwen2" }), "`model_type` is \"qwen2\""),
        (json!({ "architectures": ["LlamaForSequenceClassification"] }), "`architectures`"),
        (json!({ "hidden_act": "gelu" }), "`hidden_act` is \"gelu\""),
        (json!({ "attention_bias": true }), "`attention_bias` is true"),
        (json!({ "mlp_bias": true }), "`mlp_bias` is true"),
        (json!({ "sliding_window": 4096 }), "`sliding_window` is 4096"),
        (json!({ "quantization_config": { "bits": 4 } }), "`quantization_config`"),
        (json!({ "rope_scaling": { "type": "linear" } }), "`rope_scaling.type` is \"linear\""),
        (json!({ "rope_parameters": { "rope_type": "yarn" } }), "`rope_parameters.rope_type`"),
        (json!({ "rope_parameters": { "partial_rotary_factor": 0.5 } }), "partial_rotary_factor"),
        (json!({ "rope_scaling": { "rope_type": "llama3" } }), "`rope_scaling.factor` is missing"),
        (json!({ "rope_scaling": 2 }), "`rope_scaling` is 2"),
        (json!({ "num_key_value_heads": 3 }), "a divisor of the 4 heads"),
        (json!({ "num_attention_heads": 0 }), "`num_attention_heads` is 0"),
        (json!({ "num_attention_heads": 64 }), "`head_dim`"),
        (json!({ "head_dim": 7 }), "`head_dim` is 7"),
        (json!({ "head_dim": 512 }), "`head_dim` is 512"),
        (json!({ "num_hidden_layers": 1e18 }), "`num_hidden_layers`"),
        (json!({ "hidden_size": null }), "`hidden_size` is missing"),
        (json!({ "tie_word_embeddings": "yes" }), "`tie_word_embeddings`"),
        (json!({ "eos_token_id": [2, 97] }), "`eos_token_id` is [2,97]"),
        (json!({ "repetition_penalty": 0 }), "`repetition_penalty` is 0"),
        (json!({ "top_p": 2 }), "`top_p` is 2"),
        (json!({ "intermediate_size": 40 }), "is [48, 32], but config.json implies [40, 32]"),
        (json!({ "num_hidden_layers": 1 }), "`model.layers.1.input_layernorm.weight` is no part"),
        (json!({ "num_hidden_layers": 3 }), "`model.layers.2.input_layernorm.weight` is missing"),
    ] {
        let mut model = plain.clone();
        model.set(settings);
        assert_refused(model.save().path(), cause);
    }
    for name in ["num_beams", "max_time"] {
        let model = Model { generation: Some(json!({ name: 4 })), ..plain.clone() };
        assert_refused(model.save().path(), &format!("generation_config.json: `{name}` is 4"));
    }
}

#[test]
fn damaged_files_are_named() {
    let model = Model::new(json!({}));
    assert_refused(model.save_as(Dtype::I32, 1).path(), "is I32, but must be F32, F16 or BF16");

    let folder = model.save_as(Dtype::F32, 2);
    let whole = |name| fs::read(folder.path().join(name)).unwrap();
    let (shard, index) = ("model-1.safetensors", "model.safetensors.index.json");
    for (name, bytes, cause) in [
        (shard, &whole(shard)[..5000], "the file has 5000 bytes"),
        (shard, &whole(shard)[..50], "the header is damaged"),
        (shard, b"version https://git-lfs", "Git LFS pointer"),
        (shard, b"<!doctype html>", "not a safetensors file"),
        (shard, b"", "not a safetensors file"),
        (shard, &whole("model-0.safetensors"), "is also in"),
        (index, br#"{"weight_map": {"a": "../a"}}"#, "a file in the same folder"),
        (index, br#"{"weight_map": {"a": "lost.safetensors"}}"#, "lost.safetensors"),
        ("config.json", b"[]", "not a JSON object"),
        ("config.json", br#"{"limit": [0, -Infinity]}"#, "-Infinity]}`. Python writes Infinity"),
    ] {
        let before = whole(name);
        fs::write(folder.path().join(name), bytes).unwrap();
        assert_refused(folder.path(), cause);
        fs::write(folder.path().join(name), before).unwrap();
    }
    fs::remove_file(folder.path().join(index)).unwrap();
    assert_refused(folder.path(), "there is no model.safetensors");
}
