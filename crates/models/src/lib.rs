//! Networks written on the public API of [`anabranch`].

mod cnn;
mod llama;
mod resnet;

pub use cnn::{Batch, Cnn, CnnWeights, Example, Progress, Trainer};
pub use llama::{
    Engine, EngineOptions, GenerateOptions, Generation, Llama, LlamaConfig, LlamaError, LlamaFloat,
    NewToken, read_settings,
};
pub use resnet::{Architecture, Classifier, Precision, ResNet, ResNetWeights, WeightsError};
