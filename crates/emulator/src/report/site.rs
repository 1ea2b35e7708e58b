//! Places in the program's host code.
//!
//! A call notes just its return addresses. They are looked up in the debug information when a report needs them.

use std::cell::{Cell, RefCell};
use std::ffi::{CStr, c_void};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

/// The most return addresses that are kept. Ours come first, and an unoptimised build has about 30 of those.
const DEPTH: usize = 64;
/// The most frames of the program's that a report shows for one call.
const SHOWN: usize = 4;

thread_local! {
    /// The name of the function of ours that this thread is in, and its site once that has been needed.
    static CALL: Cell<&'static str> = const { Cell::new("") };
    static SITE: RefCell<std::mem::ManuallyDrop<Option<Site>>> =
        const { RefCell::new(std::mem::ManuallyDrop::new(None)) };
}

/// Runs the body of the exported function with this name.
pub fn within_call<T>(name: &'static str, body: impl FnOnce() -> T) -> T {
    struct Leave(&'static str);
    impl Drop for Leave {
        fn drop(&mut self) {
            CALL.set(self.0);
            SITE.with_borrow_mut(|site| site.take());
        }
    }
    let _leave = Leave(CALL.replace(name));
    body()
}

/// One call that the program made, or one of its accesses.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub struct Site {
    /// The function that it called.
    pub call: &'static str,
    /// The innermost is first.
    addresses: Arc<[usize]>,
}

/// One function on the way to a site.
pub(super) struct Frame {
    pub function: String,
    /// `file:line`, or else the object file and the offset in it.
    pub place: String,
}

impl Site {
    /// The call that this thread is in.
    pub fn here() -> Self {
        let call = CALL.get();
        let take = || Self { call, addresses: return_addresses().into() };
        if call.is_empty() {
            return take();
        }
        SITE.with_borrow_mut(|site| site.get_or_insert_with(take).clone())
    }

    /// The access whose fault this thread is handling.
    pub(crate) fn of_fault() -> Self {
        let mut addresses = return_addresses();
        // After our own frames come the system's return from the handler, and then the faulting instruction
        // itself. The lookup expects a return address, which is past its instruction.
        let own = addresses.iter().take_while(|&&address| is_ours(address)).count();
        addresses.drain(..addresses.len().min(own + 1));
        addresses.iter_mut().take(1).for_each(|address| *address += 1);
        Self { call: "", addresses: addresses.into() }
    }

    /// Tells this site from others without looking anything up.
    pub(crate) fn key(&self) -> String {
        let mut hasher = DefaultHasher::new();
        self.hash(&mut hasher);
        hasher.finish().to_string()
    }

    /// The line of the program's that made the call.
    pub(crate) fn place(&self) -> String {
        self.frames(None).into_iter().next().map_or("an unknown place".into(), |frame| frame.place)
    }

    /// The program's own frames, innermost first. The compiler's stubs for launching `kernel` are left out.
    pub(super) fn frames(&self, kernel: Option<&str>) -> Vec<Frame> {
        let mut frames = Vec::new();
        for &address in self.addresses.iter().filter(|&&address| !is_ours(address)) {
            for frame in look_up(address) {
                let is_stub = frames.is_empty()
                    && kernel.is_some_and(|kernel| bare(kernel) == bare(&frame.function));
                let is_last = frame.function == "main";
                frames.extend((!is_stub && !frame.is_foreign()).then_some(frame));
                if is_last || frames.len() == SHOWN {
                    return frames;
                }
            }
        }
        frames
    }
}

fn return_addresses() -> Vec<usize> {
    let mut addresses = [std::ptr::null_mut(); DEPTH];
    // SAFETY: the array has room for as many addresses as are asked for.
    let count = unsafe { libc::backtrace(addresses.as_mut_ptr(), DEPTH as i32) };
    addresses[..count.max(0) as usize].iter().map(|address| address.addr()).collect()
}

/// The path of the object file that holds some code, and the address at which that was loaded.
pub fn object_of(address: usize) -> Option<(&'static CStr, usize)> {
    // SAFETY: zeros are a valid `Dl_info`. The loader keeps the name for as long as the file is loaded, which
    // outlasts our brief use of it.
    unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        let is_found = libc::dladdr(address as _, &mut info) != 0 && !info.dli_fname.is_null();
        is_found.then(|| (CStr::from_ptr(info.dli_fname), info.dli_fbase.addr()))
    }
}

fn is_ours(address: usize) -> bool {
    let base = |address| object_of(address).map(|object| object.1);
    base(address) == base(is_ours as fn(usize) -> bool as usize)
}

/// The functions that a return address is in. There are several if some were inlined, the innermost first.
fn look_up(address: usize) -> Vec<Frame> {
    let in_object = || match object_of(address) {
        Some((path, base)) => format!("{}+{:#x}", path.to_string_lossy(), address - 1 - base),
        None => format!("{address:#x}"),
    };
    let mut frames = Vec::new();
    backtrace::resolve(address as *mut c_void, |symbol| {
        // Rust's names are decoded by the first step, and those of C++ by the second.
        let name = symbol.name().map_or(String::new(), |name| format!("{name:#}"));
        let function = anabranch_ptx::demangle(&name);
        let line = symbol.filename().zip(symbol.lineno());
        let place =
            line.map_or_else(in_object, |(file, line)| format!("{}:{line}", file.display()));
        frames.push(Frame { function, place });
    });
    if frames.is_empty() {
        frames.push(Frame { function: String::new(), place: in_object() });
    }
    frames
}

/// A function's name without its scope, template arguments and parameters.
fn bare(name: &str) -> &str {
    let name = name.trim_start_matches("(anonymous namespace)");
    name.split(['<', '(']).next().and_then(|name| name.rsplit([':', ' ']).next()).unwrap_or(name)
}

impl Frame {
    /// Whether it belongs to CUDA's headers, to bindings of it, to generated code or to the system's libraries.
    fn is_foreign(&self) -> bool {
        const FILES: &[&str] = &[
            "/cuda_runtime.h:",
            "/cublas_api.h:",
            "/crt/",
            ".stub.c:",
            "/sysdeps/",
            "/nptl/",
            "/usr/include/",
            "/libc.so",
            "/libstdc++.so",
            "/rustc/",
            "/cudarc-0.",
            "/backend/cuda/sys/",
            "/libcuda.so",
            "/libcudart.so",
            "/libcublas",
            "/libcurand.so",
        ];
        const FUNCTIONS: &[&str] = &["__device_stub_", "__wrapper__device_stub_", "__cudaLaunch"];
        FILES.iter().any(|part| self.place.contains(part))
            || FUNCTIONS.iter().any(|part| self.function.contains(part))
            || matches!(bare(&self.function), "cudaLaunchKernel" | "_start")
    }
}
