//! Captures take ordinary code, and no mistake in one harms the device.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::OnceLock;
use std::sync::mpsc::channel;

use anabranch::{Array, Device, Error, ErrorKind, Resize, Result, Stream};

use crate::common::{MIB, block_on, device, fails, read, streams};

#[test]
fn arrays_stay_ordered_before_and_after_a_capture() -> Result<()> {
    let device = device();
    let [a, b] = streams(&device);
    for _ in 0..2 {
        let mut x = b.zeros::<i32>(100)?;
        let graph = device.capture(|s| a.wait_for(s).and_then(|()| a.add_scalar(&mut x, 1)))?;
        (0..3).try_for_each(|_| a.replay(&graph))?;
        assert_eq!(read(&b, &x), [3; 100]);
        drop(graph);
    }
    Ok(())
}

#[test]
fn a_captured_upload_keeps_its_own_copy_of_the_values() -> Result<()> {
    let device = device();
    let stream = device.streams().compute();
    let mut x = stream.zeros::<i32>(3)?;
    let graph = device.capture(|s| s.upload(&Vec::from([2, 3, 5]), &mut x))?;
    for _ in 0..3 {
        let churn = |len| Ok((vec![0xFFu8; len], device.pinned_from(&vec![0xFFu8; len])?));
        let _churned: Vec<_> = (1..64).map(|n| churn(4 * n)).collect::<Result<_>>()?;
        stream.zero(&mut x)?;
        stream.replay(&graph)?;
        assert_eq!(read(&stream, &x), [2, 3, 5]);
    }
    Ok(())
}

#[test]
fn other_threads_keep_working_during_a_capture() -> Result<()> {
    let device = device();
    let [mine, theirs] = streams(&device);
    let mut x = mine.zeros::<i32>(4)?;
    let ((go, started), (done, finished)) = (channel(), channel());
    let other = std::thread::spawn(move || {
        for round in started {
            let work = || -> Result<_> {
                let (device, values) = (theirs.device(), vec![round; MIB / 4]);
                let before = device.counters().driver_allocations;
                let landed = read(&theirs, &theirs.array_from(&values)?);
                let grew = device.counters().driver_allocations >= before + 2;
                device.trim()?;
                device.trim_pinned()?;
                Ok(grew && landed == values)
            };
            done.send(work()).unwrap();
        }
    });
    for round in 0..100 {
        let graph = device.capture(|s| {
            s.add_scalar(&mut x, 1)?;
            go.send(round).unwrap();
            assert!(finished.recv().unwrap()?);
            s.add_scalar(&mut x, 10)
        })?;
        assert!(graph.nodes().eq(["add_scalar"; 2]));
        mine.replay(&graph)?;
    }
    drop(go);
    other.join().unwrap();
    assert_eq!(read(&mine, &x), [1100; 4]);
    Ok(())
}

/// Runs a capture that allocates, forks and then calls `fail`, and checks that nothing is left of it.
fn abandoned(fail: impl FnOnce(&Stream) -> Result<()>) -> std::thread::Result<Error> {
    let device: Device = device();
    let stream = device.streams().compute();
    let mut x = stream.full(4, 1).unwrap();
    let baseline = device.memory().live;
    let outcome = catch_unwind(AssertUnwindSafe(|| {
        let body = |s: &Stream| {
            let mut large = s.zeros::<u8>(64 * MIB)?;
            let aux = s.aux()?;
            aux.fill(&mut large, 1)?;
            aux.fill(&mut x, 2)?;
            fail(s)
        };
        device.capture(body).unwrap_err()
    }));
    assert_eq!(device.memory().live, baseline);
    assert_eq!(read(&stream, &x), [1; 4]);
    stream.replay(&device.capture(|s| s.add_scalar(&mut x, 2)).unwrap()).unwrap();
    assert_eq!(read(&stream, &x), [3; 4]);
    outcome
}

#[test]
fn an_error_in_a_capture_leaves_nothing_behind() {
    let error = abandoned(|_| Err(Error::other("gave up"))).unwrap();
    assert!(error.to_string().contains("gave up"));
}

#[test]
fn a_panic_in_a_capture_leaves_nothing_behind() {
    let panic = abandoned(|_| panic!("on purpose")).unwrap_err();
    assert_eq!(panic.downcast_ref(), Some(&"on purpose"));
}

#[test]
fn a_readback_in_a_capture_is_named_and_leaves_nothing_behind() {
    let error = abandoned(|s| s.to_vec(&s.zeros::<i32>(1)?).map(drop)).unwrap();
    assert_eq!((error.operation(), error.kind()), ("to_vec", &ErrorKind::IllegalInCapture));
}

#[test]
fn auxiliary_work_that_was_never_joined_is_replayed() -> Result<()> {
    let device = device();
    let stream = device.streams().compute();
    let mut x = stream.zeros::<u8>(4)?;
    let graph = device.capture(|s| {
        let large = s.full(64 * MIB, 9u8)?;
        let aux = s.aux()?;
        aux.copy(&large.slice(64 * MIB - 4..)?, &mut x)?;
        std::mem::forget(aux);
        Ok(())
    })?;
    stream.replay(&graph)?;
    assert_eq!(read(&stream, &x), [9; 4]);
    Ok(())
}

