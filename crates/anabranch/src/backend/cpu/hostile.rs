//! The choices of a [hostile schedule](crate::Config::hostile_schedule).
//!
//! A delay ends as soon as something waits for the delayed work. So it costs a correct program
//! little, while work that should have waited and does not runs ahead.

use std::time::Duration;

use fastrand::Rng;
use parking_lot::Mutex;

const LONGEST_DELAY_MICROS: u64 = 4000;

/// Hands each of a device's queues dice of its own.
pub(super) struct Hostile(Mutex<Dice>);

impl Hostile {
    pub fn new(seed: u64) -> Self {
        Self(Mutex::new(Dice(Rng::with_seed(seed))))
    }

    pub fn dice(&self) -> Dice {
        self.0.lock().fork()
    }
}

#[derive(Clone)]
pub(super) struct Dice(Rng);

impl Dice {
    pub fn fork(&mut self) -> Self {
        Self(self.0.fork())
    }

    /// How long after it was issued a task may start. Most are not delayed, or none would overtake.
    pub fn delay(&mut self) -> Option<Duration> {
        (self.0.u8(..3) == 0).then(|| Duration::from_micros(self.0.u64(..LONGEST_DELAY_MICROS)))
    }

    /// `count` is not zero.
    pub fn below(&mut self, count: usize) -> usize {
        self.0.usize(..count)
    }
}
