//! What collectives compute, and in which order.

use std::fmt::Debug;
use std::sync::mpsc::Sender;

use anabranch::{
    Communicator, Config, Device, DeviceSelector, Error, ErrorKind, Number, Reduction, bf16, f16,
};

use super::{PATIENCE, Rank, cpu, on_gpu, ranks};
use crate::common::{let_others_run, read, stall, streams};

/// Every check shares one communicator, since a GPU's takes a second to form.
#[test]
fn collectives_give_the_results_of_their_issue_order() {
    ranks(if on_gpu() { 2 } else { 3 }, |rank| {
        let world = rank.join();
        assert_eq!((world.rank(), world.size()), (rank.rank, rank.size));
        reductions::<f32>(&world, |value| value as f32);
        reductions::<f64>(&world, |value| value as f64);
        reductions::<f16>(&world, |value| f16::from_f32(value as f32));
        reductions::<bf16>(&world, |value| bf16::from_f32(value as f32));
        reductions::<i8>(&world, |value| value as i8);
        reductions::<i32>(&world, |value| value as i32);
        reductions::<i64>(&world, |value| value);
        reductions::<u8>(&world, |value| value as u8);
        reductions::<u32>(&world, |value| value as u32);
        reductions::<u64>(&world, |value| value as u64);
        scatter_and_gather(&world);
        broadcasts_and_messages(&world);
        refusals(&world);
        order_across_streams(&world);
        overlap(rank, &world);
        graphs(world);
    });
}

fn reductions<T: Number + Debug>(world: &Communicator, narrow: impl Fn(i64) -> T) {
    let (stream, size) = (world.device().streams().compute(), world.size() as i64);
    let signed = !std::any::type_name::<T>().starts_with('u');
    // Multiples of 6, so that the mean of two or three is whole, and small enough to stay exact.
    let value = |rank: i64, at: i64| 6 * ((at / (rank + 1) + rank) % 3 - i64::from(signed));
    let column = |at| (0..size).map(move |rank| value(rank, at));
    let len = 5003;
    let mine: Vec<T> = (0..len).map(|at| narrow(value(world.rank() as i64, at))).collect();
    let (from, mut to) = (stream.array_from(&mine).unwrap(), stream.alloc(mine.len()).unwrap());
    let cases: [(_, &dyn Fn(i64) -> i64); 5] = [
        (Reduction::Sum, &|at| column(at).sum()),
        (Reduction::Mean, &|at| column(at).sum::<i64>() / size),
        (Reduction::Product, &|at| column(at).product()),
        (Reduction::Min, &|at| column(at).min().unwrap()),
        (Reduction::Max, &|at| column(at).max().unwrap()),
    ];
    for (reduction, reference) in cases {
        let wanted: Vec<T> = (0..len).map(|at| narrow(reference(at))).collect();
        stream.all_reduce(world, reduction, &from, &mut to).unwrap();
        assert!(read(&stream, &to) == wanted, "{reduction:?} of {}", std::any::type_name::<T>());
    }
    assert!(read(&stream, &from) == mine);
}

fn scatter_and_gather(world: &Communicator) {
    let (stream, rank, size) = (world.device().streams().compute(), world.rank(), world.size());
    let (len, own) = (2500, rank * 2500..(rank + 1) * 2500);
    let of = |rank: usize| (0..size * len).map(|at| (at * (rank + 1)) as i32).collect::<Vec<_>>();
    let sums: Vec<i32> = (0..size * len).map(|at| (at * size * (size + 1) / 2) as i32).collect();

    let (mut whole, mut part) = (stream.array_from(&of(rank)).unwrap(), stream.alloc(len).unwrap());
    let mut gathered = stream.zeros(size * len).unwrap();
    stream.reduce_scatter(world, Reduction::Sum, &whole, &mut part).unwrap();
    stream.all_gather(world, &part, &mut gathered).unwrap();
    assert!(read(&stream, &part) == sums[own.clone()]);
    assert!(read(&stream, &gathered) == sums);

    let mut wanted = of(rank);
    wanted[own.clone()].copy_from_slice(&sums[own]);
    stream.reduce_scatter_in_place(world, Reduction::Sum, &mut whole).unwrap();
    assert!(read(&stream, &whole) == wanted);
    stream.all_gather_in_place(world, &mut whole).unwrap();
    assert!(read(&stream, &whole) == sums);

    let mut row = stream.array_from(&[1, 2, 3, 4]).unwrap();
    stream.all_reduce_in_place(world, Reduction::Sum, &mut row.slice_mut(1..3).unwrap()).unwrap();
    stream.all_reduce_in_place(world, Reduction::Sum, &mut row.slice_mut(4..).unwrap()).unwrap();
    assert_eq!(read(&stream, &row), [1, 2 * size as i32, 3 * size as i32, 4]);
}

