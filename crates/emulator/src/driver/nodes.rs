//! What the nodes of graphs do. Unlike the runtime, the driver is told the context of a kernel, a copy or a fill.

use super::contexts::{device_of, given};
use super::copies::Copy3D;
use super::launches::{self, Arguments, Size};
use super::{code, words};
use crate::core::error::{unsupported, valid};
use crate::core::graph::{Action, Node};
use crate::core::work::Work;
use crate::core::{Error, Handle, Result, contexts, devices, lock};
use crate::runtime::abi::{In, Out};
use crate::runtime::graphs::{EdgeData, check_edges};
use crate::runtime::nodes::{
    self as runtime, AllocationNode, FillNode, HostNode, UNION_OFFSET, get,
};
use crate::runtime::streams::Attribute;

/// Stands for the kernel of a node that is really a call of a library.
const LIBRARY_FUNCTION: Handle = 0xf00;

/// `CUDA_KERNEL_NODE_PARAMS_v1`. The arguments are [`Arguments`] when they come in, and addresses when they go out.
#[repr(C)]
#[derive(Clone, Copy)]
struct OldKernelNode<A = Arguments> {
    function: Handle,
    size: Size,
    arguments: A,
}

/// `CUDA_KERNEL_NODE_PARAMS`. The kernel and the context count only if there is no function.
#[repr(C)]
#[derive(Clone, Copy)]
struct KernelNode<A = Arguments> {
    start: OldKernelNode<A>,
    kernel: Handle,
    context: Handle,
}

/// `CUDA_BATCH_MEM_OP_NODE_PARAMS`, in which the operations come and go like those arguments.
#[repr(C)]
#[derive(Clone, Copy)]
struct WordsNode<A = In<words::Operation>> {
    context: Handle,
    count: u32,
    operations: A,
    flags: u32,
}

/// `CUgraphNodeParams`, which is a `CUgraphNodeType` and then a union.
type AnyNode = Out<u32>;

/// An action, and its context if it has one.
type Content = (Action, Option<Handle>);

/// What a node has so far, or nothing for the handle 0.
fn old(node: Handle) -> Option<Node> {
    lock().ok()?.graphs().node(node).ok().cloned()
}

/// A kernel for a node, which stays cooperative if it was.
fn kernel(KernelNode { start, kernel, context }: KernelNode, node: Handle) -> Result<Content> {
    let OldKernelNode { function, size, arguments } = start;
    let is_cooperative = match (old(node).map(|node| node.action), function) {
        (Some(same @ Action::Work(Work::Library(_))), LIBRARY_FUNCTION) => return Ok((same, None)),
        (_, LIBRARY_FUNCTION) => return unsupported("a copy of a node that a library has added"),
        (Some(Action::Work(Work::Kernel(launch))), _) => launch.shape.is_cooperative,
        _ => false,
    };
    let (handle, context) = match function {
        0 => (kernel, context),
        _ => (
            function,
            code::entry(function).and_then(|one| one.home).map_or(0, |home| home.context),
        ),
    };
    let context = given(context)?;
    Ok((
        Action::Work(launches::prepare(handle, context, size, arguments, is_cooperative)?),
        Some(context),
    ))
}

fn old_kernel(start: In<OldKernelNode>, node: Handle) -> Result<Content> {
    kernel(KernelNode { start: start.get()?, kernel: 0, context: 0 }, node)
}

fn copy(copy: In<Copy3D>, context: Handle) -> Result<Content> {
    in_context(runtime::copy(copy.get()?.transfer())?, context)
}

fn fill(fill: In<FillNode>, context: Handle) -> Result<Content> {
    in_context(runtime::fill(fill)?, context)
}

/// Checks that a context can make a copy or a fill.
fn in_context(action: Action, context: Handle) -> Result<Content> {
    let (context, device) = (given(context)?, device_of(context)?);
    match &action {
        Action::Work(Work::Copy(copy)) => copy.check_for(device)?,
        Action::Work(Work::Fill(fill)) => fill.check_for(device)?,
        _ => {}
    }
    Ok((action, Some(context)))
}

