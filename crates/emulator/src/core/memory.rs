//! Allocations, and the table that finds them by address.
//!
//! An allocation ends in three steps. The call that frees it *releases* it, and it no longer counts towards
//! the limit. When that takes effect, which is later for a stream-ordered free, it is *retired*: it stays in
//! the table, in quarantine, so that a use of it is recognised. Its addresses can be used again once it has
//! left the quarantine and no work refers to it.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use anabranch_emulator_settings::MOST_GPUS;
use anabranch_ptx::{Mark, Module};
use parking_lot::{Mutex, RwLock};

use super::arena::{self, Arena, PAGE};
use super::error::{require, valid};
use super::history::History;
use super::mappings::Mappings;
use super::pools::{Pool, Usage};
use super::schedule::Operation;
use super::work::Work;
use super::{
    Error, Handle, Result, SETTINGS, contexts, devices, guards, lock, marks, new_handle, schedule,
    signal,
};
use crate::report::Site;

/// Device allocations start at multiples of this, and count towards the limit in such units.
const ALIGNMENT: usize = 512;
/// The most allocations in quarantine. Their bytes are limited too, to twice a device's memory.
const QUARANTINED: usize = 4096;

/// The kinds of memory that a device can use.
#[derive(Clone)]
pub enum Space {
    /// Device memory.
    Device,
    /// Device memory that is allocated and freed in the order of a stream.
    Pooled(Arc<Pool>),
    /// Device memory that a node of a graph allocates each time that it runs.
    Graph,
    /// Addresses that the program has reserved, and to which it maps device memory.
    Reserved(Arc<Mappings>),
    /// A `__device__` or `__constant__` variable, in the memory of this module.
    Variable(Arc<Module>),
    /// Host memory that we allocated, with the flags of `cudaHostAlloc`.
    Pinned(u32),
    /// The program's own memory, with the flags of `cudaHostRegister`.
    Registered(u32),
    /// Memory that the host and all devices share.
    Managed,
}

/// What freed an allocation.
#[derive(Clone)]
pub enum Freed {
    /// A call that first waited for the device.
    Call(Site),
    /// An operation in a stream or a graph.
    Operation(Arc<Operation>),
    /// Nothing: it belongs to a node of a graph that has not run.
    NotYetAllocated,
}

/// One range of memory.
pub struct Allocation {
    /// As the program and its kernels know it.
    pub address: usize,
    /// Where its bytes are. It differs from the address only in the [arena].
    pub host: usize,
    /// Its length.
    pub bytes: usize,
    /// Its kind.
    pub space: Space,
    /// The device that it is on, or that was current when it was made.
    pub device: usize,
    /// The context that owns it.
    pub context: Handle,
    /// It is unique in the process.
    pub id: Handle,
    /// The call that made it.
    pub site: Site,
    /// The addresses that it owns, with the gap that follows it.
    reserved: usize,
    is_released: AtomicBool,
    /// Whether a graph may allocate it again, so that it must stay out of the quarantine.
    pub(super) is_held: AtomicBool,
    pub(super) freed: Mutex<Option<Freed>>,
    pub(super) history: Mutex<History>,
    /// Whether copies and fills that name no stream wait for their work on it, as the program can ask.
    pub syncs_copies: AtomicBool,
    /// The hints that were given for parts of managed memory.
    pub hints: Mutex<super::hints::Hints>,
}

struct Table {
    by_address: BTreeMap<usize, Arc<Allocation>>,
    /// The oldest is first.
    quarantine: VecDeque<Arc<Allocation>>,
    quarantined_bytes: usize,
}

static TABLE: RwLock<Table> = RwLock::new(Table {
    by_address: BTreeMap::new(),
    quarantine: VecDeque::new(),
    quarantined_bytes: 0,
});
/// The bytes that count towards each device's limit.
static USED: [AtomicUsize; MOST_GPUS] = [const { AtomicUsize::new(0) }; MOST_GPUS];
/// The bytes that graphs have allocated on each device.
pub static GRAPH_USAGE: [Usage; MOST_GPUS] = [const { Usage::new() }; MOST_GPUS];
/// The bytes of managed memory. It may exceed a device's memory, so it counts towards no limit.
static MANAGED: Usage = Usage::new();

/// The bytes that a device can still allocate.
pub fn available(device: usize) -> usize {
    SETTINGS.memory - USED[device].load(Relaxed)
}

