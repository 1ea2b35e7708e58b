//! Arrays that grow in place.

use anabranch::{Array, Device, ErrorKind, MemoryLimit, Resize, Result, Stream};

use crate::common::{MIB, fails, let_others_run, mapping_device, on_threads, read, stall, streams};

fn device() -> Device {
    mapping_device(|_| {})
}

fn limited(bytes: usize) -> Device {
    mapping_device(|config| config.memory_limit = MemoryLimit::Bytes(bytes))
}

fn address<T>(stream: &Stream, array: &mut Array<T>) -> Result<usize> {
    Ok(stream.lend::<T, _>(array)?.as_ptr().addr())
}

#[test]
fn growing_keeps_the_address_the_contents_and_the_graphs() -> Result<()> {
    let device = device();
    let stream = device.streams().compute();
    let mut x = stream.alloc_growable::<u32>(0, 1 << 40)?;
    let (start, mut expected, mut graphs) = (address(&stream, &mut x)?, Vec::new(), Vec::new());
    for len in [1, 63, MIB / 2, MIB / 2 + 1, 3 * MIB + 5] {
        let (old, operations) = (x.len(), device.counters().operations);
        stream.grow(&mut x, len)?;
        assert_eq!(device.counters().operations, operations);
        stream.sequence(&mut x.slice_mut(old..)?, old as u32)?;
        expected.extend(old as u32..len as u32);
        graphs.push((len, device.capture(|s| s.add_scalar(&mut x, 1))?));
        for (len, graph) in &graphs {
            stream.replay(graph)?;
            expected[..*len].iter_mut().for_each(|value| *value += 1);
        }
        assert!(read(&stream, &x) == expected);
        assert_eq!(address(&stream, &mut x)?, start);
    }
    Ok(())
}

#[test]
fn an_array_of_most_of_the_pool_grows_to_the_limit_and_no_further() -> Result<()> {
    let device = mapping_device(|config| {
        (config.memory_limit, config.track_arrays) = (MemoryLimit::Bytes(20 * MIB), true);
    });
    let stream = device.streams().compute();
    let mut x = stream.alloc_growable::<u8>(11 * MIB, 1 << 30)?.named("cache");
    stream.fill(&mut x, 1)?;
    let stats = device.memory();
    assert_eq!((stats.live, stats.reserved), (11 * MIB, 12 * MIB));
    let other = stream.alloc::<u8>(6 * MIB)?;
    stream.grow(&mut x, 13 * MIB)?;
    let error = fails(stream.grow(&mut x, 15 * MIB), "cache");
    assert!(
        matches!(error.kind(), ErrorKind::OutOfMemory { requested, .. } if *requested == 2 * MIB)
    );
    assert_eq!(x.len(), 13 * MIB);
    drop(other);
    stream.grow(&mut x, 20 * MIB)?;
    fails(stream.grow(&mut x, 20 * MIB + 1), "out of device memory");
    fails(stream.alloc::<u8>(1), "out of device memory");
    stream.fill(&mut x.slice_mut(11 * MIB..)?, 2)?;
    assert!(read(&stream, &x) == [vec![1; 11 * MIB], vec![2; 9 * MIB]].concat());
    let stats = device.memory();
    assert_eq!([stats.live, stats.peak_live, stats.peak_reserved], [20 * MIB; 3]);
    drop(x);
    assert_eq!((device.memory().live, device.trim()?, device.memory().reserved), (0, 20 * MIB, 0));
    Ok(())
}

#[test]
fn memory_with_pending_work_passes_between_the_two_kinds_of_array_only_after_it() -> Result<()> {
    for (old_grows, new_grows) in [(true, false), (false, true), (true, true)] {
        let device = limited(4 * MIB);
        let (a, b) = (device.new_stream()?, device.new_stream()?);
        let alloc = |grows| if grows { b.alloc_growable::<i32>(MIB, MIB) } else { b.alloc(MIB) };
        let (mut old, mut kept) = (alloc(old_grows)?, device.pinned(MIB)?);
        b.fill(&mut old, 1)?;
        let stalled = stall(&a);
        a.copy(&old, &mut kept)?;
        drop(old);
        assert_eq!(device.trim()?, 0);
        let_others_run();
        stalled.open_soon();
        let mut new = alloc(new_grows)?;
        b.fill(&mut new, 2)?;
        assert!(read(&b, &new) == vec![2; MIB] && *kept.read()? == vec![1; MIB]);
    }
    Ok(())
}

#[test]
fn new_elements_do_not_wait_for_work_on_the_old() -> Result<()> {
    let device = device();
    let [a, b] = streams(&device);
    let mut x = b.alloc_growable::<i32>(2, 4)?;
    let stalled = stall(&a);
    a.fill(&mut x, 1)?;
    b.grow(&mut x, 4)?;
    b.fill(&mut x.slice_mut(2..)?, 2)?;
    assert_eq!(read(&b, &x.slice(2..)?), [2, 2]);
    let whole = b.to_vec(&x)?;
    let_others_run();
    stalled.open();
    assert_eq!(whole.wait()?, [1, 1, 2, 2]);
    Ok(())
}

#[test]
fn dropped_arrays_give_back_their_addresses_and_pages() -> Result<()> {
    let device = device();
    let stream = device.streams().compute();
    let mut addresses = std::collections::HashSet::new();
    for round in 0..200 {
        let mut x = stream.alloc_growable::<u8>(1, (1 << 30) - round)?;
        addresses.insert(address(&stream, &mut x)?);
        stream.synchronize()?;
    }
    assert_eq!((addresses.len(), device.memory().peak_reserved), (1, 2 * MIB));
    Ok(())
}

