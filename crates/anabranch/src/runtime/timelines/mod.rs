//! Joins the plain data of [`order`](crate::order) to real queues.
//!
//! A [`Timeline`] is a queue that numbers its operations, and [`progress`] says how far they have come. An operation
//! is enqueued as it is issued, unless the timeline's [`batch`] holds it back for an automatic graph.
//!
//! To wait for an operation, a timeline or the host needs an event that was recorded after it. While only
//! one timeline of a device has had work, events are recorded on demand, and before an operation that may
//! block for good. After that each operation leaves one, so that a consumer waits for its producer and
//! not for what was queued behind it.

mod batch;
mod events;
mod guard;
mod host;
mod progress;
mod reuse;

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

pub(super) use batch::{Answer, Flusher, Offer};
pub(super) use events::RecordedEvent;
pub(super) use guard::SubmitGuard;

use super::timing::Timers;
use crate::backend::{Backend, Queue};
use crate::base::error::Outcome;
use crate::base::fork::Process;
use crate::base::reentry::InsideOperation;
use crate::base::sync::{AtomicBool, AtomicU64, AtomicUsize, Mutex, Rank};
use crate::order::Stamp;

/// All the timelines of one device, with the back end that they run on.
pub(super) struct Timelines {
    all: boxcar::Vec<Arc<Timeline>>,
    registry: Mutex<reuse::Registry>,
    /// How many timelines have ever had work.
    active: AtomicUsize,
    /// The key of each timeline's lock. See [`Rank::Timeline`].
    lock_key: usize,
    /// Whether the timeline of a new stream batches.
    batches: bool,
    chains: batch::Chains,
    pub process: Process,
    pub timers: Timers,
    pub planning: TimeSpent,
    pub graph_building: TimeSpent,
    /// Declared last: dropping a timeline finishes its work, which uses the back end's plans.
    pub backend: Backend,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    Ordinary,
    Urgent,
    /// Other code also uses the queue, and destroys it. So only events tell how far the timeline has come.
    Borrowed,
}

// Aligned so that threads on different timelines share no cache line.
#[repr(align(128))]
pub(crate) struct Timeline {
    pub(super) index: u32,
    pub(super) queue: Queue,
    pub(super) kind: Kind,
    /// For traces. Empty if the timeline has no name.
    name: Mutex<Arc<str>>,
    state: Mutex<guard::State>,
    events: Mutex<events::Ring>,
    batch: Mutex<batch::Batch>,
    /// Whether operations are offered to the batch.
    batches: AtomicBool,
    /// Whether other code has been given the queue's handle since the stream was made.
    is_lent: AtomicBool,
    progress: progress::Progress,
    counts: Counts,
}

/// A timeline's part of the [`Counters`].
#[derive(Default)]
struct Counts {
    waits: AtomicU64,
    event_records: AtomicU64,
    host_waits: AtomicU64,
    replayed: AtomicU64,
    patched: AtomicU64,
    graphs_built: AtomicU64,
}

impl Timeline {
    pub(super) fn name(&self) -> Arc<str> {
        self.name.lock().clone()
    }

    pub(super) fn set_name(&self, name: &str) {
        *self.name.lock() = name.into();
    }

    /// A timeline whose queue other code can reach never batches, since that code expects the work to be there.
    pub(super) fn set_batches(&self, on: bool) {
        self.batches.store(on && self.kind != Kind::Borrowed, Ordering::Relaxed);
    }

    pub(super) fn set_lent(&self, is_lent: bool) {
        self.is_lent.store(is_lent, Ordering::Relaxed);
    }

    #[inline]
    pub(super) fn batches(&self) -> bool {
        self.batches.load(Ordering::Relaxed) && !self.is_lent.load(Ordering::Relaxed)
    }

    /// Keeps other threads from enqueuing, unless one is doing so now and may be blocked.
    fn try_alone(&self) -> Option<impl Sized> {
        self.state.try_lock().and_then(|state| Some((self.batch.try_lock()?, state)))
    }
}

/// What a device has done since it was opened.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    /// Operations issued. A replay counts as one.
    pub operations: u64,
    /// Times that a stream was made to wait for another.
    pub waits: u64,
    /// Events recorded.
    pub event_records: u64,
    /// Times that the host waited for work that it did not know to have finished.
    pub host_waits: u64,
    /// Times that either pool took memory from the driver.
    pub driver_allocations: u64,
    /// Streams made in the driver. A dropped stream's is used again.
    pub streams: u64,
    /// Operations that were enqueued one by one. Those that a stream is holding back for an
    /// [automatic graph](crate::Stream::set_auto_graphs) count neither here nor as replayed yet.
    pub eager: u64,
    /// Operations that ran in automatic graphs.
    pub replayed: u64,
    /// Those of them whose scalars, addresses or grid had to be changed in the graph first.
    pub patched: u64,
    /// Automatic graphs built. If this keeps rising, the program has more runs than a device keeps.
    pub graphs_built: u64,
    /// The host's time in finding plans for new shapes, summed over threads. It includes tuning, and
    /// waiting for the GPU to verify a routine.
    pub planning_time: Duration,
    /// The host's time in building graphs, both automatic and captured, summed over threads.
    pub graph_building_time: Duration,
    /// Instructions of PTX that the CPU has run, each counted once for every thread that reached it.
    pub thread_instructions: u64,
}

