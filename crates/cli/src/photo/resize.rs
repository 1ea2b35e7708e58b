//! timm's evaluation transform: Pillow's bicubic scaling, then a centre crop.
//!
//! Only the pixels inside the crop are computed. Scaling a 1×60000 image whole, as
//! `image::imageops::resize` must, would make three billion of them.

use std::ops::Range;

use image::RgbImage;

use super::SIDE;

/// The short side after scaling: `floor(SIDE / 0.95)`, from the checkpoints' crop fraction.
const SHORT_SIDE: u64 = 235;

/// Scales and crops an image, which must not be empty, to `SIDE`×`SIDE` RGB pixels.
pub fn scale_and_crop(image: &RgbImage) -> Vec<u8> {
    let (width, height) = image.dimensions();
    let [columns, rows] = [width, height].map(|length| windows(length, width.min(height)));
    let (top, bottom) = (rows[0].source.start, rows[SIDE - 1].source.end);

    let narrowed: Vec<[u8; 3]> = (image.as_raw().as_chunks().0.chunks_exact(width as usize))
        .take(bottom)
        .skip(top)
        .flat_map(|row| columns.iter().map(|column| column.blend(|x| row[x])))
        .collect();
    let narrowed = &narrowed;
    rows.iter()
        .flat_map(|row| (0..SIDE).flat_map(move |x| row.blend(|y| narrowed[(y - top) * SIDE + x])))
        .collect()
}

/// The source pixels along one axis that make up one output pixel.
struct Window {
    source: Range<usize>,
    weights: Vec<f32>,
}

impl Window {
    fn blend(&self, pixel: impl Fn(usize) -> [u8; 3]) -> [u8; 3] {
        let mut sums = [0.0; 3];
        for (at, weight) in self.source.clone().zip(&self.weights) {
            for (sum, channel) in sums.iter_mut().zip(pixel(at)) {
                *sum += weight * f32::from(channel);
            }
        }
        // The cast saturates, which clips the filter's overshoot.
        sums.map(|sum| (sum + 0.5) as u8)
    }
}

/// The `SIDE` windows along an axis of `length` pixels, in an image whose short side is `short`.
fn windows(length: u32, short: u32) -> Vec<Window> {
    let scaled = (SHORT_SIDE * u64::from(length) / u64::from(short)) as f64;
    // Python's `round`, which torchvision's crop uses, sends halves to the even neighbour.
    let margin = ((scaled - SIDE as f64) / 2.0).round_ties_even();
    let step = f64::from(length) / scaled;
    // Stretching the filter when shrinking is what prevents aliasing.
    let stretch = step.max(1.0);
    (0..SIDE)
        .map(|index| {
            let centre = (margin + index as f64 + 0.5) * step;
            let edge = |side: f64| (centre + side * stretch + 0.5).clamp(0.0, length.into());
            let source = edge(-2.0) as usize..edge(2.0) as usize;
            let weights = source.clone().map(|at| cubic((at as f64 + 0.5 - centre) / stretch));
            let total: f64 = weights.clone().sum();
            Window { source, weights: weights.map(|weight| (weight / total) as f32).collect() }
        })
        .collect()
}

/// The Catmull-Rom spline.
fn cubic(distance: f64) -> f64 {
    match distance.abs() {
        x @ ..1.0 => (1.5 * x - 2.5) * x * x + 1.0,
        x @ ..2.0 => ((-0.5 * x + 2.5) * x - 4.0) * x + 2.0,
        _ => 0.0,
    }
}
