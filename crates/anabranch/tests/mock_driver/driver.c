// A stand-in for libcuda. VERSION is its CUDA version, and each NO_* leaves out a feature.
// CAPABILITIES lists the GPUs' compute capabilities, and ADDRESSES bounds what can be reserved.

#include "core.h"

#ifndef GPUS
#define GPUS 1
#endif
#define PAGE (2 << 20)
// A real queue holds only so much, so this much later work forces earlier work to run.
#define DEPTH 1024

#ifndef CAPABILITIES
#define CAPABILITIES 90
#endif
#ifndef INIT_STATUS
#define INIT_STATUS 0
#endif

static int capability(int gpu) {
    int listed[32] = {CAPABILITIES};
    return listed[gpu] ? listed[gpu] : listed[0];
}

int cuDriverGetVersion(int *version) { *version = VERSION; return INIT_STATUS == STUB_LIBRARY ? STUB_LIBRARY : 0; }
int cuCtxGetCurrent(Context **context) { *context = current; return 0; }
int cuCtxSetCurrent(Context *context) { current = context; return 0; }
int cuGetErrorName(int status, const char **name) {
    *name = status == ILLEGAL_ADDRESS ? "CUDA_ERROR_ILLEGAL_ADDRESS"
        : status == OUT_OF_MEMORY ? "CUDA_ERROR_OUT_OF_MEMORY" : "MOCK_FAILURE";
    return 0;
}

// NVRTC asks for private tables from 12.9 on, and does without them.
int cuGetExportTable(void) { return NOT_SUPPORTED; }
int cuInit(void) { ENTER; return INIT_STATUS; }
int cuDeviceGetCount(int *count) { ENTER; *count = GPUS; return 0; }
int cuDeviceGet(int *device, int ordinal) { ENTER; *device = ordinal; return 0; }
int cuDeviceGetName(char *name, int len, int device) { ENTER; snprintf(name, len, "Mock %d", device); return 0; }
#ifndef GIB
#define GIB 1
#endif
int cuDeviceTotalMem_v2(size_t *bytes) { ENTER; *bytes = (size_t)GIB << 30; return 0; }
int cuMemGetInfo_v2(size_t *left, size_t *total) { ENTER_CONTEXT; *left = *total = (size_t)GIB << 30; return 0; }
int cuDevicePrimaryCtxRetain(Context **context, int gpu) { ENTER; *context = &contexts[gpu]; return 0; }
int cuDeviceGetAttribute(int *value, int attribute, int gpu) {
    enum { MAJOR = 75, MINOR = 76 };
    ENTER;
    *value = attribute == MAJOR ? capability(gpu) / 10 : attribute == MINOR ? capability(gpu) % 10 : 9;
    return 0;
}

// Streams and events.

static int run_until_held(Object *stream, size_t until);

// Says whether the work has run. It has not if it waits for a flag that is down.
static int perform(Work work) {
    if (sticky_status) return 1;
    if (work.module) USE(work.module, "module");
    switch (work.kind) {
    case NOTHING: break;
    case COPY: memcpy(work.to, work.from, work.size); break;
    case WAIT: return run_until_held(work.from, work.size);
    case CALL: ((void (*)(void *))work.to)(work.from); break;
    case HOLD: return *(volatile int *)work.from == 1;
    case FAULT: sticky_status = ILLEGAL_ADDRESS; break;
    case COUNT: *(_Atomic uint64_t *)work.to += 1; break;
    case GRAPH:
        for (size_t at = 0; at < work.size; at++) REQUIRE(perform(((Work *)work.from)[at]));
    }
    return 1;
}

static int run_until_held(Object *stream, size_t until) {
    while (stream->done < until && perform(stream->work[stream->done])) stream->done++;
    return stream->done >= until;
}

// The real driver would spin on a core for as long as a flag is down.
static void run(Object *stream, size_t until) { REQUIRE(run_until_held(stream, until)); }

static int query(Object *object, Object *stream, size_t until) {
    all_queries++;
    queries = queried == object ? queries + 1 : 1, queried = object;
    if (queries >= 3) run_until_held(stream, until);
    return sticky_status ? sticky_status : stream->done < until ? NOT_READY : 0;
}

static void append(Object *list, Work work) {
    if (list->count == list->room)
        list->work = realloc(list->work, (list->room = 2 * list->room + 8) * sizeof work);
    list->work[list->count++] = work;
}

