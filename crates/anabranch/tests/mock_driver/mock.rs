//! Builds and controls the stand-ins.

use std::ffi::{CStr, CString, c_char, c_int, c_long};
use std::path::Path;
use std::process::Command;
use std::sync::LazyLock;

use anabranch::Result;
use libloading::Library;

use crate::common::{in_child, is_child};

/// Runs `body` in a process whose libraries are what `install` puts in a folder, and in which, as
/// with `panic = "abort"`, no panic can be caught.
pub fn with_folder(install: impl FnOnce(&Path), body: impl FnOnce() -> Result<()>) {
    with_variables(&[], install, body);
}

/// Like [`with_folder`], with further variables, in which `@` stands for the folder.
pub fn with_variables(
    variables: &[(&str, &str)],
    install: impl FnOnce(&Path),
    body: impl FnOnce() -> Result<()>,
) {
    let folder = (!is_child()).then(|| tempfile::tempdir().unwrap());
    let path = folder.as_ref().map_or("", |folder| folder.path().to_str().unwrap());
    if !is_child() {
        install(path.as_ref());
    }
    let usual =
        [("ANABRANCH_DEVICE", "cuda"), ("ANABRANCH_LIBRARY_PATH", "@"), ("LD_LIBRARY_PATH", "@")];
    let values: Vec<_> = usual
        .iter()
        .chain(variables)
        .map(|(name, value)| (*name, value.replace('@', path)))
        .collect();
    let variables: Vec<_> = values.iter().map(|(name, value)| (*name, value.as_str())).collect();
    in_child(&variables, || {
        std::panic::set_hook(Box::new(|panic| {
            eprintln!("{panic}");
            std::process::abort();
        }));
        body().unwrap();
    });
}

/// Compiles the stand-in for a driver of this CUDA version as `libcuda.so.1`.
pub fn compile(folder: &Path, version: u32, options: &[&str]) {
    let mut compiler = Command::new("cc");
    compiler.args(["-shared", "-fPIC", "-pthread", &format!("-DVERSION={version}")]).args(options);
    compiler.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/mock_driver/driver.c"));
    assert!(compiler.arg("-o").arg(folder.join("libcuda.so.1")).status().unwrap().success());
}

pub const CUDNN_PARTS: [&str; 5] =
    ["graph", "ops", "heuristic", "engines_precompiled", "engines_runtime_compiled"];

/// Offers the compiled stand-in as the other libraries too, under their versioned names alone.
pub fn link_libraries(folder: &Path, major: u32) {
    let names = ["nvrtc", "cublas", "cublasLt"].map(|name| format!("lib{name}.so.{major}"));
    let parts = CUDNN_PARTS.map(|part| format!("libcudnn_{part}.so.9"));
    let builtins = format!("libnvrtc-builtins.so.{major}.0");
    let others = ["libcudnn.so.9", "libnccl.so.2", &builtins];
    for name in names.iter().chain(&parts).map(String::as_str).chain(others) {
        std::os::unix::fs::symlink("libcuda.so.1", folder.join(name)).unwrap();
    }
}

/// Runs `body` with a driver of this CUDA version, and all its libraries.
pub fn with_driver(version: u32, options: &[&str], body: impl FnOnce() -> Result<()>) {
    let install = |folder: &Path| {
        compile(folder, version, options);
        link_libraries(folder, version / 1000);
    };
    with_folder(install, body);
}

// SAFETY: the loader's path leads to the stand-in, which has no initialisers.
pub static MOCK: LazyLock<Library> =
    LazyLock::new(|| unsafe { Library::new("libcuda.so.1") }.unwrap());

/// Makes the call with this number, counted from now, fail with `status`.
pub fn fail(call: usize, status: c_int) {
    // SAFETY: this is the function's type.
    unsafe { MOCK.get::<extern "C" fn(c_long, c_int)>(b"mock_fail").unwrap()(call as _, status) }
}

/// Makes the next call of `function` fail for lack of memory.
pub fn run_out_of_memory_in(function: &str) {
    let name = CString::new(function).unwrap();
    // SAFETY: this is the function's type, and it copies the name.
    unsafe { MOCK.get::<extern "C" fn(*const c_char)>(b"mock_exhaust").unwrap()(name.as_ptr()) }
}

/// How many objects of a kind are alive.
pub fn alive(kind: &CStr) -> c_long {
    // SAFETY: this is the function's type.
    unsafe {
        MOCK.get::<extern "C" fn(*const c_char) -> c_long>(b"mock_alive").unwrap()(kind.as_ptr())
    }
}

/// How often any thread has asked whether work has finished.
pub fn queries() -> c_long {
    count("mock_queries")
}

/// The result of one of the stand-in's own functions that gives a number.
pub fn count(function: &str) -> c_long {
    // SAFETY: this is the type of each such function.
    unsafe { MOCK.get::<extern "C" fn() -> c_long>(function.as_bytes()).unwrap()() }
}

fn text(function: &[u8]) -> String {
    // SAFETY: each of these functions returns a C string.
    let text = unsafe {
        CStr::from_ptr(MOCK.get::<extern "C" fn() -> *const c_char>(function).unwrap()())
    };
    text.to_str().unwrap().trim().to_owned()
}

/// The function that was made to fail, or nothing if that call never came.
pub fn failed() -> String {
    text(b"mock_failed")
}

/// The calls since the last look, apart from queries.
pub fn calls() -> String {
    text(b"mock_log")
}

/// The kinds of the objects that are alive. No device may be open.
pub fn leaks() -> String {
    text(b"mock_leaks")
}
