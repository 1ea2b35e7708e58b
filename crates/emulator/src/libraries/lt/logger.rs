//! The log of cuBLASLt. It has the calls that fail, and at the highest level all calls. We have no hints to give.

use std::ffi::{CString, c_char};

use parking_lot::Mutex;

use crate::libraries::blas::{INTERNAL_ERROR, INVALID_VALUE};
use crate::libraries::boundary::{Status, require};

/// The levels of the two kinds of message. Each has a bit in the mask, counted from 1.
const ERROR: i32 = 1;
const CALL: i32 = 5;

type Callback = Option<unsafe extern "C" fn(i32, *const c_char, *const c_char)>;

#[derive(Clone, Copy)]
struct Logger {
    mask: i32,
    is_disabled: bool,
    /// A `FILE`, or 0 for the standard output stream.
    file: usize,
    callback: Callback,
}

static LOGGER: Mutex<Logger> =
    Mutex::new(Logger { mask: 0, is_disabled: false, file: 0, callback: None });

fn set(is_valid: bool, change: impl FnOnce(&mut Logger)) -> Status {
    require(is_valid, INVALID_VALUE).map(|()| change(&mut LOGGER.lock()))
}

/// Notes a call that has ended with `status`.
pub fn log(name: &str, status: u32) {
    let (Logger { mask, is_disabled, file, callback }, level) =
        (*LOGGER.lock(), if status == 0 { CALL } else { ERROR });
    if is_disabled || mask >> (level - 1) & 1 == 0 {
        return;
    }
    let [name, message] = [name.into(), format!("status {status}")]
        .map(|text| CString::new(text).unwrap_or_default());
    let (format, name, message) =
        (c"[cublasLt][%s] %s\n".as_ptr(), name.as_ptr(), message.as_ptr());
    // SAFETY: the program gave the function or the file for this purpose, and the texts are C strings.
    unsafe {
        match (callback, file) {
            (Some(callback), _) => callback(level, name, message),
            (None, 0) => _ = libc::printf(format, name, message),
            (None, _) => _ = libc::fprintf(file as _, format, name, message),
        }
    }
}

fn open(path: usize) -> Status {
    require(path != 0, INVALID_VALUE)?;
    // SAFETY: the program vouches for the path.
    let file = unsafe { libc::fopen(path as _, c"w".as_ptr()) }.expose_provenance();
    set(file != 0, |logger| logger.file = file)
}

exports! { INTERNAL_ERROR;
    "cublasLtLoggerSetLevel" (level: i32) { set((0..=CALL).contains(&level), |logger| logger.mask = (1 << level) - 1) }
    "cublasLtLoggerSetMask" (mask: i32) { set(true, |logger| logger.mask = mask) }
    "cublasLtLoggerSetCallback" (callback: Callback) { set(true, |logger| logger.callback = callback) }
    "cublasLtLoggerSetFile" (file: usize) { set(true, |logger| logger.file = file) }
    "cublasLtLoggerOpenFile" (path: usize) { open(path) }
    "cublasLtLoggerForceDisable" () { set(true, |logger| logger.is_disabled = true) }
}
