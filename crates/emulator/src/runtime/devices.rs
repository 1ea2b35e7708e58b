//! Choosing, configuring, waiting for and resetting devices.

use super::abi::{In, Out};
use super::properties::PERSISTING_CACHE;
use crate::core::devices::{self, Device, HEAP_LIMIT, current, numbered};
use crate::core::error::{require, valid};
use crate::core::streams::PRIORITIES;
use crate::core::{Error, Result, SETTINGS, contexts, lock};

/// The flag for mapped memory, which is always on.
const MAP_HOST: u32 = 8;

fn with_device<T>(take: impl FnOnce(&mut Device) -> T) -> Result<T> {
    let mut state = lock()?;
    let device = state.usable_device()?;
    Ok(take(state.device(device)))
}

pub fn set_flags(device: usize, flags: u32) -> Result {
    // At most one of the three ways to wait may be chosen.
    valid(flags < 0x100 && (flags & 7).count_ones() <= 1)?;
    lock()?.device(device).flags = flags;
    Ok(())
}

export!(
    fn cudaGetDeviceCount(out: Out<i32>) -> Result {
        out.set(SETTINGS.gpus as i32).and(numbered(0).map(drop))
    }

    fn cudaGetDevice(out: Out<i32>) -> Result {
        numbered(0).and_then(|_| out.set(current() as i32))
    }

    fn cudaSetDevice(device: i32) -> Result {
        devices::select(device)
    }

    fn cudaSetValidDevices(list: In<i32>, count: i32) -> Result {
        let list = list.all(count.try_into().or(Err(Error::InvalidValue))?)?;
        list.iter().try_for_each(|&device| numbered(device).map(drop))?;
        list.first().map_or(Ok(()), |&first| devices::prefer(first))
    }

    fn cudaInitDevice(device: i32, device_flags: u32, flags: u32) -> Result {
        let device = numbered(device)?;
        valid(flags <= 1)?;
        if flags == 1 { set_flags(device, device_flags) } else { lock().map(drop) }
    }

    fn cudaSetDeviceFlags(flags: u32) -> Result {
        set_flags(current(), flags)
    }

    fn cudaGetDeviceFlags(out: Out<u32>) -> Result {
        out.set(with_device(|device| device.flags | MAP_HOST)?)
    }

    #[also(cudaThreadSynchronize)]
    fn cudaDeviceSynchronize() -> Result {
        let context = lock()?.usable_context()?;
        contexts::synchronize(context)
    }

    #[also(cudaThreadExit)]
    fn cudaDeviceReset() -> Result {
        devices::reset(current())
    }

    #[also(cudaThreadGetLimit)]
    fn cudaDeviceGetLimit(out: Out<usize>, limit: u32) -> Result {
        let value = with_device(|device| device.limits.get(limit as usize).copied())?;
        out.set(value.ok_or(Error::UnsupportedLimit)?)
    }

    #[also(cudaThreadSetLimit)]
    fn cudaDeviceSetLimit(limit: u32, value: usize) -> Result {
        let value = match limit as usize {
            HEAP_LIMIT => return lock()?.set_heap_bytes(current(), value),
            // A thread's stack, the granularity of the cache, and the part of it that is set aside.
            0 => valid(value <= 512 << 10).map(|()| value.next_multiple_of(16))?,
            5 => valid(value <= 128).map(|()| value)?,
            6 => value.min(PERSISTING_CACHE),
            _ => require(limit < 7, Error::UnsupportedLimit).map(|()| value)?,
        };
        with_device(|device| device.limits[limit as usize] = value)
    }

    #[also(cudaThreadGetCacheConfig)]
    fn cudaDeviceGetCacheConfig(out: Out<i32>) -> Result {
        out.set(with_device(|device| device.cache_config)?)
    }

    #[also(cudaThreadSetCacheConfig)]
    fn cudaDeviceSetCacheConfig(config: i32) -> Result {
        valid((0..=3).contains(&config))?;
        with_device(|device| device.cache_config = config)
    }

    // Banks have a fixed width of four bytes, so setting another has no effect.
    fn cudaDeviceGetSharedMemConfig(out: Out<i32>) -> Result {
        out.set(with_device(|_| 1)?)
    }

    fn cudaDeviceSetSharedMemConfig(config: u32) -> Result {
        with_device(|_| valid(config <= 2))?
    }

    fn cudaDeviceGetStreamPriorityRange(least: Out<i32>, greatest: Out<i32>) -> Result {
        with_device(|_| ())?;
        least.offer(PRIORITIES.0);
        greatest.offer(PRIORITIES.1);
        Ok(())
    }

    fn cudaDeviceEnablePeerAccess(peer: i32, flags: u32) -> Result {
        valid(flags == 0)?;
        devices::set_peer_access(current(), numbered(peer)?, true)
    }

    fn cudaDeviceDisablePeerAccess(peer: i32) -> Result {
        devices::set_peer_access(current(), numbered(peer)?, false)
    }

    // No line of the cache persists and no profiler is attached, so these have nothing to do.
    #[also(cudaProfilerStart, cudaProfilerStop)]
    fn cudaCtxResetPersistingL2Cache() -> Result {
        with_device(|_| ())
    }
);
