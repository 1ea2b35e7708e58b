//! `anabranch train`

mod ranks;
mod save;

use std::io::{self, IsTerminal};
use std::path::PathBuf;
use std::time::Instant;

use anabranch::{ErrorKind, Tuning};
use anabranch_models::{Batch, Cnn, CnnWeights, Example, Trainer};
use anyhow::{Result, anyhow};
use clap::builder::RangedU64ValueParser;
use clap::value_parser;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use ranks::RankOptions;
use save::Destination;
use serde_json::json;

use crate::dataset::{self, Dataset};
use crate::options::{self, DeviceOptions};
use crate::profile::ProfileOptions;

/// Train a small convolutional network on Fashion-MNIST, or on data in the same format
#[derive(clap::Args)]
pub struct Args {
    /// A directory with MNIST's four IDX files, gzipped or not [default: Debian's Fashion-MNIST]
    #[arg(long, value_name = "DIR")]
    data: Option<PathBuf>,
    /// Passes over the training examples
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u32).range(1..))]
    epochs: u32,
    /// Examples in each step, on all ranks together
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
    /// Keep a GPU from rounding the inputs of convolutions to TF32
    #[arg(long)]
    no_tf32: bool,
    /// Write the weights as safetensors, with PyTorch's names and layout
    #[arg(long, value_name = "FILE")]
    save: Option<PathBuf>,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    device: DeviceOptions,
    #[command(flatten)]
    ranks: RankOptions,
    #[command(flatten)]
    profile: ProfileOptions,
}

fn batch_size() -> RangedU64ValueParser<usize> {
    (1..=Batch::MAX_LEN as u64).into()
}

pub fn run(args: Args) -> Result<()> {
    let place = args.ranks.place()?;
    // Other ranks learn only after joining whether they have a file to write.
    let destination = |wanted| args.save.as_deref().filter(|_| wanted).map(Destination::new);
    destination(place.rank == 0).transpose()?;
    let mut config = args.device.config_with(Tuning::Quick)?;
    config.device = place.device(config.device)?;
    if args.deterministic {
        config.tuning = Tuning::Deterministic;
    }
    let dataset = dataset::load(args.data.as_deref())?;
    let device = options::open_for_networks(config)?;

    let weights = CnnWeights::random(args.seed);
    let (cnn, saves) = match args.ranks.join(&device, &place)? {
        Some(world) => {
            let saves = ranks::is_first_to_name(&world, args.save.as_deref())?;
            (Cnn::data_parallel(&world, &weights)?, saves)
        }
        None => (Cnn::new(&device, &weights)?, true),
    };
    let destination = destination(saves).transpose()?;
    let mut trainer =
        Trainer::new(cnn.tf32(!args.no_tf32), args.batch, args.seed)?.eager(args.eager);

    let result = if place.rank == 0 {
        let work = || lead(&mut trainer, &dataset, args.epochs, place.size);
        Some(args.profile.watch(&device, work)?)
    } else {
        let examples = dataset.train.examples();
        (0..args.epochs).try_for_each(|_| trainer.epoch(&examples, |_| ())).map_err(explain)?;
        None
    };
    if let Some(destination) = destination {
        destination.write(&trainer.cnn().weights()?.to_safetensors())?;
    }
    let Some(((accuracy, seconds), traced)) = result else { return Ok(()) };
    match args.json {
        true => out!("{}", json!({ "test_accuracy": accuracy, "seconds": seconds }))?,
        false => out!("Test accuracy {accuracy:.4} after {seconds:.2} s of training")?,
    }
    traced
}

/// Trains, tests and reports. Returns the last test accuracy, and the seconds spent on training.
fn lead(trainer: &mut Trainer, dataset: &Dataset, epochs: u32, ranks: usize) -> Result<(f64, f64)> {
    let (train, test) = (dataset.train.examples(), dataset.test.examples());
    let device = trainer.cnn().device();
    let others = if ranks > 1 { format!(", as the first of {ranks} ranks") } else { String::new() };
    note!("Training on {device} ({}) with {} examples{others}", device.info().name, train.len());
    let (mut accuracy, mut seconds) = (0.0, 0.0);
    for number in 1..=epochs {
        let title = format!("Epoch {number}/{epochs}");
        let start = Instant::now();
        let loss = epoch(trainer, &train, &title)?;
        let took = start.elapsed().as_secs_f64();
        seconds += took;
        accuracy = trainer.accuracy(&test)?;
        note!("{title}: last loss {loss:.4}, test accuracy {accuracy:.4}, {took:.2} s");
    }
    Ok((accuracy, seconds))
}

/// Shows a bar on a terminal, and elsewhere a line for each quarter. Returns the last loss.
fn epoch(trainer: &mut Trainer, examples: &[Example], title: &str) -> Result<f32> {
    let (len, terminal) = (examples.len(), io::stderr().is_terminal());
    let bar = ProgressBar::new(len as u64)
        .with_style(ProgressStyle::with_template("{prefix} {wide_bar} {pos}/{len} {msg} {eta}")?)
        .with_prefix(title.to_owned())
        .with_finish(ProgressFinish::AndClear);
    let (mut loss, mut quarter) = (f32::NAN, 0);
    trainer
        .epoch(examples, |progress| {
            loss = progress.loss;
            bar.set_message(format!("loss {loss:.4}"));
            bar.set_position(progress.examples as u64);
            let before = std::mem::replace(&mut quarter, 4 * progress.examples / len);
            if !terminal && before < quarter && quarter < 4 {
                note!("{title}: {}/{len} examples, loss {loss:.4}", progress.examples);
            }
        })
        .map_err(explain)?;
    Ok(loss)
}

/// Leaves out this program's source line where the cause lies elsewhere.
fn explain(error: anabranch::Error) -> anyhow::Error {
    match error.kind() {
        kind @ ErrorKind::PeerTimeout { .. } => anyhow!("{kind} (`--timeout` sets this limit)"),
        kind @ (ErrorKind::PeerLost { .. } | ErrorKind::Other { .. }) => anyhow!("{kind}"),
        _ => error.into(),
    }
}
