//! The built-in operations on the CPU.

use half::{bf16, f16};
use rayon::prelude::*;

use super::library::with_float;
use super::{GRAIN, math};
use crate::backend::{BlockCopy, Broadcast, Builtin, Scalar};
use crate::base::memory::{slice, slice_mut};
use crate::base::number::{Element, NumberKind};

/// Evaluates `$body` with `$type` standing for the type of a [`NumberKind`].
macro_rules! with_number {
    ($kind:expr, $type:ident => $body:expr) => {
        with_number!($kind, $type, $body, I8 i8, I16 i16, I32 i32, I64 i64, U8 u8, U16 u16, U32 u32,
            U64 u64, F16 f16, Bf16 bf16, F32 f32, F64 f64)
    };
    ($kind:expr, $type:ident, $body:expr, $($variant:ident $real:ty),*) => {
        match $kind {$(
            NumberKind::$variant => {
                type $type = $real;
                $body
            }
        )*}
    };
}

/// Whether the work makes no use of the pool.
pub(super) fn is_small(work: &Builtin) -> bool {
    match work {
        Builtin::Fill { len, element } => len * element.len() <= GRAIN,
        Builtin::CopyBlocks(copy) => copy.pairs.len() * copy.block_bytes <= GRAIN,
        _ => false,
    }
}

/// # Safety
/// The queue contract, and all the work that this must follow has finished.
pub(super) unsafe fn perform(work: &Builtin, at: &[usize]) {
    // SAFETY: each slice is one that the work describes, which the caller vouches for.
    unsafe {
        match *work {
            Builtin::Fill { len, ref element } => {
                fill(slice_mut(at[0], len * element.len()), element);
            }
            Builtin::Sequence { to, base } => with_number!(to.kind, T => {
                let base = T::from_raw(base);
                update(slice_mut(at[0], to.len), |index, _| base.plus_index(index));
            }),
            Builtin::Add { to, value } => with_number!(to.kind, T => {
                let value = T::from_raw(value);
                update(slice_mut(at[0], to.len), |_, old: T| old.plus(value));
            }),
            Builtin::Extreme { of, greatest } => with_number!(of.kind, T => {
                slice_mut(at[1], 1)[0] = least_key(slice::<T>(at[0], of.len), greatest);
            }),
            Builtin::Digest { bytes } => slice_mut(at[1], 1)[0] = digest(slice(at[0], bytes)),
            Builtin::Random { key, normal, len } => {
                random(key, &mut slice_mut(at[0], 1)[0], normal, slice_mut(at[1], len));
            }
            Builtin::Broadcast { kind, ref shape } => with_float!(kind, T => {
                let last: usize = shape.sizes.iter().zip(shape.strides).map(|(n, s)| (n - 1) * s).sum();
                let a = (at[0] != at[2]).then(|| slice::<T>(at[0], shape.len));
                broadcast(shape, a, slice(at[1], last + 1), slice_mut(at[2], shape.len));
            }),
            Builtin::BiasGradient { kind, ref shape, .. } => with_float!(kind, T => {
                let dy = slice::<T>(at[0], shape.output_len());
                math::conv2d_backward_bias(shape, dy, slice_mut(at[1], shape.out_channels));
            }),
            Builtin::CopyBlocks(BlockCopy { block_bytes, ref pairs, .. }) => {
                let blocks = |&[from, to]: &[u32; 2]| {
                    let from = slice::<u8>(at[0] + from as usize * block_bytes, block_bytes);
                    (from, slice_mut(at[at.len() - 1] + to as usize * block_bytes, block_bytes))
                };
                let copy = |(from, to): (&[u8], &mut [u8])| to.copy_from_slice(from);
                if is_small(work) {
                    return pairs.iter().map(blocks).for_each(copy);
                }
                let all = pairs.par_iter().with_min_len(GRAIN.div_ceil(block_bytes)).map(blocks);
                all.flat_map(|(from, to)| from.par_chunks(GRAIN).zip(to.par_chunks_mut(GRAIN)))
                    .for_each(copy);
            }
        }
    }
}

fn fill(to: &mut [u8], element: &[u8]) {
    let by_doubling = |piece: &mut [u8]| {
        piece[..element.len()].copy_from_slice(element);
        let mut done = element.len();
        while done < piece.len() {
            let step = done.min(piece.len() - done);
            piece.copy_within(..step, done);
            done += step;
        }
    };
    if to.len() <= GRAIN {
        by_doubling(to);
    } else {
        to.par_chunks_mut(GRAIN.next_multiple_of(element.len())).for_each(by_doubling);
    }
}

