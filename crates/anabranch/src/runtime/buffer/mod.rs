//! A block of memory together with the history of the accesses to it.

mod access;
mod claims;
mod growth;
mod ordering;
mod paging;
mod temporaries;

use std::any::Any;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

pub(crate) use access::{Access, Mode, check_disjoint};
pub(crate) use claims::{HostGuard, HostUse};
pub(super) use ordering::stamp_accesses;
pub(crate) use paging::{Choice, Paging, Selection};

use super::DeviceCore;
use super::memory::{ALIGNMENT, Block, Bounds, User};
use crate::backend::{NewMemory, Unmarked};
use crate::base::error::{Call, Outcome};
use crate::base::memory::Space;
use crate::base::sync::{AtomicBool, AtomicUsize, Mutex, Rank};
use crate::order::{History, Stamps};

pub(crate) struct Buffer {
    device: Arc<DeviceCore>,
    space: Space,
    bytes: usize,
    /// The call that made it.
    origin: Call,
    source: Source,
    /// 0 while the buffer has no memory. It changes once at most, under the lock, for a buffer
    /// that operations can see.
    address: AtomicUsize,
    /// How many guards the host has for reading, or [`EXCLUSIVE`](claims::EXCLUSIVE). It rises only
    /// under the lock, but may fall without it, so that a guard can be dropped anywhere.
    claims: AtomicUsize,
    /// Whether other code has been given an address in it.
    is_exposed: std::sync::atomic::AtomicBool,
    /// Set once a binding has written the buffer through a handle that its threads may share.
    is_aliased: AtomicBool,
    /// See [`serial`](Self::serial).
    serial: OnceLock<u64>,
    /// See [`unmarked`](Self::unmarked).
    new_memory: OnceLock<Arc<NewMemory>>,
    state: Mutex<State>,
}

/// Where a buffer's memory comes from.
enum Source {
    /// It is one block of a pool.
    Block,
    /// It is one block of a pool, and holds the temporaries that foreign code uses in graphs.
    Berths,
    /// It is other code's.
    Foreign,
    /// It is the pool's pages, in addresses of the buffer's own. This many bytes are usable so far.
    Growable(AtomicUsize),
}

struct State {
    history: History,
    /// What keeps foreign memory alive.
    owner: Option<Box<dyn Any + Send>>,
    name: Option<Arc<str>>,
}

impl Buffer {
    /// A buffer with memory from the pool of `space`.
    #[inline]
    pub fn new(
        origin: Call,
        device: &Arc<DeviceCore>,
        space: Space,
        bytes: usize,
        user: User,
    ) -> Outcome<Arc<Self>> {
        if bytes == 0 {
            return Ok(Self::deferred(origin, device, space, 0));
        }
        let Block { address, stamps, .. } = device.pool(space).allocate(bytes, user)?;
        let buffer = Arc::new(Self::assemble(origin, device, space, bytes, address, stamps));
        buffer.update_ledger(None);
        Ok(buffer)
    }

    /// A buffer that takes memory from its pool when its address is first asked for.
    pub fn deferred(
        origin: Call,
        device: &Arc<DeviceCore>,
        space: Space,
        bytes: usize,
    ) -> Arc<Self> {
        Arc::new(Self::assemble(origin, device, space, bytes, 0, Stamps::default()))
    }

    /// Memory that `owner` keeps alive. It is dropped once the work on the buffer has finished.
    pub fn foreign(
        origin: Call,
        device: &Arc<DeviceCore>,
        address: usize,
        bytes: usize,
        owner: Box<dyn Any + Send>,
    ) -> Arc<Self> {
        let address = if bytes == 0 { 0 } else { address };
        let mut buffer =
            Self::assemble(origin, device, Space::Device, bytes, address, Stamps::default());
        (buffer.source, buffer.state.get_mut().owner) = (Source::Foreign, Some(owner));
        Arc::new(buffer)
    }

    #[inline]
    fn assemble(
        origin: Call,
        device: &Arc<DeviceCore>,
        space: Space,
        bytes: usize,
        address: usize,
        inherited: Stamps,
    ) -> Self {
        let state = State { history: History::new(bytes, inherited), owner: None, name: None };
        Self {
            device: device.clone(),
            space,
            bytes,
            origin,
            source: Source::Block,
            address: AtomicUsize::new(address),
            claims: AtomicUsize::new(0),
            is_exposed: false.into(),
            is_aliased: AtomicBool::new(false),
            serial: OnceLock::new(),
            new_memory: OnceLock::new(),
            state: Mutex::new(Rank::Buffer, state),
        }
    }

    #[inline]
    pub fn device(&self) -> &Arc<DeviceCore> {
        &self.device
    }

    #[inline]
    pub fn space(&self) -> Space {
        self.space
    }

    #[inline]
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Whether its memory comes with a margin on each side.
    pub(super) fn has_margins(&self) -> bool {
        matches!(self.source, Source::Block)
            && self.device.pool(self.space).bounds == Bounds::Margins
    }

