// The driver API: contexts, code, memory, streams and graphs.
// Also build with: --default-stream per-thread
#include <dlfcn.h>
#include <nvrtc.h>

#include "driver.h"

CASE(nothing_works_before_the_start_or_without_a_context) {
    int number = 0;
    const char *text;
    CUdeviceptr array;
    CUstream made;
    OK(cuDriverGetVersion(&number));
    EXPECT(number >= 12000);
    OK(cuGetErrorName(CUDA_ERROR_INVALID_CONTEXT, &text));
    EXPECT(!strcmp(text, "CUDA_ERROR_INVALID_CONTEXT"));
    GIVES(CUDA_ERROR_INVALID_VALUE, cuGetErrorString(CUresult(99), &text));
    EXPECT(!text);
    GIVES(CUDA_ERROR_NOT_INITIALIZED, cuDeviceGetCount(&number));
    OK(cuInit(0));
    OK(cuDeviceGetCount(&number));
    GIVES(CUDA_ERROR_INVALID_DEVICE, cuDeviceGet(&number, number));
    EXPECT(!current());
    GIVES(CUDA_ERROR_INVALID_CONTEXT, cuMemAlloc(&array, 4));
    GIVES(CUDA_ERROR_INVALID_CONTEXT, cuStreamCreate(&made, 0));
    GIVES(CUDA_ERROR_INVALID_CONTEXT, cuStreamSynchronize(nullptr));
    GIVES(CUDA_ERROR_INVALID_CONTEXT, cuCtxSynchronize());
    GIVES(CUDA_ERROR_INVALID_CONTEXT, cuCtxPopCurrent(nullptr));
    // A stream knows its own context.
    start();
    made = stream();
    CUevent reached = event();
    OK(cuCtxSetCurrent(nullptr));
    OK(cuEventRecord(reached, made));
    OK(cuStreamSynchronize(made));
}

CASE(functions_are_found_by_version) {
    void *library = dlopen("libcuda.so.1", RTLD_NOW), *found;
    CUdriverProcAddressQueryResult status;
    auto is = [&](const char *name, int version, int flags, const char *symbol) {
        OK(cuGetProcAddress(name, &found, version, flags, &status));
        return found && found == dlsym(library, symbol) && status == CU_GET_PROC_ADDRESS_SUCCESS;
    };
    EXPECT(is("cuMemAlloc", 12000, CU_GET_PROC_ADDRESS_LEGACY_STREAM, "cuMemAlloc_v2"));
    EXPECT(is("cuCtxCreate", 11030, CU_GET_PROC_ADDRESS_LEGACY_STREAM, "cuCtxCreate_v2"));
    EXPECT(is("cuCtxCreate", 11040, CU_GET_PROC_ADDRESS_LEGACY_STREAM, "cuCtxCreate_v3"));
    EXPECT(is("cuMemcpyHtoD", 12000, CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM, "cuMemcpyHtoD_v2_ptds"));
    EXPECT(is("cuLaunchKernel", 12000, CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM, "cuLaunchKernel_ptsz"));
    EXPECT(is("cuInit", 12000, CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM, "cuInit"));
    OK(cuGetProcAddress("cuLibraryUnload", &found, 11080, 0, &status));
    EXPECT(!found && status == CU_GET_PROC_ADDRESS_VERSION_NOT_SUFFICIENT);
    OK(cuGetProcAddress("cuNothing", &found, 12000, 0, &status));
    EXPECT(!found && status == CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND);
    GIVES(CUDA_ERROR_INVALID_VALUE, cuGetProcAddress("cuInit", &found, 99000, 0, &status));
    int version;
    OK(cuDriverGetVersion(&version));
    EQUAL(bool(dlsym(library, "cuGreenCtxCreate")), version >= 12040);
}

