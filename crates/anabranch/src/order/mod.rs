//! Who must wait for whom, as plain data.
//!
//! Each stream owns a *timeline* and numbers its operations from 1, so a [`Stamp`] names one operation.
//! A buffer's [`History`] turns a read or write into the stamps that it must follow. A stream's
//! [`Clock`] says which of those it has already waited for.

mod clock;
mod history;
#[cfg(feature = "sabotage")]
pub mod sabotage;
mod scatter;

pub(crate) use clock::Clock;
pub(crate) use history::History;
pub(crate) use scatter::{Bits, Scatter};
use smallvec::SmallVec;

/// A reason for one piece of work to come after another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rule {
    /// It reads what the other writes.
    ReadAfterWrite,
    /// It writes what the other reads.
    WriteAfterRead,
    /// It writes what the other writes.
    WriteAfterWrite,
    /// It uses a block that the other used for an earlier array.
    BlockReuse,
    /// The host reads pinned memory that the other writes.
    PinnedRead,
    /// The host writes pinned memory that the other uses.
    PinnedWrite,
    /// Both are nodes of one graph, and they conflict.
    GraphEdge,
    /// One of the two is a replay, and they conflict.
    Replay,
    /// Its stream is holding the other back, and must enqueue that first.
    Flush,
    /// Its scalars replace the other's in an automatic graph.
    Patch,
}

impl Rule {
    /// Always true, except in the tests that show that a missing ordering is noticed.
    #[inline(always)]
    pub(crate) fn holds(self) -> bool {
        #[cfg(feature = "sabotage")]
        if sabotage::is_removed(self) {
            return false;
        }
        true
    }
}

/// One operation: its timeline and its number there.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Stamp {
    pub timeline: u32,
    pub number: u64,
}

/// The latest stamp from each of a few timelines, sorted by timeline.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Stamps(SmallVec<[Stamp; 2]>);

impl Stamps {
    #[inline]
    pub fn insert(&mut self, stamp: Stamp) {
        match self.0.iter_mut().take(2).find(|held| held.timeline == stamp.timeline) {
            Some(held) => held.number = held.number.max(stamp.number),
            None => self.insert_among_others(stamp),
        }
    }

    fn insert_among_others(&mut self, stamp: Stamp) {
        if self.0.is_empty() {
            return self.0.push(stamp);
        }
        match self.0.binary_search_by_key(&stamp.timeline, |held| held.timeline) {
            Ok(at) => self.0[at].number = self.0[at].number.max(stamp.number),
            Err(at) => self.0.insert(at, stamp),
        }
    }

    pub fn merge(&mut self, other: &Self) {
        other.iter().for_each(|&stamp| self.insert(stamp));
    }

    pub fn remove_if(&mut self, mut gone: impl FnMut(Stamp) -> bool) {
        self.0.retain(|stamp| !gone(*stamp));
    }

    #[inline]
    pub fn clear(&mut self) {
        if !self.0.is_empty() {
            self.0.clear();
        }
    }
}

impl std::ops::Deref for Stamps {
    type Target = [Stamp];

    #[inline]
    fn deref(&self) -> &[Stamp] {
        &self.0
    }
}

impl From<Stamp> for Stamps {
    fn from(stamp: Stamp) -> Self {
        Self(smallvec::smallvec![stamp])
    }
}

/// Takes n log n time in any order, where inserting the stamps one by one may take n².
impl FromIterator<Stamp> for Stamps {
    fn from_iter<I: IntoIterator<Item = Stamp>>(stamps: I) -> Self {
        let mut all: SmallVec<[Stamp; 8]> = stamps.into_iter().collect();
        all.sort_by_key(|stamp| (stamp.timeline, std::cmp::Reverse(stamp.number)));
        all.dedup_by_key(|stamp| stamp.timeline);
        Self(SmallVec::from_slice(&all))
    }
}
