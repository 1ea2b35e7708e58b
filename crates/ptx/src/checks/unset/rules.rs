//! Which bits of a computation's result are unset, given those of its inputs.

use crate::ir::{Pure, Relation};
use crate::types::{by_table, ones};

/// For an operation that only moves bits, how many of its first inputs it moves. Its others say where to.
pub fn moved_inputs(pure: Pure) -> Option<usize> {
    match pure {
        Pure::Copy | Pure::Resize(_) | Pure::Part { .. } | Pure::Reverse(_) => Some(1),
        Pure::ShiftLeft | Pure::ShiftRight { .. } | Pure::Extract(_) | Pure::Extend { .. } => {
            Some(1)
        }
        Pure::Join(_) | Pure::Funnel { .. } | Pure::Permute(_) | Pure::Insert => Some(2),
        _ => None,
    }
}

/// The unset bits of one lane's result, and whether they come of arithmetic. The inputs have these `values`,
/// and these `unset` bits.
pub fn apply(pure: Pure, values: [u64; 4], unset: [u64; 4]) -> (u64, bool) {
    let ([x, y, z, _], [x_unset, y_unset, z_unset, _]) = (values, unset);
    // A carry takes an unset bit to all those above it.
    let upwards = |bits: u64| bits | bits.wrapping_neg();
    let all_if_any =
        |significant: u64| if unset.iter().any(|bits| bits & significant != 0) { !0 } else { 0 };
    match pure {
        Pure::Not => (x_unset, false),
        Pure::And => (of_logic(0xc0, values, unset), false),
        Pure::Or => (of_logic(0xfc, values, unset), false),
        Pure::Table(table) => (of_logic(table, values, unset), false),
        Pure::Xor => (x_unset | y_unset, true),
        Pure::Select if z_unset == 0 => (if z != 0 { x_unset } else { y_unset }, false),
        Pure::Select => (x_unset | y_unset | x ^ y, true),
        Pure::Add | Pure::Sub => (upwards(x_unset | y_unset), true),
        Pure::Mul | Pure::MulWide { .. } | Pure::MulAdd => {
            let is_zero = x | x_unset == 0 || y | y_unset == 0;
            (upwards(z_unset | if is_zero { 0 } else { x_unset | y_unset }), true)
        }
        // Two integers are unequal if they differ in a bit that is set in both.
        Pure::Compare(Relation::EQUAL | Relation::UNEQUAL, of)
            if of.is_integer() && (x ^ y) & !(x_unset | y_unset) != 0 =>
        {
            (0, true)
        }
        Pure::Real(_, format, _)
        | Pure::Flush(format)
        | Pure::Round(format, _)
        | Pure::Convert { from: format, .. }
        | Pure::ToInteger { from: format, .. } => (all_if_any(ones(format.bits().into())), true),
        _ => (all_if_any(!0), true),
    }
}

/// The bits of a result that some choice of the inputs' unset bits would change.
fn of_logic(table: u8, values: [u64; 4], unset: [u64; 4]) -> u64 {
    let result = |flips: u32| {
        by_table(
            table,
            [0, 1, 2].map(|at| values[at] ^ if flips >> at & 1 == 1 { unset[at] } else { 0 }),
        )
    };
    (1..8).fold(0, |bits, flips| bits | result(flips) ^ result(0))
}
