//! Memory from the driver.

use super::Context;
use super::holdings::{free, on};
use super::sys::Status;
use super::sys::driver::*;
use crate::backend::{LARGE_PAGE, Pages};
use crate::base::error::Outcome;
use crate::base::memory::Space;
use crate::base::system::Room;

impl Context {
    /// Each page is its own mapping, because the driver unmaps only whole ones.
    fn pages_in(
        &self,
        address: usize,
        bytes: usize,
        large: usize,
    ) -> impl Iterator<Item = (usize, usize)> {
        let (middle, size) =
            (address + large * LARGE_PAGE, self.holdings.page_size.unwrap_or(bytes));
        let parts = [(address..middle, LARGE_PAGE), (middle..address + bytes, size.max(1))];
        parts.into_iter().flat_map(|(part, size)| part.step_by(size).map(move |page| (page, size)))
    }
}

impl Pages for Context {
    fn page_size(&self) -> Option<usize> {
        self.holdings.page_size
    }

    fn reserve(&self, bytes: usize) -> Outcome<Option<usize>> {
        let mut address = 0;
        // SAFETY: the call stores one value.
        let granted =
            granted(unsafe { self.enter()?.cuMemAddressReserve(&mut address, bytes, 0, 0, 0) })?;
        self.holdings.reservations.lock().extend(granted.then_some((address, bytes)));
        Ok(granted.then_some(address))
    }

    unsafe fn unreserve(&self, address: usize) -> Outcome {
        let driver = self.enter()?;
        let Some(bytes) = self.holdings.reservations.lock().remove(&address) else { return Ok(()) };
        // SAFETY: the caller's promise.
        let freed = unsafe { driver.cuMemAddressFree(address, bytes) };
        // The device tries again when it closes.
        self.holdings.reservations.lock().extend(freed.is_err().then_some((address, bytes)));
        freed.map_err(Into::into)
    }

    fn has_large_pages(&self) -> bool {
        self.page_size().is_some_and(|size| LARGE_PAGE.is_multiple_of(size))
    }

    unsafe fn map(&self, address: usize, bytes: usize) -> Outcome<bool> {
        // SAFETY: the caller's promise.
        unsafe { self.map_with_large(address, bytes, 0) }
    }

    unsafe fn map_with_large(&self, address: usize, bytes: usize, large: usize) -> Outcome<bool> {
        let driver = self.enter()?;
        let properties = on(&self.properties);
        let access = AccessDescription {
            location: properties.location,
            flags: CU_MEM_ACCESS_FLAGS_PROT_READWRITE,
        };
        let mut mapped = 0;
        // SAFETY: the pages are reserved and unmapped. A mapping keeps its memory alive by itself.
        let status = unsafe {
            self.pages_in(address, bytes, large)
                .try_for_each(|(page, size)| {
                    let mut memory = 0;
                    driver.cuMemCreate(&mut memory, size, &properties, 0)?;
                    let status = driver.cuMemMap(page, size, 0, memory, 0);
                    if status.is_ok() {
                        mapped += size;
                        self.holdings.pages.lock().insert(page, size);
                    }
                    status.and(driver.cuMemRelease(memory))
                })
                .and_then(|()| driver.cuMemSetAccess(address, bytes, &access, 1))
        };
        if status.is_ok() {
            // SAFETY: as above.
            unsafe { self.peers.admitted().grant(&driver, address, bytes) };
        } else {
            // SAFETY: these pages were just mapped, and nobody has seen them.
            unsafe { self.unmap(address, mapped)? };
        }
        granted(status)
    }

    unsafe fn unmap(&self, address: usize, bytes: usize) -> Outcome {
        let (driver, _peers) = (self.enter()?, self.peers.admitted());
        let copy = |(&page, &size)| (page, size);
        let pages =
            Vec::from_iter(self.holdings.pages.lock().range(address..address + bytes).map(copy));
        for (page, size) in pages {
            // SAFETY: the caller's promise.
            unsafe { driver.cuMemUnmap(page, size)? };
            self.holdings.pages.lock().remove(&page);
        }
        Ok(())
    }

    fn allocate(&self, space: Space, bytes: usize) -> Outcome<Option<usize>> {
        let driver = self.enter()?;
        let on_host = if space == Space::Pinned { bytes } else { 0 };
        let Some(_room) = Room::for_bytes(on_host) else { return Ok(None) };
        let (mut address, mut host) = (0, std::ptr::null_mut());
        // SAFETY: each call stores one value.
        let granted = granted(unsafe {
            match space {
                Space::Device => driver.cuMemAlloc_v2(&mut address, bytes),
                Space::Pinned => driver
                    .cuMemHostAlloc(
                        &mut host,
                        bytes,
                        CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP,
                    )
                    .map(|()| address = host.expose_provenance()),
            }
        })?;
        self.holdings.allocations.lock().extend(granted.then_some((address, space)));
        Ok(granted.then_some(address))
    }

    unsafe fn free(&self, address: usize) -> Outcome {
        let driver = self.enter()?;
        let Some(space) = self.holdings.allocations.lock().remove(&address) else { return Ok(()) };
        // SAFETY: the caller's promise.
        unsafe { free(&driver, space, address) }.map_err(Into::into)
    }
}

fn granted(status: Status) -> Outcome<bool> {
    match status {
        Err(failure) if failure.code == Some(CUDA_ERROR_OUT_OF_MEMORY) => Ok(false),
        other => Ok(other.map(|()| true)?),
    }
}
