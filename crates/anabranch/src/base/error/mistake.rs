//! The mistakes that a checked kernel can be caught in.

/// What a kernel did wrong, in an [`ErrorKind::KernelFault`](super::ErrorKind::KernelFault).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum KernelMistake {
    /// It read or wrote outside an operand or a variable.
    OutOfBounds,
    /// It wrote to an operand that was given by `&`, or to constant memory.
    ReadOnly,
    /// It used an address that is not a multiple of the size of the access.
    Misaligned,
    /// Not all of its threads reached a barrier, or not all the named lanes a shuffle or vote.
    Barrier,
    /// An `assert` failed, or it ran a trap.
    Assertion,
    /// Anything else, such as a stack overflow or a call through a bad pointer.
    Other,
    /// Two of its threads touched the same bytes, one of them wrote, and nothing ordered the two.
    Race,
    /// A value that was never set decided a branch or an address, or a result that was computed from one
    /// reached the host.
    Unset,
}
