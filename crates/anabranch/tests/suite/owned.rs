//! Views that own their share of an array.

use anabranch::{Array, OwnedView, OwnedViewMut, PinnedArray, Resize, Result};

use crate::common::{Kernels, device, device_with, fails, let_others_run, read, stall, streams};

#[test]
fn parts_do_not_wait_for_each_other_but_the_whole_waits_for_all() -> Result<()> {
    let device = device();
    let [a, b] = streams(&device);
    let mut right = OwnedViewMut::from(b.zeros::<i32>(6)?);
    let mut left = right.split_to(2)?;
    let stalled = stall(&a);
    a.fill(&mut left, 1)?;
    b.fill(&mut right, 2)?;
    assert_eq!(read(&b, &right), [2; 4]);
    let right = Array::try_from(right).unwrap_err();
    drop(left);
    let whole = b.to_vec(&Array::try_from(right).unwrap())?;
    let_others_run();
    stalled.open();
    assert_eq!(whole.wait()?, [1, 1, 2, 2, 2, 2]);
    Ok(())
}

#[test]
fn threads_write_their_own_parts_and_read_a_shared_one() -> Result<()> {
    let device = device_with(|config| config.hostile_schedule = Some(1));
    let [main] = streams(&device);
    let mut rest = OwnedViewMut::from(main.array_from(&Vec::from_iter(0..90))?);
    let input = OwnedView::from(rest.split_to(10)?);
    let mut threads = Vec::new();
    for amount in 1..=8 {
        let (input, mut mine, device) = (input.clone(), rest.split_to(10)?, device.clone());
        threads.push(std::thread::spawn(move || {
            let stream = device.new_stream()?;
            Kernels::load(&device).plus(&stream, &input, &mut mine, 100 * amount)?;
            stream.add_scalar(&mut mine, 1000).map(|()| mine)
        }));
    }
    let mut parts = threads.into_iter().map(|thread| thread.join().unwrap().unwrap());
    let mut all = parts.next().unwrap();
    parts.try_for_each(|mut next| all.append(&mut next))?;
    let expected = (1..=8).flat_map(|part| (0..10).map(move |x| x + 100 * part + 1000));
    assert_eq!(read(&main, &all), Vec::from_iter(expected));
    assert_eq!(read(&main, &input.slice(7..)?.slice(1..)?), [8, 9]);
    Ok(())
}

#[test]
fn the_memory_lives_as_long_as_any_view_or_graph() -> Result<()> {
    let device = device();
    let stream = device.streams().compute();
    let mut left = OwnedViewMut::from(stream.zeros::<i32>(128)?);
    let mut right = left.split_off(64)?;
    let graph = device.capture(|s| s.add_scalar(&mut right, 3))?;
    drop(left);
    stream.replay(&graph)?;
    assert_eq!(read(&stream, &right), [3; 64]);
    drop(right);
    assert_eq!(device.memory().live, 512);
    drop(graph);
    assert_eq!(device.memory().live, 0);
    Ok(())
}

#[test]
fn a_pinned_array_comes_back_only_as_one() -> Result<()> {
    let device = device();
    let stream = device.streams().compute();
    let mut left = OwnedViewMut::from(device.pinned_from(&[1, 2, 3, 4])?);
    let mut right = left.split_off(2)?;
    stream.host_function("swap", (&mut left, &mut right), |(a, b)| a.swap_with_slice(b))?;
    drop(right);
    let left = Array::try_from(left).unwrap_err();
    assert_eq!(*PinnedArray::try_from(left).unwrap().read()?, [3, 4, 1, 2]);
    assert!(PinnedArray::try_from(OwnedView::from(stream.zeros::<u8>(1)?)).is_err());
    Ok(())
}

#[test]
fn a_refused_split_or_append_changes_nothing() -> Result<()> {
    let stream = device().streams().compute();
    let mut first = OwnedViewMut::from(stream.array_from(&[1, 2, 3])?);
    fails(first.split_off(4), "not within 3 elements");
    fails(first.split_to(usize::MAX), "not within 3 elements");
    let (mut third, mut second) = (first.split_off(2)?, first.split_off(1)?);
    fails(first.append(&mut third), "starts at byte 8, not at 4");
    fails(second.append(&mut first), "starts at byte 0, not at 8");
    let mut other = OwnedViewMut::from(stream.zeros(3)?).split_off(1)?;
    fails(first.append(&mut other), "another array");
    first.append(&mut second)?;
    assert_eq!(
        [&first, &second, &third].map(|part| read(&stream, part)),
        [vec![1, 2], vec![], vec![3]]
    );
    Ok(())
}

#[test]
fn views_made_in_a_failed_capture_stay_within_their_memory() -> Result<()> {
    let device = device();
    let stream = device.streams().compute();
    let (mut x, mut view) = (stream.array_from(&[1, 2])?, None);
    let capture = device.capture(|s| {
        s.resize(&mut x, 1000, Resize::Kept)?;
        view = Some(OwnedViewMut::from(x));
        Err::<(), _>(anabranch::Error::other("on purpose"))
    });
    fails(capture, "on purpose");
    let mut view = view.unwrap();
    stream.fill(&mut view, 7)?;
    assert_eq!(read(&stream, &view), [7; 1000]);
    assert_eq!(Array::try_from(view).unwrap().len(), 1000);
    Ok(())
}
