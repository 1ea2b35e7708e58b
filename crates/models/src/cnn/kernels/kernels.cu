// The small CNN's own kernels. mod.rs says what each computes, and launches it with the block that
// its launch bounds name. Images are channels-last. No sum uses atomics, so each has a fixed order.

constexpr int SIDE = 28, PADDED = SIDE + 2, STEM_SIDE = SIDE / 2, POOLED_SIDE = SIDE / 4;
constexpr int NARROW = 32, WIDE = 64, HIDDEN = 128, CLASSES = 10;
// An example's errors: the gradient of each logit, then its share of the loss.
constexpr int ERRORS = CLASSES + 1;
// A pooling window's choice when ReLU lets none of its four values through.
constexpr int NONE = 4;

// ReLU of the largest value plus the bias. The first of equal values is chosen.
__device__ inline float pool(float a, float b, float c, float d, float bias, unsigned char& choice) {
    choice = 0;
    if (b > a) a = b, choice = 1;
    if (c > a) a = c, choice = 2;
    if (d > a) a = d, choice = 3;
    a += bias;
    if (a <= 0.0f) a = 0.0f, choice = NONE;
    return a;
}

// The stem has a block for each image. A lane is a channel, and a warp half a column of outputs.
constexpr int STEM_WARPS = 2 * STEM_SIDE, STEM_THREADS = STEM_WARPS * NARROW;
constexpr int STEM_ROWS = STEM_SIDE / 2;

struct StemThread {
    int channel = threadIdx.x % NARROW, warp = threadIdx.x / NARROW;
    int top = warp / STEM_SIDE * STEM_ROWS, column = warp % STEM_SIDE;

    __device__ int output(int row) const {
        return ((blockIdx.x * STEM_SIDE + top + row) * STEM_SIDE + column) * NARROW + channel;
    }

    // Where the 4×4 pixels under an output start in the padded image.
    __device__ int corner(int row) const { return 2 * (top + row) * PADDED + 2 * column; }
};

__device__ inline void load_padded(const unsigned char* __restrict__ pixels, float* image) {
    for (int i = threadIdx.x; i < PADDED * PADDED; i += STEM_THREADS) {
        int y = i / PADDED - 1, x = i % PADDED - 1;
        bool inside = y >= 0 && y < SIDE && x >= 0 && x < SIDE;
        image[i] = inside ? pixels[(blockIdx.x * SIDE + y) * SIDE + x] * (1.0f / 255.0f) : 0.0f;
    }
    __syncthreads();
}

extern "C" __global__ void __launch_bounds__(STEM_THREADS)
stem_forward(const unsigned char* __restrict__ pixels, const float* __restrict__ parameters,
             float* __restrict__ pooled, unsigned char* __restrict__ choices) {
    __shared__ float image[PADDED * PADDED];
    const StemThread me;
    float weights[10];
#pragma unroll
    for (int tap = 0; tap < 10; tap++) weights[tap] = parameters[tap * NARROW + me.channel];
    load_padded(pixels, image);
#pragma unroll
    for (int row = 0; row < STEM_ROWS; row++) {
        const float* corner = image + me.corner(row);
        float sums[4] = {};
#pragma unroll
        for (int at = 0; at < 4; at++) {
#pragma unroll
            for (int tap = 0; tap < 9; tap++)
                sums[at] += weights[tap] * corner[(at / 2 + tap / 3) * PADDED + at % 2 + tap % 3];
        }
        unsigned char choice;
        pooled[me.output(row)] = pool(sums[0], sums[1], sums[2], sums[3], weights[9], choice);
        choices[me.output(row)] = choice;
    }
}

extern "C" __global__ void __launch_bounds__(STEM_THREADS)
stem_backward(const unsigned char* __restrict__ pixels, const float* __restrict__ d_pooled,
              const unsigned char* __restrict__ choices, float* __restrict__ parts) {
    __shared__ float image[PADDED * PADDED];
    __shared__ float by_warp[STEM_WARPS][10 * NARROW];
    const StemThread me;
    float gradients[STEM_ROWS], sums[10] = {};
    int chosen[STEM_ROWS];
#pragma unroll
    for (int row = 0; row < STEM_ROWS; row++) {
        gradients[row] = d_pooled[me.output(row)];
        chosen[row] = choices[me.output(row)];
    }
    load_padded(pixels, image);
#pragma unroll
    for (int row = 0; row < STEM_ROWS; row++) {
        float gradient = chosen[row] == NONE ? 0.0f : gradients[row];
        const float* corner = image + me.corner(row) + (chosen[row] >> 1 & 1) * PADDED + (chosen[row] & 1);
#pragma unroll
        for (int tap = 0; tap < 9; tap++) sums[tap] += gradient * corner[tap / 3 * PADDED + tap % 3];
        sums[9] += gradient;
    }
#pragma unroll
    for (int tap = 0; tap < 10; tap++) by_warp[me.warp][tap * NARROW + me.channel] = sums[tap];
    __syncthreads();
    if (threadIdx.x < 10 * NARROW) {
        float sum = 0.0f;
        for (int warp = 0; warp < STEM_WARPS; warp++) sum += by_warp[warp][threadIdx.x];
        parts[blockIdx.x * 10 * NARROW + threadIdx.x] = sum;
    }
}