CASE(the_last_release_resets_a_primary_context) {
    CUcontext context = start(), again;
    unsigned flags;
    int is_active;
    CUdeviceptr array = filled(1), other;
    OK(cuDevicePrimaryCtxRetain(&again, 0));
    EXPECT(again == context);
    OK(cuDevicePrimaryCtxRelease(0));
    EQUAL(value_at(array), 1);
    GIVES(CUDA_ERROR_INVALID_CONTEXT, cuCtxDestroy(context));
    OK(cuDevicePrimaryCtxRelease(0));
    OK(cuDevicePrimaryCtxGetState(0, &flags, &is_active));
    EXPECT(!is_active && current() == context);
    GIVES(CUDA_ERROR_CONTEXT_IS_DESTROYED, cuMemAlloc(&other, 4));
    GIVES(CUDA_ERROR_INVALID_CONTEXT, cuDevicePrimaryCtxRelease(0));
    EXPECT(start() == context);
    GIVES(CUDA_ERROR_INVALID_VALUE, cuPointerGetAttribute(&again, CU_POINTER_ATTRIBUTE_CONTEXT, array));
}

CASE(own_contexts_form_a_stack_and_own_their_things) {
    CUcontext primary = start(), top;
    CUfunction outer = load();
    CUdeviceptr kept = filled(1);
    CUevent outside = event();
    CUcontext own = new_context();
    unsigned flags;
    OK(cuCtxGetFlags(&flags));
    EXPECT(current() == own && (flags & CU_CTX_SCHED_MASK) == CU_CTX_SCHED_YIELD);
    CUdeviceptr array = filled(2);
    CUstream inside = stream();
    OK(cuPointerGetAttribute(&top, CU_POINTER_ATTRIBUTE_CONTEXT, array));
    EXPECT(top == own);
    GIVES(CUDA_ERROR_INVALID_HANDLE, cuEventRecord(outside, inside));
    GIVES(CUDA_ERROR_INVALID_HANDLE, launch(outer, inside, array, array, 1));
    OK(launch(load(), inside, array, array, 1));
    OK(cuCtxSynchronize());
    EQUAL(value_at(array), 3);

    // Neither a wait for the other context nor its default stream has to do with this one's work.
    Latch latch(stream(CU_STREAM_DEFAULT));
    OK(cuCtxPushCurrent(primary));
    OK(cuStreamSynchronize(CU_STREAM_LEGACY));
    OK(cuCtxSynchronize());
    latch.open();
    OK(cuCtxPopCurrent(&top));
    EXPECT(top == primary && current() == own);
    OK(cuCtxDestroy(own));
    EXPECT(current() == primary);
    GIVES(CUDA_ERROR_INVALID_VALUE, cuPointerGetAttribute(&top, CU_POINTER_ATTRIBUTE_CONTEXT, array));
    EQUAL(value_at(kept), 1);
}

CASE(the_runtime_shares_the_primary_context) {
    int *array = on_device(1);
    CUcontext context = current();
    EXPECT(context && context == start());
    OK(cuDevicePrimaryCtxRelease(0));
    cudaStream_t on = new_stream();
    OK(launch(load(), on, CUdeviceptr(array), CUdeviceptr(array), 2));
    add<<<ALL, on>>>(array, array, 3);
    cudaFunction_t function;
    OK(cudaGetFuncBySymbol(&function, (void *)add));
    int value = 4;
    void *arguments[] = {&array, &array, &value};
    OK(cuLaunchKernel(function, N / 256, 1, 1, 256, 1, 1, 0, on, arguments, nullptr));
    OK(cuStreamSynchronize(on));
    EQUAL(value_of(array), 10);
    OK(cuMemFree(CUdeviceptr(array)));
}

