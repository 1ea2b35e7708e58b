// Llama's kernels. `mod.rs` says what each computes, and defines the constants in capitals.
// A block has THREADS threads, and `blockIdx.x` is its row.

#if VALUE_BYTES == 2
// bf16 by its bits, which needs no header and no particular GPU.
typedef unsigned short Value;
__device__ float widen(Value a) { return __uint_as_float((unsigned)a << 16); }
__device__ Value narrow(float a) {
    unsigned bits = __float_as_uint(a);
    return a != a ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
#else
typedef float Value;
__device__ float widen(Value a) { return a; }
__device__ Value narrow(float a) { return a; }
#endif

#define KERNEL extern "C" __global__ void __launch_bounds__(THREADS)
#define INFINITE __uint_as_float(0x7f800000)

const unsigned ALL_LANES = 0xffffffff;
const int WARPS = THREADS / 32, HALF = HEAD_DIM / 2, HEADS = QUERY_HEADS + 2 * KEY_HEADS;

struct Row {
    unsigned token, position, slot;
};

struct Candidate {
    float logit;
    unsigned token;
};

// A vector of LEN values, as the widest packets that divide it. One instruction moves a packet.
template <int LEN>
struct Vector {
    static const int WIDTH = LEN * VALUE_BYTES % 16 == 0 ? 16 / VALUE_BYTES : LEN % 4 == 0 ? 4 : LEN % 2 == 0 ? 2 : 1;
    static const int PACKETS = LEN / WIDTH;
    struct alignas(WIDTH * VALUE_BYTES) Packet {
        Value values[WIDTH];
    };
};
typedef Vector<HIDDEN> State;
typedef Vector<HEAD_DIM> Head;
typedef Vector<INTERMEDIATE> Gates;

// The next kernel may start once each block has let it. A kernel that waits has no `__restrict__` pointer,
// since the library would have to correct its loads, and the driver to compile it again.
#if __CUDA_ARCH__ >= 900
__device__ void let_next_start() { asm volatile("griddepcontrol.launch_dependents;"); }
__device__ void wait_for_earlier() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
#else
__device__ void let_next_start() {}
__device__ void wait_for_earlier() {}
#endif

__device__ float silu(float x) { return x / (1 + expf(-x)); }

// The sum over each group of LANES neighbouring lanes. The whole warp must call this.
template <int LANES>
__device__ float sum_of_lanes(float x) {
#pragma unroll
    for (int step = LANES / 2; step > 0; step /= 2) x += __shfl_xor_sync(ALL_LANES, x, step);
    return x;
}

// Where a head of a slot starts among the keys, and among the values.
__device__ size_t head_at(unsigned slot, int head) { return ((size_t)slot * KEY_HEADS + head) * HEAD_DIM; }

__device__ void copy_state(const State::Packet* from, unsigned row, State::Packet* to) {
    from += (size_t)row * State::PACKETS;
    to += (size_t)blockIdx.x * State::PACKETS;
    for (int p = threadIdx.x; p < State::PACKETS; p += THREADS) to[p] = from[p];
}

KERNEL embed(const Row* __restrict__ rows, const unsigned* __restrict__ likeliest,
             const State::Packet* __restrict__ embedding, State::Packet* x) {
    let_next_start();
    unsigned token = rows[blockIdx.x].token;
    if (token >= VOCABULARY) token = min(likeliest[token - VOCABULARY], VOCABULARY - 1u);
    copy_state(embedding, token, x);
}

KERNEL gather(const unsigned* __restrict__ rows, const State::Packet* __restrict__ x, State::Packet* y) {
    copy_state(x, rows[blockIdx.x], y);
}

KERNEL rms_norm(const State::Packet* __restrict__ x, const State::Packet* __restrict__ weights, State::Packet* y,
                float epsilon) {
    x += (size_t)blockIdx.x * State::PACKETS;
    y += (size_t)blockIdx.x * State::PACKETS;
    float squares = 0;
    for (int p = threadIdx.x; p < State::PACKETS; p += THREADS) {
        State::Packet packet = x[p];
#pragma unroll
        for (int i = 0; i < State::WIDTH; i++) squares += widen(packet.values[i]) * widen(packet.values[i]);
    }

    __shared__ float of_warp[WARPS];
    squares = sum_of_lanes<32>(squares);
    if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = squares;
    __syncthreads();
    float scale = rsqrtf(sum_of_lanes<WARPS>(of_warp[threadIdx.x % WARPS]) / HIDDEN + epsilon);

    for (int p = threadIdx.x; p < State::PACKETS; p += THREADS) {
        State::Packet packet = x[p], weight = weights[p];
#pragma unroll
        for (int i = 0; i < State::WIDTH; i++)
            packet.values[i] = narrow(widen(packet.values[i]) * scale * widen(weight.values[i]));
        y[p] = packet;
    }
}

// `a` and `b` lie half a head apart in a query, a key or a value. `q` is the row's queries.
__device__ void turn_and_store(Row row, const float* frequencies, int head, int pair, float a, float b, Value* q,
                               Value* keys, Value* values) {
    bool is_value = head >= QUERY_HEADS + KEY_HEADS;
    Value* to = head < QUERY_HEADS ? q + head * HEAD_DIM
                                   : (is_value ? values : keys) + head_at(row.slot, (head - QUERY_HEADS) % KEY_HEADS);
    float sin = 0, cos = 1;
    if (!is_value) sincosf(row.position * frequencies[pair], &sin, &cos);
    to[pair] = narrow(a * cos - b * sin);
    to[HALF + pair] = narrow(b * cos + a * sin);
}

// A thread has one such pair.
KERNEL rotate(const Row* __restrict__ rows, const float* __restrict__ frequencies, const Value* __restrict__ qkv,
              Value* q, Value* keys, Value* values) {
    int index = blockIdx.y * THREADS + threadIdx.x, head = index / HALF, pair = index % HALF;
    if (head >= HEADS) return;
    qkv += ((size_t)blockIdx.x * HEADS + head) * HEAD_DIM;
    q += (size_t)blockIdx.x * QUERY_HEADS * HEAD_DIM;
    turn_and_store(rows[blockIdx.x], frequencies, head, pair, widen(qkv[pair]), widen(qkv[HALF + pair]), q, keys, values);
}

// A block has one query, `blockIdx.y`. Its threads form teams, each just wide enough to read a key
// at once. The teams share out the positions, each keeps a running softmax of its own, and those
// are merged at the end. So no score is stored, and any length runs with the same grid.
KERNEL attend(const Row* rows, const unsigned* table, const Value* q, const Value* all_keys, const Value* all_values,
              Value* y) {
    let_next_start();
    wait_for_earlier();
    const int WIDTH = Head::WIDTH, PACKETS = Head::PACKETS;
    const int LANES = PACKETS <= 4 ? 4 : PACKETS <= 8 ? 8 : PACKETS <= 16 ? 16 : 32, TEAMS = THREADS / LANES;
    // A lane has ROUNDS packets of each vector, and loads AHEAD positions before it uses any.
    const int ROUNDS = (PACKETS + LANES - 1) / LANES, AHEAD = 8;
    int lane = threadIdx.x % LANES, team = threadIdx.x / LANES, head = blockIdx.y / (QUERY_HEADS / KEY_HEADS);
    Row row = rows[0];
    size_t start = blockIdx.y * HEAD_DIM;
    // Lanes past the end of a vector read its last packet, and multiply it by a query of zeros.
    auto load = [&](const Value* vector, int round) {
        return ((const Head::Packet*)vector)[min(round * LANES + lane, PACKETS - 1)];
    };

    float query[ROUNDS][WIDTH], sums[ROUNDS][WIDTH] = {}, most = -3e38f, total = 0;
#pragma unroll
    for (int r = 0; r < ROUNDS; r++) {
        Head::Packet packet = load(q + start, r);
        float scale = r * LANES + lane < PACKETS ? 1 / sqrtf(HEAD_DIM) : 0;
#pragma unroll
        for (int i = 0; i < WIDTH; i++) query[r][i] = widen(packet.values[i]) * scale;
    }

    // All teams of a warp go round equally often, since they shuffle together.
    const int WARP_TEAMS = 32 / LANES;
    for (unsigned first = team - team % WARP_TEAMS; first <= row.position; first += AHEAD * TEAMS) {
        unsigned position = first + team % WARP_TEAMS;
        Head::Packet keys[AHEAD][ROUNDS], values[AHEAD][ROUNDS];
#pragma unroll
        for (int a = 0; a < AHEAD; a++) {
            unsigned seen = min(position + a * TEAMS, row.position);
            size_t at = head_at(table[seen / PAGE] * PAGE + seen % PAGE, head);
#pragma unroll
            for (int r = 0; r < ROUNDS; r++) {
                keys[a][r] = load(all_keys + at, r);
                values[a][r] = load(all_values + at, r);
            }
        }
#pragma unroll
        for (int a = 0; a < AHEAD; a++) {
            float score = 0;
#pragma unroll
            for (int i = 0; i < ROUNDS * WIDTH; i++)
                score += query[i / WIDTH][i % WIDTH] * widen(keys[a][i / WIDTH].values[i % WIDTH]);
            score = sum_of_lanes<LANES>(score);
            if (position + a * TEAMS > row.position) score = -INFINITE;

            float raised = fmaxf(most, score), fade = __expf(most - raised), weight = __expf(score - raised);
            most = raised;
            total = total * fade + weight;
#pragma unroll
            for (int i = 0; i < ROUNDS * WIDTH; i++) {
                float& sum = sums[i / WIDTH][i % WIDTH];
                sum = sum * fade + weight * widen(values[a][i / WIDTH].values[i % WIDTH]);
            }
        }
    }

    __shared__ float team_most[TEAMS], team_total[TEAMS], team_sums[TEAMS][ROUNDS * LANES * WIDTH];
    if (lane == 0) team_most[team] = most;
    __syncthreads();
    float overall = most;
    for (int t = 0; t < TEAMS; t++) overall = fmaxf(overall, team_most[t]);
    float fade = __expf(most - overall);
    if (lane == 0) team_total[team] = total * fade;
#pragma unroll
    for (int i = 0; i < ROUNDS * WIDTH; i++)
        team_sums[team][(i / WIDTH * LANES + lane) * WIDTH + i % WIDTH] = sums[i / WIDTH][i % WIDTH] * fade;
    __syncthreads();
    for (int d = threadIdx.x; d < HEAD_DIM; d += THREADS) {
        float sum = 0, weights = 0;
        for (int t = 0; t < TEAMS; t++) sum += team_sums[t][d], weights += team_total[t];
        y[start + d] = narrow(sum / weights);
    }
}

KERNEL swiglu(const Gates::Packet* __restrict__ gate_up, Gates::Packet* y) {
    gate_up += (size_t)blockIdx.x * 2 * Gates::PACKETS;
    y += (size_t)blockIdx.x * Gates::PACKETS;
    for (int p = blockIdx.y * THREADS + threadIdx.x; p < Gates::PACKETS; p += gridDim.y * THREADS) {
        Gates::Packet packet = gate_up[p], up = gate_up[Gates::PACKETS + p];
#pragma unroll
        for (int i = 0; i < Gates::WIDTH; i++)
            packet.values[i] = narrow(silu(widen(packet.values[i])) * widen(up.values[i]));
        y[p] = packet;
    }
}

__device__ Candidate better(Candidate a, Candidate b) {
    return b.logit > a.logit || (b.logit == a.logit && b.token < a.token) ? b : a;
}

// The whole warp must call this.
__device__ Candidate best_of_warp(Candidate best) {
#pragma unroll
    for (int step = 16; step > 0; step /= 2)
        best = better(best, {__shfl_xor_sync(ALL_LANES, best.logit, step), __shfl_xor_sync(ALL_LANES, best.token, step)});
    return best;
}

// A block has one part of a row, `blockIdx.y`.
KERNEL argmax(const Value* logits, Candidate* result) {
    wait_for_earlier();
    const unsigned PART_LEN = (VOCABULARY + PARTS - 1) / PARTS;
    unsigned first = blockIdx.y * PART_LEN, end = min(first + PART_LEN, (unsigned)VOCABULARY);
    logits += (size_t)blockIdx.x * VOCABULARY;
    Candidate best = {-INFINITE, 0};
#pragma unroll 4
    for (unsigned token = first + threadIdx.x; token < end; token += THREADS) {
        float logit = widen(logits[token]);
        best = better(best, {fabsf(logit) < INFINITE ? logit : INFINITE, token});
    }

    __shared__ Candidate of_warp[WARPS];
    best = best_of_warp(best);
    if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = best;
    __syncthreads();
    if (threadIdx.x == 0) {
        for (int warp = 1; warp < WARPS; warp++) best = better(best, of_warp[warp]);
        result[(size_t)blockIdx.x * PARTS + blockIdx.y] = best;
    }
}

// A block is one warp, which takes the best of a row's parts.
KERNEL pick(const Candidate* parts, unsigned* tokens) {
    Candidate best = {-INFINITE, 0};
    for (int part = threadIdx.x; part < PARTS; part += 32) best = better(best, parts[(size_t)blockIdx.x * PARTS + part]);
    best = best_of_warp(best);
    if (threadIdx.x == 0) tokens[blockIdx.x] = fabsf(best.logit) < INFINITE ? best.token : NO_TOKEN;
}
