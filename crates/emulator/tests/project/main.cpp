// Plain C++ that uses the kernels, the runtime and cuBLAS. With an argument, it leaves out a wait.
#include <cublas_v2.h>

#include "project.h"

#define EXPECT(...) \
    if (!(__VA_ARGS__)) return printf("line %d failed\n", __LINE__), 1

// Its header is not needed, and need not be installed.
extern "C" int cusparseCreate(void **), cusparseDestroy(void *);

int main(int count, char **) {
    int *x, host[COUNT];
    cudaStream_t first, second;
    EXPECT(!cudaStreamCreate(&first) && !cudaStreamCreate(&second) && !cudaMalloc(&x, sizeof host));
    for (int i = 0; i < COUNT; i++) host[i] = i;
    EXPECT(!cudaMemcpy(x, host, sizeof host, cudaMemcpyHostToDevice));
    set_factor(3);
    add_one(x, first);
    twice_and_one(x, first);
    EXPECT(!cudaMemcpyAsync(host, x, sizeof host, cudaMemcpyDeviceToHost, count > 1 ? second : first));  // unordered
    EXPECT(!cudaDeviceSynchronize());
    for (int i = 0; i < COUNT && count == 1; i++) EXPECT(host[i] == 3 * (i + 1) + 1);

    cublasHandle_t blas;
    float sum = 1;
    void *sparse;
    EXPECT(!cublasCreate(&blas) && !cudaMemset(x, 0, sizeof host) && !cublasSasum(blas, COUNT, (float *)x, 1, &sum) && sum == 0);
    EXPECT(!cusparseCreate(&sparse) && !cusparseDestroy(sparse));
    // What the emulator lacks still links.
    EXPECT(cublasZcopy(blas, 0, nullptr, 1, nullptr, 1) == CUBLAS_STATUS_NOT_SUPPORTED && !cudaGetLastError());
    EXPECT(cudaGraphicsUnregisterResource(nullptr) == cudaErrorNotSupported && cudaGetLastError() == cudaErrorNotSupported);
    puts("passed");
}
