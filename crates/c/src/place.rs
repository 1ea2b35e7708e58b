//! The caller's file and line, for traces and reports.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{CStr, c_char, c_int};
use std::sync::Mutex;

use anabranch::Caller;

/// Past so many places, new ones are shown as lines of the library.
const MOST_PLACES: usize = 1 << 16;

/// Each is kept until the process ends, since any report may name it.
static ALL: Mutex<BTreeSet<&'static Caller>> = Mutex::new(BTreeSet::new());

thread_local! {
    static NEXT: Cell<Option<&'static Caller>> = const { Cell::new(None) };
    /// Those that this thread has used, by the line and the address of the file's name.
    static KNOWN: RefCell<BTreeMap<(c_int, usize), &'static Caller>> = const { RefCell::new(BTreeMap::new()) };
}

/// Runs `body` as called from the place that was set for this call, if any was.
#[inline]
pub(crate) fn with_next<R>(body: impl FnOnce() -> R) -> R {
    match NEXT.take() {
        Some(caller) => caller.run(body),
        None => body(),
    }
}

fn keep(caller: Caller) -> Option<&'static Caller> {
    // In a forked child the lock may be held for ever.
    let mut all =
        (0..1000).find_map(|_| ALL.try_lock().inspect_err(|_| std::thread::yield_now()).ok())?;
    if !all.contains(&caller) && all.len() < MOST_PLACES {
        let kept = Box::leak(Box::new(caller));
        all.insert(kept);
        return Some(kept);
    }
    all.get(&caller).copied()
}

/// Says where this thread's next call that returns a status is made, for traces, memory reports and the faults of
/// kernels. `file` must be a string that never changes, such as __FILE__. ANABRANCH_HERE does this.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn anabranch_set_place(file: *const c_char, line: c_int) {
    let find = |known: &RefCell<BTreeMap<_, _>>| {
        let (mut known, key) = (known.borrow_mut(), (line, file.addr()));
        if let Some(&caller) = known.get(&key) {
            return Some(caller);
        }
        // SAFETY: the header's contract.
        let file = (!file.is_null()).then(|| unsafe { CStr::from_ptr(file) })?;
        let caller = keep(Caller::new(format!("{}:{line}", file.to_string_lossy())))?;
        if known.len() >= MOST_PLACES {
            known.clear();
        }
        known.insert(key, caller);
        Some(caller)
    };
    NEXT.set(KNOWN.try_with(find).ok().flatten());
}
