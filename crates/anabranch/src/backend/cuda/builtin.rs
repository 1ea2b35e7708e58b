//! Launches the built-in kernels of `kernels/builtin.cu`.

use std::ffi::c_void;

use crate::backend::{BlockCopy, Builtin, Numbers};
use crate::base::error::Outcome;
use crate::base::grid::Grid;
use crate::base::number::NumberKind;
use crate::base::shape::{ConvShape, FloatKind, Layout};

pub(crate) const BUILTIN_PTX: &str = concat!(include_str!("kernels/builtin.ptx"), "\0");
const THREADS: usize = 256;
/// The size of the kernels' `Piece`.
const PIECE: usize = 256;
/// The most partial sums into which one channel of a bias gradient is split.
const BIAS_GRADIENT_PARTS: usize = 256;
/// The pairs that `copy_many_blocks` takes. A kernel's parameters may have 4 KiB in all.
const MANY_PAIRS: usize = 504;
/// The bytes of a block that a warp copies at a time.
const STRETCH: usize = 2048;
/// So many threads keep the link to the host busy, and leave the rest of the GPU to other streams.
const THREADS_FOR_PINNED: usize = 32 * THREADS;

/// The lists are indexed by element size as a power of two, by `NumberKind` or by `FloatKind`.
pub(crate) struct Builtins<Function> {
    copy: Function,
    copy_few_blocks: Function,
    copy_many_blocks: Function,
    pub(super) wait_for_flag: Function,
    pub(super) ballast: Function,
    fill: Vec<Function>,
    fill_piece: Function,
    sequence: Vec<Function>,
    add: Vec<Function>,
    extreme: Vec<Function>,
    digest: Function,
    uniform: Function,
    normal: Function,
    broadcast: Vec<Function>,
    whole_sums: Vec<Function>,
    partial_sums: Vec<Function>,
    final_sums: Vec<Function>,
}

impl<Function> Builtins<Function> {
    /// `load` gives the kernel of a name.
    pub fn new(load: impl Fn(&str) -> Outcome<Function>) -> Outcome<Self> {
        let family = |name: &str, types: &str| -> Outcome<Vec<Function>> {
            types.split(' ').map(|kind| load(&format!("{name}_{kind}"))).collect()
        };
        let (numbers, floats) = ("I8 I16 I32 I64 U8 U16 U32 U64 F16 Bf16 F32 F64", "F32 F16 Bf16");
        Ok(Self {
            copy: load("copy")?,
            copy_few_blocks: load("copy_few_blocks")?,
            copy_many_blocks: load("copy_many_blocks")?,
            wait_for_flag: load("wait_for_flag")?,
            ballast: load("ballast")?,
            fill: family("fill", "u8 u16 u32 u64")?,
            fill_piece: load("fill_piece")?,
            sequence: family("sequence", numbers)?,
            add: family("add", numbers)?,
            extreme: family("extreme", numbers)?,
            digest: load("digest")?,
            uniform: load("uniform")?,
            normal: load("normal")?,
            broadcast: family("broadcast", floats)?,
            whole_sums: family("whole_sums", floats)?,
            partial_sums: family("partial_sums", floats)?,
            final_sums: family("final_sums", floats)?,
        })
    }
}

macro_rules! launch {
    ($queue:expr, $function:expr, $grid:expr $(, $parameter:expr)*) => {
        $queue.launch($function, &$grid, &[$(std::ptr::from_ref(&$parameter).cast::<std::ffi::c_void>()),*])
    };
}
pub(super) use launch;

/// A thread for each item, as far as a grid goes. The kernels loop over the rest.
pub(super) fn covering(items: usize) -> Grid {
    Grid::new([items.div_ceil(THREADS).clamp(1, i32::MAX as usize), 1, 1], [THREADS, 1, 1])
}

fn packets(numbers: Numbers) -> usize {
    numbers.len * numbers.kind.size() / 16
}

/// The sizes before and after the channels of a convolution's output, and the channels that a block takes.
fn around_channels(shape: &ConvShape) -> (usize, usize, usize) {
    let pixels = shape.output[0] * shape.output[1];
    match shape.layout {
        Layout::Nchw => (shape.batch, pixels, 1),
        Layout::Nhwc => (shape.batch * pixels, 1, 32),
    }
}

pub(crate) fn bias_gradient_parts(shape: &ConvShape) -> usize {
    let (outer, inner, width) = around_channels(shape);
    (outer * inner * width / (8 * THREADS)).clamp(1, BIAS_GRADIENT_PARTS)
}

/// What the built-in kernels can be launched on: a GPU's queue, or the CPU's PTX machine.
pub(crate) trait Launcher {
    type Function;

    fn kernels(&self) -> Outcome<&Builtins<Self::Function>>;

    fn multiprocessors(&self) -> usize;

    /// # Safety
    /// The queue contract, and each pointer is to a value of the size of its parameter.
    unsafe fn launch(
        &self,
        function: &Self::Function,
        grid: &Grid,
        parameters: &[*const c_void],
    ) -> Outcome;

