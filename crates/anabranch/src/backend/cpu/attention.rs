//! Attention on the CPU, one query and head at a time.

use std::ops::Range;

use rayon::prelude::*;

use super::math::Real;
use crate::backend::library::{A, B, KEY_LENS, PAGE_TABLE, PlanArguments, QUERY_LENS, VALUES};
use crate::base::memory::slice;
use crate::base::shape::AttentionShape;

/// The partial sums of a dot product, which let it use vectors.
const LANES: usize = 16;

struct Sequence {
    queries: usize,
    keys: usize,
}

impl Sequence {
    /// The keys that a query sees.
    fn visible(&self, shape: &AttentionShape, query: usize) -> Range<usize> {
        let end = match shape.causal {
            _ if query >= self.queries => 0,
            true => (self.keys + query + 1).saturating_sub(self.queries),
            false => self.keys,
        };
        if shape.window > 0 { end.saturating_sub(shape.window)..end } else { 0..end }
    }
}

/// # Safety
/// The queue contract, and all the work that this must follow has finished. Of keys and values in
/// pages, that need only hold for the pages that are used.
pub(super) unsafe fn attend<T: Real>(
    shape: &AttentionShape,
    &PlanArguments { at, alpha, .. }: &PlanArguments,
    out: &mut [T],
) {
    let &AttentionShape { batch, queries, heads, key_heads, dim, page_len, .. } = shape;
    // SAFETY: the caller's promise. An operand that the problem lacks is taken as empty.
    let [query_lens, key_lens, table] = unsafe {
        [
            slice::<u32>(at[QUERY_LENS], batch * usize::from(shape.has_query_lens)),
            slice(at[KEY_LENS], batch * usize::from(shape.has_key_lens)),
            slice(at[PAGE_TABLE], batch * shape.table_len()),
        ]
    };
    let pages = |index: usize| &table[index * shape.table_len()..][..shape.table_len()];
    // The place of each sequence's first query. The last is the end of those in use.
    let mut starts = vec![0];
    let sequence = |index: usize| {
        let len = |lens: &[u32], all| lens.get(index).map_or(all, |&len| len as usize);
        let sequence =
            Sequence { queries: len(query_lens, queries), keys: len(key_lens, shape.keys) };
        let start = starts[index];
        let room = if shape.is_packed { sequence.queries.min(queries - start) } else { queries };
        starts.push(start + room);
        let has_pages = || {
            let used =
                sequence.visible(shape, 0).start / page_len..sequence.keys.div_ceil(page_len);
            pages(index)[used].iter().all(|&page| (page as usize) < shape.pages)
        };
        let fits = sequence.queries <= room && sequence.keys <= shape.keys;
        (fits && (page_len == 0 || has_pages())).then_some(sequence)
    };
    let sequences = Vec::from_iter((0..batch).map(sequence));
    // SAFETY: the caller's promise, and each row that is asked for lies within its operand.
    let row = |operand: usize, number: usize| unsafe {
        slice::<T>(at[operand] + number * dim * size_of::<T>(), dim)
    };

    let rows = out.par_chunks_mut(dim).enumerate();
    rows.for_each_init(Vec::new, |scores: &mut Vec<f32>, (number, out)| {
        let (query, head) = (number / heads, number % heads);
        let index = starts.partition_point(|&start| start <= query) - 1;
        let visible = match sequences.get(index) {
            Some(Some(sequence)) => sequence.visible(shape, query - starts[index]),
            Some(None) => return out.fill(T::narrow(f32::NAN)),
            None => 0..0,
        };
        let place = |key: usize| {
            let token = match page_len {
                0 => index * shape.keys + key,
                _ => pages(index)[key / page_len] as usize * page_len + key % page_len,
            };
            token * key_heads + head / (heads / key_heads)
        };
        scores.clear();
        scores.extend(visible.clone().map(|key| alpha * dot(row(A, number), row(B, place(key)))));
        let most = scores.iter().copied().fold(f32::NEG_INFINITY, f32::max);
        let (mut sums, mut total) = ([0.0; AttentionShape::MAX_DIM], 0.0);
        for (key, score) in visible.clone().zip(&*scores) {
            let weight = (score - most).exp();
            total += weight;
            sums.iter_mut()
                .zip(row(VALUES, place(key)))
                .for_each(|(sum, value)| *sum += weight * value.widen());
        }
        let total = if visible.is_empty() { 1.0 } else { total };
        out.iter_mut().zip(sums).for_each(|(out, sum)| *out = T::narrow(sum / total));
    });
}

fn dot<T: Real>(a: &[T], b: &[T]) -> f32 {
    let (mut sums, (a, a_rest), (b, b_rest)) =
        ([0.0; LANES], a.as_chunks::<LANES>(), b.as_chunks::<LANES>());
    let mut add = |a: &[T], b: &[T]| {
        sums.iter_mut().zip(a).zip(b).for_each(|((sum, a), b)| *sum += a.widen() * b.widen());
    };
    a.iter().zip(b).for_each(|(a, b)| add(a, b));
    add(a_rest, b_rest);
    sums.iter().sum()
}
