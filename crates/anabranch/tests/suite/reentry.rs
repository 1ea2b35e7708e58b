//! Users' code that runs within an operation, and reaches back into the library, never hangs.

use std::sync::mpsc::{Sender, channel};
use std::sync::{Barrier, Mutex};

use anabranch::{ErrorKind, Matmul, Result, Stream};
use rayon::prelude::*;

use crate::common::{blocker, device, device_with, fails, let_others_run, read, without_hanging};

#[track_caller]
fn assert_refused(result: Result<()>) {
    fails(result, "cannot use a device");
}

#[test]
fn foreign_code_is_refused_the_calls_that_need_its_own_locks() -> Result<()> {
    without_hanging(|| {
        let device = device();
        let stream = device.streams().compute();
        let (x, pinned) = (stream.zeros::<f32>(1)?, device.pinned::<f32>(1)?);
        let mut y = stream.zeros::<f32>(1)?;
        // SAFETY: the body enqueues nothing.
        unsafe {
            stream.foreign("reentry", (&x, &pinned), |_, _| {
                assert_refused(x.ready().wait());
                assert_refused(pinned.idle().wait());
                assert_refused(stream.host_function("nothing", (), |()| {}));
                assert_refused(stream.matmul(&Matmul::new(1, 1, 1), &x, &x, &mut y));
                Ok(())
            })?;
        }
        assert_eq!(read(&stream, &x), [0.0]);
        Ok(())
    })
}

#[test]
fn foreign_code_may_drop_the_hosts_guard_of_its_operand() -> Result<()> {
    without_hanging(|| {
        let device = device();
        let stream = device.streams().compute();
        let mut pinned = device.pinned_from(&[1])?;
        let guard = pinned.read()?;
        // SAFETY: the body enqueues nothing.
        unsafe { stream.foreign("drop", &pinned, move |_, _| Ok(guard[0]))? };
        stream.fill(&mut pinned, 2)?;
        assert_eq!(*pinned.read()?, [2]);
        Ok(())
    })
}

#[test]
fn a_forgotten_guard_refuses_work_only_until_the_next_exclusive_borrow() -> Result<()> {
    let device = device();
    let stream = device.streams().compute();
    let mut pinned = device.pinned_from(&[1])?;
    std::mem::forget(pinned.write()?);
    assert_eq!(*stream.duplicate(&pinned).unwrap_err().kind(), ErrorKind::HostBorrowed);
    std::mem::forget(pinned.read()?);
    assert_eq!(read(&stream, &pinned), [1]);
    assert_eq!(*stream.zero(&mut pinned).unwrap_err().kind(), ErrorKind::HostBorrowed);
    drop(pinned.write()?);
    stream.zero(&mut pinned)?;
    assert_eq!(*pinned.read()?, [0]);
    Ok(())
}

/// Whichever thread drops the function, the destructor gets its answer or an error.
#[test]
fn a_host_function_may_own_a_value_whose_destructor_uses_its_stream() -> Result<()> {
    struct Waits(Stream, Sender<Result<()>>);

    impl Drop for Waits {
        fn drop(&mut self) {
            let _ = self.1.send(self.0.record_event().and_then(|event| event.wait()));
        }
    }

    without_hanging(|| {
        let stream = device().streams().compute();
        for _ in 0..100 {
            let (sender, dropped) = channel();
            let owned = Waits(stream.clone(), sender);
            stream.host_function("own", (), move |()| _ = std::hint::black_box(&owned))?;
            if let Err(error) = dropped.recv().unwrap() {
                assert_refused(Err(error));
            }
        }
        stream.synchronize()
    })
}

#[test]
fn foreign_code_may_name_and_describe_its_operands() -> Result<()> {
    without_hanging(|| {
        let device = device_with(|config| config.track_arrays = true);
        let stream = device.streams().compute();
        let x = stream.zeros::<f32>(1)?;
        // SAFETY: the body enqueues nothing.
        let description = unsafe {
            stream.foreign("name", &x, |_, _| {
                x.set_name("weights");
                stream.set_name("main");
                Ok(format!("{x:?} {stream:?} {:?} {}", device.counters(), device.memory_report()?))
            })?
        };
        assert!(description.contains("weights"), "{description}");
        Ok(())
    })
}

#[test]
fn the_jobs_of_a_host_function_are_refused_as_it_is() -> Result<()> {
    without_hanging(|| {
        let device = device();
        let stream = device.streams().compute();
        let (own, (sender, results)) = (stream.clone(), channel());
        let wait_twice = |s: &Stream| {
            s.host_function("join", (), move |()| {
                _ = sender.send(rayon::join(|| own.synchronize(), || own.synchronize()));
            })
        };
        wait_twice.clone()(&stream)?;
        stream.replay(&device.capture(wait_twice)?)?;
        for (first, second) in results.iter().take(2) {
            assert_refused(first);
            assert_refused(second);
        }
        stream.synchronize()
    })
}

#[test]
fn a_host_function_fans_out_while_every_thread_of_rayon_waits_for_it() -> Result<()> {
    without_hanging(|| {
        let stream = device().streams().compute();
        let mut sum = stream.device().pinned_from(&[0])?;
        let gate = stream.stall()?;
        stream.host_function("sum", &mut sum, |sum| sum[0] = (1..=100).into_par_iter().sum())?;
        let (gate, all) = (Mutex::new(Some(gate)), Barrier::new(rayon::current_num_threads()));
        let waits = rayon::broadcast(|_| {
            all.wait();
            drop(gate.lock().unwrap().take());
            stream.synchronize()
        });
        waits.into_iter().collect::<Result<()>>()?;
        assert_eq!(*sum.read()?, [5050]);
        Ok(())
    })
}

#[test]
fn jobs_that_a_host_function_leaves_behind_do_not_hold_up_the_next() -> Result<()> {
    without_hanging(|| {
        let stream = device().streams().compute();
        stream.device().cpu_pool().resize(2)?;
        let mut releases = Vec::new();
        for _ in 0..5 {
            let (release, block) = blocker();
            let block = Mutex::new(Some(block));
            stream.host_function("spawn", (), move |()| {
                block.lock().unwrap().take().into_iter().for_each(rayon::spawn);
                let_others_run();
            })?;
            releases.push(release);
        }
        stream.synchronize()
    })
}

#[test]
fn work_that_an_operation_installs_in_the_cpu_pool_is_refused_as_the_operation_is() -> Result<()> {
    fn wait_in_pool(stream: &Stream) -> Result<(Result<()>, Result<()>)> {
        let wait = || stream.synchronize();
        stream.device().cpu_pool().install(|| rayon::join(wait, wait))
    }

    without_hanging(|| {
        let device = device();
        let stream = device.streams().compute();
        let (own, (sender, results)) = (stream.clone(), channel());
        let install = |s: &Stream| {
            s.host_function("install", (), move |()| _ = sender.send(wait_in_pool(&own)))
        };
        install.clone()(&stream)?;
        stream.replay(&device.capture(install)?)?;
        // SAFETY: the body enqueues nothing.
        let foreign = unsafe { stream.foreign("install", (), |_, _| wait_in_pool(&stream)) };
        for waits in results.iter().take(2).chain([foreign]) {
            let (first, second) = waits?;
            assert_refused(first);
            assert_refused(second);
        }
        wait_in_pool(&stream).and_then(|(first, second)| first.and(second))
    })
}
