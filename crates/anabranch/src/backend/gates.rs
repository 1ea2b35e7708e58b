//! Keeps the loading of code apart from the gates that a program closes.
//!
//! To load code, a GPU's driver waits for all streams, and blocks other threads' calls meanwhile. It would
//! never return if a gate is to be opened after any of those.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use parking_lot::RwLock;

use super::Backend;
use super::flag::may_stall_a_gpu;
use crate::base::error::{Outcome, unsupported};

/// How many [`ProgramsGate`]s there are.
static CLOSED: AtomicUsize = AtomicUsize::new(0);
/// Shared by the threads that are loading code. One that closes a GPU's gate has it alone.
static LOADING: RwLock<()> = RwLock::new(());
const PATIENCE: Duration = Duration::from_secs(2);

/// Counts as a gate that only the program can open, until it is dropped.
pub(crate) struct ProgramsGate(());

impl ProgramsGate {
    /// Calls `close`, which lowers a flag for `backend`, once no thread is loading code.
    pub fn new<T>(backend: &Backend, close: impl FnOnce() -> Outcome<T>) -> Outcome<(Self, T)> {
        let _alone = (!backend.capabilities().runs_on_host).then(|| LOADING.write());
        let closed = close()?;
        CLOSED.fetch_add(1, Ordering::Relaxed);
        Ok((Self(()), closed))
    }

    pub(super) fn exists() -> bool {
        CLOSED.load(Ordering::Relaxed) > 0
    }
}

impl Drop for ProgramsGate {
    fn drop(&mut self) {
        CLOSED.fetch_sub(1, Ordering::Relaxed);
    }
}

impl Backend {
    /// Whether the device's own work might finish only once the program opens a gate.
    pub fn may_be_held_by_gate(&self) -> bool {
        ProgramsGate::exists() && self.has_lowered_flag()
    }

    /// Whether a driver call that waits for all streams might return only once the program opens a gate.
    pub fn may_wait_for_gate(&self) -> bool {
        !self.capabilities().runs_on_host && may_stall_a_gpu() && ProgramsGate::exists()
    }
}

/// Comes before a call that loads code. The program closes no GPU's gate until the result is dropped.
pub(super) fn wait_for_gates() -> Outcome<impl Sized> {
    let start = Instant::now();
    while start.elapsed() < PATIENCE {
        let loading = LOADING.read_recursive();
        if !(may_stall_a_gpu() && ProgramsGate::exists()) {
            return Ok(loading);
        }
        drop(loading);
        std::thread::sleep(Duration::from_micros(100));
    }
    Err(unsupported(format!(
        "this call loads code, for which a GPU waits for all its streams, but a Gate has been closed \
         for {PATIENCE:?}; open it first, or make such a call once before `stall`"
    )))
}
