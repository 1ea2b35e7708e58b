//! These run on the device that `ANABRANCH_DEVICE` names, or else on the CPU.

mod ranks;
mod reference;

use anabranch::{Config, Device, DeviceSelector, StreamMerge, Tuning};
use reference::{Tensors, widen};

use super::*;

fn open(change: impl FnOnce(&mut Config)) -> Device {
    let mut config = Config::from_env().unwrap();
    if config.device == DeviceSelector::Auto {
        config.device = DeviceSelector::Cpu;
    }
    config.tuning = Tuning::Deterministic;
    change(&mut config);
    Device::open(config).unwrap()
}

/// Noise, with a bright band whose place gives the class.
fn images(count: usize) -> Vec<[u8; PIXELS]> {
    let mut rng = fastrand::Rng::with_seed(7);
    let band = |index: usize, pixel: usize| if pixel / 78 == index % CLASSES { 160 } else { 0 };
    (0..count).map(|index| std::array::from_fn(|at| band(index, at) + rng.u8(..96))).collect()
}

fn labelled(images: &[[u8; PIXELS]]) -> Vec<Example<'_>> {
    images.iter().zip((0..CLASSES as u8).cycle()).collect()
}

/// Weights with biases that are not zero. On the first three images, no choice of pooling or ReLU
/// is so close that rounding to `f32` decides it.
fn start() -> CnnWeights {
    let (mut weights, mut rng) = (CnnWeights::random(0), fastrand::Rng::with_seed(90));
    weights.0.iter_mut().for_each(|value| *value += f32::from(rng.i8(..)) / 8192.0);
    weights
}

fn batch_of(device: &Device, examples: &[Example]) -> Batch {
    let mut batch = Batch::new(device, examples.len() + 1).unwrap();
    batch.load(examples).unwrap();
    batch
}

fn bits(weights: &CnnWeights) -> Vec<u32> {
    bytemuck::cast_slice(&weights.0).to_vec()
}

/// `a + scale · b`
fn combine(a: &Tensors, scale: f64, b: &Tensors) -> Tensors {
    a.iter().zip(b).map(|(a, b)| a.iter().zip(b).map(|(a, b)| a + scale * b).collect()).collect()
}

/// Compares tensor by tensor, relative to the length of each.
#[track_caller]
fn assert_close(found: &Tensors, expected: &Tensors, tolerance: f64) {
    let length = |tensor: &Vec<f64>| tensor.iter().map(|x| x * x).sum::<f64>().sqrt();
    let differences = combine(found, -1.0, expected);
    let errors: Vec<_> =
        differences.iter().zip(expected).map(|(d, e)| length(d) / length(e)).collect();
    assert!(errors.len() == 8 && errors.iter().all(|&error| error < tolerance), "{errors:?}");
}

#[test]
fn the_reference_matches_finite_differences() {
    let (images, tensors) = (images(1), widen(&start()));
    let examples = labelled(&images);
    let pass = reference::pass(&tensors, &examples);
    let mut rng = fastrand::Rng::with_seed(2);
    for (index, gradient) in pass.gradients.iter().enumerate() {
        let (mut moved, mut expected) = (tensors.clone(), 0.0);
        for (value, gradient) in moved[index].iter_mut().zip(gradient) {
            let change = 1e-8 * (rng.f64() - 0.5);
            *value += change;
            expected += change * gradient;
        }
        let found = reference::pass(&moved, &examples).loss - pass.loss;
        assert!((found / expected - 1.0).abs() < 1e-3, "tensor {index}: {found} and {expected}");
    }
}

#[test]
fn a_step_matches_the_reference() {
    let (device, images, weights) = (open(|_| ()), images(3), start());
    let (s, examples) = (device.streams().compute(), labelled(&images));
    let expected = reference::pass(&widen(&weights), &examples);
    let batch = batch_of(&device, &examples);
    // Rounding to TF32 changes a few of the choices that pooling and ReLU make.
    for (tf32, tolerance) in [(false, 1e-4), (true, 0.15)] {
        let mut cnn = Cnn::new(&device, &weights).unwrap().tf32(tf32);
        let guesses = s.to_vec(&cnn.classify(&s, &batch).unwrap()).unwrap().wait().unwrap();
        assert_eq!(guesses, expected.guesses);
        cnn.step(&s, &batch).unwrap();
        let loss = f64::from(cnn.loss().unwrap());
        assert!((loss - expected.loss).abs() < tolerance / 10.0, "{loss} and {}", expected.loss);
        assert_close(&widen(&cnn.gradients().unwrap()), &expected.gradients, tolerance);
    }
}

