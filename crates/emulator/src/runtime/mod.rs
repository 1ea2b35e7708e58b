//! The front for CUDA's runtime API, in versions 12 and 13.
//!
//! Each function checks and translates its arguments, and calls the core. What it does is in NVIDIA's
//! documentation, so the comments here say only where we had a choice. Where the two versions give one name
//! different parameters, that of version 12 ends in `_abi12`.

/// Exports functions that return a `cudaError_t`, each also under the names in its `#[also(…)]`.
///
/// The bodies are safe code because pointers have the types of [`abi`], which only a C caller can make. Each is
/// also a function of Rust, by which the driver shares it. The `errors::call` of the front surrounds it.
macro_rules! export {
    ($($(#[also($($alias:ident),*)])? fn $name:ident $parameters:tt -> Result $body:block)*) => {$(
        #[allow(clippy::too_many_arguments, non_snake_case, private_interfaces)]
        pub fn $name $parameters -> Result $body
        export!(@as $name, $name $parameters);
        $($(export!(@as $alias, $name $parameters);)*)?
    )*};
    (@as $symbol:ident, $name:ident($($parameter:ident: $type:ty),* $(,)?)) => {
        const _: () = {
            #[unsafe(export_name = stringify!($symbol))]
            unsafe extern "C" fn export($($parameter: $type),*) -> i32 {
                let (name, is_per_thread) =
                    const { crate::runtime::abi::describe(stringify!($name), stringify!($symbol)) };
                super::errors::call(name, is_per_thread, &mut || $name($($parameter),*))
            }
        };
    };
}

pub mod abi;
pub mod capture;
pub mod copies;
pub mod devices;
pub mod errors;
pub mod executables;
pub mod graphs;
pub mod launches;
pub mod managed;
pub mod memory;
pub mod nodes;
pub mod pools;
pub mod properties;
pub mod registry;
pub mod streams;
