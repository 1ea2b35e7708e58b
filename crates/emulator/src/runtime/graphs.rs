//! The shape of graphs: making and cloning them, their edges, and the objects that they own.

use std::ffi::OsStr;
use std::fmt::Write;
use std::os::unix::ffi::OsStrExt;

use super::abi::{In, Out, give_list};
use crate::core::error::{unsupported, valid};
use crate::core::graph::{Action, Graph, UserObject};
use crate::core::work::Work;
use crate::core::{Error, Handle, Result, lock};

/// `cudaGraphEdgeData`. That of a plain edge is 0.
pub type EdgeData = u64;

/// Other edges need a later compute capability.
pub fn check_edges(edges: In<EdgeData>, count: usize) -> Result {
    match edges.is_null() || edges.all(count)?.iter().all(|&edge| edge == 0) {
        true => Ok(()),
        false => unsupported("a programmatic edge in a graph"),
    }
}

fn read<T>(graph: Handle, take: impl FnOnce(&Graph) -> T) -> Result<T> {
    Ok(take(lock()?.graphs().get(graph)?))
}

/// Hands over the nodes at one end of some edges, and those edges' data.
fn give_ends(
    out: Out<Handle>,
    data: Out<EdgeData>,
    count: Out<usize>,
    ends: Vec<Handle>,
) -> Result {
    valid(data.is_null() || !out.is_null())?;
    give_list(out, count, ends)?;
    if data.is_null() { Ok(()) } else { data.set_all(&vec![0; count.input().get()?]) }
}

fn give_edges(
    graph: Handle,
    [from, to]: [Out<Handle>; 2],
    data: Out<EdgeData>,
    count: Out<usize>,
) -> Result {
    valid(from.is_null() == to.is_null())?;
    let (firsts, seconds) = read(graph, |graph| graph.edges().unzip())?;
    let room = count.input().get()?;
    give_list(from, count, firsts)?;
    count.set(room)?;
    give_ends(to, data, count, seconds)
}

fn dependencies(node: Handle) -> Result<Vec<Handle>> {
    Ok(lock()?.graphs().node(node)?.dependencies.clone())
}

fn dependents(node: Handle) -> Result<Vec<Handle>> {
    let graph = lock()?.graphs().owner(node)?;
    read(graph, |graph| graph.edges().filter(|edge| edge.0 == node).map(|edge| edge.1).collect())
}

fn link(graph: Handle, from: In<Handle>, to: In<Handle>, count: usize, adds: bool) -> Result {
    let edges: Vec<_> = from.all(count)?.into_iter().zip(to.all(count)?).collect();
    lock()?.graphs().link(graph, &edges, adds)
}

/// Adds references to a user object, or with a `sign` of -1 takes them away.
fn refer(graph: Option<Handle>, object: Handle, count: i32, sign: i64) -> Result {
    valid(count > 0)?;
    lock()?.graphs().refer(graph, object, sign * i64::from(count))
}

/// A graph in the language of Graphviz.
fn dot(graph: &Graph) -> String {
    const KINDS: &str =
        "library,copy,fill,host,graph,empty,wait,record,,,allocate,free,words,conditional";
    let mut text = String::from("digraph dot {\n");
    for (handle, node) in &graph.nodes {
        let label = match &node.action {
            Action::Work(Work::Kernel(launch)) => &launch.function.name,
            other => KINDS.split(',').nth(other.kind() as usize).unwrap_or_default(),
        };
        let _ = writeln!(text, "  node{handle} [label={label:?}];");
    }
    graph.edges().for_each(|(from, to)| _ = writeln!(text, "  node{from} -> node{to};"));
    text + "}\n"
}

