//! Arithmetic on whole arrays, for every type of number.

use std::any::type_name;
use std::fmt::Debug;

use anabranch::{Broadcast, Number, Result, Stream, bf16, f16};

use crate::common::reals::{Failures, Real, download, noise, upload};
use crate::common::{device, fails, read};

/// Views that start and end off any vector's boundary, and one that the CPU splits over threads.
const VIEWS: [(usize, usize); 4] = [(0, 1), (1, 5), (3, 1030), (0, 300_001)];

fn extremes<T: Number>(s: &Stream, values: &[T]) -> Result<[T; 2]> {
    let x = s.array_from(values)?;
    Ok([s.min(&x)?.wait()?.unwrap(), s.max(&x)?.wait()?.unwrap()])
}

/// `nth(i)` is `nth(0) + i`, and `shifted(x)` is `x + step`.
fn check<T: Number + Debug + PartialOrd>(
    s: &Stream,
    nth: fn(usize) -> T,
    (step, shifted): (T, fn(T) -> T),
    [least, greatest]: [T; 2],
) -> Result<()> {
    for (start, len) in VIEWS {
        let case = format!("{len} of {} from {start}", type_name::<T>());
        let mut x = s.full(start + len + 1, greatest)?;
        let mut wanted = vec![greatest; x.len()];
        let inside = start..start + len;
        s.sequence(&mut x.slice_mut(inside.clone())?, nth(0))?;
        wanted.splice(inside.clone(), (0..len).map(nth));
        assert!(read(s, &x) == wanted, "sequence: {case}");

        s.add_scalar(&mut x.slice_mut(inside.clone())?, step)?;
        wanted[inside.clone()].iter_mut().for_each(|value| *value = shifted(*value));
        assert!(read(s, &x) == wanted, "add: {case}");

        wanted[inside.clone()].sort_by(|a, b| a.partial_cmp(b).unwrap());
        let found = s.max(&x.slice(inside.clone())?)?.wait()?;
        assert_eq!(found, Some(wanted[start + len - 1]), "max: {case}");
        s.fill(&mut x.slice_mut(start + len..)?, least)?;
        assert_eq!(s.min(&x.slice(inside)?)?.wait()?, Some(wanted[start]), "min: {case}");
        assert_eq!(s.min(&x)?.wait()?, Some(least), "min at the end: {case}");
    }
    assert_eq!(extremes(s, &[least])?, [least; 2]);
    assert_eq!(extremes(s, &[greatest])?, [greatest; 2]);
    assert_eq!(s.min(&s.alloc::<T>(0)?)?.wait()?, None);
    Ok(())
}

#[test]
fn integers_count_add_and_wrap_on_the_device() -> Result<()> {
    let s = &device().streams().compute();
    macro_rules! check {
        ($($type:ty)*) => {$(
            let nth = |i| (<$type>::MAX as i128 - 2 + i as i128) as $type;
            let shifted = |x| (x as i128 + 100) as $type;
            check(s, nth, (100, shifted), [<$type>::MIN, <$type>::MAX])?;
        )*};
    }
    check!(i8 i16 i32 i64 isize u8 u16 u32 u64 usize);
    Ok(())
}

#[test]
fn floats_count_add_and_order_nan_and_zeros_on_the_device() -> Result<()> {
    let s = &device().streams().compute();
    macro_rules! check {
        ($($type:ty, $from:expr;)*) => {$(
            let nth = |i| $from(i as f32 - 2.5);
            let shifted = |x: $type| x + $from(0.75);
            check(s, nth, ($from(0.75), shifted), [<$type>::NEG_INFINITY, <$type>::INFINITY])?;
            let zeros = extremes::<$type>(s, &[0.0, -0.0, 0.0].map($from))?;
            assert_eq!(zeros.map(<$type>::is_sign_negative), [true, false]);
            for (at, nan) in [(0, <$type>::NAN), (999, -<$type>::NAN)] {
                let mut values = Vec::from_iter((0..1000).map(nth));
                values[at] = nan;
                assert!(extremes(s, &values)?.iter().all(|value| value.is_nan()));
            }
        )*};
    }
    check! { f16, f16::from_f32; bf16, bf16::from_f32; f32, f32::from; f64, <f64 as From<f32>>::from; }
    Ok(())
}

