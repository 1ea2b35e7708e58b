// cuBLASLt against plain loops, at random shapes, strides and offsets. Link with -lcublasLt.
#include <cublasLt.h>

#include "libraries.h"

static cublasLtHandle_t handle;
static cudaStream_t stream;
static void *workspace;
static const size_t workspace_bytes = 32 << 20;

template <class T> void set(cublasLtMatmulDesc_t product, cublasLtMatmulDescAttributes_t name, T value) {
    OK(cublasLtMatmulDescSetAttribute(product, name, &value, sizeof value));
}

// With `by_rows`, it describes the same memory as the transposed matrix in row-major order.
struct Layout {
    cublasLtMatrixLayoutOpaque_t space;
    Layout(Matrices &m, bool by_rows = false) {
        OK(cublasLtMatrixLayoutInit(&space, m.array.type, by_rows ? m.columns : m.rows, by_rows ? m.rows : m.columns, m.leading));
        int64_t stride = m.stride;
        int32_t order = by_rows ? CUBLASLT_ORDER_ROW : CUBLASLT_ORDER_COL;
        OK(cublasLtMatrixLayoutSetAttribute(&space, CUBLASLT_MATRIX_LAYOUT_ORDER, &order, 4));
        OK(cublasLtMatrixLayoutSetAttribute(&space, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, &m.count, 4));
        OK(cublasLtMatrixLayoutSetAttribute(&space, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, &stride, 8));
    }
    operator cublasLtMatrixLayout_t() { return &space; }
};

static double gelu(double x) { return x / 2 * (1 + tanh(sqrt(2 / M_PI) * (x + 0.044715 * x * x * x))); }

// Hopper has no 16-bit algorithm that takes a vector for alpha.
static bool scales_by_vector() {
    int major = 0;
    OK(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, 0));
    return major == 8;
}

