// Every kind of memory, copy and fill.
#include <fcntl.h>
#include <setjmp.h>
#include <signal.h>
#include <sys/mman.h>

#include <numeric>

#include "cases.h"

static cudaMemoryType type_of(const void *pointer) {
    cudaPointerAttributes attributes;
    OK(cudaPointerGetAttributes(&attributes, pointer));
    return attributes.type;
}

CASE(allocation_and_its_errors) {
    size_t before, after, total;
    char *block, *none = (char *)1;
    OK(cudaMemGetInfo(&before, &total));
    OK(cudaMalloc(&block, 64 << 20));
    OK(cudaMemGetInfo(&after, &total));
    EXPECT(before - after >= 64 << 20 && uintptr_t(block) % 256 == 0);
    OK(cudaMalloc(&none, 0));
    EXPECT(none == nullptr);
    GIVES(cudaErrorMemoryAllocation, cudaMalloc(&none, total + 1));
    GIVES(cudaErrorMemoryAllocation, cudaPeekAtLastError());
    GIVES(cudaErrorMemoryAllocation, cudaGetLastError());
    OK(cudaGetLastError());
    GIVES(cudaErrorInvalidValue, cudaMalloc((void **)nullptr, 8));
    GIVES(cudaErrorInvalidValue, cudaFree(block + 256));
    GIVES(cudaErrorInvalidValue, cudaFree(&total));
    GIVES(cudaErrorInvalidValue, cudaFreeHost(block));
    GIVES(cudaErrorInvalidValue, cudaFree(pinned(0)));
    OK(cudaFree(block));
    GIVES(cudaErrorInvalidValue, cudaFree(block));
    OK(cudaFree(nullptr));
    OK(cudaFreeHost(nullptr));
    // Freed memory can be had again, however often.
    for (int i = 0; i < 40; i++) OK(cudaMalloc(&block, total / 3)), OK(cudaFree(block));
}

CASE(pointers_know_their_kind) {
    int *managed, local;
    OK(cudaMallocManaged(&managed, BYTES));
    EQUAL(type_of(on_device(0) + 5), cudaMemoryTypeDevice);
    EQUAL(type_of(pinned(0) + 5), cudaMemoryTypeHost);
    EQUAL(type_of(managed + 5), cudaMemoryTypeManaged);
    EQUAL(type_of(&local), cudaMemoryTypeUnregistered);
}

CASE(copies_and_their_errors) {
    std::vector<int> from(N), back(N);
    std::iota(from.begin(), from.end(), 0);
    int *a = on_device(0), *b = on_device(-1), *staged = pinned(0);
    OK(cudaMemcpy(a, from.data(), BYTES, TO_DEVICE));
    OK(cudaMemcpy(b + 1, a + 2, BYTES - 8, cudaMemcpyDeviceToDevice));
    OK(cudaMemset(b + 10, 0x101, 6));
    OK(cudaMemcpy(staged, b, BYTES, cudaMemcpyDefault));
    OK(cudaMemcpy(back.data(), staged, BYTES, cudaMemcpyHostToHost));
    EXPECT(back[0] == -1 && back[1] == 2 && back[N - 2] == N - 1 && back[N - 1] == -1);
    EXPECT(back[10] == 0x01010101 && back[11] == 0x0101);
    OK(cudaMemcpy(nullptr, nullptr, 0, TO_DEVICE));
    GIVES(cudaErrorInvalidValue, cudaMemcpy(a + 1, from.data(), BYTES, TO_DEVICE));
    GIVES(cudaErrorInvalidValue, cudaMemcpy(a, nullptr, 4, TO_DEVICE));
    GIVES(cudaErrorInvalidValue, cudaMemset(a, 0, BYTES + 1));
    GIVES(cudaErrorInvalidValue, cudaMemset(nullptr, 0, 4));
    GIVES(cudaErrorInvalidMemcpyDirection, cudaMemcpy(a, b, 4, cudaMemcpyKind(9)));
}

CASE(a_pageable_source_is_free_when_the_call_returns) {
    cudaStream_t stream = new_stream();
    int *a = on_device(0);
    std::vector<int> from(N, 7);
    Gate gate(stream);
    OK(cudaMemcpyAsync(a, from.data(), BYTES, TO_DEVICE, stream));
    from.assign(N, 8);
    gate.open();
    OK(cudaStreamSynchronize(stream));
    EQUAL(value_of(a), 7);
}