fn update<T: Element>(to: &mut [T], new: impl Fn(usize, T) -> T + Sync) {
    let piece_len = GRAIN / size_of::<T>();
    to.par_chunks_mut(piece_len).enumerate().for_each(|(piece, values)| {
        for (offset, value) in values.iter_mut().enumerate() {
            *value = new(piece * piece_len + offset, *value);
        }
    });
}

fn least_key<T: Element>(values: &[T], greatest: bool) -> u64 {
    let least =
        |piece: &[T]| piece.iter().fold(u64::MAX, |least, value| least.min(value.key(greatest)));
    values.par_chunks(GRAIN / size_of::<T>()).map(least).reduce(|| u64::MAX, u64::min)
}

/// The sum of a one-to-one function of each byte and its place.
fn digest(bytes: &[u8]) -> u64 {
    let term = |(index, &byte): (usize, &u8)| {
        let x = ((index as u64) << 8 | u64::from(byte)).wrapping_mul(0x9E37_79B9_7F4A_7C15);
        (x ^ x >> 32).wrapping_mul(0xD6E8_FEB8_6659_FD93)
    };
    bytes.par_iter().with_min_len(GRAIN).enumerate().map(term).reduce(|| 0, u64::wrapping_add)
}

fn broadcast<T: Element + Narrow>(shape: &Broadcast, a: Option<&[T]>, b: &[T], c: &mut [T]) {
    update(c, |index, old| {
        let (mut rest, mut at) = (index, 0);
        for (size, stride) in shape.sizes.iter().zip(shape.strides).take(shape.rank) {
            at += rest % size * stride;
            rest /= size;
        }
        let a = a.map_or(old, |a| a[index]);
        T::narrow(shape.alpha.0 * a.widen() as f32 + shape.beta.0 * b[at].widen() as f32)
    });
}

trait Narrow {
    fn narrow(value: f32) -> Self;
}

impl Narrow for f32 {
    fn narrow(value: f32) -> Self {
        value
    }
}

impl Narrow for f16 {
    fn narrow(value: f32) -> Self {
        Self::from_f32(value)
    }
}

impl Narrow for bf16 {
    fn narrow(value: f32) -> Self {
        Self::from_f32(value)
    }
}

fn random(key: u64, counter: &mut u64, normal: Option<[Scalar; 2]>, to: &mut [f32]) {
    let first = *counter;
    *counter = first.wrapping_add(to.len().div_ceil(4) as u64);
    to.par_chunks_mut(4).with_min_len(GRAIN / 16).enumerate().for_each(|(block, values)| {
        let block = first.wrapping_add(block as u64);
        let words = philox([block as u32, (block >> 32) as u32, 0, 0], key);
        let mut drawn = words.map(|word| ((word >> 8) + 1) as f32 / (1 << 24) as f32);
        if let Some([Scalar(mean), Scalar(deviation)]) = normal {
            for pair in drawn.chunks_exact_mut(2) {
                let radius = deviation * (-2.0 * pair[0].ln()).sqrt();
                let (sin, cos) = (std::f32::consts::TAU * pair[1]).sin_cos();
                pair.copy_from_slice(&[mean + radius * cos, mean + radius * sin]);
            }
        }
        values.copy_from_slice(&drawn[..values.len()]);
    });
}

/// Philox4x32-10, from Salmon et al., "Parallel random numbers: as easy as 1, 2, 3" (2011).
fn philox(mut x: [u32; 4], key: u64) -> [u32; 4] {
    let mut key = [key as u32, (key >> 32) as u32];
    for _ in 0..10 {
        let (p, q) = (u64::from(x[0]) * 0xD251_1F53, u64::from(x[2]) * 0xCD9E_8D57);
        x = [
            (q >> 32) as u32 ^ x[1] ^ key[0],
            q as u32,
            (p >> 32) as u32 ^ x[3] ^ key[1],
            p as u32,
        ];
        key = [key[0].wrapping_add(0x9E37_79B9), key[1].wrapping_add(0xBB67_AE85)];
    }
    x
}

#[cfg(test)]
mod tests {
    use super::philox;

    #[test]
    fn philox_gives_its_published_answers() {
        assert_eq!(philox([0; 4], 0), [0x6627_e8d5, 0xe169_c58d, 0xbc57_ac4c, 0x9b00_dbd8]);
        let pi = [0x243f_6a88, 0x85a3_08d3, 0x1319_8a2e, 0x0370_7344];
        let answer = [0xd16c_fe09, 0x94fd_cceb, 0x5001_e420, 0x2412_6ea1];
        assert_eq!(philox(pi, 0x299f_31d0_a409_3822), answer);
    }
}
