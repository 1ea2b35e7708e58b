//! An open device.

use std::any::Any;
use std::collections::{HashMap, VecDeque};
use std::fmt;
use std::mem::ManuallyDrop;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};

use super::memory::{Bounds, Ledger, MemoryStats, Pool};
use super::notifier::{Action, Notifier, WakerSlot};
use super::recording::Captures;
use super::tickets::Tickets;
use super::timed_event::SpareTimers;
use super::timelines::{Counters, Flusher, Kind, Timeline, Timelines};
use super::timing::Timers;
use crate::backend::{Backend, Closer, Kept, is_background_thread};
use crate::base::config::{Config, MemoryLimit, Observation};
use crate::base::cpu_pool::CpuPool;
use crate::base::error::{ErrorKind, Outcome, system, unsupported};
use crate::base::memory::Space;
use crate::base::memory_report::MemoryReport;
use crate::base::reentry::InsideOperation;
use crate::base::sync::{Mutex, Rank};
use crate::order::{Stamp, Stamps};
use crate::trace::{self, Session, Source};

/// What the handles to a device share. Its streams and buffers keep it open.
pub(crate) struct DeviceCore {
    /// Tells two openings of the same hardware apart.
    number: usize,
    config: Config,
    /// Dropped by hand, because a forked child must leak it.
    parts: ManuallyDrop<Parts>,
    pub(super) captures: Captures,
    /// A ticket for each owner of foreign memory whose array is gone, and that is waiting to be dropped.
    pub owners: Tickets,
    /// A ticket for each unfinished operation in which a GPU calls host functions.
    host_functions: Tickets,
}

struct Parts {
    flusher: Flusher,
    notifier: Notifier,
    device_pool: Pool,
    pinned_pool: Pool,
    cpu_pool: CpuPool,
    /// The timelines of the standard streams, in the order of [`Role`]. A merged one is the compute timeline.
    standard: Vec<Arc<Timeline>>,
    numbered: Mutex<HashMap<usize, Arc<Timeline>>>,
    attachment: OnceLock<Box<dyn Any + Send + Sync>>,
    spare_timers: SpareTimers,
    timelines: Arc<Timelines>,
    /// Kernels and plans that have left their caches, each with the work that may still run it. They are declared
    /// after the timelines, so that this work has finished when they are dropped.
    retired: Mutex<VecDeque<(Stamps, Kept)>>,
}

/// One of a device's standard streams.
#[derive(Clone, Copy)]
pub(crate) enum Role {
    Compute,
    Upload,
    Download,
    /// The index counts modulo the number of such streams.
    BetweenDevices(usize),
}

impl DeviceCore {
    /// Opens the device that `config` names.
    pub fn open(mut config: Config) -> Outcome<Arc<Self>> {
        static OPENED: AtomicUsize = AtomicUsize::new(1);
        InsideOperation::refuse()?;
        config.validate()?;
        let asked = Observation::from_env()?;
        config.track_arrays |= asked.track_arrays;
        let cpu_pool = CpuPool::new(config.threads);
        let backend = Backend::open(&config, &cpu_pool)?;
        let number = OPENED.fetch_add(1, Ordering::Relaxed);
        // The timelines of devices that run on the host come last in the lock order. A copy between two
        // devices is made by the later one, and only those can reach the memory of both.
        let last = usize::from(backend.capabilities().runs_on_host) << (usize::BITS - 1);
        let batches = config.auto_graphs && !config.check_kernels;
        let timelines = Arc::new(Timelines::new(backend, last | number, batches));
        let parts = Parts {
            flusher: Flusher::new(&timelines),
            notifier: Notifier::new(&timelines),
            device_pool: new_pool(Space::Device, &timelines, &config)?,
            pinned_pool: new_pool(Space::Pinned, &timelines, &config)?,
            cpu_pool,
            standard: standard_timelines(&timelines, &config)?,
            numbered: Mutex::new(Rank::Leaf, HashMap::new()),
            attachment: OnceLock::new(),
            spare_timers: SpareTimers::new(),
            timelines,
            retired: Mutex::new(Rank::Leaf, VecDeque::new()),
        };
        let parts = ManuallyDrop::new(parts);
        let (captures, [owners, host_functions]) = (Captures::new(), Default::default());
        let device = Arc::new(Self { number, config, parts, captures, owners, host_functions });
        if let Some(session) = trace::process_session(&asked)? {
            device.report_to(session)?;
        }
        Ok(device)
    }

