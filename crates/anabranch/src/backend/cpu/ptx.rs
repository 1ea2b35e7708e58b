//! Runs the code for a GPU on the CPU, through the PTX machine of `anabranch-ptx`.

use std::collections::HashMap;
use std::ffi::c_void;
use std::io::Write;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use anabranch_ptx::{
    Blocks, Fault, FaultKind, Heap, Kernel, Launch, LoadError, Marks, Module, Operand,
    RESIDENT_BLOCKS, Role, demangle,
};
use lru::LruCache;
use parking_lot::Mutex;
use sha2::{Digest, Sha256};

use crate::backend::arguments::{ArgumentKind, ArgumentList, BlockList};
use crate::backend::cuda::{self, Builtins, Compiler, Launcher, Request, Target};
use crate::backend::{BlockCopy, Builtin, Image, Interface, KernelSource, ptx_text};
use crate::base::config::{Config, CpuChecks, CpuKernels};
use crate::base::error::{Cause, ErrorKind, KernelMistake, Outcome, invalid, unsupported};
use crate::base::grid::Grid;
use crate::order::Bits;

/// How many modules are kept that no kernel has. Their variables keep their values meanwhile.
const MOST_UNUSED: usize = 256;

/// A kernel of the machine, with the name by which faults call it.
pub(crate) struct PtxKernel {
    pub name: Box<str>,
    code: Kernel,
    is_cooperative: bool,
    /// The sizes of its parameters.
    sizes: Vec<usize>,
}

/// One device's use of the PTX machine.
pub(crate) struct Machine {
    /// Whether it also runs the kernels that have a body in Rust, and the built-ins.
    pub runs_all: bool,
    pub checks: CpuChecks,
    /// Whether it runs the built-ins, or has loaded a user's kernel.
    is_in_use: AtomicBool,
    /// What kernels take with `malloc`.
    heap: Heap,
    compiler: Compiler,
    /// By the digest of their text, in the order in which they were last asked for.
    modules: Mutex<LruCache<[u8; 32], Arc<Module>>>,
    builtins: OnceLock<Outcome<Builtins<PtxKernel>>>,
    /// Under a hostile schedule, the seed for the next launch.
    seed: Option<AtomicU64>,
    pub thread_instructions: AtomicU64,
}

impl Machine {
    pub fn new(config: &Config) -> Self {
        let runs_all = config.cpu_kernels == CpuKernels::Ptx;
        Self {
            runs_all,
            checks: config.cpu_checks,
            is_in_use: runs_all.into(),
            heap: Heap::default(),
            compiler: Compiler::new(config.library_path.clone(), config.cache_dir.clone()),
            modules: Mutex::new(LruCache::unbounded()),
            builtins: OnceLock::new(),
            seed: config.hostile_schedule.map(|seed| fastrand::Rng::with_seed(seed).u64(..).into()),
            thread_instructions: AtomicU64::new(0),
        }
    }

    /// Relaxed is enough: a launch is enqueued under a lock after its kernel was loaded, and a stale answer to
    /// other work can only hide a mistake.
    pub fn is_in_use(&self) -> bool {
        self.is_in_use.load(Ordering::Relaxed)
    }

    /// `None` if the kernel has neither source nor PTX. `marks` are the device's.
    pub(super) fn load(
        &self,
        kernel: &KernelSource,
        marks: Option<&Marks>,
    ) -> Outcome<Option<(PtxKernel, Interface)>> {
        let (text, symbol) = match kernel.image {
            Some(Image::Ptx(text)) => (text.to_owned(), None),
            Some(Image::Source(source)) => {
                let request = Request {
                    kernel: kernel.name,
                    source,
                    options: &kernel.options,
                    target: Target::Cpu,
                };
                let compiled = self.compiler.compile(&request).map_err(advise)?;
                (String::from_utf8_lossy(&compiled.image).into_owned(), compiled.symbol)
            }
            _ => return Ok(None),
        };
        let text = ptx_text::clean(kernel.name, &text)?.into_owned();
        let module = self.module(text, marks).map_err(|error| refusal(kernel.name, error))?;
        let symbol = symbol.as_deref().unwrap_or(kernel.name);
        let loaded = PtxKernel::new(&module, kernel.name, symbol)?;
        let interface = Interface::new(loaded.sizes.clone(), module.written_parameters(symbol));
        self.is_in_use.store(true, Ordering::Relaxed);
        Ok(Some((PtxKernel { is_cooperative: kernel.manner.is_cooperative, ..loaded }, interface)))
    }

