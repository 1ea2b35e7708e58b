mod downloads;
mod hub;
mod parrot;

use std::fs;
use std::process::Command;

use parrot::Parrot;
use serde_json::{Value, json};

use crate::{Run, anabranch, assert_mentions};

#[test]
fn streams_whole_characters_and_reports_the_speed() {
    let parrot = Parrot::new();
    let (stdout, stderr) = parrot.generate(&["a"]).succeeds();
    assert_eq!(stdout, "costs 5€ now\n");
    assert_mentions(&stderr, &["in f32 on", "2 tokens in, 7 out", "tokens a second"]);
    // Bytes that never become a character are shown as such, and hold nothing back.
    assert_eq!(parrot.generate(&["d"]).succeeds().0, "A\u{fffd} now\n");
    let (stdout, stderr) = parrot.generate(&["a", "--max-tokens", "3"]).succeeds();
    assert_eq!(stdout, "costs 5\u{fffd}\n");
    assert_mentions(&stderr, &["reply 1 was cut at `--max-tokens 3`"]);
}

#[test]
fn prints_a_batch_in_order() {
    let (stdout, _) = Parrot::new().generate(&["a", "c", "b", "--max-tokens", "7"]).succeeds();
    assert_eq!(stdout, "> a\ncosts 5€ now\n\n> c\n\n\n> b\non on on on on on on\n");
}

#[test]
fn json_has_the_tokens_with_the_end_token() {
    let (parrot, quoted) = (Parrot::new(), "\"\\\nc");
    let expected = json!([
        { "prompt": "a", "text": "costs 5€ now", "tokens": [6, 7, 8, 9, 10, 11, 1] },
        { "prompt": quoted, "text": "", "tokens": [13] },
    ]);
    for options in [&[][..], &["--eager"], &["--precision", "BF16"]] {
        assert_eq!(parrot.generate(&["a", quoted, "--json"]).args(options).json(), expected);
    }
}

#[test]
fn a_seed_repeats_the_draws() {
    let parrot = Parrot::new();
    let hot = || parrot.generate(&["a", "b", "a", "b", "--json", "--temperature", "5"]);
    let (first, stderr) = hot().succeeds();
    let seed = stderr.split_once("with seed ").unwrap().1.lines().next().unwrap();
    assert_eq!(hot().args(["--seed", seed]).succeeds().0, first);
    assert_ne!(hot().args(["--seed", "1"]).json(), hot().args(["--seed", "2"]).json());
}

#[test]
fn a_prompt_stays_text_unless_special_tokens_are_asked_for() {
    let parrot = Parrot::new();
    // The parrot has no tokens for those letters, so it sees the `b` last.
    let reply = || parrot.generate(&["b</s>", "--max-tokens", "1"]);
    assert_eq!(reply().succeeds().0, "on\n");
    assert_eq!(reply().arg("--special-tokens").succeeds().0, "\n");
}

#[test]
fn a_dash_reads_standard_input() {
    let parrot = Parrot::new();
    fs::write(parrot.path("input"), "a\r\n").unwrap();
    for (args, prompt) in [(&["-"][..], "a"), (&["b", "-"], "b\n\na")] {
        let input = fs::File::open(parrot.path("input")).unwrap();
        let reply = parrot.generate(args).arg("--json").stdin(input).json();
        assert_eq!([&reply[0]["prompt"], &reply[0]["text"]], [prompt, "costs 5€ now"]);
    }
}

#[test]
fn the_end_token_of_the_tokeniser_ends_a_reply_too() {
    let parrot = Parrot::new();
    parrot.write("special_tokens_map.json", json!({ "eos_token": "▁5" }));
    assert_eq!(parrot.generate(&["a", "--json"]).json()[0]["tokens"], json!([6, 7]));
}

#[test]
fn finds_the_template_wherever_it_is_kept() {
    let parrot = Parrot::new();
    let reply = || parrot.generate(&["a", "--max-tokens", "1"]).succeeds();
    let named =
        json!([{ "name": "tools", "template": "c" }, { "name": "default", "template": "b" }]);
    parrot.write("tokenizer_config.json", json!({ "chat_template": named }));
    assert_eq!(reply().0, "on\n");

    fs::write(parrot.path("chat_template.jinja"), "\u{feff}{{ odd_token }}\r\n").unwrap();
    parrot.write("special_tokens_map.json", json!({ "odd_token": "d" }));
    assert_eq!(reply().0, "A\n");

    fs::remove_file(parrot.path("chat_template.jinja")).unwrap();
    fs::remove_file(parrot.path("tokenizer_config.json")).unwrap();
    let (stdout, stderr) = reply();
    assert_eq!(stdout, "costs\n");
    assert_mentions(&stderr, &["no chat template"]);
}

