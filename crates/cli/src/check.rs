//! `anabranch check`.

use std::time::Duration;

use anabranch::{Config, DeviceSelector, Tuning};
use anabranch_check::{
    Failure, LoopReport, Neighbour, NeighbourReport, Report, ShapeReport, Tally, Verdict,
};
use anyhow::{Result, anyhow, ensure};
use indicatif::ProgressBar;
use serde_json::{Value, json};

use crate::options::{self, DeviceOptions};

/// Check a device: run random programs, loops and shapes, and compare each with a result that is known to be right
#[derive(clap::Args)]
pub struct Args {
    /// How many programs to run
    #[arg(long, value_name = "N", default_value_t = 1000)]
    programs: u64,
    /// The second device of the programs, such as cuda:1 [default: another opening of the first]
    #[arg(long, value_name = "D", value_parser = options::selector)]
    peer: Option<DeviceSelector>,
    /// How many loops of library calls to replay as automatic graphs, and compare with their eager bits
    #[arg(long, value_name = "N", default_value_t = 16)]
    loops: u64,
    /// How many passes each loop makes
    #[arg(long, value_name = "N", default_value_t = 500)]
    passes: usize,
    /// How many products, convolutions, gradients and attentions to run, at random shapes
    #[arg(long, value_name = "N", default_value_t = 200)]
    shapes: u64,
    /// On a GPU, how long to go on checking beside a thread that uses CUDA itself; 0 turns that off
    #[arg(long, value_name = "SECONDS", default_value_t = 10)]
    neighbour: u64,
    /// The seed of the first program, loop and shape; each next one takes the next number
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    /// How often to run each program, to repeat a race that does not always show
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..))]
    runs: u32,
    /// Print each shape on standard error before it runs, to find one that crashes a library
    #[arg(long)]
    list_shapes: bool,
    /// Print the counts as JSON, and the rest on standard error
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    options: DeviceOptions,
}

pub fn run(args: Args) -> Result<()> {
    let Args {
        programs,
        peer,
        loops,
        passes,
        shapes,
        neighbour,
        seed,
        runs,
        list_shapes,
        json,
        options,
    } = args;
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
    let is_gpu = device.is_gpu();
    drop(device);

    let mut check = Check { config, seed, say: &say, failures };
    let mut counts = json!({ "neighbour": null });
    check.programs(programs, peer, runs, &mut counts)?;
    check.loops(loops, passes, &mut counts)?;
    check.shapes(shapes, list_shapes, &mut counts)?;
    if is_gpu && neighbour > 0 {
        check.beside_a_neighbour(neighbour, &mut counts)?;
    }

    let Check { config, failures, .. } = check;
    if json {
        counts["failures"] = failures.into();
        out!("{counts}")?;
    }
    ensure!(failures == 0, "{} did not pass the check; failures: {failures}", config.device);
    Ok(())
}

/// The random parts of the check. Each prints what it found, and adds its counts to the JSON.
struct Check<'a> {
    config: Config,
    seed: u64,
    say: &'a dyn Fn(String) -> Result<()>,
    failures: usize,
}

