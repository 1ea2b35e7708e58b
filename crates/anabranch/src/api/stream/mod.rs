//! Streams, and the ways to wait for them.

mod aux;
mod event;
mod gate;
mod group;
mod pending;
mod timed;

use std::fmt;

pub use aux::AuxStream;
pub use event::Event;
pub use gate::Gate;
pub use group::StreamGroup;
pub use pending::Pending;
pub use timed::TimedEvent;

use crate::api::device::Device;
use crate::base::error::{Outcome, Result};
use crate::runtime::StreamCore;
use crate::trace::shorten;

/// A queue of operations on one device.
///
/// Calls return once their work is queued. Operations on any streams give the result of running them
/// in the order in which they were issued: each waits, on the device, for the earlier ones that wrote
/// what it uses or read what it writes. Other work on other streams may run beside it, but that is not
/// promised: the first time that a stream's work is needed elsewhere, the wait may cover the kernels and
/// copies that it has queued since.
///
/// Clones are handles to the same stream. Dropping the last neither waits for its work nor cancels it.
#[derive(Clone)]
pub struct Stream {
    pub(crate) core: StreamCore,
}

impl Device {
    /// A new stream.
    ///
    /// It reuses the queue of a dropped stream if it can. If 32 dropped streams still have work, its
    /// work comes after that of the oldest. Otherwise a GPU's driver makes a queue, and may wait for
    /// the GPU to be idle first. While a stream is [stalled](Stream::stall), the new one takes the room of an
    /// [automatic graph](Stream::set_auto_graphs) instead, as long as there is any.
    #[track_caller]
    pub fn new_stream(&self) -> Result<Stream> {
        self.enter("new_stream", |_| Ok(Stream { core: StreamCore::new(&self.core, false)? }))
    }

    /// A new stream whose kernels a GPU prefers to those of ordinary streams.
    #[track_caller]
    pub fn new_urgent_stream(&self) -> Result<Stream> {
        self.enter("new_urgent_stream", |_| Ok(Stream { core: StreamCore::new(&self.core, true)? }))
    }

    /// The stream with this number, made on first use and kept for as long as the device.
    #[track_caller]
    pub fn numbered_stream(&self, number: usize) -> Result<Stream> {
        self.enter("numbered_stream", |_| {
            Ok(Stream { core: StreamCore::numbered(&self.core, number)? })
        })
    }
}

impl Stream {
    /// The device that this stream runs on.
    pub fn device(&self) -> &Device {
        Device::from_ref(self.core.device())
    }

    /// Names the stream in [traces](crate::Profiler), for the work issued from now on. The first 200
    /// characters count. The standard, numbered and auxiliary streams start with names.
    pub fn set_name(&self, name: &str) {
        self.core.set_name(shorten(name));
    }

    /// Calls [`set_name`](Self::set_name), and returns the stream.
    #[must_use]
    pub fn named(self, name: &str) -> Self {
        self.set_name(name);
        self
    }

    /// Turns automatic graphs on or off for this stream. A new stream follows [`Config::auto_graphs`].
    ///
    /// While they are on, the stream holds back a run of operations that it has seen twice before, and
    /// replays it as one graph with the new scalars, addresses and grids. On a GPU that takes a fraction of
    /// the time, with the same results. Held work starts within 200 µs, or as soon as anything needs it.
    /// A [borrowed](Device::borrow_stream) stream holds nothing back, whatever this says.
    ///
    /// ```
    /// let device = anabranch::Device::global()?;
    /// let stream = device.new_stream()?;
    /// stream.set_auto_graphs(true);
    /// let mut x = stream.zeros::<i32>(1)?;
    /// for step in 1..=1000 {
    ///     stream.add_scalar(&mut x, step)?;
    /// }
    /// assert_eq!(stream.to_vec(&x)?.wait()?, [500_500]);
    /// println!("{} operations were replayed", device.counters().replayed);
    /// # Ok::<(), anabranch::Error>(())
    /// ```
    ///
    /// [`Config::auto_graphs`]: crate::Config::auto_graphs
    pub fn set_auto_graphs(&self, on: bool) {
        self.core.set_batches(on);
    }

    /// Blocks until the work issued so far on this stream has finished.
    #[track_caller]
    pub fn synchronize(&self) -> Result<()> {
        self.device().enter("synchronize", |call| {
            self.core.refuse_in_capture()?;
            self.core.device().wait(&[self.core.end(call)?])?;
            self.core.device().backend().flush_printed()
        })
    }

    /// Whether the work issued so far on this stream has finished.
    #[track_caller]
    pub fn is_idle(&self) -> Result<bool> {
        self.device()
            .enter("is_idle", |_| self.core.refuse_in_capture().and_then(|()| self.core.is_idle()))
    }

    /// Checks that an `object` of `owner` may be used on this stream.
    #[inline]
    pub(crate) fn check_owns(&self, object: &'static str, owner: &Device) -> Outcome {
        self.core.device().check_owns(object, &owner.core)
    }
}

/// Handles are equal if they name the same queue, as a merged copy stream and the compute stream do.
impl PartialEq for Stream {
    fn eq(&self, other: &Self) -> bool {
        self.core == other.core
    }
}

impl Eq for Stream {}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Stream({} on {})", self.core.index(), self.device())
    }
}
