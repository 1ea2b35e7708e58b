//! The state of an open device, and the one path by which operations are issued.
//!
//! A [`StreamCore`] [submits](StreamCore::submit) an operation with the [`Access`]es that it makes to
//! [`Buffer`]s. The operation gets a stamp on the stream's [timeline](timelines), and waits for the stamps that
//! the buffers' histories report. In a capture it goes onto a [recording] instead, from which a
//! [graph] is made. [`Rank`](crate::base::sync::Rank) lists the locks in the order in which they are taken.

mod buffer;
mod checking;
mod device;
mod driver_memory;
mod gate;
mod graph;
mod memory;
mod notifier;
mod open;
mod planning;
mod recording;
mod stream;
mod submit;
mod tickets;
mod timed_event;
mod timelines;
mod timing;
mod unset;

pub(crate) use buffer::{
    Access, Buffer, Choice, HostGuard, HostUse, Mode, Paging, Selection, check_disjoint,
};
pub(crate) use checking::Suspect;
pub(crate) use device::{DeviceCore, Role};
pub(crate) use gate::GateCore;
pub(crate) use graph::{Arena, Program};
pub use memory::MemoryStats;
pub(crate) use memory::{ALIGNMENT, User};
pub(crate) use notifier::{Spin, WakerSlot};
pub(crate) use open::{OpenOperation, Submission};
pub(crate) use recording::{Recording, record};
pub(crate) use stream::StreamCore;
pub(crate) use timed_event::TimedEventCore;
pub use timelines::Counters;
