// Products of up to 16 rows with a transposed matrix, on tensor cores, for compute capability 8.0.
// It ships as short.ptx, for `bf16`. Replacing that word in the text gives the kernels for `f16`.
//
// Reading the matrix takes all the time, so it goes straight to registers, with many loads in flight. A block
// has 16 columns of the result, and its warps share the terms. A sum does not depend on which terms the tensor
// cores pair up first, so each lane takes 8 neighbouring ones. `plan/short.rs` mirrors the struct.

struct Factors {
    const uint4 *a, *b;
    // These count in runs of 8 elements.
    u64 a_leading, b_leading, a_stride, b_stride, runs;
};

constexpr u32 WARPS = 8, COLUMNS = 16;

// The matrix is read once, so it should not push the rows out of the cache.
__device__ uint4 load_once(const uint4* from) {
    uint4 x;
    asm volatile("ld.global.L1::no_allocate.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];" : "=r"(x.x), "=r"(x.y), "=r"(x.z), "=r"(x.w) : "l"(from));
    return x;
}

// A lane has `AT_ONCE` runs of two columns, and of a row in each of `HALVES`, in flight.
template <u32 HALVES, u32 AT_ONCE> __device__ void multiply(const Factors& in, const Finish& f) {
    __shared__ float parts[WARPS][8 * HALVES][COLUMNS + 4];
    const u32 lane = threadIdx.x % 32, warp = threadIdx.x / 32, rows = f.result.rows, columns = f.result.columns;
    const u32 first = blockIdx.x * COLUMNS, runs = in.runs;
    // Past the last row or column, a lane takes that one again.
    const uint4 *a[HALVES], *b[2];
    for (u32 i = 0; i < HALVES; i++) a[i] = in.a + blockIdx.y * in.a_stride + min(8 * i + lane / 4, rows - 1) * in.a_leading;
    for (u32 i = 0; i < 2; i++) b[i] = in.b + blockIdx.y * in.b_stride + min(first + 8 * i + lane / 4, columns - 1) * in.b_leading;

    float sums[HALVES][4] = {};
#pragma unroll 1
    for (u32 start = 8 * warp; start < runs; start += 4 * WARPS * AT_ONCE) {
        // A warp reads 128 bytes of each line in two steps.
        const auto run = [&](u32 step) { return start + step / 2 * 8 * WARPS + step % 2 * 4 + lane % 4; };
        uint4 w[AT_ONCE][2], x[AT_ONCE][HALVES];
#pragma unroll
        for (u32 step = 0; step < AT_ONCE; step++)
            for (u32 i = 0; i < 2; i++) w[step][i] = run(step) < runs ? load_once(b[i] + run(step)) : uint4{};
#pragma unroll
        for (u32 step = 0; step < AT_ONCE; step++)
            for (u32 i = 0; i < HALVES; i++) x[step][i] = run(step) < runs ? a[i][run(step)] : uint4{};
#pragma unroll
        for (u32 step = 0; step < AT_ONCE; step++)
            for (u32 i = 0; i < HALVES; i++) {
                const uint4 low = w[step][0], high = w[step][1], row = x[step][i];
                multiply_add(sums[i], {low.x, high.x, low.y, high.y}, row.x, row.y);
                multiply_add(sums[i], {low.z, high.z, low.w, high.w}, row.z, row.w);
            }
    }

    for (u32 i = 0; i < HALVES; i++)
        for (u32 j = 0; j < 4; j++) parts[warp][8 * i + lane % 4 * 2 + j % 2][lane / 4 + j / 2 * 8] = sums[i][j];
    __syncthreads();
    const u32 row = threadIdx.x / COLUMNS, column = first + threadIdx.x % COLUMNS;
    if (row >= rows || column >= columns) return;
    float sum = 0;
    for (const auto& part : parts) sum += part[row][threadIdx.x % COLUMNS];
    const u64 place = blockIdx.y * f.result.stride + row * f.result.leading + column;
    store_real(f, f.alpha * sum, place, column);
}

KERNEL multiply_8_rows(const __grid_constant__ Factors in, const __grid_constant__ Finish f) { multiply<1, 8>(in, f); }
KERNEL multiply_16_rows(const __grid_constant__ Factors in, const __grid_constant__ Finish f) { multiply<2, 4>(in, f); }
