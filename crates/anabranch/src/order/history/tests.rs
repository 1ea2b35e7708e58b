use std::cell::Cell;
use std::collections::BTreeMap;

use proptest::prelude::*;

use super::*;

const LEN: usize = 40;

/// Each timeline's latest number.
type Latest = BTreeMap<u32, u64>;

fn latest(stamps: impl IntoIterator<Item = Stamp>) -> Latest {
    let mut latest = Latest::new();
    for Stamp { timeline, number } in stamps {
        let held = latest.entry(timeline).or_default();
        *held = number.max(*held);
    }
    latest
}

fn conflicts(history: &History, range: Range<usize>, write: bool) -> Vec<Stamp> {
    let mut stamps = Vec::new();
    history.conflicts(range, write, |_, stamp| stamps.push(stamp));
    stamps
}

fn span_count(history: History) -> usize {
    history.parts.map_or(1, |parts| parts.spans.into_spans().len())
}

fn stamp(timeline: usize, number: usize) -> Stamp {
    Stamp { timeline: timeline as u32, number: number as u64 + 1 }
}

fn range() -> impl Strategy<Value = Range<usize>> {
    prop_oneof![
        1 => Just(0..LEN),
        4 => (0..=LEN, 0..=LEN).prop_map(|(a, b)| a.min(b)..a.max(b)),
        8 => (0..LEN).prop_map(|at| at..at + 1),
    ]
}

proptest! {
    /// The reference lists the accesses to every byte, and knows nothing of spans.
    #[test]
    fn exactly_the_latest_conflicting_accesses_are_reported(
        accesses in prop::collection::vec((0..4usize, range(), any::<bool>(), 0..20usize), 1..150),
    ) {
        let earlier_owner = Stamp { timeline: 4, number: u64::MAX };
        let mut history = History::new(LEN, earlier_owner.into());
        let mut inherited = Some(earlier_owner);
        let mut bytes = vec![Vec::<(Stamp, bool)>::new(); LEN];
        let mut finished = 0;
        for (number, (timeline, range, write, lag)) in accesses.into_iter().enumerate() {
            if lag % 8 == 0 {
                finished = finished.max(number.saturating_sub(lag) as u64);
                history.compact_now(&|stamp| stamp.number <= finished, false);
            }
            let unfinished = |stamp: &Stamp| stamp.number > finished;
            let expected = |range: Range<usize>, write: bool| {
                let inherited = inherited.filter(|_| !range.is_empty());
                let earlier = bytes[range].iter().flatten().filter(|(_, wrote)| write || *wrote);
                latest(earlier.map(|&(stamp, _)| stamp).chain(inherited).filter(unfinished))
            };
            let reported = conflicts(&history, range.clone(), write).into_iter().filter(unfinished);
            prop_assert_eq!(latest(reported), expected(range.clone(), write));
            if lag % 3 == 0 {
                let outstanding = latest(history.outstanding().iter().copied().filter(unfinished));
                prop_assert_eq!(outstanding, expected(0..LEN, true));
            }

            history.record(range.clone(), write, stamp(timeline, number));
            inherited = inherited.filter(|_| !(write && range == (0..LEN)));
            for byte in &mut bytes[range] {
                if write {
                    byte.clear();
                }
                byte.push((stamp(timeline, number), write));
            }
        }
    }
}

/// Issues accesses that never finish, and checks that the stamps which they look at stay few.
fn check_growth(len: usize, accesses: impl Iterator<Item = (usize, Range<usize>, bool)>) {
    let mut history = History::new(len, Stamps::default());
    let looks = Cell::new(0);
    let look = || looks.set(looks.get() + 1);
    for (number, (timeline, range, write)) in accesses.enumerate() {
        let finished = |_| {
            look();
            false
        };
        history.compact(range.len() == len, finished, || false);
        history.conflicts(range.clone(), write, |_, _| look());
        history.record(range, write, stamp(timeline, number));
        assert!(looks.get() <= 200 * (number + 1), "{} looks in {number} accesses", looks.get());
    }
}

const ROWS: usize = 20_000;

#[test]
fn reading_all_the_rows_written_so_far_stays_cheap() {
    let forwards = |t| [(0, t..t + 1, true), (1, 0..t + 1, false)];
    check_growth(ROWS, (0..ROWS).flat_map(forwards));
    let backwards = |t| [(t % 2, t..t + 1, true), (t % 2, t..ROWS, false)];
    check_growth(ROWS, (0..ROWS).rev().flat_map(backwards));
}

#[test]
fn scattered_writes_between_wide_reads_stay_cheap() {
    let mut rng = fastrand::Rng::with_seed(0);
    let round = |t: usize| {
        let (row, start) = (t * 7919 % ROWS, rng.usize(..ROWS / 2));
        [(t % 2, row..row + 1, true), (2, start..start + ROWS / 2, false), (3, 0..ROWS, false)]
    };
    check_growth(ROWS, (0..ROWS).flat_map(round));
}

#[test]
fn views_on_many_timelines_stay_cheap() {
    let view = |t: usize| (t, t * 7919 % ROWS..t * 7919 % ROWS + 1, true);
    check_growth(ROWS, (0..ROWS).map(view));
}

#[test]
fn spans_stay_in_proportion_to_the_unfinished_work() {
    let mut history = History::new(ROWS, Stamps::default());
    for t in 0..ROWS {
        history.compact(false, |stamp| stamp.number + 10 < t as u64, || false);
        history.record(t * 7919 % ROWS..t * 7919 % ROWS + 1, true, stamp(t % 2, t));
    }
    assert!(span_count(history) <= 3 * COMPACTION_INTERVAL);
}

#[test]
fn a_lone_timelines_spans_are_merged_and_keep_every_dependency() {
    let after_writes_by = |timelines: usize| {
        let mut history = History::new(ROWS, Stamps::default());
        (0..1000).for_each(|t| history.record(t..t + 1, true, stamp(t % timelines, t)));
        history.record(7..8, false, stamp(0, 1000));
        history.compact(false, |_| false, || true);
        history
    };
    let merged = after_writes_by(1);
    assert_eq!(conflicts(&merged, 4..5, false), [stamp(0, 999)]);
    assert_eq!(merged.outstanding(), stamp(0, 1000).into());
    assert_eq!([span_count(merged), span_count(after_writes_by(2))], [1, 1001]);
}

#[test]
fn a_buffer_that_is_used_whole_again_returns_to_one_span() {
    for write in [false, true] {
        let mut history = History::new(LEN, Stamps::default());
        (0..4).for_each(|at| history.record(at..at + 1, true, stamp(0, at)));
        for number in 0..if write { 1 } else { SHORT_COMPACTION_INTERVAL } {
            history.compact(true, |stamp| stamp.timeline == 0, || false);
            history.record(0..LEN, write, stamp(1, number));
        }
        assert!(history.parts.is_none());
        assert!(matches!(*history.outstanding(), [Stamp { timeline: 1, .. }]));
    }
}
