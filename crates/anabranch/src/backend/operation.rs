//! An operation as a value.

use std::fmt;
use std::ops::Deref;
use std::sync::Arc;

use super::{
    Backend, Builtin, Captured, Collective, DeclaredBlocks, Event, Executable, Extent, Flag,
    Launch, Member, Plan, Timer,
};
use crate::base::error::{ErrorKind, Fault, Outcome};
use crate::base::panic::contain;
use crate::base::reentry::InsideOperation;
use crate::order::{Bits, Stamp};

/// All that a queue can be asked to do.
///
/// An operation holds no address of an array. It comes with a list of operands, in the order that
/// each variant states, and is given their addresses when it is enqueued. So the same value can be
/// enqueued again on other memory, and two passes of a loop give equal values.
#[derive(Clone, Debug, PartialEq)]
#[expect(clippy::large_enum_variant, reason = "a launch must not allocate")]
pub(crate) enum Operation {
    /// Does no work, but takes its place in the order of the stream and of its operands.
    Nothing,
    /// Does no work, but comes after an operation on another of this device's timelines. The runtime
    /// enqueues that wait, as it does those that operands call for.
    After(Stamp),
    /// Holds later work until an event of another device has happened.
    WaitForEvent(RemoteEvent),
    /// Holds later work until the flag has been raised. Its operand, if any, is the flag's memory.
    WaitForFlag(Shared<Flag>),
    /// Raises a flag that another device waits for. If this device has failed, it first passes that
    /// on to the other's fault. Only a device that runs on the host can do this.
    RaiseFlag(Shared<Flag>, Shared<Fault>),
    /// Has a timer of this device note when the queue comes here.
    RecordTime(Shared<Timer>),
    /// Copies from the first operand to the second.
    Copy {
        bytes: usize,
        both_pinned: bool,
        /// How far into its array the source starts, for reports.
        offset: usize,
    },
    Builtin(Builtin),
    Launch(Launch),
    /// A matrix product, a convolution or attention. The operands are those of the plan's
    /// [problem](super::Problem::operands), and then its workspace if it has one.
    Library {
        plan: Plan,
        alpha: Scalar,
        beta: Scalar,
        blocks: Option<Shared<Vec<DeclaredBlocks>>>,
    },
    /// The first operand orders the member's work. The input starts `offsets[0]` bytes into the
    /// second, and the result `offsets[1]` bytes into the last. The smaller of those two may be
    /// this rank's part of the larger.
    Collective {
        member: Shared<dyn AsRef<Member> + Send + Sync>,
        call: Collective,
        offsets: [usize; 2],
    },
    HostFunction(Shared<HostFunction>),
    /// Runs a graph, whose nodes have their addresses already.
    Replay(Shared<Executable>),
    /// What foreign code enqueued in a capture. It can only be a node of a graph.
    Foreign(Shared<Captured>),
}

impl Operation {
    /// `body` gets the addresses of the operands. If it fails, so does the device.
    ///
    /// `given` describes the first operands, which are those that a user's code gets.
    pub fn host_function(
        name: &str,
        given: Vec<Extent>,
        body: impl Fn(&[usize]) -> Outcome + Send + Sync + 'static,
    ) -> Self {
        let function = HostFunction { name: name.into(), given, body: Arc::new(body) };
        Self::HostFunction(Shared::new(function))
    }

    /// The number by which the user knows an operand.
    pub fn parameter_of(&self, operand: usize) -> usize {
        match self {
            Self::Launch(launch) => launch.arguments.argument_of(operand),
            _ => operand,
        }
    }

    /// Whether a graph can hold the operation. The others only order or time streams, which a graph has none of.
    #[inline]
    pub fn can_be_captured(&self) -> bool {
        !matches!(
            self,
            Self::Nothing
                | Self::After(_)
                | Self::WaitForEvent(_)
                | Self::WaitForFlag(_)
                | Self::RaiseFlag(..)
                | Self::RecordTime(_)
        )
    }

    /// Whether it may hold up its queue until the host, another device or another rank does something.
    #[inline]
    pub fn may_block(&self) -> bool {
        match self {
            Self::WaitForEvent(_)
            | Self::WaitForFlag(_)
            | Self::Collective { .. }
            | Self::HostFunction(_)
            | Self::Foreign(_) => true,
            Self::Replay(graph) => graph.0.1.may_block,
            _ => false,
        }
    }

