//! Graphs as the program builds and edits them.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::conditional::{Choice, Condition};
use super::error::{require, valid};
use super::memory::{self, Allocation, Freed, Space};
use super::streams::Attributes;
use super::work::Work;
use super::{Error, Handle, Result, State, contexts, new_handle};
use crate::report::Site;

/// Keeps the addresses of a graph's allocation for as long as a node may allocate it again.
pub struct Reservation {
    /// That allocation.
    pub allocation: Arc<Allocation>,
}

impl Reservation {
    /// Reserves addresses, but as yet no memory.
    pub fn new(device: usize, bytes: usize) -> Result<Arc<Self>> {
        valid(bytes > 0)?;
        let allocation = memory::allocate(Space::Graph, device, bytes)?;
        allocation.is_held.store(true, Relaxed);
        *allocation.freed.lock() = Some(Freed::NotYetAllocated);
        Ok(Arc::new(Self { allocation }))
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.allocation.let_go();
    }
}

/// What a node does.
#[derive(Clone)]
pub enum Action {
    /// Any work but an allocation.
    Work(Work),
    /// It allocates memory, at the same address in each launch.
    Allocate(Arc<Reservation>),
    /// It runs a graph that belongs to the node.
    Child(Handle),
    /// It runs some of the graphs that belong to it, as a condition says.
    Choice(Arc<Choice<Handle>>),
    /// It records this event.
    Record(Handle),
    /// It waits for this event.
    Wait(Handle),
}

impl Action {
    /// Frees what a node of this or another graph has allocated.
    pub fn free(address: usize) -> Result<Self> {
        let found = memory::find(address).filter(|found| found.address == address);
        let found = found.filter(|found| matches!(found.space, Space::Graph));
        Ok(Self::Work(Work::Free(found.ok_or(Error::InvalidValue)?)))
    }

    /// Its number in `cudaGraphNodeType`. A library's call counts as a kernel.
    pub fn kind(&self) -> u32 {
        match self {
            Self::Work(Work::Kernel(_) | Work::Library(_)) => 0,
            Self::Work(Work::Copy(_)) => 1,
            Self::Work(Work::Fill(_)) => 2,
            Self::Work(Work::Host(_)) => 3,
            Self::Child(_) => 4,
            Self::Work(Work::Marker | Work::Keep(_) | Work::Unmap(_)) => 5,
            Self::Wait(_) => 6,
            Self::Record(_) => 7,
            Self::Allocate(_) | Self::Work(Work::Allocate(_)) => 10,
            Self::Work(Work::Free(_)) => 11,
            Self::Work(Work::Words(_)) => 12,
            Self::Choice(_) | Self::Work(Work::Choice(_)) => 13,
        }
    }

    /// Whether it owns memory or a condition, so that it can be neither cloned nor changed.
    pub(super) fn is_unique(&self) -> bool {
        matches!(self.kind(), 10 | 11 | 13)
    }
}

/// One node.
#[derive(Clone)]
pub struct Node {
    /// What it does.
    pub action: Action,
    /// The nodes that it waits for, in the order in which the edges were added.
    pub dependencies: Vec<Handle>,
    /// The hints for its kernel.
    pub attributes: Attributes,
    /// The context that the program gave it.
    pub context: Handle,
    /// The device that runs it.
    pub device: usize,
    pub(super) site: Site,
    /// The node that it is a clone of.
    original: Option<Handle>,
}

/// Something of the program's that is destroyed when neither it nor any graph refers to it.
pub struct UserObject {
    /// The function that destroys it.
    pub destroy: unsafe extern "C" fn(usize),
    /// The argument for that.
    pub data: usize,
}

impl Drop for UserObject {
    fn drop(&mut self) {
        let Self { destroy, data } = *self;
        // SAFETY: the program gave the function to be called once with this argument, on any thread.
        let _ = std::thread::Builder::new().spawn(move || unsafe { destroy(data) });
    }
}

/// Counted references to user objects, by their handles.
pub type References = HashMap<Handle, (Arc<UserObject>, u64)>;

/// One graph.
#[derive(Default)]
pub struct Graph {
    /// Handles only grow, so these are in the order in which they were added.
    pub nodes: BTreeMap<Handle, Node>,
    pub(super) objects: References,
    pub(super) conditions: Vec<Arc<Condition>>,
    /// Whether it belongs to a node of another graph.
    is_child: bool,
}

impl Graph {
    /// Each edge, as the node that comes first and the node that waits.
    pub fn edges(&self) -> impl Iterator<Item = (Handle, Handle)> {
        let nodes = self.nodes.iter();
        nodes.flat_map(|(&to, node)| node.dependencies.iter().map(move |&from| (from, to)))
    }

    pub(super) fn has_unique_nodes(&self) -> bool {
        self.nodes.values().any(|node| node.action.is_unique())
    }