impl Check<'_> {
    fn programs(
        &mut self,
        count: u64,
        peer: Option<DeviceSelector>,
        runs: u32,
        counts: &mut Value,
    ) -> Result<()> {
        let seeds = self.seeds(count).flat_map(move |seed| (0..runs).map(move |_| seed));
        let option = peer.map(|peer| format!(" --peer {peer}")).unwrap_or_default();
        let peer = peer.unwrap_or(self.config.device);
        let bar = ProgressBar::new(count.saturating_mul(runs.into()));
        let Report { programs, operations, failures, .. } =
            anabranch_check::programs_with_peer(&self.config, peer, seeds, |_| bar.inc(1));
        bar.finish_and_clear();
        (counts["programs"], counts["operations"]) = (programs.into(), operations.into());
        let found = format!("{programs} programs, {operations} operations");
        self.verdict("random programs", failures.is_empty(), found)?;
        self.describe(
            "Program",
            &failures,
            &format!("--loops 0 --shapes 0 --programs 1 --runs 1000{option}"),
        )
    }

    fn loops(&mut self, count: u64, passes: usize, counts: &mut Value) -> Result<()> {
        let bar = ProgressBar::new(count);
        let LoopReport { loops, library_calls, patched, unavailable, failures, .. } =
            anabranch_check::loops(&self.config, self.seeds(count), passes, || bar.inc(1));
        bar.finish_and_clear();
        (counts["loops"], counts["library_calls"]) = (loops.into(), library_calls.into());
        counts["patched_library_calls"] = patched.into();
        let found = format!(
            "{loops} loops, {library_calls} library calls, of which at least {patched} were patched"
        );
        self.verdict("random loops", failures.is_empty(), found)?;
        self.not_checked("other loops", unavailable)?;
        self.describe(
            "Loop",
            &failures,
            &format!("--programs 0 --shapes 0 --loops 1 --passes {passes}"),
        )
    }

    fn shapes(&mut self, count: u64, list: bool, counts: &mut Value) -> Result<()> {
        let bar = if list { ProgressBar::hidden() } else { ProgressBar::new(count) };
        let ShapeReport { shapes, unavailable, failures, .. } =
            anabranch_check::shapes(&self.config, self.seeds(count), |seed, case| {
                if list {
                    note!("Shape {seed}: {case:?}");
                }
                bar.inc(1);
            })?;
        bar.finish_and_clear();
        counts["shapes"] = shapes.into();
        self.verdict("random shapes", failures.is_empty(), format!("{shapes} cases"))?;
        self.not_checked("other shapes", unavailable)?;
        self.describe("Shape", &failures, "--programs 0 --loops 0 --shapes 1")
    }

    fn beside_a_neighbour(&mut self, seconds: u64, counts: &mut Value) -> Result<()> {
        // The driver may crash in this part, so say that it has begun.
        (self.say)(format!("Checking for {seconds} s beside a neighbour that uses CUDA itself"))?;
        let neighbour = Neighbour::start(&options::open(self.config.clone())?, self.seed)
            .map_err(|error| anyhow!("the neighbour could not start: {error}"))?;
        self.not_checked("its cuBLAS", neighbour.lacks_cublas.clone())?;
        let (bar, time) = (ProgressBar::new(seconds), Duration::from_secs(seconds));
        let progress = || bar.set_position(bar.elapsed().as_secs());
        let NeighbourReport { theirs, programs, loops, shapes, failures, error, .. } =
            neighbour.check_beside(&self.config, self.seed, time, progress);
        bar.finish_and_clear();

        let Tally { waits, captures, spoilt, handles, errors, .. } = theirs;
        let error_count: u64 = errors.values().sum();
        counts["neighbour"] = json!({
            "waits": waits, "captures": captures, "spoilt": spoilt, "handles": handles,
            "errors": error_count, "programs": programs, "loops": loops, "shapes": shapes,
        });
        let found =
            format!("{waits} waits, {captures} captures ({spoilt} spoilt), {handles} handles");
        self.verdict("its side", errors.is_empty(), found)?;
        for (error, count) in &errors {
            (self.say)(format!("    {count} times: {error}"))?;
        }
        let found = format!("{programs} programs, {loops} loops, {shapes} shapes");
        self.verdict("our side", failures.is_empty() && error.is_none(), found)?;
        if let Some(error) = &error {
            (self.say)(format!("    {error}"))?;
        }
        for (index, (kind, failure)) in failures.iter().enumerate() {
            self.show(kind, failure, index == 0)?;
        }
        self.failures += errors.len() + failures.len() + usize::from(error.is_some());
        Ok(())
    }

    fn seeds(&self, count: u64) -> impl Iterator<Item = u64> + Clone + use<> {
        let first = self.seed;
        (0..count).map(move |index| first.wrapping_add(index))
    }

    fn verdict(&self, name: &str, passed: bool, found: String) -> Result<()> {
        (self.say)(format!("  {name:<18} {}: {found}", if passed { "ok" } else { "FAILED" }))
    }

    fn not_checked(&self, name: &str, reason: Option<String>) -> Result<()> {
        reason.map_or(Ok(()), |reason| (self.say)(format!("  {name:<18} not checked: {reason}")))
    }

    /// Counts and prints `failures`. `options` are those that run one of them again, apart from its seed.
    fn describe(&mut self, kind: &str, failures: &[Failure], options: &str) -> Result<()> {
        self.failures += failures.len();
        let command = format!("anabranch check --device {} --neighbour 0", self.config.device);
        for (index, failure) in failures.iter().enumerate() {
            self.show(kind, failure, index == 0)?;
            (self.say)(format!("Repeat with: {command} {options} --seed {}", failure.seed))?;
        }
        Ok(())
    }

    fn show(&self, kind: &str, failure: &Failure, with_listing: bool) -> Result<()> {
        let Failure { seed, problem, listing, .. } = failure;
        (self.say)(format!("\n{kind} {seed} failed: {problem}"))?;
        let title = match kind {
            "Loop" => "Its last passes, with places in bytes and a * at each step that has changed",
            _ => "The smallest failing form found",
        };
        if with_listing {
            (self.say)(format!("{title}:\n\n{listing}\n"))?;
        }
        Ok(())
    }
}
