//! Instantiating, updating and launching graphs.

use super::abi::{Out, Stream};
use crate::core::error::{unsupported, valid};
use crate::core::{Error, Handle, Result, executable, lock};

/// `cudaGraphInstantiateParams`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Instantiation {
    flags: u64,
    upload_stream: Stream,
    failed_node: Handle,
    result: u32,
}

/// `cudaGraphExecUpdateResultInfo`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Update {
    result: u32,
    node: Handle,
    from_node: Handle,
}

const AUTO_FREE: u64 = 1;
const UPLOAD: u64 = 2;
const DEVICE_LAUNCH: u64 = 4;

fn instantiate(out: Out<Handle>, graph: Handle, flags: u64) -> Result {
    valid(flags < 16 && flags & UPLOAD == 0 && !flags & (AUTO_FREE | DEVICE_LAUNCH) != 0)?;
    if flags & DEVICE_LAUNCH != 0 {
        return unsupported("a graph that kernels launch");
    }
    out.make(|| lock()?.instantiate(graph, flags))
}

export!(
    #[also(cudaGraphInstantiateWithFlags)]
    fn cudaGraphInstantiate(out: Out<Handle>, graph: Handle, flags: u64) -> Result {
        instantiate(out, graph, flags)
    }

    #[also(cudaGraphInstantiateWithParams_ptsz)]
    fn cudaGraphInstantiateWithParams(
        out: Out<Handle>,
        graph: Handle,
        parameters: Out<Instantiation>,
    ) -> Result {
        let given = parameters.input().get()?;
        let outcome = instantiate(out, graph, given.flags & !UPLOAD);
        parameters.set(Instantiation {
            failed_node: 0,
            result: outcome.is_err().into(),
            ..given
        })?;
        outcome
    }

    fn cudaGraphExecDestroy(handle: Handle) -> Result {
        lock()?.destroy_executable(handle)
    }

    fn cudaGraphExecGetFlags(handle: Handle, out: Out<u64>) -> Result {
        out.make(|| lock()?.executable_flags(handle))
    }

    // There is nowhere to upload a graph to.
    #[also(cudaGraphUpload_ptsz)]
    fn cudaGraphUpload(handle: Handle, stream: Stream) -> Result {
        let mut state = lock()?;
        state.executable_flags(handle).and(state.resolve(stream.get())).map(drop)
    }

    #[also(cudaGraphLaunch_ptsz)]
    fn cudaGraphLaunch(handle: Handle, stream: Stream) -> Result {
        executable::launch(handle, stream.get())
    }

    fn cudaGraphExecUpdate(handle: Handle, graph: Handle, out: Out<Update>) -> Result {
        valid(!out.is_null())?;
        let refusal = lock()?.update_executable(handle, graph)?;
        let (result, node) = refusal.map_or((0, 0), |(mismatch, node)| (mismatch as u32, node));
        out.set(Update { result, node, from_node: 0 })?;
        refusal.map_or(Ok(()), |_| Err(Error::GraphExecUpdateFailure))
    }

    fn cudaGraphNodeSetEnabled(handle: Handle, node: Handle, is_enabled: u32) -> Result {
        *lock()?.is_step_enabled(handle, node)? = is_enabled != 0;
        Ok(())
    }

    fn cudaGraphNodeGetEnabled(handle: Handle, node: Handle, out: Out<u32>) -> Result {
        out.make(|| Ok(u32::from(*lock()?.is_step_enabled(handle, node)?)))
    }
);
