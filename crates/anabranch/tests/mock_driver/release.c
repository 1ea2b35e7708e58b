// One file of one release of a library, for CUDA version CUDA. It has what tells releases apart, and is
// linked with the stand-in for the driver, in which the loader finds all the other functions.

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

#define TEXT_OF(value) #value
#define TEXT(value) TEXT_OF(value)

#ifdef NVRTC
int nvrtcVersion(int *major, int *minor) { *major = CUDA, *minor = MINOR; return 0; }
int nvrtcGetSupportedArchs(int *architectures) { *architectures = CUDA < 13 ? 61 : 75; return 0; }
#endif

#ifdef CUBLAS
size_t cublasLtGetVersion(void) { return CUDA * 10000 + 100 * MINOR; }
#endif

#ifdef NCCL
const char banner[] = "NCCL version 2.28.9+cuda" TEXT(CUDA) ".0";
int ncclGetVersion(int *version) { *version = 22809; return 0; }
#endif

#if defined(SHIM) || defined(PART)
// As cuDNN does, this asks the loader for a name, and aborts if there is no such library.
static void *find(const char *whole_name, const char *name, const char *function) {
    void *library = whole_name ? dlopen(whole_name, RTLD_LAZY) : 0;
    library = library ? library : dlopen(name, RTLD_LAZY);
    if (library) return dlsym(library, function);
    fprintf(stderr, "there is no %s\n", name);
    abort();
}
#endif

#ifdef SHIM
#define FORWARD(function) size_t function(void *argument) { \
    void *real = find("libcudnn_graph.so.9." TEXT(MINOR) ".0", "libcudnn_graph.so.9", #function); \
    return ((size_t (*)(void *))real)(argument); \
}
FORWARD(cudnnGetVersion)
FORWARD(cudnnGetCudartVersion)
FORWARD(cudnnCreate)
#endif

#ifdef PART
#ifndef UNMARKED
const unsigned cudnn_graph_version = 9 << 16 | MINOR << 8;
#endif
size_t cudnnGetVersion(void) { return 90000 + 100 * MINOR; }
size_t cudnnGetCudartVersion(void) { return 1000 * CUDA; }
int cudnnCreate(void *handle) {
    const char *engines[] = {"libcudnn_engines_precompiled.so.9", "libcudnn_heuristic.so.9", "libcudnn_ops.so.9"};
    for (int at = 0; at < 3; at++)
        if (((size_t (*)(void))find(0, engines[at], "cudnnGetCudartVersion"))() != 1000 * CUDA) abort();
    char cublas[32];
    sprintf(cublas, "libcublasLt%s.%d", ".so", CUDA);
    find(0, cublas, "cublasLtGetVersion");
    return ((int (*)(void *))find(0, "libcuda.so.1", "cudnnCreate"))(handle);
}
#ifndef UNMARKED
const char cublas_name[] = "libcublasLt.so." TEXT(CUDA);
#endif
#endif
