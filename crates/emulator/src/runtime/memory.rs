//! Allocating, registering, freeing and asking about memory.

use super::abi::Out;
use super::copies::{Extent, Pitched};
use crate::core::error::{require, valid};
use crate::core::memory::{self, Allocation, Space};
use crate::core::{Error, Result, SETTINGS, arena, lock};

/// The rows of pitched memory start at multiples of this.
const PITCH: usize = 512;

/// The current device, for a call that a capture may forbid.
fn device_for_unsafe_call() -> Result<usize> {
    let mut state = lock()?;
    state.check_unsafe_call()?;
    state.usable_device()
}

fn allocate(space: Space, bytes: usize) -> Result<usize> {
    let device = device_for_unsafe_call()?;
    if bytes == 0 { Ok(0) } else { Ok(memory::allocate(space, device, bytes)?.address) }
}

/// Gives the address and the pitch.
fn allocate_rows(width: usize, rows: usize) -> Result<(usize, usize)> {
    let pitch = width.checked_next_multiple_of(PITCH).ok_or(Error::MemoryAllocation)?;
    Ok((allocate(Space::Device, pitch.saturating_mul(rows))?, pitch))
}

fn free(address: usize, is_kind: impl Fn(&Allocation) -> bool) -> Result {
    if address == 0 {
        return lock()?.usable_device().map(drop);
    }
    let found = memory::find_live(address).filter(|one| one.address == address && is_kind(one));
    memory::free(&found.ok_or(Error::InvalidValue)?)
}

/// The flags of the pinned or registered memory that holds an address.
fn pinned_flags(address: usize) -> Result<u32> {
    let found = memory::find_live(address).ok_or(Error::InvalidValue)?;
    match found.space {
        Space::Pinned(flags) | Space::Registered(flags) => Ok(flags),
        _ => Err(Error::InvalidValue),
    }
}

/// The members that `cudaPointerAttributes` has in both versions.
#[repr(C)]
#[derive(Clone, Copy)]
struct PointerAttributes {
    kind: i32,
    device: i32,
    on_device: usize,
    on_host: usize,
}

export!(
    fn cudaMalloc(out: Out<usize>, bytes: usize) -> Result {
        out.make(|| allocate(Space::Device, bytes))
    }

    fn cudaMallocPitch(out: Out<usize>, pitch: Out<usize>, width: usize, height: usize) -> Result {
        valid(!out.is_null() && !pitch.is_null())?;
        let new = allocate_rows(width, height)?;
        out.set(new.0).and(pitch.set(new.1))
    }

    fn cudaMalloc3D(out: Out<Pitched>, extent: Extent) -> Result {
        let Extent([width, height, depth]) = extent;
        let new = || allocate_rows(width, height.saturating_mul(depth));
        out.make(|| new().map(|(address, pitch)| Pitched { address, pitch, width, height }))
    }

    fn cudaMallocManaged(out: Out<usize>, bytes: usize, flags: u32) -> Result {
        valid(matches!(flags, 1 | 2))?;
        out.make(|| allocate(Space::Managed, bytes))
    }

    fn cudaMallocHost(out: Out<usize>, bytes: usize) -> Result {
        out.make(|| allocate(Space::Pinned(0), bytes))
    }

    fn cudaHostAlloc(out: Out<usize>, bytes: usize, flags: u32) -> Result {
        valid(flags < 8)?;
        out.make(|| allocate(Space::Pinned(flags), bytes))
    }

    fn cudaFree(address: usize) -> Result {
        free(address, |one| match one.space {
            Space::Managed => !one.is_held(),
            _ => memory::is_in_window(address),
        })
    }

    fn cudaFreeHost(address: usize) -> Result {
        free(address, |one| matches!(one.space, Space::Pinned(_)))
    }

    fn cudaHostRegister(address: usize, bytes: usize, flags: u32) -> Result {
        let end = address.checked_add(bytes).ok_or(Error::InvalidValue)?;
        valid(flags < 16 && bytes > 0 && !memory::is_in_window(address))?;
        valid(arena::is_mapped(address) && arena::is_mapped(end - 1))?;
        memory::adopt(Space::Registered(flags), device_for_unsafe_call()?, address..end).map(drop)
    }

    fn cudaHostUnregister(address: usize) -> Result {
        valid(address != 0)?;
        require(pinned_flags(address).is_ok(), Error::HostMemoryNotRegistered)?;
        free(address, |one| matches!(one.space, Space::Registered(_)))
    }

    fn cudaHostGetDevicePointer(out: Out<usize>, address: usize, flags: u32) -> Result {
        valid(flags == 0 && memory::find_live(address).is_some_and(|one| one.is_host_visible()))?;
        out.set(address)
    }

    fn cudaHostGetFlags(out: Out<u32>, address: usize) -> Result {
        // With unified addresses all pinned memory is mapped.
        out.set(pinned_flags(address)? | 2)
    }

    fn cudaMemGetInfo(free: Out<usize>, total: Out<usize>) -> Result {
        let device = lock()?.usable_device()?;
        free.offer(memory::available(device));
        total.offer(SETTINGS.memory);
        Ok(())
    }

    fn cudaPointerGetAttributes(out: Out<PointerAttributes>, address: usize) -> Result {
        let current = lock()?.usable_device()?;
        let Some(found) = memory::find_live(address) else {
            return out.set(PointerAttributes {
                kind: 0,
                device: -2,
                on_device: 0,
                on_host: address,
            });
        };
        let (kind, on_host) = match found.space {
            Space::Pinned(_) | Space::Registered(_) => (1, address),
            Space::Managed => (3, address),
            _ => (2, 0),
        };
        let on_device = if found.is_reachable_from(current) { address } else { 0 };
        out.set(PointerAttributes { kind, device: found.device as i32, on_device, on_host })
    }
);
