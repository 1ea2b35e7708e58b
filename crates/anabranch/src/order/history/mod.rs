//! The operations that have used each byte of one buffer.
//!
//! Most buffers are only ever used whole, and need one write and a few reads to describe them. Once
//! a view uses a part, the buffer is divided into spans, which a [`SpanTree`] holds. Accesses
//! to [scattered] blocks are kept beside those.

mod scattered;
#[cfg(test)]
mod tests;
mod tree;

use std::ops::Range;

use scattered::Scattered;
use tree::{Span, SpanTree};

use super::{Rule, Stamp, Stamps};

/// Compacting visits every span. To pay for that, it waits for one access for each span that it left
/// last time, and for this many more.
const COMPACTION_INTERVAL: usize = 256;
/// The interval when the whole buffer is about to be used, since it may now be done with its views.
const SHORT_COMPACTION_INTERVAL: usize = 16;
/// While only one timeline is in use, this many spans are merged into one.
const MANY_SPANS: usize = 256;

/// The last write to each byte of a buffer, and each timeline's latest read of it since then.
#[derive(Debug)]
pub(crate) struct History {
    len: usize,
    /// Work left on this memory by its earlier owners, which reads must follow as well as writes.
    inherited: Stamps,
    /// Describes every byte while there are no `parts`, and is empty otherwise.
    whole: Accesses,
    parts: Option<Box<Parts>>,
}

/// The last write to some bytes, and each timeline's latest read of them since then.
#[derive(Clone, Debug, Default, PartialEq)]
struct Accesses {
    write: Option<Stamp>,
    reads: Stamps,
}

/// The history of a buffer whose bytes have not all been used alike.
#[derive(Debug)]
struct Parts {
    spans: SpanTree,
    scattered: Scattered,
    spans_after_compaction: usize,
    accesses_since_compaction: usize,
}

impl History {
    #[inline]
    pub fn new(len: usize, inherited: Stamps) -> Self {
        Self { len, inherited, whole: Accesses::default(), parts: None }
    }

    /// Makes all later accesses follow `work`, which earlier owners left on memory that the buffer gains.
    pub fn inherit(&mut self, work: &Stamps) {
        self.inherited.merge(work);
    }

    /// Reports the stamps that a read or write of `range` must follow, and why. It may repeat a
    /// stamp, and may leave one out if it reports a later one of the same timeline.
    #[inline(always)]
    pub fn conflicts(&self, range: Range<usize>, write: bool, mut follow: impl FnMut(Rule, Stamp)) {
        if range.is_empty() {
            return;
        }
        for &stamp in self.inherited.iter() {
            follow(Rule::BlockReuse, stamp);
        }
        if let Some(parts) = &self.parts {
            return parts.conflicts(range, write, &mut follow);
        }
        if let Some(stamp) = self.whole.write {
            follow(rule_after_write(write), stamp);
        }
        if write {
            for &stamp in self.whole.reads.iter() {
                follow(Rule::WriteAfterRead, stamp);
            }
        }
    }

    /// Notes an access that has been ordered after its [`conflicts`](Self::conflicts).
    #[inline]
    pub fn record(&mut self, range: Range<usize>, write: bool, stamp: Stamp) {
        if range.is_empty() {
            return;
        }
        if self.parts.is_some() || range != (0..self.len) {
            return self.record_with_parts(range, write, stamp);
        }
        self.record_whole(write, stamp);
    }

    #[inline]
    fn record_whole(&mut self, write: bool, stamp: Stamp) {
        if write {
            self.inherited.clear();
        }
        self.whole.record(write, stamp);
    }

    #[inline(never)]
    fn record_with_parts(&mut self, range: Range<usize>, write: bool, stamp: Stamp) {
        if write && range == (0..self.len) {
            self.parts = None;
            return self.record_whole(write, stamp);
        }
        let parts = self.divide();
        parts.spans.record(range, write, stamp);
        parts.accesses_since_compaction += 1;
    }

    fn divide(&mut self) -> &mut Parts {
        self.parts.get_or_insert_with(|| {
            let all = Span { range: 0..self.len, accesses: std::mem::take(&mut self.whole) };
            Parts::new([all], Scattered::default())
        })
    }

