//! cuBLAS's handles and their settings.

use super::{INTERNAL_ERROR, INVALID_VALUE, NOT_INITIALIZED, valid};
use crate::core::{devices, library};
use crate::libraries::boundary::{Handles, Pointer, Status};

/// The emulator always computes in full precision and in one way, so it only keeps most of these.
#[derive(Clone, Copy, Default)]
pub struct Settings {
    pub stream: usize,
    /// With 1, factors and results are in the device's memory.
    pub pointer_mode: u32,
    device: usize,
    atomics_mode: u32,
    math_mode: u32,
    processors: i32,
}

static HANDLES: Handles<Settings> = Handles::new();

pub fn settings(handle: usize) -> Status<Settings> {
    HANDLES.with(handle, |settings| *settings).ok_or(NOT_INITIALIZED)
}

fn get<T: bytemuck::Pod>(handle: usize, to: Pointer, field: fn(Settings) -> T) -> Status {
    to.set(0, field(settings(handle)?)).ok_or(INVALID_VALUE)
}

fn set(handle: usize, is_valid: bool, change: impl FnOnce(&mut Settings)) -> Status {
    HANDLES
        .with(handle, |settings| valid(is_valid).map(|()| change(settings)))
        .ok_or(NOT_INITIALIZED)?
}

exports! { INTERNAL_ERROR;
    "cublasCreate_v2" (handle: Pointer) {
        let device = library::current_device().or(Err(NOT_INITIALIZED))?;
        HANDLES.create(handle, Settings { device, ..Settings::default() }).ok_or(INVALID_VALUE)
    }
    "cublasDestroy_v2" (handle: usize) {
        // It waits for the device. A fault there is for the runtime's next call to return.
        _ = devices::synchronize(settings(handle)?.device);
        HANDLES.destroy(handle).ok_or(NOT_INITIALIZED)
    }
    "cublasSetStream_v2" (handle: usize, stream: usize) { set(handle, true, |all| all.stream = stream) }
    "cublasGetStream_v2" (handle: usize, to: Pointer) { get(handle, to, |all| all.stream) }
    "cublasSetPointerMode_v2" (handle: usize, mode: u32) { set(handle, mode < 2, |all| all.pointer_mode = mode) }
    "cublasGetPointerMode_v2" (handle: usize, to: Pointer) { get(handle, to, |all| all.pointer_mode) }
    "cublasSetAtomicsMode" (handle: usize, mode: u32) { set(handle, mode < 2, |all| all.atomics_mode = mode) }
    "cublasGetAtomicsMode" (handle: usize, to: Pointer) { get(handle, to, |all| all.atomics_mode) }
    "cublasSetMathMode" (handle: usize, mode: u32) { set(handle, mode < 32, |all| all.math_mode = mode) }
    "cublasGetMathMode" (handle: usize, to: Pointer) { get(handle, to, |all| all.math_mode) }
    "cublasSetSmCountTarget" (handle: usize, count: i32) { set(handle, count >= 0, |all| all.processors = count) }
    "cublasGetSmCountTarget" (handle: usize, to: Pointer) { get(handle, to, |all| all.processors) }
    // No routine here needs a workspace.
    "cublasSetWorkspace_v2" (handle: usize, address: usize, _bytes: usize) {
        set(handle, address.is_multiple_of(256), |_| ())
    }
}
