#pragma once
#include <cuda_runtime.h>

#include <cstdio>

constexpr int COUNT = 32;
void set_factor(int value);
void add_one(int *x, cudaStream_t stream);
void twice_and_one(int *x, cudaStream_t stream);

#ifdef __CUDACC__
extern __device__ int factor;
__device__ int twice(int x);
template <int N> __device__ __noinline__ int plus(int x) { return x + N; }
#endif
