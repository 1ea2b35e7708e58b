//! Which results of a matrix product depend on unset values.
//!
//! An element of `a` spoils one row of the result, and an element of `b` one column.

use anabranch_ptx::Mark;

use super::{Elements, Tracker, inputs, joined};
use crate::backend::Problem;
use crate::backend::library::{A, B, BIAS, OUT, PlanArguments, RESIDUAL, SCALE_A, SCALE_B};
use crate::base::memory::slice;
use crate::base::shape::{ElementKind, MatmulShape, MatrixShape};

/// The place of an element of a matrix in a batch.
fn place(matrix: &MatrixShape, batch: usize, [row, column]: [usize; 2], transpose: bool) -> usize {
    let [row, column] = if transpose { [column, row] } else { [row, column] };
    batch * matrix.stride + row * matrix.leading + column
}

/// # Safety
/// The queue contract, and all the work that the product must follow has finished.
pub(super) unsafe fn follow(
    tracker: &Tracker,
    problem: &Problem,
    shape: &MatmulShape,
    call: &PlanArguments,
) {
    let &MatmulShape { m, n, k, batch, c, .. } = shape;
    let input = inputs(problem, call, "matmul");
    let read = |operand, name, is_used: bool| match is_used {
        true => tracker.read(input(operand, name)),
        false => Elements::default(),
    };
    let has_terms = call.alpha != 0.0 && k > 0;
    let operands = [
        read(A, "`a`", has_terms),
        read(B, "`b`", has_terms),
        read(SCALE_A, "the scale of `a`", has_terms),
        read(SCALE_B, "the scale of `b`", has_terms),
        read(OUT, "`c`, since beta is not zero,", call.beta != 0.0),
        read(BIAS, "the bias", true),
        read(RESIDUAL, "the residual", true),
    ];
    let size = problem.result_kind.size();
    let row_at = |matrix, row| call.at[OUT] + place(&c, matrix, [row, 0], false) * size;
    if operands.iter().all(Elements::are_set) {
        // The gaps between rows keep their marks.
        return match c.span(batch) == batch * m * n {
            true => tracker.set(call.at[OUT]..call.at[OUT] + batch * m * n * size),
            false => (0..batch * m)
                .map(|row| row_at(row / m, row % m))
                .for_each(|start| tracker.set(start..start + n * size)),
        };
    }

    let [a, b, scale_a, scale_b, old, bias, residual] = &operands;
    // SAFETY: the caller's promise, and the factors are of bytes.
    let integers = (problem.kind == ElementKind::I8).then(|| unsafe {
        [A, B].map(|operand| slice::<i8>(call.at[operand], input(operand, "").len))
    });
    for matrix in 0..batch {
        let in_a = |row, term| place(&shape.a, matrix, [row, term], shape.transpose_a);
        let in_b = |term, column| place(&shape.b, matrix, [term, column], shape.transpose_b);
        let terms = |factor: &Elements| 0..if factor.are_set() { 0 } else { k };
        let of_column = |column| joined(terms(b).map(|term| b.get(in_b(term, column))));
        let columns = Vec::from_iter((0..n).map(of_column));
        for row in 0..m {
            let of_row = joined(terms(a).map(|term| a.get(in_a(row, term))));
            let sum = |column: usize| match (joined([of_row, columns[column]]), integers) {
                // Unlike a float, which may be a NaN, any integer times zero is zero.
                (mark, Some([a_values, b_values])) if mark != Mark::SET => {
                    joined((0..k).map(|term| {
                        let (in_a, in_b) = (in_a(row, term), in_b(term, column));
                        let factors =
                            [(a.get(in_a), a_values[in_a]), (b.get(in_b), b_values[in_b])];
                        let is_zero = factors.contains(&(Mark::SET, 0));
                        if is_zero { Mark::SET } else { joined(factors.map(|factor| factor.0)) }
                    }))
                }
                (mark, _) => mark,
            };
            let results = (0..n).map(|column| {
                let own = place(&c, matrix, [row, column], false);
                let added = [old.get(own), bias.get(column), residual.get(own)];
                joined([sum(column), scale_a.get(0), scale_b.get(0), joined(added)])
            });
            tracker.write(row_at(matrix, row), size, results);
        }
    }
}