CASE(pitched_memory) {
    unsigned char from[5][4][10], back[5][4][10] = {}, *plane;
    std::iota(&from[0][0][0], &from[0][0][0] + 200, 0);
    size_t pitch;
    OK(cudaMallocPitch(&plane, &pitch, 10, 4));
    EXPECT(pitch >= 10 && pitch % 32 == 0);
    OK(cudaMemcpy2D(plane, pitch, from[1], 10, 10, 4, TO_DEVICE));
    OK(cudaMemset2DAsync(plane + pitch + 2, pitch, 255, 3, 2));
    OK(cudaMemcpy2D(back[0], 10, plane, pitch, 10, 4, TO_HOST));
    for (int y = 0; y < 4; y++)
        for (int x = 0; x < 10; x++) EQUAL(back[0][y][x], y >= 1 && y < 3 && x >= 2 && x < 5 ? 255 : from[1][y][x]);
    GIVES(cudaErrorInvalidPitchValue, cudaMemcpy2D(plane, pitch, from, 9, 10, 4, TO_DEVICE));

    cudaPitchedPtr volume;
    cudaExtent whole = make_cudaExtent(10, 4, 5);
    OK(cudaMalloc3D(&volume, whole));
    OK(cudaMemset3D(volume, 250, whole));
    cudaMemcpy3DParms in = {}, out = {};
    in.srcPtr = make_cudaPitchedPtr(from, 10, 10, 4), in.srcPos = make_cudaPos(1, 0, 2);
    in.dstPtr = volume, in.dstPos = make_cudaPos(3, 1, 1), in.extent = make_cudaExtent(6, 2, 3), in.kind = TO_DEVICE;
    OK(cudaMemcpy3DAsync(&in));
    out.srcPtr = volume, out.dstPtr = make_cudaPitchedPtr(back, 10, 10, 4), out.extent = whole, out.kind = TO_HOST;
    OK(cudaMemcpy3D(&out));
    for (int i = 0; i < 200; i++) {
        int x = i % 10, y = i / 10 % 4, z = i / 40;
        bool is_inside = x >= 3 && x < 9 && y >= 1 && y < 3 && z >= 1 && z < 4;
        EQUAL(back[z][y][x], is_inside ? from[z + 1][y - 1][x - 2] : 250);
    }
    in.dstPos.y = 3;
    GIVES(cudaErrorInvalidValue, cudaMemcpy3D(&in));
}

#if CUDART_VERSION >= 13000
CASE(a_batch_of_copies) {
    cudaStream_t stream = new_stream();
    void *to[] = {on_device(0), on_device(0)};
    const void *from[] = {on_device(1), pinned(2)};
    size_t sizes[] = {BYTES, BYTES}, start = 0;
    cudaMemcpyAttributes attributes = {cudaMemcpySrcAccessOrderStream};
    OK(cudaMemcpyBatchAsync(to, from, sizes, 2, &attributes, &start, 1, stream));
    OK(cudaStreamSynchronize(stream));
    EXPECT(value_of((int *)to[0]) == 1 && value_of((int *)to[1]) == 2);
}
#endif

__device__ int table[4] = {1, 2, 3, 4};
__constant__ int factor;
__managed__ int total = 100;
__managed__ int parts[4];
__global__ void weigh() { atomicAdd(&total, parts[threadIdx.x] = table[threadIdx.x] *= factor); }

CASE(symbols) {
    int ten = 10, back[4], *address;
    size_t bytes;
    OK(cudaMemcpyToSymbol(factor, &ten, 4));
    OK(cudaMemcpyToSymbolAsync(table, &ten, 4, 4));
    EQUAL(total++, 100);
    weigh<<<1, 4>>>();
    OK(cudaMemcpyFromSymbol(back, table, 16));
    OK(cudaDeviceSynchronize());
    EXPECT(back[0] == 10 && back[1] == 100 && back[3] == 40 && total == 281 && parts[2] == 30);
    OK(cudaGetSymbolSize(&bytes, table));
    EQUAL(bytes, 16);
    OK(cudaGetSymbolAddress((void **)&address, table));
    fill<<<1, 4>>>(address, 6);
    OK(cudaMemcpyFromSymbol(back, table, 4, 12));
    EQUAL(back[0], 6);
    OK(cudaMemcpyFromSymbol(back, total, 4));
    EQUAL(back[0], 281);
    GIVES(cudaErrorInvalidValue, cudaMemcpyToSymbol(table, back, 16, 4));
    GIVES(cudaErrorInvalidSymbol, cudaMemcpyToSymbol(ten, back, 4));
    GIVES(cudaErrorInvalidMemcpyDirection, cudaMemcpyToSymbol(table, back, 4, 0, TO_HOST));
}

