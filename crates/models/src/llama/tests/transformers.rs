//! A random model's logits beside those of Hugging Face's transformers.

use std::process::Command;

use anabranch::bf16;
use serde_json::json;

use super::{Llama, Model, device, logits};

#[test]
#[ignore = "needs python3 with transformers"]
fn in_bf16_we_are_about_as_close_to_transformers_f32_as_its_own_bf16_is() {
    let model = Model::new(json!({
        "vocab_size": 1000,
        "hidden_size": 512,
        "intermediate_size": 1024,
        "num_hidden_layers": 4,
        "num_attention_heads": 8,
        "rms_norm_eps": 1e-5,
    }));
    let (folder, tokens, device) = (model.save(), model.prompts(&[200]), device());
    let mut python = Command::new("python3");
    python.args(["-c", include_str!("transformers.py")]).arg(folder.path());
    let output = python
        .arg(if device.is_gpu() { "cuda" } else { "cpu" })
        .arg(json!(tokens).to_string())
        .output()
        .unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let [exact, theirs]: [Vec<f64>; 2] = serde_json::from_slice(&output.stdout).unwrap();

    let error = |found: &[f64]| {
        assert_eq!(found.len(), exact.len());
        let squares: f64 = found.iter().zip(&exact).map(|(a, b)| (a - b).powi(2)).sum();
        (squares / exact.iter().map(|b| b * b).sum::<f64>()).sqrt()
    };
    let wide = Llama::<f32>::load(&device, folder.path()).unwrap();
    let narrow = Llama::<bf16>::load(&device, folder.path()).unwrap();
    for most in [1, 32] {
        let in_f32 = error(&logits(&wide, &tokens, most)[0]);
        let (ours, theirs) = (error(&logits(&narrow, &tokens, most)[0]), error(&theirs));
        println!(
            "relative errors in steps of up to {most}: {in_f32:.2e} in f32, {ours:.2e} in bf16, \
             and {theirs:.2e} for transformers"
        );
        assert!(in_f32 < 1e-4 && ours <= 1.5 * theirs);
    }
}
