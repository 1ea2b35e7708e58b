// Stand-ins for NCCL with a peer that a test controls, and for what borrowed streams need.

#include <unistd.h>

int cuStreamGetCtx(Object *stream, Context **context) { ENTER_CONTEXT; USE(stream, "stream"); *context = &contexts[stream->gpu]; return 0; }
int cuStreamIsCapturing(Object *stream, int *active) { ENTER_CONTEXT; USE(stream, "stream"); *active = !!stream->link; return 0; }

int cuPointerGetAttributes(unsigned count, int *names, int **values, char *address) {
    enum { MEMORY_TYPE = 2, DEVICE_ORDINAL = 9, HOST = 1, DEVICE = 2 };
    ENTER_CONTEXT;
    Object *memory = memory_at(address);
    for (unsigned at = 0; at < count; at++)
        *values[at] = names[at] == DEVICE_ORDINAL ? memory->gpu
            : names[at] != MEMORY_TYPE ? 0 : strcmp(memory->kind, "pinned") ? DEVICE : HOST;
    return 0;
}

#ifndef NCCL_VERSION
#define NCCL_VERSION 22809
#endif

enum { REMOTE_ERROR = 6, IN_PROGRESS = 7 };
static _Atomic enum { PRESENT, UNREACHABLE, SILENT, DEAD } peer;
static _Atomic int aborted, running, polls_left;
// The stream of the call in progress, whose kernel is launched only when that call ends.
static Object *launching;

void mock_peer(int state) { peer = state; }

static void collective_kernel(void *unused) {
    for (running = 1; peer != PRESENT && !aborted;) usleep(100);
    running = 0;
}

static int begin(Object *communicator, Object *stream) {
    USE(communicator, "communicator");
    REQUIRE(!polls_left && !aborted);
    launching = stream, polls_left = 3;
    return IN_PROGRESS;
}

int ncclGetVersion(int *version) { *version = NCCL_VERSION; return 0; }
const char *ncclGetErrorString(void) { return "mock failure"; }
const char *ncclGetLastError(void) { return ""; }
int ncclGetUniqueId(char *id) { memset(id, 1, 128); return 0; }

typedef struct { char bytes[128]; } Id;
typedef struct { size_t size; unsigned magic, version; int blocking; } Settings;

int ncclCommInitRankConfig(Object **communicator, int size, Id id, int rank, Settings *settings) {
    ENTER_CONTEXT;
    REQUIRE(id.bytes[127] == 1 && rank < size && settings->magic == 0xcafebeef && !settings->blocking);
    aborted = polls_left = 0;
    return begin(*communicator = make("communicator"), 0);
}
int ncclAllReduce(void *from, void *to, size_t len, int kind, int reduction, Object *communicator, Object *stream) {
    ENTER_CONTEXT;
    USE_HERE(communicator, "communicator");
    const char *setting = getenv("NCCL_GRAPH_REGISTER");
    int is_registered = stream->link && (!setting || atoi(setting));
    Object *first = memory_at(from);
    int spans = !strcmp(first->kind, "mapping") && (char *)from + 4 * len > first->address + first->size;
    REQUIRE(NCCL_VERSION >= 22800 || !is_registered || !spans || mock_alive("communicator") == 1);
    return begin(communicator, stream);
}
// Takes no lock while a kernel runs, since whoever waits for that kernel holds it.
int ncclCommGetAsyncError(Object *communicator, int *state) {
    USE(communicator, "communicator");
    *state = polls_left ? IN_PROGRESS : running && peer == DEAD ? REMOTE_ERROR : 0;
    if (!polls_left || peer == UNREACHABLE || --polls_left || !launching) return 0;
    ENTER;
    return enqueue(launching, (Work){CALL, collective_kernel});
}

// As in NCCL, this waits until the graphs that hold a collective are gone.
static int end(Object *communicator, const char *function) {
    for (;; usleep(100)) {
        int status __attribute__((cleanup(leave))) = enter("Query"), graphs = 0;
        for (Object *it = objects; it; it = it->next)
            for (size_t at = 0; it->alive && !strcmp(it->kind, "executable") && at < it->count; at++)
                graphs += it->work[at].to == collective_kernel;
        if (!graphs) break;
    }
    int status __attribute__((cleanup(leave))) = enter(function);
    USE(communicator, "communicator");
    return communicator->alive = 0;
}
int ncclCommAbort(Object *communicator) { aborted = 1; return end(communicator, __func__); }
int ncclCommDestroy(Object *communicator) { return end(communicator, __func__); }
