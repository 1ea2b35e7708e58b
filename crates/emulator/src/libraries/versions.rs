//! The versions that the libraries claim: the first of CUDA 12 for a program that was built with it, and else of 13.

use super::blas::{INTERNAL_ERROR, INVALID_VALUE};
use super::boundary::Pointer;
use super::rand;

/// cuRAND's status for a bad argument.
const OUT_OF_RANGE: u32 = 104;

/// Writes the major version, the minor one or the patch level.
fn property(major: i32, which: u32, to: Pointer) -> Option<()> {
    to.set(0, *[major, 0, 0].get(which as usize)?)
}

macro_rules! versions {
    ($major:literal $version:literal $property:literal $lt_property:literal $lt_version:literal) => {
        exports! { INTERNAL_ERROR;
            $version (_handle: usize, to: Pointer) { to.set(0, $major * 10_000i32).ok_or(INVALID_VALUE) }
            $property (which: u32, to: Pointer) { property($major, which, to).ok_or(INVALID_VALUE) }
            $lt_property (which: u32, to: Pointer) { property($major, which, to).ok_or(INVALID_VALUE) }
        }
        const _: () = {
            #[unsafe(export_name = $lt_version)]
            extern "C" fn export() -> usize {
                $major * 10_000
            }
        };
    };
}

versions!(13 "cublasGetVersion_v2" "cublasGetProperty" "cublasLtGetProperty" "cublasLtGetVersion");
versions!(12 "cublasGetVersion_v2_abi12" "cublasGetProperty_abi12" "cublasLtGetProperty_abi12" "cublasLtGetVersion_abi12");

exports! { rand::INTERNAL_ERROR;
    "curandGetVersion" (to: Pointer) { to.set(0, 10_000i32).ok_or(OUT_OF_RANGE) }
    "curandGetProperty" (which: u32, to: Pointer) { property(10, which, to).ok_or(OUT_OF_RANGE) }
}
