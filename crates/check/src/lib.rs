//! The health check behind `anabranch check`.
//!
//! [`programs`] runs random programs on a device and compares each with a sequential model that
//! shares no code with the runtime. [`numerics`] checks the results of each library, and [`shapes`]
//! those of products and convolutions at random shapes. [`loops`] compares automatic graphs of such calls
//! with eager results. A [`Neighbour`] runs all this beside other CUDA code.
//!
//! Its items are public only for the other crates of this project, and may change in any release.

mod ballast;
mod generate;
mod listing;
mod loops;
mod model;
mod neighbour;
mod numeric;
mod program;
mod rig;
mod run;
mod shapes;
mod shrink;
#[cfg(test)]
mod tests;

use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use anabranch::Config;
pub use loops::{LoopReport, loops};
pub use neighbour::{Neighbour, NeighbourReport, Tally};
pub use numeric::{Verdict, check as numerics};
pub use shapes::{ShapeReport, shapes};

use crate::generate::generate;
use crate::rig::Rigs;

/// A program that runs for this long has hung. Shrinking one takes much less.
const HUNG: Duration = Duration::from_secs(60);
/// After this many failures there is no more to learn.
const MOST_FAILURES: usize = 10;

/// What [`programs`] found.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Report {
    /// The programs that were run.
    pub programs: u64,
    /// Their steps, each counted once.
    pub operations: u64,
    /// The programs that failed. The check stops at the tenth, or at one that hangs or panics.
    pub failures: Vec<Failure>,
}

/// A program, a loop or a random shape that failed.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Failure {
    /// The seed of the whole program, or of the case before it was simplified.
    pub seed: u64,
    /// What went wrong in `listing`.
    pub problem: String,
    /// The program's steps, or the case. The first failure is cut down to the least that still fails.
    /// For a loop, the pass that failed and the one before it.
    pub listing: String,
}

/// Runs the program of each seed on the device that `config` names, and calls `progress` after each.
///
/// Some programs also use a second opening of that device, and a CPU device. The programs choose
/// their own streams, limits and schedule, whatever `config` says. If one hangs, its threads and
/// its devices are left behind.
pub fn programs(
    config: &Config,
    seeds: impl Iterator<Item = u64> + Clone + Send + 'static,
    progress: impl FnMut(&Report),
) -> Report {
    programs_with_peer(config, config.device, seeds, progress)
}

/// Like [`programs`], with an opening of `peer` as the second device.
pub fn programs_with_peer(
    config: &Config,
    peer: anabranch::DeviceSelector,
    seeds: impl Iterator<Item = u64> + Clone + Send + 'static,
    mut progress: impl FnMut(&Report),
) -> Report {
    let (sender, outcomes) = mpsc::channel();
    let (config, to_run) = (config.clone(), seeds.clone());
    let worker = std::thread::spawn(move || {
        let mut rigs = Rigs::new(config, to_run.clone().next().unwrap_or(0));
        rigs.peer = peer;
        let mut failures = 0;
        for seed in to_run {
            let program = generate(seed);
            let steps = program::count(&program.steps);
            let failure = rigs.test(&program).err().map(|problem| {
                failures += 1;
                let (program, problem) = match failures {
                    1 => shrink::shrink((program, problem), |program| rigs.test(program)),
                    _ => (program, problem),
                };
                Failure { seed, problem, listing: program.to_string() }
            });
            if sender.send((steps, failure)).is_err() || failures == MOST_FAILURES {
                break;
            }
        }
    });
    let mut report = Report::default();
    for seed in seeds {
        report.programs += 1;
        match outcomes.recv_timeout(HUNG) {
            Ok((steps, failure)) => {
                report.operations += steps as u64;
                report.failures.extend(failure);
            }
            Err(stop) => {
                let problem = match stop {
                    RecvTimeoutError::Timeout => format!("it did not end within {HUNG:?}"),
                    RecvTimeoutError::Disconnected => "it panicked".to_owned(),
                };
                report.failures.push(Failure {
                    seed,
                    problem,
                    listing: generate(seed).to_string(),
                });
                return report;
            }
        }
        progress(&report);
        if report.failures.len() == MOST_FAILURES {
            break;
        }
    }
    // So that the devices have closed before the process can exit.
    worker.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
    report
}
