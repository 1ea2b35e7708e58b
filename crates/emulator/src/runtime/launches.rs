//! Launching kernels, and asking about them.

use std::cell::RefCell;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::abi::{Dim3, In, Out, Stream};
use super::registry;
use crate::core::devices::{CAPABILITY, MOST_SHARED, numbered};
use crate::core::error::{require, valid};
use crate::core::kernel::{Launch, Shape, occupancy};
use crate::core::modules::Function;
use crate::core::streams::{self, Wait};
use crate::core::work::Work;
use crate::core::{Error, Handle, Result, lock};

/// The address of each argument.
pub type Arguments = In<In<u8>>;

/// What stands between `<<<` and `>>>`, which is also the start of `cudaLaunchConfig_t`.
#[repr(C)]
#[derive(Clone, Copy)]
struct Configuration {
    blocks: Dim3,
    threads: Dim3,
    shared_bytes: usize,
    stream: Stream,
}

/// `cudaLaunchConfig_t`.
#[repr(C)]
#[derive(Clone, Copy)]
struct Extended {
    configuration: Configuration,
    attributes: In<LaunchAttribute>,
    count: u32,
}

/// `cudaLaunchAttribute`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct LaunchAttribute {
    id: u32,
    value: [u64; 8],
}

/// The members that `cudaFuncAttributes` has in every release.
#[repr(C)]
#[derive(Clone, Copy)]
struct FunctionAttributes {
    /// The bytes of shared, constant and local memory.
    bytes: [usize; 3],
    most_threads: i32,
    registers: i32,
    /// Of the PTX and of the binary.
    versions: [i32; 2],
    caches_in_first_level: i32,
    most_dynamic_shared: i32,
    carveout: i32,
    clusters: [i32; 6],
}

thread_local! {
    /// A stack, since a launch's arguments may launch too. It has no destructor, so that other destructors can launch.
    static PUSHED: RefCell<std::mem::ManuallyDrop<Vec<Configuration>>> =
        const { RefCell::new(std::mem::ManuallyDrop::new(Vec::new())) };
}

/// Copies the arguments, and checks the launch.
pub fn prepare(kernel: usize, device: usize, shape: Shape, arguments: Arguments) -> Result<Work> {
    let function = registry::function(kernel, device)?;
    let sizes = function.kernel.parameter_sizes().into_iter().enumerate();
    let arguments = sizes.map(|(n, bytes)| arguments.at(n)?.all(bytes)).collect::<Result<_>>()?;
    Ok(Work::Kernel(Arc::new(Launch::new(function, kernel, shape, arguments)?)))
}

impl Configuration {
    fn launch(self, kernel: usize, arguments: Arguments, is_cooperative: bool) -> Result {
        let Self { blocks: Dim3(blocks), threads: Dim3(threads), shared_bytes, stream } = self;
        let device = lock()?.stream(stream.get())?.device;
        let shape = Shape { blocks, threads, shared_bytes, is_cooperative };
        require(device == crate::core::devices::current(), Error::InvalidResourceHandle)?;
        match prepare(kernel, device, shape, arguments) {
            // Version 13 passes on the driver's error for a grid or block that is out of range.
            Err(Error::InvalidConfiguration) if !registry::IS_VERSION_12.load(Relaxed) => {
                Err(Error::InvalidValue)
            }
            work => streams::submit(stream.get(), work?, Wait::No),
        }
    }
}

/// Whether a launch with these attributes is cooperative, and the events that it records.
pub fn read_attributes(all: In<LaunchAttribute>, count: u32) -> Result<(bool, Vec<Handle>)> {
    let (mut is_cooperative, mut events) = (false, Vec::new());
    for LaunchAttribute { id, value } in all.all(count as usize)? {
        let ints: [u32; 16] = bytemuck::cast(value);
        match id {
            2 => is_cooperative = ints[0] != 0,
            // This compute capability has no clusters.
            4 => require(ints[..3].iter().all(|&size| size <= 1), Error::InvalidClusterSize)?,
            // These events may be reached before the kernel ends, and need not be.
            7 | 12 => events.push(value[0] as Handle),
            13 => require(ints[0] == 0, Error::NotSupported)?,
            // The others are hints, or allow an overlap that is never promised.
            _ => valid(id <= 16)?,
        }
    }
    Ok((is_cooperative, events))
}

fn function(kernel: usize) -> Result<Arc<Function>> {
    let device = lock()?.usable_device()?;
    registry::function(kernel, device)
}

pub fn set_attribute(function: &Function, id: u32, value: i32) -> Result {
    match id {
        8 => {
            let bytes = usize::try_from(value).or(Err(Error::InvalidValue))?;
            valid(bytes + function.kernel.static_shared_bytes() <= MOST_SHARED)?;
            function.most_dynamic_shared.store(bytes, Relaxed);
            Ok(())
        }
        9 => valid((-1..=100).contains(&value)).map(|()| function.carveout.store(value, Relaxed)),
        _ => Err(Error::InvalidValue),
    }
}

