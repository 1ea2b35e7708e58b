//! The place of a call in the user's source, which may be in another language.

use std::cell::Cell;
use std::fmt;
use std::panic::Location;

thread_local! {
    static CALLER: Cell<Option<&'static Caller>> = const { Cell::new(None) };
}

/// A place in a program of another language. A binding uses it so that errors, traces and reports name that
/// place, and not the binding's own line.
///
/// ```
/// use anabranch::{Caller, Error};
///
/// let caller = Box::leak(Box::new(Caller::new("engine.py:42")));
/// assert!(caller.run(|| Error::other("no")).to_string().contains("at engine.py:42"));
/// ```
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Caller(String);

impl Caller {
    /// `place` is shown as it is.
    pub fn new(place: impl Into<String>) -> Self {
        Self(place.into())
    }

    /// Runs `body`, whose calls on this thread count as made from this place.
    #[inline]
    pub fn run<R>(&'static self, body: impl FnOnce() -> R) -> R {
        struct Restore(Option<&'static Caller>);
        impl Drop for Restore {
            fn drop(&mut self) {
                CALLER.set(self.0);
            }
        }
        let _restore = Restore(CALLER.replace(Some(self)));
        body()
    }
}

/// Where a call was made. It displays as its [`Caller`], if it has one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Place {
    pub in_rust: &'static Location<'static>,
    caller: Option<&'static Caller>,
}

impl Place {
    #[track_caller]
    #[inline]
    pub fn of_caller() -> Self {
        Self { in_rust: Location::caller(), caller: CALLER.get() }
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.caller {
            Some(Caller(place)) => f.write_str(place),
            None => self.in_rust.fmt(f),
        }
    }
}
