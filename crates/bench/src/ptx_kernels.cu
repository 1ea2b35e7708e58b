// The kernels by which the PTX machine is compared with a compiler. This text is both CUDA and OpenCL C.
// Each runs in blocks of 256 threads, and has a thread for each element of `x`.

#ifdef __OPENCL_VERSION__
#define ENTRY __kernel
#define GLOBAL __global
#define SHARED __local
#define wait_for_block() barrier(CLK_LOCAL_MEM_FENCE)
#define thread_number() (int)get_local_id(0)
#define block_number() (int)get_group_id(0)
#define exponential exp
#else
#define ENTRY extern "C" __global__
#define GLOBAL
#define SHARED __shared__
#define wait_for_block() __syncthreads()
#define thread_number() (int)threadIdx.x
#define block_number() (int)blockIdx.x
#define exponential expf
#endif

#define THREADS 256
#define TILE 16

ENTRY void scale(GLOBAL const float* x, GLOBAL float* y, int len) {
    int own = THREADS * block_number() + thread_number();
    if (own < len) y[own] = 2 * x[own] + 1;
}

ENTRY void silu(GLOBAL const float* x, GLOBAL float* y, int len) {
    int own = THREADS * block_number() + thread_number();
    if (own < len) y[own] = x[own] / (1 + exponential(-x[own]));
}

// Each block sums its elements by a tree in shared memory.
ENTRY void reduce(GLOBAL const float* x, GLOBAL float* y, int len) {
    SHARED float partial[THREADS];
    int own = thread_number();
    partial[own] = x[THREADS * block_number() + own];
    for (int width = THREADS / 2; width > 0; width /= 2) {
        wait_for_block();
        if (own < width) partial[own] += partial[own + width];
    }
    if (own == 0) y[block_number()] = partial[0];
}

// Multiplies a square matrix by itself. Each block has one tile of the result.
ENTRY void tiled(GLOBAL const float* x, GLOBAL float* y, int side) {
    SHARED float left[TILE][TILE], right[TILE][TILE];
    int down = thread_number() / TILE, across = thread_number() % TILE, tiles = side / TILE;
    int row = block_number() / tiles * TILE + down, column = block_number() % tiles * TILE + across;
    float total = 0;
    for (int start = 0; start < side; start += TILE) {
        left[down][across] = x[row * side + start + across];
        right[down][across] = x[(start + down) * side + column];
        wait_for_block();
        for (int term = 0; term < TILE; term++) total += left[down][term] * right[term][across];
        wait_for_block();
    }
    y[row * side + column] = total;
}
