//! The memory of foreign code in a capture, which the CPU device cannot record.

use anabranch::{Array, CaptureOptions, Graph, MemoryLimit, Result, Stream};

use crate::common::{MIB, device_with, fails, gpu, read};
use crate::raw::cu;

/// Foreign code that copies `from` to the start of `to`, through scratch memory if asked.
fn relay(s: &Stream, from: &Array<u8>, to: &mut Array<u8>, scratch: bool) -> Result<()> {
    let len = from.len().min(to.len());
    // SAFETY: the copies stay within the operands and the scratch.
    unsafe {
        s.foreign("relay", (from, to), |foreign, (mut from, to)| {
            if scratch {
                let middle = foreign.scratch(len)?.cast::<u8>();
                cu!(cuMemcpyAsync(middle, from, len, foreign.stream()?));
                from = middle;
            }
            cu!(cuMemcpyAsync(to, from, len, foreign.stream()?));
            Ok(())
        })
    }
}

/// Passes `x` through `count` new arrays, and returns the last.
fn chain(s: &Stream, x: &Array<u8>, count: usize, scratch: bool) -> Result<Array<u8>> {
    let mut last = None;
    for _ in 0..count {
        let mut next = s.alloc(x.len())?;
        relay(s, last.as_ref().unwrap_or(x), &mut next, scratch)?;
        last = Some(next);
    }
    Ok(last.unwrap())
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_only_a_chain_takes_the_memory_of_two_links_and_one_scratch() -> Result<()> {
    for (len, scratch, links) in [(64 * MIB, false, 2), (1024, false, 2), (1024, true, 3)] {
        let device = gpu();
        let stream = device.streams().compute();
        let (mut x, mut y) = (stream.alloc(len)?, stream.alloc(len)?);
        let graph = device.capture(|s| s.copy(&chain(s, &x, 32, scratch)?, &mut y))?;
        assert_eq!((graph.temporary_bytes(), graph.nodes().len()), (links * len, 33));
        assert_eq!(device.memory().peak_live, (links + 2) * len);
        stream.upload(&[7, 8], &mut x.slice_mut(len - 2..)?)?;
        stream.replay(&graph)?;
        assert_eq!(read(&stream, &y.slice(len - 2..)?), [7, 8]);
        drop(graph);
        assert_eq!(device.memory().live, 2 * len);
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_only_a_result_is_copied_only_if_it_was_given_used_memory() -> Result<()> {
    let device = gpu();
    let stream = device.streams().compute();
    let x = stream.array_from(&[1, 2])?;
    for (count, copies) in [(1, 0), (2, 2)] {
        let mut graph = device.capture(|s| {
            let (last, mut result) = (chain(s, &x, count, false)?, s.alloc(4)?);
            relay(s, &last, &mut result, false).map(|()| result)
        })?;
        assert_eq!(graph.nodes().filter(|&name| name == "copy").count(), copies);
        stream.upload(&[9; 4], graph.output_mut())?;
        stream.replay(&graph)?;
        let (graph, result) = graph.into_parts();
        drop(graph);
        assert_eq!((read(&stream, &result), device.memory().live), (vec![1, 2, 9, 9], 512));
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_only_independent_code_shares_memory_only_when_that_is_short() -> Result<()> {
    for (limit, scratch_bytes, edges) in [(16 * MIB, 6 * MIB, 0), (10 * MIB, 2 * MIB, 2)] {
        let device = device_with(|config| config.memory_limit = MemoryLimit::Bytes(limit));
        let stream = device.streams().compute();
        let x = stream.alloc(2 * MIB)?;
        let mut ys = [(); 3].map(|()| stream.alloc(2 * MIB).unwrap());
        let graph = device.capture(|s| ys.iter_mut().try_for_each(|y| relay(s, &x, y, true)))?;
        assert_eq!((graph.temporary_bytes(), graph.edges().count()), (scratch_bytes, edges));
        fails(device.capture(|s| relay(s, &x, &mut s.alloc(limit)?, false)), "out of device");
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_only_graphs_of_one_pool_share_this_memory_and_the_workspace_counts() -> Result<()> {
    let device = gpu();
    let (stream, pool) = (device.streams().compute(), device.graph_pool());
    let mut graphs = Vec::new();
    for len in [4096, 1024, 256] {
        let (x, mut y) = (stream.alloc(len)?, stream.alloc(len)?);
        let options = CaptureOptions::new().pool(&pool);
        graphs.push(device.capture_with(options, |s| s.copy(&chain(s, &x, 9, false)?, &mut y))?);
        assert_eq!(pool.bytes(), 2 * 4096);
    }
    graphs.clear();
    assert_eq!((pool.bytes(), device.memory().live), (0, 0));

    // SAFETY: nothing is enqueued.
    let blas = |s: &Stream| unsafe { s.foreign("blas", (), |lent, ()| lent.cublas().map(drop)) };
    let graph = device.capture(|s| (0..3).try_for_each(|_| blas(s)))?;
    assert!(graph.temporary_bytes() >= MIB && graph.temporary_bytes() == device.memory().live);
    assert_eq!(Vec::from_iter(graph.edges()), [(0, 1), (1, 2)]);
    Ok(())
}

/// Each graph makes, copies and drops arrays at random, and may replay the one before it. The arrays
/// that are left in its slots are compared with plain vectors.
#[test]
#[ignore = "needs a GPU"]
fn gpu_only_random_captures_give_the_results_of_their_written_order() -> Result<()> {
    let device = gpu();
    let (stream, pool) = (device.streams().compute(), device.graph_pool());
    let mut inner = None::<Graph>;
    let (mut copied, mut nested) = (0, 0);
    for seed in 0..300 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut slots: [Option<(Array<u8>, Vec<u8>)>; 5] = Default::default();
        let steps = |s: &Stream| {
            for tag in 0..60 {
                let (a, b, kind) = (rng.usize(..5), rng.usize(..5), rng.u8(..20));
                match (kind, slots.get_disjoint_mut([a, b])) {
                    (0..7, Ok([slot, _])) => {
                        let values = vec![tag; rng.usize(1..900)];
                        *slot = Some((s.array_from(&values)?, values));
                    }
                    (7, Ok([Some((array, _)), _])) => drop(s.pointer_table([array.view_mut()])?),
                    (8, _) if inner.is_some() && seed % 3 == 0 => {
                        nested += 1;
                        s.replay(inner.as_ref().unwrap())?;
                    }
                    (9.., Ok([Some((from, values)), Some((to, expected))])) => {
                        let len = from.len().min(to.len());
                        expected[..len].copy_from_slice(&values[..len]);
                        match kind {
                            9 => s.copy(&from.slice(..len)?, &mut to.slice_mut(..len)?)?,
                            _ => relay(s, from, to, rng.bool())?,
                        }
                    }
                    _ => {}
                }
            }
            Ok(())
        };
        let graph = device.capture_with(CaptureOptions::new().pool(&pool), steps)?;
        copied += graph.nodes().filter(|&name| name == "copy").count();
        stream.replay(&graph)?;
        inner.iter().try_for_each(|inner| stream.replay(inner))?;
        for (array, expected) in slots.iter().flatten() {
            assert_eq!(read(&stream, array), *expected, "seed {seed}");
        }
        inner = (seed % 10 != 9 && seed % 3 != 0).then_some(graph);
    }
    assert!(copied > 300 && nested > 100, "{copied} copies, {nested} nested replays");
    Ok(())
}