#if CUDA_VERSION >= 12050
CASE(a_green_context_has_its_own_streams_and_shares_the_rest) {
    CUcontext primary = start(), context, found;
    CUdevResource all, part, rest;
    CUdevResourceDesc description;
    CUgreenCtx green, of_stream;
    unsigned count = 1;
    OK(cuDeviceGetDevResource(0, &all, CU_DEV_RESOURCE_TYPE_SM));
    OK(cuDevSmResourceSplitByCount(&part, &count, &all, &rest, 0, 4));
    EXPECT(count == 1 && part.sm.smCount >= 4 && part.sm.smCount + rest.sm.smCount == all.sm.smCount);
    OK(cuDevResourceGenerateDesc(&description, &part, 1));
    GIVES(CUDA_ERROR_INVALID_VALUE, cuGreenCtxCreate(&green, description, 0, 0));
    OK(cuGreenCtxCreate(&green, description, 0, CU_GREEN_CTX_DEFAULT_STREAM));
    OK(cuCtxFromGreenCtx(&context, green));
    OK(cuGreenCtxGetDevResource(green, &rest, CU_DEV_RESOURCE_TYPE_SM));
    EQUAL(rest.sm.smCount, part.sm.smCount);
    CUstream on, other = stream();
    OK(cuGreenCtxStreamCreate(&on, green, CU_STREAM_NON_BLOCKING, 0));
    OK(cuStreamGetGreenCtx(on, &of_stream));
    OK(cuStreamGetCtx(on, &found));
    EXPECT(of_stream == green && found == context && context != primary);

    CUfunction sum = load();
    CUdeviceptr array = filled(1);
    CUevent reached = event();
    OK(launch(sum, other, array, array, 1));
    OK(cuCtxRecordEvent(primary, reached));
    OK(cuGreenCtxWaitEvent(green, reached));
    OK(launch(sum, on, array, array, 1));
    OK(cuCtxSynchronize());
    EQUAL(value_at(array), 3);

    // A wait for the primary context leaves a capture in the green one alone.
    CUgraph graph;
    OK(cuStreamBeginCapture(on, CU_STREAM_CAPTURE_MODE_RELAXED));
    OK(launch(sum, on, array, array, 1));
    OK(cuCtxSynchronize());
    OK(cuStreamEndCapture(on, &graph));
    OK(cuStreamBeginCapture(other, CU_STREAM_CAPTURE_MODE_RELAXED));
    GIVES(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, cuCtxSynchronize());
    GIVES(CUDA_ERROR_STREAM_CAPTURE_INVALIDATED, cuStreamEndCapture(other, &graph));
    OK(cuStreamDestroy(on));
    OK(cuGreenCtxDestroy(green));
    EQUAL(value_at(array), 3);
}
#endif

static int offset_in(CUdeviceptr variable) {
    int value = 0;
    OK(cuCtxSynchronize());
    OK(cuMemcpyDtoH(&value, variable, 4));
    return value;
}

CASE(each_module_has_its_own_variables) {
    start();
    CUfunction bump = load("bump"), missing;
    CUmodule one, other;
    CUdeviceptr variable;
    size_t bytes;
    OK(cuFuncGetModule(&one, bump));
    OK(cuModuleLoadData(&other, PTX));
    OK(cuLaunchKernel(bump, 1, 1, 1, 1, 1, 1, 0, nullptr, nullptr, nullptr));
    OK(cuModuleGetGlobal(&variable, &bytes, one, "offset"));
    EXPECT(bytes == 4 && offset_in(variable) == 101);
    OK(cuModuleGetGlobal(&variable, nullptr, other, "offset"));
    EQUAL(offset_in(variable), 100);
    GIVES(CUDA_ERROR_NOT_FOUND, cuModuleGetGlobal(&variable, nullptr, other, "absent"));
    GIVES(CUDA_ERROR_NOT_FOUND, cuModuleGetFunction(&missing, other, "absent"));
    OK(cuModuleUnload(other));
}

CASE(bad_code_is_refused_with_a_log) {
    start();
    CUmodule module;
    char log[400] = "";
    CUjit_option options[] = {CU_JIT_ERROR_LOG_BUFFER, CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES};
    void *values[] = {log, (void *)sizeof log};
    std::string text = PTX;
    GIVES(CUDA_ERROR_INVALID_PTX, cuModuleLoadDataEx(&module, (text + "nonsense {").c_str(), 2, options, values));
    EXPECT(strlen(log) > 0);
    text.replace(text.find("7.0"), 3, "8.7").replace(text.find("sm_75"), 5, "sm_120");
    GIVES(CUDA_ERROR_INVALID_PTX, cuModuleLoadData(&module, text.c_str()));
    GIVES(CUDA_ERROR_INVALID_IMAGE, cuModuleLoadData(&module, "This is no code of any kind."));
    GIVES(CUDA_ERROR_FILE_NOT_FOUND, cuModuleLoad(&module, "/absent.ptx"));
}

