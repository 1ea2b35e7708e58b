//! Primary contexts and the program's own, and each thread's stack of them.

use std::cell::RefCell;
use std::mem::ManuallyDrop;

use crate::core::contexts::{self, Context, Kind, current, primary};
use crate::core::devices::{self, numbered};
use crate::core::error::{require, unsupported, valid};
use crate::core::{Error, Handle, Result, lock};
use crate::runtime::abi::{In, Out};
use crate::runtime::devices as runtime;

thread_local! {
    /// The contexts below the current one. It has no destructor, so that other destructors can use it.
    static BELOW: RefCell<ManuallyDrop<Vec<Handle>>> = const { RefCell::new(ManuallyDrop::new(Vec::new())) };
}

/// `CUctxCreateParams`.
#[repr(C)]
#[derive(Clone, Copy)]
struct Creation {
    affinities: usize,
    count: i32,
    graphics: usize,
}

/// A context that is ready for use. Null means the calling thread's.
pub fn given(handle: Handle) -> Result<Handle> {
    let mut state = lock()?;
    if handle == 0 {
        return state.usable_context();
    }
    require(state.context(handle)?.is_active, Error::ContextIsDestroyed).map(|()| handle)
}

/// Reads or changes such a context.
pub fn with<T>(handle: Handle, take: impl FnOnce(&mut Context) -> T) -> Result<T> {
    let handle = given(handle)?;
    Ok(take(lock()?.context(handle)?))
}

pub fn device_of(handle: Handle) -> Result<usize> {
    with(handle, |context| context.device)
}

fn push(handle: Handle) -> Result {
    let below = current();
    lock()?.bind(handle)?;
    BELOW.with_borrow_mut(|stack| stack.extend((below != 0).then_some(below)));
    Ok(())
}

/// Gives the context that was current.
pub fn pop() -> Result<Handle> {
    let (top, mut state) = (current(), lock()?);
    require(top != 0, Error::InvalidContext)?;
    BELOW.with_borrow_mut(|stack| {
        stack.pop().map_or_else(contexts::unbind, |below| state.bind_again(below));
        stack.shrink_to_fit();
    });
    Ok(top)
}

fn check_flags(flags: u32) -> Result {
    // At most one of the three ways to wait may be chosen.
    valid(flags < 0x100 && (flags & 7).count_ones() <= 1)
}

fn create(out: Out<Handle>, affinities: i32, flags: u32, device: i32) -> Result {
    let device = numbered(device)?;
    check_flags(flags).and(valid(affinities >= 0))?;
    require(affinities == 0, Error::UnsupportedExecAffinity)?;
    out.make(|| {
        let new = lock()?.create_context(device, Kind::Own);
        with(new, |context| context.flags = flags)?;
        push(new).map(|()| new)
    })
}

/// A primary context has the flags that the runtime gives its device.
fn flags() -> Result<u32> {
    match with(0, |context| (context.kind, context.flags))? {
        (Kind::Own, flags) => Ok(flags),
        _ => Ok(lock()?.device(devices::current()).flags),
    }
}

fn set_peer_access(peer: Handle, is_enabled: bool) -> Result {
    require(peer != 0, Error::InvalidContext)?;
    let (device, peer) = (device_of(0)?, device_of(peer)?);
    require(device != peer, Error::PeerAccessUnsupported)?;
    devices::set_peer_access(device, peer, is_enabled)
}

share! {
    cuCtxPushCurrent_v2 | cuCtxPushCurrent(handle: Handle) = push;
    cuCtxGetLimit(out: Out<usize>, limit: u32) = runtime::cudaDeviceGetLimit;
    cuCtxGetCacheConfig(out: Out<i32>) = runtime::cudaDeviceGetCacheConfig;
    cuCtxSetCacheConfig(config: i32) = runtime::cudaDeviceSetCacheConfig;
    cuCtxGetSharedMemConfig(out: Out<i32>) = runtime::cudaDeviceGetSharedMemConfig;
    cuCtxSetSharedMemConfig(config: u32) = runtime::cudaDeviceSetSharedMemConfig;
    cuCtxGetStreamPriorityRange(least: Out<i32>, greatest: Out<i32>) = runtime::cudaDeviceGetStreamPriorityRange;
    cuCtxResetPersistingL2Cache | cuProfilerStart | cuProfilerStop() = runtime::cudaCtxResetPersistingL2Cache;
}

