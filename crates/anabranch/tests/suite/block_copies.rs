//! Copies by a list of blocks.

use anabranch::{AsView, AsViewMut, Device, ErrorKind, Pod, Result, Stream};
use bytemuck::{cast_slice, cast_slice_mut};
use fastrand::Rng;

use crate::auto_graphs::until_replayed;
use crate::common::{cpu, cpu_with_ptx, device, fails, let_others_run, read, stall, streams};

fn noise<T: Pod>(rng: &mut Rng, len: usize) -> Vec<T> {
    let mut values = vec![T::zeroed(); len];
    rng.fill(cast_slice_mut(&mut values));
    values
}

fn by_loop<T: Pod>(from: &[T], to: &mut [T], len: usize, pairs: &[(u32, u32)]) {
    for &(source, destination) in pairs {
        for at in 0..len {
            to[destination as usize * len + at] = from[source as usize * len + at];
        }
    }
}

/// Copies `count` random blocks from one array to the other, and then within the second. Each view
/// starts at its offset, and the elements around it must not change.
fn check_arrays<T: Pod>(
    s: &Stream,
    rng: &mut Rng,
    (from, to): (&impl AsView<T>, &mut impl AsViewMut<T>),
    [len, count, from_start, to_start]: [usize; 4],
) -> Result<()> {
    let (source, mut expected) = (read(s, from), read(s, to));
    let [sources, destinations] =
        [source.len() - from_start, expected.len() - to_start].map(|all| (all / len) as u32);
    let mut numbers = Vec::from_iter(0..destinations);
    let mut whole = to.as_view_mut();
    let mut view = whole.slice_mut(to_start..)?;

    rng.shuffle(&mut numbers);
    let pairs = Vec::from_iter(numbers[..count].iter().map(|&to| (rng.u32(..sources), to)));
    s.copy_blocks(&from.as_view().slice(from_start..)?, &mut view, len, &pairs)?;
    by_loop(&source[from_start..], &mut expected[to_start..], len, &pairs);

    rng.shuffle(&mut numbers);
    let (written, others) = numbers.split_at(count);
    let pairs = Vec::from_iter(written.iter().map(|&to| (others[rng.usize(..others.len())], to)));
    s.copy_blocks_within(&mut view, len, &pairs)?;
    by_loop(&expected.clone()[to_start..], &mut expected[to_start..], len, &pairs);

    assert!(
        cast_slice::<T, u8>(&read(s, to)) == cast_slice::<T, u8>(&expected),
        "{count} blocks of {len} {}, from offset {from_start} to {to_start}",
        std::any::type_name::<T>()
    );
    Ok(())
}

/// The same, with each side in device or pinned memory at random.
fn check<T: Pod>(device: &Device, rng: &mut Rng, shape: [usize; 4]) -> Result<()> {
    let (s, [len, count, from_start, to_start]) = (&device.streams().compute(), shape);
    let (sources, destinations) = (rng.usize(1..count + 4), 2 * count + rng.usize(1..4));
    let from = noise::<T>(rng, from_start + sources * len);
    let to = noise::<T>(rng, to_start + destinations * len + len / 2);
    match rng.u8(..5) {
        0 => check_arrays(s, rng, (&device.pinned_from(&from)?, &mut s.array_from(&to)?), shape),
        1 => check_arrays(s, rng, (&s.array_from(&from)?, &mut device.pinned_from(&to)?), shape),
        2 => {
            let arrays = (&device.pinned_from(&from)?, &mut device.pinned_from(&to)?);
            check_arrays(s, rng, arrays, shape)
        }
        _ => check_arrays(s, rng, (&s.array_from(&from)?, &mut s.array_from(&to)?), shape),
    }
}

/// The device under test, and the CPU as it runs the GPU's kernel and checks each access.
fn devices() -> [Device; 2] {
    [device(), cpu_with_ptx()]
}

#[test]
fn random_lists_offsets_and_types_match_a_loop() -> Result<()> {
    for device in devices() {
        let rng = &mut Rng::with_seed(1);
        for _ in 0..20 {
            for check in
                [check::<u8>, check::<u16>, check::<[u8; 3]>, check::<f32>, check::<[u64; 2]>]
            {
                let longest = if rng.bool() { 40 } else { 1500 };
                let shape = [1..longest, 0..12, 0..20, 0..20].map(|range| rng.usize(range));
                check(&device, rng, shape)?;
            }
        }
    }
    Ok(())
}