CASE(a_librarys_kernel_runs_in_any_context) {
    OK(cuInit(0));
    CUlibrary library;
    CUkernel kernel;
    CUfunction function, same;
    CUmodule module;
    OK(cuLibraryLoadData(&library, PTX, nullptr, nullptr, 0, nullptr, nullptr, 0));
    OK(cuLibraryGetKernel(&kernel, library, "sum"));
    start();
    for (int round = 0; round < 2; round++, new_context()) {
        CUdeviceptr array = filled(1), variable;
        OK(cuKernelGetFunction(&function, kernel));
        OK(cuLibraryGetModule(&module, library));
        OK(cuModuleGetFunction(&same, module, "sum"));
        EXPECT(same == function);
        OK(launch(CUfunction(kernel), nullptr, array, array, 1));
        OK(launch(function, nullptr, array, array, 1));
        EQUAL(value_at(array), 3);
        OK(cuLibraryGetGlobal(&variable, nullptr, library, "offset"));
        EQUAL(offset_in(variable), 100);
    }
    GIVES(CUDA_ERROR_NOT_PERMITTED, cuModuleUnload(module));
    OK(cuLibraryUnload(library));
}

static std::string cubin(const char *source, const char *option) {
    int major, minor;
    OK(cuDeviceGetAttribute(&major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, 0));
    OK(cuDeviceGetAttribute(&minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, 0));
    std::string architecture = "-arch=sm_" + std::to_string(10 * major + minor);
    const char *options[] = {architecture.c_str(), option};
    nvrtcProgram program;
    size_t bytes = 0;
    OK(nvrtcCreateProgram(&program, source, "source.cu", 0, nullptr, nullptr));
    OK(nvrtcCompileProgram(program, 2, options));
    OK(nvrtcGetCUBINSize(program, &bytes));
    std::string image(bytes, 0);
    OK(nvrtcGetCUBIN(program, image.data()));
    OK(nvrtcDestroyProgram(&program));
    return image;
}

CASE(cubins_from_nvrtc_load_and_link) {
    start();
    std::string kernel = R"(extern "C" __global__ void sum(int *to, int value, int *from) {
        int i = blockIdx.x * blockDim.x + threadIdx.x;
        to[i] = twice(from[i]) + value;
    })", helper = "__device__ int twice(int x) { return 2 * x; }";
    CUdeviceptr array = filled(1);
    OK(launch(load("sum", cubin((helper + kernel).c_str(), "-rdc=false").data()), nullptr, array, array, 1));
    EQUAL(value_at(array), 3);
    CUlinkState link;
    void *linked;
    OK(cuLinkCreate(0, nullptr, nullptr, &link));
    for (std::string source : {"extern __device__ int twice(int);" + kernel, helper}) {
        std::string image = cubin(source.c_str(), "-rdc=true");
        OK(cuLinkAddData(link, CU_JIT_INPUT_CUBIN, image.data(), image.size(), "part", 0, nullptr, nullptr));
    }
    OK(cuLinkComplete(link, &linked, nullptr));
    OK(launch(load("sum", (char *)linked), nullptr, array, array, 1));
    OK(cuLinkDestroy(link));
    EQUAL(value_at(array), 7);
}

