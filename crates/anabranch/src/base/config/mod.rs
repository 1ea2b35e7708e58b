//! The settings with which a device is opened.

mod env;
mod observation;
mod selector;

use std::path::PathBuf;

use crate::base::error::{Cause, ErrorKind, Outcome};
pub(crate) use observation::Observation;
pub use selector::DeviceSelector;

/// Which copy streams are the compute stream. A merged stream is never created and costs no event.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct StreamMerge {
    /// Uploads run on the compute stream.
    pub host_to_device: bool,
    /// Downloads run on the compute stream.
    pub device_to_host: bool,
    /// Copies between devices run on the compute stream.
    pub device_to_device: bool,
}

impl StreamMerge {
    /// One stream for everything.
    pub const ALL: Self =
        Self { host_to_device: true, device_to_host: true, device_to_device: true };
}

/// What a device does without although it has it, so that a program can be tested as it would run on an
/// older or a virtual GPU. A device that lacks one of these does without it anyway.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Without {
    /// The pool takes whole allocations, and maps no pages into reserved addresses. It does the same
    /// where addresses are scarce.
    pub virtual_memory: bool,
    /// A GPU waits for the host in a small kernel, not in the driver's stream memory operations.
    pub stream_memory_ops: bool,
    /// NVIDIA's libraries are given no `bf16` arithmetic, as below compute capability 8.0.
    pub bf16: bool,
    /// Another GPU gets no direct access to this one's memory, so copies between them pass through the host.
    pub peer_access: bool,
    /// Nothing is recorded in a green context, as with a driver before CUDA 12.4. Products, convolutions and
    /// attention then stay out of automatic graphs.
    pub green_contexts: bool,
}

/// The most memory that a device's pool may hold.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub enum MemoryLimit {
    /// All that the device has.
    #[default]
    Unlimited,
    /// This many bytes.
    Bytes(usize),
    /// This share of the device's total memory: above 0 and at most 1.
    Fraction(f64),
    /// What is free when the device is opened, less this many bytes.
    FreeLess(usize),
}

/// How the plans of matrix products, convolutions and attention on a GPU are chosen.
///
/// A shape gets its plan at its first call or from [`Device::prepare`](crate::Device::prepare), and keeps it
/// while the device is open. In every mode a library's routine is first verified on made-up operands, where
/// memory allows. A single call can have its own mode: see [`Matmul::tuning`](crate::Matmul::tuning).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Tuning {
    /// Take the library's first suggestion.
    Off,
    /// Take the first suggestion that gives the same bits on every run.
    Deterministic,
    /// Time the likeliest candidates when a shape is first used, for about a second at most.
    Quick,
    /// Time all candidates, also those that must be compiled first. This can take half a minute a shape.
    Thorough,
    /// Tune as `Quick` does if a shape is first used in a capture, and else take a stored plan or the first
    /// suggestion. When the pool has no room for a plan's workspace, take another plan, with other bits.
    Adaptive,
    /// Take a plan that was tuned earlier, or else the first suggestion, of those that give the same bits
    /// each time. No call stops to tune: only `prepare` does.
    #[default]
    Stored,
}

/// Which code the CPU device runs for a kernel that has both a Rust body and CUDA source or PTX.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum CpuKernels {
    /// The Rust body, which is much faster.
    #[default]
    Rust,
    /// The GPU's code, with each access checked. The built-in kernels, such as fills, run that way too.
    Ptx,
}

/// What the CPU device looks for when it runs PTX. Bounds, alignment and barriers are always checked.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct CpuChecks {
    /// Races among a launch's threads, in shared and global memory.
    pub races: bool,
    /// Values that were never set, once they decide a branch or an address, or once a result that was computed
    /// from them reaches the host.
    pub unset: bool,
}

impl CpuChecks {
    /// Every check, which is the default.
    pub const ALL: Self = Self { races: true, unset: true };
    /// Only those that are always made, which is the fastest.
    pub const BOUNDS: Self = Self { races: false, unset: false };
}

impl Default for CpuChecks {
    fn default() -> Self {
        Self::ALL
    }
}