fn words(node: In<WordsNode>) -> Result<Content> {
    let WordsNode { context, count, operations, flags } = node.get()?;
    valid(count < 256)?;
    let work = words::prepare(device_of(context)?, operations.all(count as usize)?, flags)?;
    in_context(Action::Work(work), context)
}

fn any(parameters: AnyNode, node: Handle) -> Result<Content> {
    let union = parameters.member::<Handle>(UNION_OFFSET).input();
    match parameters.input().get()? {
        0 => kernel(union.cast().get()?, node),
        // A copy's flags and context come first, and a fill's context comes last.
        1 => copy(parameters.member(UNION_OFFSET + 16).input(), union.at(1)?),
        2 => fill(union.cast(), union.at(5)?),
        12 => words(union.cast()),
        _ => runtime::any(parameters).map(|action| (action, None)),
    }
}

fn add(out: Out<Handle>, graph: Handle, after: Vec<Handle>, (action, context): Content) -> Result {
    let device = context.map_or(Ok(devices::current()), device_of)?;
    out.make(|| {
        let mut state = lock()?;
        let action = state.prepare(action)?;
        let node = state.graphs().add(graph, &after, action, device)?;
        state.graphs().node(node)?.context = context.unwrap_or(contexts::current());
        Ok(node)
    })
}

fn set(node: Handle, (action, context): Content) -> Result {
    runtime::set(node, action)?;
    let Some(context) = context else { return Ok(()) };
    let (device, mut state) = (device_of(context)?, lock()?);
    let node = state.graphs().node(node)?;
    (node.context, node.device) = (context, device);
    Ok(())
}

/// A node of an executable graph cannot move to another device.
fn update(executable: Handle, node: Handle, (action, context): Content) -> Result {
    if let Some((context, old)) = context.zip(old(node)) {
        valid(device_of(context)? == old.device)?;
    }
    lock()?.update_step(executable, node, action)
}

fn read_kernel(node: Handle) -> Result<KernelNode<[usize; 2]>> {
    let Node { action, context, .. } = old(node).ok_or(Error::InvalidValue)?;
    let ((function, kernel), size, each) = match action {
        Action::Work(Work::Kernel(launch)) => {
            let (blocks, threads) = (launch.shape.blocks, launch.shape.threads);
            let size = Size { blocks, threads, shared_bytes: launch.shape.shared_bytes as u32 };
            (
                code::both_handles(launch.handle, context)?,
                size,
                launch.pointers.as_ptr().expose_provenance(),
            )
        }
        Action::Work(Work::Library(_)) => {
            ((LIBRARY_FUNCTION, 0), Size { blocks: [1; 3], threads: [1; 3], shared_bytes: 0 }, 0)
        }
        _ => return Err(Error::InvalidValue),
    };
    Ok(KernelNode {
        start: OldKernelNode { function, size, arguments: [each, 0] },
        kernel,
        context,
    })
}

/// Exports the functions that add a node, and that update one. In `$content`, `$node` is the node or 0.
macro_rules! export_nodes {
    ($([$add:ident, $($set:ident)?, $update:ident] $parameters:tt |$node:pat_param| $content:expr;)*) => {$(
        export_nodes!(@both $add, $update, $parameters, $node, $content);
        $(export_nodes!(@set $set, $parameters, $node, $content);)?
    )*};
    (@both $add:ident, $update:ident, ($($name:ident: $type:ty),*), $node:pat_param, $content:expr) => {export!(
        fn $add(out: Out<Handle>, graph: Handle, after: In<Handle>, count: usize, $($name: $type),*) -> Result {
            let $node = 0;
            add(out, graph, after.all(count)?, $content?)
        }

        fn $update(executable: Handle, node: Handle, $($name: $type),*) -> Result {
            let $node = node;
            update(executable, node, $content?)
        }
    );};
    (@set $set:ident, ($($name:ident: $type:ty),*), $node:pat_param, $content:expr) => {export!(
        fn $set(node: Handle, $($name: $type),*) -> Result {
            let $node = node;
            set(node, $content?)
        }
    );};
}