#[test]
fn a_large_batch_has_the_mean_gradient_of_its_examples() {
    let (device, images, weights) = (open(|_| ()), images(3), start());
    let examples = labelled(&images);
    let mut cnn = Cnn::new(&device, &weights).unwrap().tf32(false);
    cnn.step(&device.streams().compute(), &batch_of(&device, &examples.repeat(43))).unwrap();
    let expected = reference::pass(&widen(&weights), &examples);
    assert_close(&widen(&cnn.gradients().unwrap()), &expected.gradients, 1e-4);
}

#[test]
fn updates_have_momentum() {
    let (device, images) = (open(|_| ()), images(3));
    let mut cnn = Cnn::new(&device, &start()).unwrap();
    let batch = batch_of(&device, &labelled(&images));
    let [(first, before), (second, after)] = [(); 2].map(|()| {
        cnn.step(&device.streams().compute(), &batch).unwrap();
        (widen(&cnn.gradients().unwrap()), widen(&cnn.weights().unwrap()))
    });
    assert_close(&after, &combine(&before, -0.05, &combine(&second, 0.9, &first)), 1e-6);
}

#[test]
fn a_seed_gives_the_same_bits_however_the_work_is_scheduled() {
    let images = images(27);
    let train = |seed, eager, worker_streams, merge, threads| {
        let device = open(|config| {
            (config.worker_streams, config.merge, config.threads) =
                (worker_streams, merge, threads);
        });
        let cnn = Cnn::new(&device, &start()).unwrap();
        let mut trainer = Trainer::new(cnn, 8, seed).unwrap().eager(eager);
        (0..2).for_each(|_| trainer.epoch(&labelled(&images), |_| ()).unwrap());
        bits(&trainer.cnn().weights().unwrap())
    };
    let expected = train(1, true, 1, StreamMerge::ALL, 1);
    for eager in [false, true] {
        for workers in [1, 2] {
            for merge in [StreamMerge::default(), StreamMerge::ALL] {
                let found = train(1, eager, workers, merge, 3);
                assert!(found == expected, "eager {eager}, {workers} worker streams, {merge:?}");
            }
        }
    }
    assert!(train(2, true, 1, StreamMerge::ALL, 1) != expected, "the order ignores the seed");
}

#[test]
fn a_short_batch_counts_in_full() {
    let (device, images, weights) = (open(|_| ()), images(3), start());
    let (examples, mut reports) = (labelled(&images), Vec::new());
    let mut trainer = Trainer::new(Cnn::new(&device, &weights).unwrap().tf32(false), 8, 0).unwrap();
    trainer.epoch(&examples, |progress| reports.push(progress)).unwrap();
    assert_eq!(reports, [Progress { examples: 3, loss: trainer.cnn().loss().unwrap() }]);
    let expected = reference::pass(&widen(&weights), &examples);
    assert_close(&widen(&trainer.cnn().gradients().unwrap()), &expected.gradients, 1e-4);
}

#[test]
fn gradients_of_data_and_of_weights_are_independent_in_the_graph() {
    let (device, images) = (open(|_| ()), images(3));
    let mut cnn = Cnn::new(&device, &start()).unwrap();
    let batch = batch_of(&device, &labelled(&images));
    let graph = device.capture(|s| cnn.step(s, &batch)).unwrap();
    let mut depths = vec![1; graph.nodes().len()];
    graph.edges().for_each(|(from, to)| depths[to] = depths[to].max(depths[from] + 1));
    assert_eq!((depths.len(), depths[14]), (15, 11), "{}", graph.to_dot());
}

#[test]
fn a_loss_that_is_not_finite_ends_the_epoch() {
    let (device, images, mut weights) = (open(|_| ()), images(3), start());
    weights.0[weights::FC1_WEIGHT.start] = f32::NAN;
    let mut trainer = Trainer::new(Cnn::new(&device, &weights).unwrap(), 8, 0).unwrap();
    let error = trainer.epoch(&labelled(&images), |_| ()).unwrap_err();
    assert!(error.to_string().contains("diverged: the loss is NaN"), "{error}");
}

#[test]
fn a_batch_refuses_what_it_cannot_hold() {
    let (device, image) = (open(|_| ()), &[0; PIXELS]);
    let mut batch = batch_of(&device, &[(image, 9)]);
    let mut cnn = Cnn::new(&device, &start()).unwrap();
    let empty = Batch::new(&device, 1).unwrap();
    for (result, cause) in [
        (batch.load(&[(image, 0); 3]), "3 examples do not fit a batch of 2"),
        (batch.load(&[(image, 0), (image, 10)]), "label 10 is not below 10"),
        (Batch::new(&device, 0).map(drop), "1 to 65536 examples, not 0"),
        (Batch::new(&device, usize::MAX).map(drop), "1 to 65536 examples"),
        (cnn.step(&device.streams().compute(), &empty), "at least one example"),
    ] {
        let message = result.unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }
    assert_eq!(batch.len(), 1);
}
