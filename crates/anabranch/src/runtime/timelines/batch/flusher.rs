//! Sends held operations that nothing else would: after a little time, and when the process exits.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use super::Timelines;
use crate::base::fork::Process;
use crate::base::sync::{Condvar, Mutex, Rank, poll_until, thread};

/// Operations that have been held for this long are sent.
const PATIENCE: Duration = Duration::from_micros(90);
/// The thread asks to be woken when held operations are this old, since the system adds 50 to 100 µs to any sleep.
const ALARM: Duration = Duration::from_micros(40);
const SHORTEST_SLEEP: Duration = Duration::from_micros(1);
/// A timeline is watched until it has held nothing for this long, since waking the thread is a system call.
const LINGER: Duration = Duration::from_millis(2);

/// How long an exiting process waits for a lock, whose holder may be blocked or, after a fork, missing.
const EXIT_PATIENCE: Duration = Duration::from_millis(100);

/// The thread that sends held work once it has waited too long. Each device has one, which starts when a timeline first
/// holds an operation.
pub(in crate::runtime) struct Flusher(Arc<Shared>);

struct Shared {
    process: Process,
    inbox: Mutex<Inbox>,
    arrived: Condvar,
    /// `None` once closed. The thread uses it only under the lock, so it never calls the driver after that.
    timelines: Mutex<Option<Arc<Timelines>>>,
}

#[derive(Default)]
struct Inbox {
    /// The timelines to start watching.
    new: Vec<u32>,
    has_thread: bool,
    closed: bool,
}

/// The flushers that have threads.
static STARTED: parking_lot::Mutex<Vec<Weak<Shared>>> = parking_lot::Mutex::new(Vec::new());

fn with_started<R>(body: impl FnOnce(&mut Vec<Weak<Shared>>) -> R) -> Option<R> {
    STARTED.try_lock_for(EXIT_PATIENCE).map(|mut started| body(&mut started))
}

impl Flusher {
    pub fn new(timelines: &Arc<Timelines>) -> Self {
        Self(Arc::new(Shared {
            process: timelines.process,
            inbox: Mutex::new(Rank::Leaf, Inbox::default()),
            arrived: Condvar::default(),
            timelines: Mutex::new(Rank::Flusher, Some(timelines.clone())),
        }))
    }

    /// Starts to watch a timeline, and says whether that is possible.
    #[cold]
    pub(super) fn watch(&self, timeline: u32) -> bool {
        let mut inbox = self.0.inbox.lock();
        if !inbox.has_thread {
            let shared = self.0.clone();
            let thread = thread::Builder::new().name("anabranch-flusher".into());
            if thread.spawn(move || shared.run()).is_err() {
                return false;
            }
            inbox.has_thread = true;
            crate::base::exit::add_hook(send_all_at_exit);
            with_started(|started| {
                started.retain(|other| other.strong_count() > 0);
                started.push(Arc::downgrade(&self.0));
            });
        }
        inbox.new.push(timeline);
        self.0.arrived.notify_one();
        !inbox.closed
    }

    /// Ends the thread, and sends all that is held.
    pub fn close(&self) {
        self.0.close(None);
    }
}

impl Shared {
    fn run(&self) {
        let mut watched = Vec::new();
        loop {
            let mut inbox = self.inbox.lock();
            while watched.is_empty() && inbox.new.is_empty() && !inbox.closed {
                self.arrived.wait(&mut inbox);
            }
            watched.append(&mut inbox.new);
            drop(inbox);

            let mut pause = ALARM;
            match &*self.timelines.lock() {
                Some(timelines) => watched.retain(|&timeline| {
                    visit(timelines, timeline).inspect(|&until| pause = pause.min(until)).is_some()
                }),
                None => return,
            }
            if !watched.is_empty() {
                thread::sleep(pause.max(SHORTEST_SLEEP));
            }
        }
    }

    fn close(&self, deadline: Option<Instant>) {
        self.inbox.lock().closed = true;
        self.arrived.notify_one();
        let Some(timelines) = self.timelines.lock().take() else { return };
        for (_, timeline) in &timelines.all {
            let send = |mut batcher: super::Batcher| {
                batcher.send(None);
                batcher.batch.since = None;
            };
            poll_until(|| {
                timelines.try_batcher(timeline).map(send).is_some()
                    || deadline.is_some_and(|deadline| Instant::now() > deadline)
            });
        }
    }
}

/// Sends what a timeline has held for too long. Gives the time until the next visit, if one is needed.
fn visit(timelines: &Timelines, timeline: u32) -> Option<Duration> {
    let Some(mut batcher) = timelines.try_batcher(timelines.timeline(timeline)) else {
        return Some(Duration::ZERO);
    };
    let age = batcher.batch.since?.elapsed();
    if batcher.batch.held.is_empty() {
        batcher.batch.since.take_if(|_| age > LINGER);
        return batcher.batch.since.map(|_| ALARM);
    }
    if age < PATIENCE {
        return Some(ALARM.saturating_sub(age));
    }
    batcher.send_late();
    Some(ALARM)
}

fn send_all_at_exit() {
    let started = with_started(std::mem::take).unwrap_or_default();
    let open = started.iter().filter_map(Weak::upgrade);
    for shared in open.filter(|shared| shared.process.check().is_ok()) {
        shared.close(Some(Instant::now() + EXIT_PATIENCE));
    }
}
