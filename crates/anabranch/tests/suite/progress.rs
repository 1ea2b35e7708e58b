//! Threads that share devices, streams or scarce memory all get their turn.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::Duration;

use anabranch::{Array, DeviceSelector, Grid, Result, Stream};
use rayon::prelude::*;

use crate::common::{
    MIB, block_on, blocker, cpu, device, device_with, fails, let_others_run, mapping_device,
    on_threads, read, stall, streams, without_hanging,
};

#[test]
fn threads_copy_among_three_devices_while_they_make_streams() -> Result<()> {
    without_hanging(|| {
        let devices = [device(), device(), cpu()];
        on_threads(6, |index| {
            let mut rng = fastrand::Rng::with_seed(index as u64);
            let mut x = devices[0].streams().compute().zeros::<i32>(1000)?;
            for _ in 0..200 {
                let to = &devices[rng.usize(..3)];
                let stream = if rng.bool() { to.new_stream()? } else { to.streams().compute() };
                x = stream.duplicate(&x)?;
                stream.add_scalar(&mut x, 1)?;
            }
            assert_eq!(read(&x.device().streams().download(), &x), [200; 1000]);
            Ok(())
        })
    })
}

#[test]
fn the_cpu_pool_may_issue_to_a_stream_that_another_thread_has_filled() -> Result<()> {
    without_hanging(|| {
        let device = device();
        let stream = device.streams().compute();
        // Long enough for the CPU's kernels to need the pool.
        let mut long = stream.zeros::<i32>(1 << 17)?;
        let mut short = (0..8).map(|_| stream.zeros(1)).collect::<Result<Vec<Array<i32>>>>()?;
        let add = |x: &mut Array<i32>, times| (0..times).try_for_each(|_| stream.add_scalar(x, 1));
        std::thread::scope(|scope| {
            let flood = scope.spawn(|| add(&mut long, 20_000));
            let in_pool = || short.par_iter_mut().try_for_each(|x| add(x, 2500));
            device.cpu_pool().install(in_pool)?.and(flood.join().unwrap())
        })?;
        assert!(read(&stream, &long).iter().all(|&sum| sum == 20_000));
        assert!(short.iter().all(|x| read(&stream, x) == [2500]));
        Ok(())
    })
}

#[test]
fn the_only_thread_of_the_cpu_pool_may_await_the_device_and_copy_from_it() -> Result<()> {
    without_hanging(|| {
        let (source, other) = (cpu(), device().streams().compute());
        source.cpu_pool().resize(1)?;
        let stream = source.streams().compute();
        source.cpu_pool().install(|| {
            let mut x = stream.full(MIB, 7)?;
            block_on(x.ready())?;
            // Together these outgrow the staging memory that may be busy at once.
            let step = |_| stream.add_scalar(&mut x, 1).and_then(|()| other.duplicate(&x));
            let copies = (0..20).map(step).collect::<Result<Vec<_>>>()?;
            assert_eq!(other.min(&copies[19])?.wait()?, Some(27));
            Ok(())
        })?
    })
}

/// Returns once `count` has stopped rising.
fn wait_until_level(count: &AtomicUsize) {
    let mut last = 0;
    while last == 0 || last != count.load(Ordering::Relaxed) {
        last = count.load(Ordering::Relaxed);
        std::thread::sleep(Duration::from_millis(100));
    }
}

#[test]
fn a_thread_that_is_blocked_on_a_full_queue_holds_up_no_allocation_or_drop() -> Result<()> {
    const FLOOD: usize = 30_000;
    let device = mapping_device(|_| {});
    let [full, other] = streams(&device);
    let (mut x, shared) = (full.zeros::<i32>(1)?, full.full(1, 5)?);
    let (mut freed, mut dropped) = (full.zeros::<u8>(8 * MIB)?, full.zeros::<u8>(8 * MIB)?);
    // The driver makes no event while a thread is blocked in it, so this stream gets its own now.
    let (held, mut y) = (stall(&other), other.zeros::<i32>(1)?);
    (0..8).try_for_each(|value| other.fill(&mut y, value))?;
    held.open();
    device.synchronize()?;

    let stalled = stall(&full);
    full.fill(&mut freed, 1).and_then(|()| full.fill(&mut dropped, 1))?;
    drop(freed);
    let issued = AtomicUsize::new(0);
    std::thread::scope(|scope| {
        let flood = scope.spawn(|| {
            (1..=FLOOD).try_for_each(|count| {
                full.copy(&shared, &mut x).map(|()| issued.store(count, Ordering::Relaxed))
            })
        });
        wait_until_level(&issued);
        assert!(issued.load(Ordering::Relaxed) < FLOOD, "the queue never filled");
        let mut new = other.alloc(8 * MIB)?;
        drop(dropped);
        stalled.check();
        other.fill(&mut new, 2u8)?;
        stalled.check();
        let copy = other.duplicate(&shared)?;
        stalled.check();
        assert!(!full.is_idle()? && device.memory().live < 9 * MIB);
        stalled.open();
        assert_eq!((other.min(&new)?.wait()?, read(&other, &copy)), (Some(2), vec![5]));
        flood.join().unwrap()
    })
}

