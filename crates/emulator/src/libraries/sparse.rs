//! The handles of cuSPARSE and cuSOLVER, which many programs make at their start and may never use.

use super::boundary::{Handles, Pointer};
use crate::core::library;

const NOT_INITIALIZED: u32 = 1;
const INVALID_VALUE: u32 = 3;
const INTERNAL_ERROR: u32 = 7;

/// Each has its stream.
static HANDLES: Handles<usize> = Handles::new();

macro_rules! handles {
    ($($create:literal $destroy:literal $set_stream:literal $get_stream:literal;)*) => {$(
        exports! { INTERNAL_ERROR;
            $create (handle: Pointer) {
                library::current_device().or(Err(NOT_INITIALIZED))?;
                HANDLES.create(handle, 0).ok_or(INVALID_VALUE)
            }
            $destroy (handle: usize) { HANDLES.destroy(handle).ok_or(NOT_INITIALIZED) }
            $set_stream (handle: usize, new: usize) { HANDLES.with(handle, |stream| *stream = new).ok_or(NOT_INITIALIZED) }
            $get_stream (handle: usize, to: Pointer) {
                to.set(0, HANDLES.with(handle, |stream| *stream).ok_or(NOT_INITIALIZED)?).ok_or(INVALID_VALUE)
            }
        }
    )*};
}

handles! {
    "cusparseCreate" "cusparseDestroy" "cusparseSetStream" "cusparseGetStream";
    "cusolverDnCreate" "cusolverDnDestroy" "cusolverDnSetStream" "cusolverDnGetStream";
    "cusolverSpCreate" "cusolverSpDestroy" "cusolverSpSetStream" "cusolverSpGetStream";
}

super::boundary::status_names! {
    "cusparseGetErrorName", "cusparseGetErrorString":
    "CUSPARSE_STATUS_" [0 SUCCESS, 1 NOT_INITIALIZED, 3 INVALID_VALUE, 7 INTERNAL_ERROR, 10 NOT_SUPPORTED]
}
