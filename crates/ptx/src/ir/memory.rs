//! Accesses to memory, with what PTX's memory model says of them.

use crate::types::{Space, Type};

#[derive(Clone, Copy, Debug)]
pub struct Access {
    /// `None` for a generic address.
    pub space: Option<Space>,
    pub offset: i64,
    /// Of one element.
    pub bytes: usize,
    pub is_signed: bool,
    pub ordering: Ordering,
    pub scope: Scope,
    /// Whether this is the store of an asynchronous copy, which lasts until its thread has waited for it.
    pub is_async: bool,
    /// Whether this is `ld.global.nc`, which assumes that nothing writes the memory while the kernel runs.
    pub is_non_coherent: bool,
}

/// Any access but a weak one is *strong*. Two strong accesses do not race if each is in the other's scope.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ordering {
    Weak,
    /// `volatile` counts as this too.
    Relaxed,
    Acquire,
    Release,
    AcquireRelease,
}

/// The threads with which an access or a fence synchronises. One launch is on one device, and has no clusters.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    Block,
    Device,
}

/// What an atomic makes of the old value and its two inputs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Update {
    Add(Type),
    Min(Type),
    Max(Type),
    And,
    Or,
    Xor,
    Exchange,
    CompareAndSwap,
    Increment,
    Decrement,
    /// So many threads arrive at an `mbarrier`, and perhaps leave it for good. The object's top bit is its
    /// phase, its upper word has the count that is expected, and its lower word the count that is pending.
    Arrive {
        drops: bool,
    },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Copies {
    /// Ends a group.
    Commit,
    /// Waits for all groups but so many of the latest.
    Wait(u32),
    /// Waits for all copies, in a group or not.
    WaitForAll,
}

impl Access {
    /// A weak access of this many bytes at a generic address.
    pub fn generic(bytes: usize) -> Self {
        Self {
            space: None,
            offset: 0,
            bytes,
            is_signed: false,
            ordering: Ordering::Weak,
            scope: Scope::Device,
            is_async: false,
            is_non_coherent: false,
        }
    }

    pub fn is_strong(&self) -> bool {
        self.ordering != Ordering::Weak
    }
}

impl Ordering {
    pub fn acquires(self) -> bool {
        matches!(self, Self::Acquire | Self::AcquireRelease)
    }

    pub fn releases(self) -> bool {
        matches!(self, Self::Release | Self::AcquireRelease)
    }
}
