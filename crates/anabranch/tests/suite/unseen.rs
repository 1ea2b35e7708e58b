//! What the runtime does unasked, which neither the program nor other CUDA code may notice.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicI32, Ordering};
use std::time::{Duration, Instant};

use anabranch::{Array, Config, Device, Grid, Matmul, Out, Result, Stream, bf16};

use crate::auto_graphs::{count, held, until_replayed};
use crate::common::{cpu, device, device_with, gpu, read, streams};
use crate::foreign::memory::Outside;

/// On an H100 the library's kernels for such shapes differ in their clusters, which a patch would keep.
#[test]
fn a_product_that_changes_its_shape_in_a_loop_gives_the_eager_bits() -> Result<()> {
    let device = device();
    let [batched, eager] = streams(&device);
    eager.set_auto_graphs(false);
    let values = (0..128 * 128).map(|at| bf16::from_f32((at as f32).sin()));
    let values = eager.array_from(&Vec::from_iter(values))?;
    let pass = |s: &Stream, [m, n, k]: [usize; 3]| -> Result<Vec<bf16>> {
        let mut c = s.duplicate(&values.slice(..4096)?)?;
        s.synchronize()?;
        for ([m, n, k], beta) in [([8, 64, 64], 0.0); 3].into_iter().chain([([m, n, k], 1.0)]) {
            let product = Matmul::new(m, n, k).transpose_b(true).scaled(1.0, beta);
            let (a, b) = (values.slice(..m * k)?, values.slice(..n * k)?);
            s.matmul(&product, &a, &b, &mut c.slice_mut(..m * n)?)?;
        }
        Ok(read(s, &c))
    };
    // All come first, so that a kernel which fails to run does not find its sums in the workspace.
    let shapes =
        [[5, 64, 128], [8, 64, 64], [17, 128, 128], [24, 64, 64], [40, 64, 128], [64, 64, 64]];
    for (shape, expected) in shapes.map(|shape| (shape, pass(&eager, shape))) {
        let expected = expected?;
        until_replayed(&device, 6, |_| pass(&batched, shape).map(|got| assert_eq!(got, expected)));
    }
    Ok(())
}

/// Checks that a loop which would be replayed is instead enqueued call by call.
#[track_caller]
fn is_never_held(s: &Stream, x: &mut Array<i32>) -> Result<()> {
    for _ in 0..200 {
        (0..10).try_for_each(|_| count(s, x, 1).map(|()| assert_eq!(held(s.device()), 0)))?;
        s.synchronize()?;
    }
    Ok(())
}

