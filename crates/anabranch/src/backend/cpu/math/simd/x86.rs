//! AVX-512, and AVX2 with FMA.

use std::arch::x86_64::*;

use half::f16;

use super::Simd;

/// Defines an instruction set's proof type and the methods that differ only in their names.
macro_rules! instruction_set {
    (
        $name:ident, $vector:ty, [$($feature:tt),+],
        splat: $splat:ident, load: $load:ident, store: $store:ident,
        widen: $widen:ident, narrow: $narrow:ident,
        lanewise: [$($method:ident($($argument:ident),+): $intrinsic:ident),+],
        { $($rest:item)+ }
    ) => {
        #[derive(Clone, Copy, Debug)]
        pub struct $name(());

        impl $name {
            pub fn detect() -> Option<Self> {
                ($(is_x86_feature_detected!($feature))&&+).then_some(Self(()))
            }
        }

        impl Simd for $name {
            type Vector = $vector;
            const LANES: usize = size_of::<$vector>() / size_of::<f32>();

            #[inline(always)]
            fn vectorize<R>(self, f: impl FnOnce() -> R) -> R {
                $(#[target_feature(enable = $feature)])+
                fn enabled<R>(f: impl FnOnce() -> R) -> R {
                    f()
                }
                // SAFETY: `self` exists only if these features were detected.
                unsafe { enabled(f) }
            }

            #[inline(always)]
            fn splat(self, value: f32) -> $vector {
                // SAFETY: `self` proves that the instruction exists.
                unsafe { $splat(value) }
            }

            $(
                #[inline(always)]
                fn $method(self, $($argument: $vector),+) -> $vector {
                    // SAFETY: `self` proves that the instruction exists.
                    unsafe { $intrinsic($($argument),+) }
                }
            )+

            #[inline(always)]
            fn load(self, from: &[f32]) -> $vector {
                if from.len() < Self::LANES {
                    return self.load_short(from);
                }
                // SAFETY: `self` proves that the instruction exists, and `from` is long enough.
                unsafe { $load(from.as_ptr()) }
            }

            #[inline(always)]
            fn store(self, vector: $vector, to: &mut [f32]) {
                if to.len() < Self::LANES {
                    return self.store_short(vector, to);
                }
                // SAFETY: `self` proves that the instruction exists, and `to` is long enough.
                unsafe { $store(to.as_mut_ptr(), vector) }
            }

            #[inline(always)]
            fn load_f16(self, from: &[f16]) -> $vector {
                let halves = bytemuck::pod_read_unaligned(bytemuck::cast_slice(&from[..Self::LANES]));
                // SAFETY: `self` proves that the instruction exists.
                unsafe { $widen(halves) }
            }

            #[inline(always)]
            fn store_f16(self, vector: $vector, to: &mut [f16]) {
                // SAFETY: `self` proves that the instruction exists.
                let halves = unsafe { $narrow::<_MM_FROUND_TO_NEAREST_INT>(vector) };
                to[..Self::LANES].copy_from_slice(bytemuck::cast_slice(&[halves]));
            }

            #[inline(always)]
            fn prefetch<T>(self, address: *const T) {
                // SAFETY: every x86-64 processor has the instruction, and it never faults.
                unsafe { _mm_prefetch::<_MM_HINT_T1>(address.cast()) }
            }

            $($rest)+
        }
    };
}

instruction_set! {
    Avx512, __m512, ["avx512f"],
    splat: _mm512_set1_ps, load: _mm512_loadu_ps, store: _mm512_storeu_ps,
    widen: _mm512_cvtph_ps, narrow: _mm512_cvtps_ph,
    lanewise: [
        add(a, b): _mm512_add_ps, mul(a, b): _mm512_mul_ps, max(a, b): _mm512_max_ps,
        mul_add(a, b, c): _mm512_fmadd_ps
    ],
    {
        const TILE_VECTORS: usize = 4;

        #[inline(always)]
        fn interleave(self, a: __m512, b: __m512) -> [__m512; 2] {
            // SAFETY: `self` proves that the instructions exist.
            unsafe {
                let low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
                let high = _mm512_add_epi32(low, _mm512_set1_epi32(8));
                [_mm512_permutex2var_ps(a, low, b), _mm512_permutex2var_ps(a, high, b)]
            }
        }
    }
}

impl Avx512 {
    #[inline(always)]
    fn mask(len: usize) -> __mmask16 {
        ((1u32 << len.min(Self::LANES)) - 1) as __mmask16
    }

    #[inline(always)]
    fn load_short(self, from: &[f32]) -> __m512 {
        // SAFETY: `self` proves that the instruction exists, and the mask keeps it inside `from`.
        unsafe { _mm512_maskz_loadu_ps(Self::mask(from.len()), from.as_ptr()) }
    }

    #[inline(always)]
    fn store_short(self, vector: __m512, to: &mut [f32]) {
        // SAFETY: `self` proves that the instruction exists, and the mask keeps it inside `to`.
        unsafe { _mm512_mask_storeu_ps(to.as_mut_ptr(), Self::mask(to.len()), vector) }
    }
}

instruction_set! {
    Avx2, __m256, ["avx2", "fma", "f16c"],
    splat: _mm256_set1_ps, load: _mm256_loadu_ps, store: _mm256_storeu_ps,
    widen: _mm256_cvtph_ps, narrow: _mm256_cvtps_ph,
    lanewise: [
        add(a, b): _mm256_add_ps, mul(a, b): _mm256_mul_ps, max(a, b): _mm256_max_ps,
        mul_add(a, b, c): _mm256_fmadd_ps
    ],
    {
        const TILE_VECTORS: usize = 2;

        #[inline(always)]
        fn interleave(self, a: __m256, b: __m256) -> [__m256; 2] {
            // SAFETY: `self` proves that the instructions exist.
            unsafe {
                let (low, high) = (_mm256_unpacklo_ps(a, b), _mm256_unpackhi_ps(a, b));
                [_mm256_permute2f128_ps::<0x20>(low, high), _mm256_permute2f128_ps::<0x31>(low, high)]
            }
        }
    }
}

impl Avx2 {
    #[inline(always)]
    fn mask(self, len: usize) -> __m256i {
        let len = len.min(Self::LANES) as i32;
        // SAFETY: `self` proves that the instructions exist.
        unsafe {
            _mm256_cmpgt_epi32(_mm256_set1_epi32(len), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7))
        }
    }

    #[inline(always)]
    fn load_short(self, from: &[f32]) -> __m256 {
        // SAFETY: `self` proves that the instruction exists, and the mask keeps it inside `from`.
        unsafe { _mm256_maskload_ps(from.as_ptr(), self.mask(from.len())) }
    }

    #[inline(always)]
    fn store_short(self, vector: __m256, to: &mut [f32]) {
        // SAFETY: `self` proves that the instruction exists, and the mask keeps it inside `to`.
        unsafe { _mm256_maskstore_ps(to.as_mut_ptr(), self.mask(to.len()), vector) }
    }
}
