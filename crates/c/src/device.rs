//! Opening a device, and what can be asked of it.

use std::ffi::{CString, c_char};
use std::mem::MaybeUninit;

use anabranch::{Config, Device, MemoryLimit};

use crate::input::{Growing, growing, optional_text, required};
use crate::status::{Outcome, anabranch_status, c_string, free, make, run};

/// A GPU or the CPU, with its streams and memory pools.
pub struct anabranch_device {
    device: Device,
    name: CString,
}

pub(crate) fn device_of(handle: Option<&anabranch_device>) -> Outcome<&Device> {
    Ok(&required(handle, "the device")?.device)
}

/// Settings that replace those of the ANABRANCH_ environment variables.
#[repr(C)]
pub struct anabranch_config {
    pub size: usize,
    /// "auto", "cpu" or "cuda:N".
    pub device: *const c_char,
    /// The most that the pool of device memory may hold.
    pub memory_limit: usize,
    /// The same for pinned memory.
    pub pinned_limit: usize,
}
growing!(anabranch_config);

/// The hardware behind a device.
#[repr(C)]
pub struct anabranch_device_info {
    pub size: usize,
    /// The maker's name for it, which lasts as long as the handle.
    pub name: *const c_char,
    /// Its total memory.
    pub memory: usize,
    /// The GPU's number for cudaSetDevice, or -1 for the CPU.
    pub gpu: i32,
    /// Such as 90 for 9.0.
    pub compute_capability: u32,
}
growing!(anabranch_device_info);

/// What a device has done since it was opened.
#[repr(C)]
pub struct anabranch_counters {
    pub size: usize,
    /// Operations issued.
    pub operations: u64,
    /// Those that ran in automatic graphs.
    pub replayed: u64,
    /// Times that a stream waited for another.
    pub waits: u64,
    /// Times that the host waited for work that it did not know to have finished.
    pub host_waits: u64,
    /// The device memory that arrays and graphs hold now.
    pub live_bytes: usize,
    /// That and the cached memory.
    pub reserved_bytes: usize,
    /// The host's time in finding plans for new shapes.
    pub planning_nanoseconds: u64,
    /// The host's time in building graphs, both automatic and captured.
    pub graph_building_nanoseconds: u64,
}
growing!(anabranch_counters);

/// Opens a device: by default a GPU if one works, and else the CPU. `config` may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn anabranch_device_open(
    config: *const anabranch_config,
    device: Option<&mut MaybeUninit<*mut anabranch_device>>,
) -> anabranch_status {
    make("anabranch_device_open", device, || {
        let mut settings = Config::from_env()?;
        if !config.is_null() {
            // SAFETY: the header's contract.
            let config = unsafe { Growing::read(config)? };
            // SAFETY: as above.
            if let Some(name) = unsafe { optional_text(config.device, "the device's name")? } {
                settings.device = name.parse()?;
            }
            if config.memory_limit > 0 {
                settings.memory_limit = MemoryLimit::Bytes(config.memory_limit);
            }
            if config.pinned_limit > 0 {
                settings.pinned_limit = Some(config.pinned_limit);
            }
        }
        let device = Device::open(settings)?;
        Ok(anabranch_device { name: c_string(&device.info().name), device })
    })
}

/// The device stays open while any of its streams, arrays, kernels or graphs is left. Freeing the last of
/// them waits for a GPU's work.
#[unsafe(no_mangle)]
pub extern "C" fn anabranch_device_free(device: Option<Box<anabranch_device>>) -> anabranch_status {
    free("anabranch_device_free", device)
}

/// Fills in `info`, whose `size` the caller has set.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn anabranch_device_get_info(
    device: Option<&anabranch_device>,
    info: *mut anabranch_device_info,
) -> anabranch_status {
    run("anabranch_device_get_info", || {
        let anabranch_device { device, name } = required(device, "the device")?;
        let (major, minor) = device.info().compute_capability.unwrap_or_default();
        let found = anabranch_device_info {
            size: 0,
            name: name.as_ptr(),
            memory: device.info().memory,
            gpu: if device.is_gpu() { device.dlpack_device().1 } else { -1 },
            compute_capability: 10 * major + minor,
        };
        // SAFETY: the header's contract.
        unsafe { found.write(info) }
    })
}

/// Fills in `counters`, whose `size` the caller has set.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn anabranch_device_get_counters(
    device: Option<&anabranch_device>,
    counters: *mut anabranch_counters,
) -> anabranch_status {
    run("anabranch_device_get_counters", || {
        let device = device_of(device)?;
        let (done, memory) = (device.counters(), device.memory());
        let found = anabranch_counters {
            size: 0,
            operations: done.operations,
            replayed: done.replayed,
            waits: done.waits,
            host_waits: done.host_waits,
            live_bytes: memory.live,
            reserved_bytes: memory.reserved,
            planning_nanoseconds: done.planning_time.as_nanos() as u64,
            graph_building_nanoseconds: done.graph_building_time.as_nanos() as u64,
        };
        // SAFETY: the header's contract.
        unsafe { found.write(counters) }
    })
}

/// Blocks until the work issued so far on all the device's streams has finished.
#[unsafe(no_mangle)]
pub extern "C" fn anabranch_device_synchronize(
    device: Option<&anabranch_device>,
) -> anabranch_status {
    run("anabranch_device_synchronize", || Ok(device_of(device)?.synchronize()?))
}

/// Blocks until the deleters of all the wrapped and imported arrays that are gone have returned. Call this,
/// without the GIL, before Python shuts down.
#[unsafe(no_mangle)]
pub extern "C" fn anabranch_device_wait_for_deleters(
    device: Option<&anabranch_device>,
) -> anabranch_status {
    run("anabranch_device_wait_for_deleters", || Ok(device_of(device)?.wait_for_deleters()?))
}

/// Gives the idle cached device memory back to the driver.
#[unsafe(no_mangle)]
pub extern "C" fn anabranch_device_trim(device: Option<&anabranch_device>) -> anabranch_status {
    run("anabranch_device_trim", || Ok(device_of(device)?.trim().map(drop)?))
}
