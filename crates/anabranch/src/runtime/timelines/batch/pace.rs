//! Weighs what holding operations back saves a program against what it may cost.
//!
//! Holding a run delays its start. That matters only if the program then stops issuing, as when it waits for the
//! result. So the loss is the shorter of the delay and that pause. While the losses outweigh the time that graphs
//! save, runs get shorter, and in the end none is held for a while.

use std::time::{Duration, Instant};

/// What a graph saves the host for each launch.
const SAVING: Duration = Duration::from_micros(3);
/// One run counts for no more than this, so that a thread that is descheduled once changes nothing.
const MOST_LOSS: Duration = Duration::from_micros(150);
const MOST_DEBT: Duration = Duration::from_micros(600);
/// Runs get longer again, or are held again, after so many have ended.
const PROBATION: u32 = 1024;
/// The least length of a run doubles this often while the device has work.
const TOP_LEVEL: u32 = 3;

pub(super) struct Pace {
    /// How many lengths of run are allowed, from the shortest up. With none, nothing is held.
    levels: u32,
    debt: Duration,
    since_change: u32,
    /// The last run that was sent, until its cost is known.
    last: Option<Sent>,
}

/// Operations that were held, and have been sent.
pub(super) struct Sent {
    pub at: Instant,
    pub held_for: Duration,
    /// How many launches their graph has saved.
    pub launches: usize,
    pub level: u32,
}

impl Default for Pace {
    fn default() -> Self {
        Self { levels: TOP_LEVEL + 1, debt: Duration::ZERO, since_change: 0, last: None }
    }
}

impl Pace {
    pub fn may_hold(&self) -> bool {
        self.levels > 0
    }

    pub fn top_level(&self) -> u32 {
        self.levels.saturating_sub(1)
    }

    pub fn note_sending(&mut self, sent: Sent) {
        self.last = Some(sent);
    }

    /// Notes that the program has begun another run that is held.
    pub fn note_holding(&mut self, now: Instant) {
        self.settle(|sent| sent.held_for.min(now - sent.at));
    }

    /// Notes that the flusher sent a run before it was complete. The rest of that run is delayed just as much, so all
    /// of the delay is lost.
    pub fn note_cutting_short(&mut self) {
        self.settle(|sent| sent.held_for);
    }

    fn settle(&mut self, loss: impl FnOnce(&Sent) -> Duration) {
        let Some(sent @ Sent { launches, level, .. }) = self.last.take() else { return };
        let loss = loss(&sent);
        self.debt = (self.debt + loss.min(MOST_LOSS)).saturating_sub(SAVING * launches as u32);
        if self.debt > MOST_DEBT {
            *self = Self { levels: self.levels.min(level), ..Self::default() };
        }
    }

    pub fn count_run(&mut self) {
        self.since_change += 1;
        if self.since_change == PROBATION {
            (self.levels, self.since_change) = (self.levels.min(TOP_LEVEL) + 1, 0);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many of 10,000 runs of four launches are held, if each is for `held_for` microseconds and the
    /// next begins `pause` later.
    fn held_runs(held_for: u64, pause: u64, is_cut_short: bool) -> usize {
        let (mut pace, at) = (Pace::default(), Instant::now());
        let (held_for, next) = (Duration::from_micros(held_for), at + Duration::from_micros(pause));
        let is_held = |_: &_| {
            let holds = pace.may_hold();
            if holds {
                let launches = if is_cut_short { 0 } else { 4 };
                pace.note_sending(Sent { at, held_for, launches, level: 0 });
                if is_cut_short {
                    pace.note_cutting_short();
                }
                pace.note_holding(next);
            }
            pace.count_run();
            holds
        };
        (0..10_000).filter(is_held).count()
    }

    #[test]
    fn runs_are_held_unless_the_program_then_waits_for_longer_than_they_save() {
        assert_eq!(held_runs(2, 1000, false), 10_000, "a quick host");
        assert_eq!(held_runs(70, 10, false), 10_000, "a slow host that does not wait");
        assert!((20..200).contains(&held_runs(70, 70, false)), "a slow host that waits");
        assert!((20..200).contains(&held_runs(100, 0, true)), "runs that are never completed");
    }
}