#[test]
fn threads_that_grow_and_drop_arrays_never_run_out_while_the_live_ones_fit() -> Result<()> {
    // Each thread has at most 12 MiB, and leaves busy pages that no other size of array can use.
    let device = limited(38 * MIB);
    on_threads(3, |index| {
        let (stream, mut rng) = (device.new_stream()?, fastrand::Rng::with_seed(index as u64));
        for round in 0..300 {
            let len = 2 * MIB * rng.usize(1..=3);
            let mut x = stream.alloc_growable::<u8>(len, (12 * MIB) << rng.usize(..2))?;
            stream.grow(&mut x, 2 * len)?;
            stream.fill(&mut x, round as u8)?;
        }
        Ok(())
    })?;
    device.synchronize().and_then(|()| device.trim())?;
    assert_eq!(device.memory().reserved, 0);
    Ok(())
}

#[test]
fn a_request_gets_its_room_though_another_thread_keeps_the_cached_memory_busy() -> Result<()> {
    for grows in [false, true] {
        let device = limited(4 * MIB);
        let [a, b] = streams(&device);
        let use_it_all = || a.full(2 * MIB, 1u16).map(drop);
        use_it_all().and_then(|()| a.synchronize())?;
        let first = stall(&a);
        use_it_all()?;
        a.record_event()?;
        std::thread::scope(|scope| {
            // Neither kind can use the cached block as it is.
            let request = scope.spawn(|| match grows {
                true => b.alloc_growable::<u8>(1, 1).map(drop),
                false => b.alloc::<u8>(1).map(drop),
            });
            (0..5).for_each(|_| let_others_run());
            let second = stall(&a);
            use_it_all()?;
            first.open();
            (0..5).for_each(|_| let_others_run());
            second.open();
            request.join().unwrap()
        })?;
    }
    Ok(())
}

#[test]
fn arrays_that_come_and_go_behind_a_busy_stream_share_their_pages() -> Result<()> {
    for first in [8 * MIB, 0] {
        let device = device();
        let [stream] = streams(&device);
        let (mut last, rounds) = (stream.zeros::<u8>(100)?, 0..100);
        let stalled = stall(&stream);
        for round in rounds.clone() {
            let mut x = stream.alloc_growable::<u8>(first, 1 << 30)?;
            stream.grow(&mut x, 8 * MIB)?;
            stream.fill(&mut x.slice_mut(8 * MIB - 1..)?, round as u8)?;
            stream.copy(&x.slice(8 * MIB - 1..)?, &mut last.slice_mut(round..=round)?)?;
        }
        stalled.open();
        assert_eq!(device.memory().peak_reserved, (2 + 8) * MIB);
        assert!(read(&stream, &last).into_iter().map(usize::from).eq(rounds));
    }
    Ok(())
}

#[test]
fn busy_pages_of_another_stream_are_bounded_and_taken_in_order() -> Result<()> {
    let device = device();
    let [a, b] = streams(&device);
    let (mut seen, rounds) = (b.zeros::<u8>(100)?, 0..100);
    let stalled = stall(&a);
    for round in rounds.clone() {
        let mut x = b.alloc_growable::<u8>(0, 1 << 30)?;
        b.grow(&mut x, 8 * MIB)?;
        b.fill(&mut x.slice_mut(..1)?, round as u8)?;
        a.copy(&x.slice(..1)?, &mut seen.slice_mut(round..=round)?)?;
    }
    let_others_run();
    stalled.open();
    assert_eq!(device.memory().peak_reserved, (2 + 256) * MIB);
    assert!(read(&a, &seen).into_iter().map(usize::from).eq(rounds));
    Ok(())
}

#[test]
fn cached_pages_beyond_an_arrays_end_serve_a_shortage() -> Result<()> {
    let device = limited(16 * MIB);
    let stream = device.streams().compute();
    stream.fill(&mut stream.alloc_growable::<u8>(16 * MIB, 16 * MIB)?, 1)?;
    let mut x = stream.alloc_growable::<u8>(1, 16 * MIB)?;
    stream.fill(&mut x, 2)?;
    drop(stream.full(14 * MIB, 3u8)?);
    stream.grow(&mut x, 16 * MIB)?;
    stream.fill(&mut x.slice_mut(1..)?, 2)?;
    assert!(read(&stream, &x) == vec![2; 16 * MIB]);
    Ok(())
}

#[test]
fn wrong_lengths_and_arrays_are_refused() -> Result<()> {
    let (device, other) = (device(), device());
    let stream = device.streams().compute();
    fails(stream.alloc_growable::<u8>(5, 4), "5 is over the most, 4");
    fails(stream.alloc_growable::<u32>(0, usize::MAX), "overflows");
    let mut x = stream.alloc_growable::<u32>(2, 4)?;
    fails(stream.grow(&mut x, 5), "5 is over the most, 4");
    fails(stream.grow(&mut x, 1), "1 is less than the array's 2");
    fails(stream.grow(&mut x, usize::MAX), "overflows");
    fails(other.streams().compute().grow(&mut x, 3), "belongs to");
    fails(device.capture(|s| s.grow(&mut x, 3)), "in a capture");
    assert_eq!(x.len(), 2);
    stream.resize(&mut x, 3, Resize::Kept)?;
    fails(stream.grow(&mut x, 4), "does not come from `alloc_growable`");
    stream.grow(&mut stream.alloc_growable::<()>(0, 9)?, 9)
}
