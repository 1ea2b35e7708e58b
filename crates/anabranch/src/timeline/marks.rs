//! A lane's pooled events.

use std::collections::VecDeque;
use std::sync::Arc;

use super::{Lane, bump};
use crate::backend::Event;
use crate::error::Outcome;
use crate::order::Clock;

/// The device is asked how far it has come each time this many more marks are outstanding.
const BATCH: usize = 128;

pub(super) struct Mark {
    pub number: u64,
    /// Shared while someone waits on it, and not recorded again during that time.
    pub event: Arc<Event>,
    /// What the lane had waited for. It may say less than the truth, never more.
    pub clock: Clock,
}

#[derive(Default)]
pub(super) struct Marks {
    /// In rising order. A mark leaves only after its operation has finished.
    pub live: VecDeque<Mark>,
    spare: Vec<Mark>,
}

impl Marks {
    /// The earliest mark at or after operation `number`.
    pub fn covering(&self, number: u64) -> Option<&Mark> {
        match self.live.back() {
            Some(latest) if latest.number == number => Some(latest),
            _ => self.live.get(self.live.partition_point(|mark| mark.number < number)),
        }
    }

    /// Marks the last operation that `lane` has enqueued, unless that has been done.
    #[inline]
    pub fn record(&mut self, lane: &Lane, clock: &Clock) -> Outcome {
        let number = lane.latest().number;
        if self.live.back().is_some_and(|mark| mark.number >= number) {
            return Ok(());
        }
        let mut mark = match self.spare.pop() {
            Some(mark) => mark,
            None => self.replenish(lane)?,
        };
        lane.queue.record(&mark.event)?;
        bump(&lane.records);
        mark.number = number;
        mark.clock.assign(clock);
        self.live.push_back(mark);
        Ok(())
    }

    #[inline(never)]
    fn replenish(&mut self, lane: &Lane) -> Outcome<Mark> {
        if self.live.len() % BATCH == BATCH - 1 {
            let middle = &self.live[self.live.len() / 2];
            if middle.number > lane.finished() && middle.event.is_done()? {
                lane.finish(middle.number);
            }
        }
        let finished = lane.finished();
        let retired = self.live.drain(..self.live.partition_point(|mark| mark.number <= finished));
        // `get_mut`, unlike a look at the count, also orders the last user's reads before our reuse.
        self.spare.extend(
            retired.filter_map(|mut mark| Arc::get_mut(&mut mark.event).is_some().then_some(mark)),
        );
        match self.spare.pop() {
            Some(mark) => Ok(mark),
            None => Ok(Mark {
                number: 0,
                event: Arc::new(lane.queue.event()?),
                clock: Clock::default(),
            }),
        }
    }
}

impl Lane {
    /// Runs `look` on the earliest mark at or after operation `number`, which is recorded now if
    /// there is none. Gives `None` if the operation is known to have finished.
    pub(super) fn with_mark<R>(
        &self,
        number: u64,
        look: impl FnOnce(&Mark) -> R,
    ) -> Outcome<Option<R>> {
        let mut marks = self.marks.lock();
        if self.finished() >= number {
            return Ok(None);
        }
        if marks.covering(number).is_none() {
            // The lane's clock belongs to whoever holds its turn, so a late mark claims nothing.
            marks.record(self, &Clock::default())?;
        }
        Ok(marks.covering(number).map(look))
    }
}
