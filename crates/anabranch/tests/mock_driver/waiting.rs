//! Long waits of the host. The stand-in aborts if it is made to wait while a flag is down, where the real
//! driver would spin.

use std::time::Duration;

use anabranch::{Out, Result};

use crate::common::{device, read};
use crate::mock::{calls, queries, with_driver};

/// How often this thread has gone to sleep.
fn sleeps() -> i64 {
    // SAFETY: zeros are a valid `rusage`, and the call stores one.
    unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        libc::getrusage(libc::RUSAGE_THREAD, &mut usage);
        usage.ru_nvcsw
    }
}

#[test]
fn a_short_wait_spins() {
    with_driver(13000, &[], || {
        let s = device().streams().compute();
        let mut x = s.array_from(&[1])?;
        // The stand-in reports work as pending twice. A sleep for another reason spoils only one try.
        let mut is_sleepless = || {
            s.add_scalar(&mut x, 1).unwrap();
            let before = sleeps();
            s.synchronize().unwrap();
            sleeps() == before
        };
        assert!((0..20).any(|_| is_sleepless()));
        Ok(())
    });
}

#[test]
fn a_wait_ends_in_the_drivers_own_only_if_kernels_may_print() {
    with_driver(13000, &[], || {
        for printer in ["none", "kernel", "foreign", "cublas"] {
            let (device, ptx) = (device(), ".entry k(.param .u64 x) { call vprintf; }");
            let group = device.streams();
            let x = group.upload().array_from(&[1])?;
            match printer {
                "kernel" => drop(device.kernel::<(Out<i32>,)>("k").ptx(ptx).load()?),
                // SAFETY: the code enqueues nothing.
                "foreign" => unsafe {
                    group.compute().foreign("k", (), |lent, ()| lent.stream().map(drop))?
                },
                // SAFETY: as above.
                "cublas" => unsafe {
                    group.upload().foreign("k", (), |lent, ()| lent.cublas().map(drop))?
                },
                _ => {}
            }
            calls();
            assert_eq!(read(&group.upload(), &x), [1]);
            assert_eq!(calls().contains("Synchronize"), printer != "none", "{printer}");
            // With a second stream in use, the host waits for an event.
            assert_eq!(read(&group.download(), &x), [1]);
            assert_eq!(calls().contains("cuEventSynchronize"), printer != "none", "{printer}");
            // Nothing is pending, so this only writes output. Making a stream for that could hang behind a gate.
            group.download().synchronize()?;
            assert_eq!(calls(), if printer == "kernel" { "cuStreamSynchronize" } else { "" });
        }
        Ok(())
    });
}

#[test]
fn a_long_wait_sleeps() {
    with_driver(13000, &[], || {
        for way in ["stream", "event", "device"] {
            let s = device().streams().compute();
            let gate = s.stall()?;
            let event = (way == "event").then(|| s.record_event()).transpose()?;
            if event.is_some() {
                s.array_from(&[1])?;
            }
            let before = sleeps();
            let opener = std::thread::spawn(|| {
                std::thread::sleep(Duration::from_millis(400));
                gate.open();
            });
            match event {
                Some(event) => event.wait()?,
                None if way == "stream" => s.synchronize()?,
                None => s.device().synchronize()?,
            }
            assert!(sleeps() >= before + 5, "{way}");
            opener.join().unwrap();
        }
        Ok(())
    });
}

#[test]
fn a_long_wait_ends_though_another_thread_keeps_the_stream_busy() {
    with_driver(13000, &[], || {
        // The second gate comes while the waiter spins, and then while it sleeps.
        for spins in [true, false] {
            let s = device().streams().compute();
            let (x, gate) = (s.array_from(&[1])?, s.stall()?);
            std::thread::scope(|scope| -> Result<()> {
                let before = queries();
                let waiter = scope.spawn(|| s.synchronize());
                while queries() < before + 20 {
                    std::thread::yield_now();
                }
                std::thread::sleep(Duration::from_millis(if spins { 0 } else { 200 }));
                let second = s.stall()?;
                gate.open();
                waiter.join().unwrap()?;
                second.open();
                Ok(())
            })?;
            assert_eq!(read(&s, &x), [1]);
        }
        Ok(())
    });
}
