//! Compiles loops over a warp's lanes for the widest vectors that are worth having.

/// Whether code may be run that was compiled for AVX2, and the extensions that came with it or before.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
pub fn has_avx2() -> bool {
    static HAS: std::sync::LazyLock<bool> = std::sync::LazyLock::new(|| {
        is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("fma")
            && is_x86_feature_detected!("popcnt")
            && is_x86_feature_detected!("bmi1")
    });
    *HAS
}

/// Defines functions that are compiled both with and without AVX2. They are never inlined, since the compiler
/// vectorises a short loop well only while it stands alone.
macro_rules! vector_functions {
    ($($(#[$attribute:meta])* $visibility:vis fn $name:ident($($argument:ident: $type:ty),* $(,)?) $(-> $result:ty)? $body:block)*) => {$(
        $(#[$attribute])*
        #[inline(always)]
        $visibility fn $name($($argument: $type),*) $(-> $result)? {
            #[inline(never)]
            fn plainly($($argument: $type),*) $(-> $result)? $body

            #[cfg(target_arch = "x86_64")]
            if $crate::vectors::has_avx2() {
                #[target_feature(enable = "avx2,fma,popcnt,bmi1")]
                #[inline(never)]
                fn with_avx2($($argument: $type),*) $(-> $result)? $body

                // SAFETY: the processor has these features.
                return unsafe { with_avx2($($argument),*) };
            }
            plainly($($argument),*)
        }
    )*};
}
pub(crate) use vector_functions;
