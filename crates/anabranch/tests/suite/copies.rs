//! Large copies through pinned slots, and copies between devices.

use std::sync::Barrier;
use std::sync::atomic::{AtomicBool, Ordering};

use anabranch::{Array, Device, MemoryLimit, Result, StreamMerge};

use crate::common::{
    MIB, blocker, cpu, device, device_with, fails, let_others_run, read, stall, streams,
    without_hanging,
};

fn pattern(len: usize) -> Vec<u32> {
    (0..len as u32).map(|at| at.wrapping_mul(2_654_435_761)).collect()
}

#[test]
fn large_slices_are_staged_in_little_pinned_memory() -> Result<()> {
    for (threads, pinned_limit) in [(1, None), (4, None), (4, Some(2 * MIB))] {
        let device =
            device_with(|config| (config.threads, config.pinned_limit) = (threads, pinned_limit));
        let group = device.streams();
        for len in [MIB, MIB + 1, 6 * MIB + 12_345] {
            let (values, mut x) = (pattern(len), group.compute().zeros(len + 2)?);
            group.upload().upload(&values, &mut x.slice_mut(1..=len)?)?;
            let mut back = vec![7; len + 2];
            group.download().download(&x, &mut back)?;
            assert!(back[1..=len] == values && back[0] == 0 && back[len + 1] == 0);
        }
        assert!(device.pinned_memory().peak_live <= 8 * MIB);
    }
    Ok(())
}

#[test]
fn huge_slices_arrive_whole_at_any_alignment() -> Result<()> {
    let len = 64 * MIB + 12_345;
    let values = pattern(len / 4 + 1);
    let bytes = &bytemuck::cast_slice::<u32, u8>(&values)[1..=len];
    for (pinned_limit, most) in [(None, 16 * MIB), (Some(2 * MIB), 2 * MIB)] {
        let device =
            device_with(|config| (config.threads, config.pinned_limit) = (4, pinned_limit));
        let x = device.streams().upload().array_from(bytes)?;
        let mut back = vec![7; len + 4];
        device.streams().download().download(&x, &mut back[3..3 + len])?;
        assert!(back[3..3 + len] == *bytes && back[..3] == [7; 3] && back[3 + len] == 7);
        assert!(device.pinned_memory().peak_live <= most);
    }
    Ok(())
}

#[test]
fn a_huge_copy_makes_do_with_the_pinned_memory_that_is_free() -> Result<()> {
    let device = device_with(|config| (config.threads, config.pinned_limit) = (4, Some(64 * MIB)));
    let (_held, values) = (device.pinned::<u8>(61 * MIB)?, pattern(16 * MIB));
    let (x, mut back) = (device.streams().upload().array_from(&values)?, vec![0; values.len()]);
    device.streams().download().download(&x, &mut back)?;
    assert!(back == values);
    Ok(())
}

#[test]
fn a_large_copy_leaves_half_of_the_free_pinned_memory_to_others() -> Result<()> {
    let device = device_with(|config| (config.threads, config.pinned_limit) = (8, Some(16 * MIB)));
    let s = device.streams().compute();
    s.download(&s.zeros::<u8>(16 * MIB)?, &mut vec![0; 16 * MIB])?;
    assert_eq!(device.pinned_memory().peak_live, 8 * MIB);
    Ok(())
}

#[test]
fn large_copies_end_although_they_take_all_the_threads_of_the_cpu_pool() -> Result<()> {
    let device = device_with(|config| config.threads = 2);
    let (s, both) = (device.streams().compute(), Barrier::new(2));
    let copy = || {
        let mut back = vec![0; 8 * MIB];
        both.wait();
        s.download(&s.full(8 * MIB, 1u8).unwrap(), &mut back).unwrap();
        both.wait();
        assert!(back.iter().all(|&byte| byte == 1));
    };
    device.cpu_pool().install(|| rayon::join(copy, copy)).map(drop)
}

