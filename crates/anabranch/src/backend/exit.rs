//! Lets the host functions that are still queued run before the process exits.
//!
//! Closing a device is not enough for that. The CPU's workers outlive their device, and a GPU may be closing
//! on another thread than the one that exits. Open devices are given up once none of them makes progress,
//! because a gate that the exiting thread would have opened may be holding them.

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
    /// How many operations will be done once the host functions queued so far have run.
    fn end_of_host_functions(&self) -> u64;
    /// How many operations are done, and whether the device's last handle has been dropped.
    fn progress(&self) -> (u64, bool);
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
        let (mut left, mut has_closed) = (0, false);
        for (backlog, end) in backlogs.iter().zip(&ends) {
            let (done, is_closed) = backlog.progress();
            left += end.saturating_sub(done);
            has_closed |= is_closed && done < *end;
        }
        if left < least {
            (least, since) = (left, Instant::now());
        }
        // Windows ends other threads before it runs the exit handlers of a DLL, and another device's gate may
        // be holding a closed one.
        let must_finish = has_closed && cfg!(unix) && !ProgramsGate::exists();
        if left == 0 || (!must_finish && since.elapsed() > PATIENCE) {
            return;
        }
        std::thread::sleep(PAUSE);
    }
}
