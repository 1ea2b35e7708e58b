//! What every other layer uses: errors, configuration, synchronisation and plain descriptions.

pub(crate) mod config;
pub(crate) mod cpu_pool;
pub(crate) mod error;
pub(crate) mod exit;
pub(crate) mod fork;
pub(crate) mod fp8;
pub(crate) mod grid;
mod host_pools;
pub(crate) mod memory;
pub(crate) mod memory_report;
pub(crate) mod number;
pub(crate) mod panic;
pub(crate) mod reentry;
pub(crate) mod shape;
pub(crate) mod sync;
pub(crate) mod system;
