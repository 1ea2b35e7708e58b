//! A capture records its stream and that stream's forks. All other work runs.

use std::sync::Mutex;

use anabranch::{Array, Error, ErrorKind, OwnedViewMut, Result, Stream};
use rayon::prelude::*;

use crate::common::{MIB, block_on, device, fails, read, streams};

fn on_another_thread<R: Send>(work: impl FnOnce() -> R + Send) -> R {
    std::thread::scope(|scope| scope.spawn(work).join().unwrap())
}

fn pool(threads: usize) -> rayon::ThreadPool {
    rayon::ThreadPoolBuilder::new().num_threads(threads).stack_size(64 << 20).build().unwrap()
}

/// Checks that the error names the operation outside the capture, and the recorded one if any.
#[track_caller]
fn assert_outside<T>(result: Result<T>, outside: &str, step: Option<&str>) {
    let error = fails(result, "issue it to the stream that the capture's closure is given");
    let ErrorKind::OutsideCapture { operation, recorded, .. } = error.kind() else {
        panic!("{error}")
    };
    let name = |text: &String| text.split_once(&format!(" at {}", file!())).unwrap().0.to_owned();
    let quoted = |name| format!("`{name}`");
    assert_eq!((name(operation), recorded.as_ref().map(name)), (quoted(outside), step.map(quoted)));
}

#[test]
fn a_stream_that_waits_for_a_capture_records_until_it_ends() -> Result<()> {
    let device = device();
    let [a, b, c] = streams(&device);
    let mut x = a.zeros::<i32>(2)?;
    let graph = device.capture(|s| {
        a.wait_for(s)?;
        a.add_scalar(&mut x, 1)?;
        let event = a.record_event()?;
        b.wait_event(&event)?;
        on_another_thread(|| b.add_scalar(&mut x, 10))?;
        on_another_thread(|| c.wait_for(&b))?;
        c.with_aux(|aux| aux.add_scalar(&mut x, 100))?;
        s.wait_event(&c.record_event()?)?;
        assert_eq!(*c.synchronize().unwrap_err().kind(), ErrorKind::IllegalInCapture);
        Ok(event)
    })?;
    assert_eq!((graph.nodes().len(), read(&b, &x)), (3, vec![0; 2]));
    c.replay(&graph)?;
    a.add_scalar(&mut x, 1000)?;
    assert_eq!(read(&b, &x), [1111; 2]);
    assert_eq!(*a.wait_event(graph.output()).unwrap_err().kind(), ErrorKind::IllegalInCapture);
    Ok(())
}

#[test]
fn a_fork_joins_one_capture_of_its_own_device_and_leaves_one_that_fails() -> Result<()> {
    let (device, elsewhere) = (device(), device().streams().compute());
    let [fork] = streams(&device);
    let capture = device.capture(|outer| {
        fork.wait_for(outer)?;
        fails(elsewhere.wait_for(outer), "in a capture");
        fails(device.capture(|inner| fork.wait_for(inner)), "in a capture");
        fails(device.capture(|inner| outer.wait_for(inner)), "in a capture");
        Err::<(), _>(Error::other("no luck"))
    });
    fails(capture, "no luck");
    assert_eq!(read(&fork, &fork.full(1, 7)?), [7]);
    Ok(())
}

#[test]
fn a_new_stream_does_not_inherit_the_capture_of_a_dropped_fork() -> Result<()> {
    let device = device();
    let graph = device.capture(|s| {
        device.new_stream()?.wait_for(s)?;
        let new = device.new_stream()?;
        assert_eq!(read(&new, &new.full(1, 7)?), [7]);
        s.zeros::<i32>(1)
    })?;
    assert!(graph.nodes().eq(["zeros"]));
    Ok(())
}

