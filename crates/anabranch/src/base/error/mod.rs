//! The error type of every device call.

mod call;
mod cause;
mod fault;
mod kind;
mod mistake;
mod place;

use std::fmt;
use std::panic::Location;

pub(crate) use call::{Call, Label};
pub(crate) use cause::{Cause, Outcome, check_len, invalid, system, unsupported};
pub(crate) use fault::Fault;
pub use kind::ErrorKind;
pub use mistake::KernelMistake;
pub use place::Caller;
pub(crate) use place::Place;

/// The result of a device call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failed call: what went wrong, in which call, and where the program made it.
#[derive(Clone)]
pub struct Error {
    kind: Cause,
    call: Call,
    /// The name of the graph's node that failed, and where the program issued that.
    node: Option<Box<(Box<str>, Place)>>,
}

impl Error {
    /// An error of your own, to return from a capture or from foreign code.
    #[track_caller]
    pub fn other(message: impl fmt::Display) -> Self {
        Call::new("Error::other").blame(Box::new(ErrorKind::Other { message: message.to_string() }))
    }

    /// What went wrong.
    pub fn kind(&self) -> &ErrorKind {
        &self.kind
    }

    /// The name of the Anabranch call that failed, such as `"copy"`.
    pub fn operation(&self) -> &'static str {
        self.call.name
    }

    /// Where the program made that call.
    pub fn location(&self) -> &'static Location<'static> {
        self.call.location.in_rust
    }

    #[cold]
    pub(crate) fn in_node(self, node: Option<(&str, Place)>) -> Self {
        Self { node: node.map(|(name, location)| Box::new((name.into(), location))), ..self }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Call { name, location } = self.call;
        write!(f, "`{name}` at {location}")?;
        if let Some((name, location)) = self.node.as_deref() {
            write!(f, ", in the node `{name}` from {location}")?;
        }
        write!(f, ": {}", self.kind)
    }
}

// `unwrap` and `main` print this form, and a compiler's log is unreadable once escaped.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl std::error::Error for Error {}
