//! Users' kernels.

mod builder;
mod dynamic;
mod markers;
mod paged;
mod signature;
mod tensor_map;

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

pub use builder::KernelBuilder;
pub use dynamic::{Dynamic, DynamicArguments, HostArgument};
pub use markers::{Bool, Optional, Ordered};
pub use paged::{Blocks, BlocksMut, InPaged, OutPaged};
pub(crate) use signature::Accesses;
pub use signature::{Argument, Arguments, In, InTable, Out, OutTable, Parameter, Signature};
pub use tensor_map::{InMap, Mapped, MappedMut, OutMap, TensorMap};

use crate::api::device::Device;
use crate::api::stream::Stream;
use crate::backend::{ArgumentList, Function, Interface, Launch, Operation};
use crate::base::error::{Call, ErrorKind, Outcome, Result, invalid};
use crate::base::grid::Grid;
use crate::runtime::{Access, Suspect, check_disjoint};

/// The most bytes of parameters that any GPU takes.
const MOST_ARGUMENT_BYTES: usize = 32_764;

/// A kernel that is loaded on one device. `S` is the tuple of its [parameters](Parameter).
///
/// ```
/// use anabranch::{Device, Grid, In, Out};
///
/// let device = Device::global()?;
/// let scale = device
///     .kernel::<(In<f32>, Out<f32>, f32, usize)>("scale")
///     .cuda(
///         r#"extern "C" __global__ void scale(const float* x, float* y, float by, size_t n) {
///             size_t i = blockIdx.x * (size_t)blockDim.x + threadIdx.x;
///             if (i < n) y[i] = by * x[i];
///         }"#,
///     )
///     .cpu(|(x, y, by, _)| y.iter_mut().zip(x).for_each(|(y, x)| *y = by * x))
///     .load()?;
///
/// let stream = device.streams().compute();
/// let x = stream.array_from(&[1.0, 2.0])?;
/// let mut y = stream.alloc(2)?;
/// // SAFETY: the kernel reads `n` elements of `x` and writes `n` of `y`.
/// unsafe { stream.launch(&scale, Grid::for_len(2), (&x, &mut y, 3.0, 2))? };
/// assert_eq!(stream.to_vec(&y)?.wait()?, [3.0, 6.0]);
/// # Ok::<(), anabranch::Error>(())
/// ```
pub struct Kernel<S: Signature> {
    device: Device,
    name: Arc<str>,
    function: Function,
    /// What the code says of its parameters, if that is known.
    interface: Option<Arc<Interface>>,
    _signature: PhantomData<fn(S) -> S>,
}

impl<S: Signature> Kernel<S> {
    /// The kernel's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The device that the kernel is loaded on.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// How many blocks of `grid`'s size the device runs at once, which is the most that a
    /// [cooperative](KernelBuilder::cooperative) launch may have. With clusters, fewer may fit. On the CPU
    /// it is the number of threads in the pool, or 256 for a cooperative kernel that runs as PTX.
    #[track_caller]
    pub fn resident_blocks(&self, grid: Grid) -> Result<usize> {
        Call::run("Kernel::resident_blocks", |_| {
            self.device.core.check_usable()?;
            grid.check()
                .and_then(|()| self.device.core.backend().resident_blocks(&self.function, &grid))
        })
    }

    fn check_sizes(&self, declared: impl Iterator<Item = usize> + Clone) -> Outcome {
        match self.interface.as_ref().map(|interface| &interface.sizes[..]) {
            Some(actual) if !declared.clone().eq(actual.iter().copied()) => {
                let (kernel, declared) = (self.name.to_string(), declared.collect());
                Err(ErrorKind::KernelSignature { kernel, declared, actual: actual.into() }.into())
            }
            _ => Ok(()),
        }
    }

    /// Fails if the code writes an input. For each of the code's parameters, `declared` has its number in the
    /// signature, and whether it is an array that may only be read.
    fn check_inputs(&self, declared: impl Iterator<Item = (usize, bool)>) -> Outcome {
        let stores = self.interface.as_ref().map_or(&[][..], |interface| &interface.stores);
        for ((parameter, is_input), store) in declared.zip(stores) {
            if is_input && let Some(line) = store {
                let (kernel, line) = (self.name.to_string(), line.clone());
                return Err(ErrorKind::KernelWritesInput { kernel, parameter, line }.into());
            }
        }
        Ok(())
    }

    /// For a [`Dynamic`] kernel, does at a launch what loading does for the others.
    fn check_arguments(&self, list: &ArgumentList) -> Outcome {
        let bytes: usize = list.passed_sizes().sum();
        if bytes > MOST_ARGUMENT_BYTES {
            return Err(invalid(
                "arguments",
                format!("they have {bytes} bytes, over {MOST_ARGUMENT_BYTES}"),
            ));
        }
        self.check_sizes(list.passed_sizes())?;
        self.check_inputs(list.passed_inputs())
    }
}

impl<S: Signature> Clone for Kernel<S> {
    fn clone(&self) -> Self {
        let Self { device, name, function, interface, .. } = self;
        Self {
            device: device.clone(),
            name: name.clone(),
            function: function.clone(),
            interface: interface.clone(),
            _signature: PhantomData,
        }
    }
}

impl<S: Signature> fmt::Debug for Kernel<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Kernel({} on {})", self.name, self.device)
    }
}

impl Stream {
    /// Runs a kernel. Arrays given by `&` are read, and those given by `&mut` are written.
    ///
    /// On the CPU the kernel's Rust body is called once, unless the grid is empty. Without one, the GPU's
    /// code runs there, and an access outside the arguments is a [`KernelFault`](crate::ErrorKind::KernelFault).
    ///
    /// # Safety
    /// The GPU's code must take the declared parameters. With this grid and these
    /// arguments it must read only its array arguments, write only those given by `&mut`, and not
    /// race with itself. A Rust body is safe code, and needs no promise.
    #[track_caller]
    #[inline]
    pub unsafe fn launch<'a, S: Signature>(
        &self,
        kernel: &Kernel<S>,
        grid: Grid,
        arguments: impl Arguments<'a, S>,
    ) -> Result<()> {
        self.enter("launch", |call| {
            self.check_owns("kernel", &kernel.device)?;
            grid.check()?;
            if matches!(grid.blocks(), [0, _, _] | [_, 0, _] | [_, _, 0]) {
                return Ok(());
            }
            let (mut accesses, mut list) = (Accesses::default(), ArgumentList::default());
            arguments.bind(&mut accesses, &mut list);
            kernel.function.check(&grid)?;
            if S::SIZES.is_none() {
                kernel.check_arguments(&list)?;
            }
            // Rust's borrows keep views apart, but a table does not borrow its targets.
            if S::HAS_TABLE {
                check_disjoint(&accesses.0)?;
            }
            let launch = Operation::Launch(Launch {
                function: kernel.function.clone(),
                grid,
                arguments: list,
            });
            // SAFETY: the caller vouches for the kernel, whose arrays are the accesses.
            let submit = |accesses: &[Access]| unsafe {
                self.core.submit(call.labelled(&kernel.name), &launch, accesses)
            };
            if !self.core.device().config().check_kernels {
                return submit(&accesses.0);
            }
            let parameter = &|operand| launch.parameter_of(operand);
            self.core.watch(call, Suspect { name: &kernel.name, parameter }, &accesses.0, &submit)
        })
    }
}
