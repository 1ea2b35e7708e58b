//! A best-fit list of free addresses.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

/// Ranges of addresses that are not in use. Ranges that touch are merged.
#[derive(Default)]
pub struct FreeRanges {
    /// The length of each range, by its start.
    lengths: BTreeMap<usize, usize>,
    /// Pairs of length and start.
    by_length: BTreeSet<(usize, usize)>,
}

impl FreeRanges {
    /// Takes so many bytes from the start of the shortest range that has them, and returns their address.
    pub fn take(&mut self, bytes: usize) -> Option<usize> {
        let (length, start) = *self.by_length.range((bytes, 0)..).next()?;
        self.remove(start, length);
        self.insert(start + bytes, length - bytes);
        Some(start)
    }

    /// Adds a range, no part of which is in the list.
    pub fn give(&mut self, Range { mut start, mut end }: Range<usize>) {
        if let Some(&length) = self.lengths.get(&end) {
            self.remove(end, length);
            end += length;
        }
        if let Some((&before, &length)) = self.lengths.range(..start).next_back()
            && before + length == start
        {
            self.remove(before, length);
            start = before;
        }
        self.insert(start, end - start);
    }

    fn remove(&mut self, start: usize, length: usize) {
        self.lengths.remove(&start);
        self.by_length.remove(&(length, start));
    }

    fn insert(&mut self, start: usize, length: usize) {
        if length > 0 {
            self.lengths.insert(start, length);
            self.by_length.insert((length, start));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_shortest_range_that_fits_is_taken_and_neighbours_merge() {
        let mut free = FreeRanges::default();
        [0..30, 40..50, 60..80].into_iter().for_each(|range| free.give(range));
        assert_eq!([31, 15, 10].map(|bytes| free.take(bytes)), [None, Some(60), Some(40)]);
        free.give(30..75);
        assert_eq!([80, 1].map(|bytes| free.take(bytes)), [Some(0), None]);
    }
}
