//! The shape of graphs, and executable graphs.

use crate::core::error::valid;
use crate::core::{Error, Handle, Result, lock};
use crate::runtime::abi::{In, Out, Stream};
use crate::runtime::executables::{self, Instantiation, Update};
use crate::runtime::graphs::{self, EdgeData};

type Destructor = Option<unsafe extern "C" fn(usize)>;

share! {
    cuGraphCreate(out: Out<Handle>, flags: u32) = graphs::cudaGraphCreate;
    cuGraphDestroy(graph: Handle) = graphs::cudaGraphDestroy;
    cuGraphClone(out: Out<Handle>, graph: Handle) = graphs::cudaGraphClone;
    cuGraphNodeFindInClone(out: Out<Handle>, original: Handle, graph: Handle) = graphs::cudaGraphNodeFindInClone;
    cuGraphDestroyNode(node: Handle) = graphs::cudaGraphDestroyNode;
    cuGraphGetNodes(graph: Handle, out: Out<Handle>, count: Out<usize>) = graphs::cudaGraphGetNodes;
    cuGraphGetRootNodes(graph: Handle, out: Out<Handle>, count: Out<usize>) = graphs::cudaGraphGetRootNodes;
    cuGraphGetEdges(graph: Handle, from: Out<Handle>, to: Out<Handle>, count: Out<usize>)
        = graphs::cudaGraphGetEdges_abi12;
    cuGraphGetEdges_v2(graph: Handle, from: Out<Handle>, to: Out<Handle>, data: Out<EdgeData>, count: Out<usize>)
        = graphs::cudaGraphGetEdges;
    cuGraphNodeGetDependencies(node: Handle, out: Out<Handle>, count: Out<usize>)
        = graphs::cudaGraphNodeGetDependencies_abi12;
    cuGraphNodeGetDependencies_v2(node: Handle, out: Out<Handle>, data: Out<EdgeData>, count: Out<usize>)
        = graphs::cudaGraphNodeGetDependencies;
    cuGraphNodeGetDependentNodes(node: Handle, out: Out<Handle>, count: Out<usize>)
        = graphs::cudaGraphNodeGetDependentNodes_abi12;
    cuGraphNodeGetDependentNodes_v2(node: Handle, out: Out<Handle>, data: Out<EdgeData>, count: Out<usize>)
        = graphs::cudaGraphNodeGetDependentNodes;
    cuGraphAddDependencies(graph: Handle, from: In<Handle>, to: In<Handle>, count: usize)
        = graphs::cudaGraphAddDependencies_abi12;
    cuGraphAddDependencies_v2(graph: Handle, from: In<Handle>, to: In<Handle>, data: In<EdgeData>, count: usize)
        = graphs::cudaGraphAddDependencies;
    cuGraphRemoveDependencies(graph: Handle, from: In<Handle>, to: In<Handle>, count: usize)
        = graphs::cudaGraphRemoveDependencies_abi12;
    cuGraphRemoveDependencies_v2(graph: Handle, from: In<Handle>, to: In<Handle>, data: In<EdgeData>, count: usize)
        = graphs::cudaGraphRemoveDependencies;
    cuGraphDebugDotPrint(graph: Handle, path: In<u8>, flags: u32) = graphs::cudaGraphDebugDotPrint;

    cuUserObjectCreate(out: Out<Handle>, data: usize, destroy: Destructor, count: i32, flags: u32)
        = graphs::cudaUserObjectCreate;
    cuUserObjectRetain(object: Handle, count: i32) = graphs::cudaUserObjectRetain;
    cuUserObjectRelease(object: Handle, count: i32) = graphs::cudaUserObjectRelease;
    cuGraphRetainUserObject(graph: Handle, object: Handle, count: i32, flags: u32) = graphs::cudaGraphRetainUserObject;
    cuGraphReleaseUserObject(graph: Handle, object: Handle, count: i32) = graphs::cudaGraphReleaseUserObject;

    cuGraphInstantiateWithFlags(out: Out<Handle>, graph: Handle, flags: u64) = executables::cudaGraphInstantiate;
    cuGraphInstantiateWithParams | cuGraphInstantiateWithParams_ptsz
        (out: Out<Handle>, graph: Handle, parameters: Out<Instantiation>) = executables::cudaGraphInstantiateWithParams;
    cuGraphExecDestroy(handle: Handle) = executables::cudaGraphExecDestroy;
    cuGraphExecGetFlags(handle: Handle, out: Out<u64>) = executables::cudaGraphExecGetFlags;
    cuGraphUpload | cuGraphUpload_ptsz(handle: Handle, stream: Stream) = executables::cudaGraphUpload;
    cuGraphLaunch | cuGraphLaunch_ptsz(handle: Handle, stream: Stream) = executables::cudaGraphLaunch;
    cuGraphExecUpdate_v2(handle: Handle, graph: Handle, out: Out<Update>) = executables::cudaGraphExecUpdate;
    cuGraphNodeSetEnabled(handle: Handle, node: Handle, is_enabled: u32) = executables::cudaGraphNodeSetEnabled;
    cuGraphNodeGetEnabled(handle: Handle, node: Handle, out: Out<u32>) = executables::cudaGraphNodeGetEnabled;
}

export!(
    #[also(cuGraphInstantiate)]
    fn cuGraphInstantiate_v2(
        out: Out<Handle>,
        graph: Handle,
        node: Out<Handle>,
        log: Out<u8>,
        room: usize,
    ) -> Result {
        node.offer(0);
        if room > 0 {
            log.offer(0);
        }
        executables::cudaGraphInstantiate(out, graph, 0)
    }

    fn cuGraphExecUpdate(
        handle: Handle,
        graph: Handle,
        node: Out<Handle>,
        result: Out<u32>,
    ) -> Result {
        valid(!result.is_null())?;
        let refusal = lock()?.update_executable(handle, graph)?;
        node.offer(refusal.map_or(0, |refusal| refusal.1));
        result.set(refusal.map_or(0, |refusal| refusal.0 as u32))?;
        refusal.map_or(Ok(()), |_| Err(Error::GraphExecUpdateFailure))
    }
);
