// Stream capture, and graphs that are built node by node.
#include "cases.h"

static cudaGraphExec_t instantiate(cudaGraph_t graph, unsigned long long flags = 0) {
    cudaGraphExec_t executable = nullptr;
    OK(cudaGraphInstantiate(&executable, graph, flags));
    return executable;
}

template <class Work> static cudaGraph_t capture(cudaStream_t stream, Work work) {
    cudaGraph_t graph = nullptr;
    OK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    work();
    OK(cudaStreamEndCapture(stream, &graph));
    return graph;
}

static void run(cudaGraphExec_t executable, cudaStream_t stream = 0) {
    OK(cudaGraphLaunch(executable, stream));
    OK(cudaStreamSynchronize(stream));
}

#if CUDART_VERSION >= 13000
#define NO_EDGE_DATA nullptr,
#else
#define NO_EDGE_DATA
#endif

CASE(a_capture_forks_and_joins) {
    cudaStream_t main = new_stream(), side = new_stream();
    int *a = on_device(0), *b = on_device(0), *c = on_device(0), *host = pinned(1);
    cudaStreamCaptureStatus status;
    cudaGraph_t graph = capture(main, [&] {
        OK(cudaMemcpyAsync(a, host, BYTES, TO_DEVICE, main));
        order(main, side);
        OK(cudaStreamIsCapturing(side, &status));
        add<<<ALL, main>>>(b, a, 1);
        add<<<ALL, side>>>(c, a, 2);
        order(side, main);
        OK(cudaMemcpyAsync(host, c, BYTES, TO_HOST, main));
        OK(cudaLaunchHostFunc(main, [](void *host) { for (int i = 0; i < N; i++) ((int *)host)[i] *= 2; }, host));
    });
    size_t nodes, roots, edges;
    OK(cudaGraphGetNodes(graph, nullptr, &nodes));
    OK(cudaGraphGetRootNodes(graph, nullptr, &roots));
    OK(cudaGraphGetEdges(graph, nullptr, nullptr, NO_EDGE_DATA & edges));
    EXPECT(status == cudaStreamCaptureStatusActive && nodes == 5 && roots == 1 && edges == 5 && value_of(b) == 0);
    cudaGraphExec_t executable = instantiate(graph);
    OK(cudaGraphDestroy(graph));
    // The launches of one executable are in order, even on two streams.
    OK(cudaGraphLaunch(executable, main));
    OK(cudaGraphLaunch(executable, side));
    OK(cudaGraphExecDestroy(executable));
    OK(cudaStreamSynchronize(side));
    EXPECT(host[7] == 16 && value_of(b) == 7);
}

CASE(what_a_capture_forbids) {
    cudaStream_t stream = new_stream(cudaStreamDefault), other = new_stream();
    cudaEvent_t outside = new_event(), inside = new_event();
    int *a = on_device(0), *b;
    cudaGraph_t graph;
    OK(cudaEventRecord(outside, other));
    GIVES(cudaErrorStreamCaptureUnsupported, cudaStreamBeginCapture(cudaStreamLegacy, cudaStreamCaptureModeGlobal));
    GIVES(cudaErrorIllegalState, cudaStreamEndCapture(stream, &graph));
#define SPOILS(error, ...)                                                                 \
    OK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));                       \
    OK(cudaEventRecord(inside, stream));                                                   \
    GIVES(error, __VA_ARGS__);                                                             \
    GIVES(cudaErrorStreamCaptureInvalidated, cudaMemsetAsync(a, 0, 4, stream));            \
    GIVES(cudaErrorStreamCaptureInvalidated, cudaStreamEndCapture(stream, &graph));        \
    EXPECT(graph == nullptr)
    SPOILS(cudaErrorStreamCaptureUnsupported, cudaStreamSynchronize(stream));
    SPOILS(cudaErrorStreamCaptureUnsupported, cudaStreamQuery(stream));
    SPOILS(cudaErrorStreamCaptureUnsupported, cudaDeviceSynchronize());
    SPOILS(cudaErrorStreamCaptureUnsupported, cudaMalloc(&b, 4));
    SPOILS(cudaErrorStreamCaptureImplicit, cudaMemsetAsync(a, 0, 4, cudaStreamLegacy));
    SPOILS(cudaErrorStreamCaptureIsolation, cudaStreamWaitEvent(stream, outside));
    SPOILS(cudaErrorCapturedEvent, cudaEventQuery(inside));

    OK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed));
    GIVES(cudaErrorIllegalState, cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed));
    OK(cudaMalloc(&b, 4));
    fill<<<ALL, stream>>>(a, 1);
    order(stream, other);
    fill<<<ALL, other>>>(a, 2);
    GIVES(cudaErrorStreamCaptureUnjoined, cudaStreamEndCapture(stream, &graph));
    EQUAL(value_of(a), 0);
}

