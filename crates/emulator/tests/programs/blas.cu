// cuBLAS against plain loops, at random shapes, strides and offsets. Link with -lcublas.
#include <cublas_v2.h>

#include <tuple>
#include <type_traits>

#include "libraries.h"

static cublasHandle_t handle;
static cudaStream_t stream;

template <class T> constexpr bool is_single = std::is_same<T, float>::value;
template <class T> constexpr cudaDataType type_of = is_single<T> ? CUDA_R_32F : CUDA_R_64F;
template <class S, class D> S pick(float, S single, D) { return single; }
template <class S, class D> D pick(double, S, D twice) { return twice; }
#define BLAS(name, ...) OK(pick(T(), cublasS##name, cublasD##name)(handle, __VA_ARGS__))

static cublasOperation_t op(bool transposed) { return transposed ? CUBLAS_OP_T : CUBLAS_OP_N; }
static cublasFillMode_t fill(bool upper) { return upper ? CUBLAS_FILL_MODE_UPPER : CUBLAS_FILL_MODE_LOWER; }
static bool coin() { return dice() & 1; }

struct Vector {
    int length, step;
    Array array;
    Vector(cudaDataType type, int length, bool may_go_back = true)
        : length(length), step(between(1, 3) * (may_go_back && coin() ? -1 : 1)), array(type, length * 3) {}
    double &operator[](int i) { return array[step > 0 ? i * step : (i + 1 - length) * step]; }
    template <class T> T *as() const { return array.as<T>(); }
};
#define V(vector) vector.as<T>(), vector.step
#define M(matrix) matrix.as<T>(), matrix.leading

// Alpha and beta, on the host or on the device.
struct Factors {
    Array device;
    double alpha = device[0], beta = device[1];
    Number numbers[2];
    bool on_device;
    Factors(cudaDataType type, bool on_device = coin())
        : device(type, 2), numbers{{type, alpha}, {type, beta}}, on_device(on_device) {
        OK(cublasSetPointerMode(handle, on_device ? CUBLAS_POINTER_MODE_DEVICE : CUBLAS_POINTER_MODE_HOST));
    }
    ~Factors() { OK(cublasSetPointerMode(handle, CUBLAS_POINTER_MODE_HOST)); }
    template <class T> const T *get(int i) { return (const T *)(on_device ? device.at(i) : numbers[i].bytes); }
};
#define ALPHA f.get<T>(0)
#define BETA f.get<T>(1)

struct Product {
    int m, n, k, count;
    Matrices a, b, c;
    Factors f;
    Product(cudaDataType in, cudaDataType out, cudaDataType scale, int count, int most, bool on_device = coin(), int unit = 1)
        : m(between(1, most) * unit), n(between(1, most) * unit), k(between(in == CUDA_R_8I, most) * unit), count(count),
          a(in, m, k, coin() || in == CUDA_R_8I, count, unit), b(in, k, n, coin() && in != CUDA_R_8I, count, unit),
          c(out, m, n, false, count, unit), f(scale, on_device) {
        FOR(batch, count) FOR(i, m) FOR(j, n) {
            double sum = 0;
            FOR(l, k) sum += a(i, l, batch) * b(l, j, batch);
            c(i, j, batch) = f.alpha * sum + f.beta * c(i, j, batch);
        }
    }
};
#define SHAPE op(p.a.transposed), op(p.b.transposed), p.m, p.n, p.k

// Where tensor cores may be used, the pointers in a table must be multiples of 16 bytes.
static const int table_unit = 8;

template <class T, class F, class G, class H> void products(cudaDataType type, int most, F plain, G strided, H batched) {
    FOR(form, 3) {
        int unit = form == 2 && type == CUDA_R_16F ? table_unit : 1;
        Product p(type, type, type, form ? between(1, 4) : 1, most / unit, coin(), unit);
        const T *alpha = p.f.get<T>(0), *beta = p.f.get<T>(1);
        if (form == 0) OK(plain(handle, SHAPE, alpha, M(p.a), M(p.b), beta, M(p.c)));
        if (form == 1) OK(strided(handle, SHAPE, alpha, M(p.a), p.a.stride, M(p.b), p.b.stride, beta, M(p.c), p.c.stride, p.count));
        if (form == 2)
            OK(batched(handle, SHAPE, alpha, p.a.pointers<T>(), p.a.leading, p.b.pointers<T>(), p.b.leading, beta,
                       p.c.pointers<T>(), p.c.leading, p.count));
        MATCHES(p.c.array);
    }
}

