//! Cuts a timeline's operations into runs, and recognises the runs that repeat. It sees only patterns.
//!
//! Where a run ends depends on its own patterns, so the passes of a loop fall into the same runs even
//! if nothing marks where a pass begins. Each place has a priority, which is a hash of the four
//! patterns before it. A run that has its least length ends at the first place whose priority is its
//! highest so far, or else at twice that length.

use std::collections::{HashMap, HashSet};
use std::hash::BuildHasher;

use foldhash::fast::FixedState;

use super::cuts::Cuts;
use super::pace::Pace;

/// A graph of fewer launches gains nothing.
const SHORTEST: usize = 4;
/// A library call takes the host as long as so many launches.
pub(super) const LIBRARY_COST: usize = 3;
/// A run ends once its operands add up to this. A consumer waits for the whole of its producer's run,
/// and operations on so much memory gain little from a graph.
const MOST_BYTES: usize = 1 << 30;
/// All that has been learnt is forgotten when there are more runs or prefixes than these.
const MOST_SEEN: usize = 4096;
const MOST_PREFIXES: usize = 32_768;

#[derive(Default)]
pub(super) struct Runs {
    current: Run,
    /// The hash of each prefix of the current run.
    prefixes: Vec<u64>,
    level: u32,
    /// How often each run has ended, up to twice.
    seen: HashMap<u64, u8, FixedState>,
    /// The prefixes of the runs that have been seen twice.
    expected: HashSet<u64, FixedState>,
    /// The hash of the last run if a consumer ended that early, and otherwise 0. It goes into the hash of the next
    /// run, which may begin with the same operations but must not be cut at the same place.
    salt: u64,
    pub cuts: Cuts,
    pub pace: Pace,
}

#[derive(Clone, Copy, Default)]
struct Run {
    hash: u64,
    /// 16 bits of each of the last four patterns. Their hash is the priority of this place.
    context: u64,
    highest_priority: u64,
    bytes: usize,
    /// The host's time for issuing it eagerly, counted in launches.
    cost: usize,
    /// The number of its last operation.
    last: u64,
    is_complete: bool,
    is_cut: bool,
    /// Whether no run that repeats starts like this one.
    is_new: bool,
}

impl Runs {
    pub fn is_empty(&self) -> bool {
        self.prefixes.is_empty()
    }

    /// Whether the current run must [end](Self::end) before the next operation.
    pub fn is_complete(&self) -> bool {
        self.current.is_complete
    }

    /// The level of the current run, and how many launches it would take to issue eagerly.
    pub fn level_and_cost(&self) -> (u32, usize) {
        (self.level, self.current.cost)
    }

    /// Makes the next runs short, so that a device that has run out of work gets some soon.
    pub fn start_short(&mut self) {
        (self.level, self.salt) = (0, 0);
    }

    /// Adds an operation to the current run, and says whether a run that repeats starts in this way.
    #[inline]
    pub fn push(&mut self, number: u64, pattern: u64, bytes: usize, is_library_call: bool) -> bool {
        let (run, hasher) = (&mut self.current, FixedState::default());
        let before =
            if self.prefixes.is_empty() { self.salt ^ u64::from(self.level) } else { run.hash };
        run.hash = hasher.hash_one((before, pattern));
        run.context = (run.context << 16) | (pattern >> 48);
        run.bytes = run.bytes.saturating_add(bytes);
        run.cost += if is_library_call { LIBRARY_COST } else { 1 };
        self.prefixes.push(run.hash);

        let (len, least) = (self.prefixes.len(), SHORTEST << self.level);
        let priority = if len < SHORTEST { 0 } else { hasher.hash_one(run.context) };
        run.highest_priority = run.highest_priority.max(priority);
        (run.last, run.is_cut) = (number, self.cuts.pass(number, run.hash));
        run.is_complete = run.is_cut
            || (len >= least && priority == run.highest_priority)
            || len == 2 * least
            || run.bytes > MOST_BYTES;
        run.is_new = run.is_new || !self.expected.contains(&run.hash);
        !run.is_new
    }

    /// The hash of the current run, if one that repeats has ended here before.
    pub fn known(&self) -> Option<u64> {
        let Run { hash, is_new, .. } = self.current;
        (!is_new && self.seen.get(&hash) == Some(&2)).then_some(hash)
    }

