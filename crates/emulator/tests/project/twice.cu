// Device code for other translation units.
#include "project.h"

__device__ int factor = 2;

__device__ int twice(int x) {
    if (x < 0) printf("%d is negative\n", x);
    return factor * x;
}

void set_factor(int value) { cudaMemcpyToSymbol(factor, &value, sizeof value); }
__global__ void run_add(int *x) { x[threadIdx.x] = plus<1>(x[threadIdx.x]); }
void add_one(int *x, cudaStream_t stream) { run_add<<<1, COUNT, 0, stream>>>(x); }
