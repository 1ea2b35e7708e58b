//! Networks written on the public API of [`anabranch`].

mod cnn;
mod resnet;

pub use cnn::{Batch, Cnn, CnnWeights, Example, Progress, Trainer};
pub use resnet::{Architecture, Classifier, Precision, ResNet, ResNetWeights, WeightsError};
