//! Loops that are replayed as graphs with no capture, which nothing but the counters may show.
//!
//! A run that is not issued in time is sent eagerly, so each test repeats its loop until it has been replayed.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use anabranch::{
    Array, Broadcast, Conv2d, Counters, Device, Epilogue, Grid, Matmul, Out, Result, Stream,
};

use crate::common::{
    Kernels, block_on, child, cpu, device, device_with, fails, gpu, is_child, read, stall, streams,
};

/// Calls `pass` with 0, 1 and so on, until `wanted` of the passes have had operations replayed.
#[track_caller]
pub fn until_replayed(
    device: &Device,
    wanted: usize,
    mut pass: impl FnMut(i32) -> Result<()>,
) -> i32 {
    let (mut count, deadline) = (0, Instant::now() + Duration::from_secs(60));
    for number in 0.. {
        let before = device.counters().replayed;
        pass(number).unwrap();
        count += usize::from(device.counters().replayed > before);
        if count == wanted {
            return number + 1;
        }
        assert!(Instant::now() < deadline, "{:?}", device.counters());
    }
    unreachable!()
}

/// Adds 1 to `x` so many times.
pub fn count(stream: &Stream, x: &mut Array<i32>, times: usize) -> Result<()> {
    (0..times).try_for_each(|_| stream.add_scalar(x, 1))
}

pub fn held(device: &Device) -> u64 {
    let Counters { operations, eager, replayed, .. } = device.counters();
    operations.saturating_sub(eager + replayed)
}

#[test]
fn scalars_addresses_and_grids_may_change_in_every_pass() -> Result<()> {
    let device = device();
    let (s, kernels) = (device.streams().compute(), Kernels::load(&device));
    let mut table = s.alloc::<i32>(5000)?;
    s.sequence(&mut table, 0)?;
    until_replayed(&device, 20, |pass| {
        let (start, len) = (pass as usize * 7 % 1000, 1 + pass as usize * 311 % 4000);
        let mut x = s.duplicate(&table.slice(start..start + len)?)?;
        for step in 0..10 {
            let mut y = s.alloc(len)?;
            kernels.plus(&s, &x, &mut y, pass + step)?;
            s.add_scalar(&mut y, 2 * pass)?;
            x = s.duplicate(&y)?;
        }
        let expected: Vec<_> = (start..start + len).map(|at| at as i32 + 30 * pass + 45).collect();
        assert_eq!(read(&s, &x), expected);
        Ok(())
    });
    let counters = device.counters();
    assert!(counters.patched > 0 && counters.patched <= counters.replayed, "{counters:?}");
    assert_eq!(counters.eager + counters.replayed, counters.operations);
    Ok(())
}

#[test]
fn a_loop_that_does_not_change_is_not_patched() -> Result<()> {
    let device = device();
    let s = device.streams().compute();
    let mut x = s.zeros(100)?;
    let passes = until_replayed(&device, 20, |_| count(&s, &mut x, 40).and(s.synchronize()));
    assert_eq!((read(&s, &x), device.counters().patched), (vec![40 * passes; 100], 0));
    Ok(())
}

#[test]
fn products_and_convolutions_keep_their_bits_as_their_operands_and_shapes_change() -> Result<()> {
    let device = device();
    let [batched, eager] = streams(&device);
    eager.set_auto_graphs(false);
    let noise = |len: usize| (0..len).map(|at| (at as f32).sin() / 8.0).collect::<Vec<_>>();
    let weights = eager.array_from(&noise(1 << 16))?;
    let model = |s: &Stream, pass: usize| -> Result<Vec<u32>> {
        let rows = 16 + 8 * (pass % 3);
        let conv = Conv2d::new([1, 16, rows / 8, 8], [16, 16, 3, 3]).padding([1, 1]);
        let mut x = s.duplicate(&weights.slice(..rows * 16)?)?;
        for layer in 0..8 {
            let start = 64 * (pass % 50 + 50 * layer);
            let (mut y, mut z) = (s.alloc(rows * 16)?, s.alloc(rows * 16)?);
            let product = Matmul::new(rows, 16, 16).scaled(1.5 + pass as f32 / 1e4, 0.0);
            let bias = weights.slice(start..start + 16)?;
            let epilogue = Epilogue::new().bias(&bias);
            s.matmul_fused(&product, &x, &weights.slice(start..start + 256)?, epilogue, &mut y)?;
            s.conv2d(&conv, &y, &weights.slice(start..start + 9 * 256)?, &mut z)?;
            // These save enough to pay for patching the library calls.
            (0..6).try_for_each(|_| s.add_scalar(&mut z, 0.01))?;
            x = z;
        }
        Ok(read(s, &x).into_iter().map(f32::to_bits).collect())
    };
    until_replayed(&device, 100, |pass| {
        assert_eq!(model(&batched, pass as usize)?, model(&eager, pass as usize)?);
        Ok(())
    });
    assert!(device.counters().patched > 0);
    Ok(())
}

