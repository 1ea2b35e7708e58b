//! Arithmetic on each element of one array.

use bytemuck::Pod;

use crate::api::array::{Array, AsView, AsViewMut, View, ViewMut};
use crate::api::stream::{Pending, Stream};
use crate::backend::{Builtin, Numbers, Operation};
use crate::base::error::{Call, Outcome, Result};
use crate::base::number::Number;

impl Stream {
    /// A new array of zeros.
    #[track_caller]
    pub fn zeros<T: Pod>(&self, len: usize) -> Result<Array<T>> {
        self.enter("zeros", |call| self.filled(call, len, T::zeroed()))
    }

    /// A new array of `len` copies of `value`.
    #[track_caller]
    pub fn full<T: Pod>(&self, len: usize, value: T) -> Result<Array<T>> {
        self.enter("full", |call| self.filled(call, len, value))
    }

    /// Sets every byte to zero.
    #[track_caller]
    pub fn zero<T: Pod>(&self, to: &mut impl AsViewMut<T>) -> Result<()> {
        self.enter("zero", |call| self.fill_with(call, to.as_view_mut(), T::zeroed()))
    }

    /// Sets every element to `value`.
    #[track_caller]
    pub fn fill<T: Pod>(&self, to: &mut impl AsViewMut<T>, value: T) -> Result<()> {
        self.enter("fill", |call| self.fill_with(call, to.as_view_mut(), value))
    }

    /// Sets element `i` to `base + i`. Integers wrap. Floats are summed in `f64`, then rounded.
    #[track_caller]
    pub fn sequence<T: Number>(&self, to: &mut impl AsViewMut<T>, base: T) -> Result<()> {
        let base = base.to_raw();
        self.enter("sequence", |call| {
            self.update(call, to.as_view_mut(), |to| Builtin::Sequence { to, base })
        })
    }

    /// Adds `value` to every element. Integers wrap.
    #[track_caller]
    pub fn add_scalar<T: Number>(&self, to: &mut impl AsViewMut<T>, value: T) -> Result<()> {
        let value = value.to_raw();
        self.enter("add_scalar", |call| {
            self.update(call, to.as_view_mut(), |to| Builtin::Add { to, value })
        })
    }

    /// The least element, found on the device: `None` if there are none, and NaN if any is NaN.
    /// −0 counts as less than +0.
    #[track_caller]
    pub fn min<T: Number>(&self, of: &impl AsView<T>) -> Result<Pending<Option<T>>> {
        self.enter_uncaptured("min", |call| self.extreme(call, of.as_view(), false))
    }

    /// The greatest element, by the rules of [`min`](Self::min).
    #[track_caller]
    pub fn max<T: Number>(&self, of: &impl AsView<T>) -> Result<Pending<Option<T>>> {
        self.enter_uncaptured("max", |call| self.extreme(call, of.as_view(), true))
    }

    pub(super) fn filled<T: Pod>(&self, call: Call, len: usize, value: T) -> Outcome<Array<T>> {
        let mut array = self.allocate(call, len)?;
        self.fill_with(call, array.view_mut(), value)?;
        Ok(array)
    }

    fn update<T: Number>(
        &self,
        call: Call,
        to: ViewMut<T>,
        work: impl FnOnce(Numbers) -> Builtin,
    ) -> Outcome {
        let (kind, len) = (T::KIND, to.len());
        if len == 0 {
            return Ok(());
        }
        let operation = Operation::Builtin(work(Numbers { kind, len }));
        // SAFETY: the work touches these numbers alone, which are the one access.
        unsafe { self.core.submit(call, &operation, &[to.write()]) }
    }

    fn extreme<T: Number>(
        &self,
        call: Call,
        of: View<T>,
        greatest: bool,
    ) -> Outcome<Pending<Option<T>>> {
        let (kind, len) = (T::KIND, of.len());
        let mut key = self.allocate::<u64>(call, len.min(1))?;
        if len > 0 {
            let search =
                Operation::Builtin(Builtin::Extreme { of: Numbers { kind, len }, greatest });
            // SAFETY: the work reads the first access and writes the second.
            unsafe { self.core.submit(call, &search, &[of.read(), key.view_mut().write()])? };
        }
        self.fetch(call, key.view(), move |key| {
            Ok(key.first().map(|&key| T::from_key(key, greatest)))
        })
    }
}
