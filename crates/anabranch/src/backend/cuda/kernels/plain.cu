// The plain routine for products and convolutions, and the kernels that surround and verify a library's.
// They ship as plain.ptx, which scripts/check-cuda regenerates. `plan/plain.rs` mirrors the structs.

enum Work { PRODUCT, CONVOLUTION, INPUT_GRADIENT, FILTER_GRADIENT };

// Dimensions are in NCHW order whatever the layout. A matrix is an image with one channel.
struct Tensor {
    u64 size[4], step[4];

    __device__ u64 at(u64 n, u64 c, u64 h, u64 w) const { return n * step[0] + c * step[1] + h * step[2] + w * step[3]; }
};

// The sum for one element has a line of terms for each position in a window. Along a line, both
// operands are read at fixed steps.
struct Sum {
    u64 work;
    // `out` is dense: it gives the coordinates of an element's number.
    Tensor a, b, out;
    u64 window[2], line_len, line_step[2];
    u64 stride[2], padding[2], dilation[2], group_inputs, group_outputs;
    // In an input gradient only every `period`th tap meets an input. `Taps` in plain.rs has the rest.
    struct { u64 period, divisor, inverse; } taps[2];
    // How many threads share one sum, which is 1 or 32, and how many of them share one line.
    u64 lanes, line_lanes;
};

// The input position that a tap of the filter reads for an output position. Within the padding it wraps around.
__device__ u64 input_of(const Sum& s, int axis, u64 output, u64 tap) {
    return output * s.stride[axis] + tap * s.dilation[axis] - s.padding[axis];
}

// The output position for which a tap reads an input position, or the largest number if there is none.
__device__ u64 output_of(const Sum& s, int axis, u64 input, u64 tap) {
    u64 reach = tap * s.dilation[axis], padded = input + s.padding[axis];
    return padded >= reach && (padded - reach) % s.stride[axis] == 0 ? (padded - reach) / s.stride[axis] : ~0ull;
}

// The `index`th of the taps that can meet an input position.
__device__ u64 tap_of(const Sum& s, int axis, u64 input, u64 index) {
    const auto& taps = s.taps[axis];
    if (taps.period == 1) return index;
    return (input + s.padding[axis]) / taps.divisor % taps.period * taps.inverse % taps.period + index * taps.period;
}

// Finds where a line starts in `a` and in `b`, and says whether it has any terms.
__device__ bool find_line(const Sum& s, const u64 (&at)[4], u64 row, u64 column, u64& a, u64& b) {
    u64 y, x;
    switch (s.work) {
    case PRODUCT:
        a = s.a.at(at[0], 0, at[2], 0), b = s.b.at(at[0], 0, 0, at[3]);
        return true;
    case CONVOLUTION:
        y = input_of(s, 0, at[2], row), x = input_of(s, 1, at[3], column);
        a = s.a.at(at[0], at[1] / s.group_outputs * s.group_inputs, y, x), b = s.b.at(at[1], 0, row, column);
        return y < s.a.size[2] && x < s.a.size[3];
    case INPUT_GRADIENT: {
        u64 first = at[1] / s.group_inputs * s.group_outputs;
        row = tap_of(s, 0, at[2], row), column = tap_of(s, 1, at[3], column);
        if (row >= s.b.size[2] || column >= s.b.size[3]) return false;
        y = output_of(s, 0, at[2], row), x = output_of(s, 1, at[3], column);
        a = s.a.at(at[0], first, y, x), b = s.b.at(first, at[1] % s.group_inputs, row, column);
        return y < s.a.size[2] && x < s.a.size[3];
    }
    default:
        y = input_of(s, 0, row, at[2]), x = input_of(s, 1, column, at[3]);
        a = s.a.at(0, at[0], row, column), b = s.b.at(0, at[0] / s.group_outputs * s.group_inputs + at[1], y, x);
        return y < s.b.size[2] && x < s.b.size[3];
    }
}

// A sum of floats or one of integers.
struct Total {
    float real;
    u32 whole;
};

// The terms of a line that one thread takes.
struct Share {
    u64 a, b, a_step, b_step, first, step, end;

    template <class A, class B> __device__ void add_to(Total& total) const {
#pragma unroll 4
        for (u64 i = first; i < end; i += step)
            total.real += A::widen(((typename A::Bits*)a)[i * a_step]) * B::widen(((typename B::Bits*)b)[i * b_step]);
    }
    __device__ void add_bytes_to(Total& total) const {
#pragma unroll 4
        for (u64 i = first; i < end; i += step) total.whole += ((signed char*)a)[i * a_step] * ((signed char*)b)[i * b_step];
    }
};

