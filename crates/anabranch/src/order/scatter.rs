//! Scattered blocks of a buffer, as one bit for each.

use std::ops::Range;
use std::sync::Arc;

const WORD: usize = u64::BITS as usize;

/// A set of small numbers. Its last word, if it has any, is not zero.
#[derive(Clone, Debug, Default)]
pub(crate) struct Bits(Vec<u64>);

impl Bits {
    #[inline]
    pub fn insert(&mut self, number: usize) {
        if number / WORD >= self.0.len() {
            self.0.resize(number / WORD + 1, 0);
        }
        self.0[number / WORD] |= 1 << (number % WORD);
    }

    /// Number `n` is bit `n % 64` of word `n / 64`.
    pub fn words(&self) -> &[u64] {
        &self.0
    }

    /// One more than the highest number, or 0.
    pub fn end(&self) -> usize {
        self.0.last().map_or(0, |last| self.0.len() * WORD - last.leading_zeros() as usize)
    }

    pub fn count(&self) -> usize {
        self.0.iter().map(|word| word.count_ones() as usize).sum()
    }

    /// The numbers that `words` hold, in ascending order.
    pub fn numbers(words: &[u64]) -> impl Iterator<Item = usize> {
        words.iter().enumerate().flat_map(|(at, &word)| {
            let rests = std::iter::successors(Some(word), |rest| Some(rest & rest.wrapping_sub(1)));
            let rests = rests.take_while(|&rest| rest != 0);
            rests.map(move |rest| at * WORD + rest.trailing_zeros() as usize)
        })
    }

    /// Whether `words` hold `number`.
    pub fn has(words: &[u64], number: usize) -> bool {
        words.get(number / WORD).is_some_and(|word| word >> (number % WORD) & 1 == 1)
    }

    fn any_in(&self, Range { start, end }: Range<usize>) -> bool {
        let end = end.min(self.0.len() * WORD);
        if start >= end {
            return false;
        }
        let (first, last) = (start / WORD, (end - 1) / WORD);
        let (from, to) = (u64::MAX << (start % WORD), u64::MAX >> (WORD - 1 - (end - 1) % WORD));
        if first == last {
            return self.0[first] & from & to != 0;
        }
        (self.0[first] & from) | (self.0[last] & to) != 0
            || self.0[first + 1..last].iter().any(|&word| word != 0)
    }
}

/// Some blocks of a buffer. The blocks have one size, and lie one after another from a starting byte.
#[derive(Clone, Debug)]
pub(crate) struct Scatter {
    /// The byte at which block 0 starts.
    pub start: usize,
    /// It is not zero.
    pub block_bytes: usize,
    pub blocks: Arc<Bits>,
}

impl Scatter {
    pub fn is_empty(&self) -> bool {
        self.blocks.0.is_empty()
    }

    /// Whether both have the same start and size of block, so that a number means the same bytes in both.
    pub fn is_numbered_like(&self, other: &Self) -> bool {
        (self.start, self.block_bytes) == (other.start, other.block_bytes)
    }

    fn end(&self) -> usize {
        self.start + self.blocks.end() * self.block_bytes
    }

    /// Whether any block has a byte in `range`, which is not empty.
    pub fn touches(&self, range: &Range<usize>) -> bool {
        let [start, end] = [range.start, range.end].map(|byte| byte.saturating_sub(self.start));
        end > 0 && self.blocks.any_in(start / self.block_bytes..end.div_ceil(self.block_bytes))
    }

    /// Whether the two have a byte in common.
    pub fn meets(&self, other: &Self) -> bool {
        if self.is_numbered_like(other) {
            return self.blocks.0.iter().zip(&other.blocks.0).any(|(a, b)| a & b != 0);
        }
        let starts = Bits::numbers(&self.blocks.0).map(|n| self.start + n * self.block_bytes);
        self.start < other.end() && other.start < self.end() && { starts }
            .any(|start| other.touches(&(start..start + self.block_bytes)))
    }

    /// Whether `other` is numbered alike, and has no block that this lacks.
    pub fn covers(&self, other: &Self) -> bool {
        let (ours, theirs) = (&self.blocks.0, &other.blocks.0);
        self.is_numbered_like(other)
            && (Arc::ptr_eq(&self.blocks, &other.blocks)
                || (theirs.len() <= ours.len()
                    && theirs.iter().zip(ours).all(|(a, b)| a & !b == 0)))
    }

    /// Adds the blocks of `other`. If that is numbered differently, the result covers all the bytes from the first of
    /// either to the last. Neither may be empty.
    pub fn absorb(&mut self, other: &Self) {
        if self.is_numbered_like(other) {
            let words = &mut Arc::make_mut(&mut self.blocks).0;
            words.resize(words.len().max(other.blocks.0.len()), 0);
            words.iter_mut().zip(&other.blocks.0).for_each(|(word, more)| *word |= more);
        } else {
            let (start, end) = (self.start.min(other.start), self.end().max(other.end()));
            *self = Self { start, block_bytes: end - start, blocks: Arc::new(Bits(vec![1])) };
        }
    }
}
