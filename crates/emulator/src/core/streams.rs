//! Streams, and the order that CUDA gives their work.
//!
//! The work of one stream is in order. Beyond that, each context's legacy stream waits for its blocking streams,
//! and they wait for it. A per-thread default stream is a blocking stream like any other.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::sync::Arc;

use anabranch_emulator_settings::Check;

use super::capture::Member;
use super::error::require;
use super::graph::Action;
use super::schedule::{self, Operation, Origin};
use super::work::Work;
use super::{Error, Handle, Locked, Result, State, checks, contexts, lock, new_handle};
use crate::report::Site;

/// The handle of the current context's legacy stream. So is null.
pub const LEGACY: Handle = 1;
/// The handle of the calling thread's own stream in the current context.
pub const PER_THREAD: Handle = 2;
/// The lowest priority and the highest.
pub const PRIORITIES: (i32, i32) = (0, -5);

/// How reports name a stream.
pub enum Label {
    /// The legacy stream of this device.
    Legacy(usize),
    /// The default stream of the thread with this id, on this device.
    PerThread(i32, usize),
    /// A stream that the program created, counted from 1.
    Created(u64, Site),
    /// No stream: the host does the work itself.
    Host,
}

/// Values of `cudaLaunchAttributeValue` by their ids. They are hints that can be read back.
pub type Attributes = BTreeMap<u32, [u8; 64]>;

/// One stream.
pub struct Stream {
    /// Its device.
    pub device: usize,
    /// The context in which it was made.
    pub context: Handle,
    /// Whether it is ordered with the legacy stream.
    pub is_blocking: bool,
    /// All work that is ready runs at once, so this changes nothing.
    pub priority: i32,
    /// Its other hints.
    pub attributes: Attributes,
    label: Arc<Label>,
    timeline: usize,
    pub(super) capture: Option<Member>,
}

impl Stream {
    pub(super) fn origin(&self, site: Site) -> Origin {
        Origin {
            timeline: self.timeline,
            device: self.device,
            stream: self.label.clone(),
            site,
            graph: None,
        }
    }
}

/// What a call waits for before it returns.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Wait {
    /// Nothing.
    No,
    /// The work before its own. That is all that the program may rely on, although we wait for its own too.
    Earlier,
    /// Its own work.
    Done,
}

/// A thread's default stream in each context in which it has used one.
struct OwnStreams(Vec<Handle>);

thread_local! {
    static OWN: RefCell<OwnStreams> = const { RefCell::new(OwnStreams(Vec::new())) };
}

impl Drop for OwnStreams {
    fn drop(&mut self) {
        if let Ok(mut state) = lock() {
            self.0.iter().for_each(|&handle| state.remove_stream(handle));
        }
    }
}

impl State {
    pub(super) fn add_stream(
        &mut self,
        label: Label,
        context: Handle,
        is_blocking: bool,
        priority: i32,
    ) -> Handle {
        let (handle, timeline, label) =
            (new_handle(), self.schedule.take_timeline(), Arc::new(label));
        let (attributes, capture) = Default::default();
        let device = self.contexts[&context].device;
        let stream =
            Stream { device, context, is_blocking, priority, attributes, label, timeline, capture };
        self.streams.insert(handle, stream);
        handle
    }

    pub(super) fn remove_stream(&mut self, handle: Handle) {
        self.leave_capture(handle);
        if let Some(stream) = self.streams.remove(&handle) {
            self.schedule.free_timeline(stream.timeline);
        }
    }

    /// Makes a stream in the current context.
    pub fn create_stream(&mut self, is_blocking: bool, priority: i32) -> Result<Handle> {
        self.usable_device()?;
        self.create_stream_in(contexts::current(), is_blocking, priority)
    }

    /// Makes one in any context.
    pub fn create_stream_in(
        &mut self,
        context: Handle,
        is_blocking: bool,
        priority: i32,
    ) -> Result<Handle> {
        self.context(context)?;
        self.created_streams += 1;
        let label = Label::Created(self.created_streams, Site::here());
        Ok(self.add_stream(label, context, is_blocking, priority.clamp(PRIORITIES.1, PRIORITIES.0)))
    }

    /// Its work goes on, and nothing waits for it.
    pub fn destroy_stream(&mut self, handle: Handle) -> Result {
        require(self.streams.contains_key(&handle), Error::InvalidResourceHandle)?;
        self.remove_stream(handle);
        Ok(())
    }

    /// Checks a handle and its device, and replaces the handle of a default stream by that stream's own.
    pub fn resolve(&mut self, handle: Handle) -> Result<Handle> {
        let handle = if handle <= PER_THREAD { self.default_stream(handle)? } else { handle };
        let stream = self.streams.get(&handle).ok_or(Error::InvalidResourceHandle)?;
        self.check_device(stream.device).map(|()| handle)
    }

