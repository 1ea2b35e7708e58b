//! What a replay reads and writes, outside the arena.

use std::sync::Arc;

use smallvec::SmallVec;

use super::layout::Slot;
use crate::base::error::Outcome;
use crate::runtime::recording::{PagedUse, TapeStep, Use};
use crate::runtime::{Access, Choice, Paging, Selection};

pub(super) struct Footprint {
    /// The reads, then the writes.
    ranges: Vec<Use>,
    /// The paged uses. Those of temporaries are among them, because their blocks must be checked too.
    paged: Vec<(Use, PagedUse)>,
    selections: Vec<Arc<Selection>>,
}

/// What each of a graph's selections holds at one moment.
pub(super) type Choices = SmallVec<[Arc<Choice>; 2]>;

impl Footprint {
    pub fn new(steps: &[TapeStep], slots: &[Slot], selections: Vec<Arc<Selection>>) -> Self {
        let (mut ranges, mut paged) = (Vec::new(), Vec::new());
        for (one, paging) in steps.iter().flat_map(TapeStep::operands) {
            match (paging, &slots[one.buffer]) {
                (Some(paging), _) => paged.push((one.clone(), paging)),
                (None, Slot::Kept(_)) => ranges.push(one.clone()),
                (None, Slot::Temporary(_)) => {}
            }
        }
        join(&mut ranges);
        // A write of paged memory includes the read.
        let place = |(one, paging): &(Use, PagedUse)| {
            (one.buffer, one.range.start, one.range.end, paging.block_bytes, paging.selection)
        };
        paged.sort_unstable_by_key(|entry| (place(entry), !entry.0.write));
        paged.dedup_by_key(|entry| place(entry));
        Self { ranges, paged, selections }
    }

    pub fn choices(&self) -> Choices {
        self.selections.iter().map(|selection| selection.get()).collect()
    }

    pub fn paging(&self, paged: PagedUse, choices: &Choices) -> Paging {
        Paging {
            block_bytes: paged.block_bytes,
            choice: choices[paged.selection].clone(),
            selection: self.selections[paged.selection].clone(),
        }
    }

    /// What [`accesses`](Self::accesses) needs. Fails if a block lies outside its array.
    pub fn pagings(&self, slots: &[Slot], choices: &Choices) -> Outcome<Vec<Paging>> {
        let checked = |(one, paged): &(Use, PagedUse)| {
            let end = match &slots[one.buffer] {
                Slot::Kept(buffer) => one.range.end.min(buffer.usable_bytes()),
                Slot::Temporary(_) => one.range.end,
            };
            let paging = self.paging(*paged, choices);
            paging.check(end - one.range.start).map(|()| paging)
        };
        self.paged.iter().map(checked).collect()
    }

    pub fn accesses<'a>(
        &'a self,
        slots: &'a [Slot],
        pagings: &'a [Paging],
    ) -> impl Iterator<Item = Access<'a>> {
        let paged = self.paged.iter().zip(pagings).map(|((one, _), paging)| (one, Some(paging)));
        let all = self.ranges.iter().map(|one| (one, None)).chain(paged);
        all.filter_map(|(one, paging)| match &slots[one.buffer] {
            Slot::Kept(buffer) => Some(one.access(buffer, paging)),
            Slot::Temporary(_) => None,
        })
    }
}

/// Joins the reads of each buffer that overlap or touch, and likewise the writes.
fn join(uses: &mut Vec<Use>) {
    uses.sort_unstable_by_key(|one| (one.write, one.buffer, one.range.start));
    uses.dedup_by(|next, kept| {
        let joins = (next.write, next.buffer) == (kept.write, kept.buffer)
            && next.range.start <= kept.range.end;
        if joins {
            kept.range.end = kept.range.end.max(next.range.end);
        }
        joins
    });
}
