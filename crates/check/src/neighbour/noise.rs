//! What the neighbour does with the driver and cuBLAS.
//!
//! One thread does all of it, so the neighbour never waits for the device during a capture of its own,
//! which CUDA forbids. It holds no lock that the checks need, so they can always open a gate for which
//! it waits.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;
use std::time::Duration;

use fastrand::Rng;

use super::sys::*;

const PTX: &str = concat!(include_str!("increase.ptx"), "\0");
/// The rows and columns of each matrix, and the threads of the kernel.
const SIDE: usize = 64;
const MATRIX: usize = SIDE * SIDE;
/// What cuBLAS asks for on the largest GPUs. With a workspace of its own it allocates nothing in a capture.
const WORKSPACE: usize = 32 << 20;

#[derive(Clone, Copy)]
pub struct Libraries {
    pub driver: Driver,
    pub cublas: Option<(Cublas, CublasLt)>,
}

/// The neighbour's objects. They stay on the thread that made them, whose context is current.
pub struct Noise {
    libraries: Libraries,
    stream: Handle,
    module: Handle,
    kernel: Handle,
    /// A handle on the stream, or null without cuBLAS.
    handle: Handle,
    /// The one allocation: the workspace, and then the three arrays below.
    memory: Address,
    ones: Address,
    sums: Address,
    words: Address,
}

/// One call in a capture. Each adds its number to all of `words`, or `SIDE` times that to all of `sums`.
#[derive(Clone, Copy)]
enum Work {
    Kernel(u32),
    Product(u32),
}

impl Noise {
    /// Makes `context` current on this thread for good. What was made before an error is leaked.
    ///
    /// # Safety
    /// `context` is a GPU's primary context, which someone has retained until this returns.
    pub unsafe fn new(libraries: Libraries, context: Handle) -> Outcome<Self> {
        let (driver, mut device, mut memory) = (libraries.driver, 0, 0);
        // SAFETY: the caller's promise. The calls store one value each, the texts end with a zero, and
        // the allocation has room for the workspace and three matrices.
        unsafe {
            driver.cuCtxSetCurrent(context)?;
            driver.cuCtxGetDevice(&mut device)?;
            // It is never released, since the last release would reset the context.
            created(|context| driver.cuDevicePrimaryCtxRetain(context, device))?;
            let stream = created(|stream| driver.cuStreamCreate(stream, CU_STREAM_NON_BLOCKING))?;
            let module = created(|module| driver.cuModuleLoadData(module, PTX.as_ptr().cast()))?;
            let name = c"increase".as_ptr();
            let kernel = created(|kernel| driver.cuModuleGetFunction(kernel, module, name))?;
            driver.cuMemAlloc_v2(&mut memory, WORKSPACE + 3 * 4 * MATRIX)?;
            let [ones, sums, words] =
                [0, 1, 2].map(|index| memory + (WORKSPACE + index * 4 * MATRIX) as Address);
            driver.cuMemsetD32Async(ones, 1f32.to_bits(), MATRIX, stream)?;
            let mut handle = null_mut();
            if let Some((cublas, _)) = libraries.cublas {
                cublas.cublasCreate_v2(&mut handle)?;
                // In this order, because setting the stream resets the workspace.
                cublas.cublasSetStream_v2(handle, stream)?;
                cublas.cublasSetWorkspace_v2(handle, memory, WORKSPACE)?;
            }
            let noise =
                Self { libraries, stream, module, kernel, handle, memory, ones, sums, words };
            // The first calls load their kernels, which is better not done in a capture.
            let work = [Work::Kernel(1), noise.product_if_possible(2)];
            noise.clear()?;
            work.iter().try_for_each(|&work| noise.enqueue(work))?;
            noise.verify(&work, 1).map(|()| noise)
        }
    }

    pub fn synchronize(&self) -> Outcome {
        // SAFETY: the context is current, and this thread is not capturing.
        unsafe { self.libraries.driver.cuCtxSynchronize() }
    }

    /// Creates and destroys a handle of cuBLAS or cuBLASLt. `None` if they are not installed.
    pub fn cycle_a_handle(&self, rng: &mut Rng) -> Option<Outcome> {
        let (cublas, lt) = self.libraries.cublas?;
        // SAFETY: the context is current, and each handle is destroyed once, by its own library.
        Some(unsafe {
            match rng.bool() {
                true => created(|handle| cublas.cublasCreate_v2(handle))
                    .and_then(|handle| cublas.cublasDestroy_v2(handle)),
                false => created(|handle| lt.cublasLtCreate(handle))
                    .and_then(|handle| lt.cublasLtDestroy(handle)),
            }
        })
    }