    fn default_stream(&mut self, handle: Handle) -> Result<Handle> {
        let context = self.usable_context()?;
        let legacy = self.contexts[&context].legacy;
        let own = |own: &RefCell<OwnStreams>| {
            let own = &mut own.borrow_mut().0;
            own.retain(|one| self.streams.contains_key(one));
            let found = own.iter().copied().find(|one| self.streams[one].context == context);
            found.unwrap_or_else(|| {
                // SAFETY: the call only reads the thread's id.
                let thread = unsafe { libc::syscall(libc::SYS_gettid) } as i32;
                let label = Label::PerThread(thread, self.streams[&legacy].device);
                own.push(self.add_stream(label, context, true, 0));
                own[own.len() - 1]
            })
        };
        Ok(match handle {
            // A thread that is exiting has lost its stream. The legacy one is ordered after all of that.
            PER_THREAD => OWN.try_with(own).unwrap_or(legacy),
            _ => legacy,
        })
    }

    /// The stream with this handle.
    pub fn stream(&mut self, handle: Handle) -> Result<&mut Stream> {
        let handle = self.resolve(handle)?;
        self.streams.get_mut(&handle).ok_or(Error::InvalidResourceHandle)
    }

    /// The operations that the next one in a resolved stream has to wait for.
    pub(super) fn frontier(&self, handle: Handle) -> Vec<Arc<Operation>> {
        let stream = &self.streams[&handle];
        let context = &self.contexts[&stream.context];
        let mut frontier = Vec::from_iter(self.schedule.tip(stream.timeline));
        frontier.extend(context.barrier.clone());
        if handle == context.legacy {
            frontier.extend(context.blocking_tails.values().cloned());
        } else if stream.is_blocking {
            frontier.extend(self.schedule.tip(self.streams[&context.legacy].timeline));
        }
        frontier
    }

    /// Issues work to a resolved stream that is not capturing. It also waits for the operations in `after`.
    pub(super) fn append(
        &mut self,
        handle: Handle,
        work: Work,
        after: &[Arc<Operation>],
    ) -> Arc<Operation> {
        let Stream { context, is_blocking, timeline, .. } = self.streams[&handle];
        // A marker is never in a report, so it is spared the cost of a backtrace.
        let site = if let Work::Marker = work { Site::default() } else { Site::here() };
        let origin = self.streams[&handle].origin(site);
        let operation = self.issue(origin, work, &[&self.frontier(handle), after].concat());
        self.contexts.entry(context).and_modify(|context| {
            context.tails.insert(timeline, operation.clone());
            if handle == context.legacy {
                context.blocking_tails.clear();
            } else if is_blocking {
                context.blocking_tails.insert(timeline, operation.clone());
            }
        });
        operation
    }

    /// The frontier of a stream that the program wants to wait for or to ask about, and its device.
    fn frontier_to_observe(&mut self, handle: Handle) -> Result<(Vec<Arc<Operation>>, usize)> {
        let handle = self.resolve(handle)?;
        self.forbid_capture(handle)?;
        Ok((self.frontier(handle), self.streams[&handle].device))
    }

    /// Answers whether some operations of a device have ended. If so, the host knows it from now on.
    pub(super) fn poll(&mut self, operations: &[Arc<Operation>], device: usize) -> Result {
        require(self.schedule.have_ended(operations), Error::NotReady)?;
        self.schedule.observe(operations);
        self.surface_fault(device)
    }

    /// Fails with [`Error::NotReady`] while the stream has work.
    pub fn query_stream(&mut self, handle: Handle) -> Result {
        let (frontier, device) = self.frontier_to_observe(handle)?;
        self.poll(&frontier, device)
    }
}

/// Waits for the work of a stream.
pub fn synchronize(handle: Handle) -> Result {
    let mut state = lock()?;
    let (frontier, device) = state.frontier_to_observe(handle)?;
    schedule::wait(&mut state, &frontier);
    state.surface_fault(device)
}

/// Issues work to a stream, or adds it to the graph that the stream is capturing.
pub fn submit(handle: Handle, work: Work, wait: Wait) -> Result {
    submit_locked(lock()?, handle, work, wait)
}

pub(super) fn submit_locked(mut state: Locked, handle: Handle, work: Work, wait: Wait) -> Result {
    let handle = state.resolve(handle)?;
    if wait != Wait::No {
        state.forbid_capture(handle)?;
    } else if state.is_capturing(handle)? {
        return state.capture(handle, Action::Work(work));
    }
    let may_share = wait == Wait::No && checks(Check::Host) && work.may_share_with_host();
    let earlier = if wait == Wait::Earlier { state.frontier(handle) } else { Vec::new() };
    let operation = [state.append(handle, work, &[])];
    schedule::start(&mut state, &operation[0], may_share);
    if wait == Wait::No {
        return Ok(());
    }
    schedule::wait_unseen(&mut state, &operation);
    schedule::wait(&mut state, if wait == Wait::Done { &operation } else { &earlier });
    state.surface_fault(operation[0].device)
}
