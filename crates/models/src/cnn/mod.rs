//! A small convolutional network for 28×28 grey images, and its training.

mod batch;
mod kernels;
mod network;
#[cfg(test)]
mod tests;
mod trainer;
mod weights;

pub use batch::{Batch, Example};
pub use network::Cnn;
pub use trainer::{Progress, Trainer};
pub use weights::CnnWeights;

// kernels/kernels.cu repeats these sizes.

/// The width and height of an image. Each of the two poolings halves it.
const SIDE: usize = 28;
const PIXELS: usize = SIDE * SIDE;
/// The channels of the first convolution, which with its ReLU and pooling is the *stem*.
const NARROW: usize = 32;
const STEM_SIDE: usize = SIDE / 2;
const STEM_LEN: usize = STEM_SIDE * STEM_SIDE * NARROW;
/// The channels of the second convolution.
const WIDE: usize = 64;
const WIDE_LEN: usize = STEM_SIDE * STEM_SIDE * WIDE;
/// The inputs of the first dense layer. All that follows its product is the *head*.
const FEATURES: usize = WIDE_LEN / 4;
const HIDDEN: usize = 128;
const CLASSES: usize = 10;
