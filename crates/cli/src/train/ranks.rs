//! This process's place among those that train together.

use std::path::{self, Path, PathBuf};
use std::time::Duration;

use anabranch::{Communicator, Device, DeviceSelector};
use anyhow::{Context, Result, bail, ensure};
use sha2::{Digest, Sha256};

use super::explain;

#[derive(clap::Args)]
#[command(
    next_help_heading = "Several GPUs (one process each, with RANK, WORLD_SIZE and LOCAL_RANK set)"
)]
pub struct RankOptions {
    /// A path that all ranks can reach, through which they pass NCCL's id
    #[arg(long, value_name = "FILE")]
    id_file: Option<PathBuf>,
    /// How long to wait for another rank, at the start and in each step
    #[arg(long, value_name = "SECONDS", default_value = "60", value_parser = seconds)]
    timeout: Duration,
}

/// What the launcher's variables say.
pub struct Place {
    pub rank: usize,
    pub size: usize,
    local_rank: usize,
}

impl RankOptions {
    pub fn place(&self) -> Result<Place> {
        let (rank, size) = match (variable("RANK")?, variable("WORLD_SIZE")?) {
            (Some(rank), Some(size)) => (rank, size),
            (None | Some(0), None) if self.id_file.is_none() => (0, 1),
            (None, Some(1)) => (0, 1),
            (_, None) => bail!("WORLD_SIZE is not set; it must be the number of processes"),
            (None, _) => bail!("RANK is not set; it must be this process's number, from 0"),
        };
        ensure!(rank < size, "RANK is {rank}, but must be below WORLD_SIZE, which is {size}");
        ensure!(
            size == 1 || self.id_file.is_some(),
            "WORLD_SIZE is {size}, so `--id-file FILE` must name a path that all ranks can reach"
        );
        Ok(Place { rank, size, local_rank: variable("LOCAL_RANK")?.unwrap_or(0) })
    }

    /// Waits for the other ranks. There is no communicator without a file.
    pub fn join(&self, device: &Device, place: &Place) -> Result<Option<Communicator>> {
        let builder = Communicator::builder().timeout(self.timeout);
        let join = |path| builder.join_through_file(device, place.rank, place.size, path);
        self.id_file.as_ref().map(join).transpose().map_err(explain)
    }
}

impl Place {
    /// The device to open, given the one that the user chose.
    pub fn device(&self, chosen: DeviceSelector) -> Result<DeviceSelector> {
        match chosen {
            DeviceSelector::Cpu if self.size > 1 => {
                bail!("WORLD_SIZE is {}, but processes train together only on GPUs", self.size)
            }
            DeviceSelector::Auto if self.size > 1 || self.local_rank > 0 => {
                Ok(DeviceSelector::Cuda(self.local_rank))
            }
            _ => Ok(chosen),
        }
    }
}

/// Whether no lower rank names the same path. All ranks must ask.
pub fn is_first_to_name(world: &Communicator, path: Option<&Path>) -> Result<bool> {
    let path = path.map(path::absolute).transpose()?.unwrap_or_default();
    let own: [u8; 32] = Sha256::digest(path.as_os_str().as_encoded_bytes()).into();
    let s = world.device().streams().compute();
    let gather = || {
        let mut all = s.alloc(world.size())?;
        s.all_gather(world, &s.array_from(&[own])?, &mut all)?;
        s.to_vec(&all)?.wait()
    };
    Ok(!gather().map_err(explain)?[..world.rank()].contains(&own))
}

fn variable(name: &str) -> Result<Option<usize>> {
    let value = std::env::var_os(name).unwrap_or_default();
    match value.to_string_lossy().trim() {
        "" => Ok(None),
        text => text
            .parse()
            .map(Some)
            .ok()
            .with_context(|| format!("{name} is {text:?}, but must be a whole number from 0")),
    }
}

fn seconds(text: &str) -> Result<Duration> {
    let duration = text.trim().parse().ok().and_then(|n| Duration::try_from_secs_f64(n).ok());
    duration.filter(|duration| !duration.is_zero()).context("expected a number of seconds above 0")
}
