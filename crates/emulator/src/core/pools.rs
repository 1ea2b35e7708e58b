//! Stream-ordered memory, and its pools.
//!
//! A pool keeps nothing in reserve and never reuses an address early. So it adds no order between streams
//! that could hide a mistake.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64, AtomicUsize};

use super::error::{require, valid};
use super::graph::{Action, Reservation};
use super::memory::{self, Space};
use super::streams::{self, Wait};
use super::work::Work;
use super::{Error, Handle, Result, State, lock, new_handle};

/// A number of bytes, and the highest that it has been.
#[derive(Default)]
pub struct Usage {
    current: AtomicUsize,
    /// The program may reset it.
    pub highest: AtomicUsize,
}

impl Usage {
    pub(super) const fn new() -> Self {
        Self { current: AtomicUsize::new(0), highest: AtomicUsize::new(0) }
    }

    /// The bytes in use.
    pub fn current(&self) -> usize {
        self.current.load(Relaxed)
    }

    pub(super) fn add(&self, bytes: usize) {
        self.highest.fetch_max(self.current.fetch_add(bytes, Relaxed) + bytes, Relaxed);
    }

    pub(super) fn remove(&self, bytes: usize) {
        self.current.fetch_sub(bytes, Relaxed);
    }
}

/// A pool of one device's memory.
pub struct Pool {
    /// That device.
    pub device: usize,
    /// Its allocations that have not been freed.
    pub usage: Usage,
    /// The three policies of reuse and the release threshold, as the program has set them.
    pub policies: [AtomicU64; 4],
    most_bytes: usize,
    /// A bit for each device whose kernels may use it.
    open_to: AtomicU32,
}

impl Pool {
    /// Whether a device's kernels may use the pool's memory.
    pub fn is_open_to(&self, device: usize) -> bool {
        self.open_to.load(Relaxed) >> device & 1 == 1
    }

    /// Gives or takes that right. The pool's own device cannot lose it.
    pub fn open_to(&self, device: usize, is_open: bool) -> Result {
        require(is_open || device != self.device, Error::InvalidDevice)?;
        match is_open {
            true => self.open_to.fetch_or(1 << device, Relaxed),
            false => self.open_to.fetch_and(!(1 << device), Relaxed),
        };
        Ok(())
    }
}

impl State {
    /// Makes a pool that can give out at most `most_bytes` at a time.
    pub fn create_pool(&mut self, device: usize, most_bytes: usize) -> Handle {
        let (policies, open_to) = ([1, 1, 1, 0].map(AtomicU64::new), AtomicU32::new(1 << device));
        let pool = Pool { device, usage: Usage::new(), policies, most_bytes, open_to };
        let handle = new_handle();
        self.pools.insert(handle, Arc::new(pool));
        handle
    }

    /// The pool with this handle.
    pub fn pool(&self, handle: Handle) -> Result<Arc<Pool>> {
        self.pools.get(&handle).cloned().ok_or(Error::InvalidValue)
    }

    /// The handle of a pool, or 0 if that has been destroyed.
    pub fn handle_of(&self, pool: &Arc<Pool>) -> Handle {
        self.pools.iter().find(|entry| Arc::ptr_eq(entry.1, pool)).map_or(0, |entry| *entry.0)
    }

    /// Its allocations stay valid. A device's default pool cannot be destroyed.
    pub fn destroy_pool(&mut self, handle: Handle) -> Result {
        let owner = self.pool(handle)?.device;
        let device = &mut self.devices[owner];
        valid(device.default_pool != handle)?;
        if device.pool == handle {
            device.pool = device.default_pool;
        }
        self.pools.remove(&handle);
        Ok(())
    }
}

/// Allocates in the order of a stream, from the current pool of its device unless one is given.
pub fn allocate(stream: Handle, pool: Option<Handle>, bytes: usize) -> Result<usize> {
    let mut state = lock()?;
    let stream = state.resolve(stream)?;
    let pool = state.pool(pool.unwrap_or(state.devices[state.streams[&stream].device].pool))?;
    if bytes == 0 {
        return Ok(0);
    }
    if state.is_capturing(stream)? {
        let reservation = Reservation::new(pool.device, bytes)?;
        let address = reservation.allocation.address;
        return state.capture(stream, Action::Allocate(reservation)).map(|()| address);
    }
    let room = pool.most_bytes.saturating_sub(pool.usage.current());
    require(bytes <= room, Error::MemoryAllocation)?;
    let new = memory::allocate(Space::Pooled(pool.clone()), pool.device, bytes)?;
    streams::submit_locked(state, stream, Work::Allocate(new.clone()), Wait::No)?;
    Ok(new.address)
}

/// Frees device memory in the order of a stream.
pub fn free(stream: Handle, address: usize) -> Result {
    let mut state = lock()?;
    let stream = state.resolve(stream)?;
    if address == 0 {
        return Ok(());
    }
    if state.is_capturing(stream)? {
        return state.capture(stream, Action::free(address)?);
    }
    let found = memory::find(address).filter(|found| found.address == address);
    let found = found.filter(|_| memory::is_in_window(address)).ok_or(Error::InvalidValue)?;
    found.release()?;
    streams::submit_locked(state, stream, Work::Free(found), Wait::No)
}