    fn module(&self, text: String, marks: Option<&Marks>) -> Result<Arc<Module>, LoadError> {
        let (digest, mut modules) = (Sha256::digest(&text).into(), self.modules.lock());
        let module =
            modules.try_get_or_insert(digest, || Module::parse(text).map(Arc::new))?.clone();
        let unused = modules.iter().filter(|(_, module)| Arc::strong_count(module) == 1);
        for digest in unused.skip(MOST_UNUSED).map(|(digest, _)| *digest).collect::<Vec<_>>() {
            // Other memory may get the addresses of its variables.
            if let (Some(old), Some(marks)) = (modules.pop(&digest), marks) {
                old.variables().for_each(|one| marks.forget(one.address..one.address + one.bytes));
            }
        }
        Ok(module)
    }

    /// Runs a user's kernel in the current pool.
    ///
    /// # Safety
    /// The launch's turn has come, and `at` holds the addresses of its operands.
    pub unsafe fn launch(
        &self,
        kernel: &PtxKernel,
        grid: &Grid,
        list: &ArgumentList,
        at: &[usize],
        marks: Option<&Marks>,
    ) -> Outcome {
        let (mut arguments, mut operands) = (Vec::new(), Vec::new());
        for (parameter, argument) in list.all().iter().enumerate() {
            let operand = |place: usize, bytes, is_written, role| Operand {
                address: at[place],
                bytes,
                is_written,
                parameter,
                role,
                blocks: None,
            };
            let role =
                if argument.is_passed { Role::Argument(arguments.len()) } else { Role::Unpassed };
            let ((first, lens), size) = (list.address(parameter), argument.size as usize);
            match argument.kind {
                ArgumentKind::Value => {}
                ArgumentKind::Map { .. } => {
                    return Err(unsupported("only a Rust body takes a tensor map on the CPU"));
                }
                ArgumentKind::Array { is_written } => {
                    operands.push(operand(first, lens[0] * size, is_written, role));
                }
                ArgumentKind::Paged { is_written } => {
                    let BlockList { block_len, used, written } = list.blocks(parameter).1;
                    let blocks = Blocks { bytes: block_len * size, used, written };
                    let end = Bits::numbers(used).last().map_or(0, |last| last + 1);
                    let whole = operand(first, end * blocks.bytes, is_written, role);
                    operands.push(Operand { blocks: Some(blocks), ..whole });
                }
                ArgumentKind::Table { is_written } => {
                    operands.push(operand(first, size_of_val(lens), false, role));
                    for (item, len) in lens.iter().enumerate() {
                        let role = if argument.is_passed { Role::Item(item) } else { role };
                        operands.push(operand(first + 1 + item, len * size, is_written, role));
                    }
                }
            }
            arguments.extend(argument.is_passed.then(|| match argument.kind {
                ArgumentKind::Value => list.bytes(parameter),
                _ => bytemuck::bytes_of(&at[first]),
            }));
        }
        // SAFETY: these are the launch's operands, among which no write overlaps another.
        unsafe { self.run(kernel, grid, &arguments, &operands, marks) }
    }

