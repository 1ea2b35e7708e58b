//! What has touched each byte of one buffer.

use std::ops::Range;

use smallvec::{SmallVec, smallvec};

use super::{Rule, Stamp, Stamps};

/// The last write to each byte range of a buffer, and each lane's latest read since then.
#[derive(Debug)]
pub(crate) struct History {
    /// Work left on this memory by its earlier owners, which reads must follow as well as writes.
    inherited: Stamps,
    /// Adjacent ranges that cover the buffer. There is one until a view touches only a part.
    spans: SmallVec<[Span; 1]>,
    streak: Streak,
}

/// Accesses to the whole buffer by one lane, which already comes after all that they depend on.
#[derive(Clone, Copy, Debug, Default)]
struct Streak {
    lane: u32,
    /// What the lane may do: nothing at 0, read at 1, and also write at 2.
    rights: u8,
    /// The numbers of its latest read and write that are not in the spans yet, or 0.
    latest: [u64; 2],
}

impl Streak {
    fn write(&self) -> Option<Stamp> {
        (self.latest[1] > 0).then_some(Stamp { lane: self.lane, number: self.latest[1] })
    }

    fn read_since(&self) -> Option<Stamp> {
        (self.latest[0] > self.latest[1])
            .then_some(Stamp { lane: self.lane, number: self.latest[0] })
    }
}

#[derive(Clone, Debug)]
struct Span {
    end: usize,
    write: Option<Stamp>,
    reads: Stamps,
}

impl History {
    #[inline]
    pub fn new(len: usize, inherited: Stamps) -> Self {
        let whole = Span { end: len, write: None, reads: Stamps::default() };
        Self { inherited, spans: smallvec![whole], streak: Streak::default() }
    }

    /// Lets `lane` start a streak on a new history, unless it has other lanes' work to follow.
    #[inline]
    pub fn welcome(&mut self, lane: u32) {
        if self.inherited.iter().all(|stamp| stamp.lane == lane) {
            self.streak = Streak { lane, rights: 2, latest: [0; 2] };
        }
    }

    /// Whether `lane` can read or write the whole buffer with nothing new to follow.
    #[inline]
    pub fn is_streak(&self, lane: u32, write: bool) -> bool {
        self.streak.lane == lane && self.streak.rights > u8::from(write)
    }

    /// Like [`record`](Self::record), for all of a buffer that has one span.
    #[inline]
    pub fn record_all(&mut self, write: bool, stamp: Stamp) {
        if !self.is_streak(stamp.lane, write) {
            self.start_streak(write, stamp.lane);
        }
        self.streak.latest[usize::from(write)] = stamp.number;
    }

    #[inline(never)]
    fn start_streak(&mut self, write: bool, lane: u32) {
        // A write, which is about to be noted, hides all that came before.
        if !write {
            self.settle_streak();
        }
        self.streak = Streak { lane, rights: 1 + u8::from(write), latest: [0; 2] };
    }

    /// Moves the streak's accesses into the spans, of which there is one.
    fn settle_streak(&mut self) {
        if let Some(stamp) = self.streak.write() {
            self.spans[0].record(true, stamp);
            self.inherited.clear();
        }
        if let Some(stamp) = self.streak.read_since() {
            self.spans[0].record(false, stamp);
        }
        self.streak.latest = [0; 2];
    }

    /// Reports the stamps that a read or write of `range` must follow, perhaps with repeats.
    #[inline]
    pub fn dependencies(&self, range: Range<usize>, write: bool, mut follow: impl FnMut(Stamp)) {
        self.conflicts(range, write, |_, stamp| follow(stamp));
    }