    /// The nodes in an order that puts each after its dependencies. It fails if they form a cycle.
    pub(super) fn sorted(&self) -> Result<Vec<Handle>> {
        let mut dependents: HashMap<_, Vec<_>> = HashMap::new();
        self.edges().for_each(|(from, to)| dependents.entry(from).or_default().push(to));
        let mut waits: HashMap<_, _> =
            self.nodes.iter().map(|(&handle, node)| (handle, node.dependencies.len())).collect();
        let mut ready: BTreeSet<_> = waits.iter().filter(|one| *one.1 == 0).map(|x| *x.0).collect();
        let mut sorted = Vec::new();
        while let Some(next) = ready.pop_first() {
            sorted.push(next);
            for dependent in dependents.remove(&next).unwrap_or_default() {
                waits.entry(dependent).and_modify(|count| *count -= 1);
                ready.extend((waits[&dependent] == 0).then_some(dependent));
            }
        }
        valid(sorted.len() == self.nodes.len()).map(|()| sorted)
    }
}

/// All graphs.
#[derive(Default)]
pub struct Graphs {
    all: HashMap<Handle, Graph>,
    /// The graph of each node.
    owners: HashMap<Handle, Handle>,
    /// The references that the program itself holds.
    objects: References,
}

impl State {
    /// All graphs.
    pub fn graphs(&mut self) -> &mut Graphs {
        &mut self.graphs
    }

    /// Checks the event of an action, and replaces its child graph by a clone that a node can own.
    pub fn prepare(&mut self, action: Action) -> Result<Action> {
        match action {
            Action::Record(event) | Action::Wait(event) => valid(self.event(event).is_ok())?,
            Action::Child(graph) => return self.graphs.duplicate(graph, true).map(Action::Child),
            _ => {}
        }
        Ok(action)
    }
}

impl Graphs {
    /// Makes an empty graph.
    pub fn create(&mut self) -> Handle {
        let handle = new_handle();
        self.all.insert(handle, Graph::default());
        handle
    }

    /// Makes an empty graph for a node to own.
    pub(super) fn create_child(&mut self) -> Handle {
        let handle = new_handle();
        self.all.insert(handle, Graph { is_child: true, ..Graph::default() });
        handle
    }

    pub(super) fn conditions(&self) -> impl Iterator<Item = &Arc<Condition>> {
        self.all.values().flat_map(|graph| &graph.conditions)
    }

    /// The graph with this handle.
    pub fn get(&self, graph: Handle) -> Result<&Graph> {
        self.all.get(&graph).ok_or(Error::InvalidValue)
    }

    pub(super) fn get_mut(&mut self, graph: Handle) -> Result<&mut Graph> {
        self.all.get_mut(&graph).ok_or(Error::InvalidValue)
    }

    /// The graph that has a node.
    pub fn owner(&self, node: Handle) -> Result<Handle> {
        self.owners.get(&node).copied().ok_or(Error::InvalidValue)
    }

    /// The node with this handle.
    pub fn node(&mut self, node: Handle) -> Result<&mut Node> {
        self.get_mut(self.owner(node)?)?.nodes.get_mut(&node).ok_or(Error::InvalidValue)
    }

    /// Destroys a graph that no node owns.
    pub fn destroy(&mut self, graph: Handle) -> Result {
        valid(!self.get(graph)?.is_child)?;
        self.discard(&Action::Child(graph));
        Ok(())
    }

    /// Destroys the graphs of an action that no node has any more.
    fn discard(&mut self, action: &Action) {
        let children = match action {
            Action::Child(graph) => std::slice::from_ref(graph),
            Action::Choice(choice) => &choice.bodies,
            _ => return,
        };
        let children: Vec<_> = children.iter().filter_map(|child| self.all.remove(child)).collect();
        for (handle, node) in children.into_iter().flat_map(|child| child.nodes) {
            self.owners.remove(&handle);
            self.discard(&node.action);
        }
    }

    /// Fails unless the nodes are all different, and all in the graph.
    pub(super) fn check_nodes(&self, graph: Handle, nodes: &[Handle]) -> Result {
        let (graph, mut seen) = (self.get(graph)?, HashSet::new());
        valid(nodes.iter().all(|node| graph.nodes.contains_key(node) && seen.insert(node)))
    }

    /// Adds a node whose action has been [prepared](State::prepare).
    pub fn add(
        &mut self,
        graph: Handle,
        after: &[Handle],
        action: Action,
        device: usize,
    ) -> Result<Handle> {
        self.check_nodes(graph, after).inspect_err(|_| self.discard(&action))?;
        if let Action::Work(Work::Free(new)) = &action {
            let frees_same = |node: &Node| match &node.action {
                Action::Work(Work::Free(old)) => Arc::ptr_eq(old, new),
                _ => false,
            };
            valid(!self.get(graph)?.nodes.values().any(frees_same))?;
        }
        let (dependencies, attributes, site) = (after.to_vec(), Attributes::new(), Site::here());
        let context = contexts::owner_on(device);
        let node = Node { action, dependencies, attributes, context, device, site, original: None };
        let handle = new_handle();
        self.get_mut(graph)?.nodes.insert(handle, node);
        self.owners.insert(handle, graph);
        Ok(handle)
    }

