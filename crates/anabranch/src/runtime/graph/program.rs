//! A recorded tape, made ready to run.

use std::borrow::Cow;
use std::sync::Arc;

use smallvec::SmallVec;

use super::Arena;
use super::footprint::{Choices, Footprint};
use super::layout::{Layout, Slot};
use super::progress::Progress;
use super::schedule::Schedule;
use crate::backend::{Executable, Node, Operation, Shared};
use crate::base::error::{Call, ErrorKind, Label, Outcome, Place};
use crate::base::memory::Space;
use crate::base::sync::{Mutex, Rank};
use crate::order::Rule;
use crate::runtime::recording::{Recording, Tape, TapeStep, Use};
use crate::runtime::{Access, Buffer, StreamCore};

pub(crate) struct Program {
    /// Declared before the steps, whose objects it uses.
    built: Mutex<Option<Built>>,
    /// The call that captured it.
    origin: Call,
    steps: Vec<TapeStep>,
    schedule: Schedule,
    arena: Arc<Arena>,
    slots: Vec<Slot>,
    footprint: Footprint,
    progress: Option<Progress>,
}

/// A graph, and what it was built for.
struct Built {
    executable: Shared<Executable>,
    /// The address of the arena.
    base: usize,
    /// The blocks of paged arrays that its kernels were told that they may touch. Only the CPU checks that.
    choices: Choices,
}

impl Program {
    /// If `in_order`, each step follows the one before it, whatever they read and write.
    pub fn new(origin: Call, mut tape: Tape, arena: Arc<Arena>, in_order: bool) -> Outcome<Self> {
        let mut steps = std::mem::take(&mut tape.steps);
        let lay_out = |steps: &[TapeStep]| {
            let building = &arena.device().timelines().graph_building;
            building.on(|| Layout::new(origin, &tape.buffers, steps, &arena, in_order))
        };
        let mut layout = lay_out(&steps)?;
        if !layout.fits {
            for step in &mut steps {
                if let Some(operation) =
                    arena.device().without_workspace(origin, &step.operation)?
                {
                    step.operation = operation;
                    step.uses.pop();
                }
            }
            layout = lay_out(&steps)?;
        }
        let Layout { slots, schedule, .. } = layout;
        let footprint = Footprint::new(&steps, &slots, std::mem::take(&mut tape.selections));
        let built = Mutex::new(Rank::Leaf, None);
        let progress = arena.device().config().debug_sync.then(Progress::new);
        let program = Self { built, origin, steps, schedule, arena, slots, footprint, progress };
        program.executable(program.footprint.choices())?;
        program.arena.share_berths(program.berth_blocks());
        Ok(program)
    }

    pub fn arena(&self) -> &Arena {
        &self.arena
    }

    /// The name of each step, and where the program issued it.
    pub fn steps(&self) -> impl ExactSizeIterator<Item = (&str, Place)> {
        self.steps.iter().map(|step| (&*step.name, step.location))
    }

    /// The step in which the device failed, if a replay's `error` comes from one and it is known.
    pub fn failed_step(&self, error: &ErrorKind) -> Option<(&str, Place)> {
        // A GPU's fault shows as an error of the driver. Any other fault is recorded in the back end.
        let has_failed = matches!(error, ErrorKind::Driver { .. })
            || self.arena.device().backend().fault().check().is_err();
        self.steps().nth(self.progress.as_ref().filter(|_| has_failed)?.running())
    }

    /// Each edge, as the places of the earlier step and the later one.
    pub fn edges(&self) -> impl Iterator<Item = (usize, usize)> {
        let nodes = self.schedule.predecessors.iter().enumerate();
        nodes.flat_map(|(to, before)| before.iter().map(move |&from| (from, to)))
    }

    pub fn temporary_bytes(&self) -> usize {
        self.schedule.arena_bytes + self.berth_blocks().map(|block| block.bytes()).sum::<usize>()
    }

    fn berth_blocks(&self) -> impl Iterator<Item = &Arc<Buffer>> {
        self.slots.iter().filter_map(|slot| match slot {
            Slot::Kept(buffer) if buffer.holds_berths() => Some(buffer),
            _ => None,
        })
    }

    /// Submits the graph as one operation. In a capture its steps are recorded one by one instead,
    /// so that the new graph can order and place them as it does its own.
    pub fn replay(&self, call: Call, stream: &StreamCore) -> Outcome {
        stream.device().check_owns("graph", self.arena.device())?;
        if let Some(recording) = stream.recording() {
            return self.record_steps(stream, &recording);
        }
        let choices = self.footprint.choices();
        let pagings = self.footprint.pagings(&self.slots, &choices)?;
        let (executable, arena) = self.executable(choices)?;
        let kept = self.footprint.accesses(&self.slots, &pagings);
        let accesses: SmallVec<[Access; 16]> =
            kept.chain(arena.iter().map(Buffer::write)).collect();
        let accesses = if Rule::Replay.holds() { &accesses[..] } else { &[] };
        // SAFETY: the accesses cover those of all nodes, at the addresses that they were built with,
        // and the edges order every two nodes that conflict.
        unsafe { stream.submit(call, &Operation::Replay(executable), accesses) }
    }

