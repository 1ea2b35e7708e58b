//! The `anabranch` command.

mod dataset;
mod hub;
mod labels;
mod photo;

fn main() {}
