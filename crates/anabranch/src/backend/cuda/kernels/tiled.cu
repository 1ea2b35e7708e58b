// Attention on tensor cores, for compute capability 8.0. It ships as a PTX file for each size of the cache's elements
// and each longest head, DIM. Those for 16-bit queries are for `bf16`. Replacing that word in the text gives `f16`.
//
// A row is one query of one head. The rows that share a head of keys lie together, and a block takes a run of them,
// so it reads each key once for all. Keys and values pass through a ring in shared memory, in tiles of 64. Each warp
// has 16 of the rows, or, if there are no more than 16, a quarter of each tile. Keys that no row of the block sees are
// never read. `plan/attention/tiled.rs` mirrors the constants.

constexpr u32 THREADS = 128, ROWS = BYTES == 4 ? 16 : 64;
// A slot of the ring has a tile's keys or its values.
constexpr u32 SLOTS = SLOT_BYTES == 8 << 10 ? 6 : SLOT_BYTES == 16 << 10 ? (DIM == 256 ? 5 : 4) : SLOT_BYTES == 32 << 10 ? 3 : 2;
// A part of a sequence has at least so many tiles.
constexpr u32 FEWEST_TILES = 2;
constexpr u32 NO_TOKEN = ~0u;

// In the end the ring's memory takes each warp's rows: their sums, their greatest scores and their total weights.
constexpr u32 STRIDE = DIM + 8, MOST = DIM, TOTAL = DIM + 1;
static_assert(4 * 64 * STRIDE <= SLOTS * SLOT_BYTES);

