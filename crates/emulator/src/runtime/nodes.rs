//! What the nodes of graphs do: adding one, changing one in a graph or in an executable, and reading one back.

use std::sync::Arc;

use super::abi::{Dim3, In, Out};
use super::copies::{self, Copy3D, MaybeCopy};
use super::graphs::{EdgeData, check_edges};
use super::launches::{self, Arguments};
use super::pools::PoolProperties;
use super::streams::{Attribute, int_attribute};
use crate::core::conditional::Rule;
use crate::core::copy::Fill;
use crate::core::error::{unsupported, valid};
use crate::core::graph::{Action, Reservation};
use crate::core::kernel::Shape;
use crate::core::region::Region;
use crate::core::work::{HostCall, Work};
use crate::core::{Error, Handle, Result, devices, lock};

/// `cudaKernelNodeParams`. The arguments are [`Arguments`] when they come in, and an address when they go out.
#[repr(C)]
#[derive(Clone, Copy)]
struct KernelNode<A = Arguments> {
    kernel: usize,
    blocks: Dim3,
    threads: Dim3,
    shared_bytes: u32,
    arguments: A,
    extra: usize,
}

/// `cudaMemsetParams`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct FillNode {
    address: usize,
    pitch: usize,
    value: u32,
    element_bytes: u32,
    width: usize,
    height: usize,
}

/// `cudaHostNodeParams`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct HostNode {
    function: Option<unsafe extern "C" fn(usize)>,
    data: usize,
}

/// `cudaMemAllocNodeParams`. All devices may use the memory, whatever the rights say.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct AllocationNode {
    pool: PoolProperties,
    rights: [usize; 2],
    bytes: usize,
    address: usize,
}

/// `cudaConditionalNodeParams`.
#[repr(C)]
#[derive(Clone, Copy)]
struct ConditionalNode {
    condition: usize,
    rule: u32,
    count: u32,
    bodies: *const Handle,
}

/// `cudaGraphNodeParams`, which is a `cudaGraphNodeType` and then a union.
type AnyNode = Out<u32>;
pub const UNION_OFFSET: usize = 16;

/// The id of the attribute that makes a launch cooperative.
const COOPERATIVE: u32 = 2;

fn kernel(node: In<KernelNode>) -> Result<Action> {
    let KernelNode { kernel, blocks, threads, shared_bytes, arguments, extra } = node.get()?;
    if extra != 0 {
        return unsupported("a kernel node whose arguments are in `extra`");
    }
    let shared_bytes = shared_bytes as usize;
    let shape = Shape { blocks: blocks.0, threads: threads.0, shared_bytes, is_cooperative: false };
    let device = lock()?.usable_device()?;
    launches::prepare(kernel, device, shape, arguments).map(Action::Work)
}

pub fn copy(copy: Result<MaybeCopy>) -> Result<Action> {
    Ok(Action::Work(Work::Copy(Arc::new(copy?.ok_or(Error::InvalidValue)?))))
}

fn copy_3d(node: In<Copy3D>) -> Result<Action> {
    copy(node.get()?.transfer())
}

pub fn fill(node: In<FillNode>) -> Result<Action> {
    let FillNode { address, pitch, value, element_bytes, width, height } = node.get()?;
    let width = width.saturating_mul(element_bytes as usize);
    valid(width > 0 && (height == 1 || (height > 1 && pitch >= width)))?;
    let region = Region::new(address, width).repeated(height, pitch);
    Ok(Action::Work(Work::Fill(Arc::new(Fill::new(region, value, element_bytes as usize)?))))
}

fn host(node: In<HostNode>) -> Result<Action> {
    let HostNode { function, data } = node.get()?;
    Ok(Action::Work(Work::Host(HostCall::Function(function.ok_or(Error::InvalidValue)?, data))))
}

/// Also tells the program the address.
fn allocation(node: Out<AllocationNode>) -> Result<Action> {
    let given = node.input().get()?;
    let reserved = Reservation::new(given.pool.device()?, given.bytes)?;
    node.set(AllocationNode { address: reserved.allocation.address, ..given })?;
    Ok(Action::Allocate(reserved))
}

