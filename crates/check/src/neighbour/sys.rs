//! The neighbour's own declarations of the driver and cuBLAS. It shares no code with the runtime.

#![allow(non_snake_case, clippy::too_many_arguments)]

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::path::Path;
use std::ptr::null_mut;

use libloading::Library;

/// Any of the opaque pointers of the driver and the libraries.
pub type Handle = *mut c_void;
/// `CUdeviceptr`.
pub type Address = u64;
/// The error names the function and its status.
pub type Outcome<T = ()> = Result<T, String>;

pub const CU_STREAM_NON_BLOCKING: c_uint = 1;
pub const CU_STREAM_CAPTURE_MODE_GLOBAL: c_int = 0;
pub const CUBLAS_OP_N: c_int = 0;

macro_rules! table {
    ($table:ident { $(fn $name:ident($($argument:ident: $type:ty),*);)* }) => {
        #[derive(Clone, Copy)]
        pub struct $table {
            $($name: unsafe extern "system" fn($($type),*) -> c_int,)*
        }

        impl $table {
            /// The library is never unloaded, since it may have started threads.
            ///
            /// # Safety
            /// `file` is the library that these functions belong to.
            pub unsafe fn load(file: &Path) -> Outcome<Self> {
                let explain = |error: libloading::Error| error.to_string();
                // SAFETY: the caller's promise, and each symbol has its type from NVIDIA's header.
                unsafe {
                    let library = Box::leak(Box::new(Library::new(file).map_err(explain)?));
                    Ok(Self {
                        $($name: *library.get(stringify!($name).as_bytes()).map_err(explain)?,)*
                    })
                }
            }

            $(
                /// # Safety
                /// The rules of NVIDIA's function.
                pub unsafe fn $name(&self, $($argument: $type),*) -> Outcome {
                    // SAFETY: the caller's promise.
                    match unsafe { (self.$name)($($argument),*) } {
                        0 => Ok(()),
                        status => Err(format!("{} gave status {status}", stringify!($name))),
                    }
                }
            )*
        }
    };
}

table!(Driver {
    fn cuCtxSetCurrent(context: Handle);
    fn cuCtxGetDevice(device: *mut c_int);
    fn cuCtxSynchronize();
    fn cuDevicePrimaryCtxRetain(context: *mut Handle, device: c_int);
    fn cuMemAlloc_v2(address: *mut Address, bytes: usize);
    fn cuMemFree_v2(address: Address);
    fn cuMemsetD32Async(to: Address, value: c_uint, count: usize, stream: Handle);
    fn cuMemcpyDtoHAsync_v2(to: *mut c_void, from: Address, bytes: usize, stream: Handle);
    fn cuModuleLoadData(module: *mut Handle, image: *const c_void);
    fn cuModuleGetFunction(function: *mut Handle, module: Handle, name: *const c_char);
    fn cuModuleUnload(module: Handle);
    fn cuLaunchKernel(
        function: Handle, blocks_x: c_uint, blocks_y: c_uint, blocks_z: c_uint,
        threads_x: c_uint, threads_y: c_uint, threads_z: c_uint, shared_bytes: c_uint,
        stream: Handle, parameters: *mut *mut c_void, extra: *mut *mut c_void
    );
    fn cuStreamCreate(stream: *mut Handle, flags: c_uint);
    fn cuStreamDestroy_v2(stream: Handle);
    fn cuStreamSynchronize(stream: Handle);
    fn cuStreamBeginCapture_v2(stream: Handle, mode: c_int);
    fn cuStreamEndCapture(stream: Handle, graph: *mut Handle);
    fn cuGraphInstantiateWithFlags(executable: *mut Handle, graph: Handle, flags: u64);
    fn cuGraphLaunch(executable: Handle, stream: Handle);
    fn cuGraphExecDestroy(executable: Handle);
    fn cuGraphDestroy(graph: Handle);
});

table!(Cublas {
    fn cublasCreate_v2(handle: *mut Handle);
    fn cublasDestroy_v2(handle: Handle);
    fn cublasSetStream_v2(handle: Handle, stream: Handle);
    fn cublasSetWorkspace_v2(handle: Handle, workspace: Address, bytes: usize);
    fn cublasSgemm_v2(
        handle: Handle, transpose_a: c_int, transpose_b: c_int, m: c_int, n: c_int, k: c_int,
        alpha: *const f32, a: Address, a_leading: c_int, b: Address, b_leading: c_int,
        beta: *const f32, c: Address, c_leading: c_int
    );
});

table!(CublasLt {
    fn cublasLtCreate(handle: *mut Handle);
    fn cublasLtDestroy(handle: Handle);
});

/// The handle that `create` stores.
pub fn created(create: impl FnOnce(*mut Handle) -> Outcome) -> Outcome<Handle> {
    let mut handle = null_mut();
    create(&raw mut handle).map(|()| handle)
}
