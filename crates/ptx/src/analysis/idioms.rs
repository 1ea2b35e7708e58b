//! Finds how a kernel uses its atomics, which decides what they order.

use std::collections::HashSet;

use crate::ir::{Op, Program, Pure, Register, Update};

/// For each instruction, whether it is a plain load that only prepares an atomic at the same address.
///
/// CUDA's own guide starts a loop of `atomicCAS` with such a load, and many kernels test a value before they
/// call `atomicMax`. A stale value does no harm there, so the load counts as an atomic itself.
pub fn tests_before_atomics(program: &Program) -> Vec<bool> {
    let definitions = program.definitions();
    let original = |mut register: Register| {
        // A few copies are enough for the conversions between generic and global addresses.
        for _ in 0..4 {
            let at = if register.is_constant { None } else { definitions[register.index()] };
            match at.map(|at| &program.code[at]) {
                Some(copy) if matches!(copy.op, Op::Pure(Pure::Copy)) => {
                    register = copy.inputs()[0]
                }
                _ => break,
            }
        }
        register
    };
    let (mut found, mut ahead) = (vec![false; program.code.len()], HashSet::new());
    for (at, instruction) in program.code.iter().enumerate().rev() {
        let address = |offset| (original(instruction.inputs()[0]), offset);
        match instruction.op {
            Op::Atomic(_, Update::Add(_) | Update::Increment | Update::Decrement) => {}
            Op::Atomic(access, _) => _ = ahead.insert(address(access.offset)),
            Op::Load(access) => found[at] = ahead.contains(&address(access.offset)),
            Op::Barrier(_) => ahead = HashSet::new(),
            _ => {}
        }
    }
    found
}

/// For each register, whether any instruction reads it. An atomic whose result is unused tells its thread nothing.
pub fn used_registers(program: &Program) -> Vec<bool> {
    let mut is_used = vec![false; program.registers];
    for instruction in &program.code {
        let inputs = instruction.inputs().iter().chain(instruction.guard.iter().map(|one| &one.0));
        inputs.filter(|input| !input.is_constant).for_each(|input| is_used[input.index()] = true);
    }
    is_used
}

/// Whether the kernel can order some threads of a warp, or some warps, without ordering all of them.
pub fn synchronises_in_parts(program: &Program) -> bool {
    let definitions = program.definitions();
    let value = |register: Register| {
        program.constant(register).or_else(|| {
            let definition = &program.code[definitions[register.index()]?];
            let is_copy = matches!(definition.op, Op::Pure(Pure::Copy));
            is_copy.then(|| program.constant(definition.inputs()[0]))?
        })
    };
    program.code.iter().any(|instruction| match &instruction.op {
        Op::Fence(_) => true,
        Op::Barrier(_) => value(instruction.inputs()[1]) != Some(0),
        Op::Exchange(_) => value(instruction.inputs()[0]) != Some(u32::MAX.into()),
        op => op.access().is_some_and(|(access, _)| access.ordering.releases()),
    })
}
