//! Where operations go during a capture.
//!
//! Nothing reaches the driver until the capture has ended. So no mistake inside it, and nothing that
//! another thread does, can leave a stream in a bad state.

mod berths;
mod forks;
mod lineage;
mod outside;
mod tape;

use std::cell::RefCell;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use forks::Forks;
pub(super) use tape::{PagedUse, Tape, TapeStep, Use};

use super::{Access, Arena, Buffer, DeviceCore, Role, StreamCore, Submission};
use crate::backend::{Operation, Shared};
use crate::base::error::{Call, ErrorKind, Label, Outcome, system};
use crate::base::sync::{Mutex, Rank};

thread_local! {
    /// The captures whose closures this thread is running.
    static OF_THIS_THREAD: RefCell<Vec<Arc<Recording>>> = const { RefCell::new(Vec::new()) };
}

/// What is recorded.
#[derive(Clone, Copy)]
pub(super) enum Payload<'a> {
    Operation(&'a Operation),
    /// What this code enqueues becomes an [`Operation::Foreign`].
    Code(&'a dyn Fn(&Submission) -> Outcome),
}

/// What a device knows of its open captures.
pub(super) struct Captures {
    /// How many there are, so that the usual answer takes one load.
    count: AtomicUsize,
    forks: Forks,
}

impl Captures {
    pub fn new() -> Self {
        Self { count: AtomicUsize::new(0), forks: Forks::new() }
    }

    /// Relaxed is enough: a thread sees its own capture, and learnt of any other with its stream.
    #[inline]
    pub fn any(&self) -> bool {
        self.count.load(Ordering::Relaxed) > 0
    }
}

/// One capture.
pub(crate) struct Recording {
    device: Arc<DeviceCore>,
    /// False once the closure has returned. It can be read under another lock, unlike the tape.
    is_open: AtomicBool,
    /// `None` once the capture has ended.
    tape: Mutex<Option<Tape>>,
}

/// How a handle to a stream takes part in captures.
#[derive(Clone)]
pub(super) enum Membership {
    /// It records only while it is a [fork](forks).
    IfForked,
    /// It records until this capture ends, and is an ordinary handle after that.
    Of(Arc<Recording>),
    /// Its work is the library's own, and no capture records or checks it.
    Never,
}

/// Calls `body` with a stream, and records what goes to that stream and its forks until it returns.
/// The graph will take its temporaries from `arena`.
pub(crate) fn record<R>(arena: &Arena, body: impl FnOnce(StreamCore) -> R) -> Outcome<(R, Tape)> {
    /// Ends the capture, also in a panic.
    struct End(Arc<Recording>);

    impl Drop for End {
        fn drop(&mut self) {
            let is_other = |one: &Arc<Recording>| !Arc::ptr_eq(one, &self.0);
            let _ = OF_THIS_THREAD.try_with(|all| all.borrow_mut().retain(is_other));
            drop(self.0.close());
            self.0.device.captures.count.fetch_sub(1, Ordering::Relaxed);
        }
    }

    let device = arena.device();
    let mut tape = Tape::default();
    arena.berth_blocks().iter().for_each(|block| tape.berths.add_block(block));
    let (is_open, tape) = (AtomicBool::new(true), Mutex::new(Rank::Leaf, Some(tape)));
    let end = End(Arc::new(Recording { device: device.clone(), is_open, tape }));
    device.captures.count.fetch_add(1, Ordering::Relaxed);
    OF_THIS_THREAD
        .try_with(|all| all.borrow_mut().push(end.0.clone()))
        .map_err(|error| system("capture on an exiting thread", error))?;
    let result = body(StreamCore::standard(device, Role::Compute).recording_into(end.0.clone()));
    let mut tape = end.0.close().unwrap_or_default();
    tape.settle();
    Ok((result, tape))
}

impl Recording {
    fn is_open(&self) -> bool {
        self.is_open.load(Ordering::Relaxed)
    }

    /// Ends the capture. The first call gets the tape.
    fn close(self: &Arc<Self>) -> Option<Tape> {
        self.is_open.swap(false, Ordering::Relaxed).then(|| {
            self.device.captures.forks.remove(self);
            self.tape.lock().take()
        })?
    }

    /// Adds a step that was submitted to `stream`.
    fn add(
        &self,
        stream: &StreamCore,
        label: Label,
        payload: Payload,
        accesses: &[Access],
    ) -> Outcome {
        let (operation, scratch, berthed) = match payload {
            Payload::Operation(operation) => (operation.clone(), Vec::new(), Vec::new()),
            Payload::Code(code) => self.capture_code(stream, code, accesses)?,
        };
        self.with_tape(|tape| {
            tape.check_step(label, accesses)?;
            let accesses = accesses.iter().cloned().chain(scratch.iter().map(Buffer::write));
            tape.push(label, operation, accesses, berthed)
        })?
    }

    /// Adds all the steps of a graph or none, with no other thread's between them, since the graphs of
    /// one pool share their berths.
    pub(super) fn add_together(&self, steps: &[(Label, &Operation, Vec<Access>)]) -> Outcome {
        self.with_tape(|tape| {
            steps.iter().try_for_each(|(label, _, accesses)| tape.check_step(*label, accesses))?;
            let mut pagings = steps.iter().flat_map(|step| &step.2).filter_map(|one| one.paging);
            pagings.try_for_each(|paging| tape.page(paging).map(drop))?;
            steps.iter().try_for_each(|(label, operation, accesses)| {
                tape.push(*label, (*operation).clone(), accesses.iter().cloned(), Vec::new())
            })
        })?
    }

    /// Runs `code` now, and turns what it enqueues into an operation. Also returns the buffers that it
    /// added to its accesses, and for each of both whether it was given a berth.
    fn capture_code(
        &self,
        stream: &StreamCore,
        code: &dyn Fn(&Submission) -> Outcome,
        accesses: &[Access],
    ) -> Outcome<(Operation, Vec<Arc<Buffer>>, Vec<bool>)> {
        let (scratch, berthed) = (RefCell::new(Vec::new()), RefCell::new(Vec::new()));
        let address = |buffer: &Arc<Buffer>| {
            let (address, is_berth) = self.address_for_code(buffer, accesses, stream.user())?;
            berthed.borrow_mut().push(is_berth);
            Ok(address)
        };
        let addresses = accesses.iter().map(|one| Ok(address(one.buffer)? + one.range.start));
        let addresses = &addresses.collect::<Outcome<Vec<_>>>()?;
        let add_write = &|buffer: &Arc<Buffer>| {
            address(buffer).inspect(|_| scratch.borrow_mut().push(buffer.clone()))
        };
        let run =
            |queue: &_| code(&Submission { stream, queue, addresses, stamp: None, add_write });
        let operation = Operation::Foreign(Shared::new(stream.device.backend().capture(run)?));
        Ok((operation, scratch.into_inner(), berthed.into_inner()))
    }

    /// Fails if the capture has ended.
    fn with_tape<R>(&self, action: impl FnOnce(&mut Tape) -> R) -> Outcome<R> {
        self.tape.lock().as_mut().map(action).ok_or_else(|| ErrorKind::IllegalInCapture.into())
    }

    /// Calls `visit` with the tape of each capture of `device` whose closure this thread is running.
    fn for_this_thread(device: &DeviceCore, visit: impl Fn(&mut Tape) -> Outcome) -> Outcome {
        if !device.captures.any() {
            return Ok(());
        }
        let visit_all = |all: &RefCell<Vec<Arc<Self>>>| {
            let all = all.borrow();
            let mut ours = all.iter().filter(|one| std::ptr::eq(&*one.device, device));
            ours.try_for_each(|one| one.with_tape(&visit)?)
        };
        OF_THIS_THREAD.try_with(visit_all).unwrap_or(Ok(()))
    }
}

impl Buffer {
    /// Fails if a read or write of `range` by the host would have to wait for a step of a capture that
    /// this thread is making.
    pub fn refuse_if_recorded(&self, range: Range<usize>, write: bool) -> Outcome {
        Recording::for_this_thread(self.device(), |tape| {
            let step = tape.conflict(self, range.clone(), write);
            step.map_or(Ok(()), |_| Err(ErrorKind::IllegalInCapture.into()))
        })
    }
}

impl StreamCore {
    /// The capture that takes what is issued here now, if any.
    #[inline]
    pub fn recording(&self) -> Option<Arc<Recording>> {
        if self.device.captures.any() { self.find_recording() } else { None }
    }

    #[cold]
    #[inline(never)]
    fn find_recording(&self) -> Option<Arc<Recording>> {
        match &self.membership {
            _ if self.device.is_forked() => None,
            Membership::Never => None,
            Membership::Of(recording) if recording.is_open() => Some(recording.clone()),
            _ => self.device.captures.forks.find(self),
        }
    }

    /// Whether what is issued here now is recorded rather than run.
    #[inline]
    pub fn is_capturing(&self) -> bool {
        self.recording().is_some()
    }

    pub fn refuse_in_capture(&self) -> Outcome {
        if self.is_capturing() { Err(ErrorKind::IllegalInCapture.into()) } else { Ok(()) }
    }

    /// Makes this handle record until the capture ends. No other handle to the stream is affected.
    pub fn recording_into(self, recording: Arc<Recording>) -> Self {
        Self { membership: Membership::Of(recording), ..self }
    }

    /// A handle to the same stream, whose work runs even during a capture.
    pub fn ignoring_captures(&self) -> Self {
        Self { membership: Membership::Never, ..self.clone() }
    }

    /// Makes this stream a fork of a capture. Fails if that has ended or is another device's, or if
    /// this stream is in another capture.
    pub fn fork_from(&self, recording: &Arc<Recording>) -> Outcome {
        // A join must not make forks of the other handles to the capture's own stream.
        let is_member = |own| Arc::ptr_eq(own, recording) && own.is_open();
        if matches!(&self.membership, Membership::Of(own) if is_member(own)) {
            return Ok(());
        }
        let has_joined = Arc::ptr_eq(&self.device, &recording.device)
            && self.recording().is_none_or(|own| Arc::ptr_eq(&own, recording))
            && self.device.captures.forks.add(self, recording);
        if has_joined { Ok(()) } else { Err(ErrorKind::IllegalInCapture.into()) }
    }

    /// Records an operation if this stream is capturing, and says whether it did. Otherwise the caller
    /// runs the operation, so this checks it against the captures that this thread is making.
    #[cold]
    #[inline(never)]
    pub(super) fn try_to_record(
        &self,
        label: Label,
        payload: Payload,
        accesses: &[Access],
    ) -> Outcome<bool> {
        if matches!(payload, Payload::Operation(operation) if !operation.can_be_captured()) {
            let check = |tape: &mut Tape| tape.check_outside(label, accesses);
            return Recording::for_this_thread(&self.device, check).map(|()| false);
        }
        match self.find_recording() {
            Some(recording) => recording.add(self, label, payload, accesses).map(|()| true),
            None => self.declare_outside_captures(label, accesses).map(|()| false),
        }
    }

    /// Tells the captures that this thread is making of work that is about to run here. Fails if it
    /// conflicts with one of their steps.
    pub fn declare_outside_captures(&self, label: Label, accesses: &[Access]) -> Outcome {
        if matches!(self.membership, Membership::Never) {
            return Ok(());
        }
        Recording::for_this_thread(&self.device, |tape| {
            tape.check_outside(label, accesses)
                .map(|()| tape.note_outside(label, self.index(), accesses))
        })
    }

    /// Fails if this stream's capture is to wait for work that its thread has issued to `other` meanwhile,
    /// and that was therefore meant to be a step.
    pub fn check_join(&self, call: Call, other: &Self) -> Outcome {
        let check = |tape: &mut Tape| tape.check_join(call.into(), other.index());
        self.recording().map_or(Ok(()), |recording| recording.with_tape(check)?)
    }

    /// A workspace from `make`. In a capture, all callers get the same one.
    pub fn shared_workspace(
        &self,
        make: impl FnOnce() -> Outcome<Arc<Buffer>>,
    ) -> Outcome<Arc<Buffer>> {
        let Some(recording) = self.recording() else { return make() };
        if let Some(workspace) = recording.with_tape(|tape| tape.workspace.clone())? {
            return Ok(workspace);
        }
        let new = make()?;
        recording.with_tape(|tape| tape.workspace.get_or_insert_with(|| new.clone()).clone())
    }
}
