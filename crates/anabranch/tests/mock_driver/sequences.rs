//! What the driver is asked to do, call by call.

use anabranch::{Grid, Matmul, Out, Result, Tuning};

use crate::common::heap::{ALLOCATIONS, live_bytes};
use crate::common::{MIB, block_on, device, device_with, fails, read};
use crate::mock::{calls, leaks, with_driver};

#[test]
fn one_stream_makes_the_bare_drivers_calls() {
    with_driver(13000, &[], || {
        let s = device().streams().compute();
        let work = || -> Result<_> {
            let mut x = s.array_from(&[1, 2])?;
            s.add_scalar(&mut x, 0)?;
            s.to_vec(&x)?.wait()
        };
        work()?;
        calls();
        assert_eq!(work()?, [1, 2]);
        assert_eq!(calls(), "cuMemcpyAsync cuLaunchKernel cuMemcpyAsync");
        Ok(())
    });
}

#[test]
fn a_second_stream_adds_one_event_an_operation_and_one_wait_a_handover() {
    with_driver(13000, &[], || {
        let group = device().streams();
        let mut x = group.upload().array_from(&[1, 2])?;
        group.compute().add_scalar(&mut x, 0)?;
        calls();
        group.upload().upload(&[3, 4], &mut x)?;
        group.compute().add_scalar(&mut x, 0)?;
        group.compute().add_scalar(&mut x, 0)?;
        let wanted = "cuStreamWaitEvent cuMemcpyAsync cuEventRecord \
            cuStreamWaitEvent cuLaunchKernel cuEventRecord cuLaunchKernel cuEventRecord";
        assert_eq!(calls().replace("cuEventCreate ", ""), wanted);
        assert_eq!(read(&group.download(), &x), [3, 4]);
        Ok(())
    });
}

#[test]
fn a_capture_reaches_the_driver_at_its_end_and_a_replay_is_one_call() {
    with_driver(13000, &[], || {
        let device = device();
        let s = device.streams().compute();
        let (x, mut y) = (s.array_from(&[5])?, s.alloc(1)?);
        calls();
        let graph = device.capture(|s| {
            s.copy(&s.duplicate(&x)?, &mut y)?;
            assert_eq!(calls(), "");
            Ok(())
        })?;
        let made = calls();
        assert_eq!(made.matches("cuStreamEndCapture").count(), 1);
        assert!(made.ends_with("cuGraphInstantiateWithFlags cuGraphDestroy"), "{made}");
        s.replay(&graph)?;
        assert_eq!(calls(), "cuGraphLaunch");
        assert_eq!(read(&s, &y), [5]);
        drop((graph, x, y, s, device));
        assert_eq!(leaks(), "");
        Ok(())
    });
}

#[test]
fn plans_and_kernels_are_made_once_and_found_on_disk() {
    with_driver(13000, &[], || {
        let folder = tempfile::tempdir().unwrap();
        for first_run in [true, false] {
            let device = device_with(|config| {
                (config.tuning, config.cache_dir) = (Tuning::Quick, Some(folder.path().into()));
            });
            let s = device.streams().compute();
            let (a, mut c) = (s.alloc::<f32>(256)?, s.alloc(256)?);
            device.kernel::<(Out<u8>,)>("kernel").cuda("source").load()?;
            s.matmul(&Matmul::new(16, 16, 16), &a, &a, &mut c)?;
            let made = calls();
            assert_eq!(
                ["nvrtcCompileProgram", "cuEventElapsedTime"].map(|name| made.contains(name)),
                [first_run; 2]
            );
            s.matmul(&Matmul::new(16, 16, 16), &a, &a, &mut c)?;
            assert_eq!(calls(), "cublasLtMatmul");
        }
        Ok(())
    });
}

#[test]
fn a_device_that_never_catches_up_costs_no_heap_for_each_operation() {
    with_driver(13000, &[], || {
        for (stream_count, auto_graphs) in [(1usize, false), (2, false), (1, true)] {
            let device = crate::common::device_with(|config| config.auto_graphs = auto_graphs);
            let streams = [device.streams().compute(), device.streams().upload()];
            let kernel = device.kernel::<(Out<u8>,)>("kernel").ptx("").load()?;
            let (mut whole, mut pieces) = (streams[0].alloc(1)?, streams[0].alloc::<u8>(MIB)?);
            let mut launches = |count: usize| {
                // SAFETY: the kernel does nothing.
                let launch = |turn: usize| unsafe {
                    streams[turn % stream_count].launch(&kernel, Grid::for_len(1), (&mut whole,))
                };
                (0..count).try_for_each(launch)
            };
            launches(10_000)?;
            let before = ALLOCATIONS.get();
            launches(100_000)?;
            // A thread that is held up gets shorter runs, whose graphs may be new.
            let (count, most) = (ALLOCATIONS.get() - before, if auto_graphs { 200 } else { 0 });
            assert!(count <= most, "{count} allocations with {stream_count} streams");

            let before = live_bytes();
            for at in 0..200_000 {
                streams[at % stream_count].fill(&mut pieces.slice_mut(at..=at)?, 1)?;
            }
            // Only the few thousand fills that have not finished may take memory.
            let grown = live_bytes().saturating_sub(before);
            assert!(grown < 4 * MIB, "{grown} bytes with {stream_count} streams");
        }
        Ok(())
    });
}

#[test]
fn an_illegal_access_reaches_futures_though_no_callback_runs() {
    with_driver(13000, &[], || {
        let device = device();
        let (a, b) = (device.new_stream()?, device.new_stream()?);
        let kernel = device.kernel::<(Out<u8>,)>("faulty").ptx("").load()?;
        let (mut x, mut host) = (a.alloc(1)?, device.pinned(1)?);
        // SAFETY: the kernel only fails.
        unsafe { a.launch(&kernel, Grid::for_len(1), (&mut x,))? };
        b.copy(&x, &mut host)?;
        let (download, event) = (b.to_vec(&x)?, b.record_event()?);
        let future = std::thread::spawn(|| block_on(download).map(drop));
        crate::common::let_others_run();
        for result in
            [event.wait(), future.join().unwrap(), host.read().map(drop), b.fill(&mut x, 1)]
        {
            fails(result, "failed with CUDA_ERROR_ILLEGAL_ADDRESS (700)");
        }
        Ok(())
    });
}

#[test]
fn even_the_smallest_copy_goes_through_pinned_memory_on_its_own_stream() {
    with_driver(13000, &[], || {
        let group = device().streams();
        let (mut x, mut back) = (group.compute().array_from(&[0])?, [0]);
        for mut value in [[1], [2], [3]] {
            calls();
            group.upload().upload(&value, &mut x)?;
            let sent = std::mem::replace(&mut value, [-1]);
            group.download().download(&x, &mut back)?;
            assert_eq!((back, calls().matches("cuMemcpyAsync").count()), (sent, 2));
        }
        Ok(())
    });
}

#[test]
fn only_a_gpu_that_may_yet_fail_unseen_makes_others_ask_after_it() {
    with_driver(13000, &[], || {
        let [source, heir] = [device(), device()].map(|device| device.streams().compute());
        let gate = source.stall()?;
        calls();
        heir.wait_for(&source)?;
        assert!(!calls().contains("cuLaunchHostFunc"));
        source.host_function("pending", (), |()| ())?;
        calls();
        heir.wait_for(&source)?;
        assert!(calls().ends_with("cuStreamWaitEvent cuLaunchHostFunc"));
        gate.open();
        heir.synchronize()
    });
}
