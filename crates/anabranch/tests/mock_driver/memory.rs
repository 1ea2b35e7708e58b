//! Arrays that grow in place.

use anabranch::{ErrorKind, Result};

use crate::common::{MIB, device, fails, read};
use crate::mock::{alive, calls, fail, failed, leaks, with_driver};

#[test]
fn growing_only_maps_the_new_pages() {
    with_driver(13000, &[], || {
        {
            let stream = device().streams().compute();
            let mut x = stream.alloc_growable::<u8>(3, 64 * MIB)?;
            stream.upload(&[1, 2, 3], &mut x)?;
            calls();
            stream.grow(&mut x, 2 * MIB)?;
            assert_eq!(calls(), "");
            stream.grow(&mut x, 2 * MIB + 1)?;
            assert_eq!(calls(), "cuMemCreate cuMemMap cuMemRelease cuMemSetAccess");
            stream.upload(&[4, 5], &mut x.slice_mut(2 * MIB - 1..)?)?;
            let values = read(&stream, &x);
            assert_eq!([&values[..3], &values[2 * MIB - 1..]].concat(), [1, 2, 3, 4, 5]);
        }
        assert_eq!(leaks(), "");
        Ok(())
    });
}

#[test]
fn addresses_return_at_trim_and_when_they_run_out() {
    with_driver(13000, &["-DGIB=80", "-DADDRESSES=(512ul<<30)"], || {
        let device = device();
        let stream = device.streams().compute();
        let take_all = |len, most| {
            let arrays = std::iter::from_fn(|| stream.alloc_growable::<u8>(len, most).ok());
            Vec::from_iter(arrays).len()
        };
        assert_eq!((take_all(0, 64 << 30), alive(c"addresses")), (8, 8));
        assert_eq!((device.trim()?, alive(c"addresses")), (0, 0));
        assert_eq!(
            [take_all(1, 64 << 30), take_all(1, 32 << 30), take_all(0, 64 << 30)],
            [8, 16, 8]
        );
        stream.alloc::<u8>(1).map(drop)
    });
}

#[test]
fn a_dropped_arrays_pages_serve_the_next_with_no_call() {
    with_driver(13000, &[], || {
        let stream = device().streams().compute();
        drop(stream.alloc_growable::<u8>(6 * MIB, 64 * MIB)?);
        calls();
        let mut x = stream.alloc_growable::<u8>(1, 64 * MIB)?;
        stream.grow(&mut x, 6 * MIB)?;
        assert_eq!(calls(), "");
        Ok(())
    });
}

#[test]
fn idle_pages_of_dropped_arrays_are_bounded_and_a_small_array_pins_no_large_one() {
    with_driver(13000, &["-DGIB=80"], || {
        let device = device();
        let stream = device.streams().compute();
        drop(stream.alloc_growable::<u8>(1024 * MIB, 1024 * MIB)?);
        let _small = stream.alloc_growable::<u8>(1, 1024 * MIB)?;
        assert_eq!(device.memory().reserved, 256 * MIB);
        device.trim()?;
        assert_eq!((device.memory().reserved, alive(c"mapping")), (2 * MIB, 1));
        Ok(())
    });
}

#[test]
fn a_gpu_without_virtual_memory_says_so() {
    with_driver(12000, &["-DNO_MAPPING"], || {
        let stream = device().streams().compute();
        let error = fails(stream.alloc_growable::<u8>(1, 2), "no virtual memory management");
        assert!(matches!(error.kind(), ErrorKind::Unsupported { .. }));
        stream.alloc::<u8>(1).map(drop)
    });
}

#[test]
fn a_failure_while_growing_leaves_the_array_as_it_was() {
    fn attempt(call: usize) -> Result<bool> {
        let device = device();
        let stream = device.streams().compute();
        let mut x = stream.alloc_growable::<u8>(2, 64 * MIB)?;
        stream.upload(&[1, 2], &mut x)?;
        fail(call, 1);
        let (grown, function) = (stream.grow(&mut x, 5 * MIB), failed());
        fail(usize::MAX, 0);
        assert_eq!(grown.is_ok(), function.is_empty());
        if grown.is_err() {
            let stats = device.memory();
            assert_eq!((x.len(), stats.live, stats.reserved), (2, 256, 2 * MIB), "{function}");
            assert_eq!(alive(c"mapping"), 1);
            stream.grow(&mut x, 5 * MIB)?;
        }
        assert_eq!(read(&stream, &x)[..2], [1, 2]);
        Ok(grown.is_err())
    }

    with_driver(13000, &[], || {
        let mut call = 0;
        while attempt(call)? {
            call += 1;
        }
        assert_eq!(call, 7);
        Ok(())
    });
}
