//! What copies of blocks and timed events ask of the driver.

use std::time::{Duration, Instant};

use anabranch::Result;

use crate::common::device;
use crate::mock::{alive, calls, leaks, with_driver};

#[test]
fn a_copy_of_blocks_takes_one_launch_for_each_504_pairs() {
    with_driver(13000, &[], || {
        let device = device();
        let s = device.streams().compute();
        let (cache, mut pinned) = (s.zeros::<u8>(2000)?, device.pinned(2000)?);
        for (count, launches) in [(0, 0), (1, 1), (33, 1), (504, 1), (505, 2), (2000, 4)] {
            calls();
            s.copy_blocks(&cache, &mut pinned, 1, &Vec::from_iter((0..count).zip(0..count)))?;
            let made = calls();
            assert_eq!(made.matches("cuLaunchKernel").count(), launches, "{made}");
            assert!(!made.contains("cuMemcpy"), "{made}");
        }
        s.synchronize()
    });
}

#[test]
fn timed_events_are_reused_or_freed() {
    with_driver(13000, &[], || {
        let device = device();
        let s = device.streams().compute();
        let time =
            || s.record_timed_event().and_then(|a| s.record_timed_event()?.duration_since(&a));
        (0..10).try_for_each(|_| time().map(drop))?;
        calls();
        (0..10).try_for_each(|_| time().map(drop))?;
        let made = calls();
        assert_eq!(made.matches("cuEventElapsedTime").count(), 10);
        // The timeline may make one event of its own for each pair. The 20 timers are all old ones.
        assert!(made.matches("cuEventCreate").count() <= 10, "{made}");

        let before = alive(c"event");
        let kept = (0..1000).map(|_| s.record_timed_event().inspect(|one| one.wait().unwrap()));
        drop(kept.collect::<Result<Vec<_>>>()?);
        let deadline = Instant::now() + Duration::from_secs(30);
        while alive(c"event") > before + 256 {
            assert!(Instant::now() < deadline, "{} events are alive", alive(c"event"));
            std::thread::yield_now();
        }
        drop((s, device));
        assert_eq!(leaks(), "");
        Ok(())
    });
}
