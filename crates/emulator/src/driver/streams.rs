//! Streams, events and capture.

use crate::core::{Handle, Result, lock};
use crate::runtime::abi::{In, Out, Stream};
use crate::runtime::capture;
use crate::runtime::graphs::EdgeData;
use crate::runtime::streams::{self, Attribute};

type HostFunction = Option<unsafe extern "C" fn(usize)>;
type Callback = Option<unsafe extern "C" fn(usize, i32, usize)>;

share! {
    cuStreamCreate(out: Out<Handle>, flags: u32) = streams::cudaStreamCreateWithFlags;
    cuStreamCreateWithPriority(out: Out<Handle>, flags: u32, priority: i32) = streams::cudaStreamCreateWithPriority;
    cuStreamDestroy_v2 | cuStreamDestroy(stream: Stream) = streams::cudaStreamDestroy;
    cuStreamGetFlags | cuStreamGetFlags_ptsz(stream: Stream, out: Out<u32>) = streams::cudaStreamGetFlags;
    cuStreamGetPriority | cuStreamGetPriority_ptsz(stream: Stream, out: Out<i32>) = streams::cudaStreamGetPriority;
    cuStreamGetDevice | cuStreamGetDevice_ptsz(stream: Stream, out: Out<i32>) = streams::cudaStreamGetDevice;
    cuStreamGetId | cuStreamGetId_ptsz(stream: Stream, out: Out<usize>) = streams::cudaStreamGetId;
    cuStreamGetAttribute | cuStreamGetAttribute_ptsz(stream: Stream, id: u32, out: Out<Attribute>)
        = streams::cudaStreamGetAttribute;
    cuStreamSetAttribute | cuStreamSetAttribute_ptsz(stream: Stream, id: u32, value: In<Attribute>)
        = streams::cudaStreamSetAttribute;
    cuStreamCopyAttributes | cuStreamCopyAttributes_ptsz(to: Stream, from: Stream) = streams::cudaStreamCopyAttributes;
    cuStreamSynchronize | cuStreamSynchronize_ptsz(stream: Stream) = streams::cudaStreamSynchronize;
    cuStreamQuery | cuStreamQuery_ptsz(stream: Stream) = streams::cudaStreamQuery;
    cuStreamWaitEvent | cuStreamWaitEvent_ptsz(stream: Stream, event: Handle, flags: u32) = streams::cudaStreamWaitEvent;
    cuLaunchHostFunc | cuLaunchHostFunc_ptsz(stream: Stream, function: HostFunction, data: usize)
        = streams::cudaLaunchHostFunc;
    cuStreamAddCallback | cuStreamAddCallback_ptsz(stream: Stream, function: Callback, data: usize, flags: u32)
        = streams::cudaStreamAddCallback;

    cuEventCreate(out: Out<Handle>, flags: u32) = streams::cudaEventCreateWithFlags;
    cuEventDestroy_v2 | cuEventDestroy(event: Handle) = streams::cudaEventDestroy;
    cuEventRecord | cuEventRecord_ptsz(event: Handle, stream: Stream) = streams::cudaEventRecord;
    cuEventRecordWithFlags | cuEventRecordWithFlags_ptsz(event: Handle, stream: Stream, flags: u32)
        = streams::cudaEventRecordWithFlags;
    cuEventQuery(event: Handle) = streams::cudaEventQuery;
    cuEventSynchronize(event: Handle) = streams::cudaEventSynchronize;
    cuEventElapsedTime | cuEventElapsedTime_v2(out: Out<f32>, start: Handle, end: Handle) = streams::cudaEventElapsedTime;

    cuStreamBeginCapture_v2 | cuStreamBeginCapture_v2_ptsz(stream: Stream, mode: u32) = capture::cudaStreamBeginCapture;
    cuStreamBeginCaptureToGraph | cuStreamBeginCaptureToGraph_ptsz
        (stream: Stream, graph: Handle, after: In<Handle>, edges: In<EdgeData>, count: usize, mode: u32)
        = capture::cudaStreamBeginCaptureToGraph;
    cuStreamEndCapture | cuStreamEndCapture_ptsz(stream: Stream, out: Out<Handle>) = capture::cudaStreamEndCapture;
    cuThreadExchangeStreamCaptureMode(mode: Out<u32>) = capture::cudaThreadExchangeStreamCaptureMode;
    cuStreamIsCapturing | cuStreamIsCapturing_ptsz(stream: Stream, status: Out<u32>) = capture::cudaStreamIsCapturing;
    cuStreamGetCaptureInfo | cuStreamGetCaptureInfo_ptsz(stream: Stream, status: Out<u32>, id: Out<usize>)
        = capture::cudaStreamGetCaptureInfo_abi12;
    cuStreamGetCaptureInfo_v2 | cuStreamGetCaptureInfo_v2_ptsz(
        stream: Stream, status: Out<u32>, id: Out<usize>, graph: Out<Handle>, tail: Out<*const Handle>,
        count: Out<usize>
    ) = capture::cudaStreamGetCaptureInfo_v2;
    cuStreamGetCaptureInfo_v3 | cuStreamGetCaptureInfo_v3_ptsz(
        stream: Stream, status: Out<u32>, id: Out<usize>, graph: Out<Handle>, tail: Out<*const Handle>,
        edges: Out<*const EdgeData>, count: Out<usize>
    ) = capture::cudaStreamGetCaptureInfo;
    cuStreamUpdateCaptureDependencies | cuStreamUpdateCaptureDependencies_ptsz
        (stream: Stream, nodes: In<Handle>, count: usize, flags: u32) = capture::cudaStreamUpdateCaptureDependencies_abi12;
    cuStreamUpdateCaptureDependencies_v2 | cuStreamUpdateCaptureDependencies_v2_ptsz
        (stream: Stream, nodes: In<Handle>, edges: In<EdgeData>, count: usize, flags: u32)
        = capture::cudaStreamUpdateCaptureDependencies;
}

export!(
    #[also(cuStreamGetCtx_ptsz)]
    fn cuStreamGetCtx(stream: Stream, out: Out<Handle>) -> Result {
        out.make(|| Ok(lock()?.stream(stream.get())?.context))
    }

    #[also(cuStreamBeginCapture_ptsz)]
    fn cuStreamBeginCapture(stream: Stream) -> Result {
        const GLOBAL: u32 = 0;
        capture::cudaStreamBeginCapture(stream, GLOBAL)
    }
);
