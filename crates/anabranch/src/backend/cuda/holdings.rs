//! The memory that a device has taken from the driver, and the other GPUs that may reach it.

use std::collections::{BTreeMap, HashMap};
use std::ffi::c_int;
use std::ptr::with_exposed_provenance_mut;

use parking_lot::{Mutex, MutexGuard};

use super::entered::Entered;
use super::properties::Properties;
use super::sys::Status;
use super::sys::driver::*;
use crate::base::error::Cause;
use crate::base::memory::Space;

/// All the memory that a device has taken, so that it can be returned when the device closes.
pub(super) struct Holdings {
    pub page_size: Option<usize>,
    /// The size of each reservation, by its address.
    pub reservations: Mutex<HashMap<usize, usize>>,
    /// The size of each mapping, by its address.
    pub pages: Mutex<BTreeMap<usize, usize>>,
    pub allocations: Mutex<HashMap<usize, Space>>,
}

impl Holdings {
    pub fn new(driver: &'static Driver, gpu: &Properties) -> Self {
        let mut bytes = 0;
        // SAFETY: the call reads the properties and stores one value.
        let known = gpu.can_map
            && unsafe {
                driver
                    .cuMemGetAllocationGranularity(
                        &mut bytes,
                        &on(gpu),
                        CU_MEM_ALLOC_GRANULARITY_RECOMMENDED,
                    )
                    .is_ok()
            };
        Self {
            page_size: (known && bytes > 0).then_some(bytes),
            reservations: Mutex::default(),
            pages: Mutex::default(),
            allocations: Mutex::default(),
        }
    }

    /// The address and length of each mapping.
    pub fn mappings(&self) -> Vec<(usize, usize)> {
        self.pages.lock().iter().map(|(&page, &size)| (page, size)).collect()
    }

    /// Whether a range runs from one mapping into another.
    pub fn spans_mappings(&self, address: usize, bytes: usize) -> bool {
        bytes > 0 && self.pages.lock().range(address + 1..address + bytes).next().is_some()
    }

    /// # Safety
    /// Nothing uses any of the memory any more.
    pub unsafe fn release(&self, driver: &Entered) {
        // SAFETY: each item came from the matching call. After a fault they all fail, harmlessly.
        unsafe {
            for (page, size) in std::mem::take(&mut *self.pages.lock()) {
                let _ = driver.cuMemUnmap(page, size);
            }
            for (address, bytes) in self.reservations.lock().drain() {
                let _ = driver.cuMemAddressFree(address, bytes);
            }
            for (address, space) in self.allocations.lock().drain() {
                let _ = free(driver, space, address);
            }
        }
    }
}

/// The other GPUs that have copied to or from a device's memory.
#[derive(Default)]
pub(super) struct Peers {
    pub met: Mutex<Vec<c_int>>,
    /// Those that reach it directly. Held while pages are mapped, unmapped or opened to a peer.
    admitted: Mutex<Vec<c_int>>,
}

pub(super) struct Admitted<'a>(pub MutexGuard<'a, Vec<c_int>>);

impl Peers {
    pub fn admitted(&self) -> Admitted<'_> {
        Admitted(self.admitted.lock())
    }
}

impl Admitted<'_> {
    /// Opens new mappings to the peers.
    ///
    /// # Safety
    /// The range is whole mappings.
    pub unsafe fn grant(&self, driver: &Entered, address: usize, bytes: usize) {
        // SAFETY: the caller's promise.
        self.0.iter().for_each(|&peer| unsafe { grant(driver, peer, address, bytes) });
    }
}

/// A refusal costs only speed, since the driver then copies through the host.
///
/// # Safety
/// The range is whole mappings.
pub(super) unsafe fn grant(driver: &Entered, peer: c_int, address: usize, bytes: usize) {
    let location = [CU_MEM_LOCATION_TYPE_DEVICE, peer];
    let access = AccessDescription { location, flags: CU_MEM_ACCESS_FLAGS_PROT_READWRITE };
    // SAFETY: the caller's promise.
    if let Err(failure) = unsafe { driver.cuMemSetAccess(address, bytes, &access, 1) } {
        log::debug!("GPU {peer} is not given access: {}", Cause::from(failure));
    }
}

pub(super) fn on(gpu: &Properties) -> AllocationProperties {
    AllocationProperties {
        kind: CU_MEM_ALLOCATION_TYPE_PINNED,
        location: [CU_MEM_LOCATION_TYPE_DEVICE, gpu.device],
        ..Default::default()
    }
}

/// # Safety
/// `address` was allocated in `space`, and nothing uses it any more.
pub(super) unsafe fn free(driver: &Entered, space: Space, address: usize) -> Status {
    // SAFETY: the caller's promise.
    unsafe {
        match space {
            Space::Device => driver.cuMemFree_v2(address),
            Space::Pinned => driver.cuMemFreeHost(with_exposed_provenance_mut(address)),
        }
    }
}
