//! Pinned arrays, for which the host is one more timeline.

use anabranch::{Result, StreamMerge};

use crate::common::{MIB, device, device_with, read, stall};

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
