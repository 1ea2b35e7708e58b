//! Residual networks for ImageNet classification.

mod architecture;
mod checkpoint;
mod error;
mod weights;

pub use architecture::Architecture;
pub use error::WeightsError;
pub use weights::ResNetWeights;