static int enqueue(Object *stream, Work work) {
    USE_HERE(stream, "stream");
    append(stream->link ? stream->link : stream, work);
    if (stream->count > DEPTH) run(stream, stream->count - DEPTH);
    return 0;
}

int cuStreamCreateWithPriority(Object **stream, int non_blocking) {
    ENTER_CONTEXT;
    REQUIRE(non_blocking);
    *stream = make("stream");
    return 0;
}
int cuStreamDestroy_v2(Object *stream) {
    ENTER_CONTEXT;
    USE(stream, "stream");
    REQUIRE(!stream->link);
    stream->alive = 0;
    return 0;
}
int cuStreamQuery(Object *stream) {
    ENTER_CONTEXT;
    USE(stream, "stream");
    REQUIRE(!stream->link);
    return query(stream, stream, stream->count);
}
int cuStreamSynchronize(Object *stream) {
    ENTER_CONTEXT;
    USE(stream, "stream");
    REQUIRE(!stream->link);
    run(stream, stream->count);
    return sticky_status;
}
int cuStreamWaitEvent(Object *stream, Object *event) {
    ENTER_CONTEXT;
    USE(event, "event");
    REQUIRE(event->link && !stream->link);
    return enqueue(stream, (Work){WAIT, .from = event->link, .size = event->size});
}
#ifndef NO_WAIT_VALUE
int cuStreamWaitValue32_v2(Object *stream, void *flag) {
    ENTER_CONTEXT;
#ifdef NO_STREAM_MEMORY_OPS
    return NOT_SUPPORTED;
#endif
    return enqueue(stream, (Work){HOLD, .from = flag});
}
#endif

CREATE_HERE(cuEventCreate, "event")
DESTROY(cuEventDestroy_v2, "event")
int cuEventRecord(Object *event, Object *stream) {
    ENTER_CONTEXT;
    USE_HERE(event, "event");
    USE_HERE(stream, "stream");
    REQUIRE(!stream->link);
    event->link = stream, event->size = stream->count;
    return 0;
}
int cuEventQuery(Object *event) {
    ENTER_CONTEXT;
    USE(event, "event");
    return query(event, event->link, event->size);
}
int cuEventSynchronize(Object *event) {
    ENTER_CONTEXT;
    USE(event, "event");
    run(event->link, event->size);
    return sticky_status;
}
int cuEventElapsedTime(float *milliseconds) { ENTER_CONTEXT; *milliseconds = 1; return 0; }

#include "memory.h"

// Kernels. Each takes one pointer, and the one named `faulty` makes an illegal access.
// The built-in `add_U64` counts, which is how a communicator shows its progress, `copy` copies, and
// `wait_for_flag` waits.

static Work harmless = {NOTHING}, faulty = {FAULT}, counting = {COUNT}, copying = {COPY};