    /// The buffer's address, which never changes once it has been asked for. An empty buffer's is 0.
    #[inline]
    pub fn address(&self, user: User) -> Outcome<usize> {
        match self.address_if_any() {
            0 if self.bytes > 0 => self.take_memory(user),
            address => Ok(address),
        }
    }

    /// The buffer's address, or 0 if it has no memory yet.
    #[inline]
    pub(super) fn address_if_any(&self) -> usize {
        self.address.load(Ordering::Acquire)
    }

    /// Allocating may block, so it is done outside the lock, and another thread may be quicker.
    #[cold]
    fn take_memory(&self, user: User) -> Outcome<usize> {
        let pool = self.device.pool(self.space);
        let block = pool.allocate(self.bytes, user)?;
        let mut state = self.state.lock();
        if self.address_if_any() == 0 {
            state.history = History::new(self.bytes, block.stamps);
            self.address.store(block.address, Ordering::Release);
            self.update_ledger(state.name.clone());
        } else {
            pool.free(block);
        }
        Ok(self.address_if_any())
    }

    /// The unfinished work that a read or write of `range` by the host must wait for.
    pub fn pending(&self, range: Range<usize>, write: bool) -> Stamps {
        self.pending_in(&mut self.state.lock(), range, write)
    }

    fn pending_in(&self, state: &mut State, range: Range<usize>, write: bool) -> Stamps {
        let mut stamps = Stamps::default();
        state.history.conflicts(range, write, |_, stamp| stamps.insert(stamp));
        stamps.remove_if(|stamp| self.device.timelines().is_finished(stamp));
        stamps
    }

    pub fn is_owned_by<O: Any>(&self) -> bool {
        self.state.lock().owner.as_ref().is_some_and(|owner| owner.is::<O>())
    }

    /// Takes the owner of foreign memory. After this the buffer must not be used.
    pub fn take_owner(&self) -> Option<Box<dyn Any + Send>> {
        self.state.lock().owner.take()
    }

    /// Whether it has memory. One that was made in a capture gets it only when it is needed.
    pub fn has_memory(&self) -> bool {
        self.address_if_any() != 0
    }

    /// A number that no other buffer has or will have, which is chosen when it is first asked for.
    pub(super) fn serial(&self) -> u64 {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        *self.serial.get_or_init(|| NEXT.fetch_add(1, Ordering::Relaxed))
    }

    /// The usable bytes, if the device has yet to mark some of them as unset. Pinned and foreign memory counts as
    /// set. The buffer must have its address.
    pub(super) fn unmarked(&self) -> Option<Unmarked> {
        if self.space == Space::Pinned || matches!(self.source, Source::Foreign) {
            return None;
        }
        let address = self.address_if_any();
        let memory = self.new_memory.get_or_init(|| Arc::new(NewMemory::at(address)));
        let end = address + self.usable_bytes();
        (!memory.is_marked_to(end)).then(|| Unmarked { memory: memory.clone(), end })
    }

    pub fn name(&self) -> Option<Arc<str>> {
        if self.device.is_forked() { None } else { self.state.lock().name.clone() }
    }

    pub fn set_name(&self, name: Option<Arc<str>>) {
        if name.is_some() && !self.device.is_forked() {
            let mut state = self.state.lock();
            state.name.clone_from(&name);
            self.update_ledger(name);
        }
    }

    /// What a trace calls the buffer.
    pub(super) fn description(&self) -> String {
        let Call { name, location } = self.origin;
        self.name()
            .map_or_else(|| format!("array from `{name}` at {location}"), |name| name.to_string())
    }

    /// Brings the pool's list of arrays up to date, if it keeps one.
    #[inline]
    fn update_ledger(&self, name: Option<Arc<str>>) {
        if let Some(ledger) = &self.device.pool(self.space).ledger
            && !matches!(self.source, Source::Foreign)
            && self.address_if_any() != 0
        {
            ledger.enter(self.address_if_any(), self.usable_bytes(), self.origin, name);
        }
    }
}

impl Drop for Buffer {
    #[inline]
    fn drop(&mut self) {
        let (address, state) = (self.address_if_any(), self.state.get_mut());
        if let Some(owner) = state.owner.take() {
            let counted =
                Box::new((owner, (!self.device.is_forked()).then(|| self.device.owners.add())));
            self.device.drop_after(state.history.outstanding(), counted);
        } else if address != 0
            && !matches!(self.source, Source::Foreign)
            && !self.device.is_forked()
        {
            let (pool, stamps) = (self.device.pool(self.space), state.history.outstanding());
            pool.ledger.iter().for_each(|ledger| ledger.remove(address));
            if self.is_growable() {
                return pool.vacate(address, self.bytes, self.usable_bytes(), stamps);
            }
            pool.free(Block { address, len: self.bytes.next_multiple_of(ALIGNMENT), stamps });
        }
    }
}
