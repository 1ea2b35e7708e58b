//! The layers that are not convolutions or matrix products.

use anabranch::{
    Array, AsView, AsViewMut, Device, Float, Grid, In, Kernel, KernelBuilder, Out, Result,
    Signature, Stream, f16,
};
use rayon::prelude::*;

use super::stem::{CELL, FOLDED, SIDE};

const MEAN: [f32; 3] = [0.485, 0.456, 0.406];
const DEVIATION: [f32; 3] = [0.229, 0.224, 0.225];
/// The side and channels of the first convolution's output.
const STEM: (usize, usize) = (112, 64);
/// The pixels in the last block's output.
const LAST_PIXELS: usize = 49;

/// A type that the network can compute in.
pub(super) trait Value: Float {
    const CUDA_OPTION: &str;

    fn narrow(value: f32) -> Self;
    fn wide(self) -> f32;
}

impl Value for f32 {
    const CUDA_OPTION: &str = "-DSINGLE";

    fn narrow(value: f32) -> Self {
        value
    }

    fn wide(self) -> f32 {
        self
    }
}

impl Value for f16 {
    const CUDA_OPTION: &str = "-DHALF";

    fn narrow(value: f32) -> Self {
        Self::from_f32(value)
    }

    fn wide(self) -> f32 {
        self.to_f32()
    }
}

pub(super) struct Kernels<T: Value> {
    folded: bool,
    normalise: Kernel<(In<u8>, Out<T>, usize)>,
    max_pool: Kernel<(In<T>, Out<T>, usize)>,
    mean_pool: Kernel<(In<T>, Out<T>, usize, usize)>,
    to_f32: Kernel<(In<T>, Out<f32>, usize)>,
}

impl<T: Value> Kernels<T> {
    /// A GPU can only make `folded` images.
    pub fn load(device: &Device, folded: bool) -> Result<Self> {
        let normalise = if folded {
            Self::named::<(In<u8>, Out<T>, usize)>(device, "fold_pixels")
                .cpu(|(pixels, cells, _)| fold_pixels(pixels, cells))
        } else {
            device
                .kernel::<(In<u8>, Out<T>, usize)>("normalise")
                .cpu(|(pixels, y, _)| normalise(pixels, y))
        };
        Ok(Self {
            folded,
            normalise: normalise.load()?,
            max_pool: Self::named::<(In<T>, Out<T>, usize)>(device, "max_pool")
                .cpu(|(x, y, _)| max_pool(x, y))
                .load()?,
            mean_pool: Self::named::<(In<T>, Out<T>, usize, usize)>(device, "mean_pool")
                .cpu(|(x, y, channels, _)| mean_pool(x, y, channels))
                .load()?,
            to_f32: Self::named::<(In<T>, Out<f32>, usize)>(device, "to_f32")
                .cpu(|(x, y, _)| y.iter_mut().zip(x).for_each(|(y, x)| *y = x.wide()))
                .load()?,
        })
    }

    fn named<'a, S: Signature>(device: &'a Device, name: &'a str) -> KernelBuilder<'a, S> {
        device.kernel(name).cuda(include_str!("kernels.cu")).option(T::CUDA_OPTION)
    }

    /// The first convolution's input for the whole images in `pixels`.
    pub fn normalise(&self, stream: &Stream, pixels: &impl AsView<u8>) -> Result<Array<T>> {
        let ([rows, columns], channels) = if self.folded { (FOLDED, CELL) } else { ([SIDE; 2], 3) };
        let count = pixels.as_view().len() / (SIDE * SIDE * 3) * rows * columns;
        let mut y = stream.alloc(count * channels)?;
        // SAFETY: each thread writes one of `count` cells, from the pixels of a whole image.
        unsafe { stream.launch(&self.normalise, Grid::for_len(count), (pixels, &mut y, count))? };
        Ok(y)
    }

