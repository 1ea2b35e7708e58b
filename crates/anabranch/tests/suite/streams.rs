//! Stream groups, events, and what ordering costs.

use anabranch::{Config, Device, Result, StreamMerge};

use crate::common::{
    Kernels, device, device_with, has_no_events_between_streams, let_others_run, read, stall,
    streams,
};

/// Sends a few batches through the upload, compute, device-to-device and download streams.
fn pipeline(device: &Device) -> Result<Vec<Vec<i32>>> {
    let (group, mut results) = (device.streams(), Vec::new());
    let (mut x, mut y) = (group.upload().alloc(3)?, group.compute().alloc(3)?);
    for batch in 0..4 {
        group.upload().upload(&[batch, 10 * batch, 100 * batch], &mut x)?;
        group.compute().add_scalar(&mut x, 1)?;
        group.device_to_device(batch as usize).copy(&x, &mut y)?;
        results.push(group.download().to_vec(&y)?);
    }
    results.into_iter().map(|result| result.wait()).collect()
}

#[test]
fn all_eight_merges_give_the_same_result_and_make_no_merged_stream() -> Result<()> {
    for bits in 0..8 {
        let flags = [1, 2, 4].map(|bit| bits & bit != 0);
        let [host_to_device, device_to_host, device_to_device] = flags;
        let merge = StreamMerge { host_to_device, device_to_host, device_to_device };
        let device = device_with(|config| config.merge = merge);
        let group = device.streams();
        let copying = [group.upload(), group.download(), group.device_to_device(0)];
        assert_eq!(copying.map(|stream| stream == group.compute()), flags);
        assert_eq!(pipeline(&device)?, [[1, 1, 1], [2, 11, 101], [3, 21, 201], [4, 31, 301]]);
        assert_eq!(device.counters().streams, 4 - u64::from(u8::count_ones(bits)));
    }
    Ok(())
}

#[test]
fn a_merged_stream_costs_no_event() -> Result<()> {
    for (which, merged) in (0..3).flat_map(|which| [(which, true), (which, false)]) {
        let device = device_with(|Config { merge, .. }| {
            *merge = StreamMerge::default();
            *[&mut merge.host_to_device, &mut merge.device_to_host, &mut merge.device_to_device]
                [which] = merged;
        });
        let (group, compute) = (device.streams(), device.streams().compute());
        let copying = &[group.upload(), group.download(), group.device_to_device(0)][which];
        let x = compute.full(3, 1)?;
        assert_eq!(read(&compute, &copying.duplicate(&x)?), [1; 3]);
        let counters = device.counters();
        assert_eq!([has_no_events_between_streams(&device), counters.waits == 0], [merged; 2]);
    }
    Ok(())
}

#[test]
fn one_stream_needs_no_event() -> Result<()> {
    let device = device();
    let (kernels, s) = (Kernels::load(&device), device.streams().compute());
    for round in 0..20 {
        let (x, mut y) = (s.array_from(&[round; 100])?, s.alloc(100)?);
        kernels.plus(&s, &x, &mut y, 1)?;
        s.replay(&device.capture(|s| s.add_scalar(&mut y, 1))?)?;
        assert_eq!(read(&s, &y), [round + 2; 100]);
    }
    let counters = device.counters();
    assert_eq!([counters.operations, counters.waits], [80, 0]);
    assert!(has_no_events_between_streams(&device), "{counters:?}");
    Ok(())
}

#[test]
fn a_wait_is_issued_only_when_nothing_implies_it() -> Result<()> {
    let device = device();
    let (kernels, [a, b, c]) = (Kernels::load(&device), streams(&device));
    let [mut x, mut y, mut z] = [&a, &b, &c].map(|s| s.zeros::<i32>(1).unwrap());
    device.synchronize()?;
    let (stalled, before) = (stall(&a), device.counters());
    let waits = || device.counters().waits - before.waits;
    kernels.plus(&b, &x, &mut y, 0)?;
    assert_eq!(waits(), 0, "the host knows that x is ready");
    a.fill(&mut x, 1)?;
    let start = waits();
    kernels.plus(&b, &x, &mut y, 1)?;
    kernels.plus(&b, &x, &mut y, 2)?;
    assert_eq!(waits() - start, 1, "b has already waited for a");
    kernels.plus(&c, &y, &mut z, 1)?;
    kernels.total(&c, &x, &mut z)?;
    assert_eq!(waits() - start, 2, "c has waited for a through b");
    let after = device.counters();
    assert!(after.event_records - before.event_records <= after.operations - before.operations);
    stalled.open();
    assert_eq!(read(&c, &z), [5]);
    Ok(())
}

#[test]
fn there_are_one_to_four_device_to_device_streams() {
    for count in 1..=4 {
        let group = device_with(|config| config.copy_streams = count).streams();
        let same = |index| group.device_to_device(index) == group.device_to_device(1);
        assert!((0..12).all(|index| same(index) == (index % count == 1 % count)));
    }
}

#[test]
fn events_order_what_arrays_do_not() -> Result<()> {
    let device = device();
    let [a, b, c] = streams(&device);
    let before = a.record_event()?;
    let stalled = stall(&a);
    let after = a.record_event()?;
    b.wait_event(&after)?;
    c.wait_event(&before)?;
    c.synchronize()?;
    c.wait_for(&b)?;
    let_others_run();
    assert!(before.is_done()? && !after.is_done()? && !b.is_idle()? && !c.is_idle()?);
    stalled.open_soon();
    c.synchronize()?;
    assert!(after.is_done()? && a.is_idle()?);
    after.wait()
}

#[test]
fn a_new_stream_never_inherits_a_dropped_ones_work() -> Result<()> {
    let device = device();
    let [old, spare] = streams(&device);
    let mut x = spare.zeros::<i32>(1)?;
    // Leaves an idle stream to reuse, since making one may wait for the whole GPU.
    spare.synchronize()?;
    let stalled = stall(&old);
    old.fill(&mut x, 1)?;
    drop((old, spare));
    let new = device.new_stream()?;
    assert_eq!(read(&new, &new.full(1, 2)?), [2]);
    stalled.open();
    assert_eq!(read(&device.new_urgent_stream()?, &x), [1]);
    Ok(())
}

#[test]
fn debug_sync_finishes_each_operation_before_returning() -> Result<()> {
    let device = device_with(|config| config.debug_sync = true);
    let s = device.streams().compute();
    let done = std::sync::Arc::new(std::sync::OnceLock::new());
    let mark = done.clone();
    s.host_function("slow", (), move |()| {
        let_others_run();
        mark.get_or_init(|| ());
    })?;
    assert!(done.get().is_some());
    let mut x = s.zeros::<i32>(1)?;
    s.replay(&device.capture(|s| s.add_scalar(&mut x, 1))?)?;
    assert!(s.is_idle()?);
    Ok(())
}
