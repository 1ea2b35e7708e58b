//! Choosing and opening a device, and what can be asked of it.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;

use super::{Capabilities, DeviceInfo, Either, Kept, Pages, Queue};
use super::{cpu, cuda, either};
use crate::base::config::{Config, DeviceSelector};
use crate::base::cpu_pool::CpuPool;
use crate::base::error::{ErrorKind, Fault, Outcome};
use crate::base::memory::Space;
use crate::base::shape::ConvShape;
use crate::base::sync::{Mutex, Rank};
use crate::base::system;

/// An opened device. Dropping it and its last queue frees all the memory that it handed out.
pub(crate) struct Backend {
    pub(super) device: Either<Arc<cpu::Cpu>, cuda::Gpu>,
    pub(super) lowered_flags: Arc<AtomicUsize>,
    /// The same counts of other devices that this one has waited for, directly or not, while they had
    /// a flag down. A count is forgotten once it is found to be 0.
    pub(super) awaited_flags: Mutex<Vec<Arc<AtomicUsize>>>,
    info: DeviceInfo,
    fallback_reason: Option<String>,
}

impl Backend {
    /// Opens the device that `config` names. The CPU runs its kernels in `pool`.
    pub fn open(config: &Config, pool: &CpuPool) -> Outcome<Self> {
        let cpu = |fallback_reason| Self {
            fallback_reason,
            ..Self::new(Either::Cpu(cpu::Cpu::new(pool, config)), DeviceInfo::cpu())
        };
        match config.device {
            DeviceSelector::Cpu => Ok(cpu(None)),
            DeviceSelector::Cuda(_) => Self::open_gpu(config),
            DeviceSelector::Auto => Self::open_gpu(config).or_else(|cause| match *cause {
                ErrorKind::DeviceUnavailable { reason, .. } => Ok(cpu(Some(reason))),
                _ => Err(cause),
            }),
        }
    }

    /// The GPU that `config` names, or else the first that opens.
    fn open_gpu(config: &Config) -> Outcome<Self> {
        let unavailable = |reason| {
            Box::new(ErrorKind::DeviceUnavailable { device: config.device.to_string(), reason })
        };
        if config.gpu_count == Some(0) {
            return Err(unavailable("the settings allow no GPU".into()));
        }
        let visible = cuda::visible_ordinals(config).map_err(|cause| match *cause {
            ErrorKind::Setting { .. } => cause,
            other => unavailable(other.to_string()),
        })?;
        let mut reason = format!("the number of visible GPUs is {}", visible.len());
        for (index, &ordinal) in visible.iter().enumerate() {
            if [DeviceSelector::Auto, DeviceSelector::Cuda(index)].contains(&config.device) {
                match cuda::Gpu::open(ordinal, config) {
                    Ok(gpu) => {
                        let info = DeviceInfo::gpu(index, &gpu.context().properties);
                        return Ok(Self::new(Either::Cuda(gpu), info));
                    }
                    Err(cause) => reason = cause.to_string(),
                }
            }
        }
        Err(unavailable(reason))
    }

    fn new(device: Either<Arc<cpu::Cpu>, cuda::Gpu>, info: DeviceInfo) -> Self {
        let awaited_flags = Mutex::new(Rank::Leaf, Vec::new());
        Self { device, lowered_flags: Arc::default(), awaited_flags, info, fallback_reason: None }
    }

    pub fn info(&self) -> &DeviceInfo {
        &self.info
    }

    /// Why no GPU was taken, if the choice was left to [`open`](Self::open) and it chose the CPU.
    pub fn fallback_reason(&self) -> Option<&str> {
        self.fallback_reason.as_deref()
    }

    #[inline]
    pub fn capabilities(&self) -> Capabilities {
        match &self.device {
            Either::Cpu(cpu) => {
                let follows_unset = cpu.machine.checks.unset;
                Capabilities { runs_on_host: true, raw_streams: false, follows_unset }
            }
            Either::Cuda(_) => {
                Capabilities { runs_on_host: false, raw_streams: true, follows_unset: false }
            }
        }
    }

