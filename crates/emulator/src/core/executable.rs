//! Executable graphs: snapshots of graphs that can be launched and updated.
//!
//! A launch issues one operation for each node, with the graph's edges as its only order. The nodes are spread
//! over timelines so that each timeline follows a path, and so a missing edge is found as a missing event is.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use anabranch_emulator_settings::Check;

use super::conditional::Condition;
use super::error::valid;
use super::events::Point;
use super::graph::{Action, Graphs, UserObject};
use super::schedule::{self, Operation, Origin};
use super::work::Work;
use super::{Error, Handle, Result, State, checks, lock, new_handle};
use crate::report::Site;

/// A graph in which each child is replaced by its nodes, between two markers.
#[derive(Clone, Default)]
pub struct Flat {
    /// Each comes after those that it depends on.
    steps: Vec<Step>,
    objects: Vec<Arc<UserObject>>,
    /// These include the conditions of its bodies.
    conditions: Vec<Arc<Condition>>,
}

#[derive(Clone)]
struct Step {
    /// The node that it was made from. Both markers of a child have the child's node.
    node: Handle,
    action: Action,
    after: Vec<usize>,
    device: usize,
    site: Site,
    is_enabled: bool,
}

pub(super) struct Executable {
    flat: Arc<Flat>,
    graph: Handle,
    flags: u64,
    /// The timeline of each step.
    timelines: Vec<usize>,
    /// The end of the last launch, which the next one waits for.
    last: Option<Arc<Operation>>,
}

/// The flag by which a launch first frees what the last one has left allocated.
const AUTO_FREE: u64 = 1;

/// Why an update was refused, with the numbers of `cudaGraphExecUpdateResult`.
#[derive(Clone, Copy)]
pub enum Mismatch {
    /// The nodes or the edges differ.
    Topology = 2,
    /// A node is of another kind.
    NodeType = 3,
    /// A node has changed in a way that cannot be followed.
    Parameters = 5,
}

impl Flat {
    pub(super) fn new(graphs: &Graphs, graph: Handle) -> Result<Self> {
        let mut flat = Self::default();
        flat.add(graphs, graph, None).map(|()| flat)
    }

    pub(super) fn kinds(&self) -> impl Iterator<Item = u32> {
        self.steps.iter().map(|step| step.action.kind())
    }

    pub(super) fn may_share_with_host(&self) -> bool {
        let may = |step: &Step| matches!(&step.action, Action::Work(w) if w.may_share_with_host());
        self.steps.iter().any(may)
    }

    /// Adds the nodes of a graph. Those without dependencies come after the step `entry`.
    fn add(&mut self, graphs: &Graphs, graph: Handle, entry: Option<usize>) -> Result {
        let (graph, mut places) = (graphs.get(graph)?, HashMap::new());
        self.objects.extend(graph.objects.values().map(|entry| entry.0.clone()));
        self.conditions.extend(graph.conditions.iter().cloned());
        for handle in graph.sorted()? {
            let node = &graph.nodes[&handle];
            let mut after: Vec<_> = node.dependencies.iter().map(|one| places[one]).collect();
            after.extend(entry.filter(|_| node.dependencies.is_empty()));
            let action = match &node.action {
                Action::Choice(choice) => {
                    let choice = choice.snapshot(graphs)?;
                    self.conditions
                        .extend(choice.bodies.iter().flat_map(|one| one.conditions.clone()));
                    Action::Work(Work::Choice(Arc::new(choice)))
                }
                other => other.clone(),
            };
            let (device, site) = (node.device, node.site.clone());
            let step = Step { node: handle, action, after, device, site, is_enabled: true };
            self.steps.push(step.clone());
            if let Action::Child(child) = node.action {
                let first = self.steps.len() - 1;
                self.add(graphs, child, Some(first))?;
                self.steps.push(Step { after: (first..self.steps.len()).collect(), ..step });
            }
            places.insert(handle, self.steps.len() - 1);
        }
        Ok(())
    }
}

impl Step {
    /// Whether an executable graph can take a new action in place of this one.
    fn accepts(&self, new: &Action) -> std::result::Result<(), Mismatch> {
        let is_flat = |region: &super::region::Region| region.bytes() == region.width;
        let fits = match (&self.action, new) {
            (old, _) if old.kind() != new.kind() => return Err(Mismatch::NodeType),
            (Action::Work(Work::Copy(old)), Action::Work(Work::Copy(new))) => {
                (old.to.device(), old.from.device()) == (new.to.device(), new.from.device())
            }
            (Action::Work(Work::Fill(old)), Action::Work(Work::Fill(new))) => {
                let (old, new) = (old.to.region, new.to.region);
                is_flat(&old) && is_flat(&new)
                    || (old.width, old.repeats) == (new.width, new.repeats)
            }
            _ => true,
        };
        if fits { Ok(()) } else { Err(Mismatch::Parameters) }
    }
}

