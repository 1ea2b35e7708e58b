//! Copies and fills.

use std::ffi::c_void;

use anabranch::{Stream, ViewMut};

use crate::array::anabranch_view;
use crate::input::{buffer, values};
use crate::status::{Outcome, anabranch_status, invalid, run};
use crate::stream::{anabranch_stream, stream_of};

const FROM: &str = "the source";
const TO: &str = "the destination";

fn check_sizes(from: usize, to: usize) -> Outcome {
    match from == to {
        true => Ok(()),
        false => Err(invalid(format!("{FROM} has {from} bytes, but {TO} has {to}"))),
    }
}

/// Copies between two views of the same size, without blocking. One of them may be another device's.
#[unsafe(no_mangle)]
pub extern "C" fn anabranch_copy(
    stream: Option<&anabranch_stream>,
    from: anabranch_view,
    to: anabranch_view,
) -> anabranch_status {
    run("anabranch_copy", || {
        // SAFETY: the source is the only other operand.
        let (source, mut target) = (from.read(FROM)?, unsafe { to.write(TO, [(from, FROM)])? });
        check_sizes(from.bytes, to.bytes)?;
        Ok(stream_of(stream)?.copy(&source, &mut target)?)
    })
}

/// Copies ordinary host memory to a view of the same size, and returns once that memory may be reused.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn anabranch_upload(
    stream: Option<&anabranch_stream>,
    from: *const c_void,
    bytes: usize,
    to: anabranch_view,
) -> anabranch_status {
    run("anabranch_upload", || {
        // SAFETY: there is no other operand.
        let mut target = unsafe { to.write(TO, [])? };
        check_sizes(bytes, to.bytes)?;
        // SAFETY: the header's contract.
        Ok(stream_of(stream)?.upload(unsafe { values(from.cast(), bytes, FROM)? }, &mut target)?)
    })
}

/// Copies a view to ordinary host memory of the same size, and blocks until it is there.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn anabranch_download(
    stream: Option<&anabranch_stream>,
    from: anabranch_view,
    to: *mut c_void,
    bytes: usize,
) -> anabranch_status {
    run("anabranch_download", || {
        let source = from.read(FROM)?;
        if !from.is_read_only() {
            // This tells the library that another thread may write the array during the download.
            // SAFETY: no operation gets the result.
            unsafe { from.write(FROM, [])? };
        }
        check_sizes(from.bytes, bytes)?;
        // SAFETY: the header's contract, and a download does not read its destination.
        Ok(stream_of(stream)?.download(&source, unsafe { buffer(to, bytes, TO)? })?)
    })
}

/// Repeats an element over a view, whose size must be a multiple of the element's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn anabranch_fill(
    stream: Option<&anabranch_stream>,
    to: anabranch_view,
    element: *const c_void,
    element_bytes: usize,
) -> anabranch_status {
    run("anabranch_fill", || {
        let stream = stream_of(stream)?;
        // SAFETY: there is no other operand.
        let target = unsafe { to.write(TO, [])? };
        // SAFETY: the header's contract.
        let element = unsafe { values(element.cast::<u8>(), element_bytes, "the element")? };
        if element_bytes == 0 || !to.bytes.is_multiple_of(element_bytes) {
            let reason = format!("{} bytes are not whole elements of {element_bytes}", to.bytes);
            return Err(invalid(reason));
        }
        let fill = match element_bytes {
            _ if to.bytes == 0 => fill_with::<1>,
            size if !to.offset.is_multiple_of(size) => fill_by_doubling,
            1 => fill_with::<1>,
            2 => fill_with::<2>,
            4 => fill_with::<4>,
            8 => fill_with::<8>,
            16 => fill_with::<16>,
            _ if element.iter().all(|&byte| byte == element[0]) => fill_with::<1>,
            _ => fill_by_doubling,
        };
        Ok(fill(stream, target, element)?)
    })
}

/// Fills with the first `N` bytes of the element.
fn fill_with<const N: usize>(
    stream: &Stream,
    to: ViewMut<u8>,
    element: &[u8],
) -> anabranch::Result<()>
where
    [u8; N]: anabranch::Pod,
{
    match to.is_empty() {
        true => stream.zero(&mut { to }),
        false => stream.fill(&mut to.cast::<[u8; N]>()?, std::array::from_fn(|at| element[at])),
    }
}

/// Rust's fill takes its element's size from a type. For any other size, this uploads one element and
/// then copies what is done onto what follows.
fn fill_by_doubling(stream: &Stream, mut to: ViewMut<u8>, element: &[u8]) -> anabranch::Result<()> {
    let mut done = element.len();
    stream.upload(element, &mut to.slice_mut(..done)?)?;
    while done < to.len() {
        let more = done.min(to.len() - done);
        let (filled, mut next) = to.slice_mut(..done + more)?.split_at(done)?;
        stream.copy(&filled.slice(..more)?, &mut next)?;
        done += more;
    }
    Ok(())
}
