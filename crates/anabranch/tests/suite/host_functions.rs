//! Host code as an operation.

use std::sync::Arc;
use std::sync::mpsc::channel;

use anabranch::Result;

use crate::common::{device, fails, let_others_run, read, stall, streams};

#[test]
fn a_host_function_takes_its_turn_between_device_work() -> Result<()> {
    let device = device();
    let [a, b, c] = streams(&device);
    let (mut x, mut y) = (device.pinned_from(&[0; 3])?, device.pinned_from(&[0; 3])?);
    let stalled = stall(&a);
    a.sequence(&mut x, 1)?;
    b.host_function("square", (&x, &mut y), |(x, y)| {
        y.iter_mut().zip(x).for_each(|(y, x)| *y = x * x)
    })?;
    let copied = c.duplicate(&y)?;
    let_others_run();
    stalled.open();
    assert_eq!(read(&c, &copied), [1, 4, 9]);
    Ok(())
}

#[test]
fn a_captured_host_function_runs_at_each_replay_and_is_dropped_with_its_graph() -> Result<()> {
    let device = device();
    let [s] = streams(&device);
    let (mut x, (alive, dropped)) = (device.pinned_from(&[1])?, channel::<()>());
    let graph = device.capture(|s| {
        s.add_scalar(&mut x, 1)?;
        s.host_function("double", &mut x, move |x| {
            let _kept = &alive;
            x[0] *= 2;
        })
    })?;
    s.replay(&graph)?;
    let stalled = stall(&s);
    s.replay(&graph)?;
    stalled.open_soon();
    drop(graph);
    assert_eq!(*x.read()?, [10]);
    let patience = std::time::Duration::from_secs(30);
    assert_eq!(
        dropped.recv_timeout(patience),
        Err(std::sync::mpsc::RecvTimeoutError::Disconnected)
    );
    Ok(())
}

#[test]
fn a_host_function_cannot_use_a_device() -> Result<()> {
    let device = device();
    let (s, result) = (device.streams().compute(), Arc::new(std::sync::OnceLock::new()));
    let (inner, slot) = (s.clone(), result.clone());
    s.host_function("meddle", (), move |()| drop(slot.set(inner.synchronize())))?;
    s.synchronize()?;
    fails(result.get().unwrap().clone(), "cannot use a device");
    if device.is_gpu() {
        fails(s.host_function("peek", &s.zeros::<u8>(1)?, |_| ()), "only pinned arrays");
    }
    Ok(())
}