/// Gives some steps the actions of others, unless the two differ in shape. `new` counts its places from `first`.
fn update(
    old: &mut [Step],
    new: Vec<Step>,
    first: usize,
) -> std::result::Result<(), (Mismatch, Handle)> {
    if old.len() != new.len() {
        return Err((Mismatch::Topology, 0));
    }
    for (old, new) in old.iter().zip(&new) {
        let after = old.after.iter().filter_map(|place| place.checked_sub(first));
        let same = after.eq(new.after.iter().copied());
        (if same { old.accepts(&new.action) } else { Err(Mismatch::Topology) })
            .map_err(|mismatch| (mismatch, new.node))?;
    }
    old.iter_mut().zip(new).for_each(|(old, new)| (old.action, old.site) = (new.action, new.site));
    Ok(())
}

impl State {
    fn executable(&mut self, handle: Handle) -> Result<&mut Executable> {
        self.executables.get_mut(&handle).ok_or(Error::InvalidValue)
    }

    /// Takes a snapshot of a graph. One that allocates, frees or chooses can have only one at a time.
    pub fn instantiate(&mut self, graph: Handle, flags: u64) -> Result<Handle> {
        let has_other = || self.executables.values().any(|other| other.graph == graph);
        valid(!(self.graphs.get(graph)?.has_unique_nodes() && has_other()))?;
        let flat = Flat::new(&self.graphs, graph)?;
        let (handle, timelines, flat) = (new_handle(), self.take_timelines(&flat), Arc::new(flat));
        self.executables.insert(handle, Executable { flat, graph, flags, timelines, last: None });
        Ok(handle)
    }

    /// Gives each step a timeline: that of a dependency that no other step has continued, or else a new one.
    pub(super) fn take_timelines(&mut self, flat: &Flat) -> Vec<usize> {
        let (mut timelines, mut is_continued) = (Vec::new(), vec![false; flat.steps.len()]);
        for step in &flat.steps {
            let open = step.after.iter().find(|&&place| !is_continued[place]);
            open.inspect(|&&place| is_continued[place] = true);
            timelines.push(
                open.map_or_else(|| self.schedule.take_timeline(), |&place| timelines[place]),
            );
        }
        timelines
    }

    pub(super) fn free_timelines(&mut self, timelines: BTreeSet<usize>) {
        timelines.into_iter().for_each(|timeline| self.schedule.free_timeline(timeline));
    }

    /// Issues an operation for each step, all after `entry`. They name the stream and the launch of `origin`.
    pub(super) fn issue_steps(
        &mut self,
        flat: &Flat,
        timelines: &[usize],
        entry: &Arc<Operation>,
        origin: &Origin,
    ) -> Vec<Arc<Operation>> {
        let mut issued = Vec::<Arc<Operation>>::new();
        for (step, &timeline) in flat.steps.iter().zip(timelines) {
            let mut after: Vec<_> = step.after.iter().map(|&place| issued[place].clone()).collect();
            after.extend(step.after.is_empty().then(|| entry.clone()));
            if let Action::Wait(event) = step.action
                && let Ok(Point::Marker(marker)) = self.event(event).map(|event| &event.point)
            {
                after.push(marker.clone());
            }
            let work = match &step.action {
                Action::Work(work) if step.is_enabled => work.clone(),
                Action::Allocate(reserved) => Work::Allocate(reserved.allocation.clone()),
                _ => Work::Marker,
            };
            let origin =
                Origin { timeline, device: step.device, site: step.site.clone(), ..origin.clone() };
            let operation = self.issue(origin, work, &after);
            if let Action::Record(event) = step.action
                && let Ok(event) = self.event(event)
            {
                event.point = Point::Marker(operation.clone());
            }
            issued.push(operation);
        }
        issued
    }

    /// Launches that have been issued go on.
    pub fn destroy_executable(&mut self, handle: Handle) -> Result {
        let timelines = self.executables.remove(&handle).ok_or(Error::InvalidValue)?.timelines;
        self.free_timelines(timelines.into_iter().collect());
        Ok(())
    }

    /// The flags that it was instantiated with.
    pub fn executable_flags(&mut self, handle: Handle) -> Result<u64> {
        Ok(self.executable(handle)?.flags)
    }

