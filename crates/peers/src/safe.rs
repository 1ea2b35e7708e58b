//! cudarc's safe API, as its users would write each row.

use std::hint::black_box;
use std::sync::Arc;

use anabranch_bench::{
    LARGE_BYTES, LAUNCHES, Sampler, TINY_LEN, TINY_SOURCE, check_tiny, noise, sampler,
};
use anyhow::{Result, ensure};
use cudarc::driver::{
    CudaContext, CudaFunction, CudaSlice, CudaStream, LaunchConfig, PushKernelArg, sys,
};

/// A stream, the tiny kernel and its operands.
pub struct Tiny {
    pub stream: Arc<CudaStream>,
    function: CudaFunction,
    pub values: [Vec<u32>; 2],
    pub a: CudaSlice<u32>,
    pub b: CudaSlice<u32>,
    pub c: CudaSlice<u32>,
}

fn new_stream(tracked: bool) -> Result<Arc<CudaStream>> {
    let context = CudaContext::new(0)?;
    if !tracked {
        // SAFETY: each array is used on one stream, or ordered by events.
        unsafe { context.disable_event_tracking() };
    }
    Ok(context.new_stream()?)
}

impl Tiny {
    pub fn new(tracked: bool) -> Result<Self> {
        let stream = new_stream(tracked)?;
        let function = stream
            .context()
            .load_module(cudarc::nvrtc::compile_ptx(TINY_SOURCE)?)?
            .load_function("tiny")?;
        let values: [Vec<u32>; 2] =
            [1, 2].map(|seed| bytemuck::pod_collect_to_vec(&noise(4 * TINY_LEN, seed)));
        let (a, b, c) = (
            stream.clone_htod(&values[0])?,
            stream.clone_htod(&values[1])?,
            stream.alloc_zeros(TINY_LEN)?,
        );
        stream.synchronize()?;
        Ok(Self { stream, function, values, a, b, c })
    }

    fn launch(&mut self) -> Result<()> {
        let grid = LaunchConfig {
            grid_dim: (1, 1, 1),
            block_dim: (TINY_LEN as u32, 1, 1),
            shared_mem_bytes: 0,
        };
        // SAFETY: each array has a value for each thread.
        unsafe {
            self.stream
                .launch_builder(&self.function)
                .arg(&self.a)
                .arg(&self.b)
                .arg(&mut self.c)
                .launch(grid)?
        };
        Ok(())
    }

    pub fn check(&self, result: &CudaSlice<u32>, times: usize) -> Result<()> {
        self.stream.context().synchronize()?;
        check_tiny(&self.values[0], &self.values[1], times, &self.stream.clone_dtoh(result)?)
    }
}

pub fn launch(tracked: bool) -> Result<Sampler> {
    let mut tiny = Tiny::new(tracked)?;
    tiny.launch()?;
    tiny.check(&tiny.c, 1)?;
    Ok(sampler(tiny, LAUNCHES, Tiny::launch, |tiny| Ok(tiny.stream.synchronize()?)))
}

/// On one stream and with tracking off, which is cudarc's fastest.
pub fn round_trip() -> Result<Sampler> {
    let mut state = (Tiny::new(false)?, vec![0; TINY_LEN]);
    let trip = |(tiny, result): &mut (Tiny, Vec<u32>)| {
        tiny.stream.memcpy_htod(&tiny.values[0], &mut tiny.a)?;
        tiny.launch()?;
        // A copy to pageable memory has finished when it returns.
        Ok(tiny.stream.memcpy_dtoh(&tiny.c, result)?)
    };
    trip(&mut state)?;
    check_tiny(&state.0.values[0], &state.0.values[1], 1, &state.1)?;
    Ok(sampler(state, 500, trip, |_| Ok(())))
}

pub fn alloc() -> Result<Sampler> {
    let stream = new_stream(false)?;
    let (mut pool, mut keep) = (std::ptr::null_mut(), u64::MAX);
    // SAFETY: the first call stores a handle, and the attribute is a `u64`.
    unsafe {
        sys::cuDeviceGetDefaultMemPool(&mut pool, stream.context().cu_device()).result()?;
        let threshold = sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
        sys::cuMemPoolSetAttribute(pool, threshold, (&raw mut keep).cast()).result()?;
    }
    let step = |stream: &mut Arc<CudaStream>| {
        // SAFETY: the memory is never read.
        Ok(black_box(unsafe { stream.alloc::<u8>(1 << 20) }).map(drop)?)
    };
    Ok(sampler(stream, 10_000, step, |stream| Ok(stream.synchronize()?)))
}

pub fn pinned_alloc() -> Result<Sampler> {
    let step = |context: &mut Arc<CudaContext>| {
        // SAFETY: the memory is never read.
        Ok(black_box(unsafe { context.alloc_pinned::<u8>(16 << 20) }).map(drop)?)
    };
    Ok(sampler(CudaContext::new(0)?, 3, step, |_| Ok(())))
}

pub fn large_copy(upload: bool) -> Result<Sampler> {
    let (stream, sent) = (new_stream(false)?, noise(LARGE_BYTES, 5));
    let array = stream.clone_htod(&sent)?;
    let host = stream.clone_dtoh(&array)?;
    ensure!(host == sent, "cudarc's bytes changed on their way to the device and back");
    let step = move |(stream, array, host): &mut (Arc<CudaStream>, CudaSlice<u8>, Vec<u8>)| {
        Ok(if upload { stream.memcpy_htod(host, array) } else { stream.memcpy_dtoh(array, host) }?)
    };
    Ok(sampler((stream, array, host), 1, step, |(stream, ..)| Ok(stream.synchronize()?)))
}
