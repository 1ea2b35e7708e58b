//! Small programs on the real timelines, events, buffers, pools and CPU queues, under many interleavings
//! of their threads. The checker also reports a deadlock, and a thread that never ends.
//!
//! They use copies and host functions, which a queue's worker runs itself: the checker does not
//! control the kernels' pool.

use shuttle::scheduler::{PctScheduler, RandomScheduler, Schedule, Scheduler, Task, TaskId};

use crate::base::reentry::InsideOperation;
use crate::base::sync::thread;
use crate::{Array, Config, Device, DeviceSelector, ErrorKind, MemoryLimit, Result, Stream};

const SCHEDULES: usize = 2000;
const PAGE: usize = 2 << 20;

/// Runs `program` under uniformly random schedules, then under ones that starve threads for long.
fn explore(limit: usize, program: fn(&Device) -> Result<()>) {
    explore_with(RandomScheduler::new_from_seed(0, SCHEDULES), limit, program);
    explore_with(PctScheduler::new_from_seed(0, 4, SCHEDULES), limit, program);
}

/// Lets a thread run for many steps at a time, so that it can fit a whole operation between two steps of another.
/// It starves no thread for good, which the flusher's loop could not bear.
struct Bursts(RandomScheduler);

impl Scheduler for Bursts {
    fn new_execution(&mut self) -> Option<Schedule> {
        self.0.new_execution()
    }

    fn next_task(&mut self, ready: &[&Task], last: Option<TaskId>, yields: bool) -> Option<TaskId> {
        let can_go_on = !yields && ready.iter().any(|task| Some(task.id()) == last);
        let goes_on = can_go_on && !self.0.next_u64().is_multiple_of(16);
        if goes_on { last } else { self.0.next_task(ready, last, yields) }
    }

    fn next_u64(&mut self) -> u64 {
        self.0.next_u64()
    }
}

fn explore_with(
    scheduler: impl Scheduler + 'static,
    limit: usize,
    program: fn(&Device) -> Result<()>,
) {
    let mut settings = shuttle::Config::new();
    settings.stack_size = 1 << 20;
    shuttle::Runner::new(scheduler, settings).run(move || {
        let config = Config {
            device: DeviceSelector::Cpu,
            memory_limit: MemoryLimit::Bytes(limit),
            // With this, a graph's nodes run on the worker too.
            hostile_schedule: Some(0),
            ..Config::default()
        };
        program(&Device::open(config).unwrap()).unwrap();
    });
}

fn both<A: Send, B: Send>(
    first: impl FnOnce() -> Result<A> + Send,
    second: impl FnOnce() -> Result<B> + Send,
) -> Result<(A, B)> {
    thread::scope(|scope| {
        let second = scope.spawn(second);
        Ok((first()?, second.join().unwrap()?))
    })
}

/// Lets other threads run between its read and its write.
fn add(stream: &Stream, array: &mut Array<u32>, value: u32) -> Result<()> {
    stream.host_function("add", array, move |values| {
        let sum = values[0] + value;
        // The checker's threads share the one real thread's flag.
        let _outside = InsideOperation::leave();
        thread::yield_now();
        values[0] = sum;
    })
}

fn read(stream: &Stream, array: &Array<u32>) -> Result<u32> {
    Ok(stream.to_vec(&array.slice(..1)?)?.wait()?[0])
}

#[test]
fn readers_on_two_threads_come_between_two_writes() {
    explore(PAGE, |device| {
        let [a, b, c] = [(); 3].map(|()| device.new_stream().unwrap());
        let mut x = a.array_from(&[1])?;
        let (y, z) = both(|| b.duplicate(&x), || c.duplicate(&x))?;
        add(&a, &mut x, 1)?;
        assert_eq!([read(&a, &y)?, read(&b, &z)?, read(&c, &x)?], [1, 1, 2]);
        Ok(())
    });
}

