//! Runs the kernels of the PTX machine's rows on PoCL. Debian has it as `pocl-opencl-icd` and `ocl-icd-libopencl1`.
//!
//! The library is loaded when it is needed. It and its few objects stay until the process ends.

use std::ffi::{CStr, CString, c_char, c_void};
use std::ptr::{from_ref, null, null_mut};

use anabranch_bench::Sampler;
use anabranch_bench::ptx_kernels::{LEN, SOURCE, THREADS, Work, input};
use anyhow::{Context, Result, bail, ensure};
use libloading::Library;

type Handle = *mut c_void;
/// An optional argument that is always left null.
type Unused = *const c_void;

const CL_PLATFORM_VERSION: u32 = 0x0901;
const CL_DEVICE_TYPE_CPU: u64 = 2;
const CL_MEM_COPY_HOST_PTR: u64 = 1 << 5;
const CL_TRUE: u32 = 1;

macro_rules! functions {
    ($($name:ident($($parameter:ty),*) -> $result:ty;)*) => {
        #[allow(non_snake_case)]
        struct Functions {
            $($name: unsafe extern "C" fn($($parameter),*) -> $result,)*
        }

        impl Functions {
            fn load() -> Result<&'static Self> {
                // SAFETY: OpenCL's loader has no harmful initialisers, it is never unloaded, and these are the
                // types of OpenCL 1.2.
                unsafe {
                    let library = Library::new("libOpenCL.so.1").context("OpenCL is not installed")?;
                    let library = Box::leak(Box::new(library));
                    Ok(Box::leak(Box::new(Self {
                        $($name: *library.get(stringify!($name).as_bytes())?,)*
                    })))
                }
            }
        }
    };
}

functions! {
    clGetPlatformIDs(u32, *mut Handle, *mut u32) -> i32;
    clGetPlatformInfo(Handle, u32, usize, *mut u8, Unused) -> i32;
    clGetDeviceIDs(Handle, u64, u32, *mut Handle, Unused) -> i32;
    clCreateContext(Unused, u32, *const Handle, Unused, Unused, *mut i32) -> Handle;
    clCreateCommandQueue(Handle, Handle, u64, *mut i32) -> Handle;
    clCreateProgramWithSource(Handle, u32, *const *const c_char, *const usize, *mut i32) -> Handle;
    clBuildProgram(Handle, u32, *const Handle, Unused, Unused, Unused) -> i32;
    clCreateKernel(Handle, *const c_char, *mut i32) -> Handle;
    clCreateBuffer(Handle, u64, usize, *const f32, *mut i32) -> Handle;
    clSetKernelArg(Handle, u32, usize, *const c_void) -> i32;
    clEnqueueNDRangeKernel(Handle, Handle, u32, Unused, *const usize, *const usize, u32, Unused, Unused) -> i32;
    clEnqueueReadBuffer(Handle, Handle, u32, usize, usize, *mut f32, u32, Unused, Unused) -> i32;
    clFinish(Handle) -> i32;
}

/// Calls a function that returns its status.
macro_rules! call {
    ($cl:ident.$name:ident($($argument:expr),*)) => {{
        let status = ($cl.$name)($($argument),*);
        ensure!(status == 0, "{} failed with status {status}", stringify!($name));
    }};
}

/// Calls a function that returns an object, and stores its status through a last parameter.
macro_rules! create {
    ($cl:ident.$name:ident($($argument:expr),*)) => {{
        let mut status = 0;
        let object = ($cl.$name)($($argument,)* &mut status);
        ensure!(status == 0, "{} failed with status {status}", stringify!($name));
        object
    }};
}

/// PoCL's CPU device, with the kernels compiled.
pub struct Pocl {
    /// As the platform gives it.
    pub version: String,
    cl: &'static Functions,
    context: Handle,
    queue: Handle,
    program: Handle,
}

impl Pocl {
    pub fn open() -> Result<Self> {
        let cl = Functions::load()?;
        let ((platform, version), mut device) = (find_platform(cl)?, null_mut());
        // SAFETY: each object comes from an earlier call, and each list has the one element that is stated.
        unsafe {
            call!(cl.clGetDeviceIDs(platform, CL_DEVICE_TYPE_CPU, 1, &mut device, null()));
            let context = create!(cl.clCreateContext(null(), 1, &device, null(), null()));
            let queue = create!(cl.clCreateCommandQueue(context, device, 0));
            let (text, len) = (SOURCE.as_ptr().cast(), SOURCE.len());
            let program = create!(cl.clCreateProgramWithSource(context, 1, &text, &len));
            call!(cl.clBuildProgram(program, 1, &device, null(), null(), null()));
            Ok(Self { version, cl, context, queue, program })
        }
    }

    pub fn sampler(&self, work: Work) -> Result<Sampler> {
        let &Self { cl, context, queue, program, .. } = self;
        let (name, size) = (CString::new(work.name())?, work.size());
        let (x, mut result) = (input(), vec![f32::NAN; work.result_len()]);
        // SAFETY: each buffer is copied from as many bytes, and the arguments are of the kernel's types.
        let (kernel, y) = unsafe {
            let kernel = create!(cl.clCreateKernel(program, name.as_ptr()));
            let buffer = |values: &[f32]| {
                let (bytes, start) = (size_of_val(values), values.as_ptr());
                Ok(create!(cl.clCreateBuffer(context, CL_MEM_COPY_HOST_PTR, bytes, start)))
            };
            let (x, y) = (buffer(&x)?, buffer(&result)?);
            call!(cl.clSetKernelArg(kernel, 0, size_of_val(&x), from_ref(&x).cast()));
            call!(cl.clSetKernelArg(kernel, 1, size_of_val(&y), from_ref(&y).cast()));
            call!(cl.clSetKernelArg(kernel, 2, size_of_val(&size), from_ref(&size).cast()));
            (kernel, y)
        };
        // SAFETY: with a thread for each element of the input, the kernel stays within its buffers.
        let launch = move |_: &mut ()| unsafe {
            let none = null();
            call!(cl.clEnqueueNDRangeKernel(queue, kernel, 1, none, &LEN, &THREADS, 0, none, none));
            call!(cl.clFinish(queue));
            Ok(())
        };
        // SAFETY: the vector is as long as the buffer, and the call blocks until it has been written.
        let fetch = move |_: &()| unsafe {
            let (bytes, to) = (size_of_val(&result[..]), result.as_mut_ptr());
            call!(cl.clEnqueueReadBuffer(queue, y, CL_TRUE, 0, bytes, to, 0, null(), null()));
            Ok(result)
        };
        Ok(work.sampler((), launch, fetch))
    }
}

/// PoCL's platform and its version.
fn find_platform(cl: &Functions) -> Result<(Handle, String)> {
    let (mut platforms, mut count) = ([null_mut(); 16], 0);
    // SAFETY: the list has room for so many.
    unsafe {
        call!(cl.clGetPlatformIDs(platforms.len() as u32, platforms.as_mut_ptr(), &mut count))
    };
    for platform in platforms.into_iter().take(count as usize) {
        let mut text = [0; 1024];
        let (room, to) = (text.len(), text.as_mut_ptr());
        // SAFETY: the text has so much room.
        unsafe { call!(cl.clGetPlatformInfo(platform, CL_PLATFORM_VERSION, room, to, null())) };
        let version = CStr::from_bytes_until_nul(&text)?.to_string_lossy();
        if version.to_lowercase().contains("pocl") {
            return Ok((platform, version.into()));
        }
    }
    bail!("none of OpenCL's {count} platforms is PoCL")
}
