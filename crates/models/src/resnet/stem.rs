//! The layout of the first convolution's input.
//!
//! Tensor cores make poor use of three channels and a stride of 2. So on a GPU each 2×2 square of
//! pixels becomes one cell of 16 values, and neighbouring cells count as one pixel with more channels.
//! A filter with a stride of 1 then gives the same sums, for as many neighbouring outputs at once.

use super::weights::ConvWeights;

/// The side of an image in pixels.
pub(super) const SIDE: usize = 224;
/// The rows and columns of cells in a folded image. Two of each are padding before the image, and
/// the rest padding after it.
pub(super) const FOLDED: [usize; 2] = [SIDE / 2 + 3, SIDE / 2 + 4];
/// A cell holds its four pixels' RGB values, row by row, then four zeros.
pub(super) const CELL: usize = 16;
/// The cells that count as one pixel.
const JOINED: usize = 2;

/// The same convolution for folded images: `[outputs, channels, rows, columns]`, filter and bias.
pub(super) fn fold(stem: &ConvWeights) -> ([usize; 4], Vec<f32>, Vec<f32>) {
    let columns = 4 + JOINED;
    let mut filter = vec![0.0; JOINED * stem.out_channels * 4 * columns * CELL];
    for neighbour in 0..JOINED {
        for (index, &weight) in stem.filter.iter().enumerate() {
            // The padding grows from 3 pixels to 4, which moves each tap on by one.
            let (row, column, colour) = (index / 21 % 7 + 1, index / 3 % 7 + 1, index % 3);
            let output = neighbour * stem.out_channels + index / 147;
            let cell = (output * 4 + row / 2) * columns + neighbour + column / 2;
            filter[cell * CELL + (row % 2 * 2 + column % 2) * 3 + colour] = weight;
        }
    }
    let shape = [JOINED * stem.out_channels, JOINED * CELL, 4, columns / JOINED];
    (shape, filter, stem.bias.repeat(JOINED))
}
