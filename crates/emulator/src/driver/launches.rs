//! Launching kernels, and asking about them. A `CUkernel` or a kernel of the runtime's serves as a `CUfunction`.

use std::ffi::c_char;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::contexts::device_of;
use super::{code, green};
use crate::core::devices::{self, CAPABILITY, PROCESSORS, numbered};
use crate::core::error::{require, valid};
use crate::core::kernel::{Launch, Shape, occupancy};
use crate::core::modules::Function;
use crate::core::streams::{self, Wait};
use crate::core::work::Work;
use crate::core::{Error, Handle, Result, lock};
use crate::runtime::abi::{In, Out, Stream};
use crate::runtime::launches::{self as runtime, LaunchAttribute, read_attributes, set_attribute};
use crate::runtime::registry;

/// The size of a launch, as the driver's structures have it.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Size {
    pub blocks: [u32; 3],
    pub threads: [u32; 3],
    pub shared_bytes: u32,
}

/// `CUlaunchConfig`.
#[repr(C)]
#[derive(Clone, Copy)]
struct Configuration {
    size: Size,
    stream: Stream,
    attributes: In<LaunchAttribute>,
    count: u32,
}

/// The two ways to give arguments: the address of each, or a list that names one buffer with all.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Arguments {
    pub each: runtime::Arguments,
    pub extra: In<usize>,
}

/// Gives the dynamic shared memory for a size of block.
type SharedBytes = Option<unsafe extern "C" fn(i32) -> usize>;

impl Arguments {
    fn copy(self, function: &Function) -> Result<Vec<Vec<u8>>> {
        let places = function.kernel.parameter_ranges().into_iter();
        if self.extra.is_null() {
            return places
                .enumerate()
                .map(|(n, place)| self.each.at(n)?.all(place.len()))
                .collect();
        }
        valid(self.each.is_null())?;
        let (mut buffer, mut bytes) = (Out::NULL.input(), 0);
        for n in (0..).step_by(2) {
            match self.extra.at(n)? {
                0 => break,
                1 => buffer = self.extra.cast::<In<u8>>().at(n + 1)?,
                2 => bytes = self.extra.cast::<In<usize>>().at(n + 1)?.get()?,
                _ => return Err(Error::InvalidValue),
            }
        }
        let read = |place: std::ops::Range<usize>| {
            require(place.end <= bytes, Error::LaunchOutOfResources)?;
            place.map(|at| buffer.at(at)).collect()
        };
        places.map(read).collect()
    }
}

/// A kernel on the device of its module, or else on the calling thread's.
pub fn function(handle: Handle) -> Result<Arc<Function>> {
    let home = code::entry(handle).and_then(|entry| entry.home);
    registry::function(handle, home.map_or_else(devices::current, |home| home.device))
}

/// Copies the arguments, and checks a launch in a context.
pub fn prepare(
    handle: Handle,
    context: Handle,
    size: Size,
    arguments: Arguments,
    is_cooperative: bool,
) -> Result<Work> {
    let (Size { blocks, threads, shared_bytes }, owner) = (size, lock()?.owner(context));
    let home = code::entry(handle).and_then(|entry| entry.home);
    require(home.is_none_or(|home| home.context == owner), Error::InvalidResourceHandle)?;
    let function = registry::function(handle, device_of(context)?)?;
    let shape = Shape { blocks, threads, shared_bytes: shared_bytes as usize, is_cooperative };
    let launch = Launch::new(function.clone(), handle, shape, arguments.copy(&function)?)?;
    if is_cooperative {
        let count = |sizes: [u32; 3]| sizes.iter().map(|&size| size as usize).product::<usize>();
        let each = occupancy(&function, count(threads), shape.shared_bytes);
        require(
            count(blocks) <= each * green::processors(context)?,
            Error::CooperativeLaunchTooLarge,
        )?;
    }
    Ok(Work::Kernel(Arc::new(launch)))
}

fn launch(
    handle: Handle,
    size: Size,
    stream: Stream,
    arguments: Arguments,
    is_cooperative: bool,
) -> Result {
    let context = lock()?.stream(stream.get())?.context;
    streams::submit(
        stream.get(),
        prepare(handle, context, size, arguments, is_cooperative)?,
        Wait::No,
    )
}

/// The value of a `CUfunction_attribute`.
fn attribute(function: &Function, id: u32) -> Result<i32> {
    Ok(match id {
        0 => function.kernel.most_threads() as i32,
        1 => function.kernel.static_shared_bytes() as i32,
        2 => function.constant_bytes as i32,
        // No registers are allocated. This many never limit the occupancy.
        4 => 32,
        5 | 6 => (10 * CAPABILITY.0 + CAPABILITY.1) as i32,
        8 => function.most_dynamic_shared.load(Relaxed) as i32,
        9 => function.carveout.load(Relaxed),
        // Its local memory, its use of the first-level cache, and its clusters.
        3 | 7 | 10..=15 => 0,
        _ => return Err(Error::InvalidValue),
    })
}

