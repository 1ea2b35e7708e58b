// What devices say of themselves, and the ways to launch a kernel.
#include <cooperative_groups.h>

#include <string>

#include "cases.h"

static int attribute(cudaDeviceAttr which) {
    int value = -1;
    OK(cudaDeviceGetAttribute(&value, which, 0));
    return value;
}

CASE(properties_agree_with_attributes) {
    struct {
        cudaDeviceProp p;
        int after = 77;
    } both;
    cudaDeviceProp &p = both.p;
    size_t total, unused;
    OK(cudaGetDeviceProperties(&p, 0));
    OK(cudaMemGetInfo(&unused, &total));
    EXPECT(both.after == 77 && p.name[0] && p.totalGlobalMem == total && p.warpSize == 32 && p.major >= 8);
#define SAME(member, name) EQUAL(p.member, attribute(cudaDevAttr##name))
    SAME(sharedMemPerBlock, MaxSharedMemoryPerBlock), SAME(maxGridSize[2], MaxGridDimZ);
    SAME(totalConstMem, TotalConstantMemory), SAME(minor, ComputeCapabilityMinor);
    SAME(multiProcessorCount, MultiProcessorCount), SAME(canMapHostMemory, CanMapHostMemory);
    SAME(surfaceAlignment, SurfaceAlignment), SAME(pciBusID, PciBusId), SAME(unifiedAddressing, UnifiedAddressing);
    SAME(l2CacheSize, L2CacheSize), SAME(maxThreadsPerMultiProcessor, MaxThreadsPerMultiProcessor);
    SAME(sharedMemPerMultiprocessor, MaxSharedMemoryPerMultiprocessor), SAME(managedMemory, ManagedMemory);
    SAME(concurrentManagedAccess, ConcurrentManagedAccess), SAME(cooperativeLaunch, CooperativeLaunch);
    SAME(sharedMemPerBlockOptin, MaxSharedMemoryPerBlockOptin), SAME(memoryPoolsSupported, MemoryPoolsSupported);
    SAME(reservedSharedMemPerBlock, ReservedSharedMemoryPerBlock);
    int value;
    char bus[20];
    GIVES(cudaErrorInvalidDevice, cudaGetDeviceProperties(&p, 99));
    GIVES(cudaErrorInvalidValue, cudaDeviceGetAttribute(&value, cudaDeviceAttr(9999), 0));
    OK(cudaDeviceGetPCIBusId(bus, sizeof bus, 0));
    OK(cudaDeviceGetByPCIBusId(&value, bus));
    EQUAL(value, 0);
    OK(cudaRuntimeGetVersion(&value));
    EQUAL(value / 1000, CUDART_VERSION / 1000);
}

CASE(errors_have_names) {
#define NAMED(error) EXPECT(cudaGetErrorName(error) == std::string(#error))
    NAMED(cudaSuccess), NAMED(cudaErrorInvalidPitchValue), NAMED(cudaErrorCapturedEvent), NAMED(cudaErrorUnknown);
    EXPECT(cudaGetErrorString(cudaErrorMemoryAllocation) == std::string("out of memory"));
    EXPECT(cudaGetErrorString(cudaErrorMisalignedAddress) == std::string("misaligned address"));
}

__global__ void reverse(int *array, int words) {
    extern __shared__ int shared[];
    shared[words - 1 - threadIdx.x] = array[threadIdx.x];
    __syncthreads();
    array[threadIdx.x] = shared[words - blockDim.x + threadIdx.x] + 1;
}
__global__ __launch_bounds__(64) void small() {}

CASE(launches_that_are_refused) {
    cudaError_t bad_shape = CUDART_VERSION >= 13000 ? cudaErrorInvalidValue : cudaErrorInvalidConfiguration;
    int *a = on_device(0);
    LAUNCH_GIVES(bad_shape, fill<<<0, 1>>>(a, 1));
    LAUNCH_GIVES(bad_shape, fill<<<1, 1025>>>(a, 1));
    LAUNCH_GIVES(bad_shape, fill<<<1, dim3(32, 32, 2)>>>(a, 1));
    LAUNCH_GIVES(bad_shape, fill<<<dim3(1, 65536), 1>>>(a, 1));
    LAUNCH_GIVES(cudaErrorInvalidValue, small<<<1, 65>>>());
    LAUNCH_GIVES(cudaErrorInvalidValue, reverse<<<1, 1024, 65536>>>(a, 16384));
    EQUAL(value_of(a), 0);
    GIVES(cudaErrorInvalidValue, cudaFuncSetAttribute(reverse, cudaFuncAttributeMaxDynamicSharedMemorySize, 1 << 20));
    OK(cudaFuncSetAttribute(reverse, cudaFuncAttributeMaxDynamicSharedMemorySize, 65536));
    for (int i = 0; i < N; i += 1024) LAUNCH_GIVES(cudaSuccess, reverse<<<1, 1024, 65536>>>(a + i, 16384));
    EQUAL(value_of(a), 1);
}

