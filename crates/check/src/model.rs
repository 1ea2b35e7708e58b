//! What a program means: its steps, done one after another to plain vectors.
//!
//! Nothing here knows of the runtime, and streams play no part.

use std::collections::{BTreeMap, HashSet};
use std::rc::Rc;

use crate::program::{ARRAYS, GRAPHS, Span, Step};

/// `None` where the contents are unspecified.
pub type Values = Vec<Option<u32>>;

/// A relay through more elements than this may not fit, and so is no part of a capture.
pub const SMALL_RELAY: usize = 1024;

/// What the mixing kernel makes of an element. It tells its three inputs apart.
pub fn mix(old: u32, a: u32, b: u32) -> u32 {
    (old.wrapping_mul(31) ^ a).wrapping_add(b.wrapping_mul(0x9e37_79b1))
}

/// Removes the steps that make no sense where they stand, and gives each result of the others.
pub fn evaluate(steps: &mut Vec<Step>) -> BTreeMap<usize, Values> {
    let mut model = Model::default();
    model.steps(steps);
    model.results
}

#[derive(Default)]
struct Model {
    /// Every array that was ever made, since graphs keep theirs after a drop.
    memory: Vec<Values>,
    /// Each slot's place in memory, and whether it is pinned.
    arrays: [Option<(usize, bool)>; ARRAYS],
    graphs: [Option<Rc<[Effect]>>; GRAPHS],
    capture: Option<Vec<Effect>>,
    /// What the threads before this one used, and whether they wrote it. `None` outside threads.
    taken: Option<HashSet<(Resource, bool)>>,
    used: HashSet<(Resource, bool)>,
    results: BTreeMap<usize, Values>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Resource {
    Array(usize),
    Memory(usize),
    Graph(usize),
}

/// A change to memory. Its spans name places in memory, not slots.
#[derive(Clone)]
struct Effect {
    to: Span,
    from: Vec<Span>,
    change: Change,
}

#[derive(Clone, Copy)]
enum Change {
    Sequence(u32),
    Add(u32),
    Copy,
    Mix,
    Reverse,
}

impl Model {
    fn steps(&mut self, steps: &mut Vec<Step>) {
        steps.retain_mut(|step| self.step(step).is_some());
    }

    fn step(&mut self, step: &mut Step) -> Option<()> {
        let eager = self.capture.is_none();
        match *step {
            Step::New { array, len, pinned, base, .. } => {
                // A graph's temporary would not keep its contents from one replay to the next.
                require(eager || base.is_some())?;
                self.claim(Resource::Array(array), true)?;
                self.arrays[array] = Some((self.memory.len(), pinned));
                self.memory.push(vec![None; len]);
                let all = Span { array, start: 0, len };
                base.map_or(Some(()), |base| self.write(all, &[], Change::Sequence(base)))
            }
            Step::Drop { array } => {
                self.claim(Resource::Array(array), true)?;
                self.arrays[array].take().map(drop)
            }
            Step::Sequence { to, base, .. } | Step::Upload { to, base, .. } => {
                self.write(to, &[], Change::Sequence(base))
            }
            Step::Add { to, value, .. } => self.write(to, &[], Change::Add(value)),
            Step::Copy { from, to, .. } => self.write(to, &[from], Change::Copy),
            Step::Relay { from, to, spare, .. } => {
                require(eager || spare <= SMALL_RELAY)?;
                self.write(to, &[from], Change::Copy)
            }
            Step::Mix { from, to, .. } => self.write(to, &from, Change::Mix),
            Step::Reverse { to, .. } => {
                require(self.arrays[to.array]?.1)?;
                self.write(to, &[], Change::Reverse)
            }
            Step::Download { result, from, .. } => self.observe(result, from),
            Step::HostRead { result, from } => {
                require(self.arrays[from.array]?.1)?;
                self.observe(result, from)
            }
            Step::HostWrite { to, base } => {
                require(eager && self.arrays[to.array]?.1)?;
                self.write(to, &[], Change::Sequence(base))
            }
            Step::Stall { .. } | Step::WaitFor { .. } | Step::Fork { .. } | Step::Renew { .. } => {
                Some(())
            }
            Step::Synchronize { .. } | Step::Trim => require(eager),
            Step::Capture { graph, ref mut body, .. } => {
                require(eager)?;
                self.claim(Resource::Graph(graph), true)?;
                self.capture = Some(Vec::new());
                self.steps(body);
                self.graphs[graph] = self.capture.take().map(Rc::from);
                Some(())
            }
            Step::Replay { graph, rival, .. } => {
                require(eager || rival.is_none())?;
                self.claim(Resource::Graph(graph), false)?;
                let effects = self.graphs[graph].clone()?;
                effects.iter().try_for_each(|effect| self.claim_all(effect))?;
                for _ in 0..=usize::from(rival.is_some()) {
                    effects.iter().cloned().for_each(|effect| self.issue(effect));
                }
                Some(())
            }
            Step::DropGraph { graph } => {
                self.claim(Resource::Graph(graph), true)?;
                self.graphs[graph].take().map(drop)
            }
            Step::Threads(ref mut bodies) => {
                require(eager && self.taken.is_none())?;
                self.taken = Some(HashSet::new());
                for body in bodies.iter_mut() {
                    self.steps(body);
                    self.taken.as_mut()?.extend(self.used.drain());
                }
                self.taken = None;
                bodies.retain(|body| !body.is_empty());
                require(!bodies.is_empty())
            }
        }
    }