#[test]
fn every_pair_of_alignments_matches_a_loop() -> Result<()> {
    for device in devices() {
        let rng = &mut Rng::with_seed(2);
        for starts in 0..256 {
            for len in [16, 48, 4096] {
                check::<u8>(&device, rng, [len, 1, starts / 16, starts % 16])?;
            }
        }
    }
    Ok(())
}

#[test]
fn long_lists_and_large_blocks_match_a_loop() -> Result<()> {
    for device in devices() {
        let rng = &mut Rng::with_seed(3);
        for count in [32, 33, 503, 504, 505, 1008, 3000] {
            check::<u16>(&device, rng, [21, count, 1, 2])?;
        }
        for _ in 0..4 {
            check::<u32>(&device, rng, [100_001, 2, 1, 0])?;
        }
    }
    Ok(())
}

#[test]
fn a_list_of_any_length_is_one_operation() -> Result<()> {
    let device = device();
    let (s, count) = (device.streams().compute(), 100_000);
    let (mut from, mut to) = (s.alloc::<u32>(count as usize)?, s.alloc(count as usize)?);
    s.sequence(&mut from, 0)?;
    let before = device.counters().operations;
    s.copy_blocks(&from, &mut to, 1, &Vec::from_iter((0..count).zip((0..count).rev())))?;
    assert_eq!(device.counters().operations, before + 1);
    assert_eq!(read(&s, &to), Vec::from_iter((0..count).rev()));
    Ok(())
}

#[test]
fn a_copy_is_ordered_with_its_own_blocks_and_no_others() -> Result<()> {
    for (is_within, is_replayed) in [(false, false), (false, true), (true, false), (true, true)] {
        let device = device();
        let [swap, free, reader, writer] = streams(&device);
        let values = [0, 0, 1, 1, 2, 2, 3, 3, 4, 4];
        let (mut cache, mut pinned) = (free.array_from(&values)?, device.pinned_from(&values)?);
        let mut copy = |s: &Stream| match is_within {
            true => s.copy_blocks_within(&mut cache, 2, &[(0, 4), (3, 1)]),
            false => s.copy_blocks(&pinned, &mut cache, 2, &[(0, 4), (3, 1)]),
        };
        let graph = device.capture(&mut copy)?;
        free.synchronize()?;
        let stalled = stall(&swap);
        if is_replayed { swap.replay(&graph) } else { copy(&swap) }?;

        let sources = |s: &Stream, cache: &mut _, pinned: &mut _, pair| match is_within {
            true => s.copy_blocks_within::<i32>(cache, 2, &[pair]),
            false => s.copy_blocks_within::<i32>(pinned, 2, &[pair]),
        };
        // A source may be read meanwhile, and a block that the list does not name may be written.
        sources(&free, &mut cache, &mut pinned, (3, 2))?;
        assert_eq!(read(&free, &cache.slice(4..6)?), [2 + i32::from(is_within); 2]);
        stalled.check();

        let copied = reader.to_vec(&cache.slice(8..)?)?;
        sources(&writer, &mut cache, &mut pinned, (2, 0))?;
        let_others_run();
        stalled.open();
        assert_eq!(copied.wait()?, [0, 0]);
        assert_eq!(read(&free, &cache.slice(2..4)?), [3, 3]);
        assert_eq!(read(&free, &cache.slice(8..)?), [0, 0]);
    }
    Ok(())
}

#[test]
fn a_swap_waits_for_the_writer_of_its_blocks_and_the_host_for_the_swap() -> Result<()> {
    let device = device();
    let [decode, swap] = streams(&device);
    let (mut cache, mut pinned) = (swap.array_from(&[1, 2, 3])?, device.pinned_from(&[0; 2])?);
    swap.synchronize()?;
    let stalled = stall(&decode);
    decode.fill(&mut cache.slice_mut(1..2)?, 7)?;
    swap.copy_blocks(&cache, &mut pinned, 1, &[(2, 0)])?;
    assert_eq!(*pinned.read()?, [3, 0]);
    swap.copy_blocks(&cache, &mut pinned, 1, &[(1, 1)])?;
    stalled.open_soon();
    assert_eq!(*pinned.read()?, [3, 7]);
    Ok(())
}

