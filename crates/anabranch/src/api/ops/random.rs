//! Random fills.

use crate::api::array::{Array, AsViewMut, ViewMut};
use crate::api::stream::Stream;
use crate::backend::{Builtin, Operation, Scalar};
use crate::base::error::{Call, Outcome, Result, invalid};

/// A Philox4x32-10 generator, for any stream of the device that made it.
///
/// Its position is kept on the device. So each replay of a graph draws fresh numbers, the same ones
/// that eager calls would. A fill moves it on by the number of elements, rounded up to four.
#[derive(Debug)]
pub struct Rng {
    key: u64,
    counter: Array<u64>,
}

impl Stream {
    /// A generator at the start of the sequence that `key` chooses.
    #[track_caller]
    pub fn rng(&self, key: u64) -> Result<Rng> {
        self.enter("rng", |call| Ok(Rng { key, counter: self.filled(call, 1, 0)? }))
    }

    /// Fills with multiples of 2⁻²⁴ in (0, 1]. The bits are the same on every device.
    #[track_caller]
    pub fn uniform(&self, rng: &mut Rng, to: &mut impl AsViewMut<f32>) -> Result<()> {
        self.enter("uniform", |call| self.draw(call, rng, to.as_view_mut(), None))
    }

    /// Fills with normal numbers, by the Box–Muller transform. Devices agree up to rounding.
    #[track_caller]
    pub fn normal(
        &self,
        rng: &mut Rng,
        to: &mut impl AsViewMut<f32>,
        mean: f32,
        deviation: f32,
    ) -> Result<()> {
        self.enter("normal", |call| {
            if !(mean.is_finite() && deviation.is_finite() && deviation >= 0.0) {
                let reason = format!(
                    "mean {mean} and deviation {deviation} must be finite, the latter not negative"
                );
                return Err(invalid("distribution", reason));
            }
            self.draw(call, rng, to.as_view_mut(), Some([mean, deviation]))
        })
    }

    fn draw(
        &self,
        call: Call,
        rng: &mut Rng,
        to: ViewMut<f32>,
        normal: Option<[f32; 2]>,
    ) -> Outcome {
        let (key, len) = (rng.key, to.len());
        if len == 0 {
            return Ok(());
        }
        let fill = Operation::Builtin(Builtin::Random {
            key,
            normal: normal.map(|pair| pair.map(Scalar)),
            len,
        });
        // SAFETY: the work writes the two accesses.
        unsafe { self.core.submit(call, &fill, &[rng.counter.view_mut().write(), to.write()]) }
    }
}
