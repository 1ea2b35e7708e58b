//! Scaled dot-product attention.

use std::fmt;

use crate::api::array::{AsView, AsViewMut, Paged, View};
use crate::api::stream::Stream;
use crate::backend::{Factor, Problem, Work};
use crate::base::config::Tuning;
use crate::base::error::{Outcome, Result, check_len, invalid};
use crate::base::fp8::F8E4M3;
use crate::base::number::Float;
use crate::base::shape::{AttentionShape, ElementKind};
use crate::runtime::{Access, Mode};

/// The shape and settings of `softmax(scale · q·kᵀ) · v`.
///
/// Queries and results are `[batch, queries, heads, dim]`, unless they are [packed](Self::packed). Keys and
/// values are `[batch, keys, key_heads, dim]`, unless they are in [pages](AttentionInputs::pages).
///
/// ```
/// use anabranch::{Attention, AttentionInputs, Device};
///
/// let stream = Device::global()?.streams().compute();
/// // One query, and room for three keys, of which two are in use.
/// let (q, k) = (stream.zeros::<f32>(1)?, stream.zeros(3)?);
/// let (v, lens) = (stream.array_from(&[1.0, 3.0, 9.0])?, stream.array_from(&[2])?);
/// let mut out = stream.alloc(1)?;
/// let inputs = AttentionInputs::new(&q, &k, &v).key_lens(&lens);
/// stream.attention(&Attention::new([1, 1, 1, 1], 3).causal(true), inputs, &mut out)?;
/// assert_eq!(stream.to_vec(&out)?.wait()?, [2.0]);
/// # Ok::<(), anabranch::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct Attention {
    sizes: [usize; 4],
    keys: usize,
    key_heads: usize,
    causal: bool,
    window: Option<usize>,
    packed: bool,
    scale: Option<f32>,
    pub(super) tuning: Option<Tuning>,
}

/// What attention reads on the device, beside its queries, keys and values.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Indirection {
    pub query_lens: bool,
    pub key_lens: bool,
    /// The length of a page, and that of the array of keys.
    pub pages: Option<(usize, usize)>,
    /// Whether the keys and the values are in E4M3, with a scale for each.
    pub scales: bool,
}

impl Attention {
    /// For queries of `[batch, queries, heads, dim]`, where each sequence has room for so many `keys`.
    /// `dim` is from 1 to 512, and no size is over 2³¹ − 1.
    pub const fn new(sizes: [usize; 4], keys: usize) -> Self {
        Self {
            sizes,
            keys,
            key_heads: sizes[2],
            causal: false,
            window: None,
            packed: false,
            scale: None,
            tuning: None,
        }
    }

    /// Gives keys and values fewer heads, each of which serves a run of neighbouring query heads.
    pub const fn key_heads(self, key_heads: usize) -> Self {
        Self { key_heads, ..self }
    }

    /// Whether a query sees only the keys up to its own. A sequence's last query goes with its last key,
    /// so the keys before the first query's are those of a cache.
    pub const fn causal(self, causal: bool) -> Self {
        Self { causal, ..self }
    }

    /// Lets a query see only so many keys, of which its own is the last. This makes the attention
    /// [causal](Self::causal). Pages that lie wholly before the first query's window are not in use.
    pub const fn window(self, keys: usize) -> Self {
        Self { window: Some(keys), ..self }
    }

    /// Whether the sequences' queries follow each other with no padding, so that one call can mix prompts with
    /// decoding. Queries and results are then `[queries, heads, dim]`, where `queries` is the room for all.
    ///
    /// This needs [`query_lens`](AttentionInputs::query_lens). Results past their sum are zeros.
    pub const fn packed(self, packed: bool) -> Self {
        Self { packed, ..self }
    }

    /// The factor of the scores, instead of `1 / √dim`. It must be positive and finite.
    pub const fn scale(self, scale: f32) -> Self {
        Self { scale: Some(scale), ..self }
    }

    /// How a GPU chooses the plan, instead of [`Config::tuning`](crate::Config::tuning).
    pub const fn tuning(self, tuning: Tuning) -> Self {
        Self { tuning: Some(tuning), ..self }
    }

