//! Dense attention as a graph of cuDNN's elementary operations.
//!
//! cuDNN has a fused engine for this very pattern, down to the types of the masks and a logarithm that nothing
//! uses. Its one operation for all of attention takes a causal mask only from 9.21.

use std::ffi::c_int;
use std::ptr::from_ref;
use std::sync::Arc;

use crate::backend::Problem;
use crate::backend::cuda::libraries::Loaded;
use crate::backend::cuda::plan::Owned;
use crate::backend::cuda::plan::descriptor::Value::{Boolean, Descriptors, Enumerated, Integers};
use crate::backend::cuda::plan::descriptor::{Descriptor, Value};
use crate::backend::cuda::plan::engine::{Routine, data_type};
use crate::backend::cuda::sys::cudnn::*;
use crate::backend::library::{A, B, KEY_LENS, OUT, PlanArguments, QUERY_LENS, VALUES};
use crate::base::error::Outcome;
use crate::base::shape::AttentionShape;

// An operand's tensor has the number of its place. These are the numbers of the others.
const SCALE: usize = 11;
const CAUSAL_FILL: usize = 12;
const FIRST_TEMPORARY: usize = 13;

const FLOAT: c_int = CUDNN_DATA_FLOAT;
const INTEGER: c_int = CUDNN_DATA_INT32;
const BOOLEAN: c_int = CUDNN_DATA_BOOLEAN;

type Tensor = Arc<Descriptor>;

/// The first release whose forward pass has no known fault of its own.
pub(in crate::backend::cuda::plan) const OLDEST_CUDNN: [usize; 3] = [9, 10, 2];

/// A single query is the last, and sees all keys. cuDNN is far slower if it is given the mask anyway.
fn is_masked(shape: &AttentionShape) -> bool {
    shape.causal && shape.queries > 1
}

/// Whether the graph has scalars for the lengths, which shift the mask.
fn has_lens(shape: &AttentionShape) -> bool {
    is_masked(shape) && shape.queries != shape.keys
}

/// # Safety
/// As for [`Routine::execute`], and the routine is for the graph of `shape`.
pub(in crate::backend::cuda::plan) unsafe fn execute(
    routine: &Routine,
    handle: &Owned<Cudnn>,
    shape: &AttentionShape,
    &PlanArguments { at, workspace, alpha, .. }: &PlanArguments,
) -> Outcome {
    let (fill, lens) = (f32::NEG_INFINITY, [shape.queries as i32, shape.keys as i32]);
    let [scale, fill] = [&alpha, &fill].map(|value| from_ref(value).expose_provenance());
    let [query_lens, key_lens] = lens.each_ref().map(|len| from_ref(len).expose_provenance());
    let others = [
        Some((SCALE, scale)),
        has_lens(shape).then_some((QUERY_LENS, query_lens)),
        has_lens(shape).then_some((KEY_LENS, key_lens)),
        is_masked(shape).then_some((CAUSAL_FILL, fill)),
    ];
    let tensors = [A, B, VALUES, OUT].map(|operand| (operand, at[operand]));
    // SAFETY: the caller's promise. cuDNN reads the scalars before it returns.
    unsafe {
        routine.execute(handle, tensors.into_iter().chain(others.into_iter().flatten()), workspace)
    }
}

pub(in crate::backend::cuda::plan) fn operations(
    cudnn: &'static Loaded<Cudnn>,
    shape: &AttentionShape,
    problem: &Problem,
) -> Outcome<Vec<Arc<Descriptor>>> {
    let (operations, kind) = (Vec::new(), data_type(problem.kind));
    let mut builder = Builder { cudnn, shape, kind, operations, next: FIRST_TEMPORARY };
    builder.attention().map(|()| builder.operations)
}

/// Tensors are `[batch, heads, rows, columns]`.
struct Builder<'a> {
    cudnn: &'static Loaded<Cudnn>,
    shape: &'a AttentionShape,
    /// The type of the operands.
    kind: c_int,
    operations: Vec<Arc<Descriptor>>,
    /// The number of the next temporary.
    next: usize,
}

