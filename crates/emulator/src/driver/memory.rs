//! Allocating, freeing and asking about memory, and its pools.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::contexts::given;
use crate::core::devices;
use crate::core::error::{unsupported, valid};
use crate::core::memory::{self, Allocation, Space};
use crate::core::{Error, Handle, Result, lock};
use crate::runtime::abi::{In, Location, Out, Stream};
use crate::runtime::pools::{self, PoolProperties, Right};
use crate::runtime::{managed, memory as runtime};

/// The memory that holds an address, unless that has been freed or is reserved and not mapped.
fn find(address: usize) -> Option<Arc<Allocation>> {
    memory::find_live(address)
        .filter(|one| one.mappings().is_none_or(|all| all.at(address).is_some()))
}

/// The bytes of a `CUpointer_attribute`'s value.
fn attribute_bytes(id: u32) -> Result<usize> {
    match id {
        1 | 3 | 4 | 7 | 11 | 12 | 14 | 17..=20 => Ok(8),
        2 | 6 | 8..=10 | 13 | 15 | 16 | 21 => Ok(4),
        _ => Err(Error::InvalidValue),
    }
}

/// That value, unless the memory has none.
fn attribute(id: u32, address: usize, found: &Allocation) -> Result<Option<usize>> {
    let mapping = found.mappings().and_then(|all| all.at(address));
    let whole = found.address..found.address + found.bytes;
    let (block, mapped) = mapping.map_or((found.id, whole), |one| (one.memory.handle, one.range));
    let part = found.part_for(devices::current(), address);
    Ok(match (id, &found.space) {
        (1, Space::Pooled(_) | Space::Graph | Space::Reserved(_)) => Some(0),
        (1, _) => Some(found.context),
        (2, Space::Pinned(_) | Space::Registered(_)) => Some(1),
        (2, _) => Some(2),
        (3, _) => part.map(|_| address),
        (4, _) => found.is_host_visible().then_some(address),
        (6, _) => Some(found.syncs_copies.load(Relaxed).into()),
        (7 | 20, _) => Some(block),
        (8, space) => Some(matches!(space, Space::Managed).into()),
        (9, _) => Some(found.device_at(address)),
        (11, _) => Some(found.address),
        (12, _) => Some(found.bytes),
        (13, _) => Some(1),
        (16, _) => Some(part.map_or(0, |(_, is_written)| if is_written { 3 } else { 1 })),
        (17, Space::Pooled(pool)) => Some(lock()?.handle_of(pool)),
        (18, _) => Some(mapped.len()),
        (19, _) => Some(mapped.start),
        // It cannot be shared with other processes or devices, and is in no pool.
        _ => Some(0),
    })
}

fn give_attribute(out: Out<usize>, id: u32, value: usize) -> Result {
    if attribute_bytes(id)? == 8 { out.set(value) } else { out.member(0).set(value as u32) }
}

/// The device whose pools a location and a `CUmemAllocationType` mean.
fn device_with_pools(location: In<Location>, kind: u32) -> Result<i32> {
    valid(matches!(kind, 1 | 2))?;
    match location.get()?.device()? {
        Some(device) if kind == 1 => Ok(device as i32),
        _ => unsupported("a pool of host or managed memory"),
    }
}