#[test]
fn forking_a_standard_stream_takes_no_work_from_other_threads_or_jobs() -> Result<()> {
    let device = device();
    let compute = || device.streams().compute();
    let runs = || assert_eq!(read(&compute(), &compute().full(1, 7).unwrap()), [7]);
    let mut x = compute().zeros::<i32>(1)?;
    let graph = device.capture(|s| {
        let fork = compute();
        fork.wait_for(s)?;
        on_another_thread(|| fork.add_scalar(&mut x, 1))?;
        on_another_thread(runs);
        compute().add_scalar(&mut x, 10)
    })?;
    let in_pool = pool(1).install(|| {
        device.capture(|s| {
            let fork = compute();
            fork.wait_for(s)?;
            rayon::scope(|scope| scope.spawn(|_| runs()));
            fork.add_scalar(&mut x, 100)
        })
    })?;
    assert_eq!(read(&compute(), &x), [0]);
    compute().replay(&graph).and_then(|()| compute().replay(&in_pool))?;
    assert_eq!(read(&compute(), &x), [111]);
    Ok(())
}

#[test]
fn the_capturing_threads_other_work_runs_waits_and_captures() -> Result<()> {
    let device = device();
    let stream = device.streams().compute();
    let weights = device.pinned_from(&[5, 6])?;
    let mut left = OwnedViewMut::from(stream.zeros::<i32>(4)?);
    let mut right = left.split_off(2)?;
    let mut other_job = || -> Result<()> {
        stream.copy(&weights, &mut right)?;
        stream.replay(&device.capture(|s| s.add_scalar(&mut right, 1))?)?;
        stream.record_event()?.wait()?;
        stream.synchronize().and_then(|()| device.synchronize())?;
        block_on(weights.ready())?;
        assert_eq!((read(&stream, &right), &*weights.read()?), (vec![6, 7], &[5, 6][..]));
        Ok(())
    };
    let graph = device.capture(|s| {
        other_job()?;
        s.copy(&weights, &mut left)?;
        other_job()
    })?;
    assert_eq!((graph.nodes().len(), read(&stream, &left)), (1, vec![0; 2]));
    stream.replay(&graph)?;
    assert_eq!(read(&stream, &left), [5, 6]);
    Ok(())
}

#[test]
fn other_work_that_conflicts_with_a_capture_is_an_error_in_either_order() -> Result<()> {
    let device = device();
    let [other] = streams(&device);
    type Work<'a> = (&'a str, &'a dyn Fn(&Stream, &mut Array<i32>) -> Result<()>);
    let reads: Work = ("duplicate", &|s, x| s.duplicate(&x.slice(1..3)?).map(drop));
    let writes: Work = ("fill", &|s, x| s.fill(&mut x.slice_mut(2..)?, 1));
    for (outside, step) in [(reads, writes), (writes, reads), (writes, writes)] {
        let mut x = other.zeros::<i32>(4)?;
        let after = device.capture(|s| step.1(s, &mut x).and_then(|()| outside.1(&other, &mut x)));
        assert_outside(after, outside.0, Some(step.0));
        assert_eq!(read(&other, &x), [0; 4], "the refused call must not run");
        let before = device.capture(|s| outside.1(&other, &mut x).and_then(|()| step.1(s, &mut x)));
        assert_outside(before, outside.0, Some(step.0));
    }
    Ok(())
}

#[test]
fn replays_loans_and_large_transfers_conflict_with_a_capture_too() -> Result<()> {
    let device = device();
    let [other] = streams(&device);
    let (mut x, mut values) = (other.zeros::<u8>(9 * MIB)?, vec![1; 9 * MIB]);
    let graph = device.capture(|s| s.fill(&mut x, 2))?;
    let uploaded = device.capture(|s| other.upload(&values, &mut x).and(s.replay(&graph)));
    assert_outside(uploaded, "upload", Some("fill"));
    let downloaded = device.capture(|s| s.replay(&graph).and(other.download(&x, &mut values)));
    assert_outside(downloaded, "download", Some("fill"));
    let replayed = device.capture(|s| s.duplicate(&x).and(other.replay(&graph)));
    assert_outside(replayed, "replay", Some("duplicate"));
    let lent = device.capture(|s| s.replay(&graph).and(other.lend(&mut x).map(drop)));
    assert_outside(lent, "lend", Some("fill"));
    assert_eq!(other.max(&x)?.wait()?, Some(1));
    Ok(())
}

