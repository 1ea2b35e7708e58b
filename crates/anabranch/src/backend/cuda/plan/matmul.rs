//! Matrix products on cuBLASLt.
//!
//! Its epilogues need a column-major result. A row-major `c = a·b` is the column-major
//! `cᵀ = bᵀ·aᵀ` in the same memory, so the operands change places.

use std::ffi::{c_int, c_void};
use std::ptr::{from_ref, with_exposed_provenance_mut as pointer};
use std::sync::Arc;

use parking_lot::Mutex;

use super::Owned;
use crate::backend::Problem;
use crate::backend::cuda::Queue;
use crate::backend::cuda::sys::cublas::*;
use crate::backend::cuda::sys::{Handle, Status};
use crate::backend::library::{A, B, BIAS, Factor, OUT, PlanArguments, RESIDUAL, SCALE_A, SCALE_B};
use crate::base::error::{Outcome, unsupported};
use crate::base::shape::{Activation, ElementKind, MatmulShape, MatrixShape};

/// One algorithm for a product.
#[derive(Clone)]
pub(super) struct Routine {
    product: Arc<Product>,
    suggestion: Suggestion,
}

struct Product {
    /// Locked because each execution stores its pointers to the bias and the scales in it.
    description: Mutex<Owned<CublasLt>>,
    a: Owned<CublasLt>,
    b: Owned<CublasLt>,
    c: Owned<CublasLt>,
    problem: Problem,
}

/// The attribute that points at each of the operands that a description has.
const POINTERS: [(c_int, usize); 3] = [
    (CUBLASLT_MATMUL_DESC_BIAS_POINTER, BIAS),
    (CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, SCALE_B),
    (CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, SCALE_A),
];

/// # Safety
/// `description` is that of a product.
unsafe fn point(
    description: &Owned<CublasLt>,
    problem: &Problem,
    at: impl Fn(usize) -> usize,
) -> Status {
    let present = POINTERS.into_iter().zip([problem.bias, problem.scaled, problem.scaled]);
    present.filter(|(_, has)| *has).try_for_each(|((attribute, operand), _)| {
        // SAFETY: the caller's promise.
        unsafe {
            set(CublasLt::cublasLtMatmulDescSetAttribute, description, attribute, at(operand))
        }
    })
}

