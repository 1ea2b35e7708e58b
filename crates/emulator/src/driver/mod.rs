//! The front for CUDA's driver API, in versions 12 and 13.
//!
//! Many of its functions differ from the runtime's only in name, and share their bodies. What those do is in
//! NVIDIA's documentation, so the comments here say only where we had a choice. A revision of a function that we
//! lack, such as one with 32-bit addresses, links and says that it is not supported.

/// Exports functions whose bodies are those of others. A name may be followed by more, each after a `|`.
macro_rules! share {
    ($($name:ident $(| $alias:ident)* ($($parameter:ident: $type:ty),*) = $body:path;)*) => {export!($(
        #[also($($alias),*)]
        fn $name($($parameter: $type),*) -> Result {
            $body($($parameter),*)
        }
    )*);};
}

pub mod code;
mod contexts;
mod copies;
mod devices;
mod entries;
mod errors;
mod graphs;
mod green;
mod images;
mod launches;
mod mappings;
mod memory;
mod nodes;
mod streams;
mod words;
