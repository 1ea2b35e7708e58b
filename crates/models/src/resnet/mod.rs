//! Residual networks for ImageNet classification.

mod architecture;
mod checkpoint;
mod classifier;
mod error;
mod kernels;
mod network;
mod stem;
mod weights;

pub use architecture::Architecture;
pub use classifier::Classifier;
pub use error::WeightsError;
pub use network::{Precision, ResNet};
pub use weights::ResNetWeights;