// The sum for element `index`, in an order that the shape alone decides. All its lanes must call this.
__device__ Total sum_for(const Sum& s, Elements a, Elements b, u64 index, u32 lane) {
    u64 at[4];
    for (int d = 0; d < 4; d++) at[d] = index / s.out.step[d] % s.out.size[d];
    u32 width = s.line_lanes, height = s.lanes / width, size = a.kind == FLOAT ? 4 : a.kind <= BFLOAT ? 2 : 1;
    Total total = {};
    for (u64 line = lane / width; line < s.window[0] * s.window[1]; line += height) {
        u64 from_a, from_b;
        if (!find_line(s, at, line / s.window[1], line % s.window[1], from_a, from_b)) continue;
        Share share = {a.address + from_a * size, b.address + from_b * size, s.line_step[0], s.line_step[1], lane % width, width, s.line_len};
        if (a.kind == FLOAT) share.add_to<F32, F32>(total);
        else if (a.kind == HALF) share.add_to<F16, F16>(total);
        else if (a.kind == BFLOAT) share.add_to<Bf16, Bf16>(total);
        else if (a.kind == E4M3) b.kind == E4M3 ? share.add_to<E4m3, E4m3>(total) : share.add_to<E4m3, E5m2>(total);
        else if (a.kind == E5M2) b.kind == E4M3 ? share.add_to<E5m2, E4m3>(total) : share.add_to<E5m2, E5m2>(total);
        else share.add_bytes_to(total);
    }
    for (u32 step = s.lanes / 2; step > 0; step /= 2) {
        total.real += __shfl_xor_sync(~0u, total.real, step);
        total.whole += __shfl_xor_sync(~0u, total.whole, step);
    }
    return total;
}

__device__ u64 bias_place(const Finish& f, u64 index) {
    return !f.bias ? 0 : f.bias_by_row ? index / f.result.columns % f.result.rows : index % f.result.columns;
}

// `total` has been multiplied by alpha.
__device__ void store(const Finish& f, u64 index, Total total) {
    u64 place = f.result.place(index);
    if (f.out.kind == INT32) return f.out.set_bits(place, total.whole + (f.beta == 0 ? 0 : f.out.bits(place)));
    store_real(f, with_scales(f, total.real), place, bias_place(f, index));
}

KERNEL solve(Sum s, Finish f, Elements a, Elements b) {
    EACH(thread, f.result.count() * s.lanes) {
        u64 index = s.lanes == 1 ? thread : thread / 32, lane = thread & (s.lanes - 1);
        Total total = sum_for(s, a, b, index, lane);
        if (lane == 0) store(f, index, {f.alpha * total.real, total.whole});
    }
}

KERNEL finish(Finish f, const u32* sums) { EACH(i, f.result.count()) store(f, i, {F32::widen(sums[i]), sums[i]}); }

KERNEL copy(Elements from, u64 to, u64 len) { EACH(i, len) Elements{to, from.kind}.set_bits(i, from.bits(i)); }

KERNEL widen(Elements from, float* to, u64 len) { EACH(i, len) to[i] = from.get(i); }

// The rest is for probes.

KERNEL noise(Matrices m, Noise noise, Elements to) {
    EACH(i, m.count()) {
        u64 place = m.place(i);
        to.kind >= INT8 ? to.set_bits(place, noise.whole_at(place)) : to.set(place, noise.at(place));
    }
}

KERNEL compare(Sum s, Finish f, Comparison c, Elements a, Elements b, u32* wrong) {
    u64 count = f.result.count();
    EACH(thread, c.samples(count) * s.lanes) {
        u64 sample = s.lanes == 1 ? thread : thread / 32, lane = thread & (s.lanes - 1);
        u64 index = c.index(sample, count), place = f.result.place(index);
        Total total = sum_for(s, a, b, index, lane);
        if (f.out.kind == INT32) {
            if (f.out.bits(place) != total.whole + (f.beta == 0 ? 0 : c.old_result.whole_at(place))) *wrong = 1;
            continue;
        }
        float value = with_addends(f, with_scales(f, f.alpha * total.real) + f.beta * c.old_result.at(place), place, bias_place(f, index));
        // The libraries use the instruction for tanh, which has 11 good bits.
        if (!c.accepts(f.out.get(place), activate(f, value), f.activation == GELU ? fabsf(value) / 2048 : 0)) *wrong = 1;
    }
}

// Sets the result's elements to all ones, as the memory around them is. One that is NaN was never written.
KERNEL erase(Matrices result, Elements out, u32* wrong) {
    EACH(index, result.count()) {
        u64 place = result.place(index);
        if (out.kind != INT32 && isnan(out.get(place))) *wrong = 1;
        out.set_bits(place, ~0u);
    }
}

KERNEL expect_ones(const uint4* memory, u64 len, u32* wrong) {
    EACH(i, len) {
        uint4 words = memory[i];
        if (~(words.x & words.y & words.z & words.w)) *wrong = 1;
    }
}
