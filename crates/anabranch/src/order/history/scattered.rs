//! The accesses to scattered blocks of one buffer.
//!
//! Thousands of blocks would make as many spans, so each such access is kept whole, in a short list
//! beside the spans. It and the spans do not erase each other's stamps. That reports some stamps which
//! later ones imply, and so adds no wait.

use std::ops::Range;

use super::{History, Parts, rule_after_write};
use crate::order::{Rule, Scatter, Stamp};

/// How many of a timeline's reads, and of its writes, are told apart. Older ones count as the oldest of these.
const MOST_ALIKE: usize = 8;
/// Past this many entries, a timeline's blocks are widened to one range, whatever their sizes.
const MOST_ENTRIES: usize = 1024;

/// Unfinished accesses, oldest first.
#[derive(Debug, Default)]
pub(super) struct Scattered(Vec<Entry>);

#[derive(Debug)]
struct Entry {
    blocks: Scatter,
    write: bool,
    stamp: Stamp,
}

impl Entry {
    /// Why a later read or write of the same bytes must follow this, if it must.
    fn rule(&self, write: bool) -> Option<Rule> {
        if self.write {
            Some(rule_after_write(write))
        } else {
            write.then_some(Rule::WriteAfterRead)
        }
    }
}

impl History {
    /// Like [`conflicts`](Self::conflicts), for scattered blocks. It may leave out the stamps that do
    /// not `matter`. If a stamp does not, nor must the earlier ones of its timeline.
    pub fn scattered_conflicts(
        &self,
        blocks: &Scatter,
        write: bool,
        matters: &dyn Fn(Stamp) -> bool,
        follow: &mut dyn FnMut(Rule, Stamp),
    ) {
        if blocks.is_empty() {
            return;
        }
        let Some(parts) = &self.parts else { return self.conflicts(0..self.len, write, follow) };
        self.inherited.iter().for_each(|&stamp| follow(Rule::BlockReuse, stamp));
        let rule = rule_after_write(write);
        parts.spans.scattered_writes(blocks, matters, &mut |stamp| follow(rule, stamp));
        if write {
            let report = &mut |stamp| follow(Rule::WriteAfterRead, stamp);
            parts.spans.scattered_reads(blocks, matters, report);
        }
        let meets = |entry: &Entry| matters(entry.stamp) && entry.blocks.meets(blocks);
        parts.scattered.report(write, meets, follow);
    }

    /// Like [`record`](Self::record), for scattered blocks.
    pub fn record_scattered(
        &mut self,
        blocks: Scatter,
        write: bool,
        stamp: Stamp,
        finished: &dyn Fn(Stamp) -> bool,
    ) {
        if !blocks.is_empty() {
            let Parts { scattered, accesses_since_compaction, .. } = self.divide();
            scattered.forget(finished);
            scattered.add(Entry { blocks, write, stamp });
            *accesses_since_compaction += 1;
        }
    }
}

impl Scattered {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Reports what a read or write of `range` must follow.
    pub fn conflicts(
        &self,
        range: &Range<usize>,
        write: bool,
        follow: &mut dyn FnMut(Rule, Stamp),
    ) {
        self.report(write, |entry| entry.blocks.touches(range), follow);
    }

    pub fn forget(&mut self, finished: &dyn Fn(Stamp) -> bool) {
        self.0.retain(|entry| !finished(entry.stamp));
    }

    fn report(
        &self,
        write: bool,
        meets: impl Fn(&Entry) -> bool,
        follow: &mut dyn FnMut(Rule, Stamp),
    ) {
        for entry in &self.0 {
            if let Some(rule) = entry.rule(write).filter(|_| meets(entry)) {
                follow(rule, entry.stamp);
            }
        }
    }