export!(
    fn cuDevicePrimaryCtxRetain(out: Out<Handle>, device: i32) -> Result {
        out.make(|| contexts::retain(numbered(device)?))
    }

    #[also(cuDevicePrimaryCtxRelease)]
    fn cuDevicePrimaryCtxRelease_v2(device: i32) -> Result {
        contexts::release(numbered(device)?)
    }

    #[also(cuDevicePrimaryCtxReset)]
    fn cuDevicePrimaryCtxReset_v2(device: i32) -> Result {
        devices::reset(numbered(device)?)
    }

    #[also(cuDevicePrimaryCtxSetFlags)]
    fn cuDevicePrimaryCtxSetFlags_v2(device: i32, flags: u32) -> Result {
        runtime::set_flags(numbered(device)?, flags)
    }

    fn cuDevicePrimaryCtxGetState(device: i32, flags: Out<u32>, is_active: Out<i32>) -> Result {
        let (device, mut state) = (numbered(device)?, lock()?);
        let found = (state.device(device).flags, state.context(primary(device))?.is_active);
        drop(state);
        flags.set(found.0).and(is_active.set(found.1.into()))
    }

    #[also(cuCtxCreate)]
    fn cuCtxCreate_v2(out: Out<Handle>, flags: u32, device: i32) -> Result {
        create(out, 0, flags, device)
    }

    fn cuCtxCreate_v3(
        out: Out<Handle>,
        _affinities: usize,
        count: i32,
        flags: u32,
        device: i32,
    ) -> Result {
        create(out, count, flags, device)
    }

    fn cuCtxCreate_v4(out: Out<Handle>, creation: In<Creation>, flags: u32, device: i32) -> Result {
        match creation.get() {
            Ok(Creation { graphics: 1.., .. }) => {
                unsupported("a context that is shared with graphics")
            }
            Ok(Creation { affinities: 1.., count, .. }) => create(out, count, flags, device),
            _ => create(out, 0, flags, device),
        }
    }

    #[also(cuCtxDestroy)]
    fn cuCtxDestroy_v2(handle: Handle) -> Result {
        valid(handle != 0)?;
        require(with(handle, |context| context.kind == Kind::Own)?, Error::InvalidContext)?;
        contexts::destroy(handle)?;
        if current() == handle { pop().map(drop) } else { Ok(()) }
    }

    #[also(cuCtxPopCurrent)]
    fn cuCtxPopCurrent_v2(out: Out<Handle>) -> Result {
        pop().map(|top| out.offer(top))
    }

    fn cuCtxSetCurrent(handle: Handle) -> Result {
        match (handle, current()) {
            (0, 0) => Ok(()),
            (0, _) => pop().map(drop),
            _ => lock()?.bind(handle),
        }
    }

    fn cuCtxGetCurrent(out: Out<Handle>) -> Result {
        require(!crate::core::is_forked(), Error::InitializationError)?;
        out.set(current())
    }

    fn cuCtxGetDevice(out: Out<i32>) -> Result {
        out.set(device_of(0)? as i32)
    }

    fn cuCtxGetDevice_v2(out: Out<i32>, handle: Handle) -> Result {
        out.set(device_of(handle)? as i32)
    }

    fn cuCtxGetId(handle: Handle, out: Out<Handle>) -> Result {
        out.set(with(handle, |context| context.id)?)
    }

    fn cuCtxGetApiVersion(handle: Handle, out: Out<u32>) -> Result {
        given(handle).and_then(|_| out.set(3020))
    }

    fn cuCtxGetFlags(out: Out<u32>) -> Result {
        out.set(flags()?)
    }

    fn cuCtxSetFlags(flags: u32) -> Result {
        check_flags(flags)?;
        match with(0, |context| context.kind)? {
            Kind::Own => with(0, |context| context.flags = flags),
            _ => runtime::set_flags(devices::current(), flags),
        }
    }

    fn cuCtxSetLimit(limit: u32, value: usize) -> Result {
        given(0).and_then(|_| runtime::cudaDeviceSetLimit(limit, value))
    }

    fn cuCtxSynchronize() -> Result {
        contexts::synchronize(given(0)?)
    }

    fn cuCtxSynchronize_v2(handle: Handle) -> Result {
        contexts::synchronize(given(handle)?)
    }

    fn cuCtxRecordEvent(handle: Handle, event: Handle) -> Result {
        given(handle).and_then(|handle| lock()?.record_context(handle, event))
    }

    fn cuCtxWaitEvent(handle: Handle, event: Handle) -> Result {
        given(handle).and_then(|handle| lock()?.hold_context(handle, event))
    }

    fn cuCtxEnablePeerAccess(peer: Handle, flags: u32) -> Result {
        valid(flags == 0).and_then(|()| set_peer_access(peer, true))
    }

    fn cuCtxDisablePeerAccess(peer: Handle) -> Result {
        set_peer_access(peer, false)
    }
);
