//! The CPU back end.

mod math;
