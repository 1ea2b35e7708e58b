//! The current device and stream of a thread, and numbered streams.

use anabranch::{Result, current};

use crate::common::{device, let_others_run, read, stall};

#[test]
fn each_thread_has_its_own_current_device_and_stream() -> Result<()> {
    let (mine, theirs) = (device(), device());
    current::set_device(&mine)?;
    assert_eq!(current::stream()?, mine.streams().compute());
    let switched = current::switch_stream(3)?;
    let other = || -> Result<_> {
        current::set_device(&mine)?;
        assert_eq!(current::stream()?, mine.streams().compute());
        current::set_stream(&theirs.streams().upload())?;
        assert_eq!(current::device()?, theirs);
        current::switch_stream(3)
    };
    let their_third = std::thread::scope(|scope| scope.spawn(other).join().unwrap())?;
    assert_eq!((current::device()?, current::stream()?), (mine.clone(), switched.clone()));
    assert!(switched == mine.numbered_stream(3)? && switched != their_third);
    Ok(())
}

#[test]
fn switching_adds_no_order_and_waiting_does() -> Result<()> {
    current::set_device(&device())?;
    let mut x = current::switch_stream(0)?.zeros::<i32>(1)?;
    let stalled = stall(&current::switch_stream(1)?);
    current::switch_stream(0)?.add_scalar(&mut x, 1)?;
    current::wait_stream(7)?;
    assert_eq!(read(&current::stream()?, &x), [1]);
    current::wait_stream(1)?;
    let_others_run();
    assert!(!current::stream()?.is_idle()?);
    stalled.open();
    current::stream()?.synchronize()
}

#[test]
fn numbered_streams_and_waits_have_no_limit() -> Result<()> {
    current::set_device(&device())?;
    let mut x = current::stream()?.zeros::<i32>(1)?;
    let number = |turn: usize| turn % 40 * (usize::MAX / 40);
    for turn in 1..=2000 {
        current::switch_stream(number(turn))?;
        current::wait_stream(number(turn - 1))?;
        current::stream()?.add_scalar(&mut x, 1)?;
    }
    assert_eq!(read(&current::stream()?, &x), [2000]);
    Ok(())
}

#[test]
fn switching_and_waiting_work_in_a_capture() -> Result<()> {
    let device = device();
    current::set_device(&device)?;
    let graph = device.capture(|s| {
        current::set_stream(s)?;
        let x = current::switch_stream(1)?.full(2, 1)?;
        current::switch_stream(0)?;
        current::wait_stream(1)?;
        current::stream()?.duplicate(&x)
    })?;
    assert_eq!(device.counters().operations, 0);
    current::stream()?.replay(&graph)?;
    assert_eq!(read(&current::stream()?, graph.output()), [1; 2]);
    Ok(())
}