static void mixed_products(cudaDataType in, cudaDataType out, cudaDataType scale, cublasComputeType_t compute) {
    FOR(form, 4) {
        if (form == 3 && compute != CUBLAS_COMPUTE_32F) continue;
        int unit = in == CUDA_R_8I ? 16 : form == 2 ? table_unit : 1;
        Product p(in, out, scale, form == 1 || form == 2 ? between(1, 3) : 1, unit > 1 ? 3 : 20, coin(), unit);
        const void *alpha = p.f.get<void>(0), *beta = p.f.get<void>(1);
#define X(matrix) matrix.as<void>(), matrix.array.type, matrix.leading
#define XS(matrix) matrix.pointers<void>(), matrix.array.type, matrix.leading
        auto any = CUBLAS_GEMM_DEFAULT;
        if (form == 0) OK(cublasGemmEx(handle, SHAPE, alpha, X(p.a), X(p.b), beta, X(p.c), compute, any));
        if (form == 1)
            OK(cublasGemmStridedBatchedEx(handle, SHAPE, alpha, X(p.a), p.a.stride, X(p.b), p.b.stride, beta, X(p.c),
                                          p.c.stride, p.count, compute, any));
        if (form == 2) OK(cublasGemmBatchedEx(handle, SHAPE, alpha, XS(p.a), XS(p.b), beta, XS(p.c), p.count, compute, any));
        if (form == 3) OK(cublasSgemmEx(handle, SHAPE, p.f.get<float>(0), X(p.a), X(p.b), p.f.get<float>(1), X(p.c)));
        MATCHES(p.c.array);
    }
}

static void grouped_products() {
#if CUBLAS_VERSION >= 120500
    Product p(CUDA_R_32F, CUDA_R_32F, CUDA_R_32F, 2, 20, false), q(CUDA_R_32F, CUDA_R_32F, CUDA_R_32F, 1, 20, false);
    void *host[] = {p.a.array.at(0), p.a.array.at(p.a.stride), q.a.array.at(0), p.b.array.at(0), p.b.array.at(p.b.stride),
                    q.b.array.at(0), p.c.array.at(0), p.c.array.at(p.c.stride), q.c.array.at(0)};
    float **table;
    OK(cudaMalloc(&table, sizeof host));
    OK(cudaMemcpyAsync(table, host, sizeof host, cudaMemcpyHostToDevice, stream));
    cublasOperation_t ta[] = {op(p.a.transposed), op(q.a.transposed)}, tb[] = {op(p.b.transposed), op(q.b.transposed)};
    int m[] = {p.m, q.m}, n[] = {p.n, q.n}, k[] = {p.k, q.k}, sizes[] = {2, 1};
    int lda[] = {p.a.leading, q.a.leading}, ldb[] = {p.b.leading, q.b.leading}, ldc[] = {p.c.leading, q.c.leading};
    float alpha[] = {float(p.f.alpha), float(q.f.alpha)}, beta[] = {float(p.f.beta), float(q.f.beta)};
    OK(cublasSgemmGroupedBatched(handle, ta, tb, m, n, k, alpha, table, lda, table + 3, ldb, beta, table + 6, ldc, 2, sizes));
    MATCHES(p.c.array), MATCHES(q.c.array);
    OK(cudaFree(table));
#endif
}