/// Settings for [`Device::open`](crate::Device::open).
///
/// Start from [`Config::default`] or [`Config::from_env`], then set fields.
///
/// ```
/// use anabranch::{Config, Device, DeviceSelector, MemoryLimit};
///
/// let mut config = Config::from_env()?;
/// config.device = DeviceSelector::Cpu;
/// config.memory_limit = MemoryLimit::Bytes(1 << 30);
/// let device = Device::open(config)?;
/// # Ok::<(), anabranch::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Config {
    /// The device to open. The default is a GPU if one works, else the CPU.
    pub device: DeviceSelector,
    /// The driver's numbers of the GPUs that `cuda:0`, `cuda:1`, … stand for. `None` means all.
    pub visible_devices: Option<Vec<usize>>,
    /// How many of the visible GPUs may be used. `None` means all.
    pub gpu_count: Option<usize>,
    /// Folders searched for NVIDIA's libraries before the usual places.
    pub library_path: Vec<PathBuf>,
    /// Where compiled kernels and tuned plans are kept. `None` keeps nothing on disk.
    pub cache_dir: Option<PathBuf>,
    /// Threads in the CPU pool, up to 1024. 0 means one for each usable core.
    pub threads: usize,
    /// The copy streams that are merged into the compute stream.
    pub merge: StreamMerge,
    /// The number of device-to-device streams, from 1 to 4.
    pub copy_streams: usize,
    /// 2 makes auxiliary streams fork; with 1 an auxiliary stream is its primary.
    pub worker_streams: usize,
    /// The limit of the device pool.
    pub memory_limit: MemoryLimit,
    /// Whether the device pool grows on demand. If not, it takes its whole limit at once; without a
    /// limit it grows regardless.
    pub memory_growth: bool,
    /// The limit of the pinned pool in bytes. `None` means no limit.
    pub pinned_limit: Option<usize>,
    /// Whether the pinned pool grows on demand, in the sense of `memory_growth`.
    pub pinned_growth: bool,
    /// How plans are chosen on a GPU.
    pub tuning: Tuning,
    /// Whether streams replay the runs of operations that repeat as graphs, which is much cheaper than
    /// launching each. See [`Stream::set_auto_graphs`](crate::Stream::set_auto_graphs).
    pub auto_graphs: bool,
    /// Wait for each operation as it is issued, so that a fault is blamed on the call that caused it.
    pub debug_sync: bool,
    /// Whether to fail the device when a kernel or foreign code has changed an operand that it may only
    /// read, or has written just beside a device array. It is slow, and meant for debugging.
    pub check_kernels: bool,
    /// Keep a list of the live arrays, for [`Device::memory_report`](crate::Device::memory_report) and
    /// out-of-memory errors. `ANABRANCH_TRACK_ARRAYS=1` turns this on for every device.
    pub track_arrays: bool,
    /// A seed that makes the CPU device try to expose missing orderings, for tests. Its streams hold
    /// work back for up to 4 ms unless something waits for it, and a graph's nodes run one at a time
    /// in a shuffled order, as do the blocks and warps of a kernel's PTX. The seed fixes those choices,
    /// but not the system's timing. A GPU ignores it.
    pub hostile_schedule: Option<u64>,
    /// Which of a kernel's two kinds of code the CPU device prefers. A GPU ignores it.
    pub cpu_kernels: CpuKernels,
    /// The mistakes that the CPU device looks for in the code for a GPU. A GPU ignores it.
    pub cpu_checks: CpuChecks,
    /// The features of the hardware that are left unused, for tests.
    pub without: Without,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            device: DeviceSelector::Auto,
            visible_devices: None,
            gpu_count: None,
            library_path: Vec::new(),
            cache_dir: dirs::cache_dir().map(|dir| dir.join("anabranch")),
            threads: 0,
            merge: StreamMerge::default(),
            copy_streams: 1,
            worker_streams: 2,
            memory_limit: MemoryLimit::Unlimited,
            memory_growth: true,
            pinned_limit: None,
            pinned_growth: true,
            tuning: Tuning::Stored,
            auto_graphs: true,
            debug_sync: false,
            check_kernels: false,
            track_arrays: false,
            hostile_schedule: None,
            cpu_kernels: CpuKernels::Rust,
            cpu_checks: CpuChecks::ALL,
            without: Without::default(),
        }
    }
}

pub(crate) const MAX_THREADS: usize = 1024;

impl Config {
    /// The driver's numbers of the GPUs that may be used, out of `count`.
    pub(crate) fn visible_among(&self, count: usize) -> Outcome<Vec<usize>> {
        let mut visible = self.visible_devices.clone().unwrap_or_else(|| (0..count).collect());
        if visible.iter().any(|&ordinal| ordinal >= count) {
            let accepted = format!("numbers below {count}, the number of GPUs");
            return Err(setting("visible_devices", format!("{visible:?}"), accepted));
        }
        visible.truncate(self.gpu_count.unwrap_or(usize::MAX));
        Ok(visible)
    }

    /// Whether a pool may reserve addresses, which it keeps until its device closes.
    pub(crate) fn may_reserve_addresses(&self) -> bool {
        !self.without.virtual_memory && !crate::base::system::has_address_limit()
    }

    pub(crate) fn validate(&self) -> Outcome {
        for (name, value, low, high) in [
            ("threads", self.threads, 0, MAX_THREADS),
            ("copy_streams", self.copy_streams, 1, 4),
            ("worker_streams", self.worker_streams, 1, 2),
        ] {
            if !(low..=high).contains(&value) {
                return Err(setting(name, value, format!("from {low} to {high}")));
            }
        }
        if let MemoryLimit::Fraction(share) = self.memory_limit
            && !(share > 0.0 && share <= 1.0)
        {
            return Err(setting("memory_limit", share, "a fraction above 0 and at most 1"));
        }
        let visible = self.visible_devices.as_deref().unwrap_or_default();
        if visible.iter().collect::<std::collections::HashSet<_>>().len() < visible.len() {
            return Err(setting("visible_devices", format!("{visible:?}"), "free of repeats"));
        }
        Ok(())
    }
}

pub(crate) fn setting(name: &str, value: impl ToString, accepted: impl Into<String>) -> Cause {
    Box::new(ErrorKind::Setting {
        name: name.to_owned(),
        value: value.to_string(),
        accepted: accepted.into(),
    })
}
