// cuRAND's host API: its numbers against those of its device API, their distributions, and its errors. Link with
// -lcurand. With -DON_HOST it uses only generators on the host, which NVIDIA's library runs without a GPU.
#define QUALIFIERS static inline __host__ __device__
#include <curand.h>
#include <curand_kernel.h>

#include "libraries.h"

#ifdef ON_HOST
#define curandCreateGenerator curandCreateGeneratorHost
#define cudaMalloc(pointer, bytes) !(*(void **)(pointer) = malloc(bytes))
#define cudaMemcpy(to, from, bytes, kind) !memcpy(to, from, bytes)
#define cudaFree(pointer) (free(pointer), 0)
#define finish() (puts(failures ? "failed" : "passed"), failures)
#endif

static curandGenerator_t make(curandRngType_t type, unsigned long long seed, unsigned long long offset = 0) {
    curandGenerator_t generator;
    OK(curandCreateGenerator(&generator, type));
    OK(curandSetPseudoRandomGeneratorSeed(generator, seed));
    OK(curandSetGeneratorOffset(generator, offset));
    return generator;
}

template <class T, class... Settings, class... Values>
std::vector<T> draw(curandStatus_t (*generate)(curandGenerator_t, T *, size_t, Settings...), curandGenerator_t generator,
                    size_t count, Values... settings) {
    std::vector<T> numbers(count);
    T *memory;
    OK(cudaMalloc(&memory, count * sizeof(T)));
    OK(generate(generator, memory, count, settings...));
    OK(cudaMemcpy(numbers.data(), memory, count * sizeof(T), cudaMemcpyDeviceToHost));
    OK(cudaFree(memory));
    return numbers;
}

// The numbers come in turn from `sequences` subsequences, `run` at a time.
template <class State> void sequence(curandRngType_t type, size_t sequences, size_t run) {
    unsigned long long seed = dice() * 0x100000001ull + 5, offset = between(0, 1) * (dice() * 64ull + dice());
    curandGenerator_t generator = make(type, seed, offset);
    FOR(call, 3) {
        std::vector<unsigned> numbers = draw(curandGenerate, generator, between(1, 3 * sequences));
        FOR(sample, 10) {
            size_t i = between(0, numbers.size() - 1), at = offset + i;
            State state;
            curand_init(seed, at / run % sequences, at / run / sequences * run + at % run, &state);
            expect(numbers[i] == curand(&state), "the device API's number", __LINE__, type);
        }
        offset += numbers.size();
    }
    OK(curandDestroyGenerator(generator));

    State state;
    auto start = [&] {
        curand_init(seed, 0, 0, &state);
        return make(type, seed);
    };
    float uniform = draw(curandGenerateUniform, start(), 1)[0];
    EXPECT(fabs(uniform - curand_uniform(&state)) < 1e-7);
    std::vector<float> normal = draw(curandGenerateNormal, start(), 2, 1, 2);
    float2 pair = curand_normal2(&state);
    EXPECT(fabs(normal[0] - 1 - 2 * pair.x) < 1e-4 && fabs(normal[1] - 1 - 2 * pair.y) < 1e-4);
    std::vector<double> precise = draw(curandGenerateNormalDouble, start(), 2, 0, 1);
    double2 precise_pair = curand_normal2_double(&state);
    EXPECT(fabs(precise[0] - precise_pair.x) < 1e-9 && fabs(precise[1] - precise_pair.y) < 1e-9);
}

// The mean is within five standard errors, and the variance within a tenth.
template <class T> void has_moments(const std::vector<T> &numbers, double mean, double variance, int line) {
    double sum = 0, squares = 0, count = numbers.size();
    for (T x : numbers) sum += x - mean, squares += (x - mean) * (x - mean);
    expect(fabs(sum / count) < 5 * sqrt(variance / count), "the mean", line);
    expect(fabs(squares / count / variance - 1) < 0.1, "the variance", line);
}

static void distributions(curandRngType_t type) {
    const size_t n = 40000;
    curandGenerator_t generator = make(type, 7), twin = make(type, 7), other = make(type, 8);
    std::vector<float> uniform = draw(curandGenerateUniform, generator, n);
    EXPECT(uniform == draw(curandGenerateUniform, twin, n) && uniform != draw(curandGenerateUniform, other, n));
    EXPECT(uniform != draw(curandGenerateUniform, generator, n));
    for (float x : uniform) EXPECT(x > 0 && x <= 1);
    has_moments(uniform, 0.5, 1 / 12.0, __LINE__);
    has_moments(draw(curandGenerateUniformDouble, generator, n), 0.5, 1 / 12.0, __LINE__);
    has_moments(draw(curandGenerateNormal, generator, n, 3, 2), 3, 4, __LINE__);
    has_moments(draw(curandGenerateNormalDouble, generator, n, -1, 3), -1, 9, __LINE__);
    double mean = exp(0.125), variance = (exp(0.25) - 1) * exp(0.25);
    has_moments(draw(curandGenerateLogNormal, generator, n, 0, 0.5), mean, variance, __LINE__);
    has_moments(draw(curandGenerateLogNormalDouble, generator, n, 0, 0.5), mean, variance, __LINE__);
    for (double rate : {0.5, 30.0, 900.0}) has_moments(draw(curandGeneratePoisson, generator, n, rate), rate, rate, __LINE__);
    for (curandGenerator_t one : {generator, twin, other}) OK(curandDestroyGenerator(one));
}

static void the_host_and_errors() {
    curandGenerator_t host;
    OK(curandCreateGeneratorHost(&host, CURAND_RNG_PSEUDO_DEFAULT));
    std::vector<unsigned> numbers(5000);
    OK(curandGenerate(host, numbers.data(), numbers.size()));
    EXPECT(numbers == draw(curandGenerate, make(CURAND_RNG_PSEUDO_XORWOW, 0), numbers.size()));
    float floats[4];
    unsigned long long wide;
    GIVES(CURAND_STATUS_LENGTH_NOT_MULTIPLE, curandGenerateNormal(host, floats, 3, 0, 1));
    GIVES(CURAND_STATUS_TYPE_ERROR, curandGenerateLongLong(host, &wide, 1));
    GIVES(CURAND_STATUS_TYPE_ERROR, curandSetQuasiRandomGeneratorDimensions(host, 2));
    GIVES(CURAND_STATUS_OUT_OF_RANGE, curandSetGeneratorOrdering(host, CURAND_ORDERING_QUASI_DEFAULT));
    GIVES(CURAND_STATUS_OUT_OF_RANGE, curandGeneratePoisson(host, numbers.data(), 1, -1));
    GIVES(CURAND_STATUS_NOT_INITIALIZED, curandGenerateUniform(nullptr, floats, 1));
    GIVES(CURAND_STATUS_TYPE_ERROR, curandCreateGeneratorHost(&host, curandRngType_t(5)));
}

int main() {
    FOR(pass, 4) {
        sequence<curandStateXORWOW_t>(CURAND_RNG_PSEUDO_DEFAULT, 4096, 1);
        sequence<curandStateMRG32k3a_t>(CURAND_RNG_PSEUDO_MRG32K3A, 81920, 1);
        sequence<curandStatePhilox4_32_10_t>(CURAND_RNG_PSEUDO_PHILOX4_32_10, 65536, 4);
    }
    for (auto type : {CURAND_RNG_PSEUDO_XORWOW, CURAND_RNG_PSEUDO_MRG32K3A, CURAND_RNG_PSEUDO_PHILOX4_32_10}) distributions(type);
    the_host_and_errors();
    return finish();
}
