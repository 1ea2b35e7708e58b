//! Kernels from NVIDIA's compiler and from Triton: those of `kernels.cu` and `kernels.py`.

use std::path::PathBuf;

use crate::Case;
use crate::inputs::{self, Fill};

/// Those of `kernels.py`.
const ROWS: usize = 128;
const DIM: usize = 64;
const COLUMNS: usize = 100;

fn read(file: &str) -> String {
    let folder = PathBuf::from(std::env::var_os("PTX_KERNELS").expect("PTX_KERNELS is not set"));
    std::fs::read_to_string(folder.join(file)).unwrap()
}

pub(crate) fn cases() -> Vec<Case> {
    let case = |file: &str,
                kernel: &str,
                [blocks, threads]: [u32; 2],
                fill: Fill,
                [x_len, y_len]: [usize; 2]| Case {
        name: format!("{kernel} of {file}"),
        text: read(file),
        kernel: kernel.into(),
        blocks,
        threads,
        shared_bytes: 0,
        is_cooperative: kernel == "whole_grid",
        x: inputs::words(kernel, x_len, |_| fill),
        y_len,
        tolerance: None,
    };
    let mut cases = Vec::new();
    for file in ["optimised.ptx", "debug.ptx"] {
        for kernel in [
            "tiles",
            "large_tiles",
            "whole_grid",
            "pipelined",
            "arrive_and_wait",
            "linked_list",
            "cub_block",
            "early_exit",
        ] {
            cases.push(case(file, kernel, [6, 128], Fill::Bits, [4096, 768]));
        }
        cases.push(case(file, "fragments", [1, 128], Fill::Whole("f16"), [1024, 1024]));
    }
    // On an H200 this one does not give what its optimised form gives.
    cases.retain(|case| case.name != "whole_grid of debug.ptx");
    let triton = [
        ("matmul", 4, "f16", 3 * ROWS * DIM, ROWS * ROWS, 1e-5),
        ("softmax", ROWS, "f32", ROWS * COLUMNS, ROWS * COLUMNS, 1e-6),
        ("attention", 2, "f16", 3 * ROWS * DIM / 2, ROWS * DIM, 1e-3),
    ];
    for (kernel, blocks, of, x_len, y_len, most) in triton {
        let case = case(
            &format!("{kernel}.ptx"),
            kernel,
            [blocks as u32, 128],
            Fill::Real(of),
            [x_len, y_len],
        );
        let shared_bytes = read(&format!("{kernel}.shared")).parse().unwrap();
        cases.push(Case { shared_bytes, tolerance: Some((Fill::Real("f32"), most)), ..case });
    }
    cases
}

/// What one of Triton's kernels should give.
pub(crate) fn by_plain_loops(case: &Case) -> Vec<u32> {
    let halves: Vec<_> = case.x.iter().flat_map(|&word| Fill::Real("f16").numbers(word)).collect();
    let dot = |x: &[f64], y: &[f64]| x.iter().zip(y).map(|(x, y)| x * y).sum::<f64>();
    let softmax = |row: Vec<f64>| {
        row.iter().map(|x| x.exp() / row.iter().map(|x| x.exp()).sum::<f64>()).collect::<Vec<_>>()
    };
    let results: Vec<f64> = match &case.kernel[..] {
        "matmul" => {
            let rows: Vec<_> = halves.chunks(3 * DIM).collect();
            (0..ROWS * ROWS).map(|at| dot(rows[at / ROWS], rows[ROWS + at % ROWS])).collect()
        }
        "softmax" => case
            .x
            .chunks(COLUMNS)
            .flat_map(|row| softmax(row.iter().map(|&word| f32::from_bits(word).into()).collect()))
            .collect(),
        _ => {
            let rows: Vec<_> = halves.chunks(DIM).collect();
            let of_query = |query: usize| {
                let weights = softmax(
                    (0..=query).map(|key| dot(rows[query], rows[ROWS + key]) / 8.0).collect(),
                );
                let column = |at| {
                    (0..=query).map(|key| weights[key] * rows[2 * ROWS + key][at]).sum::<f64>()
                };
                (0..DIM).map(column).collect::<Vec<_>>()
            };
            (0..ROWS).flat_map(of_query).collect()
        }
    };
    results.into_iter().map(|result| (result as f32).to_bits()).collect()
}
