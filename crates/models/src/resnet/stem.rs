//! The layout of the first convolution's input.
//!
//! Tensor cores make poor use of three channels and a stride of 2. So on a GPU each 2×2 square of
//! pixels becomes one cell of 16 channels, and the 7×7 filter becomes the 4×4 one with a stride of 1
//! that gives the same sums.

use super::weights::ConvWeights;

/// The side of an image in pixels.
pub(super) const SIDE: usize = 224;
/// The side of a folded image in cells, with two cells of padding before it and one after.
pub(super) const FOLDED_SIDE: usize = SIDE / 2 + 3;
/// A cell holds its four pixels' RGB values, row by row, then four zeros.
pub(super) const FOLDED_CHANNELS: usize = 16;

/// The same convolution, for folded images.
pub(super) fn fold(stem: &ConvWeights) -> ConvWeights {
    let mut filter = vec![0.0; stem.out_channels * 4 * 4 * FOLDED_CHANNELS];
    for (index, &weight) in stem.filter.iter().enumerate() {
        // The padding grows from 3 pixels to 4, which moves each tap on by one.
        let (output, row, column, colour) =
            (index / 147, index / 21 % 7 + 1, index / 3 % 7 + 1, index % 3);
        let cell = (output * 4 + row / 2) * 4 + column / 2;
        filter[cell * FOLDED_CHANNELS + (row % 2 * 2 + column % 2) * 3 + colour] = weight;
    }
    ConvWeights {
        in_channels: FOLDED_CHANNELS,
        size: 4,
        stride: 1,
        padding: 0,
        filter,
        ..stem.clone()
    }
}