/// Counts some bytes towards a device's limit.
pub(super) fn take(device: usize, bytes: usize) -> Result {
    let add = |used: usize| used.checked_add(bytes).filter(|&sum| sum <= SETTINGS.memory);
    USED[device].fetch_update(Relaxed, Relaxed, add).map(drop).or(Err(Error::MemoryAllocation))
}

/// Undoes that.
pub(super) fn give_back(device: usize, bytes: usize) {
    USED[device].fetch_sub(bytes, Relaxed);
}

/// Whether the program has any managed memory.
pub fn has_managed() -> bool {
    MANAGED.current() > 0
}

/// The allocation that holds an address. It may have been freed.
pub fn find(address: usize) -> Option<Arc<Allocation>> {
    let table = TABLE.read();
    let (_, found) = table.by_address.range(..=address).next_back()?;
    (address - found.address < found.bytes).then(|| found.clone())
}

/// The allocation that holds an address, unless it has been freed.
pub fn find_live(address: usize) -> Option<Arc<Allocation>> {
    find(address).filter(|found| !found.is_released())
}

/// The allocation that holds an address, or else the nearest if the address is in a gap between ours.
pub fn nearest(address: usize) -> Option<Arc<Allocation>> {
    let table = TABLE.read();
    let before = table.by_address.range(..=address).next_back().map(|entry| entry.1);
    let before = before.filter(|one| address - one.address < one.reserved);
    let after = table.by_address.range(address..).next().map(|entry| entry.1);
    let after = after.filter(|one| is_in_window(address) && is_in_window(one.address));
    let distance = |one: &&Arc<Allocation>| match one.address.checked_sub(address) {
        Some(ahead) => 4 * ahead,
        None => (address + 1).saturating_sub(one.address + one.bytes),
    };
    before.into_iter().chain(after).min_by_key(distance).cloned()
}

/// Whether an address is among those of device memory, allocated or not.
pub fn is_in_window(address: usize) -> bool {
    Arena::of(address).is_some()
}

/// Allocates memory of any space but those that exist already. `bytes` is not 0.
pub fn allocate(space: Space, device: usize, bytes: usize) -> Result<Arc<Allocation>> {
    let no_memory = Error::MemoryAllocation;
    signal::install();
    let new = if let Space::Pinned(_) | Space::Managed = space {
        // SAFETY: the call only reads a setting.
        let pages = unsafe { libc::sysconf(libc::_SC_PHYS_PAGES) } as usize;
        require(bytes <= (pages * *PAGE).max(SETTINGS.memory), no_memory)?;
        let reserved = bytes.next_multiple_of(*PAGE) + *PAGE;
        let address = arena::map(reserved, libc::PROT_READ | libc::PROT_WRITE).ok_or(no_memory)?;
        Allocation::new(space, device, address..address + bytes, address, reserved)
    } else {
        require(bytes <= SETTINGS.memory, no_memory)?;
        let arena = Arena::get().ok_or(no_memory)?;
        let reserved = (bytes + bytes.clamp(ALIGNMENT, 1 << 20)).next_multiple_of(ALIGNMENT);
        let address = loop {
            match arena.take(reserved) {
                Some(address) => break address,
                None => drop(TABLE.write().evict().ok_or(no_memory)?),
            }
        };
        Allocation::new(space, device, address..address + bytes, arena.host(address), reserved)
    };
    if !matches!(new.space, Space::Graph) {
        new.claim()?;
    }
    new.forget_contents();
    TABLE.write().by_address.insert(new.address, new.clone());
    Ok(new)
}

/// Enters addresses that have no memory yet, and start at a multiple of `alignment`.
pub(super) fn reserve(space: Space, bytes: usize, alignment: usize) -> Result<Arc<Allocation>> {
    signal::install();
    let arena = Arena::for_reservations().ok_or(Error::MemoryAllocation)?;
    let reserved = bytes.saturating_add(1 << 20);
    let start = arena.take(reserved.saturating_add(alignment)).ok_or(Error::MemoryAllocation)?;
    let address = start.next_multiple_of(alignment);
    arena.give_back(start..address);
    arena.give_back(address + reserved..start + reserved + alignment);
    let new = Allocation::new(space, 0, address..address + bytes, arena.host(address), reserved);
    new.is_released.store(false, Relaxed);
    TABLE.write().by_address.insert(address, new.clone());
    Ok(new)
}

/// Takes such addresses out of the table.
pub(super) fn remove(reservation: &Allocation) {
    TABLE.write().by_address.remove(&reservation.address);
}

