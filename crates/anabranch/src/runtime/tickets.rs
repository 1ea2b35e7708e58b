//! Numbers things that end in any order, so that a thread can wait for the earlier ones and ignore the later.

use std::collections::BTreeSet;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::backend::{Backlog, wait_at_exit};

#[derive(Default)]
pub(crate) struct Tickets(Arc<Mutex<Waiting>>);

#[derive(Default)]
struct Waiting {
    numbers: BTreeSet<u64>,
    next: u64,
}

/// Counts one thing as waiting, until it is dropped.
pub(super) struct Ticket(Arc<Mutex<Waiting>>, u64);

impl Tickets {
    pub(super) fn add(&self) -> Ticket {
        let mut waiting = self.0.lock();
        let number = waiting.next;
        waiting.numbers.insert(number);
        waiting.next += 1;
        Ticket(self.0.clone(), number)
    }

    /// Like [`add`](Self::add), where each ticket stands for host functions that the exit should wait for.
    pub(super) fn add_for_exit(&self) -> Ticket {
        let ticket = self.add();
        if ticket.1 == 0 {
            wait_at_exit(Arc::<Mutex<Waiting>>::downgrade(&self.0));
        }
        ticket
    }

    /// A function that says whether all the tickets that exist now have been dropped.
    pub fn barrier(&self) -> impl Fn() -> bool {
        let end = self.0.lock().next;
        move || self.0.lock().numbers.range(..end).next().is_none()
    }
}

impl Backlog for Mutex<Waiting> {
    fn may_be_waited_for(&self) -> bool {
        true
    }

    fn end_of_host_functions(&self) -> u64 {
        self.lock().next
    }

    fn unfinished(&self, end: u64) -> u64 {
        self.lock().numbers.range(..end).count() as u64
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
    fn a_barrier_waits_for_all_earlier_tickets_and_no_later_one() {
        let tickets = super::Tickets::default();
        let (first, second, early) = (tickets.add(), tickets.add(), tickets.barrier());
        let (_third, late) = (tickets.add(), tickets.barrier());
        drop((second, tickets.add()));
        assert!(!early());
        assert_eq!(crate::backend::Backlog::unfinished(&*tickets.0, 2), 1);
        drop(first);
        assert!(early() && !late());
    }
}
