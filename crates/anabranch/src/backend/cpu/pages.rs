//! The CPU device's memory, mapped as a GPU's is so that one allocator serves both.

use std::collections::BTreeMap;

use anabranch_ptx::Marks;
use parking_lot::RwLock;

use crate::backend::Pages;
use crate::base::config::Config;
use crate::base::error::{self, Outcome};
use crate::base::memory::Space;
use crate::base::system::{self, Room};

/// The size of a huge page, and the unit in which GPUs map memory.
const PAGE: usize = 2 << 20;
const SMALLEST_PAGE: usize = 4096;

pub(super) struct HostPages {
    /// Each live reservation, by the aligned address that was given out.
    reservations: RwLock<BTreeMap<usize, Reservation>>,
    maps: bool,
    /// Which bytes are set, if the device follows that. Memory loses its marks before it goes back to the system.
    pub marks: Option<Marks>,
}

#[derive(Clone, Copy)]
struct Reservation {
    start: usize,
    bytes: usize,
    space: Space,
}

impl HostPages {
    pub fn new(config: &Config) -> Self {
        let marks = config.cpu_checks.unset.then(Marks::default);
        Self { reservations: RwLock::default(), maps: config.may_reserve_addresses(), marks }
    }

    /// The pool that has `address`, or `None` if that is not this device's memory.
    pub fn space_of(&self, address: usize) -> Option<Space> {
        let reservations = self.reservations.read();
        let (_, found) = reservations.range(..=address).next_back()?;
        (address < found.start + found.bytes).then_some(found.space)
    }

    fn create(&self, space: Space, bytes: usize, alignment: usize) -> Option<usize> {
        let start = system::reserve(bytes)?;
        let address = start.next_multiple_of(alignment);
        self.reservations.write().insert(address, Reservation { start, bytes, space });
        Some(address)
    }

    /// # Safety
    /// Nothing uses the reservation at `address` any more.
    unsafe fn release(&self, address: usize, has_memory: bool) -> Outcome {
        let Some(Reservation { start, bytes, .. }) = self.reservations.write().remove(&address)
        else {
            return Ok(());
        };
        if has_memory {
            self.forget_marks(start, bytes);
        }
        // SAFETY: the reservation is ours, and the caller's promise.
        unsafe { system::release(start, bytes) }.map_err(|why| error::system("free memory", why))
    }

    fn forget_marks(&self, address: usize, bytes: usize) {
        self.marks.iter().for_each(|marks| marks.forget(address..address + bytes));
    }
}

impl Pages for HostPages {
    fn page_size(&self) -> Option<usize> {
        self.maps.then_some(PAGE)
    }

    fn reserve(&self, bytes: usize) -> Outcome<Option<usize>> {
        Ok(self.create(Space::Device, bytes.saturating_add(PAGE), PAGE))
    }

    unsafe fn unreserve(&self, address: usize) -> Outcome {
        // SAFETY: the caller's promise.
        unsafe { self.release(address, false) }
    }

    unsafe fn map(&self, address: usize, bytes: usize) -> Outcome<bool> {
        let Some(room) = Room::for_bytes(bytes) else { return Ok(false) };
        // SAFETY: the range lies in one of our reservations, and nobody else has it yet.
        unsafe {
            let granted = system::commit(address, bytes);
            if granted && room.is_limited {
                for page in (address..address + bytes).step_by(SMALLEST_PAGE) {
                    std::ptr::with_exposed_provenance_mut::<u8>(page).write_volatile(0);
                }
            }
            Ok(granted)
        }
    }

    unsafe fn unmap(&self, address: usize, bytes: usize) -> Outcome {
        self.forget_marks(address, bytes);
        // SAFETY: the range lies in one of our reservations, and nothing uses it.
        unsafe { system::decommit(address, bytes) }
            .map_err(|why| error::system("unmap memory", why))
    }

    fn allocate(&self, space: Space, bytes: usize) -> Outcome<Option<usize>> {
        let Some(address) = self.create(space, bytes, 1) else { return Ok(None) };
        // SAFETY: the reservation is new.
        unsafe {
            match self.map(address, bytes)? {
                true => Ok(Some(address)),
                false => self.free(address).map(|()| None),
            }
        }
    }

    unsafe fn free(&self, address: usize) -> Outcome {
        // SAFETY: the caller's promise, and an allocation here is a reservation like any other.
        unsafe { self.release(address, true) }
    }
}

impl Drop for HostPages {
    fn drop(&mut self) {
        for &Reservation { start, bytes, .. } in self.reservations.get_mut().values() {
            // SAFETY: every array and every worker holds the device, so none is left.
            let _ = unsafe { system::release(start, bytes) };
        }
    }
}
