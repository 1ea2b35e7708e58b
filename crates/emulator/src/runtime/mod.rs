//! The front for CUDA's runtime API, in versions 12 and 13.
//!
//! Each function checks and translates its arguments, and calls the core. What it does is in NVIDIA's
//! documentation, so the comments here say only where we had a choice. Where the two versions give one name
//! different parameters, that of version 12 ends in `_abi12`.

/// Exports functions that return a `cudaError_t`, each also under the names in its `#[also(…)]`.
///
/// The bodies are safe code because pointers have the types of [`abi`], which only a C caller can make.
macro_rules! export {
    ($($(#[also($($alias:ident),*)])? fn $name:ident $parameters:tt -> Result $body:block)*) => {$(
        const _: () = {
            #[allow(clippy::too_many_arguments)]
            fn body $parameters -> Result $body
            export!(@as $name, $name, body $parameters);
            $($(export!(@as $alias, $name, body $parameters);)*)?
        };
    )*};
    (@as $symbol:ident, $name:ident, $body:ident($($parameter:ident: $type:ty),* $(,)?)) => {
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $symbol($($parameter: $type),*) -> i32 {
            let (name, is_per_thread) =
                const { crate::runtime::abi::describe(stringify!($name), stringify!($symbol)) };
            crate::runtime::errors::call(name, is_per_thread, &mut || $body($($parameter),*))
        }
    };
}

mod abi;
mod capture;
mod copies;
mod devices;
pub mod errors;
mod executables;
mod graphs;
mod launches;
mod managed;
mod memory;
mod nodes;
mod pools;
mod properties;
mod registry;
mod streams;