    /// The problem with its shape, and the factor of the scores.
    pub(super) fn problem(
        &self,
        kind: ElementKind,
        inputs: Indirection,
    ) -> Outcome<(Problem, AttentionShape, f32)> {
        let Self { sizes: [batch, queries, heads, dim], keys, key_heads, causal, .. } = *self;
        let refuse = |reason: String| Err(invalid("attention", reason));
        let page_len = inputs.pages.map(|(page_len, _)| page_len);
        let sizes = [batch, queries, heads, keys, key_heads, page_len.unwrap_or(0)];
        if let Some(size) = sizes.into_iter().find(|&size| size > i32::MAX as usize) {
            return refuse(format!("a size of {size} is over {}", i32::MAX));
        }
        if !(1..=AttentionShape::MAX_DIM).contains(&dim) {
            return refuse(format!(
                "a head has from 1 to {} elements, not {dim}",
                AttentionShape::MAX_DIM
            ));
        }
        if key_heads == 0 || !heads.is_multiple_of(key_heads) {
            return refuse(format!("{key_heads} heads of keys cannot serve {heads} of queries"));
        }
        if self.window == Some(0) {
            return refuse("a window must have at least 1 key, not 0".into());
        }
        if self.packed && !inputs.query_lens {
            return refuse("packed queries need their lengths; give `query_lens`".into());
        }
        let scale = self.scale.unwrap_or((dim as f32).sqrt().recip());
        if !(scale > 0.0 && scale.is_finite()) {
            return refuse(format!("the scale must be positive and finite, not {scale}"));
        }
        let pool = inputs.pages.map_or(0, |(_, pool)| pool);
        let page = page_len.map(|len| len.saturating_mul(key_heads * dim));
        let pages = match page {
            Some(page)
                if page == 0 || !pool.is_multiple_of(page) || pool / page > i32::MAX as usize =>
            {
                return refuse(format!(
                    "the keys have {pool} elements, but must be fewer than 2³¹ whole pages of {page}"
                ));
            }
            page => page.map_or(0, |page| pool / page),
        };
        let shape = AttentionShape {
            batch,
            queries,
            keys,
            heads,
            key_heads,
            dim,
            causal: causal || self.window.is_some(),
            window: self.window.filter(|&window| window < keys).unwrap_or(0),
            is_packed: self.packed,
            has_query_lens: inputs.query_lens,
            has_key_lens: inputs.key_lens,
            page_len: page_len.unwrap_or(0),
            pages,
        };
        let problem = Problem::new(Work::Attention(shape), kind);
        let b_kind = if inputs.scales { ElementKind::E4m3 } else { kind };
        Ok((
            Problem { alpha: Factor::Other, b_kind, scaled: inputs.scales, ..problem },
            shape,
            scale,
        ))
    }
}

/// What [`Stream::attention`] reads.
///
/// Lengths and pages are read on the device, so one graph serves them all. If a sequence has a length past
/// its room, or uses a page that does not exist, all its results are NaN.
#[must_use]
pub struct AttentionInputs<'a, T> {
    queries: View<'a, T>,
    /// The keys and the values, each with its number of elements.
    cache: [(usize, Access<'a>); 2],
    scales: Option<[View<'a, f32>; 2]>,
    query_lens: Option<View<'a, u32>>,
    key_lens: Option<View<'a, u32>>,
    pages: Option<(usize, View<'a, u32>)>,
}

impl<'a, T> AttentionInputs<'a, T> {
    /// Queries, keys and values, all of which are in use.
    pub fn new(
        queries: &'a impl AsView<T>,
        keys: &'a impl AsView<T>,
        values: &'a impl AsView<T>,
    ) -> Self {
        Self::of(queries, [keys.as_view(), values.as_view()].map(|view| (view.len(), view.read())))
    }

    /// Like [`new`](Self::new), for keys and values in fp8. Each comes with one number on the device, by which
    /// its elements are multiplied.
    pub fn fp8(
        queries: &'a impl AsView<T>,
        (keys, key_scale): (&'a impl AsView<F8E4M3>, &'a impl AsView<f32>),
        (values, value_scale): (&'a impl AsView<F8E4M3>, &'a impl AsView<f32>),
    ) -> Self {
        let cache = [keys.as_view(), values.as_view()].map(|view| (view.len(), view.read()));
        Self {
            scales: Some([key_scale.as_view(), value_scale.as_view()]),
            ..Self::of(queries, cache)
        }
    }

    fn of(queries: &'a impl AsView<T>, cache: [(usize, Access<'a>); 2]) -> Self {
        let queries = queries.as_view();
        Self { queries, cache, scales: None, query_lens: None, key_lens: None, pages: None }
    }

    /// Like [`new`](Self::new), but the operation is ordered only with the blocks of a
    /// [`BlockSet`](crate::BlockSet). The number of pages is fixed by the call, so a graph must be captured
    /// again to use those that an array has grown by.
    ///
    /// # Safety
    /// Whenever it runs, the set has every block that overlaps a page in use, or all of them if there are
    /// no [pages](Self::pages). The CPU checks that, and fails if it does not.
    pub unsafe fn in_blocks(
        queries: &'a impl AsView<T>,
        keys: &'a Paged<T>,
        values: &'a Paged<T>,
    ) -> Self {
        Self::of(queries, [keys, values].map(|paged| (paged.view.len(), paged.read())))
    }

    /// Both [`fp8`](Self::fp8) and [`in_blocks`](Self::in_blocks).
    ///
    /// # Safety
    /// As for `in_blocks`.
    pub unsafe fn fp8_in_blocks(
        queries: &'a impl AsView<T>,
        (keys, key_scale): (&'a Paged<F8E4M3>, &'a impl AsView<f32>),
        (values, value_scale): (&'a Paged<F8E4M3>, &'a impl AsView<f32>),
    ) -> Self {
        let cache = [keys, values].map(|paged| (paged.view.len(), paged.read()));
        Self {
            scales: Some([key_scale.as_view(), value_scale.as_view()]),
            ..Self::of(queries, cache)
        }
    }

    /// How many of its queries each sequence uses. The results of the others are zeros.
    pub fn query_lens(self, lens: &'a impl AsView<u32>) -> Self {
        Self { query_lens: Some(lens.as_view()), ..self }
    }

    /// How many of its keys each sequence uses. A query that sees no key gives zeros.
    /// The rest of its room has no effect, whatever that holds.
    pub fn key_lens(self, lens: &'a impl AsView<u32>) -> Self {
        Self { key_lens: Some(lens.as_view()), ..self }
    }

    /// Takes the keys and the values as `[pages, page_len, key_heads, dim]`. `table` is
    /// `[batch, ⌈keys / page_len⌉]`, and has the page of each run of a sequence's keys. Its entries past a
    /// sequence's length are ignored.
    pub fn pages(self, page_len: usize, table: &'a impl AsView<u32>) -> Self {
        Self { pages: Some((page_len, table.as_view())), ..self }
    }
}

impl<T> fmt::Debug for AttentionInputs<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "AttentionInputs({:?}, a cache of {} elements)", self.queries, self.cache[0].0)
    }
}

