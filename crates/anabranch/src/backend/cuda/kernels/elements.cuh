
// What the kernels of plans share: arrays of any type, and the values and tolerances of a probe.

enum Kind { FLOAT, HALF, BFLOAT, E4M3, E5M2, INT8, INT32 };

struct E4m3 {
    typedef u8 Bits;
    static __device__ float widen(u8 a) {
        return (a & 0x7f) == 0x7f ? F32::widen(~0u) : 256 * F16::widen((a & 0x80) << 8 | (a & 0x7f) << 7);
    }
};

struct E5m2 {
    typedef u8 Bits;
    static __device__ float widen(u8 a) { return F16::widen(a << 8); }
};

// An array whose type is known only at run time.
struct Elements {
    u64 address, kind;

    __device__ u32 bits(u64 i) const {
        return kind == FLOAT || kind == INT32 ? ((u32*)address)[i] : kind <= BFLOAT ? ((u16*)address)[i] : ((u8*)address)[i];
    }
    __device__ void set_bits(u64 i, u32 bits) const {
        if (kind == FLOAT || kind == INT32) ((u32*)address)[i] = bits;
        else if (kind <= BFLOAT) ((u16*)address)[i] = bits;
        else ((u8*)address)[i] = bits;
    }
    // These two are for floats. Only a probe stores an fp8, and that is exact and normal.
    __device__ float get(u64 i) const {
        u32 a = bits(i);
        if (kind <= BFLOAT) return kind == FLOAT ? F32::widen(a) : kind == HALF ? F16::widen(a) : Bf16::widen(a);
        return kind == E4M3 ? E4m3::widen(a) : E5m2::widen(a);
    }
    __device__ void set(u64 i, float a) const {
        if (kind <= BFLOAT) return set_bits(i, kind == FLOAT ? F32::narrow(a) : kind == HALF ? F16::narrow(a) : Bf16::narrow(a));
        set_bits(i, kind == E5M2 ? F16::narrow(a) >> 8 : (a < 0) << 7 | F16::narrow(a / 256) >> 7 & 0x7f);
    }
};

// The values of one operand of a probe. They lie between half of `scale` and all of it, with either sign.
struct Noise {
    u32 salt, mantissa;
    float scale;

    __device__ u32 hash(u64 x) const {
        x = (x + ((u64)salt << 56)) * 0x9E3779B97F4A7C15ull;
        x = (x ^ x >> 31) * 0xBF58476D1CE4E5B9ull;
        return (x ^ x >> 29) * 0x94D049BB133111EBull >> 32;
    }
    // The last digit is set, since an operand of one element with few digits would hide a rounding.
    __device__ float at(u64 place) const {
        return scale * __uint_as_float(0x3f000000 | hash(place) & (0x80000000 | mantissa) | mantissa & -mantissa);
    }
    // For integers.
    __device__ u32 whole_at(u64 place) const { return hash(place) >> 8; }
};

// How closely a probe's result must agree with the plain routine. One element in `step` is compared.
struct Comparison {
    u64 step;
    float rounding, slack;
    Noise old_result;

    __device__ u64 samples(u64 count) const { return (count + step - 1) / step; }
    __device__ u64 index(u64 sample, u64 count) const { return min(sample * step + old_result.hash(sample) % step, count - 1); }
    __device__ bool accepts(float found, float expected, float more) const {
        return fabsf(found - expected) <= rounding * fabsf(expected) + slack + more;
    }
};
