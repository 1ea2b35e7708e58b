/* Stands before NVIDIA's NVRTC, whose path is REAL. The loader finds all other functions there.
 *
 * A program that asks for a cubin gets the PTX after MARK, and that PTX names the lines of its source. */
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

#define MARK "// anabranch emulate\n"
enum { OUT_OF_MEMORY = 1 };

static int (*compile)(void *program, int count, const char *const *options);
static int (*cubin_size)(void *program, size_t *size), (*ptx_size)(void *program, size_t *size);
static int (*ptx)(void *program, char *text), (*version)(int *major, int *minor);

__attribute__((constructor)) static void load(void) {
    void *real = dlopen(REAL, RTLD_LAZY);
    *(void **)&compile = dlsym(real, "nvrtcCompileProgram");
    *(void **)&cubin_size = dlsym(real, "nvrtcGetCUBINSize");
    *(void **)&ptx_size = dlsym(real, "nvrtcGetPTXSize");
    *(void **)&ptx = dlsym(real, "nvrtcGetPTX");
    *(void **)&version = dlsym(real, "nvrtcVersion");
}

static int has(int count, const char *const *options, const char *one, const char *other) {
    for (int i = 0; i < count; i++)
        if (options[i] && (!strcmp(options[i], one) || !strcmp(options[i], other))) return 1;
    return 0;
}

int nvrtcCompileProgram(void *program, int count, const char *const *options) {
    if (count < 0 || (count > 0 && !options)) return compile(program, count, options);
    const char **all = calloc(count + 2, sizeof *all);
    if (!all) return OUT_OF_MEMORY;
    int total = 0, major = 0, minor = 0;
    for (; total < count; total++) all[total] = options[total];
    if (!has(count, options, "-lineinfo", "--generate-line-info") && !has(count, options, "-G", "--device-debug"))
        all[total++] = "-lineinfo";
    /* For its cache, NVRTC would ask the driver for functions that are not documented. */
    version(&major, &minor);
    if (100 * major + minor >= 1209 && !has(count, options, "-no-cache", "--no-cache")) all[total++] = "--no-cache";
    int status = compile(program, total, all);
    free(all);
    return status;
}

/* For a virtual architecture there is no cubin, and the size is 0. */
int nvrtcGetCUBINSize(void *program, size_t *size) {
    int status = cubin_size(program, size);
    if (status || *size == 0) return status;
    status = ptx_size(program, size);
    *size += strlen(MARK);
    return status;
}

int nvrtcGetCUBIN(void *program, char *cubin) {
    size_t size;
    int status = cubin_size(program, cubin ? &size : NULL);
    if (status || size == 0) return status;
    memcpy(cubin, MARK, strlen(MARK));
    return ptx(program, cubin + strlen(MARK));
}
