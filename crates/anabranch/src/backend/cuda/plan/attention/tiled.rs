//! Launches the kernels of `kernels/tiled.cu`, and decides into how many parts they split the keys.

use super::Parameters;
use crate::backend::Problem;
use crate::backend::cuda::builtin::launch;
use crate::backend::cuda::{Launcher, Properties};
use crate::backend::library::{A, B, OUT, PlanArguments, VALUES};
use crate::base::error::Outcome;
use crate::base::grid::Grid;
use crate::base::shape::AttentionShape;

const THREADS: usize = 128;
const TILE: usize = 64;
/// For each module: the size of the cache's elements, the longest head, and the slots of the ring.
const SIZE_CLASSES: [(usize, usize, usize); 7] =
    [(1, 128, 6), (1, 256, 5), (2, 64, 6), (2, 128, 4), (2, 256, 3), (4, 128, 3), (4, 256, 2)];
/// What the kernel has besides the ring.
const STATIC_SHARED_BYTES: usize = 128;

/// So many blocks on each multiprocessor read memory as fast as more would.
const BLOCKS_TO_FILL: usize = 2;
/// The fewest keys that are worth a part, and the most that one block should take while others are idle.
const PART_KEYS: (usize, usize) = (2 * TILE, 8192);
const MOST_WORKSPACE: usize = 32 << 20;

/// How the kernels take one shape.
pub(in crate::backend::cuda::plan) struct Tiles {
    pub size_class: usize,
    pub workspace_bytes: usize,
    parts: usize,
    grid: Grid,
}

impl Tiles {
    /// `None` if the kernels cannot take the problem.
    pub fn new(
        gpu: &Properties,
        shape: &AttentionShape,
        problem: &Problem,
        has_workspace: bool,
    ) -> Option<Self> {
        let &AttentionShape { batch, keys, key_heads, dim, .. } = shape;
        let (element, is_wide) = (problem.b_kind.size(), problem.kind.size() == 4);
        let size_class =
            SIZE_CLASSES.iter().position(|class| class.0 == element && dim <= class.1)?;
        let (_, longest, slots) = SIZE_CLASSES[size_class];
        let (shared_bytes, run) = (slots * TILE * longest * element, if is_wide { 16 } else { 64 });
        let (token_len, rows) = (key_heads * dim, shape.queries * (shape.heads / key_heads));
        let (runs, busy_runs) = match shape.is_packed {
            true => (batch + 1 + rows / run, batch.max(rows.div_ceil(run))),
            false => (batch * rows.div_ceil(run), batch * rows.div_ceil(run)),
        };

        let seen = if shape.window > 0 { keys.min(shape.window) } else { keys };
        let to_fill = BLOCKS_TO_FILL * gpu.multiprocessors / (busy_runs * key_heads);
        // Each row has a count of its parts, and each part the row's sums and their total weight.
        let all_rows = shape.query_len() / dim;
        let affordable = (MOST_WORKSPACE / 4 / all_rows).saturating_sub(1) / (dim + 1);
        let parts = to_fill.max(seen.div_ceil(PART_KEYS.1)).min(seen / PART_KEYS.0).min(affordable);
        let parts = if has_workspace { parts.max(1) } else { 1 };
        let workspace_bytes = if parts > 1 { 4 * all_rows * (1 + parts * (dim + 1)) } else { 0 };

        let blocks = runs * key_heads * parts;
        let fits = (dim * element).is_multiple_of(16)
            && is_wide == (element == 4)
            && [A, B, VALUES, OUT].iter().all(|&operand| problem.alignments[operand] >= 16)
            && shared_bytes + STATIC_SHARED_BYTES <= gpu.max_shared_bytes as usize
            && (1..u32::MAX as usize).contains(&(shape.key_len() / token_len))
            && blocks.max(rows).max(token_len * element) <= i32::MAX as usize;
        let grid = Grid::new([blocks, 1, 1], [THREADS, 1, 1]).with_shared_bytes(shared_bytes);
        fits.then_some(Self { size_class, workspace_bytes, parts, grid })
    }

    /// # Safety
    /// The queue contract, for the problem that this was made for and the kernels of its size class.
    pub unsafe fn attend<L: Launcher>(
        &self,
        launcher: &L,
        [attend, join]: &[L::Function; 2],
        shape: &AttentionShape,
        problem: &Problem,
        arguments: &PlanArguments,
    ) -> Outcome {
        let parameters =
            Parameters { parts: self.parts as u32, ..Parameters::new(shape, problem, arguments) };
        let joining = launcher.resident(parameters.rows() * SIZE_CLASSES[self.size_class].1);
        // SAFETY: the caller's promise.
        unsafe {
            launch!(launcher, attend, self.grid, parameters)?;
            if self.parts > 1 { launch!(launcher, join, joining, parameters) } else { Ok(()) }
        }
    }
}