    /// Like [`dependencies`](Self::dependencies), with the reason for each.
    #[inline]
    pub fn conflicts(&self, range: Range<usize>, write: bool, mut follow: impl FnMut(Rule, Stamp)) {
        if range.is_empty() {
            return;
        }
        let after_write = if write { Rule::WriteAfterWrite } else { Rule::ReadAfterWrite };
        if let Some(stamp) = self.streak.read_since().filter(|_| write) {
            follow(Rule::WriteAfterRead, stamp);
        }
        if let Some(stamp) = self.streak.write() {
            return follow(after_write, stamp);
        }
        self.inherited.iter().for_each(|&stamp| follow(Rule::BlockReuse, stamp));
        for span in &self.spans[self.index_of(range.start)..] {
            span.write.into_iter().for_each(|stamp| follow(after_write, stamp));
            if write {
                span.reads.iter().for_each(|&stamp| follow(Rule::WriteAfterRead, stamp));
            }
            if span.end >= range.end {
                break;
            }
        }
    }

    /// Notes an access that has been ordered after its [`dependencies`](Self::dependencies).
    #[inline]
    pub fn record(&mut self, range: Range<usize>, write: bool, stamp: Stamp) {
        match &self.spans[..] {
            _ if range.is_empty() => {}
            [whole] if range == (0..whole.end) => self.record_all(write, stamp),
            _ => self.record_part(range, write, stamp),
        }
    }

    #[inline(never)]
    fn record_part(&mut self, range: Range<usize>, write: bool, stamp: Stamp) {
        self.settle_streak();
        self.streak.rights = 0;
        let first = self.split_at(range.start);
        let last = self.split_at(range.end);
        self.spans[first..last].iter_mut().for_each(|span| span.record(write, stamp));
        if write {
            self.spans.drain(first..last - 1);
            if self.spans.len() == 1 {
                self.inherited.clear();
            }
        }
    }

    /// How many ranges are tracked separately.
    #[inline]
    pub fn span_count(&self) -> usize {
        self.spans.len()
    }

    /// Drops the stamps that nothing needs to wait for, and joins the ranges that are then alike.
    pub fn forget(&mut self, finished: impl Fn(Stamp) -> bool) {
        self.settle_streak();
        self.inherited.remove_if(&finished);
        for span in &mut self.spans {
            span.write = span.write.filter(|&stamp| !finished(stamp));
            span.reads.remove_if(&finished);
        }
        self.spans.dedup_by(|next, kept| {
            let alike = next.write == kept.write && next.reads == kept.reads;
            if alike {
                kept.end = next.end;
            }
            alike
        });
    }

    /// If all the writes are one lane's, tracks the buffer as one range again, with the latest stamps.
    pub fn blur(&mut self) {
        self.settle_streak();
        let (mut writes, mut reads) = (Stamps::default(), Stamps::default());
        for span in &self.spans {
            span.write.into_iter().for_each(|stamp| writes.insert(stamp));
            reads.merge(&span.reads);
        }
        if let (Some(&Span { end, .. }), [] | [_]) = (self.spans.last(), &writes[..]) {
            self.spans = smallvec![Span { end, write: writes.first().copied(), reads }];
        }
    }

    /// All the work that the next owner of this memory must follow.
    #[inline]
    pub fn outstanding(&self) -> Stamps {
        let mut all = Stamps::default();
        let len = self.spans.last().map_or(0, |span| span.end);
        self.dependencies(0..len, true, |stamp| all.insert(stamp));
        all
    }

    #[inline]
    fn index_of(&self, offset: usize) -> usize {
        if offset == 0 { 0 } else { self.spans.partition_point(|span| span.end <= offset) }
    }

    /// Makes a span start at `offset` and returns its index, or the span count at the buffer's end.
    fn split_at(&mut self, offset: usize) -> usize {
        let index = self.index_of(offset);
        let start = index.checked_sub(1).map_or(0, |before| self.spans[before].end);
        if start == offset {
            return index;
        }
        let head = Span { end: offset, ..self.spans[index].clone() };
        self.spans.insert(index, head);
        index + 1
    }
}