fn broadcasts_and_messages(world: &Communicator) {
    let (stream, rank, size) = (world.device().streams().compute(), world.rank(), world.size());
    for root in 0..size {
        let mut values = stream.full(3, [rank as i16; 3]).unwrap();
        stream.broadcast(world, root, &mut values).unwrap();
        assert_eq!(read(&stream, &values), [[root as i16; 3]; 3]);
    }

    // Too large for any buffer to hide a deadlock.
    let (next, previous, len) = ((rank + 1) % size, (rank + size - 1) % size, 2 << 20);
    let (sent, mut received) = (stream.full(len, rank).unwrap(), stream.zeros(len).unwrap());
    stream.send_receive(world, next, &sent, previous, &mut received).unwrap();
    assert!(read::<usize>(&stream, &received) == vec![previous; len]);
    stream.send_receive(world, rank, &sent, rank, &mut received).unwrap();
    assert!(read(&stream, &received) == vec![rank; len]);

    let mut baton = stream.full(2, 100).unwrap();
    if rank > 0 {
        stream.receive(world, previous, &mut baton).unwrap();
    }
    stream.add_scalar(&mut baton, 1).unwrap();
    if next > 0 {
        stream.send(world, next, &baton).unwrap();
    }
    assert_eq!(read(&stream, &baton), [101 + rank; 2]);
}

/// A refused call never reaches the peers, so the later checks show that nothing was lost.
fn refusals(world: &Communicator) {
    let (stream, size) = (world.device().streams().compute(), world.size());
    let (one, mut seven) = (stream.zeros::<i32>(1).unwrap(), stream.zeros::<i32>(7).unwrap());
    let mut short = stream.zeros::<i16>(size).unwrap();
    let says = |result: Result<(), Error>, text: &str| {
        let message = result.unwrap_err().to_string();
        assert!(message.contains(text), "{message}");
    };
    says(stream.all_reduce(world, Reduction::Sum, &one, &mut seven), "has 7 elements, but 1");
    says(stream.all_gather(world, &one, &mut seven), "has 7 elements");
    says(stream.all_gather_in_place(world, &mut seven), "7 elements do not divide");
    says(stream.reduce_scatter_in_place(world, Reduction::Max, &mut seven), "do not divide");
    says(stream.all_reduce_in_place(world, Reduction::Sum, &mut short), "16-bit");
    says(stream.broadcast(world, size, &mut seven), "invalid root");
    says(stream.receive(world, usize::MAX, &mut seven), "invalid peer");
    says(stream.send(world, world.rank(), &one), "its own peer");
    says(stream.send_receive(world, world.rank(), &one, world.rank(), &mut seven), "its own peer");
    let other = cpu().streams().compute();
    let error = other.broadcast(world, 0, &mut other.zeros::<u8>(1).unwrap()).unwrap_err();
    assert!(matches!(error.kind(), ErrorKind::WrongDevice { object: "communicator", .. }));
}

/// Only rank 0's first stream is late. If its second went ahead, the two sums would be crossed.
fn order_across_streams(world: &Communicator) {
    let ([first, second], size) = (streams(world.device()), world.size() as i32);
    let (mut a, mut b) = (first.full(4, 1).unwrap(), second.full(4, 100).unwrap());
    let stalled = (world.rank() == 0).then(|| stall(&first));
    first.all_reduce_in_place(world, Reduction::Sum, &mut a).unwrap();
    second.all_reduce_in_place(world, Reduction::Sum, &mut b).unwrap();
    let_others_run();
    if let Some(stalled) = stalled {
        assert!(!second.is_idle().unwrap());
        stalled.open();
    }
    assert_eq!((read(&second, &a), read(&first, &b)), (vec![size; 4], vec![100 * size; 4]));
}