export!(
    fn cudaGraphCreate(out: Out<Handle>, flags: u32) -> Result {
        valid(flags == 0)?;
        out.make(|| Ok(lock()?.graphs().create()))
    }

    fn cudaGraphDestroy(graph: Handle) -> Result {
        lock()?.graphs().destroy(graph)
    }

    fn cudaGraphClone(out: Out<Handle>, graph: Handle) -> Result {
        out.make(|| lock()?.graphs().duplicate(graph, false))
    }

    fn cudaGraphNodeFindInClone(out: Out<Handle>, original: Handle, graph: Handle) -> Result {
        out.make(|| lock()?.graphs().find_clone(original, graph))
    }

    fn cudaGraphDestroyNode(node: Handle) -> Result {
        lock()?.graphs().remove(node)
    }

    fn cudaGraphGetNodes(graph: Handle, out: Out<Handle>, count: Out<usize>) -> Result {
        give_list(out, count, read(graph, |graph| graph.nodes.keys().copied().collect())?)
    }

    fn cudaGraphGetRootNodes(graph: Handle, out: Out<Handle>, count: Out<usize>) -> Result {
        let roots = read(graph, |graph| {
            let roots = graph.nodes.iter().filter(|(_, node)| node.dependencies.is_empty());
            roots.map(|(&handle, _)| handle).collect()
        });
        give_list(out, count, roots?)
    }

    #[also(cudaGraphGetEdges_v2)]
    fn cudaGraphGetEdges(
        graph: Handle,
        from: Out<Handle>,
        to: Out<Handle>,
        data: Out<EdgeData>,
        count: Out<usize>,
    ) -> Result {
        give_edges(graph, [from, to], data, count)
    }

    fn cudaGraphGetEdges_abi12(
        graph: Handle,
        from: Out<Handle>,
        to: Out<Handle>,
        count: Out<usize>,
    ) -> Result {
        give_edges(graph, [from, to], Out::NULL, count)
    }

    #[also(cudaGraphNodeGetDependencies_v2)]
    fn cudaGraphNodeGetDependencies(
        node: Handle,
        out: Out<Handle>,
        data: Out<EdgeData>,
        count: Out<usize>,
    ) -> Result {
        give_ends(out, data, count, dependencies(node)?)
    }

    fn cudaGraphNodeGetDependencies_abi12(
        node: Handle,
        out: Out<Handle>,
        count: Out<usize>,
    ) -> Result {
        give_list(out, count, dependencies(node)?)
    }

    #[also(cudaGraphNodeGetDependentNodes_v2)]
    fn cudaGraphNodeGetDependentNodes(
        node: Handle,
        out: Out<Handle>,
        data: Out<EdgeData>,
        count: Out<usize>,
    ) -> Result {
        give_ends(out, data, count, dependents(node)?)
    }

    fn cudaGraphNodeGetDependentNodes_abi12(
        node: Handle,
        out: Out<Handle>,
        count: Out<usize>,
    ) -> Result {
        give_list(out, count, dependents(node)?)
    }

    #[also(cudaGraphAddDependencies_v2)]
    fn cudaGraphAddDependencies(
        graph: Handle,
        from: In<Handle>,
        to: In<Handle>,
        data: In<EdgeData>,
        count: usize,
    ) -> Result {
        check_edges(data, count)?;
        link(graph, from, to, count, true)
    }

    fn cudaGraphAddDependencies_abi12(
        graph: Handle,
        from: In<Handle>,
        to: In<Handle>,
        count: usize,
    ) -> Result {
        link(graph, from, to, count, true)
    }

    #[also(cudaGraphRemoveDependencies_v2)]
    fn cudaGraphRemoveDependencies(
        graph: Handle,
        from: In<Handle>,
        to: In<Handle>,
        data: In<EdgeData>,
        count: usize,
    ) -> Result {
        check_edges(data, count)?;
        link(graph, from, to, count, false)
    }

    fn cudaGraphRemoveDependencies_abi12(
        graph: Handle,
        from: In<Handle>,
        to: In<Handle>,
        count: usize,
    ) -> Result {
        link(graph, from, to, count, false)
    }

    fn cudaGraphDebugDotPrint(graph: Handle, path: In<u8>, _flags: u32) -> Result {
        let written = std::fs::write(OsStr::from_bytes(&path.text()?), read(graph, dot)?);
        written.or(Err(Error::OperatingSystem))
    }

    fn cudaUserObjectCreate(
        out: Out<Handle>,
        data: usize,
        destroy: Option<unsafe extern "C" fn(usize)>,
        count: i32,
        flags: u32,
    ) -> Result {
        valid(count > 0 && flags == 1)?;
        let destroy = destroy.ok_or(Error::InvalidValue)?;
        out.make(|| Ok(lock()?.graphs().create_object(UserObject { destroy, data }, count as u64)))
    }

    fn cudaUserObjectRetain(object: Handle, count: i32) -> Result {
        refer(None, object, count, 1)
    }

    fn cudaUserObjectRelease(object: Handle, count: i32) -> Result {
        refer(None, object, count, -1)
    }

    fn cudaGraphRetainUserObject(graph: Handle, object: Handle, count: i32, flags: u32) -> Result {
        const MOVE: u32 = 1;
        valid(flags <= MOVE)?;
        refer(Some(graph), object, count, 1)?;
        let undo = |_: &Error| _ = refer(Some(graph), object, count, -1);
        if flags == MOVE { refer(None, object, count, -1).inspect_err(undo) } else { Ok(()) }
    }

    fn cudaGraphReleaseUserObject(graph: Handle, object: Handle, count: i32) -> Result {
        refer(Some(graph), object, count, -1)
    }
);
