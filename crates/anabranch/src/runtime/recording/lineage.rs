//! Which steps of a tape follow which, as far as can be told cheaply while it grows.
//!
//! This only chooses among berths that are all correct, since the schedule adds any edge that sharing
//! one needs. So it looks at whole buffers, and only a little way back.

use super::TapeStep;

/// Bit `n` stands for the step `n + 1` before.
type Recent = u128;

#[derive(Default)]
pub(super) struct Lineage {
    /// For each step, the recent ones that it follows.
    ancestors: Vec<Recent>,
    /// For each buffer, the steps that have used it.
    lives: Vec<Option<Life>>,
}

#[derive(Clone, Copy)]
struct Life {
    first: usize,
    last: usize,
    last_write: Option<usize>,
}

/// A step, which may not be on the tape yet.
#[derive(Clone, Copy)]
pub(super) struct Position {
    pub number: usize,
    ancestors: Recent,
}

impl Position {
    /// Whether step `earlier` comes first already, or lies so far back that it hardly matters.
    pub fn follows(self, earlier: usize) -> bool {
        let gap = self.number.checked_sub(earlier + 1);
        gap.is_some_and(|gap| gap >= Recent::BITS as usize || self.ancestors >> gap & 1 == 1)
    }
}

impl Lineage {
    /// Takes in the steps that are new since the last call.
    pub fn catch_up(&mut self, steps: &[TapeStep], buffers: usize) {
        self.lives.resize(buffers, None);
        for (number, step) in steps.iter().enumerate().skip(self.ancestors.len()) {
            let uses = step.uses.iter().map(|one| (one.buffer, one.write));
            self.ancestors.push(self.next_step(uses.clone()).ancestors);
            for (buffer, write) in uses {
                let new = Life { first: number, last: number, last_write: None };
                let life = self.lives[buffer].get_or_insert(new);
                (life.last, life.last_write) =
                    (number, write.then_some(number).or(life.last_write));
            }
        }
    }

    /// The first step that uses `buffer`. If none has yet, that is the next, which makes these `uses`.
    pub fn first_step(&self, buffer: usize, uses: impl Iterator<Item = (usize, bool)>) -> Position {
        match self.lives[buffer] {
            Some(Life { first, .. }) => {
                Position { number: first, ancestors: self.ancestors[first] }
            }
            None => self.next_step(uses),
        }
    }

    pub fn last_step(&self, buffer: usize) -> Option<usize> {
        self.lives[buffer].map(|life| life.last)
    }

    /// Each use is a buffer, and whether it is written.
    fn next_step(&self, uses: impl Iterator<Item = (usize, bool)>) -> Position {
        let number = self.ancestors.len();
        let predecessors = uses.filter_map(|(buffer, write)| {
            self.lives[buffer]
                .and_then(|life| if write { Some(life.last) } else { life.last_write })
        });
        let through = |earlier: usize| {
            let gap = u32::try_from(number - earlier - 1).ok()?;
            (self.ancestors[earlier] << 1 | 1).checked_shl(gap)
        };
        Position {
            number,
            ancestors: predecessors.filter_map(through).fold(0, |all, more| all | more),
        }
    }
}