static void product(cudaDataType type, cublasLtEpilogue_t epilogue, cublasLtPointerMode_t mode = CUBLASLT_POINTER_MODE_HOST) {
    bool plain = epilogue == CUBLASLT_EPILOGUE_DEFAULT && mode <= CUBLASLT_POINTER_MODE_DEVICE;
    bool of_inputs = epilogue >= CUBLASLT_EPILOGUE_BGRADA, by_rows = plain && between(0, 1);
    bool relu = epilogue & 2, drelu = epilogue & 8, dgelu = epilogue & 64, has_aux = epilogue & 128;
    // A GPU has the epilogues only for aligned operands, and the inputs' gradients only for A as it is and B transposed.
    int unit = plain ? 1 : 16, most = plain ? 40 : 3, count = plain ? between(1, 3) : 1;
    int m = between(1, most) * unit, n = between(1, most) * unit, k = between(1, most) * unit;
    Matrices a(type, m, k, !of_inputs && between(0, 1), count, unit), b(type, k, n, of_inputs || (plain && between(0, 1)), count, unit);
    Matrices c(type, m, n, by_rows, count, unit), d(type, m, n, by_rows, count, unit), aux(type, m, n, false, 1, unit);
    Matrices &out = between(0, 1) && plain ? d : c;
    cudaDataType scale = type == CUDA_R_64F ? type : CUDA_R_32F;
    Array bias(type, m + n, unit), mask(CUDA_R_8I, 16 * n, 16), alphas(scale, m, unit);
    bool by_vector = mode == CUBLASLT_POINTER_MODE_ALPHA_DEVICE_VECTOR_BETA_HOST, on_device = mode == CUBLASLT_POINTER_MODE_DEVICE;
    double alpha = on_device ? alphas[0] : 0.125, beta = on_device ? alphas[1] : drelu || dgelu ? 0 : between(0, 1);

    cublasLtMatmulDesc_t description;
    OK(cublasLtMatmulDescCreate(&description, type == CUDA_R_64F ? CUBLAS_COMPUTE_64F : CUBLAS_COMPUTE_32F, scale));
    set(description, CUBLASLT_MATMUL_DESC_TRANSA, a.transposed != by_rows ? CUBLAS_OP_T : CUBLAS_OP_N);
    set(description, CUBLASLT_MATMUL_DESC_TRANSB, b.transposed != by_rows ? CUBLAS_OP_T : CUBLAS_OP_N);
    set(description, CUBLASLT_MATMUL_DESC_EPILOGUE, epilogue);
    set(description, CUBLASLT_MATMUL_DESC_POINTER_MODE, mode);
    if (epilogue & (4 | 16) || of_inputs) set(description, CUBLASLT_MATMUL_DESC_BIAS_POINTER, bias.at(0));
    if (has_aux) {
        set(description, CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_POINTER, relu || drelu ? mask.at(0) : aux.array.at(0));
        set(description, CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_LD, int64_t(relu || drelu ? 128 : aux.leading));
    }
    Layout la(a, by_rows), lb(b, by_rows), lc(c, by_rows), ld(out, by_rows);
    cublasLtMatmulPreference_t preference;
    OK(cublasLtMatmulPreferenceCreate(&preference));
    OK(cublasLtMatmulPreferenceSetAttribute(preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, &workspace_bytes, 8));
    uint32_t alignment = unit * size_of(type);
    FOR(i, 4) OK(cublasLtMatmulPreferenceSetAttribute(preference, cublasLtMatmulPreferenceAttributes_t(5 + i), &alignment, 4));
    cublasLtMatmulHeuristicResult_t best;
    int found = 0;
    cublasStatus_t search = cublasLtMatmulAlgoGetHeuristic(handle, description, la, lb, lc, ld, preference, 1, &best, &found);
    if (by_vector && !scales_by_vector()) return (void)GIVES(CUBLAS_STATUS_NOT_SUPPORTED, search);
    OK(search);
    if (!expect(found == 1 && best.state == 0, "an algorithm for this type and epilogue", __LINE__, type * 1000 + epilogue)) return;
    Number host_alpha(scale, alpha), host_beta(scale, beta);
    OK(cublasLtMatmul(handle, description, on_device || by_vector ? alphas.at(0) : host_alpha.bytes, a.as<void>(), la, b.as<void>(),
                      lb, on_device ? alphas.at(1) : host_beta.bytes, c.as<void>(), lc, out.as<void>(), ld, &best.algo, workspace,
                      workspace_bytes, stream));

    // The mask's bits are laid out as the library likes, so they are checked through the gradient that they give.
    std::vector<double> before(m * n), sums(m + n);
    FOR(batch, count) FOR(i, m) FOR(j, n) {
        double x = 0;
        FOR(l, k) x += a(i, l, batch) * b(l, j, batch);
        x = before[i + j * m] = (by_vector ? alphas[i] : alpha) * x + beta * c(i, j, batch) + (epilogue & 4 ? bias[i] : 0);
        if (epilogue & 32 && has_aux) aux(i, j) = x;
        if (dgelu) x *= (gelu(aux(i, j) + 1e-6) - gelu(aux(i, j) - 1e-6)) / 2e-6;
        sums[i] += out(i, j, batch) = relu ? fmax(x, 0) : epilogue & 32 ? gelu(x) : x;
    }
    if (of_inputs) FOR(i, epilogue == CUBLASLT_EPILOGUE_BGRADA ? m : n) {
        bias[i] = 0;
        FOR(l, k) bias[i] += epilogue == CUBLASLT_EPILOGUE_BGRADA ? a(i, l) : b(l, i);
    }
    if (epilogue & 16) FOR(i, m) bias[i] = sums[i];
    double slack = epilogue & (32 | 64) ? 2e-3 : 0;
    int earlier = failures;
    MATCHES(c.array, slack), MATCHES(d.array, slack), MATCHES(aux.array), MATCHES(bias, 50 * slack);

    if (relu && has_aux) {
        set(description, CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_DRELU_BGRAD);
        set(description, CUBLASLT_MATMUL_DESC_BIAS_POINTER, bias.at(0));
        OK(cublasLtMatmulAlgoGetHeuristic(handle, description, la, lb, lc, lc, preference, 1, &best, &found));
        OK(cublasLtMatmul(handle, description, host_alpha.bytes, a.as<void>(), la, b.as<void>(), lb, Number(scale, 0).bytes,
                          c.as<void>(), lc, c.as<void>(), lc, &best.algo, workspace, workspace_bytes, stream));
        OK(cudaStreamSynchronize(stream));
        std::vector<unsigned char> bytes(c.stride * size_of(type));
        OK(cudaMemcpy(bytes.data(), c.as<void>(), bytes.size(), cudaMemcpyDeviceToHost));
        FOR(i, m) {
            bias[i] = 0;
            FOR(j, n) {
                double x = 0, input = before[i + j * m];
                FOR(l, k) x += alpha * a(i, l) * b(l, j);
                // At zero the gradient may be either.
                bool passes = input ? input > 0 : decode(type, &bytes[(i + j * c.leading) * size_of(type)]) != 0;
                bias[i] += c(i, j) = passes ? x : 0;
            }
        }
        MATCHES(c.array), MATCHES(bias);
    }
    if (failures > earlier && failures < 50) printf("    with epilogue %d and pointer mode %d\n", epilogue, mode);
    OK(cublasLtMatmulPreferenceDestroy(preference));
    OK(cublasLtMatmulDescDestroy(description));
}

