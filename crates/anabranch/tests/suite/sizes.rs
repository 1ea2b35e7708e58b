//! Lengths that are empty, odd or past 32 bits.

use anabranch::{ErrorKind, Matmul, Result};

use crate::common::{Kernels, device, read};

#[test]
#[ignore = "needs 9 GiB"]
fn large_memory_counts_go_past_32_bits() -> Result<()> {
    let stream = device().streams().compute();
    let len = (1 << 32) + 5;
    let mut x = stream.full(len, 1u8)?;
    stream.add_scalar(&mut x, 1)?;
    let mut y = stream.duplicate(&x)?;
    for at in [(1 << 31) - 1, 1 << 31, 1 << 32, len - 1] {
        assert_eq!(read(&stream, &y.slice(at..=at)?), [2], "at {at}");
    }
    stream.fill(&mut y.slice_mut(len - 1..)?, 9)?;
    assert_eq!([stream.min(&y)?.wait()?, stream.max(&y)?.wait()?], [Some(2), Some(9)]);
    stream.sequence(&mut x, 0)?;
    assert_eq!(read(&stream, &x.slice(len - 6..)?), [255, 0, 1, 2, 3, 4]);
    Ok(())
}

#[test]
fn a_size_that_overflows_is_an_error() {
    let (device, len) = (device(), usize::MAX / 4 + 2);
    let stream = device.streams().compute();
    for error in [stream.alloc::<f32>(len).unwrap_err(), device.pinned::<f32>(len).unwrap_err()] {
        assert!(matches!(error.kind(), ErrorKind::SizeOverflow { element_size: 4, .. }), "{error}");
    }
}

#[test]
fn everything_takes_empty_arrays() -> Result<()> {
    let device = device();
    let (kernels, stream) = (Kernels::load(&device), device.streams().compute());
    let (mut x, mut y) = (stream.alloc::<i32>(0)?, stream.array_from::<i32>(&[])?);
    let mut host = device.pinned::<i32>(0)?;
    let mut work = |s: &anabranch::Stream| {
        s.fill(&mut x, 1)?;
        s.sequence(&mut x, 1)?;
        s.add_scalar(&mut x, 1)?;
        s.copy(&x, &mut host)?;
        s.upload(&[], &mut x)?;
        s.uniform(&mut s.rng(1)?, &mut s.alloc(0)?)?;
        kernels.plus(s, &x, &mut y, 1)
    };
    work(&stream)?;
    stream.replay(&device.capture(work)?)?;
    stream.replay(&device.capture(|_| Ok(()))?)?;
    assert!(read(&stream, &y).is_empty() && host.read()?.is_empty());
    assert_eq!([stream.min(&x)?.wait()?, stream.max(&x)?.wait()?], [None, None]);
    device.synchronize()
}

#[test]
fn a_product_over_nothing_is_zero() -> Result<()> {
    let stream = device().streams().compute();
    let (none, mut c) = (stream.alloc::<f32>(0)?, stream.full(6, f32::NAN)?);
    stream.matmul(&Matmul::new(0, 3, 2), &none, &c, &mut stream.alloc(0)?)?;
    stream.matmul(&Matmul::new(2, 3, 0), &none, &none, &mut c)?;
    assert_eq!(read(&stream, &c), [0.0; 6]);
    stream.fill(&mut c, 3.0)?;
    stream.matmul(&Matmul::new(2, 3, 0).scaled(1.0, 2.0), &none, &none, &mut c)?;
    assert_eq!(read(&stream, &c), [6.0; 6]);
    Ok(())
}

#[test]
fn normals_fill_odd_views_and_nothing_beside_them() -> Result<()> {
    let stream = device().streams().compute();
    for len in [1, 3, 1001] {
        let mut x = stream.full(len + 8, 100.0)?;
        stream.normal(&mut stream.rng(7)?, &mut x.slice_mut(3..3 + len)?, 0.0, 1.0)?;
        for (at, value) in read(&stream, &x).into_iter().enumerate() {
            let inside = (3..3 + len).contains(&at);
            assert!(if inside { value.abs() < 6.0 } else { value == 100.0 }, "[{at}] of {len}");
        }
    }
    Ok(())
}
