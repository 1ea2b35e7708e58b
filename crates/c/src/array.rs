//! Arrays, and the checks that turn C's views into Rust's.

use std::ffi::{c_char, c_void};
use std::fmt::Display;
use std::mem::MaybeUninit;
use std::sync::Arc;

use anabranch::dlpack::ReadOnlyArray;
use anabranch::{Array, PinnedArray, View, ViewMut};

use crate::input::{required, text};
use crate::status::{
    ANABRANCH_ERROR_OVERLAP, ANABRANCH_ERROR_READ_ONLY, Failure, Outcome, anabranch_status,
    failure, free, invalid, make, run,
};
use crate::stream::{anabranch_stream, stream_of};

/// Bytes in device or pinned memory, usable on any of the device's streams.
pub enum anabranch_array {
    Device(Array<u8>),
    ReadOnly(ReadOnlyArray<u8>),
    Pinned(Arc<PinnedArray<u8>>),
}

impl anabranch_array {
    #[inline]
    fn view(&self) -> View<'_, u8> {
        match self {
            Self::Device(array) => array.view(),
            Self::ReadOnly(array) => array.view(),
            Self::Pinned(pinned) => pinned.view(),
        }
    }
}

/// A range of an array, which is checked where it is used. Work on disjoint ranges is independent. This
/// struct will never grow.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct anabranch_view<'a> {
    pub array: Option<&'a anabranch_array>,
    pub offset: usize,
    pub bytes: usize,
}

/// A view, and what messages call it.
pub(crate) type Named<'a, N> = (anabranch_view<'a>, N);

impl<'a> anabranch_view<'a> {
    #[inline]
    pub(crate) fn read(self, name: impl Display) -> Outcome<View<'a, u8>> {
        let Self { array, offset, bytes } = self;
        let whole = array.ok_or_else(|| invalid(format!("the array of {name} is null")))?.view();
        match offset.checked_add(bytes) {
            Some(end) if end <= whole.len() => Ok(whole.slice(offset..end)?),
            _ => Err(invalid(format!(
                "{name} has {bytes} bytes at offset {offset}, but its array has only {}",
                whole.len()
            ))),
        }
    }

    /// Does at run time what `&mut` does in Rust.
    ///
    /// # Safety
    /// The result goes to one operation, and `others` has all the other operands of that.
    #[inline]
    pub(crate) unsafe fn write<'b, N: Display + Copy>(
        self,
        name: N,
        others: impl IntoIterator<Item = Named<'b, N>>,
    ) -> Outcome<ViewMut<'a, u8>> {
        let view = self.read(name)?;
        if self.is_read_only() {
            let reason = format!("{name} is written, but its array is read-only");
            return Err(failure(ANABRANCH_ERROR_READ_ONLY, reason));
        }
        match others.into_iter().find(|&(other, _)| self.overlaps(other)) {
            Some(other) => Err(overlap((self, name), other)),
            // SAFETY: it may be written, and overlaps no other operand but a twin, which is written too. Each array has just one handle.
            None => Ok(unsafe { view.assume_mut() }),
        }
    }

    pub(crate) fn is_read_only(self) -> bool {
        matches!(self.array, Some(anabranch_array::ReadOnly(_)))
    }

    pub(crate) fn is_same(self, other: anabranch_view) -> bool {
        self.overlaps(other) && (self.offset, self.bytes) == (other.offset, other.bytes)
    }

    #[inline]
    fn overlaps(self, other: anabranch_view) -> bool {
        self.array.map(std::ptr::from_ref) == other.array.map(std::ptr::from_ref)
            && self.offset.max(other.offset) < self.end().min(other.end())
    }

    fn end(self) -> usize {
        self.offset.saturating_add(self.bytes)
    }
}

#[cold]
fn overlap<N: Display>((written, name): Named<N>, (other, other_name): Named<N>) -> Failure {
    let (ours, theirs) = (written.offset..written.end(), other.offset..other.end());
    let reason = format!(
        "{name} is written, but overlaps {other_name}: bytes {ours:?} and {theirs:?} of one array"
    );
    failure(ANABRANCH_ERROR_OVERLAP, reason)
}

/// Tells the caller when wrapped memory is no longer used.
struct Owner {
    deleter: Option<unsafe extern "C" fn(*mut c_void)>,
    user: *mut c_void,
}

// SAFETY: `anabranch_wrap` says that any thread may call the deleter.
unsafe impl Send for Owner {}

impl Drop for Owner {
    fn drop(&mut self) {
        // SAFETY: this is the one call that the caller expects.
        self.deleter.into_iter().for_each(|delete| unsafe { delete(self.user) });
    }
}

/// Makes an array from the device's pool, aligned to 256 bytes and with unspecified contents. `stream` can
/// use it soonest.
#[unsafe(no_mangle)]
pub extern "C" fn anabranch_alloc(
    stream: Option<&anabranch_stream>,
    bytes: usize,
    array: Option<&mut MaybeUninit<*mut anabranch_array>>,
) -> anabranch_status {
    make("anabranch_alloc", array, || Ok(anabranch_array::Device(stream_of(stream)?.alloc(bytes)?)))
}

/// Makes an array of memory that other code has allocated, with the contents that the work so far on `stream`
/// leaves. No other array may have that memory, and other code must order its own uses of it.
///
/// Unless `deleter` is null, it is called once with `user`, on any thread: when the array and its work are
/// gone, or if this call fails.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn anabranch_wrap(
    stream: Option<&anabranch_stream>,
    pointer: *mut c_void,
    bytes: usize,
    deleter: Option<unsafe extern "C" fn(user: *mut c_void)>,
    user: *mut c_void,
    array: Option<&mut MaybeUninit<*mut anabranch_array>>,
) -> anabranch_status {
    let owner = Owner { deleter, user };
    make("anabranch_wrap", array, || {
        let stream = stream_of(stream)?;
        // SAFETY: the caller's promise.
        Ok(anabranch_array::Device(unsafe { stream.wrap(pointer.cast(), bytes, owner)? }))
    })
}

/// Never blocks, unless this closes the device. The memory is reused only after the work that uses it.
#[unsafe(no_mangle)]
pub extern "C" fn anabranch_array_free(array: Option<Box<anabranch_array>>) -> anabranch_status {
    free("anabranch_array_free", array)
}

/// Names the array in traces and memory reports.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn anabranch_array_set_name(
    array: Option<&anabranch_array>,
    name: *const c_char,
) -> anabranch_status {
    run("anabranch_array_set_name", || {
        // SAFETY: the header's contract.
        let name = unsafe { text(name, "the name")? };
        match required(array, "the array")? {
            anabranch_array::Device(array) => array.set_name(name),
            anabranch_array::ReadOnly(array) => array.set_name(name),
            anabranch_array::Pinned(pinned) => pinned.set_name(name),
        }
        Ok(())
    })
}

/// The view of a whole array, whose `bytes` is the array's size.
#[unsafe(no_mangle)]
pub extern "C" fn anabranch_all(array: Option<&anabranch_array>) -> anabranch_view<'_> {
    anabranch_view { array, offset: 0, bytes: array.map_or(0, |array| array.view().len()) }
}
