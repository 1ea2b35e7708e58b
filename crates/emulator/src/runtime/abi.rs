//! The types in which C's arguments arrive.
//!
//! The pointers have private fields, so each comes from a C caller, who vouches that it is null or valid for the
//! call. They may point into guarded memory, and so are never followed while the core's state is locked.

use std::cell::Cell;

use crate::core::error::valid;
use crate::core::streams::{LEGACY, PER_THREAD};
use crate::core::{Error, Handle, Result, devices};

/// A pointer to one or more values that the call reads.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct In<T>(*const T);

impl<T: Copy> In<T> {
    pub fn is_null(self) -> bool {
        self.0.is_null()
    }

    pub fn get(self) -> Result<T> {
        self.at(0)
    }

    /// An element of an array that the documentation says is long enough.
    pub fn at(self, index: usize) -> Result<T> {
        valid(!self.is_null())?;
        // SAFETY: the caller of the exported function vouches for it.
        Ok(unsafe { self.0.add(index).read_unaligned() })
    }

    /// The pointer may be null if `count` is 0.
    pub fn all(self, count: usize) -> Result<Vec<T>> {
        (0..count).map(|index| self.at(index)).collect()
    }

    /// The same pointer, for the member of a union that the documentation says is there.
    pub fn cast<U>(self) -> In<U> {
        In(self.0.cast())
    }
}

impl In<u8> {
    /// The bytes of a C string.
    pub fn text(self) -> Result<Vec<u8>> {
        valid(!self.is_null())?;
        // SAFETY: the caller of the exported function vouches for the string.
        Ok(unsafe { std::ffi::CStr::from_ptr(self.0.cast()) }.to_bytes().to_vec())
    }
}

/// A pointer to one or more values that the call sets.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct Out<T>(*mut T);

impl<T: Copy> Out<T> {
    pub const NULL: Self = Self(std::ptr::null_mut());

    pub fn is_null(self) -> bool {
        self.0.is_null()
    }

    pub fn set(self, value: T) -> Result {
        self.set_all(&[value])
    }

    /// Makes the value only if it can be handed over, so that nothing is lost.
    pub fn make(self, make: impl FnOnce() -> Result<T>) -> Result {
        valid(!self.is_null())?;
        self.set(make()?)
    }

    /// Sets a value that the caller need not ask for.
    pub fn offer(self, value: T) {
        let _ = self.set(value);
    }

    /// Fills an array that the documentation says is long enough.
    pub fn set_all(self, values: &[T]) -> Result {
        valid(!self.is_null())?;
        // SAFETY: the caller of the exported function vouches for it.
        unsafe { self.0.cast::<u8>().copy_from(values.as_ptr().cast(), size_of_val(values)) };
        Ok(())
    }

    /// The same pointer, for a value that the call reads first.
    pub fn input(self) -> In<T> {
        In(self.0)
    }

    /// The pointer to a member, at an offset and of a type that the documentation gives.
    pub fn member<U>(self, offset: usize) -> Out<U> {
        Out(if self.is_null() { self.0.cast() } else { self.0.wrapping_byte_add(offset).cast() })
    }
}

/// Hands over a list whose length `count` asks for, if the array is null, or limits. Spare places get zeros.
pub fn give_list<T: Copy + Default>(array: Out<T>, count: Out<usize>, mut all: Vec<T>) -> Result {
    if array.is_null() {
        return count.set(all.len());
    }
    let room = count.input().get()?;
    let given = room.min(all.len());
    all.resize(room, T::default());
    array.set_all(&all).and(count.set(given))
}

/// `dim3`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Dim3(pub [u32; 3]);

/// `cudaMemLocation`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Location {
    pub kind: u32,
    pub id: i32,
}

impl Location {
    /// The location that version 12 writes as a device's number, or -1 for the host.
    pub fn numbered(id: i32) -> Self {
        Self { kind: if id == -1 { 2 } else { 1 }, id }
    }

    /// The device, or none for the host.
    pub fn device(self) -> Result<Option<usize>> {
        match self.kind {
            1 => devices::numbered(self.id).map(Some),
            2..=4 => Ok(None),
            _ => Err(Error::InvalidValue),
        }
    }
}

thread_local! {
    /// Whether the function that this thread is in has a name that makes null the per-thread stream.
    pub static IS_PER_THREAD: Cell<bool> = const { Cell::new(false) };
}

/// `cudaStream_t`.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct Stream(pub usize);

impl Stream {
    pub const DEFAULT: Self = Self(0);

    pub fn get(self) -> Handle {
        match self.0 {
            0 if IS_PER_THREAD.get() => PER_THREAD,
            0 => LEGACY,
            handle => handle,
        }
    }
}

/// The name for reports of a function, and whether its `symbol` is one for per-thread default streams.
pub const fn describe(name: &'static str, symbol: &str) -> (&'static str, bool) {
    let name = match name.as_bytes() {
        [start @ .., b'_', b'a', b'b', b'i', _, _] => name.split_at(start.len()).0,
        [start @ .., b'_', b'v', _] => name.split_at(start.len()).0,
        _ => name,
    };
    let symbol = match symbol.as_bytes() {
        [start @ .., b'_', b'a', b'b', b'i', _, _] | start => start,
    };
    (name, matches!(symbol, [.., b'_', b'p', b't', _, _]))
}