    /// All the work that the next owner of this memory must follow.
    #[inline]
    pub fn outstanding(&self) -> Stamps {
        let mut all = Stamps::default();
        self.conflicts(0..self.len, true, |_, stamp| all.insert(stamp));
        all
    }

    /// Keeps the history in proportion to the unfinished work, however many views there have been.
    /// Call it before each access; `used_whole` says whether that access is to the whole buffer.
    ///
    /// `lone_timeline` says whether only one timeline of the device has had work. Such a timeline records no
    /// events, so the host rarely learns that its work has finished. Nor can another timeline wait for
    /// less than all of that work, so merging the spans then adds no wait.
    #[inline]
    pub fn compact(
        &mut self,
        used_whole: bool,
        finished: impl Fn(Stamp) -> bool,
        lone_timeline: impl Fn() -> bool,
    ) {
        if self.parts.as_ref().is_some_and(|parts| parts.is_compaction_due(used_whole)) {
            self.compact_now(&finished, lone_timeline());
        }
    }

    #[cold]
    fn compact_now(&mut self, finished: &dyn Fn(Stamp) -> bool, lone_timeline: bool) {
        self.inherited.remove_if(finished);
        let Some(parts) = self.parts.take() else { return };
        let (mut spans, mut scattered) = (parts.spans.into_spans(), parts.scattered);
        scattered.forget(finished);
        forget_finished(&mut spans, finished);
        let may_merge = spans.len() == 1 || (lone_timeline && spans.len() >= MANY_SPANS);
        match may_merge.then(|| merge(&spans)).flatten() {
            Some(whole) if scattered.is_empty() => self.whole = whole,
            Some(accesses) => {
                self.parts = Some(Parts::new([Span { range: 0..self.len, accesses }], scattered));
            }
            None => self.parts = Some(Parts::new(spans, scattered)),
        }
    }
}

impl Accesses {
    #[inline]
    fn record(&mut self, write: bool, stamp: Stamp) {
        if write {
            self.reads.clear();
            self.write = Some(stamp);
        } else {
            self.reads.insert(stamp);
        }
    }
}

impl Parts {
    fn new(
        spans: impl AsRef<[Span]> + IntoIterator<Item = Span>,
        scattered: Scattered,
    ) -> Box<Self> {
        Box::new(Self {
            scattered,
            spans_after_compaction: spans.as_ref().len(),
            accesses_since_compaction: 0,
            spans: spans.into_iter().collect(),
        })
    }

    #[inline(never)]
    fn conflicts(&self, range: Range<usize>, write: bool, follow: &mut dyn FnMut(Rule, Stamp)) {
        self.spans.writes(&range, &mut |stamp| follow(rule_after_write(write), stamp));
        if write {
            self.spans.reads(&range, &mut |stamp| follow(Rule::WriteAfterRead, stamp));
        }
        self.scattered.conflicts(&range, write, follow);
    }

    #[inline]
    fn is_compaction_due(&self, used_whole: bool) -> bool {
        let interval = if used_whole { SHORT_COMPACTION_INTERVAL } else { COMPACTION_INTERVAL };
        self.accesses_since_compaction >= self.spans_after_compaction + interval
    }
}

/// Why a read or a write must follow an earlier write.
#[inline]
fn rule_after_write(write: bool) -> Rule {
    if write { Rule::WriteAfterWrite } else { Rule::ReadAfterWrite }
}

/// Drops the stamps of finished work, and joins the neighbours that are then alike.
fn forget_finished(spans: &mut Vec<Span>, finished: &dyn Fn(Stamp) -> bool) {
    for Span { accesses, .. } in spans.iter_mut() {
        accesses.write = accesses.write.filter(|&stamp| !finished(stamp));
        accesses.reads.remove_if(finished);
    }
    spans.dedup_by(|next, kept| {
        let alike = next.accesses == kept.accesses;
        if alike {
            kept.range.end = next.range.end;
        }
        alike
    });
}

/// The latest stamps of all the spans, unless more than one timeline has written to them.
fn merge(spans: &[Span]) -> Option<Accesses> {
    let writes: Stamps = spans.iter().filter_map(|span| span.accesses.write).collect();
    let reads = spans.iter().flat_map(|span| span.accesses.reads.iter().copied()).collect();
    (writes.len() <= 1).then(|| Accesses { write: writes.first().copied(), reads })
}
