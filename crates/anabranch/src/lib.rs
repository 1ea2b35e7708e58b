//! A device runtime for deep-learning software.

mod backend;
mod config;
mod error;
pub mod formats;
mod shape;

pub use config::{Config, DeviceSelector, MemoryLimit, StreamMerge};
pub use error::{Error, ErrorKind, Result};
pub use shape::Layout;