share! {
    cuOccupancyMaxActiveBlocksPerMultiprocessor(out: Out<i32>, handle: Handle, threads: i32, shared_bytes: usize)
        = runtime::cudaOccupancyMaxActiveBlocksPerMultiprocessor;
    cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags
        (out: Out<i32>, handle: Handle, threads: i32, shared_bytes: usize, flags: u32)
        = runtime::cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags;
    cuOccupancyAvailableDynamicSMemPerBlock(out: Out<usize>, handle: Handle, blocks: i32, threads: i32)
        = runtime::cudaOccupancyAvailableDynamicSMemPerBlock;
}

export!(
    #[also(cuLaunchKernel_ptsz)]
    fn cuLaunchKernel(
        handle: Handle,
        x: u32,
        y: u32,
        z: u32,
        i: u32,
        j: u32,
        k: u32,
        shared_bytes: u32,
        stream: Stream,
        each: runtime::Arguments,
        extra: In<usize>,
    ) -> Result {
        let size = Size { blocks: [x, y, z], threads: [i, j, k], shared_bytes };
        launch(handle, size, stream, Arguments { each, extra }, false)
    }

    #[also(cuLaunchCooperativeKernel_ptsz)]
    fn cuLaunchCooperativeKernel(
        handle: Handle,
        x: u32,
        y: u32,
        z: u32,
        i: u32,
        j: u32,
        k: u32,
        shared_bytes: u32,
        stream: Stream,
        each: runtime::Arguments,
    ) -> Result {
        let size = Size { blocks: [x, y, z], threads: [i, j, k], shared_bytes };
        launch(handle, size, stream, Arguments { each, extra: Out::NULL.input() }, true)
    }

    #[also(cuLaunchKernelEx_ptsz)]
    fn cuLaunchKernelEx(
        configuration: In<Configuration>,
        handle: Handle,
        each: runtime::Arguments,
        extra: In<usize>,
    ) -> Result {
        let Configuration { size, stream, attributes, count } = configuration.get()?;
        let (is_cooperative, events) = read_attributes(attributes, count)?;
        launch(handle, size, stream, Arguments { each, extra }, is_cooperative)?;
        events.into_iter().try_for_each(|event| lock()?.record(event, stream.get(), false))
    }

    fn cuFuncGetAttribute(out: Out<i32>, id: u32, handle: Handle) -> Result {
        out.set(attribute(&*function(handle)?, id)?)
    }

    fn cuKernelGetAttribute(out: Out<i32>, id: u32, handle: Handle, device: i32) -> Result {
        out.set(attribute(&*registry::function(handle, numbered(device)?)?, id)?)
    }

    fn cuFuncSetAttribute(handle: Handle, id: u32, value: i32) -> Result {
        set_attribute(&*function(handle)?, id, value)
    }

    fn cuKernelSetAttribute(id: u32, value: i32, handle: Handle, device: i32) -> Result {
        runtime::cudaKernelSetAttributeForDevice(handle, id, value, device)
    }

    fn cuFuncSetCacheConfig(handle: Handle, config: u32) -> Result {
        function(handle).and(valid(config <= 3))
    }

    fn cuKernelSetCacheConfig(handle: Handle, config: u32, device: i32) -> Result {
        registry::function(handle, numbered(device)?).and(valid(config <= 3))
    }

    fn cuFuncSetSharedMemConfig(handle: Handle, config: u32) -> Result {
        function(handle).and(valid(config <= 2))
    }

    #[also(cuKernelGetName)]
    fn cuFuncGetName(out: Out<*const c_char>, handle: Handle) -> Result {
        out.set(function(handle)?.symbol.as_ptr())
    }

    #[also(cuKernelGetParamInfo)]
    fn cuFuncGetParamInfo(
        handle: Handle,
        index: usize,
        offset: Out<usize>,
        bytes: Out<usize>,
    ) -> Result {
        let place = function(handle)?.kernel.parameter_ranges().into_iter().nth(index);
        let place = place.ok_or(Error::InvalidValue)?;
        bytes.offer(place.len());
        offset.set(place.start)
    }

    fn cuFuncLoad(handle: Handle) -> Result {
        function(handle).map(drop)
    }

    // Asking loads it.
    fn cuFuncIsLoaded(out: Out<u32>, handle: Handle) -> Result {
        function(handle).and_then(|_| out.set(1))
    }

    // The flags of the second are a hint about the cache.
    #[also(cuOccupancyMaxPotentialBlockSizeWithFlags)]
    fn cuOccupancyMaxPotentialBlockSize(
        blocks: Out<i32>,
        threads: Out<i32>,
        handle: Handle,
        shared_bytes_for: SharedBytes,
        shared_bytes: usize,
        limit: i32,
    ) -> Result {
        let function = function(handle)?;
        valid(limit >= 0)?;
        let most = function.kernel.most_threads().min(if limit == 0 {
            usize::MAX
        } else {
            limit as usize
        });
        let fit = |size: usize| {
            // SAFETY: the program gave the function to be called with any size of block.
            let bytes = shared_bytes_for.map_or(shared_bytes, |ask| unsafe { ask(size as i32) });
            (size, occupancy(&function, size, bytes))
        };
        // Of the sizes that keep equally many threads resident, the largest is taken.
        let sizes = (32..most).step_by(32).chain([most]).map(fit).filter(|fit| fit.1 > 0);
        let (size, resident) =
            sizes.max_by_key(|(size, resident)| size * resident).unwrap_or((0, 0));
        blocks.set((resident * PROCESSORS) as i32).and(threads.set(size as i32))
    }
);
