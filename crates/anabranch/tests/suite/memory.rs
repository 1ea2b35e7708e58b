//! The device pool.

use anabranch::{Device, ErrorKind, MemoryLimit, Resize, Result};

use crate::common::{
    Kernels, MIB, device, device_with, fails, mapping_device, read, stall, streams,
};

fn limited(bytes: usize) -> Device {
    device_with(|config| config.memory_limit = MemoryLimit::Bytes(bytes))
}

#[test]
fn memory_is_bounded_when_the_host_runs_ahead() -> Result<()> {
    let peak_after = |rounds: usize| -> Result<usize> {
        let (device, len) = (limited(128 * MIB), 8 * MIB);
        let (kernels, [a, b]) = (Kernels::load(&device), streams(&device));
        let mut sums = b.zeros::<i32>(rounds)?;
        let stalled = stall(&b);
        for i in 0..rounds {
            kernels.total(&b, &a.full(len, i as i32)?, &mut sums.slice_mut(i..=i)?)?;
        }
        assert_eq!(device.counters().host_waits, 0);
        stalled.open();
        assert_eq!(read(&b, &sums), Vec::from_iter((0..rounds).map(|i| (i * len) as i32)));
        Ok(device.memory().peak_reserved)
    };
    let peak = peak_after(100)?;
    assert!(peak <= 128 * MIB);
    assert_eq!(peak_after(8)?, peak);
    Ok(())
}

#[test]
fn a_small_survivor_does_not_pin_down_a_large_block() -> Result<()> {
    let device = mapping_device(|config| config.memory_limit = MemoryLimit::Bytes(1024 * MIB));
    let stream = device.streams().compute();
    drop(stream.alloc::<u8>(800 * MIB)?);
    let survivor = stream.full(8 * MIB, 1u8)?;
    let mut large = stream.alloc::<u8>(900 * MIB)?;
    stream.fill(&mut large.slice_mut(899 * MIB..)?, 2)?;
    assert_eq!(stream.max(&survivor)?.wait()?, Some(1));
    assert!(device.memory().peak_reserved <= 1024 * MIB);
    Ok(())
}

#[test]
fn a_growing_array_among_small_survivors_fits_the_limit() -> Result<()> {
    let device = limited(1024 * MIB);
    let stream = device.streams().compute();
    let (mut growing, mut survivors) = (stream.alloc::<u8>(0)?, Vec::new());
    for size in 10..=400 {
        stream.resize(&mut growing, size * MIB, Resize::Unspecified)?;
        survivors.push(stream.alloc::<u8>(64 << 10)?);
    }
    assert_eq!(device.memory().live, 400 * MIB + 391 * (64 << 10));
    assert!(device.memory().peak_reserved <= 1024 * MIB);
    Ok(())
}

#[test]
fn memory_with_pending_work_is_not_out_and_running_out_is_survived() -> Result<()> {
    let device = limited(256 * MIB);
    let [a, b] = streams(&device);
    let mut first = a.alloc::<u8>(200 * MIB)?;
    let stalled = stall(&a);
    a.fill(&mut first.slice_mut(..MIB)?, 1)?;
    drop(first);
    let mut second = b.alloc::<u8>(200 * MIB)?;
    b.fill(&mut second.slice_mut(..MIB)?, 2)?;
    stalled.open();

    let error = b.alloc::<u8>(300 * MIB).unwrap_err();
    let &ErrorKind::OutOfMemory { requested, live, cached, limit, .. } = error.kind() else {
        panic!("{error}");
    };
    assert_eq!([requested, live, limit], [300 * MIB, 200 * MIB, 256 * MIB]);
    assert_eq!(cached, device.memory().cached());
    assert_eq!(read(&b, &b.full(3, 7)?), [7; 3]);
    assert_eq!(b.min(&second.slice(..MIB)?)?.wait()?, Some(2));
    Ok(())
}

#[test]
fn a_stream_reuses_its_own_blocks_with_no_wait_and_no_driver_call() -> Result<()> {
    let device = device();
    let [stream] = streams(&device);
    drop(stream.alloc::<u8>(3 * MIB)?);
    let stalled = stall(&stream);
    let before = device.counters();
    for i in 0..100 {
        drop((stream.full(3 * MIB - i, 1u8)?, stream.full(1000 + 300 * i, 1u8)?));
    }
    let after = device.counters();
    stalled.open();
    assert_eq!(after.driver_allocations, before.driver_allocations);
    assert_eq!([after.waits, after.host_waits, after.event_records], [0; 3]);
    Ok(())
}

#[test]
fn blocks_split_and_coalesce() -> Result<()> {
    let device = device();
    let stream = device.streams().compute();
    drop(stream.alloc::<u8>(32 * MIB)?);
    let grown = device.memory();
    let mut parts: Vec<_> = (0..8).map(|i| stream.full(MIB, i)).collect::<Result<_>>()?;
    for (i, part) in (0..).zip(&parts) {
        assert_eq!([stream.min(part)?.wait()?, stream.max(part)?.wait()?], [Some(i); 2]);
    }
    parts.swap(1, 6);
    drop(parts);
    let _whole = stream.alloc::<u8>(32 * MIB)?;
    // The results of `min` and `max` took one page of small blocks.
    assert_eq!(device.memory().peak_reserved, grown.reserved + 2 * MIB);
    Ok(())
}

#[test]
fn statistics_follow_allocation_and_trim() -> Result<()> {
    let device = device();
    let stream = device.streams().compute();
    let (kept, dropped) = (stream.full(1000, 5u8)?, stream.zeros::<u8>(10 * MIB)?);
    drop(dropped);
    let stats = device.memory();
    assert_eq!([stats.live, stats.peak_live], [1024, 10 * MIB + 1024]);
    assert_eq!([stats.reserved, stats.cached()], [12 * MIB, 12 * MIB - 1024]);
    device.synchronize()?;
    assert_eq!(device.trim()?, 10 * MIB);
    device.reset_peaks();
    assert_eq!([device.memory().peak_live, device.memory().peak_reserved], [1024, 2 * MIB]);
    assert_eq!(read(&stream, &kept), [5; 1000]);
    Ok(())
}

#[test]
fn trim_keeps_memory_with_unfinished_work() -> Result<()> {
    let device = device();
    let stream = device.streams().compute();
    let mut x = stream.alloc::<u8>(4 * MIB)?;
    let stalled = stall(&stream);
    stream.fill(&mut x, 1)?;
    drop(x);
    assert_eq!(device.trim()?, 0);
    stalled.open();
    device.synchronize()?;
    assert_eq!((device.trim()?, device.memory().reserved), (4 * MIB, 0));
    Ok(())
}

#[test]
fn limits_are_bytes_a_share_or_what_is_free() -> Result<()> {
    let total = device().info().memory;
    let limit = |limit| device_with(|config| config.memory_limit = limit).memory().limit;
    assert_eq!(limit(MemoryLimit::Unlimited), total);
    assert_eq!(limit(MemoryLimit::Fraction(0.25)), total / 4);
    assert!(limit(MemoryLimit::FreeLess(total / 2)) <= total / 2);

    let device = device_with(|config| {
        (config.memory_limit, config.memory_growth) = (MemoryLimit::Bytes(16 * MIB), false);
    });
    assert_eq!(device.memory().reserved, 16 * MIB);
    let stream = device.streams().compute();
    let all = stream.zeros::<u8>(16 * MIB)?;
    fails(stream.alloc::<u8>(1), "out of device memory: 1 bytes requested, 16777216 live");
    drop(all);
    assert_eq!(read(&stream, &stream.full(1, 3u8)?), [3]);
    Ok(())
}
