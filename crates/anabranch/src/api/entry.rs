//! Where the public calls of a device or a stream are checked, before they take any lock.
//!
//! The layers below rely on these checks. They make one themselves only where they can be reached in another way: by
//! the host's waits for events, futures and pinned arrays, from a destructor, or on behalf of a second device.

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