__device__ float power_of_two(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

// What one block does: some rows of a sequence, on one head of keys, for the keys from `first` up to `end`.
struct Task {
    Sequence sequence;
    u32 key_head, group, first_query, first_head, first, end;

    __device__ u32 query(u32 row) const { return first_query + (first_head + row) / group; }
    // The row's place among all the queries and results.
    __device__ u64 place(const Attention& a, u32 row) const {
        return (sequence.start + query(row)) * a.heads + key_head * group + (first_head + row) % group;
    }
};

// Fills the ring's slots in turn, with a tile's keys and then its values. Each warp copies a quarter.
struct Loader {
    const Attention& a;
    const Task& task;
    // Each lane has one of its warp's keys. Its token is fetched a tile ahead of its use.
    u32 key, token, slot = 0;
    bool has_bad_page = false;

    __device__ Loader(const Attention& a, const Task& task) : a(a), task(task) {
        key = task.first + threadIdx.x / 32 * 16 + threadIdx.x % 16, token = find_token();
    }

    __device__ u32 find_token() {
        if (key >= task.end) return NO_TOKEN;
        if (!a.page_len) return task.sequence.index * a.keys + key;
        const u32 len = a.page_len, page = a.table[task.sequence.index * a.table_len + key / len];
        has_bad_page |= page >= a.pages;
        return page < a.pages ? page * len + key % len : NO_TOKEN;
    }

    __device__ void load(bool is_values) {
        const u32 head_bytes = a.dim * BYTES, token_bytes = a.key_heads * head_bytes;
        const char* start = (const char*)(is_values ? a.v : a.k) + task.key_head * head_bytes;
#pragma unroll
        for (u32 first = 0; first < 16 * CHUNKS; first += 32) {
            constexpr u32 ACROSS = CHUNKS < 32 ? CHUNKS : 32;
            const u32 own = first / CHUNKS + lane() / ACROSS, chunk = first % CHUNKS + lane() % ACROSS, from = __shfl_sync(~0u, token, own);
            const bool exists = 16 * chunk < head_bytes && from != NO_TOKEN;
            start_copy(chunk_at(slot, threadIdx.x / 32 * 16 + own, chunk), start + (exists ? (u64)from * token_bytes + 16 * chunk : 0), exists);
        }
        end_group_of_copies();
        slot = slot + 1 == SLOTS ? 0 : slot + 1;
        if (is_values) key += TILE, token = find_token();
    }

    // Waits for the oldest slot and gives it, once the one that was used last is being filled again.
    template <bool IS_NARROW> __device__ u32 next(bool is_values) {
        wait_for_copies<SLOTS - 2>();
        IS_NARROW ? __syncwarp() : __syncthreads();
        load(is_values == (SLOTS % 2 == 1));
        return slot;
    }
};

// Leaves this warp's rows in shared memory.
template <bool IS_NARROW> __device__ void sum_rows(const Attention& a, const Task& task, Loader& loader) {
    constexpr u32 STEPS = IS_NARROW ? 1 : TILE / 16;
    const u32 lane = ::lane(), warp = threadIdx.x / 32, own_keys = IS_NARROW ? 16 * warp : 0;
    Queries q;
    Sums sums = {};
    u32 first[2], end[2];
    float most[2] = {least_score(), least_score()}, total[2] = {};
#pragma unroll
    for (u32 half = 0; half < 2; half++) {
        const u32 row = (IS_NARROW ? 0 : 16 * warp) + lane / 4 + 8 * half, query = task.query(row);
        first[half] = task.sequence.first_key(a, query), end[half] = min(task.sequence.end_key(a, query), task.end);
        const u32 len = BYTES == 4 ? a.dim : a.dim / 2, *words = (const u32*)a.q + task.place(a, row) * len;
#pragma unroll
        for (u32 i = 0; i < WORDS; i++) q[i / 2][i % 2 * 2 + half] = end[half] && query_word(i) < len ? words[query_word(i)] : 0;
    }
    const float scale = a.score_factor() * 1.44269504f;

    for (u32 tile = task.first; tile < task.end; tile += TILE) {
        u32 slot = loader.next<IS_NARROW>(false), b[4];
        Scores scores[STEPS] = {};
#pragma unroll
        for (u32 pair = 0; pair < CHUNKS / 2; pair++)
#pragma unroll
            for (u32 step = 0; step < STEPS; step++) {
                load_matrices<false>(b, chunk_at(slot, own_keys + 16 * step + lane / 16 * 8 + lane % 8, 2 * pair + lane / 8 % 2));
                add_scores(scores[step], q, pair, b);
            }

#pragma unroll
        for (u32 half = 0; half < 2; half++) {
            const auto score = [&](u32 i) -> float& { return scores[i / 4][i / 2 % 2][2 * half + i % 2]; };
#pragma unroll
            for (u32 i = 0; i < 4 * STEPS; i++) score(i) *= scale;
            if (tile < first[half] || tile + TILE > end[half])
#pragma unroll
                for (u32 i = 0; i < 4 * STEPS; i++) {
                    const u32 key = tile + own_keys + i / 2 * 8 + lane % 4 * 2 + i % 2;
                    if (key < first[half] || key >= end[half]) score(i) = F32::widen(0xff800000);
                }
            float higher = most[half];
#pragma unroll
            for (u32 i = 0; i < 4 * STEPS; i++) higher = fmaxf(higher, score(i));
            for (u32 step = 1; step < 4; step *= 2) higher = fmaxf(higher, __shfl_xor_sync(~0u, higher, step));
            const float decay = power_of_two(most[half] - higher);
            most[half] = higher, total[half] *= decay;
#pragma unroll
            for (u32 i = 0; i < 4 * STEPS; i++) total[half] += score(i) = power_of_two(score(i) - higher);
#pragma unroll
            for (auto& sum : sums) sum[2 * half] *= decay, sum[2 * half + 1] *= decay;
        }

        slot = loader.next<IS_NARROW>(true);
#pragma unroll
        for (u32 step = 0; step < STEPS; step++) add_values(sums, scores[step], slot, own_keys + 16 * step);
    }

    wait_for_copies<0>();
    __syncthreads();
#pragma unroll
    for (u32 half = 0; half < 2; half++) {
        float* row = shared + (16 * warp + lane / 4 + 8 * half) * STRIDE;
#pragma unroll
        for (u32 i = 0; i < DIM / 4; i++) row[sum_column(i / 2, i % 2)] = sums[i / 2][2 * half + i % 2];
        for (u32 step = 1; step < 4; step *= 2) total[half] += __shfl_xor_sync(~0u, total[half], step);
        if (lane % 4 == 0) row[MOST] = most[half], row[TOTAL] = total[half];
    }
}

// Finds the packed sequence that has this run of rows, and makes `run` count from that sequence's first.
// Sequence `s` has the runs from `s + before * group / ROWS` on, which are enough whatever the lengths.
__device__ Sequence find_packed(const Attention& a, u32& run) {
    __shared__ u64 lens_of_warp[THREADS / 32], found[3];
    const u32 share = a.batch / THREADS + 1, begin = threadIdx.x * share, group = a.heads / a.key_heads;
    const auto len = [&](u32 index) { return index < a.batch ? a.query_lens[index] : 0; };
    u64 own = 0;
    for (u32 i = 0; i < share; i++) own += len(begin + i);
    u64 before = own;
    for (u32 step = 1; step < 32; step *= 2) before += __shfl_up_sync(~0u, before, step) * (threadIdx.x % 32 >= step);
    if (threadIdx.x % 32 == 31) lens_of_warp[threadIdx.x / 32] = before;
    __syncthreads();
    before -= own;
    for (u32 warp = 0; warp < threadIdx.x / 32; warp++) before += lens_of_warp[warp];
    const auto first_run = [&](u32 index, u64 before) { return index + min(before, a.queries) * group / ROWS; };
    for (u32 index = begin; index < begin + share && index <= a.batch; before += len(index++))
        if (first_run(index, before) <= run && (index == a.batch || run < first_run(index + 1, before + len(index))))
            found[0] = index, found[1] = before, found[2] = first_run(index, before);
    __syncthreads();
    run -= found[2];
    return Sequence(a, found[0], found[1]);
}

// The workspace has each part's results, then the logarithms of their total weights, and then how many parts each row has.
__device__ float* logarithms(const Attention& a) { return a.partial + a.rows() * a.parts * a.dim; }
__device__ u32* part_counts(const Attention& a) { return (u32*)(logarithms(a) + a.rows() * a.parts); }

__device__ void store(const Attention& a, u64 place, u32 column, float4 x) {
    const u64 index = (place * a.dim + column) / 4;
    if (BYTES == 4) ((float4*)a.out.address)[index] = x;
    else ((uint2*)a.out.address)[index] = {pack(x.x, x.y), pack(x.z, x.w)};
}
__device__ void add_scaled(float4& sum, float weight, float4 x) {
    sum.x += weight * x.x, sum.y += weight * x.y, sum.z += weight * x.z, sum.w += weight * x.w;
}

// There is a block for each run of rows, part and head of keys. The head changes fastest, so that neighbours read whole tokens.
extern "C" __global__ void __launch_bounds__(THREADS, DIM == 256 || BYTES == 4 ? 2 : 3) attend_in_tiles(const __grid_constant__ Attention a) {
    const u32 key_heads = a.key_heads, group = (u32)a.heads / key_heads, part = blockIdx.x / key_heads % a.parts;
    u32 run = blockIdx.x / key_heads / a.parts;
    const u32 runs = (a.queries * group + ROWS - 1) / ROWS, index = a.is_packed ? 0 : run / runs;
    run -= index * runs;
    const Sequence sequence = a.is_packed ? find_packed(a, run) : Sequence(a, index, 0);
    const auto rows_among = [&](u32 queries) { return min(max(queries * group, run * ROWS) - run * ROWS, ROWS); };
    const u32 rows = rows_among(sequence.room), used = rows_among(sequence.queries);
    Task task{sequence, blockIdx.x % key_heads, group, run * ROWS / group, run * ROWS % group};

    const u32 first = sequence.first_key(a, task.first_query), end = used ? sequence.end_key(a, task.query(used - 1)) : first;
    const u32 tiles = (end - first + TILE - 1) / TILE, tiles_of_part = max((tiles + a.parts - 1) / a.parts, FEWEST_TILES);
    const u32 parts = max((tiles + tiles_of_part - 1) / tiles_of_part, 1u);
    if (part >= parts || !rows) return;
    task.first = first + part * tiles_of_part * TILE, task.end = min(task.first + tiles_of_part * TILE, end);

    Loader loader(a, task);
#pragma unroll 1
    for (u32 slot = 0; slot < SLOTS - 1; slot++) loader.load(slot % 2);
    // The parts of a lone query read all its pages between them, and a NaN in one spreads when they are joined.
    const bool is_lone = sequence.room == 1 && used, is_narrow = ROWS == 16 || used <= 16;
    const bool has_pages = is_lone || sequence.has_its_pages(a, threadIdx.x, THREADS);
    is_narrow ? sum_rows<true>(a, task, loader) : sum_rows<false>(a, task, loader);
    const bool is_valid = __syncthreads_and(has_pages && !loader.has_bad_page) && sequence.is_valid;

    for (u32 item = threadIdx.x; item < rows * (DIM / 4); item += THREADS) {
        const u32 row = item / (DIM / 4), column = item % (DIM / 4) * 4;
        if (column >= a.dim) continue;
        const u64 place = task.place(a, row);
        const bool sees_keys = sequence.end_key(a, task.query(row)), is_split = sees_keys && parts > 1;
        if (a.parts > 1 && part == 0 && column == 0) part_counts(a)[place] = is_split ? parts : 0;
        if (!sees_keys) {
            const float blank = is_valid ? 0 : not_a_number();
            if (part == 0) store(a, place, column, {blank, blank, blank, blank});
            continue;
        }
        const u32 copies = is_narrow ? THREADS / 32 : 1;
        const float* own = shared + row * STRIDE;
        float most = least_score(), total = 0;
        float4 sum = {}, result = {};
        for (u32 i = 0; i < copies; i++) most = fmaxf(most, own[16 * i * STRIDE + MOST]);
        for (u32 i = 0; i < copies; i++, own += 16 * STRIDE) {
            const float weight = power_of_two(own[MOST] - most);
            total += weight * own[TOTAL], add_scaled(sum, weight, *(const float4*)(own + column));
        }
        // A part may have no key that the row sees.
        add_scaled(result, !is_valid ? not_a_number() : is_split && total == 0 ? 0 : a.value_factor() / total, sum);
        if (!is_split) {
            store(a, place, column, result);
            continue;
        }
        *(float4*)(a.partial + (place * a.parts + part) * a.dim + column) = result;
        if (column == 0) logarithms(a)[place * a.parts + part] = most + log2f(total);
    }
}

// A warp joins the parts of 32 elements of a row. Each quarter of it takes every fourth part.
KERNEL join_parts(Attention a) {
    constexpr u32 AT_ONCE = 9;
    const u32 lane = ::lane();
    EACH(thread, a.rows() * DIM) {
        const u64 place = thread / DIM;
        const u32 parts = part_counts(a)[place], column = thread % DIM / 32 * 32 + lane % 8 * 4;
        if (!parts) continue;
        float most = least_score(), total = 0;
        float4 sum = {}, result = {};
        const auto add = [&](float other_most, float other_total, float4 other) {
            const float higher = fmaxf(most, other_most), decay = power_of_two(most - higher), weight = power_of_two(other_most - higher);
            sum = {decay * sum.x, decay * sum.y, decay * sum.z, decay * sum.w}, add_scaled(sum, weight, other);
            most = higher, total = decay * total + weight * other_total;
        };
        for (u32 first = lane / 8; first < parts; first += 4 * AT_ONCE) {
            float logarithm[AT_ONCE];
            float4 sums[AT_ONCE];
#pragma unroll
            for (u32 i = 0; i < AT_ONCE; i++) {
                const u64 part = place * a.parts + min(first + 4 * i, parts - 1);
                logarithm[i] = logarithms(a)[part], sums[i] = *(const float4*)(a.partial + part * a.dim + min(column, (u32)a.dim - 4));
            }
#pragma unroll
            for (u32 i = 0; i < AT_ONCE; i++)
                if (first + 4 * i < parts) add(logarithm[i], 1, sums[i]);
        }
        for (u32 step = 8; step < 32; step *= 2) {
            const auto other = [&](float x) { return __shfl_xor_sync(~0u, x, step); };
            add(other(most), other(total), {other(sum.x), other(sum.y), other(sum.z), other(sum.w)});
        }
        add_scaled(result, 1 / total, sum);
        if (lane < 8 && column < a.dim) store(a, place, column, result);
    }
}
