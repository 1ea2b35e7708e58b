// Stand-ins for NVRTC, cuBLAS, cuBLASLt and cuDNN, in one file with the driver so as to share its ledger.

#define WORKSPACE 4096

int nvrtcVersion(int *major, int *minor) { *major = VERSION / 1000, *minor = 0; return 0; }
int nvrtcGetNumSupportedArchs(int *count) { ENTER; *count = 1; return 0; }
int nvrtcGetSupportedArchs(int *architectures) { ENTER; *architectures = 90; return 0; }
CREATE(nvrtcCreateProgram, "program")
ACCEPT(nvrtcCompileProgram, "program")
int nvrtcGetCUBINSize(Object *program, size_t *size) { ENTER; USE(program, "program"); *size = 6; return 0; }
int nvrtcGetCUBIN(Object *program, char *cubin) { ENTER; USE(program, "program"); strcpy(cubin, "cubin"); return 0; }
int nvrtcDestroyProgram(Object **program) { ENTER; USE(*program, "program"); (*program)->alive = 0; return 0; }

CREATE_HERE(cublasCreate_v2, "cublas")
DESTROY(cublasDestroy_v2, "cublas")
ACCEPT(cublasSetStream_v2, "cublas")
ACCEPT(cublasSetWorkspace_v2, "cublas")
ACCEPT(cublasSetPointerMode_v2, "cublas")
ACCEPT(cublasSetMathMode, "cublas")

size_t cublasLtGetVersion(void) { return VERSION / 1000 * 10000 + VERSION % 1000 * 10; }
const char *cublasLtGetStatusName(int status) { return status == ALLOC_FAILED ? "CUBLAS_STATUS_ALLOC_FAILED" : "MOCK_FAILURE"; }
CREATE_HERE(cublasLtCreate, "cublasLt")
DESTROY(cublasLtDestroy, "cublasLt")
#define DESCRIPTOR(name) CREATE(name##Create, #name) DESTROY(name##Destroy, #name) ACCEPT(name##SetAttribute, #name)
DESCRIPTOR(cublasLtMatmulDesc)
// A layout's `access` is its number of columns, which for a result is the product's number of rows.
int cublasLtMatrixLayoutCreate(Object **made, int type, uint64_t rows, uint64_t columns) {
    enum { BF16 = 14, E4M3 = 28, E5M2 = 29, UNSUPPORTED = 15, ARCH_MISMATCH = 8 };
    ENTER_CONTEXT;
    if (type == BF16 && capability(GPU) < 80) return ARCH_MISMATCH;
    if ((type == E4M3 || type == E5M2) && capability(GPU) < 89) return UNSUPPORTED;
    (*made = make("cublasLtMatrixLayout"))->size = rows > columns ? rows : columns;
    (*made)->access = columns;
    return 0;
}
DESTROY(cublasLtMatrixLayoutDestroy, "cublasLtMatrixLayout")
ACCEPT(cublasLtMatrixLayoutSetAttribute, "cublasLtMatrixLayout")
DESCRIPTOR(cublasLtMatmulPreference)

typedef struct { uint64_t algorithm[8]; size_t workspace; int status, unused[5]; } Suggestion;

#ifdef ALGORITHMS
static const size_t workspaces[] = {4 << 20, WORKSPACE};
#else
static const size_t workspaces[] = {WORKSPACE};
#endif
#define ALGORITHM_COUNT ((int)(sizeof workspaces / sizeof *workspaces))

// The rest of an algorithm, which depends on the number of rows.
#ifdef WHOLE_TILES
#define TILE(rows) ((rows) % 2)
#else
#define TILE(rows) ((rows) > 768)
#endif

// Once this is armed, the next thread to ask for suggestions is held until it is opened.
enum { HOOK_OPEN, HOOK_ARMED, HOOK_HOLDING };
static _Atomic int heuristic_hook;
int mock_hold_heuristic(int state) { return state < 0 ? heuristic_hook : (heuristic_hook = state); }

int cublasLtMatmulAlgoGetHeuristic(
    Object *handle, Object *product, Object *a, Object *b, Object *c, Object *d, Object *preference,
    int wanted, Suggestion *suggestions, int *found
) {
    if (heuristic_hook == HOOK_ARMED)
        for (heuristic_hook = HOOK_HOLDING; heuristic_hook == HOOK_HOLDING;) sched_yield();
    ENTER_CONTEXT;
    USE(handle, "cublasLt");
    for (*found = 0; *found < wanted && *found < ALGORITHM_COUNT; ++*found)
        suggestions[*found] = (Suggestion){.algorithm = {*found, TILE(d->access)}, .workspace = workspaces[*found]};
    return 0;
}

// With WHOLE_TILES an algorithm takes only row counts that are as even as the one that it was suggested for.
static int suits(uint64_t *algorithm, Object *result) {
#ifdef WHOLE_TILES
    return algorithm[1] == TILE(result->access);
#endif
    return 1;
}

int cublasLtMatmulAlgoCheck(
    Object *handle, Object *product, Object *a, Object *b, Object *c, Object *d, uint64_t *algorithm, Suggestion *result
) {
    enum { UNSUPPORTED = 15 };
    ENTER_CONTEXT;
    USE(handle, "cublasLt");
    USE(product, "cublasLtMatmulDesc");
    USE(d, "cublasLtMatrixLayout");
    if (!suits(algorithm, d)) return UNSUPPORTED;
    result->workspace = workspaces[*algorithm], result->status = 0;
    return 0;
}

