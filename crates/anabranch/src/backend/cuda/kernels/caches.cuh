// How tiled.cu multiplies with each type of cache, whose elements have BYTES bytes. With 1 it is E4M3, beside 16-bit queries.
//
// A warp has 16 rows, and takes 16 keys at a step. A lane has parts of two rows, eight apart. A sum does not depend
// on the order of its terms, so the queries and the weights are arranged to suit what a lane gets from the cache.

constexpr u32 TILE = 64, CHUNKS = DIM * BYTES / 16, SLOT_BYTES = TILE * DIM * BYTES;
// The words of each query that a lane has.
constexpr u32 WORDS = BYTES == 4 ? DIM / 4 : DIM / 8;

typedef u32 Queries[WORDS / 2][4];
// The scores or the weights of one step's keys.
typedef float Scores[2][4];
typedef float Sums[DIM / 8][4];

__device__ u32 lane() { return threadIdx.x % 32; }
__device__ u32 chunk_at(u32 slot, u32 key, u32 chunk) { return shared_chunk(slot * SLOT_BYTES + key * DIM * BYTES, key, chunk); }

// Which word of a query a lane has as its `index`th.
__device__ u32 query_word(u32 index) { return BYTES == 1 ? index / 2 * 8 + lane() % 4 * 2 + index % 2 : 4 * index + lane() % 4; }
// Which element of a row's result a lane has in `sums[index]`, as its first or `second`.
__device__ u32 sum_column(u32 index, u32 second) {
    return BYTES == 1 ? index / 2 * 16 + lane() % 4 * 4 + 2 * second + index % 2 : 8 * index + lane() % 4 * 2 + second;
}

__device__ u32 pack(float low, float high) {
    u32 both;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(both) : "f"(high), "f"(low));
    return both;
}

#if BYTES == 4

// A number as the sum of two that TF32 holds. Three products of such parts are about as exact as one in `f32`.
struct Parts {
    u32 high, finite_high, low;

    __device__ Parts(float x) : high(x == x ? __float_as_uint(x) & 0xffffe000 : 0x7fc00000) {
        finite_high = isfinite(x) ? high : 0, low = isfinite(x) ? __float_as_uint(x - F32::widen(high)) : 0;
    }
};

__device__ void multiply_add(float (&c)[4], const Parts (&a)[4], Parts b0, Parts b1) {
    const auto add = [&](u32 Parts::*of_a, u32 Parts::*of_b) {
        asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
            : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
            : "r"(a[0].*of_a), "r"(a[1].*of_a), "r"(a[2].*of_a), "r"(a[3].*of_a), "r"(b0.*of_b), "r"(b1.*of_b));
    };
    add(&Parts::low, &Parts::finite_high), add(&Parts::finite_high, &Parts::low), add(&Parts::high, &Parts::high);
}

// Adds the terms of two chunks of each key, whose matrices are in `b`.
__device__ void add_scores(Scores& scores, const Queries& q, u32 pair, const u32 (&b)[4]) {
    const Parts a[4] = {F32::widen(q[pair][0]), F32::widen(q[pair][1]), F32::widen(q[pair][2]), F32::widen(q[pair][3])};
    for (u32 i = 0; i < 2; i++) multiply_add(scores[i], a, F32::widen(b[2 * i]), F32::widen(b[2 * i + 1]));
}

__device__ void add_values(Sums& sums, const Scores& weights, u32 slot, u32 first_key) {
    const auto value = [&](u32 key, u32 column) {
        float x;
        asm volatile("ld.shared.f32 %0, [%1];" : "=f"(x) : "r"(chunk_at(slot, key, column / 4) + column % 4 * 4) : "memory");
        return x;
    };
#pragma unroll
    for (u32 half = 0; half < 2; half++) {
        const Parts a[4] = {weights[half][0], weights[half][2], weights[half][1], weights[half][3]};
        const u32 key = first_key + 8 * half + lane() % 4 * 2;
#pragma unroll
        for (u32 i = 0; i < DIM / 8; i++) multiply_add(sums[i], a, value(key, 8 * i + lane() / 4), value(key + 1, 8 * i + lane() / 4));
    }
}

#else

// Widens the two bytes of `word` that `places` names, as `__byte_perm` would put them high in each half.
__device__ u32 widen_pair(u32 word, u32 places) {
    const bool has_wide_exponent = pack(1, 0) == 0x3f80;
    const u32 both = __byte_perm(word, 0, places), size = both & 0x7f007f00, is_nan = size + 0x01000100 & 0x80008000;
    // The bits are those of a number that is too small by the difference of the exponents' biases.
    const float factor = has_wide_exponent ? 0x1p120f : 256;
    u32 pair = both & 0x80008000 | size >> (has_wide_exponent ? 4 : 1) | is_nan - (is_nan >> 8);
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(pair) : "r"(pack(factor, factor)), "r"(0x80008000));
    return pair;
}

// Adds the terms of two chunks of each key, whose matrices are in `b`.
__device__ void add_scores(Scores& scores, const Queries& q, u32 pair, const u32 (&b)[4]) {
    for (u32 i = 0; i < 2; i++)
        if constexpr (BYTES == 2) multiply_add(scores[i], q[pair], b[2 * i], b[2 * i + 1]);
        else for (u32 j = 0; j < 2; j++)
            multiply_add(scores[i], q[2 * pair + j], widen_pair(b[2 * i + j], 0x1404), widen_pair(b[2 * i + j], 0x3424));
}

__device__ void add_values(Sums& sums, const Scores& weights, u32 slot, u32 first_key) {
    u32 a[4], b[4];
    for (u32 i = 0; i < 4; i++) a[i] = pack(weights[i / 2][i % 2 * 2], weights[i / 2][i % 2 * 2 + 1]);
#pragma unroll
    for (u32 pair = 0; pair < CHUNKS / 2; pair++) {
        load_matrices<true>(b, chunk_at(slot, first_key + lane() % 16, 2 * pair + lane() / 16));
        for (u32 i = 0; i < 2; i++)
            if constexpr (BYTES == 2) multiply_add(sums[2 * pair + i], a, b[2 * i], b[2 * i + 1]);
            else for (u32 is_odd = 0; is_odd < 2; is_odd++) {
                const u32 places = is_odd ? 0x3414 : 0x2404;
                multiply_add(sums[4 * pair + 2 * i + is_odd], a, widen_pair(b[2 * i], places), widen_pair(b[2 * i + 1], places));
            }
    }
}

#endif
