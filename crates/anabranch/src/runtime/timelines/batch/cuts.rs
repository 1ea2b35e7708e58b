//! The places inside runs at which a consumer has been found waiting.
//!
//! A run leaves one event, at its end. So where another timeline or the host has asked for an operation in the
//! middle of a run, later runs that begin in the same way end at that operation.

use std::collections::HashSet;

use foldhash::fast::FixedState;

/// How many of a timeline's latest operations can be traced to their places.
const RECENT: usize = 512;
/// All places are forgotten after so many runs, or when there are so many, since the consumers may be gone.
const MOST_RUNS: u32 = 8192;
const MOST_PLACES: usize = 4096;

/// The places at which runs must end. A place is named by the hash of its run up to that operation.
#[derive(Default)]
pub(super) struct Cuts {
    /// The number and the place of each operation, at its number modulo [`RECENT`].
    recent: Vec<(u64, u64)>,
    places: HashSet<u64, FixedState>,
    runs: u32,
}

impl Cuts {
    /// Notes the place of an operation, and says whether its run must end there.
    #[inline]
    pub fn pass(&mut self, number: u64, place: u64) -> bool {
        let index = number as usize % RECENT;
        if index >= self.recent.len() {
            self.recent.resize(index + 1, (0, 0));
        }
        self.recent[index] = (number, place);
        !self.places.is_empty() && self.places.contains(&place)
    }

    /// Notes that a run has ended with this operation. A consumer of that one waits for nothing later, so it needs no
    /// cut.
    pub fn end_run(&mut self, last: u64) {
        self.recent.get_mut(last as usize % RECENT).into_iter().for_each(|entry| entry.0 = 0);
        self.runs += 1;
        if self.runs == MOST_RUNS || self.places.len() >= MOST_PLACES {
            (self.places, self.runs) = Default::default();
        }
    }

    pub fn add(&mut self, number: u64) {
        let entry = self.recent.get(number as usize % RECENT).filter(|entry| entry.0 == number);
        self.places.extend(entry.map(|entry| entry.1));
    }
}
