//! The spans of one buffer, in a tree that handles any range of them in logarithmic time.
//!
//! The tree is a treap: it is ordered by offset, and a node's pseudo-random priority is above its
//! children's, which keeps it shallow whatever the order of the accesses. Two things spare an access
//! from visiting every span in its range:
//! - A node caches each timeline's latest write and read in its subtree.
//! - A read of a whole subtree is noted at its root, and moves down only when the subtree changes.

use std::cell::OnceCell;
use std::cmp::Ordering;
use std::ops::Range;

use super::Accesses;
use crate::order::{Scatter, Stamp, Stamps};

/// A range whose bytes have all been used alike.
#[derive(Debug)]
pub(super) struct Span {
    pub range: Range<usize>,
    pub accesses: Accesses,
}

/// Adjacent spans.
#[derive(Debug, Default)]
pub(super) struct SpanTree(Option<Box<Node>>);

#[derive(Debug)]
struct Node {
    span: Span,
    left: SpanTree,
    right: SpanTree,
    /// The bytes of the whole subtree.
    bounds: Range<usize>,
    /// Reads of the whole subtree, which its spans do not list yet.
    subtree_reads: Stamps,
    /// For each [`Kind`], every timeline's latest stamp in the subtree. It is computed on first use.
    latest: [OnceCell<Stamps>; 2],
}

#[derive(Clone, Copy)]
enum Kind {
    Read,
    Write,
}

impl SpanTree {
    /// Reports each timeline's latest write to `range`, and perhaps earlier ones.
    pub fn writes(&self, range: &Range<usize>, report: &mut dyn FnMut(Stamp)) {
        self.search(Kind::Write, range, report);
    }

    /// Reports each timeline's latest read of `range`, and perhaps earlier ones.
    pub fn reads(&self, range: &Range<usize>, report: &mut dyn FnMut(Stamp)) {
        self.search(Kind::Read, range, report);
    }

    /// Like [`writes`](Self::writes), but it may leave out the stamps that do not `matter`.
    pub fn scattered_writes(
        &self,
        blocks: &Scatter,
        matters: &dyn Fn(Stamp) -> bool,
        report: &mut dyn FnMut(Stamp),
    ) {
        self.search_scattered(Kind::Write, blocks, matters, report);
    }

    /// Like [`reads`](Self::reads), but it may leave out the stamps that do not `matter`.
    pub fn scattered_reads(
        &self,
        blocks: &Scatter,
        matters: &dyn Fn(Stamp) -> bool,
        report: &mut dyn FnMut(Stamp),
    ) {
        self.search_scattered(Kind::Read, blocks, matters, report);
    }

    /// Notes an access to `range`, which is not empty.
    pub fn record(&mut self, range: Range<usize>, write: bool, stamp: Stamp) {
        // A view that is used again is usually still one span, and the tree then keeps its shape.
        if let Some(accesses) = self.accesses_to_change(&range, write) {
            return accesses.record(write, stamp);
        }
        let (before, rest) = std::mem::take(self).split(range.start);
        let (mut used, after) = rest.split(range.end);
        if let Some(root) = &mut used.0 {
            if write {
                let accesses = Accesses { write: Some(stamp), reads: Stamps::default() };
                **root = Node::new(Span { range, accesses });
            } else {
                root.add_reads(&stamp.into());
            }
        }
        *self = before.join(used).join(after);
    }

    /// The accesses of the span that is exactly `range`, ready to take a read or a write.
    fn accesses_to_change(&mut self, range: &Range<usize>, write: bool) -> Option<&mut Accesses> {
        let node = self.0.as_mut()?;
        if write {
            node.prepare_for_change();
        } else {
            node.latest[Kind::Read as usize].take();
        }
        match range.start.cmp(&node.span.range.start) {
            Ordering::Less => node.left.accesses_to_change(range, write),
            Ordering::Greater => node.right.accesses_to_change(range, write),
            Ordering::Equal => (node.span.range == *range).then_some(&mut node.span.accesses),
        }
    }

    /// The spans, in order.
    pub fn into_spans(self) -> Vec<Span> {
        let mut spans = Vec::new();
        self.append_to(&mut spans);
        spans
    }

    fn append_to(self, spans: &mut Vec<Span>) {
        if let Some(mut node) = self.0 {
            node.prepare_for_change();
            node.left.append_to(spans);
            spans.push(node.span);
            node.right.append_to(spans);
        }
    }

    fn search(&self, kind: Kind, range: &Range<usize>, report: &mut dyn FnMut(Stamp)) {
        let Some(node) = self.0.as_ref().filter(|node| overlap(&node.bounds, range)) else {
            return;
        };
        if range.start <= node.bounds.start && node.bounds.end <= range.end {
            return self.latest(kind).iter().copied().for_each(report);
        }
        node.subtree_stamps(kind).iter().copied().for_each(&mut *report);
        if overlap(&node.span.range, range) {
            node.span_stamps(kind).iter().copied().for_each(&mut *report);
        }
        node.left.search(kind, range, report);
        node.right.search(kind, range, report);
    }

