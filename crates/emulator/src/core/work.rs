//! The kinds of work that an operation can do.

use std::cell::Cell;
use std::sync::Arc;
use std::time::Duration;

use super::conditional::Choice;
use super::copy::{Fill, Transfer};
use super::executable::Flat;
use super::history::Verb;
use super::job::Job;
use super::kernel::Launch;
use super::mappings::Unmapping;
use super::memory::{Allocation, Freed};
use super::region::Region;
use super::words::Words;
use super::{Error, Result, library, schedule};

/// A function of the program's that runs in the order of a stream.
#[derive(Clone, Copy)]
pub enum HostCall {
    /// A function and its argument. It is skipped once the device has failed.
    Function(unsafe extern "C" fn(usize), usize),
    /// A function, its stream and its last argument. It always runs, and is told the device's status.
    Callback(unsafe extern "C" fn(usize, i32, usize), usize, usize),
}

thread_local! {
    static IS_IN_HOST_CALL: Cell<bool> = const { Cell::new(false) };
}

/// Whether this thread is running a [`HostCall`], from which CUDA may not be used.
pub fn is_in_host_call() -> bool {
    IS_IN_HOST_CALL.get()
}

/// One piece of work. It can be run any number of times, as a node of a graph is.
#[derive(Clone)]
pub enum Work {
    /// Nothing. The operation only marks a point in the order.
    Marker,
    /// A kernel.
    Kernel(Arc<Launch>),
    /// A copy.
    Copy(Arc<Transfer>),
    /// A fill.
    Fill(Arc<Fill>),
    /// A function of the program's.
    Host(HostCall),
    /// A call of a library.
    Library(Arc<library::Routine>),
    /// A conditional node.
    Choice(Arc<Choice<Flat>>),
    /// The point from which stream-ordered memory may be used.
    Allocate(Arc<Allocation>),
    /// The point from which it may not.
    Free(Arc<Allocation>),
    /// The end of some mappings of virtual memory.
    Unmap(Arc<Unmapping>),
    /// Waits for words in memory, and writes of them.
    Words(Arc<Words>),
    /// Like a marker, but it keeps what a graph's launch needs alive until it is reached.
    Keep(Arc<dyn Send + Sync>),
}

/// How long work that cannot be waiting for the host may run before a call stops lingering for it.
pub const LONG_PATIENCE: Duration = Duration::from_secs(30);

impl Work {
    /// Whether it may touch memory that the host can touch too.
    pub(super) fn may_share_with_host(&self) -> bool {
        match self {
            Self::Kernel(launch) => launch.may_share_with_host(),
            Self::Copy(transfer) => transfer.shares_with_host(),
            Self::Fill(fill) => fill.shares_with_host(),
            Self::Library(routine) => routine.shares_with_host(),
            Self::Choice(choice) => choice.bodies.iter().any(Flat::may_share_with_host),
            _ => false,
        }
    }

    /// How long it may run before we take it to be waiting for something that the host has yet to do.
    pub(super) fn patience(&self) -> Duration {
        match self {
            Self::Kernel(launch) => launch.function.patience(),
            Self::Host(_) => Duration::from_millis(20),
            Self::Words(_) => Duration::from_millis(2),
            // Its body may wait for anything.
            Self::Choice(_) => Duration::from_millis(250),
            _ => LONG_PATIENCE,
        }
    }

    /// Whether the thread that issues it may as well run it, since it is short and cannot block.
    pub(super) fn is_brief(&self) -> bool {
        !matches!(
            self,
            Self::Kernel(_) | Self::Words(_) | Self::Host(_) | Self::Library(_) | Self::Choice(_)
        )
    }

    /// Does the work, or as much as is done on a device that has failed with `fault`.
    pub(super) fn run(&self, job: &mut Job, fault: Option<Error>) -> Result {
        let whole = |one: &Allocation| Region::new(one.address, one.bytes);
        match (self, fault) {
            (Self::Free(allocation), _) => {
                job.touch(allocation, whole(allocation), Verb::Free);
                allocation.retire(Freed::Operation(job.operation.clone()));
            }
            (Self::Unmap(unmapping), _) => return unmapping.run(job),
            (Self::Host(call @ HostCall::Callback(..)), _) | (Self::Host(call), None) => {
                call.run(job, fault);
            }
            (Self::Marker | Self::Keep(_), _) | (_, Some(_)) => {}
            (Self::Allocate(allocation), _) => {
                job.touch(allocation, whole(allocation), Verb::Allocate);
                if allocation.freed.lock().take().is_some() {
                    allocation.forget_contents();
                }
            }
            (Self::Kernel(launch), _) => return launch.run(job),
            (Self::Library(routine), _) => return routine.run(job),
            (Self::Choice(choice), _) => return choice.run(job),
            (Self::Words(words), _) => return words.run(job),
            (Self::Copy(transfer), _) => transfer.run(job),
            (Self::Fill(fill), _) => fill.run(job),
        }
        Ok(())
    }
}

impl HostCall {
    fn run(self, job: &mut Job, fault: Option<Error>) {
        // The function may tell other threads that the stream has come this far, and may wait for them.
        schedule::publish(&job.clock);
        job.follows_host = true;
        IS_IN_HOST_CALL.set(true);
        // SAFETY: the program gave the function with these arguments, to be called at this point.
        unsafe {
            match self {
                Self::Function(function, data) => function(data),
                Self::Callback(function, stream, data) => {
                    function(stream, fault.map_or(0, |error| error as i32), data);
                }
            }
        }
        IS_IN_HOST_CALL.set(false);
    }
}
