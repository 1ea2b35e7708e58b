//! The addresses of device memory.
//!
//! The program gets addresses in a window that the host can neither read nor write, so its use of a device
//! pointer faults. The bytes are at the same offset in a second mapping, which takes memory only where it is
//! written.

use std::ops::Range;
use std::sync::{LazyLock, OnceLock};

use anabranch_ptx::FreeRanges;
use parking_lot::Mutex;

use super::SETTINGS;

/// The size of the host's pages.
// SAFETY: the call only reads a setting.
pub static PAGE: LazyLock<usize> =
    LazyLock::new(|| unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize);

/// Maps zeroed pages, and exposes their provenance.
pub fn map(bytes: usize, protection: i32) -> Option<usize> {
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
    // SAFETY: the system chooses an address that nothing uses.
    let start = unsafe { libc::mmap(std::ptr::null_mut(), bytes, protection, flags, -1, 0) };
    (start != libc::MAP_FAILED).then(|| start.expose_provenance())
}

/// Whether the process has any memory at an address.
pub fn is_mapped(address: usize) -> bool {
    let page = address / *PAGE * *PAGE;
    // SAFETY: the call writes one byte for the one page, and does not touch that page.
    unsafe { libc::mincore(page as _, 1, &mut 0) == 0 }
}

/// The pages that lie wholly within `range`. The result may be empty.
pub fn whole_pages(range: Range<usize>) -> Range<usize> {
    range.start.next_multiple_of(*PAGE)..range.end / *PAGE * *PAGE
}

/// Gives the memory of some bytes back to the system. They may read as zeros afterwards.
///
/// # Safety
/// The bytes come from [`map`], and no reference to them exists.
pub unsafe fn discard(range: Range<usize>) {
    let pages = whole_pages(range);
    // For a few pages the call, and faulting them in again, cost more than the memory is worth.
    if pages.len() >= 16 * *PAGE {
        // SAFETY: the pages stay mapped, and the caller has no use for their contents.
        unsafe { libc::madvise(pages.start as _, pages.len(), libc::MADV_DONTNEED) };
    }
}

/// The window, and which parts of it are free.
pub struct Arena {
    /// The addresses that the program sees.
    pub window: Range<usize>,
    backing: usize,
    free: Mutex<FreeRanges>,
}

static ARENA: OnceLock<Option<Arena>> = OnceLock::new();
static FOR_RESERVATIONS: OnceLock<Option<Arena>> = OnceLock::new();

impl Arena {
    /// The arena whose window has an address.
    pub fn of(address: usize) -> Option<&'static Self> {
        let made = [&ARENA, &FOR_RESERVATIONS].into_iter().filter_map(|one| one.get()?.as_ref());
        made.into_iter().find(|arena| arena.window.contains(&address))
    }

    /// A second arena for the addresses that a program reserves, which may be many times its devices' memory.
    pub fn for_reservations() -> Option<&'static Self> {
        let new = || (0..16).find_map(|halvings| Self::new(1 << (43 - halvings)));
        FOR_RESERVATIONS.get_or_init(new).as_ref()
    }

    /// The arena, unless the system has no addresses for it.
    pub fn get() -> Option<&'static Self> {
        // Gaps and freed memory take addresses too. Where addresses are limited, a smaller window must do.
        let wanted = (6 * SETTINGS.memory * SETTINGS.gpus).max(1 << 30).next_multiple_of(1 << 30);
        ARENA.get_or_init(|| (0..10).find_map(|halvings| Self::new(wanted >> halvings))).as_ref()
    }

    fn new(bytes: usize) -> Option<Self> {
        let start = map(2 * bytes, libc::PROT_NONE)?;
        let backing = start + bytes;
        // SAFETY: these calls change only the mapping that was just made.
        unsafe {
            if libc::mprotect(backing as _, bytes, libc::PROT_READ | libc::PROT_WRITE) != 0 {
                libc::munmap(start as _, 2 * bytes);
                return None;
            }
            libc::madvise(start as _, 2 * bytes, libc::MADV_DONTDUMP);
        }
        let arena = Self { window: start..backing, backing, free: Mutex::default() };
        // The first allocation has a gap before it, as the others do.
        arena.give_back(start + (1 << 16)..backing);
        Some(arena)
    }

    /// Where the byte with this address in the window is kept.
    pub fn host(&self, address: usize) -> usize {
        address - self.window.start + self.backing
    }

    /// Takes the smallest free range that is long enough.
    pub fn take(&self, bytes: usize) -> Option<usize> {
        self.free.lock().take(bytes)
    }

    /// Frees a range that was taken.
    pub fn give_back(&self, range: Range<usize>) {
        self.free.lock().give(range);
    }
}
