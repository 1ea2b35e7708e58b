//! Capturing and replaying graphs.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;

use anabranch::{CaptureOptions, Graph};

use crate::device::{anabranch_device, device_of};
use crate::input::{check_flags, required};
use crate::status::{anabranch_status, call_back, free, make, run};
use crate::stream::{anabranch_stream, stream_of};

/// Recorded work, which keeps alive all the arrays that it touches.
pub struct anabranch_graph {
    graph: Graph,
}

/// Each node follows the one before it, whatever they read and write.
pub const ANABRANCH_CAPTURE_IN_ORDER: u32 = 1;

/// Records, without running it, the work that `body` issues to the stream that it is given, and to streams
/// that have waited for that one. Each node depends only on what it reads and writes, and an array that is
/// made and freed inside is a temporary.
///
/// Work on other streams runs. If `body` issues such work, and either it conflicts with recorded work or
/// nothing else is recorded, a call fails with `ANABRANCH_ERROR_IN_CAPTURE`.
///
/// `body` runs at once, returns 0 if it succeeds, and must not throw. Its stream lasts until it returns.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn anabranch_capture(
    device: Option<&anabranch_device>,
    flags: u32,
    body: Option<unsafe extern "C" fn(user: *mut c_void, stream: &anabranch_stream) -> c_int>,
    user: *mut c_void,
    graph: Option<&mut MaybeUninit<*mut anabranch_graph>>,
) -> anabranch_status {
    make("anabranch_capture", graph, || {
        let (device, body) = (device_of(device)?, required(body, "the callback")?);
        check_flags(flags, ANABRANCH_CAPTURE_IN_ORDER)?;
        let options = CaptureOptions::new().in_order(flags & ANABRANCH_CAPTURE_IN_ORDER != 0);
        let graph = device.capture_with(options, |stream| {
            // SAFETY: the header's contract.
            call_back(|| unsafe { body(user, &anabranch_stream::Plain(stream.clone())) })
        })?;
        Ok(anabranch_graph { graph })
    })
}

/// Runs a graph, as one operation that reads and writes all that its nodes do.
#[unsafe(no_mangle)]
pub extern "C" fn anabranch_replay(
    stream: Option<&anabranch_stream>,
    graph: Option<&anabranch_graph>,
) -> anabranch_status {
    run("anabranch_replay", || Ok(stream_of(stream)?.replay(&required(graph, "the graph")?.graph)?))
}

#[unsafe(no_mangle)]
pub extern "C" fn anabranch_graph_free(graph: Option<Box<anabranch_graph>>) -> anabranch_status {
    free("anabranch_graph_free", graph)
}
