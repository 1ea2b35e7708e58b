//! Lets the host functions that are still queued run before the process exits.
//!
//! Closing a GPU waits for its streams. Closing the CPU does not, since its workers keep what they need,
//! so the wait comes here. The queues of a device that is still open are given up once none of them
//! makes progress, because a gate that the exiting thread would have opened may be holding them.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use super::queue::Shared;
use crate::backend::ProgramsGate;
use crate::base::fork::Process;
use crate::base::reentry::InsideOperation;

/// How long the queues of open devices may all stand still.
const PATIENCE: Duration = Duration::from_secs(2);
/// How long to wait for the list, whose holder may be missing after a fork.
const LOCK_PATIENCE: Duration = Duration::from_secs(1);
const PAUSE: Duration = Duration::from_micros(200);

/// The queues that have ever had a host function.
static QUEUES: parking_lot::Mutex<Vec<(Process, Weak<Shared>)>> =
    parking_lot::Mutex::new(Vec::new());

/// Has the process wait at exit for the host functions of `queue`.
#[cold]
pub(super) fn watch(queue: &Arc<Shared>) {
    if cfg!(not(shuttle))
        && let Some(mut queues) = QUEUES.try_lock_for(LOCK_PATIENCE)
    {
        // Pruning only when the list would grow keeps the cost of each call constant on average.
        if queues.len() == queues.capacity() {
            queues.retain(|(_, queue)| queue.strong_count() > 0);
        }
        queues.push((Process::current(), Arc::downgrade(queue)));
        crate::base::exit::add_hook(finish_host_functions);
    }
}

/// Waits for the host functions that have been queued so far. A second call does not wait for them again.
fn finish_host_functions() {
    let Some(watched) =
        QUEUES.try_lock_for(LOCK_PATIENCE).map(|mut queues| std::mem::take(&mut *queues))
    else {
        return;
    };
    let ours = watched.iter().filter(|(process, _)| process.check().is_ok());
    let queues = Vec::from_iter(ours.filter_map(|(_, queue)| queue.upgrade()));
    // If a host function or a kernel is ending the process, the rest may be waiting for it.
    if InsideOperation::refuse().is_err() || queues.iter().any(|queue| !queue.may_be_waited_for()) {
        return;
    }
    let ends = Vec::from_iter(queues.iter().map(|queue| queue.end_of_host_functions()));
    let (mut least, mut since) = (u64::MAX, Instant::now());
    loop {
        let (mut left, mut has_closed) = (0, false);
        for (queue, end) in queues.iter().zip(&ends) {
            let (done, is_closed) = queue.progress();
            left += end.saturating_sub(done);
            has_closed |= is_closed && done < *end;
        }
        if left < least {
            (least, since) = (left, Instant::now());
        }
        // Windows ends the workers before it runs the exit handlers of a DLL, and another device's gate may
        // be holding a closed one.
        let must_finish = has_closed && cfg!(unix) && !ProgramsGate::exists();
        if left == 0 || (!must_finish && since.elapsed() > PATIENCE) {
            return;
        }
        std::thread::sleep(PAUSE);
    }
}
