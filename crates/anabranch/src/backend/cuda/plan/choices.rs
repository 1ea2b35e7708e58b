//! Which candidate each request was given, in a few bytes that outlast its plan.

use std::collections::HashMap;
use std::hash::{BuildHasher, Hash, RandomState};

use crate::base::config::Tuning;

/// All that is needed to build a plan again.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Choice {
    Plain,
    Own { has_workspace: bool },
    Library(Place),
}

/// Where a candidate is among the libraries' suggestions.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Place {
    /// The index of its source, and its own among the candidates of that source.
    pub source: u8,
    pub index: u8,
    /// What the source was asked, which decides the candidates that it lists.
    pub tuning: Tuning,
    pub workspace_limit: usize,
    pub listing: Listing,
}

/// Which of its suggestions a source lists.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Listing {
    /// cuBLASLt loads the code of each that it suggests, so it is asked for one before it is asked for all.
    pub only_first: bool,
    /// Whether they are those for the problem's bucket of row counts.
    pub of_bucket: bool,
}

impl Listing {
    /// All that are suggested for the problem itself.
    pub const ALL: Self = Self { only_first: false, of_bucket: false };
}

/// No choice is ever changed or forgotten. Once there are too many, no more are taken.
pub(super) struct Choices {
    /// A request takes hundreds of bytes, so its key here is a pair of hashes.
    all: HashMap<[u64; 2], Choice>,
    hasher: RandomState,
    most: usize,
}

impl Choices {
    pub fn new(most: usize) -> Self {
        Self { all: HashMap::new(), hasher: RandomState::new(), most }
    }

    fn key(&self, request: &impl Hash) -> [u64; 2] {
        [0u8, 1].map(|half| self.hasher.hash_one((half, request)))
    }

    pub fn get(&self, request: &impl Hash) -> Option<Choice> {
        self.all.get(&self.key(request)).copied()
    }

    pub fn is_full(&self) -> bool {
        self.all.len() >= self.most
    }

    /// Says whether `choice` is now the request's. It is not if there is another, or no room.
    pub fn insert(&mut self, request: &impl Hash, choice: Choice) -> bool {
        match self.get(request) {
            Some(earlier) => earlier == choice,
            None => !self.is_full() && self.all.insert(self.key(request), choice).is_none(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_choice_stays_also_when_there_is_no_more_room() {
        let (tuning, workspace_limit) = (Tuning::Off, 0);
        let place = Place { source: 0, index: 1, tuning, workspace_limit, listing: Listing::ALL };
        let (library, mut choices) = (Choice::Library(place), Choices::new(2));
        assert!(choices.insert(&"a", library) && !choices.insert(&"a", Choice::Plain));
        assert!(choices.insert(&"b", Choice::Plain) && choices.is_full());
        assert!(!choices.insert(&"c", library) && choices.insert(&"a", library));
        let kept = ["a", "b", "c"].map(|request| choices.get(&request));
        assert_eq!(kept, [Some(library), Some(Choice::Plain), None]);
    }
}