type Setter = unsafe fn(&'static CublasLt, Handle, c_int, *const c_void, usize) -> Status;

/// # Safety
/// `setter` is the one for this kind of object.
unsafe fn set<T>(setter: Setter, object: &Owned<CublasLt>, attribute: c_int, value: T) -> Status {
    // SAFETY: the caller's promise. The library checks the size against the attribute.
    unsafe {
        setter(object.library, object.raw, attribute, from_ref(&value).cast(), size_of::<T>())
    }
}

/// Up to `wanted` algorithms for `shape` with all of `problem`'s epilogue, the likeliest first.
pub(super) fn suggest(
    handle: &Owned<CublasLt>,
    shape: &MatmulShape,
    problem: &Problem,
    workspace: usize,
    wanted: usize,
) -> Outcome<Vec<Suggestion>> {
    if problem.residual && problem.beta != Factor::Zero {
        return Ok(Vec::new());
    }
    let lt = handle.library;
    let product = Product::new(handle, shape, problem)?;
    let mut suggestions = vec![Suggestion::default(); wanted];
    let mut found = 0;
    // SAFETY: the functions match their objects, which are alive, and there is room for `wanted`.
    unsafe {
        let create = |raw| lt.cublasLtMatmulPreferenceCreate(raw);
        let preference = Owned::new(lt, create, CublasLt::cublasLtMatmulPreferenceDestroy)?;
        let prefer = CublasLt::cublasLtMatmulPreferenceSetAttribute;
        set(prefer, &preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, workspace)?;
        if problem.kind != ElementKind::F32 {
            set(
                prefer,
                &preference,
                CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
                CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE,
            )?;
        }
        let addend = if problem.residual { RESIDUAL } else { OUT };
        for (attribute, operand, matrix, kind) in [
            (CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, B, shape.b, problem.kind),
            (CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, A, shape.a, problem.kind),
            (CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, addend, shape.c, problem.result_kind),
            (CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, OUT, shape.c, problem.result_kind),
        ] {
            let starts = usize::from(problem.alignments[operand])
                | if shape.batch > 1 { matrix.stride * kind.size() } else { 0 };
            set(prefer, &preference, attribute, 1u32 << starts.trailing_zeros())?;
        }
        let (description, c) = (product.description.lock().raw, product.c.raw);
        lt.cublasLtMatmulAlgoGetHeuristic(
            handle.raw,
            description,
            product.b.raw,
            product.a.raw,
            c,
            c,
            preference.raw,
            wanted as c_int,
            suggestions.as_mut_ptr(),
            &mut found,
        )?;
    }
    Ok(suggestions.into_iter().take(found as usize).filter(|found| found.status == 0).collect())
}

/// A routine for each of the `suggestions`. If they were made for another shape, it must be
/// [checked](Routine::checked) before it runs.
pub(super) fn routines(
    handle: &Owned<CublasLt>,
    shape: &MatmulShape,
    problem: &Problem,
    suggestions: Vec<Suggestion>,
) -> Outcome<Vec<Routine>> {
    if suggestions.is_empty() {
        return Ok(Vec::new());
    }
    let product = Arc::new(Product::new(handle, shape, problem)?);
    let routine = |suggestion| Routine { product: product.clone(), suggestion };
    Ok(suggestions.into_iter().map(routine).collect())
}

impl Product {
    fn new(handle: &Owned<CublasLt>, shape: &MatmulShape, problem: &Problem) -> Outcome<Self> {
        let lt = handle.library;
        let data_type = |kind| match kind {
            ElementKind::F32 => CUDA_R_32F,
            ElementKind::F16 => CUDA_R_16F,
            ElementKind::Bf16 => CUDA_R_16BF,
            ElementKind::E4m3 => CUDA_R_8F_E4M3,
            ElementKind::E5m2 => CUDA_R_8F_E5M2,
            ElementKind::I8 => CUDA_R_8I,
            ElementKind::I32 => CUDA_R_32I,
        };
        let batch = c_int::try_from(shape.batch)
            .map_err(|_| unsupported(format!("cuBLASLt cannot take a batch of {}", shape.batch)))?;
        // SAFETY: the functions match their object.
        let layout = |matrix: MatrixShape, kind| unsafe {
            let create = |raw| {
                lt.cublasLtMatrixLayoutCreate(
                    raw,
                    data_type(kind),
                    matrix.columns,
                    matrix.rows,
                    matrix.leading,
                )
            };
            let layout = Owned::new(lt, create, CublasLt::cublasLtMatrixLayoutDestroy)?;
            if batch > 1 {
                let setter = CublasLt::cublasLtMatrixLayoutSetAttribute;
                set(setter, &layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, batch)?;
                set(setter, &layout, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, matrix.stride)?;
            }
            Outcome::Ok(layout)
        };
        let (compute, factors) = match problem.kind {
            ElementKind::I8 => (CUBLAS_COMPUTE_32I, CUDA_R_32I),
            _ if problem.tf32 => (CUBLAS_COMPUTE_32F_FAST_TF32, CUDA_R_32F),
            _ => (CUBLAS_COMPUTE_32F, CUDA_R_32F),
        };
        let operation = |transpose| if transpose { CUBLAS_OP_T } else { CUBLAS_OP_N };
        let epilogue = match (problem.activation, problem.bias) {
            (Activation::Identity, false) => CUBLASLT_EPILOGUE_DEFAULT,
            (Activation::Identity, true) => CUBLASLT_EPILOGUE_BIAS,
            (Activation::Relu, false) => CUBLASLT_EPILOGUE_RELU,
            (Activation::Relu, true) => CUBLASLT_EPILOGUE_RELU_BIAS,
            (Activation::Gelu, false) => CUBLASLT_EPILOGUE_GELU,
            (Activation::Gelu, true) => CUBLASLT_EPILOGUE_GELU_BIAS,
        };
        // SAFETY: the functions match their object.
        let description = unsafe {
            let create = |raw| lt.cublasLtMatmulDescCreate(raw, compute, factors);
            let description = Owned::new(lt, create, CublasLt::cublasLtMatmulDescDestroy)?;
            let setter = CublasLt::cublasLtMatmulDescSetAttribute;
            set(setter, &description, CUBLASLT_MATMUL_DESC_TRANSA, operation(shape.transpose_b))?;
            set(setter, &description, CUBLASLT_MATMUL_DESC_TRANSB, operation(shape.transpose_a))?;
            set(setter, &description, CUBLASLT_MATMUL_DESC_EPILOGUE, epilogue)?;
            // The heuristics read each pointer's alignment, and each execution replaces it.
            point(&description, problem, |operand| problem.alignments[operand].into())?;
            Mutex::new(description)
        };
        let (a, b) = (layout(shape.a, problem.kind)?, layout(shape.b, problem.b_kind)?);
        let c = layout(shape.c, problem.result_kind)?;
        Ok(Self { description, a, b, c, problem: *problem })
    }
}

impl Routine {
    /// The number of the algorithm, for the log.
    pub fn number(&self) -> u32 {
        self.suggestion.algorithm[0] as u32
    }

    /// All that the library knows the algorithm by: its number, tile, stages, split and so on.
    pub fn algorithm(&self) -> [u64; 8] {
        self.suggestion.algorithm
    }

    /// The routine with enough workspace for its product, if the library says that it suits that.
    pub fn checked(&self, handle: &Owned<CublasLt>) -> Outcome<Option<Self>> {
        let Product { description, a, b, c, .. } = &*self.product;
        let (description, mut result) = (description.lock(), Suggestion::default());
        // SAFETY: the objects are alive, and of the kinds that the function takes.
        unsafe {
            handle.library.cublasLtMatmulAlgoCheck(
                handle.raw,
                description.raw,
                b.raw,
                a.raw,
                c.raw,
                c.raw,
                &self.suggestion.algorithm,
                &mut result,
            )?;
        }
        let mut routine = self.clone();
        routine.suggestion.workspace_bytes = self.workspace_bytes().max(result.workspace_bytes);
        Ok((result.status == 0).then_some(routine))
    }

    pub fn workspace_bytes(&self) -> usize {
        self.suggestion.workspace_bytes
    }

    /// # Safety
    /// The queue contract, with the context current.
    pub unsafe fn execute(
        &self,
        handle: &Owned<CublasLt>,
        queue: &Queue,
        &PlanArguments { at, workspace, alpha, beta }: &PlanArguments,
    ) -> Outcome {
        let Product { description, a, b, c, problem } = &*self.product;
        let (addend, beta) = if problem.residual { (at[RESIDUAL], 1.0) } else { (at[OUT], beta) };
        let in_its_type = |factor: f32| {
            if problem.kind == ElementKind::I8 { factor as u32 } else { factor.to_bits() }
        };
        let ([alpha, beta], description) = ([alpha, beta].map(in_its_type), description.lock());
        // SAFETY: the caller's promise. The library reads the factors before it returns.
        unsafe {
            point(&description, problem, |operand| at[operand])?;
            Ok(handle.library.cublasLtMatmul(
                handle.raw,
                description.raw,
                from_ref(&alpha).cast(),
                pointer(at[B]),
                b.raw,
                pointer(at[A]),
                a.raw,
                from_ref(&beta).cast(),
                pointer(addend),
                c.raw,
                pointer(at[OUT]),
                c.raw,
                &self.suggestion.algorithm,
                pointer(workspace),
                self.workspace_bytes(),
                queue.raw,
            )?)
        }
    }
}
