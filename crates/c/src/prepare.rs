//! Planning products and convolutions ahead of their first use.

use anabranch::{Conv2d, Float, LibraryCall, Matmul};

use crate::conv::{anabranch_conv2d_desc, described};
use crate::device::{anabranch_device, device_of};
use crate::element::with_float;
use crate::input::{Growing, check_flags};
use crate::matmul::anabranch_matmul_desc;
use crate::status::{Outcome, anabranch_status, invalid, run};

/// The call's epilogue has a bias.
pub const ANABRANCH_PREPARE_BIAS: u32 = 1;
/// It has a residual.
pub const ANABRANCH_PREPARE_RESIDUAL: u32 = 2;
/// It ends with ReLU.
pub const ANABRANCH_PREPARE_RELU: u32 = 4;
/// It ends with GELU.
pub const ANABRANCH_PREPARE_GELU: u32 = 8;
/// The call is anabranch_conv2d_backward_data.
pub const ANABRANCH_PREPARE_BACKWARD_DATA: u32 = 16;
/// The call is anabranch_conv2d_backward_filter.
pub const ANABRANCH_PREPARE_BACKWARD_FILTER: u32 = 32;

fn with_epilogue(call: LibraryCall, flags: u32) -> Outcome<LibraryCall> {
    let call = if flags & ANABRANCH_PREPARE_BIAS == 0 { call } else { call.bias() };
    let call = if flags & ANABRANCH_PREPARE_RESIDUAL == 0 { call } else { call.residual() };
    match flags & (ANABRANCH_PREPARE_RELU | ANABRANCH_PREPARE_GELU) {
        0 => Ok(call),
        ANABRANCH_PREPARE_RELU => Ok(call.relu()),
        ANABRANCH_PREPARE_GELU => Ok(call.gelu()),
        _ => Err(invalid("the flags name both activations")),
    }
}

fn product<T: Float>(product: &Matmul, flags: u32) -> Outcome<LibraryCall> {
    check_flags(flags, 2 * ANABRANCH_PREPARE_GELU - 1)?;
    with_epilogue(LibraryCall::matmul::<T>(product), flags)
}

fn convolution<T: Float>(conv: &Conv2d, flags: u32) -> Outcome<LibraryCall> {
    check_flags(flags, 2 * ANABRANCH_PREPARE_BACKWARD_FILTER - 1)?;
    let call = match flags & (ANABRANCH_PREPARE_BACKWARD_DATA | ANABRANCH_PREPARE_BACKWARD_FILTER) {
        0 => LibraryCall::conv2d::<T>(conv),
        ANABRANCH_PREPARE_BACKWARD_DATA => LibraryCall::conv2d_backward_data::<T>(conv),
        ANABRANCH_PREPARE_BACKWARD_FILTER => LibraryCall::conv2d_backward_filter::<T>(conv),
        _ => return Err(invalid("the flags name both gradients")),
    };
    with_epilogue(call, flags)
}

/// Plans and tunes a call of anabranch_matmul, whose views start at multiples of 256 bytes, ahead of its first
/// use. `flags` are ANABRANCH_PREPARE flags. The result is stored for later runs. A shape that is already in use
/// keeps its plan. Any thread may call this, also during a capture.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn anabranch_prepare_matmul(
    device: Option<&anabranch_device>,
    desc: *const anabranch_matmul_desc,
    alpha: f32,
    beta: f32,
    flags: u32,
) -> anabranch_status {
    run("anabranch_prepare_matmul", || {
        // SAFETY: the header's contract.
        let desc = unsafe { Growing::read(desc)? };
        let call = with_float!(desc.element, product(&desc.product()?.scaled(alpha, beta), flags))?;
        Ok(device_of(device)?.prepare(&call)?)
    })
}

/// The same for anabranch_conv2d, or for the gradient that `flags` name.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn anabranch_prepare_conv2d(
    device: Option<&anabranch_device>,
    desc: *const anabranch_conv2d_desc,
    flags: u32,
) -> anabranch_status {
    run("anabranch_prepare_conv2d", || {
        // SAFETY: the header's contract.
        let (element, conv) = unsafe { described(desc)? };
        Ok(device_of(device)?.prepare(&with_float!(element, convolution(&conv, flags))?)?)
    })
}