    /// Enters only the subtrees that have both one of the blocks and a stamp that matters.
    fn search_scattered(
        &self,
        kind: Kind,
        blocks: &Scatter,
        matters: &dyn Fn(Stamp) -> bool,
        report: &mut dyn FnMut(Stamp),
    ) {
        let Some(node) = &self.0 else { return };
        if !blocks.touches(&node.bounds) || !self.latest(kind).iter().copied().any(matters) {
            return;
        }
        node.subtree_stamps(kind).iter().copied().for_each(&mut *report);
        if !node.span_stamps(kind).is_empty() && blocks.touches(&node.span.range) {
            node.span_stamps(kind).iter().copied().for_each(&mut *report);
        }
        node.left.search_scattered(kind, blocks, matters, report);
        node.right.search_scattered(kind, blocks, matters, report);
    }

    /// Every timeline's latest stamp of one kind in this tree.
    fn latest(&self, kind: Kind) -> &[Stamp] {
        let Some(node) = &self.0 else { return &[] };
        node.latest[kind as usize].get_or_init(|| {
            let sources = [
                node.left.latest(kind),
                node.right.latest(kind),
                node.span_stamps(kind),
                node.subtree_stamps(kind),
            ];
            sources.into_iter().flatten().copied().collect()
        })
    }

    /// The bytes before `offset`, and the rest. A span that crosses `offset` is cut in two.
    fn split(self, offset: usize) -> (Self, Self) {
        let mut cut_off = Self::default();
        let (before, after) = self.split_and_cut(offset, &mut cut_off);
        (before, cut_off.join(after))
    }

    /// Like [`split`](Self::split), but the second half of a cut span goes to `cut_off`. It has a
    /// priority of its own, so it cannot simply take a place beside the first half.
    fn split_and_cut(self, offset: usize, cut_off: &mut Self) -> (Self, Self) {
        let mut node = match self.0 {
            Some(node) if node.bounds.end <= offset => return (Self(Some(node)), Self(None)),
            Some(node) if node.bounds.start < offset => node,
            all_after => return (Self(None), Self(all_after)),
        };
        node.prepare_for_change();
        if offset <= node.span.range.start {
            let (before, after) = std::mem::take(&mut node.left).split_and_cut(offset, cut_off);
            node.left = after;
            node.bounds.start = node.left.start().unwrap_or(node.span.range.start);
            return (before, Self(Some(node)));
        }
        if offset < node.span.range.end {
            let range = offset..node.span.range.end;
            *cut_off = Self::leaf(Span { range, accesses: node.span.accesses.clone() });
            node.span.range.end = offset;
        }
        let (before, after) = std::mem::take(&mut node.right).split_and_cut(offset, cut_off);
        node.right = before;
        node.bounds.end = offset;
        (Self(Some(node)), after)
    }

    /// Appends `next`, which starts where this ends.
    fn join(self, next: Self) -> Self {
        match (self.0, next.0) {
            (None, only) | (only, None) => Self(only),
            (Some(mut first), Some(second)) if first.priority() > second.priority() => {
                first.prepare_for_change();
                first.bounds.end = second.bounds.end;
                first.right = std::mem::take(&mut first.right).join(Self(Some(second)));
                Self(Some(first))
            }
            (Some(first), Some(mut second)) => {
                second.prepare_for_change();
                second.bounds.start = first.bounds.start;
                second.left = Self(Some(first)).join(std::mem::take(&mut second.left));
                Self(Some(second))
            }
        }
    }

    fn leaf(span: Span) -> Self {
        Self(Some(Box::new(Node::new(span))))
    }

    fn start(&self) -> Option<usize> {
        self.0.as_ref().map(|node| node.bounds.start)
    }
}

/// The spans must be adjacent and in order.
impl FromIterator<Span> for SpanTree {
    fn from_iter<I: IntoIterator<Item = Span>>(spans: I) -> Self {
        spans.into_iter().map(Self::leaf).fold(Self::default(), Self::join)
    }
}

impl Node {
    fn new(span: Span) -> Self {
        Self {
            bounds: span.range.clone(),
            span,
            left: SpanTree::default(),
            right: SpanTree::default(),
            subtree_reads: Stamps::default(),
            latest: Default::default(),
        }
    }

    /// A hash of the span's start.
    fn priority(&self) -> u64 {
        let mix = |bits: u64| (bits ^ (bits >> 32)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        mix(mix(mix(self.span.range.start as u64)))
    }

    fn span_stamps(&self, kind: Kind) -> &[Stamp] {
        match kind {
            Kind::Read => &self.span.accesses.reads,
            Kind::Write => self.span.accesses.write.as_slice(),
        }
    }

    /// The stamps that apply to every span of the subtree. A write never does, since it leaves one
    /// span in the place of all that it covers.
    fn subtree_stamps(&self, kind: Kind) -> &[Stamp] {
        match kind {
            Kind::Read => &self.subtree_reads,
            Kind::Write => &[],
        }
    }

    /// Notes reads of the whole subtree.
    fn add_reads(&mut self, reads: &Stamps) {
        self.subtree_reads.merge(reads);
        self.latest[Kind::Read as usize].take();
    }

    /// Moves the subtree's reads one level down and drops the cached stamps, since both describe
    /// only the spans that the subtree has now.
    fn prepare_for_change(&mut self) {
        self.latest = Default::default();
        if !self.subtree_reads.is_empty() {
            let reads = std::mem::take(&mut self.subtree_reads);
            self.span.accesses.reads.merge(&reads);
            for child in [&mut self.left.0, &mut self.right.0].into_iter().flatten() {
                child.add_reads(&reads);
            }
        }
    }
}

fn overlap(a: &Range<usize>, b: &Range<usize>) -> bool {
    a.start < b.end && b.start < a.end
}
