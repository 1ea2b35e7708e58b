//! Convolutions and their gradients.

use super::library::{Epilogue, Request};
use crate::api::array::{AsView, AsViewMut};
use crate::api::stream::Stream;
use crate::backend::{Builtin, Operation, Work};
use crate::base::config::Tuning;
use crate::base::error::{Call, Outcome, Result, check_len, invalid};
use crate::base::number::Float;
use crate::base::shape::{ConvShape, Layout};

/// The shape and settings of a 2-D convolution, which like PyTorch's does not flip its filter.
///
/// Pairs are `[vertical, horizontal]`. No size or setting may exceed 2³¹ − 1, and only the batch and
/// the padding may be zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Conv2d {
    input: [usize; 4],
    filter: [usize; 4],
    stride: [usize; 2],
    padding: [usize; 2],
    dilation: [usize; 2],
    groups: usize,
    layout: Layout,
    tf32: bool,
    tuning: Option<Tuning>,
}

impl Conv2d {
    /// Whatever the [layout](Self::layout) in memory, `input` is `[batch, channels, rows, columns]`
    /// and `filter` is `[output channels, input channels of a group, rows, columns]`.
    pub const fn new(input: [usize; 4], filter: [usize; 4]) -> Self {
        Self {
            input,
            filter,
            stride: [1; 2],
            padding: [0; 2],
            dilation: [1; 2],
            groups: 1,
            layout: Layout::Nchw,
            tf32: false,
            tuning: None,
        }
    }

    /// The step between outputs. The default is 1.
    pub const fn stride(self, stride: [usize; 2]) -> Self {
        Self { stride, ..self }
    }

    /// The zeros on each side of the input. The default is none.
    pub const fn padding(self, padding: [usize; 2]) -> Self {
        Self { padding, ..self }
    }

    /// The step between the filter's elements. The default is 1.
    pub const fn dilation(self, dilation: [usize; 2]) -> Self {
        Self { dilation, ..self }
    }

    /// The number of independent groups of channels. The default is 1.
    pub const fn groups(self, groups: usize) -> Self {
        Self { groups, ..self }
    }

    /// The order in memory of the input, filter and output.
    pub const fn layout(self, layout: Layout) -> Self {
        Self { layout, ..self }
    }

    /// Whether a GPU may round `f32` inputs to TF32, which has 10 bits of mantissa and is much faster.
    pub const fn tf32(self, tf32: bool) -> Self {
        Self { tf32, ..self }
    }

    /// How a GPU chooses the plan for this convolution, instead of [`Config::tuning`](crate::Config::tuning).
    pub const fn tuning(self, tuning: Tuning) -> Self {
        Self { tuning: Some(tuning), ..self }
    }

    /// `[batch, channels, rows, columns]` of the output.
    #[track_caller]
    pub fn output_shape(&self) -> Result<[usize; 4]> {
        let shape = Call::run("Conv2d::output_shape", |_| self.check())?;
        Ok([shape.batch, shape.out_channels, shape.output[0], shape.output[1]])
    }

    /// The number of elements in the output.
    #[track_caller]
    pub fn output_len(&self) -> Result<usize> {
        Call::run("Conv2d::output_len", |_| Ok(self.check()?.output_len()))
    }

    fn check(&self) -> Outcome<ConvShape> {
        let Self { stride, padding, dilation, groups, layout, .. } = *self;
        let [batch, in_channels, rows, columns] = self.input;
        let [out_channels, group_channels, height, width] = self.filter;
        let refuse = |why: &str| Err(invalid("convolution", format!("{why}: {self:?}")));
        let positive = [&self.input[1..], &self.filter, &stride, &dilation, &[groups]];
        let positive = positive.into_iter().flatten();
        if positive.clone().any(|&size| size == 0) {
            return refuse("only the batch and the padding may be zero");
        }
        if positive.chain(&padding).chain([&batch]).any(|&size| size > i32::MAX as usize) {
            return refuse("a size is over 2147483647");
        }
        if group_channels * groups != in_channels || !out_channels.is_multiple_of(groups) {
            return refuse(
                "the groups must divide both channel counts, and the filter have a group's input channels",
            );
        }
        let (input, filter) = ([rows, columns], [height, width]);
        let output = [0, 1].map(|d| {
            let room = (input[d] + 2 * padding[d]).checked_sub(dilation[d] * (filter[d] - 1) + 1);
            room.map(|room| room / stride[d] + 1)
        });
        let [Some(out_rows), Some(out_columns)] = output else {
            return refuse("the filter is larger than the padded input");
        };
        let fits = |sizes: &[usize; 4]| {
            sizes.iter().try_fold(8usize, |len, &size| len.checked_mul(size.max(1))).is_some()
        };
        if ![self.input, self.filter, [batch, out_channels, out_rows, out_columns]].iter().all(fits)
        {
            return refuse("the number of elements overflows");
        }
        let output = [out_rows, out_columns];
        // A distance that is never stepped may be anything, so the least that gives this shape is passed on.
        let dilation = [0, 1].map(|d| if filter[d] == 1 { 1 } else { dilation[d] });
        let room = [0, 1].map(|d| input[d] + 2 * padding[d] - dilation[d] * (filter[d] - 1));
        let stride = [0, 1].map(|d| stride[d].min(room[d]));
        Ok(ConvShape {
            layout,
            batch,
            in_channels,
            out_channels,
            groups,
            input,
            filter,
            output,
            stride,
            padding,
            dilation,
        })
    }

