//! Opening a device, and what can be asked of it.

use std::fmt;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use crate::backend::DeviceInfo;
use crate::base::config::{Config, DeviceSelector};
use crate::base::cpu_pool::CpuPool;
use crate::base::error::{Call, Result};
use crate::base::memory::Space;
use crate::base::memory_report::MemoryReport;
use crate::runtime::{Counters, DeviceCore, MemoryStats};

/// A GPU or the CPU, with its streams and memory pools.
///
/// Clones are handles to the same device, and its streams and arrays keep it open. Dropping the very
/// last of them waits for a GPU's queued work. Opening a device twice gives two independent devices.
#[derive(Clone)]
#[repr(transparent)]
pub struct Device {
    pub(crate) core: Arc<DeviceCore>,
}

impl Device {
    /// Opens the device that `config` names.
    ///
    /// A GPU that was named and cannot be opened is an error that says what was looked for.
    /// [`DeviceSelector::Auto`] takes the CPU instead; see [`fallback_reason`](Self::fallback_reason).
    #[track_caller]
    pub fn open(config: Config) -> Result<Self> {
        Call::run("Device::open", |_| Ok(Self { core: DeviceCore::open(config)? }))
    }

    #[inline]
    pub(crate) fn from_ref(core: &Arc<DeviceCore>) -> &Self {
        // SAFETY: a device is a transparent wrapper around its core.
        unsafe { &*std::ptr::from_ref(core).cast() }
    }

    /// The process-wide device, opened on first use with [`Config::from_env`]. A failure to open it
    /// is returned, and the next call tries again.
    #[track_caller]
    pub fn global() -> Result<&'static Device> {
        static GLOBAL: OnceLock<Device> = OnceLock::new();
        static OPENING: Mutex<()> = Mutex::new(());
        if let Some(device) = GLOBAL.get() {
            return Ok(device);
        }
        let _alone = OPENING.lock();
        let device = match GLOBAL.get() {
            Some(device) => device.clone(),
            None => Self::open(Config::from_env()?)?,
        };
        Ok(GLOBAL.get_or_init(|| device))
    }

    /// The hardware behind this device.
    pub fn info(&self) -> &DeviceInfo {
        self.core.backend().info()
    }

    /// Whether this is a GPU.
    pub fn is_gpu(&self) -> bool {
        self.info().id != DeviceSelector::Cpu
    }

    /// Why no GPU was taken, if [`DeviceSelector::Auto`] chose the CPU.
    pub fn fallback_reason(&self) -> Option<&str> {
        self.core.backend().fallback_reason()
    }

    /// The settings that the device was opened with.
    pub fn config(&self) -> &Config {
        self.core.config()
    }

    /// The device's pool of host threads.
    pub fn cpu_pool(&self) -> &CpuPool {
        self.core.cpu_pool()
    }

    /// What the device has done so far.
    pub fn counters(&self) -> Counters {
        self.core.counters()
    }

    /// The state of the device pool.
    pub fn memory(&self) -> MemoryStats {
        self.core.memory(Space::Device)
    }

    /// The state of the pinned pool.
    pub fn pinned_memory(&self) -> MemoryStats {
        self.core.memory(Space::Pinned)
    }

    /// The arrays that hold the device pool's memory, and where they were made. This needs
    /// [`Config::track_arrays`].
    #[track_caller]
    pub fn memory_report(&self) -> Result<MemoryReport> {
        Call::run("memory_report", |_| self.core.memory_report(Space::Device))
    }

    /// Like [`memory_report`](Self::memory_report), for the pinned pool.
    #[track_caller]
    pub fn pinned_memory_report(&self) -> Result<MemoryReport> {
        Call::run("pinned_memory_report", |_| self.core.memory_report(Space::Pinned))
    }

    /// Starts both pools' peaks again from their present use.
    pub fn reset_peaks(&self) {
        self.core.reset_peaks(Space::Device);
        self.core.reset_peaks(Space::Pinned);
    }

    /// Gives the device pool's idle cached memory back to the driver, and returns its size. Memory
    /// with unfinished work stays; [`synchronize`](Self::synchronize) first to release all. It also destroys
    /// the device's automatic graphs.
    #[track_caller]
    pub fn trim(&self) -> Result<usize> {
        self.enter("trim", |_| self.core.trim(Space::Device))
    }

    /// Like [`trim`](Self::trim), for the pinned pool. A GPU's driver waits for all its streams.
    #[track_caller]
    pub fn trim_pinned(&self) -> Result<usize> {
        self.enter("trim_pinned", |_| self.core.trim(Space::Pinned))
    }

    /// Grows the pinned pool to `bytes` now, since pinning is slow. Of the new memory, a 64th or at
    /// least 2 MiB is set aside for arrays under 1 MiB.
    #[track_caller]
    pub fn reserve_pinned(&self, bytes: usize) -> Result<()> {
        self.enter("reserve_pinned", |_| self.core.reserve(Space::Pinned, bytes))
    }

    /// Blocks until all the work issued so far on this device's streams has finished.
    #[track_caller]
    pub fn synchronize(&self) -> Result<()> {
        self.enter("Device::synchronize", |_| {
            self.core.wait(&self.core.latest())?;
            self.core.backend().flush_printed()
        })
    }
}

/// Handles are equal if they come from the same call of [`Device::open`].
impl PartialEq for Device {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.core, &other.core)
    }
}

impl Eq for Device {}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.info().id.fmt(f)
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Device({self}, {})", self.info().name)
    }
}
