//! Acts when operations have finished: wakes futures, drops what the work needed, and parks timelines.
//!
//! One thread polls for a whole device, with no tie to any executor. A callback in the stream would be
//! prompter, but it would also wait for later work, and the driver drops it after a fault.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};
use std::task::Waker;
use std::time::{Duration, Instant};

use super::tickets::Ticket;
use super::timelines::Timelines;
use crate::backend::mark_background_thread;
use crate::base::error::{Outcome, system};
use crate::base::panic::contain;
use crate::base::sync::{Condvar, Mutex, Rank, thread};
use crate::order::{Stamp, Stamps};

const FIRST_PAUSE: Duration = Duration::from_micros(10);
const LONGEST_PAUSE: Duration = Duration::from_micros(200);
/// A future that waits for a GPU may poll itself for so long, and then the thread polls for as long without
/// a sleep. On the CPU that would take a core from the work.
const SPIN: Duration = Duration::from_millis(5);
const SPINNING_PAUSE: Duration = Duration::from_micros(2);

/// Where a future keeps its latest waker, until the notifier takes it to wake the future.
pub(crate) type WakerSlot = Mutex<Option<Waker>>;

/// What to do once some operations have finished.
pub(super) enum Action {
    /// Wakes a future that is still there. This also happens if the device fails.
    Wake(Weak<WakerSlot>),
    /// Drops a value. If the device fails the work may never end, so the value is leaked.
    Drop(Box<dyn Send>),
    /// Drops host functions as `Drop` would. Their ticket is dropped even if the device fails.
    Finish(Box<dyn Send>, Ticket),
    /// Parks the timeline with this index.
    Park(u32),
}

type Entry = (Stamps, Action);

pub(super) struct Notifier(Arc<Shared>);

struct Shared {
    /// Apart from `watched`, so that adding an entry never waits for the thread's polling.
    inbox: Mutex<Inbox>,
    arrived: Condvar,
    watched: Mutex<Watched>,
}

#[derive(Default)]
struct Inbox {
    entries: Vec<Entry>,
    has_thread: bool,
    closed: bool,
    /// When the future that polls itself began to wait. It owns this value.
    spinner: Weak<Instant>,
}

/// A future's right to wake itself. Waking a sleeping executor from another thread takes up to 100 µs.
pub(crate) struct Spin(Arc<Instant>);

impl Spin {
    pub fn is_over(&self) -> bool {
        self.0.elapsed() >= SPIN
    }

    /// Comes between two polls, since each takes locks of the driver that launches need.
    pub fn pause() {
        let start = Instant::now();
        while start.elapsed() < SPINNING_PAUSE {
            std::thread::yield_now();
        }
    }
}

struct Watched {
    /// `None` once the device has closed. The thread uses it only under the lock, so it never calls
    /// the driver after that, when the process may be exiting.
    timelines: Option<Arc<Timelines>>,
    /// Each entry is filed under one operation that it waits for, by timeline and number. A timeline
    /// finishes its operations in order, so only its first needs polling.
    by_timeline: BTreeMap<u32, BTreeMap<u64, Vec<Entry>>>,
    /// How many more entries may be filed before those of dropped futures are swept out.
    until_sweep: usize,
}

impl Notifier {
    pub fn new(timelines: &Arc<Timelines>) -> Self {
        let watched = Watched {
            timelines: Some(timelines.clone()),
            by_timeline: BTreeMap::new(),
            until_sweep: 0,
        };
        Self(Arc::new(Shared {
            inbox: Mutex::new(Rank::Leaf, Inbox::default()),
            arrived: Condvar::default(),
            watched: Mutex::new(Rank::Notifier, watched),
        }))
    }

    /// Takes `action` once `stamps` have finished. If no thread can be started, the action waits for a
    /// later call that can start one, or for the device to close.
    pub fn add(&self, stamps: Stamps, action: Action) -> Outcome {
        let mut inbox = self.0.inbox.lock();
        inbox.entries.push((stamps, action));
        if !inbox.has_thread {
            let shared = self.0.clone();
            let thread = thread::Builder::new().name("anabranch-notifier".into());
            thread.spawn(move || shared.run()).map_err(|error| system("start a thread", error))?;
            inbox.has_thread = true;
        }
        self.0.arrived.notify_one();
        Ok(())
    }

    /// Only one future at a time may spin, so that many cannot crowd out an executor's other tasks.
    pub fn spin(&self) -> Option<Spin> {
        let spinner = &mut self.0.inbox.lock().spinner;
        let is_free = spinner.upgrade().map(Spin).is_none_or(|other| other.is_over());
        let spin = is_free.then(|| Spin(Arc::new(Instant::now())))?;
        *spinner = Arc::downgrade(&spin.0);
        Some(spin)
    }