/// Enters memory that exists already: a range of the program's, or a module's variable.
pub fn adopt(space: Space, device: usize, range: Range<usize>) -> Result<Arc<Allocation>> {
    let new = Allocation::new(space, device, range.clone(), range.start, range.len());
    let mut table = TABLE.write();
    if let Some((_, last)) = table.by_address.range(..range.end).next_back()
        && last.address + last.bytes > range.start
    {
        valid(matches!(last.space, Space::Registered(_)))?;
        return Err(Error::HostMemoryAlreadyRegistered);
    }
    new.claim()?;
    new.forget_contents();
    table.by_address.insert(new.address, new.clone());
    Ok(new)
}

/// Frees an allocation as the calls do that name no stream.
pub fn free(allocation: &Arc<Allocation>) -> Result {
    let mut state = lock()?;
    state.check_unsafe_call()?;
    if let Space::Pooled(_) | Space::Graph = allocation.space {
        // Nothing waits for the users of stream-ordered memory, so the free is checked against them.
        allocation.release()?;
        return schedule::run_alone(state, allocation.device, Work::Free(allocation.clone()));
    }
    let users = (0..SETTINGS.gpus).filter(|&device| allocation.is_reachable_from(device));
    let work: Vec<_> = users.flat_map(|device| state.device_frontier(device)).collect();
    schedule::wait(&mut state, &work);
    allocation.release()?;
    allocation.retire(Freed::Call(Site::here()));
    state.surface_fault(devices::current())
}

/// Frees all that belongs to a context. Stream-ordered memory, reservations and variables stay.
pub(super) fn free_all(context: Handle) {
    let all: Vec<_> = TABLE.read().by_address.values().cloned().collect();
    for one in all.iter().filter(|one| one.context == context && !one.is_held.load(Relaxed)) {
        if !matches!(one.space, Space::Pooled(_) | Space::Variable(_)) && one.release().is_ok() {
            one.retire(Freed::Call(Site::here()));
        }
    }
}

impl Table {
    fn evict(&mut self) -> Option<Arc<Allocation>> {
        let oldest = self.quarantine.pop_front()?;
        self.quarantined_bytes -= oldest.reserved;
        self.by_address.remove(&oldest.address);
        Some(oldest)
    }
}

impl Allocation {
    fn new(
        space: Space,
        device: usize,
        range: Range<usize>,
        host: usize,
        reserved: usize,
    ) -> Arc<Self> {
        let (is_held, freed, history, syncs_copies, hints) = Default::default();
        let (address, bytes, site) = (range.start, range.len(), Site::here());
        let is_released = AtomicBool::new(true);
        Arc::new(Self {
            address,
            host,
            bytes,
            space,
            device,
            context: contexts::owner_on(device),
            id: new_handle(),
            site,
            reserved,
            is_released,
            is_held,
            freed,
            history,
            syncs_copies,
            hints,
        })
    }

    /// Whether the host may read and write it.
    pub fn is_host_visible(&self) -> bool {
        matches!(self.space, Space::Pinned(_) | Space::Registered(_) | Space::Managed)
    }

    /// Whether kernels may write it.
    pub fn is_writable(&self) -> bool {
        !matches!(self.space, Space::Registered(flags) if flags & 8 != 0)
    }

    /// Whether the kernels of a device may use it.
    pub fn is_reachable_from(&self, device: usize) -> bool {
        match &self.space {
            _ if self.device == device || self.is_host_visible() => true,
            Space::Pooled(pool) => pool.is_open_to(device),
            Space::Graph | Space::Reserved(_) => true,
            _ => devices::has_peer_access(device, self.device),
        }
    }

    /// Its mappings, if it is a reservation.
    pub fn mappings(&self) -> Option<&Mappings> {
        if let Space::Reserved(mappings) = &self.space { Some(mappings) } else { None }
    }

    /// The device that has the byte at one of its addresses.
    pub fn device_at(&self, address: usize) -> usize {
        let mapping = self.mappings().and_then(|mappings| mappings.at(address));
        mapping.map_or(self.device, |mapping| mapping.memory.device)
    }

    /// The part around an address that the kernels of a device may use, and whether they may write it.
    pub fn part_for(&self, device: usize, address: usize) -> Option<(Range<usize>, bool)> {
        let whole = (self.address..self.address + self.bytes, self.is_writable());
        match self.mappings() {
            Some(mappings) => mappings.run(device, address),
            None => self.is_reachable_from(device).then_some(whole),
        }
    }