CASE(a_reset_starts_afresh) {
    int zero = 0, first;
    on_device(1);
    OK(cudaMemcpyToSymbol(table, &zero, 4));
    OK(cudaDeviceReset());
    OK(cudaMemcpyFromSymbol(&first, table, 4));
    EQUAL(first, 1);
    EQUAL(value_of(on_device(3)), 3);
}

struct Link {
    Link *next;
    int *values;
};
__global__ void walk(Link *link) {
    for (; link; link = link->next) link->values[threadIdx.x] += 1;
}

CASE(pointers_alias_and_sit_in_tables) {
    int *device = on_device(0), *host = pinned(0), first[2];
    Link *links;
    OK(cudaMallocManaged(&links, 3 * sizeof(Link)));
    links[0] = {links + 1, device + 1}, links[1] = {links + 2, host}, links[2] = {nullptr, device + 1};
    walk<<<1, 32>>>(links);
    OK(cudaMemcpy(first, device, 8, TO_HOST));
    EXPECT(first[0] == 0 && first[1] == 2 && host[31] == 1 && host[32] == 0);
}

CASE(registered_and_mapped_memory) {
    std::vector<int> own(N + 3, 5);
    int *start = own.data() + 3, *mapped;
    unsigned flags;
    OK(cudaHostRegister(start, BYTES, cudaHostRegisterMapped));
    GIVES(cudaErrorHostMemoryAlreadyRegistered, cudaHostRegister(start + 1, 8, 0));
    OK(cudaHostGetDevicePointer(&mapped, start, 0));
    add<<<ALL>>>(mapped, mapped, 1);
    add<<<ALL>>>(mapped, mapped, 1);
    own[0] = 9;
    OK(cudaHostUnregister((cudaDeviceSynchronize(), start)));
    EXPECT(own[2] == 5 && own[3] == 7 && own[N + 2] == 7);
    GIVES(cudaErrorHostMemoryNotRegistered, cudaHostUnregister(start));
    GIVES(cudaErrorInvalidValue, cudaHostGetDevicePointer(&mapped, start, 0));
    OK(cudaHostAlloc(&mapped, 8, cudaHostAllocPortable | cudaHostAllocWriteCombined));
    OK(cudaHostGetFlags(&flags, mapped));
    EQUAL(flags & 5, 5);
}

CASE(hints_about_managed_memory) {
    char *block;
    int answer;
    const size_t half = 2 << 20;
    OK(cudaMallocManaged(&block, 2 * half));
#if CUDART_VERSION >= 13000
    cudaMemLocation device = {cudaMemLocationTypeDevice, 0};
#else
    int device = 0;
#endif
    OK(cudaMemAdvise(block, half, cudaMemAdviseSetReadMostly, device));
    OK(cudaMemPrefetchAsync(block + half, half, device, 0));
    OK(cudaStreamAttachMemAsync(new_stream(), block));
    OK(cudaDeviceSynchronize());
    auto ask = [&](cudaMemRangeAttribute what, size_t start, size_t bytes) {
        return OK(cudaMemRangeGetAttribute(&answer, 4, what, block + start, bytes)), answer;
    };
    EQUAL(ask(cudaMemRangeAttributeReadMostly, 0, half), 1);
    EQUAL(ask(cudaMemRangeAttributeReadMostly, 0, 2 * half), 0);
    EQUAL(ask(cudaMemRangeAttributeLastPrefetchLocation, half, half), 0);
    EQUAL(ask(cudaMemRangeAttributeLastPrefetchLocation, 0, 2 * half), cudaInvalidDeviceId);
    GIVES(cudaErrorInvalidValue, cudaMemAdvise(on_device(0), 4, cudaMemAdviseSetReadMostly, device));
}

