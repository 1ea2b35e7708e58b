//! Streams that other code has made.

use std::ffi::c_void;

use crate::api::device::Device;
use crate::api::stream::Stream;
use crate::base::error::Result;
use crate::runtime::StreamCore;

impl Device {
    /// Makes a `CUstream` or `cudaStream_t` of this GPU's primary context usable as a [`Stream`].
    ///
    /// Operations go onto that very stream, in order with whatever other code puts there, and are
    /// ordered against all other streams by what they read and write. Waiting for the whole stream, on
    /// the host or on another stream, includes that other code's work. `owner` is dropped, on another
    /// thread, once the last handle is gone and the operations have finished.
    ///
    /// Null and `CU_STREAM_LEGACY` both mean the legacy default stream. `CU_STREAM_PER_THREAD`, a stream
    /// of another context and one that is being captured are refused. The device keeps a few events for
    /// each distinct handle until it closes.
    ///
    /// # Safety
    /// `raw` is a stream until `owner` is dropped, or else until the last handle has been dropped and the
    /// device synchronized. While a handle is alive, no other code starts to capture the stream.
    #[track_caller]
    pub unsafe fn borrow_stream(
        &self,
        raw: *mut c_void,
        owner: impl Send + 'static,
    ) -> Result<Stream> {
        self.enter("borrow_stream", |_| {
            // SAFETY: the caller's promise.
            Ok(Stream { core: unsafe { StreamCore::borrowed(&self.core, raw, Box::new(owner))? } })
        })
    }

    /// A GPU's primary `CUcontext`, which is shared with every other user of that GPU in the process.
    pub fn raw_context(&self) -> Option<*mut c_void> {
        self.core.backend().raw_context()
    }
}
