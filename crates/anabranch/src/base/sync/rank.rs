//! The order in which locks are taken, and its check in debug builds.

/// A lock's place in the lock order. A thread may wait for a lock only while all the locks that it
/// holds come earlier in this list. `try_lock` never waits, so it is allowed in any order.
///
/// Only the first four are held across a driver call that can block, and only the first across a wait
/// for a device. The locks inside the CUDA back end and the trace's sessions have no rank: code that
/// holds one takes none of these.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Rank {
    /// The right to issue a timeline's next operation. A copy between devices holds two, which it takes
    /// in the order of their keys.
    Timeline,
    /// A timeline's held operations. Whoever has them waits for no other timeline.
    Batch,
    /// The right of a device's flusher thread to use its timelines, whose batches it only tries to lock.
    Flusher,
    /// The right to grow or shrink a pool.
    PoolResize,
    /// What a device's notifier thread is polling for.
    Notifier,
    /// A buffer's history. An operation holds those of all its buffers, taken in order of address.
    Buffer,
    /// A pool's free blocks.
    Pool,
    /// A timeline's recorded events.
    Events,
    /// The timers of a device that is being profiled.
    Timers,
    /// The tasks of a CPU queue.
    CpuQueue,
    /// A small value, under whose lock no other is taken.
    Leaf,
}

pub(super) use check::{Held, Place};

/// Checks that this thread may wait for a device, which can take any length of time.
#[inline]
pub(crate) fn before_waiting() {
    check::assert_nothing_held_after(Rank::Timeline, "wait for a device");
}

#[cfg(debug_assertions)]
mod check {
    use std::cell::Cell;

    use super::super::standard::thread_local;
    use super::Rank;

    const RANKS: usize = Rank::Leaf as usize + 1;

    thread_local! {
        /// For each rank, how many locks this thread holds, and the key of the last one taken.
        static HELD: [Cell<(usize, usize)>; RANKS] = const { [const { Cell::new((0, 0)) }; RANKS] };
    }

    /// A lock's rank and, if several of that rank may be held at once, its key among them.
    #[derive(Clone, Copy)]
    pub struct Place(Rank, Option<usize>);

    /// Counts as one held lock until it is dropped. It remembers the key that was last before it.
    pub struct Held(Rank, usize);

    impl Place {
        pub fn new(rank: Rank, key: Option<usize>) -> Self {
            Self(rank, key)
        }

        /// Panics if waiting for the lock at `address` now would break the order.
        pub fn check(self, address: usize) {
            let Self(rank, key) = self;
            assert_nothing_held_after(rank, "take an earlier lock");
            let (count, last) = HELD.try_with(|held| held[rank as usize].get()).unwrap_or_default();
            let key = key.or((rank == Rank::Buffer).then_some(address));
            let in_order = count == 0 || key.is_some_and(|key| key > last);
            assert!(in_order, "lock order: two {rank:?} locks are taken out of order");
        }

        pub fn hold(self, address: usize) -> Held {
            let Self(rank, key) = self;
            let add = |held: &Cell<(usize, usize)>| {
                held.replace((held.get().0 + 1, key.unwrap_or(address))).1
            };
            Held(rank, HELD.try_with(|held| add(&held[rank as usize])).unwrap_or(0))
        }
    }

    impl Held {
        /// Does not count the lock while `work` runs, which lets go of it and takes it again.
        pub fn suspend<R>(&mut self, work: impl FnOnce() -> R) -> R {
            let place = Place(self.0, None);
            drop(Self(self.0, self.1));
            let result = work();
            place.check(0);
            std::mem::forget(place.hold(0));
            result
        }
    }

    impl Drop for Held {
        fn drop(&mut self) {
            let remove = |(count, _): (usize, usize)| (count.saturating_sub(1), self.1);
            let _ = HELD.try_with(|held| held[self.0 as usize].update(remove));
        }
    }

    pub fn assert_nothing_held_after(rank: Rank, action: &str) {
        let is_held =
            |later: &usize| HELD.try_with(|held| held[*later].get().0 > 0).unwrap_or(false);
        if let Some(later) = (rank as usize + 1..RANKS).find(is_held) {
            panic!("lock order: a thread that holds a lock of rank {later} must not {action}");
        }
    }
}

/// Release builds keep and check nothing.
#[cfg(not(debug_assertions))]
mod check {
    use super::Rank;

    #[derive(Clone, Copy)]
    pub struct Place;

    pub struct Held;

    impl Place {
        #[inline(always)]
        pub fn new(_: Rank, _: Option<usize>) -> Self {
            Self
        }

        #[inline(always)]
        pub fn check(self, _: usize) {}

        #[inline(always)]
        pub fn hold(self, _: usize) -> Held {
            Held
        }
    }

    impl Held {
        #[inline(always)]
        pub fn suspend<R>(&mut self, work: impl FnOnce() -> R) -> R {
            work()
        }
    }

    #[inline(always)]
    pub fn assert_nothing_held_after(_: Rank, _: &str) {}
}

#[cfg(all(test, debug_assertions, not(shuttle)))]
mod tests {
    use super::super::{Mutex, MutexGuard};
    use super::*;

    #[test]
    #[should_panic(expected = "must not take an earlier lock")]
    fn taking_an_earlier_lock_is_caught() {
        let (early, late) = (Mutex::new(Rank::Buffer, ()), Mutex::new(Rank::Pool, ()));
        let _held = (late.lock(), early.lock());
    }

    #[test]
    #[should_panic(expected = "two Timeline locks are taken out of order")]
    fn two_timelines_out_of_order_are_caught() {
        let [first, second] = [1, 2].map(|key| Mutex::with_key(Rank::Timeline, key, ()));
        let _held = (second.lock(), first.lock());
    }

    #[test]
    #[should_panic(expected = "must not wait for a device")]
    fn waiting_under_a_short_lock_is_caught() {
        let pool = Mutex::new(Rank::Pool, ());
        let _held = pool.lock();
        before_waiting();
    }

    #[test]
    fn a_lock_that_is_tried_or_let_go_breaks_no_order() {
        let (timeline, pool) = (Mutex::new(Rank::Timeline, 1), Mutex::new(Rank::Pool, ()));
        let mut held = pool.lock();
        assert!(timeline.try_lock().is_some());
        assert_eq!(MutexGuard::unlocked(&mut held, || *timeline.lock()), 1);
    }
}