CASE(launches_take_a_buffer_and_attributes) {
    start();
    CUfunction sum = load();
    CUdeviceptr array = filled(1);
    struct { CUdeviceptr to; int value; CUdeviceptr from; } buffer = {array, 2, array};
    size_t bytes = sizeof buffer;
    void *extra[] = {CU_LAUNCH_PARAM_BUFFER_POINTER, &buffer, CU_LAUNCH_PARAM_BUFFER_SIZE, &bytes, CU_LAUNCH_PARAM_END};
    void *each[] = {&buffer.to, &buffer.value, &buffer.from};
    OK(cuLaunchKernel(sum, N / 256, 1, 1, 256, 1, 1, 0, nullptr, nullptr, extra));
    GIVES(CUDA_ERROR_INVALID_VALUE, cuLaunchKernel(sum, 1, 1, 1, 1, 1, 1, 0, nullptr, each, extra));
    GIVES(CUDA_ERROR_INVALID_VALUE, cuLaunchKernel(sum, 1, 1, 1, 1025, 1, 1, 0, nullptr, each, nullptr));
    GIVES(CUDA_ERROR_INVALID_VALUE, cuLaunchKernel(sum, 0, 1, 1, 1, 1, 1, 0, nullptr, each, nullptr));
    CUlaunchAttribute attribute = {CU_LAUNCH_ATTRIBUTE_COOPERATIVE};
    attribute.value.cooperative = 1;
    CUlaunchConfig config = {N / 256, 1, 1, 256, 1, 1, 50000, nullptr, &attribute, 1};
    EXPECT(cuLaunchKernelEx(&config, sum, each, nullptr) != CUDA_SUCCESS);
    OK(cuFuncSetAttribute(sum, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, 50000));
    OK(cuLaunchKernelEx(&config, sum, each, nullptr));
    EQUAL(value_at(array), 5);
    config.gridDimX = 1 << 20;
    GIVES(CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE, cuLaunchKernelEx(&config, sum, each, nullptr));
    int blocks, threads;
    OK(cuOccupancyMaxPotentialBlockSize(&blocks, &threads, sum, nullptr, 0, 256));
    EXPECT(blocks > 0 && threads == 256);
#if CUDA_VERSION >= 12040
    size_t offset;
    OK(cuFuncGetParamInfo(sum, 2, &offset, &bytes));
    EXPECT(offset == 16 && bytes == 8);
    GIVES(CUDA_ERROR_INVALID_VALUE, cuFuncGetParamInfo(sum, 3, &offset, &bytes));
#endif
}

CASE(fills_and_copies_have_shapes) {
    start();
    CUdeviceptr rows;
    size_t pitch;
    GIVES(CUDA_ERROR_INVALID_VALUE, cuMemAlloc(&rows, 0));
    OK(cuMemAllocPitch(&rows, &pitch, 20, 6, 4));
    OK(cuMemsetD8(rows, 1, 6 * pitch));
    OK(cuMemsetD2D16(rows + pitch + 2, pitch, 0x0302, 2, 2));
    GIVES(CUDA_ERROR_INVALID_VALUE, cuMemsetD32(rows + 2, 0, 1));
    GIVES(CUDA_ERROR_INVALID_VALUE, cuMemcpyDtoD(rows, rows + 1, size_t(1) << 33));
    char flat[2][4], deep[2][1][2];
    CUDA_MEMCPY2D plane = {1, 0, CU_MEMORYTYPE_DEVICE, nullptr, rows, nullptr, pitch};
    plane.dstMemoryType = CU_MEMORYTYPE_HOST, plane.dstHost = flat, plane.dstPitch = 4;
    plane.WidthInBytes = 4, plane.Height = 2;
    OK(cuMemcpy2D(&plane));
    EXPECT(!memcmp(flat, "\1\1\1\1\1\2\3\2", 8));
    CUDA_MEMCPY3D volume = {2, 1, 0, 0, CU_MEMORYTYPE_UNIFIED, nullptr, rows, nullptr, nullptr, pitch, 3};
    volume.dstMemoryType = CU_MEMORYTYPE_HOST, volume.dstHost = deep, volume.dstPitch = 2, volume.dstHeight = 1;
    volume.WidthInBytes = 2, volume.Height = 1, volume.Depth = 2;
    OK(cuMemcpy3D(&volume));
    EXPECT(!memcmp(deep, "\2\3\1\1", 4));
}

