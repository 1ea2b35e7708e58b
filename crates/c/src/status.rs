//! Statuses, messages, and the wrapper that every call runs in.

use std::any::Any;
use std::cell::RefCell;
use std::ffi::{CStr, CString, c_char, c_int};
use std::mem::MaybeUninit;
use std::panic::{AssertUnwindSafe, catch_unwind};

use anabranch::{ErrorKind, KernelMistake};

use crate::input::required;

/// ANABRANCH_OK or an ANABRANCH_ERROR. Later versions may add errors.
pub type anabranch_status = i32;

pub const ANABRANCH_OK: anabranch_status = 0;
/// A pointer is null, or a range, size, shape or setting makes no sense.
pub const ANABRANCH_ERROR_INVALID_ARGUMENT: anabranch_status = 1;
/// An operand that is written overlaps another.
pub const ANABRANCH_ERROR_OVERLAP: anabranch_status = 2;
/// An array, kernel, graph or tensor belongs to another device.
pub const ANABRANCH_ERROR_WRONG_DEVICE: anabranch_status = 3;
/// The array was imported from a read-only tensor.
pub const ANABRANCH_ERROR_READ_ONLY: anabranch_status = 4;
/// The array is mapped or exported.
pub const ANABRANCH_ERROR_IN_USE: anabranch_status = 5;
/// A pool is out of memory. The device still works.
pub const ANABRANCH_ERROR_OUT_OF_MEMORY: anabranch_status = 6;
/// The GPU, or one of NVIDIA's libraries, is missing or too old.
pub const ANABRANCH_ERROR_UNAVAILABLE: anabranch_status = 7;
/// This device or this version cannot do that.
pub const ANABRANCH_ERROR_UNSUPPORTED: anabranch_status = 8;
/// The call cannot be made in a capture.
pub const ANABRANCH_ERROR_IN_CAPTURE: anabranch_status = 9;
/// A kernel does not compile. The message has the log.
pub const ANABRANCH_ERROR_COMPILE: anabranch_status = 10;
/// A kernel was caught in a mistake, which ends all work on its device.
pub const ANABRANCH_ERROR_KERNEL: anabranch_status = 11;
/// The driver or one of NVIDIA's libraries reported an error.
pub const ANABRANCH_ERROR_DRIVER: anabranch_status = 12;
/// The operating system refused a request.
pub const ANABRANCH_ERROR_SYSTEM: anabranch_status = 13;
/// The caller's own function returned a failure.
pub const ANABRANCH_ERROR_CALLBACK: anabranch_status = 14;
/// A bug in Anabranch.
pub const ANABRANCH_ERROR_INTERNAL: anabranch_status = 15;

/// ANABRANCH_MISTAKE_NONE or another ANABRANCH_MISTAKE. Later versions may add more.
pub type anabranch_mistake = i32;

/// The failure was not a kernel's mistake.
pub const ANABRANCH_MISTAKE_NONE: anabranch_mistake = 0;
/// A kernel went outside an operand or a variable.
pub const ANABRANCH_MISTAKE_OUT_OF_BOUNDS: anabranch_mistake = 1;
/// A kernel wrote memory that it may only read.
pub const ANABRANCH_MISTAKE_READ_ONLY: anabranch_mistake = 2;
/// A kernel used an address that is no multiple of the size of the access.
pub const ANABRANCH_MISTAKE_MISALIGNED: anabranch_mistake = 3;
/// Not all the threads reached a barrier, shuffle or vote.
pub const ANABRANCH_MISTAKE_BARRIER: anabranch_mistake = 4;
/// An assert failed, or a kernel ran a trap.
pub const ANABRANCH_MISTAKE_ASSERTION: anabranch_mistake = 5;
/// Two threads touched the same bytes, one of them wrote, and nothing ordered the two.
pub const ANABRANCH_MISTAKE_RACE: anabranch_mistake = 6;
/// An unset value decided a branch or an address, or a result computed from one reached the host.
pub const ANABRANCH_MISTAKE_UNSET: anabranch_mistake = 7;
/// A kernel made any other mistake.
pub const ANABRANCH_MISTAKE_OTHER: anabranch_mistake = 8;

