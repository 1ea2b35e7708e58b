//! No wait is issued that earlier waits already imply.

use std::ops::Range;

use anabranch::{Array, Device};

use super::device_under_test;

const STREAMS: usize = 6;
const LEN: usize = 8;

struct Operation {
    stream: usize,
    reads: (usize, Range<usize>),
    writes: (usize, Range<usize>),
    /// A bit for each operation that this one comes after, and one for itself.
    past: u64,
}

fn overlap(a: &(usize, Range<usize>), b: &(usize, Range<usize>)) -> bool {
    a.0 == b.0 && a.1.start < b.1.end && b.1.start < a.1.end
}

/// The reference compares every pair of operations. All streams are held, so none has finished.
#[test]
fn each_operation_waits_exactly_as_often_as_it_must() {
    let (config, _turn) = device_under_test();
    let device = Device::open(config).unwrap();
    let streams: Vec<_> = (0..STREAMS).map(|_| device.new_stream().unwrap()).collect();
    let mut rng = fastrand::Rng::with_seed(0);
    let (mut issued, mut spared) = (0, 0);
    for _ in 0..50 {
        let mut arrays: Vec<Array<u32>> = (0..5).map(|_| streams[0].zeros(LEN).unwrap()).collect();
        device.synchronize().unwrap();
        let _gates: Vec<_> = streams.iter().map(|stream| stream.stall().unwrap()).collect();
        let mut earlier: Vec<Operation> = Vec::new();
        for number in 0..60 {
            let (stream, from, len) = (rng.usize(..STREAMS), rng.usize(..5), rng.usize(1..=LEN));
            let to = (from + rng.usize(1..5)) % 5;
            let [reads, writes] = [from, to].map(|array| {
                let start = rng.usize(..=LEN - len);
                (array, start..start + len)
            });

            let own = earlier.iter().rfind(|other| other.stream == stream);
            let (mut past, mut needed) = (own.map_or(0, |other| other.past), 0);
            for (index, other) in earlier.iter().enumerate().rev() {
                let conflicts = overlap(&reads, &other.writes)
                    || overlap(&writes, &other.writes)
                    || overlap(&writes, &other.reads);
                if conflicts && past >> index & 1 == 0 {
                    (past, needed) = (past | other.past, needed + 1);
                } else if conflicts && other.stream != stream {
                    spared += 1;
                }
            }

            let before = device.counters().waits;
            let [from, to] = arrays.get_disjoint_mut([from, to]).unwrap();
            let from = from.slice(reads.1.clone()).unwrap();
            streams[stream].copy(&from, &mut to.slice_mut(writes.1.clone()).unwrap()).unwrap();
            assert_eq!(device.counters().waits - before, needed, "operation {number}");
            issued += needed;
            earlier.push(Operation { stream, reads, writes, past: past | 1 << number });
        }
    }
    assert!(issued > 1000 && spared > 1000, "{issued} waits were needed and {spared} implied");
}
