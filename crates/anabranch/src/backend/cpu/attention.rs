//! Attention on the CPU, one query and head at a time.

use std::ops::Range;

use bytemuck::Pod;
use rayon::prelude::*;

use super::math::Real;
use crate::backend::library::{A, B, KEY_LENS, PAGE_TABLE, PlanArguments, QUERY_LENS, VALUES};
use crate::backend::{DeclaredBlocks, Problem, Work};
use crate::base::error::{Outcome, invalid};
use crate::base::memory::slice;
use crate::base::shape::AttentionShape;
use crate::order::Bits;

/// The partial sums of a dot product, which let it use vectors.
const LANES: usize = 16;

pub(super) struct Sequence<'a> {
    pub queries: usize,
    pub keys: usize,
    /// Its row of the table, if the keys are in pages.
    pages: &'a [u32],
}

impl Sequence<'_> {
    /// The keys that a query sees.
    pub fn visible(&self, shape: &AttentionShape, query: usize) -> Range<usize> {
        let end = match shape.causal {
            _ if query >= self.queries => 0,
            true => (self.keys + query + 1).saturating_sub(self.queries),
            false => self.keys,
        };
        if shape.window > 0 { end.saturating_sub(shape.window)..end } else { 0..end }
    }

    /// The places in its row of the table that have the pages in use.
    pub fn entries_in_use(&self, shape: &AttentionShape) -> Range<usize> {
        match shape.page_len {
            0 => 0..0,
            len => self.visible(shape, 0).start / len..self.keys.div_ceil(len),
        }
    }

    fn pages_in_use(&self, shape: &AttentionShape) -> &[u32] {
        &self.pages[self.entries_in_use(shape)]
    }

    /// The place of a key among the tokens of the cache, for the sequence with this `index`.
    pub fn token(&self, shape: &AttentionShape, index: usize, key: usize) -> usize {
        match shape.page_len {
            0 => index * shape.keys + key,
            len => self.pages[key / len] as usize * len + key % len,
        }
    }
}

/// Each sequence, unless its lengths or pages are out of range, and the place of its first query. One more
/// place follows, at which the queries in use end.
///
/// # Safety
/// The queue contract for the lengths and the table, which last as long as the result.
pub(super) unsafe fn sequences<'a>(
    shape: &AttentionShape,
    at: &[usize],
) -> (Vec<Option<Sequence<'a>>>, Vec<usize>) {
    let &AttentionShape { batch, queries, .. } = shape;
    // SAFETY: the caller's promise. An operand that the problem lacks is taken as empty.
    let [query_lens, key_lens, table] = unsafe {
        [
            slice::<u32>(at[QUERY_LENS], batch * usize::from(shape.has_query_lens)),
            slice(at[KEY_LENS], batch * usize::from(shape.has_key_lens)),
            slice(at[PAGE_TABLE], batch * shape.table_len()),
        ]
    };
    let mut starts = vec![0];
    let sequence = |index: usize| {
        let len = |lens: &[u32], all| lens.get(index).map_or(all, |&len| len as usize);
        let pages = &table[index * shape.table_len()..][..shape.table_len()];
        let sequence =
            Sequence { queries: len(query_lens, queries), keys: len(key_lens, shape.keys), pages };
        let start = starts[index];
        let room = if shape.is_packed { sequence.queries.min(queries - start) } else { queries };
        starts.push(start + room);
        let is_valid = sequence.queries <= room
            && sequence.keys <= shape.keys
            && sequence.pages_in_use(shape).iter().all(|&page| (page as usize) < shape.pages);
        is_valid.then_some(sequence)
    };
    (Vec::from_iter((0..batch).map(sequence)), starts)
}