#[test]
fn a_large_copy_is_ordered_like_any_other() -> Result<()> {
    let device = device_with(|config| config.threads = 3);
    device.reserve_pinned(16 * MIB)?;
    let ([a, b], len) = (streams(&device), 3 * MIB);
    let (mut x, mut earlier) = (a.full(len, 1)?, a.zeros(len)?);
    let mut values = pattern(len);
    let stalled = stall(&a);
    a.copy(&x, &mut earlier)?;
    stalled.open_soon();
    b.upload(&values, &mut x)?;
    values.fill(0);

    let stalled = stall(&a);
    a.add_scalar(&mut x, 1)?;
    stalled.open_soon();
    b.download(&x, &mut values)?;
    assert!(values.into_iter().eq(pattern(len).into_iter().map(|value| value.wrapping_add(1))));
    assert_eq!([a.min(&earlier)?.wait()?, a.max(&earlier)?.wait()?], [Some(1); 2]);
    Ok(())
}

/// The length of an array of `u32` that is staged in pieces.
const LARGE: usize = 3 * MIB;

/// A device with room for a second large array, and one without.
fn roomy_and_full() -> [Device; 2] {
    [MemoryLimit::Unlimited, MemoryLimit::Bytes(16 * MIB)].map(|limit| {
        let device = device_with(|config| (config.threads, config.memory_limit) = (2, limit));
        device.reserve_pinned(16 * MIB).unwrap();
        device
    })
}

/// Runs `work` while another thread repeats `other`.
fn beside(
    mut other: impl FnMut() -> Result<()> + Send,
    work: impl FnOnce() -> Result<()>,
) -> Result<()> {
    let done = AtomicBool::new(false);
    std::thread::scope(|scope| {
        let thread = scope.spawn(|| {
            while !done.load(Ordering::Relaxed) {
                other()?;
            }
            Ok(())
        });
        let worked = work();
        done.store(true, Ordering::Relaxed);
        worked.and(thread.join().unwrap())
    })
}

/// Copies the first and last elements of `x` to `ends`.
fn copy_ends(s: &anabranch::Stream, x: &Array<u32>, ends: &mut Array<u32>) -> Result<()> {
    s.copy(&x.slice(..1)?, &mut ends.slice_mut(..1)?)?;
    s.copy(&x.slice(LARGE - 1..)?, &mut ends.slice_mut(1..)?)
}

#[test]
fn another_threads_replay_sees_all_of_a_large_upload_or_none() -> Result<()> {
    for device in roomy_and_full() {
        let [a, b] = streams(&device);
        let (mut x, mut ends) = (a.zeros(LARGE)?, a.zeros(2)?);
        let graph = device.capture(|s| copy_ends(s, &x, &mut ends))?;
        let replay = || {
            b.replay(&graph)?;
            let ends = read(&b, &ends);
            assert_eq!(ends[0], ends[1]);
            Ok(())
        };
        beside(replay, || (1..=20).try_for_each(|value| a.upload(&vec![value; LARGE], &mut x)))?;
        a.upload(&pattern(LARGE - 1), &mut x.slice_mut(1..)?)?;
        assert!(read(&b, &x)[1..] == pattern(LARGE - 1));
    }
    Ok(())
}

#[test]
fn a_large_download_sees_all_of_another_threads_write_or_none() -> Result<()> {
    for (device, by_graph) in
        [true, false].into_iter().flat_map(|by| roomy_and_full().map(|device| (device, by)))
    {
        let [a, b] = streams(&device);
        let (mut x, mut back) = (a.array_from(&pattern(LARGE))?, vec![0; LARGE - 1]);
        let graph = by_graph.then(|| device.capture(|s| s.add_scalar(&mut x, 1))).transpose()?;
        // SAFETY: the array may be written, and is the operation's only operand.
        let add = || b.add_scalar(&mut unsafe { x.view().assume_mut() }, 1);
        let write = || {
            graph.as_ref().map_or_else(add, |graph| b.replay(graph)).and_then(|()| b.synchronize())
        };
        let (mut all_whole, values) = (true, pattern(LARGE));
        write()?;
        beside(write, || {
            (0..10).try_for_each(|_| {
                a.download(&x.slice(1..)?, &mut back)?;
                let added = back[0].wrapping_sub(values[1]);
                let mut sample = (0..LARGE - 1).rev().step_by(1009);
                all_whole &= sample.all(|at| back[at] == values[at + 1].wrapping_add(added));
                Ok(())
            })
        })?;
        assert!(all_whole);
    }
    Ok(())
}