#[test]
fn a_late_mark_covers_its_operation_while_the_producer_goes_on() {
    explore(PAGE, |device| {
        let [a, b] = [(); 2].map(|()| device.new_stream().unwrap());
        let (x, mut y) = (a.array_from(&[1])?, a.array_from(&[2])?);
        let (_, seen) = both(|| add(&a, &mut y, 1).and(add(&a, &mut y, 1)), || read(&b, &x))?;
        assert_eq!([seen, read(&b, &y)?], [1, 4]);
        Ok(())
    });
}

#[test]
fn two_threads_share_streams_and_arrays_in_opposite_orders() {
    explore(PAGE, |device| {
        let [a, b] = [(); 2].map(|()| device.new_stream().unwrap());
        let (x, y) = (a.array_from(&[1])?, b.array_from(&[10])?);
        let sum = |first: &Stream, second: &Stream, inputs: (&Array<u32>, &Array<u32>)| {
            let mut sum = first.alloc(1)?;
            first.host_function("sum", (inputs, &mut sum), |((p, q), sum)| sum[0] = p[0] + q[0])?;
            read(second, &sum)
        };
        assert_eq!(both(|| sum(&a, &b, (&x, &y)), || sum(&b, &a, (&y, &x)))?, (11, 11));
        Ok(())
    });
}

#[test]
fn replays_and_eager_work_from_two_threads_lose_no_update() {
    explore(PAGE, |device| {
        let [a, b] = [(); 2].map(|()| device.new_stream().unwrap());
        let mut x = a.array_from(&[0])?;
        // Work that slipped between its nodes would be overwritten.
        let graph = device.capture(|s| {
            let mut copy = s.duplicate(&x)?;
            add(s, &mut copy, 1)?;
            s.copy(&copy, &mut x)
        })?;
        both(|| a.replay(&graph), || add(&b, &mut x, 10).and(b.replay(&graph)))?;
        assert_eq!(read(&a, &x)?, 12);
        Ok(())
    });
}

#[test]
fn a_host_borrow_either_follows_a_replay_or_refuses_it() {
    explore(PAGE, |device| {
        let stream = device.new_stream()?;
        let mut host = device.pinned_from(&[0u32])?;
        let graph = device.capture(|s| s.host_function("set", &mut host, |host| host[0] = 1))?;
        let look = || {
            let guard = host.read()?;
            let before = guard[0];
            stream.synchronize()?;
            assert_eq!(*std::hint::black_box(&guard[0]), before);
            Ok(())
        };
        let (replayed, ()) = both(|| Ok(stream.replay(&graph)), look)?;
        assert!(
            replayed.as_ref().err().is_none_or(|error| *error.kind() == ErrorKind::HostBorrowed)
        );
        assert_eq!(host.read()?[0], u32::from(replayed.is_ok()));
        Ok(())
    });
}

#[test]
fn a_block_freed_on_one_thread_is_reused_in_order_on_another() {
    explore(PAGE, |device| {
        let [a, b] = [(); 2].map(|()| device.new_stream().unwrap());
        let mut x = a.alloc::<u32>(PAGE / 4)?;
        a.upload(&[1], &mut x.slice_mut(..1)?)?;
        let last_use = || {
            let seen = a.to_vec(&x.slice(..1)?)?;
            drop(x);
            seen.wait()
        };
        let reuse = || {
            let mut y = loop {
                match b.alloc::<u32>(PAGE / 4) {
                    Ok(y) => break y,
                    Err(_) => thread::yield_now(),
                }
            };
            b.upload(&[2], &mut y.slice_mut(..1)?)?;
            read(&b, &y)
        };
        assert_eq!(both(last_use, reuse)?, (vec![1], 2));
        Ok(())
    });
}

#[test]
fn memory_that_another_thread_is_mapping_or_trimming_is_not_out() {
    explore(PAGE, |device| {
        let stream = device.streams().compute();
        let allocate = || stream.alloc::<u8>(1).map(drop);
        both(allocate, allocate)?;
        both(allocate, || device.trim()).map(drop)
    });
}

