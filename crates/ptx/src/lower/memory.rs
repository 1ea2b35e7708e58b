//! Loads, stores and conversions of addresses.

use super::builder::{Builder, Symbol};
use super::operands::items;
use super::statement::{Statement, other_form};
use crate::error::{Checked, malformed};
use crate::ir::{Access, Op, Ordering, Pure, Register, Relation, Slot};
use crate::syntax::Operand;
use crate::types::{B64, Space, Type, window};

impl<'a> Statement<'a> {
    /// Takes the state space, the ordering and the scope of an access, and all that only steers caches.
    pub fn access(&self, ordering: Ordering) -> Access {
        self.take_hints();
        let ordering = self
            .choose(&[
                ("weak", Ordering::Weak),
                ("volatile", Ordering::Relaxed),
                ("relaxed", Ordering::Relaxed),
                ("acquire", Ordering::Acquire),
                ("release", Ordering::Release),
                ("acq_rel", Ordering::AcquireRelease),
            ])
            .unwrap_or(ordering);
        // Code from before the memory model communicates by accesses that pass the first cache by.
        let bypasses = self.one_of(&["cg", "cv", "wt"]).is_some() && ordering == Ordering::Weak;
        Access {
            space: self.take(Space::named),
            ordering: if bypasses { Ordering::Relaxed } else { ordering },
            scope: self.scope(),
            is_non_coherent: self.has("nc"),
            ..Access::generic(0)
        }
    }

    pub fn take_hints(&self) {
        let is_hint = |name: &str| {
            ["ca", "cs", "lu", "wb", "mmio"].contains(&name)
                || name.starts_with("L1::")
                || (name.starts_with("L2::") && name != "L2::cache_hint")
        };
        while self.take(|name| is_hint(name).then_some(())).is_some() {}
    }

    /// The operands, less a cache policy at their end.
    pub fn without_policy(&self) -> &[Operand<'a>] {
        let has_policy = self.has("L2::cache_hint");
        &self.operands[..self.operands.len().saturating_sub(has_policy.into())]
    }

    /// Takes the type of a scalar or a vector, and gives that with its elements.
    pub fn elements<'s>(&self, data: &'s Operand<'a>) -> Checked<(Type, &'s [Operand<'a>])> {
        let of = self.of_type(|of| of != Type::Predicate)?;
        let (count, elements) =
            (self.choose(&[("v2", 2), ("v4", 4), ("v8", 8)]).unwrap_or(1), items(data));
        if elements.len() != count {
            return malformed(format!("expected {count} elements, but found {}", elements.len()));
        }
        if count * of.bytes() > 32 { other_form() } else { Ok((of, elements)) }
    }
}

/// The register with the base of an address, and `access` for elements of type `of` there.
pub fn locate(
    b: &mut Builder,
    access: Access,
    address: &Operand,
    of: Type,
) -> Checked<(Register, Access)> {
    let &Operand::Address(base, offset) = address else {
        return malformed("expected an address in brackets");
    };
    let mut space = match access.space {
        Some(Space::Register) => return other_form(),
        // Whatever gives the address of a parameter gives a generic one.
        Some(Space::Parameter) => None,
        other => other,
    };
    let base = match base.map(|name| b.symbol(name)).transpose()? {
        None => b.constant(0, true),
        Some(Symbol::Register(register, declared)) if declared.bits() >= 32 => register,
        Some(symbol) => {
            space = if let Symbol::Shared(_) = symbol { Some(Space::Shared) } else { None };
            b.address_of(&symbol, 0)?
        }
    };
    Ok((base, Access { space, offset, bytes: of.bytes(), is_signed: of.is_signed(), ..access }))
}

pub fn load(b: &mut Builder, s: &Statement) -> Checked {
    let [data, address] = s.without_policy() else { return s.miscounted() };
    let (access, (of, data)) = (s.access(Ordering::Weak), s.elements(data)?);
    let outputs =
        data.iter().map(|output| b.output(output, of, true)).collect::<Checked<Vec<_>>>()?;
    if let &Operand::Address(Some(name), start) = address
        && let Symbol::Parameter(index) = b.symbol(name)?
    {
        let (parameter, bytes) = (b.linker.program.parameters[index], of.bytes());
        let fits = |&start: &usize| start + outputs.len() * bytes <= parameter.bytes;
        let Some(start) = usize::try_from(start).ok().filter(fits) else {
            return malformed(format!("{name} has only {} bytes", parameter.bytes));
        };
        for (output, offset) in outputs.into_iter().zip((parameter.offset + start..).step_by(bytes))
        {
            let slot = Slot { offset, bytes };
            b.emit(Op::Parameter { index, slot, is_signed: of.is_signed() }, &[output], &[]);
        }
        return Ok(());
    }
    let (base, access) = locate(b, access, address, of)?;
    b.emit(Op::Load(access), &outputs, &[base]);
    Ok(())
}

pub fn store(b: &mut Builder, s: &Statement) -> Checked {
    let [address, data] = s.without_policy() else { return s.miscounted() };
    let (access, (of, data)) = (s.access(Ordering::Weak), s.elements(data)?);
    let (base, access) = locate(b, access, address, of)?;
    let mut inputs = vec![base];
    for element in data {
        inputs.push(b.low_input(element, of)?);
    }
    b.emit(Op::Store(access), &[], &inputs);
    Ok(())
}

/// Prefetches and cache policies change no result.
pub fn hint(b: &mut Builder, s: &Statement) -> Checked {
    s.modifiers.borrow_mut().clear();
    match (s.opcode, s.operands.first()) {
        ("createpolicy", Some(output)) => {
            let policy = b.constant(0, true);
            b.assign(output, B64, policy)
        }
        _ => Ok(()),
    }
}

pub fn address_space(b: &mut Builder, s: &Statement) -> Checked {
    let [output, address] = s.operands()?;
    let Some(space) = s.take(Space::named) else { return other_form() };
    let start = match space {
        Space::Shared => Some(window::SHARED),
        Space::Local => Some(window::LOCAL),
        Space::Parameter => Some(window::PARAMETERS),
        _ => None,
    };
    if s.opcode == "isspacep" {
        let address = b.input(address, B64)?;
        let upper = b.part(address, 32, 32);
        let is_inside = match start {
            Some(start) => b.compare_with(Relation::EQUAL, upper, start >> 32),
            None => b.compare_with(Relation::LESS, upper, window::SHARED >> 32),
        };
        return b.assign(output, Type::Predicate, is_inside);
    }
    s.of_type(|of| of == Type::Unsigned(64))?;
    let (leaves_generic, address) = (s.has("to"), b.input(address, B64)?);
    let result = match start.filter(|&start| !(leaves_generic && start == window::PARAMETERS)) {
        None => address,
        Some(start) => {
            let within = b.apply_with(Pure::And, address, u32::MAX.into());
            if leaves_generic { within } else { b.apply_with(Pure::Or, within, start) }
        }
    };
    b.assign(output, B64, result)
}