impl Span {
    #[inline]
    fn record(&mut self, write: bool, stamp: Stamp) {
        if write {
            self.write = Some(stamp);
            self.reads.clear();
        } else {
            self.reads.insert(stamp);
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::order::Clock;

    const LEN: usize = 12;

    #[derive(Clone, Debug)]
    struct Access {
        lane: u32,
        range: Range<usize>,
        write: bool,
    }

    impl Access {
        fn conflicts(&self, other: &Self) -> bool {
            (self.write || other.write) && self.range.clone().any(|at| other.range.contains(&at))
        }
    }

    fn access() -> impl Strategy<Value = Access> {
        let part = (0..=LEN, 0..=LEN).prop_map(|(a, b)| a.min(b)..a.max(b));
        (0..4u32, prop_oneof![Just(0..LEN), part], any::<bool>())
            .prop_map(|(lane, range, write)| Access { lane, range, write })
    }

    proptest! {
        /// The reference compares every pair of accesses, and knows nothing of spans.
        #[test]
        fn exactly_the_conflicting_accesses_are_ordered(
            accesses in prop::collection::vec(access(), 1..40),
            finished in 0..40u64,
        ) {
            let earlier_owner = Stamp { lane: 4, number: u64::MAX };
            let mut history = History::new(LEN, earlier_owner.into());
            let mut lanes = vec![Clock::default(); 4];
            let mut issued: Vec<(Access, Stamp, Clock)> = Vec::new();
            for (number, access) in (1..).zip(accesses) {
                // From some point on, the host knows that all earlier work has finished.
                let done = |stamp: Stamp| number > finished && stamp.number <= finished;
                if number % 4 == 0 {
                    history.forget(done);
                }
                let streak = access.range == (0..LEN) && history.is_streak(access.lane, access.write);
                let mut clock = lanes[access.lane as usize].clone();
                let mut reported = Vec::new();
                if !streak {
                    history.dependencies(access.range.clone(), access.write, |s| reported.push(s));
                }
                for stamp in reported {
                    clock.advance(stamp);
                    if stamp != earlier_owner {
                        let (other, _, its_clock) = &issued[stamp.number as usize - 1];
                        prop_assert!(access.conflicts(other), "needless wait for {other:?}");
                        clock.merge(its_clock);
                    }
                }
                for (other, stamp, _) in &issued {
                    prop_assert!(!access.conflicts(other) || clock.covers(*stamp) || done(*stamp));
                }
                let follows_owner = clock.covers(earlier_owner)
                    || issued.iter().any(|(_, s, c)| done(*s) && c.covers(earlier_owner));
                prop_assert!(access.range.is_empty() || follows_owner);

                let stamp = Stamp { lane: access.lane, number };
                clock.advance(stamp);
                history.record(access.range.clone(), access.write, stamp);
                lanes[access.lane as usize].assign(&clock);
                issued.push((access, stamp, clock));
            }
        }
    }

    #[test]
    fn blurring_keeps_every_dependency() {
        let stamp = |lane, number| Stamp { lane, number };
        let mut history = History::new(LEN, Stamps::default());
        history.record(4..5, true, stamp(0, 1));
        history.record(0..1, true, stamp(0, 2));
        history.record(7..8, false, stamp(0, 3));
        history.blur();
        assert_eq!((history.span_count(), history.outstanding()), (1, stamp(0, 3).into()));
        let mut before_a_read = Vec::new();
        history.dependencies(4..5, false, |stamp| before_a_read.push(stamp));
        assert_eq!(before_a_read, [stamp(0, 2)]);

        history.record(0..1, true, stamp(1, 1));
        history.blur();
        assert_eq!(history.span_count(), 2);
    }

    #[test]
    fn a_whole_write_returns_to_one_span() {
        let mut history = History::new(LEN, Stamps::default());
        for at in 0..LEN {
            history.record(at..at + 1, true, Stamp { lane: 0, number: at as u64 + 1 });
        }
        assert_eq!(history.span_count(), LEN);
        let last = Stamp { lane: 1, number: 1 };
        history.record(0..LEN, true, last);
        assert_eq!(history.span_count(), 1);
        assert_eq!(history.outstanding(), last.into());
    }
}