fn resident_blocks(out: Out<i32>, kernel: usize, threads: i32, shared_bytes: usize) -> Result {
    let function = function(kernel)?;
    valid(threads > 0)?;
    out.set(occupancy(&function, threads as usize, shared_bytes) as i32)
}

export!(
    fn __cudaPushCallConfiguration(
        blocks: Dim3,
        threads: Dim3,
        shared_bytes: usize,
        stream: Stream,
    ) -> Result {
        let new = Configuration { blocks, threads, shared_bytes, stream };
        PUSHED.with_borrow_mut(|pushed| pushed.push(new));
        Ok(())
    }

    fn __cudaPopCallConfiguration(
        blocks: Out<Dim3>,
        threads: Out<Dim3>,
        shared_bytes: Out<usize>,
        stream: Out<Stream>,
    ) -> Result {
        let last = PUSHED.with_borrow_mut(|pushed| {
            let last = pushed.pop();
            pushed.shrink_to_fit();
            last.ok_or(Error::MissingConfiguration)
        })?;
        blocks.set(last.blocks).and(threads.set(last.threads))?;
        shared_bytes.set(last.shared_bytes).and(stream.set(last.stream))
    }

    #[also(cudaLaunchKernel_ptsz, __cudaLaunchKernel, __cudaLaunchKernel_ptsz)]
    fn cudaLaunchKernel(
        kernel: usize,
        blocks: Dim3,
        threads: Dim3,
        arguments: Arguments,
        shared_bytes: usize,
        stream: Stream,
    ) -> Result {
        Configuration { blocks, threads, shared_bytes, stream }.launch(kernel, arguments, false)
    }

    #[also(cudaLaunchCooperativeKernel_ptsz)]
    fn cudaLaunchCooperativeKernel(
        kernel: usize,
        blocks: Dim3,
        threads: Dim3,
        arguments: Arguments,
        shared_bytes: usize,
        stream: Stream,
    ) -> Result {
        Configuration { blocks, threads, shared_bytes, stream }.launch(kernel, arguments, true)
    }

    #[also(cudaLaunchKernelExC_ptsz)]
    fn cudaLaunchKernelExC(extended: In<Extended>, kernel: usize, arguments: Arguments) -> Result {
        let Extended { configuration, attributes, count } = extended.get()?;
        let (is_cooperative, events) = read_attributes(attributes, count)?;
        configuration.launch(kernel, arguments, is_cooperative)?;
        events
            .into_iter()
            .try_for_each(|event| lock()?.record(event, configuration.stream.get(), false))
    }

    fn cudaFuncGetAttributes(out: Out<FunctionAttributes>, kernel: usize) -> Result {
        let function = function(kernel)?;
        out.set(FunctionAttributes {
            bytes: [function.kernel.static_shared_bytes(), function.constant_bytes, 0],
            most_threads: function.kernel.most_threads() as i32,
            // No registers are allocated. This many never limit the occupancy.
            registers: 32,
            versions: [(10 * CAPABILITY.0 + CAPABILITY.1) as i32; 2],
            caches_in_first_level: 0,
            most_dynamic_shared: function.most_dynamic_shared.load(Relaxed) as i32,
            carveout: function.carveout.load(Relaxed),
            clusters: [0; 6],
        })
    }

    fn cudaFuncSetAttribute(kernel: usize, id: u32, value: i32) -> Result {
        set_attribute(&*function(kernel)?, id, value)
    }

    fn cudaKernelSetAttributeForDevice(kernel: usize, id: u32, value: i32, device: i32) -> Result {
        set_attribute(&*registry::function(kernel, numbered(device)?)?, id, value)
    }

    fn cudaFuncSetCacheConfig(kernel: usize, config: u32) -> Result {
        function(kernel).and(valid(config <= 3))
    }

    fn cudaFuncSetSharedMemConfig(kernel: usize, config: u32) -> Result {
        function(kernel).and(valid(config <= 2))
    }

    fn cudaFuncGetName(out: Out<*const std::ffi::c_char>, kernel: usize) -> Result {
        out.set(function(kernel)?.symbol.as_ptr())
    }

    fn cudaOccupancyMaxActiveBlocksPerMultiprocessor(
        out: Out<i32>,
        kernel: usize,
        threads: i32,
        shared_bytes: usize,
    ) -> Result {
        resident_blocks(out, kernel, threads, shared_bytes)
    }

    fn cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(
        out: Out<i32>,
        kernel: usize,
        threads: i32,
        shared_bytes: usize,
        flags: u32,
    ) -> Result {
        valid(flags <= 1)?;
        resident_blocks(out, kernel, threads, shared_bytes)
    }

    fn cudaOccupancyAvailableDynamicSMemPerBlock(
        out: Out<usize>,
        kernel: usize,
        blocks: i32,
        threads: i32,
    ) -> Result {
        let function = function(kernel)?;
        let fits =
            |bytes: &usize| occupancy(&function, threads as usize, *bytes) >= blocks as usize;
        valid(blocks > 0 && threads > 0)?;
        out.set(
            (0..=function.most_dynamic_shared.load(Relaxed))
                .rfind(fits)
                .ok_or(Error::InvalidValue)?,
        )
    }
);
