//! Starting the driver, and finding its functions by name.

use std::ffi::{CStr, CString, OsStr};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{LazyLock, Once};

use anabranch_emulator_settings::DriverFunction;

use crate::core::contexts::IS_STARTED;
use crate::core::error::valid;
use crate::core::{Error, Result, SETTINGS, lock};
use crate::report;
use crate::runtime::abi::{IS_PER_THREAD, In, Out};

/// The handle of the `libcuda.so.1` that forwards to us. It also has the functions that we lack.
static LIBRARY: LazyLock<usize> = LazyLock::new(|| {
    let own = report::object_of(find as *const () as usize).map_or(c"", |object| object.0);
    let folder = Path::new(OsStr::from_bytes(own.to_bytes()))
        .with_file_name(SETTINGS.cuda.folder().unwrap_or_default());
    let path = CString::new(folder.join("libcuda.so.1").into_os_string().into_vec());
    open(&path.unwrap_or_default())
});

fn open(name: &CStr) -> usize {
    // SAFETY: the libraries that we open do nothing when they are loaded but find their functions.
    unsafe { libc::dlopen(name.as_ptr(), libc::RTLD_NOW).expose_provenance() }
}

/// The address of a symbol in a library, or in any if the handle is 0.
fn symbol(library: usize, name: &CStr) -> usize {
    // SAFETY: the handle is that of a library that is never closed, or means all of them.
    unsafe { libc::dlsym(library as _, name.as_ptr()).expose_provenance() }
}

/// NVIDIA's packages for Python open NVRTC by its path, unless it is loaded already. They would then miss the
/// library by which `anabranch emulate` makes it give PTX for a cubin.
fn load_nvrtc_for_python() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        if symbol(0, c"Py_Initialize") != 0 {
            open(c"libnvrtc-anabranch.so");
        }
    });
}

/// Hands over the revision of a function that a version of CUDA uses, and a `CUdriverProcAddressQueryResult`.
fn find(name: In<u8>, out: Out<usize>, version: u32, flags: u64, status: Out<u32>) -> Result {
    const PER_THREAD: u64 = 2;
    load_nvrtc_for_python();
    let name = String::from_utf8_lossy(&name.text()?).into_owned();
    out.set(0)?;
    valid(version <= SETTINGS.cuda.0 && flags <= PER_THREAD)?;
    let is_per_thread = flags == PER_THREAD || flags == 0 && IS_PER_THREAD.get();
    let is_known = |one: &DriverFunction| one.is_revision_of(&name) && one.since <= SETTINGS.cuda;
    let revisions: Vec<_> = DriverFunction::all().filter(is_known).collect();
    let Some(chosen) = revisions.iter().rfind(|one| one.since.0 <= version) else {
        status.offer(if revisions.is_empty() { 1 } else { 2 });
        return Ok(());
    };
    let name = CString::new(chosen.symbol(is_per_thread)).unwrap_or_default();
    let address = if *LIBRARY == 0 { 0 } else { symbol(*LIBRARY, &name) };
    status.offer((address == 0).into());
    out.set(address)
}

share! {
    cuGetProcAddress_v2 | cuGetProcAddress_v2_ptsz
        (name: In<u8>, out: Out<usize>, version: u32, flags: u64, status: Out<u32>) = find;
    cudaGetDriverEntryPointByVersion | cudaGetDriverEntryPointByVersion_ptsz
        (name: In<u8>, out: Out<usize>, version: u32, flags: u64, status: Out<u32>) = find;
}

export!(
    fn cuInit(flags: u32) -> Result {
        valid(flags == 0)?;
        drop(lock()?);
        load_nvrtc_for_python();
        IS_STARTED.store(true, Relaxed);
        Ok(())
    }

    fn cuDriverGetVersion(out: Out<u32>) -> Result {
        out.set(SETTINGS.cuda.0)
    }

    fn cuGetProcAddress(name: In<u8>, out: Out<usize>, version: u32, flags: u64) -> Result {
        find(name, out, version, flags, Out::NULL)?;
        if out.input().get()? == 0 { Err(Error::NotFound) } else { Ok(()) }
    }

    #[also(cudaGetDriverEntryPoint_ptsz)]
    fn cudaGetDriverEntryPoint(
        name: In<u8>,
        out: Out<usize>,
        flags: u64,
        status: Out<u32>,
    ) -> Result {
        find(name, out, SETTINGS.cuda.0, flags, status)
    }

    #[also(cudaGetDriverEntryPoint_ptsz_abi12)]
    fn cudaGetDriverEntryPoint_abi12(
        name: In<u8>,
        out: Out<usize>,
        flags: u64,
        status: Out<u32>,
    ) -> Result {
        find(name, out, SETTINGS.cuda.0.min(12_090), flags, status)
    }
);
