//! Runs our routines for tensor cores on the PTX machine. A probe judges them, as it does the CPU's routines.

use std::collections::HashMap;
use std::ffi::c_void;
use std::sync::Arc;

use anabranch_ptx::{Kernel, Mark, Module};
use fastrand::Rng;

use super::{Machine, WORKSPACE, on_cpu};
use crate::backend::cuda::plan::attention::tiled::Tiles;
use crate::backend::cuda::plan::{own, short};
use crate::backend::cuda::{Builtins, Launcher, Properties};
use crate::backend::library::{B, KEY_LENS, VALUES};
use crate::backend::random_problems::{attending, attention_shape, make_up_sequences, problem};
use crate::backend::{Problem, Work};
use crate::base::error::{Outcome, unsupported};
use crate::base::grid::Grid;
use crate::base::memory::slice;
use crate::base::shape::ElementKind::{self, Bf16, E4m3, F16, F32};
use crate::base::shape::{AttentionShape, MatmulShape, MatrixShape};

const MULTIPROCESSORS: usize = 16;

impl Launcher for Machine {
    type Function = Kernel;

    fn kernels(&self) -> Outcome<&Builtins<Kernel>> {
        Err(unsupported("these routines use no built-in"))
    }

    fn multiprocessors(&self) -> usize {
        MULTIPROCESSORS
    }

    unsafe fn launch(&self, kernel: &Kernel, grid: &Grid, parameters: &[*const c_void]) -> Outcome {
        // SAFETY: the caller's promise.
        unsafe { self.run(kernel, grid, parameters) };
        Ok(())
    }
}

fn load(module: usize, kind: ElementKind) -> [Kernel; 2] {
    let (text, names) = own::code(module, kind);
    let module = Arc::new(Module::parse(text).unwrap());
    names.map(|name| module.kernel(name).unwrap())
}

#[test]
fn short_products_agree_with_the_cpu() {
    let mut rng = Rng::with_seed(3);
    for kind in [Bf16, F16] {
        let kernels = load(0, kind);
        for round in 0..8 {
            let [m, n, batch] = [17, 40, 3].map(|most| rng.usize(1..most));
            // The long sums go round the ring of a warp more than once.
            let k = 8 * rng.usize(if round < 2 { 500..700 } else { 1..40 });
            let [a, b, c] = [[m, k], [n, k], [m, n]].map(|[rows, columns]| {
                let leading = columns + 8 * rng.usize(..2);
                MatrixShape { rows, columns, leading, stride: rows * leading }
            });
            let shape =
                MatmulShape { m, n, k, batch, transpose_a: false, transpose_b: true, a, b, c };
            // A result of 16 bits would be judged in many rounds.
            let result_kind = if round < 6 { F32 } else { kind };
            let epilogue = problem(&mut rng, [kind, kind, F32]);
            let (work, alignments) = (Work::Matmul(shape), [16; _]);
            let problem = &Problem { work, result_kind, alignments, ..epilogue };
            assert!(short::suits(&shape, problem));
            let machine = Machine::new(problem);
            assert!(machine.passes(|arguments| on_cpu(problem, arguments)), "{problem:?}");
            // SAFETY: the operands are the machine's.
            let multiply = |call: &_| unsafe { short::multiply(&machine, &kernels, problem, call) };
            assert!(machine.passes(multiply), "{problem:?}");
        }
    }
}

/// Marks the keys and values past each sequence's length as unset, if the cache is dense.
fn unset_unused_keys(machine: &Machine, shape: &AttentionShape, problem: &Problem) {
    let (at, token_bytes) =
        (machine.arguments().at, shape.key_heads * shape.dim * problem.b_kind.size());
    let count = if shape.has_key_lens && !shape.is_paged() { shape.batch } else { 0 };
    // SAFETY: the operand is the machine's, and has a length for each sequence.
    for (index, &len) in unsafe { slice::<u32>(at[KEY_LENS], count) }.iter().enumerate() {
        for cache in [at[B], at[VALUES]] {
            let token = |key| cache + (index * shape.keys + key) * token_bytes;
            machine.marks.mark(token(len as usize)..token(shape.keys), Mark::UNSET);
        }
    }
}

#[test]
fn tiled_attention_agrees_with_the_cpu_in_each_size_class() {
    let gpu = Properties {
        name: "A100".into(),
        capability: (8, 0),
        memory: 0,
        device: 0,
        multiprocessors: MULTIPROCESSORS,
        max_shared_bytes: 163 << 10,
        can_map: true,
    };
    let (mut rng, mut loaded, mut in_parts) = (Rng::with_seed(4), HashMap::new(), 0);
    // The types of the queries and the cache, and the longest head.
    let classes = [
        (Bf16, E4m3, 128),
        (F16, E4m3, 256),
        (Bf16, Bf16, 64),
        (F16, F16, 64),
        (Bf16, Bf16, 128),
        (F16, F16, 256),
        (F32, F32, 128),
        (F32, F32, 256),
    ];
    for round in 0..6 {
        for (kind, b_kind, longest) in classes {
            let mut shape = attention_shape(&mut rng);
            shape.dim = longest - 16 * rng.usize(..3);
            match round % 3 {
                // So many keys are split into parts, and so many rows take all of a block's warps.
                0 => (shape.keys, shape.window) = (rng.usize(260..500), 0),
                1 => shape.queries = rng.usize(17..40),
                _ => {}
            }
            let problem = &Problem { b_kind, scaled: b_kind == E4m3, ..attending(shape, kind) };
            let tiles = Tiles::new(&gpu, &shape, problem, true).unwrap();
            assert!(tiles.workspace_bytes <= WORKSPACE, "{shape:?}");
            in_parts += usize::from(tiles.workspace_bytes > 0);
            let module = 1 + tiles.size_class;
            let kernels = loaded.entry((module, kind)).or_insert_with(|| load(module, kind));

            let machine = Machine::new(problem);
            make_up_sequences(&shape, &machine.arguments(), &mut rng);
            unset_unused_keys(&machine, &shape, problem);
            assert!(machine.passes(|arguments| on_cpu(problem, arguments)), "{problem:?}");
            // SAFETY: the operands and the workspace are the machine's.
            let attend =
                |call: &_| unsafe { tiles.attend(&machine, kernels, &shape, problem, call) };
            assert!(machine.passes(attend), "{problem:?}");
        }
    }
    assert!(in_parts > 4 && (1..8).all(|module| loaded.keys().any(|key| key.0 == module)));
}
