//! `anabranch classify`.

mod report;
mod weights;

use std::path::PathBuf;
use std::sync::mpsc::{self, SyncSender};

use anabranch::{Pending, Tuning};
use anabranch_models::{Classifier, Precision, ResNet};
use anyhow::{Result, ensure};
use clap::ValueEnum;
use clap::builder::RangedU64ValueParser;
use rayon::prelude::*;
use report::Report;
use weights::WeightOptions;

use crate::options::{self, DeviceOptions};
use crate::photo;
use crate::profile::ProfileOptions;

const BUNDLED_NAME: &str = "cat.png (bundled)";

/// Label photos with a pretrained ResNet
#[derive(clap::Args)]
pub struct Args {
    /// PNG, JPEG, WebP, GIF, BMP or TIFF files [default: a bundled photo of a cat]
    #[arg(value_name = "IMAGE")]
    images: Vec<PathBuf>,
    #[command(flatten)]
    weights: WeightOptions,
    /// The type that the network computes in
    #[arg(long, default_value = "f32", ignore_case = true)]
    precision: Float,
    /// Images per batch, up to 1024
    #[arg(long, value_name = "N", default_value = "32")]
    #[arg(value_parser = RangedU64ValueParser::<usize>::new().range(1..=1024))]
    batch: usize,
    /// Print JSON, with all the logits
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
    F16,
}

/// An image's name, and its pixels or why it has none.
type Decoded = (String, Result<Vec<u8>>);

pub fn run(args: Args) -> Result<()> {
    let device = options::open_for_networks(args.options.config_with(Tuning::Quick)?)?;
    let (precision, type_name) = match args.precision {
        Float::F32 => (Precision::F32, "f32"),
        Float::F16 => (Precision::F16, "f16"),
    };
    let weights = args.weights.load(device.config())?;
    note!("{} in {type_name} on {device} ({})", weights.architecture(), device.info().name);
    let mut report = Report::new(args.json);
    let ((), traced) = std::thread::scope(|scope| {
        let (sender, decoded) = mpsc::sync_channel(args.batch);
        scope.spawn(|| decode(&args.images, sender));
        let classifier = Classifier::new(ResNet::new(&device, &weights, precision)?);
        args.profile
            .watch(&device, || classify(classifier, decoded.into_iter(), args.batch, &mut report))
    })?;
    let failed = report.finish()?;
    traced?;
    ensure!(failed == 0, "{failed} of {} images not classified", args.images.len().max(1));
    Ok(())
}

/// Sends the images in order, until they run out or nobody listens.
fn decode(paths: &[PathBuf], sender: SyncSender<Decoded>) {
    if paths.is_empty() {
        let _ = sender.send((BUNDLED_NAME.to_owned(), photo::decode(photo::BUNDLED)));
    }
    let load = |path: &PathBuf| (path.display().to_string(), photo::load(path));
    let _ = paths
        .chunks(4 * rayon::current_num_threads())
        .flat_map(|paths| paths.par_iter().map(load).collect::<Vec<_>>())
        .try_for_each(|image| sender.send(image));
}

/// Submits each batch before waiting for the one before, so that the two overlap.
fn classify(
    mut classifier: Classifier,
    mut images: impl Iterator<Item = Decoded>,
    batch: usize,
    report: &mut Report,
) -> Result<()> {
    let mut running: Option<(Vec<String>, Pending<Vec<f32>>)> = None;
    let mut pixels = Vec::new();
    loop {
        let mut names = Vec::new();
        pixels.clear();
        while names.len() < batch
            && let Some((name, image)) = images.next()
        {
            match image {
                Ok(image) => {
                    pixels.extend(image);
                    names.push(name);
                }
                Err(error) => report.fail(&name, format_args!("{error:#}")),
            }
        }
        let next = if names.is_empty() { None } else { Some((names, classifier.submit(&pixels)?)) };
        if let Some((names, logits)) = std::mem::replace(&mut running, next) {
            let logits = logits.wait()?;
            for (name, logits) in names.iter().zip(logits.chunks(logits.len() / names.len())) {
                report.add(name, logits)?;
            }
        }
        if running.is_none() {
            return Ok(());
        }
    }
}
