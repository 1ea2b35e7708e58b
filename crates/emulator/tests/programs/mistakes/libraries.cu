// Mistakes in the use of the libraries, in the form of those in planted.cu. Each mended case comes as close to its
// mistake as it can, since it must get no report.
#include <cublasLt.h>
#include <cublas_v2.h>
#include <curand.h>

#include "../cases.h"

static const bool fixed = getenv("FIXED");
static const float one = 1, zero = 0;
static float host[64];

static cublasHandle_t blas(cudaStream_t stream = 0) {
    cublasHandle_t handle;
    OK(cublasCreate(&handle));
    OK(cublasSetStream(handle, stream));
    return handle;
}

// 64 numbers, of which the first `set` are zeros.
static float *floats(int set = 64) {
    float *numbers;
    OK(cudaMalloc(&numbers, 256));
    OK(cudaMemset(numbers, 0, 4 * set));
    OK(cudaDeviceSynchronize());
    return numbers;
}

// reports unordered: cublasSgemm writes
CASE(two_products_that_share_a_row) {
    float *a = floats(), *c = floats();
    cublasHandle_t upper = blas(new_stream()), lower = blas(new_stream());
    OK(cublasSgemm(upper, CUBLAS_OP_N, CUBLAS_OP_N, 4, 8, 8, &one, a, 8, a, 8, &one, c, 8));  // named
    OK(cublasSgemm(lower, CUBLAS_OP_N, CUBLAS_OP_N, 4, 8, 8, &one, a, 8, a, 8, &one, c + 3 + fixed, 8));  // named
}

// reports unordered: cublasSsyrk
CASE(two_triangles_that_share_a_diagonal) {
    float *a = floats(), *c = floats();
    cublasHandle_t upper = blas(new_stream()), lower = blas(new_stream());
    OK(cublasSsyrk(upper, CUBLAS_FILL_MODE_UPPER, CUBLAS_OP_N, 7, 2, &one, a, 8, &zero, c, 8));  // named
    OK(cublasSsyrk(lower, CUBLAS_FILL_MODE_LOWER, CUBLAS_OP_N, 7, 2, &one, a, 8, &zero, c + fixed, 8));  // named
}

// reports unordered: cublasSgemmBatched
CASE(a_member_of_a_table) {
    float *a = floats(), *c = floats(), *members[] = {a, a, c, c + 8}, **table = (float **)floats();
    OK(cudaMemcpy(table, members, sizeof members, cudaMemcpyHostToDevice));
    OK(cudaDeviceSynchronize());
    cudaStream_t other = new_stream();
    OK(cublasSgemmBatched(blas(new_stream()), CUBLAS_OP_N, CUBLAS_OP_N, 2, 2, 2, &one, table, 2, table, 2, &zero, table + 2, 2, 2));  // named
    OK(cudaMemsetAsync(c + (fixed ? 4 : 5), 0, 16, other));  // named
}

// reports unordered: curandGenerateUniform
CASE(random_numbers_from_another_stream) {
    float *x = floats(), sum;
    cudaStream_t stream = new_stream(cudaStreamNonBlocking);
    curandGenerator_t generator;
    OK(curandCreateGenerator(&generator, CURAND_RNG_PSEUDO_DEFAULT));
    if (fixed) OK(curandSetStream(generator, stream));
    OK(curandGenerateUniform(generator, x, 64));    // named
    OK(cublasSasum(blas(stream), 64, x, 1, &sum));  // named
}

// reports out-of-bounds: cublasSscal
CASE(a_step_too_far) {
    OK(cublasSscal(blas(), fixed ? 22 : 23, &one, floats(), 3));  // named
    GIVES(fixed ? cudaSuccess : cudaErrorIllegalAddress, cudaDeviceSynchronize());
}

// reports host-pointer: cublasSaxpy
CASE(a_vector_on_the_host) {
    OK(cublasSaxpy(blas(), 64, &one, fixed ? floats() : host, 1, floats(), 1));  // named
    GIVES(fixed ? cudaSuccess : cudaErrorIllegalAddress, cudaDeviceSynchronize());
}

// reports unset-value: an operand of cublasSgemm
CASE(a_sum_onto_nothing) {
    float *a = floats(), *c = floats(0);
    OK(cublasSgemm(blas(), CUBLAS_OP_N, CUBLAS_OP_N, 8, 8, 8, &one, a, 8, a, 8, fixed ? &zero : &one, c, 8));
    OK(cudaMemcpy(host, c, 256, cudaMemcpyDeviceToHost));  // named
}

// reports unset-value: an operand of cublasSgemm
CASE(a_column_that_comes_from_padding) {
    float *c = floats(0);
    OK(cublasSgemm(blas(), CUBLAS_OP_N, CUBLAS_OP_N, 8, 8, 8, &one, floats(), 8, floats(63), 8, &zero, c, 8));
    OK(cudaMemcpy(host, c, fixed ? 224 : 228, cudaMemcpyDeviceToHost));  // named
}

// reports unset-value: an operand of cublasSdot
CASE(a_result_for_the_host) {
    float *x = floats(63), *y = floats(), dot;
    cublasHandle_t handle = blas();
    OK(cublasScopy(handle, 64, x, 1, y, 1));
    OK(cublasSdot(handle, 64 - fixed, y, 1, y, 1, &dot));  // named
}

// reports misaligned: multiple of 16
CASE(a_table_of_halves_that_is_not_aligned) {
    char *a = (char *)floats(), *members[] = {a + (fixed ? 16 : 4), a, (char *)floats()};
    void **table = (void **)floats();
    OK(cudaMemcpy(table, members, sizeof members, cudaMemcpyHostToDevice));
    OK(cudaDeviceSynchronize());
    OK(cublasGemmBatchedEx(blas(), CUBLAS_OP_T, CUBLAS_OP_N, 2, 2, 8, &one, table, CUDA_R_16F, 8, table + 1, CUDA_R_16F, 8, &zero,
                           table + 2, CUDA_R_32F, 2, 1, CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT));
    GIVES(fixed ? cudaSuccess : cudaErrorMisalignedAddress, cudaDeviceSynchronize());
}
