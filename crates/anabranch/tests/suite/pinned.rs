//! Pinned arrays, for which the host is one more timeline.

use anabranch::{ErrorKind, Result, StreamMerge};

use crate::common::{Kernels, MIB, device, device_with, fails, read, stall};

#[test]
fn rewriting_a_pinned_input_waits_for_its_upload() -> Result<()> {
    let device = device();
    let upload = device.streams().upload();
    let (mut host, mut slots) = (device.pinned::<i32>(1)?, upload.full(8, -1)?);
    stall(&upload).open_soon();
    for i in 0..8 {
        host.write()?[0] = i as i32;
        upload.copy(&host, &mut slots.slice_mut(i..=i)?)?;
    }
    assert_eq!(read(&upload, &slots), [0, 1, 2, 3, 4, 5, 6, 7]);
    Ok(())
}

#[test]
fn the_pinned_pool_never_hands_out_a_pending_block() -> Result<()> {
    let device = device();
    let upload = device.streams().upload();
    let mut slots = upload.full(8, -1)?;
    let stalled = stall(&upload);
    for i in 0..8 {
        upload.copy(&device.pinned_from(&[i as i32])?, &mut slots.slice_mut(i..=i)?)?;
    }
    stalled.open();
    assert_eq!(read(&upload, &slots), [0, 1, 2, 3, 4, 5, 6, 7]);
    Ok(())
}

#[test]
fn reading_a_download_waits_until_it_has_landed() -> Result<()> {
    for merge in [StreamMerge::ALL, StreamMerge::default()] {
        let device = device_with(|config| config.merge = merge);
        let (compute, download) = (device.streams().compute(), device.streams().download());
        let (mut host, mut x) = (device.pinned_from(&[0; 100])?, compute.alloc(100)?);
        let stalled = stall(&compute);
        compute.fill(&mut x, 5)?;
        download.copy(&x, &mut host)?;
        stalled.open_soon();
        assert_eq!(*host.read()?, [5; 100]);
    }
    Ok(())
}

#[test]
fn pinning_reserves_little_more_than_was_asked() -> Result<()> {
    let device = device();
    let first = device.pinned::<u8>(130 * MIB)?;
    assert!((130 * MIB..=140 * MIB).contains(&device.pinned_memory().reserved));
    drop(first);
    let mut second = device.pinned::<u8>(190 * MIB)?;
    second.write()?.fill(7);
    assert_eq!(second.read()?[190 * MIB - 1], 7);
    drop(second);
    assert!(device.trim_pinned()? >= 190 * MIB);
    assert_eq!(device.pinned_memory().reserved, 0);
    Ok(())
}

#[test]
fn work_that_conflicts_with_a_host_borrow_is_refused() -> Result<()> {
    let device = device();
    let stream = device.streams().compute();
    let (mut host, mut x) = (device.pinned_from(&[1, 2])?, stream.zeros(2)?);
    let writes = device.capture(|s| s.fill(&mut host, 7))?;
    let reads = device.capture(|s| s.copy(&host, &mut x))?;

    let reading = host.read()?;
    stream.replay(&reads)?;
    assert_eq!(stream.replay(&writes).unwrap_err().kind(), &ErrorKind::HostBorrowed);
    assert_eq!(*reading, [1, 2]);
    drop(reading);

    std::mem::forget(host.write()?);
    assert_eq!(stream.copy(&host, &mut x).unwrap_err().kind(), &ErrorKind::HostBorrowed);
    drop(host.write()?);
    stream.replay(&writes)?;
    assert_eq!((host.read()?.to_vec(), read(&stream, &x)), (vec![7, 7], vec![1, 2]));
    Ok(())
}

#[test]
fn the_host_reads_beside_a_pending_upload() -> Result<()> {
    let device = device();
    let stream = device.streams().upload();
    let (host, mut x) = (device.pinned_from(&[1, 2])?, stream.zeros(2)?);
    let stalled = stall(&stream);
    stream.copy(&host, &mut x)?;
    assert_eq!(*host.read()?, [1, 2]);
    assert!(host.ready().is_ready()? && !host.idle().is_ready()?);
    stalled.open();
    host.idle().wait()
}

#[test]
fn kernels_use_pinned_memory_directly() -> Result<()> {
    let device = device();
    let (x, mut y) = (device.pinned_from(&[1, 2, 3])?, device.pinned(3)?);
    Kernels::load(&device).plus(&device.streams().compute(), &x, &mut y, 10)?;
    assert_eq!(*y.read()?, [11, 12, 13]);
    assert_eq!(device.memory().reserved, 0);
    Ok(())
}

#[test]
fn a_reserved_pinned_pool_serves_pieces_that_do_not_overlap() -> Result<()> {
    let device = device();
    device.reserve_pinned(16 * MIB)?;
    let reserved = device.pinned_memory();
    let sizes = [1, 512, 513, 70_000, MIB, 5 * MIB + 1, 3 * MIB, 512];
    let piece = |(value, len)| device.pinned_from(&vec![value; len]);
    let mut pieces: Vec<_> = (1u8..).zip(sizes).map(piece).collect::<Result<_>>()?;
    assert_eq!(device.pinned_memory().driver_allocations, reserved.driver_allocations);
    pieces.extend([piece((9, 20 * MIB))?, piece((10, 6 * MIB))?]);
    for (value, piece) in (1..).zip(&pieces) {
        assert!(piece.read()?.iter().all(|&byte| byte == value));
    }
    drop(pieces);
    device.trim_pinned()?;
    assert_eq!([reserved.reserved, device.pinned_memory().reserved], [16 * MIB, 0]);
    Ok(())
}

#[test]
fn the_pinned_limit_holds_and_can_be_taken_at_once() -> Result<()> {
    let device = device_with(|config| {
        (config.pinned_limit, config.pinned_growth) = (Some(8 * MIB), false);
    });
    assert_eq!(device.pinned_memory().reserved, 8 * MIB);
    fails(device.pinned::<u8>(9 * MIB), "out of pinned memory");
    fails(device.reserve_pinned(9 * MIB), "out of pinned memory");
    assert_eq!(device.pinned::<u8>(8 * MIB)?.len(), 8 * MIB);
    assert_eq!(device.pinned_memory().peak_reserved, 8 * MIB);
    Ok(())
}

#[test]
fn a_shared_array_is_written_only_while_no_other_guard_lives() -> Result<()> {
    let device = device();
    let (stream, mut x) = (device.streams().compute(), device.pinned_from(&[1, 2])?);
    let is_refused = |error: anabranch::Error| *error.kind() == ErrorKind::HostBorrowed;
    let reading = x.read()?;
    assert!(is_refused(x.try_write().unwrap_err()));
    drop(reading);

    let mut writing = x.try_write()?;
    writing[0] = 3;
    assert!(is_refused(x.read().unwrap_err()) && is_refused(x.try_write().unwrap_err()));
    assert!(is_refused(stream.duplicate(&x).unwrap_err()));
    drop(writing);
    assert_eq!(stream.to_vec(&x)?.wait()?, [3, 2]);

    std::mem::forget(x.try_write()?);
    x.write()?[1] = 4;
    assert_eq!(*x.read()?, [3, 4]);
    Ok(())
}
