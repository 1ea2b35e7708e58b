// Products of up to 16 rows with a transposed matrix, on tensor cores, for compute capability 8.0.
// It ships as short.ptx, for `bf16`. Replacing that word in the text gives the kernels for `f16`.
//
// Reading the matrix takes all the time. A block has 16 columns of the result, and its warps take turns at the
// terms, 64 at a time. Each warp copies whole lines of the cache to a ring of its own in shared memory, and waits
// for no other until the end. `plan/short.rs` mirrors the struct and the constants.

struct Factors {
    const uint4 *a, *b;
    // These count in chunks of 16 bytes.
    u64 a_leading, b_leading, a_stride, b_stride, chunks;
};

constexpr u32 WARPS = 8, COLUMNS = 16, STRIDE = COLUMNS + 4;

// A slot of the ring has a line of 8 chunks for each column, and then for each of `8 * HALVES` rows.
template <u32 HALVES, u32 SLOTS> __device__ void multiply(const Factors& in, const Finish& f) {
    constexpr u32 LINES = COLUMNS + 8 * HALVES, RING = SLOTS * LINES * 32;
    const u32 lane = threadIdx.x % 32, warp = threadIdx.x / 32, rows = f.result.rows, columns = f.result.columns;
    const u32 first = blockIdx.x * COLUMNS, chunks = in.chunks;
    u32 slot = 0, next = 8 * warp;
    const auto chunk_at = [&](u32 line, u32 chunk) { return shared_chunk(4 * warp * RING + (slot * LINES + line) * 128, line, chunk); };

    // Past the last column a lane takes that one again. The lines past the last row spoil only results that are not used.
    const uint4* from[LINES / 4];
    for (u32 i = 0; i < LINES / 4; i++) {
        const u32 line = 4 * i + lane / 8;
        from[i] = 4 * i < COLUMNS ? in.b + blockIdx.y * in.b_stride + min(first + line, columns - 1) * in.b_leading
                                  : in.a + blockIdx.y * in.a_stride + min(line - COLUMNS, rows - 1) * in.a_leading;
    }
    const auto load = [&] {
        const u32 chunk = next + lane % 8;
#pragma unroll
        for (u32 i = 0; i < LINES / 4; i++)
            if (const u32 line = 4 * i + lane / 8; next < chunks && line < COLUMNS + rows)
                start_copy(chunk_at(line, lane % 8), from[i] + (chunk < chunks ? chunk : 0), chunk < chunks);
        end_group_of_copies();
        next += 8 * WARPS, slot = slot + 1 == SLOTS ? 0 : slot + 1;
    };
#pragma unroll
    for (u32 i = 0; i < SLOTS; i++) load();

    float sums[HALVES][4] = {};
#pragma unroll 1
    for (u32 start = 8 * warp; start < chunks; start += 8 * WARPS) {
        wait_for_copies<SLOTS - 1>(), __syncwarp();
#pragma unroll
        for (u32 chunk = 0; chunk < 8; chunk += 4) {
            u32 x[HALVES][4], w[4];
            for (u32 i = 0; i < HALVES; i++) load_matrices<false>(x[i], chunk_at(COLUMNS + 8 * i + lane % 8, chunk + lane / 8));
            for (u32 step = 0; step < 4; step += 2) {
                load_matrices<false>(w, chunk_at(lane % 16, chunk + step + lane / 16));
                for (u32 i = 0; i < HALVES; i++) multiply_add(sums[i], w, x[i][step], x[i][step + 1]);
            }
        }
        __syncwarp(), load();
    }

    for (u32 i = 0; i < HALVES; i++)
        for (u32 j = 0; j < 4; j++) shared[warp * RING + (8 * i + lane % 4 * 2 + j % 2) * STRIDE + lane / 4 + j / 2 * 8] = sums[i][j];
    __syncthreads();
    const u32 row = threadIdx.x / COLUMNS, column = first + threadIdx.x % COLUMNS;
    if (row >= rows || column >= columns) return;
    float sum = 0;
    for (u32 other = 0; other < WARPS; other++) sum += shared[other * RING + row * STRIDE + threadIdx.x % COLUMNS];
    store_real(f, f.alpha * sum, blockIdx.y * f.result.stride + row * f.result.leading + column, column);
}

KERNEL multiply_8_rows(const __grid_constant__ Factors in, const __grid_constant__ Finish f) { multiply<1, 3>(in, f); }
KERNEL multiply_16_rows(const __grid_constant__ Factors in, const __grid_constant__ Finish f) { multiply<2, 2>(in, f); }
