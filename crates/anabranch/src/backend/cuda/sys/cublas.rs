//! `cublasLt.h`.

use std::ffi::{c_char, c_int, c_void};

use super::{Handle, Table, constants, functions, owned};

/// `cublasLtMatmulHeuristicResult_t`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct Suggestion {
    pub algorithm: [u64; 8],
    pub workspace_bytes: usize,
    pub status: c_int,
    unused: [c_int; 5],
}

functions! {
    CublasLt, survives_exit: false;
    status {
        fn cublasLtCreate(handle: *mut Handle);
        fn cublasLtDestroy(handle: Handle);
        fn cublasLtMatmulDescCreate(product: *mut Handle, compute_type: c_int, scale_type: c_int);
        fn cublasLtMatmulDescDestroy(product: Handle);
        fn cublasLtMatmulDescSetAttribute(product: Handle, attribute: c_int, value: *const c_void, bytes: usize);
        fn cublasLtMatrixLayoutCreate(layout: *mut Handle, data_type: c_int, rows: usize, columns: usize, leading: usize);
        fn cublasLtMatrixLayoutDestroy(layout: Handle);
        fn cublasLtMatrixLayoutSetAttribute(layout: Handle, attribute: c_int, value: *const c_void, bytes: usize);
        fn cublasLtMatmulPreferenceCreate(preference: *mut Handle);
        fn cublasLtMatmulPreferenceDestroy(preference: Handle);
        fn cublasLtMatmulPreferenceSetAttribute(preference: Handle, attribute: c_int, value: *const c_void, bytes: usize);
        fn cublasLtMatmulAlgoGetHeuristic(
            handle: Handle, product: Handle, a: Handle, b: Handle, c: Handle, d: Handle,
            preference: Handle, wanted: c_int, suggestions: *mut Suggestion, found: *mut c_int
        );
        fn cublasLtMatmulAlgoCheck(
            handle: Handle, product: Handle, a: Handle, b: Handle, c: Handle, d: Handle,
            algorithm: *const [u64; 8], result: *mut Suggestion
        );
        fn cublasLtMatmul(
            handle: Handle, product: Handle, alpha: *const c_void,
            a: *const c_void, a_layout: Handle, b: *const c_void, b_layout: Handle, beta: *const c_void,
            c: *const c_void, c_layout: Handle, d: *mut c_void, d_layout: Handle,
            algorithm: *const [u64; 8], workspace: *mut c_void, workspace_bytes: usize, stream: Handle
        );
    }
    value {
        fn cublasLtGetVersion() -> usize;
        fn cublasLtGetStatusName(code: c_int) -> *const c_char;
    }
}

constants! {
    CUDA_R_32F = 0;
    CUDA_R_16F = 2;
    CUDA_R_16BF = 14;
    CUDA_R_8F_E4M3 = 28;
    CUDA_R_8F_E5M2 = 29;
    CUDA_R_8I = 3;
    CUDA_R_32I = 10;
    CUBLAS_COMPUTE_32I = 72;
    CUBLAS_COMPUTE_32F = 68;
    CUBLAS_COMPUTE_32F_FAST_TF32 = 77;
    CUBLAS_OP_N = 0;
    CUBLAS_OP_T = 1;
    CUBLASLT_MATMUL_DESC_TRANSA = 3;
    CUBLASLT_MATMUL_DESC_TRANSB = 4;
    CUBLASLT_MATMUL_DESC_EPILOGUE = 7;
    CUBLASLT_MATMUL_DESC_BIAS_POINTER = 8;
    CUBLASLT_MATMUL_DESC_A_SCALE_POINTER = 17;
    CUBLASLT_MATMUL_DESC_B_SCALE_POINTER = 18;
    CUBLASLT_EPILOGUE_DEFAULT = 1;
    CUBLASLT_EPILOGUE_RELU = 2;
    CUBLASLT_EPILOGUE_BIAS = 4;
    CUBLASLT_EPILOGUE_RELU_BIAS = 6;
    CUBLASLT_EPILOGUE_GELU = 32;
    CUBLASLT_EPILOGUE_GELU_BIAS = 36;
    CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT = 5;
    CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET = 6;
    CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES = 1;
    CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK = 3;
    CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES = 5;
    CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES = 6;
    CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES = 7;
    CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES = 8;
    CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE = 2;
}

impl Table for CublasLt {
    fn status_name(&'static self, code: c_int) -> Option<String> {
        // SAFETY: the library returns a static C string.
        unsafe { owned(self.cublasLtGetStatusName(code)?) }
    }
}
