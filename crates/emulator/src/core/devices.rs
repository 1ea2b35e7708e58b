//! The devices: their make, their failures, and their access to each other.

use std::cell::Cell;
use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use anabranch_emulator_settings::MOST_GPUS;
use anabranch_ptx::{Heap, RESIDENT_BLOCKS};

use super::contexts::{self, Kind};
use super::error::{require, valid};
use super::schedule::{self, Operation};
use super::{Error, Handle, Result, SETTINGS, State, lock, modules};

/// The compute capability. The limits below are those that it implies.
pub const CAPABILITY: (usize, usize) = (8, 0);
/// The most blocks on one multiprocessor.
pub const PROCESSOR_BLOCKS: usize = 32;
/// The most threads on one.
pub const PROCESSOR_THREADS: usize = 2048;
/// The shared memory of one.
pub const PROCESSOR_SHARED: usize = 164 << 10;
/// The shared memory that each block takes beside its own.
pub const RESERVED_SHARED: usize = 1 << 10;
/// The shared memory that a block can have without asking for more.
pub const DEFAULT_SHARED: usize = 48 << 10;
/// The most that it can ask for.
pub const MOST_SHARED: usize = PROCESSOR_SHARED - RESERVED_SHARED;
/// As many multiprocessors as keeps a full device within what the PTX machine can hold resident.
pub const PROCESSORS: usize = RESIDENT_BLOCKS / PROCESSOR_BLOCKS;
/// The largest block along each axis.
pub const MOST_THREADS: [u32; 3] = [1024, 1024, 64];
/// The largest grid along each axis.
pub const MOST_BLOCKS: [u32; 3] = [i32::MAX as u32, 65_535, 65_535];
/// The place of the heap's size among the [limits](Device::limits).
pub const HEAP_LIMIT: usize = 2;

/// The state of one device.
pub struct Device {
    /// The last operation of each timeline, until the host has waited for the device.
    pub(super) tails: HashMap<usize, Arc<Operation>>,
    /// The error of the first operation that failed. Later ones are skipped.
    pub(super) fault: Option<Error>,
    /// Whether a wait has returned that error. From then on every call does.
    is_fault_seen: bool,
    /// It is made by the first launch.
    heap: Option<Arc<Heap>>,
    /// The pool that it starts with.
    pub default_pool: Handle,
    /// The pool that stream-ordered allocations come from.
    pub pool: Handle,
    /// The values of `cudaLimit`, in its order.
    pub limits: [usize; 7],
    /// The flags of `cudaSetDeviceFlags`. Like the next, they are hints that can be read back.
    pub flags: u32,
    /// The preferred split of the cache.
    pub cache_config: i32,
}

thread_local! {
    /// The device that this thread has chosen, and the one that it has until then.
    static CHOSEN: Cell<Option<usize>> = const { Cell::new(None) };
    static PREFERRED: Cell<usize> = const { Cell::new(0) };
}

/// For each device, a bit for each other whose memory its kernels may use.
static PEERS: [AtomicU32; MOST_GPUS] = [const { AtomicU32::new(0) }; MOST_GPUS];

/// The calling thread's device.
pub fn current() -> usize {
    CHOSEN.get().unwrap_or(PREFERRED.get())
}

/// Checks a device's number.
pub fn numbered(number: i32) -> Result<usize> {
    require(SETTINGS.gpus > 0, Error::NoDevice)?;
    usize::try_from(number).ok().filter(|&one| one < SETTINGS.gpus).ok_or(Error::InvalidDevice)
}

/// Gives the calling thread a device's primary context.
pub fn select(number: i32) -> Result {
    let mut state = lock()?;
    state.bind(contexts::primary(numbered(number)?))?;
    state.usable_context().map(drop)
}

/// Sets the calling thread's device, which is that of its context.
pub(super) fn choose(device: usize) {
    CHOSEN.set(Some(device));
}

/// Sets the device that the calling thread has unless it selects one.
pub fn prefer(number: i32) -> Result {
    numbered(number).map(|device| PREFERRED.set(device))
}

/// Whether the kernels of `device` may use the memory of `peer`.
pub fn has_peer_access(device: usize, peer: usize) -> bool {
    PEERS[device].load(Relaxed) >> peer & 1 == 1
}

