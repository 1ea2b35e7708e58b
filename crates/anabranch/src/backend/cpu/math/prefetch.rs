//! Fetches what the next tiles will read while the current one computes.
//!
//! At batch 1 a network's weights come from main memory, in pieces too short for the processor to
//! predict. Packing them would stall if nothing asked for them early.

use std::ops::Range;

use super::product::Operand;
use super::simd::Simd;
use super::task::MAX_COLUMNS;

/// A kernel prefetches once in this many steps of depth: a cache line of `f32`.
pub const INTERVAL: usize = 16;

/// Places to prefetch, which all move on by `advance` bytes at each interval.
#[derive(Clone, Copy)]
pub struct Streams<'a> {
    pub starts: &'a [*const u8],
    pub advance: isize,
}

/// What one tile prefetches. None of the addresses needs to be valid.
pub struct Ahead<'a> {
    /// The offsets of the next tile's rows in `a`.
    pub rows: &'a [isize],
    /// This tile's share of the next block of `b`.
    pub b: Streams<'a>,
}

impl Ahead<'_> {
    pub const NONE: Self = Self { rows: &[], b: Streams { starts: &[], advance: 0 } };

    /// `a` is the address that offsets of rows are added to at the current depth.
    #[inline(always)]
    pub fn fetch<S: Simd>(&self, simd: S, a: *const f32, interval: usize) {
        for &row in self.rows {
            simd.prefetch(a.wrapping_offset(row));
        }
        let moved = self.b.advance.wrapping_mul(interval as isize);
        for start in self.b.starts {
            simd.prefetch(start.wrapping_offset(moved));
        }
    }
}

impl<'a> Streams<'a> {
    /// Streams that cover `rows` of one of `b`'s matrices from `depth` on, if it has long runs.
    pub fn new<T>(
        b: &Operand<T>,
        matrix: usize,
        rows: Range<usize>,
        depth: usize,
        room: &'a mut [*const u8; MAX_COLUMNS],
    ) -> Self {
        let (across, down) = (b.place.rows, b.place.columns);
        let (Some(row_step), Some(depth_step)) = (across.even_step(), down.even_step()) else {
            return Ahead::NONE.b;
        };
        let origin = b.place.origin(matrix) + depth as isize * depth_step;
        let at = |row: usize, k: usize| {
            let offset =
                (row as isize * row_step).wrapping_add((k as isize).wrapping_mul(depth_step));
            b.data.as_ptr().wrapping_offset(origin).wrapping_offset(offset).cast()
        };
        // A cache line holds either an interval of one row, or one depth of as many rows.
        let (rows_per_line, lines_per_interval) =
            if depth_step == 1 { (1, 1) } else { (INTERVAL, INTERVAL) };
        let mut len = 0;
        for row in rows.step_by(rows_per_line) {
            for k in 0..lines_per_interval {
                room[len] = at(row, k);
                len += 1;
            }
        }
        Self {
            starts: &room[..len],
            advance: depth_step.wrapping_mul((INTERVAL * size_of::<T>()) as isize),
        }
    }

    /// Takes the next `count` streams, or as many as are left.
    pub fn take(&mut self, count: usize) -> Self {
        let (taken, rest) = self.starts.split_at(count.min(self.starts.len()));
        self.starts = rest;
        Self { starts: taken, ..*self }
    }
}
