//! Runs a case on the first GPU, through NVIDIA's driver alone.

use std::ffi::CString;
use std::ptr::null_mut;
use std::sync::Mutex;

use crate::Case;

pub struct Gpu {
    driver: libloading::Library,
    context: usize,
    /// A launch that fails spoils all later ones, so they take turns, and the first to fail is the culprit.
    turn: Mutex<()>,
}

/// Calls a function of the driver whose parameters are all integers or pointers of up to 64 bits.
macro_rules! call {
    ($gpu:expr, $about:expr, $name:literal, $($argument:expr),*) => {{
        // SAFETY: each call follows the driver's documentation, and its arguments have the types given there.
        let status: i32 = unsafe {
            let function = $gpu.driver.get::<unsafe extern "C" fn($(call!(@ $argument)),*) -> i32>($name.as_bytes()).unwrap();
            function($($argument),*)
        };
        assert_eq!(status, 0, "{}: {}", $about, $name);
    }};
    (@ $argument:expr) => { _ };
}

impl Gpu {
    pub fn open() -> Self {
        // SAFETY: the driver's initialisers are sound.
        let driver =
            unsafe { libloading::Library::new("libcuda.so.1") }.expect("this test needs a GPU");
        let mut gpu = Self { driver, context: 0, turn: Mutex::new(()) };
        call!(gpu, "opening", "cuInit", 0u32);
        call!(gpu, "opening", "cuDevicePrimaryCtxRetain", &raw mut gpu.context, 0i32);
        gpu
    }

    pub(crate) fn run(&self, case: &Case) -> Vec<u32> {
        let [text, kernel] =
            [&case.text, &case.kernel].map(|text| CString::new(&text[..]).unwrap());
        let (mut module, mut function, mut addresses) = (0usize, 0usize, [0u64; 4]);
        let (mut y, name, shared_bytes) =
            (vec![0u32; case.y_len], &case.name, case.shared_bytes as u32);
        call!(self, name, "cuCtxSetCurrent", self.context);
        call!(self, name, "cuModuleLoadData", &raw mut module, text.as_ptr());
        let _turn = self.turn.lock().unwrap();
        call!(self, name, "cuModuleGetFunction", &raw mut function, module, kernel.as_ptr());
        // The attribute is the most dynamic shared memory.
        call!(self, name, "cuFuncSetAttribute", function, 8i32, shared_bytes);
        for (address, words) in addresses.iter_mut().zip([&case.x, &y]) {
            call!(self, name, "cuMemAlloc_v2", &raw mut *address, 4 * words.len());
            call!(self, name, "cuMemcpyHtoD_v2", *address, words.as_ptr(), 4 * words.len());
        }
        let (parameters, stream) = (addresses.each_ref().map(std::ptr::from_ref), null_mut::<u8>());
        let (blocks, threads) = (case.blocks, case.threads);
        if case.is_cooperative {
            call!(
                self,
                name,
                "cuLaunchCooperativeKernel",
                function,
                blocks,
                1u32,
                1u32,
                threads,
                1u32,
                1u32,
                shared_bytes,
                stream,
                parameters.as_ptr()
            );
        } else {
            call!(
                self,
                name,
                "cuLaunchKernel",
                function,
                blocks,
                1u32,
                1u32,
                threads,
                1u32,
                1u32,
                shared_bytes,
                stream,
                parameters.as_ptr(),
                null_mut::<u8>()
            );
        }
        call!(self, name, "cuMemcpyDtoH_v2", y.as_mut_ptr(), addresses[1], 4 * y.len());
        y
    }
}
