//! A linear CUDA graph whose nodes can be patched with new arguments for the same kernels.
//!
//! Our own kernels and the user's are kernel nodes, which the driver patches in 0.3 µs. A library call is
//! recorded as a child graph, which runs as fast, but patching that takes another recording. A kernel that
//! starts early follows another by a programmatic edge.

use std::cell::RefCell;
use std::ffi::c_void;
use std::ptr::null;

use smallvec::SmallVec;

use super::recorder::{Identities, Place};
use super::sys::Handle;
use super::sys::driver::*;
use super::{Builtins, Context, Function, Gpu, Graph, Launcher, Queue, Template};
use crate::backend::library::PlanArguments;
use crate::backend::{Launch, Operation, Step};
use crate::base::error::{Outcome, unsupported};
use crate::base::grid::Grid;

pub(crate) struct ChainGraph {
    graph: Graph,
    /// The nodes of each step, with what they run.
    nodes: Vec<SmallVec<[(Handle, Code); 1]>>,
    /// The nodes belong to this.
    _template: Template,
}

/// What a node runs, which no patch changes.
#[derive(PartialEq)]
enum Code {
    Kernel(Handle),
    Child(Box<Identities>),
}

/// What a node is made from.
#[derive(Clone, Copy)]
enum Content<'a> {
    Kernel(&'a KernelNodeParameters),
    Child(Handle),
}

impl ChainGraph {
    /// The steps' operations must outlive the chain, or be replaced by ones with the same code.
    pub fn new(gpu: &Gpu, steps: &[Step]) -> Outcome<Self> {
        let (driver, template) = (gpu.context().enter()?, Template::empty(gpu.context())?);
        let (graph, mut nodes) = (template.raw(), Vec::with_capacity(steps.len()));
        let (mut last, mut follows_kernel) = (None::<Handle>, false);
        for step in steps {
            let mut own = SmallVec::new();
            for_each_node(gpu, step, |code, content| {
                let early = last.filter(|_| follows_kernel && step.operation.starts_early());
                let plain = last.as_ref().filter(|_| early.is_none());
                let (before, count) = plain.map_or((null(), 0), |last| (&raw const *last, 1));
                // SAFETY: the graph is this thread's alone, and the calls copy the content and store one handle.
                let node = Handle::new(|node| unsafe {
                    match content {
                        Content::Kernel(kernel) => {
                            driver.cuGraphAddKernelNode_v2(node, graph, before, count, kernel)
                        }
                        Content::Child(child) => {
                            driver.cuGraphAddChildGraphNode(node, graph, before, count, child)
                        }
                    }
                })?;
                if let Some(before) = early {
                    let edge = Edge {
                        from_port: CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC as u8,
                        kind: CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC as u8,
                        ..Edge::default()
                    };
                    // SAFETY: both nodes are kernels of this graph. Whoever loaded the second promised that it waits.
                    unsafe { driver.cuGraphAddDependencies_v2(graph, &before, &node, &edge, 1)? };
                }
                (last, follows_kernel) = (Some(node), matches!(code, Code::Kernel(_)));
                own.push((node, code));
                Ok(())
            })?;
            nodes.push(own);
        }
        gpu.room.give_up_one();
        Ok(Self { graph: template.instantiate()?, nodes, _template: template })
    }

    /// Gives step `index` the arguments of `step`. Fails if that runs other kernels.
    pub fn patch(&mut self, gpu: &Gpu, index: usize, step: &Step) -> Outcome {
        let (driver, graph) = (gpu.context().enter()?, self.graph.raw());
        let other_kernels = || unsupported("a patch cannot change kernels");
        let mut nodes = self.nodes[index].iter();
        for_each_node(gpu, step, |code, content| {
            let &(node, _) = nodes.next().filter(|old| old.1 == code).ok_or_else(other_kernels)?;
            // SAFETY: the graph is borrowed mutably, the node is one of its own, and the calls copy the content.
            Ok(unsafe {
                match content {
                    Content::Kernel(kernel) => {
                        driver.cuGraphExecKernelNodeSetParams_v2(graph, node, kernel)
                    }
                    Content::Child(child) => {
                        driver.cuGraphExecChildGraphNodeSetParams(graph, node, child)
                    }
                }
            }?)
        })?;
        nodes.next().map_or(Ok(()), |_| Err(other_kernels()))
    }

    /// # Safety
    /// The queue contract, for all the steps.
    pub unsafe fn replay(&self, queue: &Queue) -> Outcome {
        // SAFETY: the caller's promise.
        unsafe { queue.replay(&self.graph) }
    }
}

/// Calls `body` for each node that `step` makes, in their order.
fn for_each_node(gpu: &Gpu, step: &Step, body: impl FnMut(Code, Content) -> Outcome) -> Outcome {
    let (nodes, at) = (Nodes { context: gpu.context(), body: RefCell::new(body) }, &step.addresses);
    // SAFETY: nothing runs yet, and whoever replays the chain vouches for its work.
    unsafe {
        match step.operation {
            Operation::Launch(Launch { ref function, ref grid, ref arguments }) => {
                let pointers: SmallVec<[*const c_void; 16]> =
                    arguments.pointers(at).map(<*const u8>::cast).collect();
                nodes.launch(function.0.cuda()?, grid, &pointers)
            }
            Operation::Builtin(ref work) => nodes.builtin(work, at),
            // The driver's copy nodes must not outlive their allocations, and a chain may.
            Operation::Copy { bytes, .. } => nodes.copy_by_kernel(at[0], at[1], bytes),
            Operation::Library { ref plan, alpha, beta, .. } => {
                let arguments = PlanArguments::new(&plan.request().problem, at, alpha, beta);
                let plan = plan.0.cuda()?;
                if let Some(own) = plan.own() {
                    return own.execute(&nodes, &plan.request().problem, &arguments);
                }
                let (child, identities) = gpu
                    .context()
                    .record_and_identify(Place::ForChain, |queue| {
                        plan.execute(queue.0.cuda()?, &arguments)
                    })
                    .inspect_err(|cause| plan.note_failure_to_record(cause))?;
                nodes.body.borrow_mut()(Code::Child(identities.into()), Content::Child(child.raw()))
            }
            _ => Err(unsupported("a chain cannot hold this operation")),
        }
    }
}

/// Turns each launch into a node, and runs nothing.
struct Nodes<'a, F> {
    context: &'a Context,
    body: RefCell<F>,
}

impl<F: FnMut(Code, Content) -> Outcome> Launcher for Nodes<'_, F> {
    type Function = Function;

    fn kernels(&self) -> Outcome<&Builtins<Function>> {
        self.context.builtins()
    }

    fn multiprocessors(&self) -> usize {
        self.context.properties.multiprocessors
    }

    unsafe fn launch(
        &self,
        function: &Function,
        grid: &Grid,
        parameters: &[*const c_void],
    ) -> Outcome {
        let kernel = KernelNodeParameters::new(function.raw, grid, parameters);
        self.body.borrow_mut()(Code::Kernel(function.raw), Content::Kernel(&kernel))
    }
}
