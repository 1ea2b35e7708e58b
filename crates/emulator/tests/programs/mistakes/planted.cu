// Programs with one mistake each, which FIXED=1 in the environment mends.
//
// A comment `reports KIND: TEXT` gives the one report that a case must get, and some of its words. Each line that ends
// in `named` must be among its places, and the line that ends in `allocated` must be where its memory came from.
#include <assert.h>
#include <signal.h>

#include "../cases.h"

static const bool fixed = getenv("FIXED");

__global__ void produce(int *to) { to[blockIdx.x * blockDim.x + threadIdx.x] = 1; }

// reports unordered: an event that is recorded in stream 1 after produce, and that stream 2 waits for before add
CASE(a_missing_event) {
    cudaStream_t first = new_stream(), second = new_stream();
    int *a, *b = on_device(0);
    OK(cudaMalloc(&a, BYTES));  // allocated
    OK(cudaMemset(a, 0, BYTES));
    OK(cudaDeviceSynchronize());
    for (int i = 0; i < 3; i++) {
        produce<<<ALL, first>>>(a);  // named
        // That the first kernel has surely ended by the time of the second changes nothing.
        usleep(20000);
        if (fixed) order(first, second);
        add<<<ALL, second>>>(b, a, 1);  // named
        OK(cudaDeviceSynchronize());
    }
}

// reports unordered: bytes 8192 to 8195 of 16384 bytes
CASE(halves_that_share_one_element) {
    cudaStream_t first = new_stream(), second = new_stream();
    int *a = on_device(0);
    OK(cudaMemsetAsync(a, 0, BYTES / 2 + (fixed ? 0 : 4), first));  // named
    produce<<<N / 512, 256, 0, second>>>(a + N / 2);                // named
}

// reports unordered: cudaMemset can return before its work is done
CASE(a_stream_that_ignores_the_default_one) {
    cudaStream_t stream = new_stream(fixed ? cudaStreamDefault : cudaStreamNonBlocking);
    int *a = on_device(0);
    OK(cudaMemset(a, 0, BYTES));   // named
    produce<<<ALL, stream>>>(a);  // named
}

// reports unordered: cudaMemcpy can return before its work is done
CASE(an_upload_that_has_only_been_staged) {
    cudaStream_t stream = new_stream();
    int *a = on_device(0);
    std::vector<int> host(N);
    OK(cudaMemcpy(a, host.data(), BYTES, TO_DEVICE));  // named
    if (fixed) OK(cudaStreamSynchronize(0));
    add<<<ALL, stream>>>(a, a, 1);  // named
}

// reports unordered: bytes 4 to 7 of
CASE(a_conflict_long_ago) {
    cudaStream_t first = new_stream(), second = new_stream();
    int *a = on_device(0);
    OK(cudaMemsetAsync(a + 1, 0, 4, first));  // named
    for (int i = 0; i < 5000; i++) OK(cudaMemsetAsync(a + 2 + i % 1000, 0, 4, first));
    OK(cudaMemsetAsync(a, 0, fixed ? 4 : 8, second));  // named
}

// reports unordered: an edge in the graph from produce to cudaMemcpyAsync
CASE(a_missing_edge) {
    cudaStream_t main = new_stream(), side = new_stream();
    int *a = on_device(0), *b = on_device(0);
    cudaGraph_t graph;
    cudaGraphExec_t executable;
    OK(cudaStreamBeginCapture(main, cudaStreamCaptureModeGlobal));
    order(main, side);
    produce<<<ALL, main>>>(a);  // named
    if (fixed) order(main, side);
    OK(cudaMemcpyAsync(b, a, BYTES, cudaMemcpyDefault, side));  // named
    order(side, main);
    OK(cudaStreamEndCapture(main, &graph));
    OK(cudaGraphInstantiate(&executable, graph));
    OK(cudaGraphLaunch(executable, main));  // named
}

// reports unordered: freed while another operation may still use it
CASE(an_early_free) {
    cudaStream_t owner = new_stream(), user = new_stream();
    int *a;
    OK(cudaMallocAsync(&a, BYTES, owner));  // allocated
    order(owner, user);
    produce<<<ALL, user>>>(a);  // named
    if (fixed) order(user, owner);
    OK(cudaFreeAsync(a, owner));  // named
}

// reports unordered: used before it has been allocated
CASE(an_early_use) {
    cudaStream_t owner = new_stream(), user = new_stream();
    int *a;
    OK(cudaMallocAsync(&a, BYTES, owner));  // named
    if (fixed) order(owner, user);
    produce<<<ALL, user>>>(a);  // named
}

// reports host-access: the host reads memory that cudaMemcpyAsync may still be using
CASE(a_result_read_early) {
    cudaStream_t stream = new_stream();
    int *a = on_device(6), *host;
    OK(cudaMallocHost(&host, BYTES));                      // allocated
    OK(cudaMemcpyAsync(host, a, BYTES, TO_HOST, stream));  // named
    if (fixed) OK(cudaStreamSynchronize(stream));
    EQUAL(host[100], 6);  // named
}

// reports host-access: a wait for stream 1
CASE(a_source_refilled_early) {
    cudaStream_t stream = new_stream();
    int *a = on_device(0);
    std::vector<int> host(N, 1);
    OK(cudaHostRegister(host.data(), BYTES, 0));  // allocated
    for (int i = 0; i < 20; i++) produce<<<ALL, stream>>>(a);
    OK(cudaMemcpyAsync(a, host.data(), BYTES, TO_DEVICE, stream));  // named
    EQUAL(host[N / 2], 1);
    if (fixed) OK(cudaStreamSynchronize(stream));
    memset(host.data(), failures, BYTES);  // named
    OK(cudaHostUnregister(host.data()));
}

