//! Planning a product, a convolution or attention ahead of its first use.

use super::attention::Indirection;
use super::library::{Request, alignment_class};
use super::mixed::check_integer_factors;
use super::{Attention, Conv2d, Matmul};
use crate::api::device::Device;
use crate::backend::{PlanRequest, Problem, Work};
use crate::base::config::Tuning;
use crate::base::error::{Outcome, Result, invalid};
use crate::base::fp8::Fp8;
use crate::base::number::Float;
use crate::base::shape::{Activation, ConvShape, ElementKind};

/// No device holds an array that is larger.
const LARGEST_OPERAND: usize = 1 << 40;

/// A product, a convolution or attention without its arrays, for [`Device::prepare`].
///
/// Each constructor has the name and the element types of the [`Stream`](crate::Stream) method that it
/// stands for. Each setter has the name of the one of [`Epilogue`](crate::Epilogue) or
/// [`AttentionInputs`](crate::AttentionInputs).
#[derive(Clone, Debug, PartialEq)]
#[must_use]
pub struct LibraryCall {
    shape: Shape,
    /// The types of the two inputs and the result.
    kinds: [ElementKind; 3],
    bias: bool,
    residual: bool,
    activation: Activation,
    indirection: Indirection,
    alignments: Vec<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Shape {
    Matmul(Matmul),
    Conv(Conv2d),
    ConvData(Conv2d),
    ConvFilter(Conv2d),
    Attention(Attention),
}

impl LibraryCall {
    fn new(shape: Shape, kinds: [ElementKind; 3]) -> Self {
        Self {
            shape,
            kinds,
            bias: false,
            residual: false,
            activation: Activation::Identity,
            indirection: Indirection::default(),
            alignments: Vec::new(),
        }
    }

    /// A call of [`matmul`](crate::Stream::matmul) or [`matmul_fused`](crate::Stream::matmul_fused).
    pub fn matmul<T: Float>(product: &Matmul) -> Self {
        Self::new(Shape::Matmul(*product), [T::FLOAT_KIND.into(); 3])
    }

    /// A call of [`matmul_to_f32`](crate::Stream::matmul_to_f32).
    pub fn matmul_to_f32<T: Float>(product: &Matmul) -> Self {
        let input = T::FLOAT_KIND.into();
        Self::new(Shape::Matmul(*product), [input, input, ElementKind::F32])
    }

    /// A call of [`matmul_fp8`](crate::Stream::matmul_fp8).
    pub fn matmul_fp8<A: Fp8, B: Fp8, T: Float>(product: &Matmul) -> Self {
        Self::new(Shape::Matmul(*product), [A::KIND, B::KIND, T::FLOAT_KIND.into()])
    }

    /// A call of [`matmul_i8`](crate::Stream::matmul_i8).
    pub fn matmul_i8(product: &Matmul) -> Self {
        Self::new(Shape::Matmul(*product), [ElementKind::I8, ElementKind::I8, ElementKind::I32])
    }

    /// A call of [`conv2d`](crate::Stream::conv2d) or [`conv2d_fused`](crate::Stream::conv2d_fused).
    pub fn conv2d<T: Float>(conv: &Conv2d) -> Self {
        Self::new(Shape::Conv(*conv), [T::FLOAT_KIND.into(); 3])
    }

    /// A call of [`conv2d_backward_data`](crate::Stream::conv2d_backward_data).
    pub fn conv2d_backward_data<T: Float>(conv: &Conv2d) -> Self {
        Self::new(Shape::ConvData(*conv), [T::FLOAT_KIND.into(); 3])
    }

    /// A call of [`conv2d_backward_filter`](crate::Stream::conv2d_backward_filter).
    pub fn conv2d_backward_filter<T: Float>(conv: &Conv2d) -> Self {
        Self::new(Shape::ConvFilter(*conv), [T::FLOAT_KIND.into(); 3])
    }

    /// A call of [`attention`](crate::Stream::attention).
    pub fn attention<T: Float>(attention: &Attention) -> Self {
        Self::new(Shape::Attention(*attention), [T::FLOAT_KIND.into(); 3])
    }

    /// The epilogue adds a bias.
    pub fn bias(self) -> Self {
        Self { bias: true, ..self }
    }

    /// The epilogue adds a residual.
    pub fn residual(self) -> Self {
        Self { residual: true, ..self }
    }

    /// The epilogue ends with ReLU.
    pub fn relu(self) -> Self {
        Self { activation: Activation::Relu, ..self }
    }

    /// The epilogue ends with GELU.
    pub fn gelu(self) -> Self {
        Self { activation: Activation::Gelu, ..self }
    }

    /// Attention is given the lengths of its queries.
    pub fn query_lens(self) -> Self {
        Self { indirection: Indirection { query_lens: true, ..self.indirection }, ..self }
    }

    /// Attention is given the lengths of its keys.
    pub fn key_lens(self) -> Self {
        Self { indirection: Indirection { key_lens: true, ..self.indirection }, ..self }
    }

    /// Attention's keys and values are in fp8.
    pub fn fp8(self) -> Self {
        Self { indirection: Indirection { scales: true, ..self.indirection }, ..self }
    }