/// Also tells the program the bodies.
fn choice(node: Out<ConditionalNode>) -> Result<Action> {
    let given = node.input().get()?;
    let rule = [Rule::If, Rule::While, Rule::Switch].get(given.rule as usize).copied();
    let rule = rule.ok_or(Error::InvalidValue)?;
    let choice = lock()?.graphs().create_choice(given.condition, rule, given.count as usize)?;
    node.set(ConditionalNode { bodies: choice.bodies.as_ptr(), ..given })?;
    Ok(Action::Choice(Arc::new(choice)))
}

pub fn any(node: AnyNode) -> Result<Action> {
    let union = node.member::<Handle>(UNION_OFFSET).input();
    match node.input().get()? {
        0 => kernel(union.cast()),
        // A copy's parameters come after its flags.
        1 => copy_3d(node.member(UNION_OFFSET + 16).input()),
        2 => fill(union.cast()),
        3 => host(union.cast()),
        4 if union.cast::<u32>().at(2)? != 0 => unsupported("moving a graph into another"),
        4 => union.get().map(Action::Child),
        5 => Ok(Action::Work(Work::Marker)),
        6 => union.get().map(Action::Wait),
        7 => union.get().map(Action::Record),
        8 | 9 => unsupported("a node for an external semaphore"),
        13 => choice(node.member(UNION_OFFSET)),
        10 => allocation(node.member(UNION_OFFSET)),
        11 => Action::free(union.get()?),
        _ => Err(Error::InvalidValue),
    }
}

fn add(out: Out<Handle>, graph: Handle, after: In<Handle>, count: usize, action: Action) -> Result {
    let after = after.all(count)?;
    out.make(|| {
        let mut state = lock()?;
        let action = state.prepare(action)?;
        state.graphs().add(graph, &after, action, devices::current())
    })
}

pub fn set(node: Handle, action: Action) -> Result {
    let mut state = lock()?;
    let action = state.prepare(action)?;
    state.graphs().replace(node, action)
}

fn update(executable: Handle, node: Handle, action: Action) -> Result {
    lock()?.update_step(executable, node, action)
}

/// Hands over what `take` finds in a node's action. It finds nothing in a node of another kind.
pub fn get<T: Copy>(node: Handle, out: Out<T>, take: impl FnOnce(&Action) -> Option<T>) -> Result {
    out.make(|| take(&lock()?.graphs().node(node)?.action).ok_or(Error::InvalidValue))
}

/// Exports the three functions that take one kind of parameters: to add a node, to set it, and to update it.
macro_rules! export_nodes {
    ($([$add:ident, $set:ident, $update:ident]($($name:ident: $type:ty),*) => $action:expr;)*) => {export!($(
        fn $add(out: Out<Handle>, graph: Handle, after: In<Handle>, count: usize, $($name: $type),*) -> Result {
            add(out, graph, after, count, $action)
        }

        fn $set(node: Handle, $($name: $type),*) -> Result {
            set(node, $action)
        }

        fn $update(executable: Handle, node: Handle, $($name: $type),*) -> Result {
            update(executable, node, $action)
        }
    )*);};
}

