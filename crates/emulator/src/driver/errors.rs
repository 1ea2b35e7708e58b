//! What surrounds each call, and the names of errors.

use std::collections::HashMap;
use std::ffi::{CString, c_char};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::LazyLock;
use std::sync::atomic::Ordering::Relaxed;

use crate::core::contexts::{IS_IN_DRIVER, IS_STARTED};
use crate::core::{Error, Result, work};
use crate::report;
use crate::runtime::abi::{IS_PER_THREAD, Out};
use crate::runtime::errors::look_up;

/// Runs the body of an exported function.
pub(super) fn call(
    name: &'static str,
    is_per_thread: bool,
    body: &mut dyn FnMut() -> Result,
) -> i32 {
    let needs_nothing =
        name.starts_with("cuGet") || name.starts_with("cudaGet") || name == "cuDriverGetVersion";
    if work::is_in_host_call() && !needs_nothing {
        report::say(&format!("{name} is called from a host function, which may not use CUDA"));
        return Error::NotPermitted as i32;
    }
    if !(IS_STARTED.load(Relaxed) || needs_nothing || name == "cuInit") {
        return Error::InitializationError as i32;
    }
    IS_PER_THREAD.set(is_per_thread);
    let was_in_driver = IS_IN_DRIVER.replace(true);
    let outcome = catch_unwind(AssertUnwindSafe(|| report::within_call(name, body)));
    IS_IN_DRIVER.set(was_in_driver);
    outcome.unwrap_or(Err(Error::Unknown)).map_or_else(|error| own(error) as i32, |()| 0)
}

/// Replaces the errors that only the runtime has.
fn own(error: Error) -> Error {
    match error {
        Error::InvalidConfiguration | Error::InvalidPitchValue => Error::InvalidValue,
        Error::InvalidMemcpyDirection => Error::InvalidValue,
        Error::InvalidSymbol => Error::NotFound,
        Error::InvalidDeviceFunction => Error::InvalidResourceHandle,
        other => other,
    }
}

/// The names of the errors, without their prefix. Each has the number that precedes it, or else the next one.
const NAMES: &str = "\
    1 INVALID_VALUE OUT_OF_MEMORY NOT_INITIALIZED DEINITIALIZED PROFILER_DISABLED \
    PROFILER_NOT_INITIALIZED PROFILER_ALREADY_STARTED PROFILER_ALREADY_STOPPED 34 STUB_LIBRARY 36 \
    CALL_REQUIRES_NEWER_DRIVER 46 DEVICE_UNAVAILABLE 100 NO_DEVICE INVALID_DEVICE \
    DEVICE_NOT_LICENSED 200 INVALID_IMAGE INVALID_CONTEXT CONTEXT_ALREADY_CURRENT 205 MAP_FAILED \
    UNMAP_FAILED ARRAY_IS_MAPPED ALREADY_MAPPED NO_BINARY_FOR_GPU ALREADY_ACQUIRED NOT_MAPPED \
    NOT_MAPPED_AS_ARRAY NOT_MAPPED_AS_POINTER ECC_UNCORRECTABLE UNSUPPORTED_LIMIT \
    CONTEXT_ALREADY_IN_USE PEER_ACCESS_UNSUPPORTED INVALID_PTX INVALID_GRAPHICS_CONTEXT \
    NVLINK_UNCORRECTABLE JIT_COMPILER_NOT_FOUND UNSUPPORTED_PTX_VERSION JIT_COMPILATION_DISABLED \
    UNSUPPORTED_EXEC_AFFINITY UNSUPPORTED_DEVSIDE_SYNC CONTAINED 300 INVALID_SOURCE \
    FILE_NOT_FOUND SHARED_OBJECT_SYMBOL_NOT_FOUND SHARED_OBJECT_INIT_FAILED OPERATING_SYSTEM 400 \
    INVALID_HANDLE ILLEGAL_STATE LOSSY_QUERY 500 NOT_FOUND 600 NOT_READY 700 ILLEGAL_ADDRESS \
    LAUNCH_OUT_OF_RESOURCES LAUNCH_TIMEOUT LAUNCH_INCOMPATIBLE_TEXTURING \
    PEER_ACCESS_ALREADY_ENABLED PEER_ACCESS_NOT_ENABLED 708 PRIMARY_CONTEXT_ACTIVE \
    CONTEXT_IS_DESTROYED ASSERT TOO_MANY_PEERS HOST_MEMORY_ALREADY_REGISTERED \
    HOST_MEMORY_NOT_REGISTERED HARDWARE_STACK_ERROR ILLEGAL_INSTRUCTION MISALIGNED_ADDRESS \
    INVALID_ADDRESS_SPACE INVALID_PC LAUNCH_FAILED COOPERATIVE_LAUNCH_TOO_LARGE \
    TENSOR_MEMORY_LEAK 800 NOT_PERMITTED NOT_SUPPORTED SYSTEM_NOT_READY SYSTEM_DRIVER_MISMATCH \
    COMPAT_NOT_SUPPORTED_ON_DEVICE MPS_CONNECTION_FAILED MPS_RPC_FAILURE MPS_SERVER_NOT_READY \
    MPS_MAX_CLIENTS_REACHED MPS_MAX_CONNECTIONS_REACHED MPS_CLIENT_TERMINATED CDP_NOT_SUPPORTED \
    CDP_VERSION_MISMATCH 900 STREAM_CAPTURE_UNSUPPORTED STREAM_CAPTURE_INVALIDATED \
    STREAM_CAPTURE_MERGE STREAM_CAPTURE_UNMATCHED STREAM_CAPTURE_UNJOINED \
    STREAM_CAPTURE_ISOLATION STREAM_CAPTURE_IMPLICIT CAPTURED_EVENT STREAM_CAPTURE_WRONG_THREAD \
    TIMEOUT GRAPH_EXEC_UPDATE_FAILURE EXTERNAL_DEVICE INVALID_CLUSTER_SIZE FUNCTION_NOT_LOADED \
    INVALID_RESOURCE_TYPE INVALID_RESOURCE_CONFIGURATION KEY_ROTATION 999 UNKNOWN";

static STATUSES: LazyLock<HashMap<i32, CString>> = LazyLock::new(|| {
    let (mut all, mut number) = (HashMap::from([(0, c"CUDA_SUCCESS".into())]), 0);
    for word in NAMES.split(' ') {
        if let Ok(start) = word.parse() {
            number = start;
            continue;
        }
        all.insert(number, CString::new(format!("CUDA_ERROR_{word}")).unwrap_or_default());
        number += 1;
    }
    all
});

/// Hands over a text about a status, or null if there is no such status.
fn describe(
    status: i32,
    out: Out<*const c_char>,
    text: fn(&CString, i32) -> *const c_char,
) -> Result {
    let found = STATUSES.get(&status).map(|name| text(name, status));
    out.set(found.unwrap_or(std::ptr::null())).and(found.map(drop).ok_or(Error::InvalidValue))
}

export!(
    fn cuGetErrorName(status: i32, out: Out<*const c_char>) -> Result {
        describe(status, out, |name, _| name.as_ptr())
    }

    fn cuGetErrorString(status: i32, out: Out<*const c_char>) -> Result {
        describe(status, out, |name, status| match status {
            201 => c"invalid device context".as_ptr(),
            // The runtime has no error with these numbers.
            202 | 916 => name.as_ptr(),
            _ => look_up(status, 1),
        })
    }
);
