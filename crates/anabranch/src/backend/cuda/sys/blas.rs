//! `cublas_api.h`: only what it takes to lend a handle to foreign code.

use std::ffi::{c_char, c_int, c_void};

use super::{Handle, Table, constants, functions, owned};

functions! {
    Cublas, survives_exit: false;
    status {
        fn cublasCreate_v2(handle: *mut Handle);
        fn cublasDestroy_v2(handle: Handle);
        fn cublasSetStream_v2(handle: Handle, stream: Handle);
        fn cublasSetWorkspace_v2(handle: Handle, workspace: *mut c_void, bytes: usize);
        fn cublasSetPointerMode_v2(handle: Handle, mode: c_int);
        fn cublasSetMathMode(handle: Handle, mode: c_int);
    }
    value {
        fn cublasGetStatusName(code: c_int) -> *const c_char;
    }
}

constants! {
    CUBLAS_POINTER_MODE_HOST = 0;
    CUBLAS_DEFAULT_MATH = 0;
}

impl Table for Cublas {
    fn status_name(&'static self, code: c_int) -> Option<String> {
        // SAFETY: the library returns a static C string.
        unsafe { owned(self.cublasGetStatusName(code)?) }
    }
}
