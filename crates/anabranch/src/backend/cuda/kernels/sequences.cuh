// What the kernels for attention share: their parameter, and which keys each query sees.
// `plan/attention/mod.rs` mirrors the struct.

// The addresses of missing operands are zero, and so is a missing window.
struct Attention {
    u64 batch, queries, keys, heads, key_heads, dim, causal, window, is_packed, page_len, pages, table_len;
    const void *q, *k, *v;
    Elements out;
    const u32 *query_lens, *key_lens, *table;
    // What the elements of a cache in E4M3 are multiplied by.
    const float *key_scale, *value_scale;
    float scale;
    // Into how many parts a sequence's keys may be split, and the workspace for their results.
    u32 parts;
    float* partial;

    __device__ float score_factor() const { return key_scale ? scale * *key_scale : scale; }
    __device__ float value_factor() const { return value_scale ? *value_scale : 1; }
    __device__ u64 rows() const { return (is_packed ? 1 : batch) * queries * heads; }
};

// A sequence whose lengths are out of range is not valid, and has no queries or keys.
struct Sequence {
    // The place of its first query, and how many results it has, in use or not.
    u64 start;
    u32 room;
    u32 index, queries, keys;
    bool is_valid;

    // Packed queries start after `before` others. Those that are left over count as a sequence that uses none.
    __device__ Sequence(const Attention& a, u32 index, u64 before) : index(index) {
        const bool is_rest = index == a.batch;
        queries = is_rest ? 0 : a.query_lens ? a.query_lens[index] : a.queries;
        keys = is_rest ? 0 : a.key_lens ? a.key_lens[index] : a.keys;
        start = a.is_packed ? min(before, a.queries) : index * a.queries;
        room = !a.is_packed ? a.queries : min(is_rest ? a.queries : queries, a.queries - start);
        is_valid = queries <= room && keys <= a.keys;
        if (!is_valid) queries = keys = 0;
    }

    // A query sees the keys from the first up to the end.
    __device__ u32 end_key(const Attention& a, u32 query) const {
        return query >= queries ? 0 : a.causal ? max(keys + query + 1, queries) - queries : keys;
    }
    __device__ u32 first_key(const Attention& a, u32 query) const {
        return a.window ? max(end_key(a, query), (u32)a.window) - a.window : 0;
    }

    // Whether the pages in use exist, as far as one of so many threads looks.
    __device__ bool has_its_pages(const Attention& a, u32 thread, u32 threads) const {
        if (!a.page_len) return true;
        const u32 len = a.page_len, end = (keys + len - 1) / len;
        u32 highest = 0, page = first_key(a, 0) / len + thread;
        const bool has_any = page < end;
#pragma unroll 8
        for (; page < end; page += threads) highest = max(highest, a.table[index * a.table_len + page]);
        return !has_any || highest < a.pages;
    }
};

__device__ float not_a_number() { return F32::widen(0x7fc00000); }
// The least finite number. As the greatest score so far, it gives scores of minus infinity weights of zero.
__device__ float least_score() { return F32::widen(0xff7fffff); }