static void transform() {
    int m = between(1, 30), n = between(1, 30);
    Matrices a(CUDA_R_32F, m, n, true), b(CUDA_R_32F, m, n), c(CUDA_R_32F, m, n, true);
    cublasLtMatrixTransformDesc_t description;
    OK(cublasLtMatrixTransformDescCreate(&description, CUDA_R_32F));
    cublasOperation_t transposed = CUBLAS_OP_T;
    OK(cublasLtMatrixTransformDescSetAttribute(description, CUBLASLT_MATRIX_TRANSFORM_DESC_TRANSA, &transposed, 4));
    float alpha = 2, beta = between(0, 1);
    OK(cublasLtMatrixTransform(handle, description, &alpha, a.as<void>(), Layout(a), &beta, b.as<void>(), Layout(b), c.as<void>(),
                               Layout(c, true), stream));
    FOR(i, m) FOR(j, n) c(i, j) = alpha * a(i, j) + beta * b(i, j);
    MATCHES(c.array);
    OK(cublasLtMatrixTransformDescDestroy(description));
}

static void errors_and_attributes() {
    cublasLtMatmulDescOpaque_t description;
    OK(cublasLtMatmulDescInit(&description, CUBLAS_COMPUTE_32F, CUDA_R_32F));
    int64_t wide = 0;
    uint32_t epilogue = 0;
    size_t written = 0;
    GIVES(CUBLAS_STATUS_INVALID_VALUE, cublasLtMatmulDescSetAttribute(&description, CUBLASLT_MATMUL_DESC_TRANSA, &wide, 8));
    GIVES(CUBLAS_STATUS_INVALID_VALUE, cublasLtMatmulDescSetAttribute(&description, CUBLASLT_MATMUL_DESC_TRANSA, nullptr, 4));
    OK(cublasLtMatmulDescGetAttribute(&description, CUBLASLT_MATMUL_DESC_BIAS_POINTER, nullptr, 0, &written)), EXPECT(written == 8);
    OK(cublasLtMatmulDescGetAttribute(&description, CUBLASLT_MATMUL_DESC_EPILOGUE, &epilogue, 4, &written));
    EXPECT(written == 4 && epilogue == CUBLASLT_EPILOGUE_DEFAULT);
    Matrices a(CUDA_R_32F, 4, 8), c(CUDA_R_32F, 4, 4);
    float one = 1;
    GIVES(CUBLAS_STATUS_INVALID_VALUE, cublasLtMatmul(handle, &description, &one, a.as<void>(), Layout(a), a.as<void>(), Layout(a), &one,
                                                      c.as<void>(), Layout(c), c.as<void>(), Layout(c), nullptr, nullptr, 0, stream));
    MATCHES(c.array);
}

int main() {
    OK(cublasLtCreate(&handle));
    OK(cudaStreamCreate(&stream));
    OK(cudaMalloc(&workspace, workspace_bytes));
    FOR(pass, 8) {
        product(CUDA_R_64F, CUBLASLT_EPILOGUE_DEFAULT);
        product(CUDA_R_32F, CUBLASLT_EPILOGUE_DEFAULT, CUBLASLT_POINTER_MODE_DEVICE);
        product(CUDA_R_16F, CUBLASLT_EPILOGUE_DEFAULT, CUBLASLT_POINTER_MODE_ALPHA_DEVICE_VECTOR_BETA_HOST);
        for (cudaDataType type : {CUDA_R_32F, CUDA_R_16F, CUDA_R_16BF})
            for (auto epilogue : {CUBLASLT_EPILOGUE_DEFAULT, CUBLASLT_EPILOGUE_BIAS, CUBLASLT_EPILOGUE_RELU, CUBLASLT_EPILOGUE_RELU_BIAS,
                                  CUBLASLT_EPILOGUE_RELU_AUX_BIAS, CUBLASLT_EPILOGUE_GELU, CUBLASLT_EPILOGUE_GELU_AUX_BIAS,
                                  CUBLASLT_EPILOGUE_DGELU, CUBLASLT_EPILOGUE_DGELU_BGRAD, CUBLASLT_EPILOGUE_BGRADA,
                                  CUBLASLT_EPILOGUE_BGRADB})
                product(type, epilogue);
        transform();
    }
    errors_and_attributes();
    OK(cublasLtDestroy(handle));
    return finish();
}
