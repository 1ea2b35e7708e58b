//! Turns a [`Program`] into a [`Kernel`]: it takes uniform values out of the code, gives the registers their
//! rows, and chooses a routine for each computation.

mod bits;
mod convert;
mod half;
mod integer;
mod real;
mod rows;
mod tensor;

use std::collections::HashMap;
use std::sync::Arc;

use crate::analysis::origins::Traced;
use crate::analysis::uniform::Varies;
use crate::analysis::{idioms, uniform};
use crate::error::{LoadError, at_most};
use crate::ir::{FlowGraph, Instruction, Op, Ordering, Program, Pure, Update};
use crate::kernel::{Kernel, Site, Step};
use crate::limits;
use crate::module::{Module, Place, demangle};
use crate::registers::Routine;
use crate::syntax::Definition;

pub fn kernel(
    module: &Arc<Module>,
    definition: &Definition,
    mut program: Program,
) -> Result<Kernel, LoadError> {
    let opaque = program.code.iter().find_map(|instruction| match &instruction.op {
        Op::Opaque(error) => Some((**error).clone()),
        _ => None,
    });
    program.refusal.take().or(opaque).map_or(Ok(()), Err)?;

    let varies = uniform::of_instructions(&program);
    let layout = rows::assign(&mut program, &varies);
    at_most(layout.private_rows, limits::REGISTERS, "a thread's registers")
        .map_err(|refusal| refusal.at_line(program.code[0].place.line))?;
    let (sites, lines) = sites(&program);
    let synchronises_in_parts = idioms::synchronises_in_parts(&program);
    let graph = FlowGraph::new(&program);

    let (mut code, mut places) = (Vec::<Step>::new(), Vec::new());
    let (mut prologues, mut new_places) = (<[Vec<Step>; 3]>::default(), Vec::new());
    let (mut instructions, mut site) = (program.code.into_iter().zip(varies), 0);
    for block in &graph.blocks {
        // An instruction that has left the code is counted with a step of its basic block.
        let (first, mut count) = (code.len(), 0);
        for (instruction, varies) in instructions.by_ref().take(block.len()) {
            new_places.push(code.len());
            count += u32::from(instruction.counts);
            let (place, is_access) = (instruction.place, instruction.op.access().is_some());
            let step = step(instruction, &layout, site);
            site += u32::from(is_access);
            if varies == Varies::Freely {
                code.push(Step { count: std::mem::take(&mut count), ..step });
                places.push(place);
            } else {
                prologues[varies as usize].push(step);
            }
        }
        code[first..].last_mut().into_iter().for_each(|last| last.count += count);
    }
    new_places.push(code.len());
    for step in &mut code {
        if let Op::Branch(targets) = &mut step.op {
            targets.iter_mut().for_each(|target| *target = new_places[*target]);
        }
    }
    for function in &mut program.functions {
        function.code = new_places[function.code.start]..new_places[function.code.end];
    }
    let constants = layout.constants.iter().zip(program.constants);
    Ok(Kernel {
        module: module.clone(),
        name: demangle(&definition.name),
        code,
        places,
        constants: constants.filter_map(|(&at, bits)| Some((at?, bits))).collect(),
        prologues,
        shared_rows: layout.shared_rows,
        private_rows: layout.private_rows,
        functions: program.functions,
        frames: layout.frames,
        linked: program.linked,
        sites,
        lines,
        synchronises_in_parts,
        parameters: program.parameters,
        shared: program.shared,
        most_threads: definition.most_threads,
        required_threads: definition.required_threads,
    })
}

fn step(instruction: Instruction, layout: &rows::Layout, site: u32) -> Step {
    let Instruction { op, registers, outputs, guard, .. } = instruction;
    let routine = match &op {
        Op::Pure(pure) => Some(routine(*pure, registers[0].is_wide, registers[1].is_wide)),
        Op::Mma(mma) => Some(tensor::routine(mma)),
        _ => None,
    };
    Step {
        routine,
        operands: registers.iter().map(|&register| layout.of(register)).collect(),
        guard: guard.map(|(predicate, wanted)| (layout.of(predicate), wanted)),
        count: 0,
        outputs: outputs as u32,
        site,
        op,
    }
}

/// The two flags say whether the output is wide, and whether the first input is.
fn routine(pure: Pure, is_wide: bool, takes_wide: bool) -> Routine {
    match pure {
        Pure::Real(op, format, rounding) => real::routine(op, format, rounding),
        _ => integer::routine(pure, is_wide, takes_wide)
            .or_else(|| convert::routine(pure, takes_wide))
            .unwrap_or_else(|| bits::routine(pure, is_wide, takes_wide)),
    }
}

/// Describes each access, in the order of the code, and lists their lines.
fn sites(program: &Program) -> (Vec<Site>, Vec<Place>) {
    let (traced, is_used) = (Traced::new(program), idioms::used_registers(program));
    let (mut numbers, mut lines) = (HashMap::new(), Vec::new());
    let tests = idioms::tests_before_atomics(program);
    let sites = program.code.iter().zip(tests).filter_map(|(instruction, is_test)| {
        let (&(mut access), writes) = instruction.op.access()?;
        let observes = match instruction.op {
            Op::Store(_) | Op::Atomic(_, Update::Arrive { .. }) => false,
            _ => access.is_strong() && instruction.outputs().iter().any(|one| is_used[one.index()]),
        };
        if is_test && !access.is_strong() {
            access.ordering = Ordering::Relaxed;
        }
        let place = instruction.place;
        let key = (place.source, place.caller, if place.source.1 == 0 { place.line } else { 0 });
        let line = *numbers.entry(key).or_insert_with(|| {
            lines.push(place);
            lines.len() as u32 - 1
        });
        let origins = traced.of(instruction.inputs()[0]);
        Some(Site { access, reads: instruction.outputs > 0, writes, observes, origins, line })
    });
    (sites.collect(), lines)
}

/// Evaluates `$body` with `$T` as the first of two types if the flag is false, and else as the second.
macro_rules! either {
    ($flag:expr, $T:ident: $First:ty | $Second:ty => $body:expr) => {
        if $flag {
            type $T = $Second;
            $body
        } else {
            type $T = $First;
            $body
        }
    };
}

/// The same for the integer of a whole register.
macro_rules! integers {
    ($is_wide:expr, $is_signed:expr, $T:ident => $body:expr) => {
        match $is_signed {
            true => either!($is_wide, $T: i32 | i64 => $body),
            false => either!($is_wide, $T: u32 | u64 => $body),
        }
    };
}
use {either, integers};