/// Gives or takes that right.
pub fn set_peer_access(device: usize, peer: usize, is_enabled: bool) -> Result {
    require(device != peer, Error::InvalidDevice)?;
    let bit = 1 << peer;
    match is_enabled {
        true => require(
            PEERS[device].fetch_or(bit, Relaxed) & bit == 0,
            Error::PeerAccessAlreadyEnabled,
        ),
        false => {
            // Work that was issued while the right held may still use it.
            let mut state = lock()?;
            let work = state.device_frontier(device);
            schedule::wait_unseen(&mut state, &work);
            require(PEERS[device].fetch_and(!bit, Relaxed) & bit != 0, Error::PeerAccessNotEnabled)
        }
    }
}

/// Waits for all of a device's work.
pub fn synchronize(device: usize) -> Result {
    let mut state = lock()?;
    state.forbid_captures_in(contexts::owner_on(device))?;
    let work = state.device_frontier(device);
    schedule::wait(&mut state, &work);
    state.surface_fault(device)
}

/// Waits for the work of a device's primary context, and then destroys all that belongs to it.
pub fn reset(device: usize) -> Result {
    let mut state = lock()?;
    contexts::close(&mut state, contexts::primary(device))?;
    // The rest is shared with the program's own contexts.
    if state.contexts.values().any(|other| other.device == device && other.is_active) {
        drop(state);
        modules::unload_all(device);
        return Ok(());
    }
    let pool = state.devices[device].default_pool;
    state.devices[device] = Device::new(pool);
    drop(state);
    PEERS[device].store(0, Relaxed);
    PEERS.iter().for_each(|peers| _ = peers.fetch_and(!(1 << device), Relaxed));
    modules::unload_all(device);
    Ok(())
}

impl Device {
    fn new(pool: Handle) -> Self {
        Self {
            tails: HashMap::new(),
            fault: None,
            is_fault_seen: false,
            heap: None,
            default_pool: pool,
            pool,
            limits: [1 << 10, 1 << 20, 8 << 20, 2, 2048, 64, 0],
            flags: 0,
            cache_config: 0,
        }
    }
}

impl State {
    pub(super) fn add_device(&mut self) {
        let number = self.devices.len();
        let pool = self.create_pool(number, usize::MAX);
        self.devices.push(Device::new(pool));
        self.add_context(contexts::primary(number), number, Kind::Primary);
    }

    /// A device whose number has been checked.
    pub fn device(&mut self, device: usize) -> &mut Device {
        &mut self.devices[device]
    }

    /// Fails if the program has been told that the device has failed.
    pub fn check_device(&self, device: usize) -> Result {
        let Device { fault, is_fault_seen, .. } = self.devices[device];
        fault.filter(|_| is_fault_seen).map_or(Ok(()), Err)
    }

    /// The calling thread's device, after that check and one of its context.
    pub fn usable_device(&mut self) -> Result<usize> {
        self.usable_context()?;
        self.check_device(current()).map(|()| current())
    }

    /// Fails if the device has. Only calls that wait or ask do this, so timing does not decide which call fails.
    pub(super) fn surface_fault(&mut self, device: usize) -> Result {
        self.devices[device].is_fault_seen = self.devices[device].fault.is_some();
        self.check_device(device)
    }

    /// The operations that end all the work that has been issued to a device.
    pub(super) fn device_frontier(&mut self, device: usize) -> Vec<Arc<Operation>> {
        let tails = &mut self.devices[device].tails;
        tails.retain(|_, tail| !self.schedule.is_known(tail));
        tails.values().cloned().collect()
    }

    /// The memory from which a device's kernels allocate.
    pub(super) fn heap(&mut self, device: usize) -> Arc<Heap> {
        let Device { heap, limits, .. } = &mut self.devices[device];
        heap.get_or_insert_with(|| Arc::new(Heap::new(limits[HEAP_LIMIT]))).clone()
    }

    /// Sets the size of that memory, unless a kernel that allocates has been launched.
    pub fn set_heap_bytes(&mut self, device: usize, bytes: usize) -> Result {
        require(bytes <= SETTINGS.memory, Error::MemoryAllocation)?;
        valid(self.devices[device].heap.is_none())?;
        self.devices[device].limits[HEAP_LIMIT] = bytes;
        Ok(())
    }
}
