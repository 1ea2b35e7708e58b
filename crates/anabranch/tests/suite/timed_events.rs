//! Events that measure the device's time. A stall sets the least time, and the host's clock the most.

use std::time::{Duration, Instant};

use anabranch::{ErrorKind, Result};

use crate::auto_graphs::{count, until_replayed};
use crate::common::{cpu, device, read, stall, streams};

/// Half of what `open_soon` waits.
const LEAST: Duration = Duration::from_millis(10);

#[test]
fn the_time_is_the_devices_and_asking_waits_for_it() -> Result<()> {
    let device = device();
    let [one, other] = streams(&device);
    // Later rounds get the timers that earlier ones dropped.
    for stream in [&one, &other, &one] {
        let began = Instant::now();
        let start = one.record_timed_event()?;
        start.wait()?;
        let stalled = stall(stream);
        let end = stream.record_timed_event()?;
        assert!(!end.is_done()?);
        stalled.open_soon();
        let time = end.duration_since(&start)?;
        assert!(LEAST <= time && time <= began.elapsed() + LEAST, "{time:?}");
        assert_eq!(end.duration_since(&start)?, time);
        assert_eq!([start.duration_since(&end)?, end.duration_since(&end)?], [Duration::ZERO; 2]);
    }
    Ok(())
}

#[test]
fn asking_waits_for_the_start_too_but_not_for_later_work() -> Result<()> {
    let device = device();
    let [one, other] = streams(&device);
    let (start, end) = (one.record_timed_event()?, one.record_timed_event()?);
    let stalled = stall(&one);
    end.duration_since(&start)?;
    let (late, early) = (one.record_timed_event()?, other.record_timed_event()?);
    early.wait()?;
    stalled.open_soon();
    assert_eq!(early.duration_since(&late)?, Duration::ZERO);
    assert!(late.is_done()?);
    Ok(())
}

#[test]
fn events_outlive_their_stream_and_device_handle_on_another_thread() -> Result<()> {
    let device = device();
    let [stream] = streams(&device);
    let start = stream.record_timed_event()?;
    start.wait()?;
    let stalled = stall(&stream);
    let end = stream.record_timed_event()?;
    drop((stream, device));
    stalled.open_soon();
    assert!(std::thread::spawn(move || end.duration_since(&start)).join().unwrap()? >= LEAST);
    Ok(())
}

#[test]
fn an_event_that_is_dropped_before_it_happens_does_not_change_a_later_one() -> Result<()> {
    let device = device();
    let [held, free] = streams(&device);
    let start = free.record_timed_event()?;
    let stalled = stall(&held);
    drop(held.record_timed_event()?);
    let end = free.record_timed_event()?;
    let time = end.duration_since(&start)?;
    stalled.open();
    held.synchronize()?;
    assert_eq!(end.duration_since(&start)?, time);
    Ok(())
}

#[test]
fn automatic_graphs_replay_all_the_work_around_timed_events() -> Result<()> {
    let device = device();
    let s = device.streams().compute();
    let (mut x, mut whole_passes) = (s.zeros(100)?, 0);
    let mut passes = 0;
    while whole_passes < 10 {
        assert!(passes < 100_000, "{:?}", device.counters());
        passes += until_replayed(&device, 1, |_| {
            let before = device.counters().replayed;
            count(&s, &mut x, 4)?;
            let start = s.record_timed_event()?;
            count(&s, &mut x, 8)?;
            let end = s.record_timed_event()?;
            count(&s, &mut x, 4)?;
            s.synchronize()?;
            assert!(end.duration_since(&start)? > Duration::ZERO);
            whole_passes += usize::from(device.counters().replayed == before + 16);
            Ok(())
        });
    }
    assert_eq!(read(&s, &x), [16 * passes; 100]);
    Ok(())
}

#[test]
fn captures_and_other_devices_are_refused() -> Result<()> {
    let device = device();
    let error = device.capture(|s| s.record_timed_event().map(drop)).unwrap_err();
    assert_eq!(*error.kind(), ErrorKind::IllegalInCapture);
    let ours = device.streams().compute().record_timed_event()?;
    let theirs = cpu().streams().compute().record_timed_event()?;
    let error = ours.duration_since(&theirs).unwrap_err();
    assert!(matches!(error.kind(), ErrorKind::WrongDevice { .. }), "{error}");
    Ok(())
}
