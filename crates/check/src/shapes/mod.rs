//! Compares products, convolutions, their gradients and attention at random shapes with plain loops.

mod attention;
pub(crate) mod case;
mod data;
mod generate;
mod reference;
mod run;
mod shrink;
pub(crate) mod stored;
#[cfg(test)]
mod tests;

use std::fmt::Debug;

use anabranch::{Config, ErrorKind, Result};

use crate::{Failure, MOST_FAILURES};
use generate::generate;
use run::Bench;

/// What [`shapes`] found.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ShapeReport {
    /// The cases that were run.
    pub shapes: u64,
    /// Why some cases could not be run, if a library is not installed. That is not a failure.
    pub unavailable: Option<String>,
    /// The cases that failed. The check stops at the tenth, or at one that fails the device.
    pub failures: Vec<Failure>,
}

/// Runs the case of each seed on the device that `config` names. Each case chooses its own tuning.
///
/// `starting` gets each seed and its case beforehand, since a library may also abort the process.
pub fn shapes(
    config: &Config,
    seeds: impl Iterator<Item = u64>,
    mut starting: impl FnMut(u64, &dyn Debug),
) -> Result<ShapeReport> {
    let (bench, mut report) = (Bench::open(config)?, ShapeReport::default());
    for seed in seeds {
        let attention = (seed % 8 == 7).then(|| attention::generate(seed));
        let case = generate(seed);
        let listed = attention.as_ref().map_or(&case as &dyn Debug, |attention| attention);
        starting(seed, listed);
        let outcome =
            attention.as_ref().map_or_else(|| bench.test(&case), |one| one.test(&bench.roomy));
        let problem = match outcome.as_ref().map_err(|error| error.kind()) {
            Err(kind @ ErrorKind::LibraryUnavailable { .. }) => {
                report.unavailable = Some(kind.to_string());
                continue;
            }
            outcome => outcome.err().map(ToString::to_string),
        };
        report.shapes += 1;
        let Some(problem) = problem else { continue };
        // Once the device has failed, every case does.
        let test = |case: &_| match bench.works() {
            true => bench.test(case).map_err(|error| error.kind().to_string()),
            false => Ok(()),
        };
        let (listing, problem) = if report.failures.is_empty() && attention.is_none() {
            let (case, problem) = shrink::shrink((case, problem), test);
            (format!("{case:?}"), problem)
        } else {
            (format!("{listed:?}"), problem)
        };
        report.failures.push(Failure { seed, problem, listing });
        if report.failures.len() == MOST_FAILURES || !bench.works() {
            break;
        }
    }
    Ok(report)
}
