//! Virtual memory.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::core::arena::PAGE;
use crate::core::error::{unsupported, valid};
use crate::core::mappings::{self, GRANULARITY, Mapping, Physical};
use crate::core::{Error, Handle, Result, memory};
use crate::runtime::abi::{In, Location, Out};
use crate::runtime::pools::{Right, device_at};

/// `CUmemAllocationProp`.
#[repr(C)]
#[derive(Clone, Copy)]
struct Properties {
    kind: u32,
    handle_kinds: u32,
    location: Location,
    hints: [u64; 2],
}

/// The physical memory to which the program has references, with their number.
static HELD: Mutex<BTreeMap<Handle, (Arc<Physical>, usize)>> = Mutex::new(BTreeMap::new());

impl Properties {
    fn device(self) -> Result<usize> {
        valid(self.kind == 1)?;
        match self.location.device()? {
            Some(device) if self.handle_kinds == 0 => Ok(device),
            _ => unsupported("virtual memory that is the host's, or that can be exported,"),
        }
    }
}

fn hold(memory: Arc<Physical>) -> Handle {
    let handle = memory.handle;
    HELD.lock().entry(handle).or_insert((memory, 0)).1 += 1;
    handle
}

fn held(handle: Handle) -> Result<Arc<Physical>> {
    HELD.lock().get(&handle).map(|entry| entry.0.clone()).ok_or(Error::InvalidValue)
}

fn mapping_at(address: usize) -> Result<Mapping> {
    memory::find(address).and_then(|found| found.mappings()?.at(address)).ok_or(Error::InvalidValue)
}

share! {
    cuMemAddressFree(address: usize, bytes: usize) = mappings::unreserve;
    cuMemUnmap(address: usize, bytes: usize) = mappings::unmap;
}

export!(
    fn cuMemGetAllocationGranularity(
        out: Out<usize>,
        properties: In<Properties>,
        option: u32,
    ) -> Result {
        properties.get()?.device().and(valid(option <= 1))?;
        out.set(GRANULARITY)
    }

    // The hint is never followed, so each reservation has a gap after it.
    fn cuMemAddressReserve(
        out: Out<usize>,
        bytes: usize,
        alignment: usize,
        hint: usize,
        flags: u64,
    ) -> Result {
        valid(bytes > 0 && (bytes | hint).is_multiple_of(*PAGE))?;
        valid(alignment.count_ones() <= 1 && flags == 0)?;
        out.make(|| mappings::reserve(bytes, alignment))
    }

    fn cuMemCreate(
        out: Out<Handle>,
        bytes: usize,
        properties: In<Properties>,
        flags: u64,
    ) -> Result {
        valid(flags == 0)?;
        out.make(|| Physical::new(properties.get()?.device()?, bytes).map(hold))
    }

    fn cuMemRetainAllocationHandle(out: Out<Handle>, address: usize) -> Result {
        out.make(|| Ok(hold(mapping_at(address)?.memory)))
    }

    fn cuMemRelease(handle: Handle) -> Result {
        let mut all = HELD.lock();
        let (memory, count) = all.remove(&handle).ok_or(Error::InvalidValue)?;
        all.extend((count > 1).then(|| (handle, (memory, count - 1))));
        Ok(())
    }

    fn cuMemGetAllocationPropertiesFromHandle(out: Out<Properties>, handle: Handle) -> Result {
        let location = Location::numbered(held(handle)?.device as i32);
        out.set(Properties { kind: 1, handle_kinds: 0, location, hints: [0; 2] })
    }

    fn cuMemMap(address: usize, bytes: usize, offset: usize, handle: Handle, flags: u64) -> Result {
        valid(offset == 0 && flags == 0)?;
        mappings::map(address, bytes, held(handle)?)
    }

    fn cuMemSetAccess(address: usize, bytes: usize, rights: In<Right>, count: usize) -> Result {
        let check = |Right { location, flags }| {
            valid(matches!(flags, 0 | 1 | 3)).and(device_at(location)).map(|device| (device, flags))
        };
        let rights = rights.all(count)?.into_iter().map(check).collect::<Result<Vec<_>>>()?;
        valid(count > 0)?;
        rights
            .into_iter()
            .try_for_each(|(device, flags)| mappings::set_access(address, bytes, device, flags))
    }

    fn cuMemGetAccess(out: Out<u64>, location: In<Location>, address: usize) -> Result {
        out.set(mapping_at(address)?.access(device_at(location.get()?)?).into())
    }
);
