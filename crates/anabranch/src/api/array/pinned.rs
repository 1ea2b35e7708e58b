//! Host memory that the device can reach.

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use bytemuck::Pod;

use super::{AsView, AsViewMut, View, ViewMut, size_in_bytes, view};
use crate::api::device::Device;
use crate::base::error::{Call, Outcome, Result};
use crate::base::memory::{slice, slice_mut};
use crate::runtime::{Buffer, HostGuard, HostUse};
use crate::transfer;

/// Elements in pooled, page-locked host memory. Copies to and from it never block the host, and
/// kernels can use it directly.
///
/// The host is ordered like a stream: [`read`](Self::read) and [`write`](Self::write) wait for the
/// conflicting work that was issued before them. From the call until its guard is dropped, new
/// conflicting work is refused with [`HostBorrowed`](crate::ErrorKind::HostBorrowed).
pub struct PinnedArray<T> {
    buffer: Arc<Buffer>,
    len: usize,
    _elements: PhantomData<fn() -> T>,
}

view::owner!(PinnedArray);

impl<T> PinnedArray<T> {
    /// `buffer` is pinned, and has the size and alignment of `len` elements.
    pub(super) fn of(buffer: Arc<Buffer>, len: usize) -> Self {
        Self { buffer, len, _elements: PhantomData }
    }

    #[inline]
    pub(super) fn parts(&self) -> (&Arc<Buffer>, usize) {
        (&self.buffer, self.len)
    }
}

impl Device {
    /// A pinned array whose contents are unspecified, but safe to read.
    #[track_caller]
    pub fn pinned<T: Pod>(&self, len: usize) -> Result<PinnedArray<T>> {
        self.enter("pinned", |call| PinnedArray::new(call, self, len))
    }

    /// A pinned array that holds a copy of `values`.
    #[track_caller]
    pub fn pinned_from<T: Pod>(&self, values: &[T]) -> Result<PinnedArray<T>> {
        self.enter("pinned_from", |call| {
            let mut array = PinnedArray::new(call, self, values.len())?;
            array.borrow_mut()?.copy_from_slice(values);
            Ok(array)
        })
    }
}

impl<T: Pod> PinnedArray<T> {
    pub(crate) fn new(call: Call, device: &Device, len: usize) -> Outcome<Self> {
        let buffer = transfer::pinned_buffer(call, &device.core, size_in_bytes::<T>(len)?)?;
        Ok(Self::of(buffer, len))
    }

    /// Waits for pending writes, then lends the elements to the host.
    #[track_caller]
    pub fn read(&self) -> Result<HostRef<'_, T>> {
        Call::run("PinnedArray::read", |_| self.borrow())
    }

    /// Waits for pending reads and writes, then lends the elements to the host to change.
    #[track_caller]
    pub fn write(&mut self) -> Result<HostMut<'_, T>> {
        Call::run("PinnedArray::write", |_| self.borrow_mut())
    }

    /// Like [`write`](Self::write), for an array that is shared. It fails with
    /// [`HostBorrowed`](crate::ErrorKind::HostBorrowed) if another guard is alive, and so does
    /// [`read`](Self::read) while this one is. A guard that was forgotten counts until the next `write`.
    #[track_caller]
    pub fn try_write(&self) -> Result<HostMut<'_, T>> {
        Call::run("PinnedArray::try_write", |_| self.lend(HostUse::WriteIfFree).map(HostMut))
    }

    /// Resolves once all the work issued so far on this array has finished, after which
    /// [`write`](Self::write) does not wait.
    #[track_caller]
    pub fn idle(&self) -> crate::Pending<()> {
        crate::Pending::until_free(Call::new("idle"), self.buffer.write())
    }

    pub(crate) fn borrow(&self) -> Outcome<HostRef<'_, T>> {
        self.lend(HostUse::Read)
    }

    fn borrow_mut(&mut self) -> Outcome<HostMut<'_, T>> {
        self.lend(HostUse::Write).map(HostMut)
    }

    fn lend(&self, how: HostUse) -> Outcome<HostRef<'_, T>> {
        Ok(HostRef { guard: self.buffer.host_guard(how)?, array: self })
    }
}

/// The elements of a [`PinnedArray`], as a slice.
pub struct HostRef<'a, T> {
    array: &'a PinnedArray<T>,
    guard: HostGuard<'a>,
}

/// The elements of a [`PinnedArray`], as a mutable slice.
#[derive(Debug)]
pub struct HostMut<'a, T: Pod>(HostRef<'a, T>);

impl<T: Pod> Deref for HostRef<'_, T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: earlier writes have finished, the buffer refuses new ones while the guard lives,
        // and any bytes are valid elements.
        unsafe { slice(self.guard.address(), self.array.len) }
    }
}

impl<T: Pod> Deref for HostMut<'_, T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        &self.0
    }
}

impl<T: Pod> DerefMut for HostMut<'_, T> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: all earlier work has finished, the buffer refuses more while the guard lives, and
        // this is the array's only guard.
        unsafe { slice_mut(self.0.guard.address(), self.0.array.len) }
    }
}

impl<T: Pod + fmt::Debug> fmt::Debug for HostRef<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self[..].fmt(f)
    }
}
