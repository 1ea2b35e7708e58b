//! What happens when the process exits, before NVIDIA's libraries destroy their static objects.
//!
//! First the hooks finish the runtime's work. Then other threads are kept out of the libraries, in which
//! they would find those objects gone. The driver needs no such care.
//!
//! Exit handlers run in reverse order, and a library registers more whenever it first uses a routine. But
//! `exit` runs its thread's destructors before any handler, so the main thread has one for this. An exit on
//! another thread relies on a handler, which is [renewed](renew) after a library may have added its own.

use std::cell::Cell;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::fork::Process;

/// How long the exit waits for the threads that are inside a library, which may be loading or compiling.
const PATIENCE: Duration = Duration::from_secs(10);
/// How long a thread that is kept out sleeps before its call fails. The process has usually ended by then,
/// unless an exit handler is waiting for that thread.
const GRACE: Duration = Duration::from_secs(2);
const MOST_HANDLERS: usize = 16_384;

static HOOKS: Mutex<Vec<fn()>> = Mutex::new(Vec::new());
/// The process whose threads [`INSIDE`] counts. A forked child has none of them.
static PROCESS: OnceLock<Process> = OnceLock::new();
/// Twice the number of threads inside a library, plus 1 once others are kept out.
static INSIDE: AtomicUsize = AtomicUsize::new(0);
static CLOSED_AT: OnceLock<Instant> = OnceLock::new();

thread_local!(static IS_EXITING: Cell<bool> = const { Cell::new(false) });

/// Has `hook` called when the process exits, perhaps several times. It must not panic.
pub(crate) fn add_hook(hook: fn()) {
    let Some(mut hooks) = HOOKS.try_lock_for(GRACE) else { return };
    if !hooks.iter().any(|&known| std::ptr::fn_addr_eq(known, hook)) {
        hooks.push(hook);
        renew();
    }
}

/// Puts our exit handler before all that have been registered so far.
#[cold]
pub(crate) fn renew() {
    static HANDLERS: AtomicUsize = AtomicUsize::new(0);
    PROCESS.get_or_init(Process::current);
    if cfg!(not(shuttle)) && HANDLERS.fetch_add(1, Ordering::Relaxed) < MOST_HANDLERS {
        // SAFETY: the handler takes nothing and cannot unwind.
        unsafe { libc::atexit(at_exit) };
    }
}

extern "C" fn at_exit() {
    let Some(process) = PROCESS.get().filter(|_| cfg!(not(shuttle))) else { return };
    IS_EXITING.set(true);
    // After a fork the lock's holder may be missing.
    let hooks = HOOKS.try_lock_for(GRACE).map(|hooks| hooks.clone());
    hooks.into_iter().flatten().for_each(|hook| hook());
    if process.check().is_err() {
        return;
    }
    let closed_at = CLOSED_AT.get_or_init(Instant::now);
    INSIDE.fetch_or(1, Ordering::AcqRel);
    while INSIDE.load(Ordering::Acquire) > 1 && closed_at.elapsed() < PATIENCE {
        std::thread::sleep(Duration::from_micros(100));
    }
}

/// A thread's stay inside one of NVIDIA's libraries, for which an exiting process waits.
pub(crate) struct InsideLibrary(());

impl InsideLibrary {
    /// `None` if another thread is making the process exit.
    #[inline]
    pub fn enter() -> Option<Self> {
        let (is_closed, inside) = (INSIDE.fetch_add(2, Ordering::AcqRel) & 1 == 1, Self(()));
        if !is_closed || IS_EXITING.get() {
            return Some(inside);
        }
        drop(inside);
        std::thread::sleep(GRACE.saturating_sub(CLOSED_AT.get()?.elapsed()));
        None
    }
}

impl Drop for InsideLibrary {
    #[inline]
    fn drop(&mut self) {
        INSIDE.fetch_sub(2, Ordering::AcqRel);
    }
}

/// Gives the main thread its destructor as the program is loaded, since that thread may never call us.
#[cfg(target_os = "linux")]
#[used]
#[unsafe(link_section = ".init_array")]
static WATCH_MAIN_THREAD: extern "C" fn() = {
    struct Watch;
    impl Drop for Watch {
        fn drop(&mut self) {
            at_exit();
        }
    }
    thread_local!(static WATCH: Watch = const { Watch });
    extern "C" fn watch() {
        // SAFETY: the calls take nothing. The thread that loads a shared library may be any.
        if unsafe { libc::syscall(libc::SYS_gettid) == libc::c_long::from(libc::getpid()) } {
            WATCH.with(|_| ());
        }
    }
    watch
};
