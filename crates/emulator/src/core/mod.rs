//! The emulated devices, which all fronts share.
//!
//! A front describes a piece of [`work`], and submits it to one of the [`streams`]. That makes it an
//! operation, which the [`schedule`] runs on a thread of its own once those before it have ended. While it
//! runs, its [`job`] notes the bytes that it touches. Those are then compared with the [`history`] of each
//! allocation, by [`clock`]s that hold only what the program has ordered, so timing plays no part. Pages that
//! the host could touch too get [`guards`] until it has waited.
//!
//! The front of a library needs [`library`] alone.
//!
//! # Locks
//! [`State`] is behind the one large lock. No work runs under it, and the program's memory is not touched
//! under it. The table of allocations may be locked next. Every other lock is taken last and held briefly.

pub mod arena;
pub mod capture;
pub mod clock;
pub mod conditional;
pub mod contexts;
pub mod copy;
pub mod devices;
pub mod error;
pub mod events;
pub mod executable;
pub mod graph;
pub mod guards;
pub mod hints;
pub mod history;
pub mod job;
pub mod kernel;
pub mod library;
pub mod mappings;
pub mod memory;
pub mod modules;
pub mod pools;
pub mod region;
pub mod schedule;
pub mod signal;
pub mod streams;
pub mod words;
pub mod work;

use std::collections::HashMap;
use std::sync::LazyLock;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use anabranch_emulator_settings::{Check, Settings};
use anabranch_ptx::Marks;
use parking_lot::{Mutex, MutexGuard};

pub use error::{Error, Result};

/// Names a stream, an event, a graph or the like. It is passed to C as a pointer, and is never used twice.
pub type Handle = usize;

pub(crate) fn new_handle() -> Handle {
    static NEXT: AtomicUsize = AtomicUsize::new(0x1000);
    NEXT.fetch_add(16, Relaxed)
}

/// Bad settings leave the process with no device.
pub(crate) static SETTINGS: LazyLock<Settings> = LazyLock::new(|| {
    Settings::from_environment().unwrap_or_else(|why| {
        crate::report::say(&why);
        Settings { gpus: 0, ..Settings::default() }
    })
});

static MARKS: LazyLock<Marks> = LazyLock::new(Marks::default);

fn checks(check: Check) -> bool {
    SETTINGS.checks.has(check)
}

/// The marks of unset bytes, if those are being followed.
fn marks() -> Option<&'static Marks> {
    checks(Check::Unset).then(|| &*MARKS)
}

/// All that the program's calls create and order.
#[derive(Default)]
pub struct State {
    devices: Vec<devices::Device>,
    contexts: HashMap<Handle, contexts::Context>,
    streams: HashMap<Handle, streams::Stream>,
    /// The number of streams that the program has created.
    created_streams: u64,
    events: HashMap<Handle, events::Event>,
    pools: HashMap<Handle, std::sync::Arc<pools::Pool>>,
    captures: HashMap<Handle, capture::Capture>,
    graphs: graph::Graphs,
    executables: HashMap<Handle, executable::Executable>,
    schedule: schedule::Schedule,
}

type Locked = MutexGuard<'static, State>;

static IS_FORKED: AtomicBool = AtomicBool::new(false);

static STATE: LazyLock<Mutex<State>> = LazyLock::new(|| {
    extern "C" fn in_child() {
        IS_FORKED.store(true, Relaxed);
    }
    extern "C" fn at_exit() {
        if !is_forked() {
            let _ = std::panic::catch_unwind(schedule::drain);
        }
    }
    // SAFETY: both functions may be called at any time, and C's library forgets them if ours is unloaded.
    unsafe {
        libc::pthread_atfork(None, None, Some(in_child));
        libc::atexit(at_exit);
    }
    let mut state = State::default();
    (0..SETTINGS.gpus).for_each(|_| state.add_device());
    Mutex::new(state)
});

/// Whether this process is a child that was forked after the first use.
pub fn is_forked() -> bool {
    IS_FORKED.load(Relaxed)
}

/// Locks the state. As on a GPU, a child that was forked after the first use can do nothing.
pub fn lock() -> Result<Locked> {
    match (is_forked(), SETTINGS.gpus) {
        (true, _) => Err(Error::InitializationError),
        (_, 0) => Err(Error::NoDevice),
        _ => Ok(STATE.lock()),
    }
}