#[test]
fn staging_waits_its_turn_when_pinned_memory_is_short() -> Result<()> {
    without_hanging(|| {
        let device = device_with(|config| config.pinned_limit = Some(16 * MIB));
        on_threads(8, |index| {
            let stream = device.new_stream()?;
            for (round, len) in [4 * MIB, 9 * MIB, 100, 4 * MIB].repeat(3).into_iter().enumerate() {
                let (values, mut back) = (vec![16 * index as u8 + round as u8; len], vec![0; len]);
                stream.download(&stream.array_from(&values)?, &mut back)?;
                assert!(back == values);
            }
            Ok(())
        })
    })
}

#[test]
fn the_host_gets_to_read_an_array_that_other_threads_keep_writing() -> Result<()> {
    without_hanging(|| {
        let device = device();
        let mut host = device.pinned::<i32>(1 << 16)?;
        let graph = device.capture(|s| s.add_scalar(&mut host, 1))?;
        let (done, replays) = (AtomicBool::new(false), AtomicUsize::new(0));
        let keep_replaying = |stream: Stream| {
            while !done.load(Ordering::Relaxed) {
                match stream.replay(&graph) {
                    Ok(()) => _ = replays.fetch_add(1, Ordering::Relaxed),
                    refused => _ = fails(refused, "host"),
                }
            }
        };
        std::thread::scope(|scope| {
            for stream in streams::<3>(&device) {
                scope.spawn(|| keep_replaying(stream));
            }
            let is_whole = |_| {
                let earlier = replays.load(Ordering::Relaxed);
                while replays.load(Ordering::Relaxed) < earlier + 20 {
                    std::thread::yield_now();
                }
                let values = host.read().unwrap();
                values[0] as usize >= earlier && values.iter().all(|&value| value == values[0])
            };
            let all_whole = (0..10).all(is_whole);
            done.store(true, Ordering::Relaxed);
            assert!(all_whole);
        });
        assert_eq!(host.read()?[0] as usize, replays.into_inner());
        Ok(())
    })
}

#[test]
fn an_operation_that_blocks_holds_up_no_earlier_work_of_a_lone_stream() -> Result<()> {
    without_hanging(|| {
        for way in ["host function", "graph", "gate", "other device"] {
            let (device, other) = (device(), cpu().streams().compute());
            let [s, reader] = streams(&device);
            let (release, block) = blocker();
            let mut block = Some(move |()| block());
            let mut issue = |s: &Stream| s.host_function("block", (), block.take().unwrap());
            let graph = (way == "graph").then(|| device.capture(&mut issue)).transpose()?;
            let x = s.full(2, 7)?;
            let gate = (way == "gate").then(|| s.stall()).transpose()?;
            match (way, &graph) {
                (_, Some(graph)) => s.replay(graph)?,
                ("host function", _) => issue(&s)?,
                ("other device", _) => issue(&other).and_then(|()| s.wait_for(&other))?,
                _ => {}
            }
            x.ready().wait()?;
            drop((release, gate));
            assert_eq!(read(&reader, &x), [7; 2]);
        }
        Ok(())
    })
}

#[test]
fn a_download_does_not_wait_for_the_work_behind_it() -> Result<()> {
    without_hanging(|| {
        let s = device().streams().compute();
        let (result, (release, block)) = (s.to_vec(&s.full(2, 7)?)?, blocker());
        s.host_function("block", (), move |()| block())?;
        assert_eq!(result.wait()?, [7; 2]);
        drop(release);

        // Only on the CPU can a kernel block on a channel.
        let (s, (release, block)) = (cpu().streams().compute(), blocker());
        let kernel = s.device().kernel::<(u32,)>("block").cpu(move |_| block()).load()?;
        let result = s.to_vec(&s.full(2, 7)?)?;
        // SAFETY: the kernel touches no memory.
        unsafe { s.launch(&kernel, Grid::linear(1, 1), (0,))? };
        assert_eq!(result.wait()?, [7; 2]);
        drop(release);
        Ok(())
    })
}

#[test]
fn debug_sync_does_not_wait_for_a_gate_on_another_device() -> Result<()> {
    without_hanging(|| {
        let open = |on_cpu: bool| {
            let device = device_with(|config| {
                config.debug_sync = true;
                config.device = if on_cpu { DeviceSelector::Cpu } else { config.device };
            });
            let [stream] = streams(&device);
            stream.zeros::<i32>(1).map(|x| (stream, x))
        };
        for copies in [false, true] {
            let ((a, mut x), (b, mut y), (c, mut z)) = (open(false)?, open(false)?, open(true)?);
            a.fill(&mut x, 7)?;
            let gate = a.stall()?;
            if copies {
                a.copy(&x, &mut y)?;
            } else {
                b.wait_for(&a)?;
            }
            b.fill(&mut y, 8)?;
            c.wait_for(&b)?;
            c.fill(&mut z, 9)?;
            assert!(!b.is_idle()? && !c.is_idle()?);
            gate.open();
            // With the gate open, each call waits for its work again.
            c.synchronize()?;
            b.host_function("slow", (), |()| let_others_run())?;
            assert!(b.is_idle()?);
            assert_eq!((read(&b, &y), read(&c, &z)), (vec![8], vec![9]));
        }
        Ok(())
    })
}
