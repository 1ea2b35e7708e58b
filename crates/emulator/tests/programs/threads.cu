// Several threads of the host at once, as in a server whose requests have different sizes.
#include <cublas_v2.h>

#include <future>

#include "cases.h"

constexpr int THREADS = 4, ROUNDS = 60;

__global__ void shift(float *values, int count, float by) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < count) values[i] += by;
}

// Each round has its own shape, and takes its memory and launches its kernel in one of several ways.
static void serve(int thread, cublasHandle_t &blas) {
    cudaStream_t stream = thread ? new_stream() : cudaStreamPerThread;
    EQUAL(cublasCreate(&blas), CUBLAS_STATUS_SUCCESS);
    EQUAL(cublasSetStream(blas, stream), CUBLAS_STATUS_SUCCESS);
    for (int round = 0; round < ROUNDS; round++) {
        int n = 1 + (round * 37 + thread * 11) % 70, count = n * n;
        size_t bytes = count * sizeof(float);
        float *host, *x, *y, one = 1, zero = 0;
        bool is_pooled = round % 3;
        OK(cudaMallocHost(&host, bytes));
        for (float **array : {&x, &y}) OK(is_pooled ? cudaMallocAsync(array, bytes, stream) : cudaMalloc(array, bytes));
        for (int i = 0; i < count; i++) host[i] = thread;
        OK(cudaMemcpyAsync(x, host, bytes, TO_DEVICE, stream));

        cudaGraph_t graph;
        cudaGraphExec_t executable = nullptr;
        if (round % 2) OK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal));
        LAUNCH_GIVES(cudaSuccess, shift<<<(count + 127) / 128, 128, 0, stream>>>(x, count, round % 5));
        if (round % 2) {
            OK(cudaStreamEndCapture(stream, &graph));
            OK(cudaGraphInstantiate(&executable, graph, 0));
            OK(cudaGraphDestroy(graph));
            OK(cudaGraphLaunch(executable, stream));
        }
        EQUAL(cublasSgemm(blas, CUBLAS_OP_N, CUBLAS_OP_T, n, n, n, &one, x, n, x, n, &zero, y, n), CUBLAS_STATUS_SUCCESS);
        OK(cudaMemcpyAsync(host, y, bytes, TO_HOST, stream));
        for (float *array : {x, y})
            if (is_pooled) OK(cudaFreeAsync(array, stream));
        OK(cudaStreamSynchronize(stream));

        int value = thread + round % 5;
        for (int i = 0; i < count; i++) EQUAL(host[i], n * value * value);
        if (executable) OK(cudaGraphExecDestroy(executable));
        for (float *array : {x, y})
            if (!is_pooled) OK(cudaFree(array));
        OK(cudaFreeHost(host));
    }
}

CASE(threads_allocate_capture_and_multiply_at_once) {
    std::vector<std::thread> threads;
    cublasHandle_t handles[THREADS];
    for (int thread = 0; thread < THREADS; thread++) threads.emplace_back(serve, thread, std::ref(handles[thread]));
    for (std::thread &thread : threads) thread.join();
    // Destroying a handle waits for the whole device, which would spoil another thread's capture.
    for (cublasHandle_t blas : handles) EQUAL(cublasDestroy(blas), CUBLAS_STATUS_SUCCESS);
}

CASE(a_thread_waits_for_work_that_another_issued) {
    cudaStream_t producer = new_stream(), consumer = new_stream();
    int *host = pinned(0);
    for (int round = 1; round <= ROUNDS; round++) {
        int blocks = 1 + round * 7 % (N / 256), *array;
        cudaEvent_t ready = new_event(cudaEventDisableTiming);
        std::async(std::launch::async, [&] {
            OK(cudaMallocAsync(&array, blocks * 256 * sizeof(int), producer));
            fill<<<blocks, 256, 0, producer>>>(array, round);
            OK(cudaEventRecord(ready, producer));
        }).get();
        std::async(std::launch::async, [&] {
            OK(cudaStreamWaitEvent(consumer, ready));
            add<<<blocks, 256, 0, consumer>>>(host, array, 1);
            OK(cudaFreeAsync(array, consumer));
        }).get();
        OK(cudaStreamSynchronize(consumer));
        EQUAL(host[blocks * 256 - 1], round + 1);
        OK(cudaEventDestroy(ready));
    }
}
