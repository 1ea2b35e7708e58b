//! The hostile schedule exposes an order that was never declared.

use std::sync::{Arc, Mutex};

use anabranch::{Device, DeviceSelector, Result, Stream};

use super::device_under_test;

type Log = Arc<Mutex<Vec<usize>>>;

/// The order in which the host functions that `issue` adds with [`note`] have run.
fn order(seed: u64, issue: impl FnOnce(&Device, &Log) -> Result<()>) -> Vec<usize> {
    let (mut config, _turn) = device_under_test();
    (config.device, config.hostile_schedule) = (DeviceSelector::Cpu, Some(seed));
    let (device, log) = (Device::open(config).unwrap(), Log::default());
    issue(&device, &log).and_then(|()| device.synchronize()).unwrap();
    log.lock().unwrap().clone()
}

fn note(stream: &Stream, log: &Log, number: usize) -> Result<()> {
    let log = log.clone();
    stream.host_function("note", (), move |()| log.lock().unwrap().push(number))
}

#[test]
fn the_seed_decides_the_order_of_a_graphs_independent_nodes() {
    let replay = |device: &Device, log: &Log| {
        let graph = device.capture(|s| (0..12).try_for_each(|number| note(s, log, number)))?;
        device.streams().compute().replay(&graph)
    };
    let mut first = order(1, replay);
    assert_eq!(order(1, replay), first);
    assert_ne!(order(2, replay), first);
    assert!(!first.is_sorted());
    first.sort_unstable();
    assert_eq!(first, Vec::from_iter(0..12));
}

#[test]
fn a_stream_keeps_its_own_order() {
    let noted = order(1, |device, log| {
        (0..200).try_for_each(|number| note(&device.streams().compute(), log, number))
    });
    assert_eq!(noted, Vec::from_iter(0..200));
}
