// The order of streams, events and host functions, and how asynchronous they are.
// Also build with: --default-stream=per-thread
#include "cases.h"

CASE(work_is_asynchronous) {
    cudaStream_t held = new_stream(), other = new_stream();
    cudaEvent_t start = new_event(), end = new_event();
    int *a = on_device(0), *b = on_device(0), *host = pinned(0);
    float milliseconds;
    OK(cudaEventRecord(start, held));
    Gate gate(held);
    fill<<<ALL, held>>>(a, 1);
    OK(cudaEventRecord(end, held));
    fill<<<ALL, other>>>(b, 2);
    OK(cudaMemcpyAsync(host, b, BYTES, TO_HOST, other));
    OK(cudaStreamSynchronize(other));
    EQUAL(host[0], 2);
    GIVES(cudaErrorNotReady, cudaStreamQuery(held));
    GIVES(cudaErrorNotReady, cudaEventQuery(end));
    GIVES(cudaErrorNotReady, cudaEventElapsedTime(&milliseconds, start, end));
    OK(cudaGetLastError());
    OK(cudaEventSynchronize(start));
    usleep(20000);
    gate.open();
    OK(cudaEventSynchronize(end));
    OK(cudaStreamQuery(held));
    OK(cudaEventElapsedTime(&milliseconds, start, end));
    EXPECT(milliseconds > 15);
    EQUAL(value_of(a), 1);
}

CASE(the_legacy_stream_and_blocking_streams_wait_for_each_other) {
    cudaStream_t blocking = new_stream(cudaStreamDefault), apart = new_stream();
    int *a = on_device(0), *b = on_device(0);
    Gate gate(blocking);
    add<<<ALL, blocking>>>(a, a, 1);
    GIVES(cudaErrorNotReady, cudaStreamQuery(cudaStreamLegacy));
    add<<<ALL, cudaStreamLegacy>>>(a, a, 10);
    add<<<ALL, cudaStreamPerThread>>>(a, a, 100);
    fill<<<ALL, apart>>>(b, 1);
    OK(cudaStreamSynchronize(apart));
    GIVES(cudaErrorNotReady, cudaStreamQuery(cudaStreamPerThread));
    OK(cudaStreamDestroy(blocking));
    gate.open();
    OK(cudaStreamSynchronize(cudaStreamLegacy));
    EQUAL(value_of(a), 111);
}

CASE(null_is_the_stream_that_the_build_chose) {
    cudaStream_t blocking = new_stream(cudaStreamDefault);
    int *a = on_device(0);
    Gate gate(blocking);
    fill<<<ALL>>>(a, 1);
#ifdef CUDA_API_PER_THREAD_DEFAULT_STREAM
    EQUAL(value_of(a), 1);
#else
    GIVES(cudaErrorNotReady, cudaStreamQuery(0));
#endif
    gate.open();
    OK(cudaDeviceSynchronize());
}

CASE(each_thread_has_a_stream_and_a_last_error) {
    int *arrays[4];
    for (int *&array : arrays) array = on_device(0);
    Gate gate(cudaStreamPerThread);
    GIVES(cudaErrorInvalidDevice, cudaSetDevice(-1));
    std::vector<std::thread> threads;
    for (int *array : arrays)
        threads.emplace_back([array] {
            for (int i = 0; i < 50; i++) add<<<ALL, cudaStreamPerThread>>>(array, array, 1);
            OK(cudaStreamSynchronize(cudaStreamPerThread));
            OK(cudaGetLastError());
        });
    for (std::thread &thread : threads) thread.join();
    GIVES(cudaErrorInvalidDevice, cudaGetLastError());
    gate.open();
    for (int *array : arrays) EQUAL(value_of(array), 50);
}

CASE(a_wait_takes_the_event_as_it_is_then) {
    cudaStream_t held = new_stream(), waiting = new_stream(), idle = new_stream();
    cudaEvent_t event = new_event(), untimed = new_event(cudaEventDisableTiming);
    float milliseconds;
    OK(cudaEventQuery(event));
    OK(cudaStreamWaitEvent(waiting, event));
    GIVES(cudaErrorInvalidResourceHandle, cudaEventElapsedTime(&milliseconds, event, event));
    Gate gate(held);
    OK(cudaEventRecord(event, held));
    OK(cudaStreamSynchronize(waiting));
    OK(cudaStreamWaitEvent(waiting, event));
    OK(cudaEventRecord(untimed, waiting));
    OK(cudaEventRecord(event, idle));
    OK(cudaEventSynchronize(event));
    GIVES(cudaErrorNotReady, cudaEventQuery(untimed));
    gate.open();
    OK(cudaEventSynchronize(untimed));
    GIVES(cudaErrorInvalidResourceHandle, cudaEventElapsedTime(&milliseconds, event, untimed));
}

CASE(flags_and_priorities) {
    int least, greatest, priority;
    unsigned flags;
    cudaStream_t stream;
    cudaEvent_t event;
    OK(cudaDeviceGetStreamPriorityRange(&least, &greatest));
    EXPECT(greatest < least);
    OK(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, greatest - 10));
    OK(cudaStreamGetPriority(stream, &priority));
    OK(cudaStreamGetFlags(stream, &flags));
    EXPECT(priority == greatest && flags == cudaStreamNonBlocking);
    GIVES(cudaErrorInvalidValue, cudaStreamCreateWithFlags(&stream, 64));
    GIVES(cudaErrorInvalidValue, cudaEventCreateWithFlags(&event, cudaEventInterprocess));
    GIVES(cudaErrorInvalidResourceHandle, cudaStreamDestroy(0));
    GIVES(cudaErrorInvalidResourceHandle, cudaEventRecord(nullptr, stream));
}