template <class T> void vectors() {
    int n = between(1, 200);
    Vector x(type_of<T>, n), y(type_of<T>, n), z(type_of<T>, n, false);
    double dot = 0, squares = 0, sum = 0;
    int greatest = 0, least = 0, index;
    FOR(i, n) {
        dot += x[i] * y[i], squares += z[i] * z[i], sum += fabs(z[i]);
        if (fabs(z[i]) > fabs(z[greatest])) greatest = i;
        if (fabs(z[i]) < fabs(z[least])) least = i;
    }
    T result;
    int64_t wide = -1;
    BLAS(dot, n, V(x), V(y), &result), EXPECT(result == dot);
    BLAS(asum, n, V(z), &result), EXPECT(result == sum);
    BLAS(nrm2, n, V(z), &result), EXPECT(fabs(result - sqrt(squares)) < 1e-4);
    OK(cublasDotEx(handle, n, x.as<T>(), type_of<T>, x.step, y.as<T>(), type_of<T>, y.step, &result, type_of<T>, type_of<T>));
    EXPECT(result == dot);
    OK(pick(T(), cublasIsamax, cublasIdamax)(handle, n, V(z), &index)), EXPECT(index == greatest + 1);
    OK(pick(T(), cublasIsamin_64, cublasIdamin_64)(handle, n, V(z), &wide)), EXPECT(wide == least + 1);
    BLAS(asum, 0, V(z), &result), EXPECT(result == 0);
    {
        Factors on_device(type_of<T>, true);
        Array out(type_of<T>, 1);
        BLAS(dot, n, V(x), V(y), out.as<T>());
        out[0] = dot;
        MATCHES(out);
    }
    Factors f(type_of<T>);
    BLAS(axpy, n, ALPHA, V(x), V(y));
    FOR(i, n) y[i] += f.alpha * x[i];
    BLAS(scal, n, BETA, V(z));
    FOR(i, n) z[i] *= f.beta;
    BLAS(rot, n, V(x), V(z), ALPHA, BETA);
    FOR(i, n) std::tie(x[i], z[i]) = std::make_pair(f.alpha * x[i] + f.beta * z[i], f.alpha * z[i] - f.beta * x[i]);
    BLAS(swap, n, V(x), V(y));
    FOR(i, n) std::swap(x[i], y[i]);
    MATCHES(x.array), MATCHES(y.array), MATCHES(z.array);
    BLAS(copy, n, V(x), V(z));
    FOR(i, n) z[i] = x[i];
    MATCHES(z.array);
}

static void half_vectors() {
    int n = between(1, 50);
    Vector x(CUDA_R_16F, n, false), y(CUDA_R_16F, n, false);
    float alpha = 2;
    OK(cublasAxpyEx(handle, n, &alpha, CUDA_R_32F, x.as<void>(), CUDA_R_16F, x.step, y.as<void>(), CUDA_R_16F, y.step, CUDA_R_32F));
    OK(cublasScalEx(handle, n, &alpha, CUDA_R_32F, x.as<void>(), CUDA_R_16F, x.step, CUDA_R_32F));
    double squares = 0;
    FOR(i, n) y[i] += 2 * x[i], x[i] *= 2, squares += x[i] * x[i];
    Number norm(CUDA_R_16F, 0);
    OK(cublasNrm2Ex(handle, n, x.as<void>(), CUDA_R_16F, x.step, norm.bytes, CUDA_R_16F, CUDA_R_32F));
    EXPECT(fabs(decode(CUDA_R_16F, norm.bytes) - sqrt(squares)) < 0.05);
    MATCHES(x.array), MATCHES(y.array);
}

template <class T> void general_matrices() {
    int m = between(1, 40), n = between(1, 40), count = between(1, 3);
    Factors f(type_of<T>);
    Matrices a(type_of<T>, m, n, coin()), b(type_of<T>, m, n, coin()), c(type_of<T>, m, n), d(type_of<T>, m, n);
    Vector x(type_of<T>, n), y(type_of<T>, m);
    BLAS(geam, op(a.transposed), op(b.transposed), m, n, ALPHA, M(a), BETA, M(b), M(c));
    FOR(i, m) FOR(j, n) c(i, j) = f.alpha * a(i, j) + f.beta * b(i, j);
    BLAS(ger, m, n, ALPHA, V(y), V(x), M(c));
    FOR(i, m) FOR(j, n) c(i, j) += f.alpha * y[i] * x[j];
    bool left = coin();
    BLAS(dgmm, left ? CUBLAS_SIDE_LEFT : CUBLAS_SIDE_RIGHT, m, n, M(c), (left ? y : x).as<T>(), (left ? y : x).step, M(d));
    FOR(i, m) FOR(j, n) d(i, j) = c(i, j) * (left ? y[i] : x[j]);
    BLAS(gemv, op(a.transposed), a.rows, a.columns, ALPHA, M(a), V(x), BETA, V(y));
    FOR(i, m) {
        y[i] *= f.beta;
        FOR(j, n) y[i] += f.alpha * a(i, j) * x[j];
    }
    MATCHES(c.array), MATCHES(d.array), MATCHES(y.array);

    Matrices as(type_of<T>, m, n, coin(), count), xs(type_of<T>, n, 1, false, count), ys(type_of<T>, m, 1, false, count);
    if (coin())
        BLAS(gemvStridedBatched, op(as.transposed), as.rows, as.columns, ALPHA, M(as), as.stride, xs.as<T>(), 1, xs.stride,
             BETA, ys.as<T>(), 1, ys.stride, count);
    else
        BLAS(gemvBatched, op(as.transposed), as.rows, as.columns, ALPHA, as.pointers<T>(), as.leading, xs.pointers<T>(), 1,
             BETA, ys.pointers<T>(), 1, count);
    FOR(batch, count) FOR(i, m) {
        ys(i, 0, batch) *= f.beta;
        FOR(j, n) ys(i, 0, batch) += f.alpha * as(i, j, batch) * xs(j, 0, batch);
    }
    MATCHES(ys.array);
}

