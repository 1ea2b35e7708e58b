//! Lets the host functions that are still queued run before the process exits.
//!
//! Closing a device waits for its host functions. That leaves those of open devices, and of devices that a
//! [`Closer`] is closing. Open devices are given up once none of them makes progress, since their work may be
//! waiting for the exiting thread, or be the reason why the program gives up.

use std::cell::Cell;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use super::ProgramsGate;
use crate::base::fork::Process;
use crate::base::reentry::InsideOperation;

/// How long all open devices may stand still.
const PATIENCE: Duration = Duration::from_secs(2);
/// How long to wait for the list, whose holder may be missing after a fork.
const LOCK_PATIENCE: Duration = Duration::from_secs(1);
const PAUSE: Duration = Duration::from_micros(200);

/// Operations among which there are host functions.
pub(crate) trait Backlog: Send + Sync {
    /// False on a thread that the operations may need.
    fn may_be_waited_for(&self) -> bool;
    /// How many operations there are up to the last host function so far.
    fn end_of_host_functions(&self) -> u64;
    /// How many of the first `end` operations have yet to finish.
    fn unfinished(&self, end: u64) -> u64;
}

/// How many [`Closer`]s there are.
static CLOSERS: AtomicUsize = AtomicUsize::new(0);

thread_local!(static IS_BACKGROUND: Cell<bool> = const { Cell::new(false) });

/// Marks a thread of ours that drops values. The exit does not wait for it, so it must not close a device itself.
pub(crate) fn mark_background_thread() {
    // The checker of interleavings runs all its threads on one.
    IS_BACKGROUND.set(cfg!(not(shuttle)));
}

pub(crate) fn is_background_thread() -> bool {
    IS_BACKGROUND.get()
}

/// Stands for a thread of ours that closes a device, because the thread that dropped it could not wait.
pub(crate) struct Closer(());

impl Closer {
    pub fn new() -> Self {
        CLOSERS.fetch_add(1, Ordering::Relaxed);
        Self(())
    }
}

impl Drop for Closer {
    fn drop(&mut self) {
        CLOSERS.fetch_sub(1, Ordering::Relaxed);
    }
}

/// The backlogs that have ever had a host function.
static BACKLOGS: parking_lot::Mutex<Vec<(Process, Weak<dyn Backlog>)>> =
    parking_lot::Mutex::new(Vec::new());

/// Has the process wait at exit for the host functions of `backlog`.
#[cold]
pub(crate) fn wait_at_exit(backlog: Weak<dyn Backlog>) {
    if cfg!(not(shuttle))
        && let Some(mut backlogs) = BACKLOGS.try_lock_for(LOCK_PATIENCE)
    {
        // Pruning only when the list would grow keeps the cost of each call constant on average.
        if backlogs.len() == backlogs.capacity() {
            backlogs.retain(|(_, backlog)| backlog.strong_count() > 0);
        }
        backlogs.push((Process::current(), backlog));
        crate::base::exit::add_hook(finish_host_functions);
    }
}

/// Waits for the host functions that have been queued so far. A second call does not wait for them again.
fn finish_host_functions() {
    let Some(watched) =
        BACKLOGS.try_lock_for(LOCK_PATIENCE).map(|mut backlogs| std::mem::take(&mut *backlogs))
    else {
        return;
    };
    let ours = watched.iter().filter(|(process, _)| process.check().is_ok());
    let backlogs: Vec<Arc<dyn Backlog>> =
        ours.filter_map(|(_, backlog)| backlog.upgrade()).collect();
    // If a host function or a kernel is ending the process, the rest may be waiting for it.
    if InsideOperation::refuse().is_err()
        || backlogs.iter().any(|backlog| !backlog.may_be_waited_for())
    {
        return;
    }
    let ends = Vec::from_iter(backlogs.iter().map(|backlog| backlog.end_of_host_functions()));
    let (mut least, mut since) = (u64::MAX, Instant::now());
    loop {
        let left = backlogs.iter().zip(&ends).map(|(backlog, &end)| backlog.unfinished(end)).sum();
        if left < least {
            (least, since) = (left, Instant::now());
        }
        // Windows ends other threads before it runs the exit handlers of a DLL, and another device's gate may
        // be holding the one that is closing.
        let is_closing = CLOSERS.load(Ordering::Relaxed) > 0;
        let must_finish = is_closing && cfg!(unix) && !ProgramsGate::exists();
        if left == 0 || (!must_finish && since.elapsed() > PATIENCE) {
            return;
        }
        std::thread::sleep(PAUSE);
    }
}
