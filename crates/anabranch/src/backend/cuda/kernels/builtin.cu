// The built-in kernels. They ship as builtin.ptx, which scripts/check-cuda regenerates.
// `backend/cpu/builtin.rs` is their counterpart.

template <class B> union Packet {
    uint4 whole;
    B values[16 / sizeof(B)];
};

// Applies `visit(index, value)` to each element, moving 16 bytes at a time between the unaligned ends.
template <bool Load, bool Store, class B, class Visit> __device__ void sweep(B* data, u64 len, Visit visit) {
    const u32 width = 16 / sizeof(B);
    u64 head = min(len, (16 - (u64)data % 16) % 16 / sizeof(B));
    u64 packets = (len - head) / width;
    uint4* body = (uint4*)(data + head);
#pragma unroll 2
    EACH(p, packets) {
        Packet<B> packet = {};
        if (Load) packet.whole = body[p];
#pragma unroll
        for (u32 i = 0; i < width; i++) visit(head + p * width + i, packet.values[i]);
        if (Store) body[p] = packet.whole;
    }
    if (blockIdx.x == 0 && threadIdx.x < len - packets * width) {
        u64 index = threadIdx.x < head ? threadIdx.x : threadIdx.x + packets * width;
        B value = Load ? data[index] : 0;
        visit(index, value);
        if (Store) data[index] = value;
    }
}

template <class B> __device__ void fill(B* to, u64 len, u64 bits) {
    sweep<false, true>(to, len, [=](u64, B& value) { value = bits; });
}

template <class T> __device__ void sequence(typename T::Bits* to, u64 len, u64 base) {
    sweep<false, true>(to, len, [=](u64 i, typename T::Bits& value) { value = T::plus_index(base, i); });
}

template <class T> __device__ void add(typename T::Bits* to, u64 len, u64 term) {
    sweep<true, true>(to, len, [=](u64, typename T::Bits& value) { value = T::plus(value, term); });
}

// Lowers *least, which starts as all ones. `flip` is all ones to find the greatest.
template <class T> __device__ void extreme(typename T::Bits* of, u64 len, u64 flip, u64* least) {
    typedef typename T::Bits B;
    __shared__ u64 of_warp[8];
    B mine = ~(B)0;
    sweep<true, false>(of, len, [&](u64, B& value) {
        B key = T::key(value, flip);
        mine = key < mine ? key : mine;
    });
    u64 key = mine;
    for (int step = 16; step > 0; step /= 2) key = min(key, __shfl_xor_sync(~0u, key, step));
    if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = key;
    __syncthreads();
    if (threadIdx.x == 0) {
        for (int warp = 1; warp < 8; warp++) key = min(key, of_warp[warp]);
        atomicMin(least, key);
    }
}

#define FILL(B) KERNEL fill_##B(B* to, u64 len, u64 bits) { fill(to, len, bits); }
FILL(u8) FILL(u16) FILL(u32) FILL(u64)

#define NUMBER(T) \
    KERNEL sequence_##T(T::Bits* to, u64 len, u64 base) { sequence<T>(to, len, base); } \
    KERNEL add_##T(T::Bits* to, u64 len, u64 term) { add<T>(to, len, term); } \
    KERNEL extreme_##T(T::Bits* of, u64 len, u64 flip, u64* least) { extreme<T>(of, len, flip, least); }
NUMBER(I8) NUMBER(I16) NUMBER(I32) NUMBER(I64) NUMBER(U8) NUMBER(U16) NUMBER(U32) NUMBER(U64)
NUMBER(F16) NUMBER(Bf16) NUMBER(F32) NUMBER(F64)

// Adds a one-to-one function of each byte and its place to *sum.
KERNEL digest(u8* of, u64 len, u64* sum) {
    u64 mine = 0;
    sweep<true, false>(of, len, [&](u64 index, u8& byte) {
        u64 x = (index << 8 | byte) * 0x9E3779B97F4A7C15ull;
        mine += (x ^ x >> 32) * 0xD6E8FEB86659FD93ull;
    });
    for (int step = 16; step > 0; step /= 2) mine += __shfl_xor_sync(~0u, mine, step);
    if (threadIdx.x % 32 == 0) atomicAdd(sum, mine);
}

KERNEL copy(const u8* from, u8* to, u64 len) {
    u64 packets = ((u64)from | (u64)to) % 16 == 0 ? len / 16 : 0;
    EACH(p, packets) ((uint4*)to)[p] = ((const uint4*)from)[p];
    EACH(i, len - 16 * packets) to[16 * packets + i] = from[16 * packets + i];
}

