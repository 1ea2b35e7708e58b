//! The work that a capturing thread issues to streams outside its capture.
//!
//! Such work runs at once, and only once. If it writes bytes that the capture uses, or uses bytes that
//! the capture writes, it was almost certainly meant to be a step, and the graph would be wrong without
//! it. So the later of the two calls is refused. Other work may belong to a job that a thread pool
//! runs here while the capture waits, and must not be disturbed.

use std::collections::HashMap;
use std::ops::Range;

use super::Tape;
use crate::base::error::{Cause, ErrorKind, Label, Outcome, Place};
use crate::order::{History, Stamp, Stamps};
use crate::runtime::{Access, Buffer};

#[derive(Default)]
pub(super) struct Outside {
    /// The name of each operation outside the capture, and where the program issued it.
    operations: Vec<(Box<str>, Place)>,
    /// The first of them on each timeline.
    timelines: HashMap<u32, usize>,
    /// Their accesses, by the buffer's serial number, so that no buffer is kept alive.
    accesses: Accesses,
    /// The accesses of the first `indexed` steps. Most captures never need them.
    recorded: Accesses,
    indexed: usize,
}

/// For each buffer, which operations of some list last read and wrote each byte.
#[derive(Default)]
struct Accesses(HashMap<u64, History>);

impl Accesses {
    fn add(&mut self, operation: usize, buffer: &Buffer, range: Range<usize>, write: bool) {
        // All the graphs of a pool use these blocks, and keep nothing in them between replays.
        if !buffer.holds_berths() {
            let new = || History::new(buffer.bytes(), Stamps::default());
            let stamp = Stamp { timeline: 0, number: operation as u64 + 1 };
            self.0.entry(buffer.serial()).or_insert_with(new).record(range, write, stamp);
        }
    }

    /// An operation that writes some of the range, or that reads some of it if this is a `write`.
    fn conflict(&self, buffer: &Buffer, range: Range<usize>, write: bool) -> Option<usize> {
        let mut found = None;
        self.0.get(&buffer.serial())?.conflicts(range, write, |_, stamp| found = Some(stamp));
        found.map(|stamp| stamp.number as usize - 1)
    }
}

impl Outside {
    fn label(&self, operation: usize) -> Label<'_> {
        let (name, location) = &self.operations[operation];
        Label { name, location: *location }
    }
}

impl Tape {
    /// Fails if an operation outside the capture conflicts with one of its steps.
    pub(super) fn check_outside(&mut self, label: Label, accesses: &[Access]) -> Outcome {
        for access in accesses {
            if let Some(step) =
                self.conflict(access.buffer, access.range.clone(), access.is_write())
            {
                return Err(outside_capture(label, Some(step)));
            }
        }
        Ok(())
    }

    /// Remembers an operation outside the capture.
    pub(super) fn note_outside(&mut self, label: Label, timeline: u32, accesses: &[Access]) {
        let Outside { operations, timelines, accesses: noted, .. } = &mut self.outside;
        timelines.entry(timeline).or_insert(operations.len());
        for access in accesses {
            noted.add(operations.len(), access.buffer, access.range.clone(), access.is_write());
        }
        operations.push((label.name.into(), label.location));
    }

    /// Fails if a new step conflicts with an operation outside the capture.
    pub(super) fn check_step(&self, label: Label, accesses: &[Access]) -> Outcome {
        let outside = &self.outside;
        let conflict =
            |one: &Access| outside.accesses.conflict(one.buffer, one.range.clone(), one.is_write());
        if !outside.operations.is_empty()
            && let Some(operation) = accesses.iter().find_map(conflict)
        {
            return Err(outside_capture(outside.label(operation), Some(label)));
        }
        Ok(())
    }

    /// Fails if the capturing thread has issued work to `timeline`, for which the capture is now to wait.
    pub(super) fn check_join(&self, label: Label, timeline: u32) -> Outcome {
        let first = self.outside.timelines.get(&timeline);
        first.map_or(Ok(()), |&first| Err(outside_capture(self.outside.label(first), Some(label))))
    }

    /// Fails if the capturing thread issued work, but none of it to the capture.
    pub fn check_not_missed(&self) -> Outcome {
        if self.steps.is_empty() && !self.outside.operations.is_empty() {
            return Err(outside_capture(self.outside.label(0), None));
        }
        Ok(())
    }

    /// A step that writes some of the range, or that reads some of it if this is a `write`.
    pub(super) fn conflict(
        &mut self,
        buffer: &Buffer,
        range: Range<usize>,
        write: bool,
    ) -> Option<Label<'_>> {
        self.find(buffer)?;
        let Outside { recorded, indexed, .. } = &mut self.outside;
        for (number, step) in self.steps.iter().enumerate().skip(*indexed) {
            for one in &step.uses {
                recorded.add(number, &self.buffers[one.buffer], one.range.clone(), one.write);
            }
        }
        *indexed = self.steps.len();
        let step = &self.steps[recorded.conflict(buffer, range, write)?];
        Some(Label { name: &step.name, location: step.location })
    }
}

#[cold]
fn outside_capture(operation: Label, recorded: Option<Label>) -> Cause {
    let describe = |Label { name, location }: Label| format!("`{name}` at {location}");
    let (operation, recorded) = (describe(operation), recorded.map(describe));
    Box::new(ErrorKind::OutsideCapture { operation, recorded })
}