#[test]
fn a_zero_that_changes_its_sign_is_patched() -> Result<()> {
    let device = device();
    let s = device.streams().compute();
    let (one, mut x) = (s.full(1, 1.0f32)?, s.zeros(1)?);
    until_replayed(&device, 10, |pass| {
        let zero = if pass % 2 == 0 { 0.0f32 } else { -0.0 };
        let sum = Broadcast::new(&[1], &[1]).scaled(zero, zero);
        (0..4).try_for_each(|_| s.add_broadcast(&sum, &one, &one, &mut x))?;
        assert_eq!(read(&s, &x)[0].to_bits(), zero.to_bits());
        Ok(())
    });
    Ok(())
}

#[test]
fn whatever_observes_a_stream_sees_its_held_work() -> Result<()> {
    let (device, other) = (device(), cpu().streams().compute());
    let [s, second] = streams(&device);
    type Observer<'a> = &'a dyn Fn(&mut Array<i32>) -> Result<i32>;
    let once_done = |x: &Array<i32>| {
        assert_eq!(held(&device), 0);
        Ok(read(&second, x)[0])
    };
    let observers: [Observer; 10] = [
        &|x| Ok(read(&s, x)[0]),
        &|x| Ok(read(&second, x)[0]),
        &|x| Ok(read(&other, &other.duplicate(x)?)[0]),
        &|x| s.synchronize().and_then(|()| once_done(x)),
        &|x| device.synchronize().and_then(|()| once_done(x)),
        &|x| block_on(x.ready()).and_then(|()| once_done(x)),
        &|x| {
            while !s.is_idle()? {}
            once_done(x)
        },
        &|x| s.record_event().and_then(|_| once_done(x)),
        &|x| second.wait_for(&s).and_then(|()| once_done(x)),
        &|x| {
            // An array that has been lent stays out of graphs, so the loop goes on with another.
            let lent = std::mem::replace(x, s.alloc(1)?);
            let lent = s.lend(lent)?.take_back()?;
            once_done(&lent).and_then(|value| s.fill(x, value).map(|()| value))
        },
    ];
    for observe in observers {
        let mut x = s.zeros(1)?;
        until_replayed(&device, 10, |pass| {
            count(&s, &mut x, 10)?;
            assert_eq!(observe(&mut x)?, 10 * (pass + 1));
            s.synchronize()
        });
    }
    Ok(())
}

#[test]
fn held_work_starts_though_the_program_never_calls_again() -> Result<()> {
    let device = device();
    let s = device.streams().compute();
    let mut x = s.zeros(1)?;
    let mut found_held = 0;
    while found_held < 5 {
        until_replayed(&device, 1, |_| count(&s, &mut x, 12).and(s.synchronize()));
        count(&s, &mut x, 6)?;
        found_held += usize::from(held(&device) > 0);
        let deadline = Instant::now() + Duration::from_secs(20);
        while held(&device) > 0 {
            assert!(Instant::now() < deadline, "the work is still held");
            std::thread::yield_now();
        }
        s.synchronize()?;
    }
    Ok(())
}

#[test]
#[cfg(target_os = "linux")]
fn an_idle_device_wakes_no_thread() {
    /// A new thread has no name until it first runs, and so may not be found at once.
    fn switches_of_flusher() -> Option<String> {
        let tasks = std::fs::read_dir("/proc/self/task").unwrap();
        let status = |task: std::fs::DirEntry| std::fs::read_to_string(task.path().join("status"));
        let mut all = tasks.filter_map(|task| status(task.ok()?).ok());
        let flusher = all.find(|status| status.contains("anabranch-flush"))?;
        Some(flusher.lines().filter(|line| line.contains("ctxt_switches")).collect())
    }
    crate::common::in_child(&[], || {
        let device = device();
        let s = device.streams().compute();
        let mut x = s.zeros(1).unwrap();
        until_replayed(&device, 3, |_| count(&s, &mut x, 12).and(s.synchronize()));
        let sleeps_through = |_| {
            let before = switches_of_flusher();
            std::thread::sleep(Duration::from_millis(100));
            before.is_some() && switches_of_flusher() == before
        };
        assert!((0..50).any(sleeps_through));
    });
}