#[test]
fn a_graph_keeps_its_lists_and_sees_new_contents() -> Result<()> {
    let device = device();
    let s = device.streams().compute();
    let (mut cache, mut pinned) = (s.alloc::<u32>(1200)?, device.pinned::<u32>(1200)?);
    let graph = device.capture(|s| {
        let mut temporary = s.alloc(1200)?;
        s.copy_blocks(&cache, &mut temporary, 1, &Vec::from_iter((0..600).map(|n| (2 * n, n))))?;
        s.copy_blocks_within(&mut temporary, 300, &[(1, 2), (0, 3)])?;
        s.copy_blocks(&temporary, &mut pinned, 600, &[(0, 1), (1, 0)])
    })?;
    for base in [0, 5000] {
        s.sequence(&mut cache, base)?;
        s.replay(&graph)?;
        let expected = (300..600).chain(0..300).chain(0..600).map(|n| base + 2 * n);
        assert_eq!(*pinned.read()?, Vec::from_iter(expected));
    }
    Ok(())
}

#[test]
fn short_lists_may_change_in_every_pass_of_an_automatic_graph() -> Result<()> {
    let (device, mut rng) = (device(), Rng::with_seed(4));
    let (s, mut expected) = (device.streams().compute(), noise::<u32>(&mut rng, 64 * 5));
    let (mut cache, mut numbers) = (s.array_from(&expected)?, Vec::from_iter(0..64));
    until_replayed(&device, 20, |_| {
        expected = noise(&mut rng, expected.len());
        s.upload(&expected, &mut cache)?;
        let lists = [(); 4].map(|()| {
            rng.shuffle(&mut numbers);
            Vec::from_iter(numbers.chunks(2).take(rng.usize(1..=32)).map(|two| (two[0], two[1])))
        });
        lists.iter().try_for_each(|pairs| s.copy_blocks_within(&mut cache, 5, pairs))?;
        let found = read(&s, &cache);
        lists.iter().for_each(|pairs| by_loop(&expected.clone(), &mut expected, 5, pairs));
        assert_eq!(found, expected);
        Ok(())
    });
    assert!(device.counters().patched > 0);
    Ok(())
}

#[test]
fn a_bad_list_is_refused_with_its_values_and_copies_nothing() -> Result<()> {
    let device = device();
    let s = device.streams().compute();
    let (from, mut to) = (s.array_from(&[1; 7])?, s.array_from(&[2, 3, 4, 5, 6, 7, 8, 9])?);
    let refused = |result, text| {
        assert!(matches!(fails::<()>(result, text).kind(), ErrorKind::InvalidArgument { .. }));
    };
    for (len, pairs, text) in [
        (2, &[(0, 0), (3, 1)][..], "pair 1 reads block 3, but that array has 3 blocks of 8 bytes"),
        (2, &[(0, 4)], "pair 0 writes block 4, but that array has 4 blocks of 8 bytes"),
        (2, &[(0, u32::MAX)], "writes block 4294967295"),
        (2, &[(0, 1), (0, 3), (2, 3)], "pairs 1 and 2 both write block 3"),
        (0, &[], "0 elements of 4 bytes are empty"),
    ] {
        refused(s.copy_blocks(&from, &mut to, len, pairs), text);
    }
    for (pairs, text) in [
        (&[(0, 1), (2, 0)][..], "pair 0 reads block 0, which pair 1 writes"),
        (&[(3, 3)], "pair 0 reads block 3, which pair 0 writes"),
        (&[(0, 1), (2, 1)], "pairs 0 and 1 both write block 1"),
    ] {
        refused(s.copy_blocks_within(&mut to, 2, pairs), text);
    }
    let mut bytes = s.alloc::<u8>((1 << 24) + 1)?;
    refused(s.copy_blocks_within(&mut bytes, 1, &[(0, 1 << 24)]), "less than 16777216");
    fails(s.copy_blocks(&from, &mut to, usize::MAX, &[(0, 0)]), "overflows");
    let foreign = cpu().streams().compute().zeros(2)?;
    fails(s.copy_blocks(&foreign, &mut to, 2, &[(0, 0)]), "belongs to");
    assert_eq!(read(&s, &to), [2, 3, 4, 5, 6, 7, 8, 9]);
    Ok(())
}
