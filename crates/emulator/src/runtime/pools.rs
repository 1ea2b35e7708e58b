//! Stream-ordered memory, its pools, and the memory of graphs.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::abi::{In, Location, Out, Stream};
use crate::core::devices::numbered;
use crate::core::error::{require, unsupported, valid};
use crate::core::memory::GRAPH_USAGE;
use crate::core::pools::{self, Pool, Usage};
use crate::core::{Error, Handle, Result, lock};

/// `cudaMemPoolProps`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct PoolProperties {
    kind: u32,
    handle_kinds: u32,
    location: Location,
    security: usize,
    most_bytes: usize,
    rest: [u8; 56],
}

impl PoolProperties {
    pub fn on(device: usize) -> Self {
        let location = Location::numbered(device as i32);
        Self { kind: 1, handle_kinds: 0, location, security: 0, most_bytes: 0, rest: [0; 56] }
    }

    pub fn device(&self) -> Result<usize> {
        valid(self.kind != 0)?;
        match self.location.device().or(Err(Error::InvalidValue))? {
            Some(device) if self.kind == 1 && self.handle_kinds == 0 => Ok(device),
            _ => unsupported("a pool of host or managed memory, or one that can be exported,"),
        }
    }
}

/// `cudaMemAccessDesc`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Right {
    pub location: Location,
    pub flags: u32,
}

const READ_AND_WRITE: u32 = 3;

fn pool(handle: Handle) -> Result<Arc<Pool>> {
    lock()?.pool(handle)
}

pub fn device_at(location: Location) -> Result<usize> {
    location.device()?.ok_or(Error::InvalidValue)
}

/// The bytes in use, or the highest that they have been. Nothing more is ever reserved.
fn read_usage(usage: &Usage, is_highest: bool) -> u64 {
    (if is_highest { usage.highest.load(Relaxed) } else { usage.current() }) as u64
}

fn reset_highest(usage: &Usage, value: In<u64>) -> Result {
    valid(value.get()? == 0).map(|()| usage.highest.store(usage.current(), Relaxed))
}

export!(
    #[also(cudaMallocAsync_ptsz)]
    fn cudaMallocAsync(out: Out<usize>, bytes: usize, stream: Stream) -> Result {
        out.make(|| pools::allocate(stream.get(), None, bytes))
    }

    #[also(cudaMallocFromPoolAsync_ptsz)]
    fn cudaMallocFromPoolAsync(
        out: Out<usize>,
        bytes: usize,
        pool: Handle,
        stream: Stream,
    ) -> Result {
        out.make(|| pools::allocate(stream.get(), Some(pool), bytes))
    }

    #[also(cudaFreeAsync_ptsz)]
    fn cudaFreeAsync(address: usize, stream: Stream) -> Result {
        pools::free(stream.get(), address)
    }

    fn cudaDeviceGetDefaultMemPool(out: Out<Handle>, device: i32) -> Result {
        out.make(|| Ok(lock()?.device(numbered(device)?).default_pool))
    }

    fn cudaDeviceGetMemPool(out: Out<Handle>, device: i32) -> Result {
        out.make(|| Ok(lock()?.device(numbered(device)?).pool))
    }

    fn cudaDeviceSetMemPool(device: i32, handle: Handle) -> Result {
        let device = numbered(device)?;
        valid(pool(handle)?.device == device)?;
        lock()?.device(device).pool = handle;
        Ok(())
    }

    fn cudaMemPoolCreate(out: Out<Handle>, properties: In<PoolProperties>) -> Result {
        let properties = properties.get()?;
        let most = if properties.most_bytes == 0 { usize::MAX } else { properties.most_bytes };
        let device = properties.device()?;
        out.make(|| Ok(lock()?.create_pool(device, most)))
    }

    fn cudaMemPoolDestroy(handle: Handle) -> Result {
        lock()?.destroy_pool(handle)
    }

    fn cudaMemPoolTrimTo(handle: Handle, _kept: usize) -> Result {
        pool(handle).map(drop)
    }

    fn cudaMemPoolGetAttribute(handle: Handle, id: u32, out: Out<u64>) -> Result {
        let pool = pool(handle)?;
        match id as usize {
            id @ 1..=3 => out.member(0).set(pool.policies[id - 1].load(Relaxed) as i32),
            4 => out.set(pool.policies[3].load(Relaxed)),
            5..=8 => out.set(read_usage(&pool.usage, id.is_multiple_of(2))),
            _ => Err(Error::InvalidValue),
        }
    }

    fn cudaMemPoolSetAttribute(handle: Handle, id: u32, value: In<u64>) -> Result {
        let pool = pool(handle)?;
        let value = match id {
            1..=3 => u64::from(value.cast::<i32>().get()? != 0),
            4 => value.get()?,
            6 | 8 => return reset_highest(&pool.usage, value),
            _ => return Err(Error::InvalidValue),
        };
        pool.policies[id as usize - 1].store(value, Relaxed);
        Ok(())
    }

    fn cudaMemPoolSetAccess(handle: Handle, rights: In<Right>, count: usize) -> Result {
        let pool = pool(handle)?;
        rights.all(count)?.into_iter().try_for_each(|Right { location, flags }| {
            require(matches!(flags, 0 | READ_AND_WRITE), Error::NotSupported)?;
            pool.open_to(device_at(location)?, flags != 0)
        })
    }

    fn cudaMemPoolGetAccess(out: Out<u32>, handle: Handle, location: In<Location>) -> Result {
        let is_open = pool(handle)?.is_open_to(device_at(location.get()?)?);
        out.set(if is_open { READ_AND_WRITE } else { 0 })
    }

    fn cudaDeviceGetGraphMemAttribute(device: i32, id: u32, out: Out<u64>) -> Result {
        valid(id < 4)?;
        out.set(read_usage(&GRAPH_USAGE[numbered(device)?], id % 2 == 1))
    }

    fn cudaDeviceSetGraphMemAttribute(device: i32, id: u32, value: In<u64>) -> Result {
        valid(matches!(id, 1 | 3))?;
        reset_highest(&GRAPH_USAGE[numbered(device)?], value)
    }

    fn cudaDeviceGraphMemTrim(device: i32) -> Result {
        numbered(device).map(drop)
    }
);
