//! Large numbers of nodes, views, blocks and futures, in the orders that are hardest on the runtime.
//!
//! These check results and counts. The `scaling` report of the benchmarks times the same work.

use std::collections::BTreeSet;
use std::future::Future;
use std::pin::Pin;
use std::task::{Context, Waker};

use anabranch::{Array, Result};

use crate::common::{Kernels, block_on, device, mapping_device, read, stall, streams};

#[test]
fn a_graph_that_reads_all_the_rows_written_so_far_is_a_chain() -> Result<()> {
    const ROWS: usize = 2500;
    let device = device();
    let (kernels, stream) = (Kernels::load(&device), device.streams().compute());
    let (mut rows, mut sum) = (stream.zeros::<i32>(ROWS)?, stream.array_from(&[1])?);
    let graph = device.capture(|s| {
        (0..ROWS).try_for_each(|t| {
            s.copy(&sum, &mut rows.slice_mut(t..=t)?)?;
            kernels.total(s, &rows.slice(..=t)?, &mut sum)
        })
    })?;
    assert!(graph.edges().eq((1..2 * ROWS).map(|node| (node - 1, node))));
    stream.replay(&graph)?;
    let (mut total, mut next) = (0i32, 1i32);
    for row in read(&stream, &rows) {
        assert_eq!(row, next);
        total = total.wrapping_add(row);
        next = next.wrapping_add(total);
    }
    Ok(())
}

#[test]
fn a_backward_pass_frees_the_temporaries_that_the_forward_pass_kept() -> Result<()> {
    const LAYERS: i32 = 5000;
    let device = device();
    let (kernels, stream) = (Kernels::load(&device), device.streams().compute());
    let (input, mut sum) = (stream.zeros::<i32>(1)?, stream.zeros::<i32>(1)?);
    let graph = device.capture(|s| {
        let mut kept = Vec::new();
        for _ in 0..LAYERS {
            let mut next = s.alloc(1)?;
            kernels.plus(s, kept.last().unwrap_or(&input), &mut next, 1)?;
            kept.push(next);
        }
        kept.into_iter().rev().try_for_each(|activation| kernels.total(s, &activation, &mut sum))
    })?;
    assert_eq!(graph.edges().count(), 2 * LAYERS as usize - 1);
    assert_eq!(graph.temporary_bytes(), 256 * LAYERS as usize);
    stream.replay(&graph)?;
    assert_eq!(read(&stream, &sum), [LAYERS * (LAYERS + 1) / 2]);
    Ok(())
}

#[test]
fn disjoint_views_in_any_order_wait_for_nothing() -> Result<()> {
    const VIEWS: usize = 100_000;
    let device = device();
    let streams = streams::<8>(&device);
    let mut x = streams[0].alloc::<u32>(VIEWS)?;
    let mut order = Vec::from_iter(0..VIEWS);
    fastrand::Rng::with_seed(0).shuffle(&mut order);
    for (at, stream) in order.into_iter().zip(streams.iter().cycle()) {
        stream.fill(&mut x.slice_mut(at..=at)?, at as u32)?;
    }
    assert_eq!(device.counters().waits, 0);
    assert!(read(&streams[0], &x).into_iter().eq(0..VIEWS as u32));
    Ok(())
}

#[test]
fn a_fragmented_pool_places_large_arrays_and_still_fills_its_gaps() -> Result<()> {
    let device = device();
    let stream = device.streams().compute();
    let allocate =
        |count, len| -> Result<Vec<Array<u8>>> { (0..count).map(|_| stream.alloc(len)).collect() };
    let _fragments = Vec::from_iter(allocate(200_000, 256)?.into_iter().step_by(2));
    let _large = allocate(20_000, 16 << 10)?;
    let reserved = device.memory().reserved;
    let _refill = allocate(100_000, 256)?;
    let memory = device.memory();
    assert_eq!((memory.live, memory.reserved), (200_000 * 256 + 20_000 * (16 << 10), reserved));
    assert!(memory.reserved < memory.live + memory.live / 10);
    Ok(())
}

#[test]
fn thousands_of_growable_arrays_take_over_each_others_addresses() -> Result<()> {
    let device = mapping_device(|_| {});
    let stream = device.streams().compute();
    let addresses = || -> Result<BTreeSet<usize>> {
        let arrays = (0..10_000).map(|_| stream.alloc_growable::<u8>(0, 1));
        let mut arrays = arrays.collect::<Result<Vec<_>>>()?;
        arrays.iter_mut().map(|x| Ok(stream.lend::<u8, _>(x)?.as_ptr().addr())).collect()
    };
    let first = addresses()?;
    assert!(first.len() == 10_000 && first == addresses()?);
    Ok(())
}

#[test]
fn thirty_thousand_pending_futures_all_resolve() -> Result<()> {
    let [stream] = streams(&device());
    let mut x = stream.full(1, 1)?;
    let stalled = stall(&stream);
    stream.fill(&mut x, 2)?;
    let mut futures = Vec::from_iter((0..30_000).map(|_| x.ready()));
    for future in &mut futures {
        assert!(Pin::new(future).poll(&mut Context::from_waker(Waker::noop())).is_pending());
    }
    stalled.open_soon();
    futures.into_iter().rev().try_for_each(block_on)
}
