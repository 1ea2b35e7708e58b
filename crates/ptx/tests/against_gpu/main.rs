//! Compares the machine with a GPU on random inputs.
//!
//! `digests.txt` has a digest of what an H200 gave for each case whose result is exact, so that part needs no
//! GPU. The cases of `compiled.rs` need the PTX that `scripts/check-kernels` makes, in the folder that
//! `PTX_KERNELS` names. On a GPU, `UPDATE_DIGESTS=FILE` writes the digests anew.

mod compiled;
mod driver;
mod inputs;
mod scalars;
mod tensors;

use std::sync::Arc;

use anabranch_ptx::{Heap, Launch, Marks, Module, Operand, Role};
use inputs::Fill;
use rayon::prelude::*;

/// One launch of a kernel that reads an array of words, and writes another that starts as zeros.
struct Case {
    name: String,
    text: String,
    kernel: String,
    blocks: u32,
    threads: u32,
    shared_bytes: usize,
    is_cooperative: bool,
    x: Vec<u32>,
    y_len: usize,
    /// If the results are not exact: how they are packed, and how far apart two may be.
    tolerance: Option<(Fill, f64)>,
}

impl Case {
    /// A kernel for blocks of one warp. Each thread has 32 words of `x` in `%a0`…, and `%o0`… go to its words of `y`.
    /// `%x` and `%y` point to the block's words, and `%t` is the lane. `fill` takes a word's place among those.
    fn of_warp(name: &str, body: &str, blocks: u32, fill: impl Fn(usize) -> Fill) -> Self {
        let each = |line: &dyn Fn(usize) -> String| (0..32).map(line).collect::<String>();
        let (loads, zeros) = (
            each(&|n| format!("ld.global.b32 %a{n}, [%xt+{}];", 4 * n)),
            each(&|n| format!("mov.b32 %o{n}, 0;")),
        );
        let stores = each(&|n| {
            if body.contains(&format!("%o{n}")) {
                format!("st.global.b32 [%yt+{}], %o{n};", 4 * n)
            } else {
                String::new()
            }
        });
        let text = format!(
            ".version 8.7\n.target sm_90\n.address_size 64\n.visible .entry k(.param .u64 x, .param .u64 y) {{
            .reg .pred %p<4>; .reg .b16 %h<8>; .reg .b32 %a<32>, %o<32>, %r<32>, %t; .reg .b64 %d<32>, %x, %y, %xt, %yt;
            .shared .align 128 .b8 tile[4096];
            ld.param.u64 %x, [x]; ld.param.u64 %y, [y]; mov.u32 %t, %ctaid.x; mad.wide.u32 %x, %t, 4096, %x; mad.wide.u32 %y, %t, 4096, %y;
            mov.u32 %t, %tid.x; mad.wide.u32 %xt, %t, 128, %x; mad.wide.u32 %yt, %t, 128, %y;\n{loads}\n{zeros}\n{body}\n{stores}\nret; }}\n"
        );
        let (x, y_len) = (
            inputs::words(name, 1024 * blocks as usize, |at| fill(at % 1024)),
            1024 * blocks as usize,
        );
        Self {
            name: name.into(),
            text,
            kernel: "k".into(),
            blocks,
            threads: 32,
            shared_bytes: 0,
            is_cooperative: false,
            x,
            y_len,
            tolerance: None,
        }
    }

    /// With all the checks, none of which may find anything.
    fn on_cpu(&self, shuffle: Option<u64>) -> Vec<u32> {
        let module = Arc::new(Module::parse(self.text.clone()).unwrap());
        let kernel =
            module.kernel(&self.kernel).unwrap_or_else(|error| panic!("{}: {error}", self.name));
        let mut memory = vec![0; self.x.len().next_multiple_of(64) + self.y_len + 64];
        let start = memory.as_ptr().align_offset(256);
        memory[start..][..self.x.len()].copy_from_slice(&self.x);
        let (base, middle) =
            (memory.as_mut_ptr().expose_provenance(), start + self.x.len().next_multiple_of(64));
        let operands =
            [(0, start, self.x.len()), (1, middle, self.y_len)].map(|(parameter, first, len)| {
                Operand {
                    address: base + 4 * first,
                    bytes: 4 * len,
                    is_written: parameter == 1,
                    parameter,
                    role: Role::Argument(parameter),
                    blocks: None,
                }
            });
        let ([x, y], marks, heap) =
            (operands.map(|one| one.address.to_le_bytes()), Marks::default(), Heap::default());
        let launch = Launch {
            blocks: [self.blocks, 1, 1],
            threads: [self.threads, 1, 1],
            shared_bytes: self.shared_bytes,
            is_cooperative: self.is_cooperative,
            // Triton adds pointers to scratch memory, which these kernels do not use.
            arguments: &[&x[..], &y, &[0; 8], &[0; 8]][..kernel.parameter_sizes().len()],
            operands: &operands,
            finds_races: true,
            marks: Some(&marks),
            heap: Some(&heap),
            shuffle,
            ..Launch::default()
        };
        // SAFETY: the operands are disjoint parts of `memory`, which nothing else uses meanwhile.
        unsafe { kernel.run(&launch) }.unwrap_or_else(|fault| panic!("{}: {fault}", self.name));
        let unset =
            marks.first_unset(operands[1].address..operands[1].address + operands[1].bytes, false);
        assert_eq!(unset.map(|(_, mark)| marks.origin(mark)), None, "{}", self.name);
        memory[middle..][..self.y_len].to_vec()
    }

    /// Describes the first word in which two results differ.
    fn difference(&self, ours: &[u32], theirs: &[u32]) -> Option<String> {
        let differs = |&at: &usize| match self.tolerance {
            None => ours[at] != theirs[at],
            Some((fill, most)) => fill
                .numbers(ours[at])
                .zip(fill.numbers(theirs[at]))
                .any(|(x, y)| (x - y).abs() > most * y.abs().max(1.0) || x.is_nan()),
        };
        let (at, count) = ((0..ours.len()).find(differs)?, (0..ours.len()).filter(differs).count());
        let inputs = self.x.get(at / 32 * 32..at / 32 * 32 + 4);
        Some(format!(
            "{}: {count} words differ. Word {at} is {:#x}, not {:#x}, from {inputs:x?}",
            self.name, ours[at], theirs[at]
        ))
    }

    fn digest(&self, y: &[u32]) -> String {
        let hash = y.iter().fold(0u64, |hash, &word| {
            (hash ^ u64::from(word)).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(29)
        });
        format!("{hash:016x} {}", self.name)
    }
}

