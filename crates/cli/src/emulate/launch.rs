//! Starts the user's command in the stand-in's environment, and collects the reports of its processes.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

use anabranch_emulator_settings::{
    CHECKS, CUDA, Checks, GPUS, MEMORY, MOST_GPUS, MOST_MEMORY, REPORTS, SUPPRESS, Settings,
    Suppressions, Version,
};
use anyhow::{Context, Result, anyhow, ensure};
use serde_json::Value;

use super::{Args, child, compiler, toolkit};

/// The exit status after a report. ThreadSanitizer has the same.
const REPORTED: u8 = 66;

pub fn run(args: Args) -> Result<ExitCode> {
    let mut command = Command::new(&args.command[0]);
    command.args(&args.command[1..]).envs(settings(&args)?);
    let unwritable = |path: &Path| format!("cannot write the report {}", path.display());
    let create = |path| File::create(path).with_context(|| unwritable(path));
    let report_file = args.report.as_deref().map(create).transpose()?;

    let nvcc = compiler::find()?;
    let root = toolkit::prepare(nvcc.as_deref())?;
    command.envs(environment(&root, &toolkit::overlays(&root, version(&args)?)?)?);
    // An `emulate` within this one then finds the same compiler.
    command.envs(nvcc.map(|nvcc| (compiler::CHOICE, nvcc)));

    let log = tempfile::Builder::new().prefix("anabranch-reports-").tempfile();
    let log = log.context("cannot make a temporary file")?;
    command.env(REPORTS, std::path::absolute(log.path())?);
    let status = match child::run(&mut command) {
        Ok(status) => Ok(status),
        Err(error) => {
            note!("error: cannot run {}: {error}", args.command[0].display());
            // These are a shell's statuses.
            Err(if error.kind() == ErrorKind::NotFound { 127 } else { 126 })
        }
    };

    let lines = fs::read(log.path()).context("the file of reports has gone")?;
    drop(log);
    // An `emulate` around this one counts these reports too.
    if let Some(Ok(mut outer)) = std::env::var_os(REPORTS).map(|path| append(&path)) {
        outer.write_all(&lines)?;
    }
    if let Some((mut file, path)) = report_file.zip(args.report.as_deref()) {
        // A process that was killed may have left part of a line.
        let reports = lines.split(|&byte| byte == b'\n').flat_map(serde_json::from_slice::<Value>);
        writeln!(file, "{:#}", reports.collect::<Value>()).with_context(|| unwritable(path))?;
    }
    Ok(match status {
        Err(status) => ExitCode::from(status),
        Ok(status) => match status.signal() {
            Some(signal) if lines.is_empty() || child::STOPS.contains(&signal) => {
                child::end_by(signal)
            }
            _ if lines.is_empty() => ExitCode::from(status.code().unwrap_or(1) as u8),
            _ => ExitCode::from(REPORTED),
        },
    })
}

fn append(path: &OsString) -> std::io::Result<File> {
    File::options().append(true).open(path)
}

/// The version of CUDA that the driver is to have.
fn version(args: &Args) -> Result<Version> {
    match &args.cuda {
        Some(text) => text.parse().map_err(|why| anyhow!("--cuda: {why}")),
        None => Ok(Settings::from_environment().map_err(|why| anyhow!(why))?.cuda),
    }
}

/// The variables by which the options reach the emulator.
fn settings(args: &Args) -> Result<Vec<(&'static str, OsString)>> {
    // The variables may be set already. A mistake in one is shown here, before any process meets it.
    Settings::from_environment().map_err(|why| anyhow!(why))?;
    let mut settings = vec![(CUDA, version(args)?.to_string().into())];
    if let Some(gpus) = args.gpus {
        ensure!(gpus <= MOST_GPUS, "--gpus can be {MOST_GPUS} at most");
        settings.push((GPUS, gpus.to_string().into()));
    }
    if let Some(bytes) = args.memory {
        ensure!(bytes <= MOST_MEMORY as u64, "--memory can be {}G at most", MOST_MEMORY >> 30);
        settings.push((MEMORY, bytes.to_string().into()));
    }
    if let Some(checks) = &args.checks {
        checks.parse::<Checks>().map_err(|why| anyhow!("--checks: {why}"))?;
        settings.push((CHECKS, checks.into()));
    }
    if let Some(path) = &args.suppress {
        Suppressions::read(path).map_err(|why| anyhow!(why))?;
        // The command may change its folder.
        settings.push((SUPPRESS, std::path::absolute(path)?.into()));
    }
    Ok(settings)
}

/// The variables by which shells, Make, CMake, linkers and the loader find the stand-in at `root`.
fn environment(root: &Path, overlays: &[PathBuf]) -> Result<Vec<(&'static str, OsString)>> {
    let homes = ["CUDA_HOME", "CUDA_PATH", "CUDA_ROOT", "CUDA_BIN_PATH", "CUDAToolkit_ROOT"];
    let mut variables = Vec::from(homes.map(|name| (name, root.into())));
    variables.push(("CUDACXX", root.join("bin/nvcc").into()));
    let lists: [(_, &[_]); 3] = [
        ("PATH", &["bin", toolkit::HOST_COMPILERS]),
        ("LIBRARY_PATH", &["lib64"]),
        ("LD_LIBRARY_PATH", &["lib64"]),
    ];
    for (name, folders) in lists {
        let old = std::env::var_os(name).filter(|old| !old.is_empty());
        let old = old.or((name == "PATH").then(|| "/usr/bin:/bin".into()));
        let first = overlays.iter().filter(|_| name == "LD_LIBRARY_PATH").cloned();
        let new = first.chain(folders.iter().map(|folder| root.join(folder)));
        let all: Vec<PathBuf> = new.chain(old.iter().flat_map(std::env::split_paths)).collect();
        variables.push((name, std::env::join_paths(all)?));
    }
    let mut makefiles = OsString::from(root.join(toolkit::MAKEFILE));
    makefiles.extend(std::env::var_os("MAKEFILES").iter().flat_map(|old| [" ".as_ref(), &**old]));
    variables.push(("MAKEFILES", makefiles));
    Ok(variables)
}
