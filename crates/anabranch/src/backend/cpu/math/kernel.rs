//! The inner loops, which keep their sums in registers.

use super::Real;
use super::pack::Block;
use super::prefetch::{Ahead, INTERVAL};
use super::simd::Simd;

/// The most rows in a tile.
pub const TILE_ROWS: usize = 6;

/// Rows of `pitch` partial sums, where `pitch` is a whole number of vectors.
pub struct Sums<'a> {
    pub values: &'a mut [f32],
    pub pitch: usize,
    /// Whether to add to the values, and not overwrite them.
    pub add: bool,
}

impl Sums<'_> {
    #[inline(always)]
    fn put<S: Simd>(&mut self, simd: S, row: usize, column: usize, vectors: &[S::Vector]) {
        let Self { pitch, add, .. } = *self;
        let to = &mut self.values[row * pitch + column..][..vectors.len() * S::LANES];
        for (to, &vector) in to.chunks_exact_mut(S::LANES).zip(vectors) {
            simd.store(if add { simd.add(vector, simd.load(to)) } else { vector }, to);
        }
    }
}

/// `sums[i][j] = Σ a(i, k) · panel[k][j]`, for at most [`TILE_ROWS`] rows.
///
/// # Safety
///
/// Every element of `a` must lie in its slice.
pub unsafe fn broadcast<S: Simd>(
    simd: S,
    a: &Block<f32>,
    panel: &[f32],
    sums: &mut Sums,
    ahead: &Ahead,
) {
    for column in (0..sums.pitch).step_by(S::TILE_VECTORS * S::LANES) {
        macro_rules! tile_of {
            ($($rows:literal)+) => {
                match (a.lines.len(), ((sums.pitch - column) / S::LANES).min(S::TILE_VECTORS)) {
                    $(
                        ($rows, 1) => tile::<S, $rows, 1>,
                        ($rows, 2) => tile::<S, $rows, 2>,
                        ($rows, 3) => tile::<S, $rows, 3>,
                        ($rows, 4) => tile::<S, $rows, 4>,
                    )+
                    _ => unreachable!("a tile has 1 to 6 rows of 1 to 4 vectors"),
                }
            };
        }
        let tile = tile_of!(1 2 3 4 5 6);
        let ahead = if column == 0 { ahead } else { &Ahead::NONE };
        // SAFETY: the caller's promise.
        unsafe { tile(simd, a, panel, column, sums, ahead) };
    }
}

/// [`broadcast`] for `ROWS` rows and the `VECTORS` vectors from `column`.
unsafe fn tile<S: Simd, const ROWS: usize, const VECTORS: usize>(
    simd: S,
    a: &Block<f32>,
    panel: &[f32],
    column: usize,
    sums: &mut Sums,
    ahead: &Ahead,
) {
    simd.vectorize(
        #[inline(always)]
        || {
            let pitch = sums.pitch;
            assert!(column + VECTORS * S::LANES <= pitch && a.depth.len() * pitch <= panel.len());
            let mut rows = [a.data.as_ptr(); ROWS];
            for (row, &line) in rows.iter_mut().zip(&a.lines[..ROWS]) {
                *row = row.wrapping_offset(line);
            }
            let mut tile = [[simd.splat(0.0); VECTORS]; ROWS];
            let mut at = column;
            for (interval, depth) in a.depth.chunks(INTERVAL).enumerate() {
                ahead.fetch(simd, a.data.as_ptr().wrapping_offset(depth[0]), interval);
                for &k in depth {
                    let mut b = [simd.splat(0.0); VECTORS];
                    for (v, b) in b.iter_mut().enumerate() {
                        let start = at + v * S::LANES;
                        // SAFETY: the assertion puts these columns of each depth's row in the panel.
                        *b = simd.load(unsafe { panel.get_unchecked(start..start + S::LANES) });
                    }
                    for i in 0..ROWS {
                        // SAFETY: this is an element of `a`.
                        let a = simd.splat(unsafe { *rows[i].wrapping_offset(k) });
                        for v in 0..VECTORS {
                            tile[i][v] = simd.mul_add(a, b[v], tile[i][v]);
                        }
                    }
                    at += pitch;
                }
            }
            for (i, row) in tile.iter().enumerate() {
                sums.put(simd, i, column, row);
            }
        },
    );
}

/// `sums[i][j] = Σ a(i, k)[j] · panel[k][j]` for `j < width` and at most [`TILE_ROWS`] rows, where
/// `a(i, k)[j]` lies `j` elements after `a(i, k)`.
///
/// # Safety
///
/// The `width` elements from every element of `a` must lie in its slice.
pub unsafe fn lanewise<S: Simd, T: Real>(
    simd: S,
    a: Block<T>,
    width: usize,
    panel: &[f32],
    sums: &mut Sums,
) {
    // Repeating the last row lets one unrolled loop serve short tiles too.
    let lines: [isize; TILE_ROWS] = std::array::from_fn(|i| a.lines[i.min(a.lines.len() - 1)]);
    simd.vectorize(
        #[inline(always)]
        || {
            for column in (0..width).step_by(S::LANES) {
                let lanes = S::LANES.min(width - column);
                let mut tile = [simd.splat(0.0); TILE_ROWS];
                for (&k, row) in a.depth.iter().zip(panel.chunks_exact(sums.pitch)) {
                    let b = simd.load(&row[column..][..S::LANES]);
                    for (sum, line) in tile.iter_mut().zip(lines) {
                        // SAFETY: `column + lanes` is at most `width`.
                        let a = unsafe { a.run(line + k + column as isize, lanes) };
                        *sum = simd.mul_add(T::load(simd, a), b, *sum);
                    }
                }
                for (i, sum) in tile.into_iter().enumerate().take(a.lines.len()) {
                    sums.put(simd, i, column, &[sum]);
                }
            }
        },
    );
}

/// How many dot products [`dots`] takes at once: enough to hide the latency of a multiply-add.
pub const DOTS: usize = 4;

/// The dot product of `a` with the start of each of `b`.
pub fn dots<S: Simd, T: Real>(simd: S, a: &[T], b: [&[T]; DOTS]) -> [f32; DOTS] {
    let b = b.map(|b| &b[..a.len()]);
    simd.vectorize(
        #[inline(always)]
        || {
            let whole = a.len() - a.len() % S::LANES;
            let mut sums = [simd.splat(0.0); DOTS];
            for k in (0..whole).step_by(S::LANES) {
                let a = T::load(simd, &a[k..k + S::LANES]);
                for (sum, b) in sums.iter_mut().zip(b) {
                    *sum = simd.mul_add(a, T::load(simd, &b[k..k + S::LANES]), *sum);
                }
            }
            let tail = T::load(simd, &a[whole..]);
            let mut totals = [0.0; DOTS];
            for i in 0..DOTS {
                let sum = simd.mul_add(tail, T::load(simd, &b[i][whole..]), sums[i]);
                totals[i] = simd.to_array(sum)[..S::LANES].iter().sum();
            }
            totals
        },
    )
}