    /// Gives a node another prepared action of the same kind.
    pub fn replace(&mut self, node: Handle, mut action: Action) -> Result {
        let outcome = self.node(node).and_then(|node| {
            valid(node.action.kind() == action.kind() && !action.is_unique())?;
            std::mem::swap(&mut node.action, &mut action);
            node.site = Site::here();
            Ok(())
        });
        self.discard(&action);
        outcome
    }

    /// Removes a node and its edges.
    pub fn remove(&mut self, handle: Handle) -> Result {
        let graph = self.get_mut(self.owner(handle)?)?;
        require(!graph.has_unique_nodes(), Error::NotSupported)?;
        graph.nodes.values_mut().for_each(|node| node.dependencies.retain(|&one| one != handle));
        let removed = graph.nodes.remove(&handle);
        self.owners.remove(&handle);
        removed.inspect(|node| self.discard(&node.action));
        Ok(())
    }

    /// Adds edges that a graph lacks, or removes edges that it has. If one is wrong, none changes.
    pub fn link(&mut self, graph: Handle, edges: &[(Handle, Handle)], adds: bool) -> Result {
        require(adds || !self.get(graph)?.has_unique_nodes(), Error::NotSupported)?;
        let mut seen = HashSet::new();
        for &(from, to) in edges {
            self.check_nodes(graph, &[from, to])?;
            valid(self.node(to)?.dependencies.contains(&from) != adds && seen.insert((from, to)))?;
        }
        for &(from, to) in edges {
            let dependencies = &mut self.node(to)?.dependencies;
            if adds { dependencies.push(from) } else { dependencies.retain(|&one| one != from) }
        }
        Ok(())
    }

    /// Whether each of `nodes` is one of `ends`, or has a path to one.
    pub(super) fn all_lead_to(&self, graph: Handle, nodes: &[Handle], ends: &[Handle]) -> bool {
        let Ok(graph) = self.get(graph) else { return false };
        let (mut reached, mut next) = (HashSet::new(), ends.to_vec());
        while let Some(handle) = next.pop() {
            if let Some(node) = graph.nodes.get(&handle).filter(|_| reached.insert(handle)) {
                next.extend(&node.dependencies);
            }
        }
        nodes.iter().all(|node| reached.contains(node))
    }

    /// Clones a graph and its children.
    pub fn duplicate(&mut self, original: Handle, is_child: bool) -> Result<Handle> {
        let original = self.get(original)?;
        require(!original.has_unique_nodes(), Error::NotSupported)?;
        let (old, objects) = (original.nodes.clone(), original.objects.clone());
        let handles: HashMap<_, _> = old.keys().map(|&old| (old, new_handle())).collect();
        let (graph, mut nodes) = (new_handle(), BTreeMap::new());
        for (old, mut node) in old {
            node.original = Some(old);
            node.dependencies.iter_mut().for_each(|one| *one = handles[one]);
            if let Action::Child(child) = &mut node.action {
                *child = self.duplicate(*child, true)?;
            }
            self.owners.insert(handles[&old], graph);
            nodes.insert(handles[&old], node);
        }
        self.all.insert(graph, Graph { nodes, objects, conditions: Vec::new(), is_child });
        Ok(graph)
    }

    /// The node of a cloned graph that was cloned from `original`.
    pub fn find_clone(&self, original: Handle, graph: Handle) -> Result<Handle> {
        let found = self.get(graph)?.nodes.iter().find(|one| one.1.original == Some(original));
        found.map(|one| *one.0).ok_or(Error::InvalidValue)
    }

    /// Makes a user object to which the program has `count` references.
    pub fn create_object(&mut self, object: UserObject, count: u64) -> Handle {
        let handle = new_handle();
        self.objects.insert(handle, (Arc::new(object), count));
        handle
    }

    /// Changes the number of references that a graph, or else the program, has to a user object.
    pub fn refer(&mut self, graph: Option<Handle>, object: Handle, change: i64) -> Result {
        let holders = [&self.objects].into_iter().chain(self.all.values().map(|one| &one.objects));
        let found = holders.filter_map(|references| references.get(&object)).next();
        let found = found.ok_or(Error::InvalidValue)?.0.clone();
        let references = match graph {
            Some(graph) => &mut self.get_mut(graph)?.objects,
            None => &mut self.objects,
        };
        let count = references.get(&object).map_or(0, |entry| entry.1);
        match count.checked_add_signed(change).ok_or(Error::InvalidValue)? {
            0 => references.remove(&object),
            count => references.insert(object, (found, count)),
        };
        Ok(())
    }
}
