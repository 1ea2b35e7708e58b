//! Passes on what the checks find, once for each place in the code.

use rustc_hash::FxHashSet;

use crate::error::FaultKind;
use crate::machine::{Mistake, Run, unflatten};

/// The places that have been reported, each as the kind of mistake and two lines.
pub type Reported = FxHashSet<(FaultKind, [String; 2])>;

pub struct Findings<'a> {
    pub run: &'a Run<'a>,
    /// The number of the block that is running.
    pub block: u64,
    /// What has been found here, as the step and a number for the other place.
    seen: FxHashSet<(usize, u64)>,
}

/// A mistake, with the line of the other access and the rest of its description.
pub struct Finding {
    pub mistake: Mistake,
    pub other: Option<String>,
    pub sequel: String,
}

impl<'a> Findings<'a> {
    pub fn new(run: &'a Run<'a>) -> Self {
        Self { run, block: 0, seen: FxHashSet::default() }
    }

    /// Reports a warp's mistake at the step `pc`, unless that step has made it with the `other` place before.
    #[cold]
    pub fn add(
        &mut self,
        warp: usize,
        pc: usize,
        other: u64,
        describe: impl FnOnce(&Self) -> Finding,
    ) {
        if !self.seen.insert((pc, other)) {
            return;
        }
        let Finding { mistake, other, sequel } = describe(self);
        let mut fault = self.run.blame(mistake, self.block, warp, pc);
        let mut lines = [fault.place.clone(), other.clone().unwrap_or_default()];
        lines.sort();
        (fault.other, fault.sequel) = (other, sequel);
        match self.run.launch.report {
            None => drop(self.run.fault.set(fault)),
            Some(report) if self.run.checks.reported.lock().insert((fault.kind, lines)) => {
                report(fault)
            }
            Some(_) => {}
        }
    }

    /// Names a thread by its number, and that of its block.
    pub fn thread(&self, block: u64, thread: usize) -> String {
        let (thread, block) = (
            unflatten(thread as u64, self.run.launch.threads),
            unflatten(block, self.run.launch.blocks),
        );
        format!("thread {thread:?} of block {block:?}")
    }
}
