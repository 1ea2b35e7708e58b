//! An operation as it runs: the memory that it uses, and the checks on that once it has ended.

use std::ops::Range;
use std::sync::Arc;

use anabranch_emulator_settings::Check;
use anabranch_ptx::Mark;

use super::clock::Clock;
use super::guards::{Guard, InUse};
use super::history::{Touch, Verb};
use super::memory::{Allocation, Freed};
use super::region::Region;
use super::schedule::Operation;
use super::{checks, marks};
use crate::report;

/// A running operation.
pub struct Job {
    pub(super) operation: Arc<Operation>,
    /// It has the operation itself and all that is ordered before it.
    pub(super) clock: Arc<Clock>,
    pub(super) touches: Vec<(Arc<Allocation>, Touch)>,
    pub(super) in_use: Vec<InUse>,
    /// Whether the work may have waited for the host, and so comes after all that the host knows by its end.
    pub(super) follows_host: bool,
}

impl Job {
    pub(super) fn new(operation: Arc<Operation>, clock: Arc<Clock>) -> Self {
        Self { operation, clock, touches: Vec::new(), in_use: Vec::new(), follows_host: false }
    }

    /// Notes a touch of a region that lies within an allocation, and gives the host's address for it.
    pub(super) fn touch(&mut self, within: &Arc<Allocation>, region: Region, verb: Verb) -> usize {
        let offset = region.address - within.address;
        self.touch_ranges(within, region.ranges(offset), verb);
        within.host + offset
    }

    /// Notes a touch of the bytes at these offsets in an allocation.
    pub(super) fn touch_ranges(
        &mut self,
        within: &Arc<Allocation>,
        ranges: Vec<Range<usize>>,
        verb: Verb,
    ) {
        if within.is_host_visible() {
            self.in_use.push(InUse::new(within.clone()));
        }
        let operation = self.operation.clone();
        let touch = Touch { operation, verb, is_atomic: false, place: None, ranges };
        self.touches.push((within.clone(), touch));
    }

    /// Compares the touches with those of other operations, and gives the guards that they call for.
    pub(super) fn check(&mut self, horizon: &Clock) -> Vec<Guard> {
        // Kernels that share an atomic may have ordered their other accesses by it.
        let may_signal = |touch: &Touch| touch.is_atomic || touch.is_flag();
        for (allocation, touch) in self.touches.iter().filter(|one| may_signal(&one.1)) {
            let signals = allocation.history.lock().signals(touch, &self.clock);
            signals.iter().for_each(|clock| Arc::make_mut(&mut self.clock).join(clock));
        }
        let mut guards = Vec::new();
        for (allocation, touch) in std::mem::take(&mut self.touches) {
            if let Some(freed) = allocation.freed().filter(|freed| self.comes_after(freed)) {
                report::use_after_free(&touch, &allocation, &freed);
                continue;
            }
            if allocation.is_host_visible() {
                guards.extend(Guard::all_for(&allocation, &touch));
                if touch.verb == Verb::Write {
                    hand_to_host(&allocation, &touch);
                }
            }
            if checks(Check::Order) {
                let own = touch.at(Vec::new());
                let conflicts = allocation.history.lock().enter(touch, &self.clock, horizon);
                for other in conflicts {
                    report::unordered([&own, &other], &allocation, other.ranges[0].clone());
                }
            }
        }
        guards
    }

    /// A free that is not ordered with this operation is in the history, and is reported from there.
    fn comes_after(&self, freed: &Freed) -> bool {
        match freed {
            Freed::Call(_) => true,
            Freed::NotYetAllocated => false,
            Freed::Operation(free) => {
                self.clock.has(free.stamp) && !Arc::ptr_eq(free, &self.operation)
            }
        }
    }
}

/// Reports results of unset values that were written where the host can read them. All the bytes then count as
/// set, because the host may overwrite them unseen.
fn hand_to_host(allocation: &Allocation, touch: &Touch) {
    let Some(marks) = marks() else { return };
    let in_host = |bytes: &Range<usize>| allocation.host + bytes.start..allocation.host + bytes.end;
    let mut ranges = touch.ranges.iter().map(in_host);
    if let Some((at, mark)) = ranges.find_map(|bytes| marks.first_unset(bytes, true)) {
        let (operation, place) = (&touch.operation, touch.place.clone());
        report::unset_result(operation, place, allocation, at, &marks.origin(mark));
    }
    touch.ranges.iter().for_each(|bytes| marks.mark(in_host(bytes), Mark::SET));
}
