//! Random loops of library calls, which a stream replays as automatic graphs and patches.
//!
//! Each pass is compared bit for bit with the same calls on a stream that has automatic graphs off. Both
//! streams belong to one device, so they share their plans.

mod forms;
mod passes;
mod run;
mod step;
#[cfg(test)]
mod tests;

use anabranch::{Config, Device, ErrorKind, Result, Tuning, bf16, f16};

use crate::shapes::case::{Element, RESULT};
use crate::{Failure, MOST_FAILURES};
use passes::Loop;
use run::{Inputs, Runner};
use step::{Form, Step};

/// What [`loops`] found.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct LoopReport {
    /// The loops that were run.
    pub loops: u64,
    /// Their products, convolutions and attentions that had the eager bits.
    pub library_calls: u64,
    /// At least so many of those were patched in an automatic graph. The device counts patched steps
    /// of every kind, so each built-in and copy is assumed to be one of them, and is subtracted.
    pub patched: u64,
    /// Why some loops could not be run, if a library is not installed. That is not a failure.
    pub unavailable: Option<String>,
    /// The loops that failed. The check stops at the tenth.
    pub failures: Vec<Failure>,
}

/// Runs so many `passes` of the loop of each seed, and calls `progress` after each loop.
///
/// Each loop opens the device that `config` names anew, so that it meets no graph of an earlier one.
pub fn loops(
    config: &Config,
    seeds: impl Iterator<Item = u64>,
    passes: usize,
    mut progress: impl FnMut(),
) -> LoopReport {
    let (mut config, mut report) = (config.clone(), LoopReport::default());
    // A routine that sums in any order would differ from itself.
    config.tuning = Tuning::Deterministic;
    for seed in seeds {
        let mut trial = Trial { seed, report: &mut report, passes: Vec::new(), first: 0 };
        let outcome = trial.run(&config, passes);
        let listing = trial.listing();
        progress();
        let problem = match outcome {
            Err(error) if matches!(error.kind(), ErrorKind::LibraryUnavailable { .. }) => {
                report.unavailable = Some(error.kind().to_string());
                continue;
            }
            outcome => outcome.unwrap_or_else(|error| Some(error.to_string())),
        };
        report.loops += 1;
        report.failures.extend(problem.map(|problem| Failure { seed, problem, listing }));
        if report.failures.len() == MOST_FAILURES {
            break;
        }
    }
    report
}

/// One loop as it runs.
struct Trial<'a> {
    seed: u64,
    report: &'a mut LoopReport,
    /// The passes that a failure lists: those under way, after the one before them.
    passes: Vec<Vec<Step>>,
    /// The number of the first of those.
    first: usize,
}

impl Trial<'_> {
    /// Says how the first wrong pass differs from the eager one.
    fn run(&mut self, config: &Config, count: usize) -> Result<Option<String>> {
        let (device, body) = (Device::open(config.clone())?, Loop::new(self.seed));
        let inputs = Inputs::new(&device, self.seed, body.result_bytes)?;
        let mut eager = Runner::new(&device, &inputs, false)?;
        let other_inputs = Inputs::new(&device, !self.seed, body.result_bytes)?;
        let mut decoy = Runner::new(&device, &other_inputs, false)?;
        let mut replaying = Runner::new(&device, &inputs, config.auto_graphs)?;
        let mut passes = body.passes().take(count).peekable();
        while passes.peek().is_some() {
            self.keep_from(self.passes.len().saturating_sub(1));
            let old = self.passes.len();
            self.passes.extend(passes.by_ref().take(body.passes_per_wait));
            let new = &self.passes[old..];
            // The eager stream goes first, so planning never interrupts a run of the other.
            let (expected, before) = (eager.run(new)?, device.counters().patched);
            // A kernel that fails to run must not find the right sums left in its workspace.
            decoy.run(&new[..1])?;
            let actual = replaying.run(new)?;
            if let Some(wrong) = (0..new.len()).find(|&pass| actual[pass] != expected[pass]) {
                let repeats = eager.run(&new[wrong..=wrong])?[0] == expected[wrong];
                let problem = difference(&body, &new[wrong], &actual[wrong], &expected[wrong]);
                let doubt = if repeats { "" } else { ". A second eager pass differs too" };
                let number = self.first + old + wrong;
                self.passes.truncate(old + wrong + 1);
                self.keep_from((old + wrong).saturating_sub(1));
                return Ok(Some(format!("in pass {number}, {problem}{doubt}")));
            }
            let steps = new.iter().flatten();
            let others = steps.clone().filter(|step| !step.form.is_library_call()).count() as u64;
            self.report.library_calls += steps.count() as u64 - others;
            self.report.patched += (device.counters().patched - before).saturating_sub(others);
        }
        Ok(None)
    }

    fn keep_from(&mut self, index: usize) {
        self.passes.drain(..index);
        self.first += index;
    }

    fn listing(&self) -> String {
        let mut lines = Vec::new();
        for (index, pass) in self.passes.iter().enumerate() {
            lines.push(format!("pass {}:", self.first + index));
            for (number, step) in pass.iter().enumerate() {
                let has_changed = index > 0 && self.passes[index - 1][number] != *step;
                lines.push(format!("{} {number}: {step}", if has_changed { '*' } else { ' ' }));
            }
        }
        lines.join("\n")
    }
}

/// Describes the first step whose part of two unequal arrays of results differs.
fn difference(body: &Loop, pass: &[Step], actual: &[u8], expected: &[u8]) -> String {
    let byte = std::iter::zip(actual, expected).take_while(|(a, b)| a == b).count();
    let number = body.owner(byte);
    let Step { form, at, .. } = pass[number];
    let (result, width) = (at[RESULT]..at[RESULT] + form.bytes(RESULT), form.width(RESULT));
    if !result.contains(&byte) {
        return format!("results[{byte}] differs, which is near the result of step {number}");
    }
    let [actual, expected] = [actual, expected].map(|all| all[result.clone()].chunks(width));
    let pairs = Vec::from_iter(actual.zip(expected));
    let (wrong, all) = (pairs.iter().filter(|(a, b)| a != b).count(), pairs.len());
    let index = (byte - result.start) / width;
    let (actual, expected) = (value(&form, pairs[index].0), value(&form, pairs[index].1));
    format!(
        "{wrong} of the {all} values of step {number} lack the eager bits: \
         element {index} is {actual}, but should be {expected}"
    )
}

/// One element of a result.
fn value(form: &Form, bytes: &[u8]) -> f32 {
    match form.result_element() {
        Element::F32 => bytemuck::pod_read_unaligned(bytes),
        Element::F16 => bytemuck::pod_read_unaligned::<f16>(bytes).to_f32(),
        Element::Bf16 => bytemuck::pod_read_unaligned::<bf16>(bytes).to_f32(),
    }
}
