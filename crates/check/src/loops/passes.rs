//! Makes the passes of a loop.
//!
//! A stream replays only what it has seen repeat. So the passes come in stretches: equal ones that end
//! in another form of one call, and long ones in which only addresses and scalars change.

use fastrand::Rng;

use super::forms::{self, LONGEST, factor, pick};
use super::step::{Call, Form, Step};
use crate::shapes::case::RESULT;

/// An operand moves by multiples of this, and so keeps the alignment that its plan is for.
pub const ALIGNMENT: usize = 256;
/// How many places an input and a result can move to.
pub const INPUT_PLACES: usize = 256;
const RESULT_PLACES: usize = 8;

/// The loop that a seed stands for.
#[derive(Clone)]
pub struct Loop {
    sites: Vec<Site>,
    /// The size of the array of results.
    pub result_bytes: usize,
    /// How many passes are issued before the host waits.
    pub passes_per_wait: usize,
    /// How many library calls get new arguments at once. A stream patches a graph only if few have changed.
    changes_per_pass: usize,
    /// The latest pass.
    steps: Vec<Step>,
    rng: Rng,
}

/// A place in the loop's body.
#[derive(Clone)]
struct Site {
    forms: Vec<Form>,
    /// Where its own part of the array of results starts.
    start: usize,
    /// The start of the part from which it reads its first input, if it does.
    source: Option<usize>,
}

impl Loop {
    pub fn new(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let (mut sites, mut end) = (Vec::<Site>::new(), 0);
        for forms in forms::calls(seed, &mut rng) {
            let room = |operand| {
                let most = forms.iter().map(|form| form.bytes(operand)).max().unwrap_or(0);
                (most + ALIGNMENT).next_multiple_of(ALIGNMENT)
            };
            // A longer chain, or a change of type, would lead to NaNs, which hide wrong results.
            let can_feed = |last: &&Site| {
                let element = last.forms[0].result_element();
                last.source.is_none()
                    && last.start + room(0) <= end
                    && forms[0].element == element
                    && forms[0].width(0) > 1
            };
            let source = sites.last().filter(can_feed).filter(|_| rng.bool());
            let (source, start) = (source.map(|last| last.start), end);
            end += room(RESULT) + RESULT_PLACES * ALIGNMENT;
            sites.push(Site { forms, start, source });
        }
        let steps = sites.iter().map(|site| site.place(site.forms[0], &mut rng)).collect();
        let passes_per_wait = if seed == 0 { 1 } else { pick(&mut rng, &[1, 1, 1, 2, 8]) };
        let changes_per_pass = if seed % 8 == 5 { 2 } else { 1 };
        Self { sites, result_bytes: end, passes_per_wait, changes_per_pass, steps, rng }
    }

    /// The number of the step that owns this byte of the array of results.
    pub fn owner(&self, byte: usize) -> usize {
        self.sites.partition_point(|site| site.start <= byte) - 1
    }

    /// The steps of each pass, without end.
    pub fn passes(&self) -> impl Iterator<Item = Vec<Step>> + use<> {
        let mut state = self.clone();
        let first = state.detour(6);
        first.into_iter().chain(std::iter::repeat_with(move || state.stretch()).flatten())
    }

    fn stretch(&mut self) -> Vec<Vec<Step>> {
        match self.rng.u8(..20) {
            0..12 => {
                let equal = self.rng.usize(1..=6);
                self.detour(equal)
            }
            12 => self.every_form(),
            _ => self.arguments(),
        }
    }

    /// So many `equal` passes, and then a few in which one call has another form. It seldom keeps that.
    fn detour(&mut self, equal: usize) -> Vec<Vec<Step>> {
        let Self { sites, steps, rng, .. } = self;
        let mut passes = vec![steps.clone(); equal];
        let (at, form) = loop {
            let at = rng.usize(..sites.len());
            let form = pick(rng, &sites[at].forms);
            if sites[at].forms.len() > 1 && form != steps[at].form {
                break (at, form);
            }
        };
        let mut changed = steps.clone();
        changed[at] = sites[at].place(form, rng);
        passes.extend(vec![changed.clone(); rng.usize(1..=4)]);
        if rng.u8(..16) == 0 {
            *steps = changed;
        }
        passes
    }

    /// Passes in which every call takes any of its forms.
    fn every_form(&mut self) -> Vec<Vec<Step>> {
        let Self { sites, rng, .. } = self;
        let count = rng.usize(2..16);
        let mut step = |site: &Site| site.place(pick(rng, &site.forms), rng);
        (0..count).map(|_| sites.iter().map(&mut step).collect()).collect()
    }

    /// Passes in which the built-ins and a few library calls get new arguments, but keep their plans.
    fn arguments(&mut self) -> Vec<Vec<Step>> {
        let Self { sites, steps, rng, changes_per_pass, .. } = self;
        let (mut calls, builtins): (Vec<_>, Vec<_>) =
            (0..steps.len()).partition(|&at| steps[at].form.is_library_call());
        let count = rng.usize(30..150);
        let pass = |_| {
            rng.shuffle(&mut calls);
            for &at in calls[..*changes_per_pass].iter().chain(&builtins) {
                sites[at].vary(&mut steps[at], rng);
            }
            steps.clone()
        };
        (0..count).map(pass).collect()
    }
}

impl Site {
    /// Gives each operand of `form` an address.
    fn place(&self, form: Form, rng: &mut Rng) -> Step {
        let at = std::array::from_fn(|operand| {
            let start = match (operand, self.source) {
                (0, Some(source)) => source,
                (RESULT, _) => self.start + ALIGNMENT * rng.usize(..RESULT_PLACES),
                _ => ALIGNMENT * rng.usize(..INPUT_PLACES),
            };
            start + form.offsets[operand] * form.width(operand)
        });
        Step { form, at, follows: self.source.is_some() }
    }

    /// Changes the scalars, one address, or all of them. A built-in's length and offsets change too.
    fn vary(&self, step: &mut Step, rng: &mut Rng) {
        let (old, choice) = (*step, rng.u8(..3));
        if choice != 1 {
            let free = step.form.factors.iter_mut().filter(|value| ![0.0, 1.0].contains(value));
            // The sign stays, since the scale of attention must be positive.
            free.for_each(|value| *value = factor(rng).copysign(*value));
        }
        if choice == 0 && *step != old {
            return;
        }
        if let Call::Builtin(_, len) = &mut step.form.call {
            *len = rng.usize(1..=LONGEST);
            step.form.offsets = [(); 5].map(|()| rng.usize(..32));
        }
        let moved = self.place(step.form, rng);
        match choice {
            1 if step.form.is_library_call() => {
                let operand = rng.usize(..=RESULT);
                step.at[operand] = moved.at[operand];
            }
            _ => *step = moved,
        }
    }
}
