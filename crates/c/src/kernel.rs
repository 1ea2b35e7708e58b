//! Loading and launching the caller's kernels.

use std::ffi::{c_char, c_void};
use std::mem::MaybeUninit;

use anabranch::{Dynamic, DynamicArguments, Grid, Kernel};

use crate::argument::{Checked, anabranch_argument, checked};
use crate::device::{anabranch_device, device_of};
use crate::input::{Growing, growing, optional_text, required, text, values};
use crate::status::{anabranch_status, free, invalid, make, run};
use crate::stream::{anabranch_stream, stream_of};

/// The most that a kernel's parameters can hold.
const MOST_VALUE_BYTES: usize = 32_764;

/// A kernel that is loaded on one device.
pub struct anabranch_kernel {
    kernel: Kernel<Dynamic>,
}

/// A kernel's code. A GPU prefers `function`. The CPU runs `source` or `ptx`, and checks each access.
#[repr(C)]
pub struct anabranch_kernel_desc {
    pub size: usize,
    /// That of an extern "C" function, or in `source` a C++ name with `<` or `::`. With `function`, it is
    /// only what messages and traces show.
    pub name: *const c_char,
    /// CUDA C++, which NVRTC compiles. The result is cached on disk.
    pub source: *const c_char,
    /// PTX, in place of `source`.
    pub ptx: *const c_char,
    /// A CUfunction of this GPU's primary context, which stays loaded until the device has closed.
    /// cudaGetFuncBySymbol gives that of a __global__ function.
    pub function: *mut c_void,
    /// Options for NVRTC, such as "-DWIDTH=4".
    pub options: *const *const c_char,
    pub option_count: usize,
}
growing!(anabranch_kernel_desc);

/// The shape of a launch, along x, y and z. All six counts must be set, and no blocks launch nothing.
#[repr(C)]
pub struct anabranch_grid {
    pub size: usize,
    pub blocks: [usize; 3],
    pub threads: [usize; 3],
    /// Dynamic shared memory for each block.
    pub shared_bytes: usize,
}
growing!(anabranch_grid);

/// Compiles and loads the code that the device needs.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn anabranch_kernel_load(
    device: Option<&anabranch_device>,
    desc: *const anabranch_kernel_desc,
    kernel: Option<&mut MaybeUninit<*mut anabranch_kernel>>,
) -> anabranch_status {
    // SAFETY: the header's contract, and what it says of `function`.
    make("anabranch_kernel_load", kernel, || unsafe {
        let (device, desc) = (device_of(device)?, Growing::read(desc)?);
        let builder = device.kernel(text(desc.name, "the name")?);
        let code = (optional_text(desc.source, "the source")?, optional_text(desc.ptx, "the PTX")?);
        let mut builder = match code {
            (Some(_), Some(_)) => return Err(invalid("there is both source and PTX")),
            _ if device.is_gpu() && !desc.function.is_null() => builder.function(desc.function),
            (Some(source), None) => builder.cuda(source),
            (None, Some(ptx)) => builder.ptx(ptx),
            (None, None) => return Err(invalid(format!("there is no code that {device} can run"))),
        };
        for &option in values(desc.options, desc.option_count, "the options")? {
            builder = builder.option(text(option, "an option")?);
        }
        Ok(anabranch_kernel { kernel: builder.load()? })
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn anabranch_kernel_free(kernel: Option<Box<anabranch_kernel>>) -> anabranch_status {
    free("anabranch_kernel_free", kernel)
}

/// Runs a kernel, which must touch no memory but its arguments, and write only those that say so. Their
/// number and sizes are checked against the code, which for a `function` needs CUDA 12.4. Source or PTX that is
/// certain to write an argument which is only read is refused.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn anabranch_launch(
    stream: Option<&anabranch_stream>,
    kernel: Option<&anabranch_kernel>,
    grid: *const anabranch_grid,
    arguments: *const anabranch_argument,
    count: usize,
) -> anabranch_status {
    run("anabranch_launch", || {
        let (stream, kernel) = (stream_of(stream)?, &required(kernel, "the kernel")?.kernel);
        // SAFETY: the header's contract, and the launch has no other operands.
        let (grid, arguments) = unsafe { (Growing::read(grid)?, checked(arguments, count)?) };
        let grid = Grid::new(grid.blocks, grid.threads).with_shared_bytes(grid.shared_bytes);
        let mut list = DynamicArguments::new();
        for argument in arguments {
            match argument? {
                Checked::Read(view) => list.read(view),
                Checked::Write(view) => list.write(view),
                Checked::Value(bytes) if bytes.len() <= MOST_VALUE_BYTES => list.bytes(bytes),
                Checked::Value(bytes) => {
                    let size = bytes.len();
                    return Err(invalid(format!(
                        "a value has {size} bytes, over {MOST_VALUE_BYTES}"
                    )));
                }
            };
        }
        // SAFETY: the caller vouches for the kernel.
        unsafe { stream.launch(kernel, grid, &list) }.map_err(Into::into)
    })
}
