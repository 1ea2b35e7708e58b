//! The network in plain `f64` loops over PyTorch's layout. It shares no code with the real one.

use crate::{CnnWeights, Example};

/// Weights and biases, layer by layer.
pub type Tensors = Vec<Vec<f64>>;

pub fn widen(weights: &CnnWeights) -> Tensors {
    weights.tensors().map(|(.., values)| values.into_iter().map(f64::from).collect()).collect()
}

/// A convolution, then max-pooling. A dense layer is one whose filter covers its input.
struct Layer {
    inputs: usize,
    side: usize,
    outputs: usize,
    filter: usize,
    padding: usize,
    pool: usize,
    relu: bool,
}

const LAYERS: [Layer; 4] = [
    Layer { inputs: 1, side: 28, outputs: 32, filter: 3, padding: 1, pool: 2, relu: true },
    Layer { inputs: 32, side: 14, outputs: 64, filter: 3, padding: 1, pool: 2, relu: true },
    Layer { inputs: 64, side: 7, outputs: 128, filter: 7, padding: 0, pool: 1, relu: true },
    Layer { inputs: 128, side: 1, outputs: 10, filter: 1, padding: 0, pool: 1, relu: false },
];

/// The channel, row and column of a convolution's output.
type Place = [usize; 3];

impl Layer {
    /// Calls `term` with the index of each weight and input that meet at `place`.
    fn terms(&self, [output, y, x]: Place, mut term: impl FnMut(usize, usize)) {
        let Self { inputs, side, filter, padding, .. } = *self;
        let inside = |at: usize| at.checked_sub(padding).filter(|&at| at < side);
        for tap in 0..filter * filter {
            if let (Some(y), Some(x)) = (inside(y + tap / filter), inside(x + tap % filter)) {
                for input in 0..inputs {
                    term(
                        (output * inputs + input) * filter * filter + tap,
                        (input * side + y) * side + x,
                    );
                }
            }
        }
    }

    /// Each output, and the place that it came from unless ReLU stopped it.
    fn forward(
        &self,
        weights: &[f64],
        biases: &[f64],
        x: &[f64],
    ) -> (Vec<f64>, Vec<Option<Place>>) {
        let (pool, side) =
            (self.pool, (self.side + 2 * self.padding + 1 - self.filter) / self.pool);
        let output = |index: usize| {
            let (channel, row, column) = (index / (side * side), index / side % side, index % side);
            let mut best = (if self.relu { 0.0 } else { f64::NEG_INFINITY }, None);
            for at in 0..pool * pool {
                let place = [channel, row * pool + at / pool, column * pool + at % pool];
                let mut sum = biases[channel];
                self.terms(place, |weight, input| sum += weights[weight] * x[input]);
                if sum > best.0 {
                    best = (sum, Some(place));
                }
            }
            best
        };
        (0..self.outputs * side * side).map(output).unzip()
    }
}

pub struct Pass {
    pub loss: f64,
    pub gradients: Tensors,
    pub guesses: Vec<u8>,
}

/// The mean loss and its gradients.
pub fn pass(tensors: &Tensors, examples: &[Example]) -> Pass {
    let gradients = tensors.iter().map(|tensor| vec![0.0; tensor.len()]).collect();
    let mut pass = Pass { loss: 0.0, gradients, guesses: Vec::new() };
    let count = examples.len() as f64;
    for &(image, label) in examples {
        let mut x: Vec<_> = image.iter().map(|&pixel| f64::from(pixel) / 255.0).collect();
        let mut saved = Vec::new();
        for (layer, pair) in LAYERS.iter().zip(tensors.chunks(2)) {
            let (y, places) = layer.forward(&pair[0], &pair[1], &x);
            saved.push((std::mem::replace(&mut x, y), places));
        }
        let total: f64 = x.iter().map(|logit| logit.exp()).sum();
        let mut dy: Vec<_> = x.iter().map(|logit| logit.exp() / total / count).collect();
        dy[usize::from(label)] -= 1.0 / count;
        pass.loss += (total.ln() - x[usize::from(label)]) / count;
        pass.guesses
            .extend((0..10).max_by(|&a, &b| x[usize::from(a)].total_cmp(&x[usize::from(b)])));

        for (index, (x, places)) in saved.iter().enumerate().rev() {
            let mut dx = vec![0.0; x.len()];
            for (place, dy) in places.iter().zip(dy) {
                let Some(place) = *place else { continue };
                pass.gradients[2 * index + 1][place[0]] += dy;
                LAYERS[index].terms(place, |weight, input| {
                    pass.gradients[2 * index][weight] += dy * x[input];
                    dx[input] += dy * tensors[2 * index][weight];
                });
            }
            dy = dx;
        }
    }
    pass
}
