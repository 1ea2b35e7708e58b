//! Convolutions and their gradients.

use anabranch::{Conv2d, Float, Layout, Stream};

use crate::array::anabranch_view;
use crate::element::{Operands, anabranch_epilogue, anabranch_type, with_float};
use crate::input::{Growing, check_flags, growing, required};
use crate::status::{Outcome, anabranch_status, run};
use crate::stream::{anabranch_stream, stream_of};

/// Images and filters have their channels last in memory, which is faster.
pub const ANABRANCH_CONV_NHWC: u32 = 1;
/// A GPU may round F32 inputs to TF32.
pub const ANABRANCH_CONV_TF32: u32 = 2;

/// The shape of a 2-D convolution, which does not flip its filter. Pairs are vertical, then horizontal.
#[repr(C)]
pub struct anabranch_conv2d_desc {
    pub size: usize,
    /// F32, F16 or BF16.
    pub element: anabranch_type,
    /// ANABRANCH_CONV flags.
    pub flags: u32,
    /// Batch, channels, rows and columns, whatever the order in memory.
    pub input: [usize; 4],
    /// Output channels, input channels of a group, rows and columns.
    pub filter: [usize; 4],
    pub padding: [usize; 2],
    /// 0 means 1, here and below.
    pub stride: [usize; 2],
    pub dilation: [usize; 2],
    pub groups: usize,
}
growing!(anabranch_conv2d_desc);

/// # Safety
/// The header's contract.
pub(crate) unsafe fn described(
    desc: *const anabranch_conv2d_desc,
) -> Outcome<(anabranch_type, Conv2d)> {
    // SAFETY: the caller's promise.
    let desc = unsafe { Growing::read(desc)? };
    check_flags(desc.flags, ANABRANCH_CONV_NHWC | ANABRANCH_CONV_TF32)?;
    let conv = Conv2d::new(desc.input, desc.filter)
        .padding(desc.padding)
        .stride(desc.stride.map(|step| step.max(1)))
        .dilation(desc.dilation.map(|step| step.max(1)))
        .groups(desc.groups.max(1))
        .layout(if desc.flags & ANABRANCH_CONV_NHWC == 0 { Layout::Nchw } else { Layout::Nhwc })
        .tf32(desc.flags & ANABRANCH_CONV_TF32 != 0);
    Ok((desc.element, conv))
}

fn forward<'a, T: Float>(
    stream: &Stream,
    conv: &Conv2d,
    [x, w, y]: [anabranch_view<'a>; 3],
    epilogue: Option<anabranch_epilogue<'a>>,
) -> Outcome {
    // SAFETY: these are all the operands.
    let Operands { inputs: [x, w], extras, mut output } =
        unsafe { Operands::<T>::new([(x, "x"), (w, "w"), (y, "y")], epilogue)? };
    Ok(stream.conv2d_fused(conv, &x, &w, extras.epilogue()?, &mut output)?)
}

fn data<T: Float>(stream: &Stream, conv: &Conv2d, [dy, w, dx]: [anabranch_view; 3]) -> Outcome {
    // SAFETY: these are all the operands.
    let mut all = unsafe { Operands::<T>::new([(dy, "dy"), (w, "w"), (dx, "dx")], None)? };
    Ok(stream.conv2d_backward_data(conv, &all.inputs[0], &all.inputs[1], &mut all.output)?)
}

fn filter<T: Float>(stream: &Stream, conv: &Conv2d, [dy, x, dw]: [anabranch_view; 3]) -> Outcome {
    // SAFETY: these are all the operands.
    let mut all = unsafe { Operands::<T>::new([(dy, "dy"), (x, "x"), (dw, "dw")], None)? };
    Ok(stream.conv2d_backward_filter(conv, &all.inputs[0], &all.inputs[1], &mut all.output)?)
}

fn bias<T: Float>(stream: &Stream, conv: &Conv2d, [dy, db]: [anabranch_view; 2]) -> Outcome {
    // SAFETY: these are all the operands.
    let (dy, db) = (dy.read("dy")?, unsafe { db.write("db", [(dy, "dy")])? });
    Ok(stream.conv2d_backward_bias(conv, &dy.cast::<T>()?, &mut db.cast()?)?)
}

/// Stores four numbers: the batch, channels, rows and columns of the output.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn anabranch_conv2d_output_shape(
    desc: *const anabranch_conv2d_desc,
    shape: *mut usize,
) -> anabranch_status {
    // SAFETY: the header's contract, and there is room for four numbers.
    run("anabranch_conv2d_output_shape", || unsafe {
        let shape = required(std::ptr::NonNull::new(shape), "the place for the result")?;
        shape.cast().write(described(desc)?.1.output_shape()?);
        Ok(())
    })
}

/// Convolves input `x` with filter `w` into `y`, summing in F32. `epilogue` may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn anabranch_conv2d<'a>(
    stream: Option<&anabranch_stream>,
    desc: *const anabranch_conv2d_desc,
    x: anabranch_view<'a>,
    w: anabranch_view<'a>,
    y: anabranch_view<'a>,
    epilogue: *const anabranch_epilogue<'a>,
) -> anabranch_status {
    run("anabranch_conv2d", || {
        // SAFETY: the header's contract.
        let ((element, conv), epilogue) =
            unsafe { (described(desc)?, anabranch_epilogue::optional(epilogue)?) };
        with_float!(element, forward(stream_of(stream)?, &conv, [x, w, y], epilogue))
    })
}

/// Overwrites `dx` with the gradient of the input.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn anabranch_conv2d_backward_data(
    stream: Option<&anabranch_stream>,
    desc: *const anabranch_conv2d_desc,
    dy: anabranch_view,
    w: anabranch_view,
    dx: anabranch_view,
) -> anabranch_status {
    run("anabranch_conv2d_backward_data", || {
        // SAFETY: the header's contract.
        let (element, conv) = unsafe { described(desc)? };
        with_float!(element, data(stream_of(stream)?, &conv, [dy, w, dx]))
    })
}

/// Overwrites `dw` with the gradient of the filter.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn anabranch_conv2d_backward_filter(
    stream: Option<&anabranch_stream>,
    desc: *const anabranch_conv2d_desc,
    dy: anabranch_view,
    x: anabranch_view,
    dw: anabranch_view,
) -> anabranch_status {
    run("anabranch_conv2d_backward_filter", || {
        // SAFETY: the header's contract.
        let (element, conv) = unsafe { described(desc)? };
        with_float!(element, filter(stream_of(stream)?, &conv, [dy, x, dw]))
    })
}

/// Overwrites `db` with the gradient of the bias.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn anabranch_conv2d_backward_bias(
    stream: Option<&anabranch_stream>,
    desc: *const anabranch_conv2d_desc,
    dy: anabranch_view,
    db: anabranch_view,
) -> anabranch_status {
    run("anabranch_conv2d_backward_bias", || {
        // SAFETY: the header's contract.
        let (element, conv) = unsafe { described(desc)? };
        with_float!(element, bias(stream_of(stream)?, &conv, [dy, db]))
    })
}
