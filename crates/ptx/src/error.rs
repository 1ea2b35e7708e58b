//! Why a kernel is refused, or fails as it runs.

/// Why a module or one of its kernels cannot be loaded.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum LoadError {
    /// The text is not PTX.
    #[error("{place}: {reason}")]
    Malformed {
        /// The line.
        place: String,
        /// What is wrong there.
        reason: String,
    },
    /// The text may be sound, but has something that this machine lacks, or is past a limit.
    #[error("{place}: {reason}")]
    Unsupported {
        /// The line.
        place: String,
        /// What is lacking.
        reason: String,
    },
    /// No entry point has the name.
    #[error("the code has no kernel named {0}")]
    NoSuchKernel(String),
}

/// A [`LoadError`] that has no place yet.
#[derive(Clone, Debug)]
pub(crate) struct Refusal {
    pub is_malformed: bool,
    pub reason: String,
}

pub(crate) type Checked<T = ()> = Result<T, Refusal>;

pub(crate) fn malformed<T>(reason: impl Into<String>) -> Checked<T> {
    Err(Refusal { is_malformed: true, reason: reason.into() })
}

/// `what` is a noun.
pub(crate) fn unsupported<T>(what: impl std::fmt::Display) -> Checked<T> {
    Err(Refusal { is_malformed: false, reason: format!("{what} is not supported on the CPU") })
}

/// Fails if there are more than `limit` of `what`.
pub(crate) fn at_most(count: usize, limit: usize, what: &str) -> Checked {
    if count <= limit {
        return Ok(());
    }
    Err(Refusal { is_malformed: false, reason: format!("the limit on {what} is {limit}") })
}

impl Refusal {
    pub fn at(self, place: String) -> LoadError {
        let Self { is_malformed, reason } = self;
        match is_malformed {
            true => LoadError::Malformed { place, reason },
            false => LoadError::Unsupported { place, reason },
        }
    }

    pub fn at_line(self, line: u32) -> LoadError {
        self.at(format!("PTX line {line}"))
    }
}

/// A kernel's mistake.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}, in thread {thread:?} of block {block:?}, at {place}{sequel}")]
pub struct Fault {
    /// The kind of mistake.
    pub kind: FaultKind,
    /// What the thread did.
    pub message: String,
    /// The parameter whose memory it meant, counted from 0.
    pub parameter: Option<usize>,
    /// The place of the access, in bytes from the start of that array or variable.
    pub offset: Option<i64>,
    /// The address of that array or variable if it is in global memory, or else the address that is in none.
    pub address: Option<usize>,
    /// `blockIdx`.
    pub block: [u32; 3],
    /// `threadIdx`.
    pub thread: [u32; 3],
    /// The line of the source if the PTX records it, and otherwise that of the PTX.
    pub place: String,
    /// The line of the other access of a race, or of the read that gave an unset value.
    pub other: Option<String>,
    /// The rest of the description: the other access, and what is probably missing.
    pub sequel: String,
}

/// The kinds of [`Fault`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum FaultKind {
    /// An access outside the memory that the thread may use.
    OutOfBounds,
    /// A write to memory that may only be read.
    ReadOnly,
    /// An address that is not a multiple of the size of the access.
    Misaligned,
    /// A barrier, shuffle or vote that not all of its threads reach.
    Barrier,
    /// Two threads touch the same bytes, one of them writes, and nothing orders them.
    Race,
    /// A value that was never set decides a branch or an address.
    Unset,
    /// A failed `assert`, or a trap.
    Assertion,
    /// A call or an indirect branch to no fitting target, or a limit that was passed.
    Other,
}