    /// Captures a few calls in global mode, with pauses between them. Then it replays them and checks the result.
    pub fn capture(&self, rng: &mut Rng) -> Outcome {
        let work = Vec::from_iter((0..rng.usize(1..=4)).map(|_| match rng.bool() {
            true => Work::Kernel(rng.u32(1..100)),
            false => self.product_if_possible(rng.u32(2..100)),
        }));
        let (driver, stream, replays) = (&self.libraries.driver, self.stream, rng.u32(1..=3));
        self.clear()?;
        // SAFETY: the stream is this thread's, and a capture that has begun is always ended. The graph and
        // its executable are destroyed once, and the driver keeps the latter while it runs.
        unsafe {
            driver.cuStreamBeginCapture_v2(stream, CU_STREAM_CAPTURE_MODE_GLOBAL)?;
            let recorded = work.iter().try_for_each(|&work| {
                pause(rng, 4000);
                self.enqueue(work)
            });
            let graph = created(|graph| driver.cuStreamEndCapture(stream, graph))?;
            let replayed = recorded.and_then(|()| {
                let executable = created(|new| driver.cuGraphInstantiateWithFlags(new, graph, 0))?;
                let launched =
                    (0..replays).try_for_each(|_| driver.cuGraphLaunch(executable, stream));
                let verified = launched.and_then(|()| self.verify(&work, replays));
                verified.and(driver.cuGraphExecDestroy(executable))
            });
            replayed.and(driver.cuGraphDestroy(graph))
        }
    }

    pub fn close(self) -> Outcome {
        let Libraries { driver, cublas } = self.libraries;
        // SAFETY: the objects are this thread's, and each is destroyed once, after their work has finished.
        unsafe {
            driver.cuStreamSynchronize(self.stream)?;
            cublas.map_or(Ok(()), |(cublas, _)| cublas.cublasDestroy_v2(self.handle))?;
            driver.cuStreamDestroy_v2(self.stream)?;
            driver.cuModuleUnload(self.module)?;
            driver.cuMemFree_v2(self.memory)
        }
    }

    fn product_if_possible(&self, number: u32) -> Work {
        if self.libraries.cublas.is_some() { Work::Product(number) } else { Work::Kernel(number) }
    }

    /// Sets the sums and the words to zero.
    fn clear(&self) -> Outcome {
        // SAFETY: the words follow the sums, and each has the room of a matrix.
        unsafe { self.libraries.driver.cuMemsetD32Async(self.sums, 0, 2 * MATRIX, self.stream) }
    }

    fn enqueue(&self, work: Work) -> Outcome {
        let Self { stream, kernel, handle, ones, sums, mut words, .. } = *self;
        match (work, self.libraries.cublas) {
            (Work::Product(number), Some((cublas, _))) => {
                let (n, op, alpha) = (SIDE as c_int, CUBLAS_OP_N, number as f32);
                // SAFETY: the matrices have these sizes, and a handle reads its factors from the host by default.
                unsafe {
                    cublas.cublasSgemm_v2(
                        handle, op, op, n, n, n, &alpha, ones, n, ones, n, &1.0, sums, n,
                    )
                }
            }
            (Work::Kernel(mut number) | Work::Product(mut number), _) => {
                let mut values: [*mut c_void; 2] =
                    [(&raw mut words).cast(), (&raw mut number).cast()];
                let (driver, threads, values) =
                    (&self.libraries.driver, SIDE as u32, values.as_mut_ptr());
                // SAFETY: these are the kernel's two parameters, and there is a word for each thread.
                unsafe {
                    driver.cuLaunchKernel(
                        kernel,
                        1,
                        1,
                        1,
                        threads,
                        1,
                        1,
                        0,
                        stream,
                        values,
                        null_mut(),
                    )
                }
            }
        }
    }

    /// Checks that `work` has run so many `times` since the last [`clear`](Self::clear).
    fn verify(&self, work: &[Work], times: u32) -> Outcome {
        let (driver, mut found) = (&self.libraries.driver, vec![0u32; MATRIX + SIDE]);
        // SAFETY: the words follow the sums. A copy to pageable memory has finished when it returns.
        unsafe {
            let (to, bytes) = (found.as_mut_ptr().cast(), size_of_val(&found[..]));
            driver.cuMemcpyDtoHAsync_v2(to, self.sums, bytes, self.stream)?;
            driver.cuStreamSynchronize(self.stream)?;
        }
        let (mut word, mut sum) = (0, 0);
        for &work in work {
            match work {
                Work::Kernel(number) => word += times * number,
                Work::Product(number) => sum += times * number * SIDE as u32,
            }
        }
        let (sums, words) = found.split_at(MATRIX);
        if sums.iter().any(|&bits| f32::from_bits(bits) != sum as f32) {
            return Err("its products gave a wrong result".into());
        }
        if words.iter().any(|&found| found != word) {
            return Err("its kernels gave a wrong result".into());
        }
        Ok(())
    }
}

/// Sleeps for up to so many microseconds. Each order of magnitude is as likely.
pub fn pause(rng: &mut Rng, most_micros: u32) {
    std::thread::sleep(Duration::from_micros(f64::from(most_micros).powf(rng.f64()) as u64));
}
