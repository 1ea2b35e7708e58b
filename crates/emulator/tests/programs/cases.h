// What the tests of the runtime share. Each case runs in a process of its own, so that it may fail the device.
// A program runs the cases that its arguments name, or else all.
#pragma once
#include <cuda_runtime.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <thread>
#include <vector>

static std::atomic<int> failures;

// A failure does not end the case, so that one run shows them all.
static inline void expect_equal(long long found, long long wanted, const char *what, int line) {
    if (found != wanted && ++failures < 30) printf("  line %d: %s is %lld, not %lld\n", line, what, found, wanted);
}
#define EQUAL(found, wanted) expect_equal(found, wanted, #found, __LINE__)
#define EXPECT(...) expect_equal(bool(__VA_ARGS__), true, #__VA_ARGS__, __LINE__)
#define GIVES(status, ...) expect_equal((__VA_ARGS__), status, #__VA_ARGS__, __LINE__)
#define OK(...) GIVES(cudaSuccess, __VA_ARGS__)
// The error that a launch leaves behind.
#define LAUNCH_GIVES(status, ...) GIVES(status, cudaGetLastError(), __VA_ARGS__, cudaGetLastError())

struct Case {
    const char *name;
    void (*run)();
};
static std::vector<Case> cases;
#define CASE(name)                                                 \
    static void name();                                            \
    static int name##_place = (cases.push_back({#name, name}), 0); \
    static void name()

int main(int count, char **names) {
    int failed = 0, ran = 0;
    for (Case one : cases) {
        bool is_chosen = count == 1;
        for (int i = 1; i < count; i++) is_chosen |= !strcmp(names[i], one.name);
        if (!is_chosen) continue;
        fflush(stdout);
        if (fork() == 0) {
            alarm(120);
            setvbuf(stdout, nullptr, _IOLBF, 0);
            one.run();
            exit(failures != 0);
        }
        int status;
        wait(&status);
        if (status) printf("%s failed with status %#x\n", one.name, status), failed++;
        ran++;
    }
    printf("%d of %d cases passed\n", ran - failed, ran);
    return failed || !ran;
}

// A number of `int`s that fills several pages.
constexpr int N = 4096;
constexpr size_t BYTES = N * sizeof(int);
constexpr cudaMemcpyKind TO_DEVICE = cudaMemcpyHostToDevice, TO_HOST = cudaMemcpyDeviceToHost;

__global__ void fill(int *to, int value) { to[blockIdx.x * blockDim.x + threadIdx.x] = value; }
__global__ void add(int *to, const int *from, int value) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    to[i] = from[i] + value;
}
__global__ void spin(volatile int *flag) {
    while (!*flag) continue;
}
// The shape in which those kernels cover N elements.
#define ALL N / 256, 256, 0

static inline int *on_device(int value) {
    int *array = nullptr;
    OK(cudaMalloc(&array, BYTES));
    fill<<<ALL>>>(array, value);
    OK(cudaDeviceSynchronize());
    return array;
}

static inline int *pinned(int value) {
    int *array = nullptr;
    OK(cudaMallocHost(&array, BYTES));
    for (int i = 0; i < N; i++) array[i] = value;
    return array;
}

// The value that all N elements have, or -1 if they differ.
static inline int value_of(const int *array) {
    std::vector<int> copy(N);
    OK(cudaMemcpy(copy.data(), array, BYTES, cudaMemcpyDefault));
    return copy == std::vector<int>(N, copy[0]) ? copy[0] : -1;
}

static inline cudaStream_t new_stream(unsigned flags = cudaStreamNonBlocking) {
    cudaStream_t stream = nullptr;
    OK(cudaStreamCreateWithFlags(&stream, flags));
    return stream;
}

static inline cudaEvent_t new_event(unsigned flags = cudaEventDefault) {
    cudaEvent_t event = nullptr;
    OK(cudaEventCreateWithFlags(&event, flags));
    return event;
}

// Makes the later work of one stream wait for the work so far of another.
static inline void order(cudaStream_t first, cudaStream_t second) {
    cudaEvent_t event = new_event(cudaEventDisableTiming);
    OK(cudaEventRecord(event, first));
    OK(cudaStreamWaitEvent(second, event));
    OK(cudaEventDestroy(event));
}

// Loading a kernel may wait for the device, so it must not be left until another spins.
static inline void load_kernels() {
    cudaFuncAttributes attributes;
    OK(cudaFuncGetAttributes(&attributes, fill));
    OK(cudaFuncGetAttributes(&attributes, add));
}

// Holds a stream still until it is opened.
struct Gate {
    volatile int *flag = pinned(0);
    explicit Gate(cudaStream_t stream) {
        load_kernels();
        spin<<<1, 1, 0, stream>>>(flag);
    }
    void open() {
        std::atomic_thread_fence(std::memory_order_seq_cst);
        *flag = 1;
    }
};
