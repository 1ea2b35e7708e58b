//! Peers that are silent, gone or out of step.

use std::time::Duration;

use anabranch::{Communicator, ErrorKind, Reduction, Result, Stream};

use super::{cpu, on_gpu, ranks};
use crate::common::{block_on, device, read, stall};

const SHORT: Duration = Duration::from_millis(300);

fn sum(world: &Communicator) -> Result<Vec<i32>> {
    let stream = world.device().streams().compute();
    let mut x = stream.full(2, 1)?;
    stream.all_reduce_in_place(world, Reduction::Sum, &mut x)?;
    stream.to_vec(&x)?.wait()
}

#[test]
fn a_silent_peer_fails_the_device_after_the_time_out() {
    ranks(2, |rank| {
        for case in ["first use", "eager", "replay"] {
            let world = rank.join();
            let stream = world.device().streams().compute();
            let mut x = stream.full(2, 1).unwrap();
            let mut graph = None;
            if case != "first use" {
                assert_eq!(sum(&world).unwrap(), [2; 2]);
            }
            if case == "replay" {
                let reduce = |s: &Stream| s.all_reduce_in_place(&world, Reduction::Sum, &mut x);
                stream.replay(graph.insert(world.device().capture(reduce).unwrap())).unwrap();
                assert_eq!(read(&stream, &x), [2; 2]);
            }
            rank.meet(&format!("before {case}"));
            if rank.rank == 0 {
                world.set_timeout(SHORT).unwrap();
                let error = match &graph {
                    Some(graph) => stream.replay(graph).and_then(|()| block_on(x.ready())),
                    None => sum(&world).map(drop),
                };
                let error = error.expect_err(case);
                let timed_out =
                    matches!(error.kind(), ErrorKind::PeerTimeout { rank: 0, timeout: SHORT, .. });
                assert!(timed_out, "{case}: {error}");
                assert_eq!(stream.synchronize().unwrap_err().kind(), error.kind());
                assert_eq!(sum(&world).unwrap_err().kind(), error.kind());
                drop((world, graph, x, stream));
            }
            rank.meet(&format!("after {case}"));
        }
        let fresh = device().streams().compute();
        assert_eq!(read(&fresh, &fresh.full(1, 7).unwrap()), [7]);
    });
}

#[test]
fn waiting_behind_other_work_is_no_time_out_but_a_dead_peer_is_an_error() {
    ranks(2, |rank| {
        let world = rank.join();
        assert_eq!(sum(&world).unwrap(), [2; 2]);

        let stream = world.device().streams().compute();
        let mut x = stream.full(2, 1).unwrap();
        let (stalled, long) = (stall(&stream), world.timeout());
        stream.all_reduce_in_place(&world, Reduction::Sum, &mut x).unwrap();
        world.set_timeout(Duration::from_millis(1)).unwrap();
        std::thread::sleep(Duration::from_millis(100));
        world.set_timeout(long).unwrap();
        stalled.open();
        assert_eq!(read(&stream, &x), [2; 2]);

        rank.meet("parting");
        match (rank.rank, on_gpu()) {
            // SAFETY: the call ends this child process at once, as a crash would.
            (1, true) => unsafe { libc::_exit(0) },
            (1, false) => return,
            (_, true) => world.set_timeout(Duration::from_secs(2)).unwrap(),
            (_, false) => {}
        }
        let error = sum(&world).unwrap_err();
        match error.kind() {
            ErrorKind::PeerLost { .. } => {}
            ErrorKind::PeerTimeout { .. } | ErrorKind::Driver { function: "NCCL", .. }
                if on_gpu() => {}
            _ => panic!("{error}"),
        }
    });
}

#[test]
fn cpu_ranks_whose_calls_differ_are_told_both() {
    fn issue(call: &str, world: &Communicator) -> Result<()> {
        let (stream, peer) = (world.device().streams().compute(), 1 - world.rank());
        let (mut x, mut floats) = (stream.zeros::<i32>(4)?, stream.zeros::<f32>(4)?);
        match call {
            "(sum) giving 4 of i32" => stream.all_reduce_in_place(world, Reduction::Sum, &mut x),
            "(max) giving 4 of i32" => stream.all_reduce_in_place(world, Reduction::Max, &mut x),
            "4 of f32" => stream.all_reduce_in_place(world, Reduction::Sum, &mut floats),
            "giving 2" => stream.all_reduce_in_place(world, Reduction::Sum, &mut x.slice_mut(..2)?),
            "all-gather" => stream.all_gather_in_place(world, &mut x),
            "broadcast" => stream.broadcast(world, world.rank(), &mut x),
            "send of 16" => stream.send(world, peer, &x),
            "receive of 8" => stream.receive(world, peer, &mut x.slice_mut(..2)?),
            _ => unreachable!(),
        }
    }

    for pair in [
        ["(sum) giving 4 of i32", "(max) giving 4 of i32"],
        ["(sum) giving 4 of i32", "4 of f32"],
        ["(sum) giving 4 of i32", "giving 2"],
        ["(sum) giving 4 of i32", "all-gather"],
        ["broadcast", "broadcast"],
        ["send of 16", "send of 16"],
        ["send of 16", "receive of 8"],
        ["receive of 8", "all-gather"],
    ] {
        let worlds = Communicator::builder().join_all(&[cpu(), cpu()]).unwrap();
        worlds.iter().zip(pair).for_each(|(world, call)| issue(call, world).unwrap());
        for world in &worlds {
            let error = world.device().synchronize().unwrap_err();
            let ErrorKind::CollectiveMismatch { ranks: [0, 1], calls, .. } = error.kind() else {
                panic!("{error}")
            };
            assert!(calls[0].contains(pair[0]) && calls[1].contains(pair[1]), "{error}");
        }
    }
}

/// Rank 0's arrays are gone by the time that rank 1 comes.
#[test]
fn a_cpu_rank_that_comes_after_a_time_out_gets_the_error() {
    let mut worlds = Communicator::builder().join_all(&[cpu(), cpu()]).unwrap();
    worlds[0].set_timeout(Duration::from_millis(1)).unwrap();
    let error = sum(&worlds.remove(0)).unwrap_err();
    assert!(error.to_string().contains("waiting for ranks [1] in an all-reduce"), "{error}");
    assert_eq!(sum(&worlds[0]).unwrap_err().kind(), error.kind());
}
