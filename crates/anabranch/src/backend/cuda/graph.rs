//! CUDA graphs, made by recording their operations.

use std::ptr::null_mut;
use std::sync::Arc;

use parking_lot::Mutex;
use smallvec::SmallVec;

use super::sys::Handle;
use super::sys::driver::*;
use super::width::Branches;
use super::{Context, Place, Queue, Template};
use crate::backend::{Kept, Node, Operation};
use crate::base::error::Outcome;

type Nodes = SmallVec<[Handle; 2]>;

/// An executable graph. It owns none of the memory or plans that it uses.
pub(crate) struct Graph {
    context: Arc<Context>,
    executable: Mutex<Handle>,
    /// What its nodes need for as long as a replay runs, such as host functions.
    kept: Vec<Kept>,
}

impl Graph {
    pub fn build(context: &Arc<Context>, nodes: &[Node]) -> Outcome<Self> {
        // NCCL makes the primary context current, and forks to streams that it makes there.
        if nodes.iter().any(|node| matches!(node.operation, Operation::Collective { .. })) {
            return Self::record(context, Place::Primary, nodes);
        }
        let place = context.place_for_capture();
        match Self::record(context, place, nodes) {
            Err(cause) if place == Place::Green && context.may_be_due_to_green(&cause) => {
                log::debug!("a graph is recorded in the primary context: {cause}");
                Self::record(context, Place::Primary, nodes)
            }
            built => built,
        }
    }

    fn record(context: &Arc<Context>, place: Place, nodes: &[Node]) -> Outcome<Self> {
        let mut kept = Vec::new();
        let template = context.record(place, |queue| {
            let queue = queue.0.cuda()?;
            // An operation may make several of the driver's nodes, or none. These are its last ones.
            let mut ends: Vec<Nodes> = Vec::with_capacity(nodes.len());
            let (mut branches, mut has_successor) = (Branches::default(), vec![false; nodes.len()]);
            for (index, node) in nodes.iter().enumerate() {
                let extra = branches.add(index, node.predecessors);
                let before = node.predecessors.iter().copied().chain(extra);
                before.clone().for_each(|one| has_successor[one] = true);
                queue.continue_from(before.flat_map(|one| ends[one].iter().copied()))?;
                // SAFETY: nothing runs yet, and whoever replays the graph vouches for its work.
                kept.extend(unsafe { queue.enqueue(node.operation, &node.addresses)? });
                ends.push(queue.frontier()?.1);
            }
            // A library's own streams, such as NCCL's, count as joined only if the end follows them.
            let last = ends.into_iter().zip(has_successor).filter(|(_, followed)| !followed);
            queue.continue_from(last.flat_map(|(ends, _)| ends))
        });
        let mut graph = template?.instantiate()?;
        graph.kept = kept;
        Ok(graph)
    }

    pub(super) fn raw(&mut self) -> Handle {
        *self.executable.get_mut()
    }

    /// Whether the graph must not be dropped while a replay of it runs.
    pub fn must_outlive_replays(&self) -> bool {
        !self.kept.is_empty()
    }
}

impl Template {
    pub(super) fn instantiate(&self) -> Outcome<Graph> {
        let (driver, raw) = (self.context.enter()?, self.raw.lock());
        // SAFETY: the graph is alive and locked, and the call stores one handle.
        let executable =
            Handle::new(|made| unsafe { driver.cuGraphInstantiateWithFlags(made, *raw, 0) })?;
        Ok(Graph {
            context: self.context.clone(),
            executable: Mutex::new(executable),
            kept: Vec::new(),
        })
    }
}

impl Queue {
    /// The graph being captured, and the nodes that the next work would follow.
    fn frontier(&self) -> Outcome<(Handle, Nodes)> {
        let driver = self.context.enter()?;
        let (mut status, mut graph, mut nodes, mut count) = (0, Handle::NULL, std::ptr::null(), 0);
        // SAFETY: the call stores these values, and the list stays valid until the stream's next use.
        unsafe {
            driver.cuStreamGetCaptureInfo_v2(
                self.raw,
                &mut status,
                null_mut(),
                &mut graph,
                &mut nodes,
                &mut count,
            )?;
            Ok((graph, (0..count).map(|index| *nodes.add(index)).collect()))
        }
    }

    /// Makes the next work follow these nodes of the graph being captured, and no others.
    fn continue_from(&self, nodes: impl IntoIterator<Item = Handle>) -> Outcome {
        let mut nodes: Nodes = nodes.into_iter().collect();
        nodes.sort_unstable_by_key(|handle| handle.0);
        nodes.dedup();
        let (driver, mode) = (self.context.enter()?, CU_STREAM_SET_CAPTURE_DEPENDENCIES);
        let list = if nodes.is_empty() { null_mut() } else { nodes.as_mut_ptr() };
        // SAFETY: the nodes belong to the graph being captured.
        unsafe { driver.cuStreamUpdateCaptureDependencies(self.raw, list, nodes.len(), mode) }
            .map_err(Into::into)
    }

    /// Adds a copy of `template` to what this queue is capturing.
    ///
    /// # Safety
    /// The queue contract, for all the template's work.
    pub unsafe fn embed(&self, template: &Template) -> Outcome {
        let (driver, child) = (self.context.enter()?, template.raw.lock());
        let (graph, before) = self.frontier()?;
        let list = if before.is_empty() { std::ptr::null() } else { before.as_ptr() };
        // SAFETY: both graphs are alive and used by this thread alone, and the call stores one handle.
        let node = Handle::new(|node| unsafe {
            driver.cuGraphAddChildGraphNode(node, graph, list, before.len(), *child)
        })?;
        self.continue_from([node])
    }

    /// # Safety
    /// The queue contract, for all the graph's work. If it must, the graph outlives that work.
    pub unsafe fn replay(&self, graph: &Graph) -> Outcome {
        // SAFETY: the caller's promise.
        unsafe {
            self.context.enter_to_enqueue()?.cuGraphLaunch(*graph.executable.lock(), self.raw)
        }
        .map_err(Into::into)
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        if let Ok(driver) = self.context.enter() {
            // SAFETY: the graph is ours alone, and the driver defers its release while it runs.
            let _ = unsafe { driver.cuGraphExecDestroy(*self.executable.get_mut()) };
        }
    }
}