#[test]
fn work_on_memory_that_other_code_can_reach_is_never_held() -> Result<()> {
    let device = device();
    let s = device.streams().compute();
    let (mut own, mut lent, mut shown) = (s.zeros(1)?, s.zeros(1)?, s.zeros(1)?);
    let mut wrapped = Outside::new(&device).0.wrap(&s, 0, 1);
    s.fill(&mut wrapped, 0)?;
    s.lend(&mut lent)?.take_back()?;
    // SAFETY: the code does nothing.
    unsafe { s.foreign("look", &shown, |_, _| Ok(()))? };
    for x in [&mut wrapped, &mut lent, &mut shown] {
        until_replayed(&device, 3, |_| count(&s, &mut own, 10).and(s.synchronize()));
        is_never_held(&s, x)?;
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_only_a_stream_whose_handle_was_lent_holds_nothing_until_it_is_dropped() -> Result<()> {
    let device = gpu();
    let s = device.new_stream()?;
    let mut x = s.zeros(1)?;
    until_replayed(&device, 3, |_| count(&s, &mut x, 10).and(s.synchronize()));
    // SAFETY: the handle is not used.
    unsafe { s.foreign("take the handle", (), |lent, ()| lent.stream().map(drop))? };
    s.set_auto_graphs(true);
    is_never_held(&s, &mut x)?;
    drop(s);
    let s = device.new_stream()?;
    until_replayed(&device, 3, |_| count(&s, &mut x, 10).and(s.synchronize()));
    Ok(())
}

#[test]
fn a_consumer_does_not_wait_for_the_rest_of_its_producers_run() -> Result<()> {
    let device = cpu();
    let [s, consumer] = streams(&device);
    let counts = Arc::new([0; 2].map(AtomicI32::new));
    let shared = counts.clone();
    // The step after the one that is fetched goes on only once the consumer has its result.
    let step = device.kernel::<(Out<i32>, i32)>("step").cpu(move |(x, number)| {
        let ([fetched, late_passes], start) = (&*shared, Instant::now());
        while number == 6 && fetched.load(Ordering::Relaxed) <= x[0] {
            if start.elapsed() > Duration::from_secs(1) {
                late_passes.fetch_add(1, Ordering::Relaxed);
                break;
            }
            std::thread::yield_now();
        }
        x[0] += 1;
    });
    let (step, mut early, mut late) = (step.load()?, s.zeros(1)?, s.zeros(1)?);
    read(&consumer, &early);
    until_replayed(&device, 20, |pass| {
        for number in 0..12 {
            let x = if number < 6 { &mut early } else { &mut late };
            // SAFETY: the kernel has only a CPU body.
            unsafe { s.launch(&step, Grid::for_len(1), (x, number))? };
        }
        assert_eq!(read(&consumer, &early), [6 * (pass + 1)]);
        counts[0].store(6 * (pass + 1), Ordering::Relaxed);
        // Runs change their lengths if this thread is slow, and each new one has to learn of the consumer.
        assert!(counts[1].load(Ordering::Relaxed) < 6, "in pass {pass}");
        s.synchronize()
    });
    Ok(())
}

#[test]
fn graphs_show_in_the_statistics_until_they_are_trimmed() -> Result<()> {
    let device = device();
    let s = device.streams().compute();
    let mut x = s.zeros(1)?;
    for _ in 0..2 {
        assert_eq!(device.memory().auto_graphs, 0);
        until_replayed(&device, 1, |_| count(&s, &mut x, 12).and(s.synchronize()));
        assert!(device.memory().auto_graphs > 0);
        device.trim()?;
    }
    Ok(())
}

fn product(s: &Stream, size: usize) -> Result<Array<f32>> {
    let (a, mut c) = (s.full(size * size, 1.0f32)?, s.alloc(size * size)?);
    s.matmul(&Matmul::new(size, size, size), &a, &a, &mut c).map(|()| c)
}

#[test]
fn devices_may_open_multiply_and_close_beside_a_loop() -> Result<()> {
    let is_done = AtomicBool::new(false);
    let looping = |device: Device| {
        let s = device.streams().compute();
        let (mut x, mut sum) = (s.zeros::<u32>(1)?, 0u32);
        for step in (0..).take_while(|_| !is_done.load(Ordering::Relaxed)) {
            s.add_scalar(&mut x, step)?;
            product(&s, 32)?;
            sum = sum.wrapping_add(step);
        }
        assert_eq!(read(&s, &x), [sum]);
        Result::Ok(())
    };
    std::thread::scope(|scope| {
        let looper = scope.spawn(|| looping(device()));
        let opened = (0..20).try_for_each(|_| {
            let s = device().streams().compute();
            product(&s, 16).map(|c| assert_eq!(read(&s, &c), [16.0; 256]))
        });
        is_done.store(true, Ordering::Relaxed);
        opened.and(looper.join().unwrap())
    })
}

#[test]
fn a_closed_gate_hangs_no_first_product_trim_new_stream_or_closing_device() -> Result<()> {
    let (device, other) = (device(), device());
    let [s, stalled] = streams(&device);
    product(&other.streams().compute(), 8)?;
    s.synchronize()?;
    drop(device.pinned::<u8>(8 << 20)?);
    let gate = stalled.stall()?;
    device.trim().and(device.trim_pinned())?;
    if let Err(error) = product(&s, 200) {
        assert!(device.is_gpu() && error.to_string().contains("Gate"), "{error}");
    }
    drop(other);
    let more = Vec::from_iter((0..100).map(|_| device.new_stream().unwrap()));
    gate.open();
    assert_eq!(read(&more[99], &product(&s, 200)?)[0], 200.0);
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_only_without_green_contexts_products_are_probed_and_captured_but_not_replayed() -> Result<()>
{
    let device = device_with(|config: &mut Config| config.without.green_contexts = true);
    let s = device.streams().compute();
    let mut c = product(&s, 64)?;
    (0..100).try_for_each(|_| product(&s, 64).and_then(|_| s.synchronize()))?;
    assert_eq!(device.counters().replayed, 0);
    s.replay(&device.capture(|s| s.copy(&product(s, 64)?, &mut c))?)?;
    assert_eq!(read(&s, &c), [64.0; 64 * 64]);
    Ok(())
}