    fn record_steps(&self, stream: &StreamCore, recording: &Recording) -> Outcome {
        let buffer = |slot: &Slot| match *slot {
            Slot::Kept(ref buffer) => buffer.clone(),
            Slot::Temporary(bytes) => {
                Buffer::deferred(self.origin, stream.device(), Space::Device, bytes)
            }
        };
        let buffers: Vec<_> = self.slots.iter().map(buffer).collect();
        let choices = self.footprint.choices();
        let paging = |paged| self.footprint.paging(paged, &choices);
        let operands = Vec::from_iter(self.steps.iter().map(|step| {
            Vec::from_iter(step.operands().map(|(one, paged)| (one, paged.map(paging))))
        }));
        let steps = self.steps.iter().zip(&operands).map(|(step, operands)| {
            let accesses = operands
                .iter()
                .map(|(one, paging)| one.access(&buffers[one.buffer], paging.as_ref()));
            let label = Label { name: &step.name, location: step.location };
            (label, &step.operation, accesses.collect())
        });
        recording.add_together(&Vec::from_iter(steps))
    }

    /// The graph and the arena's block. The graph is built again if that block has moved, or if its
    /// kernels are told their blocks and those have changed.
    fn executable(
        &self,
        mut choices: Choices,
    ) -> Outcome<(Shared<Executable>, Option<Arc<Buffer>>)> {
        if !self.arena.device().backend().capabilities().runs_on_host {
            choices.clear();
        }
        let (bytes, user) = (self.schedule.arena_bytes, self.arena.user());
        let block = (bytes > 0).then(|| self.arena.at_least(self.origin, bytes)).transpose()?;
        let base = block.as_ref().map_or(Ok(0), |block| block.address(user))?;
        if let Some(built) = &*self.built.lock()
            && built.base == base
            && built.choices.iter().zip(&choices).all(|(old, new)| Arc::ptr_eq(old, new))
        {
            return Ok((built.executable.clone(), block));
        }
        let start = |(slot, offset): (&Slot, &usize)| match slot {
            Slot::Kept(buffer) => buffer.address(user),
            Slot::Temporary(_) => Ok(base + offset),
        };
        let starts: Vec<usize> =
            self.slots.iter().zip(&self.schedule.offsets).map(start).collect::<Outcome<_>>()?;
        let operations = Vec::from_iter(self.steps.iter().map(|step| with_blocks(step, &choices)));
        let follows_unset = self.arena.device().backend().capabilities().follows_unset;
        // An empty use is ordered after no other step, not even after the earlier users of the temporary's place.
        let temporary = |one: &Use| match self.slots[one.buffer] {
            Slot::Temporary(bytes) if follows_unset && !one.range.is_empty() => {
                Some((one.buffer, starts[one.buffer]..starts[one.buffer] + bytes))
            }
            _ => None,
        };
        let nodes = self.steps.iter().zip(&operations).zip(&self.schedule.predecessors);
        let nodes = nodes.map(|((step, operation), before)| Node {
            operation,
            addresses: step.uses.iter().map(|one| starts[one.buffer] + one.range.start).collect(),
            predecessors: if Rule::GraphEdge.holds() { before } else { &[] },
            temporaries: step.uses.iter().filter_map(temporary).collect(),
        });
        let (device, nodes) = (self.arena.device(), nodes.collect::<Vec<_>>());
        let build = || match &self.progress {
            Some(progress) => progress.build(device.backend(), &nodes),
            None => device.backend().build(&nodes),
        };
        let executable =
            Shared::new(device.timelines().graph_building.on(|| device.making_room(build))?);
        let outdated =
            self.built.lock().replace(Built { executable: executable.clone(), base, choices });
        drop(outdated);
        Ok((executable, block))
    }
}

/// The step's operation, whose paged arguments have the blocks of `choices` if there are any.
fn with_blocks<'a>(step: &'a TapeStep, choices: &Choices) -> Cow<'a, Operation> {
    let mut operation = Cow::Borrowed(&step.operation);
    for &(operand, paged) in &step.paged {
        let Some(choice) = choices.get(paged.selection) else { continue };
        match operation.to_mut() {
            Operation::Launch(launch) => {
                launch.arguments.set_blocks(operand, choice.used.words(), choice.written.words());
            }
            Operation::HostFunction(function) => {
                *function =
                    Shared::new(function.with_blocks(operand, &choice.used, &choice.written));
            }
            Operation::Library { blocks: Some(blocks), .. } => {
                let mut all = blocks.to_vec();
                let own = all.iter_mut().filter(|one| one.operand == operand);
                own.for_each(|one| one.used = choice.used.clone());
                *blocks = Shared::new(all);
            }
            _ => {}
        }
    }
    operation
}
