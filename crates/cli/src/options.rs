//! The options that choose and configure the device.

use std::fs::File;
use std::path::{Path, PathBuf};

use anabranch::formats::tensorflow::{self, Encoding, MessageType};
use anabranch::{Config, Device, DeviceSelector, Probe, Tuning};
use anyhow::{Context, Result, ensure};

/// Options override the file, which overrides the `ANABRANCH_*` variables.
#[derive(clap::Args)]
#[command(next_help_heading = "Device options")]
pub struct DeviceOptions {
    /// auto, cpu or cuda:N [default: ANABRANCH_DEVICE, else auto: a GPU if one works]
    #[arg(long, value_name = "D", value_parser = selector)]
    device: Option<DeviceSelector>,
    /// Take settings from a TensorFlow configuration (.pb, .pbtxt or .json)
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// What that file holds: ConfigProto (the default), GPUOptions or StreamMergeOptions
    #[arg(long, value_name = "TYPE", requires = "config")]
    message: Option<MessageType>,
}

impl DeviceOptions {
    /// The settings. Fields of the file that are not used are noted on standard error.
    pub fn config(&self) -> Result<Config> {
        let mut config = from_env()?;
        if let Some(path) = &self.config {
            let unused = apply_file(&mut config, path, self.message)?;
            if !unused.is_empty() {
                note!("note: {}: not used: {}", path.display(), unused.join(", "));
            }
        }
        config.device = self.device.unwrap_or(config.device);
        Ok(config)
    }

    /// The settings with this mode of `tuning`, unless `ANABRANCH_TUNING` names one.
    pub fn config_with(&self, tuning: Tuning) -> Result<Config> {
        Ok(anabranch_bench::with_tuning(self.config()?, tuning))
    }

    /// Opens the device with the settings of [`config`](Self::config).
    pub fn open(&self) -> Result<Device> {
        open(self.config()?)
    }
}

pub fn from_env() -> Result<Config> {
    Config::from_env().map_err(plain)
}

pub fn open(config: Config) -> Result<Device> {
    Device::open(config).map_err(plain)
}

/// Like [`open`], but a GPU must also have NVRTC, cuBLASLt and cuDNN. If `auto` ends at the CPU,
/// says why.
pub fn open_for_networks(config: Config) -> Result<Device> {
    open_with(config, true)
}

/// Like [`open_for_networks`], for one without convolutions, which needs no cuDNN.
pub fn open_for_dense_networks(config: Config) -> Result<Device> {
    open_with(config, false)
}

fn open_with(mut config: Config, needs_cudnn: bool) -> Result<Device> {
    let device = open(config.clone())?;
    let Some(lack) = device.is_gpu().then(|| missing_library(&config, needs_cudnn)).flatten()
    else {
        if let Some(reason) = device.fallback_reason() {
            note!("note: using the CPU, since no GPU works: {reason}");
        }
        return Ok(device);
    };
    ensure!(config.device == DeviceSelector::Auto, "{device} needs {lack}");
    note!("note: using the CPU, since {device} needs {lack}");
    drop(device);
    config.device = DeviceSelector::Cpu;
    open(config)
}

/// Returns the fields that are set but not used.
pub fn apply_file(
    config: &mut Config,
    path: &Path,
    message: Option<MessageType>,
) -> Result<Vec<String>> {
    let encoding = Encoding::from_path(path)?;
    let name = || path.display().to_string();
    let file = File::open(path).with_context(name)?;
    if file.metadata().is_ok_and(|file| file.is_file() && file.len() == 0) {
        note!("warning: {} is empty", name());
    }
    match tensorflow::apply(config, file, message.unwrap_or(MessageType::ConfigProto), encoding) {
        Err(error @ tensorflow::Error::Malformed { .. }) if message.is_none() => {
            anyhow::bail!("{}: {error} (`--message` chooses another type)", name())
        }
        other => other.with_context(name),
    }
}

fn missing_library(config: &Config, needs_cudnn: bool) -> Option<String> {
    let Probe { nvrtc, cublas_lt, cudnn, .. } = Probe::new(config);
    let cudnn = needs_cudnn.then_some(("cuDNN", cudnn));
    [("NVRTC", nvrtc), ("cuBLASLt", cublas_lt)].into_iter().chain(cudnn).find_map(
        |(name, library)| Some(format!("{name}, which is unavailable: {}", library.err()?)),
    )
}

pub fn selector(text: &str) -> Result<DeviceSelector> {
    text.parse().map_err(plain)
}

/// The cause alone: this program's source line is no help with a mistake in a setting.
fn plain(error: anabranch::Error) -> anyhow::Error {
    anyhow::anyhow!("{}", error.kind())
}