    /// Whether it is a host function, or a graph that has one.
    pub fn runs_host_function(&self) -> bool {
        match self {
            Self::HostFunction(_) => true,
            Self::Replay(graph) => graph.0.1.runs_host_function,
            _ => false,
        }
    }

    /// Whether the operation may be enqueued again after a failure, which may have come part-way through it.
    pub fn can_be_retried(&self, cause: &ErrorKind) -> bool {
        match *self {
            Self::Copy { .. } | Self::Builtin(_) | Self::Launch(_) | Self::Replay(_) => true,
            // With `beta`, a second attempt could add to the result twice. But the making of a library's handle comes
            // before any write, so a failure there is safe to retry.
            Self::Library { beta, .. } => {
                beta.0 == 0.0
                    || matches!(cause, ErrorKind::Driver { function: "cublasLtCreate", .. })
            }
            _ => false,
        }
    }
}

/// A number in an operation. Two are equal only if their bits are, unlike 0 and −0.
#[derive(Clone, Copy, Debug)]
#[repr(transparent)]
pub(crate) struct Scalar(pub f32);

impl PartialEq for Scalar {
    fn eq(&self, other: &Self) -> bool {
        self.0.to_bits() == other.0.to_bits()
    }
}

/// An object that operations refer to. Two handles are equal if they name the same object.
pub(crate) struct Shared<T: ?Sized>(pub Arc<T>);

impl<T> Shared<T> {
    pub fn new(value: T) -> Self {
        Self(Arc::new(value))
    }
}

impl<T: ?Sized> Clone for Shared<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T: ?Sized> Deref for Shared<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T: ?Sized> PartialEq for Shared<T> {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl<T: ?Sized> fmt::Debug for Shared<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:p}", Arc::as_ptr(&self.0).cast::<()>())
    }
}

/// A recorded event of another device. If that device fails, so does the one that waits for it.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct RemoteEvent {
    pub(super) event: Shared<dyn AsRef<Event> + Send + Sync>,
    /// Present if the other device has failed, or may yet, in a way that the event does not report.
    pub(super) fault: Option<Shared<Fault>>,
}

impl RemoteEvent {
    /// `event` belongs to `source`, and is not recorded again while this has it.
    pub fn new(source: &Backend, event: Arc<dyn AsRef<Event> + Send + Sync>) -> Self {
        let fault = source.fault();
        let may_fail = fault.may_be_set_later() || fault.check().is_err();
        Self { event: Shared(event), fault: may_fail.then(|| Shared::new(fault.clone())) }
    }

    pub(super) fn event(&self) -> &Event {
        (*self.event).as_ref()
    }

    pub(super) fn check_source(&self) -> Outcome {
        self.fault.as_ref().map_or(Ok(()), |fault| fault.check())
    }
}

/// Makes slices of the operands at these addresses, and calls the user's function with them.
type HostBody = dyn Fn(&[usize]) -> Outcome + Send + Sync;

/// A user's function, which runs on a host thread when its turn comes.
#[derive(Clone)]
pub(crate) struct HostFunction {
    pub(super) name: Box<str>,
    pub(super) given: Vec<Extent>,
    body: Arc<HostBody>,
}

impl HostFunction {
    /// The same function, with other blocks for an operand that is paged.
    pub fn with_blocks(&self, operand: usize, used: &Arc<Bits>, written: &Arc<Bits>) -> Self {
        let mut function = self.clone();
        if let Some(Extent { is_written, blocks: Some((_, blocks)), .. }) =
            function.given.get_mut(operand)
        {
            *blocks = Arc::clone(if *is_written { written } else { used });
        }
        function
    }

    /// # Safety
    /// The operation is running, and `at` holds the addresses of its operands.
    pub(super) unsafe fn call(&self, at: &[usize]) -> Outcome {
        let _inside = InsideOperation::enter();
        let mut outcome = Ok(());
        contain(&self.name, || outcome = (self.body)(at)).and(outcome)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn operations_are_equal_if_they_do_the_same_with_the_same_objects() {
        let copy = |bytes| Operation::Copy { bytes, both_pinned: false, offset: 0 };
        assert_eq!(copy(4), copy(4));
        assert_ne!(copy(4), copy(8));

        let function = || Operation::host_function("f", Vec::new(), |_| Ok(()));
        let one = function();
        assert_eq!(one, one.clone());
        assert_ne!(one, function());
    }
}