export_nodes! {
    [cudaGraphAddKernelNode, cudaGraphKernelNodeSetParams, cudaGraphExecKernelNodeSetParams]
        (given: In<KernelNode>) => kernel(given)?;
    [cudaGraphAddMemcpyNode, cudaGraphMemcpyNodeSetParams, cudaGraphExecMemcpyNodeSetParams]
        (given: In<Copy3D>) => copy_3d(given)?;
    [cudaGraphAddMemcpyNode1D, cudaGraphMemcpyNodeSetParams1D, cudaGraphExecMemcpyNodeSetParams1D]
        (to: usize, from: usize, bytes: usize, kind: i32) => copy(copies::linear(to, from, bytes, kind))?;
    [cudaGraphAddMemcpyNodeToSymbol, cudaGraphMemcpyNodeSetParamsToSymbol,
        cudaGraphExecMemcpyNodeSetParamsToSymbol]
        (symbol: usize, from: usize, bytes: usize, offset: usize, kind: i32)
        => copy(copies::to_symbol(symbol, from, bytes, offset, kind))?;
    [cudaGraphAddMemcpyNodeFromSymbol, cudaGraphMemcpyNodeSetParamsFromSymbol,
        cudaGraphExecMemcpyNodeSetParamsFromSymbol]
        (to: usize, symbol: usize, bytes: usize, offset: usize, kind: i32)
        => copy(copies::from_symbol(to, symbol, bytes, offset, kind))?;
    [cudaGraphAddMemsetNode, cudaGraphMemsetNodeSetParams, cudaGraphExecMemsetNodeSetParams]
        (given: In<FillNode>) => fill(given)?;
    [cudaGraphAddHostNode, cudaGraphHostNodeSetParams, cudaGraphExecHostNodeSetParams]
        (given: In<HostNode>) => host(given)?;
    [cudaGraphAddEventRecordNode, cudaGraphEventRecordNodeSetEvent, cudaGraphExecEventRecordNodeSetEvent]
        (event: Handle) => Action::Record(event);
    [cudaGraphAddEventWaitNode, cudaGraphEventWaitNodeSetEvent, cudaGraphExecEventWaitNodeSetEvent]
        (event: Handle) => Action::Wait(event);
    [cudaGraphAddNode_abi12, cudaGraphNodeSetParams, cudaGraphExecNodeSetParams]
        (given: AnyNode) => any(given)?;
}