CASE(pointers_say_what_they_are) {
    start();
    CUdeviceptr plain = filled(0), managed, pooled, base;
    void *on_host;
    CUmemoryPool pool, found;
    OK(cuMemAllocManaged(&managed, BYTES, CU_MEM_ATTACH_GLOBAL));
    OK(cuMemAllocHost(&on_host, BYTES));
    OK(cuMemAllocAsync(&pooled, BYTES, nullptr));
    auto is = [](CUdeviceptr address, unsigned wanted_type, unsigned wanted_managed) {
        unsigned type = 9, is_managed = 0;
        CUpointer_attribute ids[] = {CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_IS_MANAGED};
        void *values[] = {&type, &is_managed};
        OK(cuPointerGetAttributes(2, ids, values, address));
        return type == wanted_type && is_managed == wanted_managed;
    };
    EXPECT(is(plain + 5, CU_MEMORYTYPE_DEVICE, 0) && is(managed, CU_MEMORYTYPE_DEVICE, 1));
    EXPECT(is(CUdeviceptr(on_host), CU_MEMORYTYPE_HOST, 0) && is(CUdeviceptr(&pool), 0, 0));
    size_t bytes;
    OK(cuMemGetAddressRange(&base, &bytes, plain + 5));
    EXPECT(base == plain && bytes == BYTES);
    OK(cuDeviceGetDefaultMemPool(&pool, 0));
    OK(cuPointerGetAttribute(&found, CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE, pooled));
    EXPECT(found == pool);
    GIVES(CUDA_ERROR_INVALID_VALUE, cuPointerGetAttribute(&base, CU_POINTER_ATTRIBUTE_HOST_POINTER, plain));
    OK(cuMemFreeAsync(pooled, nullptr));
}

CASE(virtual_memory_joins_moves_and_aliases) {
    start();
    Pages pages;
    size_t size = pages.size;
    CUdeviceptr range = pages.reserve(4), seam = range + size - BYTES / 2;
    CUmemGenericAllocationHandle first = pages.create(), second = pages.create(), found;
    OK(cuMemMap(range, size, 0, first, 0));
    OK(cuMemMap(range + size, size, 0, second, 0));
    GIVES(CUDA_ERROR_INVALID_VALUE, cuMemMap(range, size, 0, second, 0));
    GIVES(CUDA_ERROR_INVALID_VALUE, cuMemsetD32(seam, 1, N));
    GIVES(CUDA_ERROR_INVALID_VALUE, pages.allow(range, 3));
    OK(pages.allow(range, 2));
    OK(cuMemsetD32(seam, 1, N));
    OK(launch(load(), nullptr, seam, seam, 1));
    EQUAL(value_at(seam), 2);
    GIVES(CUDA_ERROR_INVALID_VALUE, cuMemFree(range));
    GIVES(CUDA_ERROR_INVALID_VALUE, cuMemAddressFree(range, 4 * size));
    OK(cuMemRetainAllocationHandle(&found, (void *)seam));
    EXPECT(found == first);
    OK(cuMemRelease(found));

    // One page moves, and the other gets a second address. A mapping keeps its memory.
    OK(cuMemUnmap(range, size));
    OK(cuMemMap(range + 2 * size, size, 0, first, 0));
    OK(cuMemMap(range + 3 * size, size, 0, second, 0));
    OK(cuMemRelease(first));
    OK(cuMemRelease(second));
    OK(pages.allow(range + 2 * size, 2, 0, CU_MEM_ACCESS_FLAGS_PROT_READ));
    EQUAL(value_at(seam + 2 * size), 2);
    OK(cuMemsetD32(range + size, 7, N));
    EQUAL(value_at(range + 3 * size), 7);
    unsigned long long access;
    OK(cuMemGetAccess(&access, &pages.properties.location, range + 3 * size));
    EQUAL(access, CU_MEM_ACCESS_FLAGS_PROT_READ);
    OK(cuMemUnmap(range + size, 3 * size));
    OK(cuMemAddressFree(range, 4 * size));
}

