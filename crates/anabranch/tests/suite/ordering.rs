//! Work on several streams gives the result of running it in the order of issue, and waits for no more.

use std::future::Future;
use std::task::{Context, Waker};

use anabranch::Result;

use crate::common::{Kernels, device, let_others_run, read, stall, streams};

#[test]
fn inputs_prepared_on_one_stream_are_ready_on_another() -> Result<()> {
    let device = device();
    let (kernels, [a, b]) = (Kernels::load(&device), streams(&device));
    let mut y = b.zeros(4096)?;
    let stalled = stall(&a);
    let x = a.array_from(&Vec::from_iter(0..4096))?;
    kernels.plus(&b, &x, &mut y, 1)?;
    drop(x);
    let _reused = a.full(4096, -1)?;
    let_others_run();
    assert_eq!(device.counters().host_waits, 0);
    stalled.open();
    assert_eq!(read(&b, &y), Vec::from_iter(1..4097));
    Ok(())
}

#[test]
fn dropping_never_blocks_and_reuse_follows_every_stream() -> Result<()> {
    // With room for one array the block must be reused. With more it need not be.
    for tight in [true, false] {
        let device = crate::common::device_with(|config| {
            if tight {
                config.memory_limit = anabranch::MemoryLimit::Bytes(2 << 20);
            }
        });
        device.reserve_pinned(2 << 20)?;
        let (a, b, len) = (device.new_stream()?, device.new_stream()?, 1 << 19);
        let mut x = a.alloc::<i32>(len)?;
        let stalled = stall(&b);
        b.fill(&mut x, 9)?;
        drop(x);
        let z = a.full(len, 4)?;
        let_others_run();
        stalled.open();
        device.synchronize()?;
        assert!(read(&a, &z) == vec![4; len]);
    }
    Ok(())
}

#[test]
fn a_fast_reader_does_not_hide_a_slow_one() -> Result<()> {
    for reuse in [false, true] {
        let device = device();
        let [a, b, c] = streams(&device);
        let mut x = c.full(1000, 3)?;
        let (mut slow, mut fast) = (a.zeros(1000)?, b.zeros(1000)?);
        let stalled = stall(&a);
        a.copy(&x, &mut slow)?;
        b.copy(&x, &mut fast)?;
        b.synchronize()?;
        if reuse {
            drop(x);
            x = c.alloc(1000)?;
        }
        c.fill(&mut x, 8)?;
        let_others_run();
        stalled.open();
        assert_eq!([read(&a, &slow), read(&b, &fast), read(&c, &x)], [3, 3, 8].map(|n| [n; 1000]));
    }
    Ok(())
}

#[test]
fn a_dropped_or_forgotten_future_still_orders_its_work() -> Result<()> {
    for forget in [false, true] {
        let device = device();
        let [a, b] = streams(&device);
        let (x, mut y) = (b.full(1000, 6)?, b.zeros(1000)?);
        let stalled = stall(&a);
        a.copy(&x, &mut y)?;
        let mut future = Box::pin(a.to_vec(&x)?);
        assert!(future.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending());
        if forget {
            std::mem::forget(future);
        } else {
            drop(future);
        }
        drop(x);
        let _reused = (b.zeros::<i32>(1000)?, device.pinned_from(&[0; 1000])?);
        let_others_run();
        stalled.open();
        assert_eq!(read(&b, &y), [6; 1000]);
    }
    Ok(())
}

#[test]
fn a_forgotten_auxiliary_stream_still_orders_its_work() -> Result<()> {
    let device = device();
    let [main] = streams(&device);
    let (x, mut y) = (main.full(1000, 6)?, main.zeros(1000)?);
    let aux = main.aux()?;
    let stalled = stall(&aux);
    aux.copy(&x, &mut y)?;
    std::mem::forget(aux);
    drop(x);
    let _reused = main.zeros::<i32>(1000)?;
    let result = main.to_vec(&y)?;
    let_others_run();
    stalled.open();
    assert_eq!(result.wait()?, [6; 1000]);
    Ok(())
}

#[test]
fn a_consumer_does_not_wait_for_what_was_queued_behind_its_producer() -> Result<()> {
    let device = device();
    let (kernels, [a, b]) = (Kernels::load(&device), streams(&device));
    let (_in_use, mut y) = (a.zeros::<i32>(1)?, b.zeros(3)?);
    let x = a.array_from(&[1, 2, 3])?;
    let stalled = stall(&a);
    kernels.plus(&b, &x, &mut y, 1)?;
    assert_eq!(read(&b, &y), [2, 3, 4]);
    stalled.open();
    Ok(())
}

#[test]
fn the_halves_of_a_split_array_do_not_wait_for_each_other() -> Result<()> {
    let device = device();
    let [a, b] = streams(&device);
    let mut x = b.zeros::<i32>(6)?;
    let (mut left, mut right) = x.split_at_mut(2)?;
    let stalled = stall(&a);
    a.fill(&mut left, 1)?;
    b.fill(&mut right, 2)?;
    assert_eq!(read(&b, &right), [2; 4]);
    let whole = b.to_vec(&x)?;
    let_others_run();
    stalled.open();
    assert_eq!(whole.wait()?, [1, 1, 2, 2, 2, 2]);
    Ok(())
}
