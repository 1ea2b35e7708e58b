//! Networks written on the public API of [`anabranch`].

mod resnet;

pub use resnet::{Architecture, ResNetWeights, WeightsError};