#[test]
fn comparison_gives_the_sum_of_squares_its_rms_and_the_worst_element() -> Result<()> {
    let s = device().streams().compute();
    let x = s.array_from(&[1.0f32, 5.0, f32::NAN, f32::INFINITY])?;
    let found = s.compare(&x, &[4.0, 1.0, f32::NAN, f32::INFINITY])?;
    let worst = found.worst.unwrap();
    assert_eq!((found.sum_of_squares, found.rms), (25.0, 2.5));
    assert_eq!((worst.index, worst.actual, worst.expected), (1, 5.0, 1.0));
    let found = s.compare(&x, &[100.0, 5.0, 0.0, f32::INFINITY])?;
    assert!(found.rms.is_nan() && found.worst.unwrap().index == 2);
    let found = s.compare(&x.slice(..0)?, &[])?;
    assert_eq!((found.rms, found.worst), (0.0, None));
    fails(s.compare(&x, &[0.0]), "the host data has 1 elements, but 4");

    let mut long = vec![7u8; 5_000_000];
    let x = s.array_from(&long)?;
    long[4_999_998] = 10;
    let found = s.compare(&x, &long)?;
    assert_eq!((found.sum_of_squares, found.worst.unwrap().index), (9.0, 4_999_998));
    Ok(())
}

fn check_broadcasts<T: Real>(s: &Stream, failures: &mut Failures) {
    let shapes: [(&[usize], &[usize]); 9] = [
        (&[], &[]),
        (&[7], &[7]),
        (&[5, 3], &[]),
        (&[5, 3], &[3]),
        (&[5, 3], &[5, 1]),
        (&[2, 3, 4, 5], &[1, 3, 1, 1]),
        (&[2, 1, 3, 4], &[2, 1, 1, 4]),
        (&[2, 3, 2, 3, 2, 3, 2, 3], &[2, 1, 2, 1, 2, 1, 2, 1]),
        (&[3, 257, 131], &[257, 1]),
    ];
    for (shape, b_shape) in shapes {
        let (a, b) =
            (noise::<T>(shape.iter().product(), 1), noise::<T>(b_shape.iter().product(), 2));
        let place_in_b = |mut at: usize| {
            let (mut place, mut step) = (0, 1);
            for (size, b_size) in shape.iter().rev().zip(b_shape.iter().rev()) {
                (place, step, at) = (place + at % size % b_size * step, step * b_size, at / size);
            }
            place
        };
        let wanted = Vec::from_iter((0..a.len()).map(|at| 2.0 * a[at] - 0.5 * b[place_in_b(at)]));
        let sum = Broadcast::new(shape, b_shape).scaled(2.0, -0.5);
        let (mut a, b, mut c) = (upload::<T>(s, &a), upload(s, &b), s.zeros(a.len()).unwrap());
        let case = format!("{} {b_shape:?} to {shape:?}", T::NAME);
        let found = s.add_broadcast(&sum, &a, &b, &mut c).and_then(|()| download(s, &c));
        failures.compare(&case, found, &wanted, T::TOLERANCE);
        let found = s.add_broadcast_assign(&sum, &mut a, &b).and_then(|()| download(s, &a));
        failures.compare(&format!("{case} in place"), found, &wanted, T::TOLERANCE);
    }
}

#[test]
fn broadcast_sums_match_the_definition() -> Result<()> {
    let (s, mut failures) = (&device().streams().compute(), Failures::default());
    check_broadcasts::<f32>(s, &mut failures);
    check_broadcasts::<f16>(s, &mut failures);
    check_broadcasts::<bf16>(s, &mut failures);
    failures.assert_none();

    let (mut a, b) = (s.zeros::<f32>(6)?, s.zeros(2)?);
    fails(s.add_broadcast_assign(&Broadcast::new(&[2, 3], &[2]), &mut a, &b), "[2] to [2, 3]");
    fails(s.add_broadcast_assign(&Broadcast::new(&[2, 3], &[3]), &mut a, &b), "b has 2 elements");
    fails(s.add_broadcast_assign(&Broadcast::new(&[1; 9], &[]), &mut a, &b), "up to 8 dimensions");
    Ok(())
}
