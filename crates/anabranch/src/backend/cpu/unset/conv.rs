//! Which results of a convolution, or of one of its gradients, depend on unset values.
//!
//! Each of the three tensors is a set of planes, one for each pair of its first two indices. A result's plane
//! depends on a whole class of an input's planes, such as the channels of one group in one image. So those are
//! merged first, and the merged plane is then spread over the result's by the geometry of the filter.

use anabranch_ptx::Mark;

use super::{Elements, Tracker, inputs, joined};
use crate::backend::library::{A, B, BIAS, OUT, PlanArguments, RESIDUAL};
use crate::backend::{Problem, Work};
use crate::base::shape::ConvShape;

/// In the order of [`ConvShape::tensors`].
#[derive(Clone, Copy, PartialEq)]
enum Tensor {
    Input,
    Filter,
    Output,
}

/// The first two indices of an element, and its place in their plane.
type Position = ([usize; 2], usize);

impl Tensor {
    fn sizes(self, shape: &ConvShape) -> [usize; 4] {
        shape.tensors()[self as usize]
    }

    fn plane_len(self, shape: &ConvShape) -> usize {
        self.sizes(shape)[2..].iter().product()
    }

    /// The position of each element, in the order of memory.
    fn positions(self, shape: &ConvShape) -> impl Iterator<Item = Position> {
        let (sizes, plane_len) = (self.sizes(shape), self.plane_len(shape));
        let [outer, channel, _, pixel] = shape.layout.steps(sizes);
        (0..sizes[0] * outer).map(move |index| {
            ([index / outer, index / channel % sizes[1]], index / pixel % plane_len)
        })
    }

    /// The class of one of this tensor's planes. It meets the planes of the `other` that have the same class.
    fn class(self, other: Self, shape: &ConvShape, [outer, channel]: [usize; 2]) -> usize {
        let [inputs, outputs] = [shape.in_channels, shape.out_channels].map(|n| n / shape.groups);
        match (self, other) {
            (Self::Input, Self::Output) => outer * shape.groups + channel / inputs,
            (Self::Output, Self::Input) => outer * shape.groups + channel / outputs,
            (Self::Filter, Self::Input) => outer / outputs * inputs + channel,
            (Self::Filter, _) => outer,
            (Self::Input | Self::Output, _) => channel,
        }
    }
}

/// Each pixel of the input, tap of the filter and pixel of the output that meet in a term.
fn links(shape: &ConvShape) -> impl Iterator<Item = [usize; 3]> {
    let along = move |axis: usize| {
        let pairs = (0..shape.filter[axis])
            .flat_map(move |tap| (0..shape.output[axis]).map(move |output| (tap, output)));
        pairs.filter_map(move |(tap, output)| {
            let padded = output * shape.stride[axis] + tap * shape.dilation[axis];
            let input = padded.checked_sub(shape.padding[axis])?;
            (input < shape.input[axis]).then_some([input, tap, output])
        })
    };
    let widths = [shape.input[1], shape.filter[1], shape.output[1]];
    along(0).flat_map(move |rows| {
        along(1).map(move |columns| [0, 1, 2].map(|one| rows[one] * widths[one] + columns[one]))
    })
}

/// Gives the mark that each element of the result `to` gets from the input `from`, which has `marks`.
fn spread<'a>(
    shape: &'a ConvShape,
    marks: &Elements,
    from: Tensor,
    to: Tensor,
) -> impl Fn(Position) -> Mark + use<'a> {
    let [from_len, to_len] = [from, to].map(|tensor| tensor.plane_len(shape));
    // A class whose planes are all set has an empty one here.
    let mut merged = Vec::<Elements>::new();
    for (&mark, (plane, place)) in marks.0.iter().zip(from.positions(shape)) {
        if mark != Mark::SET {
            let class = from.class(to, shape, plane);
            merged.resize_with(merged.len().max(class + 1), Elements::default);
            merged[class].0.resize(from_len, Mark::SET);
            merged[class].0[place] = mark;
        }
    }
    for plane in merged.iter_mut().filter(|plane| !plane.are_set()) {
        let mut reached = vec![Mark::SET; to_len];
        for link in links(shape) {
            let result = &mut reached[link[to as usize]];
            *result = joined([*result, plane.get(link[from as usize])]);
        }
        plane.0 = reached;
    }
    move |(plane, place)| {
        merged.get(to.class(from, shape, plane)).map_or(Mark::SET, |reached| reached.get(place))
    }
}

pub(super) fn follow(
    tracker: &Tracker,
    problem: &Problem,
    shape: &ConvShape,
    call: &PlanArguments,
) {
    use Tensor::{Filter, Input, Output};
    let (reader, [of_a, of_b, result]) = match problem.work {
        Work::ConvData(_) => ("conv2d_backward_data", [Output, Filter, Input]),
        Work::ConvFilter(_) => ("conv2d_backward_filter", [Output, Input, Filter]),
        _ => ("conv2d", [Input, Filter, Output]),
    };
    let name = |tensor| ["the input", "the filter", "the output's gradient"][tensor as usize];
    let input = inputs(problem, call, reader);
    let operands =
        [(A, name(of_a)), (B, name(of_b)), (BIAS, "the bias"), (RESIDUAL, "the residual")]
            .map(|(operand, name)| tracker.read(input(operand, name)));
    let out = input(OUT, "");
    if operands.iter().all(Elements::are_set) {
        return tracker.set(out.address..out.address + out.len * out.size);
    }
    let [a, b, bias, residual] = &operands;
    let (a, b) = (spread(shape, a, of_a, result), spread(shape, b, of_b, result));
    let results = result.positions(shape).enumerate().map(|(index, position)| {
        let ([_, channel], _) = position;
        joined([a(position), b(position), bias.get(channel), residual.get(index)])
    });
    tracker.write(out.address, out.size, results);
}
