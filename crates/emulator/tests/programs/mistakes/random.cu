// Runs a random program of streams, events and graphs, which it reads from its input.
//
// Streams 0 and 1 are the legacy and the per-thread one, 2 and 3 are blocking, and 4 to 6 are not. Each operation of
// a program has a line of its own below, so that a report's places say which operations it is about.
#include <cuda_runtime.h>

#include <cstdio>
#include <cstdlib>

static void check(cudaError_t status) {
    if (status) printf("%s\n", cudaGetErrorName(status)), exit(1);
}

// The kinds are a kernel that copies `count` words, a copy of as many, and a fill. Each takes every `step`th word.
#define OPERATION(name)                                                                                            \
    __global__ void name(int *to, const int *from, int step) { to[threadIdx.x * step] = from[threadIdx.x * step]; } \
    static void name##_issue(int kind, int *to, int *from, int count, int step, cudaStream_t stream) {             \
        if (kind == 0) name<<<1, count, 0, stream>>>(to, from, step);                                              \
        if (kind == 1) cudaMemcpy2DAsync(to, 4 * step, from, 4 * step, 4, count, cudaMemcpyDefault, stream);       \
        if (kind == 2) cudaMemset2DAsync(to, 4 * step, 0, 4, count, stream);                                       \
        check(cudaGetLastError());                                                                                 \
    }                                                                                                              \
    static int name##_place = (operations[known++] = name##_issue, 0);

static void (*operations[24])(int, int *, int *, int, int, cudaStream_t);
static int known;
OPERATION(operation_0)
OPERATION(operation_1)
OPERATION(operation_2)
OPERATION(operation_3)
OPERATION(operation_4)
OPERATION(operation_5)
OPERATION(operation_6)
OPERATION(operation_7)
OPERATION(operation_8)
OPERATION(operation_9)
OPERATION(operation_10)
OPERATION(operation_11)
OPERATION(operation_12)
OPERATION(operation_13)
OPERATION(operation_14)
OPERATION(operation_15)
OPERATION(operation_16)
OPERATION(operation_17)
OPERATION(operation_18)
OPERATION(operation_19)
OPERATION(operation_20)
OPERATION(operation_21)
OPERATION(operation_22)
OPERATION(operation_23)

int main() {
    cudaStream_t streams[7] = {cudaStreamLegacy, cudaStreamPerThread};
    cudaEvent_t events[4];
    cudaGraph_t graph;
    cudaGraphExec_t executable;
    int *words, issued = 0, s, e, kind, to, from, count, step;
    for (s = 2; s < 7; s++) check(cudaStreamCreateWithFlags(&streams[s], s >= 4));
    for (cudaEvent_t &event : events) check(cudaEventCreate(&event));
    check(cudaMalloc(&words, 4096));
    check(cudaMemset(words, 0, 4096));
    check(cudaDeviceSynchronize());
    for (char verb; scanf(" %c %d %d", &verb, &s, &e) == 3;) {
        if (verb == 'o' && scanf("%d %d %d %d %d", &kind, &to, &from, &count, &step) == 5)
            operations[issued++](kind, words + to, words + from, count, step, streams[s]);
        if (verb == 'r') check(cudaEventRecord(events[e], streams[s]));
        if (verb == 'w') check(cudaStreamWaitEvent(streams[s], events[e]));
        if (verb == 's') check(cudaStreamSynchronize(streams[s]));
        if (verb == 'e') check(cudaEventSynchronize(events[e]));
        if (verb == 'q')
            while (cudaEventQuery(events[e]) == cudaErrorNotReady) continue;
        if (verb == 'd') check(cudaDeviceSynchronize());
        if (verb == 'n') check(cudaStreamDestroy(streams[s])), check(cudaStreamCreateWithFlags(&streams[s], s >= 4));
        if (verb == 'b') check(cudaStreamBeginCapture(streams[s], cudaStreamCaptureModeGlobal));
        if (verb == 'c') check(cudaStreamEndCapture(streams[s], &graph));
        if (verb == 'l') {
            check(cudaGraphInstantiate(&executable, graph));
            check(cudaGraphLaunch(executable, streams[s]));
            check(cudaGraphExecDestroy(executable));
        }
    }
}
