//! `anabranch train`

mod save;

use std::io::{self, IsTerminal};
use std::path::PathBuf;
use std::time::Instant;

use anabranch::Tuning;
use anabranch_models::{Batch, Cnn, CnnWeights, Example, Trainer};
use anyhow::Result;
use clap::builder::RangedU64ValueParser;
use clap::value_parser;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use save::Destination;
use serde_json::json;

use crate::dataset;
use crate::options::{self, DeviceOptions};

/// Train a small convolutional network on Fashion-MNIST, or on data in the same format
#[derive(clap::Args)]
pub struct Args {
    /// A directory with MNIST's four IDX files, gzipped or not [default: Debian's Fashion-MNIST]
    #[arg(long, value_name = "DIR")]
    data: Option<PathBuf>,
    /// Passes over the training examples
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u32).range(1..))]
    epochs: u32,
    /// Examples in each step
    #[arg(long, value_name = "N", default_value_t = 128, value_parser = batch_size())]
    batch: usize,
    /// Decides the first weights and the order of the examples
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    /// Issue each operation of each step, instead of replaying a graph
    #[arg(long)]
    eager: bool,
    /// Make a GPU give the same weights bit for bit on every run, as the CPU always does
    #[arg(long)]
    deterministic: bool,
    /// Write the weights as safetensors, with PyTorch's names and layout
    #[arg(long, value_name = "FILE")]
    save: Option<PathBuf>,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    device: DeviceOptions,
}

fn batch_size() -> RangedU64ValueParser<usize> {
    (1..=Batch::MAX_LEN as u64).into()
}

pub fn run(args: Args) -> Result<()> {
    let destination = args.save.as_deref().map(Destination::new).transpose()?;
    let mut config = args.device.config()?;
    if args.deterministic {
        config.tuning = Tuning::Deterministic;
    }
    let dataset = dataset::load(args.data.as_deref())?;
    let (train, test) = (dataset.train.examples(), dataset.test.examples());
    let device = options::open(config)?;
    let cnn = Cnn::new(&device, &CnnWeights::random(args.seed))?;
    let mut trainer = Trainer::new(cnn, args.batch, args.seed)?.eager(args.eager);
    note!("Training on {device} ({}) with {} examples", device.info().name, train.len());

    let (mut seconds, mut accuracy) = (0.0, 0.0);
    for number in 1..=args.epochs {
        let title = format!("Epoch {number}/{}", args.epochs);
        let start = Instant::now();
        let loss = epoch(&mut trainer, &train, &title)?;
        let took = start.elapsed().as_secs_f64();
        seconds += took;
        accuracy = trainer.accuracy(&test)?;
        note!("{title}: last loss {loss:.4}, test accuracy {accuracy:.4}, {took:.2} s");
    }
    if let Some(destination) = destination {
        destination.write(&trainer.cnn().weights()?.to_safetensors())?;
    }
    if args.json {
        out!("{}", json!({ "test_accuracy": accuracy, "seconds": seconds }))
    } else {
        out!("Test accuracy {accuracy:.4} after {seconds:.2} s of training")
    }
}

/// Shows a bar on a terminal, and elsewhere a line for each quarter. Returns the last loss.
fn epoch(trainer: &mut Trainer, examples: &[Example], title: &str) -> Result<f32> {
    let (len, terminal) = (examples.len(), io::stderr().is_terminal());
    let bar = ProgressBar::new(len as u64)
        .with_style(ProgressStyle::with_template("{prefix} {wide_bar} {pos}/{len} {msg} {eta}")?)
        .with_prefix(title.to_owned())
        .with_finish(ProgressFinish::AndClear);
    let (mut loss, mut quarter) = (f32::NAN, 0);
    trainer.epoch(examples, |progress| {
        loss = progress.loss;
        bar.set_message(format!("loss {loss:.4}"));
        bar.set_position(progress.examples as u64);
        let before = std::mem::replace(&mut quarter, 4 * progress.examples / len);
        if !terminal && before < quarter && quarter < 4 {
            note!("{title}: {}/{len} examples, loss {loss:.4}", progress.examples);
        }
    })?;
    Ok(loss)
}