/// The nanoseconds that all threads have spent on one kind of work.
pub(super) struct TimeSpent(AtomicU64);

impl TimeSpent {
    /// Does `work`, and counts its time.
    pub fn on<R>(&self, work: impl FnOnce() -> R) -> R {
        let start = Instant::now();
        let result = work();
        self.add(start.elapsed());
        result
    }

    fn add(&self, time: Duration) {
        self.0.fetch_add(time.as_nanos() as u64, Ordering::Relaxed);
    }

    fn total(&self) -> Duration {
        Duration::from_nanos(self.0.load(Ordering::Relaxed))
    }
}

impl Timelines {
    pub fn new(backend: Backend, lock_key: usize, batches: bool) -> Self {
        Self {
            all: boxcar::Vec::new(),
            registry: Mutex::new(Rank::Leaf, reuse::Registry::default()),
            active: AtomicUsize::new(0),
            lock_key,
            batches,
            chains: batch::Chains::new(),
            process: Process::current(),
            timers: Timers::new(),
            planning: TimeSpent(AtomicU64::new(0)),
            graph_building: TimeSpent(AtomicU64::new(0)),
            backend,
        }
    }

    pub fn lock_key(&self) -> usize {
        self.lock_key
    }

    /// Fails where taking the device's locks could hang: in a forked child, or within an operation.
    #[inline]
    pub fn check_caller(&self) -> Outcome {
        self.process.check().and_then(|()| InsideOperation::refuse())
    }

    /// Fails once the device has.
    #[inline]
    pub fn check_fault(&self) -> Outcome {
        self.backend.fault().check()
    }

    /// Whether more than one timeline has had work.
    #[inline]
    pub fn is_shared(&self) -> bool {
        self.active.load(Ordering::Relaxed) > 1
    }

    /// Whether the host already knows that the operation has finished.
    #[inline]
    pub fn is_finished(&self, stamp: Stamp) -> bool {
        self.timeline(stamp.timeline).finished() >= stamp.number
    }

    /// An estimate of the device memory that the driver needs for the automatic graphs.
    pub fn graph_bytes(&self) -> usize {
        self.chains.bytes()
    }

    /// Destroys the automatic graphs. A loop that goes on builds its own again.
    pub fn drop_graphs(&self) {
        self.chains.clear(None);
    }

    /// The sum of the timelines' counters. The pools' allocations are not among them.
    pub fn counters(&self) -> Counters {
        let mut sum = Counters {
            planning_time: self.planning.total(),
            graph_building_time: self.graph_building.total(),
            ..Counters::default()
        };
        for (_, timeline) in &self.all {
            sum.operations += timeline.latest().number;
            sum.waits += timeline.counts.waits.load(Ordering::Relaxed);
            sum.event_records += timeline.counts.event_records.load(Ordering::Relaxed);
            sum.host_waits += timeline.counts.host_waits.load(Ordering::Relaxed);
            sum.streams += 1;
            let replayed = timeline.counts.replayed.load(Ordering::Relaxed);
            sum.eager += timeline.enqueued().saturating_sub(replayed);
            sum.replayed += replayed;
            sum.patched += timeline.counts.patched.load(Ordering::Relaxed);
            sum.graphs_built += timeline.counts.graphs_built.load(Ordering::Relaxed);
        }
        sum
    }

    #[inline]
    fn timeline(&self, index: u32) -> &Arc<Timeline> {
        &self.all[index as usize]
    }

    fn add(&self, queue: Queue, kind: Kind) -> &Arc<Timeline> {
        let index = self.all.push_with(|index| {
            Arc::new(Timeline {
                index: index as u32,
                queue,
                kind,
                name: Mutex::new(Rank::Leaf, Arc::default()),
                state: Mutex::with_key(Rank::Timeline, self.lock_key, guard::State::default()),
                events: Mutex::new(Rank::Events, events::Ring::default()),
                batch: Mutex::new(Rank::Batch, batch::Batch::default()),
                batches: AtomicBool::new(false),
                is_lent: AtomicBool::new(false),
                progress: progress::Progress::default(),
                counts: Counts::default(),
            })
        });
        &self.all[index]
    }
}
