//! The layers that are not matrix products. Each has CUDA source in `kernels.cu`, which is
//! compiled for the model's sizes, and a body for the CPU in `cpu.rs`. [`fused`] is for one row on a GPU.

mod cpu;
mod fused;

use anabranch::{
    Array, Device, ErrorKind, Float, Grid, In, Kernel, KernelBuilder, Out, OwnedView, Pod, Result,
    Signature, Stream, Zeroable, bf16,
};

pub(super) use self::fused::Fused;
use super::LlamaConfig;
use super::cache::{Cache, PAGE};
use super::config::Heads;

/// The threads in a block.
const THREADS: usize = 256;
/// `argmax` cuts a row of logits into this many parts, so that one row can fill a GPU.
const PARTS: usize = 64;
/// What `argmax` gives for logits that are not all finite.
pub(super) const NO_TOKEN: u32 = u32::MAX;

/// A type in which a [`Llama`](super::Llama) stores weights and activations: `f32` or `bf16`.
/// Sums are always made in `f32`.
pub trait LlamaFloat: Float + Convert {}

impl LlamaFloat for f32 {}
impl LlamaFloat for bf16 {}

/// Other crates cannot name this, which seals [`LlamaFloat`].
pub trait Convert: Copy {
    fn narrow(value: f32) -> Self;
    fn wide(self) -> f32;
    fn from_bf16(value: bf16) -> Self;
}

impl Convert for f32 {
    fn narrow(value: f32) -> Self {
        value
    }

    #[inline]
    fn wide(self) -> f32 {
        self
    }

    #[inline]
    fn from_bf16(value: bf16) -> Self {
        value.wide()
    }
}

impl Convert for bf16 {
    #[inline]
    fn narrow(value: f32) -> Self {
        Self::from_f32(value)
    }

    /// Has no branch, unlike `to_f32`, and so vectorises.
    #[inline]
    fn wide(self) -> f32 {
        f32::from_bits(u32::from(self.to_bits()) << 16)
    }

    #[inline]
    fn from_bf16(value: bf16) -> Self {
        value
    }
}

/// A token to run through the network.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Row {
    /// The vocabulary's size plus `n` stands for the last step's `n`th token, which is still on the device.
    pub token: u32,
    /// The length of its sequence before it.
    pub position: u32,
    /// The place of its key and value in the cache, counted in tokens.
    pub slot: u32,
}

/// The likeliest token in a part of the vocabulary.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
struct Candidate {
    /// Infinity if any logit of the part is not finite.
    logit: f32,
    token: u32,
}

impl Candidate {
    const NONE: Self = Self { logit: f32::NEG_INFINITY, token: 0 };

    fn or_greater(self, other: Self) -> Self {
        if other.logit > self.logit { other } else { self }
    }
}

type RmsNorm<T> = (In<T>, In<T>, Out<T>, f32);
type Embed<T> = (In<Row>, In<u32>, In<T>, Out<T>);
type Rotate<T> = (In<Row>, In<f32>, In<T>, Out<T>, Out<T>, Out<T>);
type Attend<T> = (In<Row>, In<u32>, In<T>, In<T>, In<T>, Out<T>);

pub(super) struct Kernels<T: LlamaFloat> {
    hidden: usize,
    intermediate: usize,
    vocabulary: usize,
    heads: Heads,
    epsilon: f32,
    embed: Kernel<Embed<T>>,
    gather: Kernel<(In<u32>, In<T>, Out<T>)>,
    rms_norm: Kernel<RmsNorm<T>>,
    rotate: Kernel<Rotate<T>>,
    attend: Kernel<Attend<T>>,
    swiglu: Kernel<(In<T>, Out<T>)>,
    argmax: Kernel<(In<T>, Out<Candidate>)>,
    pick: Kernel<(In<Candidate>, Out<u32>)>,
}

