//! Branches, calls and returns.
//!
//! Arguments and results pass through the stack. A call copies them between slots of the caller's part
//! and slots of the callee's.

use super::builder::{Builder, Symbol};
use super::statement::{Statement, other_form};
use crate::error::{Checked, FaultKind, malformed, unsupported};
use crate::ir::{Access, Call, External, Op, Register, Slot};
use crate::module::demangle;
use crate::syntax::{Declaration, Operand};
use crate::types::{B32, B64, Space, Type};

const DEVICE_LAUNCH: &str = "a launch from the device, or dynamic parallelism,";

impl Builder<'_, '_> {
    fn load_slot(&mut self, slot: Slot, to: Register) {
        let address = self.value(Op::StackAddress(slot.offset), true, &[]);
        self.emit(Op::Load(Access::generic(slot.bytes)), &[to], &[address]);
    }

    fn store_slot(&mut self, slot: Slot, from: Register) {
        let address = self.value(Op::StackAddress(slot.offset), true, &[]);
        self.emit(Op::Store(Access::generic(slot.bytes)), &[], &[address, from]);
    }
}

/// Gives a function's parameter or result its slot.
pub fn declare(b: &mut Builder, declared: &Declaration, is_result: bool) -> Checked<Slot> {
    let (slot, of) = (b.reserve_stack(declared.bytes, declared.alignment)?, declared.element);
    let mut symbol = Symbol::Stack(slot);
    if declared.space == Space::Register {
        if of == Type::Predicate {
            return unsupported("a predicate as a parameter");
        }
        let register = b.register(of.bits() == 64, false);
        if is_result {
            b.register_results.push((register, slot))
        } else {
            b.load_slot(slot, register)
        }
        symbol = Symbol::Register(register, of);
    }
    b.scope().symbols.insert(declared.name.clone(), symbol);
    Ok(slot)
}

/// Returns from a function, or ends a thread.
pub fn leave(b: &mut Builder) {
    for (register, slot) in b.register_results.clone() {
        b.store_slot(slot, register);
    }
    b.emit(if b.function == 0 { Op::Exit } else { Op::Return }, &[], &[]);
}

pub fn jump(b: &mut Builder, s: &Statement) -> Checked {
    s.has("uni");
    match (s.opcode, &s.operands[..]) {
        ("bra", &[Operand::Name(label, 0)]) => branch(b, &[label], &[]),
        ("brx", [index, Operand::Name(list, 0)]) if s.has("idx") => {
            let Symbol::BranchTargets(labels) = b.symbol(list)? else {
                return malformed(format!("{list} is no list of branch targets"));
            };
            let index = b.input(index, B32)?;
            branch(b, &labels, &[index]);
        }
        ("ret", []) => leave(b),
        ("exit", []) => b.emit(Op::Exit, &[], &[]),
        ("trap" | "brkpt", []) => b.emit(Op::Trap(FaultKind::Assertion, "a trap"), &[], &[]),
        ("nanosleep", [_]) if s.has("u32") => b.emit(Op::Yield, &[], &[]),
        _ => return other_form(),
    }
    Ok(())
}

fn branch(b: &mut Builder, labels: &[&str], inputs: &[Register]) {
    let instruction = b.code.len();
    b.linker.size += labels.len();
    b.scope()
        .branches
        .extend(labels.iter().zip(0..).map(|(&label, which)| (label.into(), instruction, which)));
    b.emit(Op::Branch(vec![0; labels.len()].into()), &[], inputs);
}

