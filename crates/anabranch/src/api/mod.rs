//! The public interface.

pub(crate) mod array;
pub(crate) mod collective;
pub mod current;
pub(crate) mod device;
pub mod dlpack;
mod entry;
pub(crate) mod foreign;
pub mod formats;
pub(crate) mod graph;
#[cfg(all(test, shuttle))]
mod interleavings;
pub(crate) mod kernel;
pub(crate) mod ops;
pub(crate) mod profile;
pub(crate) mod stream;
