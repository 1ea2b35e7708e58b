//! Language models of the Llama architecture, as Hugging Face stores them.
//!
//! [`network`] is the forward pass, and [`engine`] the loop around it. Start with those.

mod cache;
mod checkpoint;
mod config;
mod engine;
mod error;
mod generation;
mod kernels;
mod network;
mod sampler;
mod scheduler;
mod settings;
#[cfg(test)]
mod tests;

pub use config::LlamaConfig;
pub use engine::{Engine, EngineOptions};
pub use error::LlamaError;
pub use generation::{GenerateOptions, Generation, NewToken};
pub use kernels::LlamaFloat;
pub use network::Llama;
pub use settings::read_settings;

type Result<T, E = LlamaError> = std::result::Result<T, E>;
