//! `anabranch emulate`: runs a command with a stand-in for the CUDA toolkit.
//!
//! The stand-in is a folder in the user's cache, which `toolkit` makes. Its programs are small scripts that call
//! the hidden subcommand `emulate-tool`.

#[cfg(target_os = "linux")]
mod child;
#[cfg(target_os = "linux")]
mod compiler;
#[cfg(target_os = "linux")]
mod device_code;
#[cfg(target_os = "linux")]
mod launch;
#[cfg(target_os = "linux")]
mod libraries;
#[cfg(target_os = "linux")]
mod nvrtc;
#[cfg(target_os = "linux")]
mod smi;
#[cfg(target_os = "linux")]
mod toolkit;
#[cfg(target_os = "linux")]
mod tools;

use std::ffi::OsString;
use std::path::PathBuf;

#[cfg(target_os = "linux")]
pub use {launch::run, tools::run as run_tool};

/// Build or run unchanged CUDA programs with no GPU, and report their races and memory errors
///
/// The command and its children get an nvcc that builds for the CPU, and Anabranch's libraries in
/// place of NVIDIA's. The exit status is 66 if anything was reported, and otherwise the command's.
#[derive(clap::Args)]
#[cfg_attr(not(target_os = "linux"), allow(dead_code))]
pub struct Args {
    /// How many GPUs there are [default: 1]
    #[arg(long, value_name = "N")]
    gpus: Option<usize>,
    /// The memory of each GPU, such as 512M or 16G [default: 8G]
    #[arg(long, value_name = "SIZE", value_parser = size)]
    memory: Option<u64>,
    /// The version of CUDA that the driver has, such as 12.0 [default: 13.0]
    #[arg(long, value_name = "VERSION")]
    cuda: Option<String>,
    /// The checks to make, such as `order,host`, or to leave out, such as `no-unset`
    #[arg(long, value_name = "LIST")]
    checks: Option<String>,
    /// Leave out the reports that this file lists
    #[arg(long, value_name = "FILE")]
    suppress: Option<PathBuf>,
    /// Write the reports to this file, as JSON
    #[arg(long, value_name = "FILE")]
    report: Option<PathBuf>,
    /// The command and its arguments, such as `nvcc app.cu`, `./app` or `make test`
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

/// Acts as one program of the stand-in for the CUDA toolkit
#[derive(clap::Args)]
#[cfg_attr(not(target_os = "linux"), allow(dead_code))]
pub struct ToolArgs {
    toolkit: PathBuf,
    name: String,
    #[arg(last = true)]
    arguments: Vec<OsString>,
}

/// A number of bytes. The units are powers of 1,024.
fn size(text: &str) -> Result<u64, &'static str> {
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let unit = unit.to_ascii_uppercase();
    let unit = unit.strip_suffix("IB").or(unit.strip_suffix('B')).unwrap_or(&unit);
    let power = ["", "K", "M", "G", "T"].iter().position(|one| *one == unit);
    let bytes = number.trim().parse::<f64>().ok().zip(power);
    let bytes = bytes.map(|(number, power)| number * 1024f64.powi(power as i32));
    let bytes = bytes.filter(|bytes| (1.0..2f64.powi(48)).contains(bytes));
    bytes.map(|bytes| bytes as u64).ok_or("expected a size such as 512M or 1.5G")
}

#[cfg(not(target_os = "linux"))]
pub fn run(_: Args) -> anyhow::Result<std::process::ExitCode> {
    anyhow::bail!("`emulate` needs Linux")
}

#[cfg(not(target_os = "linux"))]
pub fn run_tool(_: ToolArgs) -> anyhow::Result<std::process::ExitCode> {
    anyhow::bail!("`emulate` needs Linux")
}

#[test]
fn sizes_have_units() {
    for (text, bytes) in [("7", 7), ("2k", 2048), ("1.5G", 3 << 29), ("3 MiB", 3 << 20)] {
        assert_eq!(size(text), Ok(bytes));
    }
    for text in ["", "0", "-1G", "G", "1X", "inf", "1e3", "999999T"] {
        assert!(size(text).is_err(), "{text}");
    }
}
