//! The operations that need only the driver.

use std::sync::Arc;

use smallvec::SmallVec;

use super::Scalar;
use crate::base::number::NumberKind;
use crate::base::shape::{ConvShape, FloatKind};

/// The most dimensions of a broadcast.
pub(crate) const MAX_RANK: usize = 8;

/// The type and length of an operand.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Numbers {
    pub kind: NumberKind,
    pub len: usize,
}

/// No length is zero. Scalars are their bits, zero-extended.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Builtin {
    /// Sets each of the operand's `len` elements to these bytes.
    Fill { len: usize, element: SmallVec<[u8; 16]> },
    /// Sets element `i` of the operand to `base + i`.
    Sequence { to: Numbers, base: u64 },
    /// Adds `value` to each element of the operand.
    Add { to: Numbers, value: u64 },
    /// Stores the least [`key`](crate::base::number::Element::key) of the first operand in the
    /// second, which is a `u64`.
    Extreme { of: Numbers, greatest: bool },
    /// Stores a `u64` in the second operand that changes with any byte of the first.
    Digest { bytes: usize },
    /// Fills the second operand with `f32`s from Philox. The first is a `u64` that counts the blocks
    /// drawn so far, and is advanced.
    Random { key: u64, normal: Option<[Scalar; 2]>, len: usize },
    /// `c = alpha·a + beta·b`, with the operands in the order `a`, `b`, `c`. `a` may be `c` itself.
    Broadcast { kind: FloatKind, shape: Broadcast },
    /// Sums each channel of the first operand into the second. If that is done in several `parts`, the
    /// third is a workspace with an `f32` for each part of each channel.
    BiasGradient { kind: FloatKind, shape: ConvShape, parts: usize },
    /// Copies blocks of the first operand to blocks of the second, or of the first if it is the only one.
    CopyBlocks(BlockCopy),
}

/// No block is written twice, or both read and written.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct BlockCopy {
    pub block_bytes: usize,
    /// The number of each source block, and that of its destination.
    pub pairs: Arc<[[u32; 2]]>,
    /// Whether an operand is in pinned memory.
    pub is_pinned: bool,
}

impl BlockCopy {
    /// The most pairs of a short list, whose kernel has parameters small enough for a chain.
    pub const FEW: usize = 32;
}

impl Builtin {
    /// The bytes of each operand, and whether it is written.
    pub(super) fn extents(&self) -> Vec<(usize, bool)> {
        let bytes = |numbers: Numbers| numbers.len * numbers.kind.size();
        match *self {
            Self::Fill { len, ref element } => vec![(len * element.len(), true)],
            Self::Sequence { to, .. } | Self::Add { to, .. } => vec![(bytes(to), true)],
            Self::Extreme { of, .. } => vec![(bytes(of), false), (8, true)],
            Self::Digest { bytes } => vec![(bytes, false), (8, true)],
            Self::Random { len, .. } => vec![(8, true), (4 * len, true)],
            Self::Broadcast { kind, shape } => {
                let steps = shape.sizes.iter().zip(shape.strides).take(shape.rank);
                let smaller = 1 + steps.map(|(size, stride)| (size - 1) * stride).sum::<usize>();
                [(shape.len, false), (smaller, false), (shape.len, true)]
                    .map(|(len, is_written)| (len * kind.size(), is_written))
                    .into()
            }
            Self::BiasGradient { kind, ref shape, parts } => {
                let channels = shape.out_channels;
                vec![
                    (shape.output_len() * kind.size(), false),
                    (channels * kind.size(), true),
                    (4 * parts * channels, true),
                ]
            }
            // Its operands are sets of blocks.
            Self::CopyBlocks(_) => Vec::new(),
        }
    }
}

/// Laid out as the CUDA kernel's parameter. Dimensions go from fastest to slowest.
#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(C)]
pub(crate) struct Broadcast {
    pub len: usize,
    pub rank: usize,
    pub sizes: [usize; MAX_RANK],
    /// `b`'s step along each dimension: zero where it is broadcast.
    pub strides: [usize; MAX_RANK],
    pub alpha: Scalar,
    pub beta: Scalar,
}