fn instructions() -> Vec<Case> {
    [scalars::cases(), tensors::cases()].into_iter().flatten().collect()
}

#[track_caller]
fn check_digests(cases: &[Case]) {
    let known: std::collections::HashSet<_> = include_str!("digests.txt").lines().collect();
    let exact = cases.iter().filter(|case| case.tolerance.is_none());
    let digests =
        exact.flat_map(|case| [None, Some(1)].map(|shuffle| case.digest(&case.on_cpu(shuffle))));
    let wrong: Vec<_> = digests.filter(|digest| !known.contains(&digest[..])).collect();
    assert!(wrong.is_empty(), "{wrong:#?}");
}

#[test]
fn instructions_give_what_a_gpu_gave() {
    check_digests(&instructions());
}

#[test]
#[ignore = "needs PTX_KERNELS"]
fn compiled_kernels_give_what_a_gpu_gave_and_what_plain_loops_do() {
    let cases = compiled::cases();
    check_digests(&cases);
    for case in cases.iter().filter(|case| case.tolerance.is_some()) {
        assert_eq!(case.difference(&case.on_cpu(None), &compiled::by_plain_loops(case)), None);
    }
}

#[test]
#[ignore = "needs a GPU and PTX_KERNELS"]
fn gpu_only_the_machine_equals_the_gpu() {
    let (gpu, cases) = (
        driver::Gpu::open(),
        [instructions(), compiled::cases()].into_iter().flatten().collect::<Vec<_>>(),
    );
    // The driver's compiler takes most of the time.
    let results: Vec<_> = cases.par_iter().map(|case| gpu.run(case)).collect();
    if let Some(file) = std::env::var_os("UPDATE_DIGESTS") {
        let exact = cases.iter().zip(&results).filter(|one| one.0.tolerance.is_none());
        std::fs::write(&file, exact.map(|(case, y)| case.digest(y) + "\n").collect::<String>())
            .unwrap();
    }
    let wrong: Vec<_> = cases
        .iter()
        .zip(&results)
        .filter_map(|(case, y)| case.difference(&case.on_cpu(None), y))
        .collect();
    println!("{} cases", cases.len());
    assert!(wrong.is_empty(), "{wrong:#?}");
}
