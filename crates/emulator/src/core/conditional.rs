//! Conditional nodes, whose bodies run as often as a word in device memory says.
//!
//! A condition's handle is the address of that word, so a kernel sets it with one store. The node's operation
//! reads it, issues the operations of a body, and waits for them.

use std::sync::Arc;

use super::copy::Fill;
use super::error::valid;
use super::executable::Flat;
use super::graph::Graphs;
use super::job::Job;
use super::memory::{self, Allocation, Freed, Space};
use super::region::Region;
use super::schedule::{self, Origin};
use super::work::Work;
use super::{Error, Handle, Result, lock};
use crate::report::Site;

/// The name of the function by which a kernel sets a condition, and our definition of it on one line.
pub(super) const SETTER: (&str, &str) = (
    "cudaGraphSetConditional",
    "(.param .b64 handle, .param .b32 value) { .reg .b64 %word; .reg .b32 %new; ld.param.b64 %word, [handle]; \
     ld.param.b32 %new, [value]; st.relaxed.gpu.global.b32 [%word], %new; ret; }",
);

/// A word that decides about one node.
pub struct Condition {
    word: Arc<Allocation>,
    /// The fill by which each launch starts, if the word has a default.
    pub(super) reset: Option<Work>,
}

impl Drop for Condition {
    fn drop(&mut self) {
        if self.word.release().is_ok() {
            self.word.retire(Freed::Call(Site::default()));
        }
    }
}

/// How the word chooses a body.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Rule {
    /// The first unless the word is 0, and otherwise the second if there is one.
    If,
    /// The only one, until the word is 0.
    While,
    /// The one that has the word as its number, if there is one.
    Switch,
}

/// A conditional node. Its bodies are the handles of graphs, or else snapshots of those.
pub struct Choice<Body> {
    condition: Arc<Condition>,
    rule: Rule,
    /// The node owns them.
    pub bodies: Vec<Body>,
}

impl Graphs {
    /// Makes a condition for a node of `graph` or of a body within it, and gives its handle.
    pub fn create_condition(
        &mut self,
        graph: Handle,
        device: usize,
        default: Option<u32>,
    ) -> Result<usize> {
        let conditions = &mut self.get_mut(graph)?.conditions;
        let word = memory::allocate(Space::Device, device, 4)?;
        let (address, fill) =
            (word.address, |value| Fill::new(Region::new(word.address, 4), value, 4));
        let reset = default.map(fill).transpose()?.map(|fill| Work::Fill(Arc::new(fill)));
        conditions.push(Arc::new(Condition { word, reset }));
        Ok(address)
    }

    /// Makes a choice between `count` new graphs.
    pub fn create_choice(
        &mut self,
        handle: usize,
        rule: Rule,
        count: usize,
    ) -> Result<Choice<Handle>> {
        let most = match rule {
            Rule::If => 2,
            Rule::While => 1,
            Rule::Switch => 1 << 16,
        };
        valid((1..=most).contains(&count))?;
        let found = self.conditions().find(|one| one.word.address == handle);
        let condition = found.ok_or(Error::InvalidValue)?.clone();
        Ok(Choice { condition, rule, bodies: (0..count).map(|_| self.create_child()).collect() })
    }
}

impl Choice<Handle> {
    /// Takes snapshots of the bodies. They may have only kernels, copies, fills and graphs of those.
    pub(super) fn snapshot(&self, graphs: &Graphs) -> Result<Choice<Flat>> {
        let bodies = self.bodies.iter().map(|&body| Flat::new(graphs, body));
        let bodies = bodies.collect::<Result<Vec<_>>>()?;
        valid(bodies.iter().flat_map(Flat::kinds).all(|kind| matches!(kind, 0..=2 | 4 | 5 | 13)))?;
        Ok(Choice { condition: self.condition.clone(), rule: self.rule, bodies })
    }
}

impl Choice<Flat> {
    fn choose(&self) -> Option<&Flat> {
        // SAFETY: the word is aligned, and the condition keeps it alive.
        let word = unsafe { (self.condition.word.host as *const u32).read_volatile() };
        self.bodies.get(if self.rule == Rule::Switch { word as usize } else { (word == 0).into() })
    }

    pub(super) fn run(&self, job: &mut Job) -> Result {
        let Some(body) = self.choose() else { return Ok(()) };
        let (mut state, node) = (lock()?, job.operation.clone());
        let (timelines, timeline) = (state.take_timelines(body), state.schedule.take_timeline());
        let (stream, site, graph) = (node.stream.clone(), node.site.clone(), node.graph.clone());
        let origin = Origin { timeline, device: node.device, stream, site, graph };
        loop {
            let entry = state.issue_within(origin.clone(), &job.clock);
            let issued = state.issue_steps(body, &timelines, &entry, &origin);
            let end = state.issue(origin.clone(), Work::Marker, &issued);
            schedule::start(&mut state, &end, false);
            schedule::wait_unseen(&mut state, std::slice::from_ref(&end));
            job.clock = end.clock().unwrap_or(&job.clock).clone();
            let has_failed = state.devices[node.device].fault.is_some();
            if self.rule != Rule::While || has_failed || self.choose().is_none() {
                state.free_timelines(timelines.into_iter().chain([timeline]).collect());
                return Ok(());
            }
        }
    }
}
