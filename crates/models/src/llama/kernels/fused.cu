// The products of a step that has one row. `fused.rs` says what each computes. This follows `kernels.cu`.
//
// Each weight is used once, so such a step is as fast as the weights can be read. The threads with one
// `threadIdx.y` are a team, which multiplies the vector by a pair of a matrix's rows. A kernel starts
// while those before it still run, and loads its weights before it waits for them.

// Six blocks on a multiprocessor leave each thread 80 registers, which was the fastest on an H200.
#define PRODUCT extern "C" __global__ void __launch_bounds__(PRODUCT_THREADS, 6)

// An integer type of so many bytes, which can be loaded with a hint for the cache.
template <int BYTES> struct Word;
template <> struct Word<2> { typedef unsigned short Type; };
template <> struct Word<4> { typedef unsigned Type; };
template <> struct Word<8> { typedef uint2 Type; };
template <> struct Word<16> { typedef uint4 Type; };

// The `i`th value in a word. Taking it from 32 bits at a time needs one instruction.
template <class Bits>
__device__ float value_of(Bits bits, int i) {
    unsigned parts[(sizeof bits + 3) / 4] = {};
    memcpy(parts, &bits, sizeof bits);
    return __uint_as_float(VALUE_BYTES == 4 ? parts[i] : i % 2 ? parts[i / 2] & 0xffff0000 : parts[i / 2] << 16);
}

__device__ int team_in_grid() { return blockIdx.x * blockDim.y + threadIdx.y; }

// The products of `x` with two rows of `weights`, which only a team's first thread gets. If NORMED, `x`
// goes through an RMS norm first. The whole block must call this, before it touches any other operand.
template <int LEN, bool NORMED>
__device__ float2 multiply(const Value* x, const Value* weights, int first, int second, const Value* norm = nullptr,
                           float epsilon = 0) {
    typedef typename Word<Vector<LEN>::WIDTH * VALUE_BYTES>::Type Bits;
    const int PACKETS = Vector<LEN>::PACKETS, ROUNDS = PACKETS < 32 * DEPTH ? (PACKETS + 31) / 32 : DEPTH;
    const Bits* rows[2] = {(const Bits*)weights + (size_t)first * PACKETS, (const Bits*)weights + (size_t)second * PACKETS};
    float sums[3] = {};

    let_next_start();
#pragma unroll 1
    for (int start = 0; start < PACKETS; start += ROUNDS * blockDim.x) {
        Bits loaded[ROUNDS][2] = {};
#pragma unroll
        for (int r = 0; r < ROUNDS; r++) {
            int p = start + r * blockDim.x + threadIdx.x;
            // The hint keeps the weights from pushing the keys and values out of the cache.
            if (p < PACKETS) loaded[r][0] = __ldcs(rows[0] + p), loaded[r][1] = __ldcs(rows[1] + p);
        }
        wait_for_earlier();
#pragma unroll
        for (int r = 0; r < ROUNDS; r++) {
            int p = start + r * blockDim.x + threadIdx.x;
            Bits input = {}, factors = {};
            if (p < PACKETS) input = ((const Bits*)x)[p];
            if (NORMED && p < PACKETS) factors = ((const Bits*)norm)[p];
#pragma unroll
            for (int i = 0; i < Vector<LEN>::WIDTH; i++) {
                float value = value_of(input, i);
                if (NORMED) sums[2] += value * value, value *= value_of(factors, i);
                sums[0] += value * value_of(loaded[r][0], i);
                sums[1] += value * value_of(loaded[r][1], i);
            }
        }
    }

    __shared__ float of_warp[PRODUCT_THREADS / 32][3];
    int warps = blockDim.x / 32, warp = threadIdx.y * warps + threadIdx.x / 32;
#pragma unroll
    for (int s = 0; s < 2 + NORMED; s++) {
        sums[s] = sum_of_lanes<32>(sums[s]);
        if (threadIdx.x % 32 == 0) of_warp[warp][s] = sums[s];
    }
    if (warps > 1) __syncthreads();
    for (int other = 1; threadIdx.x == 0 && other < warps; other++) {
#pragma unroll
        for (int s = 0; s < 2 + NORMED; s++) sums[s] += of_warp[warp + other][s];
    }
    float scale = NORMED ? rsqrtf(sums[2] / LEN + epsilon) : 1;
    return {sums[0] * scale, sums[1] * scale};
}

// A team has the two values of a head that are turned together.
PRODUCT project(const Row* rows, const float* frequencies, const Value* x, const Value* norm, const Value* weights,
                Value* q, Value* keys, Value* values, float epsilon) {
    int head = team_in_grid() / HALF, pair = team_in_grid() % HALF, first = min(head, HEADS - 1) * HEAD_DIM + pair;
    float2 sums = multiply<HIDDEN, true>(x, weights, first, first + HALF, norm, epsilon);
    if (threadIdx.x == 0 && head < HEADS) turn_and_store(rows[0], frequencies, head, pair, sums.x, sums.y, q, keys, values);
}

// A team has a gate and its up.
PRODUCT gate(const Value* x, const Value* norm, const Value* weights, Value* y, float epsilon) {
    int i = team_in_grid(), first = min(i, INTERMEDIATE - 1);
    float2 sums = multiply<HIDDEN, true>(x, weights, first, INTERMEDIATE + first, norm, epsilon);
    if (threadIdx.x == 0 && i < INTERMEDIATE) y[i] = narrow(silu(sums.x) * sums.y);
}

template <int LEN>
__device__ void add_product(const Value* x, const Value* weights, Value* y) {
    int i = 2 * team_in_grid();
    float2 sums = multiply<LEN, false>(x, weights, min(i, HIDDEN - 1), min(i + 1, HIDDEN - 1));
    if (threadIdx.x != 0 || i >= HIDDEN) return;
    sums.x += widen(y[i]);
    if (i + 1 < HIDDEN) y[i + 1] = narrow(sums.y + widen(y[i + 1]));
    y[i] = narrow(sums.x);
}

PRODUCT add_attention(const Value* x, const Value* weights, Value* y) { add_product<QUERY_HEADS * HEAD_DIM>(x, weights, y); }

PRODUCT add_mlp(const Value* x, const Value* weights, Value* y) { add_product<INTERMEDIATE>(x, weights, y); }

PRODUCT logits(const Value* x, const Value* norm, const Value* weights, Value* y, float epsilon) {
    int i = 2 * team_in_grid();
    float2 sums = multiply<HIDDEN, true>(x, weights, min(i, VOCABULARY - 1), min(i + 1, VOCABULARY - 1), norm, epsilon);
    if (threadIdx.x == 0 && i < VOCABULARY) y[i] = narrow(sums.x);
    if (threadIdx.x == 0 && i + 1 < VOCABULARY) y[i + 1] = narrow(sums.y);
}
