//! The source of the pools' memory.

use crate::base::error::Outcome;
use crate::base::memory::Space;

/// The size of a large page, which takes the driver about as long to map as an ordinary one.
pub(crate) const LARGE_PAGE: usize = 128 << 20;

/// Where the pools get memory. Methods that take some return `None` or `false` when there is none.
pub(crate) trait Pages: Send + Sync {
    /// The unit of [`map`](Self::map), if this device can map pages into reserved addresses.
    fn page_size(&self) -> Option<usize>;

    /// Sets aside a range of device addresses, with no memory behind it.
    fn reserve(&self, bytes: usize) -> Outcome<Option<usize>>;

    /// # Safety
    /// `address` came from [`reserve`](Self::reserve), and nothing is mapped in that range.
    unsafe fn unreserve(&self, address: usize) -> Outcome;

    /// # Safety
    /// The range is whole pages of one reservation, none of them mapped.
    unsafe fn map(&self, address: usize, bytes: usize) -> Outcome<bool>;

    /// Whether each page takes calls of its own to map, so that large ones save time.
    fn has_large_pages(&self) -> bool {
        false
    }

    /// Like [`map`](Self::map), but the range starts with `_large` pages of [`LARGE_PAGE`] bytes.
    ///
    /// # Safety
    /// As for `map`, and those pages fit in the range. There are none unless the device has them.
    unsafe fn map_with_large(&self, address: usize, bytes: usize, _large: usize) -> Outcome<bool> {
        // SAFETY: the caller's promise.
        unsafe { self.map(address, bytes) }
    }

    /// # Safety
    /// The range is whole mapped pages, of either size, which no work uses any more.
    unsafe fn unmap(&self, address: usize, bytes: usize) -> Outcome;

    fn allocate(&self, space: Space, bytes: usize) -> Outcome<Option<usize>>;

    /// # Safety
    /// `address` came from [`allocate`](Self::allocate), and no work uses the memory any more.
    unsafe fn free(&self, address: usize) -> Outcome;
}
