//! Copies a block of an operand into the order that the kernels read.

use std::ops::Range;

use super::Real;
use super::placement::is_run;
use super::simd::{MAX_LANES, Simd};

/// The rows and columns of an operand that are being worked on: element `(i, k)` is
/// `data[lines[i] + depth[k]]`.
#[derive(Clone, Copy)]
pub struct Block<'a, T> {
    pub data: &'a [T],
    pub lines: &'a [isize],
    pub depth: &'a [isize],
}

impl<'a, T> Block<'a, T> {
    pub fn select(self, lines: Range<usize>) -> Self {
        Self { lines: &self.lines[lines], ..self }
    }

    /// # Safety
    ///
    /// The `len` elements from `offset` must lie in `data`.
    #[inline(always)]
    pub unsafe fn run(&self, offset: isize, len: usize) -> &'a [T] {
        // SAFETY: the caller's promise.
        unsafe { self.data.get_unchecked(offset as usize..offset as usize + len) }
    }
}

/// Shorter runs are cheaper to copy one element at a time than to transpose as a whole square.
const MIN_TRANSPOSED: usize = 4;

/// Writes element `(i, k)` of `block` to `panel[k * pitch + i]`, and zeros to the rest of each row's
/// last vector. `pitch` must be a whole number of vectors.
///
/// # Safety
///
/// Every element of `block` must lie in its slice.
pub unsafe fn pack<S: Simd, T: Real>(simd: S, block: Block<T>, panel: &mut [f32], pitch: usize) {
    let Block { lines, depth, .. } = block;
    let panel = &mut panel[..depth.len() * pitch];
    simd.vectorize(
        #[inline(always)]
        || {
            if lines.len() == pitch && is_run(lines) {
                for (row, &k) in panel.chunks_exact_mut(pitch).zip(depth) {
                    // SAFETY: these are the block's elements at depth `k`.
                    let from = unsafe { block.run(lines[0] + k, pitch) };
                    for (to, from) in
                        row.chunks_exact_mut(S::LANES).zip(from.chunks_exact(S::LANES))
                    {
                        simd.store(T::load(simd, from), to);
                    }
                }
                return;
            }
            for (strip, lines) in lines.chunks(S::LANES).enumerate() {
                let Some(panel) = panel.get_mut(strip * S::LANES..) else { return };
                // SAFETY: a part of the block lies in its slice too.
                unsafe { pack_strip(simd, Block { lines, ..block }, panel, pitch) };
            }
        },
    );
}

/// [`pack`] for a block at most one vector wide.
#[inline(always)]
unsafe fn pack_strip<S: Simd, T: Real>(simd: S, block: Block<T>, panel: &mut [f32], pitch: usize) {
    let Block { lines, depth, .. } = block;
    if is_run(lines) {
        for (row, &k) in panel.chunks_mut(pitch).zip(depth) {
            // SAFETY: these are the block's elements at depth `k`.
            let from = unsafe { block.run(lines[0] + k, lines.len()) };
            simd.store(T::load(simd, from), &mut row[..S::LANES]);
        }
        return;
    }
    let mut done = 0;
    while let rest @ &[k, ..] = &depth[done..] {
        let panel = &mut panel[done * pitch..];
        if lines.len() == S::LANES && rest.get(..S::LANES).is_some_and(is_run) {
            // SAFETY: the next `LANES` depths are consecutive. Constant sizes unroll the square.
            unsafe { pack_square(simd, block, &lines[..S::LANES], k, S::LANES, panel, pitch) };
            done += S::LANES;
            continue;
        }
        let run = rest.iter().zip(k..).take(S::LANES).take_while(|&(&a, b)| a == b).count();
        if run >= MIN_TRANSPOSED {
            // SAFETY: the next `run` depths are consecutive.
            unsafe { pack_square(simd, block, lines, k, run, panel, pitch) };
        } else {
            for (step, &k) in rest[..run].iter().enumerate() {
                let row = &mut panel[step * pitch..][..S::LANES];
                simd.store(simd.splat(0.0), row);
                for (to, &line) in row.iter_mut().zip(lines) {
                    // SAFETY: this is an element of the block.
                    *to = unsafe { block.run(line + k, 1) }[0].widen();
                }
            }
        }
        done += run;
    }
}

/// Transposes the `run` elements from depth `k` of each of `lines`, which must lie in `block`'s slice.
#[inline(always)]
unsafe fn pack_square<S: Simd, T: Real>(
    simd: S,
    block: Block<T>,
    lines: &[isize],
    k: isize,
    run: usize,
    panel: &mut [f32],
    pitch: usize,
) {
    let mut square = [simd.splat(0.0); MAX_LANES];
    for (i, vector) in square[..S::LANES].iter_mut().enumerate() {
        if let Some(&line) = lines.get(i) {
            // SAFETY: the caller's promise.
            *vector = T::load(simd, unsafe { block.run(line + k, run) });
        }
    }
    for (step, &vector) in simd.transpose(square)[..S::LANES].iter().enumerate() {
        if step < run {
            simd.store(vector, &mut panel[step * pitch..][..S::LANES]);
        }
    }
}
