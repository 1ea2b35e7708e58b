//! What foreign code is lent while it runs.

use std::cell::{Cell, RefCell};
use std::ffi::c_void;
use std::fmt;
use std::sync::Arc;

use crate::api::stream::Stream;
use crate::backend::Queue;
use crate::base::error::{Call, ErrorKind, Outcome, Result, invalid, unsupported};
use crate::base::memory::Space;
use crate::base::reentry::InsideOperation;
use crate::order::Stamp;
use crate::runtime::{Buffer, Submission, User};

/// What foreign code may use during one call of [`Stream::foreign`]. The device's context is
/// current. On the CPU there is only [`scratch`](Self::scratch).
pub struct Foreign<'a> {
    stream: &'a Stream,
    way: Way<'a>,
    cublas: Cell<Option<*mut c_void>>,
}

/// How the code gets its work done.
#[derive(Clone, Copy)]
pub(super) enum Way<'a> {
    /// It enqueues the work, as a part of this operation.
    Enqueues(&'a Submission<'a>),
    /// It does the work itself, while its stream waits. It may wait only for the `earlier` operations,
    /// since any others may be waiting for it.
    OnHost { earlier: &'a [Stamp], scratch: &'a RefCell<Vec<Arc<Buffer>>> },
}

impl<'a> Foreign<'a> {
    pub(super) fn new(stream: &'a Stream, way: Way<'a>) -> Self {
        Self { stream, way, cublas: Cell::new(None) }
    }
}

impl Foreign<'_> {
    /// The `CUstream` to enqueue on. Other streams may be used if they fork from it and join it.
    ///
    /// Other code may keep the handle while the [`Stream`] lives, so that stream has no automatic graphs from now
    /// on. In a capture the handle is that of a private stream, which serves for this call alone.
    #[track_caller]
    pub fn stream(&self) -> Result<*mut c_void> {
        Call::run("Foreign::stream", |_| self.lent_queue()?.raw_stream())
    }

    /// Device memory, aligned to 256 bytes, for the work of this operation alone. Its contents are
    /// unspecified at each start of that work.
    #[track_caller]
    pub fn scratch(&self, bytes: usize) -> Result<*mut c_void> {
        Call::run("Foreign::scratch", |call| {
            self.take(self.allocate(call, bytes)?).map(std::ptr::with_exposed_provenance_mut)
        })
    }

    /// A `cublasHandle_t` on the stream, with a workspace, host pointer mode and default math.
    ///
    /// The workspace takes up to 32 MiB. In a capture all calls share one, so they run in order.
    #[track_caller]
    pub fn cublas(&self) -> Result<*mut c_void> {
        Call::run("Foreign::cublas", |call| {
            if let Some(handle) = self.cublas.get() {
                return Ok(handle);
            }
            let queue = self.lent_queue()?;
            let make = || self.allocate(call, queue.cublas_workspace_bytes()?);
            let workspace = self.stream.core.shared_workspace(make)?;
            // SAFETY: this operation writes the workspace, and the handle is lent for no longer.
            let handle = unsafe { queue.raw_cublas(self.take(workspace)?)? };
            self.cublas.set(Some(handle));
            Ok(handle)
        })
    }

    /// A `cublasLtHandle_t`, whose calls take the [stream](Self::stream) as an argument.
    #[track_caller]
    pub fn cublas_lt(&self) -> Result<*mut c_void> {
        Call::run("Foreign::cublas_lt", |_| self.queue()?.raw_cublas_lt())
    }

    /// A `cudnnHandle_t` on the stream, where it must stay.
    #[track_caller]
    pub fn cudnn(&self) -> Result<*mut c_void> {
        Call::run("Foreign::cudnn", |_| self.lent_queue()?.raw_cudnn())
    }

    /// A `cudnnOpTensorDescriptor_t` that adds in `f32` and does not propagate NaN.
    /// [`Stream::add_broadcast`] does what it is for, on every device.
    #[track_caller]
    pub fn sum_descriptor(&self) -> Result<*mut c_void> {
        Call::run("Foreign::sum_descriptor", |_| self.queue()?.raw_sum_descriptor())
    }

    fn queue(&self) -> Outcome<&Queue> {
        self.submission().map(Submission::queue)
    }

    /// The queue, for a handle that gives its stream away.
    fn lent_queue(&self) -> Outcome<&Queue> {
        self.submission().map(Submission::lend_queue)
    }

    fn submission(&self) -> Outcome<&Submission<'_>> {
        match self.way {
            Way::Enqueues(submission) => Ok(submission),
            Way::OnHost { .. } => Err(unsupported("this needs a CUDA device")),
        }
    }

    fn allocate(&self, call: Call, bytes: usize) -> Outcome<Arc<Buffer>> {
        if bytes > isize::MAX as usize {
            return Err(invalid("scratch size", format!("{bytes} bytes overflow")));
        }
        let _allowed = InsideOperation::leave();
        let (stream, device) = (&self.stream.core, self.stream.core.device());
        let new = |user| Buffer::new(call, device, Space::Device, bytes, user);
        let Way::OnHost { earlier, .. } = self.way else { return stream.allocate(call, bytes) };
        match new(User::HostAtOnce) {
            Err(cause) if matches!(*cause, ErrorKind::OutOfMemory { .. }) => {
                device.wait(earlier).and_then(|()| new(User::HostAtOnce))
            }
            outcome => outcome,
        }
    }

    /// Keeps `buffer` for this operation's work, and returns its address.
    fn take(&self, buffer: Arc<Buffer>) -> Outcome<usize> {
        match self.way {
            Way::Enqueues(submission) => {
                let _allowed = InsideOperation::leave();
                submission.add_scratch(&buffer)
            }
            Way::OnHost { scratch, .. } => {
                let address = buffer.address(User::HostAtOnce);
                scratch.borrow_mut().push(buffer);
                address
            }
        }
    }
}

impl fmt::Debug for Foreign<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Foreign({:?})", self.stream)
    }
}
