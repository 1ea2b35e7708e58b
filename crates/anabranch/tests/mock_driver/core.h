// What the stand-ins for NVIDIA's libraries share: failures on demand, a log, and a ledger of objects.
//
// Work runs as late as the driver's rules allow, at a wait or a third query in a row, so a missing wait gives wrong data. Copies and host
// functions really run; kernels and library routines do next to nothing. Breaking a rule aborts the process.

#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

enum { INVALID_VALUE = 1, OUT_OF_MEMORY = 2, ALLOC_FAILED = 3, NOT_READY = 600, ILLEGAL_ADDRESS = 700 };
enum { STUB_LIBRARY = 34, INVALID_DEVICE = 101, PEER_ACCESS_UNSUPPORTED = 217, INVALID_PTX = 218 };
enum { NOT_FOUND = 500, PEER_ACCESS_ALREADY_ENABLED = 704, NOT_SUPPORTED = 801 };

typedef struct Object Object;

typedef struct {
    enum { NOTHING, COPY, WAIT, CALL, GRAPH, HOLD, FAULT, COUNT } kind;
    void *to, *from;
    size_t size;
    // A kernel's module, which must be loaded when it is launched and when it runs.
    Object *module;
    // What tells one kernel from another, and whether it was captured in a green context.
    void *function;
    int is_green;
} Work;

struct Object {
    const char *kind;
    Object *next;
    int alive;
    // A stream's or a graph's work, and how much of a stream's has run.
    Work *work;
    size_t count, room, done;
    // The stream of an event or a handle, or the graph that a stream is capturing.
    Object *link;
    // Memory's place and size, or a module's PTX. An event's `size` is its place in its stream.
    char *address;
    size_t size;
    // The GPU in whose context it was made, and a bit for each GPU that may access a mapping.
    int gpu;
    unsigned access;
    Object *next_memory;
    // Whether it was made in a green context, and whether it may be kept for the rest of the process.
    int is_green, lasts;
};

// A GPU's primary context, or from `GREEN` on a green one, with a bit for each GPU whose plain allocations it has been given access to.
typedef struct { unsigned peers; } Context;
enum { GREEN = 32 };
static Context contexts[2 * GREEN];
static __thread Context *current;
#define GPU ((int)(current - contexts) % GREEN)

// What this thread has been querying since its last other call, and how often.
static __thread Object *queried;
static __thread int queries;
static _Atomic long all_queries;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static Object *objects;
static long calls, failing_call = -1;
static int failing_status, sticky_status;
static const char *failed_name = "";
static char exhausted[64];
static char log_text[1 << 16];
static size_t log_len;

static void require(int holds, const char *function, const char *rule) {
    if (holds) return;
    fprintf(stderr, "%s broke the rule %s, after a failure of [%s]\n", function, rule, failed_name);
    abort();
}
#define REQUIRE(rule) require(!!(rule), __func__, #rule)

static void note(const char *word) {
    if (log_len + 64 < sizeof log_text) log_len += sprintf(log_text + log_len, "%s ", word);
}

// Other code's capture in global mode. A thread whose mode is not relaxed spoils it by the calls that
// wait, query, allocate or free, and any thread does by one that waits for the whole context.
enum { RELAXED = 2, CAPTURE_UNSUPPORTED = 900 };
static __thread int capture_mode;
static int is_capturing_globally, is_capture_spoilt;
long mock_begin_global_capture(void) { return is_capturing_globally = 1; }
long mock_is_capture_spoilt(void) { return is_capture_spoilt; }
static int is_among(const char *function, const char *names) {
    char word[80];
    snprintf(word, sizeof word, " %s ", function);
    return strstr(names, word) != 0;
}
static int spoils_capture(const char *function) {
    const char *unsafe = " cuEventQuery cuEventSynchronize cuStreamQuery cuStreamSynchronize cuMemAlloc_v2 cuMemFree_v2"
        " cuMemHostAlloc cuMemFreeHost cuModuleUnload cuGraphInstantiateWithFlags cuGraphExecDestroy cublasCreate_v2"
        " cudnnCreate cudnnDestroy ";
    return is_among(function, " cublasDestroy_v2 cublasLtDestroy ") || (capture_mode != RELAXED && is_among(function, unsafe));
}

static int enter(const char *function) {
    pthread_mutex_lock(&lock);
    if (!strstr(function, "Query")) note(function), queried = 0;
    if (is_capturing_globally && spoils_capture(function)) return is_capture_spoilt = 1, CAPTURE_UNSUPPORTED;
    if (!strcmp(function, exhausted)) {
        *exhausted = 0, failed_name = function;
        return strncmp(function, "cublas", 6) ? OUT_OF_MEMORY : ALLOC_FAILED;
    }
    if (calls++ != failing_call) return sticky_status;
    failed_name = function;
    return failing_status;
}

static void leave(int *status) {
    (void)status;
    pthread_mutex_unlock(&lock);
}

// Starts each function that can fail, and holds the lock until it returns.
#define ENTER \
    int status __attribute__((cleanup(leave))) = enter(__func__); \
    if (status) return status
#define ENTER_CONTEXT ENTER; REQUIRE(current)

static Object *make(const char *kind) {
    Object *object = calloc(1, sizeof *object);
    *object = (Object){.kind = kind, .next = objects, .alive = 1, .gpu = current ? GPU : -1};
    object->is_green = current >= contexts + GREEN;
    object->lasts = object->is_green || is_among(kind, " cublas cublasLt cudnn sum ");
    return objects = object;
}

// Objects are never freed, so that a use after destruction is noticed.
#define USE(object, wanted) REQUIRE((object) && (object)->alive && !strcmp((object)->kind, wanted))
#define USE_HERE(object, wanted) USE(object, wanted); REQUIRE((object)->gpu == GPU)
#define CREATE_HERE(name, kind) int name(Object **made) { ENTER_CONTEXT; *made = make(kind); return 0; }
#define CREATE(name, kind) int name(Object **made) { ENTER; *made = make(kind); return 0; }
#define DESTROY(name, kind) int name(Object *it) { ENTER; USE(it, kind); it->alive = 0; return 0; }
#define ACCEPT(name, kind) int name(Object *it) { ENTER; USE(it, kind); return 0; }

// Makes the call with this number, counted from now, fail with `status`.
void mock_fail(long call, int status) {
    pthread_mutex_lock(&lock);
    calls = 0, failing_call = call, failing_status = status, failed_name = "";
    pthread_mutex_unlock(&lock);
}

// Makes the next call of a function fail for lack of memory.
void mock_exhaust(const char *function) { snprintf(exhausted, sizeof exhausted, "%s", function); }

long mock_queries(void) { return all_queries; }

long mock_alive(const char *kind) {
    long count = 0;
    for (Object *it = objects; it; it = it->next) count += it->alive && !strcmp(it->kind, kind);
    return count;
}

// The function that was made to fail, if it has been reached.
const char *mock_failed(void) { return failed_name; }

// The calls since the last look, apart from queries.
const char *mock_log(void) {
    log_text[log_len] = 0, log_len = 0;
    return log_text;
}

// The kinds of the objects that are alive, but may not last. All are then forgotten.
const char *mock_leaks(void) {
    static char text[1024];
    char *end = text;
    for (*end = 0; objects; objects = objects->next)
        if (objects->alive && !objects->lasts && end + 64 < text + sizeof text) end += sprintf(end, "%s ", objects->kind);
    return text;
}