export!(
    #[also(cudaGraphAddNode_v2)]
    fn cudaGraphAddNode(
        out: Out<Handle>,
        graph: Handle,
        after: In<Handle>,
        data: In<EdgeData>,
        count: usize,
        given: AnyNode,
    ) -> Result {
        check_edges(data, count)?;
        add(out, graph, after, count, any(given)?)
    }

    fn cudaGraphConditionalHandleCreate(
        out: Out<usize>,
        graph: Handle,
        default: u32,
        flags: u32,
    ) -> Result {
        valid(flags <= 1)?;
        let default = (flags == 1).then_some(default);
        out.make(|| lock()?.graphs().create_condition(graph, devices::current(), default))
    }

    fn cudaGraphAddEmptyNode(
        out: Out<Handle>,
        graph: Handle,
        after: In<Handle>,
        count: usize,
    ) -> Result {
        add(out, graph, after, count, Action::Work(Work::Marker))
    }

    fn cudaGraphAddChildGraphNode(
        out: Out<Handle>,
        graph: Handle,
        after: In<Handle>,
        count: usize,
        child: Handle,
    ) -> Result {
        add(out, graph, after, count, Action::Child(child))
    }

    fn cudaGraphExecChildGraphNodeSetParams(
        executable: Handle,
        node: Handle,
        child: Handle,
    ) -> Result {
        update(executable, node, Action::Child(child))
    }

    fn cudaGraphAddMemAllocNode(
        out: Out<Handle>,
        graph: Handle,
        after: In<Handle>,
        count: usize,
        given: Out<AllocationNode>,
    ) -> Result {
        add(out, graph, after, count, allocation(given)?)
    }

    fn cudaGraphAddMemFreeNode(
        out: Out<Handle>,
        graph: Handle,
        after: In<Handle>,
        count: usize,
        address: usize,
    ) -> Result {
        add(out, graph, after, count, Action::free(address)?)
    }

    fn cudaGraphNodeGetType(node: Handle, out: Out<u32>) -> Result {
        get(node, out, |action| Some(action.kind()))
    }

    fn cudaGraphKernelNodeGetParams(node: Handle, out: Out<KernelNode<usize>>) -> Result {
        get(node, out, |action| {
            let Action::Work(Work::Kernel(launch)) = action else { return None };
            Some(KernelNode {
                kernel: launch.handle,
                blocks: Dim3(launch.shape.blocks),
                threads: Dim3(launch.shape.threads),
                shared_bytes: launch.shape.shared_bytes as u32,
                arguments: launch.pointers.as_ptr().expose_provenance(),
                extra: 0,
            })
        })
    }

    fn cudaGraphMemcpyNodeGetParams(node: Handle, out: Out<Copy3D>) -> Result {
        get(node, out, |action| match action {
            Action::Work(Work::Copy(copy)) => Some(Copy3D::of(copy)),
            _ => None,
        })
    }

    fn cudaGraphMemsetNodeGetParams(node: Handle, out: Out<FillNode>) -> Result {
        get(node, out, |action| {
            let Action::Work(Work::Fill(fill)) = action else { return None };
            let Region { address, width, repeats: [(height, pitch), _] } = fill.to.region;
            let (width, element_bytes) = (width / fill.element_bytes, fill.element_bytes as u32);
            Some(FillNode { address, pitch, value: fill.value, element_bytes, width, height })
        })
    }

    fn cudaGraphHostNodeGetParams(node: Handle, out: Out<HostNode>) -> Result {
        get(node, out, |action| match *action {
            Action::Work(Work::Host(HostCall::Function(function, data))) => {
                Some(HostNode { function: Some(function), data })
            }
            _ => None,
        })
    }

    fn cudaGraphChildGraphNodeGetGraph(node: Handle, out: Out<Handle>) -> Result {
        get(node, out, |action| if let Action::Child(graph) = *action { Some(graph) } else { None })
    }

    fn cudaGraphEventRecordNodeGetEvent(node: Handle, out: Out<Handle>) -> Result {
        get(node, out, |action| if let Action::Record(one) = *action { Some(one) } else { None })
    }

    fn cudaGraphEventWaitNodeGetEvent(node: Handle, out: Out<Handle>) -> Result {
        get(node, out, |action| if let Action::Wait(event) = *action { Some(event) } else { None })
    }

    fn cudaGraphMemAllocNodeGetParams(node: Handle, out: Out<AllocationNode>) -> Result {
        get(node, out, |action| {
            let Action::Allocate(reserved) = action else { return None };
            let (pool, one) =
                (PoolProperties::on(reserved.allocation.device), &reserved.allocation);
            Some(AllocationNode { pool, rights: [0; 2], bytes: one.bytes, address: one.address })
        })
    }

    fn cudaGraphMemFreeNodeGetParams(node: Handle, out: Out<usize>) -> Result {
        get(node, out, |action| match action {
            Action::Work(Work::Free(allocation)) => Some(allocation.address),
            _ => None,
        })
    }

    fn cudaGraphKernelNodeGetAttribute(node: Handle, id: u32, out: Out<Attribute>) -> Result {
        out.make(|| {
            let mut state = lock()?;
            let node = state.graphs().node(node)?;
            let Action::Work(Work::Kernel(launch)) = &node.action else {
                return Err(Error::InvalidValue);
            };
            let default = int_attribute((id == COOPERATIVE && launch.shape.is_cooperative).into());
            Ok(node.attributes.get(&id).copied().unwrap_or(default))
        })
    }

    fn cudaGraphKernelNodeSetAttribute(node: Handle, id: u32, value: In<Attribute>) -> Result {
        let (value, is_on) = (value.get()?, value.cast::<i32>().get()? != 0);
        let action = lock()?.graphs().node(node)?.action.clone();
        let Action::Work(Work::Kernel(launch)) = action else { return Err(Error::InvalidValue) };
        valid(matches!(id, 1 | COOPERATIVE | 8..=10 | 14))?;
        if id == COOPERATIVE {
            let launch = Arc::new(launch.with_cooperation(is_on)?);
            lock()?.graphs().node(node)?.action = Action::Work(Work::Kernel(launch));
        } else {
            lock()?.graphs().node(node)?.attributes.insert(id, value);
        }
        Ok(())
    }
);
