// A stand-in for the neighbour's part of the driver, cuBLAS and cuBLASLt. Work runs on the host, at once
// unless it is captured. Breaking one of CUDA's rules aborts the process.
//
// -DSPOIL makes every other capture fail, -DREFUSE each wait for the device, and -DLOSE drops a graph's last call.

#include <assert.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

typedef struct { uint32_t *words, value, threads; const float *a, *b; float *c, alpha, beta; int side; } Work;
typedef struct { Work work[8]; int count; } Graph;
typedef struct { Graph *capture; } Stream;
typedef struct { Stream *stream; void *workspace; } Handle;

static __thread void *context;
static __thread int is_capturing, captures;
static int alive;

// What a call needs that allocates or waits.
#define UNSAFE_IN_CAPTURE assert(context && !is_capturing)

static void *make(size_t bytes) { alive++; return calloc(1, bytes); }
static int destroy(void *object) { assert(object); alive--; free(object); return 0; }
int stand_in_alive(void) { return alive; }

static void run(Work work) {
    int n = work.side;
    for (uint32_t i = 0; i < work.threads; i++) work.words[i] += work.value;
    for (int at = 0; at < n * n; at++) {
        float sum = 0;
        for (int i = 0; i < n; i++) sum += work.a[i * n + at % n] * work.b[at / n * n + i];
        work.c[at] = work.alpha * sum + work.beta * work.c[at];
    }
}

static int enqueue(Stream *stream, Work work) {
    if (stream->capture) stream->capture->work[stream->capture->count++] = work;
    else run(work);
    return 0;
}

int cuCtxSetCurrent(void *new) { context = new; return 0; }
int cuCtxGetDevice(int *device) { assert(context); *device = 3; return 0; }
int cuDevicePrimaryCtxRetain(void **retained, int device) { assert(device == 3); *retained = context; return 0; }
int cuCtxSynchronize(void) {
    UNSAFE_IN_CAPTURE;
#ifdef REFUSE
    return 900;
#endif
    return 0;
}

int cuMemAlloc_v2(void **memory, size_t bytes) { UNSAFE_IN_CAPTURE; *memory = make(bytes); return 0; }
int cuMemFree_v2(void *memory) { UNSAFE_IN_CAPTURE; return destroy(memory); }
int cuMemsetD32Async(uint32_t *to, uint32_t value, size_t count, Stream *stream) {
    assert(!stream->capture);
    while (count--) *to++ = value;
    return 0;
}
int cuMemcpyDtoHAsync_v2(void *to, void *from, size_t bytes, Stream *stream) {
    assert(!stream->capture);
    memcpy(to, from, bytes);
    return 0;
}

int cuModuleLoadData(char **module, const char *ptx) { UNSAFE_IN_CAPTURE; *module = strcpy(make(strlen(ptx) + 1), ptx); return 0; }
int cuModuleGetFunction(char **function, char *module, const char *name) { return (*function = strstr(module, name)) ? 0 : 500; }
int cuModuleUnload(void *module) { UNSAFE_IN_CAPTURE; return destroy(module); }
int cuLaunchKernel(
    void *function, unsigned x, unsigned y, unsigned z, unsigned threads, unsigned rows, unsigned layers,
    unsigned shared_bytes, Stream *stream, void **values, void **extra
) {
    assert(function && x * y * z * rows * layers == 1 && !shared_bytes && !extra);
    return enqueue(stream, (Work){*(uint32_t **)values[0], *(uint32_t *)values[1], threads});
}

int cuStreamCreate(Stream **stream, unsigned flags) { assert(flags == 1); *stream = make(sizeof **stream); return 0; }
int cuStreamDestroy_v2(Stream *stream) { assert(!stream->capture); return destroy(stream); }
int cuStreamSynchronize(Stream *stream) { UNSAFE_IN_CAPTURE; return 0; }
int cuStreamBeginCapture_v2(Stream *stream, int mode) {
    assert(!stream->capture && mode == 0);
    stream->capture = make(sizeof(Graph)), is_capturing = 1, captures++;
    return 0;
}
int cuStreamEndCapture(Stream *stream, Graph **graph) {
    assert(stream->capture);
    *graph = stream->capture, stream->capture = 0, is_capturing = 0;
#ifdef SPOIL
    if (captures % 2) return destroy(*graph), *graph = 0, 901;
#endif
#ifdef LOSE
    (*graph)->count--;
#endif
    return 0;
}

int cuGraphInstantiateWithFlags(Graph **executable, Graph *graph, uint64_t flags) { *(*executable = make(sizeof *graph)) = *graph; return 0; }
int cuGraphLaunch(Graph *executable, Stream *stream) {
    for (int i = 0; i < executable->count; i++) enqueue(stream, executable->work[i]);
    return 0;
}
int cuGraphExecDestroy(Graph *executable) { return destroy(executable); }
int cuGraphDestroy(Graph *graph) { return destroy(graph); }

int cublasCreate_v2(Handle **handle) { UNSAFE_IN_CAPTURE; *handle = make(sizeof **handle); return 0; }
int cublasDestroy_v2(Handle *handle) { UNSAFE_IN_CAPTURE; return destroy(handle); }
int cublasLtCreate(Handle **handle) { UNSAFE_IN_CAPTURE; *handle = make(sizeof **handle); return 0; }
int cublasLtDestroy(Handle *handle) { UNSAFE_IN_CAPTURE; return destroy(handle); }
int cublasSetStream_v2(Handle *handle, Stream *stream) { *handle = (Handle){stream}; return 0; }
int cublasSetWorkspace_v2(Handle *handle, void *workspace, size_t bytes) { handle->workspace = workspace; return 0; }
int cublasSgemm_v2(
    Handle *handle, int transpose_a, int transpose_b, int m, int n, int k, const float *alpha,
    const float *a, int a_leading, const float *b, int b_leading, const float *beta, float *c, int c_leading
) {
    assert(handle->workspace && !transpose_a && !transpose_b);
    assert(m == n && k == n && a_leading == n && b_leading == n && c_leading == n);
    return enqueue(handle->stream, (Work){.a = a, .b = b, .c = c, .alpha = *alpha, .beta = *beta, .side = n});
}
