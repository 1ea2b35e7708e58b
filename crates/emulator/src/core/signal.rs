//! Turns the host's faults on device memory, guarded pages and freed memory into reports.
//!
//! Every other fault goes on to the handler that the program had. If the program installs one later, ours is
//! put in front of it again at the next allocation or guard.

use std::cell::Cell;
use std::ffi::c_void;
use std::ptr::{null, null_mut};

use libc::{SA_ONSTACK, SA_SIGINFO, SIG_DFL, SIG_IGN, SIGSEGV, siginfo_t};
use parking_lot::Mutex;

use super::{guards, memory};
use crate::report::{self, Site};

type Handler = unsafe extern "C" fn(i32, *mut siginfo_t, *mut c_void);

/// The address and the flags of the program's handler.
static PREVIOUS: Mutex<(usize, i32)> = Mutex::new((SIG_DFL, 0));

thread_local! {
    /// The address of this thread's last fault that found no guard. Another thread may just have lifted it.
    static RETRIED: Cell<usize> = const { Cell::new(0) };
    /// The depth of the stack at which this thread last called the program's handler, and with what context.
    static FORWARDED: Cell<(usize, usize)> = const { Cell::new((0, 0)) };
}

/// Makes our handler the first.
pub fn install() {
    let mut previous = PREVIOUS.lock();
    // SAFETY: zeros are a valid `sigaction`, and the handler has the signature that `SA_SIGINFO` asks for.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(SIGSEGV, null(), &mut action);
        if action.sa_sigaction != on_fault as Handler as usize {
            *previous = (action.sa_sigaction, action.sa_flags);
            action.sa_sigaction = on_fault as Handler as usize;
            action.sa_flags = action.sa_flags & (SA_ONSTACK | libc::SA_NODEFER) | SA_SIGINFO;
            libc::sigaction(SIGSEGV, &action, null_mut());
        }
    }
}

/// Whether the faulting instruction writes, where the processor says so.
fn is_write(context: &libc::ucontext_t) -> Option<bool> {
    #[cfg(target_arch = "x86_64")]
    return Some(context.uc_mcontext.gregs[libc::REG_ERR as usize] & 2 != 0);
    #[cfg(not(target_arch = "x86_64"))]
    return Some(context).and(None);
}

/// Reports a fault that is ours to explain, and says whether the instruction can be tried again.
fn explain(address: usize, is_write: Option<bool>) -> bool {
    if memory::is_in_window(address) {
        let site = Site::of_fault();
        on_large_stack(|| report::device_pointer(site, address, is_write));
        return false;
    }
    let found = memory::nearest(address).filter(|found| found.is_host_visible());
    let Some(allocation) = found else { return false };
    let touch = guards::give_way(&allocation, address, is_write.unwrap_or(true));
    if touch.is_none() && allocation.freed().is_none() {
        return RETRIED.replace(address) != address;
    }
    RETRIED.set(0);
    let site = Site::of_fault();
    on_large_stack(|| report::host_access(site, &allocation, address, is_write, touch));
    true
}

/// A handler may run on a small stack of its own, and reading debug information needs a large one.
fn on_large_stack(work: impl FnOnce() + Send) {
    std::thread::scope(|scope| {
        let _ = std::thread::Builder::new().spawn_scoped(scope, work).map(|thread| thread.join());
    });
}

/// The faults that we explain come from the program's plain loads and stores, which hold no lock of ours or
/// of the allocator. So the handler may lock and allocate for those.
unsafe extern "C" fn on_fault(signal: i32, info: *mut siginfo_t, context: *mut c_void) {
    const ACCESS_DENIED: i32 = 2;
    // SAFETY: the system passes valid pointers, and each thread has an `errno`.
    let (code, address, is_write, errno) = unsafe {
        let is_write = is_write(&*context.cast());
        ((*info).si_code, (*info).si_addr().addr(), is_write, *libc::__errno_location())
    };
    let explain = || std::panic::catch_unwind(|| explain(address, is_write)).unwrap_or(false);
    if code == ACCESS_DENIED && explain() {
        // SAFETY: as above.
        return unsafe { *libc::__errno_location() = errno };
    }
    // The program's handler may pass the fault back to us. We are then deeper in the stack, with the same context.
    let (depth, last) = ((&raw const code).addr(), FORWARDED.get());
    let is_passed_back = last.1 == context.addr() && depth < last.0;
    FORWARDED.set((depth, context.addr()));
    let (handler, flags) = if is_passed_back { (SIG_DFL, 0) } else { *PREVIOUS.lock() };
    if flags & libc::SA_RESETHAND != 0 {
        *PREVIOUS.lock() = (SIG_DFL, 0);
    }
    // SAFETY: the program installed the handler with the signature that its flags say.
    unsafe {
        match handler {
            SIG_DFL | SIG_IGN => {
                libc::signal(signal, SIG_DFL);
                libc::raise(signal);
            }
            _ if flags & SA_SIGINFO != 0 => {
                std::mem::transmute::<usize, Handler>(handler)(signal, info, context);
            }
            _ => std::mem::transmute::<usize, extern "C" fn(i32)>(handler)(signal),
        }
    }
}