    /// Ends the current run. Returns true if it has just been seen for the second time, so that it will be held from
    /// now on.
    pub fn end(&mut self) -> bool {
        let (Run { hash, is_new, .. }, mut is_learnt) = (self.current, false);
        if self.current.cost >= SHORTEST {
            if self.seen.len() >= MOST_SEEN || self.expected.len() >= MOST_PREFIXES {
                (self.seen, self.expected) = Default::default();
            }
            let count = self.seen.entry(hash).or_default();
            *count = 2.min(*count + 1);
            is_learnt = *count == 2 && is_new;
            if is_learnt {
                self.expected.extend(&self.prefixes);
            }
            self.pace.count_run();
            self.level = self.pace.top_level().min(self.level + 1);
        }
        self.cuts.end_run(self.current.last);
        self.salt = if self.current.is_cut { hash } else { 0 };
        self.abandon();
        is_learnt
    }

    /// Ends the current run without remembering it.
    pub fn abandon(&mut self) {
        self.current = Run::default();
        self.prefixes.clear();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Feeds patterns, and gives the length of each run with its hash, if it was known.
    fn feed(runs: &mut Runs, patterns: impl Iterator<Item = u64>) -> Vec<(usize, Option<u64>)> {
        let mut ended = Vec::new();
        for (number, pattern) in (1..).zip(patterns) {
            runs.push(number, FixedState::default().hash_one(pattern), 0, false);
            if runs.is_complete() {
                ended.push((runs.prefixes.len(), runs.known()));
                runs.end();
            }
        }
        ended
    }

    #[test]
    fn runs_double_in_length_and_start_short_again() {
        let mut runs = Runs::default();
        for known in [false, false, true] {
            runs.start_short();
            let ended = feed(&mut runs, std::iter::repeat_n(7, 60));
            let found: Vec<_> = ended.iter().map(|(len, run)| (*len, run.is_some())).collect();
            assert_eq!(found, [4, 8, 16, 32].map(|len| (len, known)));
        }
    }

    #[test]
    fn a_loop_with_no_waits_settles_into_runs_that_fit_the_cache_whatever_its_period() {
        let mut rng = fastrand::Rng::with_seed(1);
        for period in (1..400).chain([997, 4001]) {
            // Like a model: some layers that are all alike, between a head and a tail.
            let (layer, ends) = (rng.u64(1..20), rng.u64(1..30));
            let pattern = |at: u64| if at < ends { 100 + at } else { at % layer };
            let passes = |count: u64| (0..count * period).map(|at| pattern(at % period));
            let mut runs = Runs::default();
            feed(&mut runs, passes(200.max(4000 / period)));
            let ended = feed(&mut runs, passes(100));
            assert!(ended.iter().all(|(_, known)| known.is_some()), "period {period}");
            let distinct = ended.into_iter().collect::<HashSet<_>>();
            let steps: usize = distinct.iter().map(|run| run.0).sum();
            assert!(distinct.len() <= crate::backend::Chain::MOST, "period {period}");
            assert!(
                steps <= super::super::chains::MOST_STEPS,
                "period {period} takes {steps} steps"
            );
        }
    }

    #[test]
    fn a_short_run_is_learnt_only_if_it_has_a_library_call_and_more() {
        for (calls, is_learnt) in
            [(&[true, false][..], true), (&[true], false), (&[false; 3], false)]
        {
            let mut runs = Runs::default();
            let mut pass = || {
                runs.start_short();
                calls.iter().for_each(|&is_library_call| _ = runs.push(1, 7, 0, is_library_call));
                runs.end()
            };
            assert_eq!([pass(), pass()], [false, is_learnt], "{calls:?}");
        }
    }

    #[test]
    fn patterns_that_never_repeat_are_not_expected_and_fill_no_table() {
        let (mut runs, mut rng) = (Runs::default(), fastrand::Rng::with_seed(2));
        let ended = feed(&mut runs, (0..1_000_000).map(|_| rng.u64(..8)));
        assert!(ended.iter().all(|(_, known)| known.is_none()));
        assert!(ended.len() > 2 * MOST_SEEN && runs.seen.len() <= MOST_SEEN);
    }

    #[test]
    fn a_run_ends_at_an_operation_that_was_asked_for_and_the_next_does_not() {
        let mut runs = Runs::default();
        let lengths = |runs: &mut Runs| {
            runs.start_short();
            Vec::from_iter(feed(runs, std::iter::repeat_n(7, 62)).iter().map(|(len, _)| *len))
        };
        assert_eq!(lengths(&mut runs), [4, 8, 16, 32]);
        runs.abandon();
        [12, 30].into_iter().for_each(|number| runs.cuts.add(number));
        assert_eq!(lengths(&mut runs), [4, 8, 16, 2, 32]);
    }
}