#[test]
fn a_stalled_stream_holds_up_no_work_that_came_before_the_stall() -> Result<()> {
    let device = device();
    let [s, other] = streams(&device);
    let (mut x, mut y) = (s.zeros(1)?, s.zeros(1)?);
    let passes = until_replayed(&device, 3, |_| count(&s, &mut x, 12).and(s.synchronize()));
    count(&s, &mut x, 10)?;
    let stalled = stall(&s);
    count(&s, &mut y, 100)?;
    assert_eq!(read(&other, &x), [12 * passes + 10]);
    stalled.open();
    assert_eq!(read(&other, &y), [100]);
    Ok(())
}

#[test]
fn a_poll_sends_held_work_once_a_long_backlog_has_drained() -> Result<()> {
    let device = device();
    let s = device.streams().compute();
    let (mut x, mut slow) = (s.zeros(1)?, device.pinned::<i32>(1)?);
    let passes = until_replayed(&device, 3, |_| count(&s, &mut x, 400).and(s.synchronize()));
    let (release, released) = std::sync::mpsc::sync_channel::<()>(0);
    let released = std::sync::Mutex::new(released);
    s.host_function("wait", &mut slow, move |_| {
        _ = released.lock().unwrap().recv_timeout(Duration::from_secs(20))
    })?;
    count(&s, &mut x, 390)?;
    assert!(!s.is_idle()?);
    drop(release);
    while !s.is_idle()? {}
    assert_eq!((held(&device), read(&s, &x)), (0, vec![400 * passes + 390]));
    Ok(())
}

#[test]
fn they_can_be_turned_off_for_a_device_or_a_stream() -> Result<()> {
    let (on, off) = (device(), device_with(|config| config.auto_graphs = false));
    let opted_out = on.new_stream()?;
    opted_out.set_auto_graphs(false);
    for s in [opted_out, off.streams().compute(), off.new_stream()?] {
        let mut x = s.zeros(1)?;
        (0..50).try_for_each(|_| count(&s, &mut x, 12).and(s.synchronize()))?;
        assert_eq!((read(&s, &x), s.device().counters().replayed), (vec![600], 0));
    }
    // The queue of the stream that opted out is used again, but its choice is not.
    let opted_in = off.streams().compute();
    opted_in.set_auto_graphs(true);
    for s in [on.new_stream()?, opted_in] {
        let mut x = s.zeros(1)?;
        until_replayed(s.device(), 1, |_| count(&s, &mut x, 12).and(s.synchronize()));
    }
    Ok(())
}

#[test]
fn short_lived_arrays_take_no_more_memory() -> Result<()> {
    let peaks = [true, false].map(|on| -> Result<_> {
        let device = device_with(|config| config.auto_graphs = on);
        let s = device.streams().compute();
        let mut x = s.zeros::<i32>(1 << 19)?;
        let mut pass = |_| {
            (0..12).try_for_each(|_| s.duplicate(&x).map(|copy| x = copy))?;
            s.synchronize()
        };
        match on {
            true => _ = until_replayed(&device, 3, pass),
            false => pass(0)?,
        }
        Ok((device.memory().peak_live, device.memory().peak_reserved))
    });
    let [on, off] = peaks;
    assert_eq!(on?, off?);
    Ok(())
}

#[test]
fn a_program_with_too_many_runs_soon_builds_few_graphs() -> Result<()> {
    let device = device();
    let s = device.streams().compute();
    let (mut x, mut y) = (s.zeros::<i32>(1)?, s.zeros::<i32>(1)?);
    // Each stretch repeats just often enough to be built, and never comes again.
    for seed in 0..600 {
        for _ in 0..3 {
            let mut rng = fastrand::Rng::with_seed(seed);
            for _ in 0..100 {
                match rng.u8(..3) {
                    0 => s.add_scalar(&mut x, 1)?,
                    1 => s.fill(&mut y, 1)?,
                    _ => s.copy(&x, &mut y)?,
                }
            }
            s.synchronize()?;
        }
    }
    // Without a limit there would be five graphs for each stretch. Replays earn some more.
    let counters = device.counters();
    assert!(counters.graphs_built < 600 + counters.replayed / 40, "{counters:?}");
    Ok(())
}