CASE(stream_ordered_memory) {
    cudaStream_t one = new_stream(), other = new_stream();
    cudaMemPoolProps properties = {cudaMemAllocationTypePinned, cudaMemHandleTypeNone, {cudaMemLocationTypeDevice, 0}};
    cudaMemPool_t pool, current;
    uint64_t used, threshold = 1 << 30;
    int *a, *b, *result = pinned(0);
    OK(cudaMemPoolCreate(&pool, &properties));
    OK(cudaMemPoolSetAttribute(pool, cudaMemPoolAttrReleaseThreshold, &threshold));
    OK(cudaMallocAsync(&a, BYTES, one));
    OK(cudaMallocFromPoolAsync(&b, BYTES, pool, other));
    fill<<<ALL, one>>>(a, 4);
    order(one, other);
    add<<<ALL, other>>>(b, a, 1);
    OK(cudaFreeAsync(a, other));
    OK(cudaMemcpyAsync(result, b, BYTES, TO_HOST, other));
    OK(cudaStreamSynchronize(other));
    EQUAL(result[N - 1], 5);
    OK(cudaMemPoolGetAttribute(pool, cudaMemPoolAttrUsedMemCurrent, &used));
    EQUAL(used, BYTES);
    OK(cudaFree(b));
    OK(cudaMemPoolGetAttribute(pool, cudaMemPoolAttrReleaseThreshold, &used));
    EQUAL(used, threshold);
    OK(cudaDeviceSetMemPool(0, pool));
    OK(cudaMemPoolDestroy(pool));
    OK(cudaDeviceGetMemPool(&current, 0));
    OK(cudaDeviceGetDefaultMemPool(&pool, 0));
    EXPECT(current == pool);
    GIVES(cudaErrorInvalidValue, cudaMemPoolDestroy(pool));
}

CASE(system_calls_use_pinned_memory_that_is_not_in_use) {
    cudaStream_t stream = new_stream();
    int *host = pinned(3), *device = on_device(0), zeros = open("/dev/zero", O_RDONLY);
    OK(cudaMemcpyAsync(device, host, BYTES / 2 + 4, TO_DEVICE, stream));
    EQUAL(read(zeros, host + N / 2 + 1, BYTES / 2 - 4), BYTES / 2 - 4);
    EQUAL(write(fileno(tmpfile()), host, BYTES), BYTES);
    while (cudaStreamQuery(stream) == cudaErrorNotReady) continue;
    EQUAL(read(zeros, host, BYTES), BYTES);
}

static sigjmp_buf resume;

CASE(the_program_keeps_its_own_faults) {
    volatile int *page = (int *)mmap(nullptr, 4096, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    static volatile int caught;
    signal(SIGSEGV, [](int) { caught = caught + 1, siglongjmp(resume, 1); });
    on_device(0);
    for (int i = 0; i < 3; i++)
        if (!sigsetjmp(resume, 1)) *page = 1;
    EQUAL(caught, 3);
}

CASE(peers) {
    int count, can = 0;
    OK(cudaGetDeviceCount(&count));
    GIVES(cudaErrorInvalidDevice, cudaSetDevice(count));
    if (count > 1) OK(cudaDeviceCanAccessPeer(&can, 1, 0));
    if (!can) return;
    int *first = on_device(1), seven = 7, back;
    OK(cudaMemcpyToSymbol(table, &seven, 4));
    cudaStream_t of_first = new_stream();
    cudaEvent_t done = new_event();
    add<<<ALL, of_first>>>(first, first, 1);
    OK(cudaSetDevice(1));
    int *second = on_device(0);
    OK(cudaMemcpyPeer(second, 1, first, 0, BYTES));
    EQUAL(value_of(second), 2);
    OK(cudaMemcpyFromSymbol(&back, table, 4));
    EQUAL(back, 1);
    GIVES(cudaErrorInvalidResourceHandle, cudaEventRecord(done, 0));
    GIVES(cudaErrorPeerAccessNotEnabled, cudaDeviceDisablePeerAccess(0));
    OK(cudaDeviceEnablePeerAccess(0, 0));
    GIVES(cudaErrorPeerAccessAlreadyEnabled, cudaDeviceEnablePeerAccess(0, 0));
    OK(cudaMemsetAsync(first, 0, BYTES, of_first));
    OK(cudaEventRecord(done, of_first));
    OK(cudaStreamWaitEvent(0, done));
    add<<<ALL>>>(second, first, 9);
    EQUAL(value_of(second), 9);
    OK(cudaDeviceDisablePeerAccess(0));
}
