//! `anabranch generate`.

mod chat;
mod files;
mod prompts;
mod report;
mod template;
mod tokens;

use std::path::{Path, PathBuf};
use std::time::Instant;

use anabranch::{Device, ErrorKind, bf16};
use anabranch_models::{GenerateOptions, Llama, LlamaConfig, LlamaError, LlamaFloat};
use anyhow::Result;
use chat::Chat;
use clap::ValueEnum;
use clap::builder::RangedU64ValueParser;
use report::Report;

use crate::hub;
use crate::options::{self, DeviceOptions};
use crate::profile::ProfileOptions;

/// Answer prompts with a language model of the Llama architecture
#[derive(clap::Args)]
pub struct Args {
    /// What to ask. Several prompts share their steps. `-` reads standard input, and adds it to the prompt before it
    #[arg(value_name = "PROMPT", required = true)]
    prompts: Vec<String>,
    /// A model on the Hugging Face Hub, or a folder that holds one
    #[arg(long, value_name = "NAME_OR_DIR", default_value = hub::SMOLLM.name)]
    model: PathBuf,
    /// The most tokens in a reply
    #[arg(long, value_name = "N", default_value = "256", allow_negative_numbers = true)]
    #[arg(value_parser = RangedU64ValueParser::<usize>::new().range(1..))]
    max_tokens: usize,
    /// The type of the weights and activations
    #[arg(long, default_value = "f32", ignore_case = true)]
    precision: Float,
    /// 0 takes the likeliest token, and more draws one at random
    #[arg(long, value_name = "T", default_value = "0", allow_negative_numbers = true)]
    #[arg(value_parser = temperature)]
    temperature: f32,
    /// Makes the draws repeatable [default: a new one, which is printed]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// Read the text of a special token in a prompt, such as `<|im_end|>`, as that token
    #[arg(long)]
    special_tokens: bool,
    /// Issue a lone reply's steps anew, instead of replaying a captured graph
    #[arg(long)]
    eager: bool,
    /// Print JSON, with the tokens
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    options: DeviceOptions,
    #[command(flatten)]
    profile: ProfileOptions,
}

#[derive(Clone, Copy, ValueEnum)]
enum Float {
    F32,
    Bf16,
}

fn temperature(text: &str) -> Result<f32, &'static str> {
    let temperature = text.parse().ok().filter(|&t: &f32| t >= 0.0 && t.is_finite());
    temperature.ok_or("it must be a finite number of at least 0")
}

pub fn run(mut args: Args) -> Result<()> {
    args.prompts = prompts::gather(&args.prompts, std::io::stdin())?;
    let device = options::open_for_dense_networks(args.options.config()?)?;
    let folder = files::locate(&args.model)?;
    match args.precision {
        Float::F32 => generate::<f32>(&args, &device, &folder, "f32"),
        Float::Bf16 => generate::<bf16>(&args, &device, &folder, "bf16"),
    }
}

/// If the device is out of memory, adds what would need less.
fn advise(error: LlamaError, remedy: &str) -> anyhow::Error {
    match &error {
        LlamaError::Device(cause) if matches!(cause.kind(), ErrorKind::OutOfMemory { .. }) => {
            anyhow::Error::from(error).context(format!("{remedy} would need less memory"))
        }
        _ => error.into(),
    }
}

fn generate<T: LlamaFloat>(
    args: &Args,
    device: &Device,
    folder: &Path,
    type_name: &str,
) -> Result<()> {
    // Mistakes that are quick to find come before the weights.
    let config = LlamaConfig::read(folder)?;
    let chat = Chat::load(folder)?;
    let prompts = args.prompts.iter().map(|prompt| chat.encode(prompt, args.special_tokens));
    let prompts = prompts.collect::<Result<Vec<_>>>()?;
    let seed = args.seed.unwrap_or_else(|| fastrand::u32(..).into());
    let options = GenerateOptions::new()
        .max_tokens(args.max_tokens)
        .temperature(args.temperature)
        .seed(seed)
        .end_tokens(chat.end_token)
        .eager(args.eager);
    options.check(&config, &prompts)?;

    let smaller = match args.precision {
        Float::F32 => "`--precision bf16` or a smaller model",
        Float::Bf16 => "a smaller model",
    };
    let llama = Llama::<T>::load(device, folder).map_err(|error| advise(error, smaller))?;
    let drawn = if args.temperature > 0.0 { format!(", with seed {seed}") } else { String::new() };
    note!("{} in {type_name} on {device} ({}){drawn}", args.model.display(), device.info().name);

    let end_tokens = [config.end_tokens(), chat.end_token.as_slice()].concat();
    let mut report = Report::new(&chat, &args.prompts, &end_tokens, args.json);
    // When each step ended, and how many tokens it gave.
    let mut steps = Vec::new();
    let shorter = |error| advise(error, "fewer or shorter prompts, or a lower `--max-tokens`,");
    let start = Instant::now();
    let ((), traced) = args.profile.watch(device, || {
        for tokens in llama.generate(&prompts, &options).map_err(shorter)? {
            let tokens = tokens.map_err(shorter)?;
            steps.push((start.elapsed().as_secs_f64(), tokens.len()));
            tokens.into_iter().try_for_each(|token| report.add(token))?;
        }
        Ok(())
    })?;
    report.finish(args.max_tokens, config.context())?;
    note_speed(prompts.iter().map(Vec::len).sum(), &steps);
    traced
}

/// The first step waits for the prompts, so the speed is that of the others.
fn note_speed(prompt_tokens: usize, steps: &[(f64, usize)]) {
    let [(first, _), rest @ ..] = steps else { return };
    let count = |steps: &[(f64, usize)]| steps.iter().map(|step| step.1).sum::<usize>();
    let speed = rest.last().map(|(last, _)| count(rest) as f64 / (last - first));
    let speed = speed.map_or(String::new(), |speed| format!(", then {speed:.1} tokens a second"));
    note!("{prompt_tokens} tokens in, {} out: the first after {first:.2} s{speed}", count(steps));
}