CASE(a_mapping_is_unmapped_whole) {
    start();
    Pages pages;
    CUdeviceptr range = pages.reserve(2);
    CUmemGenericAllocationHandle memory;
    GIVES(CUDA_ERROR_INVALID_VALUE, cuMemCreate(&memory, pages.size / 2, &pages.properties, 0));
    GIVES(CUDA_ERROR_OUT_OF_MEMORY, cuMemCreate(&memory, size_t(1) << 40, &pages.properties, 0));
    OK(cuMemMap(range, 2 * pages.size, 0, pages.create(2), 0));
    GIVES(CUDA_ERROR_INVALID_VALUE, cuMemUnmap(range, pages.size));
    OK(cuMemUnmap(range, 2 * pages.size));
}

CASE(only_a_peer_copy_crosses_to_a_mapping_without_access) {
    CUcontext here = start();
    int count, are_peers = 0;
    OK(cuDeviceGetCount(&count));
    if (count > 1) OK(cuDeviceCanAccessPeer(&are_peers, 0, 1));
    if (!are_peers) return;
    CUdeviceptr near = filled(0);
    CUcontext there = start(1);
    Pages pages(1);
    CUdeviceptr far = pages.mapped();
    OK(cuMemsetD32(far, 5, N));
    OK(cuCtxSynchronize());
    OK(cuCtxSetCurrent(here));
    CUstream on = stream();
    GIVES(CUDA_ERROR_INVALID_VALUE, cuMemcpyAsync(near, far, BYTES, on));
    OK(cuMemcpyPeerAsync(near, here, far, there, BYTES, on));
    OK(pages.allow(far, 1, 0));
    OK(launch(load(), on, far, near, 1));
    OK(cuStreamSynchronize(on));
    EQUAL(value_at(far), 6);
    OK(cuCtxEnablePeerAccess(there, 0));
    GIVES(CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED, cuCtxEnablePeerAccess(there, 0));
}

CASE(words_in_memory_order_streams_and_the_host) {
    start();
    CUfunction sum = load();
    CUstream first = stream(), second = stream();
    CUdeviceptr array = filled(1), flag = filled(-2), managed;
    OK(cuMemAllocManaged(&managed, 4, CU_MEM_ATTACH_GLOBAL));
    int *result;
    OK(cuMemHostAlloc((void **)&result, BYTES, CU_MEMHOSTALLOC_DEVICEMAP));
    Latch latch(first);
    OK(launch(sum, first, array, array, 1));
    OK(cuStreamWriteValue32(first, flag, 3, 0));
    // The comparison goes round, so that -2 has not reached 1, and 3 has.
    OK(cuStreamWaitValue32(second, flag, 1, CU_STREAM_WAIT_VALUE_GEQ));
    OK(launch(sum, second, CUdeviceptr(result), array, 1));
    OK(cuStreamWriteValue32(second, CUdeviceptr(latch.word), 2, 0));
    GIVES(CUDA_ERROR_NOT_READY, cuStreamQuery(second));
    latch.open();
    while (*latch.word != 2) continue;
    EQUAL(result[N - 1], 3);

    CUstreamBatchMemOpParams batch[3] = {};
    batch[0].writeValue = {CU_STREAM_MEM_OP_WRITE_VALUE_64, flag + 8};
    batch[0].writeValue.value64 = 1ull << 40;
    batch[1].waitValue = {CU_STREAM_MEM_OP_WAIT_VALUE_64, flag + 8};
    batch[1].waitValue.value64 = 3ull << 40, batch[1].waitValue.flags = CU_STREAM_WAIT_VALUE_AND;
    batch[2].waitValue = {CU_STREAM_MEM_OP_WAIT_VALUE_32, flag + 8};
    batch[2].waitValue.flags = CU_STREAM_WAIT_VALUE_NOR;
    OK(cuStreamBatchMemOp(second, 3, batch, 0));
    OK(cuCtxSynchronize());
    GIVES(CUDA_ERROR_INVALID_VALUE, cuStreamWriteValue32(first, flag + 2, 0, 0));
    GIVES(CUDA_ERROR_INVALID_VALUE, cuStreamWriteValue32(first, managed, 0, 0));
}

