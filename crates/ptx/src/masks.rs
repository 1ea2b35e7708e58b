//! Sets of the lanes of a few warps.

use std::array::from_fn;
use std::ops::{BitAnd, BitOr, Not};

use crate::registers::lanes_of;

/// So many warps at most run each step together, which shares the cost of decoding it.
pub const GANG: usize = 8;

/// For each warp of a gang, a bit for each lane.
#[derive(Clone, Copy, Default)]
pub struct Masks(pub [u32; GANG]);

impl Masks {
    /// Some lanes of one warp.
    pub fn of(warp: usize, lanes: u32) -> Self {
        Self(from_fn(|at| if at == warp { lanes } else { 0 }))
    }

    /// All the lanes of the warps that have a bit.
    #[inline(always)]
    pub fn of_warps(warps: u32) -> Self {
        static HALVES: [[u32; 4]; 16] = {
            let (mut halves, mut at) = ([[0; 4]; 16], 0);
            while at < 64 {
                halves[at / 4][at % 4] = ((at as u32 / 4) >> (at % 4) & 1).wrapping_neg();
                at += 1;
            }
            halves
        };
        Self(bytemuck::cast([HALVES[warps as usize % 16], HALVES[warps as usize / 16 % 16]]))
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.warps() == 0
    }

    #[inline(always)]
    pub fn count(&self) -> u32 {
        bytemuck::cast::<_, [u64; GANG / 2]>(self.0).iter().map(|pair| pair.count_ones()).sum()
    }

    /// A bit for each warp that has any lanes.
    #[inline(always)]
    pub fn warps(&self) -> u32 {
        // The compiler takes ten times as many instructions for the plain form, which each step needs.
        #[cfg(target_arch = "x86_64")]
        {
            use std::arch::x86_64::*;
            // SAFETY: every x86-64 processor has SSE2.
            let empty = |half| unsafe {
                _mm_movemask_ps(_mm_castsi128_ps(_mm_cmpeq_epi32(half, _mm_setzero_si128())))
            };
            let [low, high]: [__m128i; 2] = bytemuck::cast(self.0);
            (empty(low) | empty(high) << 4) as u32 ^ 255
        }
        #[cfg(not(target_arch = "x86_64"))]
        (0..GANG).fold(0, |all, warp| all | u32::from(self.0[warp] != 0) << warp)
    }

    /// Each of those warps, with its lanes.
    #[inline(always)]
    pub fn iter(&self) -> impl Iterator<Item = (usize, u32)> {
        lanes_of(self.warps()).map(|warp| (warp % GANG, self.0[warp % GANG]))
    }
}

impl BitAnd for Masks {
    type Output = Self;

    #[inline(always)]
    fn bitand(self, other: Self) -> Self {
        Self(from_fn(|warp| self.0[warp] & other.0[warp]))
    }
}

impl BitOr for Masks {
    type Output = Self;

    #[inline(always)]
    fn bitor(self, other: Self) -> Self {
        Self(from_fn(|warp| self.0[warp] | other.0[warp]))
    }
}

impl Not for Masks {
    type Output = Self;

    #[inline(always)]
    fn not(self) -> Self {
        Self(from_fn(|warp| !self.0[warp]))
    }
}