share! {
    cuMemGetInfo_v2(free: Out<usize>, total: Out<usize>) = runtime::cudaMemGetInfo;
    cuMemAllocHost_v2(out: Out<usize>, bytes: usize) = runtime::cudaMallocHost;
    cuMemHostAlloc(out: Out<usize>, bytes: usize, flags: u32) = runtime::cudaHostAlloc;
    cuMemFree_v2(address: usize) = runtime::cudaFree;
    cuMemFreeHost(address: usize) = runtime::cudaFreeHost;
    cuMemHostRegister_v2 | cuMemHostRegister(address: usize, bytes: usize, flags: u32) = runtime::cudaHostRegister;
    cuMemHostUnregister(address: usize) = runtime::cudaHostUnregister;
    cuMemHostGetDevicePointer_v2(out: Out<usize>, address: usize, flags: u32) = runtime::cudaHostGetDevicePointer;
    cuMemHostGetFlags(out: Out<u32>, address: usize) = runtime::cudaHostGetFlags;

    cuMemPrefetchAsync | cuMemPrefetchAsync_ptsz(address: usize, bytes: usize, to: i32, stream: Stream)
        = managed::cudaMemPrefetchAsync_abi12;
    cuMemPrefetchAsync_v2 | cuMemPrefetchAsync_v2_ptsz
        (address: usize, bytes: usize, to: Location, flags: u32, stream: Stream) = managed::cudaMemPrefetchAsync;
    cuMemAdvise(address: usize, bytes: usize, advice: u32, device: i32) = managed::cudaMemAdvise_abi12;
    cuMemAdvise_v2(address: usize, bytes: usize, advice: u32, location: Location) = managed::cudaMemAdvise;
    cuMemRangeGetAttribute(out: Out<i32>, room: usize, id: u32, address: usize, bytes: usize)
        = managed::cudaMemRangeGetAttribute;
    cuMemRangeGetAttributes
        (outs: In<Out<i32>>, rooms: In<usize>, ids: In<u32>, count: usize, address: usize, bytes: usize)
        = managed::cudaMemRangeGetAttributes;
    cuStreamAttachMemAsync | cuStreamAttachMemAsync_ptsz(stream: Stream, address: usize, bytes: usize, flags: u32)
        = managed::cudaStreamAttachMemAsync;

    cuMemAllocAsync | cuMemAllocAsync_ptsz(out: Out<usize>, bytes: usize, stream: Stream) = pools::cudaMallocAsync;
    cuMemAllocFromPoolAsync | cuMemAllocFromPoolAsync_ptsz
        (out: Out<usize>, bytes: usize, pool: Handle, stream: Stream) = pools::cudaMallocFromPoolAsync;
    cuMemFreeAsync | cuMemFreeAsync_ptsz(address: usize, stream: Stream) = pools::cudaFreeAsync;
    cuDeviceGetDefaultMemPool(out: Out<Handle>, device: i32) = pools::cudaDeviceGetDefaultMemPool;
    cuDeviceGetMemPool(out: Out<Handle>, device: i32) = pools::cudaDeviceGetMemPool;
    cuDeviceSetMemPool(device: i32, pool: Handle) = pools::cudaDeviceSetMemPool;
    cuMemPoolCreate(out: Out<Handle>, properties: In<PoolProperties>) = pools::cudaMemPoolCreate;
    cuMemPoolDestroy(pool: Handle) = pools::cudaMemPoolDestroy;
    cuMemPoolTrimTo(pool: Handle, kept: usize) = pools::cudaMemPoolTrimTo;
    cuMemPoolGetAttribute(pool: Handle, id: u32, out: Out<u64>) = pools::cudaMemPoolGetAttribute;
    cuMemPoolSetAttribute(pool: Handle, id: u32, value: In<u64>) = pools::cudaMemPoolSetAttribute;
    cuMemPoolSetAccess(pool: Handle, rights: In<Right>, count: usize) = pools::cudaMemPoolSetAccess;
    cuMemPoolGetAccess(out: Out<u32>, pool: Handle, location: In<Location>) = pools::cudaMemPoolGetAccess;
    cuDeviceGetGraphMemAttribute(device: i32, id: u32, out: Out<u64>) = pools::cudaDeviceGetGraphMemAttribute;
    cuDeviceSetGraphMemAttribute(device: i32, id: u32, value: In<u64>) = pools::cudaDeviceSetGraphMemAttribute;
    cuDeviceGraphMemTrim(device: i32) = pools::cudaDeviceGraphMemTrim;
}

export!(
    fn cuMemAlloc_v2(out: Out<usize>, bytes: usize) -> Result {
        given(0).and(valid(bytes > 0)).and_then(|()| runtime::cudaMalloc(out, bytes))
    }

    fn cuMemAllocManaged(out: Out<usize>, bytes: usize, flags: u32) -> Result {
        given(0).and(valid(bytes > 0)).and_then(|()| runtime::cudaMallocManaged(out, bytes, flags))
    }

    fn cuMemAllocPitch_v2(
        out: Out<usize>,
        pitch: Out<usize>,
        width: usize,
        height: usize,
        element_bytes: u32,
    ) -> Result {
        valid(width > 0 && height > 0 && matches!(element_bytes, 4 | 8 | 16))?;
        runtime::cudaMallocPitch(out, pitch, width, height)
    }

    fn cuMemGetAddressRange_v2(start: Out<usize>, bytes: Out<usize>, address: usize) -> Result {
        given(0)?;
        let found = find(address).ok_or(Error::NotFound)?;
        start.offer(attribute(19, address, &found)?.unwrap_or(0));
        bytes.offer(attribute(18, address, &found)?.unwrap_or(0));
        Ok(())
    }

    fn cuPointerGetAttribute(out: Out<usize>, id: u32, address: usize) -> Result {
        let found = find(address).ok_or(Error::InvalidValue)?;
        give_attribute(out, id, attribute(id, address, &found)?.ok_or(Error::InvalidValue)?)
    }

    fn cuPointerGetAttributes(
        count: u32,
        ids: In<u32>,
        outs: In<Out<usize>>,
        address: usize,
    ) -> Result {
        let found = find(address);
        for (n, id) in ids.all(count as usize)?.into_iter().enumerate() {
            let value = match (&found, id) {
                (Some(found), _) => attribute(id, address, found)?.unwrap_or(0),
                (None, 4) => address,
                // This is the number of no device.
                (None, 9) => -2_isize as usize,
                (None, _) => 0,
            };
            give_attribute(outs.at(n)?, id, value)?;
        }
        Ok(())
    }

    fn cuPointerSetAttribute(value: In<u32>, id: u32, address: usize) -> Result {
        const SYNC_MEMOPS: u32 = 6;
        let found = find(address).filter(|_| id == SYNC_MEMOPS).ok_or(Error::InvalidValue)?;
        found.syncs_copies.store(value.get()? != 0, Relaxed);
        Ok(())
    }

    fn cuMemGetDefaultMemPool(out: Out<Handle>, location: In<Location>, kind: u32) -> Result {
        pools::cudaDeviceGetDefaultMemPool(out, device_with_pools(location, kind)?)
    }

    fn cuMemGetMemPool(out: Out<Handle>, location: In<Location>, kind: u32) -> Result {
        pools::cudaDeviceGetMemPool(out, device_with_pools(location, kind)?)
    }

    fn cuMemSetMemPool(location: In<Location>, kind: u32, pool: Handle) -> Result {
        pools::cudaDeviceSetMemPool(device_with_pools(location, kind)?, pool)
    }
);