    /// Runs a built-in as a GPU would, in the current pool.
    ///
    /// # Safety
    /// As for [`launch`](Self::launch).
    pub unsafe fn builtin(&self, work: &Builtin, at: &[usize]) -> Outcome {
        if let Builtin::CopyBlocks(copy) = work {
            let sets = block_sets(copy, at.len());
            let operands = sets.iter().zip(at).enumerate();
            let operands = operands.map(|(parameter, ([used, written], &address))| Operand {
                address,
                bytes: used.end() * copy.block_bytes,
                is_written: written.end() > 0,
                parameter,
                role: Role::Unpassed,
                blocks: Some(Blocks {
                    bytes: copy.block_bytes,
                    used: used.words(),
                    written: written.words(),
                }),
            });
            // SAFETY: the caller's promise.
            return unsafe {
                BuiltinRun { machine: self, operands: operands.collect() }.builtin(work, at)
            };
        }
        let mut operands = HashMap::new();
        // A result that is also an input is the later of the two, and takes its place.
        for (parameter, (&address, (bytes, is_written))) in
            at.iter().zip(work.extents()).enumerate()
        {
            operands.insert(
                (address, bytes),
                Operand {
                    address,
                    bytes,
                    is_written,
                    parameter,
                    role: Role::Unpassed,
                    blocks: None,
                },
            );
        }
        // SAFETY: the caller's promise.
        unsafe {
            BuiltinRun { machine: self, operands: operands.into_values().collect() }
                .builtin(work, at)
        }
    }

    /// # Safety
    /// As for [`Kernel::run`]. The grid has been checked.
    unsafe fn run(
        &self,
        kernel: &PtxKernel,
        grid: &Grid,
        arguments: &[&[u8]],
        operands: &[Operand],
        marks: Option<&Marks>,
    ) -> Outcome {
        let print = |text: &str| {
            let mut out = std::io::stdout().lock();
            let _ = out.write_all(text.as_bytes()).and_then(|()| out.flush());
        };
        let launch = Launch {
            blocks: grid.blocks().map(|count| count as u32),
            threads: grid.threads().map(|count| count as u32),
            shared_bytes: grid.shared_bytes(),
            arguments,
            operands,
            is_cooperative: kernel.is_cooperative,
            heap: Some(&self.heap),
            finds_races: self.checks.races,
            marks,
            shuffle: self.seed.as_ref().map(|seed| seed.fetch_add(1 << 32, Ordering::Relaxed)),
            print: Some(&print),
            ..Launch::default()
        };
        // SAFETY: the caller's promise.
        let executed =
            unsafe { kernel.code.run(&launch) }.map_err(|fault| blame(&kernel.name, *fault))?;
        self.thread_instructions.fetch_add(executed.thread_instructions, Ordering::Relaxed);
        Ok(())
    }
}

impl PtxKernel {
    fn new(module: &Arc<Module>, name: &str, symbol: &str) -> Outcome<Self> {
        let code = module.kernel(symbol).map_err(|error| refusal(name, error))?;
        Ok(Self {
            name: demangle(name).into(),
            sizes: code.parameter_sizes(),
            code,
            is_cooperative: false,
        })
    }

    /// Refuses what a GPU's driver would.
    pub fn check(&self, grid: &Grid) -> Outcome {
        let blocks = grid.blocks().into_iter().fold(1, usize::saturating_mul);
        if self.is_cooperative && blocks > RESIDENT_BLOCKS {
            let reason = format!(
                "kernel {} is cooperative, so it may have {RESIDENT_BLOCKS} blocks on the CPU, not {blocks}",
                self.name
            );
            return Err(invalid("grid", reason));
        }
        self.code
            .check_block(grid.threads(), grid.shared_bytes())
            .map_err(|reason| invalid("grid", reason))
    }
}

/// For each of a copy's one or two operands, the blocks that it uses and those that it writes.
fn block_sets(copy: &BlockCopy, operands: usize) -> Vec<[Bits; 2]> {
    let mut sets = vec![<[Bits; 2]>::default(); operands];
    for &[from, to] in &*copy.pairs {
        sets[0][0].insert(from as usize);
        sets[operands - 1].iter_mut().for_each(|set| set.insert(to as usize));
    }
    sets
}

/// The launches of one built-in, which may touch only its operands.
struct BuiltinRun<'a> {
    machine: &'a Machine,
    operands: Vec<Operand<'a>>,
}

