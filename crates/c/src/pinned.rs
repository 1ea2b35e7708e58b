//! Pinned arrays, and the host's use of them.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::sync::Arc;

use anabranch::{ErrorKind, HostMut, HostRef, PinnedArray};

use crate::array::anabranch_array;
use crate::device::{anabranch_device, device_of};
use crate::input::required;
use crate::status::{
    ANABRANCH_ERROR_IN_USE, Outcome, anabranch_status, failure, free, invalid, make,
};

/// An ANABRANCH_ACCESS constant.
pub type anabranch_access = u32;

pub const ANABRANCH_ACCESS_READ: anabranch_access = 1;
/// Writing, which allows reading too.
pub const ANABRANCH_ACCESS_WRITE: anabranch_access = 2;

pub(crate) fn is_write(access: anabranch_access) -> Outcome<bool> {
    match access {
        ANABRANCH_ACCESS_READ => Ok(false),
        ANABRANCH_ACCESS_WRITE => Ok(true),
        _ => Err(invalid(format!("{access} is no kind of access"))),
    }
}

/// The host's use of a pinned array.
pub struct anabranch_mapping {
    // The guards borrow from the array, so they come first and are dropped first.
    _reading: Option<HostRef<'static, u8>>,
    _writing: Option<HostMut<'static, u8>>,
    _array: Arc<PinnedArray<u8>>,
}

/// Makes an array in pooled, page-locked host memory. Copies to and from it never block the host, and
/// kernels can use it directly.
#[unsafe(no_mangle)]
pub extern "C" fn anabranch_alloc_pinned(
    device: Option<&anabranch_device>,
    bytes: usize,
    array: Option<&mut MaybeUninit<*mut anabranch_array>>,
) -> anabranch_status {
    make("anabranch_alloc_pinned", array, || {
        let array = device_of(device)?.pinned(bytes)?;
        Ok(anabranch_array::Pinned(Arc::new(array)))
    })
}

/// Waits for the work on a pinned array that conflicts with `access`, and stores its address in `data`. Until
/// the mapping is freed, conflicting work and mappings fail with ANABRANCH_ERROR_IN_USE.
#[unsafe(no_mangle)]
pub extern "C" fn anabranch_map(
    array: Option<&anabranch_array>,
    access: anabranch_access,
    data: Option<&mut MaybeUninit<*mut c_void>>,
    mapping: Option<&mut MaybeUninit<*mut anabranch_mapping>>,
) -> anabranch_status {
    make("anabranch_map", mapping, || {
        let data = required(data, "the place for the address")?.write(std::ptr::null_mut());
        let anabranch_array::Pinned(pinned) = required(array, "the array")? else {
            return Err(invalid("the array is not pinned"));
        };
        // SAFETY: the mapping keeps the array in place until the guard has been dropped.
        let (array, _array) = (unsafe { &*Arc::as_ptr(pinned) }, pinned.clone());
        let explain = |error: anabranch::Error| match error.kind() {
            ErrorKind::HostBorrowed => failure(
                ANABRANCH_ERROR_IN_USE,
                "the array is mapped already, and one of the two mappings is for writing",
            ),
            _ => error.into(),
        };
        if is_write(access)? {
            let mut guard = array.try_write().map_err(explain)?;
            *data = guard.as_mut_ptr().cast();
            Ok(anabranch_mapping { _reading: None, _writing: Some(guard), _array })
        } else {
            let guard = array.read().map_err(explain)?;
            *data = guard.as_ptr().cast_mut().cast();
            Ok(anabranch_mapping { _reading: Some(guard), _writing: None, _array })
        }
    })
}

/// Ends the mapping, after which its address must not be used.
#[unsafe(no_mangle)]
pub extern "C" fn anabranch_mapping_free(
    mapping: Option<Box<anabranch_mapping>>,
) -> anabranch_status {
    free("anabranch_mapping_free", mapping)
}
