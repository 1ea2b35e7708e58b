//! The settings that `anabranch emulate` hands to the emulator by the environment.
//!
//! The command uses this crate to refuse bad settings early, and the emulator to read them. It is an
//! internal part of Anabranch, and may change in any release.

mod checks;
mod driver;
mod suppressions;

use std::path::PathBuf;

pub use checks::{Check, Checks, Kind};
pub use driver::{DriverFunction, Version};
pub use suppressions::Suppressions;

/// The variable that holds the number of devices.
pub const GPUS: &str = "ANABRANCH_EMULATE_GPUS";
/// The variable that holds the bytes of memory of each device.
pub const MEMORY: &str = "ANABRANCH_EMULATE_MEMORY";
/// The variable that holds the [`Version`] of CUDA that the driver has.
pub const CUDA: &str = "ANABRANCH_EMULATE_CUDA";
/// The variable that holds a list of [`Checks`].
pub const CHECKS: &str = "ANABRANCH_EMULATE_CHECKS";
/// The variable that names a file of [`Suppressions`].
pub const SUPPRESS: &str = "ANABRANCH_EMULATE_SUPPRESS";
/// The variable that names the file to which each report is appended, as one line of JSON.
pub const REPORTS: &str = "ANABRANCH_EMULATE_REPORTS";

/// The most devices that can be emulated.
pub const MOST_GPUS: usize = 16;
/// The most memory that one device can have.
pub const MOST_MEMORY: usize = (256_u64 << 30) as usize;
/// The memory of a device unless [`MEMORY`] is set.
pub const DEFAULT_MEMORY: usize = (8_u64 << 30) as usize;

/// All the settings.
#[derive(Clone, Debug)]
pub struct Settings {
    /// From 0 to [`MOST_GPUS`].
    pub gpus: usize,
    /// The bytes of each device.
    pub memory: usize,
    /// The version of CUDA that the driver has.
    pub cuda: Version,
    /// What to look for.
    pub checks: Checks,
    /// The reports to leave out.
    pub suppressions: Suppressions,
    /// The file to which reports are appended.
    pub reports: Option<PathBuf>,
}

impl Default for Settings {
    fn default() -> Self {
        let (checks, suppressions) = Default::default();
        let (memory, cuda) = (DEFAULT_MEMORY, Version::DEFAULT);
        Self { gpus: 1, memory, cuda, checks, suppressions, reports: None }
    }
}

impl Settings {
    /// Reads the variables. One that is empty counts as not set. The error says which is wrong, and why.
    pub fn from_environment() -> Result<Self, String> {
        let get = |name| std::env::var_os(name).filter(|value| !value.is_empty());
        let text = |name| get(name).map(|value| value.to_string_lossy().into_owned());
        let number = |name, default, most| match text(name) {
            None => Ok(default),
            Some(text) => (text.parse().ok().filter(|&number: &usize| number <= most))
                .ok_or_else(|| format!("{name} must be a number from 0 to {most}, not `{text}`")),
        };
        let checks = text(CHECKS).map(|list| list.parse()).transpose();
        let cuda = text(CUDA).map(|version| version.parse()).transpose();
        let suppressions = get(SUPPRESS).map(|path| Suppressions::read(path.as_ref()));
        Ok(Self {
            gpus: number(GPUS, 1, MOST_GPUS)?,
            memory: number(MEMORY, DEFAULT_MEMORY, MOST_MEMORY)?,
            cuda: cuda.map_err(|why| format!("{CUDA}: {why}"))?.unwrap_or(Version::DEFAULT),
            checks: checks.map_err(|why| format!("{CHECKS}: {why}"))?.unwrap_or_default(),
            suppressions: suppressions.transpose()?.unwrap_or_default(),
            reports: get(REPORTS).map(PathBuf::from),
        })
    }
}