/// Fails if the keys or the values in use overlap a block that the operation has not declared.
///
/// # Safety
/// The queue contract, and all the work that this must follow has finished.
pub(super) unsafe fn check_blocks(
    problem: &Problem,
    arguments: &PlanArguments,
    declared: &[DeclaredBlocks],
) -> Outcome {
    let Work::Attention(shape) = &problem.work else { return Ok(()) };
    // SAFETY: the caller's promise.
    let (sequences, _) = unsafe { sequences(shape, &arguments.at) };
    let pages = sequences.iter().flatten().flat_map(|sequence| sequence.pages_in_use(shape));
    // A cache with no pages counts as one.
    let whole = (!shape.is_paged()).then_some(&0);
    let page_bytes = shape.key_len() * problem.b_kind.size() / shape.pages.max(1);
    for &page in pages.chain(whole) {
        let start = page as usize * page_bytes;
        for DeclaredBlocks { block_bytes, used, .. } in declared {
            let mut blocks = start / block_bytes..(start + page_bytes).div_ceil(*block_bytes);
            if let Some(block) = blocks.find(|&block| !Bits::has(used.words(), block)) {
                let reason = format!("attention uses page {page}, but the set lacks block {block}");
                return Err(invalid("block set", reason));
            }
        }
    }
    Ok(())
}

/// The keys and the values are `C`s, which `widen` and then `scales` make numbers of.
///
/// # Safety
/// The queue contract, and all the work that this must follow has finished. Of keys and values in
/// pages, that need only hold for the pages that are used.
pub(super) unsafe fn attend<T: Real, C: Pod>(
    shape: &AttentionShape,
    &PlanArguments { at, alpha, .. }: &PlanArguments,
    [key_scale, value_scale]: [f32; 2],
    widen: impl Fn(C) -> f32 + Copy + Sync,
    out: &mut [T],
) {
    let &AttentionShape { heads, key_heads, dim, .. } = shape;
    // SAFETY: the caller's promise.
    let (sequences, starts) = unsafe { sequences(shape, &at) };
    // SAFETY: the caller's promise, and each row that is asked for lies within its operand.
    let cached = |operand: usize, number: usize| unsafe {
        slice::<C>(at[operand] + number * dim * size_of::<C>(), dim)
    };

    let rows = out.par_chunks_mut(dim).enumerate();
    rows.for_each_init(Vec::new, |scores: &mut Vec<f32>, (number, out)| {
        let (query, head) = (number / heads, number % heads);
        let index = starts.partition_point(|&start| start <= query) - 1;
        let (sequence, visible) = match sequences.get(index) {
            Some(Some(sequence)) => (sequence, sequence.visible(shape, query - starts[index])),
            Some(None) => return out.fill(T::narrow(f32::NAN)),
            None => return out.fill(T::narrow(0.0)),
        };
        if visible.is_empty() {
            return out.fill(T::narrow(0.0));
        }
        let place =
            |key| sequence.token(shape, index, key) * key_heads + head / (heads / key_heads);
        // SAFETY: as above.
        let query = unsafe { slice::<T>(at[A] + number * dim * size_of::<T>(), dim) };
        scores.clear();
        scores.extend(
            visible.clone().map(|key| alpha * key_scale * dot(query, cached(B, place(key)), widen)),
        );
        let most = scores.iter().copied().fold(f32::NEG_INFINITY, f32::max);
        let (mut sums, mut total) = ([0.0; AttentionShape::MAX_DIM], 0.0);
        for (key, score) in visible.zip(&*scores) {
            let weight = (score - most).exp();
            total += weight;
            sums.iter_mut()
                .zip(cached(VALUES, place(key)))
                .for_each(|(sum, &value)| *sum += weight * widen(value));
        }
        out.iter_mut().zip(sums).for_each(|(out, sum)| *out = T::narrow(sum / total * value_scale));
    });
}

fn dot<T: Real, C: Copy>(a: &[T], b: &[C], widen: impl Fn(C) -> f32) -> f32 {
    let (mut sums, (a, a_rest), (b, b_rest)) =
        ([0.0; LANES], a.as_chunks::<LANES>(), b.as_chunks::<LANES>());
    let mut add = |a: &[T], b: &[C]| {
        sums.iter_mut().zip(a).zip(b).for_each(|((sum, a), &b)| *sum += a.widen() * widen(b));
    };
    a.iter().zip(b).for_each(|(a, b)| add(a, b));
    add(a_rest, b_rest);
    sums.iter().sum()
}
