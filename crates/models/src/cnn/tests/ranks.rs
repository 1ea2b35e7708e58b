//! Data-parallel training, with a thread and a CPU device for each rank.

use std::thread;

use anabranch::{Communicator, ErrorKind};

use super::*;

fn cpu() -> Device {
    open(|config| (config.device, config.threads) = (DeviceSelector::Cpu, 2))
}

fn on_ranks<R: Send>(size: usize, body: impl Fn(Communicator) -> R + Sync) -> Vec<R> {
    let devices: Vec<_> = (0..size).map(|_| cpu()).collect();
    let worlds = Communicator::builder().join_all(&devices).unwrap();
    thread::scope(|scope| {
        let threads: Vec<_> = worlds.into_iter().map(|world| scope.spawn(|| body(world))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

/// Only rank 0 brings the weights that count.
fn joined(world: &Communicator) -> Cnn {
    let weights = if world.rank() == 0 { start() } else { CnnWeights::random(1) };
    Cnn::data_parallel(world, &weights).unwrap()
}

#[test]
fn a_step_matches_the_reference_on_the_combined_batch() {
    let images = images(3);
    let examples = labelled(&images);
    let expected = reference::pass(&widen(&start()), &examples);
    // Uneven shares, even ones, and one that is empty.
    for size in [2, 3, 4] {
        on_ranks(size, |world| {
            let mut trainer = Trainer::new(joined(&world), 8, 0).unwrap();
            trainer.epoch(&examples, |_| ()).unwrap();
            assert_close(&widen(&trainer.cnn().gradients().unwrap()), &expected.gradients, 1e-4);
            assert!((f64::from(trainer.cnn().loss().unwrap()) - expected.loss).abs() < 1e-5);
        });
    }
    on_ranks(3, |world| {
        let (mut cnn, device) = (joined(&world), world.device());
        let batch = batch_of(device, &[examples[world.rank()]]);
        cnn.step(&device.streams().compute(), &batch).unwrap();
        assert_close(&widen(&cnn.gradients().unwrap()), &expected.gradients, 1e-4);
    });
}

#[test]
fn ranks_end_identical_and_as_one_device_does() {
    // The last batch has one example, so a rank that had gradients before has none.
    let images = images(11);
    let train = |cnn, eager| {
        let mut trainer = Trainer::new(cnn, 5, 3).unwrap().eager(eager);
        (0..2).for_each(|_| trainer.epoch(&labelled(&images), |_| ()).unwrap());
        trainer.cnn().weights().unwrap()
    };
    let ends =
        [false, true].map(|eager| on_ranks(2, |world| train(joined(&world), eager))).concat();
    assert!(ends.iter().all(|end| bits(end) == bits(&ends[0])));
    let alone = train(Cnn::new(&cpu(), &start()).unwrap(), false);
    let change = |end| combine(&widen(end), -1.0, &widen(&start()));
    assert_close(&change(&ends[0]), &change(&alone), 1e-2);
}

#[test]
fn no_kernel_but_the_update_waits_for_an_all_reduce() {
    on_ranks(1, |world| {
        let (mut cnn, images) = (joined(&world), images(3));
        let batch = batch_of(world.device(), &labelled(&images));
        let graph = world.device().capture(|s| cnn.step(s, &batch)).unwrap();
        let names: Vec<_> = graph.nodes().collect();
        let edges: Vec<_> = graph.edges().map(|(from, to)| (names[from], names[to])).collect();
        let reduce = "all_reduce_in_place";
        let after: Vec<_> = edges.iter().filter(|e| e.0 == reduce).map(|e| e.1).collect();
        assert_eq!(after, [reduce, reduce, reduce, "descend"]);
        // Each starts as soon as its own layer's gradients are there.
        let before = edges.iter().filter(|e| e.1 == reduce && e.0 != reduce).map(|e| e.0);
        let expected =
            ["head_gradients", "matmul", "sum_parts", "conv2d_backward_filter", "sum_parts"];
        assert_eq!(before.collect::<Vec<_>>(), expected);
    });
}

#[test]
fn ranks_that_disagree_all_say_how() {
    let images = images(4);
    for (second, cause) in [
        ((3, 2, 0), "rank 0 has 4 examples in batches of 2, but rank 1 has 3 examples in"),
        ((4, 3, 0), "but rank 1 has 4 examples in batches of 3"),
        ((4, 2, 1), "ranks 0 and 1 have different seeds"),
    ] {
        on_ranks(2, |world| {
            let (count, batch_size, seed) = [(4, 2, 0), second][world.rank()];
            let mut trainer = Trainer::new(joined(&world), batch_size, seed).unwrap();
            let error = trainer.epoch(&labelled(&images[..count]), |_| ()).unwrap_err();
            assert!(error.to_string().contains(cause), "{error}");
        });
    }
}

#[test]
fn a_rank_that_leaves_ends_the_others_epoch() {
    let images = images(4);
    let results = on_ranks(2, |world| {
        let mut trainer = Trainer::new(joined(&world), 2, 0).unwrap();
        (world.rank()..2).try_for_each(|_| trainer.epoch(&labelled(&images), |_| ()))
    });
    let [Err(error), Ok(())] = &results[..] else { panic!("{results:?}") };
    assert!(matches!(error.kind(), ErrorKind::PeerLost { .. }), "{error}");
}
