//! Declarations of the parts of NVIDIA's libraries that are used, resolved at run time.
//!
//! Symbols carry their explicit version, since CUDA 13 points several plain names at new ones.
//! Statuses and enumerations are integers, since new releases add values.

// The names are NVIDIA's, so that they can be searched for in its manuals and checked by a test.
#![allow(non_snake_case, non_upper_case_globals, clippy::too_many_arguments)]

pub(crate) mod blas;
pub(crate) mod cublas;
pub(crate) mod cudnn;
pub(crate) mod driver;
#[cfg(test)]
mod headers;
pub(crate) mod nccl;
pub(crate) mod nvrtc;

use std::ffi::{CStr, c_char, c_int, c_void};

use crate::base::error::{Cause, ErrorKind, system};
use crate::base::exit::InsideLibrary;

/// A status of our own, for a call that was not made because the process is exiting.
const EXITING: c_int = c_int::MIN;

/// An opaque object of a library.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(transparent)]
pub(crate) struct Handle(pub *mut c_void);

// SAFETY: a handle is only a name. Each call that takes one is unsafe, and answers for threads.
unsafe impl Send for Handle {}
// SAFETY: as above.
unsafe impl Sync for Handle {}

impl Handle {
    pub const NULL: Self = Self(std::ptr::null_mut());

    /// The handle that `create` stores.
    pub fn new(create: impl FnOnce(*mut Self) -> Status) -> Result<Self, Failure> {
        let mut handle = Self::NULL;
        create(&raw mut handle).map(|()| handle)
    }
}

pub(crate) type Status = Result<(), Failure>;

/// A failed call. It allocates nothing until it becomes a [`Cause`], as some are expected.
#[derive(Clone, Copy)]
pub(crate) struct Failure {
    function: &'static str,
    /// `None` if the library lacks the function.
    pub code: Option<c_int>,
    library: &'static dyn Table,
}

impl From<Failure> for Cause {
    #[cold]
    fn from(Failure { function, code, library }: Failure) -> Self {
        Box::new(match code {
            Some(EXITING) => return system(function, "the process is exiting"),
            Some(code) => {
                let name = library.status_name(code).unwrap_or_else(|| "an unknown status".into());
                ErrorKind::Driver { function, code, name }
            }
            None => ErrorKind::MissingSymbol { symbol: function },
        })
    }
}

/// A library's functions.
pub(crate) trait Table: Sync {
    fn status_name(&'static self, code: c_int) -> Option<String>;
}

/// # Safety
/// `text` is null or a C string.
unsafe fn owned(text: *const c_char) -> Option<String> {
    // SAFETY: the caller's promise.
    (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) }.to_string_lossy().into_owned())
}

/// The text in a buffer that a library has filled.
pub(crate) fn text(buffer: &[u8]) -> String {
    CStr::from_bytes_until_nul(buffer).unwrap_or_default().to_string_lossy().trim().to_owned()
}

/// Declares a table of functions. Those under `status` return one; those under `value` do not.
/// Each becomes an unsafe method, whose contract is the one in NVIDIA's manual. Unless a library can be
/// called while the process exits, the exit waits for calls that return a status, and later ones fail.
macro_rules! functions {
    (
        $table:ident, survives_exit: $survives:literal;
        status { $(fn $name:ident($($arg:ident: $type:ty),*);)* }
        value { $(fn $plain:ident($($plain_arg:ident: $plain_type:ty),*) -> $result:ty;)* }
    ) => {
        pub(crate) struct $table {
            $($name: Option<unsafe extern "C" fn($($type),*) -> c_int>,)*
            $($plain: Option<unsafe extern "C" fn($($plain_type),*) -> $result>,)*
        }

        impl $table {
            /// # Safety
            /// `library` is the one that this table describes, and is loaded whenever the table is used.
            pub unsafe fn resolve(library: &libloading::Library) -> Self {
                // SAFETY: the types are those of NVIDIA's headers, which a test checks.
                unsafe {
                    Self {
                        $($name: library.get(stringify!($name).as_bytes()).ok().map(|f| *f),)*
                        $($plain: library.get(stringify!($plain).as_bytes()).ok().map(|f| *f),)*
                    }
                }
            }

            $(
                #[inline]
                pub unsafe fn $name(&'static self, $($arg: $type),*) -> super::Status {
                    let fail = |code| super::Failure { function: stringify!($name), code, library: self };
                    let enter = || super::InsideLibrary::enter().ok_or(fail(Some(super::EXITING)));
                    let _inside = (!$survives).then(enter).transpose()?;
                    // SAFETY: the caller keeps the function's contract.
                    match self.$name.map(|function| unsafe { function($($arg),*) }) {
                        Some(0) => Ok(()),
                        code => Err(fail(code)),
                    }
                }
            )*

            $(
                pub unsafe fn $plain(&self, $($plain_arg: $plain_type),*) -> Option<$result> {
                    // SAFETY: the caller keeps the function's contract.
                    self.$plain.map(|function| unsafe { function($($plain_arg),*) })
                }
            )*
        }

        /// Each function's name, with the shapes of its result and parameters.
        #[cfg(test)]
        pub(super) const FUNCTIONS: &[(&str, &[super::headers::Shape])] = {
            use super::headers::Abi;
            &[
                $((stringify!($name), &[c_int::SHAPE, $(<$type>::SHAPE),*]),)*
                $((stringify!($plain), &[<$result>::SHAPE, $(<$plain_type>::SHAPE),*]),)*
            ]
        };
    };
}
use functions;

macro_rules! constants {
    ($($name:ident = $value:expr;)*) => {
        $(pub(crate) const $name: c_int = $value;)*

        #[cfg(test)]
        pub(super) const CONSTANTS: &[(&str, c_int)] = &[$((stringify!($name), $name)),*];
    };
}
use constants;
