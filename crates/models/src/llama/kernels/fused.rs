//! The products of a step that has one row, each fused with the layers around it. They are for a GPU,
//! where a library's products and the gaps between small kernels would add a third to such a step.

use anabranch::{Array, Device, Grid, In, Kernel, Out, OwnedView, Result, Stream};

use super::{LlamaFloat, Row, load_early, named};
use crate::llama::LlamaConfig;
use crate::llama::cache::Cache;
use crate::llama::config::Heads;

/// The threads in a block.
pub(super) const THREADS: usize = 128;
/// A thread loads so many packets of 16 bytes from each of its two rows at once.
pub(super) const DEPTH: usize = 4;

type Project<T> = (In<Row>, In<f32>, In<T>, In<T>, In<T>, Out<T>, Out<T>, Out<T>, f32);
type Normed<T> = (In<T>, In<T>, In<T>, Out<T>, f32);
type Add<T> = (In<T>, In<T>, Out<T>);

/// The kernels read a matrix before they wait for earlier work. So each method needs the promise that
/// no unfinished work writes its matrix.
pub(in crate::llama) struct Fused<T: LlamaFloat> {
    hidden: usize,
    intermediate: usize,
    vocabulary: usize,
    heads: Heads,
    epsilon: f32,
    project: Kernel<Project<T>>,
    add_attention: Kernel<Add<T>>,
    gate: Kernel<Normed<T>>,
    add_mlp: Kernel<Add<T>>,
    logits: Kernel<Normed<T>>,
}

impl<T: LlamaFloat> Fused<T> {
    pub fn load(device: &Device, config: &LlamaConfig) -> Result<Self> {
        let &LlamaConfig { hidden, intermediate, vocabulary, heads, .. } = config;
        // SAFETY: each kernel waits before it touches any operand but its matrix.
        unsafe {
            Ok(Self {
                hidden,
                intermediate,
                vocabulary,
                heads,
                epsilon: config.norm_epsilon,
                project: load_early(|| named::<T, _>(device, config, "project"))?,
                add_attention: load_early(|| named::<T, _>(device, config, "add_attention"))?,
                gate: load_early(|| named::<T, _>(device, config, "gate"))?,
                add_mlp: load_early(|| named::<T, _>(device, config, "add_mlp"))?,
                logits: load_early(|| named::<T, _>(device, config, "logits"))?,
            })
        }
    }

    /// Norms `x`, projects it, and turns the queries and keys. Returns the queries, and stores the keys
    /// and values in the cache.
    ///
    /// # Safety
    /// The promise for the matrix, and the cache has the row's slot.
    pub unsafe fn project(
        &self,
        stream: &Stream,
        (row, frequencies): (&Array<Row>, &Array<f32>),
        x: &Array<T>,
        [norm, matrix]: [&OwnedView<T>; 2],
        Cache { keys, values }: &mut Cache<T>,
    ) -> Result<Array<T>> {
        assert!(row.len() == 1 && frequencies.len() == self.heads.dim / 2);
        assert_eq!(norm.len(), x.len());
        let grid = self.grid(x, matrix, [self.heads.qkv_len(), self.hidden]);
        let mut q = stream.alloc(self.heads.query_len())?;
        let arguments = (row, frequencies, x, norm, matrix, &mut q, keys, values, self.epsilon);
        // SAFETY: the caller's promise and the lengths above. Each team writes its own pair.
        unsafe { stream.launch(&self.project, grid, arguments)? };
        Ok(q)
    }

    /// `x += attended · matrixᵀ`.
    ///
    /// # Safety
    /// The promise for the matrix.
    pub unsafe fn add_attention(
        &self,
        stream: &Stream,
        attended: &Array<T>,
        matrix: &OwnedView<T>,
        x: &mut Array<T>,
    ) -> Result<()> {
        assert_eq!(x.len(), self.hidden);
        let grid = self.grid(attended, matrix, [self.hidden, self.heads.query_len()]);
        // SAFETY: the caller's promise and the lengths above. Each team writes its own pair.
        unsafe { stream.launch(&self.add_attention, grid, (attended, matrix, x)) }
    }

    /// Adds to `x` what the layer's MLP makes of it.
    ///
    /// # Safety
    /// The promise for both matrices.
    pub unsafe fn add_mlp(
        &self,
        stream: &Stream,
        [norm, gate_up, down]: [&OwnedView<T>; 3],
        x: &mut Array<T>,
    ) -> Result<()> {
        assert_eq!(norm.len(), x.len());
        let mut gated = stream.alloc(self.intermediate)?;
        // SAFETY: the caller's promise and the lengths that are checked. Each team writes its own results.
        unsafe {
            let grid = self.grid(x, gate_up, [2 * self.intermediate, self.hidden]);
            stream.launch(&self.gate, grid, (&*x, norm, gate_up, &mut gated, self.epsilon))?;
            let grid = self.grid(&gated, down, [self.hidden, self.intermediate]);
            stream.launch(&self.add_mlp, grid, (&gated, down, x))
        }
    }

    /// Norms `x`, and gives its logits.
    ///
    /// # Safety
    /// The promise for the matrix.
    pub unsafe fn logits(
        &self,
        stream: &Stream,
        x: &Array<T>,
        [norm, matrix]: [&OwnedView<T>; 2],
    ) -> Result<Array<T>> {
        assert_eq!(norm.len(), x.len());
        let grid = self.grid(x, matrix, [self.vocabulary, self.hidden]);
        let mut y = stream.alloc(self.vocabulary)?;
        // SAFETY: the caller's promise and the lengths above. Each team writes its own pair.
        unsafe { stream.launch(&self.logits, grid, (x, norm, matrix, &mut y, self.epsilon))? };
        Ok(y)
    }

    /// A team for each pair of rows, wide enough to load them at once if a block is.
    fn grid(&self, x: &Array<T>, matrix: &OwnedView<T>, [rows, len]: [usize; 2]) -> Grid {
        assert!(x.len() == len && matrix.len() == rows * len);
        let width = (len * size_of::<T>()).div_ceil(16 * DEPTH);
        let width = width.next_power_of_two().clamp(32, THREADS);
        let teams = THREADS / width;
        Grid::new([rows.div_ceil(2 * teams), 1, 1], [width, teams, 1])
    }
}
