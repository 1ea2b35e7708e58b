// What the tests of the libraries share: random operands, and their comparison with plain loops.
#pragma once
#include <cuda_runtime.h>
#include <library_types.h>

#include <cmath>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <random>
#include <vector>

static int failures;
static std::mt19937 dice(1);

// A failure does not end the program, so that one run shows them all.
static inline bool expect(bool holds, const char *what, int line, long value = 0) {
    if (!holds && ++failures < 50) printf("line %d: %s (%ld)\n", line, what, value);
    return holds;
}
static inline bool expect_status(int found, int wanted, const char *what, int line) {
    return expect(found == wanted, what, line, found);
}
#define EXPECT(condition) expect(condition, #condition, __LINE__)
#define GIVES(status, ...) expect_status(__VA_ARGS__, status, #__VA_ARGS__, __LINE__)
#define OK(...) GIVES(0, __VA_ARGS__)
#define MATCHES(array, ...) (array).compare(#array, __LINE__, ##__VA_ARGS__)

static inline int between(int least, int most) { return least + dice() % (most - least + 1); }
static inline int finish() {
    OK(cudaDeviceSynchronize());
    puts(failures ? "failed" : "passed");
    return failures != 0;
}

static inline int size_of(cudaDataType type) {
    return type == CUDA_R_64F ? 8 : type == CUDA_R_32F || type == CUDA_R_32I ? 4 : type == CUDA_R_8I ? 1 : 2;
}

// One number of any type. The 16-bit types are right only for values that they hold exactly.
struct Number {
    alignas(8) unsigned char bytes[8];
    Number(cudaDataType type, double value) {
        float single = value;
        uint32_t bits;
        memcpy(&bits, &single, 4);
        if (type == CUDA_R_16BF) bits >>= 16;
        if (type == CUDA_R_16F) bits = (bits >> 16 & 0x8000) | (value ? ((bits & 0x7fffffff) >> 13) - (112 << 10) : 0);
        if (type == CUDA_R_32I || type == CUDA_R_8I) bits = int32_t(value);
        if (type == CUDA_R_64F) memcpy(bytes, &value, 8);
        else memcpy(bytes, &bits, 4);
    }
};

static inline double decode(cudaDataType type, const unsigned char *bytes) {
    union { double f64; float f32; int32_t i32; uint32_t u32; int8_t i8; } x = {0};
    memcpy(&x, bytes, size_of(type));
    if (type == CUDA_R_16BF) x.u32 <<= 16;
    if (type == CUDA_R_16F) {
        int exponent = x.u32 >> 10 & 31, mantissa = x.u32 & 1023;
        return (x.u32 >> 15 ? -1 : 1) * (exponent ? ldexp(1024 + mantissa, exponent - 25) : ldexp(mantissa, -24));
    }
    return type == CUDA_R_64F ? x.f64 : type == CUDA_R_32I ? x.i32 : type == CUDA_R_8I ? x.i8 : x.f32;
}

// Small whole numbers on the device, at a random offset in their allocation, with a copy on the host. A test changes
// the copy as the library should change the device's. The comparison covers gaps and margins too.
struct Array {
    cudaDataType type;
    int offset;
    std::vector<double> host;
    char *allocation;

    Array(cudaDataType type, size_t length, int alignment = 1)
        : type(type), offset(between(0, 3) * alignment), host(offset + length + 3) {
        for (double &value : host) value = between(-3, 3);
        OK(cudaMalloc(&allocation, host.size() * size_of(type)));
        upload();
    }
    Array(const Array &) = delete;
    ~Array() { OK(cudaFree(allocation)); }
    double &operator[](long index) { return host.at(offset + index); }
    double &operator[](int index) { return host.at(offset + index); }
    void *at(long index) const { return allocation + (offset + index) * size_of(type); }
    template <class T> T *as() const { return static_cast<T *>(at(0)); }

    void upload() {
        std::vector<char> bytes(host.size() * size_of(type));
        for (size_t i = 0; i < host.size(); i++) memcpy(&bytes[i * size_of(type)], Number(type, host[i]).bytes, size_of(type));
        OK(cudaMemcpy(allocation, bytes.data(), bytes.size(), cudaMemcpyHostToDevice));
        OK(cudaDeviceSynchronize());
    }
    void compare(const char *name, int line, double tolerance = 0) {
        std::vector<unsigned char> bytes(host.size() * size_of(type));
        OK(cudaDeviceSynchronize());
        OK(cudaMemcpy(bytes.data(), allocation, bytes.size(), cudaMemcpyDeviceToHost));
        tolerance += type == CUDA_R_16BF ? 1e-2 : type == CUDA_R_16F ? 2e-3 : type == CUDA_R_32F ? 1e-5 : 1e-12;
        for (size_t i = 0; i < host.size(); i++) {
            double found = decode(type, &bytes[i * size_of(type)]);
            if (expect(fabs(found - host[i]) <= tolerance * (1 + fabs(host[i])), name, line, long(i) - offset)) continue;
            if (failures < 50) printf("    type %d: %g, not %g\n", type, found, host[i]);
            return;
        }
    }
};

// A batch of column-major matrices with random gaps. Its indices are those after the transposition, if any.
struct Matrices {
    bool transposed;
    int rows, columns, leading, stride, count;
    Array array;
    void **table = nullptr;

    Matrices(cudaDataType type, int m, int n, bool transposed = false, int count = 1, int alignment = 1)
        : transposed(transposed), rows(transposed ? n : m), columns(transposed ? m : n),
          leading((rows / alignment + between(1, 2)) * alignment),
          stride(leading * columns + between(0, 2) * alignment), count(count),
          array(type, size_t(stride) * count, alignment) {}
    ~Matrices() { OK(cudaFree(table)); }
    double &operator()(int i, int j, int batch = 0) {
        return array[batch * stride + (transposed ? j + i * leading : i + j * leading)];
    }
    template <class T> T *as() const { return array.as<T>(); }
    template <class T> T **pointers() {
        std::vector<void *> all;
        for (int i = 0; i < count; i++) all.push_back(array.at(i * stride));
        if (!table) OK(cudaMalloc(&table, count * sizeof(void *)));
        OK(cudaMemcpy(table, all.data(), count * sizeof(void *), cudaMemcpyHostToDevice));
        OK(cudaDeviceSynchronize());
        return reinterpret_cast<T **>(table);
    }
};

#define FOR(index, count) for (int index = 0; index < (count); index++)
