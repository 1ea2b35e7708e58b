//! Networks written on the public API of [`anabranch`].

mod resnet;

pub use resnet::{Architecture, Classifier, Precision, ResNet, ResNetWeights, WeightsError};