#[test]
fn a_thread_may_replay_behind_its_gate_while_another_uploads() -> Result<()> {
    without_hanging(|| {
        for device in roomy_and_full() {
            let [a, b] = streams(&device);
            let (mut x, mut ends) = (a.zeros(LARGE)?, a.zeros(2)?);
            let graph = device.capture(|s| copy_ends(s, &x, &mut ends))?;
            // Growing a pool may wait for every stream.
            a.upload(&vec![0; LARGE], &mut x).and_then(|()| b.replay(&graph))?;
            let mut rng = fastrand::Rng::with_seed(0);
            let replay = || {
                let gate = if rng.bool() { &a } else { &b }.stall()?;
                b.replay(&graph)?;
                std::thread::sleep(std::time::Duration::from_micros(rng.u64(..2000)));
                b.replay(&graph)?;
                gate.open();
                let ends = read(&b, &ends);
                assert_eq!(ends[0], ends[1]);
                Ok(())
            };
            beside(replay, || {
                (1..=10).try_for_each(|value| a.upload(&vec![value; LARGE], &mut x))
            })?;
        }
        Ok(())
    })
}

/// The host function stands for any work that ends only once its thread has issued more, such as a collective.
#[test]
fn an_upload_that_gets_behind_blocked_work_lets_other_threads_issue() -> Result<()> {
    without_hanging(|| {
        let [_, full] = roomy_and_full();
        let [stream] = streams(&full);
        let (mut x, mut ends) = (stream.zeros(LARGE)?, stream.zeros(2)?);
        let graph = full.capture(|s| copy_ends(s, &x, &mut ends))?;
        stream.upload(&vec![0; LARGE], &mut x).and_then(|()| stream.replay(&graph))?;
        let (values, gate, (release, block)) = (vec![1; LARGE], stream.stall()?, blocker());
        std::thread::scope(|scope| {
            let upload = scope.spawn(|| stream.upload(&values, &mut x));
            let_others_run();
            stream.host_function("block", (), move |()| block())?;
            gate.open();
            let_others_run();
            stream.replay(&graph)?;
            drop(release);
            upload.join().unwrap()
        })?;
        assert!(read(&stream, &x) == values);
        Ok(())
    })
}

#[test]
fn a_large_copy_of_an_array_that_nothing_shares_takes_no_device_memory() -> Result<()> {
    let device = device();
    let stream = device.streams().compute();
    let x = stream.array_from(&pattern(LARGE))?;
    stream.download(&x, &mut vec![0; LARGE])?;
    assert_eq!(device.memory().peak_live, 4 * LARGE);
    Ok(())
}

#[test]
fn a_copy_between_devices_is_one_operation_on_each() -> Result<()> {
    for [here, there] in pairs() {
        let ([a], [b]) = (streams(&here), streams(&there));
        let (x, mut y) = (a.array_from(&[1, 2])?, b.zeros(2)?);
        let operations = || [&here, &there].map(|device| device.counters().operations);
        let before = operations();
        a.copy(&x, &mut y)?;
        assert_eq!(operations(), before.map(|count| count + 1));
        assert_eq!(read(&b, &y), [1, 2]);
    }
    Ok(())
}

#[test]
fn copies_between_pinned_arrays_do_not_block() -> Result<()> {
    let device = device();
    let [s] = streams(&device);
    let (mut from, mut to) = (device.pinned::<u8>(70_000)?, device.pinned_from(&[0u8; 70_000])?);
    for (start, at, len) in [(0, 0, 66_003), (1, 66_005, 3000)] {
        let stalled = stall(&s);
        s.sequence(&mut from, 1)?;
        s.copy(&from.slice(start..start + len)?, &mut to.slice_mut(at..at + len)?)?;
        stalled.open();
        let to = to.read()?;
        assert!((0..len).all(|i| to[at + i] == (start + i + 1) as u8) && to[at + len] == 0);
    }
    Ok(())
}

#[test]
fn tiny_copies_are_right_and_never_wait_behind_other_work() -> Result<()> {
    let device = device();
    device.reserve_pinned(2 * MIB)?;
    let group = device.streams();
    let (upload, compute, download) = (group.upload(), group.compute(), group.download());
    let (mut x, mut back) = (compute.zeros::<u8>(4096)?, [0; 4096]);
    for len in [1, 1023, 4096] {
        upload.upload(&[len as u8; 4096][..len], &mut x.slice_mut(..len)?)?;
        compute.add_scalar(&mut x, 1)?;
        download.download(&x.slice(..len)?, &mut back[..len])?;
        assert!(back[..len].iter().all(|&byte| byte == (len + 1) as u8));
    }

    let stalled = stall(&compute);
    upload.upload(&[5; 4096], &mut x)?;
    download.download(&x, &mut back)?;
    assert_eq!(back, [5; 4096]);
    compute.add_scalar(&mut x, 1)?;
    stalled.open_soon();
    download.download(&x, &mut back)?;
    assert_eq!(back, [6; 4096]);
    Ok(())
}