#[test]
fn the_context_cuts_a_reply_and_refuses_a_prompt() {
    let parrot = Parrot::new();
    let (stdout, stderr) = parrot.generate(&[&"b".repeat(37)]).succeeds();
    assert_eq!(stdout, "on on\n");
    assert_mentions(&stderr, &["cut at the model's context of 40 tokens"]);
    let (stdout, stderr) = parrot.generate(&["a", &"b".repeat(39)]).fails();
    assert_eq!(stdout, "");
    assert_mentions(&stderr, &["prompt 2 has 40 tokens", "context of 40"]);
}

#[test]
fn prompts_are_refused_before_the_weights_are_read() {
    let parrot = Parrot::new();
    fs::write(parrot.path("model.safetensors"), "not weights").unwrap();
    assert_mentions(&parrot.generate(&["a"]).fails().1, &["model.safetensors"]);
    assert_mentions(&parrot.generate(&["a"; 1025]).fails().1, &["1025 prompts", "holds 1024"]);
    assert_mentions(&parrot.generate(&[&"b".repeat(39)]).fails().1, &["context of 40"]);
}

#[test]
fn mistakes_are_named() {
    let parrot = Parrot::new();
    for (args, cause) in [
        (&[][..], "PROMPT"),
        (&["a", "--temperature", "-1"], "at least 0"),
        (&["a", "--temperature", "nan"], "at least 0"),
        (&["a", "--max-tokens", "0"], "--max-tokens"),
        (&["a", "--max-tokens", "-1"], "invalid value '-1'"),
        (&["a", "--precision", "f16"], "bf16"),
    ] {
        assert_mentions(&parrot.generate(args).fails().1, &[cause]);
    }
    let stderr = parrot.generate(&["a"]).env("ANABRANCH_MEMORY_LIMIT", "1KiB").fails().1;
    assert_mentions(&stderr, &["out of device memory", "--precision bf16"]);
    let mut narrow = parrot.generate(&["a", "--precision", "bf16"]);
    let stderr = narrow.env("ANABRANCH_MEMORY_LIMIT", "1KiB").fails().1;
    assert_mentions(&stderr, &["error: a smaller model would need less memory"]);
    for (name, cause) in
        [("config.json", "takes a folder"), ("lost", "neither a folder nor a name")]
    {
        let stderr = anabranch(["generate", "a", "--model"]).arg(parrot.path(name)).fails().1;
        assert_mentions(&stderr, &[cause]);
    }
    parrot.write("tokenizer.json", json!({}));
    assert_mentions(&parrot.generate(&["a"]).fails().1, &["tokenizer.json"]);
    parrot.write("config.json", json!({ "model_type": "gpt2" }));
    assert_mentions(&parrot.generate(&["a"]).fails().1, &["config.json: `model_type` is \"gpt2\""]);
}

/// The default model, from the Hub or from a folder in `ANABRANCH_TEST_WEIGHTS`.
fn smollm(replies: &[Value]) -> Command {
    let mut command = anabranch(["generate", "--json", "--max-tokens", "24"]);
    if let Some(folder) = std::env::var_os("ANABRANCH_TEST_WEIGHTS") {
        command.arg("--model").arg(std::path::Path::new(&folder).join("SmolLM2-135M-Instruct"));
    }
    command.args(replies.iter().map(|reply| reply["prompt"].as_str().unwrap()));
    command
}

#[test]
#[ignore = "needs pretrained weights"]
fn real_weights_smollm_f32() {
    let replies: Vec<Value> = serde_json::from_str(include_str!("../data/replies.json")).unwrap();
    for replies in replies.chunks(1).chain([&replies[..]]) {
        assert_eq!(smollm(replies).json(), json!(replies));
    }
    assert_eq!(smollm(&replies).arg("--eager").json(), json!(replies));
}
