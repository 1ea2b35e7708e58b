//! The device pool.

use anabranch::{Device, ErrorKind, MemoryLimit, Resize, Result};

use crate::common::{Kernels, MIB, device_with, read, stall, streams};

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
    let device = limited(1024 * MIB);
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