#[test]
fn a_capture_that_missed_all_its_closures_work_is_an_error() -> Result<()> {
    let device = device();
    let stream = device.streams().compute();
    let mut x = stream.zeros::<i32>(1)?;
    assert_outside(device.capture(|_| stream.add_scalar(&mut x, 1)), "add_scalar", None);
    let empty = device.capture(|_| on_another_thread(|| stream.add_scalar(&mut x, 1)))?;
    assert_eq!(empty.nodes().len(), 0);
    Ok(())
}

#[test]
fn a_capture_keeps_none_of_the_other_works_memory() -> Result<()> {
    let device = device();
    let stream = device.streams().compute();
    device.capture(|s| {
        for _ in 0..100 {
            // The capture's next array often lies where this one did, on the heap.
            drop(stream.zeros::<u8>(MIB)?);
            s.zeros::<u8>(1)?;
        }
        assert_eq!(device.memory().live, 0);
        Ok(())
    })?;
    Ok(())
}

#[test]
fn all_the_jobs_of_a_pool_run_while_some_of_them_capture() -> Result<()> {
    let device = device();
    let stream = device.streams().compute();
    let (weights, seen) = (stream.full(8, 1)?, Mutex::new(Vec::new()));
    let mut arrays = (0..2000).map(|_| stream.zeros::<i32>(8)).collect::<Result<Vec<_>>>()?;
    let job = |(index, x): (usize, &mut Array<i32>)| {
        if index % 20 != 0 {
            stream.copy(&weights, x)?;
            if index % 20 == 1 {
                let values = stream.to_vec(x)?.wait()?;
                seen.lock().unwrap().push(values);
            }
            return Ok(());
        }
        let graph = device.capture(|s| {
            // Running a waiting job here is what a parallel call does by chance.
            rayon::yield_now();
            (0..8).into_par_iter().try_for_each(|_| s.duplicate(&weights).map(drop))?;
            rayon::yield_now();
            s.copy(&weights, x)
        })?;
        assert_eq!(graph.nodes().len(), 9);
        stream.replay(&graph)
    };
    pool(4).install(|| arrays.par_iter_mut().with_max_len(1).enumerate().try_for_each(job))?;
    assert!(arrays.iter().all(|x| read(&stream, x) == [1; 8]));
    assert_eq!(seen.into_inner().unwrap(), [[1; 8]; 100]);
    Ok(())
}

#[test]
fn a_join_leaves_the_other_handles_to_the_compute_stream_running() -> Result<()> {
    let device = device();
    let [side] = streams(&device);
    let (mut x, mut y) = (side.zeros::<i32>(1)?, side.zeros::<i32>(1)?);
    let graph = device.capture(|s| {
        side.wait_for(s)?;
        side.add_scalar(&mut x, 1)?;
        s.wait_for(&side)?;
        device.streams().compute().add_scalar(&mut y, 1)
    })?;
    assert_eq!((graph.nodes().len(), read(&side, &y)), (1, vec![1]));
    Ok(())
}

#[test]
fn a_capture_that_joins_work_which_it_did_not_fork_is_refused() -> Result<()> {
    let device = device();
    let [side] = streams(&device);
    let (x, mut y, mut z) = (side.zeros::<i32>(1)?, side.alloc(1)?, side.alloc(1)?);
    let captured = device.capture(|s| {
        s.copy(&x, &mut y)?;
        side.copy(&x, &mut z)?;
        s.wait_for(&side)
    });
    assert_outside(captured, "copy", Some("wait_for"));
    Ok(())
}

#[test]
fn a_thread_of_a_pool_refuses_to_make_a_capturing_stream_current() {
    let device = device();
    fails(pool(1).install(|| device.capture(anabranch::current::set_stream)), "other jobs");
}