pub fn call(b: &mut Builder, s: &Statement) -> Checked {
    s.has("uni");
    let (results, rest) = match &s.operands[..] {
        [Operand::List(results), rest @ ..] => (&results[..], rest),
        all => (&[][..], all),
    };
    let (name, arguments) = match rest {
        [Operand::Name(name, 0), Operand::List(arguments), ..] => (*name, &arguments[..]),
        [Operand::Name(name, 0), ..] => (*name, &[][..]),
        _ => return malformed("expected the function to call"),
    };
    let (module, stack) = (b.module, b.stack.0);
    let callee = match b.symbol(name)? {
        Symbol::Function(number) => Some((number, &module.outline.functions[number])),
        _ => None,
    };
    let declared = |place: usize| callee.and_then(|(_, callee)| callee.parameters.get(place));
    let mut call =
        Call { callee: None, caller: b.function, arguments: Vec::new(), results: Vec::new() };
    for (place, argument) in arguments.iter().enumerate() {
        let (slot, register) = slot_for(b, argument, declared(place))?;
        register.into_iter().for_each(|register| b.store_slot(slot, register));
        call.arguments.push(slot);
    }
    let results = results.iter().map(|one| slot_for(b, one, None)).collect::<Checked<Vec<_>>>()?;
    call.results = results.iter().map(|&(slot, _)| slot).collect();
    b.linker.size += arguments.len() + results.len();

    match callee {
        None => {
            b.linker.link_all(module);
            let address = b.input(&Operand::Name(name, 0), B64)?;
            b.emit(Op::Call(Box::new(call)), &[], &[address]);
        }
        Some((_, callee)) if callee.is_entry => return unsupported(DEVICE_LAUNCH),
        Some((_, callee)) if callee.body.is_none() => built_in(b, name, &call)?,
        Some((number, callee)) => {
            let agree = |slots: &[Slot], declared: &[Declaration]| {
                slots.iter().map(|slot| slot.bytes).eq(declared.iter().map(|one| one.bytes))
            };
            if !agree(&call.arguments, &callee.parameters) || !agree(&call.results, &callee.results)
            {
                return malformed(format!("the arguments or results do not fit those of {name}"));
            }
            call.callee = Some(b.linker.link(number));
            b.emit(Op::Call(Box::new(call)), &[], &[]);
        }
    }
    for (slot, register) in results {
        register.into_iter().for_each(|register| b.load_slot(slot, register));
    }
    b.stack.0 = stack;
    Ok(())
}

/// The slot of an argument or result, and the register that it stands for, if any. A constant needs
/// the declaration of its `parameter`.
fn slot_for(
    b: &mut Builder,
    operand: &Operand,
    parameter: Option<&Declaration>,
) -> Checked<(Slot, Option<Register>)> {
    let (register, of) = match (operand, parameter) {
        (Operand::Name(name, 0), _) => match b.symbol(name)? {
            Symbol::Stack(slot) => return Ok((slot, None)),
            Symbol::Register(register, of) if of != Type::Predicate => (register, of),
            _ => return malformed(format!("{name} cannot be passed to or from a function")),
        },
        (Operand::Number(_), Some(parameter)) => {
            (b.input(operand, parameter.element)?, parameter.element)
        }
        _ => return other_form(),
    };
    Ok((b.reserve_stack(of.bytes(), 8)?, Some(register)))
}

/// The functions that `printf`, `assert`, `malloc` and `free` compile to.
fn built_in(b: &mut Builder, name: &str, call: &Call) -> Checked {
    let sizes = |slots: &[Slot]| slots.iter().map(|slot| slot.bytes).collect::<Vec<_>>();
    let op = match (name, &sizes(&call.arguments)[..], &sizes(&call.results)[..]) {
        ("vprintf", [8, 8], [] | [4]) => External::Print,
        ("__assertfail", [8, 8, 4, 8, 8], []) => External::AssertionFailed,
        ("malloc", [8], [8]) => External::Malloc,
        ("free", [8], []) => External::Free,
        _ if name.trim_start_matches('_').starts_with("cuda") => return unsupported(DEVICE_LAUNCH),
        _ => return unsupported(format_args!("the external function {}", demangle(name))),
    };
    let mut inputs = Vec::new();
    for &slot in &call.arguments {
        inputs.push(b.temporary(true));
        b.load_slot(slot, inputs[inputs.len() - 1]);
    }
    let result = b.value(Op::External(op), true, &inputs);
    call.results.iter().for_each(|&slot| b.store_slot(slot, result));
    Ok(())
}