// The 16 bytes that start `shift` bytes into `low`, and go on in `high`.
__device__ uint4 shifted(uint4 low, uint4 high, u32 shift) {
    u32 w[8] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
    for (int i = 0; i < 6; i++) w[i] = shift & 8 ? w[i + 2] : w[i];
#pragma unroll
    for (int i = 0; i < 5; i++) w[i] = shift & 4 ? w[i + 1] : w[i];
#pragma unroll
    for (int i = 0; i < 4; i++) w[i] = ((u64)w[i + 1] << 32 | w[i]) >> shift % 4 * 8;
    return make_uint4(w[0], w[1], w[2], w[3]);
}

// A whole warp copies one stretch of a block: 128 packets of 16 bytes. Loads and stores are aligned, and stay
// within the block. If the two sides are aligned differently, each stored packet is cut from two loaded ones.
__device__ __forceinline__ void copy_stretch(const u8* from, u8* to, u64 bytes, u64 stretch) {
    u32 lane = threadIdx.x % 32, shift = ((u64)from - (u64)to) % 16;
    u64 head = -(u64)to % 16;
    head = min(bytes, head < shift ? head + 16 : head);
    u64 loads = (bytes - head + shift) / 16, stores = shift && loads ? loads - 1 : loads;
    const uint4* source = (const uint4*)(from + head - shift);
    uint4* destination = (uint4*)(to + head);

    u64 first = 128 * stretch + lane;
    uint4 held[5] = {};
#pragma unroll
    for (int i = 0; i < 5; i++)
        if (first + 32 * i < loads && (i < 4 || (shift && lane == 0))) held[i] = source[first + 32 * i];
    if (shift) {
#pragma unroll
        for (int i = 0; i < 4; i++) {
            // Each thread needs the next one's packet, and the last needs the first one's next packet.
            uint4 next = lane == 0 ? held[i + 1] : held[i];
            next.x = __shfl_sync(~0u, next.x, (lane + 1) % 32);
            next.y = __shfl_sync(~0u, next.y, (lane + 1) % 32);
            next.z = __shfl_sync(~0u, next.z, (lane + 1) % 32);
            next.w = __shfl_sync(~0u, next.w, (lane + 1) % 32);
            held[i] = shifted(held[i], next, shift);
        }
    }
#pragma unroll
    for (int i = 0; i < 4; i++)
        if (first + 32 * i < stores) destination[first + 32 * i] = held[i];

    // Fewer than 32 bytes are left at each end.
    u64 last = head + 16 * stores + lane;
    if (stretch == 0 && lane < head) to[lane] = from[lane];
    if (stretch == 0 && last < bytes) to[last] = from[last];
}

// Each block has `stretches` stretches, and the pairs in use have `total`.
#define COPY_BLOCKS(name, N) \
    struct Pairs##N { u32 blocks[N][2]; }; \
    KERNEL name(const u8* from, u8* to, u64 bytes, u64 stretches, u64 total, Pairs##N pairs) { \
        EACH(thread, 32 * total) { \
            u64 pair = thread / 32 / stretches, stretch = thread / 32 - pair * stretches; \
            copy_stretch(from + pairs.blocks[pair][0] * bytes, to + pairs.blocks[pair][1] * bytes, bytes, stretch); \
        } \
    }
COPY_BLOCKS(copy_few_blocks, 32) COPY_BLOCKS(copy_many_blocks, 504)

// Writes the first `used` bytes of `piece` at `len` places that lie `stride` bytes apart.
struct Piece { u8 bytes[256]; };
KERNEL fill_piece(u8* to, u64 len, u64 stride, u64 used, Piece piece) {
    __shared__ u8 bytes[256];
    bytes[threadIdx.x] = piece.bytes[threadIdx.x];
    __syncthreads();
    EACH(i, len * used) to[i / used * stride + i % used] = bytes[i % used];
}

// Philox4x32-10.
__device__ uint4 philox(u64 block, u64 key) {
    uint4 x = make_uint4(block, block >> 32, 0, 0);
    u32 low = key, high = key >> 32;
#pragma unroll
    for (int round = 0; round < 10; round++) {
        u64 p = (u64)x.x * 0xD2511F53u, q = (u64)x.z * 0xCD9E8D57u;
        x = make_uint4((u32)(q >> 32) ^ x.y ^ low, q, (u32)(p >> 32) ^ x.w ^ high, p);
        low += 0x9E3779B9;
        high += 0xBB67AE85;
    }
    return x;
}

__device__ float unit(u32 word) { return ((word >> 8) + 1) * (1.0f / (1 << 24)); }