    pub fn max_pool(&self, stream: &Stream, x: &Array<T>) -> Result<Array<T>> {
        let image = STEM.0 * STEM.0 * STEM.1;
        let mut y = stream.alloc(x.len() / image * image / 4)?;
        let count = y.len() * size_of::<T>() / 16;
        // SAFETY: whole arrays are aligned for packets, and `x` has an image for each one of `y`.
        unsafe { stream.launch(&self.max_pool, Grid::for_len(count), (x, &mut y, count))? };
        Ok(y)
    }

    pub fn mean_pool(&self, stream: &Stream, x: &Array<T>, channels: usize) -> Result<Array<T>> {
        let count = x.len() / (LAST_PIXELS * channels) * channels;
        let mut y = stream.alloc(count)?;
        // SAFETY: `x` has 49 pixels for each image of `y`.
        unsafe {
            stream.launch(&self.mean_pool, Grid::linear(count, 64), (x, &mut y, channels, count))?
        };
        Ok(y)
    }

    pub fn to_f32(&self, stream: &Stream, x: &Array<T>, y: &mut impl AsViewMut<f32>) -> Result<()> {
        let count = x.len().min(y.as_view().len());
        // SAFETY: both arrays have `count` elements.
        unsafe { stream.launch(&self.to_f32, Grid::for_len(count), (x, y, count)) }
    }
}

fn normalised<T: Value>(byte: u8, colour: usize) -> T {
    T::narrow((f32::from(byte) * (1.0 / 255.0) - MEAN[colour]) * (1.0 / DEVIATION[colour]))
}

fn normalise<T: Value>(pixels: &[u8], y: &mut [T]) {
    y.par_chunks_mut(SIDE * 3).zip(pixels.par_chunks(SIDE * 3)).with_min_len(32).for_each(
        |(y, row)| {
            for (y, pixel) in y.chunks_exact_mut(3).zip(row.chunks_exact(3)) {
                (0..3).for_each(|colour| y[colour] = normalised(pixel[colour], colour));
            }
        },
    );
}

fn fold_pixels<T: Value>(pixels: &[u8], cells: &mut [T]) {
    let images = cells.par_chunks_mut(FOLDED[0] * FOLDED[1] * CELL);
    images.zip(pixels.par_chunks(SIDE * SIDE * 3)).for_each(|(cells, image)| {
        cells.fill(T::zeroed());
        for (index, &byte) in image.iter().enumerate() {
            let (row, column, colour) = (index / 3 / SIDE, index / 3 % SIDE, index % 3);
            let cell = (row / 2 + 2) * FOLDED[1] + column / 2 + 2;
            cells[cell * CELL + (row % 2 * 2 + column % 2) * 3 + colour] = normalised(byte, colour);
        }
    });
}

fn max_pool<T: Value>(x: &[T], y: &mut [T]) {
    const CHANNELS: usize = STEM.1;
    let (side, half) = (STEM.0, STEM.0 / 2);
    y.par_chunks_mut(half * CHANNELS).enumerate().for_each(|(line, y)| {
        let (image, row) = (line / half, line % half);
        for (column, y) in y.chunks_exact_mut(CHANNELS).enumerate() {
            let mut most = [0.0f32; CHANNELS];
            for tap in 0..9 {
                let (row, column) =
                    ((2 * row + tap / 3).max(1) - 1, (2 * column + tap % 3).max(1) - 1);
                let pixel = &x[((image * side + row) * side + column) * CHANNELS..][..CHANNELS];
                for (most, x) in most.iter_mut().zip(pixel) {
                    *most = if x.wide() > *most { x.wide() } else { *most };
                }
            }
            y.iter_mut().zip(most).for_each(|(y, most)| *y = T::narrow(most));
        }
    });
}

fn mean_pool<T: Value>(x: &[T], y: &mut [T], channels: usize) {
    y.par_chunks_mut(channels).zip(x.par_chunks(LAST_PIXELS * channels)).for_each(|(y, image)| {
        let mut sums = vec![0.0; channels];
        for pixel in image.chunks_exact(channels) {
            sums.iter_mut().zip(pixel).for_each(|(sum, x)| *sum += x.wide());
        }
        y.iter_mut().zip(sums).for_each(|(y, sum)| *y = T::narrow(sum / LAST_PIXELS as f32));
    });
}