// One triangle of a square matrix, in full or packed storage.
struct Triangle : Matrices {
    bool upper = coin(), packed;
    Triangle(cudaDataType type, int n, bool packed) : Matrices(type, n, n), packed(packed) {}
    bool has(int i, int j) { return upper ? i <= j : i >= j; }
    double &operator()(int i, int j) {
        if (!has(i, j)) std::swap(i, j);
        return packed ? array[i + (upper ? j * (j + 1) : j * (2 * rows - j - 1)) / 2] : Matrices::operator()(i, j);
    }
};

template <class T> void symmetric_matrices(bool packed) {
    int n = between(1, 30), k = between(1, 30);
    Factors f(type_of<T>);
    Triangle s(type_of<T>, n, packed);
    Vector x(type_of<T>, n), y(type_of<T>, n);
    auto uplo = fill(s.upper);
    if (packed) BLAS(spr, uplo, n, ALPHA, V(x), s.as<T>()), BLAS(spr2, uplo, n, BETA, V(x), V(y), s.as<T>());
    else BLAS(syr, uplo, n, ALPHA, V(x), M(s)), BLAS(syr2, uplo, n, BETA, V(x), V(y), M(s));
    FOR(i, n) FOR(j, i + 1) s(i, j) += f.alpha * x[i] * x[j] + f.beta * (x[i] * y[j] + y[i] * x[j]);
    if (packed) BLAS(spmv, uplo, n, ALPHA, s.as<T>(), V(x), BETA, V(y));
    else BLAS(symv, uplo, n, ALPHA, M(s), V(x), BETA, V(y));
    FOR(i, n) {
        y[i] *= f.beta;
        FOR(j, n) y[i] += f.alpha * s(i, j) * x[j];
    }
    MATCHES(s.array), MATCHES(y.array);
    if (packed) return;

    bool left = coin(), transposed = coin();
    Matrices b(type_of<T>, left ? n : k, left ? k : n), c(type_of<T>, b.rows, b.columns);
    BLAS(symm, left ? CUBLAS_SIDE_LEFT : CUBLAS_SIDE_RIGHT, uplo, b.rows, b.columns, ALPHA, M(s), M(b), BETA, M(c));
    FOR(i, b.rows) FOR(j, b.columns) {
        c(i, j) *= f.beta;
        FOR(l, n) c(i, j) += f.alpha * (left ? s(i, l) * b(l, j) : b(i, l) * s(l, j));
    }
    Matrices u(type_of<T>, n, k, transposed), v(type_of<T>, n, k, transposed);
    BLAS(syrk, uplo, op(transposed), n, k, ALPHA, M(u), BETA, M(s));
    BLAS(syr2k, uplo, op(transposed), n, k, ALPHA, M(u), M(v), BETA, M(s));
    BLAS(syrkx, uplo, op(transposed), n, k, ALPHA, M(v), M(v), BETA, M(s));
    FOR(i, n) FOR(j, i + 1) FOR(step, 3) {
        s(i, j) *= f.beta;
        FOR(l, k) s(i, j) += f.alpha * (step == 0 ? u(i, l) * u(j, l) : step == 1 ? u(i, l) * v(j, l) + v(i, l) * u(j, l) : v(i, l) * v(j, l));
    }
    MATCHES(c.array), MATCHES(s.array);
}