    #[inline]
    pub fn backend(&self) -> &Backend {
        &self.timelines().backend
    }

    #[inline]
    pub fn config(&self) -> &Config {
        &self.config
    }

    pub fn cpu_pool(&self) -> &CpuPool {
        &self.parts.cpu_pool
    }

    /// Whether this device's timelines come before those of `other` in the lock order.
    pub fn locks_before(&self, other: &Self) -> bool {
        self.timelines().lock_key() < other.timelines().lock_key()
    }

    /// The state that the layer above keeps for this device, which is made on first use.
    pub fn attachment<T: Any + Default + Send + Sync>(&self) -> Outcome<&T> {
        let attached = self.parts.attachment.get_or_init(|| Box::new(T::default()));
        attached.downcast_ref().ok_or_else(|| system("attach state", "the device has another kind"))
    }

    /// Whether this is a forked child of the process that opened the device. Its locks may then be
    /// held for ever, by threads that the child does not have.
    #[inline]
    pub fn is_forked(&self) -> bool {
        self.timelines().process.check().is_err()
    }

    /// Fails where taking the device's locks could hang: in a forked child, or within an operation.
    #[inline]
    pub fn check_caller(&self) -> Outcome {
        self.timelines().check_caller()
    }

    /// Like [`check_caller`](Self::check_caller), and also fails once the device has.
    #[inline]
    pub fn check_usable(&self) -> Outcome {
        self.check_caller().and_then(|()| self.timelines().check_fault())
    }

    /// Checks that an `object` of `owner` may be used on this device.
    #[inline]
    pub fn check_owns(&self, object: &'static str, owner: &Self) -> Outcome {
        if std::ptr::eq(self, owner) { Ok(()) } else { self.wrong_device(object, owner) }
    }

    #[cold]
    fn wrong_device(&self, object: &'static str, owner: &Self) -> Outcome {
        let name = |device: &Self| format!("{device} (#{})", device.number);
        Err(Box::new(ErrorKind::WrongDevice { object, owner: name(owner), user: name(self) }))
    }

    /// The last operation so far of each of the device's streams.
    pub fn latest(&self) -> Stamps {
        self.timelines().latest()
    }

    /// Like [`latest`](Self::latest), and a wait for these will not wait for later work too.
    pub fn latest_with_events(&self) -> Outcome<Stamps> {
        let latest = self.latest();
        latest.iter().try_for_each(|&stamp| self.timelines().event_after(stamp).map(drop))?;
        Ok(latest)
    }

    /// Blocks until the operations have finished.
    pub fn wait(&self, stamps: &[Stamp]) -> Outcome {
        self.timelines().wait(stamps)
    }

    /// Whether the operations have finished. This does not block.
    pub fn poll(&self, stamps: &[Stamp]) -> Outcome<bool> {
        self.timelines().poll(stamps)
    }

    /// Lets a future wake itself for a while, if it waits for a GPU and no other is doing so.
    pub fn spin(&self) -> Option<super::Spin> {
        (!self.backend().capabilities().runs_on_host).then(|| self.parts.notifier.spin())?
    }

    /// Wakes the waker in `slot` once `stamps` have finished or the device has failed.
    pub fn wake_after(&self, stamps: Stamps, slot: &Arc<WakerSlot>) -> Outcome {
        self.parts.notifier.add(stamps, Action::Wake(Arc::downgrade(slot)))
    }

