use std::collections::BTreeSet;

use anabranch::sabotage::Rule;

use super::passes::ALIGNMENT;
use super::step::Call;
use super::*;
use crate::tests::device_under_test;
use crate::tests::teeth::without;

/// Far more than it takes, since a busy machine replays less.
const MOST_LOOPS: u64 = 400;

fn assert_passed(report: &LoopReport) {
    if let Some(failure) = report.failures.first() {
        panic!("seed {}: {}\n{}", failure.seed, failure.problem, failure.listing);
    }
}

#[test]
fn random_loops_have_the_eager_bits() {
    let (config, _turn) = device_under_test();
    let report = loops(&config, 0..24, 100, || {});
    assert_passed(&report);
    assert_eq!(report.loops, 24);
    assert!(report.library_calls >= 24 * 100 * 4 && report.patched < report.library_calls);
}

#[test]
fn library_calls_are_patched_unless_automatic_graphs_are_off() {
    let (mut config, _turn) = device_under_test();
    let patched = |config: &Config, seed| loops(config, seed..seed + 1, 300, || {}).patched;
    let seed = (0..MOST_LOOPS).find(|&seed| patched(&config, seed) >= 100).unwrap();
    config.auto_graphs = false;
    assert_eq!(patched(&config, seed), 0);
}

#[test]
fn a_scalar_that_is_not_patched_into_a_library_call_is_caught() {
    let (config, _turn) = device_under_test();
    let only_library_calls =
        |&seed: &u64| first_pass(seed).iter().all(|step| step.form.is_library_call());
    let fails = |seed| loops(&config, seed..seed + 1, 300, || {}).failures.pop();
    let caught =
        without(Rule::Patch, || (0..MOST_LOOPS).filter(only_library_calls).find_map(fails));
    let Failure { seed, problem, listing } = caught.expect("the missing patch was not noticed");
    println!("loop {seed}: {problem}\n{listing}");
    assert!(problem.contains("lack the eager bits") && !problem.contains("second"), "{problem}");
    assert_eq!(listing.lines().count(), 2 * (first_pass(seed).len() + 1));
    assert_passed(&loops(&config, seed..seed + 1, 300, || {}));
}

fn first_pass(seed: u64) -> Vec<Step> {
    Loop::new(seed).passes().next().unwrap()
}

#[test]
fn few_results_are_not_numbers() {
    let (config, _turn) = device_under_test();
    let device = Device::open(config).unwrap();
    for seed in 0..16 {
        let (body, pass) = (Loop::new(seed), first_pass(seed));
        let inputs = Inputs::new(&device, seed, body.result_bytes).unwrap();
        let mut runner = Runner::new(&device, &inputs, false).unwrap();
        let results = runner.run(std::slice::from_ref(&pass)).unwrap().remove(0);
        for Step { form, at, .. } in pass {
            let bytes = &results[at[RESULT]..][..form.bytes(RESULT)];
            let values = bytes.chunks(form.width(RESULT)).map(|bytes| value(&form, bytes));
            let lost = values.filter(|value| !value.is_finite()).count();
            assert!(lost <= form.lens()[RESULT] / 100, "seed {seed}: {lost} of {form:?}");
        }
    }
}

/// The respects in which a library call differs from the one in its place a pass earlier.
fn changes(old: &Step, new: &Step) -> Vec<&'static str> {
    let (a, b) = (old.form, new.form);
    let class = |form: Form| form.factors.map(|factor| [factor == 0.0, factor == 1.0]);
    let alignments = |step: &Step| step.at.map(|at| at % ALIGNMENT);
    let transposed = |form: Form| match form.call {
        Call::Product(shape) => Some(shape.transposed),
        _ => None,
    };
    let respects = [
        ("sizes", a.lens() != b.lens()),
        ("type", (a.element, a.width(0)) != (b.element, b.width(0))),
        ("transposes", transposed(a) != transposed(b)),
        ("epilogue", a.epilogue != b.epilogue),
        ("kind of factor", class(a) != class(b)),
        ("alignment", a.offsets != b.offsets && alignments(old) != alignments(new)),
        ("only scalars", old.at == new.at && a != b && Form { factors: b.factors, ..a } == b),
        ("only addresses", old.at != new.at && a == b),
    ];
    respects.into_iter().filter_map(|(name, differs)| differs.then_some(name)).collect()
}

#[test]
fn each_kind_of_call_changes_in_each_respect_after_equal_passes() {
    let mut seen = BTreeSet::new();
    for seed in 0..64 {
        let passes = Vec::from_iter(Loop::new(seed).passes().take(500));
        for window in passes.windows(4).filter(|all| all[0] == all[1] && all[1] == all[2]) {
            for (old, new) in window[2].iter().zip(&window[3]) {
                let kind = match new.form.call {
                    Call::Product(_) if new.form.width(0) == 1 => "FP8",
                    Call::Product(_) => "product",
                    Call::Convolution(_) => "convolution",
                    Call::Attention(_) => "attention",
                    Call::Builtin(..) => "built-in",
                };
                seen.extend(changes(old, new).into_iter().map(|respect| (kind, respect)));
            }
        }
    }
    let common = ["sizes", "type", "alignment", "only addresses"];
    for (kind, more) in [
        ("product", &["transposes", "epilogue", "kind of factor", "only scalars"][..]),
        ("FP8", &["epilogue", "only scalars"]),
        ("convolution", &["epilogue"]),
        ("attention", &["only scalars"]),
    ] {
        for &respect in common.iter().chain(more) {
            assert!(seen.contains(&(kind, respect)), "no {kind} changes its {respect}");
        }
    }
    for respect in ["sizes", "type", "alignment", "only scalars"] {
        assert!(seen.contains(&("built-in", respect)), "no built-in changes its {respect}");
    }
}

#[test]
fn the_first_loop_changes_the_shape_of_its_last_product_after_six_equal_passes() {
    let passes = Vec::from_iter(Loop::new(0).passes().take(7));
    assert!(passes[..6].iter().all(|pass| *pass == passes[0]) && passes[6][..3] == passes[0][..3]);
    let listed = [5, 6].map(|pass| passes[pass][3].to_string());
    assert!(listed[0].contains("bf16 matmul(1 of 5×64×128,"), "{listed:?}");
    assert!(listed[1].contains("bf16 matmul(1 of 8×64×64,"), "{listed:?}");
}