// Each solve undoes a product.
template <class T> void triangular_matrices(bool packed) {
    int n = between(1, 6), k = between(1, 20);
    bool unit = coin(), transposed = coin(), left = coin();
    Triangle t(type_of<T>, n, packed);
    FOR(i, n) t(i, i) = coin() ? 4 : -2;
    t.array.upload();
    auto at = [&](int i, int j) {
        if (transposed) std::swap(i, j);
        return i == j && unit ? 1 : t.has(i, j) ? t(i, j) : 0;
    };
#define FORM fill(t.upper), op(transposed), unit ? CUBLAS_DIAG_UNIT : CUBLAS_DIAG_NON_UNIT
    Vector x(type_of<T>, n);
    std::vector<double> before = x.array.host, after(n);
    if (packed) BLAS(tpmv, FORM, n, t.as<T>(), V(x));
    else BLAS(trmv, FORM, n, M(t), V(x));
    FOR(i, n) FOR(j, n) after[i] += at(i, j) * x[j];
    FOR(i, n) x[i] = after[i];
    MATCHES(x.array);
    if (packed) BLAS(tpsv, FORM, n, t.as<T>(), V(x));
    else BLAS(trsv, FORM, n, M(t), V(x));
    x.array.host = before;
    MATCHES(x.array);
    if (packed) return;

    Factors f(type_of<T>);
    auto side = left ? CUBLAS_SIDE_LEFT : CUBLAS_SIDE_RIGHT;
    Matrices b(type_of<T>, left ? n : k, left ? k : n), c(type_of<T>, b.rows, b.columns);
    BLAS(trmm, side, FORM, b.rows, b.columns, ALPHA, M(t), M(b), M(c));
    FOR(i, b.rows) FOR(j, b.columns) {
        c(i, j) = 0;
        FOR(l, n) c(i, j) += f.alpha * (left ? at(i, l) * b(l, j) : b(i, l) * at(l, j));
    }
    MATCHES(c.array);
    if (coin()) BLAS(trsm, side, FORM, b.rows, b.columns, BETA, M(t), M(c));
    else BLAS(trsmBatched, side, FORM, b.rows, b.columns, BETA, t.pointers<T>(), t.leading, c.pointers<T>(), c.leading, 1);
    FOR(i, b.rows) FOR(j, b.columns) c(i, j) = f.alpha * f.beta * b(i, j);
    MATCHES(c.array);
}

static void transfers() {
    using T = float;
    int m = between(1, 9), n = between(1, 9);
    Matrices a(CUDA_R_32F, m, n);
    Vector x(CUDA_R_32F, n, false);
    std::vector<float> host(200), back(200, -1);
    FOR(i, 200) host[i] = i;
    OK(cublasSetMatrix(m, n, 4, host.data(), 11, M(a)));
    OK(cublasSetVectorAsync(n, 4, host.data(), 2, V(x), stream));
    FOR(j, n) FOR(i, m) a(i, j) = i + 11 * j, x[j] = 2 * j;
    MATCHES(a.array), MATCHES(x.array);
    OK(cublasGetVector(n, 4, V(x), &back[100], 3));
    OK(cublasGetMatrixAsync(m, n, 4, M(a), back.data(), 10, stream));
    OK(cudaStreamSynchronize(stream));
    FOR(j, n) FOR(i, 10) EXPECT(back[i + 10 * j] == (i < m ? a(i, j) : -1) && back[100 + 3 * j] == 2 * j);
}

// With a beta of zero, what C held does not matter, even if it is not a number. A graph keeps the host's factors.
static void a_product_in_a_graph() {
    using T = float;
    Matrices a(CUDA_R_32F, 5, 5), c(CUDA_R_32F, 5, 5);
    FOR(i, 5) FOR(j, 5) c(i, j) = NAN;
    c.array.upload();
    float alpha = 1, beta = 0;
    cudaGraph_t graph;
    cudaGraphExec_t executable;
    OK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed));
    BLAS(gemm, CUBLAS_OP_N, CUBLAS_OP_N, 5, 5, 5, &alpha, M(a), M(a), &beta, M(c));
    alpha = 2;
    BLAS(scal, 5, &alpha, a.as<T>(), 1);
    OK(cudaStreamEndCapture(stream, &graph));
    OK(cudaGraphInstantiate(&executable, graph, 0));
    alpha = beta = 7;
    FOR(pass, 2) {
        OK(cudaGraphLaunch(executable, stream));
        FOR(i, 5) FOR(j, 5) {
            c(i, j) = 0;
            FOR(l, 5) c(i, j) += a(i, l) * a(l, j);
        }
        FOR(i, 5) a(i, 0) *= 2;
        MATCHES(c.array);
    }
}