CASE(graphs_are_built_read_back_and_updated) {
    CUcontext context = start();
    CUstream on = stream();
    CUdeviceptr a = filled(0), b = filled(0);
    int value = 1;
    void *arguments[] = {&a, &value, &a};
    CUDA_KERNEL_NODE_PARAMS kernel = {load(), N / 256, 1, 1, 256, 1, 1, 0, arguments}, read = {};
    CUDA_MEMSET_NODE_PARAMS fill = {a, 0, 10, 4, N, 1};
    CUDA_MEMCPY3D copy = {}, copied;
    copy.srcMemoryType = copy.dstMemoryType = CU_MEMORYTYPE_DEVICE, copy.srcDevice = a, copy.dstDevice = b;
    copy.WidthInBytes = BYTES, copy.Height = copy.Depth = 1;
    CUgraph graph;
    CUgraphNode nodes[3];
    CUgraphExec executable;
    OK(cuGraphCreate(&graph, 0));
    OK(cuGraphAddMemsetNode(&nodes[0], graph, nullptr, 0, &fill, context));
    OK(cuGraphAddKernelNode(&nodes[1], graph, &nodes[0], 1, &kernel));
    OK(cuGraphAddMemcpyNode(&nodes[2], graph, &nodes[1], 1, &copy, context));
    OK(cuGraphKernelNodeGetParams(nodes[1], &read));
    EXPECT(read.func == kernel.func && read.blockDimX == 256 && *(int *)read.kernelParams[1] == 1);
    OK(cuGraphMemcpyNodeGetParams(nodes[2], &copied));
    EXPECT(copied.dstDevice == b && copied.WidthInBytes == BYTES && copied.srcMemoryType == CU_MEMORYTYPE_DEVICE);
    OK(cuGraphInstantiate(&executable, graph, 0));
    auto result = [&] {
        OK(cuGraphLaunch(executable, on));
        OK(cuStreamSynchronize(on));
        return value_at(b);
    };
    EQUAL(result(), 11);
    value = 2;
    OK(cuGraphExecKernelNodeSetParams(executable, nodes[1], &kernel));
    EQUAL(result(), 12);
    fill.value = 20;
    OK(cuGraphMemsetNodeSetParams(nodes[0], &fill));
    CUgraphExecUpdateResultInfo outcome;
    OK(cuGraphExecUpdate(executable, graph, &outcome));
    EQUAL(result(), 21);
    OK(cuGraphDestroyNode(nodes[2]));
    GIVES(CUDA_ERROR_GRAPH_EXEC_UPDATE_FAILURE, cuGraphExecUpdate(executable, graph, &outcome));
    EQUAL(outcome.result, CU_GRAPH_EXEC_UPDATE_ERROR_TOPOLOGY_CHANGED);
}

CASE(a_capture_takes_kernels_memory_and_words) {
    start();
    CUfunction sum = load();
    CUstream on = stream();
    CUdeviceptr array = filled(1), flag = filled(0), scratch;
    CUgraph graph;
    CUgraphExec executable;
    OK(cuStreamBeginCapture(on, CU_STREAM_CAPTURE_MODE_GLOBAL));
    OK(cuMemAllocAsync(&scratch, BYTES, on));
    OK(launch(sum, on, scratch, array, 1));
    OK(cuMemcpyDtoDAsync(array, scratch, BYTES, on));
    OK(cuMemFreeAsync(scratch, on));
    OK(cuStreamWriteValue32(on, flag, 7, 0));
    OK(cuStreamEndCapture(on, &graph));
    OK(cuGraphInstantiate(&executable, graph, 0));
    for (int i = 0; i < 2; i++) OK(cuGraphLaunch(executable, on));
    EQUAL(offset_in(flag), 7);
    EQUAL(value_at(array), 3);
}
