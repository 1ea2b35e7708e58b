//! `anabranch check`.

use anabranch::Tuning;
use anabranch_check::{Failure, Verdict};
use anyhow::{Result, ensure};
use indicatif::ProgressBar;
use serde_json::json;

use crate::options::{self, DeviceOptions};

/// Check a device: run random programs against a sequential model, and test each library's numbers
#[derive(clap::Args)]
pub struct Args {
    /// How many programs to run
    #[arg(long, value_name = "N", default_value_t = 1000)]
    programs: u64,
    /// The first program's seed; each next program takes the next number
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    /// How often to run each program, to repeat a race that does not always show
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..))]
    runs: u32,
    /// Print the counts as JSON, and the rest on standard error
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    options: DeviceOptions,
}

pub fn run(Args { programs, seed, runs, json, options }: Args) -> Result<()> {
    let say = |line: String| match json {
        true => {
            note!("{line}");
            Ok(())
        }
        false => out!("{line}"),
    };
    let mut config = options.config()?;
    config.tuning = Tuning::Off;
    // A cached kernel would say nothing about the compiler.
    config.cache_dir = None;
    let device = options::open(config.clone())?;
    config.device = device.info().id;
    say(format!("Checking {device}: {}", device.info().name))?;
    if let Some(reason) = device.fallback_reason() {
        say(format!("No GPU was taken: {reason}"))?;
    }

    let mut failures = 0;
    for (name, verdict) in anabranch_check::numerics(&device) {
        failures += usize::from(matches!(verdict, Verdict::Failed(_)));
        say(match verdict {
            Verdict::Passed => format!("  {name:<18} ok"),
            Verdict::Unavailable(reason) => format!("  {name:<18} not checked: {reason}"),
            Verdict::Failed(problem) => format!("  {name:<18} FAILED: {problem}"),
        })?;
    }
    drop(device);

    let seeds =
        (0..programs).flat_map(move |index| (0..runs).map(move |_| seed.wrapping_add(index)));
    let bar = ProgressBar::new(programs.saturating_mul(runs.into()));
    let report = anabranch_check::programs(&config, seeds, |_| bar.inc(1));
    bar.finish_and_clear();
    let (programs, operations) = (report.programs, report.operations);
    let verdict = if report.failures.is_empty() { "ok" } else { "FAILED" };
    say(format!(
        "  {:<18} {verdict}: {programs} programs, {operations} operations",
        "random programs"
    ))?;
    for (index, Failure { seed, problem, listing, .. }) in report.failures.iter().enumerate() {
        say(format!("\nProgram {seed} failed: {problem}"))?;
        if index == 0 {
            say(format!("The smallest failing form found:\n\n{listing}\n"))?;
        }
        let device = config.device;
        say(format!(
            "Repeat with: anabranch check --device {device} --seed {seed} --programs 1 --runs 1000"
        ))?;
    }

    failures += report.failures.len();
    if json {
        out!(
            "{}",
            json!({ "programs": programs, "operations": operations, "failures": failures })
        )?;
    }
    ensure!(failures == 0, "{} did not pass the check; failures: {failures}", config.device);
    Ok(())
}
