//! The owners of foreign memory whose arrays are gone, and that are waiting to be dropped.

use std::collections::BTreeSet;
use std::sync::Arc;

use parking_lot::Mutex;

#[derive(Default)]
pub(crate) struct Owners(Arc<Mutex<Waiting>>);

#[derive(Default)]
struct Waiting {
    /// Owners are numbered in the order in which their arrays went.
    numbers: BTreeSet<u64>,
    next: u64,
}

/// Counts one owner as waiting, until it is dropped.
pub(super) struct Ticket(Arc<Mutex<Waiting>>, u64);

impl Owners {
    pub(super) fn add(&self) -> Ticket {
        let mut waiting = self.0.lock();
        let number = waiting.next;
        waiting.numbers.insert(number);
        waiting.next += 1;
        Ticket(self.0.clone(), number)
    }

    /// A function that says whether all the owners that are waiting now have been dropped.
    pub fn barrier(&self) -> impl Fn() -> bool {
        let end = self.0.lock().next;
        move || self.0.lock().numbers.range(..end).next().is_none()
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.0.lock().numbers.remove(&self.1);
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_barrier_waits_for_all_earlier_owners_and_no_later_one() {
        let owners = super::Owners::default();
        let (first, second, early) = (owners.add(), owners.add(), owners.barrier());
        let (_third, late) = (owners.add(), owners.barrier());
        drop(second);
        assert!(!early());
        drop(first);
        assert!(early() && !late());
    }
}