    /// Whether this device can copy to and from the memory that `owner` has in `space`.
    pub fn can_reach(&self, owner: &Self, space: Space) -> bool {
        match (&self.device, &owner.device) {
            (Either::Cpu(_), Either::Cuda(_)) => space == Space::Pinned,
            (Either::Cuda(_), Either::Cpu(_)) => false,
            _ => true,
        }
    }

    /// Whether the two are different GPUs. Then only [`Queue::copy_between`] may be given the other's
    /// device memory, and only together with this one's.
    pub fn is_peer_of(&self, other: &Self) -> bool {
        match (&self.device, &other.device) {
            (Either::Cuda(one), Either::Cuda(other)) => !one.context().is_same_gpu(other.context()),
            _ => false,
        }
    }

    /// Lets a peer's copies go straight to this device's memory, where the hardware allows. The first
    /// call for a peer may wait for both devices, so it is put off while a flag may be holding either.
    pub fn admit(&self, peer: &Self) -> Outcome {
        let (own, peer) = (self.device.cuda()?.context(), peer.device.cuda()?.context());
        if own.without.peer_access || peer.without.peer_access || own.has_met(peer) {
            return Ok(());
        }
        self.keep_unstalled().map_or(Ok(()), |_unstalled| own.admit(peer))
    }

    /// Whether this device's queues can wait for the events of `source`. If not, they can wait for
    /// a [`Flag`](super::Flag) that `source` raises.
    pub fn can_wait_for_events_of(&self, source: &Self) -> bool {
        !matches!((&self.device, &source.device), (Either::Cuda(_), Either::Cpu(_)))
    }

    #[inline]
    pub fn fault(&self) -> &Fault {
        either!(&self.device, device => device.fault())
    }

    /// Fails on a thread that the device needs in order to finish its work.
    pub fn check_may_wait(&self) -> Outcome {
        match &self.device {
            Either::Cpu(cpu) => cpu.check_may_wait(),
            Either::Cuda(_) => Ok(()),
        }
    }

    /// A new queue. A GPU prefers the kernels of an `urgent` one.
    pub fn queue(&self, urgent: bool) -> Outcome<Queue> {
        Ok(Queue(match &self.device {
            Either::Cpu(cpu) => Either::Cpu(cpu::Queue::new(cpu)),
            Either::Cuda(gpu) => Either::Cuda(gpu.queue(urgent)?),
        }))
    }

    /// Makes a GPU's context current until the result is dropped, for code that expects one.
    pub fn enter(&self) -> Outcome<impl Sized + use<>> {
        self.device.cuda().ok().map(|gpu| gpu.context().enter()).transpose()
    }

    /// The bytes of device memory that no process has taken.
    pub fn free_memory(&self) -> Outcome<usize> {
        match &self.device {
            Either::Cpu(_) => Ok(system::memory().available),
            Either::Cuda(gpu) => Ok(gpu.context().memory_info()?.0),
        }
    }

    /// The bytes of host memory that could be pinned.
    pub fn pinnable_memory(&self) -> usize {
        // The total is 0 where the system hides it.
        Some(system::memory().total).filter(|&total| total > 0).unwrap_or(usize::MAX)
    }

    pub fn pages(&self) -> &dyn Pages {
        either!(&self.device, device => device.pages())
    }

    /// Whether `cause` may be that the driver or a library found no device memory for its own needs.
    pub fn may_lack_memory(&self, cause: &ErrorKind) -> bool {
        self.device.cuda().is_ok_and(|gpu| gpu.context().may_lack_memory(cause))
    }

    /// The plans and kernels that have left their caches, and that no operation refers to any more.
    /// They must be kept until the work that has been enqueued so far has finished.
    pub fn take_retired(&self) -> Option<Kept> {
        self.device.cuda().ok()?.context().take_retired()
    }

    /// Into how many parts the sum for each channel of a bias gradient is best split.
    pub fn bias_gradient_parts(&self, shape: &ConvShape) -> usize {
        match &self.device {
            Either::Cpu(cpu) if !cpu.machine.runs_all => 1,
            _ => cuda::bias_gradient_parts(shape),
        }
    }
}