export_nodes! {
    [cuGraphAddKernelNode, cuGraphKernelNodeSetParams, cuGraphExecKernelNodeSetParams]
        (given: In<OldKernelNode>) |node| old_kernel(given, node);
    [cuGraphAddKernelNode_v2, cuGraphKernelNodeSetParams_v2, cuGraphExecKernelNodeSetParams_v2]
        (given: In<KernelNode>) |node| kernel(given.get()?, node);
    [cuGraphAddMemcpyNode, , cuGraphExecMemcpyNodeSetParams]
        (given: In<Copy3D>, context: Handle) |_| copy(given, context);
    [cuGraphAddMemsetNode, , cuGraphExecMemsetNodeSetParams]
        (given: In<FillNode>, context: Handle) |_| fill(given, context);
    [cuGraphAddBatchMemOpNode, cuGraphBatchMemOpNodeSetParams, cuGraphExecBatchMemOpNodeSetParams]
        (given: In<WordsNode>) |_| words(given);
    [cuGraphAddNode, cuGraphNodeSetParams, cuGraphExecNodeSetParams]
        (given: AnyNode) |node| any(given, node);
}

share! {
    cuGraphAddEmptyNode(out: Out<Handle>, graph: Handle, after: In<Handle>, count: usize) = runtime::cudaGraphAddEmptyNode;
    cuGraphAddHostNode(out: Out<Handle>, graph: Handle, after: In<Handle>, count: usize, given: In<HostNode>)
        = runtime::cudaGraphAddHostNode;
    cuGraphAddChildGraphNode(out: Out<Handle>, graph: Handle, after: In<Handle>, count: usize, child: Handle)
        = runtime::cudaGraphAddChildGraphNode;
    cuGraphAddEventRecordNode(out: Out<Handle>, graph: Handle, after: In<Handle>, count: usize, event: Handle)
        = runtime::cudaGraphAddEventRecordNode;
    cuGraphAddEventWaitNode(out: Out<Handle>, graph: Handle, after: In<Handle>, count: usize, event: Handle)
        = runtime::cudaGraphAddEventWaitNode;
    cuGraphAddMemAllocNode(out: Out<Handle>, graph: Handle, after: In<Handle>, count: usize, given: Out<AllocationNode>)
        = runtime::cudaGraphAddMemAllocNode;
    cuGraphAddMemFreeNode(out: Out<Handle>, graph: Handle, after: In<Handle>, count: usize, address: usize)
        = runtime::cudaGraphAddMemFreeNode;

    cuGraphHostNodeSetParams(node: Handle, given: In<HostNode>) = runtime::cudaGraphHostNodeSetParams;
    cuGraphEventRecordNodeSetEvent(node: Handle, event: Handle) = runtime::cudaGraphEventRecordNodeSetEvent;
    cuGraphEventWaitNodeSetEvent(node: Handle, event: Handle) = runtime::cudaGraphEventWaitNodeSetEvent;
    cuGraphKernelNodeSetAttribute(node: Handle, id: u32, value: In<Attribute>) = runtime::cudaGraphKernelNodeSetAttribute;

    cuGraphExecHostNodeSetParams(executable: Handle, node: Handle, given: In<HostNode>)
        = runtime::cudaGraphExecHostNodeSetParams;
    cuGraphExecChildGraphNodeSetParams(executable: Handle, node: Handle, child: Handle)
        = runtime::cudaGraphExecChildGraphNodeSetParams;
    cuGraphExecEventRecordNodeSetEvent(executable: Handle, node: Handle, event: Handle)
        = runtime::cudaGraphExecEventRecordNodeSetEvent;
    cuGraphExecEventWaitNodeSetEvent(executable: Handle, node: Handle, event: Handle)
        = runtime::cudaGraphExecEventWaitNodeSetEvent;

    cuGraphNodeGetType(node: Handle, out: Out<u32>) = runtime::cudaGraphNodeGetType;
    cuGraphMemsetNodeGetParams(node: Handle, out: Out<FillNode>) = runtime::cudaGraphMemsetNodeGetParams;
    cuGraphHostNodeGetParams(node: Handle, out: Out<HostNode>) = runtime::cudaGraphHostNodeGetParams;
    cuGraphChildGraphNodeGetGraph(node: Handle, out: Out<Handle>) = runtime::cudaGraphChildGraphNodeGetGraph;
    cuGraphEventRecordNodeGetEvent(node: Handle, out: Out<Handle>) = runtime::cudaGraphEventRecordNodeGetEvent;
    cuGraphEventWaitNodeGetEvent(node: Handle, out: Out<Handle>) = runtime::cudaGraphEventWaitNodeGetEvent;
    cuGraphMemAllocNodeGetParams(node: Handle, out: Out<AllocationNode>) = runtime::cudaGraphMemAllocNodeGetParams;
    cuGraphMemFreeNodeGetParams(node: Handle, out: Out<usize>) = runtime::cudaGraphMemFreeNodeGetParams;
    cuGraphKernelNodeGetAttribute(node: Handle, id: u32, out: Out<Attribute>) = runtime::cudaGraphKernelNodeGetAttribute;
}

