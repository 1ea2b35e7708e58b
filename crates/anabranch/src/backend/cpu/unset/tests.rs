//! Compares the marks of library calls with the results that change when their unset inputs do.

use anabranch_ptx::Mark;
use fastrand::Rng;

use super::Tracker;
use crate::backend::cpu::library::solve;
use crate::backend::cpu::pages::HostPages;
use crate::backend::library::{Factor, OUT, PlanArguments, QUERY_LENS};
use crate::backend::random_problems::{attending, attention_shape, make_up_sequences, problem};
use crate::backend::{Pages, Problem, Work};
use crate::base::config::Config;
use crate::base::memory::{Space, slice, slice_mut};
use crate::base::shape::Activation;
use crate::base::shape::ElementKind::F32;

/// Unsets a few runs of the inputs, and gives them the value `odd` in place of 1. Returns how many results have
/// changed, and how many have not.
fn compare(problem: &Problem, odd: f32, rng: &mut Rng) -> [usize; 2] {
    let (pages, lens) = (HostPages::new(&Config::default()), problem.lens());
    let marks = pages.marks.as_ref().unwrap();
    let at = lens.map(|len| pages.allocate(Space::Device, 4 * len + 1).unwrap().unwrap());
    let beta = if problem.beta == Factor::Zero { 0.0 } else { 1.0 };
    let call = PlanArguments { at, workspace: 0, alpha: 1.0, beta };
    if let Work::Attention(shape) = &problem.work {
        make_up_sequences(shape, &call, rng);
    }
    let numbers = Vec::from_iter(problem.operands().filter(|&operand| operand < QUERY_LENS));
    let runs = Vec::from_iter((0..rng.usize(..4)).map(|_| {
        let operand = numbers[rng.usize(..numbers.len())];
        let (start, most) = (rng.usize(..lens[operand]), [2, 40][rng.usize(..2)]);
        (operand, start..lens[operand].min(start + rng.usize(1..most)))
    }));
    // SAFETY: the operands have these lengths, and nothing else uses them.
    let results = [1.0, odd].map(|value| unsafe {
        numbers.iter().for_each(|&operand| slice_mut(at[operand], lens[operand]).fill(1f32));
        for (operand, run) in &runs {
            slice_mut(at[*operand], lens[*operand])[run.clone()].fill(value);
        }
        solve(problem, &call);
        slice::<f32>(at[OUT], lens[OUT]).to_vec()
    });

    // One byte is enough to spoil an element.
    for (operand, run) in &runs {
        let bytes = at[*operand] + 4 * run.start + 3..at[*operand] + 4 * run.end;
        marks.mark(bytes, Mark::UNSET);
    }
    let tracker = Tracker { marks, pages: &pages, is_checking: true };
    // SAFETY: as above.
    unsafe { tracker.after_library_call(problem, &call) }.unwrap();
    let mut counts = [0; 2];
    for (index, (plain, changed)) in results[0].iter().zip(&results[1]).enumerate() {
        let is_same = (plain - changed).abs() < 0.5;
        let found = marks.first_unset(at[OUT] + 4 * index..at[OUT] + 4 * index + 4, false);
        assert_eq!(found.is_none(), is_same, "element {index} with {runs:?} of {problem:?}");
        // Only a gap between rows, which keeps its value, may be merely unset.
        assert!(found.is_none_or(|(_, mark)| mark.is_computed() || *changed == odd));
        counts[usize::from(is_same)] += 1;
    }
    counts
}

fn both_occur(counts: impl Iterator<Item = [usize; 2]>) -> bool {
    counts.filter(|counts| !counts.contains(&0)).count() > 200
}

#[test]
fn products_and_convolutions_mark_exactly_the_results_that_depend_on_unset_inputs() {
    let mut rng = Rng::with_seed(1);
    assert!(both_occur((0..1000).map(|_| {
        let problem = Problem { activation: Activation::Identity, ..problem(&mut rng, [F32; 3]) };
        compare(&problem, 3.0, &mut rng)
    })));
}

#[test]
fn so_does_attention() {
    let mut rng = Rng::with_seed(2);
    assert!(both_occur(
        (0..1000)
            .map(|_| { compare(&attending(attention_shape(&mut rng), F32), f32::NAN, &mut rng) })
    ));
}