// As in the real libraries, a routine's first use registers the destructor of something that it needs.
static _Atomic int has_exited;
static long routines_run;
static void destroy_statics(void) { has_exited = 1, usleep(50000); }
long mock_routines_run(void) { return routines_run; }

#ifndef IS_WRONG
#define IS_WRONG(algorithm, rows) 0
#endif

// A library forks to streams of its own, which it makes in the context that is current. `kernel` tells it from others.
static int run_routine(Object *stream, Work work, void *kernel) {
    REQUIRE(!has_exited && stream->is_green == (current >= contexts + GREEN));
#ifdef NO_LIBRARIES_IN_GREEN
    if (stream->is_green) return NOT_SUPPORTED;
#endif
    if (!routines_run++) atexit(destroy_statics);
    work.function = kernel;
    return enqueue(stream, work);
}

int cublasLtMatmul(
    Object *handle, Object *product, void *alpha, void *a, Object *a_layout, void *b, Object *b_layout, void *beta,
    void *c, Object *c_layout, void *d, Object *d_layout, void *algorithm, char *workspace, size_t size, Object *stream
) {
    ENTER_CONTEXT;
    USE_HERE(handle, "cublasLt");
    USE(product, "cublasLtMatmulDesc");
    USE(d_layout, "cublasLtMatrixLayout");
    REQUIRE(VERSION >= 12010 || (d_layout->size <= 65535 * 32 && a_layout->size <= 65535 * 32));
    REQUIRE(suits(algorithm, d_layout));
    last_algorithm = *(uint64_t *)algorithm;
    is_last_routine_wrong = IS_WRONG(last_algorithm, d_layout->access);
    if (ALGORITHM_COUNT > 1) note(last_algorithm ? "algorithm1" : "algorithm0");
    REQUIRE(workspace && size == workspaces[last_algorithm]);
    return run_routine(stream, (Work){COPY, workspace, workspace + size - WORKSPACE / 2, WORKSPACE / 2}, product);
}

#ifndef CUDNN_VERSION
#define CUDNN_VERSION 90000
#endif
size_t cudnnGetVersion(void) { return CUDNN_VERSION; }
size_t cudnnGetCudartVersion(void) { return VERSION; }
CREATE_HERE(cudnnCreate, "cudnn")
DESTROY(cudnnDestroy, "cudnn")
int cudnnSetStream(Object *handle, Object *stream) { ENTER; USE(handle, "cudnn"); handle->link = stream; return 0; }
CREATE(cudnnCreateOpTensorDescriptor, "sum")
ACCEPT(cudnnSetOpTensorDescriptor, "sum")
DESTROY(cudnnDestroyOpTensorDescriptor, "sum")
int cudnnBackendCreateDescriptor(int kind, Object **made) { ENTER; *made = make("descriptor"); return 0; }
DESTROY(cudnnBackendDestroyDescriptor, "descriptor")
// A descriptor's `access` has a bit for the id of each stored tensor that it leads to.
int cudnnBackendSetAttribute(Object *descriptor, int attribute, int type, int64_t count, int64_t *values) {
    enum { DESCRIPTOR = 15, TENSOR_ID = 906, IS_VIRTUAL = 907, PACK_IDS = 1000 };
    ENTER;
    USE(descriptor, "descriptor");
    if (attribute == IS_VIRTUAL && *(char *)values) descriptor->access = 0;
    for (int i = 0; i < count; i++) {
        if (attribute == TENSOR_ID || attribute == PACK_IDS) descriptor->access |= values[i] < 32 ? 1u << values[i] : 0;
        if (type == DESCRIPTOR) descriptor->access |= ((Object *)values[i])->access;
    }
    return 0;
}
ACCEPT(cudnnBackendFinalize, "descriptor")
// Gives one descriptor, no notes, and the workspace's size for any integer. With ATOMICS its engine is not deterministic.
int cudnnBackendGetAttribute(Object *descriptor, int attribute, int type, int64_t room, int64_t *found, int64_t *values) {
    enum { INTEGER = 3, DESCRIPTOR = 15 };
    ENTER;
    USE(descriptor, "descriptor");
    if (type == INTEGER) *values = WORKSPACE;
    if (type == DESCRIPTOR) ((Object *)*values)->access = descriptor->access;
    *found = type == INTEGER || type == DESCRIPTOR;
#ifdef ATOMICS
    enum { NUMERICAL_NOTE = 11, NONDETERMINISTIC = 4 };
    if (type == NUMERICAL_NOTE) *(int *)values = NONDETERMINISTIC, *found = 1;
#endif
    return 0;
}
int cudnnBackendExecute(Object *handle, Object *plan, Object *operands) {
    ENTER_CONTEXT;
    USE_HERE(handle, "cudnn");
    USE(plan, "descriptor");
    USE(operands, "descriptor");
    REQUIRE(operands->access == plan->access);
    USE(handle->link, "stream");
    REQUIRE(handle->is_green == handle->link->is_green);
    return run_routine(handle->link, harmless, plan);
}
