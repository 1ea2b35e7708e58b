//! Contexts, which own streams, events and memory.
//!
//! Each device has a primary context, which the runtime and the libraries start when they need one. The driver can
//! make more. A green context has its own streams, and shares all else with the primary one.

use std::cell::Cell;
use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use parking_lot::Mutex;

use super::error::require;
use super::events::Point;
use super::schedule::{self, Operation, Origin};
use super::streams::Label;
use super::work::Work;
use super::{Error, Handle, Locked, Result, State, devices, lock, memory, new_handle};
use crate::report::Site;

/// Whether the program has called `cuInit` or the runtime.
pub static IS_STARTED: AtomicBool = AtomicBool::new(false);

/// Keeps a primary context from being retained while it is being reset. It is locked before the state.
static RETAINING: Mutex<()> = Mutex::new(());

thread_local! {
    /// This thread's context and its [owner](State::owner), or zeros.
    static CURRENT: Cell<(Handle, Handle)> = const { Cell::new((0, 0)) };
    /// Whether this thread is in a function of the driver, which starts no context unasked.
    pub static IS_IN_DRIVER: Cell<bool> = const { Cell::new(false) };
}

/// The kinds of context.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// The one that all users of a device share.
    Primary,
    /// One that the program has created.
    Own,
    /// A part of the primary one, with this many multiprocessors.
    Green(usize),
}

/// One context.
pub struct Context {
    /// Its device.
    pub device: usize,
    /// Its kind.
    pub kind: Kind,
    /// It is unique in the process, and changes with each reset.
    pub id: Handle,
    /// The flags with which the program created it.
    pub flags: u32,
    /// A primary context is not active before its first use, or after a reset.
    pub is_active: bool,
    /// How often the program has retained it, and whether the runtime has.
    retained: (usize, bool),
    pub(super) legacy: Handle,
    /// The last operation of each of its streams' timelines, until the host has waited for it.
    pub(super) tails: HashMap<usize, Arc<Operation>>,
    /// The same for the blocking streams, since the last operation of the legacy stream.
    pub(super) blocking_tails: HashMap<usize, Arc<Operation>>,
    /// What all its later work waits for.
    pub(super) barrier: Option<Arc<Operation>>,
}

/// The handle of a device's primary context.
pub fn primary(device: usize) -> Handle {
    0x100 + 16 * device
}

/// The calling thread's context, or 0.
pub fn current() -> Handle {
    CURRENT.get().0
}

/// The context that owns what the calling thread makes on a device.
pub(super) fn owner_on(device: usize) -> Handle {
    let owner = Some(CURRENT.get().1).filter(|&one| one != 0 && device == devices::current());
    owner.unwrap_or(primary(device))
}

/// Leaves the calling thread with no context.
pub fn unbind() {
    CURRENT.set((0, 0));
}

impl State {
    pub(super) fn add_context(&mut self, handle: Handle, device: usize, kind: Kind) {
        let (tails, blocking_tails, barrier) = Default::default();
        let retained = self.contexts.get(&handle).map_or((0, false), |old| (old.retained.0, false));
        let (id, is_active) = (new_handle(), kind != Kind::Primary);
        let new = Context {
            device,
            kind,
            id,
            flags: 0,
            is_active,
            retained,
            legacy: 0,
            tails,
            blocking_tails,
            barrier,
        };
        self.contexts.insert(handle, new);
        let legacy = self.add_stream(Label::Legacy(device), handle, true, 0);
        self.contexts.entry(handle).and_modify(|context| context.legacy = legacy);
    }

    /// Makes a context that is not primary.
    pub fn create_context(&mut self, device: usize, kind: Kind) -> Handle {
        let handle = new_handle();
        self.add_context(handle, device, kind);
        handle
    }

    /// The context with this handle, active or not.
    pub fn context(&mut self, handle: Handle) -> Result<&mut Context> {
        self.contexts.get_mut(&handle).ok_or(Error::InvalidContext)
    }

    /// The context that owns another's memory, events and modules: the primary one for a green one, or else itself.
    pub fn owner(&self, handle: Handle) -> Handle {
        match self.contexts.get(&handle) {
            Some(&Context { kind: Kind::Green(_), device, .. }) => primary(device),
            _ => handle,
        }
    }

    /// Makes a context the calling thread's.
    pub fn bind(&mut self, handle: Handle) -> Result {
        devices::choose(self.context(handle)?.device);
        CURRENT.set((handle, self.owner(handle)));
        Ok(())
    }

    /// Makes one that the thread has had before its context again, even if it has been destroyed meanwhile.
    pub fn bind_again(&mut self, handle: Handle) {
        self.bind(handle).unwrap_or_else(|_| CURRENT.set((handle, handle)));
    }

    /// The calling thread's context, for a call that needs one. The runtime starts the primary one.
    pub fn usable_context(&mut self) -> Result<Handle> {
        if current() == 0 {
            require(!IS_IN_DRIVER.get(), Error::InvalidContext)?;
            CURRENT.set((primary(devices::current()), primary(devices::current())));
        }
        let context = self.context(current()).or(Err(Error::ContextIsDestroyed))?;
        if context.kind == Kind::Primary && !IS_IN_DRIVER.get() {
            (context.is_active, context.retained.1) = (true, true);
        }
        require(context.is_active, Error::ContextIsDestroyed).map(|()| current())
    }

