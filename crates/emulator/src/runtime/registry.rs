//! The calls by which a program's generated code registers its kernels and variables when it starts.
//!
//! A program that was built by `anabranch emulate` passes PTX text where others pass a fat binary. Of those
//! others we read no more than tells us that they are not such text.

use std::collections::BTreeMap;
use std::ffi::{CStr, c_char};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use parking_lot::RwLock;

use super::abi::{In, Out};
use crate::core::memory::{self, Allocation};
use crate::core::modules::{Function, Image};
use crate::core::{Error, Result, lock};
use crate::report;

/// Whether the program's kernels were built with CUDA 12.
pub static IS_VERSION_12: AtomicBool = AtomicBool::new(false);

/// The first line of a text.
pub const MARK: &CStr = c"// anabranch emulate\n";

/// `__fatBinC_Wrapper_t`.
#[repr(C)]
#[derive(Clone, Copy)]
struct Wrapper {
    magic: i32,
    version: i32,
    data: *const c_char,
}

/// One file's device code. Its handle is its address.
struct Binary {
    /// There is none if the program was not built for the emulator.
    image: Option<Arc<Image>>,
    /// The name of each managed variable, and the address of the host's pointer to it.
    managed: Vec<(Arc<str>, usize)>,
}

/// The handle of the binary that has a kernel or a variable, and its name there.
type Symbol = (usize, Arc<str>);

struct Registry {
    binaries: BTreeMap<usize, Box<Binary>>,
    /// These two go by the addresses of the stand-ins in the host's code.
    kernels: BTreeMap<usize, Symbol>,
    variables: BTreeMap<usize, Symbol>,
}

static REGISTRY: RwLock<Registry> = RwLock::new(Registry {
    binaries: BTreeMap::new(),
    kernels: BTreeMap::new(),
    variables: BTreeMap::new(),
});

impl Registry {
    fn image(&self, (binary, name): &Symbol) -> Result<(Arc<Image>, Arc<str>)> {
        let image = self.binaries.get(binary).and_then(|binary| binary.image.clone());
        image.map(|image| (image, name.clone())).ok_or_else(|| {
            report::say(
                "this program has device code that was compiled for a GPU, which the emulator does not read. \
                 Rebuild it from clean with `anabranch emulate` before the build command, as in \
                 `anabranch emulate make` or `anabranch emulate nvcc app.cu`.",
            );
            Error::NoKernelImageForDevice
        })
    }
}

/// The kernel on a device that the host's function at this address stands for, or that the driver has loaded.
pub fn function(address: usize, device: usize) -> Result<Arc<Function>> {
    let registry = REGISTRY.read();
    let Some(symbol) = registry.kernels.get(&address) else {
        drop(registry);
        return crate::driver::code::loaded_function(address, device);
    };
    let (image, name) = registry.image(symbol)?;
    drop(registry);
    image.function(device, &name)
}

/// The variable on the current device that the host's variable at this address stands for.
pub fn variable(address: usize) -> Result<Arc<Allocation>> {
    let device = lock()?.usable_device()?;
    let registry = REGISTRY.read();
    let Some(symbol) = registry.variables.get(&address) else {
        // The host's name for a managed variable is the variable itself.
        let managed = memory::find(address).filter(|one| one.is_held() && one.is_host_visible());
        return managed.filter(|one| one.address == address).ok_or(Error::InvalidSymbol);
    };
    let (image, name) = registry.image(symbol)?;
    drop(registry);
    image.variable(device, &name)
}

fn symbol(binary: usize, name: In<u8>) -> Result<Symbol> {
    Ok((binary, String::from_utf8_lossy(&name.text()?).into()))
}