/// Rank 0 computes while its collective waits for ranks that have not issued theirs.
fn overlap(rank: &Rank, world: &Communicator) {
    let [talking, working] = streams(world.device());
    let (mut sum, mut other) = (working.full(4, 1).unwrap(), working.full(4, 1).unwrap());
    if world.rank() == 0 {
        talking.all_reduce_in_place(world, Reduction::Sum, &mut sum).unwrap();
        working.add_scalar(&mut other, 1).unwrap();
        assert_eq!(read(&working, &other), [2; 4]);
        assert!(!talking.is_idle().unwrap());
    }
    rank.meet("overlap");
    if world.rank() != 0 {
        talking.all_reduce_in_place(world, Reduction::Sum, &mut sum).unwrap();
    }
    working.add_scalar(&mut sum, 10).unwrap();
    assert_eq!(read(&working, &sum), [10 + world.size() as i32; 4]);
}

/// The graph has the last handle, so it also ends the communicator.
fn graphs(world: Communicator) {
    let (device, rank, size) = (world.device().clone(), world.rank(), world.size());
    let [stream, other] = streams(&device);
    let (mut x, mut y) = (stream.zeros::<usize>(4).unwrap(), stream.zeros::<usize>(4).unwrap());
    let mut aside = stream.zeros::<i32>(1).unwrap();
    let graph = device.capture(|s| {
        let mut sum = s.alloc(4)?;
        s.all_reduce(&world, Reduction::Sum, &x, &mut sum)?;
        s.broadcast(&world, 1, &mut y)?;
        let mut passed = s.alloc::<usize>(4)?;
        s.send_receive(&world, (rank + 1) % size, &sum, (rank + size - 1) % size, &mut passed)?;
        s.add_scalar(&mut aside, 1)?;
        Ok(passed)
    });
    let graph = graph.unwrap();
    assert_eq!(graph.edges().collect::<Vec<_>>(), [(0, 1), (1, 2)]);
    let mut world = Some(world);
    for round in 1..=3 {
        stream.fill(&mut x, round).unwrap();
        stream.fill(&mut y, round + rank).unwrap();
        stream.replay(&graph).unwrap();
        if let Some(world) = world.take() {
            let mut between = other.full(1, rank).unwrap();
            other.all_reduce_in_place(&world, Reduction::Max, &mut between).unwrap();
            assert_eq!(read(&other, &between), [size - 1]);
        }
        assert_eq!(read(&stream, graph.output()), [round * size; 4]);
        assert_eq!(read(&stream, &y), [round + 1; 4]);
    }
    assert_eq!(read(&stream, &aside), [3]);
}

#[test]
fn cpu_ranks_add_in_their_order_whoever_comes_first() {
    let values = [1e8f32, 1.0, -1e8, 1.0];
    let worlds = Communicator::builder().join_all(&values.map(|_| cpu())).unwrap();
    for first in 0..values.len() {
        let issue = |rank: usize| {
            let stream = worlds[rank].device().streams().compute();
            let mut x = stream.full(1, values[rank]).unwrap();
            stream.all_reduce_in_place(&worlds[rank], Reduction::Sum, &mut x).unwrap();
            let_others_run();
            stream.to_vec(&x).unwrap()
        };
        let sums: Vec<_> = (0..4).map(|turn| issue((first + turn) % 4)).collect();
        sums.into_iter().for_each(|sum| assert_eq!(sum.wait().unwrap(), [1.0]));
    }
}

/// Rank 1 takes part only once the other nodes of rank 0's graph have run, on its one thread.
#[test]
fn a_waiting_collective_leaves_a_cpu_graphs_thread_to_other_nodes() {
    let mut config = Config::default();
    (config.device, config.threads) = (DeviceSelector::Cpu, 1);
    let devices = [Device::open(config).unwrap(), cpu()];
    let worlds = Communicator::builder().join_all(&devices).unwrap();
    let [first, second] = devices.each_ref().map(|device| device.streams().compute());
    let (mut x, mut y) = (first.full(1, 1).unwrap(), second.full(1, 2).unwrap());
    let (sender, receiver) = std::sync::mpsc::channel();
    let graph = devices[0].capture(|s| {
        let aside =
            |sender: Sender<()>| s.host_function("aside", (), move |()| _ = sender.send(()));
        aside(sender.clone())?;
        s.all_reduce_in_place(&worlds[0], Reduction::Sum, &mut x)?;
        aside(sender)
    });
    first.replay(&graph.unwrap()).unwrap();
    (0..2).for_each(|_| receiver.recv_timeout(PATIENCE).unwrap());
    second.all_reduce_in_place(&worlds[1], Reduction::Sum, &mut y).unwrap();
    assert_eq!((read(&first, &x), read(&second, &y)), (vec![3], vec![3]));
}
