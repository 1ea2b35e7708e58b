//! Awaiting results, on any executor.

use std::future::Future;
use std::pin::pin;
use std::sync::Arc;
use std::sync::mpsc::{Sender, channel};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use anabranch::Result;

use crate::common::{block_on, device, stall, streams};

#[test]
fn downloads_events_and_arrays_are_awaited() -> Result<()> {
    let device = device();
    let [a, b] = streams(&device);
    let (mut x, mut host) = (a.zeros::<i32>(3)?, device.pinned(3)?);
    block_on(async {
        stall(&a).open_soon();
        a.sequence(&mut x, 1)?;
        assert_eq!(b.to_vec(&x)?.await?, [1, 2, 3]);
        stall(&a).open_soon();
        a.add_scalar(&mut x, 1)?;
        x.ready().await?;
        assert!(a.is_idle()?);
        stall(&a).open_soon();
        a.copy(&x, &mut host)?;
        a.record_event()?.await?;
        assert!(host.idle().is_ready()?);
        assert_eq!(b.max(&host)?.await?, Some(4));
        Ok(())
    })
}

struct Report(Sender<&'static str>, &'static str);

impl Wake for Report {
    fn wake(self: Arc<Self>) {
        self.0.send(self.1).unwrap();
    }
}

#[test]
fn only_the_latest_waker_is_woken_and_not_by_a_stalled_neighbour() -> Result<()> {
    let [a, b] = streams(&device());
    let (x, y) = (a.full(1, 1)?, b.full(1, 2)?);
    let (slow_stall, quick_stall) = (stall(&a), stall(&b));
    let (mut slow, mut quick) = (pin!(a.to_vec(&x)?), pin!(b.to_vec(&y)?));
    let (sender, woken) = channel();
    let [old, new, neighbour] =
        ["old", "new", "neighbour"].map(|name| Waker::from(Arc::new(Report(sender.clone(), name))));
    // On a GPU a future wakes itself at first, but must stop.
    for (future, waker) in [(&mut slow, &neighbour), (&mut quick, &old)] {
        let is_left_asleep = |_| {
            assert!(future.as_mut().poll(&mut Context::from_waker(waker)).is_pending());
            std::thread::sleep(Duration::from_millis(1));
            woken.try_recv().is_err()
        };
        assert!((0..100).any(is_left_asleep));
    }
    assert!(quick.as_mut().poll(&mut Context::from_waker(&new)).is_pending());
    quick_stall.open();
    assert_eq!(woken.recv_timeout(Duration::from_secs(30)), Ok("new"));
    let result = quick.poll(&mut Context::from_waker(&new));
    assert!(matches!(result, Poll::Ready(Ok(values)) if values == [2]));
    assert!(!slow.is_ready()?);
    slow_stall.open();
    assert_eq!(woken.recv_timeout(Duration::from_secs(30)), Ok("neighbour"));
    Ok(())
}

#[test]
fn a_result_outlives_its_array_stream_and_device() -> Result<()> {
    let pending = {
        let [s] = streams(&device());
        let mut x = s.full(2, 1)?;
        stall(&s).open_soon();
        let pending = s.to_vec(&x)?;
        s.fill(&mut x, 2)?;
        pending
    };
    assert_eq!(std::thread::spawn(|| block_on(pending)).join().unwrap()?, [1; 2]);
    Ok(())
}