impl BuiltinRun<'_> {
    /// Fails if `kernel` has left a byte that is not set.
    fn check_results(&self, kernel: &PtxKernel, marks: &Marks) -> Outcome {
        let mut written = self.operands.iter().filter(|operand| operand.is_written);
        written.try_for_each(|&Operand { address, bytes, parameter, .. }| {
            let Some((found, _)) = marks.first_unset(address..address + bytes, false) else {
                return Ok(());
            };
            let offset = found - address;
            Err(Box::new(ErrorKind::KernelFault {
                kernel: kernel.name.to_string(),
                mistake: KernelMistake::Unset,
                description: format!("it left an unset value at offset {offset} of its result"),
                parameter: Some(parameter),
                offset: i64::try_from(offset).ok(),
                block: None,
                thread: None,
                line: None,
            }))
        })
    }
}

impl Launcher for BuiltinRun<'_> {
    type Function = PtxKernel;

    fn kernels(&self) -> Outcome<&Builtins<PtxKernel>> {
        let load = || {
            let module = Module::parse(cuda::BUILTIN_PTX.into())
                .map_err(|error| refusal("built-in", error))?;
            let module = Arc::new(module);
            Builtins::new(|name| PtxKernel::new(&module, name, name))
        };
        self.machine.builtins.get_or_init(load).as_ref().map_err(Clone::clone)
    }

    fn multiprocessors(&self) -> usize {
        rayon::current_num_threads()
    }

    unsafe fn launch(
        &self,
        kernel: &PtxKernel,
        grid: &Grid,
        parameters: &[*const c_void],
    ) -> Outcome {
        // SAFETY: each parameter is plain data of the size that the kernel declares, with no padding.
        let bytes = |(pointer, &size): (&*const c_void, _)| unsafe {
            std::slice::from_raw_parts(pointer.cast(), size)
        };
        let arguments: Vec<_> = parameters.iter().zip(&kernel.sizes).map(bytes).collect();
        // The device marks a built-in's results itself. With marks of its own, by which all its inputs are set,
        // the kernel is checked only for the unset values in its shared and local memory.
        let marks = self.machine.checks.unset.then(Marks::default);
        // SAFETY: the operands are those of the built-in, whose turn has come.
        unsafe { self.machine.run(kernel, grid, &arguments, &self.operands, marks.as_ref())? };
        marks.map_or(Ok(()), |marks| self.check_results(kernel, &marks))
    }
}

fn advise(mut cause: Cause) -> Cause {
    if let ErrorKind::LibraryUnavailable { reason, .. } = &mut *cause {
        *reason += ". If it is installed elsewhere, put its folder in ANABRANCH_LIBRARY_PATH. It needs no \
            GPU or driver, and the CPU does without it if the kernel has PTX or a Rust body";
    }
    cause
}

fn refusal(kernel: &str, error: LoadError) -> Cause {
    match error {
        LoadError::Malformed { .. } => {
            ErrorKind::Compile { kernel: kernel.into(), log: error.to_string() }.into()
        }
        LoadError::Unsupported { .. } => {
            unsupported(format!("kernel {kernel} cannot be loaded: {error}"))
        }
        LoadError::NoSuchKernel(_) => cuda::no_such_kernel(kernel),
    }
}

fn blame(kernel: &str, fault: Fault) -> Cause {
    let mistake = match fault.kind {
        FaultKind::OutOfBounds => KernelMistake::OutOfBounds,
        FaultKind::ReadOnly => KernelMistake::ReadOnly,
        FaultKind::Misaligned => KernelMistake::Misaligned,
        FaultKind::Barrier => KernelMistake::Barrier,
        FaultKind::Assertion => KernelMistake::Assertion,
        FaultKind::Race => KernelMistake::Race,
        FaultKind::Unset => KernelMistake::Unset,
        FaultKind::Other => KernelMistake::Other,
    };
    Box::new(ErrorKind::KernelFault {
        kernel: kernel.into(),
        mistake,
        description: fault.to_string(),
        parameter: fault.parameter,
        offset: fault.offset,
        block: Some(fault.block.map(|index| index as usize)),
        thread: Some(fault.thread.map(|index| index as usize)),
        line: Some(fault.place),
    })
}
