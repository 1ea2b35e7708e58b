//! Auxiliary streams.

use anabranch::{Error, Result};

use crate::common::{
    device, device_with, fails, has_no_events_between_streams, in_child, let_others_run, read,
    stall, streams,
};

#[test]
fn an_auxiliary_stream_starts_after_its_primarys_earlier_work() -> Result<()> {
    let [main] = streams(&device());
    let stalled = stall(&main);
    let aux = main.aux()?;
    let x = aux.full(2, 1)?;
    let_others_run();
    assert!(*aux != main && !aux.is_idle()?);
    stalled.open();
    assert_eq!(read(&aux, &x), [1; 2]);
    Ok(())
}

#[test]
fn the_primary_runs_beside_the_guard_and_joins_once_when_it_drops() -> Result<()> {
    let device = device();
    let [main] = streams(&device);
    let aux = main.aux()?;
    let stalled = stall(&aux);
    // Moving the guard, even to another thread, does not join.
    let aux = std::thread::spawn(|| aux).join().unwrap();
    assert_eq!(read(&main, &main.full(2, 1)?), [1; 2]);
    let waits = device.counters().waits;
    drop(aux);
    let_others_run();
    assert!(!main.is_idle()? && device.counters().waits == waits + 1);
    stalled.open();
    main.synchronize()
}

#[test]
fn overwriting_a_guard_joins_the_old_one() -> Result<()> {
    let [main] = streams(&device());
    let mut aux = main.aux()?;
    let stalled = stall(&aux);
    aux = main.aux()?;
    let_others_run();
    assert!(!main.is_idle()?);
    aux.synchronize()?;
    stalled.open();
    aux.join()
}

#[test]
fn the_closure_form_joins_even_after_an_error() -> Result<()> {
    let [main] = streams(&device());
    assert_eq!(read(&main, &main.with_aux(|aux| aux.full(2, 3))?), [3; 2]);
    let mut stalled = None;
    let result = main.with_aux(|aux| {
        stalled = Some(stall(aux));
        Err::<(), _>(Error::other("gave up"))
    });
    fails(result, "gave up");
    let_others_run();
    assert!(!main.is_idle()?);
    stalled.unwrap().open();
    main.synchronize()
}

#[test]
fn auxiliary_streams_nest_coexist_and_are_pooled() -> Result<()> {
    let device = device();
    let main = device.streams().compute();
    let (mut x, before) = (main.zeros::<i32>(2)?, device.counters().streams);
    for _ in 0..50 {
        let (first, second) = (main.aux()?, main.aux()?);
        let inner = first.aux()?;
        assert!(*first != *second && *inner != *first && *inner != *second);
        [&main, &first, &second, &inner].iter().try_for_each(|s| s.add_scalar(&mut x, 1))?;
    }
    assert_eq!(read(&main, &x), [200; 2]);
    assert_eq!(device.counters().streams, before + 3);
    Ok(())
}

#[test]
fn with_one_worker_stream_the_auxiliary_is_the_primary() -> Result<()> {
    let device = device_with(|config| config.worker_streams = 1);
    let (main, before) = (device.streams().compute(), device.counters().streams);
    let aux = main.aux()?;
    let x = aux.full(2, 1)?;
    assert_eq!(*aux, main);
    drop(aux);
    assert_eq!(read(&main, &x), [1; 2]);
    assert!(has_no_events_between_streams(&device));
    assert_eq!(device.counters().streams, before);
    Ok(())
}

#[test]
fn mxnets_variable_turns_forking_off() {
    in_child(&[("MXNET_GPU_WORKER_NSTREAMS", "1"), ("ANABRANCH_DEVICE", "cpu")], || {
        let main = device().streams().compute();
        assert_eq!(*main.aux().unwrap(), main);
    });
}