/// An error on its way to the call that reports it.
pub(crate) struct Failure {
    pub status: anabranch_status,
    pub mistake: anabranch_mistake,
    pub reason: String,
}

pub(crate) type Outcome<T = ()> = Result<T, Failure>;

/// Where a call stores a result.
pub(crate) type Place<'a, T> = Option<&'a mut MaybeUninit<T>>;

#[cold]
pub(crate) fn failure(status: anabranch_status, reason: impl Into<String>) -> Failure {
    Failure { status, mistake: ANABRANCH_MISTAKE_NONE, reason: reason.into() }
}

#[cold]
pub(crate) fn invalid(reason: impl Into<String>) -> Failure {
    failure(ANABRANCH_ERROR_INVALID_ARGUMENT, reason)
}

/// The error's own call and line are those of this crate, so they are left out.
impl From<anabranch::Error> for Failure {
    fn from(error: anabranch::Error) -> Self {
        use ErrorKind::*;
        let status = match error.kind() {
            Setting { .. }
            | SizeOverflow { .. }
            | OutOfBounds { .. }
            | LengthMismatch { .. }
            | InvalidArgument { .. }
            | KernelSignature { .. }
            | KernelWritesInput { .. } => ANABRANCH_ERROR_INVALID_ARGUMENT,
            WrongDevice { .. } => ANABRANCH_ERROR_WRONG_DEVICE,
            HostBorrowed | Lent => ANABRANCH_ERROR_IN_USE,
            OutOfMemory { .. } => ANABRANCH_ERROR_OUT_OF_MEMORY,
            DeviceUnavailable { .. } | LibraryUnavailable { .. } | MissingSymbol { .. } => {
                ANABRANCH_ERROR_UNAVAILABLE
            }
            IllegalInCapture | OutsideCapture { .. } => ANABRANCH_ERROR_IN_CAPTURE,
            Compile { .. } => ANABRANCH_ERROR_COMPILE,
            KernelFault { .. } | KernelPanicked { .. } => ANABRANCH_ERROR_KERNEL,
            Driver { .. } => ANABRANCH_ERROR_DRIVER,
            System { .. } => ANABRANCH_ERROR_SYSTEM,
            Other { .. } => ANABRANCH_ERROR_CALLBACK,
            _ => ANABRANCH_ERROR_UNSUPPORTED,
        };
        let mistake = match error.kind() {
            KernelFault { mistake, .. } => match mistake {
                KernelMistake::OutOfBounds => ANABRANCH_MISTAKE_OUT_OF_BOUNDS,
                KernelMistake::ReadOnly => ANABRANCH_MISTAKE_READ_ONLY,
                KernelMistake::Misaligned => ANABRANCH_MISTAKE_MISALIGNED,
                KernelMistake::Barrier => ANABRANCH_MISTAKE_BARRIER,
                KernelMistake::Assertion => ANABRANCH_MISTAKE_ASSERTION,
                KernelMistake::Race => ANABRANCH_MISTAKE_RACE,
                KernelMistake::Unset => ANABRANCH_MISTAKE_UNSET,
                _ => ANABRANCH_MISTAKE_OTHER,
            },
            _ => ANABRANCH_MISTAKE_NONE,
        };
        Self { status, mistake, reason: error.kind().to_string() }
    }
}

/// A thread's latest failure.
#[derive(Default)]
struct Report {
    message: CString,
    mistake: anabranch_mistake,
    /// The status that `anabranch_locate` may still add a place to.
    unlocated: Option<anabranch_status>,
    /// How many failures the thread has had.
    count: u64,
}

thread_local! {
    static LATEST: RefCell<Report> = RefCell::default();
}

/// `None` in a destructor that runs after the thread's report has gone.
fn with_report<R>(body: impl FnOnce(&mut Report) -> R) -> Option<R> {
    LATEST.try_with(|report| body(&mut report.borrow_mut())).ok()
}

pub(crate) fn c_string(text: &str) -> CString {
    CString::new(text.replace('\0', " ")).unwrap_or_default()
}

