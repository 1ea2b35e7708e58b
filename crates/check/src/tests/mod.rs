mod hostile;
mod teeth;
mod waits;

use std::collections::HashSet;
use std::sync::{Mutex, MutexGuard, PoisonError};

use anabranch::{Config, Device, DeviceSelector, Tuning};

use crate::generate::generate;
use crate::program::{Span, Step};
use crate::{Verdict, model};

/// The settings of the device under test, and the right to use one: a removed ordering is removed
/// from the whole process.
fn device_under_test() -> (Config, MutexGuard<'static, ()>) {
    static TURN: Mutex<()> = Mutex::new(());
    let mut config = Config::from_env().unwrap();
    if config.device == DeviceSelector::Auto {
        config.device = DeviceSelector::Cpu;
    }
    (config.tuning, config.cache_dir) = (Tuning::Off, None);
    (config, TURN.lock().unwrap_or_else(PoisonError::into_inner))
}

#[test]
fn random_programs_match_the_model() {
    let (config, _turn) = device_under_test();
    let report = crate::programs(&config, 0..500, |_| {});
    if let Some(failure) = report.failures.first() {
        panic!("seed {}: {}\n{}", failure.seed, failure.problem, failure.listing);
    }
    assert_eq!(report.programs, 500);
}

#[test]
fn every_library_gives_the_right_numbers() {
    let (config, _turn) = device_under_test();
    for (name, verdict) in crate::numerics(&Device::open(config).unwrap()) {
        assert_eq!(verdict, Verdict::Passed, "{name}");
    }
}

#[test]
fn programs_have_every_kind_of_step_and_specified_results() {
    fn kinds(steps: &[Step], seen: &mut HashSet<std::mem::Discriminant<Step>>) {
        seen.extend(steps.iter().map(std::mem::discriminant));
        steps.iter().flat_map(Step::bodies).for_each(|body| kinds(body, seen));
    }

    let (mut seen, mut setups, mut values) = (HashSet::new(), HashSet::new(), Vec::new());
    for mut program in (0..200).map(generate) {
        kinds(&program.steps, &mut seen);
        setups.insert(program.setup);
        values.extend(model::evaluate(&mut program.steps).into_values().flatten());
    }
    assert_eq!((seen.len(), setups.len()), (22, 8));
    let specified = values.iter().flatten().count();
    assert!(specified > values.len() * 3 / 4, "{specified} of {}", values.len());
}

#[test]
fn the_model_replays_on_dropped_arrays_and_leaves_out_races_between_threads() {
    let all = |array| Span { array, start: 0, len: 2 };
    let new =
        |array, base| Step::New { streams: [0; 2], array, len: 2, pinned: false, base: Some(base) };
    let add = |array, value| Step::Add { stream: 0, to: all(array), value };
    let body = vec![add(0, 10), Step::Copy { stream: 0, from: all(0), to: all(1) }];
    let mut steps = vec![
        new(0, 1),
        new(1, 5),
        Step::Capture { graph: 0, shared_pool: false, in_order: false, body },
        Step::Download { result: 0, stream: 0, from: all(1), blocking: true },
        Step::Drop { array: 0 },
        Step::Replay { stream: 0, graph: 0, rival: Some(1) },
        Step::Threads(vec![vec![add(1, 100)], vec![add(1, 1000)]]),
        Step::Download { result: 1, stream: 0, from: all(1), blocking: true },
    ];
    let results = model::evaluate(&mut steps);
    assert_eq!(results[&0], [Some(5), Some(6)]);
    assert_eq!(results[&1], [Some(121), Some(122)]);
    assert_eq!(steps[6].bodies().len(), 1);
}
