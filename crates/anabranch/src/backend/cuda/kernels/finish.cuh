// The epilogue of a product or a convolution. `plan/plain.rs` mirrors the structs.

enum Activation { IDENTITY, RELU, GELU };

// A batch of row-major matrices.
struct Matrices {
    u64 batch, rows, columns, leading, stride;

    __device__ u64 count() const { return batch * rows * columns; }
    __device__ u64 place(u64 index) const {
        u64 line = index / columns;
        return line / rows * stride + line % rows * leading + index % columns;
    }
};

// What turns a sum into an element of the result. The addresses of missing operands are zero.
struct Finish {
    Matrices result;
    u64 bias_by_row, activation;
    Elements out;
    u64 bias, residual, scales[2];
    float alpha, beta;
};

// Multiplies a sum by the scales of its inputs, if they have any.
__device__ float with_scales(const Finish& f, float sum) {
    return f.scales[0] ? sum * (*(float*)f.scales[0] * *(float*)f.scales[1]) : sum;
}

__device__ float with_addends(const Finish& f, float value, u64 place, u64 bias_place) {
    if (f.residual) value += Elements{f.residual, f.out.kind}.get(place);
    if (f.bias) value += Elements{f.bias, f.out.kind}.get(bias_place);
    return value;
}

__device__ float activate(const Finish& f, float v) {
    if (f.activation == RELU) return v < 0 ? 0 : v;
    if (f.activation == GELU) return v * (0.5f + 0.5f * tanhf(0.7978845608f * (v + 0.044715f * v * v * v)));
    return v;
}

// `value` has been multiplied by alpha and by the scales.
__device__ void store_real(const Finish& f, float value, u64 place, u64 bias_place) {
    if (f.beta != 0) value += f.beta * f.out.get(place);
    f.out.set(place, activate(f, with_addends(f, value, place, bias_place)));
}