// reports host-access: of 128 bytes of managed memory
CASE(managed_memory_read_early_despite_a_handler_of_its_own) {
    int *a;
    OK(cudaMallocManaged(&a, 128));  // allocated
    signal(SIGSEGV, [](int) { _exit(3); });
    produce<<<1, 32>>>(a);  // named
    if (fixed) OK(cudaDeviceSynchronize());
    EQUAL(a[5], 1);  // named
}

// reports use-after-free: produce uses memory that has been freed
CASE(a_kernel_after_the_free) {
    int *a;
    OK(cudaMalloc(&a, BYTES));    // allocated
    if (!fixed) OK(cudaFree(a));  // named
    on_device(0);
    produce<<<ALL>>>(a);  // named
}

// reports use-after-free: cudaFreeAsync freed it
CASE(a_fill_after_a_free_in_its_stream) {
    int *a;
    OK(cudaMallocAsync(&a, BYTES, 0));
    if (!fixed) OK(cudaFreeAsync(a, 0));  // named
    OK(cudaMemsetAsync(a, 0, BYTES));     // named
}

// reports use-after-free: cudaMemcpy uses memory that has been freed
CASE(a_copy_after_the_free) {
    int *a = on_device(0), first;
    if (!fixed) OK(cudaFree(a));                                                              // named
    GIVES(fixed ? cudaSuccess : cudaErrorInvalidValue, cudaMemcpy(&first, a, 4, TO_HOST));  // named
}

// reports use-after-free: the host writes
CASE(the_host_after_the_free) {
    int *a = pinned(0);
    if (!fixed) OK(cudaFreeHost(a));  // named
    *(volatile int *)a = 1;           // named
}

// reports host-pointer: pageable memory
CASE(a_host_pointer_in_a_kernel) {
    std::vector<int> host(N);
    produce<<<ALL>>>(fixed ? pinned(0) : host.data());  // named
    cudaError_t status = fixed ? cudaSuccess : cudaErrorIllegalAddress;
    GIVES(status, cudaDeviceSynchronize());
    int *more;
    GIVES(status, cudaMalloc(&more, 4));
}

// reports device-pointer: the host reads device memory
CASE(a_device_pointer_on_the_host) {
    int *a;
    if (fixed) a = pinned(0);
    else OK(cudaMalloc(&a, BYTES));  // allocated
    signal(SIGSEGV, [](int) { _exit(0); });
    on_device(0);
    EQUAL(a[3], 0);  // named
}

// reports out-of-bounds: 16380 bytes of device memory
CASE(one_element_too_far) {
    int *a;
    OK(cudaMalloc(&a, fixed ? BYTES : BYTES - 4));  // allocated
    produce<<<ALL>>>(a);                            // named
    GIVES(fixed ? cudaSuccess : cudaErrorIllegalAddress, cudaDeviceSynchronize());
}

// reports out-of-bounds: cudaDeviceEnablePeerAccess
CASE(a_peer_without_access) {
    int *a = on_device(0);
    OK(cudaSetDevice(1));
    if (fixed) OK(cudaDeviceEnablePeerAccess(0, 0));
    produce<<<ALL>>>(a);  // named
}

// reports unordered: default stream on device 1
CASE(a_threads_default_stream_on_another_device) {
    int *a = on_device(0);
    produce<<<ALL, cudaStreamPerThread>>>(a);  // named
    if (fixed) OK(cudaDeviceSynchronize());
    OK(cudaSetDevice(1));
    OK(cudaDeviceEnablePeerAccess(0, 0));
    OK(cudaMemsetAsync(a, 0, BYTES, cudaStreamPerThread));  // named
}

// reports misaligned: produce
CASE(an_odd_address) {
    produce<<<1, 1>>>((int *)((char *)on_device(0) + (fixed ? 4 : 2)));  // named
    GIVES(fixed ? cudaSuccess : cudaErrorMisalignedAddress, cudaDeviceSynchronize());
}

// reports race: neighbours
__global__ void neighbours(int *to, bool waits) {
    __shared__ int shared[64];
    shared[threadIdx.x] = threadIdx.x;  // named
    if (waits) __syncthreads();
    to[threadIdx.x] = shared[63 - threadIdx.x];  // named
}
CASE(a_missing_barrier) {
    neighbours<<<1, 64>>>(on_device(0), fixed);  // named
    OK(cudaDeviceSynchronize());
}

// reports unset-value: reaches the host
CASE(a_sum_that_was_never_started) {
    int *sum, host[N];
    OK(cudaMalloc(&sum, BYTES));  // allocated
    // Merely copying unset bytes is no mistake.
    OK(cudaMemcpy(host, sum, BYTES, TO_HOST));
    if (fixed) OK(cudaMemset(sum, 0, BYTES));
    add<<<ALL>>>(sum, sum, 1);
    OK(cudaMemcpy(host, sum, BYTES, TO_HOST));  // named
}

// reports trap: value > 0
__global__ void insist(int value) {
    assert(value > 0);  // named
}
CASE(a_failed_assertion) {
    static cudaError_t told = cudaErrorUnknown;
    insist<<<1, 1>>>(fixed);  // named
    OK(cudaStreamAddCallback(0, [](cudaStream_t, cudaError_t status, void *) { told = status; }, nullptr, 0));
    GIVES(fixed ? cudaSuccess : cudaErrorAssert, cudaDeviceSynchronize());
    EQUAL(told, fixed ? cudaSuccess : cudaErrorAssert);
}