    pub(super) fn request(
        &self,
        work: fn(ConvShape) -> Work,
        names: [&'static str; 3],
    ) -> Outcome<Request> {
        Ok(Request {
            work: work(self.check()?),
            names,
            strided: false,
            tf32: self.tf32,
            tuning: self.tuning,
            alpha: 1.0,
            beta: 0.0,
        })
    }
}

const FORWARD: [&str; 3] = ["the input", "the filter", "the output"];
const DY: &str = "the output's gradient";

impl Stream {
    /// Convolves input `x` with filter `w` into `y`, summing in `f32`. On a GPU, the first use of a
    /// shape [chooses](crate::Tuning) a plan.
    #[track_caller]
    pub fn conv2d<T: Float>(
        &self,
        conv: &Conv2d,
        x: &impl AsView<T>,
        w: &impl AsView<T>,
        y: &mut impl AsViewMut<T>,
    ) -> Result<()> {
        self.enter("conv2d", |call| {
            let request = conv.request(Work::Conv, FORWARD)?;
            self.solve(call, request, [x.as_view(), w.as_view()], Epilogue::new(), y.as_view_mut())
        })
    }

    /// Like [`conv2d`](Self::conv2d), with an epilogue.
    #[track_caller]
    pub fn conv2d_fused<T: Float>(
        &self,
        conv: &Conv2d,
        x: &impl AsView<T>,
        w: &impl AsView<T>,
        epilogue: Epilogue<T>,
        y: &mut impl AsViewMut<T>,
    ) -> Result<()> {
        self.enter("conv2d_fused", |call| {
            let request = conv.request(Work::Conv, FORWARD)?;
            self.solve(call, request, [x.as_view(), w.as_view()], epilogue, y.as_view_mut())
        })
    }

    /// Overwrites `dx` with the gradient of the input, given that of the output and the filter.
    #[track_caller]
    pub fn conv2d_backward_data<T: Float>(
        &self,
        conv: &Conv2d,
        dy: &impl AsView<T>,
        w: &impl AsView<T>,
        dx: &mut impl AsViewMut<T>,
    ) -> Result<()> {
        self.enter("conv2d_backward_data", |call| {
            let request =
                conv.request(Work::ConvData, [DY, "the filter", "the input's gradient"])?;
            self.solve(
                call,
                request,
                [dy.as_view(), w.as_view()],
                Epilogue::new(),
                dx.as_view_mut(),
            )
        })
    }

    /// Overwrites `dw` with the gradient of the filter, given that of the output and the input.
    #[track_caller]
    pub fn conv2d_backward_filter<T: Float>(
        &self,
        conv: &Conv2d,
        dy: &impl AsView<T>,
        x: &impl AsView<T>,
        dw: &mut impl AsViewMut<T>,
    ) -> Result<()> {
        self.enter("conv2d_backward_filter", |call| {
            let request =
                conv.request(Work::ConvFilter, [DY, "the input", "the filter's gradient"])?;
            let (dy, x, dw) = (dy.as_view(), x.as_view(), dw.as_view_mut());
            let [dy_len, x_len, dw_len, _] = request.work.lens();
            if dy_len == 0 && [dy.len(), x.len(), dw.len()] == [0, x_len, dw_len] {
                return self.fill_with(call, dw, T::zeroed());
            }
            self.solve(call, request, [dy, x], Epilogue::new(), dw)
        })
    }

    /// Overwrites `db` with the gradient of the bias: the sum of `dy` over each channel.
    #[track_caller]
    pub fn conv2d_backward_bias<T: Float>(
        &self,
        conv: &Conv2d,
        dy: &impl AsView<T>,
        db: &mut impl AsViewMut<T>,
    ) -> Result<()> {
        self.enter("conv2d_backward_bias", |call| {
            let (shape, dy, db) = (conv.check()?, dy.as_view(), db.as_view_mut());
            check_len(DY, shape.output_len(), dy.len())?;
            check_len("the bias's gradient", shape.out_channels, db.len())?;
            if dy.is_empty() {
                return self.fill_with(call, db, T::zeroed());
            }
            let parts = self.core.device().backend().bias_gradient_parts(&shape);
            let bytes = parts * db.len() * size_of::<f32>();
            let workspace = (parts > 1).then(|| self.core.allocate(call, bytes)).transpose()?;
            let sum =
                Operation::Builtin(Builtin::BiasGradient { kind: T::FLOAT_KIND, shape, parts });
            let mut accesses = vec![dy.read(), db.write()];
            accesses.extend(workspace.as_ref().map(|workspace| workspace.write()));
            // SAFETY: the accesses have the lengths that the shape implies.
            unsafe { self.core.submit(call, &sum, &accesses) }
        })
    }
}
