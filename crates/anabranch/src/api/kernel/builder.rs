//! Describing and loading a kernel.

use std::ffi::c_void;
use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use super::{Kernel, Signature};
use crate::api::device::Device;
use crate::backend::{Image, KernelSource, Manner};
use crate::base::error::{Call, Result};

/// A kernel's code for each kind of device. See [`Kernel`].
#[must_use = "call `load` to get the kernel"]
pub struct KernelBuilder<'a, S: Signature> {
    device: &'a Device,
    source: KernelSource<'a>,
    _signature: PhantomData<fn(S) -> S>,
}

impl Device {
    /// Starts to describe a kernel. `name` is that of its `extern "C" __global__` function.
    ///
    /// In CUDA source it may also be a C++ name that has `<` or `::`, such as `scale<float, 4>` or
    /// `::scale`. A template is instantiated for it.
    pub fn kernel<'a, S: Signature>(&'a self, name: &'a str) -> KernelBuilder<'a, S> {
        let (options, manner) = (Vec::new(), Manner::default());
        let source = KernelSource { name, image: None, options, body: None, manner };
        KernelBuilder { device: self, source, _signature: PhantomData }
    }
}

impl<'a, S: Signature> KernelBuilder<'a, S> {
    /// The GPU code as CUDA C++, which NVRTC compiles. The result is cached on disk, until the
    /// source, an option or a header changes.
    ///
    /// The CPU device runs this code too, unless the kernel has a [Rust body](Self::cpu).
    pub fn cuda(self, source: &'a str) -> Self {
        self.image(Image::Source(source))
    }

    /// Adds an option for NVRTC, such as `-DWIDTH=4`.
    pub fn option(mut self, option: impl Into<String>) -> Self {
        self.source.options.push(option.into());
        self
    }

    /// The GPU code as PTX, which needs only the driver on a GPU, and nothing on the CPU.
    pub fn ptx(self, ptx: &'a str) -> Self {
        self.image(Image::Ptx(ptx))
    }

    /// The GPU code as a cubin or fatbin.
    ///
    /// # Safety
    /// `image` is whole and well-formed: the driver is not told its length, and trusts its headers.
    pub unsafe fn cubin(self, image: &'a [u8]) -> Self {
        self.image(Image::Binary(image))
    }

    /// The GPU code as a `CUfunction` that other code has loaded. Loading lifts the function's limit on
    /// dynamic shared memory to the GPU's.
    ///
    /// # Safety
    /// `raw` is a function in the GPU's primary context, and stays loaded until the device has closed.
    pub unsafe fn function(self, raw: *mut c_void) -> Self {
        self.image(Image::function(raw))
    }

    /// Launches the kernel so that all its blocks run at once, and can wait for each other, as
    /// `this_grid().sync()` needs. A launch with more than its [resident blocks](Kernel::resident_blocks) is
    /// refused, unless it runs a Rust body.
    pub fn cooperative(mut self) -> Self {
        self.source.manner.is_cooperative = true;
        self
    }

    /// Launches the kernel in clusters of `[x, y, z]` blocks, of which its grids must be multiples. A
    /// cluster has at most 16 blocks, and some GPUs allow only 8. A GPU needs compute capability 9.0, and the
    /// CPU a Rust body.
    pub fn clusters(mut self, blocks: [usize; 3]) -> Self {
        self.source.manner.cluster = Some(blocks.map(|count| count.try_into().unwrap_or(u8::MAX)));
        self
    }

    /// Lets the kernel start while those before it on its stream, or in its graph, are still running. CUDA
    /// calls that a programmatic dependent launch. A GPU needs compute capability 9.0 and CUDA 12.3.
    ///
    /// NVIDIA's assembler may move a read through `const __restrict__` or `__ldg` above the wait. In source and
    /// PTX such reads are made plain ones. A cubin or a `CUfunction` must have none that the wait is meant for.
    ///
    /// # Safety
    /// The kernel calls `cudaGridDependencySynchronize` (`griddepcontrol.wait`). No thread writes an operand
    /// before it has, or reads one that any unfinished earlier work may write.
    pub unsafe fn start_early(mut self) -> Self {
        self.source.manner.starts_early = true;
        self
    }

    fn image(mut self, image: Image<'a>) -> Self {
        self.source.image = Some(image);
        self
    }

    /// The code for the CPU, which gets arrays as slices and does the work of the whole grid.
    ///
    /// It runs in the device's [pool](crate::CpuPool), where it can fan out with `rayon`. If it
    /// panics the device fails, as a GPU does after a fault. [`Config::cpu_kernels`](crate::Config::cpu_kernels)
    /// makes the CPU run the GPU's code instead.
    pub fn cpu(mut self, body: impl for<'b> Fn(S::Host<'b>) + Send + Sync + 'static) -> Self {
        // SAFETY: the back end calls this only during a launch, with the arguments that were bound for
        // `S`. No write among them overlaps another.
        self.source.body =
            Some(Arc::new(move |arguments, at| body(unsafe { S::host(arguments, at) })));
        self
    }

    /// Compiles and loads the code that the device needs. It stays loaded while a kernel or a graph
    /// has it, and after that until 256 newer programs are unused too.
    ///
    /// The number and sizes of the parameters are checked against source and PTX, and from CUDA 12.4 on
    /// against a binary too. Source or PTX that is certain to write an [`In`](crate::In) or
    /// [`InPaged`](crate::InPaged) parameter is [refused](crate::ErrorKind::KernelWritesInput). The CPU checks
    /// neither if it runs a Rust body.
    #[track_caller]
    pub fn load(self) -> Result<Kernel<S>> {
        Call::run("KernelBuilder::load", |_| {
            let Self { device, source, _signature } = self;
            let name = source.name.into();
            let (function, interface) = device.core.load_code(|backend| backend.load(&source))?;
            let kernel = Kernel {
                device: device.clone(),
                name,
                function,
                interface: interface.map(Arc::new),
                _signature,
            };
            if let Some(sizes) = S::SIZES {
                kernel.check_sizes(sizes.iter().flatten().copied())?;
                let inputs = S::INPUTS.iter().copied().enumerate();
                kernel.check_inputs(inputs.filter(|&(number, _)| sizes[number].is_some()))?;
            }
            Ok(kernel)
        })
    }
}

impl<S: Signature> fmt::Debug for KernelBuilder<'_, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "KernelBuilder({} on {})", self.source.name, self.device)
    }
}
