//! The paged cache of keys and values, and the batch of rows that a step adds to it.

use anabranch::{Array, Attention, Result, Stream};

use super::config::Heads;
use super::kernels::Row;
use super::{LlamaConfig, LlamaFloat};

/// The positions in a page.
pub(super) const PAGE: usize = 16;

/// A layer's keys and values, each `[pages, PAGE, key_heads, dim]`. A sequence has the same pages in all layers.
pub(super) struct Cache<T> {
    pub keys: Array<T>,
    pub values: Array<T>,
}

impl<T: LlamaFloat> Cache<T> {
    /// A cache for each layer. Attention ignores the places that no token has written, so they are not cleared.
    pub fn for_layers(stream: &Stream, config: &LlamaConfig, pages: usize) -> Result<Vec<Self>> {
        let array =
            |name| stream.alloc(pages * PAGE * config.heads.key_len()).map(|it| it.named(name));
        let layer = |_| Ok(Self { keys: array("keys")?, values: array("values")? });
        (0..config.layers).map(layer).collect()
    }
}

/// The tokens of one sequence that a step reads: a part of its prompt, or its newest token.
pub(super) struct Chunk {
    /// The position of the first token.
    pub start: usize,
    /// Each is a [`Row::token`].
    pub tokens: Vec<u32>,
    /// All the pages of the sequence.
    pub pages: Vec<u32>,
}

impl Chunk {
    pub fn rows(&self) -> impl Iterator<Item = Row> {
        (self.start..).zip(&self.tokens).map(|(position, &token)| Row {
            token,
            position: position as u32,
            slot: self.pages[position / PAGE] * PAGE as u32 + (position % PAGE) as u32,
        })
    }
}

/// A step's chunks on the device, one after another with no padding.
pub(super) struct Batch {
    pub rows: Array<Row>,
    /// The pages of each chunk's sequence, in rows of one length.
    pub table: Array<u32>,
    pub query_lens: Array<u32>,
    pub key_lens: Array<u32>,
}

impl Batch {
    pub fn upload(stream: &Stream, chunks: &[Chunk]) -> Result<Self> {
        let width = chunks.iter().map(|chunk| chunk.pages.len()).max().unwrap_or(0);
        let (mut rows, mut table) = (Vec::new(), Vec::new());
        let (mut query_lens, mut key_lens) = (Vec::new(), Vec::new());
        for chunk in chunks {
            rows.extend(chunk.rows());
            query_lens.push(chunk.tokens.len() as u32);
            key_lens.push((chunk.start + chunk.tokens.len()) as u32);
            table.extend(&chunk.pages);
            table.resize(key_lens.len() * width, 0);
        }
        Ok(Self {
            rows: stream.array_from(&rows)?,
            table: stream.array_from(&table)?,
            query_lens: stream.array_from(&query_lens)?,
            key_lens: stream.array_from(&key_lens)?,
        })
    }

    pub fn attention(&self, heads: Heads) -> Attention {
        let sequences = self.key_lens.len();
        ragged_attention(heads, sequences, self.rows.len(), self.table.len() / sequences)
    }
}

/// The attention of so many rows, whose sequences have at most so many pages each.
pub(super) fn ragged_attention(
    heads: Heads,
    sequences: usize,
    rows: usize,
    pages: usize,
) -> Attention {
    Attention::new([sequences, rows, heads.query, heads.dim], pages * PAGE)
        .key_heads(heads.key)
        .causal(true)
        .packed(true)
}
