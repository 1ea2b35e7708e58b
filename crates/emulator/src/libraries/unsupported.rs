//! What happens when a program calls a function of CUDA that the emulator lacks.

use std::ffi::{CStr, c_char};

use super::boundary::enter;
use crate::core::error::unsupported;
use crate::report;
use crate::runtime::errors::fail;

/// The libraries that `anabranch emulate` makes call this, and then return their own status for "not supported".
///
/// # Safety
///
/// `name` is a C string.
#[unsafe(no_mangle)]
unsafe extern "C" fn anabranch_unsupported(name: *const c_char) {
    enter("", 0, || {
        // SAFETY: the caller's promise.
        let name = unsafe { CStr::from_ptr(name) }.to_string_lossy();
        let error = unsupported::<()>(&name).err();
        // NVIDIA's runtime, which nvcc links statically by default, starts with this undocumented call.
        if name == "cuGetExportTable" {
            report::say(
                "only NVIDIA's own runtime and libraries make that call. If this program was built for a GPU, \
                 rebuild it from clean with `anabranch emulate` before the build command, as in \
                 `anabranch emulate make` or `anabranch emulate nvcc app.cu`.",
            );
        }
        // Only the runtime keeps a last error.
        error.filter(|_| name.starts_with("cuda")).map(fail);
        Ok(())
    });
}
