//! Why a checkpoint was refused.

use super::Architecture;

/// An error from [`ResNetWeights::from_safetensors`](super::ResNetWeights::from_safetensors).
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum WeightsError {
    /// The bytes are in another format, or are a damaged safetensors file.
    #[error("not a safetensors file: {reason}")]
    NotSafetensors {
        /// What the bytes look like instead, or what is wrong with them.
        reason: String,
    },
    /// A tensor that the network needs is absent.
    #[error(
        "tensor `{name}` is missing; expected a ResNet-18 or ResNet-50 with timm's or \
         torchvision's tensor names"
    )]
    MissingTensor {
        /// The tensor's name.
        name: String,
    },
    /// The file holds a tensor that the network would ignore, as a deeper ResNet does.
    #[error(
        "tensor `{name}` is no part of {architecture}; only ResNet-18 and ResNet-50 are supported"
    )]
    UnexpectedTensor {
        /// The tensor's name.
        name: String,
        /// The supported architecture that the file is closest to.
        architecture: Architecture,
    },
    /// A tensor has the wrong shape.
    #[error("tensor `{name}` has shape {found:?}, expected {expected:?}")]
    WrongShape {
        /// The tensor's name.
        name: String,
        /// The shape that the network needs.
        expected: Vec<usize>,
        /// The shape in the file.
        found: Vec<usize>,
    },
    /// A tensor has an unsupported element type.
    #[error("tensor `{name}` has type {found}, expected F32, F16 or BF16")]
    WrongDtype {
        /// The tensor's name.
        name: String,
        /// The type, as the file spells it.
        found: String,
    },
    /// A tensor holds a NaN or an infinity.
    #[error("tensor `{name}` holds a NaN or an infinity")]
    NonFinite {
        /// The tensor's name.
        name: String,
    },
    /// A batch norm's statistics are finite but cannot be applied.
    #[error("batch norm `{name}` has a negative variance or gives weights too large for f32")]
    InvalidBatchNorm {
        /// The prefix of the batch norm's tensors.
        name: String,
    },
}
