//! Generates kernels that are free of races, takes one synchronisation out of each, and compares what the
//! machine reports with a reference that keeps the whole past of every thread as a set.
//!
//! `PTX_RACE_CASES` sets their number.

mod program;
mod reference;

use std::collections::BTreeSet;

use crate::common::{Setup, load, module};
use program::{Op, Program};
use reference::{Model, races};

/// The pairs of operations that the machine reports.
fn reported(program: &Program, shuffle: Option<u64>) -> BTreeSet<[usize; 2]> {
    let x = (0..64u32).map(|op| (op + 1) * 0x0101_0101).collect();
    let setup = Setup {
        shuffle,
        x,
        y_len: 1024,
        goes_on: true,
        follows_unset: false,
        ..Setup::new(program.blocks as u32, program.threads as u32)
    };
    let text = module(".shared .align 64 .b8 cells[512];", &program.text());
    let outcome = setup.launch(&load(&text).unwrap()).unwrap();
    let op = |place: &str| place["PTX line ".len()..].parse::<usize>().unwrap() - 8;
    let pairs =
        outcome.reports.iter().map(|fault| [op(&fault.place), op(fault.other.as_ref().unwrap())]);
    pairs.map(|[one, other]| [one.min(other), one.max(other)]).collect()
}

/// Keeps only those of some random operations that add no race.
fn sound_program(dice: &mut fastrand::Rng) -> Program {
    let mut program = Program {
        blocks: dice.usize(1..4),
        threads: [32, 64, 80, 96][dice.usize(..4)],
        ops: Vec::new(),
    };
    let kinds = dice.u8(..);
    while program.ops.len() < 40 {
        let mut new = program.random_access(dice, kinds);
        program.ops.push(new);
        // An access that races is worth keeping once something has been put in front of it that orders it.
        for attempt in 0.. {
            let Some([earlier, _]) = races(&program, Model::Ptx).pop_first() else { break };
            new = program.ops.pop().unwrap();
            if attempt == 3 {
                break;
            }
            let ordering = program.random_ordering(dice, kinds, earlier, &new);
            program.ops.extend(ordering);
            program.ops.push(new);
        }
    }
    program
}

#[test]
fn races_equal_those_of_a_reference_once_a_synchronisation_is_gone() {
    let cases = std::env::var("PTX_RACE_CASES").map_or(150, |cases| cases.parse().unwrap());
    let (mut kernels, mut racy) = (0, [0; 6]);
    for seed in 0..cases {
        let mut dice = fastrand::Rng::with_seed(seed);
        let sound = sound_program(&mut dice);
        let weakened =
            (0..sound.ops.len()).filter_map(|at| Some((at, sound.ops[at].weakened(dice.bool())?)));
        for (at, op) in [(0, sound.ops[0])].into_iter().chain(weakened) {
            let mut program = sound.clone();
            program.ops[at] = op;
            let (possible, certain) =
                (races(&program, Model::Ptx), races(&program, Model::WithIdioms));
            for shuffle in [None, Some(seed + at as u64)] {
                let (found, text) = (reported(&program, shuffle), program.text());
                assert!(
                    found.is_subset(&possible),
                    "seed {seed}, {at}: {found:?} is not in {possible:?}{text}"
                );
                assert!(
                    certain.is_empty() || !found.is_empty(),
                    "seed {seed}, {at}: {certain:?} is missed{text}"
                );
            }
            let kind = match sound.ops[at] {
                Op::Barrier { .. } => 0,
                Op::Meeting { .. } => 1,
                Op::Fence { .. } => 2,
                Op::Flag { .. } => 3,
                Op::Access(_) => 4,
                _ => 5,
            };
            kernels += 1;
            racy[kind] += u64::from(!certain.is_empty());
        }
    }
    println!("of {kernels} kernels, so many race for want of each kind of order: {racy:?}");
    assert!(racy.iter().all(|&count| count >= cases / 30), "{racy:?}");
}