impl Stream {
    /// Attention's forward pass, with scores and sums in `f32`.
    ///
    /// A GPU rounds the softmax's weights to a 16-bit type, and needs no plan for a new shape. A dense shape
    /// that is [prepared](crate::Device::prepare) or tuned may go to cuDNN, which is faster on long prompts.
    #[track_caller]
    pub fn attention<T: Float>(
        &self,
        attention: &Attention,
        inputs: AttentionInputs<T>,
        out: &mut impl AsViewMut<T>,
    ) -> Result<()> {
        self.enter("attention", |call| {
            let AttentionInputs {
                queries,
                cache: [keys, values],
                scales,
                query_lens,
                key_lens,
                pages,
            } = inputs;
            let indirection = Indirection {
                query_lens: query_lens.is_some(),
                key_lens: key_lens.is_some(),
                pages: pages.map(|(page_len, _)| (page_len, keys.0)),
                scales: scales.is_some(),
            };
            let (problem, shape, scale) = attention.problem(T::FLOAT_KIND.into(), indirection)?;
            for (name, (len, access)) in
                [("the array of keys", &keys), ("the array of values", &values)]
            {
                self.core.device().check_owns("array", access.buffer.device())?;
                check_len(name, shape.key_len(), *len)?;
            }
            let queries =
                self.operand("the array of queries", shape.query_len(), false, queries)?;
            let out = self.operand(
                "the result",
                shape.query_len(),
                false,
                out.as_view_mut().into_view(),
            )?;
            let mut accesses = vec![queries, keys.1, out.with_mode(Mode::Write)];
            for (name, scale) in ["the keys' scale", "the values' scale"]
                .into_iter()
                .zip(scales.into_iter().flatten())
            {
                accesses.push(self.operand(name, 1, false, scale)?);
            }
            accesses.push(values.1);
            for (name, len, view) in [
                ("the array of query lengths", shape.batch, query_lens),
                ("the array of key lengths", shape.batch, key_lens),
                (
                    "the table of pages",
                    shape.batch * shape.table_len(),
                    pages.map(|(_, table)| table),
                ),
            ] {
                accesses.extend(view.map(|view| self.operand(name, len, false, view)).transpose()?);
            }
            // SAFETY: each access has the length that the problem states, and the result was borrowed
            // mutably. Both back ends check the lengths and pages that they read.
            unsafe { self.submit_problem(call, problem, attention.tuning, [scale, 0.0], &accesses) }
        })
    }
}
