//! The private interface to the two back ends.

mod cpu;