    fn add(&mut self, mut new: Entry) {
        let (timeline, write) = (new.stamp.timeline, new.write);
        let is_kin = |old: &Entry| (old.stamp.timeline, old.write) == (timeline, write);
        // Whatever conflicts with these also conflicts with the new access, which comes after them.
        self.0.retain(|old| !((write || is_kin(old)) && new.blocks.covers(&old.blocks)));

        let is_alike = |old: &Entry| is_kin(old) && old.blocks.is_numbered_like(&new.blocks);
        let mut alike = (0..self.0.len()).filter(|&at| is_alike(&self.0[at]));
        if let (Some(oldest), Some(next)) = (alike.next(), alike.next())
            && 2 + alike.count() >= MOST_ALIKE
        {
            let mut blocks = self.0.remove(oldest).blocks;
            blocks.absorb(&self.0[next - 1].blocks);
            self.0[next - 1].blocks = blocks;
        }
        if self.0.len() >= MOST_ENTRIES {
            self.0.extract_if(.., |old| is_kin(old)).for_each(|old| new.blocks.absorb(&old.blocks));
        }
        self.0.push(new);
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;
    use std::sync::Arc;

    use proptest::prelude::*;

    use super::*;
    use crate::order::{Bits, Stamps};

    const LEN: usize = 600;

    fn scatter(
        start: usize,
        block_bytes: usize,
        numbers: impl IntoIterator<Item = usize>,
    ) -> Scatter {
        let mut bits = Bits::default();
        numbers.into_iter().for_each(|number| bits.insert(number % ((LEN - start) / block_bytes)));
        Scatter { start, block_bytes, blocks: Arc::new(bits) }
    }

    /// An access as the runtime makes it, and the bytes that it stands for.
    fn place() -> impl Strategy<Value = (Result<Scatter, Range<usize>>, Vec<usize>)> {
        let shape = prop_oneof![4 => Just((0, 3)), 1 => (0..100usize, 1..40usize)];
        let blocks =
            (shape, prop::collection::vec(0..LEN, 0..12)).prop_map(|((start, size), all)| {
                let first = |number| start + number % ((LEN - start) / size) * size;
                let bytes = all.iter().flat_map(|&n| first(n)..first(n) + size).collect();
                (Ok(scatter(start, size, all)), bytes)
            });
        let range = prop_oneof![1 => Just(0..LEN), 9 => (0..LEN, 0..250usize).prop_map(|(a, n)| a..LEN.min(a + n))];
        prop_oneof![blocks, range.prop_map(|range| (Err(range.clone()), range.collect()))]
    }

    proptest! {
        /// The reference compares each access with all the earlier ones, byte by byte. What an
        /// operation follows, directly or through others, must be the same for both.
        #[test]
        fn an_access_follows_all_that_it_conflicts_with_and_no_more(
            accesses in prop::collection::vec((0..3u32, place(), any::<bool>(), 0..60u64), 1..120),
        ) {
            let mut history = History::new(LEN, Stamps::default());
            let mut earlier = Vec::<(Stamp, Vec<usize>, bool, Stamps)>::new();
            let (mut finished, mut is_exact) = (0, true);
            for (number, (timeline, (place, bytes), write, lag)) in (1u64..).zip(accesses) {
                if lag % 8 == 0 {
                    finished = number.saturating_sub(lag + 1).max(finished);
                    history.compact_now(&|stamp| stamp.number <= finished, false);
                }
                let (stamp, is_finished) = (Stamp { timeline, number }, |one: Stamp| one.number <= finished);
                let previous = earlier.iter().map(|one| one.0).rfind(|one| one.timeline == timeline);
                let with_ancestors = |direct: Vec<Stamp>| {
                    let mut all = Stamps::default();
                    for one in direct.into_iter().chain(previous) {
                        all.insert(one);
                        all.merge(&earlier[one.number as usize - 1].3);
                    }
                    all.remove_if(is_finished);
                    all
                };
                let conflicting = earlier.iter().filter(|(_, theirs, wrote, _)| {
                    (write || *wrote) && theirs.iter().any(|byte| bytes.contains(byte))
                });
                let expected = with_ancestors(conflicting.map(|one| one.0).collect());
                let mut reported = Vec::new();
                let mut follow = |_, one| reported.push(one);
                match place {
                    Ok(blocks) => {
                        history.scattered_conflicts(&blocks, write, &|one| !is_finished(one), &mut follow);
                        history.record_scattered(blocks, write, stamp, &is_finished);
                    }
                    Err(range) => {
                        history.conflicts(range.clone(), write, follow);
                        history.record(range, write, stamp);
                    }
                }
                let found = with_ancestors(reported);
                let mut both = found.clone();
                both.merge(&expected);
                prop_assert_eq!(&both, &found, "a wait is missing");
                prop_assert!(!is_exact || found == expected, "{found:?}, not {expected:?}");
                earlier.push((stamp, bytes, write, found));

                let mut counts = BTreeMap::<_, usize>::new();
                for entry in history.parts.iter().flat_map(|parts| &parts.scattered.0) {
                    *counts.entry((entry.stamp.timeline, entry.write)).or_default() += 1;
                }
                is_exact &= counts.values().all(|&count| count < MOST_ALIKE);
            }
        }
    }

    #[test]
    fn the_list_is_bounded_and_loses_no_access() {
        for shapes in [1, 500] {
            let mut history = History::new(LEN, Stamps::default());
            let stamp = |t: usize| Stamp { timeline: t as u32 % 3, number: t as u64 };
            let blocks = |t: usize| scatter(t % shapes, 1, [t / 3]);
            for t in 0..5000 {
                history.record_scattered(blocks(t), false, stamp(t), &|_| false);
                let entries = history.parts.as_ref().unwrap().scattered.0.len();
                assert!(entries <= if shapes == 1 { 3 * MOST_ALIKE } else { MOST_ENTRIES + 3 });
            }
            for t in 0..5000 {
                let mut found = false;
                history.scattered_conflicts(&blocks(t), true, &|_| true, &mut |_, one| {
                    found |= one.timeline == stamp(t).timeline && one.number >= stamp(t).number;
                });
                assert!(found, "access {t}");
            }
        }
    }
}