#[test]
fn every_call_that_would_wait_in_a_capture_is_refused_by_name() -> Result<()> {
    let device = device();
    let [stream] = streams(&device);
    let (mut x, mut host) = (stream.zeros::<i32>(2)?, device.pinned::<i32>(2)?);
    let event = stream.record_event()?;
    let graph = device.capture(|s| {
        s.add_scalar(&mut x, 1)?;
        s.copy(&x, &mut host)?;
        let recorded = s.record_event()?;
        for (name, result) in [
            ("download", s.download(&x, &mut [0; 2])),
            ("download_vec", s.download_vec(&x, &mut Vec::new())),
            ("min", s.min(&x).map(drop)),
            ("compare", s.compare(&x, &[0; 2]).map(drop)),
            ("synchronize", s.synchronize()),
            ("is_idle", s.is_idle().map(drop)),
            ("wait_event", s.wait_event(&event)),
            ("stall", s.stall().map(drop)),
            ("ready", x.ready().wait()),
            ("Event::wait", recorded.wait()),
            ("Event::is_done", recorded.is_done().map(drop)),
            ("Event::await", block_on(recorded.clone())),
            ("PinnedArray::read", host.read().map(drop)),
        ] {
            let error = result.expect_err(name);
            assert_eq!((error.operation(), error.kind()), (name, &ErrorKind::IllegalInCapture));
        }
        Ok(())
    })?;
    stream.replay(&graph)?;
    assert_eq!(*host.read()?, [1; 2]);
    Ok(())
}

#[test]
fn a_captures_stream_records_from_any_thread_until_the_end() -> Result<()> {
    let device = device();
    let mut x = device.streams().compute().zeros::<i32>(2)?;
    let graph = device.capture(|s| {
        std::thread::scope(|scope| scope.spawn(|| s.add_scalar(&mut x, 1)).join().unwrap())?;
        Ok(s.clone())
    })?;
    let escaped = graph.output();
    escaped.add_scalar(&mut x, 10)?;
    assert_eq!(read(escaped, &x), [10; 2]);
    escaped.replay(&graph)?;
    assert_eq!(read(escaped, &x), [11; 2]);
    Ok(())
}

#[test]
fn large_uploads_and_resizing_are_captured() -> Result<()> {
    let device = device();
    let (s, len) = (device.streams().compute(), 2 * MIB);
    let graph = device.capture(|s| {
        let mut x = s.array_from(&Vec::from_iter(0..len))?;
        s.resize(&mut x, len + 1, anabranch::Resize::Kept).map(|()| x)
    })?;
    s.replay(&graph)?;
    assert!(read(&s, graph.output()).into_iter().eq((0..len).chain([0])));
    Ok(())
}

#[test]
fn the_end_of_a_failed_capture_changes_no_length_behind_a_borrow() -> Result<()> {
    let device = device();
    for len in [2, 9] {
        let mut x = device.streams().compute().array_from(&[1, 2, 3])?;
        let (shared, mut seen) = (OnceLock::new(), None);
        let capture = device.capture(|s| {
            s.resize(&mut x, len, Resize::Kept)?;
            let borrow: &Array<i32> = shared.get_or_init(|| x);
            seen = Some((borrow, borrow.len()));
            Err::<(), _>(Error::other("no luck"))
        });
        fails(capture, "no luck");
        let (borrow, earlier) = seen.unwrap();
        assert_eq!([earlier, borrow.len(), borrow.view().len()], [len; 3]);
    }
    Ok(())
}

#[test]
fn an_array_that_a_failed_capture_resized_keeps_the_elements_that_fit() -> Result<()> {
    let device = device();
    let stream = device.streams().compute();
    let source = stream.full(5, 9)?;
    type Change<'a> = &'a dyn Fn(&Stream, &mut Array<i32>) -> Result<()>;
    let changes: [(Change, &[i32]); 5] = [
        (&|s, x| s.resize(x, 4, Resize::Kept), &[1, 2, 3, 0]),
        (
            &|s, x| s.resize(x, 2, Resize::Zeroed).and_then(|()| s.resize(x, 4, Resize::Kept)),
            &[1, 2, 0, 0],
        ),
        (&|s, x| s.assign(&source, x), &[1, 2, 3, 0, 0]),
        (&|s, x| s.assign_slice(&[4], x), &[1]),
        (&|s, x| (x.clear(), s.resize(x, 2, Resize::Kept)).1, &[0, 0]),
    ];
    for (change, left) in changes {
        drop([(); 4].map(|()| stream.full(8, -1)));
        let mut x = stream.array_from(&[1, 2, 3])?;
        let failing = |s: &Stream| change(s, &mut x).and(Err::<(), _>(Error::other("no luck")));
        fails(device.capture(failing), "no luck");
        assert_eq!(read(&stream, &x), left);

        let mut x = stream.array_from(&[1, 2, 3])?;
        let panicking = |s: &Stream| change(s, &mut x).map(|()| panic!("on purpose"));
        assert!(catch_unwind(AssertUnwindSafe(|| device.capture::<()>(panicking))).is_err());
        assert_eq!(read(&stream, &x), left);
    }
    Ok(())
}
