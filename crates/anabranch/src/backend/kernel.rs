//! Users' kernels: loading one, and what a launch of it holds.

use std::ffi::c_void;
use std::hash::Hash;
use std::sync::{Arc, Weak};

use super::{ArgumentList, Backend, Either, Shared, cpu, cuda};
use crate::base::error::{Outcome, invalid, unsupported};
use crate::base::grid::Grid;

/// A kernel's code for a GPU.
#[derive(Clone, Copy)]
pub(crate) enum Image<'a> {
    Source(&'a str),
    Ptx(&'a str),
    /// A whole, well-formed cubin or fatbin, for which the user has vouched.
    Binary(&'a [u8]),
    /// The address of a `CUfunction` that stays loaded while the device is open, likewise.
    Function(usize),
}

impl Image<'_> {
    pub fn function(raw: *mut c_void) -> Self {
        Self::Function(raw.expose_provenance())
    }
}

/// A kernel's code for the CPU. It takes the arguments and the addresses of the operands, and may
/// be called only while that launch is running.
pub(crate) type KernelBody = dyn Fn(&ArgumentList, &[usize]) + Send + Sync;

/// All that the user has said about a kernel's code.
pub(crate) struct KernelSource<'a> {
    pub name: &'a str,
    pub image: Option<Image<'a>>,
    /// Options for the compiler.
    pub options: Vec<String>,
    pub body: Option<Arc<KernelBody>>,
    pub manner: Manner,
}

/// What a kernel's code says of its parameters.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Interface {
    pub sizes: Vec<usize>,
    /// For each parameter, the place of a store that is known to write through it.
    pub stores: Vec<Option<String>>,
}

impl Interface {
    /// `written` has the numbers of some parameters, each with the place of a store.
    pub(super) fn new(sizes: Vec<usize>, written: Vec<(usize, String)>) -> Self {
        let mut stores = vec![None; sizes.len()];
        for (parameter, place) in written {
            if let Some(store @ None) = stores.get_mut(parameter) {
                *store = Some(place);
            }
        }
        Self { sizes, stores }
    }
}

/// How a kernel is launched. The default is the ordinary way.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Manner {
    pub is_cooperative: bool,
    pub starts_early: bool,
    /// The blocks of a cluster along each axis.
    pub cluster: Option<[u8; 3]>,
}

impl Manner {
    /// Whether blocks may wait for each other.
    #[inline]
    pub(super) fn joins_blocks(self) -> bool {
        self.is_cooperative || self.cluster.is_some()
    }

    pub(super) fn cluster_blocks(self) -> usize {
        self.cluster.into_iter().flatten().map(usize::from).product()
    }

    #[cold]
    fn check(self, grid: &Grid) -> Outcome {
        let (blocks, cluster) = (grid.blocks(), self.cluster.unwrap_or([1; 3]));
        if blocks.iter().zip(cluster).all(|(all, one)| all.is_multiple_of(one.into())) {
            return Ok(());
        }
        Err(invalid(
            "grid",
            format!("{blocks:?} blocks are no multiple of a cluster of {cluster:?}"),
        ))
    }
}

pub(super) enum CpuKernel {
    /// With the kernel's name.
    Rust(Box<str>, Arc<KernelBody>),
    Ptx(Box<cpu::PtxKernel>),
}

/// A handle to a [`CpuKernel`], which may or may not keep it alive.
#[derive(Clone, Debug)]
pub(super) struct CpuFunction {
    kernel: Weak<CpuKernel>,
    owner: Option<Shared<CpuKernel>>,
}

impl CpuFunction {
    pub fn kernel(&self) -> Outcome<Arc<CpuKernel>> {
        self.kernel.upgrade().ok_or_else(|| unsupported("the kernel has been dropped"))
    }
}

impl PartialEq for CpuFunction {
    fn eq(&self, other: &Self) -> bool {
        self.kernel.ptr_eq(&other.kernel)
    }
}

/// A loaded kernel.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Function(pub(super) Either<CpuFunction, cuda::Function>, pub(super) Manner);

impl Function {
    /// Refuses a grid that does not suit the kernel, where no driver would.
    #[inline]
    pub fn check(&self, grid: &Grid) -> Outcome {
        if self.1.cluster.is_some() {
            self.1.check(grid)?;
        }
        let Either::Cpu(function) = &self.0 else { return Ok(()) };
        match function.owner.as_deref() {
            Some(CpuKernel::Ptx(kernel)) => kernel.check(grid),
            _ => Ok(()),
        }
    }

