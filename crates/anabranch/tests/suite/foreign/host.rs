//! How long host functions live, and what follows their panics.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use anabranch::{ErrorKind, Result};

use super::witness;
use crate::common::{MIB, cpu, device, fails, let_others_run, stall, streams};

#[test]
fn a_host_function_takes_its_turn_and_is_dropped_afterwards() {
    let device = device();
    let [producer, middle, consumer] = streams(&device);
    let (mut x, mut y) =
        (device.pinned_from(&[0; 4]).unwrap(), device.pinned_from(&[0; 4]).unwrap());
    let (stalled, (owned, watcher)) = (stall(&producer), witness());
    producer.sequence(&mut x, 1).unwrap();
    let square = move |(x, y): (&[i32], &mut [i32])| {
        let _owned = &owned;
        y.iter_mut().zip(x).for_each(|(y, x)| *y = x * x);
    };
    middle.host_function("square", (&x, &mut y), square).unwrap();
    consumer.fill(&mut x, -1).unwrap();
    let result = consumer.to_vec(&y).unwrap();
    watcher.assert_alive();
    stalled.open();
    assert_eq!(result.wait().unwrap(), [1, 4, 9, 16]);
    watcher.wait_for_drop();
}

#[test]
fn a_captured_host_function_runs_in_each_replay_even_after_the_graph_is_dropped() {
    let device = device();
    let [stream] = streams(&device);
    let (mut x, (owned, watcher)) = (device.pinned_from(&[1, 2]).unwrap(), witness());
    let graph = device.capture(|s| {
        s.add_scalar(&mut x, 1)?;
        s.host_function("double", &mut x, move |x: &mut [i32]| {
            let _owned = &owned;
            x.iter_mut().for_each(|x| *x *= 2);
        })
    });
    let graph = graph.unwrap();
    assert_eq!(*x.read().unwrap(), [1, 2]);
    stream.replay(&graph).and_then(|()| stream.synchronize()).unwrap();
    let stalled = stall(&stream);
    stream.replay(&graph).unwrap();
    drop(graph);
    watcher.assert_alive();
    stalled.open();
    assert_eq!(*x.read().unwrap(), [10, 14]);
    watcher.wait_for_drop();
}

#[test]
fn a_panic_in_a_host_function_fails_the_device_and_skips_later_ones() {
    let [stream] = streams(&device());
    let (runs, stalled) = (Arc::new(AtomicUsize::new(0)), stall(&stream));
    stream.host_function("clumsy", (), |()| panic!("on purpose")).unwrap();
    let counter = runs.clone();
    stream
        .host_function("later", (), move |()| _ = counter.fetch_add(1, Ordering::SeqCst))
        .unwrap();
    stalled.open();
    let error = stream.synchronize().unwrap_err();
    let ErrorKind::KernelPanicked { kernel, message, .. } = error.kind() else { panic!("{error}") };
    assert_eq!((&kernel[..], &message[..]), ("clumsy", "on purpose"));
    let_others_run();
    assert_eq!(runs.load(Ordering::SeqCst), 0);
}

#[test]
fn a_panic_in_a_host_function_fails_the_devices_that_wait_for_it() -> Result<()> {
    for (open, by_copy) in [(device as fn() -> _, true), (device, false), (cpu, true), (cpu, false)]
    {
        let ([source], [heir]) = (streams(&device()), streams(&open()));
        let (mut x, mut y) = (source.device().pinned_from(&[1])?, heir.zeros::<i32>(1)?);
        heir.device().reserve_pinned(MIB)?;
        let stalled = stall(&source);
        source.host_function("clumsy", &mut x, |_| panic!("on purpose"))?;
        if by_copy {
            heir.copy(&x, &mut y)?
        } else {
            heir.wait_for(&source)?
        }
        let result = heir.to_vec(&y)?;
        stalled.open();
        fails(result.wait(), "clumsy panicked: on purpose");
    }
    Ok(())
}