impl<T: LlamaFloat> Kernels<T> {
    pub fn load(device: &Device, config: &LlamaConfig) -> Result<Self> {
        let &LlamaConfig { hidden, intermediate, vocabulary, heads, .. } = config;
        let attend = || {
            named::<T, Attend<T>>(device, config, "attend").cpu(
                move |(rows, table, q, keys, values, y)| {
                    cpu::attend(heads, rows[0], table, q, [keys, values], y)
                },
            )
        };
        let argmax = || {
            named::<T, (In<T>, Out<Candidate>)>(device, config, "argmax")
                .cpu(move |(logits, best)| cpu::argmax(vocabulary, logits, best))
        };
        Ok(Self {
            hidden,
            intermediate,
            vocabulary,
            heads,
            epsilon: config.norm_epsilon,
            embed: named::<T, Embed<T>>(device, config, "embed")
                .cpu(move |(rows, likeliest, all, x)| cpu::embed(hidden, rows, likeliest, all, x))
                .load()?,
            gather: named::<T, (In<u32>, In<T>, Out<T>)>(device, config, "gather")
                .cpu(move |(rows, x, y)| cpu::gather(hidden, rows, x, y))
                .load()?,
            rms_norm: named::<T, RmsNorm<T>>(device, config, "rms_norm")
                .cpu(|(x, weights, y, epsilon)| cpu::rms_norm(x, weights, y, epsilon))
                .load()?,
            rotate: named::<T, Rotate<T>>(device, config, "rotate")
                .cpu(move |(rows, frequencies, qkv, q, keys, values)| {
                    cpu::rotate(heads, rows, frequencies, qkv, q, [keys, values])
                })
                .load()?,
            // SAFETY: it waits before it touches any operand.
            attend: unsafe { load_early(attend)? },
            swiglu: named::<T, (In<T>, Out<T>)>(device, config, "swiglu")
                .cpu(move |(gate_up, y)| cpu::swiglu(intermediate, gate_up, y))
                .load()?,
            // SAFETY: so does this.
            argmax: unsafe { load_early(argmax)? },
            pick: named::<T, (In<Candidate>, Out<u32>)>(device, config, "pick")
                .cpu(|(parts, tokens)| cpu::pick(parts, tokens))
                .load()?,
        })
    }

    /// Each row's vector from the embedding. [`NO_TOKEN`] in `likeliest` gives that of the last token.
    ///
    /// # Safety
    /// The embedding has the whole vocabulary, and each row's token is in that or is a place in `likeliest`.
    pub unsafe fn embed(
        &self,
        stream: &Stream,
        rows: &Array<Row>,
        likeliest: &Array<u32>,
        embedding: &OwnedView<T>,
    ) -> Result<Array<T>> {
        let (mut x, grid) = (stream.alloc(rows.len() * self.hidden)?, grid(rows.len(), 1));
        // SAFETY: the caller's promise, and `x` has a vector for each row.
        unsafe { stream.launch(&self.embed, grid, (rows, likeliest, embedding, &mut x))? };
        Ok(x)
    }

    /// Some of the hidden states in `x`.
    pub fn gather(&self, stream: &Stream, rows: &[u32], x: &Array<T>) -> Result<Array<T>> {
        assert!(rows.iter().all(|&row| (row as usize) < x.len() / self.hidden));
        let (mut y, grid) = (stream.alloc(rows.len() * self.hidden)?, grid(rows.len(), 1));
        // SAFETY: `x` has each of the rows, and `y` has a vector for each.
        unsafe { stream.launch(&self.gather, grid, (&stream.array_from(rows)?, x, &mut y))? };
        Ok(y)
    }

    /// Divides each row by its root mean square, and multiplies it by `weights`.
    pub fn rms_norm(
        &self,
        stream: &Stream,
        x: &Array<T>,
        weights: &OwnedView<T>,
    ) -> Result<Array<T>> {
        assert_eq!(weights.len(), self.hidden);
        let (mut y, grid) = (stream.alloc(x.len())?, grid(x.len() / self.hidden, 1));
        // SAFETY: each block has a whole row of `x` and of `y`, and reads as many weights.
        unsafe { stream.launch(&self.rms_norm, grid, (x, weights, &mut y, self.epsilon))? };
        Ok(y)
    }

    /// Turns queries and keys by their positions. Returns the queries, and stores the keys and
    /// values in the cache.
    ///
    /// # Safety
    /// The cache has each row's slot, and no two rows have the same.
    pub unsafe fn rotate(
        &self,
        stream: &Stream,
        rows: &Array<Row>,
        frequencies: &Array<f32>,
        qkv: &Array<T>,
        Cache { keys, values }: &mut Cache<T>,
    ) -> Result<Array<T>> {
        let heads = self.heads;
        assert!(qkv.len() == rows.len() * heads.qkv_len() && frequencies.len() == heads.dim / 2);
        let mut q = stream.alloc(rows.len() * heads.query_len())?;
        let grid = grid(rows.len(), (heads.qkv_len() / 2).div_ceil(THREADS));
        // SAFETY: the caller's promise and the lengths above. Each thread writes its own pair.
        unsafe {
            stream.launch(&self.rotate, grid, (rows, frequencies, qkv, &mut q, keys, values))?
        };
        Ok(q)
    }

