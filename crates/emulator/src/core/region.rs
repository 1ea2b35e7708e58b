//! Sets of bytes: rows at even distances, and sorted lists of ranges.

use std::ops::Range;

/// A row of bytes that may be repeated along two more axes, as in a matrix or a batch of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Region {
    /// Where the first row starts.
    pub address: usize,
    /// The length of each row.
    pub width: usize,
    /// The count and the distance in bytes along each further axis.
    pub repeats: [(usize, usize); 2],
}

impl Region {
    /// One row.
    pub fn new(address: usize, bytes: usize) -> Self {
        Self { address, width: bytes, repeats: [(1, 0); 2] }
    }

    /// Repeats the region `count` times, `pitch` bytes apart. This can be done twice.
    pub fn repeated(mut self, count: usize, pitch: usize) -> Self {
        self.repeats[usize::from(self.repeats[0].0 != 1)] = (count, pitch);
        self
    }

    /// The number of bytes in all the rows.
    pub fn bytes(&self) -> usize {
        self.repeats.iter().fold(self.width, |bytes, axis| bytes.saturating_mul(axis.0))
    }

    /// The distance from its first byte to the end of its last. It saturates.
    pub fn span(&self) -> usize {
        let add = |span: usize, &(count, pitch): &(usize, usize)| {
            span.saturating_add((count - 1).saturating_mul(pitch))
        };
        if self.bytes() == 0 { 0 } else { self.repeats.iter().fold(self.width, add) }
    }

    /// The offset of each row from the first.
    pub fn rows(&self) -> impl Iterator<Item = usize> + use<> {
        let [(rows, pitch), (layers, step)] = self.repeats;
        (0..layers).flat_map(move |layer| (0..rows).map(move |row| layer * step + row * pitch))
    }

    /// Its bytes as a sorted list, if the first were at `start`.
    pub fn ranges(mut self, start: usize) -> Vec<Range<usize>> {
        for axis in &mut self.repeats {
            if axis.0 > 0 && axis.1 <= self.width {
                self.width += (axis.0 - 1) * axis.1;
                *axis = (1, 0);
            }
        }
        merged(self.rows().map(|row| start + row..start + row + self.width).collect())
    }
}

/// Sorts ranges, and joins those that meet.
pub fn merged(mut ranges: Vec<Range<usize>>) -> Vec<Range<usize>> {
    ranges.sort_by_key(|range| range.start);
    ranges.dedup_by(|next, last| {
        let meets = next.start <= last.end;
        last.end = if meets { last.end.max(next.end) } else { last.end };
        meets
    });
    ranges
}

/// The first bytes that two sorted lists share.
pub fn first_shared<'a>(
    mut one: &'a [Range<usize>],
    mut other: &'a [Range<usize>],
) -> Option<Range<usize>> {
    loop {
        let start = other.first()?.start;
        one = &one[one.partition_point(|range| range.end <= start)..];
        let (found, wanted) = (one.first()?, &other[0]);
        if found.start < wanted.end {
            return Some(found.start.max(start)..found.end.min(wanted.end));
        }
        (one, other) = (other, one);
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn lists_of_ranges_agree_with_sets_of_bytes() {
        let mut dice = fastrand::Rng::with_seed(1);
        for _ in 0..5000 {
            let [(one, one_set), (other, other_set)] = [(); 2].map(|()| {
                let region = Region::new(dice.usize(..60), dice.usize(1..6))
                    .repeated(dice.usize(1..5), dice.usize(..12))
                    .repeated(dice.usize(1..4), dice.usize(..30));
                let rows = region.rows().map(|row| region.address + row);
                let set: BTreeSet<_> = rows.flat_map(|row| row..row + region.width).collect();
                let ranges = region.ranges(region.address);
                assert!(ranges.iter().cloned().flatten().eq(set.iter().copied()));
                assert_eq!(set.last(), Some(&(region.address + region.span() - 1)));
                (ranges, set)
            });
            let first = one_set.intersection(&other_set).next().copied();
            assert_eq!(first_shared(&one, &other).map(|range| range.start), first);
        }
    }
}
