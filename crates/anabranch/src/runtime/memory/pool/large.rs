//! Large pages, which make huge blocks quick to map.
//!
//! The driver unmaps only whole pages, so a small survivor in a large one would pin all of it. A large
//! page therefore starts wholly inside one huge block. When a later block would take only a part of it:
//! 1. an idle page is first mapped again as ordinary pages;
//! 2. a page with unfinished work is passed over for other memory, cached or new;
//! 3. failing that, or if the new block is huge too, it takes its part, so that the host need not wait.

use super::{Locked, Pool, User};
use crate::backend::LARGE_PAGE;
use crate::base::error::Outcome;
use crate::base::sync::MutexGuard;

/// Blocks of at least this size are mapped in large pages.
pub(super) const HUGE: usize = 1 << 30;
/// The index of the heap of large blocks. The heap of small ones has no large pages.
const HEAP: usize = 1;

impl Pool {
    /// How many large pages go into `bytes`, on a device that has them.
    pub(super) fn large_pages_in(&self, bytes: usize) -> usize {
        if self.timelines.backend.pages().has_large_pages() { bytes / LARGE_PAGE } else { 0 }
    }

    /// The address for a block of `len` bytes that would otherwise go to `address`, by the rules above.
    #[inline(never)]
    pub(super) fn spare_large_pages(
        &self,
        state: &mut Locked,
        mut address: usize,
        len: usize,
        user: User,
    ) -> Outcome<Option<usize>> {
        loop {
            let cut = state.heaps[HEAP].large_pages_cut_by(address..address + len);
            if cut.is_empty() {
                return Ok(Some(address));
            }
            let resizing = MutexGuard::unlocked(state, || self.resizing.lock());
            self.forget_finished_work(state)?;
            let mut has_divided = false;
            for page in cut {
                has_divided |= self.divide(state, HEAP, page)?;
            }
            if !has_divided
                && len < HUGE
                && let Some(elsewhere) = self.grow_beside_large_pages(state, len, user)?
            {
                return Ok(Some(elsewhere));
            }
            drop(resizing);
            // Other threads may have taken the address while the lock was let go.
            match self.choose(state, len, user)? {
                Some(next) if has_divided => address = next,
                last => return Ok(last),
            }
        }
    }

    /// Replaces the large page at `page` with ordinary ones if it is idle, and says whether it has gone.
    pub(super) fn divide(&self, state: &mut Locked, heap: usize, page: usize) -> Outcome<bool> {
        // Unmapping may wait for every stream. A closed gate would make that hang, if this thread is the one to open
        // it.
        if self.timelines.backend.has_lowered_flag()
            || !state.heaps[heap].take_large_page_if_idle(page)
        {
            return Ok(false);
        }
        let range = page..page + LARGE_PAGE;
        // SAFETY: the range is one idle page, and is out of the heap.
        unsafe { self.give_to_driver(state, heap, range.clone())? };
        // If another process has taken the memory meanwhile, the range stays a hole.
        self.map(state, heap, vec![range], 0).map(|_| true)
    }

    fn grow_beside_large_pages(
        &self,
        state: &mut Locked,
        len: usize,
        user: User,
    ) -> Outcome<Option<usize>> {
        let pages = state.heaps[HEAP].set_large_pages_aside();
        let address = self.grow(state, len, &|stamp| user.has_waited_for(stamp));
        pages.into_iter().for_each(|page| state.heaps[HEAP].free(page));
        address
    }
}
