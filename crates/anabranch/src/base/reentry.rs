//! Keeps code that runs within an operation from calling back into a device.

use std::cell::Cell;

use super::error::{Outcome, unsupported};

thread_local! {
    static INSIDE: Cell<bool> = const { Cell::new(false) };
}

/// Marks this thread as running users' code within an operation, from where using a device would
/// deadlock or break the driver's rules.
pub(crate) struct InsideOperation(bool);

impl InsideOperation {
    pub fn enter() -> Self {
        Self(INSIDE.replace(true))
    }

    /// Lifts the mark until the result is dropped, for what the library does on that code's behalf.
    pub fn leave() -> Self {
        Self(INSIDE.replace(false))
    }

    #[inline]
    pub fn refuse() -> Outcome {
        match INSIDE.get() {
            true => Err(unsupported(
                "foreign code, host functions and a host function's rayon jobs cannot use a device",
            )),
            false => Ok(()),
        }
    }
}

impl Drop for InsideOperation {
    fn drop(&mut self) {
        INSIDE.set(self.0);
    }
}
