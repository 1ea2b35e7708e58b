// A kernel that needs another translation unit. Both have a string and a weak function of the same name.
#include "project.h"

static __global__ void run(int *x) {
    if (factor == 0) printf("the factor is zero\n");
    x[threadIdx.x] = plus<1>(twice(x[threadIdx.x]));
}

void twice_and_one(int *x, cudaStream_t stream) { run<<<1, COUNT, 0, stream>>>(x); }