    /// Drops `value`, on another thread, once `stamps` have finished. If that can never be known, it is leaked.
    pub fn drop_after(&self, stamps: Stamps, value: Box<dyn Send>) {
        match self.is_forked() {
            true => std::mem::forget(value),
            false => _ = self.parts.notifier.add(stamps, Action::Drop(value)),
        }
    }

    /// Keeps the host functions that a GPU calls in the operation `stamp`, and has the exit wait for them.
    #[cold]
    pub(super) fn keep_host_functions(&self, stamp: Stamp, functions: Kept) {
        let action = Action::Finish(functions, self.host_functions.add_for_exit());
        let _ = self.parts.notifier.add(stamp.into(), action);
    }

    pub fn counters(&self) -> Counters {
        let allocations = |space| self.memory(space).driver_allocations;
        let driver_allocations = allocations(Space::Device) + allocations(Space::Pinned);
        let thread_instructions = self.backend().thread_instructions();
        Counters { driver_allocations, thread_instructions, ..self.timelines().counters() }
    }

    pub fn memory(&self, space: Space) -> MemoryStats {
        let auto_graphs = if space == Space::Device { self.timelines().graph_bytes() } else { 0 };
        MemoryStats { auto_graphs, ..self.pool(space).stats() }
    }

    pub fn memory_report(&self, space: Space) -> Outcome<MemoryReport> {
        self.timelines().process.check()?;
        let off = "arrays are not tracked; set Config::track_arrays or ANABRANCH_TRACK_ARRAYS=1";
        Ok(self.pool(space).ledger.as_ref().ok_or_else(|| unsupported(off))?.report())
    }

    pub fn reset_peaks(&self, space: Space) {
        self.pool(space).reset_peaks();
    }

    /// Gives a pool's idle cached memory back to the driver, and returns its size.
    pub fn trim(&self, space: Space) -> Outcome<usize> {
        if space == Space::Device {
            self.timelines().drop_graphs();
        }
        self.pool(space).trim()
    }

    /// Grows a pool to `bytes`.
    pub fn reserve(&self, space: Space, bytes: usize) -> Outcome {
        self.pool(space).reserve(bytes)
    }

    /// Reports the device's operations and memory to `session` from now on.
    pub fn report_to(&self, session: &Arc<Session>) -> Outcome {
        let info = self.backend().info();
        let source = Source { number: self.number, id: info.id, name: info.name.clone() };
        self.timelines().timers.attach(session, self.backend(), source)?;
        [Space::Device, Space::Pinned].into_iter().for_each(|space| self.pool(space).sample());
        Ok(())
    }

    /// What times the device's operations, or `None` in a forked child.
    pub fn timers(&self) -> Option<&Timers> {
        (!self.is_forked()).then(|| &self.timelines().timers)
    }

    #[inline]
    pub(super) fn timelines(&self) -> &Timelines {
        &self.parts.timelines
    }

    #[inline]
    pub(super) fn pool(&self, space: Space) -> &Pool {
        match space {
            Space::Device => &self.parts.device_pool,
            Space::Pinned => &self.parts.pinned_pool,
        }
    }

    #[inline]
    pub(super) fn flusher(&self) -> &Flusher {
        &self.parts.flusher
    }

    pub(super) fn spare_timers(&self) -> &SpareTimers {
        &self.parts.spare_timers
    }

    pub(super) fn retired(&self) -> &Mutex<VecDeque<(Stamps, Kept)>> {
        &self.parts.retired
    }

    pub(super) fn standard_timeline(&self, role: Role) -> &Arc<Timeline> {
        &self.parts.standard[match role {
            Role::Compute => 0,
            Role::Upload => 1,
            Role::Download => 2,
            Role::BetweenDevices(index) => 3 + index % self.config.copy_streams,
        }]
    }

    /// The timeline with this number, which is made on first use.
    pub(super) fn numbered_timeline(&self, number: usize) -> Outcome<Arc<Timeline>> {
        if let Some(timeline) = self.parts.numbered.lock().get(&number) {
            return Ok(timeline.clone());
        }
        let new = self.acquire_timeline(Kind::Ordinary, None, &format!("number {number}"))?;
        let timeline = self.parts.numbered.lock().entry(number).or_insert(new.clone()).clone();
        if !Arc::ptr_eq(&timeline, &new) {
            self.release_timeline(&new);
        }
        Ok(timeline)
    }