    /// Attention's keys are in pages of `page_len`, in an array of `len` elements. So are its values.
    pub fn pages(self, page_len: usize, len: usize) -> Self {
        let pages = Some((page_len, len));
        Self { indirection: Indirection { pages, ..self.indirection }, ..self }
    }

    /// For views that do not start at a multiple of 256 bytes, which have plans of their own: each
    /// operand's offset in bytes from the start of its array.
    ///
    /// The order is the two inputs (for attention, the queries and the keys) and the result. Then come those
    /// that the call has of the bias, the residual, the two scales, the values, the lengths of the queries
    /// and of the keys, and the table of pages. Offsets that are left out at the end are 0.
    pub fn byte_offsets(self, offsets: &[usize]) -> Self {
        let alignment = |offset: &usize| 1 << (offset | 256).trailing_zeros();
        Self { alignments: offsets.iter().map(alignment).collect(), ..self }
    }

    /// The problem that the call would pose with aligned operands, and the call's own mode of tuning.
    fn problem(&self) -> Outcome<(Problem, Option<Tuning>)> {
        let Self { shape, kinds, bias, residual, activation, indirection, .. } = *self;
        let takes_epilogue =
            matches!(shape, Shape::Matmul(_) | Shape::Conv(_)) && kinds[0] != ElementKind::I8;
        if !takes_epilogue && (bias || residual || activation != Activation::Identity) {
            let reason = "only a product of floats or a forward convolution has an epilogue";
            return Err(invalid("call", reason));
        }
        let convolution = |conv: Conv2d, work: fn(ConvShape) -> Work| conv.request(work, [""; 3]);
        let request: Request = match shape {
            Shape::Attention(attention) => {
                return Ok((attention.problem(kinds[0], indirection)?.0, attention.tuning));
            }
            _ if indirection != Indirection::default() => {
                return Err(invalid(
                    "call",
                    "only attention has lengths or pages, or a cache in fp8",
                ));
            }
            Shape::Matmul(product) => product.check()?,
            Shape::Conv(conv) => convolution(conv, Work::Conv)?,
            Shape::ConvData(conv) => convolution(conv, Work::ConvData)?,
            Shape::ConvFilter(conv) => convolution(conv, Work::ConvFilter)?,
        };
        if kinds[0] == ElementKind::I8 {
            check_integer_factors(&request)?;
        }
        Ok((Problem { bias, residual, activation, ..request.problem(kinds) }, request.tuning))
    }

    /// Gives `problem` the call's alignments, and checks that arrays could be its operands.
    fn place(&self, problem: &mut Problem) -> Outcome {
        let (count, given) = (problem.operands().count(), self.alignments.len());
        if given > count {
            return Err(invalid("call", format!("it has {count} operands, but {given} offsets")));
        }
        let (lens, kinds) = (problem.lens(), problem.kinds());
        for (number, operand) in problem.operands().enumerate() {
            let (len, size) = (lens[operand], kinds[operand].size());
            let alignment = self.alignments.get(number).copied().unwrap_or(256);
            if len > LARGEST_OPERAND / size {
                let reason = format!("operand {number} has {len} elements, which is over 1 TiB");
                return Err(invalid("call", reason));
            }
            if alignment < size {
                let reason = format!("offset {number} is no multiple of an element's {size} bytes");
                return Err(invalid("call", reason));
            }
            problem.alignments[operand] = alignment_class(alignment);
        }
        Ok(())
    }
}

impl Device {
    /// Plans and tunes a call ahead of its first use, which then need not stop. The result is stored in
    /// [`Config::cache_dir`](crate::Config::cache_dir) for later runs.
    ///
    /// It tunes for about a second at most, unless the [mode](Tuning) is `Thorough`. With `Off` or
    /// `Deterministic` it only plans. A shape that is already in use keeps its plan, and so its bits: only
    /// later runs gain. Any thread may call this, also during a capture, and other threads' calls go on
    /// meanwhile. It fails if the pool has no room to try plans out. The CPU only checks the call.
    ///
    /// ```
    /// use anabranch::{Device, LibraryCall, Matmul, bf16};
    ///
    /// let device = Device::global()?;
    /// for rows in [1, 8, 64] {
    ///     let product = Matmul::new(rows, 1024, 256).transpose_b(true);
    ///     device.prepare(&LibraryCall::matmul::<bf16>(&product).bias().gelu())?;
    /// }
    /// # Ok::<(), anabranch::Error>(())
    /// ```
    #[track_caller]
    pub fn prepare(&self, library_call: &LibraryCall) -> Result<()> {
        self.enter("prepare", |call| {
            self.core.backend().fault().check()?;
            let (mut problem, tuning) = library_call.problem()?;
            library_call.place(&mut problem)?;
            let [inputs, _, results, _] = problem.work.lens();
            // Neither an empty result nor the filter's gradient for an empty batch takes a plan.
            if results == 0 || (inputs == 0 && matches!(problem.work, Work::ConvFilter(_))) {
                return Ok(());
            }
            let tuning = tuning.unwrap_or(self.config().tuning);
            self.core.prepare(call, &PlanRequest::new(problem, tuning))
        })
    }
}
