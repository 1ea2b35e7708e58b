//! Making, resizing, viewing and filling arrays.

use std::fmt::Debug;
use std::ops::Bound;

use anabranch::{ErrorKind, MemoryLimit, Pod, Resize, Result, Stream, Zeroable};

use crate::common::{MIB, device, device_with, fails, read};

#[test]
fn new_arrays_are_zeroed_filled_or_just_readable() -> Result<()> {
    let s = device().streams().compute();
    drop(s.full(100, -1)?);
    assert_eq!(read(&s, &s.zeros::<i32>(100)?), [0; 100]);
    assert_eq!(read(&s, &s.alloc::<i32>(100)?).len(), 100);
    let mut x = s.full(3, 2.5f32)?;
    assert_eq!((x.len(), x.is_empty(), read(&s, &x)), (3, false, vec![2.5; 3]));
    s.zero(&mut x.slice_mut(1..)?)?;
    assert_eq!(read(&s, &x), [2.5, 0.0, 0.0]);
    Ok(())
}

#[test]
fn resizing_zeroes_or_keeps_the_contents() -> Result<()> {
    let s = device().streams().compute();
    let mut x = s.array_from(&[1, 2, 3])?;
    for (len, contents, wanted) in [
        (5, Resize::Kept, &[1, 2, 3, 0, 0][..]),
        (2, Resize::Kept, &[1, 2]),
        (2, Resize::Kept, &[1, 2]),
        (2, Resize::Unspecified, &[1, 2]),
        (2, Resize::Zeroed, &[0, 0]),
        (0, Resize::Kept, &[]),
        (4, Resize::Zeroed, &[0; 4]),
    ] {
        s.resize(&mut x, len, contents)?;
        assert_eq!(read(&s, &x), wanted, "{len} {contents:?}");
    }
    Ok(())
}

#[test]
fn a_failed_resize_loses_nothing() -> Result<()> {
    let s = device_with(|config| config.memory_limit = MemoryLimit::Bytes(MIB)).streams().compute();
    let mut x = s.array_from(&[1, 2, 3])?;
    fails(s.resize(&mut x, MIB, Resize::Zeroed), "out of device memory");
    fails(s.assign_slice(&vec![0; MIB], &mut x), "out of device memory");
    assert_eq!(read(&s, &x), [1, 2, 3]);
    Ok(())
}

#[test]
fn arrays_are_duplicated_swapped_and_cleared() -> Result<()> {
    let device = device();
    let s = device.streams().compute();
    let mut x = s.array_from(&[1, 2, 3])?;
    let mut y = s.duplicate(&x.slice(1..)?)?;
    s.add_scalar(&mut x, 10)?;
    std::mem::swap(&mut x, &mut y);
    assert_eq!([read(&s, &x), read(&s, &y)], [vec![2, 3], vec![11, 12, 13]]);
    for _ in 0..2 {
        x.clear();
        y.clear();
        assert!(x.is_empty() && device.memory().live == 0);
    }
    Ok(())
}

#[test]
fn assignments_resize_their_destination() -> Result<()> {
    let s = device().streams().compute();
    let (mut x, mut y, mut host) = (s.alloc(0)?, s.zeros(9)?, vec![9; 3]);
    for values in [&[1, 2, 3, 4][..], &[5, 6, 7, 8], &[1], &[]] {
        s.assign_slice(values, &mut x)?;
        s.assign(&x, &mut y)?;
        s.download_vec(&y, &mut host)?;
        assert_eq!(host, values);
    }
    Ok(())
}

#[test]
fn exact_copies_refuse_other_lengths() -> Result<()> {
    let s = device().streams().compute();
    let (mut x, mut y, mut host) = (s.zeros(3)?, s.zeros(4)?, [0; 3]);
    s.upload(&[1, 2, 3], &mut x)?;
    s.copy(&x, &mut y.slice_mut(1..)?)?;
    s.download(&y.slice(..3)?, &mut host)?;
    fails(s.upload(&[7; 3], &mut y), "the destination has 4 elements, but 3 are needed");
    fails(s.copy(&x, &mut y), "the destination has 4 elements, but 3 are needed");
    fails(s.download(&y, &mut host), "the destination has 3 elements, but 4 are needed");
    assert_eq!((host, read(&s, &y)), ([0, 1, 2], vec![0, 1, 2, 3]));
    Ok(())
}

#[test]
fn views_nest_and_are_checked() -> Result<()> {
    let s = device().streams().compute();
    let mut x = s.array_from(&[0u16, 1, 2, 3, 4, 5])?;
    assert_eq!(read(&s, &x.slice(1..5)?.slice(1..=2)?), [2, 3]);
    assert_eq!(read(&s, &x.slice(2..4)?.cast::<u32>()?), [0x0003_0002]);
    assert!(x.slice(6..)?.is_empty());
    let (left, mut right) = x.split_at_mut(2)?;
    s.copy(&left, &mut right.slice_mut(1..3)?)?;
    assert_eq!(read(&s, &x), [0, 1, 2, 0, 1, 5]);

    let backwards = (Bound::Included(3), Bound::Excluded(2));
    for result in [x.slice(..7), x.slice(7..), x.slice(1..=usize::MAX), x.slice(backwards)] {
        assert!(matches!(result.unwrap_err().kind(), ErrorKind::OutOfBounds { len: 6, .. }));
    }
    fails(x.split_at_mut(7), "not within 6 elements");
    fails(x.slice(1..3)?.cast::<u32>(), "not whole elements");
    fails(x.slice(..3)?.cast::<u32>(), "not whole elements");
    Ok(())
}

fn check_fill<T: Pod + PartialEq + Debug>(s: &Stream) -> Result<()> {
    let bytes = Vec::from_iter((1..=size_of::<T>()).map(|at| (at % 251) as u8));
    let value: T = bytemuck::pod_read_unaligned(&bytes);
    for len in [1, 7, 300_000 / size_of::<T>()] {
        let mut x = s.zeros::<T>(len + 2)?;
        s.fill(&mut x.slice_mut(1..=len)?, value)?;
        let wanted = [vec![T::zeroed()], vec![value; len], vec![T::zeroed()]].concat();
        assert!(read(s, &x) == wanted, "{len} of {}", std::any::type_name::<T>());
    }
    Ok(())
}

#[test]
fn fill_takes_any_element_type() -> Result<()> {
    #[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
    #[repr(C)]
    struct Pair(i32, i32);

    let s = &device().streams().compute();
    check_fill::<u8>(s)?;
    check_fill::<i16>(s)?;
    check_fill::<[u8; 3]>(s)?;
    check_fill::<Pair>(s)?;
    check_fill::<[f32; 3]>(s)?;
    check_fill::<u128>(s)?;
    check_fill::<[[u8; 23]; 29]>(s)?;
    assert_eq!(read(s, &s.full(5, ())?), [(); 5]);
    Ok(())
}

#[test]
fn an_array_belongs_to_the_opening_that_made_it() -> Result<()> {
    let (s, other) = (device().streams().compute(), device().streams().compute());
    let mut x = other.zeros::<i32>(2)?;
    let graph = other.device().capture(|_| Ok(()))?;
    for result in
        [s.fill(&mut x, 1), s.upload(&[1, 2], &mut x), s.to_vec(&x).map(drop), s.replay(&graph)]
    {
        assert!(matches!(result.unwrap_err().kind(), ErrorKind::WrongDevice { .. }));
    }
    assert_eq!(read(&other, &x), [0; 2]);
    Ok(())
}
