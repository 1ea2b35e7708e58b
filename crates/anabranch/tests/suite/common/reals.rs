//! Checks of floating-point results against references in `f64`.

use anabranch::{Array, Float, Result, Stream, bf16, f16};

pub trait Real: Float {
    const NAME: &str;
    /// The relative error allowed in a result whose inputs were exact.
    const TOLERANCE: f64;

    fn narrow(value: f64) -> Self;
    fn wide(self) -> f64;
}

macro_rules! reals {
    ($($type:ty, $tolerance:expr, $narrow:expr;)*) => {$(
        impl Real for $type {
            const NAME: &str = stringify!($type);
            const TOLERANCE: f64 = $tolerance;

            fn narrow(value: f64) -> Self {
                $narrow(value)
            }
            fn wide(self) -> f64 {
                self.into()
            }
        }
    )*};
}

reals! {
    f32, 2e-5, |value| value as f32;
    f16, 2e-3, f16::from_f64;
    bf16, 1.6e-2, bf16::from_f64;
}

/// Numbers in [-1, 1) that `T` holds exactly.
pub fn noise<T: Real>(len: usize, seed: u64) -> Vec<f64> {
    let mut state = seed;
    let next = |_| {
        state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        T::narrow((state >> 11) as f64 / (1u64 << 52) as f64 - 1.0).wide()
    };
    (0..len).map(next).collect()
}

pub fn upload<T: Real>(stream: &Stream, values: &[f64]) -> Array<T> {
    stream.array_from(&values.iter().map(|&value| T::narrow(value)).collect::<Vec<_>>()).unwrap()
}

pub fn download<T: Real>(stream: &Stream, array: &Array<T>) -> Result<Vec<f64>> {
    Ok(stream.to_vec(array)?.wait()?.into_iter().map(T::wide).collect())
}

/// The cases of a table that failed, so that one run shows them all.
#[derive(Default)]
#[must_use]
pub struct Failures {
    cases: usize,
    lines: Vec<String>,
}

impl Failures {
    /// Each element must be within `tolerance` of its own size plus the typical size.
    pub fn compare(&mut self, case: &str, found: Result<Vec<f64>>, wanted: &[f64], tolerance: f64) {
        let finite = wanted.iter().filter(|value| value.is_finite());
        let typical = (finite.map(|value| value * value).sum::<f64>() / wanted.len() as f64).sqrt();
        let problem = found.map_or_else(
            |error| Some(error.to_string()),
            |found| {
                assert_eq!(found.len(), wanted.len(), "{case}");
                let close = |&at: &usize| {
                    (found[at] - wanted[at]).abs() <= tolerance * (typical + wanted[at].abs())
                        || (found[at].is_nan() && wanted[at].is_nan())
                };
                let wrong: Vec<_> = (0..found.len()).filter(|at| !close(at)).collect();
                wrong.first().map(|&at| {
                    let (count, len) = (wrong.len(), found.len());
                    format!("{count} of {len} wrong: [{at}] is {}, not {}", found[at], wanted[at])
                })
            },
        );
        self.cases += 1;
        self.lines.extend(problem.map(|problem| format!("{case}: {problem}")));
    }

    #[track_caller]
    pub fn assert_none(self) {
        let Self { cases, lines } = self;
        assert!(cases > 0);
        assert!(lines.is_empty(), "{} of {cases} cases failed:\n{}", lines.len(), lines.join("\n"));
    }
}
