//! The memory that kernels take with `malloc`.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::AtomicU64;

use parking_lot::RwLock;

use crate::free_ranges::FreeRanges;

/// Allocations start at multiples of this, and so many bytes after each belong to none.
const GAP: usize = 16;

/// The heap of one device. Its allocations outlive launches, and any kernel may use or free them.
pub struct Heap {
    bytes: usize,
    memory: OnceLock<Box<[AtomicU64]>>,
    state: RwLock<State>,
}

#[derive(Default)]
struct State {
    /// The length of each allocation, by its address.
    used: BTreeMap<usize, usize>,
    free: FreeRanges,
}

impl Default for Heap {
    /// A GPU's default of 8 MiB.
    fn default() -> Self {
        Self::new(8 << 20)
    }
}

impl Heap {
    /// A heap of this size. It takes no memory until a kernel calls `malloc`.
    pub fn new(bytes: usize) -> Self {
        Self { bytes, memory: OnceLock::new(), state: RwLock::default() }
    }

    /// The allocation that starts last at or before `address`, if the address is in the heap.
    pub fn find(&self, address: usize) -> Option<Range<usize>> {
        let memory = self.memory.get()?.as_ptr_range();
        let state = self.state.read();
        let (&start, &bytes) = state.used.range(..=address).next_back()?;
        (address < memory.end.addr()).then_some(start..start + bytes)
    }

    /// Whether `address` is anywhere in the heap's memory.
    pub(crate) fn holds(&self, address: usize) -> bool {
        let holds =
            |memory: &[AtomicU64]| address.wrapping_sub(memory.as_ptr().addr()) < 8 * memory.len();
        self.memory.get().is_some_and(|memory| holds(memory))
    }

    pub(crate) fn allocate(&self, bytes: usize) -> Option<usize> {
        let mut state = self.state.write();
        self.memory.get_or_init(|| {
            let memory: Box<[AtomicU64]> =
                bytemuck::try_zeroed_slice_box(self.bytes / 8 + 2).unwrap_or_default();
            let start = memory.as_ptr().expose_provenance().next_multiple_of(GAP);
            state.free.give(start..start + (8 * memory.len()).saturating_sub(GAP) / GAP * GAP);
            memory
        });
        let needed = bytes.checked_next_multiple_of(GAP)?.checked_add(GAP)?;
        let start = state.free.take(needed)?;
        state.used.insert(start, bytes);
        Some(start)
    }

    /// Says whether an allocation started at `address`.
    pub(crate) fn free(&self, address: usize) -> bool {
        let mut state = self.state.write();
        let Some(bytes) = state.used.remove(&address) else { return false };
        state.free.give(address..address + bytes.next_multiple_of(GAP) + GAP);
        true
    }
}
