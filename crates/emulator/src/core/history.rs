//! Which operations have touched which bytes of an allocation.
//!
//! An operation is entered when it has run, and is compared with those that were entered before. Two conflict
//! if they share a byte, one writes it, and neither's clock has the other. Each timeline has a list in the order
//! of its operations, so only the end that the newcomer's clock lacks is read: nothing, in a program that
//! orders all its work.
//!
//! The check may miss a conflict with an access that the bounds below have pushed out. It reports none that
//! the program has ordered.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use super::clock::{Clock, Stamp};
use super::region::{first_shared, merged};
use super::schedule::Operation;

/// The entries that the timelines share, and the fewest and the most that one of them gets.
const ENTRIES: usize = 4096;
const TIMELINE_ENTRIES: (usize, usize) = (16, 512);
/// The most ranges in all the entries of one timeline.
const RANGES: usize = 1 << 21;

/// What an operation does with some bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verb {
    /// It reads them.
    Read,
    /// It writes them, and may read them too.
    Write,
    /// It makes them usable, which counts as a write.
    Allocate,
    /// It ends their use, which counts as a write.
    Free,
}

/// One way in which an operation has touched an allocation.
pub struct Touch {
    /// That operation.
    pub operation: Arc<Operation>,
    /// What it did.
    pub verb: Verb,
    /// Whether a kernel did so by atomic or volatile accesses.
    pub is_atomic: bool,
    /// The line in a kernel.
    pub place: Option<Arc<str>>,
    /// Sorted offsets from the start of the allocation.
    pub ranges: Vec<Range<usize>>,
}

impl Touch {
    /// The same kind of touch by the same code, of other bytes.
    pub fn at(&self, ranges: Vec<Range<usize>>) -> Self {
        Self { operation: self.operation.clone(), place: self.place.clone(), ranges, ..*self }
    }

    fn span(&self) -> Range<usize> {
        let ends = self.ranges.first().zip(self.ranges.last());
        ends.map_or(0..0, |(first, last)| first.start..last.end)
    }

    /// Whether it is a copy or a fill of one word, which a kernel may be polling.
    pub fn is_flag(&self) -> bool {
        self.place.is_none() && matches!(&self.ranges[..], [word] if word.len() <= 8)
    }

    /// Whether one of two touches of the same bytes may be a signal that the other waits for.
    fn may_signal(&self, other: &Self) -> bool {
        let polls = |touch: &Self| touch.is_atomic && touch.verb == Verb::Read;
        (self.is_atomic && other.is_atomic)
            || (polls(self) && other.is_flag())
            || (polls(other) && self.is_flag())
    }

    fn is_from_same_code(&self, other: &Self) -> bool {
        (self.verb, self.is_atomic, &self.place) == (other.verb, other.is_atomic, &other.place)
            && self.operation.site == other.operation.site
            && Arc::ptr_eq(&self.operation.stream, &other.operation.stream)
    }
}

struct Entry {
    touch: Touch,
    clock: Arc<Clock>,
    /// The touch's stamp, and its extent. With these at hand, most entries are passed over at a glance.
    stamp: Stamp,
    span: Range<usize>,
}

impl Entry {
    fn new(touch: Touch, clock: Arc<Clock>) -> Self {
        Self { stamp: touch.operation.stamp, span: touch.span(), touch, clock }
    }
}

struct Timeline {
    index: usize,
    entries: VecDeque<Entry>,
    /// The number of ranges in all the entries.
    ranges: usize,
}

/// The touches of one allocation that an operation still to end may conflict with.
#[derive(Default)]
pub struct History(Vec<Timeline>);

impl History {
    /// The entries that conflict with a touch, each with the first bytes that they share.
    fn unordered<'a>(
        &'a self,
        touch: &'a Touch,
        clock: &'a Clock,
    ) -> impl Iterator<Item = (&'a Entry, Range<usize>)> {
        let (is_unknown, span) = (|entry: &&Entry| !clock.has(entry.stamp), touch.span());
        (self
            .0
            .iter()
            .flat_map(move |timeline| timeline.entries.iter().rev().take_while(is_unknown)))
        .filter(move |entry| entry.span.start < span.end && span.start < entry.span.end)
        .filter(|entry| touch.verb != Verb::Read || entry.touch.verb != Verb::Read)
        .filter(|entry| !entry.clock.has(touch.operation.stamp))
        .filter_map(|entry| Some((entry, first_shared(&entry.touch.ranges, &touch.ranges)?)))
    }

    /// The clocks of the operations with which a touch may have exchanged a signal through memory.
    pub fn signals(&self, touch: &Touch, clock: &Clock) -> Vec<Arc<Clock>> {
        let found = self.unordered(touch, clock).map(|found| found.0);
        found.filter(|one| one.touch.may_signal(touch)).map(|one| one.clock.clone()).collect()
    }

    /// Enters a touch, and gives those that conflict with it, each with just the first bytes that they share.
    /// Every operation that is still to end comes after all that the `horizon` has.
    pub fn enter(&mut self, touch: Touch, clock: &Arc<Clock>, horizon: &Clock) -> Vec<Touch> {
        let mut conflicts: Vec<Touch> = Vec::new();
        for (Entry { touch: old, .. }, bytes) in self.unordered(&touch, clock) {
            if !old.may_signal(&touch) && !conflicts.iter().any(|one| one.is_from_same_code(old)) {
                conflicts.push(old.at(vec![bytes]));
            }
        }
        self.0.retain_mut(|timeline| {
            timeline.drop_while(|timeline| horizon.has(timeline.entries[0].stamp));
            !timeline.entries.is_empty()
        });
        let index = touch.operation.stamp.timeline;
        let at = self.0.iter().position(|timeline| timeline.index == index).unwrap_or(self.0.len());
        if at == self.0.len() {
            self.0.push(Timeline { index, entries: VecDeque::new(), ranges: 0 });
        }
        let most = (ENTRIES / self.0.len()).clamp(TIMELINE_ENTRIES.0, TIMELINE_ENTRIES.1);
        let timeline = &mut self.0[at];
        timeline.drop_while(|timeline| timeline.ranges > RANGES);
        timeline.ranges += touch.ranges.len();
        timeline.entries.push_back(Entry::new(touch, clock.clone()));
        if timeline.entries.len() > most {
            timeline.fold();
        }
        conflicts
    }
}

impl Timeline {
    fn drop_while(&mut self, condition: impl Fn(&Self) -> bool) {
        while !self.entries.is_empty() && condition(self) {
            self.ranges -= self.entries.pop_front().map_or(0, |entry| entry.touch.ranges.len());
        }
    }

    /// Makes room by joining the entries of the older half that come from the same code. Each group keeps its
    /// earliest stamp and its latest clock, so whatever is not ordered with the group is ordered with no member.
    fn fold(&mut self) {
        let mut groups: Vec<Entry> = Vec::new();
        let half = self.entries.len() / 2;
        for Entry { touch, clock, .. } in self.entries.drain(..half) {
            match groups.iter_mut().find(|group| group.touch.is_from_same_code(&touch)) {
                Some(group) => {
                    group.touch.ranges.extend(touch.ranges);
                    group.clock = clock;
                }
                None => groups.push(Entry::new(touch, clock)),
            }
        }
        for mut group in groups.into_iter().rev().take(half / 2) {
            group.touch.ranges = merged(group.touch.ranges);
            self.entries.push_front(Entry::new(group.touch, group.clock));
        }
        self.ranges = self.entries.iter().map(|entry| entry.touch.ranges.len()).sum();
    }
}