    /// The kernel, and all of `grid` that the device may refuse. `None` if it may refuse regardless.
    #[inline]
    pub(super) fn pattern(&self, grid: &Grid) -> Option<impl Hash> {
        let (id, blocks) = match &self.0 {
            _ if self.1.joins_blocks() => return None,
            Either::Cpu(function) => (function.kernel.as_ptr().addr() as u64, None),
            Either::Cuda(function) if grid.shared_bytes() > function.most_shared_bytes => {
                return None;
            }
            Either::Cuda(function) => (function.id, function.has_clusters.then(|| grid.blocks())),
        };
        let [x, y, z] = grid.threads();
        Some((id, x, y, z, blocks, self.1.starts_early))
    }

    /// Stops this handle from keeping a CPU body alive. Another must do so while a launch is pending.
    pub(super) fn disown_body(&mut self) {
        if let Either::Cpu(function) = &mut self.0 {
            function.owner = None;
        }
    }
}

impl Backend {
    /// Compiles and loads the code that this device needs. It also gives that code's interface, if that can
    /// be known.
    pub fn load(&self, source: &KernelSource) -> Outcome<(Function, Option<Interface>)> {
        let (name, device) = (source.name, self.info().id);
        let lacks = |what| unsupported(format!("kernel {name} has no {what} for {device}"));
        let manner = source.manner;
        if !(1..=16).contains(&manner.cluster_blocks()) {
            return Err(invalid(
                "cluster",
                format!("that of kernel {name} needs from 1 to 16 blocks"),
            ));
        }
        match &self.device {
            Either::Cpu(_) if manner.cluster.is_some() && source.body.is_none() => {
                Err(lacks("Rust body, which a clustered kernel needs"))
            }
            Either::Cpu(cpu) => {
                let runs_ptx =
                    source.body.is_none() || (cpu.machine.runs_all && manner.cluster.is_none());
                let loaded = if runs_ptx { cpu.load_ptx(source)? } else { None };
                let (ptx, interface) = loaded.unzip();
                let kernel = match (ptx, &source.body) {
                    (Some(kernel), _) => CpuKernel::Ptx(Box::new(kernel)),
                    (None, Some(body)) => CpuKernel::Rust(name.into(), body.clone()),
                    (None, None) => return Err(lacks("CPU body, CUDA source or PTX")),
                };
                let owner = Shared::new(kernel);
                let function = CpuFunction { kernel: Arc::downgrade(&owner.0), owner: Some(owner) };
                Ok((Function(Either::Cpu(function), manner), interface))
            }
            Either::Cuda(gpu) => {
                let image = source.image.ok_or_else(|| lacks("CUDA source, PTX or cubin"))?;
                gpu.context().check_manner(name, manner)?;
                let (function, interface) = gpu.load_kernel(source, image)?;
                gpu.context().allow_cluster(&function, manner)?;
                Ok((Function(Either::Cuda(function), manner), interface))
            }
        }
    }

    pub fn resident_blocks(&self, function: &Function, grid: &Grid) -> Outcome<usize> {
        match &self.device {
            Either::Cpu(cpu) => Ok(match &*function.0.cpu()?.kernel()? {
                CpuKernel::Ptx(_) if function.1.is_cooperative => anabranch_ptx::RESIDENT_BLOCKS,
                _ => cpu.threads(),
            }),
            Either::Cuda(gpu) => gpu.context().resident_blocks(function.0.cuda()?, grid),
        }
    }

    /// Makes what finished kernels have printed appear. The CPU prints at once.
    pub fn flush_printed(&self) -> Outcome {
        self.device.cuda().map_or(Ok(()), cuda::Gpu::flush_printed)
    }

    /// The thread-instructions of PTX that the CPU has run.
    pub fn thread_instructions(&self) -> u64 {
        let count = |cpu: &Arc<cpu::Cpu>| {
            cpu.machine.thread_instructions.load(std::sync::atomic::Ordering::Relaxed)
        };
        self.device.cpu().map_or(0, count)
    }
}

/// One launch of a kernel. The grid has been checked, and is not empty.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Launch {
    pub function: Function,
    pub grid: Grid,
    pub arguments: ArgumentList,
}
