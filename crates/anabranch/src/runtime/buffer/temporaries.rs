//! Buffers that only a capture has, and the blocks in which foreign code finds them.

use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};

use super::{Buffer, Source};
use crate::base::error::Outcome;
use crate::order::History;
use crate::runtime::memory::Block;
use crate::runtime::{ALIGNMENT, User};

impl Buffer {
    /// Whether the caller has the only handle.
    pub(in crate::runtime) fn is_alone(self: &Arc<Self>) -> bool {
        let is_alone = Arc::strong_count(self) == 1;
        // Another thread may have given the buffer memory before it dropped its handle. The fence makes that visible
        // here.
        fence(Ordering::Acquire);
        is_alone
    }

    /// Whether the buffer needs memory but has none, and only the caller's tape still has it.
    pub(in crate::runtime) fn is_temporary(self: &Arc<Self>) -> bool {
        self.is_alone() && self.bytes > 0 && self.address_if_any() == 0
    }

    /// A new block of this buffer's size, for it and later temporaries to lie in.
    pub(in crate::runtime) fn block_for_berth(&self, user: User) -> Outcome<Arc<Self>> {
        let bytes = self.bytes.next_multiple_of(ALIGNMENT);
        let Block { address, len, stamps } = self.device.pool(self.space).allocate(bytes, user)?;
        let mut block = Self::assemble(self.origin, &self.device, self.space, len, address, stamps);
        block.source = Source::Berths;
        block.update_ledger(None);
        Ok(Arc::new(block))
    }

    pub(in crate::runtime) fn holds_berths(&self) -> bool {
        matches!(self.source, Source::Berths)
    }

    /// Takes the memory of `block`, unless the buffer has some, and says whether it did. The block was
    /// made for this buffer, and nothing else has it.
    pub(in crate::runtime) fn take_over(&self, block: &Self) -> bool {
        let inherited = block.pending(0..block.bytes, true);
        let mut state = self.state.lock();
        let takes = self.address_if_any() == 0;
        if takes {
            state.history = History::new(self.bytes, inherited);
            self.address.store(block.address.swap(0, Ordering::Relaxed), Ordering::Release);
            self.update_ledger(state.name.clone());
        }
        takes
    }
}
