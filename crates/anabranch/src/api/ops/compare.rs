//! Comparing an array with host data.

use crate::api::array::AsView;
use crate::api::stream::Stream;
use crate::base::error::{Result, check_len};
use crate::base::number::Number;

/// How much is downloaded at a time.
const PIECE: usize = 4 << 20;

/// How an array differs from host data, computed in `f64`. Two NaNs count as equal, as do two equal
/// infinities; one NaN makes the sums NaN, and is the worst difference.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Comparison {
    /// The sum of the squared differences.
    pub sum_of_squares: f64,
    /// The root of their mean, or 0 if there are no elements.
    pub rms: f64,
    /// The first of the largest differences, if there are any.
    pub worst: Option<Mismatch>,
}

/// An element that differs.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Mismatch {
    /// Its index.
    pub index: usize,
    /// Its value in the array.
    pub actual: f64,
    /// Its value on the host.
    pub expected: f64,
}

impl Mismatch {
    fn distance(&self) -> f64 {
        (self.actual - self.expected).abs()
    }
}

impl Stream {
    /// Compares an array with `expected`, and blocks until that is done.
    #[track_caller]
    pub fn compare<T: Number>(&self, array: &impl AsView<T>, expected: &[T]) -> Result<Comparison> {
        self.enter_uncaptured("compare", |call| {
            let array = array.as_view();
            check_len("the host data", array.len(), expected.len())?;
            let mut result = Comparison::default();
            let mut landing = vec![T::zeroed(); expected.len().min(PIECE)];
            for (start, expected) in (0..).step_by(PIECE).zip(expected.chunks(PIECE)) {
                let actual = &mut landing[..expected.len()];
                self.download_from(call, array.part(start..start + actual.len())?, actual)?;
                for (index, (&actual, &expected)) in (start..).zip(actual.iter().zip(expected)) {
                    let one =
                        Mismatch { index, actual: actual.widen(), expected: expected.widen() };
                    if actual == expected || (one.actual.is_nan() && one.expected.is_nan()) {
                        continue;
                    }
                    result.sum_of_squares += one.distance().powi(2);
                    if result
                        .worst
                        .is_none_or(|worst| one.distance().total_cmp(&worst.distance()).is_gt())
                    {
                        result.worst = Some(one);
                    }
                }
            }
            result.rms = (result.sum_of_squares / expected.len().max(1) as f64).sqrt();
            Ok(result)
        })
    }
}
