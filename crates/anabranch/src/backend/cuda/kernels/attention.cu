// The plain routine for attention, and the kernel that verifies cuDNN's.
// They ship as attention.ptx, which scripts/check-cuda regenerates.

// The elements of a head that each lane of a warp has.
constexpr int PER_LANE = 16;

// The sequence that has this place among all the queries. All lanes of a warp must call this.
__device__ Sequence sequence_of(const Attention& a, u64 query) {
    if (!a.is_packed) return Sequence(a, query / a.queries, 0);
    const u32 lane = threadIdx.x % 32;
    for (u64 first = 0, before = 0;; first += 32) {
        const u64 len = first + lane < a.batch ? a.query_lens[first + lane] : a.queries;
        u64 end = len;
        for (u32 step = 1; step < 32; step *= 2) end += __shfl_up_sync(~0u, end, step) * (lane >= step);
        end += before;
        if (const u32 later = __ballot_sync(~0u, end > query)) {
            const u32 owner = __ffs(later) - 1;
            return Sequence(a, first + owner, __shfl_sync(~0u, end - len, owner));
        }
        before = __shfl_sync(~0u, end, 31);
    }
}

__device__ u64 token_of(const Attention& a, u64 sequence, u64 key) {
    return a.page_len ? a.table[sequence * a.table_len + key / a.page_len] * a.page_len + key % a.page_len : sequence * a.keys + key;
}

// A warp finds the results of one query and head. Each lane scores one of 32 keys, and then sums its own elements of their values.
// `T` is the type of the cache.
template <class T> __device__ void attend_as(const Attention& a, u64 row, float (&sums)[PER_LANE]) {
    typedef const typename T::Bits* Values;
    const u32 lane = threadIdx.x % 32;
    const Sequence sequence = sequence_of(a, row / a.heads);
    const bool is_valid = __all_sync(~0u, sequence.has_its_pages(a, lane, 32)) && sequence.is_valid;
    const u32 query = row / a.heads - sequence.start;
    const u64 end = is_valid ? sequence.end_key(a, query) : 0, head = row % a.heads / (a.heads / a.key_heads);
    float most = least_score(), total = 0;
    for (float& sum : sums) sum = 0;
    for (u64 first = sequence.first_key(a, query); first < end; first += 32) {
        // The lanes past the end take the last key again.
        u64 place = (token_of(a, sequence.index, min(first + lane, end - 1)) * a.key_heads + head) * a.dim;
        float score = 0;
        for (u32 i = 0; i < a.dim; i++) score += Elements{(u64)a.q, a.out.kind}.get(row * a.dim + i) * T::widen(Values(a.k)[place + i]);
        score *= a.score_factor();
        float higher = fmaxf(most, score);
        for (int step = 16; step > 0; step /= 2) higher = fmaxf(higher, __shfl_xor_sync(~0u, higher, step));
        float own_weight = expf(score - higher), decay = expf(most - higher);
        most = higher, total *= decay;
        for (float& sum : sums) sum *= decay;
#pragma unroll 1
        for (u32 key = 0; key < min(32ull, end - first); key++) {
            float weight = __shfl_sync(~0u, own_weight, key);
            Values value = Values(a.v) + __shfl_sync(~0u, place, key);
            total += weight;
            for (int i = 0; i < PER_LANE; i++)
                if (lane + 32 * i < a.dim) sums[i] += weight * T::widen(value[lane + 32 * i]);
        }
    }
    for (float& sum : sums) sum = end ? sum / total * a.value_factor() : is_valid ? 0 : not_a_number();
}

// Calls `visit` with the place and the value of each of this lane's results in a row.
template <class Visit> __device__ void attend_row(const Attention& a, u64 row, Visit visit) {
    float sums[PER_LANE];
    if (a.key_scale) attend_as<E4m3>(a, row, sums);
    else a.out.kind == FLOAT ? attend_as<F32>(a, row, sums) : a.out.kind == HALF ? attend_as<F16>(a, row, sums) : attend_as<Bf16>(a, row, sums);
    for (int i = 0; i < PER_LANE; i++)
        if (threadIdx.x % 32 + 32 * i < a.dim) visit(row * a.dim + threadIdx.x % 32 + 32 * i, sums[i]);
}

KERNEL attend(Attention a) {
    EACH(thread, 32 * a.rows()) attend_row(a, thread / 32, [&](u64 place, float value) { a.out.set(place, value); });
}

KERNEL compare_attention(Attention a, Comparison c, u32* wrong) {
    EACH(thread, 32 * c.samples(a.rows())) {
        attend_row(a, c.index(thread / 32, a.rows()), [&](u64 place, float value) {
            if (!c.accepts(a.out.get(place), value, 0)) *wrong = 1;
        });
    }
}
