//! A current device and stream for each thread, for code that cannot pass them around.
//!
//! Nothing else in the library looks at them. To [capture](Device::capture) such code, start the closure
//! by passing its stream to [`set_stream`].
//!
//! ```
//! use anabranch::current;
//!
//! let mut x = current::switch_stream(1)?.zeros::<i32>(4)?;
//! current::switch_stream(0)?;
//! current::stream()?.add_scalar(&mut x, 7)?;
//! assert_eq!(current::stream()?.to_vec(&x)?.wait()?, [7; 4]);
//! # Ok::<(), anabranch::Error>(())
//! ```

use std::cell::RefCell;

use crate::api::device::Device;
use crate::api::stream::Stream;
use crate::base::error::{Call, Result, invalid, system};

thread_local! {
    static CURRENT: RefCell<Option<Stream>> = const { RefCell::new(None) };
}

/// This thread's device: the one last set, or else [`Device::global`].
#[track_caller]
pub fn device() -> Result<Device> {
    Ok(stream()?.device().clone())
}

/// Makes `device` and its compute stream current on this thread.
#[track_caller]
pub fn set_device(device: &Device) -> Result<()> {
    set_stream(&device.streams().compute())
}

/// This thread's stream: the one last set or switched to, or else its device's compute stream.
#[track_caller]
pub fn stream() -> Result<Stream> {
    match CURRENT.try_with(|current| current.borrow().clone()) {
        Ok(Some(stream)) => Ok(stream),
        _ => Ok(Device::global()?.streams().compute()),
    }
}

/// Makes `stream` and its device current on this thread, which keeps them open until it ends.
///
/// A thread of a `rayon` pool refuses a capturing stream, since it runs other jobs while it waits.
#[track_caller]
pub fn set_stream(stream: &Stream) -> Result<()> {
    Call::run("current::set_stream", |_| {
        if stream.core.is_capturing() && rayon::current_thread_index().is_some() {
            let reason = "it is capturing, and the other jobs of this thread's pool would be recorded \
                          too; pass the stream to the code, or capture on a thread of your own";
            return Err(invalid("stream", reason));
        }
        let previous = CURRENT.try_with(|current| current.replace(Some(stream.clone())));
        previous.map(drop).map_err(|error| system("set the stream of an exiting thread", error))
    })
}

/// Makes the current device's [numbered stream](Device::numbered_stream) current, and returns it.
///
/// If the current stream is capturing, the new one records into the same capture until that ends.
#[track_caller]
pub fn switch_stream(number: usize) -> Result<Stream> {
    let current = stream()?;
    let mut stream = current.device().numbered_stream(number)?;
    if let Some(recording) = current.core.recording() {
        stream.core = stream.core.recording_into(recording);
    }
    set_stream(&stream)?;
    Ok(stream)
}

/// Makes the current stream [wait for](Stream::wait_for) the stream with this number.
#[track_caller]
pub fn wait_stream(number: usize) -> Result<()> {
    let current = stream()?;
    current.wait_for(&current.device().numbered_stream(number)?)
}