CASE(a_graph_is_built_edited_and_updated) {
    int *a = on_device(0), *b = on_device(0), value = 1;
    cudaGraph_t graph, clone;
    cudaGraphNode_t set, sum, copy, cloned, found[3];
    OK(cudaGraphCreate(&graph, 0));
    cudaMemsetParams words = {a, 0, 300, 4, N, 1};
    OK(cudaGraphAddMemsetNode(&set, graph, nullptr, 0, &words));
    void *arguments[] = {&a, &a, &value};
    cudaKernelNodeParams kernel = {(void *)add, N / 256, 256, 0, arguments, nullptr}, read_back;
    OK(cudaGraphAddKernelNode(&sum, graph, &set, 1, &kernel));
    OK(cudaGraphAddMemcpyNode1D(&copy, graph, nullptr, 0, b, a, BYTES, cudaMemcpyDefault));
    OK(cudaGraphAddDependencies(graph, &sum, &copy, NO_EDGE_DATA 1));
    GIVES(cudaErrorInvalidValue, cudaGraphAddDependencies(graph, &sum, &copy, NO_EDGE_DATA 1));
    value = 2;
    OK(cudaGraphKernelNodeGetParams(sum, &read_back));
    EXPECT(read_back.blockDim.x == 256 && *(int *)read_back.kernelParams[2] == 1);
    size_t count = 3;
    OK(cudaGraphNodeGetDependentNodes(set, found, NO_EDGE_DATA & count));
    EXPECT(count == 1 && found[0] == sum && found[1] == nullptr);
    cudaGraphNodeType type;
    OK(cudaGraphNodeGetType(copy, &type));
    EQUAL(type, cudaGraphNodeTypeMemcpy);

    cudaGraphExec_t executable = instantiate(graph);
    EQUAL((run(executable), value_of(b)), 301);
    OK(cudaGraphExecKernelNodeSetParams(executable, sum, &kernel));
    EQUAL((run(executable), value_of(b)), 302);
    OK(cudaGraphNodeSetEnabled(executable, set, 0));
    EQUAL((run(executable), value_of(b)), 304);
    OK(cudaGraphNodeSetEnabled(executable, set, 1));

    OK(cudaGraphClone(&clone, graph));
    OK(cudaGraphNodeFindInClone(&cloned, set, clone));
    words.value = 500;
    OK(cudaGraphMemsetNodeSetParams(cloned, &words));
    cudaGraphExecUpdateResultInfo result;
    OK(cudaGraphExecUpdate(executable, clone, &result));
    EQUAL((run(executable), value_of(b)), 501);
    OK(cudaGraphDestroyNode(cloned));
    GIVES(cudaErrorGraphExecUpdateFailure, cudaGraphExecUpdate(executable, clone, &result));
    EQUAL(result.result, cudaGraphExecUpdateErrorTopologyChanged);
    OK(cudaGraphAddDependencies(graph, &copy, &set, NO_EDGE_DATA 1));
    GIVES(cudaErrorInvalidValue, cudaGraphInstantiate(&executable, graph, 0));
}

CASE(children_and_events) {
    cudaStream_t stream = new_stream(), other = new_stream();
    cudaEvent_t ready = new_event(), done = new_event();
    int *a = on_device(0);
    auto adding = [&](int value) {
        return capture(stream, [&] { add<<<ALL, stream>>>(a, a, value), add<<<ALL, stream>>>(a, a, value); });
    };
    cudaGraph_t graph, child = adding(1);
    cudaGraphNode_t wait, first, second, record;
    OK(cudaGraphCreate(&graph, 0));
    OK(cudaGraphAddEventWaitNode(&wait, graph, nullptr, 0, ready));
    OK(cudaGraphAddChildGraphNode(&first, graph, &wait, 1, child));
    cudaGraphNodeParams any = {cudaGraphNodeTypeGraph};
    any.graph.graph = child;
    OK(cudaGraphAddNode(&second, graph, &first, NO_EDGE_DATA 1, &any));
    OK(cudaGraphAddEventRecordNode(&record, graph, &second, 1, done));
    OK(cudaGraphDestroy(child));
    cudaGraphExec_t executable = instantiate(graph);
    OK(cudaGraphExecChildGraphNodeSetParams(executable, second, adding(10)));
    fill<<<ALL, other>>>(a, 100);
    OK(cudaEventRecord(ready, other));
    OK(cudaGraphLaunch(executable, stream));
    OK(cudaEventSynchronize(done));
    EQUAL(value_of(a), 122);
}

CASE(a_node_joins_a_capture) {
    cudaStream_t stream = new_stream();
    int *a = on_device(9);
    cudaGraph_t graph = capture(stream, [&] {
        fill<<<ALL, stream>>>(a, 1);
        cudaStreamCaptureStatus status;
        cudaGraph_t so_far;
        const cudaGraphNode_t *tail;
        cudaGraphNode_t node;
        size_t count;
        OK(cudaStreamGetCaptureInfo(stream, &status, nullptr, &so_far, &tail, NO_EDGE_DATA & count));
        cudaMemsetParams words = {a, 0, 50, 4, N, 1};
        OK(cudaGraphAddMemsetNode(&node, so_far, tail, count, &words));
        OK(cudaStreamUpdateCaptureDependencies(stream, &node, NO_EDGE_DATA 1, cudaStreamSetCaptureDependencies));
        add<<<ALL, stream>>>(a, a, 1);
    });
    EQUAL((run(instantiate(graph)), value_of(a)), 51);
}