    /// Takes the actions of a graph of the same shape. A refusal names the graph's node that differs, or 0.
    pub fn update_executable(
        &mut self,
        handle: Handle,
        graph: Handle,
    ) -> Result<Option<(Mismatch, Handle)>> {
        let new = Flat::new(&self.graphs, graph)?;
        let flat = Arc::make_mut(&mut self.executable(handle)?.flat);
        let refusal = update(&mut flat.steps, new.steps, 0).err();
        if refusal.is_none() {
            (flat.objects, flat.conditions) = (new.objects, new.conditions);
        }
        Ok(refusal)
    }

    /// The steps from that of a node onwards, and the place of the first.
    fn steps_from(&mut self, handle: Handle, node: Handle) -> Result<(&mut [Step], usize)> {
        let steps = &mut Arc::make_mut(&mut self.executable(handle)?.flat).steps;
        let place = steps.iter().position(|step| step.node == node).ok_or(Error::InvalidValue)?;
        Ok((&mut steps[place..], place))
    }

    /// Changes what one node does in later launches.
    pub fn update_step(&mut self, handle: Handle, node: Handle, action: Action) -> Result {
        let child = match action {
            Action::Child(child) => Some(Flat::new(&self.graphs, child)?),
            _ => self.prepare(action.clone()).map(|_| None)?,
        };
        let (steps, place) = self.steps_from(handle, node)?;
        valid(steps[0].accepts(&action).is_ok() && !action.is_unique())?;
        if let Some(child) = child {
            let end = steps.iter().rposition(|step| step.node == node).unwrap_or(1);
            return valid(update(&mut steps[1..end], child.steps, place + 1).is_ok());
        }
        (steps[0].action, steps[0].site) = (action, Site::here());
        Ok(())
    }

    /// Whether a kernel, a copy or a fill runs in later launches.
    pub fn is_step_enabled(&mut self, handle: Handle, node: Handle) -> Result<&mut bool> {
        let step = &mut self.steps_from(handle, node)?.0[0];
        valid(step.action.kind() <= 2).map(|()| &mut step.is_enabled)
    }
}

/// Counts a launch's allocations towards the limit, and its frees. If one is refused, nothing changes.
fn account(steps: &[Step]) -> Result {
    let change = |step: &Step, is_undone: bool| match (&step.action, is_undone) {
        (Action::Allocate(reserved), false) => {
            valid(reserved.allocation.is_released()).and_then(|()| reserved.allocation.claim())
        }
        (Action::Allocate(reserved), true) => reserved.allocation.release(),
        (Action::Work(Work::Free(allocation)), false) => allocation.release(),
        (Action::Work(Work::Free(allocation)), true) => allocation.claim(),
        _ => Ok(()),
    };
    steps.iter().enumerate().try_for_each(|(done, step)| {
        let undo = |_: &Error| steps[..done].iter().rev().for_each(|step| _ = change(step, true));
        change(step, false).inspect_err(undo)
    })
}

/// Launches an executable graph in a stream.
pub fn launch(handle: Handle, stream: Handle) -> Result {
    let mut state = lock()?;
    let stream = state.resolve(stream)?;
    state.executable(handle)?;
    state.forbid_capture(stream)?;
    let Executable { flat, flags, timelines, last, .. } = state.executable(handle)?;
    let (flat, frees_first, timelines, last) =
        (flat.clone(), *flags & AUTO_FREE != 0, timelines.clone(), last.clone());
    let mut entry = state.append(stream, Work::Marker, last.as_slice());
    for step in flat.steps.iter().filter(|_| frees_first) {
        if let Action::Allocate(reserved) = &step.action
            && reserved.allocation.release().is_ok()
        {
            entry = state.append(stream, Work::Free(reserved.allocation.clone()), &[]);
        }
    }
    account(&flat.steps).inspect_err(|_| schedule::start(&mut state, &entry, false))?;
    for reset in flat.conditions.iter().filter_map(|condition| condition.reset.clone()) {
        entry = state.append(stream, reset, &[]);
    }
    let graph = Some(Arc::new(Site::here()));
    let origin = Origin { graph, ..state.streams[&stream].origin(Site::default()) };
    let issued = state.issue_steps(&flat, &timelines, &entry, &origin);
    let may_share = checks(Check::Host) && flat.may_share_with_host();
    let end = state.append(stream, Work::Keep(flat), &issued);
    state.executable(handle)?.last = Some(end.clone());
    schedule::start(&mut state, &end, may_share);
    Ok(())
}
