//! Which results of attention depend on unset values.
//!
//! A query, or a key that it sees, spoils the query's whole result. A value spoils only its own dimension.
//! Only the keys and values in use are looked at, since other work may be writing the rest of a cache.

use std::ops::Range;

use anabranch_ptx::Mark;

use super::{Elements, Input, Tracker, inputs, joined};
use crate::backend::Problem;
use crate::backend::cpu::attention::{Sequence, sequences};
use crate::backend::library::{
    A, B, KEY_LENS, OUT, PAGE_TABLE, PlanArguments, QUERY_LENS, SCALE_A, SCALE_B, VALUES,
};
use crate::base::shape::AttentionShape;

/// Some of a sequence's cache that is not set.
struct Flaw {
    /// The elements, counted as if the sequence's keys were dense and came first.
    elements: Range<usize>,
    is_of_values: bool,
    mark: Mark,
}

/// # Safety
/// The queue contract, and all the work that the call must follow has finished.
pub(super) unsafe fn follow(
    tracker: &Tracker,
    problem: &Problem,
    shape: &AttentionShape,
    call: &PlanArguments,
) {
    let &AttentionShape { heads, key_heads, dim, .. } = shape;
    let input = inputs(problem, call, "attention");
    let out = input(OUT, "");
    tracker.set(out.address..out.address + out.len * out.size);
    if !tracker.is_checking {
        return;
    }
    let [queries, query_lens, key_lens, table, key_scale, value_scale] = [
        (A, "the queries"),
        (QUERY_LENS, "the lengths of the queries"),
        (KEY_LENS, "the lengths of the keys"),
        (PAGE_TABLE, "the table of pages"),
        (SCALE_A, "the scale of the keys"),
        (SCALE_B, "the scale of the values"),
    ]
    .map(|(operand, name)| tracker.read(input(operand, name)));
    let caches = [input(B, "the keys"), input(VALUES, "the values")];
    let scales = joined([key_scale.get(0), value_scale.get(0)]);
    let row_at = |row: usize| out.address + row * dim * out.size;

    // SAFETY: the caller's promise.
    let (sequences, starts) = unsafe { sequences(shape, &call.at) };
    for (index, sequence) in sequences.iter().enumerate() {
        let rows = starts[index] * heads..starts[index + 1] * heads;
        let pages = sequence.as_ref().map_or(0..0, |sequence| sequence.entries_in_use(shape));
        let pages = pages.map(|entry| table.get(index * shape.table_len() + entry));
        let layout = joined([query_lens.get(index), key_lens.get(index)].into_iter().chain(pages));
        if layout != Mark::SET {
            tracker.marks.mark(row_at(rows.start)..row_at(rows.end), layout);
            continue;
        }
        let Some(sequence) = sequence else { continue };
        let flaws = flaws(tracker, shape, index, sequence, caches);
        if flaws.is_empty() && queries.are_set() && scales == Mark::SET {
            continue;
        }
        for row in rows {
            let visible = sequence.visible(shape, row / heads - starts[index]);
            if !visible.is_empty() {
                let of_query = joined((row * dim..(row + 1) * dim).map(|one| queries.get(one)));
                let key_head = row % heads / (heads / key_heads);
                let mut result = Elements(vec![joined([of_query, scales]); dim]);
                flaws.iter().for_each(|flaw| flaw.spoil(shape, &visible, key_head, &mut result));
                tracker.write(row_at(row), out.size, result.0.into_iter());
            }
        }
    }
}

/// The flaws among the keys and the values that any query of the sequence with this `index` sees.
fn flaws(
    tracker: &Tracker,
    shape: &AttentionShape,
    index: usize,
    sequence: &Sequence,
    caches: [Input; 2],
) -> Vec<Flaw> {
    let (token_len, mut flaws) = (shape.key_heads * shape.dim, Vec::new());
    let mut key = if sequence.queries > 0 { sequence.visible(shape, 0).start } else { usize::MAX };
    while key < sequence.keys {
        let end = match shape.page_len {
            0 => sequence.keys,
            len => sequence.keys.min((key / len + 1) * len),
        };
        let (first, len) = (sequence.token(shape, index, key) * token_len, (end - key) * token_len);
        for (cache, is_of_values) in caches.into_iter().zip([false, true]) {
            let part = Input { address: cache.address + first * cache.size, len, ..cache };
            tracker.for_each_input(part, |run, mark| {
                let elements = key * token_len + run.start..key * token_len + run.end;
                flaws.push(Flaw { elements, is_of_values, mark });
            });
        }
        key = end;
    }
    flaws
}

impl Flaw {
    /// Marks what it spoils of the `result` of a query that sees these keys of one head.
    fn spoil(
        &self,
        shape: &AttentionShape,
        visible: &Range<usize>,
        key_head: usize,
        result: &mut Elements,
    ) {
        let (dim, token_len) = (shape.dim, shape.key_heads * shape.dim);
        let Range { start, end } = self.elements;
        for key in visible.start.max(start / token_len)..visible.end.min(end.div_ceil(token_len)) {
            let head = key * token_len + key_head * dim;
            let part = start.clamp(head, head + dim) - head..end.clamp(head, head + dim) - head;
            if part.len() == dim || !(part.is_empty() || self.is_of_values) {
                return result.0.fill(self.mark);
            }
            result.0[part].fill(self.mark);
        }
    }
}
