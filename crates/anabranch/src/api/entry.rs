//! Where each public call on a device or a stream is checked, before it takes any lock.
//!
//! The layers below rely on these checks. They repeat one only where they can be reached in another way: from a
//! destructor, from a future, or on behalf of a second device.

use super::device::Device;
use super::stream::Stream;
use crate::base::error::{Call, Outcome, Result};

impl Device {
    /// Runs the body of a public call. It is refused in a forked child and within an operation, where taking the
    /// device's locks could hang.
    #[track_caller]
    #[inline]
    pub(crate) fn enter<T>(
        &self,
        name: &'static str,
        body: impl FnOnce(Call) -> Outcome<T>,
    ) -> Result<T> {
        Call::run(name, |call| self.core.check_caller().and_then(|()| body(call)))
    }
}

impl Stream {
    /// Like [`Device::enter`], for a call that issues or records work. It is also refused once the device has failed.
    #[track_caller]
    #[inline]
    pub(crate) fn enter<T>(
        &self,
        name: &'static str,
        body: impl FnOnce(Call) -> Outcome<T>,
    ) -> Result<T> {
        Call::run(name, |call| self.core.device().check_usable().and_then(|()| body(call)))
    }

    /// Like [`enter`](Self::enter), for a call that cannot be recorded. It is also refused in a capture.
    #[track_caller]
    #[inline]
    pub(crate) fn enter_uncaptured<T>(
        &self,
        name: &'static str,
        body: impl FnOnce(Call) -> Outcome<T>,
    ) -> Result<T> {
        self.enter(name, |call| self.core.refuse_in_capture().and_then(|()| body(call)))
    }
}
