//! Makes a context current for a while.

use std::ffi::c_int;
use std::marker::PhantomData;
use std::ops::Deref;

use super::sys::Handle;
use super::sys::driver::*;
use crate::base::error::Outcome;

/// The driver, with a context current. A thread that had no context keeps ours, as it would with
/// the CUDA runtime, which makes the next entry cheap. Any other gets its own back.
pub(crate) struct Entered {
    driver: &'static Driver,
    previous: Handle,
    /// The thread's own mode of capture, if that has been changed.
    mode: Option<c_int>,
    _thread: PhantomData<*const ()>,
}

impl Entered {
    /// While other code captures in global mode, the driver refuses to query, wait, allocate or free on
    /// any thread whose mode is not relaxed, and spoils that capture.
    #[inline]
    pub(super) fn relaxed(driver: &'static Driver, context: Handle) -> Outcome<Self> {
        let (mut entered, mut mode) = (Self::new(driver, context)?, CU_STREAM_CAPTURE_MODE_RELAXED);
        // SAFETY: the call exchanges one value.
        unsafe { driver.cuThreadExchangeStreamCaptureMode(&mut mode)? };
        entered.mode = Some(mode).filter(|&mode| mode != CU_STREAM_CAPTURE_MODE_RELAXED);
        Ok(entered)
    }

    /// `context` is a primary one, or one is current.
    #[inline(always)]
    pub(super) fn new(driver: &'static Driver, context: Handle) -> Outcome<Self> {
        // SAFETY: the calls store one handle, and install a context that is never released.
        unsafe {
            let mut previous = Handle::new(|current| driver.cuCtxGetCurrent(current))?;
            if previous == context {
                previous = Handle::NULL;
            } else {
                driver.cuCtxSetCurrent(context)?;
            }
            Ok(Self { driver, previous, mode: None, _thread: PhantomData })
        }
    }
}

impl Deref for Entered {
    type Target = &'static Driver;

    #[inline]
    fn deref(&self) -> &Self::Target {
        &self.driver
    }
}

impl Drop for Entered {
    #[inline]
    fn drop(&mut self) {
        if let Some(mode) = &mut self.mode {
            // SAFETY: the call exchanges one value.
            let _ = unsafe { self.driver.cuThreadExchangeStreamCaptureMode(mode) };
        }
        if self.previous != Handle::NULL {
            // SAFETY: that context was current on this thread a moment ago.
            let _ = unsafe { self.driver.cuCtxSetCurrent(self.previous) };
        }
    }
}