#[test]
fn a_tiny_upload_counts_as_its_streams_work() -> Result<()> {
    let device = device();
    device.reserve_pinned(2 * MIB)?;
    let (upload, compute) = (device.streams().upload(), device.streams().compute());
    let (other, mut x) = (device.new_stream()?, compute.zeros::<u8>(4)?);
    let probes: [&dyn Fn() -> Result<bool>; 3] =
        [&|| upload.is_idle(), &|| upload.record_event()?.is_done(), &|| {
            other.wait_for(&upload).and_then(|()| other.is_idle())
        }];
    for has_finished in probes {
        let stalled = stall(&compute);
        compute.fill(&mut x, 1)?;
        upload.upload(&[2; 4], &mut x)?;
        assert!(!has_finished()?);
        stalled.open();
        device.synchronize()?;
    }
    let stalled = stall(&compute);
    compute.fill(&mut x, 1)?;
    upload.upload(&[3; 4], &mut x)?;
    stalled.open_soon();
    upload.synchronize()?;
    assert!(compute.is_idle()?);
    Ok(())
}

/// Each ordered pair of two openings of the device under test, and of it and the CPU.
fn pairs() -> Vec<[Device; 2]> {
    let merged = device_with(|config| config.merge = StreamMerge::ALL);
    vec![[device(), merged], [device(), cpu()], [cpu(), device()]]
}

#[test]
fn a_copy_between_devices_follows_and_precedes_work_on_both() -> Result<()> {
    for [here, there] in pairs() {
        let ([a], [b]) = (streams(&here), streams(&there));
        // Either end may issue the copy, and either may be the slow one.
        for (issuer, slow) in [(&here, &a), (&here, &b), (&there, &a), (&there, &b)] {
            let (mut x, mut y, mut old) = (a.zeros::<i32>(100)?, b.full(100, 2)?, b.zeros(100)?);
            let stalled = stall(slow);
            a.fill(&mut x, 5)?;
            b.copy(&y, &mut old)?;
            issuer.streams().device_to_device(0).copy(&x, &mut y)?;
            a.fill(&mut x, 9)?;
            b.add_scalar(&mut y, 1)?;
            let_others_run();
            stalled.open();
            let found = [read(&a, &x), read(&b, &y), read(&b, &old)];
            assert_eq!(found, [9, 6, 2].map(|n| [n; 100]), "{here} to {there}, {slow:?} stalled");
        }
    }
    Ok(())
}

#[test]
fn pinned_arrays_and_views_cross_between_devices() -> Result<()> {
    for [here, there] in pairs() {
        let (a, b) = (here.streams().compute(), there.streams().compute());
        let (host, mut landing) = (here.pinned_from(&[1, 2, 3, 4])?, there.pinned(2)?);
        let y = b.duplicate(&host.slice(1..)?)?;
        let x = a.duplicate(&y)?;
        a.copy(&x.slice(1..)?, &mut landing)?;
        assert_eq!((x.device(), y.device()), (&here, &there));
        drop((host, x, y, a, here));
        assert_eq!(*landing.read()?, [3, 4]);
    }
    Ok(())
}

#[test]
fn events_cross_between_devices() -> Result<()> {
    for [here, there] in pairs() {
        let ([a], [b, c]) = (streams(&here), streams(&there));
        let stalled = stall(&a);
        b.wait_event(&a.record_event()?)?;
        c.wait_for(&a)?;
        let_others_run();
        assert!(!b.is_idle()? && !c.is_idle()?, "{here} to {there}");
        stalled.open();
        there.synchronize()?;
    }
    Ok(())
}

#[test]
fn a_copy_needs_one_end_on_its_device_and_no_capture() -> Result<()> {
    let [a, b, c] = [(); 3].map(|()| device().streams().compute());
    let (x, mut y) = (a.zeros::<i32>(1)?, b.zeros(1)?);
    fails(c.copy(&x, &mut y), "belongs to");
    fails(a.device().capture(|s| s.copy(&x, &mut y)), "cannot be done in a capture");
    Ok(())
}
