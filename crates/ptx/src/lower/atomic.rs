//! `atom` and `red`. One on a vector is an atomic on each element.

use super::builder::Builder;
use super::memory::locate;
use super::operands::items;
use super::statement::{Statement, other_form};
use crate::error::{Checked, FaultKind};
use crate::ir::{Access, Op, Ordering, Pure, Register, Relation, Update};

impl Builder<'_, '_> {
    /// Fails the lanes whose address is no multiple of `bytes`, for an access that is lowered in smaller parts.
    pub fn require_alignment(&mut self, base: Register, access: Access, bytes: usize) {
        let address = self.apply_with(Pure::Add, base, access.offset as u64);
        let low = self.apply_with(Pure::And, address, bytes as u64 - 1);
        let is_misaligned = self.compare_with(Relation::UNEQUAL, low, 0);
        let message =
            "an address that is no multiple of the size of its vector or its matrix's row";
        self.only_if(is_misaligned, |b| b.emit(Op::Trap(FaultKind::Misaligned, message), &[], &[]));
    }
}

pub fn lower(b: &mut Builder, s: &Statement) -> Checked {
    let (outputs, rest) = match (s.opcode, s.without_policy()) {
        ("atom", [outputs, rest @ ..]) => (Some(items(outputs)), rest),
        (_, all) => (None, all),
    };
    let (address, x, y) = match (s.modifiers.borrow().contains(&"cas"), rest) {
        (false, [address, x]) => (address, x, None),
        (true, [address, x, y]) => (address, x, Some(y)),
        _ => return s.miscounted(),
    };
    s.has("noftz");
    let (access, (of, values)) = (s.access(Ordering::Relaxed), s.elements(x)?);
    let update = s.choose(&[
        ("add", Update::Add(of)),
        ("min", Update::Min(of)),
        ("max", Update::Max(of)),
        ("and", Update::And),
        ("or", Update::Or),
        ("xor", Update::Xor),
        ("exch", Update::Exchange),
        ("cas", Update::CompareAndSwap),
        ("inc", Update::Increment),
        ("dec", Update::Decrement),
    ]);
    let takes_floats = matches!(update, Some(Update::Add(_) | Update::Min(_) | Update::Max(_)));
    let is_known = of.bits() >= 16 && (of.is_integer() || takes_floats) && access.is_strong();
    let Some(update) = update.filter(|_| is_known) else { return other_form() };
    if outputs.is_some_and(|outputs| outputs.len() != values.len()) {
        return s.miscounted();
    }
    let (base, access) = locate(b, access, address, of)?;
    if values.len() > 1 {
        b.require_alignment(base, access, values.len() * of.bytes());
    }
    // An output may also be the address or a later input, so all are assigned at the end.
    let mut olds = Vec::new();
    for (x, place) in values.iter().zip(0..) {
        let inputs = [base, b.input(x, of)?, b.input(y.unwrap_or(x), of)?];
        let access =
            Access { offset: access.offset.wrapping_add(place * of.bytes() as i64), ..access };
        olds.push(b.value(Op::Atomic(access, update), of.bits() == 64, &inputs));
    }
    let mut assigned = outputs.unwrap_or_default().iter().zip(olds);
    assigned.try_for_each(|(output, old)| b.assign(output, of, old))
}
