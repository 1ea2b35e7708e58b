//! Results that are on their way.

use std::fmt;
use std::future::Future;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use crate::api::device::Device;
use crate::base::error::{Call, Outcome, Result, unsupported};
use crate::base::sync::Rank;
use crate::order::Stamps;
use crate::runtime::{Access, Spin, WakerSlot};

/// The result of work that has been issued. [`wait`](Self::wait) for it, or await it on any executor.
///
/// To be prompt on a GPU, one future of a device at a time wakes itself for its first 5 ms, which yields to other tasks.
///
/// The work runs whether or not this is used, so dropping or forgetting it is harmless.
#[must_use = "the result is lost unless it is waited for or awaited"]
pub struct Pending<R> {
    call: Call,
    device: Device,
    stamps: Stamps,
    finish: Option<Box<dyn FnOnce() -> Outcome<R> + Send + Sync>>,
    waker: Option<Arc<WakerSlot>>,
    spin: Option<Spin>,
}

impl<R> Pending<R> {
    pub(crate) fn new(
        call: Call,
        device: &Device,
        stamps: Stamps,
        finish: impl FnOnce() -> Outcome<R> + Send + Sync + 'static,
    ) -> Self {
        let device = device.clone();
        Self { call, device, stamps, finish: Some(Box::new(finish)), waker: None, spin: None }
    }

    /// Blocks until the result is there. An error names the call that made this value.
    pub fn wait(mut self) -> Result<R> {
        let waited = self.device.core.wait(&self.stamps);
        waited.and_then(|()| self.finish()).map_err(|cause| self.call.blame(cause))
    }

    /// Whether [`wait`](Self::wait) would return at once.
    pub fn is_ready(&self) -> Result<bool> {
        self.device.core.poll(&self.stamps).map_err(|cause| self.call.blame(cause))
    }

    fn finish(&mut self) -> Outcome<R> {
        self.finish.take().ok_or_else(|| unsupported("the result has already been taken"))?()
    }

    fn advance(&mut self, context: &Context) -> Outcome<Option<R>> {
        let device = &self.device.core;
        device.check_caller()?;
        // The waker changes first, so that work finishing at any later moment wakes the new one.
        let new = Some(context.waker().clone());
        let old = self.waker.as_ref().and_then(|slot| std::mem::replace(&mut *slot.lock(), new));
        let will_be_woken = old.is_some();
        drop(old);
        if device.poll(&self.stamps)? {
            self.spin = None;
            return self.finish().map(Some);
        }
        // An executor may block this thread next, which is no different from waiting.
        device.backend().check_may_wait()?;
        if self.waker.is_none() && self.spin.is_none() {
            self.spin = device.spin();
        }
        if self.spin.as_ref().is_some_and(|spin| !spin.is_over()) {
            Spin::pause();
            context.waker().wake_by_ref();
        } else if !will_be_woken {
            let slot = Arc::new(WakerSlot::new(Rank::Leaf, Some(context.waker().clone())));
            device.wake_after(self.stamps.clone(), &slot)?;
            self.waker = Some(slot);
        }
        Ok(None)
    }
}

impl Pending<()> {
    /// Resolves once the work issued so far that conflicts with `access` has finished.
    pub(crate) fn until_free(call: Call, access: Access) -> Self {
        let (buffer, write) = (access.buffer, access.is_write());
        let unrecorded = |()| buffer.refuse_if_recorded(access.range.clone(), write);
        let allowed = buffer.device().check_caller().and_then(unrecorded);
        let stamps =
            if allowed.is_ok() { buffer.pending(access.range, write) } else { Stamps::default() };
        Self::new(call, Device::from_ref(buffer.device()), stamps, || allowed)
    }
}

impl<R> Future for Pending<R> {
    type Output = Result<R>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<R>> {
        let result = self.advance(context).map_err(|cause| self.call.blame(cause));
        result.transpose().map_or(Poll::Pending, Poll::Ready)
    }
}

impl<R> fmt::Debug for Pending<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Pending({} on {})", self.call.name, self.device)
    }
}