// The second pooling has a block for each image, and a thread for four channels of a window.
constexpr int QUADS = WIDE / 4, WINDOWS = POOLED_SIDE * POOLED_SIDE, POOL_THREADS = WINDOWS * QUADS;

// The thread's channels in one of the four pixels of its window.
__device__ inline int in_window(int at) {
    int window = threadIdx.x / QUADS;
    int y = window / POOLED_SIDE * 2 + at / 2, x = window % POOLED_SIDE * 2 + at % 2;
    return ((blockIdx.x * STEM_SIDE + y) * STEM_SIDE + x) * QUADS + threadIdx.x % QUADS;
}

extern "C" __global__ void __launch_bounds__(POOL_THREADS)
pool_forward(const float4* __restrict__ wide, const float4* __restrict__ biases,
             float4* __restrict__ pooled, uchar4* __restrict__ choices) {
    float4 a = wide[in_window(0)], b = wide[in_window(1)], c = wide[in_window(2)], d = wide[in_window(3)];
    float4 bias = biases[threadIdx.x % QUADS], value;
    uchar4 choice;
    value.x = pool(a.x, b.x, c.x, d.x, bias.x, choice.x);
    value.y = pool(a.y, b.y, c.y, d.y, bias.y, choice.y);
    value.z = pool(a.z, b.z, c.z, d.z, bias.z, choice.z);
    value.w = pool(a.w, b.w, c.w, d.w, bias.w, choice.w);
    pooled[blockIdx.x * POOL_THREADS + threadIdx.x] = value;
    choices[blockIdx.x * POOL_THREADS + threadIdx.x] = choice;
}

// The values whose choice is from `first` to `last`, and zeros.
__device__ inline float4 chosen(float4 value, uchar4 choice, int first, int last) {
    auto keep = [=](float one, int at) { return first <= at && at <= last ? one : 0.0f; };
    return {keep(value.x, choice.x), keep(value.y, choice.y), keep(value.z, choice.z), keep(value.w, choice.w)};
}

extern "C" __global__ void __launch_bounds__(POOL_THREADS)
pool_backward(const float4* __restrict__ d_pooled, const uchar4* __restrict__ choices,
              float4* __restrict__ d_wide, float* __restrict__ bias_parts) {
    __shared__ float4 passed[POOL_THREADS];
    float4 gradient = d_pooled[blockIdx.x * POOL_THREADS + threadIdx.x];
    uchar4 choice = choices[blockIdx.x * POOL_THREADS + threadIdx.x];
#pragma unroll
    for (int at = 0; at < 4; at++) d_wide[in_window(at)] = chosen(gradient, choice, at, at);
    passed[threadIdx.x] = chosen(gradient, choice, 0, 3);
    __syncthreads();
    if (threadIdx.x < WIDE) {
        const float* column = reinterpret_cast<const float*>(passed) + threadIdx.x;
        float sum = 0.0f;
        for (int window = 0; window < WINDOWS; window++) sum += column[window * WIDE];
        bias_parts[blockIdx.x * WIDE + threadIdx.x] = sum;
    }
}

// The head has a block for each example. Groups of threads share the sum over the product's parts,
// and then a warp takes each class.
constexpr int GROUPS = 4;