int cuModuleLoadDataEx(Object **module, const char *image) {
    ENTER_CONTEXT;
    const char *target = strstr(image, ".target sm_");
    if (target && atoi(target + strlen(".target sm_")) > capability(GPU)) return INVALID_PTX;
    (*module = make("module"))->address = target ? strdup(image) : 0;
    return 0;
}
DESTROY(cuModuleUnload, "module")
int cuModuleGetFunction(Work **function, Object *module, const char *name) {
    ENTER_CONTEXT;
    USE_HERE(module, "module");
    char entry[256];
    snprintf(entry, sizeof entry, ".entry %s(", name);
    if (module->address && !strstr(module->address, entry)) return NOT_FOUND;
    *function = malloc(sizeof **function);
    **function = !strcmp(name, "faulty") ? faulty : !strcmp(name, "add_U64") ? counting : harmless;
    if (!strcmp(name, "copy")) **function = copying;
    if (!strcmp(name, "wait_for_flag")) **function = (Work){HOLD};
    (*function)->module = module;
    return 0;
}
int cuFuncGetAttribute(int *value) { ENTER_CONTEXT; *value = 0; return 0; }
int cuFuncSetAttribute(void) { ENTER_CONTEXT; return 0; }
#ifndef NO_PARAMETER_INFO
int cuFuncGetParamInfo(Work *function, size_t index, size_t *offset, size_t *size) {
    ENTER_CONTEXT;
    *offset = 0, *size = 8;
    return index < 1 ? 0 : INVALID_VALUE;
}
#endif
int cuLaunchKernel(Work *function, int x, int y, int z, int i, int j, int k, int shared, Object *stream, void ***values) {
    ENTER_CONTEXT;
    REQUIRE(x > 0 && y > 0 && z > 0 && i * j * k > 0);
    USE_HERE(function->module, "module");
    if (function->kind == HOLD) return enqueue(stream, (Work){HOLD, .from = *values[0]});
    if (function->kind == COPY)
        REQUIRE(is_accessible(*values[0], (size_t)*values[2], GPU) && is_accessible(*values[1], (size_t)*values[2], GPU));
    if (function->kind == COPY) return enqueue(stream, (Work){COPY, *values[1], *values[0], (size_t)*values[2]});
    return enqueue(stream, function->kind == COUNT ? (Work){COUNT, *values[0]} : *function);
}
int cuOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks, Work *function, int threads) {
    ENTER_CONTEXT;
    USE_HERE(function->module, "module");
    *blocks = 2048 / threads;
    return 0;
}
typedef struct { int id, padding; unsigned value[16]; } Attribute;
typedef struct { unsigned blocks[3], threads[3], shared; Object *stream; Attribute *attributes; unsigned count; } Launch;
int cuLaunchKernelEx(Launch *s, Work *function) {
    enum { COOPERATIVE = 2, CLUSTER = 4, PROGRAMMATIC = 6, TOO_LARGE = 720 };
    ENTER_CONTEXT;
    USE_HERE(function->module, "module");
    unsigned *b = s->blocks, *t = s->threads;
    for (Attribute *a = s->attributes; a < s->attributes + s->count; a++) {
        note(a->id == COOPERATIVE ? "cooperative" : a->id == CLUSTER ? "cluster" : "programmatic");
        if (a->id == CLUSTER) for (int i = 0; i < 3; i++) REQUIRE(b[i] % a->value[i] == 0);
        else REQUIRE((a->id == COOPERATIVE || a->id == PROGRAMMATIC) && a->value[0] == 1);
        REQUIRE(a->id == COOPERATIVE || capability(GPU) >= 90);
        if (a->id == COOPERATIVE && b[0] * b[1] * b[2] > 9 * (2048 / (t[0] * t[1] * t[2]))) return TOO_LARGE;
    }
    return enqueue(s->stream, *function);
}
int cuTensorMapEncodeTiled(char *map, int type, unsigned rank, char *address, uint64_t *sizes, uint64_t *strides,
                           unsigned *tile, unsigned *steps, int interleave, int swizzle) {
    const unsigned element = (unsigned[]){1, 2, 4, 4, 8, 8, 2, 4, 8, 2}[type];
    ENTER_CONTEXT;
    REQUIRE(capability(GPU) >= 90 && (size_t)map % 64 == 0 && (size_t)address % 16 == 0 && rank - 1 < 5);
    REQUIRE(!interleave && tile[0] * element % 16 == 0 && (!swizzle || tile[0] * element <= 16u << swizzle));
    size_t bytes = sizes[0] * element;
    for (unsigned i = 0; i < rank; i++) {
        REQUIRE(sizes[i] - 1 < 1ul << 32 && tile[i] - 1 < 256 && steps[i] - 1 < 8);
        if (i > 0) REQUIRE(strides[i - 1] % 16 == 0 && strides[i - 1] < 1ul << 40);
        if (i > 0) bytes += (sizes[i] - 1) * strides[i - 1];
    }
    REQUIRE(is_accessible(address, bytes, GPU));
    memset(map, 0, 128);
    return 0;
}
int cuLaunchHostFunc(Object *stream, void *function, void *data) {
    ENTER_CONTEXT;
    return enqueue(stream, (Work){CALL, function, data});
}

// Graphs, whose work runs in the order in which it was captured.

int cuStreamBeginCapture_v2(Object *stream) {
    ENTER_CONTEXT;
    USE(stream, "stream");
    REQUIRE(!stream->link);
    stream->link = make("graph");
    return 0;
}
int cuStreamGetCaptureInfo_v2(Object *stream, int *active, void *id, Object **graph, size_t **nodes, size_t *count) {
    ENTER_CONTEXT;
    USE(stream->link, "graph");
    *active = 1, *graph = stream->link, *nodes = &stream->link->count, *count = stream->link->count > 0;
    return 0;
}
int cuStreamUpdateCaptureDependencies(Object *stream) { ENTER_CONTEXT; USE(stream->link, "graph"); return 0; }
CREATE(cuGraphCreate, "graph")

