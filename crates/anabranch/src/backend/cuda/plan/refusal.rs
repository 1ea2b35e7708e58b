//! Tells a candidate that cannot run from a failure that has another cause.
//!
//! A request keeps its plan for good. If a passing failure counted against the candidates, it would be
//! left with a poor one, or with the plain routine.

use std::ops::RangeInclusive;

use crate::backend::cuda::Queue;
use crate::base::error::{ErrorKind, Outcome};

/// How often a step is tried if its failure may pass.
const ATTEMPTS: usize = 3;
/// The driver's statuses for a capture that was disturbed.
const CAPTURE_ERRORS: RangeInclusive<i32> = 900..=908;
/// Parts of the names of the statuses by which the driver and the libraries reject a routine.
const REJECTIONS: [&str; 5] =
    ["NOT_SUPPORTED", "BAD_PARAM", "INVALID_VALUE", "MISMATCH", "OUT_OF_RESOURCES"];

/// The result of `step`, or `None` if the candidate is refused. Any other failure is an error.
pub(super) fn unless_refused<T>(
    queue: &Queue,
    step: impl Fn() -> Outcome<T>,
) -> Outcome<Option<T>> {
    let mut attempts = 0;
    loop {
        let cause = match step() {
            Ok(value) => return Ok(Some(value)),
            Err(cause) if queue.context.may_lack_memory(&cause) => return Err(cause),
            Err(cause) => cause,
        };
        // On a failed device everything fails.
        queue.context.fault.check().and_then(|()| queue.synchronize())?;
        attempts += 1;
        let may_repeat = attempts < ATTEMPTS;
        match &*cause {
            ErrorKind::LibraryUnavailable { .. } => {}
            ErrorKind::Driver { name, .. } if REJECTIONS.iter().any(|it| name.contains(it)) => {}
            // A library reports a disturbed capture as it does its own faults, which only differ by recurring.
            ErrorKind::Driver { function, .. } if is_of_a_library(function) && may_repeat => {
                continue;
            }
            ErrorKind::Driver { function, .. } if is_of_a_library(function) => {}
            ErrorKind::Driver { code, .. } if CAPTURE_ERRORS.contains(code) && may_repeat => {
                continue;
            }
            _ => return Err(cause),
        }
        log::trace!("a candidate is refused: {cause}");
        return Ok(None);
    }
}

fn is_of_a_library(function: &str) -> bool {
    function.starts_with("cublas") || function.starts_with("cudnn")
}