    /// A context and, if it is primary, its green ones.
    fn family(&self, handle: Handle) -> Vec<Handle> {
        let is_member = |&one: &Handle| one == handle || self.owner(one) == handle;
        self.contexts.keys().copied().filter(is_member).collect()
    }

    /// The operations that end all the work that has been issued to that family.
    fn context_frontier(&mut self, handle: Handle) -> Vec<Arc<Operation>> {
        let (family, device) = (self.family(handle), self.contexts[&handle].device);
        // The device's work also has the nodes of graphs that were launched elsewhere.
        if family.len() == self.contexts.values().filter(|one| one.device == device).count() {
            return self.device_frontier(device);
        }
        let tails = family.iter().flat_map(|one| self.contexts[one].tails.values());
        tails.filter(|tail| !self.schedule.is_known(tail)).cloned().collect()
    }

    /// Makes a marker that is in none of a context's streams.
    fn mark_in(&mut self, context: Handle, after: &[Arc<Operation>]) -> Arc<Operation> {
        let (timeline, device) = (self.schedule.take_timeline(), self.contexts[&context].device);
        let (stream, site) = (Arc::new(Label::Host), Site::default());
        let origin = Origin { timeline, device, stream, site, graph: None };
        let marker = self.issue(origin, Work::Marker, after);
        self.schedule.free_timeline(timeline);
        marker
    }

    /// Records all the work of a context in an event.
    pub fn record_context(&mut self, context: Handle, event: Handle) -> Result {
        self.context(context)?;
        require(self.event(event)?.context == self.owner(context), Error::InvalidResourceHandle)?;
        self.forbid_captures_in(context)?;
        let frontier = self.context_frontier(context);
        self.event(event)?.point = Point::Marker(self.mark_in(context, &frontier));
        Ok(())
    }

    /// Makes all the later work of a context wait for the point that an event holds now.
    pub fn hold_context(&mut self, context: Handle, event: Handle) -> Result {
        self.context(context)?;
        self.forbid_captures_in(context)?;
        let marker = match self.event(event)?.point.clone() {
            Point::Never => return Ok(()),
            Point::Marker(marker) => marker,
            Point::Captured(capture, _) => {
                return self.spoil(capture, Error::StreamCaptureUnsupported);
            }
        };
        for member in self.family(context) {
            let earlier = self.context(member)?.barrier.take();
            let after = Vec::from_iter(earlier.into_iter().chain([marker.clone()]));
            self.context(member)?.barrier = Some(self.mark_in(member, &after));
        }
        Ok(())
    }
}

/// Waits for all the work of a context, and of its green ones.
pub fn synchronize(handle: Handle) -> Result {
    let mut state = lock()?;
    let device = state.context(handle)?.device;
    state.forbid_captures_in(handle)?;
    let work = state.context_frontier(handle);
    schedule::wait(&mut state, &work);
    state.surface_fault(device)
}

/// Waits for the work of a context, and then destroys it and its green ones, with all that they own. A primary
/// context is left as it was before its first use.
pub(super) fn close(state: &mut Locked, handle: Handle) -> Result {
    let Context { device, kind, .. } = *state.context(handle)?;
    let work = state.context_frontier(handle);
    schedule::wait(state, &work);
    let family = state.family(handle);
    let own = state.streams.iter().filter(|(_, stream)| family.contains(&stream.context));
    let streams: Vec<_> = own.map(|(&handle, _)| handle).collect();
    streams.into_iter().for_each(|handle| state.remove_stream(handle));
    state.events.retain(|_, event| event.context != handle);
    state.contexts.retain(|one, context| context.kind == Kind::Primary || !family.contains(one));
    if kind == Kind::Primary {
        state.add_context(handle, device, kind);
    }
    memory::free_all(handle);
    Ok(())
}

/// Destroys a context that is not primary. The last one on a device takes the device's failure with it.
pub fn destroy(handle: Handle) -> Result {
    let _retaining = RETAINING.lock();
    let mut state = lock()?;
    let Context { device, kind, .. } = *state.context(handle)?;
    require(kind != Kind::Primary, Error::InvalidContext)?;
    close(&mut state, handle)?;
    let is_last = !state.contexts.values().any(|one| one.device == device && one.is_active);
    drop(state);
    if is_last { devices::reset(device) } else { Ok(()) }
}

/// Starts a device's primary context if need be, and keeps it until it is released.
pub fn retain(device: usize) -> Result<Handle> {
    let _retaining = RETAINING.lock();
    let mut state = lock()?;
    let context = state.context(primary(device))?;
    (context.is_active, context.retained.0) = (true, context.retained.0 + 1);
    Ok(primary(device))
}

/// Undoes that. The last release resets the context, unless the runtime has used it.
pub fn release(device: usize) -> Result {
    let _retaining = RETAINING.lock();
    let mut state = lock()?;
    let retained = &mut state.context(primary(device))?.retained;
    retained.0 = retained.0.checked_sub(1).ok_or(Error::InvalidContext)?;
    let is_last = *retained == (0, false);
    drop(state);
    if is_last { devices::reset(device) } else { Ok(()) }
}
