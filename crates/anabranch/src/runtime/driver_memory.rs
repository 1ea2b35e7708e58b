//! The device memory that the driver and the libraries take for themselves, outside the pool.

use super::DeviceCore;
use crate::backend::Backend;
use crate::base::error::{Cause, Outcome};
use crate::base::memory::Space;

impl DeviceCore {
    /// Calls `attempt`, and calls it again if it lacked memory that the pool could give back.
    #[inline(always)]
    pub fn making_room<R>(&self, attempt: impl Fn() -> Outcome<R>) -> Outcome<R> {
        attempt().or_else(|cause| if self.make_room_after(&cause) { attempt() } else { Err(cause) })
    }

    /// If `cause` may be the driver's lack of memory, trims the pool, and says whether that freed any.
    #[cold]
    pub(super) fn make_room_after(&self, cause: &Cause) -> bool {
        // A kernel may be loaded within an operation, where trimming could hang.
        self.check_caller().is_ok()
            && self.backend().may_lack_memory(cause)
            && self.trim(Space::Device).is_ok_and(|freed| freed > 0)
    }

    /// Calls `load`, which makes a plan or a kernel and may evict others from their caches. Then
    /// unloads the evicted code that no work needs any more.
    pub fn load_code<R>(&self, load: impl Fn(&Backend) -> Outcome<R>) -> Outcome<R> {
        let loaded = self.making_room(|| load(self.backend()));
        if self.is_forked() {
            return loaded;
        }
        // Unloading waits for all streams.
        let Some(_unstalled) = self.backend().keep_unstalled() else { return loaded };
        // All work that uses retired code was enqueued before the last handle to it was dropped.
        if let Some(code) = self.backend().take_retired() {
            let users = self.timelines().latest();
            self.retired().lock().push_back((users, code));
        }
        loop {
            let Some((users, code)) = self.retired().lock().pop_front() else { return loaded };
            if self.poll(&users) != Ok(true) {
                self.retired().lock().push_front((users, code));
                return loaded;
            }
        }
    }
}
