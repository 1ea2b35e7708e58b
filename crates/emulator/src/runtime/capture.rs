//! Stream capture.

use std::cell::RefCell;

use super::abi::{In, Out, Stream};
use super::graphs::{EdgeData, check_edges};
use crate::core::capture::{Mode, THREAD_MODE};
use crate::core::error::valid;
use crate::core::{Error, Handle, Result, lock};

fn mode(number: u32) -> Result<Mode> {
    let all = [Mode::Global, Mode::ThreadLocal, Mode::Relaxed];
    all.get(number as usize).copied().ok_or(Error::InvalidValue)
}

thread_local! {
    /// The data of the edges that this thread was last told of. All are plain.
    static PLAIN_EDGES: RefCell<Vec<EdgeData>> = const { RefCell::new(Vec::new()) };
}

/// Where the answers about a capture go. All but the status are optional.
struct Answers {
    status: Out<u32>,
    id: Out<usize>,
    graph: Out<Handle>,
    tail: Out<*const Handle>,
    edges: Out<*const EdgeData>,
    count: Out<usize>,
}

impl Answers {
    fn give(self, stream: Stream) -> Result {
        let progress = lock()?.capture_progress(stream.get())?.map(|progress| {
            let tail = progress.tail;
            (progress.is_spoiled, progress.id, progress.graph, tail.as_ptr(), tail.len())
        });
        let Some((false, id, graph, tail, count)) = progress else {
            return self.status.set(if progress.is_some() { 2 } else { 0 });
        };
        self.id.offer(id);
        self.graph.offer(graph);
        self.tail.offer(tail);
        self.count.offer(count);
        self.edges.offer(PLAIN_EDGES.with_borrow_mut(|edges| {
            edges.resize(edges.len().max(count), 0);
            edges.as_ptr()
        }));
        self.status.set(1)
    }
}

fn extend_tail(stream: Stream, nodes: Vec<Handle>, flags: u32) -> Result {
    valid(flags <= 1)?;
    lock()?.extend_tail(stream.get(), &nodes, flags == 1)
}

export!(
    #[also(cudaStreamBeginCapture_ptsz)]
    fn cudaStreamBeginCapture(stream: Stream, number: u32) -> Result {
        lock()?.begin_capture(stream.get(), mode(number)?, None)
    }

    #[also(cudaStreamBeginCaptureToGraph_ptsz)]
    fn cudaStreamBeginCaptureToGraph(
        stream: Stream,
        graph: Handle,
        after: In<Handle>,
        edges: In<EdgeData>,
        count: usize,
        number: u32,
    ) -> Result {
        check_edges(edges, count)?;
        let into = Some((graph, after.all(count)?));
        lock()?.begin_capture(stream.get(), mode(number)?, into)
    }

    #[also(cudaStreamEndCapture_ptsz)]
    fn cudaStreamEndCapture(stream: Stream, out: Out<Handle>) -> Result {
        let graph = lock()?.end_capture(stream.get());
        out.offer(graph.unwrap_or(0));
        graph.map(drop)
    }

    fn cudaThreadExchangeStreamCaptureMode(number: Out<u32>) -> Result {
        number.set(THREAD_MODE.replace(mode(number.input().get()?)?) as u32)
    }

    #[also(cudaStreamIsCapturing_ptsz)]
    fn cudaStreamIsCapturing(stream: Stream, status: Out<u32>) -> Result {
        let (id, graph, tail, edges, count) =
            (Out::NULL, Out::NULL, Out::NULL, Out::NULL, Out::NULL);
        Answers { status, id, graph, tail, edges, count }.give(stream)
    }

    #[also(
        cudaStreamGetCaptureInfo_ptsz,
        cudaStreamGetCaptureInfo_v3,
        cudaStreamGetCaptureInfo_v3_ptsz
    )]
    fn cudaStreamGetCaptureInfo(
        stream: Stream,
        status: Out<u32>,
        id: Out<usize>,
        graph: Out<Handle>,
        tail: Out<*const Handle>,
        edges: Out<*const EdgeData>,
        count: Out<usize>,
    ) -> Result {
        Answers { status, id, graph, tail, edges, count }.give(stream)
    }

    #[also(cudaStreamGetCaptureInfo_v2_ptsz)]
    fn cudaStreamGetCaptureInfo_v2(
        stream: Stream,
        status: Out<u32>,
        id: Out<usize>,
        graph: Out<Handle>,
        tail: Out<*const Handle>,
        count: Out<usize>,
    ) -> Result {
        Answers { status, id, graph, tail, edges: Out::NULL, count }.give(stream)
    }

    #[also(cudaStreamGetCaptureInfo_ptsz_abi12)]
    fn cudaStreamGetCaptureInfo_abi12(stream: Stream, status: Out<u32>, id: Out<usize>) -> Result {
        let (graph, tail, edges, count) = (Out::NULL, Out::NULL, Out::NULL, Out::NULL);
        Answers { status, id, graph, tail, edges, count }.give(stream)
    }

    #[also(
        cudaStreamUpdateCaptureDependencies_ptsz,
        cudaStreamUpdateCaptureDependencies_v2,
        cudaStreamUpdateCaptureDependencies_v2_ptsz
    )]
    fn cudaStreamUpdateCaptureDependencies(
        stream: Stream,
        nodes: In<Handle>,
        edges: In<EdgeData>,
        count: usize,
        flags: u32,
    ) -> Result {
        check_edges(edges, count)?;
        extend_tail(stream, nodes.all(count)?, flags)
    }

    #[also(cudaStreamUpdateCaptureDependencies_ptsz_abi12)]
    fn cudaStreamUpdateCaptureDependencies_abi12(
        stream: Stream,
        nodes: In<Handle>,
        count: usize,
        flags: u32,
    ) -> Result {
        extend_tail(stream, nodes.all(count)?, flags)
    }
);
