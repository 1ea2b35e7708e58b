//! cuBLAS for real numbers. Each routine also has its form with 64-bit sizes, whose name ends in `_64`.

/// Exports one body under several names. Each name has a value, mostly the element type, that the body gets beside
/// the [`Call`](call::Call). A parameter of type `Int` has 32 or 64 bits in C, and is an `i64` in the body.
macro_rules! routines {
    ($([$($name:literal $value:expr),+] |$call:ident, $given:tt: $type:ty| $parameters:tt $body:block)*) => {$(
        const _: () = {
            routines!(@body $call $given $type, $parameters $body);
            $(routines!(@export $name "" i32 $value, $parameters);
              routines!(@export $name "_64" i64 $value, $parameters);)+
        };
    )*};
    (@body $call:ident $given:tt $given_type:ty, ($($parameter:ident: $type:ty),* $(,)?) $body:block) => {
        type Int = i64;
        #[allow(clippy::too_many_arguments)]
        fn body($call: &mut Call, $given: $given_type, $($parameter: $type),*) -> Status $body
    };
    (@export $name:literal $suffix:literal $int:ident $value:expr, ($($parameter:ident: $type:ty),* $(,)?)) => {
        const _: () = {
            type Int = $int;
            const NAME: &str = concat!("cublas", $name, $suffix);
            #[unsafe(export_name = concat!("cublas", $name, $suffix))]
            extern "C" fn export(handle: usize, $($parameter: $type),*) -> u32 {
                #[allow(clippy::useless_conversion)]
                $crate::libraries::boundary::enter(NAME, $crate::libraries::blas::INTERNAL_ERROR, || {
                    body(&mut Call::new(handle, size_of::<Int>())?, $value, $($parameter.into()),*)
                })
            }
        };
    };
}

mod call;
mod general;
mod handle;
mod products;
mod symmetric;
mod transfers;
mod triangular;
mod vectors;

pub use call::{count, element, is_transposed, refused, valid};
pub use handle::settings;
pub use products::scale_type;

pub const NOT_INITIALIZED: u32 = 1;
pub const ALLOC_FAILED: u32 = 3;
pub const INVALID_VALUE: u32 = 7;
pub const MAPPING_ERROR: u32 = 11;
pub const EXECUTION_FAILED: u32 = 13;
pub const INTERNAL_ERROR: u32 = 14;
pub const NOT_SUPPORTED: u32 = 15;

super::boundary::status_names! {
    "cublasGetStatusName", "cublasGetStatusString", "cublasLtGetStatusName", "cublasLtGetStatusString":
    "CUBLAS_STATUS_" [
        0 SUCCESS, 1 NOT_INITIALIZED, 3 ALLOC_FAILED, 7 INVALID_VALUE, 8 ARCH_MISMATCH, 11 MAPPING_ERROR,
        13 EXECUTION_FAILED, 14 INTERNAL_ERROR, 15 NOT_SUPPORTED, 16 LICENSE_ERROR,
    ]
}