extern "C" __global__ void __launch_bounds__(GROUPS * HIDDEN)
head(const float* __restrict__ parts, int part_count, const float* __restrict__ parameters,
     const unsigned char* __restrict__ labels, float scale, float* __restrict__ hidden,
     float* __restrict__ d_hidden, float* __restrict__ errors, unsigned char* __restrict__ guesses) {
    __shared__ float sums[GROUPS][HIDDEN], units[HIDDEN], logits[CLASSES];
    const float *weights = parameters + HIDDEN, *biases = weights + CLASSES * HIDDEN;
    const int example = blockIdx.x, unit = threadIdx.x % HIDDEN, group = threadIdx.x / HIDDEN;
    const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, label = labels[example];

    float column[CLASSES];
#pragma unroll
    for (int k = 0; k < CLASSES; k++) column[k] = weights[k * HIDDEN + unit];
    float sum = group == 0 ? parameters[unit] : 0.0f;
#pragma unroll 7
    for (int part = group; part < part_count; part += GROUPS)
        sum += parts[(part * gridDim.x + example) * HIDDEN + unit];
    sums[group][unit] = sum;
    __syncthreads();

    if (group == 0) {
        for (int other = 1; other < GROUPS; other++) sum += sums[other][unit];
        hidden[example * HIDDEN + unit] = units[unit] = sum <= 0.0f ? 0.0f : sum;
    }
    __syncthreads();

    if (warp < CLASSES) {
        float logit = 0.0f;
        for (int first = 0; first < HIDDEN; first += 32)
            logit += weights[warp * HIDDEN + first + lane] * units[first + lane];
        for (int apart = 16; apart > 0; apart /= 2) logit += __shfl_xor_sync(0xffffffff, logit, apart);
        if (lane == 0) logits[warp] = logit + biases[warp];
    }
    __syncthreads();
    if (group > 0) return;

    int guess = 0;
    float top = logits[0], total = 0.0f, labelled = 0.0f, back = 0.0f, odds[CLASSES];
#pragma unroll
    for (int k = 1; k < CLASSES; k++)
        if (logits[k] > top) top = logits[k], guess = k;
#pragma unroll
    for (int k = 0; k < CLASSES; k++) total += odds[k] = expf(logits[k] - top);
    const float inverse = 1.0f / total;
#pragma unroll
    for (int k = 0; k < CLASSES; k++) {
        float error = (odds[k] * inverse - (k == label ? 1.0f : 0.0f)) * scale;
        back += error * column[k];
        if (k == label) labelled = logits[k];
        if (k == unit) errors[example * ERRORS + k] = error;
    }
    d_hidden[example * HIDDEN + unit] = sum <= 0.0f ? 0.0f : back;
    if (unit == 0) {
        errors[example * ERRORS + CLASSES] = (logf(total) + (top - labelled)) * scale;
        guesses[example] = guess;
    }
}

// Sets each of `len` sums to that of `term(example, index)` over the examples. A block of 32×32
// threads takes 32 sums.
template <typename Term>
__device__ inline void sum_over_examples(int examples, int len, float* sums, Term term) {
    __shared__ float partial[32][32];
    const int index = blockIdx.x * 32 + threadIdx.x;
    float sum = 0.0f;
    if (index < len) {
#pragma unroll 4
        for (int example = threadIdx.y; example < examples; example += 32) sum += term(example, index);
    }
    partial[threadIdx.y][threadIdx.x] = sum;
    __syncthreads();
    if (threadIdx.y == 0 && index < len) {
        for (int other = 1; other < 32; other++) sum += partial[other][threadIdx.x];
        sums[index] = sum;
    }
}

extern "C" __global__ void __launch_bounds__(32 * 32)
sum_parts(const float* __restrict__ parts, int examples, int len, float* __restrict__ sums) {
    sum_over_examples(examples, len, sums, [=](int example, int index) { return parts[example * len + index]; });
}

extern "C" __global__ void __launch_bounds__(32 * 32)
head_gradients(const float* __restrict__ hidden, const float* __restrict__ d_hidden,
               const float* __restrict__ errors, int examples, float* __restrict__ gradients) {
    constexpr int BIASES = HIDDEN + CLASSES * HIDDEN;
    sum_over_examples(examples, BIASES + ERRORS, gradients, [=](int example, int index) {
        if (index < HIDDEN) return d_hidden[example * HIDDEN + index];
        if (index >= BIASES) return errors[example * ERRORS + index - BIASES];
        return errors[example * ERRORS + index / HIDDEN - 1] * hidden[example * HIDDEN + index % HIDDEN];
    });
}

extern "C" __global__ void descend(const float* __restrict__ gradients, float* __restrict__ velocities,
                                   float* __restrict__ parameters, float rate, float momentum, int len) {
    const int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= len) return;
    const float parameter = parameters[i], velocity = momentum * velocities[i] + gradients[i];
    velocities[i] = velocity;
    parameters[i] = parameter - rate * velocity;
}
