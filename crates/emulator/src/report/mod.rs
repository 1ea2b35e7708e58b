//! Tells the user of the program's mistakes.
//!
//! The core finds a mistake, `findings` puts it into words, and `output` prints it and files it as JSON.

mod findings;
mod output;
mod site;

pub use findings::*;
pub use output::say;
pub use site::{Site, object_of, within_call};