/// # Safety
/// The wrapper's data is a fat binary or a C string.
#[unsafe(no_mangle)]
unsafe extern "C" fn __cudaRegisterFatBinary(wrapper: In<Wrapper>) -> usize {
    let data = wrapper.get().ok().map(|wrapper| wrapper.data).filter(|data| !data.is_null());
    // SAFETY: the comparison stops at the first byte that differs, and data that starts so is a string.
    let text = unsafe {
        let is_text = |&data: &_| libc::strncmp(data, MARK.as_ptr(), MARK.count_bytes()) == 0;
        data.filter(is_text).map(|data| CStr::from_ptr(data).to_string_lossy().into_owned())
    };
    let binary = Box::new(Binary { image: text.map(Image::new), managed: Vec::new() });
    let handle = (&raw const *binary).addr();
    REGISTRY.write().binaries.insert(handle, binary);
    handle
}

/// Device code is loaded when it is first used, so the end of its registration needs no work.
#[unsafe(no_mangle)]
extern "C" fn __cudaRegisterFatBinaryEnd(_binary: usize) {}

#[unsafe(no_mangle)]
extern "C" fn __cudaRegisterFatBinaryEnd_abi12(_binary: usize) {
    IS_VERSION_12.store(true, Relaxed);
}

#[unsafe(no_mangle)]
extern "C" fn __cudaUnregisterFatBinary(binary: usize) {
    // A forked child can use nothing, and another thread may have held a lock when it was made.
    if crate::core::is_forked() {
        return;
    }
    let _ = std::panic::catch_unwind(|| {
        let mut registry = REGISTRY.write();
        registry.kernels.retain(|_, symbol| symbol.0 != binary);
        registry.variables.retain(|_, symbol| symbol.0 != binary);
        registry.binaries.remove(&binary)
    });
}

/// Sets the host's pointers to a binary's managed variables, and says whether it could.
#[unsafe(no_mangle)]
extern "C" fn __cudaInitModule(binary: usize) -> bool {
    let set_all = || {
        let registry = REGISTRY.read();
        for (name, pointer) in registry.binaries.get(&binary).iter().flat_map(|one| &one.managed) {
            let (image, _) = registry.image(&(binary, name.clone()))?;
            let address = image.variable(0, name)?.address;
            // SAFETY: the generated code registered this as the address of its pointer.
            unsafe { *(*pointer as *mut usize) = address };
        }
        Result::Ok(())
    };
    let outcome = std::panic::catch_unwind(|| report::within_call("__cudaInitModule", set_all));
    matches!(outcome, Ok(Ok(())))
}

// The generated code passes more arguments to the first three, and ignores their results.
export!(
    fn __cudaRegisterFunction(binary: usize, address: usize, _own: usize, name: In<u8>) -> Result {
        // An inline or template kernel is registered by each file that has it, and any will do.
        REGISTRY.write().kernels.entry(address).or_insert(symbol(binary, name)?);
        Ok(())
    }

    fn __cudaRegisterVar(binary: usize, address: usize, _own: usize, name: In<u8>) -> Result {
        REGISTRY.write().variables.entry(address).or_insert(symbol(binary, name)?);
        Ok(())
    }

    fn __cudaRegisterManagedVar(
        binary: usize,
        pointer: usize,
        _own: usize,
        name: In<u8>,
    ) -> Result {
        let (mut registry, name) = (REGISTRY.write(), symbol(binary, name)?.1);
        registry.binaries.entry(binary).and_modify(|binary| binary.managed.push((name, pointer)));
        Ok(())
    }

    // A kernel's handle is the address of its stand-in, so every call takes either.
    #[also(__cudaGetKernel, cudaGetFuncBySymbol)]
    fn cudaGetKernel(out: Out<usize>, address: usize) -> Result {
        let is_known = REGISTRY.read().kernels.contains_key(&address);
        if is_known { out.set(address) } else { Err(Error::InvalidDeviceFunction) }
    }

    fn cudaGetSymbolAddress(out: Out<usize>, symbol: usize) -> Result {
        out.set(variable(symbol)?.address)
    }

    fn cudaGetSymbolSize(out: Out<usize>, symbol: usize) -> Result {
        out.set(variable(symbol)?.bytes)
    }
);
