//! Where in the user's program an error or an operation comes from.

use super::{Cause, Error, Outcome, Place, Result};

/// A public call and the place in the user's program that made it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Call {
    pub name: &'static str,
    pub location: Place,
}

impl Call {
    #[track_caller]
    #[inline]
    pub fn new(name: &'static str) -> Self {
        Self { name, location: Place::of_caller() }
    }

    /// Runs the body of a public call, and blames its failure on that call.
    #[track_caller]
    #[inline]
    pub fn run<T>(name: &'static str, body: impl FnOnce(Call) -> Outcome<T>) -> Result<T> {
        let call = Self::new(name);
        body(call).map_err(|cause| call.blame(cause))
    }

    #[cold]
    pub fn blame(self, kind: Cause) -> Error {
        Error { kind, call: self, node: None }
    }

    /// A label for an operation that the user has named, such as a kernel.
    #[inline]
    pub fn labelled(self, name: &str) -> Label<'_> {
        Label { name, location: self.location }
    }
}

/// What graphs and traces call an operation, and where the program issued it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Label<'a> {
    pub name: &'a str,
    pub location: Place,
}

impl From<Call> for Label<'_> {
    #[inline]
    fn from(call: Call) -> Self {
        call.labelled(call.name)
    }
}
