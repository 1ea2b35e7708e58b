//! Protects pages of pinned and managed memory against the host, from the end of an operation that used them
//! until the host has waited for it.
//!
//! A page is guarded only if the operation touched all of it. So any access that faults is a mistake, and a
//! correct program never meets a guard, not even in a system call. An allocation's guards are lifted while an
//! operation uses it.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;

use anabranch_emulator_settings::Check;
use libc::{PROT_NONE, PROT_READ, PROT_WRITE};
use parking_lot::Mutex;

use super::arena::{PAGE, whole_pages};
use super::clock::Clock;
use super::history::{Touch, Verb};
use super::memory::{Allocation, Space};
use super::region::merged;
use super::{checks, signal};

/// The most guards at a time. The oldest make room.
const MOST: usize = 256;

/// Some pages, and the touch for whose sake they are protected.
pub struct Guard {
    allocation: Arc<Allocation>,
    pages: Range<usize>,
    /// It has no ranges.
    touch: Touch,
}

struct Guards {
    placed: VecDeque<Guard>,
    /// The number of running operations that use an allocation, by its address.
    users: BTreeMap<usize, usize>,
}

static GUARDS: Mutex<Guards> =
    Mutex::new(Guards { placed: VecDeque::new(), users: BTreeMap::new() });

fn protect(pages: &Range<usize>, protection: i32) {
    // SAFETY: the pages hold nothing but pinned or managed memory, to which we keep no reference. If the call
    // fails, a mistake is missed.
    unsafe { libc::mprotect(pages.start as _, pages.len(), protection) };
}

/// The pages that hold no byte of the program's but these, which are offsets in an allocation.
fn pages(allocation: &Allocation, bytes: &Range<usize>) -> Range<usize> {
    let owns_rest = bytes.end == allocation.bytes && !is_registered(allocation);
    let end = if owns_rest { bytes.end.next_multiple_of(*PAGE) } else { bytes.end };
    whole_pages(allocation.address + bytes.start..allocation.address + end)
}

fn is_registered(allocation: &Allocation) -> bool {
    matches!(allocation.space, Space::Registered(_))
}

/// Whether all of an allocation is protected because it has been freed.
fn is_closed(allocation: &Allocation) -> bool {
    !is_registered(allocation) && allocation.freed.lock().is_some() && checks(Check::Memory)
}

impl Guard {
    /// The guards that a touch of host-visible memory calls for.
    pub fn all_for(allocation: &Arc<Allocation>, touch: &Touch) -> impl Iterator<Item = Self> {
        let is_wanted = !touch.is_atomic && allocation.is_writable() && checks(Check::Host);
        let ranges = touch.ranges.iter().take_while(move |_| is_wanted);
        let all = ranges.map(|bytes| pages(allocation, bytes)).filter(|pages| !pages.is_empty());
        let guard =
            |pages| Self { allocation: allocation.clone(), pages, touch: touch.at(Vec::new()) };
        all.take(MOST / 4).map(guard)
    }
}

impl Guards {
    /// Protects what the guards of an allocation ask for within some of its pages, unless it is in use.
    fn apply(&self, allocation: &Allocation, within: &Range<usize>) {
        if self.users.contains_key(&allocation.address) {
            return;
        }
        if is_closed(allocation) {
            return protect(within, PROT_NONE);
        }
        for (verb, protection) in [(Verb::Read, PROT_READ), (Verb::Write, PROT_NONE)] {
            let all = self.placed.iter().filter(|one| one.touch.verb == verb).map(|one| &one.pages);
            let shared = all.map(|pages| pages.start.max(within.start)..pages.end.min(within.end));
            let shared = merged(shared.filter(|pages| !pages.is_empty()).collect());
            shared.iter().for_each(|pages| protect(pages, protection));
        }
    }

    fn remove(&mut self, mut is_chosen: impl FnMut(&Guard) -> bool) -> VecDeque<Guard> {
        let (removed, kept) = self.placed.drain(..).partition(|guard| is_chosen(guard));
        self.placed = kept;
        for Guard { allocation, pages, .. } in &removed {
            protect(pages, PROT_READ | PROT_WRITE);
            self.apply(allocation, pages);
        }
        removed
    }
}

/// Lifts the guards of a host-visible allocation for as long as it lives.
pub struct InUse(Arc<Allocation>);

impl InUse {
    /// Starts a use.
    pub fn new(allocation: Arc<Allocation>) -> Self {
        let mut guards = GUARDS.lock();
        *guards.users.entry(allocation.address).or_default() += 1;
        let is_guarded = guards.placed.iter().any(|one| Arc::ptr_eq(&one.allocation, &allocation));
        if is_guarded || is_closed(&allocation) {
            protect(&pages(&allocation, &(0..allocation.bytes)), PROT_READ | PROT_WRITE);
        }
        Self(allocation)
    }
}

impl Drop for InUse {
    fn drop(&mut self) {
        let (mut guards, allocation) = (GUARDS.lock(), &self.0);
        if let Some(users @ 2..) = guards.users.remove(&allocation.address) {
            guards.users.insert(allocation.address, users - 1);
        }
        guards.apply(allocation, &pages(allocation, &(0..allocation.bytes)));
    }
}

/// Adds the guards of an operation that has ended. They take effect when their allocations are not in use.
pub fn place(new: Vec<Guard>) {
    if new.is_empty() {
        return;
    }
    signal::install();
    let mut guards = GUARDS.lock();
    for guard in new.into_iter().filter(|guard| guard.allocation.freed.lock().is_none()) {
        // A later operation of the same timeline keeps the pages busy for longer.
        let key =
            |one: &Guard| (one.pages.clone(), one.touch.verb, one.touch.operation.stamp.timeline);
        guards.placed.retain(|old| key(old) != key(&guard));
        guards.placed.push_back(guard);
    }
    if guards.placed.len() > MOST {
        let mut excess = 0..guards.placed.len() - MOST;
        guards.remove(|_| excess.next().is_some());
    }
}

/// Removes the guards of the operations that the host now knows to have ended.
pub fn lift(host: &Clock) {
    GUARDS.lock().remove(|guard| host.has(guard.touch.operation.stamp));
}

/// Removes the guards of an allocation that has been freed, and protects all of it if it is ours.
pub fn retire(allocation: &Arc<Allocation>) {
    let mut guards = GUARDS.lock();
    guards.remove(|guard| Arc::ptr_eq(&guard.allocation, allocation));
    guards.apply(allocation, &pages(allocation, &(0..allocation.bytes)));
}

/// Lets an access of the host that has faulted go ahead, and gives the touch that it conflicts with.
pub fn give_way(allocation: &Allocation, address: usize, is_write: bool) -> Option<Touch> {
    let mut guards = GUARDS.lock();
    if is_closed(allocation) {
        protect(&pages(allocation, &(0..allocation.bytes)), PROT_READ | PROT_WRITE);
    }
    let mut removed = guards.remove(|guard| {
        guard.pages.contains(&address) && (is_write || guard.touch.verb == Verb::Write)
    });
    removed.pop_back().map(|guard| guard.touch)
}