    /// Ends the thread, then waits for the work on the values that are left, and drops them.
    pub fn close(&self) {
        let mut watched = self.0.watched.lock();
        let mut inbox = self.0.inbox.lock();
        let (timelines, filed) =
            (watched.timelines.take(), std::mem::take(&mut watched.by_timeline));
        let unfiled = std::mem::take(&mut inbox.entries);
        inbox.closed = true;
        drop((inbox, watched));
        self.0.arrived.notify_one();
        let Some(timelines) = timelines else { return };
        for (stamps, action) in
            filed.into_values().flat_map(BTreeMap::into_values).flatten().chain(unfiled)
        {
            if let Action::Drop(_) | Action::Finish(..) = action {
                let _current = timelines.backend.enter();
                action.take(timelines.wait(&stamps).is_ok());
            }
        }
    }
}

impl Shared {
    fn run(&self) {
        mark_background_thread();
        let (mut pause, mut awaited) = (FIRST_PAUSE, None);
        loop {
            let mut watched = self.watched.lock();
            let Some(timelines) = watched.timelines.clone() else { return };
            let new = std::mem::take(&mut self.inbox.lock().entries);
            let is_future = |entry: &Entry| matches!(entry.1, Action::Wake(_));
            if !timelines.backend.capabilities().runs_on_host && new.iter().any(is_future) {
                awaited = Some(Instant::now());
            }
            let due = watched.poll(&timelines, new);
            let is_empty = watched.by_timeline.is_empty();
            // A foreign owner's destructor may call the driver.
            let current = (!due.is_empty()).then(|| timelines.backend.enter());
            drop((timelines, watched));
            due.into_iter().for_each(|(action, finished)| action.take(finished));
            drop(current);

            let mut inbox = self.inbox.lock();
            if inbox.closed || !inbox.entries.is_empty() {
                continue;
            }
            if is_empty {
                self.arrived.wait(&mut inbox);
                (pause, awaited) = (FIRST_PAUSE, None);
            } else if awaited.is_some_and(|since| since.elapsed() < SPIN) {
                drop(inbox);
                Spin::pause();
            } else {
                self.arrived.wait_for(&mut inbox, pause);
                pause = LONGEST_PAUSE.min(2 * pause);
            }
        }
    }
}

impl Watched {
    /// Adds the `new` entries. Then removes the actions that are due, each with whether its work has
    /// finished rather than failed.
    fn poll(&mut self, timelines: &Timelines, mut new: Vec<Entry>) -> Vec<(Action, bool)> {
        let mut due = Vec::new();
        loop {
            for (stamps, action) in new.drain(..) {
                match (stamps.iter().find(|stamp| !timelines.is_finished(**stamp)), action) {
                    (Some(&stamp), action) => self.file(stamp, (stamps, action)),
                    (None, Action::Park(timeline)) => timelines.park(timeline),
                    (None, action) => due.push((action, true)),
                }
            }
            self.by_timeline.retain(|&timeline, entries| {
                while let Some(first) = entries.first_entry() {
                    let stamp = Stamp { timeline, number: *first.key() };
                    // A device that has failed says so twice, unlike a driver call that merely went wrong.
                    match timelines.poll(&[stamp]).or_else(|_| timelines.poll(&[stamp])) {
                        Ok(false) => break,
                        _ if timelines.is_finished(stamp) => new.extend(first.remove()),
                        _ => due.extend(first.remove().into_iter().map(|entry| (entry.1, false))),
                    }
                }
                !entries.is_empty()
            });
            if new.is_empty() {
                return due;
            }
        }
    }

    fn file(&mut self, stamp: Stamp, entry: Entry) {
        if self.until_sweep == 0 {
            self.sweep();
        }
        self.until_sweep -= 1;
        self.by_timeline
            .entry(stamp.timeline)
            .or_default()
            .entry(stamp.number)
            .or_default()
            .push(entry);
    }

    /// Forgets the futures that have been dropped. Doing so only each time that the entries may have
    /// doubled keeps the cost for each entry constant.
    fn sweep(&mut self) {
        let is_dropped =
            |action: &Action| matches!(action, Action::Wake(slot) if slot.strong_count() == 0);
        self.until_sweep = 64;
        for by_number in self.by_timeline.values_mut() {
            by_number.retain(|_, entries| {
                entries.retain(|(_, action)| !is_dropped(action));
                self.until_sweep += entries.len();
                !entries.is_empty()
            });
        }
    }
}

impl Action {
    fn take(self, finished: bool) {
        // One executor's or destructor's panic must not strand the other futures.
        let _ = contain("a waker or destructor", || match self {
            Self::Wake(slot) => {
                if let Some(waker) = slot.upgrade().and_then(|slot| slot.lock().take()) {
                    waker.wake();
                }
            }
            Self::Drop(value) if finished => drop(value),
            Self::Drop(value) => std::mem::forget(value),
            Self::Finish(functions, _ticket) => Self::Drop(functions).take(finished),
            Self::Park(_) => {}
        });
    }
}