#[test]
fn a_graph_keeps_no_cpu_kernel_alive_and_closing_the_device_runs_what_is_held() -> Result<()> {
    let (device, calls) = (cpu(), Arc::new(AtomicUsize::new(0)));
    let (s, counter) = (device.streams().compute(), calls.clone());
    let body = move |_| _ = counter.fetch_add(1, Ordering::Relaxed);
    let kernel = device.kernel::<(i32,)>("count").cpu(body).load()?;
    // SAFETY: the kernel has only a CPU body.
    let launch =
        |times| (0..times).try_for_each(|_| unsafe { s.launch(&kernel, Grid::for_len(1), (0,)) });
    let passes = until_replayed(&device, 3, |_| launch(12).and(s.synchronize())) as usize;
    launch(6)?;
    drop(kernel);
    s.synchronize()?;
    assert_eq!((calls.load(Ordering::Relaxed), Arc::strong_count(&calls)), (12 * passes + 6, 1));

    let counter = calls.clone();
    let body = move |_| _ = counter.fetch_add(1, Ordering::Relaxed);
    let kernel = device.kernel::<(i32,)>("count").cpu(body).load()?;
    // SAFETY: as above.
    let launch =
        |times| (0..times).try_for_each(|_| unsafe { s.launch(&kernel, Grid::for_len(1), (0,)) });
    let passes = passes + until_replayed(&device, 3, |_| launch(12).and(s.synchronize())) as usize;
    launch(6)?;
    drop((kernel, s, device));
    let has_run = |_| {
        std::thread::sleep(Duration::from_millis(1));
        calls.load(Ordering::Relaxed) == 12 * passes + 12
    };
    assert!((0..20_000).any(has_run));
    Ok(())
}

#[test]
fn exit_sends_what_is_held() -> Result<()> {
    static DEVICE: std::sync::OnceLock<Device> = std::sync::OnceLock::new();
    extern "C" fn report() {
        DEVICE.get().into_iter().for_each(|device| println!("{} are held", held(device)));
    }
    if !is_child() {
        let output = child().output().unwrap();
        let text = String::from_utf8_lossy(&output.stdout);
        assert!(output.status.success() && text.contains("\n0 are held"), "{text}");
        return Ok(());
    }
    let device = DEVICE.get_or_init(device);
    // SAFETY: the handler only reads counters. It runs after those that are registered later.
    unsafe { libc::atexit(report) };
    let s = device.streams().compute();
    let mut x = s.zeros(1)?;
    println!();
    loop {
        until_replayed(device, 1, |_| count(&s, &mut x, 12).and(s.synchronize()));
        count(&s, &mut x, 6)?;
        if held(device) > 0 {
            std::process::exit(0);
        }
        s.synchronize()?;
    }
}

#[test]
fn a_profile_times_each_operation_and_its_trace_shows_the_runs() -> Result<()> {
    let device = device();
    let s = device.streams().compute();
    let mut x = s.zeros(1)?;
    (0..2).try_for_each(|_| s.synchronize().and_then(|()| count(&s, &mut x, 12)))?;
    s.synchronize()?;
    let profiler = device.profile()?;
    count(&s, &mut x, 12)?;
    let mut trace = Vec::new();
    s.synchronize()?;
    profiler.finish().write_trace(&mut trace).unwrap();
    let trace: serde_json::Value = serde_json::from_slice(&trace).unwrap();
    let events = trace["traceEvents"].as_array().unwrap();
    let of = |category| events.iter().filter(move |event| event["cat"] == category);
    let runs: Vec<_> = of("run").filter_map(|event| event["args"]["operations"].as_u64()).collect();
    assert_eq!((of("operation").count(), runs), (12, vec![4, 8]));
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_only_a_launch_that_the_driver_refuses_fails_at_its_own_call() -> Result<()> {
    let device = gpu();
    let s = device.streams().compute();
    let source =
        r#"extern "C" __global__ void __launch_bounds__(64) up(int* x) { atomicAdd(x, 1); }"#;
    let (kernel, mut x) = (device.kernel::<(Out<i32>,)>("up").cuda(source).load()?, s.zeros(1)?);
    // SAFETY: each thread adds to the one element atomically.
    let mut launch = |grid| unsafe { s.launch(&kernel, grid, (&mut x,)) };
    let good = Grid::linear(1, 1);
    let passes = until_replayed(&device, 20, |pass| {
        (0..10).try_for_each(|_| launch(good))?;
        let bad =
            if pass % 2 == 0 { Grid::linear(1, 128) } else { good.with_shared_bytes(1 << 20) };
        fails(launch(bad), "cuLaunchKernel");
        s.synchronize()
    });
    assert_eq!(read(&s, &x), [10 * passes]);
    Ok(())
}
