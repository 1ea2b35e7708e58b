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
int cuThreadExchangeStreamCaptureMode(int *mode) { int old = capture_mode; capture_mode = *mode, *mode = old; return 0; }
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
    enum { MAJOR = 75, MINOR = 76, SHARED_BYTES = 97 };
    ENTER;
    *value = attribute == MAJOR ? capability(gpu) / 10 : attribute == MINOR ? capability(gpu) % 10
        : attribute == SHARED_BYTES ? 99 << 10 : 9;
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
    REQUIRE(stream->link || !stream->is_green);
    work.is_green = stream->is_green;
    append(stream->link ? stream->link : stream, work);
    if (stream->count > DEPTH) run(stream, stream->count - DEPTH);
    return 0;
}

// Each stream and executable graph takes a slot. To get more, the real driver waits for all streams.
static long free_slots, slot_growths;
static void take_slot(void) {
    if (!free_slots--) free_slots = 42, slot_growths++;
}
long mock_slot_growths(void) { return slot_growths; }

int cuStreamCreateWithPriority(Object **stream, int non_blocking) {
    ENTER_CONTEXT;
    REQUIRE(non_blocking);
    take_slot();
    *stream = make("stream");
    return 0;
}
int cuStreamDestroy_v2(Object *stream) {
    ENTER_CONTEXT;
    USE(stream, "stream");
    REQUIRE(!stream->link);
    stream->alive = 0, free_slots++;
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
// The algorithm that this thread last gave cuBLASLt. The later ones are faster.
static __thread int last_algorithm;
int cuEventElapsedTime(float *milliseconds) { ENTER_CONTEXT; *milliseconds = 1.0f / (1 + last_algorithm); return 0; }

#include "memory.h"

// Kernels. Each takes one pointer, and the one named `faulty` makes an illegal access.
// The built-in `add_U64` counts, which is how a communicator shows its progress, `copy` copies, and
// `wait_for_flag` waits.

static Work harmless = {NOTHING}, faulty = {FAULT}, counting = {COUNT}, copying = {COPY};

int cuModuleLoadDataEx(Object **module, const char *image) {
    ENTER_CONTEXT;
    const char *target = strstr(image, ".target sm_");
    if (target && atoi(target + strlen(".target sm_")) > capability(GPU)) return INVALID_PTX;
    const char *wait = target ? strstr(image, "griddepcontrol.wait") : 0;
    if (wait) note(strstr(wait, "ld.global.nc") ? "late_load" : "coherent");
    for (const char *byte = image; target && *byte; byte++) if (*byte & 0x80) return INVALID_PTX;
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
    (*function)->module = module, (*function)->function = *function;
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
static Work call_of(Work *function, void ***values) {
    USE_HERE(function->module, "module");
    Work work = *function;
    if (work.kind == HOLD) work.from = *values[0];
    if (work.kind == COUNT) work.to = *values[0];
    if (work.kind == COPY) work.from = *values[0], work.to = *values[1], work.size = (size_t)*values[2];
    if (work.kind == COPY) REQUIRE(is_accessible(work.from, work.size, GPU) && is_accessible(work.to, work.size, GPU));
    return work;
}
int cuLaunchKernel(Work *function, int x, int y, int z, int i, int j, int k, int shared, Object *stream, void ***values) {
    ENTER_CONTEXT;
    REQUIRE(x > 0 && y > 0 && z > 0 && i * j * k > 0);
    return enqueue(stream, call_of(function, values));
}
typedef struct { int id, padding; unsigned value[16]; } Attribute;
typedef struct { unsigned blocks[3], threads[3], shared; Object *stream; Attribute *attributes; unsigned count; } Launch;
int cuLaunchKernelEx(Launch *s, Work *function) {
    enum { COOPERATIVE = 2, CLUSTER = 4, PROGRAMMATIC = 6 };
    ENTER_CONTEXT;
    USE_HERE(function->module, "module");
    unsigned *b = s->blocks;
    for (Attribute *a = s->attributes; a < s->attributes + s->count; a++) {
        note(a->id == COOPERATIVE ? "cooperative" : a->id == CLUSTER ? "cluster" : "programmatic");
        if (a->id == CLUSTER) for (int i = 0; i < 3; i++) REQUIRE(b[i] % a->value[i] == 0);
        else REQUIRE((a->id == COOPERATIVE || a->id == PROGRAMMATIC) && a->value[0] == 1);
        REQUIRE(a->id == COOPERATIVE || capability(GPU) >= 90);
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

#include "graphs.h"
#include "interop.h"
#include "libraries.h"