CASE(attributes_and_occupancy) {
    cudaFuncAttributes attributes;
    int blocks, threads;
    OK(cudaFuncGetAttributes(&attributes, small));
    EXPECT(attributes.maxThreadsPerBlock == 64 && attributes.maxDynamicSharedSizeBytes == 48 << 10);
    OK(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, fill, 256, 0));
    EQUAL(blocks, attribute(cudaDevAttrMaxThreadsPerMultiProcessor) / 256);
    OK(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, reverse, 32, 40 << 10));
    EQUAL(blocks, attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor) / (41 << 10));
    OK(cudaOccupancyMaxPotentialBlockSize(&blocks, &threads, small));
    EXPECT(threads == 64 && blocks >= attribute(cudaDevAttrMultiProcessorCount));
}

struct Large {
    char tag;
    double values[300];
};
template <class T> __global__ void pick(char before, T large, short after, int *to) {
    to[blockIdx.x * blockDim.x + threadIdx.x] = before + large.tag + large.values[299] + after;
}

CASE(every_way_to_pass_arguments) {
    int *a = on_device(0), value = 5;
    Large large = {2};
    large.values[299] = 30;
    pick<<<ALL>>>(1, large, 400, a);
    EQUAL(value_of(a), 433);
    void *arguments[] = {&a, &a, &value};
    OK(cudaLaunchKernel(add, N / 256, 256, arguments));
    cudaLaunchAttribute priority = {cudaLaunchAttributePriority};
    cudaLaunchConfig_t configuration = {N / 256, 256, 0, 0, &priority, 1};
    OK(cudaLaunchKernelEx(&configuration, add, a, a, 2));
    EQUAL(value_of(a), 440);
}

__global__ void rotate(int *array) {
    cooperative_groups::grid_group grid = cooperative_groups::this_grid();
    int i = grid.thread_rank(), next = array[(i + 1000) % N];
    grid.sync();
    array[i] = next + 1;
}

CASE(a_cooperative_grid_synchronises) {
    int *a = on_device(1), blocks;
    void *arguments[] = {&a};
    OK(cudaLaunchCooperativeKernel(rotate, N / 256, 256, arguments));
    EQUAL(value_of(a), 2);
    OK(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, rotate, 256, 0));
    blocks *= attribute(cudaDevAttrMultiProcessorCount);
    GIVES(cudaErrorCooperativeLaunchTooLarge, cudaLaunchCooperativeKernel(rotate, blocks + 1, 256, arguments));
}

__global__ void take(int **slot, size_t bytes) {
    if ((*slot = (int *)malloc(bytes))) **slot = 12;
}
__global__ void give_back(int **slot, int *to) {
    *to = *slot ? **slot : -1;
    free(*slot);
}

CASE(kernels_allocate_from_a_heap) {
    int **slot, *result = pinned(0);
    size_t limit;
    OK(cudaMalloc(&slot, 8));
    OK(cudaDeviceSetLimit(cudaLimitMallocHeapSize, 32 << 20));
    OK(cudaDeviceGetLimit(&limit, cudaLimitMallocHeapSize));
    EQUAL(limit, 32 << 20);
    for (int i = 0; i < 2; i++) take<<<1, 1>>>(slot, (i ? 64 : 12) << 20), give_back<<<1, 1>>>(slot, result + i);
    OK(cudaDeviceSynchronize());
    EXPECT(result[0] == 12 && result[1] == -1);
    GIVES(cudaErrorInvalidValue, cudaDeviceSetLimit(cudaLimitMallocHeapSize, 16 << 20));
}

__global__ void greet() { printf("device %d\n", 7); }

CASE(output_appears_when_the_host_waits) {
    FILE *file = tmpfile();
    int real = dup(1);
    char text[64] = {};
    dup2(fileno(file), 1);
    greet<<<1, 1>>>();
    puts("before");
    cudaDeviceSynchronize();
    puts("after");
    fflush(stdout);
    dup2(real, 1);
    EXPECT(pread(fileno(file), text, 63, 0) > 0 && text == std::string("before\ndevice 7\nafter\n"));
}