    /// Whether they may read, or write, all of some addresses.
    pub fn allows(&self, device: usize, mut range: Range<usize>, is_written: bool) -> bool {
        while !range.is_empty() {
            match self.part_for(device, range.start) {
                Some((part, writes)) if part.contains(&range.start) && writes >= is_written => {
                    range.start = part.end;
                }
                _ => return false,
            }
        }
        true
    }

    /// Whether a call has freed it, even if that has yet to take effect.
    pub fn is_released(&self) -> bool {
        self.is_released.load(Relaxed)
    }

    /// Whether it belongs to a graph or to a module, which outlives any free of it.
    pub fn is_held(&self) -> bool {
        self.is_held.load(Relaxed)
    }

    /// What freed it, once that has taken effect.
    pub fn freed(&self) -> Option<Freed> {
        self.freed.lock().clone()
    }

    /// Whether `bytes` bytes from `address`, which is not before its start, are all within it.
    pub fn holds(&self, address: usize, bytes: usize) -> bool {
        (address - self.address).saturating_add(bytes) <= self.bytes
    }

    /// Its bytes in the host's memory.
    pub(super) fn host_range(&self) -> Range<usize> {
        self.host..self.host + self.bytes
    }

    fn usage(&self) -> Option<&Usage> {
        match &self.space {
            Space::Pooled(pool) => Some(&pool.usage),
            Space::Graph => Some(&GRAPH_USAGE[self.device]),
            Space::Managed => Some(&MANAGED),
            _ => None,
        }
    }

    /// What it takes of its device's memory.
    fn charge(&self) -> usize {
        if is_in_window(self.address) { self.bytes.next_multiple_of(ALIGNMENT) } else { 0 }
    }

    /// Makes a released allocation count towards the limit.
    pub(super) fn claim(&self) -> Result {
        take(self.device, self.charge())?;
        self.usage().inspect(|usage| usage.add(self.bytes));
        self.is_released.store(false, Relaxed);
        Ok(())
    }

    /// Fails if it was released before, or is a reservation.
    pub(super) fn release(&self) -> Result {
        valid(self.mappings().is_none() && !self.is_released.swap(true, Relaxed))?;
        give_back(self.device, self.charge());
        self.usage().inspect(|usage| usage.remove(self.bytes));
        Ok(())
    }

    /// Marks device memory as unset. Other memory counts as set, since the host's writes are not seen.
    pub(super) fn forget_contents(&self) {
        let mark = if is_in_window(self.address) { Mark::UNSET } else { Mark::SET };
        marks().inspect(|marks| marks.mark(self.host_range(), mark));
    }

    /// Lets a free take effect.
    pub(super) fn retire(self: &Arc<Self>, freed: Freed) {
        if matches!(freed, Freed::Call(_)) {
            *self.history.lock() = History::default();
        }
        let is_held = {
            let mut slot = self.freed.lock();
            *slot = Some(freed);
            self.is_held.load(Relaxed)
        };
        marks().inspect(|marks| marks.forget(self.host_range()));
        if self.is_host_visible() {
            guards::retire(self);
        }
        if let Space::Registered(_) | Space::Variable(_) = self.space {
            TABLE.write().by_address.remove(&self.address);
            return;
        }
        // SAFETY: the bytes are ours, and are only ever reached through raw pointers.
        unsafe { arena::discard(self.host_range()) };
        if !is_held {
            self.quarantine();
        }
    }

    /// Ends a graph's hold on it. If it is allocated, it stays so until the program frees it.
    pub(super) fn let_go(self: &Arc<Self>) {
        let freed = self.freed.lock();
        self.is_held.store(false, Relaxed);
        if self.is_released() && freed.is_some() {
            drop(freed);
            self.quarantine();
        }
    }

    fn quarantine(self: &Arc<Self>) {
        let mut table = TABLE.write();
        table.quarantined_bytes += self.reserved;
        table.quarantine.push_back(self.clone());
        while table.quarantine.len() > QUARANTINED || table.quarantined_bytes > 2 * SETTINGS.memory
        {
            table.evict();
        }
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        if let Space::Pinned(_) | Space::Managed = self.space {
            // SAFETY: the mapping is this allocation's own, and nothing of ours refers to it any more.
            unsafe { libc::munmap(self.address as _, self.reserved) };
        } else if let Some(arena) = Arena::of(self.address) {
            arena.give_back(self.address..self.address + self.reserved);
        }
    }
}
