//! What a timeline has waited for.

use super::{Stamp, Stamps};

/// A clock remembers at most this many timelines, so that an operation's cost does not depend on how
/// many streams there are.
const MOST_TIMELINES: usize = 64;

/// For some other timelines, the last operation that a timeline has waited for, directly or through others.
///
/// It may say less than the truth, which costs a needless wait, but never more.
#[derive(Debug, Default)]
pub(crate) struct Clock {
    stamps: Stamps,
    depth: u64,
}

impl Clock {
    #[inline]
    pub fn covers(&self, stamp: Stamp) -> bool {
        let found = self.stamps.binary_search_by_key(&stamp.timeline, |known| known.timeline);
        found.is_ok_and(|at| self.stamps[at].number >= stamp.number)
    }

    /// Notes a wait for the operation `stamp`, whose timeline had the clock `theirs` at that point.
    #[inline]
    pub fn follow(&mut self, stamp: Stamp, theirs: &Self) {
        self.depth = self.depth.max(theirs.depth + 1);
        self.stamps.merge(&theirs.stamps);
        self.stamps.insert(stamp);
        let mut excess = self.stamps.len().saturating_sub(MOST_TIMELINES);
        if excess > 0 {
            self.stamps.remove_if(|other| {
                let remove = excess > 0 && other.timeline != stamp.timeline;
                excess -= usize::from(remove);
                remove
            });
        }
    }

    /// Forgets finished work, for which nobody waits anyway. A short clock is not worth the search.
    #[inline]
    pub fn forget(&mut self, finished: impl Fn(Stamp) -> bool) {
        if self.stamps.len() > 4 {
            self.stamps.remove_if(finished);
        }
    }

    /// Becomes a copy of `other` without giving up its storage.
    #[inline]
    pub fn assign(&mut self, other: &Self) {
        self.stamps.0.clear();
        self.stamps.0.extend_from_slice(&other.stamps);
        self.depth = other.depth;
    }

    /// The length of the longest chain of waits that leads here. Only a deeper operation can imply
    /// another, so waiting for the deepest first leaves no wait that is implied.
    pub fn depth(&self) -> u64 {
        self.depth
    }

    pub fn stamps(&self) -> &[Stamp] {
        &self.stamps
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_chain_through_many_timelines_keeps_a_bounded_clock_that_invents_nothing() {
        let mut clock = Clock::default();
        for timeline in 0..1000 {
            let (stamp, mut next) = (Stamp { timeline, number: 5 }, Clock::default());
            next.follow(stamp, &clock);
            assert!(next.covers(stamp) && !next.covers(Stamp { number: 6, ..stamp }));
            assert!(!next.covers(Stamp { timeline: timeline + 1, number: 1 }));
            assert_eq!(next.stamps().len(), MOST_TIMELINES.min(timeline as usize + 1));
            assert!(next.depth() > clock.depth());
            clock.assign(&next);
        }
        clock.forget(|stamp| stamp.timeline < 999);
        assert_eq!(clock.stamps(), [Stamp { timeline: 999, number: 5 }]);
    }
}