    /// Few enough blocks that all are resident, for kernels with a cost for each block.
    fn resident(&self, items: usize) -> Grid {
        covering(items.min(self.multiprocessors() * 8 * THREADS))
    }

    /// # Safety
    /// The queue contract.
    unsafe fn builtin(&self, work: &Builtin, at: &[usize]) -> Outcome {
        let kernels = self.kernels()?;
        // SAFETY: each kernel gets the parameters that it declares, and touches what the work names.
        unsafe {
            match *work {
                Builtin::Fill { len, ref element } => self.fill(at[0], len, element),
                Builtin::Sequence { to, base } => {
                    let kernel = &kernels.sequence[to.kind as usize];
                    launch!(self, kernel, covering(packets(to) / 2), at[0], to.len, base)
                }
                Builtin::Add { to, value } => {
                    let kernel = &kernels.add[to.kind as usize];
                    launch!(self, kernel, covering(packets(to)), at[0], to.len, value)
                }
                Builtin::Extreme { of, greatest } => {
                    self.fill(at[1], 1, &u64::MAX.to_ne_bytes())?;
                    let kernel = &kernels.extreme[of.kind as usize];
                    let flip = if greatest { u64::MAX } else { 0 };
                    launch!(self, kernel, self.resident(packets(of)), at[0], of.len, flip, at[1])
                }
                Builtin::Digest { bytes } => {
                    self.fill(at[1], 1, &0u64.to_ne_bytes())?;
                    launch!(self, &kernels.digest, self.resident(bytes / 16), at[0], bytes, at[1])
                }
                Builtin::Random { key, normal, len } => {
                    let (counter, to, grid) = (at[0], at[1], covering(len / 32));
                    match normal {
                        None => launch!(self, &kernels.uniform, grid, to, len, key, counter)?,
                        Some([mean, deviation]) => {
                            let kernel = &kernels.normal;
                            launch!(self, kernel, grid, to, len, key, counter, mean, deviation)?;
                        }
                    }
                    let to = Numbers { kind: NumberKind::U64, len: 1 };
                    self.builtin(&Builtin::Add { to, value: len.div_ceil(4) as u64 }, &[counter])
                }
                Builtin::Broadcast { kind, shape } => {
                    let kernel = &kernels.broadcast[kind as usize];
                    launch!(self, kernel, covering(shape.len / 2), shape, at[0], at[1], at[2])
                }
                Builtin::BiasGradient { kind, ref shape, parts } => {
                    self.bias_gradient(kind, shape, parts, at)
                }
                Builtin::CopyBlocks(ref copy) if copy.pairs.len() <= BlockCopy::FEW => {
                    self.copy_blocks::<{ BlockCopy::FEW }>(&kernels.copy_few_blocks, copy, at)
                }
                Builtin::CopyBlocks(ref copy) => {
                    self.copy_blocks::<MANY_PAIRS>(&kernels.copy_many_blocks, copy, at)
                }
            }
        }
    }

    /// The list travels in the kernel's parameters, so a graph can hold it and nothing is staged.
    ///
    /// # Safety
    /// The queue contract, and `kernel` takes a list of `N` pairs.
    unsafe fn copy_blocks<const N: usize>(
        &self,
        kernel: &Self::Function,
        copy: &BlockCopy,
        at: &[usize],
    ) -> Outcome {
        let (from, to, bytes) = (at[0], at[at.len() - 1], copy.block_bytes);
        let stretches = bytes.div_ceil(STRETCH);
        let most_threads = if copy.is_pinned { THREADS_FOR_PINNED } else { usize::MAX };
        let mut list = [[0u32; 2]; N];
        for pairs in copy.pairs.chunks(N) {
            list[..pairs.len()].copy_from_slice(pairs);
            let warps = pairs.len() * stretches;
            let grid = covering(most_threads.min(32 * warps));
            // SAFETY: the kernel touches only the blocks of these pairs.
            unsafe { launch!(self, kernel, grid, from, to, bytes, stretches, warps, list)? };
        }
        Ok(())
    }

    /// # Safety
    /// The queue contract.
    unsafe fn copy_by_kernel(&self, from: usize, to: usize, bytes: usize) -> Outcome {
        let kernel = &self.kernels()?.copy;
        // SAFETY: the caller's promise.
        unsafe { launch!(self, kernel, self.resident(bytes / 16), from, to, bytes) }
    }

    /// A host function could wait too, but would hold up those of other streams.
    ///
    /// # Safety
    /// `flag` is the device's address of a word that stays mapped until the kernel has ended.
    unsafe fn wait_by_kernel(&self, flag: usize) -> Outcome {
        let kernel = &self.kernels()?.wait_for_flag;
        // SAFETY: the caller's promise.
        unsafe { launch!(self, kernel, Grid::new([1; 3], [1; 3]), flag) }
    }

