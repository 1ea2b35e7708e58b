//! What products that differ only in their number of rows share, so that a new row count is cheap.
//!
//! cuBLASLt is asked once for a narrow *bucket* of row counts, and each of its algorithms is probed once
//! for a wider [`Class`]. Forgetting either only costs time, since a shape's choice is kept elsewhere.

use std::num::NonZeroUsize;

use lru::LruCache;
use parking_lot::Mutex;

use super::matmul::Routine;
use super::stages::{Route, could_round_early};
use crate::backend::cuda::sys::cublas::Suggestion;
use crate::backend::{Problem, Work};
use crate::base::error::Outcome;
use crate::base::shape::{MatmulShape, MatrixShape};

/// How many lists of suggestions are kept, and how many verdicts. Each takes less than 1.5 KiB.
const MOST: NonZeroUsize = NonZeroUsize::new(8192).unwrap();
/// The width of the narrowest buckets. Products of up to so many rows have routines of their own.
const NARROWEST: usize = 16;
const WIDEST: usize = 128;
/// Between those widths, there are so many buckets from one power of two to the next.
const BUCKETS_PER_DOUBLING: usize = 16;
/// The height of any tile is a multiple of this.
const TILE_STEP: usize = 8;

/// The number of rows, if the problem is a product in which no distance between elements depends on it.
fn rows(problem: &Problem) -> Option<usize> {
    match problem.work {
        Work::Matmul(MatmulShape { m, batch: 1, transpose_a: false, .. }) => Some(m),
        _ => None,
    }
}

fn with_rows(problem: &Problem, rows: usize) -> Problem {
    let Work::Matmul(shape) = problem.work else { return *problem };
    let [a, c] = [shape.a, shape.c].map(|matrix| MatrixShape { rows, ..matrix });
    Problem { work: Work::Matmul(MatmulShape { m: rows, a, c, ..shape }), ..*problem }
}

fn last_of_bucket(rows: usize) -> usize {
    let width = rows.next_power_of_two() / 2 / BUCKETS_PER_DOUBLING;
    rows.next_multiple_of(width.clamp(NARROWEST, WIDEST))
}

/// The largest problem in the bucket of this one, if it is in any.
pub(super) fn bucket(problem: &Problem) -> Option<Problem> {
    let rows = rows(problem).filter(|&rows| rows > NARROWEST)?;
    Some(with_rows(problem, last_of_bucket(rows)))
}

/// One algorithm, on the problems that are the same but for row counts between two powers of two.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Class {
    largest: Problem,
    route: Route,
    algorithm: [u64; 8],
    has_workspace: bool,
}

impl Class {
    pub fn new(problem: &Problem, route: Route, routine: &Routine) -> Option<Self> {
        let (rows, has_workspace) = (rows(problem)?, routine.workspace_bytes() > 0);
        // With a workspace it may split sums, at places that move with the number of tiles, and round
        // only there. So its class is no wider than a bucket.
        let may_round_in_places =
            has_workspace && route == Route::Fused && could_round_early(problem);
        let most =
            if may_round_in_places { last_of_bucket(rows) } else { rows.next_power_of_two() };
        let algorithm = routine.algorithm();
        Some(Self { largest: with_rows(problem, most), route, algorithm, has_workspace })
    }
}

pub(super) struct Classes {
    /// By the bucket, and the number of suggestions that were asked for.
    suggestions: Mutex<LruCache<(Problem, usize), Vec<Suggestion>>>,
    verdicts: Mutex<LruCache<Class, bool>>,
}

impl Classes {
    pub fn new() -> Self {
        Self { suggestions: LruCache::sparse(MOST).into(), verdicts: LruCache::sparse(MOST).into() }
    }

    /// What `ask` gives for up to `wanted` suggestions for `bucket`, or has given before.
    pub fn suggestions(
        &self,
        bucket: &Problem,
        wanted: usize,
        ask: impl FnOnce() -> Outcome<Vec<Suggestion>>,
    ) -> Outcome<Vec<Suggestion>> {
        if let Some(known) = self.suggestions.lock().get(&(*bucket, wanted)) {
            return Ok(known.clone());
        }
        let given = ask()?;
        self.suggestions.lock().put((*bucket, wanted), given.clone());
        Ok(given)
    }

    /// Whether the class's algorithm is right, if a probe has shown that.
    pub fn verdict(&self, class: &Class) -> Option<bool> {
        self.verdicts.lock().get(class).copied()
    }

    /// Takes note of a probe on `problem`. A failure counts for the whole class, whatever passes before or
    /// after it. A pass does only if the last tile was partly filled, which is the harder case.
    pub fn note(&self, class: Class, problem: &Problem, is_right: bool) {
        if !is_right || rows(problem).is_some_and(|rows| rows % TILE_STEP != 0) {
            *self.verdicts.lock().get_or_insert_mut(class, || true) &= is_right;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bucket_is_narrow_and_lies_within_one_class() {
        for rows in NARROWEST + 1..20_000 {
            let last = last_of_bucket(rows);
            assert!((rows..rows + NARROWEST.max(rows / 16)).contains(&last), "{rows}");
            assert_eq!(last_of_bucket(last), last);
            assert_eq!(last.next_power_of_two(), rows.next_power_of_two());
        }
    }
}