#[test]
fn two_threads_cannot_pass_the_limit_together() {
    explore(256, |device| {
        let stream = device.streams().compute();
        let allocate = || Ok(stream.alloc::<u8>(256).ok());
        let (first, second) = both(allocate, allocate)?;
        assert_ne!(first.is_some(), second.is_some());
        Ok(())
    });
}

#[test]
fn trimming_unmaps_nothing_that_is_in_use() {
    explore(PAGE, |device| {
        let stream = device.new_stream()?;
        let seen = || stream.to_vec(&stream.array_from(&[7])?)?.wait();
        assert_eq!(both(seen, || device.trim().and(device.trim_pinned()))?.0, [7]);
        Ok(())
    });
}

#[test]
fn auxiliary_streams_on_two_threads_recycle_timelines() {
    explore(PAGE, |device| {
        let main = device.streams().compute();
        let work = || {
            let mut x = main.array_from(&[0])?;
            (0..2).try_for_each(|_| main.with_aux(|aux| add(aux, &mut x, 1)))?;
            read(&main, &x)
        };
        assert_eq!(both(work, work)?, (2, 2));
        Ok(())
    });
}

/// The schedules are random only: the flusher polls a clock, so it would spin while others starve.
#[test]
fn held_work_reaches_a_consumer_while_its_producer_goes_on() {
    use std::sync::atomic::AtomicU64;
    use std::sync::atomic::Ordering::Relaxed;
    static REPLAYED: AtomicU64 = AtomicU64::new(0);
    explore_with(RandomScheduler::new_from_seed(0, SCHEDULES), PAGE, |device| {
        let [a, b] = [(); 2].map(|()| device.new_stream().unwrap());
        let (mut x, mut y, mut z) = (a.array_from(&[0])?, a.array_from(&[0])?, a.alloc(1)?);
        for pass in 1..=4 {
            a.synchronize()?;
            (0..3).try_for_each(|_| a.add_scalar(&mut x, pass))?;
            let mut produce = || (0..3).try_for_each(|_| a.add_scalar(&mut y, 1));
            match pass {
                4 => both(produce, || b.copy(&x, &mut z)).map(drop)?,
                _ => produce()?,
            }
        }
        assert_eq!([read(&b, &z)?, read(&b, &y)?], [30, 12]);
        REPLAYED.fetch_add(device.counters().replayed, Relaxed);
        Ok(())
    });
    // Only what was held is replayed. In some schedules the flusher sends all of it early.
    assert!(REPLAYED.load(Relaxed) >= SCHEDULES as u64, "{REPLAYED:?}");
}

#[test]
fn a_thread_that_sends_held_work_takes_back_no_later_operation() {
    explore_with(Bursts(RandomScheduler::new_from_seed(0, 5 * SCHEDULES)), PAGE, |device| {
        let [a, b] = [(); 2].map(|()| device.new_stream().unwrap());
        let (mut x, mut y, mut z) = (a.array_from(&[0])?, a.array_from(&[0])?, a.alloc::<u32>(1)?);
        for adds in [4, 4, 2] {
            a.synchronize()?;
            (0..adds).try_for_each(|_| a.add_scalar(&mut x, 1))?;
        }
        // From now on the stream need not lock its batch.
        a.set_auto_graphs(false);
        let before = device.counters().operations;
        both(|| (0..4).try_for_each(|_| a.add_scalar(&mut y, 1u32)), || b.copy(&x, &mut z))?;
        assert_eq!(device.counters().operations - before, 5);
        Ok(())
    });
}

#[test]
fn every_future_is_woken() {
    explore(PAGE, |device| {
        let [a, b] = [(); 2].map(|()| device.new_stream().unwrap());
        let x = a.array_from(&[5])?;
        let fetch = |stream: &Stream| shuttle::future::block_on(stream.to_vec(&x)?);
        assert_eq!(both(|| fetch(&a), || fetch(&b))?, (vec![5], vec![5]));
        Ok(())
    });
}
