//! Copies between the memory of two GPUs.

use super::holdings::grant;
use super::sys::driver::*;
use super::{Context, Queue};
use crate::base::error::Outcome;

impl Context {
    pub fn is_same_gpu(&self, other: &Self) -> bool {
        self.properties.device == other.properties.device
    }

    pub fn has_met(&self, peer: &Self) -> bool {
        self.is_same_gpu(peer) || self.peers.met.lock().contains(&peer.properties.device)
    }

    /// Lets `peer` reach this device's memory directly from now on, if the hardware allows that.
    pub fn admit(&self, peer: &Self) -> Outcome {
        let mut admitted = self.peers.admitted();
        if self.has_met(peer) {
            return Ok(());
        }
        let (theirs, mut possible) = (peer.properties.device, 0);
        let driver = peer.enter()?;
        // SAFETY: the first call stores one value, and the second takes a context that is never released.
        let enabled = unsafe {
            driver.cuDeviceCanAccessPeer(&mut possible, theirs, self.properties.device)?;
            possible != 0
                && match driver.cuCtxEnablePeerAccess(self.raw, 0) {
                    Err(failure) => failure.code == Some(CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED),
                    Ok(()) => true,
                }
        };
        drop(driver);
        if enabled {
            // That covered plain allocations. Each mapping has rights of its own.
            let driver = self.enter()?;
            for (address, bytes) in self.holdings.mappings() {
                // SAFETY: nothing is unmapped while the peers are locked.
                unsafe { grant(&driver, theirs, address, bytes) };
            }
            admitted.0.push(theirs);
        }
        self.peers.met.lock().push(theirs);
        Ok(())
    }
}

impl Queue {
    /// The plain copy refuses a mapping that this GPU has no access to. This one goes through the host then.
    ///
    /// # Safety
    /// The queue contract, where each address is device memory of the context beside it.
    pub unsafe fn copy_between(
        &self,
        (source, from): (&Context, usize),
        (destination, to): (&Context, usize),
        bytes: usize,
    ) -> Outcome {
        // SAFETY: the caller's promise.
        unsafe {
            self.enter()?.cuMemcpyPeerAsync(to, destination.raw, from, source.raw, bytes, self.raw)
        }
        .map_err(Into::into)
    }
}