static void errors_and_settings() {
    Array a(CUDA_R_32F, 64);
    float *p = a.as<float>(), one = 1;
    auto N = CUBLAS_OP_N;
    GIVES(CUBLAS_STATUS_NOT_INITIALIZED, cublasSgemm(nullptr, N, N, 2, 2, 2, &one, p, 2, p, 2, &one, p, 2));
    GIVES(CUBLAS_STATUS_INVALID_VALUE, cublasSgemm(handle, N, N, -1, 2, 2, &one, p, 2, p, 2, &one, p, 2));
    GIVES(CUBLAS_STATUS_INVALID_VALUE, cublasSgemm(handle, N, N, 3, 2, 2, &one, p, 2, p, 2, &one, p, 3));
    GIVES(CUBLAS_STATUS_INVALID_VALUE, cublasSgemm(handle, N, CUBLAS_OP_T, 2, 3, 2, &one, p, 2, p, 2, &one, p, 2));
    GIVES(CUBLAS_STATUS_INVALID_VALUE, cublasSgemm(handle, cublasOperation_t(9), N, 2, 2, 2, &one, p, 2, p, 2, &one, p, 2));
    GIVES(CUBLAS_STATUS_INVALID_VALUE, cublasSgemv(handle, N, 2, 2, &one, p, 1, p, 1, &one, p, 1));
    GIVES(CUBLAS_STATUS_INVALID_VALUE, cublasSsyr(handle, cublasFillMode_t(7), 2, &one, p, 1, p, 2));
    GIVES(CUBLAS_STATUS_INVALID_VALUE, cublasSetPointerMode(handle, cublasPointerMode_t(5)));
    GIVES(CUBLAS_STATUS_INVALID_VALUE, cublasSetVector(1, 4, &one, 0, p, 1));
    GIVES(CUBLAS_STATUS_NOT_SUPPORTED, cublasGemmEx(handle, N, N, 2, 2, 2, &one, p, CUDA_R_32F, 2, p, CUDA_R_32F, 2, &one, p,
                                                    CUDA_R_16F, 2, CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT));
    OK(cublasSgemm(handle, N, N, 0, 2, 2, &one, p, 1, p, 2, &one, p, 1));
    MATCHES(a);
    cudaStream_t own;
    cublasMath_t math;
    int version = 0;
    OK(cublasGetStream(handle, &own)), EXPECT(own == stream);
    OK(cublasSetMathMode(handle, CUBLAS_TF32_TENSOR_OP_MATH));
    OK(cublasGetMathMode(handle, &math)), EXPECT(math == CUBLAS_TF32_TENSOR_OP_MATH);
    OK(cublasGetVersion(handle, &version)), EXPECT(version / 10000 == CUBLAS_VER_MAJOR);
    EXPECT(!strcmp(cublasGetStatusName(CUBLAS_STATUS_INVALID_VALUE), "CUBLAS_STATUS_INVALID_VALUE"));
}

template <class T> void all() {
    vectors<T>(), general_matrices<T>();
    FOR(packed, 2) symmetric_matrices<T>(packed), triangular_matrices<T>(packed);
}

int main() {
    OK(cublasCreate(&handle));
    OK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    OK(cublasSetStream(handle, stream));
    FOR(pass, 30) {
        products<float>(CUDA_R_32F, 70, cublasSgemm, cublasSgemmStridedBatched, cublasSgemmBatched);
        products<double>(CUDA_R_64F, 40, cublasDgemm_64, cublasDgemmStridedBatched, cublasDgemmBatched);
        products<__half>(CUDA_R_16F, 20, cublasHgemm, cublasHgemmStridedBatched, cublasHgemmBatched_64);
        mixed_products(CUDA_R_16BF, CUDA_R_16BF, CUDA_R_32F, CUBLAS_COMPUTE_32F);
        mixed_products(CUDA_R_16F, CUDA_R_32F, CUDA_R_32F, CUBLAS_COMPUTE_32F);
        mixed_products(CUDA_R_32F, CUDA_R_32F, CUDA_R_32F, CUBLAS_COMPUTE_32F_FAST_TF32);
        mixed_products(CUDA_R_8I, CUDA_R_32I, CUDA_R_32I, CUBLAS_COMPUTE_32I);
        grouped_products(), half_vectors(), transfers();
        all<float>(), all<double>();
    }
    a_product_in_a_graph();
    errors_and_settings();
    OK(cublasDestroy(handle));
    return finish();
}
