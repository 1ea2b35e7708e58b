//! Streams, host functions and events.

use super::abi::{In, Out, Stream};
use crate::core::error::{unsupported, valid};
use crate::core::streams::{self, Wait};
use crate::core::work::{HostCall, Work};
use crate::core::{Error, Handle, Result, events, lock};

/// `cudaLaunchAttributeValue`.
pub type Attribute = [u8; 64];
/// The id of the attribute that is a priority.
pub const PRIORITY: u32 = 8;

/// An attribute that is one `int`.
pub fn int_attribute(value: i32) -> Attribute {
    std::array::from_fn(|at| value.to_ne_bytes().get(at).copied().unwrap_or(0))
}

fn create(out: Out<Handle>, flags: u32, priority: i32) -> Result {
    valid(flags <= 1)?;
    out.make(|| lock()?.create_stream(flags == 0, priority))
}

fn with_stream<T>(stream: Stream, take: impl FnOnce(&mut streams::Stream) -> T) -> Result<T> {
    Ok(take(lock()?.stream(stream.get())?))
}

/// A stream has an access policy, a way to wait, a priority and two attributes of synchronisation domains.
fn check_attribute(id: u32) -> Result {
    valid(matches!(id, 1 | 3 | 8..=10))
}

fn create_event(out: Out<Handle>, flags: u32) -> Result {
    const UNTIMED: u32 = 2;
    const INTERPROCESS: u32 = 4;
    valid(flags < 8 && flags & (UNTIMED | INTERPROCESS) != INTERPROCESS)?;
    if flags & INTERPROCESS != 0 {
        return unsupported("an event that is shared between processes");
    }
    out.make(|| lock()?.create_event(flags & UNTIMED == 0))
}

export!(
    fn cudaStreamCreate(out: Out<Handle>) -> Result {
        create(out, 0, 0)
    }

    fn cudaStreamCreateWithFlags(out: Out<Handle>, flags: u32) -> Result {
        create(out, flags, 0)
    }

    fn cudaStreamCreateWithPriority(out: Out<Handle>, flags: u32, priority: i32) -> Result {
        create(out, flags, priority)
    }

    fn cudaStreamDestroy(stream: Stream) -> Result {
        lock()?.destroy_stream(stream.get())
    }

    #[also(cudaStreamGetFlags_ptsz)]
    fn cudaStreamGetFlags(stream: Stream, out: Out<u32>) -> Result {
        out.set(with_stream(stream, |stream| u32::from(!stream.is_blocking))?)
    }

    #[also(cudaStreamGetPriority_ptsz)]
    fn cudaStreamGetPriority(stream: Stream, out: Out<i32>) -> Result {
        out.set(with_stream(stream, |stream| stream.priority)?)
    }

    #[also(cudaStreamGetDevice_ptsz)]
    fn cudaStreamGetDevice(stream: Stream, out: Out<i32>) -> Result {
        out.set(with_stream(stream, |stream| stream.device as i32)?)
    }

    #[also(cudaStreamGetId_ptsz)]
    fn cudaStreamGetId(stream: Stream, out: Out<usize>) -> Result {
        out.make(|| lock()?.resolve(stream.get()))
    }

    #[also(cudaStreamGetAttribute_ptsz)]
    fn cudaStreamGetAttribute(stream: Stream, id: u32, out: Out<Attribute>) -> Result {
        check_attribute(id)?;
        out.set(with_stream(stream, |stream| match id {
            PRIORITY => int_attribute(stream.priority),
            // The way to wait starts as "automatic".
            _ => stream.attributes.get(&id).copied().unwrap_or(int_attribute((id == 3).into())),
        })?)
    }

    #[also(cudaStreamSetAttribute_ptsz)]
    fn cudaStreamSetAttribute(stream: Stream, id: u32, value: In<Attribute>) -> Result {
        check_attribute(id)?;
        let (value, number) = (value.get()?, value.cast::<i32>().get()?);
        with_stream(stream, |stream| match id {
            PRIORITY => {
                stream.priority = number.clamp(streams::PRIORITIES.1, streams::PRIORITIES.0)
            }
            _ => drop(stream.attributes.insert(id, value)),
        })
    }

    #[also(cudaStreamCopyAttributes_ptsz)]
    fn cudaStreamCopyAttributes(to: Stream, from: Stream) -> Result {
        let hints = with_stream(from, |from| (from.attributes.clone(), from.priority))?;
        with_stream(to, |to| (to.attributes, to.priority) = hints)
    }

    #[also(cudaStreamSynchronize_ptsz)]
    fn cudaStreamSynchronize(stream: Stream) -> Result {
        streams::synchronize(stream.get())
    }

    #[also(cudaStreamQuery_ptsz)]
    fn cudaStreamQuery(stream: Stream) -> Result {
        let outcome = lock()?.query_stream(stream.get());
        outcome.inspect_err(|_| std::thread::yield_now())
    }

    #[also(cudaStreamWaitEvent_ptsz)]
    fn cudaStreamWaitEvent(stream: Stream, event: Handle, flags: u32) -> Result {
        valid(flags <= 1)?;
        lock()?.wait_for_event(stream.get(), event, flags == 1)
    }

    #[also(cudaLaunchHostFunc_ptsz)]
    fn cudaLaunchHostFunc(
        stream: Stream,
        function: Option<unsafe extern "C" fn(usize)>,
        data: usize,
    ) -> Result {
        let call = HostCall::Function(function.ok_or(Error::InvalidValue)?, data);
        streams::submit(stream.get(), Work::Host(call), Wait::No)
    }

    #[also(cudaStreamAddCallback_ptsz)]
    fn cudaStreamAddCallback(
        stream: Stream,
        function: Option<unsafe extern "C" fn(usize, i32, usize)>,
        data: usize,
        flags: u32,
    ) -> Result {
        valid(flags == 0)?;
        let call = HostCall::Callback(function.ok_or(Error::InvalidValue)?, stream.0, data);
        lock()?.forbid_capture(stream.get())?;
        streams::submit(stream.get(), Work::Host(call), Wait::No)
    }

    fn cudaEventCreate(out: Out<Handle>) -> Result {
        create_event(out, 0)
    }

    fn cudaEventCreateWithFlags(out: Out<Handle>, flags: u32) -> Result {
        create_event(out, flags)
    }

    fn cudaEventDestroy(event: Handle) -> Result {
        lock()?.destroy_event(event)
    }

    #[also(cudaEventRecord_ptsz)]
    fn cudaEventRecord(event: Handle, stream: Stream) -> Result {
        lock()?.record(event, stream.get(), false)
    }

    #[also(cudaEventRecordWithFlags_ptsz)]
    fn cudaEventRecordWithFlags(event: Handle, stream: Stream, flags: u32) -> Result {
        valid(flags <= 1)?;
        lock()?.record(event, stream.get(), flags == 1)
    }

    fn cudaEventQuery(event: Handle) -> Result {
        let outcome = lock()?.query_event(event);
        outcome.inspect_err(|_| std::thread::yield_now())
    }

    fn cudaEventSynchronize(event: Handle) -> Result {
        events::synchronize(event)
    }

    #[also(cudaEventElapsedTime_v2)]
    fn cudaEventElapsedTime(out: Out<f32>, start: Handle, end: Handle) -> Result {
        out.make(|| lock()?.elapsed([start, end]))
    }
);
