//! `nvrtc.h`.

use std::ffi::{c_char, c_int};

use super::{Handle, Table, constants, functions, owned};

functions! {
    Nvrtc, survives_exit: false;
    status {
        fn nvrtcGetNumSupportedArchs(count: *mut c_int);
        fn nvrtcGetSupportedArchs(architectures: *mut c_int);
        fn nvrtcCreateProgram(
            program: *mut Handle, source: *const c_char, name: *const c_char,
            header_count: c_int, headers: *const *const c_char, header_names: *const *const c_char
        );
        fn nvrtcDestroyProgram(program: *mut Handle);
        fn nvrtcCompileProgram(program: Handle, count: c_int, options: *const *const c_char);
        fn nvrtcAddNameExpression(program: Handle, expression: *const c_char);
        fn nvrtcGetLoweredName(program: Handle, expression: *const c_char, name: *mut *const c_char);
        fn nvrtcGetProgramLogSize(program: Handle, bytes: *mut usize);
        fn nvrtcGetProgramLog(program: Handle, log: *mut c_char);
        fn nvrtcGetCUBINSize(program: Handle, bytes: *mut usize);
        fn nvrtcGetCUBIN(program: Handle, cubin: *mut c_char);
        fn nvrtcGetPTXSize(program: Handle, bytes: *mut usize);
        fn nvrtcGetPTX(program: Handle, ptx: *mut c_char);
    }
    value {
        fn nvrtcVersion(major: *mut c_int, minor: *mut c_int) -> c_int;
        fn nvrtcGetErrorString(code: c_int) -> *const c_char;
    }
}

constants! {
    NVRTC_ERROR_INVALID_OPTION = 5;
    NVRTC_ERROR_COMPILATION = 6;
}

impl Table for Nvrtc {
    fn status_name(&'static self, code: c_int) -> Option<String> {
        // SAFETY: the library returns a static C string.
        unsafe { owned(self.nvrtcGetErrorString(code)?) }
    }
}
