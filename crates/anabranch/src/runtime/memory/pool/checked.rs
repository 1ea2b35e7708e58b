//! Blocks whose bounds can be checked.

use super::{ALIGNMENT, Block, Locked, Pool, User};
use crate::base::error::Outcome;
use crate::base::sync::MutexGuard;
use crate::order::Stamps;

/// The bytes on each side of a block with [`Bounds::Margins`].
pub(in crate::runtime) const MARGIN: usize = 4096;

#[derive(Clone, Copy, PartialEq)]
pub(in crate::runtime) enum Bounds {
    /// Blocks lie side by side.
    Packed,
    /// Each block has a [`MARGIN`] before it and after it, which no other has.
    Margins,
    /// Each block is an allocation of the driver's, with the very size that was asked for.
    Exact,
}

impl Bounds {
    /// For the device's pool. compute-sanitizer sets this variable for the program that it runs.
    pub fn for_checking() -> Self {
        match std::env::var_os("NV_SANITIZER_INJECTION_PORT_BASE") {
            Some(_) => Self::Exact,
            None => Self::Margins,
        }
    }
}

impl Pool {
    #[cold]
    pub(super) fn allocate_checked(&self, bytes: usize, user: User) -> Outcome<Block> {
        if self.bounds == Bounds::Exact {
            return self.allocate_exactly(bytes, user);
        }
        let whole = self.allocate_packed(bytes + 2 * MARGIN, user)?;
        Ok(Block { address: whole.address + MARGIN, len: whole.len - 2 * MARGIN, ..whole })
    }

    #[cold]
    pub(super) fn free_checked(&self, block: Block) {
        if self.bounds == Bounds::Margins {
            let (address, len) = (block.address - MARGIN, block.len + 2 * MARGIN);
            return self.free_packed(Block { address, len, ..block });
        }
        let mut state = self.state.lock();
        state.stats.live -= block.len;
        state.retired.push(block);
    }

    fn allocate_exactly(&self, bytes: usize, user: User) -> Outcome<Block> {
        let len = bytes.next_multiple_of(ALIGNMENT);
        let mut resizing = self.resizing.lock();
        let (mut state, mut address) = (self.state.lock(), None);
        for drain in [false, true] {
            if drain && !matches!(user, User::HostAtOnce) {
                self.wait_for_cached(&mut resizing, &mut state)?;
            }
            self.forget_finished_work(&mut state)?;
            self.release_idle(&mut state, usize::MAX)?;
            if state.admits(len) {
                self.take_from_driver(&mut state, len, |pages| {
                    address = pages.allocate(self.space, bytes)?;
                    Ok(address.is_some())
                })?;
            }
            if let Some(address) = address {
                state.stats.live += len;
                state.stats.peak_live = state.stats.peak_live.max(state.stats.live);
                return Ok(Block { address, len, stamps: Stamps::default() });
            }
        }
        Err(self.out_of_memory(&state, bytes))
    }

    /// Frees the exact blocks whose work has finished, and returns how much that was.
    pub(super) fn free_retired(&self, state: &mut Locked) -> Outcome<usize> {
        // The driver waits for all work before it frees. Some of that may be behind a gate that this thread has yet
        // to open.
        if state.retired.is_empty() || self.timelines.backend.has_lowered_flag() {
            return Ok(0);
        }
        let is_idle =
            |block: &mut Block| block.stamps.iter().all(|&stamp| self.timelines.is_finished(stamp));
        let (mut released, mut outcome) = (0, Ok(()));
        for Block { address, len, .. } in Vec::from_iter(state.retired.extract_if(.., is_idle)) {
            // SAFETY: the block is a whole allocation, whose work has finished.
            let free = || unsafe { self.timelines.backend.pages().free(address) };
            outcome = outcome.and(MutexGuard::unlocked(state, free));
            state.stats.reserved -= len;
            released += len;
        }
        outcome.map(|()| released)
    }
}
