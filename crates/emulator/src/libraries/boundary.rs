//! What all the libraries' C functions share: statuses, the program's pointers, and handles.

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::{with_exposed_provenance, with_exposed_provenance_mut};

use bytemuck::Pod;
use parking_lot::Mutex;

use super::matrix::Type;
use crate::report;

/// The error is a status of the library that was called.
pub type Status<T = ()> = Result<T, u32>;

/// Runs the body of the exported function `name`, and gives its status, which is `failed` if it panics.
pub fn enter(name: &'static str, failed: u32, body: impl FnOnce() -> Status) -> u32 {
    // cuBLAS's header adds this to the names that a program writes.
    let name = name.split_once("_v2").map_or(name, |(written, _)| written);
    let result = catch_unwind(AssertUnwindSafe(|| report::within_call(name, body)));
    let status = result.unwrap_or(Err(failed)).err().unwrap_or(0);
    if name.starts_with("cublasLt") {
        super::lt::logger::log(name, status);
    }
    status
}

pub fn require(condition: bool, status: u32) -> Status {
    if condition { Ok(()) } else { Err(status) }
}

/// A pointer that the program has passed to an exported function.
///
/// Only C can make one. The function's documentation says what it points to, and whether that is in the host's
/// memory. The program vouches for that, and the methods here are sound while a function keeps to it.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Pointer(usize);

impl Pointer {
    pub fn address(self) -> usize {
        self.0
    }

    /// Element `index` of an array in the host's memory, unless the pointer is null.
    pub fn get<T: Pod>(self, index: usize) -> Option<T> {
        // SAFETY: the program vouches for the array, and any bytes are a `T`.
        (self.0 != 0)
            .then(|| unsafe { with_exposed_provenance::<T>(self.0).add(index).read_unaligned() })
    }

    /// Sets that element, unless the pointer is null.
    pub fn set<T: Pod>(self, index: usize, value: T) -> Option<()> {
        let first = with_exposed_provenance_mut::<T>(self.0);
        // SAFETY: the program vouches for the array.
        (self.0 != 0).then(|| unsafe { first.add(index).write_unaligned(value) })
    }

    /// Like [`get`](Self::get), for an array of `kind`.
    pub fn number(self, kind: Type, index: usize) -> Option<f64> {
        let mut value = [0.0];
        // SAFETY: the program vouches for the array.
        (self.0 != 0).then(|| unsafe { kind.read(self.0 + index * kind.bytes(), &mut value) })?;
        Some(value[0])
    }

    /// Sets the first elements of an array of `kind`, unless the pointer is null.
    pub fn set_numbers(self, kind: Type, values: &[f64]) -> Option<()> {
        // SAFETY: the program vouches for the array.
        (self.0 != 0).then(|| unsafe { kind.write(self.0, values) })
    }
}

/// The objects that a library's handles name. No handle is used twice, so a destroyed one is always noticed.
pub struct Handles<T>(Mutex<(usize, BTreeMap<usize, T>)>);

impl<T> Handles<T> {
    pub const fn new() -> Self {
        Self(Mutex::new((0x1000, BTreeMap::new())))
    }

    /// Stores a new object, and writes its handle, unless the pointer is null.
    pub fn create(&self, handle: Pointer, object: T) -> Option<()> {
        (handle.address() != 0).then_some(())?;
        let mut locked = self.0.lock();
        locked.0 += 16;
        let new = locked.0;
        locked.1.insert(new, object);
        drop(locked);
        handle.set(0, new)
    }

    pub fn with<R>(&self, handle: usize, work: impl FnOnce(&mut T) -> R) -> Option<R> {
        self.0.lock().1.get_mut(&handle).map(work)
    }

    pub fn destroy(&self, handle: usize) -> Option<()> {
        self.0.lock().1.remove(&handle).map(drop)
    }
}

/// Exports functions that give the name of a status, from a list of numbers and names.
macro_rules! status_names {
    ($($function:literal),+: $prefix:literal $names:tt) => {
        $($crate::libraries::boundary::status_names!(@ $function $prefix $names);)+
    };
    (@ $function:literal $prefix:literal [$($number:literal $name:ident),* $(,)?]) => {
        const _: () = {
            #[unsafe(export_name = $function)]
            extern "C" fn export(status: u32) -> *const u8 {
                match status {
                    $($number => concat!($prefix, stringify!($name), "\0"),)*
                    _ => "an unknown status\0",
                }
                .as_ptr()
            }
        };
    };
}
pub(super) use status_names;