    /// The attention of a step that has one row. Unlike the library's, it starts early, and it reads the length
    /// from the row, so a step need upload nothing else.
    ///
    /// # Safety
    /// The table has a page of the cache for each position up to the row's.
    pub unsafe fn attend(
        &self,
        stream: &Stream,
        row: &Array<Row>,
        table: &Array<u32>,
        q: &Array<T>,
        Cache { keys, values }: &Cache<T>,
    ) -> Result<Array<T>> {
        assert!(row.len() == 1 && q.len() == self.heads.query_len());
        let (mut y, grid) = (stream.alloc(q.len())?, grid(1, self.heads.query));
        // SAFETY: the caller's promise. Each block has one head of `q` and of `y`.
        unsafe { stream.launch(&self.attend, grid, (row, table, q, keys, values, &mut y))? };
        Ok(y)
    }

    /// `silu(gate) · up`, from rows that hold the gates and then the ups.
    pub fn swiglu(&self, stream: &Stream, gate_up: &Array<T>) -> Result<Array<T>> {
        let rows = gate_up.len() / (2 * self.intermediate);
        let mut y = stream.alloc(rows * self.intermediate)?;
        let grid = grid(rows, (self.intermediate * size_of::<T>()).div_ceil(16 * THREADS));
        // SAFETY: both arrays have `rows` whole rows, and each thread writes its own packets.
        unsafe { stream.launch(&self.swiglu, grid, (gate_up, &mut y))? };
        Ok(y)
    }

    /// Writes the likeliest token of each row of logits to the start of `tokens`, and the lowest of those that tie.
    pub fn argmax(
        &self,
        stream: &Stream,
        logits: &Array<T>,
        tokens: &mut Array<u32>,
    ) -> Result<()> {
        let rows = logits.len() / self.vocabulary;
        let (mut parts, mut tokens) = (stream.alloc(rows * PARTS)?, tokens.slice_mut(..rows)?);
        // SAFETY: each block reads within a whole row, and writes one candidate or one token.
        unsafe {
            stream.launch(&self.argmax, grid(rows, PARTS), (logits, &mut parts))?;
            stream.launch(&self.pick, Grid::new([rows, 1, 1], [32, 1, 1]), (&parts, &mut tokens))
        }
    }
}

fn named<'a, T, S: Signature>(
    device: &'a Device,
    config: &LlamaConfig,
    name: &'a str,
) -> KernelBuilder<'a, S> {
    let constants = [
        ("VALUE_BYTES", size_of::<T>()),
        ("HIDDEN", config.hidden),
        ("INTERMEDIATE", config.intermediate),
        ("VOCABULARY", config.vocabulary),
        ("QUERY_HEADS", config.heads.query),
        ("KEY_HEADS", config.heads.key),
        ("HEAD_DIM", config.heads.dim),
        ("PAGE", PAGE),
        ("NO_TOKEN", NO_TOKEN as usize),
        ("PARTS", PARTS),
        ("THREADS", THREADS),
        ("PRODUCT_THREADS", fused::THREADS),
        ("DEPTH", fused::DEPTH),
    ];
    let source = concat!(include_str!("kernels.cu"), include_str!("fused.cu"));
    let kernel = device.kernel(name).cuda(source);
    constants.iter().fold(kernel, |kernel, (name, n)| kernel.option(format!("-D{name}={n}")))
}

/// Loads a kernel that starts early on the GPUs that can do so.
///
/// # Safety
/// That of [`KernelBuilder::start_early`].
unsafe fn load_early<'a, S: Signature>(
    kernel: impl Fn() -> KernelBuilder<'a, S>,
) -> Result<Kernel<S>> {
    // SAFETY: the caller's promise.
    match unsafe { kernel().start_early() }.load() {
        Err(error) if matches!(error.kind(), ErrorKind::Unsupported { .. }) => kernel().load(),
        loaded => loaded,
    }
}

fn grid(rows: usize, blocks_per_row: usize) -> Grid {
    Grid::new([rows, blocks_per_row, 1], [THREADS, 1, 1])
}