    /// Fails if the order of this use and another thread's would matter.
    fn claim(&mut self, resource: Resource, write: bool) -> Option<()> {
        if let Some(taken) = &self.taken {
            let conflicts =
                taken.contains(&(resource, true)) || (write && taken.contains(&(resource, false)));
            require(!conflicts)?;
            self.used.insert((resource, write));
        }
        Some(())
    }

    fn claim_all(&mut self, effect: &Effect) -> Option<()> {
        effect.from.iter().try_for_each(|from| self.claim(Resource::Memory(from.array), false))?;
        self.claim(Resource::Memory(effect.to.array), true)
    }

    fn locate(&mut self, span: Span) -> Option<Span> {
        self.claim(Resource::Array(span.array), false)?;
        let (place, _) = self.arrays[span.array]?;
        (span.range().end <= self.memory[place].len()).then_some(Span { array: place, ..span })
    }

    fn write(&mut self, to: Span, from: &[Span], change: Change) -> Option<()> {
        let apart = |from: &Span| {
            from.array != to.array || from.range().end <= to.start || to.range().end <= from.start
        };
        require(from.iter().all(|from| from.len == to.len && apart(from)))?;
        let from = from.iter().map(|&from| self.locate(from)).collect::<Option<_>>()?;
        let effect = Effect { to: self.locate(to)?, from, change };
        self.claim_all(&effect)?;
        self.issue(effect);
        Some(())
    }

    fn observe(&mut self, result: usize, from: Span) -> Option<()> {
        require(self.capture.is_none())?;
        let from = self.locate(from)?;
        self.claim(Resource::Memory(from.array), false)?;
        self.results.insert(result, self.memory[from.array][from.range()].to_vec());
        Some(())
    }

    fn issue(&mut self, effect: Effect) {
        if let Some(effects) = &mut self.capture {
            return effects.push(effect);
        }
        let Effect { to, from, change } = effect;
        let at = |span: Span, index: usize| self.memory[span.array][span.start + index];
        let value = |index: usize| match change {
            Change::Sequence(base) => Some(base.wrapping_add(index as u32)),
            Change::Add(value) => Some(at(to, index)?.wrapping_add(value)),
            Change::Copy => at(from[0], index),
            Change::Mix => Some(mix(at(to, index)?, at(from[0], index)?, at(from[1], index)?)),
            Change::Reverse => at(to, to.len - 1 - index),
        };
        let values: Values = (0..to.len).map(value).collect();
        self.memory[to.array][to.range()].copy_from_slice(&values);
    }
}

fn require(condition: bool) -> Option<()> {
    condition.then_some(())
}
