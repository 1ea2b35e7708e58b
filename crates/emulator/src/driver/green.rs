//! Green contexts, and the multiprocessors that they are given. A `CUgreenCtx` is the handle of its context.

use super::contexts::{pop, with};
use crate::core::contexts::{self, Kind};
use crate::core::devices::{PROCESSORS, numbered};
use crate::core::error::{require, valid};
use crate::core::{Error, Handle, Result, lock};
use crate::runtime::abi::{In, Out, Stream};

/// The one type of resource.
const PROCESSOR: u32 = 1;
/// The fewest multiprocessors in a part of a device of this compute capability, and what their number is a multiple of.
const SMALLEST_PART: (u32, u32) = (4, 2);
/// A `CUdevResourceDesc` is never destroyed, so it is this number with its contents in the low bits.
const DESCRIPTION: usize = 0x5000_0000;

/// `CUdevResource`. The members between its type and its count are the driver's own.
#[repr(C)]
#[derive(Clone, Copy)]
struct Resource {
    kind: u32,
    device: u32,
    /// Whether a split has made it, so that it cannot be split again.
    is_part: u32,
    unused: [u32; 21],
    count: u32,
    smallest_part: [u32; 2],
    rest: [u32; 9],
}

fn give_resource(out: Out<Resource>, kind: u32, device: usize, count: usize) -> Result {
    require(kind == PROCESSOR, Error::InvalidResourceType)?;
    let (device, count, smallest_part) = (device as u32, count as u32, SMALLEST_PART.into());
    out.set(Resource {
        kind,
        device,
        is_part: 0,
        unused: [0; _],
        count,
        smallest_part,
        rest: [0; _],
    })
}

/// The number of multiprocessors that a context may use.
pub fn processors(context: Handle) -> Result<usize> {
    with(context, |context| if let Kind::Green(count) = context.kind { count } else { PROCESSORS })
}

fn green(handle: Handle) -> Result<Handle> {
    valid(handle != 0)?;
    let is_green = with(handle, |context| matches!(context.kind, Kind::Green(_)))?;
    require(is_green, Error::InvalidContext).map(|()| handle)
}

/// The primary or own context of a stream, and its green context or 0.
fn contexts_of(stream: Stream) -> Result<(Handle, Handle)> {
    let mut state = lock()?;
    let context = state.stream(stream.get())?.context;
    let owner = state.owner(context);
    Ok((owner, if owner == context { 0 } else { context }))
}

export!(
    fn cuDeviceGetDevResource(device: i32, out: Out<Resource>, kind: u32) -> Result {
        give_resource(out, kind, numbered(device)?, PROCESSORS)
    }

    fn cuCtxGetDevResource(context: Handle, out: Out<Resource>, kind: u32) -> Result {
        give_resource(out, kind, with(context, |context| context.device)?, processors(context)?)
    }

    fn cuGreenCtxGetDevResource(context: Handle, out: Out<Resource>, kind: u32) -> Result {
        cuCtxGetDevResource(green(context)?, out, kind)
    }

    fn cuDevSmResourceSplitByCount(
        parts: Out<Resource>,
        count: Out<u32>,
        whole: In<Resource>,
        rest: Out<Resource>,
        flags: u32,
        least: u32,
    ) -> Result {
        const IGNORE_COSCHEDULING: u32 = 1;
        let whole = whole.get()?;
        require(whole.kind == PROCESSOR, Error::InvalidResourceType)?;
        valid(flags <= 2)?;
        require(whole.is_part == 0 && least <= whole.count, Error::InvalidResourceConfiguration)?;
        let (smallest, step) = if flags == IGNORE_COSCHEDULING { (2, 2) } else { SMALLEST_PART };
        let size = least.max(smallest).next_multiple_of(step);
        if parts.is_null() {
            return count.set(whole.count / size);
        }
        let made = count.input().get()?.min(whole.count / size);
        parts.set_all(&vec![Resource { count: size, is_part: 1, ..whole }; made as usize])?;
        let left = whole.count - made * size;
        rest.offer(Resource { kind: (left > 0).into(), count: left, is_part: 1, ..whole });
        count.set(made)
    }

    fn cuDevResourceGenerateDesc(out: Out<usize>, resources: In<Resource>, count: u32) -> Result {
        let all = resources.all(count as usize)?;
        let device = numbered(all.first().ok_or(Error::InvalidValue)?.device as i32)?;
        require(all.iter().all(|one| one.kind == PROCESSOR), Error::InvalidResourceType)?;
        let total: usize = all.iter().map(|one| one.count as usize).sum();
        let fits = all.iter().all(|one| one.device as usize == device)
            && (1..=PROCESSORS).contains(&total);
        require(fits, Error::InvalidResourceConfiguration)?;
        out.set(DESCRIPTION | device << 16 | total << 4)
    }

    fn cuGreenCtxCreate(out: Out<Handle>, description: usize, device: i32, flags: u32) -> Result {
        const DEFAULT_STREAM: u32 = 1;
        let (device, count) = (numbered(device)?, description >> 4 & 0xfff);
        valid(flags == DEFAULT_STREAM && description == DESCRIPTION | device << 16 | count << 4)?;
        out.make(|| {
            contexts::retain(device)?;
            Ok(lock()?.create_context(device, Kind::Green(count)))
        })
    }

    fn cuGreenCtxDestroy(handle: Handle) -> Result {
        let device = with(green(handle)?, |context| context.device)?;
        contexts::destroy(handle)?;
        if contexts::current() == handle {
            pop()?;
        }
        contexts::release(device)
    }

    fn cuCtxFromGreenCtx(out: Out<Handle>, handle: Handle) -> Result {
        out.set(green(handle)?)
    }

    fn cuGreenCtxGetId(handle: Handle, out: Out<Handle>) -> Result {
        let handle = green(if handle == 0 { contexts::current() } else { handle })?;
        out.set(with(handle, |context| context.id)?)
    }

    fn cuGreenCtxRecordEvent(handle: Handle, event: Handle) -> Result {
        green(handle).and_then(|handle| lock()?.record_context(handle, event))
    }

    fn cuGreenCtxWaitEvent(handle: Handle, event: Handle) -> Result {
        green(handle).and_then(|handle| lock()?.hold_context(handle, event))
    }

    fn cuGreenCtxStreamCreate(
        out: Out<Handle>,
        handle: Handle,
        flags: u32,
        priority: i32,
    ) -> Result {
        const NON_BLOCKING: u32 = 1;
        green(handle).and(valid(flags == NON_BLOCKING))?;
        out.make(|| lock()?.create_stream_in(handle, false, priority))
    }

    fn cuStreamGetGreenCtx(stream: Stream, out: Out<Handle>) -> Result {
        out.set(contexts_of(stream)?.1)
    }

    #[also(cuStreamGetCtx_v2_ptsz)]
    fn cuStreamGetCtx_v2(stream: Stream, owner: Out<Handle>, green: Out<Handle>) -> Result {
        let found = contexts_of(stream)?;
        green.offer(found.1);
        owner.set(found.0)
    }
);
