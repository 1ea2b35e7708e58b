//! A linear CUDA graph whose nodes can be patched.
//!
//! A user's launch is a kernel node, which the driver patches in 0.3 µs. Any other step is captured as
//! a child graph, which runs as fast. Patching that takes another capture, which still costs less than
//! enqueuing the step would. A kernel that starts early follows another by a programmatic edge.

use std::ffi::c_void;
use std::ptr::{null, null_mut};

use smallvec::SmallVec;

use super::sys::Handle;
use super::sys::driver::*;
use super::{Gpu, Graph, Queue, Template};
use crate::backend::cuda::Launcher;
use crate::backend::{Launch, Operation, Step};
use crate::base::error::{Outcome, unsupported};

pub(crate) struct Chain {
    graph: Graph,
    /// The node of each step.
    nodes: Vec<Handle>,
    /// The nodes belong to this.
    _template: Template,
    /// The template goes on naming the kernels of these, whatever is patched.
    originals: Vec<Operation>,
}

/// What a step's node is made from.
enum Content<'a> {
    Kernel(&'a KernelNodeParameters),
    Child(Handle),
}

impl Chain {
    pub fn new(gpu: &Gpu, steps: &[Step]) -> Outcome<Self> {
        let (driver, template) = (gpu.context().enter()?, Template::empty(gpu.context())?);
        let (graph, mut nodes) = (template.raw(), Vec::<Handle>::with_capacity(steps.len()));
        for (index, step) in steps.iter().enumerate() {
            let follows_kernel =
                index > 0 && matches!(steps[index - 1].operation, Operation::Launch(_));
            let is_early = follows_kernel && starts_early(&step.operation);
            let last = nodes.last().filter(|_| !is_early);
            let (before, count) = last.map_or((null(), 0), |last| (&raw const *last, 1));
            let node = with_content(gpu, step, |content| {
                // SAFETY: the graph is this thread's alone, and the calls copy the content and store one handle.
                Ok(Handle::new(|node| unsafe {
                    match content {
                        Content::Kernel(kernel) => {
                            driver.cuGraphAddKernelNode_v2(node, graph, before, count, kernel)
                        }
                        Content::Child(child) => {
                            driver.cuGraphAddChildGraphNode(node, graph, before, count, child)
                        }
                    }
                })?)
            })?;
            if is_early {
                let edge = Edge {
                    from_port: CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC as u8,
                    kind: CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC as u8,
                    ..Edge::default()
                };
                // SAFETY: both nodes are kernels of this graph. Whoever loaded the second promised that it waits.
                unsafe {
                    driver.cuGraphAddDependencies_v2(graph, &nodes[index - 1], &node, &edge, 1)?
                };
            }
            nodes.push(node);
        }
        let originals = steps.iter().map(|step| step.operation.clone()).collect();
        Ok(Self { graph: template.instantiate()?, nodes, _template: template, originals })
    }

    /// Replaces step `index`. The driver refuses if the new one makes other kinds of nodes.
    pub fn patch(&mut self, gpu: &Gpu, index: usize, step: &Step) -> Outcome {
        if starts_early(&step.operation) != starts_early(&self.originals[index]) {
            return Err(unsupported("a patch cannot change an edge"));
        }
        let (driver, graph, node) = (gpu.context().enter()?, self.graph.raw(), self.nodes[index]);
        with_content(gpu, step, |content| {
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
        })
    }

    /// # Safety
    /// The queue contract, for all the steps.
    pub unsafe fn replay(&self, queue: &Queue) -> Outcome {
        // SAFETY: the caller's promise.
        unsafe { queue.replay(&self.graph) }
    }
}

fn starts_early(operation: &Operation) -> bool {
    matches!(operation, Operation::Launch(launch) if launch.function.1.starts_early)
}

fn with_content<R>(gpu: &Gpu, step: &Step, body: impl FnOnce(Content) -> Outcome<R>) -> Outcome<R> {
    let Operation::Launch(Launch { function, grid, arguments }) = &step.operation else {
        let child = gpu.with_private_queue(|queue| {
            let (queue, at) = (queue.0.cuda()?, &step.addresses);
            // SAFETY: nothing runs yet, and whoever replays the chain vouches for its work.
            queue.capture(|| unsafe {
                match step.operation {
                    // The driver's copy nodes must not outlive their allocations, and a chain may.
                    Operation::Copy { bytes, .. } => queue.copy_by_kernel(at[0], at[1], bytes),
                    _ => queue.enqueue(&step.operation, at).map(drop),
                }
            })
        })?;
        return body(Content::Child(child.raw()));
    };
    let pointers: SmallVec<[*const c_void; 16]> =
        arguments.pointers(&step.addresses).map(<*const u8>::cast).collect();
    body(Content::Kernel(&KernelNodeParameters {
        function: function.0.cuda()?.raw,
        blocks: grid.blocks().map(|count| count as u32),
        threads: grid.threads().map(|count| count as u32),
        shared_bytes: grid.shared_bytes() as u32,
        parameters: pointers.as_ptr(),
        unused: [null_mut(); 3],
    }))
}
