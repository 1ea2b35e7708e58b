//! What is kept about one operation, range or change in memory. Times are those of
//! [`now`](super::now).

use std::sync::Arc;

use crate::base::config::DeviceSelector;
use crate::base::error::Place;
use crate::base::memory::Space;
use crate::order::{Rule, Stamp};

const LONGEST_NAME: usize = 200;

/// The part of a user's name that is kept.
pub(crate) fn shorten(name: &str) -> &str {
    name.char_indices().nth(LONGEST_NAME).map_or(name, |(end, _)| &name[..end])
}

/// The device that a record comes from. Two openings of the same hardware have different numbers.
pub(crate) struct Source {
    pub number: usize,
    pub id: DeviceSelector,
    pub name: String,
}

/// An operation, as it was issued.
pub(crate) struct Subject {
    pub name: Box<str>,
    pub location: Place,
    pub stamp: Stamp,
    pub stream: Arc<str>,
    /// Whether it does nothing but wait, as a fork or a join.
    pub only_orders: bool,
    /// If it belongs to a run that repeats, the number of that run's first operation.
    pub run: Option<u64>,
    pub waits: Vec<Wait>,
}

/// A wait that was enqueued before an operation.
pub(crate) struct Wait {
    pub producer: Stamp,
    /// The conflict and the array that it is on, unless the program asked for the wait.
    pub cause: Option<(Rule, String)>,
}

pub(crate) struct Operation {
    pub source: Arc<Source>,
    pub subject: Subject,
    /// The ranges that it was issued within, outermost first.
    pub ranges: Vec<Arc<Range>>,
    pub start: u64,
    pub end: u64,
}

pub(crate) struct Range {
    pub source: Arc<Source>,
    pub name: String,
    pub start: u64,
}

pub(crate) struct Sample {
    pub source: Arc<Source>,
    pub space: Space,
    pub time: u64,
    pub live: usize,
    pub cached: usize,
}
