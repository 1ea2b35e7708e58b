//! Which earlier nodes of a graph a read or write of one buffer must follow.
//!
//! Eager work has few timelines, so its histories keep one stamp for each. In a graph any number of nodes
//! may be independent, and copying lists of them from range to range would take quadratic time. But
//! all the ranges are known beforehand. So each buffer gets a segment tree over its ranges' ends, and
//! a node is listed in only a logarithmic number of segments.

use std::ops::Range;

use smallvec::SmallVec;

use super::node_list::NodeList;

#[derive(Clone, Default)]
struct Users {
    readers: NodeList,
    writers: NodeList,
}

impl Users {
    fn of_kind(&mut self, write: bool) -> &mut NodeList {
        if write { &mut self.writers } else { &mut self.readers }
    }

    fn is_empty(&self) -> bool {
        self.readers.nodes().is_empty() && self.writers.nodes().is_empty()
    }
}

#[derive(Clone, Default)]
struct Segment {
    /// The nodes that used all of this segment, but not all of its parent.
    covering: Users,
    /// The nodes that have covered this segment or one below it. A node stays here after a write
    /// has replaced it further down, which does no harm, since that write comes after it.
    within: Users,
}

/// A segment's place in the tree.
#[derive(Clone, Copy)]
struct Position {
    /// Segments are stored in pre-order.
    index: usize,
    /// The indices of the bounds at which it starts and ends.
    start: usize,
    end: usize,
}

impl Position {
    fn children(self) -> impl Iterator<Item = Self> {
        let Self { index, start, end } = self;
        let middle = start.midpoint(end);
        let left = Self { index: index + 1, start, end: middle };
        let right = Self { index: index + 2 * (middle - start), start: middle, end };
        [left, right].into_iter().filter(move |_| end - start > 1)
    }
}

/// The nodes that have used one buffer.
pub(super) struct Hazards {
    /// The offsets at which any access starts or ends, in order.
    bounds: Vec<usize>,
    segments: Vec<Segment>,
    /// The last users of the memory's earlier owners, until one write has covered the whole tree.
    inherited: NodeList,
}

impl Hazards {
    /// `ranges` has every range that will be used, in any order.
    pub fn new(ranges: &[&Range<usize>]) -> Self {
        let used = ranges.iter().filter(|range| !range.is_empty());
        let mut bounds: Vec<_> = used.flat_map(|range| [range.start, range.end]).collect();
        bounds.sort_unstable();
        bounds.dedup();
        let leaves = bounds.len().saturating_sub(1).max(1);
        let segments = vec![Segment::default(); 2 * leaves - 1];
        Self { bounds, segments, inherited: NodeList::default() }
    }

    /// Makes every access to an unused buffer follow the nodes that used its memory before.
    pub fn inherit(&mut self, nodes: NodeList) {
        self.inherited = nodes;
    }

    /// Adds to `needs` what `node` must follow to use `range`. Some of those may imply others.
    pub fn follow(
        &mut self,
        node: usize,
        range: &Range<usize>,
        write: bool,
        needs: &mut Vec<usize>,
    ) {
        self.inherited.follow(node, needs);
        for (position, covered) in self.segments_of(range) {
            let segment = &mut self.segments[position.index];
            let users = if covered { &mut segment.within } else { &mut segment.covering };
            users.writers.follow(node, needs);
            if write {
                users.readers.follow(node, needs);
            }
        }
    }

    /// Notes an access that has been ordered after all that [`follow`](Self::follow) gave.
    pub fn record(
        &mut self,
        node: usize,
        range: &Range<usize>,
        write: bool,
        is_ancestor: impl Fn(usize) -> bool,
    ) {
        for (position, covered) in self.segments_of(range) {
            if covered && write {
                self.clear(position);
                if position.index == 0 {
                    self.inherited = NodeList::default();
                }
            }
            let segment = &mut self.segments[position.index];
            segment.within.of_kind(write).add(node, &is_ancestor);
            if covered {
                segment.covering.of_kind(write).add(node, &is_ancestor);
            }
        }
    }

    /// The nodes that the next owner of this memory must follow, once `last` has made the last access.
    ///
    /// Every access has followed the inherited nodes, so they are left out. Passing them on would make
    /// the list longer with each owner. If all the accesses were empty, `last` stands in for them.
    pub fn last_users(&self, last: usize) -> NodeList {
        let users = &self.segments[0].within;
        let listed = users.readers.nodes().iter().chain(users.writers.nodes()).copied();
        listed.chain(users.is_empty().then_some(last)).collect()
    }

    /// The largest segments that `range` covers, marked `true`, and all those above them.
    fn segments_of(&self, range: &Range<usize>) -> SmallVec<[(Position, bool); 4]> {
        let mut found = SmallVec::new();
        if !range.is_empty() {
            let root = Position { index: 0, start: 0, end: self.bounds.len() - 1 };
            self.collect_segments(root, range, &mut found);
        }
        found
    }

    fn collect_segments(
        &self,
        position: Position,
        range: &Range<usize>,
        found: &mut SmallVec<[(Position, bool); 4]>,
    ) {
        let (start, end) = (self.bounds[position.start], self.bounds[position.end]);
        if range.start < end && start < range.end {
            let covered = range.start <= start && end <= range.end;
            found.push((position, covered));
            if !covered {
                position.children().for_each(|child| self.collect_segments(child, range, found));
            }
        }
    }

    /// Empties a segment and those below it. Below an empty segment, all are empty already.
    fn clear(&mut self, position: Position) {
        let Segment { within, .. } = std::mem::take(&mut self.segments[position.index]);
        if !within.is_empty() {
            position.children().for_each(|child| self.clear(child));
        }
    }
}
