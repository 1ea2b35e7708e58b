//! Vector clocks, which say which operations the program has ordered before another.
//!
//! A timeline is a chain of operations in which each waits for the one before: a stream, or one path through a
//! graph. So one number for each timeline describes all that an operation comes after.

/// Names an operation by its timeline and its place there, counted from 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stamp {
    /// The index of the timeline.
    pub timeline: usize,
    /// The place in the timeline.
    pub number: u64,
}

/// For each timeline, the last operation that is known to have ended.
#[derive(Clone, Debug, Default)]
pub struct Clock(Vec<u64>);

impl Clock {
    /// Whether the operation is known.
    pub fn has(&self, stamp: Stamp) -> bool {
        self.0.get(stamp.timeline).is_some_and(|&number| number >= stamp.number)
    }

    /// Adds an operation, and so those before it in its timeline.
    pub fn add(&mut self, Stamp { timeline, number }: Stamp) {
        self.0.resize(self.0.len().max(timeline + 1), 0);
        self.0[timeline] = self.0[timeline].max(number);
    }

    /// Adds all that another clock knows.
    pub fn join(&mut self, other: &Self) {
        self.0.resize(self.0.len().max(other.0.len()), 0);
        self.0.iter_mut().zip(&other.0).for_each(|(own, other)| *own = (*own).max(*other));
    }
}