template <class Shape> __device__ void draw(float* to, u64 len, u64 key, const u64* counter, Shape shape) {
    u64 first = *counter;
    EACH(block, (len + 3) / 4) {
        uint4 words = philox(first + block, key);
        float4 v = make_float4(unit(words.x), unit(words.y), unit(words.z), unit(words.w));
        shape(v.x, v.y);
        shape(v.z, v.w);
        u64 at = 4 * block;
        if ((u64)to % 16 == 0 && at + 4 <= len) {
            ((float4*)to)[block] = v;
        } else {
            to[at] = v.x;
            if (at + 1 < len) to[at + 1] = v.y;
            if (at + 2 < len) to[at + 2] = v.z;
            if (at + 3 < len) to[at + 3] = v.w;
        }
    }
}

KERNEL uniform(float* to, u64 len, u64 key, const u64* counter) {
    draw(to, len, key, counter, [](float&, float&) {});
}

KERNEL normal(float* to, u64 len, u64 key, const u64* counter, float mean, float deviation) {
    draw(to, len, key, counter, [=](float& a, float& b) {
        float radius = deviation * sqrtf(-2.0f * logf(a)), sine, cosine;
        sincospif(2.0f * b, &sine, &cosine);
        a = mean + radius * cosine;
        b = mean + radius * sine;
    });
}

struct Broadcast {
    u64 len, rank, sizes[8], strides[8];
    float alpha, beta;
};

template <class T, class B> __device__ void broadcast(const Broadcast& shape, const B* a, const B* b, B* c) {
    EACH(i, shape.len) {
        u64 rest = i, at = 0;
#pragma unroll
        for (int d = 0; d < 8; d++) {
            if (d >= shape.rank) break;
            at += rest % shape.sizes[d] * shape.strides[d];
            rest /= shape.sizes[d];
        }
        c[i] = T::narrow(__fmul_rn(shape.alpha, T::widen(a[i])) + __fmul_rn(shape.beta, T::widen(b[at])));
    }
}

// Sums `dy`, seen as [outer, channels, inner], into sums[blockIdx.y, channel], in a fixed order.
// A block takes `width` neighbouring channels, so that its loads are contiguous in either layout.
template <class In, class Out>
__device__ void channel_sums(const typename In::Bits* dy, typename Out::Bits* sums, u64 outer, u64 channels, u64 inner, u32 width) {
    __shared__ float partial[256];
    u32 height = 256 / width;
    u64 channel = (u64)blockIdx.x * width + threadIdx.x % width;
    float sum = 0;
    if (channel < channels) {
#pragma unroll 4
        for (u64 i = blockIdx.y * height + threadIdx.x / width; i < outer * inner; i += gridDim.y * height)
            sum += In::widen(dy[inner == 1 ? i * channels + channel : (i / inner * channels + channel) * inner + i % inner]);
    }
    partial[threadIdx.x] = sum;
    for (u32 step = 128; step >= width; step /= 2) {
        __syncthreads();
        if (threadIdx.x < step) partial[threadIdx.x] += partial[threadIdx.x + step];
    }
    if (threadIdx.x < width && channel < channels) sums[blockIdx.y * channels + channel] = Out::narrow(partial[threadIdx.x]);
}

#define FLOAT(T) \
    KERNEL broadcast_##T(Broadcast shape, const T::Bits* a, const T::Bits* b, T::Bits* c) { \
        broadcast<T>(shape, a, b, c); \
    } \
    KERNEL whole_sums_##T(const T::Bits* dy, T::Bits* sums, u64 outer, u64 channels, u64 inner, u32 width) { \
        channel_sums<T, T>(dy, sums, outer, channels, inner, width); \
    } \
    KERNEL partial_sums_##T(const T::Bits* dy, u32* sums, u64 outer, u64 channels, u64 inner, u32 width) { \
        channel_sums<T, F32>(dy, sums, outer, channels, inner, width); \
    } \
    KERNEL final_sums_##T(const u32* dy, T::Bits* sums, u64 outer, u64 channels, u64 inner, u32 width) { \
        channel_sums<F32, T>(dy, sums, outer, channels, inner, width); \
    }
FLOAT(F32) FLOAT(F16) FLOAT(Bf16)

// One thread holds its stream until the host stores 1 in the pinned word.
KERNEL wait_for_flag(const volatile u32* flag) {
    while (*flag != 1) {}
    __threadfence_system();
}

// It never runs. A graph that holds it makes the driver take memory for kernels' arguments.
struct Ballast { u64 words[500]; };
KERNEL ballast(Ballast) {}
