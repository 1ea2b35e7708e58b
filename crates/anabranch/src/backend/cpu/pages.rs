//! The CPU device's memory, mapped as a GPU's is so that one allocator serves both.

use std::collections::HashMap;

use parking_lot::Mutex;

use crate::backend::Pages;
use crate::base::config::Config;
use crate::base::error::{self, Outcome};
use crate::base::memory::Space;
use crate::base::system::{self, Room};

/// The size of a huge page, and the unit in which GPUs map memory.
const PAGE: usize = 2 << 20;
const SMALLEST_PAGE: usize = 4096;

pub(super) struct HostPages {
    /// The start and length of each live reservation, by the aligned address that was given out.
    reservations: Mutex<HashMap<usize, (usize, usize)>>,
    maps: bool,
}

impl HostPages {
    pub fn new(config: &Config) -> Self {
        Self { reservations: Mutex::default(), maps: config.may_reserve_addresses() }
    }

    fn create(&self, bytes: usize, alignment: usize) -> Option<usize> {
        let start = system::reserve(bytes)?;
        let address = start.next_multiple_of(alignment);
        self.reservations.lock().insert(address, (start, bytes));
        Some(address)
    }
}

impl Pages for HostPages {
    fn page_size(&self) -> Option<usize> {
        self.maps.then_some(PAGE)
    }

    fn reserve(&self, bytes: usize) -> Outcome<Option<usize>> {
        Ok(self.create(bytes.saturating_add(PAGE), PAGE))
    }

    unsafe fn unreserve(&self, address: usize) -> Outcome {
        // SAFETY: the caller's promise, and an allocation here is a reservation like any other.
        unsafe { self.free(address) }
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
        // SAFETY: the range lies in one of our reservations, and nothing uses it.
        unsafe { system::decommit(address, bytes) }
            .map_err(|why| error::system("unmap memory", why))
    }

    fn allocate(&self, _: Space, bytes: usize) -> Outcome<Option<usize>> {
        let Some(address) = self.create(bytes, 1) else { return Ok(None) };
        // SAFETY: the reservation is new.
        unsafe {
            match self.map(address, bytes)? {
                true => Ok(Some(address)),
                false => self.free(address).map(|()| None),
            }
        }
    }

    unsafe fn free(&self, address: usize) -> Outcome {
        let Some((start, bytes)) = self.reservations.lock().remove(&address) else { return Ok(()) };
        // SAFETY: the reservation is ours, and nothing uses it.
        unsafe { system::release(start, bytes) }.map_err(|why| error::system("free memory", why))
    }
}

impl Drop for HostPages {
    fn drop(&mut self) {
        for &(start, bytes) in self.reservations.get_mut().values() {
            // SAFETY: every array and every worker holds the device, so none is left.
            let _ = unsafe { system::release(start, bytes) };
        }
    }
}