    /// A timeline for a new stream. See [`Timelines::acquire`].
    pub(super) fn acquire_timeline(
        &self,
        kind: Kind,
        parent: Option<&Timeline>,
        name: &str,
    ) -> Outcome<Arc<Timeline>> {
        self.making_room(|| self.timelines().acquire(kind, parent, name))
    }

    /// Takes back the timeline of a stream that has been dropped.
    pub(super) fn release_timeline(&self, timeline: &Timeline) {
        if !self.is_forked()
            && let Some(surplus) = self.timelines().release(timeline)
        {
            let _ = self.parts.notifier.add(surplus.latest().into(), Action::Park(surplus.index));
        }
    }
}

fn new_pool(space: Space, timelines: &Arc<Timelines>, config: &Config) -> Outcome<Pool> {
    let backend = &timelines.backend;
    let (limit, takes_all_at_once) = match space {
        Space::Device => {
            let total = backend.info().memory;
            let limit = match config.memory_limit {
                MemoryLimit::Unlimited => total,
                MemoryLimit::Bytes(bytes) => bytes.min(total),
                MemoryLimit::Fraction(share) => (total as f64 * share) as usize,
                MemoryLimit::FreeLess(bytes) => backend.free_memory()?.saturating_sub(bytes),
            };
            (limit, !config.memory_growth && config.memory_limit != MemoryLimit::Unlimited)
        }
        Space::Pinned => {
            let limit = config.pinned_limit.unwrap_or(usize::MAX).min(backend.pinnable_memory());
            (limit, !config.pinned_growth && config.pinned_limit.is_some())
        }
    };
    let mut pool = Pool::new(space, timelines, limit);
    pool.ledger = config.track_arrays.then(Ledger::new);
    if config.check_kernels && space == Space::Device {
        pool.bounds = Bounds::for_checking();
    }
    if takes_all_at_once {
        pool.reserve(limit)?;
    }
    Ok(pool)
}

fn standard_timelines(timelines: &Timelines, config: &Config) -> Outcome<Vec<Arc<Timeline>>> {
    let (compute, merge) = (timelines.acquire(Kind::Ordinary, None, "compute")?, config.merge);
    let between =
        std::iter::repeat_n((merge.device_to_device, "device to device"), config.copy_streams);
    let roles =
        [(true, "compute"), (merge.host_to_device, "upload"), (merge.device_to_host, "download")];
    let timeline = |(merged, name)| match merged {
        true => Ok(compute.clone()),
        false => timelines.acquire(Kind::Ordinary, None, name),
    };
    roles.into_iter().chain(between).map(timeline).collect()
}

impl Drop for DeviceCore {
    fn drop(&mut self) {
        if self.is_forked() {
            return;
        }
        // Closing waits for the device's work. This thread may be a part of that, or have a gate to open first.
        let can_wait = InsideOperation::refuse().is_ok()
            && !is_background_thread()
            && self.backend().check_may_wait().is_ok()
            && !self.backend().may_be_held_by_gate();
        // SAFETY: nothing uses the field after this.
        let parts = ManuallyDrop::new(unsafe { ManuallyDrop::take(&mut self.parts) });
        let close = move || ManuallyDrop::into_inner(parts).close();
        if can_wait {
            return close();
        }
        let closer = Closer::new();
        let _ = std::thread::Builder::new().name("anabranch-closer".into()).spawn(move || {
            close();
            drop(closer);
        });
    }
}

impl Parts {
    fn close(self) {
        self.flusher.close();
        let id = &self.timelines.backend.info().id;
        log::debug!("{id} closes after {:?}", self.timelines.counters());
        self.timelines.wait_for_host_functions();
        self.notifier.close();
    }
}

impl fmt::Display for DeviceCore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.backend().info().id.fmt(f)
    }
}
