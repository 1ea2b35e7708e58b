// What the tests of the driver share. They use the runtime only where they test the two together.
#pragma once
#include <cuda.h>

#include <string>

#include "cases.h"

static const char PTX[] = R"(
.version 7.0
.target sm_75
.address_size 64
.global .align 4 .u32 offset = 100;
.visible .entry sum(.param .u64 to, .param .u32 value, .param .u64 from) {
    .reg .b32 %r<6>;
    .reg .b64 %d<4>;
    mov.u32 %r0, %ctaid.x;
    mov.u32 %r1, %ntid.x;
    mov.u32 %r2, %tid.x;
    mad.lo.u32 %r0, %r0, %r1, %r2;
    mul.wide.u32 %d0, %r0, 4;
    ld.param.u64 %d1, [from];
    add.u64 %d1, %d1, %d0;
    ld.global.u32 %r3, [%d1];
    ld.param.u32 %r4, [value];
    add.u32 %r3, %r3, %r4;
    ld.param.u64 %d2, [to];
    add.u64 %d2, %d2, %d0;
    st.global.u32 [%d2], %r3;
    ret;
}
.visible .entry bump() {
    .reg .b32 %r;
    ld.global.u32 %r, [offset];
    add.u32 %r, %r, 1;
    st.global.u32 [offset], %r;
    ret;
}
)";

static inline CUcontext start(int device = 0) {
    CUcontext context = nullptr;
    OK(cuInit(0));
    OK(cuDevicePrimaryCtxRetain(&context, device));
    OK(cuCtxSetCurrent(context));
    return context;
}

static inline CUcontext new_context() {
    CUcontext context = nullptr;
#if CUDA_VERSION >= 13000
    OK(cuCtxCreate(&context, nullptr, CU_CTX_SCHED_YIELD, 0));
#else
    OK(cuCtxCreate(&context, CU_CTX_SCHED_YIELD, 0));
#endif
    return context;
}

static inline CUcontext current() {
    CUcontext context = nullptr;
    OK(cuCtxGetCurrent(&context));
    return context;
}

static inline CUfunction load(const char *name = "sum", const char *image = PTX) {
    CUmodule module = nullptr;
    CUfunction function = nullptr;
    OK(cuModuleLoadData(&module, image));
    OK(cuModuleGetFunction(&function, module, name));
    return function;
}

static inline CUdeviceptr filled(int value) {
    CUdeviceptr array = 0;
    OK(cuMemAlloc(&array, BYTES));
    OK(cuMemsetD32(array, value, N));
    OK(cuStreamSynchronize(nullptr));
    return array;
}

// The value that all N elements have, or -1 if they differ.
static inline int value_at(CUdeviceptr array) {
    std::vector<int> copy(N);
    OK(cuMemcpyDtoH(copy.data(), array, BYTES));
    return copy == std::vector<int>(N, copy[0]) ? copy[0] : -1;
}

static inline CUstream stream(unsigned flags = CU_STREAM_NON_BLOCKING) {
    CUstream made = nullptr;
    OK(cuStreamCreate(&made, flags));
    return made;
}

static inline CUevent event() {
    CUevent made = nullptr;
    OK(cuEventCreate(&made, CU_EVENT_DISABLE_TIMING));
    return made;
}

static inline CUresult launch(CUfunction sum, CUstream on, CUdeviceptr to, CUdeviceptr from, int value) {
    void *arguments[] = {&to, &value, &from};
    return cuLaunchKernel(sum, N / 256, 1, 1, 256, 1, 1, 0, on, arguments, nullptr);
}

// Holds a stream still until it is opened, with no kernel.
struct Latch {
    volatile unsigned *word;
    explicit Latch(CUstream on) {
        OK(cuMemHostAlloc((void **)&word, 4, CU_MEMHOSTALLOC_DEVICEMAP | CU_MEMHOSTALLOC_PORTABLE));
        *word = 0;
        OK(cuStreamWaitValue32(on, (CUdeviceptr)word, 1, CU_STREAM_WAIT_VALUE_EQ));
    }
    void open() { *word = 1; }
};

// Pages of virtual memory on one device.
struct Pages {
    CUmemAllocationProp properties = {CU_MEM_ALLOCATION_TYPE_PINNED};
    size_t size = 0;
    explicit Pages(int device = 0) {
        properties.location = {CU_MEM_LOCATION_TYPE_DEVICE, device};
        OK(cuMemGetAllocationGranularity(&size, &properties, CU_MEM_ALLOC_GRANULARITY_MINIMUM));
    }
    CUdeviceptr reserve(size_t count) {
        CUdeviceptr address = 0;
        OK(cuMemAddressReserve(&address, count * size, 0, 0, 0));
        return address;
    }
    CUmemGenericAllocationHandle create(size_t count = 1) {
        CUmemGenericAllocationHandle memory = 0;
        OK(cuMemCreate(&memory, count * size, &properties, 0));
        return memory;
    }
    CUresult allow(CUdeviceptr address, size_t count, int device = 0, int flags = CU_MEM_ACCESS_FLAGS_PROT_READWRITE) {
        CUmemAccessDesc right = {{CU_MEM_LOCATION_TYPE_DEVICE, device}, CUmemAccess_flags(flags)};
        return cuMemSetAccess(address, count * size, &right, 1);
    }
    CUdeviceptr mapped() {
        CUdeviceptr address = reserve(1);
        OK(cuMemMap(address, size, 0, create(), 0));
        OK(allow(address, 1, properties.location.id));
        return address;
    }
};