/// Runs the body of the call `name`, and turns its failure or panic into a status and a message.
#[inline]
pub(crate) fn run(name: &str, body: impl FnOnce() -> Outcome) -> anabranch_status {
    match catch_unwind(AssertUnwindSafe(|| crate::place::with_next(body))) {
        Ok(Ok(())) => ANABRANCH_OK,
        Ok(Err(failure)) => report(name, failure),
        Err(panic) => report(name, panicked(&*panic)),
    }
}

/// [`run`], for a call that makes a handle.
pub(crate) fn make<T>(
    name: &str,
    out: Place<*mut T>,
    body: impl FnOnce() -> Outcome<T>,
) -> anabranch_status {
    run(name, || {
        let out = required(out, "the place for the result")?.write(std::ptr::null_mut());
        *out = Box::into_raw(Box::new(body()?));
        Ok(())
    })
}

/// [`run`], for a call that only frees a handle.
pub(crate) fn free<T>(name: &str, handle: Option<Box<T>>) -> anabranch_status {
    run(name, || {
        drop(handle);
        Ok(())
    })
}

/// Calls the caller's function. If that fails after one of our calls has, the error quotes that one's.
pub(crate) fn call_back(body: impl FnOnce() -> c_int) -> anabranch::Result<()> {
    let before = with_report(|report| report.count);
    let returned = body();
    if returned == 0 {
        return Ok(());
    }
    let cause = with_report(|report| {
        (Some(report.count) != before)
            .then(|| format!(" after {}", report.message.to_string_lossy()))
    });
    let cause = cause.flatten().unwrap_or_default();
    Err(anabranch::Error::other(format!("the callback returned {returned}{cause}")))
}

#[cold]
fn report(name: &str, Failure { status, mistake, reason }: Failure) -> anabranch_status {
    let message = c_string(&format!("{name}: {reason}"));
    with_report(|old| {
        *old = Report { message, mistake, unlocated: Some(status), count: old.count + 1 }
    });
    status
}

#[cold]
fn panicked(payload: &(dyn Any + Send)) -> Failure {
    let text = payload.downcast_ref::<String>().map(String::as_str);
    let text = text.or(payload.downcast_ref::<&str>().copied()).unwrap_or("no message");
    failure(ANABRANCH_ERROR_INTERNAL, format!("the library panicked: {text}"))
}

/// The version of the library, such as "0.1.0".
#[unsafe(no_mangle)]
pub extern "C" fn anabranch_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

/// Describes this thread's latest failure. The text is never null, and lasts until the thread's next call.
#[unsafe(no_mangle)]
pub extern "C" fn anabranch_error_message() -> *const c_char {
    with_report(|report| report.message.as_ptr()).unwrap_or(c"".as_ptr())
}

/// The kind of mistake behind this thread's latest failure, if that was an ANABRANCH_ERROR_KERNEL.
#[unsafe(no_mangle)]
pub extern "C" fn anabranch_error_mistake() -> anabranch_mistake {
    with_report(|report| report.mistake).unwrap_or(ANABRANCH_MISTAKE_NONE)
}

/// Returns `status`. If that is this thread's latest failure, its message now starts with the file and line.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn anabranch_locate(
    status: anabranch_status,
    file: *const c_char,
    line: c_int,
) -> anabranch_status {
    if status != ANABRANCH_OK && !file.is_null() {
        // SAFETY: the header's contract.
        let file = unsafe { CStr::from_ptr(file) }.to_string_lossy();
        with_report(|report| {
            if report.unlocated.take_if(|latest| *latest == status).is_some() {
                let message = report.message.to_string_lossy();
                report.message = c_string(&format!("{file}:{line}: {message}"));
            }
        });
    }
    status
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_becomes_a_status_and_leaves_no_handle() {
        let mut out = MaybeUninit::new(std::ptr::dangling_mut::<u8>());
        assert_eq!(make("call", Some(&mut out), || panic!("a\0b")), ANABRANCH_ERROR_INTERNAL);
        // SAFETY: the place was initialised, and the message is a C string.
        let (out, message) =
            unsafe { (out.assume_init(), CStr::from_ptr(anabranch_error_message())) };
        assert!(out.is_null());
        assert_eq!(message, c"call: the library panicked: a b");
    }
}