    /// # Safety
    /// The queue contract, for `len` elements at `to`.
    unsafe fn fill(&self, to: usize, len: usize, element: &[u8]) -> Outcome {
        let kernels = self.kernels()?;
        let bytes = len * element.len();
        let repeats = |size: &usize| {
            to.is_multiple_of(*size)
                && element.chunks(*size).all(|word| Some(word) == element.get(..*size))
        };
        if let Some(size) = [8, 4, 2, 1].into_iter().find(repeats) {
            let mut word = [0; 8];
            word[..size].copy_from_slice(&element[..size]);
            let kernel = &kernels.fill[size.ilog2() as usize];
            // SAFETY: the same bytes, seen as aligned words.
            return unsafe {
                launch!(
                    self,
                    kernel,
                    covering(bytes / 32),
                    to,
                    bytes / size,
                    u64::from_le_bytes(word)
                )
            };
        }
        for (index, part) in element.chunks(PIECE).enumerate() {
            let mut piece = [0; PIECE];
            piece[..part.len()].copy_from_slice(part);
            let (start, grid) = (to + index * PIECE, self.resident(len * part.len()));
            // SAFETY: the kernel writes one part of each element.
            unsafe {
                launch!(
                    self,
                    &kernels.fill_piece,
                    grid,
                    start,
                    len,
                    element.len(),
                    part.len(),
                    piece
                )?
            };
        }
        Ok(())
    }

    /// # Safety
    /// The queue contract.
    unsafe fn bias_gradient(
        &self,
        kind: FloatKind,
        shape: &ConvShape,
        parts: usize,
        at: &[usize],
    ) -> Outcome {
        let (kernels, kind, channels) = (self.kernels()?, kind as usize, shape.out_channels);
        let (outer, inner, width) = around_channels(shape);
        let grid = |width, parts| Grid::new([channels.div_ceil(width), parts, 1], [THREADS, 1, 1]);
        let (first, to) = if parts == 1 {
            (&kernels.whole_sums[kind], at[1])
        } else {
            (&kernels.partial_sums[kind], at[2])
        };
        // SAFETY: the workspace holds the partial sums of every channel.
        unsafe {
            launch!(
                self,
                first,
                grid(width, parts),
                at[0],
                to,
                outer,
                channels,
                inner,
                width as u32
            )?;
            if parts == 1 {
                return Ok(());
            }
            launch!(
                self,
                &kernels.final_sums[kind],
                grid(8, 1),
                to,
                at[1],
                parts,
                channels,
                1usize,
                8u32
            )
        }
    }
}

#[cfg(test)]
mod tests {
    use crate::backend::cuda::compiler::{Program, compile};
    use crate::backend::cuda::{libraries, sys::text};

    const FOLDER: &str = "src/backend/cuda/kernels";

    /// NVRTC 12.0 writes the oldest PTX that CUDA 12 knows, which every supported driver can read.
    #[test]
    #[ignore = "needs NVRTC 12.0 in ANABRANCH_LIBRARY_PATH"]
    fn shipped_ptx_is_what_the_source_compiles_to() {
        let compiler = libraries::nvrtc(&crate::Config::from_env().unwrap().library_path).unwrap();
        assert_eq!(compiler.version, [12, 0]);
        let read = |file: &str| std::fs::read_to_string(format!("{FOLDER}/{file}")).unwrap();
        let tiled = [(1, 128), (1, 256), (2, 64), (2, 128), (2, 256), (4, 128), (4, 256)].map(
            |(bytes, dim)| {
                let files = "elements.cuh tensor_cores.cuh sequences.cuh caches.cuh tiled.cu";
                (
                    format!("tiled_{bytes}_{dim}"),
                    files,
                    format!("-arch=compute_80 -DBYTES={bytes} -DDIM={dim}"),
                )
            },
        );
        let others = [
            ("builtin", "builtin.cu", 52),
            ("plain", "elements.cuh finish.cuh plain.cu", 52),
            ("attention", "elements.cuh sequences.cuh attention.cu", 52),
            ("short", "elements.cuh tensor_cores.cuh finish.cuh short.cu", 80),
        ];
        let others =
            others.map(|(name, files, gpu)| (name.into(), files, format!("-arch=compute_{gpu}")));
        for (name, files, options) in others.into_iter().chain(tiled) {
            let source = read("common.cuh") + &String::from_iter(files.split(' ').map(read));
            let options = Vec::from_iter(options.split(' ').chain(["--std=c++17"]).map(Into::into));
            let program =
                Program { source: &source, headers: &[], options: &options, expression: None };
            let ptx = text(&compile(compiler, &program).unwrap().unwrap().ptx) + "\n";
            if std::env::var_os("UPDATE_PTX").is_some() {
                std::fs::write(format!("{FOLDER}/{name}.ptx"), ptx).unwrap();
            } else {
                assert!(ptx == read(&format!("{name}.ptx")), "run UPDATE_PTX=1 scripts/check-cuda");
            }
        }
    }
}
