// ResNet's kernels, for channels-last arrays of floats or, with -DHALF, of halves.
// Each has a thread for each item of `count`. `kernels.rs` has their CPU bodies.

#ifdef HALF
typedef unsigned short Value;
__device__ float widen(Value a) {
    float wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(a));
    return wide;
}
__device__ Value narrow(float a) {
    Value bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(a));
    return bits;
}
__device__ unsigned greater(unsigned a, unsigned b) { return __vmaxs2(a, b); }
#else
typedef float Value;
__device__ float widen(Value a) { return a; }
__device__ Value narrow(float a) { return a; }
__device__ unsigned greater(unsigned a, unsigned b) { return max((int)a, (int)b); }
#endif

#define KERNEL extern "C" __global__ void
#define ITEM(i) \
    size_t i = blockIdx.x * (size_t)blockDim.x + threadIdx.x; \
    if (i >= count) return

// Values move in packets of 16 bytes.
const int WIDTH = 16 / sizeof(Value);
union Packet {
    uint4 bits;
    Value values[WIDTH];
};

// Normalises RGB bytes into cells; see `stem.rs`. An item is a cell.
KERNEL fold_pixels(const unsigned char* __restrict__ pixels, uint4* cells, size_t count) {
    ITEM(i);
    const float mean[] = {0.485f, 0.456f, 0.406f}, deviation[] = {0.229f, 0.224f, 0.225f};
    size_t image = i / (115 * 116);
    unsigned place = i - image * (115 * 116), row = place / 116 - 2, column = place % 116 - 2;
    Packet cell[16 / WIDTH] = {};
    if (row < 112 && column < 112) {
        const unsigned char* square = pixels + ((image * 224 + 2 * row) * 224 + 2 * column) * 3;
#pragma unroll
        for (int c = 0; c < 12; c++) {
            float byte = square[c / 6 * 224 * 3 + c % 6];
            cell[c / WIDTH].values[c % WIDTH] = narrow((byte * (1.0f / 255) - mean[c % 3]) * (1 / deviation[c % 3]));
        }
    }
#pragma unroll
    for (int p = 0; p < 16 / WIDTH; p++) cells[i * (16 / WIDTH) + p] = cell[p].bits;
}

// The maximum over 3×3 with a stride of 2, from 112×112×64 values that are not negative, and so
// compare as integers do. An item is a packet of the result.
KERNEL max_pool(const uint4* __restrict__ x, uint4* y, size_t count) {
    ITEM(i);
    const int PACKETS = 64 / WIDTH;
    size_t image = i / (56 * 56 * PACKETS);
    int place = i - image * (56 * 56 * PACKETS), row = place / PACKETS / 56, column = place / PACKETS % 56;
    x += image * (112 * 112 * PACKETS) + place % PACKETS;
    uint4 most = {};
#pragma unroll
    for (int tap = 0; tap < 9; tap++) {
        uint4 v = x[(max(2 * row + tap / 3 - 1, 0) * 112 + max(2 * column + tap % 3 - 1, 0)) * PACKETS];
        most = make_uint4(greater(most.x, v.x), greater(most.y, v.y), greater(most.z, v.z), greater(most.w, v.w));
    }
    y[i] = most;
}

// The mean over 7×7. An item is a value of the result.
KERNEL mean_pool(const Value* __restrict__ x, Value* y, size_t channels, size_t count) {
    ITEM(i);
    x += i / channels * 49 * channels + i % channels;
    float sum = 0;
#pragma unroll
    for (int pixel = 0; pixel < 49; pixel++) sum += widen(x[pixel * channels]);
    y[i] = narrow(sum / 49);
}

KERNEL to_f32(const Value* x, float* y, size_t count) {
    ITEM(i);
    y[i] = widen(x[i]);
}