// A node is one entry of its graph's work. Its handle is not in the ledger, since the graph owns it.
static int add_node(Object **node, Object *graph, Object **before, size_t count, Work work) {
    USE(graph, "graph");
    REQUIRE(!count == !before);
    *(*node = malloc(sizeof **node)) = (Object){.kind = "node", .alive = 1, .link = graph, .size = graph->count};
    append(graph, work);
    return 0;
}
static Work copy_of(Object *graph) {
    USE(graph, "graph");
    size_t bytes = graph->count * sizeof(Work);
    return (Work){GRAPH, .from = memcpy(malloc(bytes + 1), graph->work, bytes), .size = graph->count};
}
typedef struct { Work *function; unsigned blocks[3], threads[3], shared; void ***values, *extra; } KernelNode;
static Work launch_of(KernelNode *kernel) {
    REQUIRE(kernel->blocks[0] && kernel->threads[0] && kernel->values && !kernel->extra);
    USE_HERE(kernel->function->module, "module");
    return *kernel->function;
}
int cuGraphAddChildGraphNode(Object **node, Object *graph, Object **before, size_t count, Object *child) {
    ENTER_CONTEXT;
    return add_node(node, graph, before, count, copy_of(child));
}
int cuGraphAddKernelNode_v2(Object **node, Object *graph, Object **before, size_t count, KernelNode *kernel) {
    ENTER_CONTEXT;
    return add_node(node, graph, before, count, launch_of(kernel));
}
#if VERSION >= 12030
// A programmatic edge joins two kernels, and leaves by one of the first's two ports for that.
int cuGraphAddDependencies_v2(Object *graph, Object **from, Object **to, unsigned char (*edges)[8], size_t count) {
    ENTER_CONTEXT;
    USE(graph, "graph");
    for (size_t i = 0; i < count; i++) {
        REQUIRE(from[i]->link == graph && to[i]->link == graph && from[i]->size < to[i]->size);
        REQUIRE(graph->work[from[i]->size].kind != GRAPH && graph->work[to[i]->size].kind != GRAPH);
        REQUIRE(capability(GPU) >= 90 && edges[i][0] - 1u < 2 && !memcmp(edges[i] + 1, "\0\1\0\0\0\0", 7));
    }
    return 0;
}
#endif
// The node's graph must still be alive, and a child must keep its number of nodes.
static int set_node(Object *executable, Object *node, Work work) {
    USE(executable, "executable");
    USE(node->link, "graph");
    Work *old = &executable->work[node->size];
    REQUIRE(executable->link == node->link && (old->kind == GRAPH) == (work.kind == GRAPH));
    if (old->size != work.size) return INVALID_VALUE;
    *old = work;
    return 0;
}
int cuGraphExecKernelNodeSetParams_v2(Object *executable, Object *node, KernelNode *kernel) {
    ENTER_CONTEXT;
    return set_node(executable, node, launch_of(kernel));
}
int cuGraphExecChildGraphNodeSetParams(Object *executable, Object *node, Object *child) {
    ENTER_CONTEXT;
    return set_node(executable, node, copy_of(child));
}
// A capture ends even if this fails.
int cuStreamEndCapture(Object *stream, Object **graph) {
    int status __attribute__((cleanup(leave))) = enter(__func__);
    USE(stream->link, "graph");
    stream->link->alive = !status;
    *graph = status ? 0 : stream->link;
    stream->link = 0;
    return status;
}
int cuGraphInstantiateWithFlags(Object **executable, Object *graph) {
    ENTER_CONTEXT;
    USE(graph, "graph");
    (*executable = make("executable"))->link = graph;
    (*executable)->work = copy_of(graph).from, (*executable)->count = graph->count;
    return 0;
}
int cuGraphLaunch(Object *executable, Object *stream) {
    ENTER_CONTEXT;
    USE_HERE(executable, "executable");
    // Later patches must not change this launch.
    return enqueue(stream, copy_of(&(Object){"graph", .alive = 1, .work = executable->work, .count = executable->count}));
}
DESTROY(cuGraphExecDestroy, "executable")
DESTROY(cuGraphDestroy, "graph")

#include "interop.h"
#include "libraries.h"