static std::atomic<int> step;

CASE(host_functions_run_in_order_and_may_block) {
    cudaStream_t stream = new_stream();
    int *device = on_device(1), *host = pinned(0);
    OK(cudaMemcpyAsync(host, device, BYTES, TO_HOST, stream));
    auto pause = [](void *) {
        for (step = 1; step != 2;) usleep(100);
    };
    OK(cudaLaunchHostFunc(stream, pause, nullptr));
    OK(cudaMemcpyAsync(device, host, BYTES, TO_DEVICE, stream));
    auto last = [](cudaStream_t, cudaError_t status, void *host) { *(int *)host = 40 + status; };
    OK(cudaStreamAddCallback(stream, last, host, 0));
    // The host function is all that tells this thread that the first copy has ended and the second has not begun.
    while (step != 1) usleep(100);
    GIVES(cudaErrorNotReady, cudaStreamQuery(stream));
    for (int i = 0; i < N; i++) host[i] += 5;
    step = 2;
    OK(cudaStreamSynchronize(stream));
    EXPECT(host[0] == 40 && value_of(device) == 6);
}

__global__ void announce(volatile int *flag) {
    __threadfence_system();
    *flag = 1;
}

CASE(the_host_and_kernels_signal_through_mapped_flags) {
    cudaStream_t first = new_stream(), second = new_stream();
    int *device = on_device(3), *host = pinned(0);
    volatile int *flag = pinned(0);
    add<<<ALL, first>>>(host, device, 1);
    announce<<<1, 1, 0, first>>>(flag);
    while (!*flag) continue;
    std::atomic_thread_fence(std::memory_order_seq_cst);
    EQUAL(host[N - 1], 4);
    // The second kernel is issued first, and only the flag makes it wait.
    Gate gate(first);
    add<<<ALL, first>>>(device, device, 1);
    fill<<<ALL, second>>>(device, 20);
    OK(cudaStreamSynchronize(second));
    gate.open();
    OK(cudaDeviceSynchronize());
    EQUAL(value_of(device), 21);
}

__global__ void fill_every_other(int *to, int value) { to[2 * (blockIdx.x * blockDim.x + threadIdx.x)] = value; }
__global__ void count(int *counter) { atomicAdd(counter, 1); }

CASE(streams_share_an_array_without_order) {
    cudaStream_t streams[] = {new_stream(), new_stream()};
    int *a = on_device(0), *b = on_device(0), *counter = on_device(0), *shared = on_device(5), total;
    for (int i = 0; i < 2; i++) {
        fill_every_other<<<N / 512, 256, 0, streams[i]>>>(a + i, 7);
        add<<<N / 512, 256, 0, streams[i]>>>(b + i * N / 2, shared, 1);
        count<<<4, 32, 0, streams[i]>>>(counter);
    }
    OK(cudaDeviceSynchronize());
    OK(cudaMemcpy(&total, counter, 4, TO_HOST));
    EXPECT(value_of(a) == 7 && value_of(b) == 6 && total == 256);
}

// Whichever kernel comes second adds up what both have written.
__global__ void take_ticket(int *data, int own, int *tickets, int *to) {
    data[own] = 5 + own;
    __threadfence();
    if (atomicAdd(tickets, 1) == 1) __threadfence(), *to = data[0] + data[1];
}

CASE(kernels_of_two_streams_synchronise_by_an_atomic) {
    cudaStream_t streams[] = {new_stream(), new_stream()};
    int *data = on_device(0), *tickets = on_device(0), *sum = on_device(0), total;
    for (int i = 0; i < 2; i++) take_ticket<<<1, 1, 0, streams[i]>>>(data, i, tickets, sum);
    OK(cudaDeviceSynchronize());
    OK(cudaMemcpy(&total, sum, 4, TO_HOST));
    EQUAL(total, 11);
}

CASE(a_fill_releases_a_kernel_that_spins_in_every_block) {
    cudaStream_t spinning = new_stream(), other = new_stream();
    int *flag = on_device(0), *a = on_device(0);
    load_kernels();
    spin<<<8, 32, 0, spinning>>>(flag);
    add<<<ALL, spinning>>>(a, a, 1);
    fill<<<ALL, other>>>(a, 1);
    OK(cudaMemsetAsync(flag, 1, 4, other));
    OK(cudaDeviceSynchronize());
    EQUAL(value_of(a), 2);
}

CASE(many_streams_come_and_go) {
    int *a = on_device(0), first;
    cudaStream_t last = new_stream();
    for (int i = 0; i < 3000; i++) {
        cudaStream_t next = new_stream();
        order(last, next);
        add<<<1, 1, 0, next>>>(a, a, 1);
        OK(cudaStreamDestroy(last));
        last = next;
    }
    OK(cudaDeviceSynchronize());
    OK(cudaMemcpy(&first, a, 4, TO_HOST));
    EQUAL(first, 3000);
}

CASE(a_forked_child_cannot_use_the_device) {
    int *a = on_device(1), status;
    if (fork() == 0) _exit(cudaMalloc(&a, 4));
    wait(&status);
    EQUAL(WEXITSTATUS(status), cudaErrorInitializationError);
    EQUAL(value_of(a), 1);
}
