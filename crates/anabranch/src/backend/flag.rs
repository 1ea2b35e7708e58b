//! A word of host memory that a queue can wait for.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize, Ordering};

use super::Backend;
use crate::base::fork::Process;
use crate::base::sync::{MutexGuard, poll_until};

/// The flags that are down for any of the process's GPUs, since one may be waiting for another.
static LOWERED_FOR_GPUS: AtomicUsize = AtomicUsize::new(0);
/// How many [`Unstalled`] guards there are. A thread raises one of these two counts and then reads the other, so a
/// new flag and a new guard cannot miss each other.
static UNSTALLED: AtomicUsize = AtomicUsize::new(0);

/// While this lives no flag holds a GPU back, so a driver call that waits for all streams will return.
pub(crate) struct Unstalled(bool);

/// Whether a flag is down for any GPU.
#[inline]
pub(super) fn may_stall_a_gpu() -> bool {
    LOWERED_FOR_GPUS.load(Ordering::SeqCst) > 0
}

/// `None` if a GPU may be stalled already.
pub(super) fn keep_gpus_unstalled() -> Option<Unstalled> {
    let guard = Unstalled(true);
    UNSTALLED.fetch_add(1, Ordering::SeqCst);
    (!may_stall_a_gpu()).then_some(guard)
}

impl Backend {
    /// Whether a queue may be held by a flag, so that waiting for this device might never end. The flag
    /// is its own, or that of a device which it [waits for](Self::will_wait_for).
    pub fn has_lowered_flag(&self) -> bool {
        self.lowered_flags.load(Ordering::Relaxed) > 0 || !self.awaited_flags().is_empty()
    }

    /// Notes that a queue is about to wait for `source`, and so for any flag that is holding that.
    pub fn will_wait_for(&self, source: &Self) {
        let mut counts = source.awaited_flags().clone();
        if source.lowered_flags.load(Ordering::Relaxed) > 0 {
            counts.push(source.lowered_flags.clone());
        }
        let mut awaited = self.awaited_flags();
        counts.retain(|count| !awaited.iter().any(|known| Arc::ptr_eq(known, count)));
        awaited.append(&mut counts);
    }

    fn awaited_flags(&self) -> MutexGuard<'_, Vec<Arc<AtomicUsize>>> {
        let mut awaited = self.awaited_flags.lock();
        awaited.retain(|count| count.load(Ordering::Relaxed) > 0);
        awaited
    }

    /// Whether a flag may be holding this device back, perhaps through another that it waits for.
    #[inline]
    pub fn may_be_stalled(&self) -> bool {
        match self.capabilities().runs_on_host {
            true => self.has_lowered_flag(),
            false => may_stall_a_gpu(),
        }
    }

    /// `None` if the device [may be stalled](Self::may_be_stalled) already.
    pub fn keep_unstalled(&self) -> Option<Unstalled> {
        match self.capabilities().runs_on_host {
            true => (!self.may_be_stalled()).then_some(Unstalled(false)),
            false => keep_gpus_unstalled(),
        }
    }
}

impl Drop for Unstalled {
    fn drop(&mut self) {
        UNSTALLED.fetch_sub(self.0.into(), Ordering::SeqCst);
    }
}

/// Holds back a device's queue until the host, or a device that runs on it, raises the flag. This is
/// how a GPU waits for something that is not one of the driver's events.
///
/// Dropping the flag raises it too, so that a failure elsewhere leaves no queue waiting for ever.
pub(crate) struct Flag {
    address: usize,
    raised: AtomicBool,
    process: Process,
    /// The waiting device's count of the flags that are down.
    lowered: Arc<AtomicUsize>,
    is_for_gpu: bool,
    _memory: Arc<dyn Send + Sync>,
}

impl Flag {
    /// A flag that is down, for a device that runs on the host.
    pub fn on_heap(waiter: &Backend) -> Self {
        let word = Arc::new(AtomicU32::new(0));
        // SAFETY: the word is new, and the flag has the only handle to it.
        unsafe { Self::at(waiter, word.as_ptr().expose_provenance(), word) }
    }

    /// A flag that is down.
    ///
    /// # Safety
    /// `address` is an aligned `u32` in host memory that `waiter` can read. It stays valid while
    /// `memory` lives, and only this flag and the wait for it use it.
    pub unsafe fn at(waiter: &Backend, address: usize, memory: Arc<dyn Send + Sync>) -> Self {
        waiter.lowered_flags.fetch_add(1, Ordering::Relaxed);
        let is_for_gpu = !waiter.capabilities().runs_on_host;
        if is_for_gpu {
            LOWERED_FOR_GPUS.fetch_add(1, Ordering::SeqCst);
            poll_until(|| UNSTALLED.load(Ordering::SeqCst) == 0);
        }
        let flag = Self {
            is_for_gpu,
            address,
            raised: AtomicBool::new(false),
            process: Process::current(),
            lowered: waiter.lowered_flags.clone(),
            _memory: memory,
        };
        flag.word().store(0, Ordering::Release);
        flag
    }

    /// Lets the waiting queue go on.
    pub fn raise(&self) {
        // In a forked child the word's page is missing, or is the parent's.
        if self.process.check().is_ok() && !self.raised.swap(true, Ordering::Relaxed) {
            self.lowered.fetch_sub(1, Ordering::Relaxed);
            LOWERED_FOR_GPUS.fetch_sub(self.is_for_gpu.into(), Ordering::SeqCst);
            self.word().store(1, Ordering::Release);
        }
    }

    /// The word's address. It holds 0 while the flag is down, and then 1.
    pub(super) fn address(&self) -> usize {
        self.address
    }

    pub(super) fn is_raised(&self) -> bool {
        self.word().load(Ordering::Acquire) == 1
    }

    fn word(&self) -> &AtomicU32 {
        // SAFETY: the promise made to `at`.
        unsafe { AtomicU32::from_ptr(std::ptr::with_exposed_provenance_mut(self.address)) }
    }
}

impl Drop for Flag {
    fn drop(&mut self) {
        self.raise();
    }
}