CASE(graphs_allocate_and_free) {
    cudaStream_t stream = new_stream();
    int *a = on_device(0), *temporary, *kept;
    cudaGraph_t clone, whole = capture(stream, [&] {
        OK(cudaMallocAsync(&temporary, BYTES, stream));
        add<<<ALL, stream>>>(temporary, a, 1);
        add<<<ALL, stream>>>(a, temporary, 1);
        OK(cudaFreeAsync(temporary, stream));
    });
    cudaGraphExec_t executable = instantiate(whole);
    for (int i = 0; i < 3; i++) OK(cudaGraphLaunch(executable, stream));
    OK(cudaGraphExecDestroy(executable));
    GIVES(cudaErrorNotSupported, cudaGraphClone(&clone, whole));
    OK(cudaGraphDestroy(whole));
    OK(cudaStreamSynchronize(stream));
    EQUAL(value_of(a), 6);

    cudaGraph_t open = capture(stream, [&] {
        OK(cudaMallocAsync(&kept, BYTES, stream));
        fill<<<ALL, stream>>>(kept, 8);
    });
    executable = instantiate(open);
    EQUAL((run(executable), value_of(kept)), 8);
    GIVES(cudaErrorInvalidValue, cudaGraphLaunch(executable, stream));
    OK(cudaFreeAsync(kept, stream));
    run(executable, stream);
    OK(cudaFree(kept));
    OK(cudaGraphExecDestroy(executable));
    executable = instantiate(open, cudaGraphInstantiateFlagAutoFreeOnLaunch);
    run(executable), run(executable);
    OK(cudaGraphExecDestroy(executable));
    OK(cudaGraphDestroy(open));
    EQUAL(value_of(kept), 8);
    OK(cudaFree(kept));
}

__global__ void count_down(int *left, cudaGraphConditionalHandle loop, cudaGraphConditionalHandle is_odd) {
    cudaGraphSetConditional(is_odd, *left % 2);
    cudaGraphSetConditional(loop, --*left > 0);
}

CASE(conditional_nodes_loop_and_branch) {
    cudaStream_t stream = new_stream();
    int *a = on_device(0), *left = on_device(5);
    cudaGraph_t graph;
    cudaGraphConditionalHandle loop, is_odd;
    cudaGraphNode_t node, counting;
    OK(cudaGraphCreate(&graph, 0));
    OK(cudaGraphConditionalHandleCreate(&loop, graph, 1, cudaGraphCondAssignDefault));
    cudaGraphNodeParams outer = {cudaGraphNodeTypeConditional}, inner = {cudaGraphNodeTypeConditional};
    outer.conditional = {loop, cudaGraphCondTypeWhile, 1};
    OK(cudaGraphAddNode(&node, graph, nullptr, NO_EDGE_DATA 0, &outer));
    cudaGraph_t body = outer.conditional.phGraph_out[0];
    OK(cudaGraphConditionalHandleCreate(&is_odd, body, 0, 0));
    void *arguments[] = {&left, &loop, &is_odd};
    cudaKernelNodeParams kernel = {(void *)count_down, 1, 1, 0, arguments, nullptr};
    OK(cudaGraphAddKernelNode(&counting, body, nullptr, 0, &kernel));
    inner.conditional = {is_odd, cudaGraphCondTypeIf, 2};
    OK(cudaGraphAddNode(&node, body, &counting, NO_EDGE_DATA 1, &inner));
    for (int i = 0; i < 2; i++) {
        cudaGraph_t branch = inner.conditional.phGraph_out[i];
        OK(cudaStreamBeginCaptureToGraph(stream, branch, nullptr, nullptr, 0, cudaStreamCaptureModeGlobal));
        add<<<ALL, stream>>>(a, a, i ? 100 : 1);
        OK(cudaStreamEndCapture(stream, &branch));
    }
    cudaGraphExec_t executable = instantiate(graph);
    EQUAL((run(executable), value_of(a)), 203);
    EQUAL((run(executable), value_of(a)), 303);
}

CASE(a_user_object_lives_as_long_as_its_graphs) {
    static std::atomic<int> destroyed;
    cudaStream_t stream = new_stream();
    int *a = on_device(0);
    cudaGraph_t graph = capture(stream, [&] { fill<<<ALL, stream>>>(a, 1); });
    cudaUserObject_t object;
    OK(cudaUserObjectCreate(&object, nullptr, [](void *) { destroyed++; }, 1, cudaUserObjectNoDestructorSync));
    OK(cudaGraphRetainUserObject(graph, object, 1, cudaGraphUserObjectMove));
    cudaGraphExec_t executable = instantiate(graph);
    OK(cudaGraphDestroy(graph));
    run(executable);
    EQUAL(destroyed, 0);
    OK(cudaGraphExecDestroy(executable));
    while (!destroyed) OK(cudaDeviceSynchronize());
    EQUAL(destroyed, 1);
}