impl Builder<'_> {
    fn attention(&mut self) -> Outcome {
        let &AttentionShape { batch, queries, heads, dim, .. } = self.shape;
        let (sizes, steps) =
            ([batch, heads, queries, dim], [queries * heads * dim, dim, heads * dim, 1]);
        let (q, out) =
            (self.tensor(A, self.kind, sizes, steps)?, self.tensor(OUT, self.kind, sizes, steps)?);
        let (query_lens, key_lens) =
            (self.scalar(QUERY_LENS, INTEGER)?, self.scalar(KEY_LENS, INTEGER)?);
        let [k, v] = self.keys_and_values()?;

        let products = self.temporary(FLOAT, self.scores())?;
        self.product([&q, &k, &products])?;
        let scale = self.scalar(SCALE, FLOAT)?;
        let mut scores = self.each(CUDNN_POINTWISE_MUL, [FLOAT; 2], &[&products, &scale])?;
        if is_masked(self.shape) {
            scores = self.mask_later_keys(&scores, &query_lens, &key_lens)?;
        }
        let weights = self.softmax(&scores)?;
        self.product([&weights, &v, &out])
    }

    /// The keys are transposed.
    fn keys_and_values(&self) -> Outcome<[Tensor; 2]> {
        let &AttentionShape { batch, keys, key_heads, dim, .. } = self.shape;
        let transposed = |[a, b, c, d]: [usize; 4]| [a, b, d, c];
        let sizes = [batch, key_heads, keys, dim];
        let steps = [keys * key_heads * dim, dim, key_heads * dim, 1];
        let k = self.tensor(B, self.kind, transposed(sizes), transposed(steps))?;
        Ok([k, self.tensor(VALUES, self.kind, sizes, steps)?])
    }

    fn mask_later_keys(
        &mut self,
        scores: &Tensor,
        query_lens: &Tensor,
        key_lens: &Tensor,
    ) -> Outcome<Tensor> {
        let [mut row, column] = self.indices(scores, FLOAT)?;
        if has_lens(self.shape) {
            for (mode, lens) in [(CUDNN_POINTWISE_ADD, key_lens), (CUDNN_POINTWISE_SUB, query_lens)]
            {
                row = self.each(mode, [INTEGER; 2], &[&row, lens])?;
            }
        }
        let is_kept = self.each(CUDNN_POINTWISE_CMP_GE, [BOOLEAN; 2], &[&row, &column])?;
        let fill = self.scalar(CAUSAL_FILL, FLOAT)?;
        self.each(CUDNN_POINTWISE_BINARY_SELECT, [FLOAT; 2], &[scores, &fill, &is_kept])
    }

    /// The row and the column of each score.
    fn indices(&mut self, scores: &Tensor, arithmetic: c_int) -> Outcome<[Tensor; 2]> {
        let (types, sizes) = ([arithmetic, INTEGER], self.scores());
        let mut along =
            |axis| self.pointwise(CUDNN_POINTWISE_GEN_INDEX, Some(axis), types, sizes, &[scores]);
        Ok([along(2)?, along(3)?])
    }

    fn softmax(&mut self, scores: &Tensor) -> Outcome<Tensor> {
        let most = self.reduce(CUDNN_REDUCE_TENSOR_MAX, scores)?;
        let lowered = self.each(CUDNN_POINTWISE_SUB, [FLOAT; 2], &[scores, &most])?;
        let powers = self.each(CUDNN_POINTWISE_EXP, [FLOAT; 2], &[&lowered])?;
        let total = self.reduce(CUDNN_REDUCE_TENSOR_ADD, &powers)?;
        let logarithm =
            self.pointwise(CUDNN_POINTWISE_LOG, None, [FLOAT; 2], self.rows(), &[&total])?;
        self.pointwise(CUDNN_POINTWISE_ADD, None, [FLOAT; 2], self.rows(), &[&most, &logarithm])?;
        self.each(CUDNN_POINTWISE_DIV, [FLOAT, self.kind], &[&powers, &total])
    }

    fn scores(&self) -> [usize; 4] {
        [self.shape.batch, self.shape.heads, self.shape.queries, self.shape.keys]
    }

    fn rows(&self) -> [usize; 4] {
        [self.shape.batch, self.shape.heads, self.shape.queries, 1]
    }

    fn product(&mut self, [a, b, c]: [&Tensor; 3]) -> Outcome {
        let arithmetic = (CUDNN_ATTR_MATMUL_COMP_TYPE, Enumerated(CUDNN_TYPE_DATA_TYPE, FLOAT));
        let settings = Descriptor::new(self.cudnn, CUDNN_BACKEND_MATMUL_DESCRIPTOR, &[arithmetic])?;
        let ends = [
            (CUDNN_ATTR_OPERATION_MATMUL_ADESC, a),
            (CUDNN_ATTR_OPERATION_MATMUL_BDESC, b),
            (CUDNN_ATTR_OPERATION_MATMUL_CDESC, c),
            (CUDNN_ATTR_OPERATION_MATMUL_DESC, &settings),
        ];
        self.add(CUDNN_BACKEND_OPERATION_MATMUL_DESCRIPTOR, &ends)
    }

    fn reduce(&mut self, operator: c_int, input: &Tensor) -> Outcome<Tensor> {
        let settings = [
            (CUDNN_ATTR_REDUCTION_COMP_TYPE, Enumerated(CUDNN_TYPE_DATA_TYPE, FLOAT)),
            (
                CUDNN_ATTR_REDUCTION_OPERATOR,
                Enumerated(CUDNN_TYPE_REDUCTION_OPERATOR_TYPE, operator),
            ),
        ];
        let settings = Descriptor::new(self.cudnn, CUDNN_BACKEND_REDUCTION_DESCRIPTOR, &settings)?;
        let result = self.temporary(FLOAT, self.rows())?;
        let ends = [
            (CUDNN_ATTR_OPERATION_REDUCTION_DESC, &settings),
            (CUDNN_ATTR_OPERATION_REDUCTION_XDESC, input),
            (CUDNN_ATTR_OPERATION_REDUCTION_YDESC, &result),
        ];
        self.add(CUDNN_BACKEND_OPERATION_REDUCTION_DESCRIPTOR, &ends).map(|()| result.clone())
    }

    /// A pointwise operation with a result for each score.
    fn each(&mut self, mode: c_int, types: [c_int; 2], inputs: &[&Tensor]) -> Outcome<Tensor> {
        self.pointwise(mode, None, types, self.scores(), inputs)
    }

    fn pointwise(
        &mut self,
        mode: c_int,
        axis: Option<i64>,
        [arithmetic, result_type]: [c_int; 2],
        sizes: [usize; 4],
        inputs: &[&Tensor],
    ) -> Outcome<Tensor> {
        let settings = [
            (CUDNN_ATTR_POINTWISE_MODE, Enumerated(CUDNN_TYPE_POINTWISE_MODE, mode)),
            (CUDNN_ATTR_POINTWISE_MATH_PREC, Enumerated(CUDNN_TYPE_DATA_TYPE, arithmetic)),
            (CUDNN_ATTR_POINTWISE_AXIS, Integers(axis.as_slice())),
        ];
        let settings = &settings[..2 + usize::from(axis.is_some())];
        let settings = Descriptor::new(self.cudnn, CUDNN_BACKEND_POINTWISE_DESCRIPTOR, settings)?;
        let result = self.temporary(result_type, sizes)?;
        let places = [
            CUDNN_ATTR_OPERATION_POINTWISE_PW_DESCRIPTOR,
            CUDNN_ATTR_OPERATION_POINTWISE_YDESC,
            CUDNN_ATTR_OPERATION_POINTWISE_XDESC,
            CUDNN_ATTR_OPERATION_POINTWISE_BDESC,
            CUDNN_ATTR_OPERATION_POINTWISE_TDESC,
        ];
        let ends = Vec::from_iter(places.into_iter().zip([&[&settings, &result], inputs].concat()));
        self.add(CUDNN_BACKEND_OPERATION_POINTWISE_DESCRIPTOR, &ends).map(|()| result.clone())
    }

    /// Adds an operation, each of whose attributes is a descriptor.
    fn add(&mut self, kind: c_int, ends: &[(c_int, &Arc<Descriptor>)]) -> Outcome {
        let attributes =
            ends.iter().map(|(place, end)| (*place, Descriptors(std::slice::from_ref(end))));
        self.operations.push(Descriptor::new(self.cudnn, kind, &Vec::from_iter(attributes))?);
        Ok(())
    }

    fn temporary(&mut self, kind: c_int, sizes: [usize; 4]) -> Outcome<Tensor> {
        self.next += 1;
        self.describe(
            self.next - 1,
            kind,
            [sizes, dense(sizes)],
            (CUDNN_ATTR_TENSOR_IS_VIRTUAL, Boolean(true)),
        )
    }

    fn tensor(
        &self,
        number: usize,
        kind: c_int,
        sizes: [usize; 4],
        steps: [usize; 4],
    ) -> Outcome<Tensor> {
        self.describe(number, kind, [sizes, steps], (CUDNN_ATTR_TENSOR_IS_VIRTUAL, Boolean(false)))
    }

    /// A number that each execution reads from the host.
    fn scalar(&self, number: usize, kind: c_int) -> Outcome<Tensor> {
        self.describe(number, kind, [[1; 4]; 2], (CUDNN_ATTR_TENSOR_IS_BY_VALUE, Boolean(true)))
    }

    fn describe(
        &self,
        number: usize,
        kind: c_int,
        layout: [[usize; 4]; 2],
        storage: (c_int, Value),
    ) -> Outcome<Tensor> {
        let [sizes, steps] = layout.map(|list| list.map(|n| n as i64));
        Descriptor::new(
            self.cudnn,
            CUDNN_BACKEND_TENSOR_DESCRIPTOR,
            &[
                (CUDNN_ATTR_TENSOR_DATA_TYPE, Enumerated(CUDNN_TYPE_DATA_TYPE, kind)),
                (CUDNN_ATTR_TENSOR_DIMENSIONS, Integers(&sizes)),
                (CUDNN_ATTR_TENSOR_STRIDES, Integers(&steps)),
                (CUDNN_ATTR_TENSOR_UNIQUE_ID, Integers(&[number as i64 + 1])),
                (CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, Integers(&[16])),
                storage,
            ],
        )
    }
}

fn dense([_, heads, rows, columns]: [usize; 4]) -> [usize; 4] {
    [heads.saturating_mul(rows * columns), rows * columns, columns, 1]
}
