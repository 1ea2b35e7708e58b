//! The arguments of kernels and foreign code.

use std::ffi::c_void;
use std::fmt;

use anabranch::{View, ViewMut};

use crate::array::anabranch_view;
use crate::input::values;
use crate::status::{
    ANABRANCH_ERROR_OVERLAP, ANABRANCH_ERROR_READ_ONLY, Failure, Outcome, invalid,
};

/// A kernel's parameters have room for no more pointers than this.
const MOST_ARGUMENTS: usize = 4096;

const READS: usize = 1;
const WRITES: usize = 2;
const VALUE: usize = 3;
const IN_PLACE: usize = 4;

/// Made by anabranch_reads, anabranch_writes, anabranch_in_place or anabranch_value. This struct will never grow.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct anabranch_argument<'a> {
    pub kind: usize,
    pub view: anabranch_view<'a>,
    pub value: *const c_void,
    pub value_bytes: usize,
}

pub(crate) enum Checked<'a> {
    Read(View<'a, u8>),
    Write(ViewMut<'a, u8>),
    Value(&'a [u8]),
}

/// What messages call the argument at a place in the list.
#[derive(Clone, Copy)]
struct Position(usize);

impl fmt::Display for Position {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "argument {}", self.0)
    }
}

/// Checks each argument against its array, and each written one against all the others.
///
/// # Safety
/// The header's contract, and the results are all the operands of one operation.
#[inline]
pub(crate) unsafe fn checked<'a>(
    arguments: *const anabranch_argument<'a>,
    count: usize,
) -> Outcome<impl Iterator<Item = Outcome<Checked<'a>>>> {
    if count > MOST_ARGUMENTS {
        return Err(invalid(format!("there are {count} arguments, over {MOST_ARGUMENTS}")));
    }
    // SAFETY: the caller's promise.
    let all = unsafe { values(arguments, count, "the arguments")? }.iter().enumerate();
    Ok(all.clone().map(move |(at, one)| match one.kind {
        READS => one.view.read(Position(at)).map(Checked::Read),
        WRITES | IN_PLACE => {
            let is_twin = |other: &anabranch_argument| {
                matches!((one.kind, other.kind), (IN_PLACE, WRITES | IN_PLACE) | (WRITES, IN_PLACE))
                    && one.view.is_same(other.view)
            };
            let others = all
                .clone()
                .filter(|&(place, other)| place != at && other.kind != VALUE && !is_twin(other));
            let others = others.map(|(place, other)| (other.view, Position(place)));
            // SAFETY: the caller's promise. Twins are both declared as written, and only become pointers.
            unsafe { one.view.write(Position(at), others) }.map(Checked::Write).map_err(advise)
        }
        VALUE if one.value_bytes == 0 => Err(invalid(format!("{} has no bytes", Position(at)))),
        VALUE => {
            // SAFETY: the caller's promise.
            unsafe { values(one.value.cast(), one.value_bytes, "a value") }.map(Checked::Value)
        }
        kind => Err(invalid(format!("{} is of the unknown kind {kind}", Position(at)))),
    }))
}

#[cold]
fn advise(failure: Failure) -> Failure {
    let is_about_writing =
        [ANABRANCH_ERROR_OVERLAP, ANABRANCH_ERROR_READ_ONLY].contains(&failure.status);
    let advice = ". If it is only read, make its parameter a pointer to const, or in C use anabranch_reads. \
        To work in place, give the same range once more through in_place";
    Failure { reason: failure.reason + if is_about_writing { advice } else { "" }, ..failure }
}

/// A pointer to a view that is only read.
#[unsafe(no_mangle)]
pub extern "C" fn anabranch_reads(view: anabranch_view<'_>) -> anabranch_argument<'_> {
    anabranch_argument { kind: READS, view, value: std::ptr::null(), value_bytes: 0 }
}

/// A pointer to a view that is written, and may be read. It must overlap no other argument.
#[unsafe(no_mangle)]
pub extern "C" fn anabranch_writes(view: anabranch_view<'_>) -> anabranch_argument<'_> {
    anabranch_argument { kind: WRITES, ..anabranch_reads(view) }
}

/// A second pointer to just the range of a written argument, for a kernel that works in place.
#[unsafe(no_mangle)]
pub extern "C" fn anabranch_in_place(view: anabranch_view<'_>) -> anabranch_argument<'_> {
    anabranch_argument { kind: IN_PLACE, ..anabranch_reads(view) }
}

/// A value, which is copied at the launch. A null pointer for a kernel is such a value too.
#[unsafe(no_mangle)]
pub extern "C" fn anabranch_value(
    value: *const c_void,
    bytes: usize,
) -> anabranch_argument<'static> {
    let view = anabranch_view { array: None, offset: 0, bytes: 0 };
    anabranch_argument { kind: VALUE, view, value, value_bytes: bytes }
}
