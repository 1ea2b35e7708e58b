//! Verifies and times plans on a [`Sample`].
//!
//! Its work runs as graphs where it can be recorded. Once two streams have each launched more than a few
//! kernels directly, the driver adds about 0.2 µs to every node of every graph, for the rest of the process.

use std::time::Duration;

use super::GpuPlan;
use super::sample::{GUARD, Sample};
use crate::backend::cuda::{Graph, Place, Queue};
use crate::backend::library::{Lent, PlanArguments};
use crate::backend::{Problem, Scratch};
use crate::base::error::Outcome;

/// Longer sums take too long to compare, and are no longer exact in `f32`.
const MOST_TERMS: usize = 1 << 22;
/// A plan that takes longer than this is timed in fewer executions.
const SLOW: Duration = Duration::from_millis(1);

pub(super) struct Probe<'a> {
    queue: &'a Queue,
    sample: Sample,
    _memory: Lent,
}

/// A probe with a workspace for one plan.
pub(super) struct Trial<'a> {
    probe: &'a Probe<'a>,
    plan: &'a GpuPlan,
    workspace: Lent,
}

impl<'a> Probe<'a> {
    /// Whether a probe for `problem` is possible, and takes at most so much memory.
    pub fn fits(problem: &Problem, bytes: usize) -> bool {
        problem.work.terms() <= MOST_TERMS && Sample::bytes(problem) <= bytes
    }

    /// `None` if memory is short. The caller has `queue` to itself.
    pub fn new(
        queue: &'a Queue,
        problem: &Problem,
        scratch: &dyn Scratch,
    ) -> Outcome<Option<Self>> {
        let Some(memory) = scratch.take(Sample::bytes(problem))? else { return Ok(None) };
        let probe = Self { queue, sample: Sample::new(problem, memory.address), _memory: memory };
        // SAFETY: the sample's memory is the probe's.
        probe.task(None, &|queue| unsafe { probe.sample.prepare(queue) })?.run()?;
        Ok(Some(probe))
    }

    /// `enqueue` may execute `plan`, and touch only the memory of the probe and of a trial.
    fn task(
        &'a self,
        plan: Option<&GpuPlan>,
        enqueue: &'a dyn Fn(&Queue) -> Outcome,
    ) -> Outcome<Task<'a>> {
        let (context, mut graph) = (&self.queue.context, None);
        if plan.map_or(context.green.is_some(), GpuPlan::can_be_recorded) {
            match context.record(Place::Green, |queue| enqueue(queue.0.cuda()?)) {
                Ok(template) => graph = Some(template.instantiate()?),
                Err(cause) if !context.may_be_due_to_green(&cause) => return Err(cause),
                Err(cause) => plan.into_iter().for_each(|plan| plan.note_failure_to_record(&cause)),
            }
        }
        Ok(Task { queue: self.queue, enqueue, graph })
    }

    /// `None` if memory is short.
    pub fn trial(&'a self, plan: &'a GpuPlan, scratch: &dyn Scratch) -> Outcome<Option<Trial<'a>>> {
        let workspace = scratch.take(plan.workspace_bytes().next_multiple_of(256) + GUARD)?;
        Ok(workspace.map(|workspace| Trial { probe: self, plan, workspace }))
    }
}

/// Work for a probe's queue.
struct Task<'a> {
    queue: &'a Queue,
    enqueue: &'a dyn Fn(&Queue) -> Outcome,
    graph: Option<Graph>,
}

impl Task<'_> {
    fn run(&self) -> Outcome {
        match &self.graph {
            // SAFETY: a probe or a trial synchronises the queue before it lets its memory go.
            Some(graph) => unsafe { self.queue.replay(graph) },
            None => (self.enqueue)(self.queue),
        }
    }
}

impl Trial<'_> {
    fn execute(&self, queue: &Queue) -> Outcome {
        let arguments =
            PlanArguments { workspace: self.workspace.address, ..self.probe.sample.arguments };
        // SAFETY: the memory is the trial's, which synchronises the queue before it lets go.
        unsafe { self.plan.execute(queue, &arguments) }
    }

    /// Whether the plan writes every element of the result, correctly, and nothing beside it.
    pub fn is_right(&self) -> Outcome<bool> {
        let (probe @ &Probe { queue, ref sample, .. }, start) =
            (self.probe, self.workspace.address);
        let workspace = start..start + self.plan.workspace_bytes().next_multiple_of(256);
        // SAFETY: all that memory is the trial's.
        let judge =
            |on: &Queue| unsafe { sample.judge(on, workspace.clone(), || self.execute(on)) };
        probe.task(Some(self.plan), &judge)?.run()?;
        // SAFETY: the word is the probe's.
        Ok(unsafe { queue.read_word(sample.verdict)? } == 0)
    }

    /// The time of one execution. Inside a graph the host's cost of launching does not count.
    pub fn time(&self) -> Outcome<Duration> {
        let queue = self.probe.queue;
        let events = [queue.event(true)?, queue.event(true)?, queue.event(true)?];
        let least_of_two = |repeats: u32| -> Outcome<Duration> {
            let repeat = |on: &Queue| (0..repeats).try_for_each(|_| self.execute(on));
            let task = self.probe.task(Some(self.plan), &repeat)?;
            for event in &events {
                task.run().and_then(|()| queue.record(event))?;
            }
            queue.synchronize()?;
            Ok(events[1].since(&events[0])?.min(events[2].since(&events[1])?) / repeats)
        };
        let once = least_of_two(1)?;
        if once > SLOW { Ok(once) } else { least_of_two(4) }
    }
}

// Lent memory is reused as soon as it is dropped, also after a failure.

impl Drop for Probe<'_> {
    fn drop(&mut self) {
        self.queue.drain();
    }
}

impl Drop for Trial<'_> {
    fn drop(&mut self) {
        self.probe.queue.drain();
    }
}