export!(
    fn cuGraphAddNode_v2(
        out: Out<Handle>,
        graph: Handle,
        after: In<Handle>,
        data: In<EdgeData>,
        count: usize,
        given: AnyNode,
    ) -> Result {
        check_edges(data, count).and_then(|()| cuGraphAddNode(out, graph, after, count, given))
    }

    fn cuGraphConditionalHandleCreate(
        out: Out<usize>,
        graph: Handle,
        context: Handle,
        default: u32,
        flags: u32,
    ) -> Result {
        valid(flags <= 1)?;
        let (device, default) = (device_of(context)?, (flags == 1).then_some(default));
        out.make(|| lock()?.graphs().create_condition(graph, device, default))
    }

    fn cuGraphMemcpyNodeSetParams(node: Handle, given: In<Copy3D>) -> Result {
        set(node, copy(given, old(node).ok_or(Error::InvalidValue)?.context)?)
    }

    fn cuGraphMemsetNodeSetParams(node: Handle, given: In<FillNode>) -> Result {
        set(node, fill(given, old(node).ok_or(Error::InvalidValue)?.context)?)
    }

    fn cuGraphKernelNodeGetParams(node: Handle, out: Out<OldKernelNode<[usize; 2]>>) -> Result {
        out.set(read_kernel(node)?.start)
    }

    fn cuGraphKernelNodeGetParams_v2(node: Handle, out: Out<KernelNode<[usize; 2]>>) -> Result {
        out.set(read_kernel(node)?)
    }

    fn cuGraphMemcpyNodeGetParams(node: Handle, out: Out<Copy3D>) -> Result {
        get(node, out, |action| match action {
            Action::Work(Work::Copy(copy)) => Some(Copy3D::of(copy)),
            _ => None,
        })
    }

    fn cuGraphBatchMemOpNodeGetParams(
        node: Handle,
        out: Out<WordsNode<*const words::Operation>>,
    ) -> Result {
        let context = old(node).ok_or(Error::InvalidValue)?.context;
        get(node, out, |action| {
            let Action::Work(Work::Words(words)) = action else { return None };
            let (count, operations) = (words.given.len() as u32, words.given.as_ptr());
            Some(WordsNode { context, count, operations, flags: 0 })
        })
    }

    fn cuGraphKernelNodeCopyAttributes(to: Handle, from: Handle) -> Result {
        let launch_of = |node| match old(node) {
            Some(Node { action: Action::Work(Work::Kernel(launch)), attributes, .. }) => {
                Ok((launch, attributes))
            }
            _ => Err(Error::InvalidValue),
        };
        let (source, attributes) = launch_of(from)?;
        let launch = launch_of(to)?.0.with_cooperation(source.shape.is_cooperative)?;
        let mut state = lock()?;
        let node = state.graphs().node(to)?;
        (node.action, node.attributes) = (Action::Work(Work::Kernel(launch.into())), attributes);
        Ok(())
    }
);
