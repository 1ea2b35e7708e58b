//! CUDA streams and events.

use std::ffi::c_void;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use super::builtin::{Builtins, Launcher};
use super::context::Context;
use super::entered::Entered;
use super::module::Function;
use super::owned::Handles;
use super::patience::{spin_while, wait_while};
use super::primary::Home;
use super::sys::driver::*;
use super::sys::{Handle, Status};
use crate::base::error::Outcome;
use crate::base::grid::Grid;

pub(crate) struct Queue {
    pub(super) context: Arc<Context>,
    pub(super) raw: Handle,
    /// The context in which the stream was made.
    pub(super) home: &'static Home,
    /// Whether the stream has another owner.
    borrowed: bool,
    /// This stream's own library handles. The lock also keeps two threads from using one at once.
    pub(super) handles: Mutex<Handles>,
}

impl Queue {
    pub fn new(context: &Arc<Context>, urgent: bool) -> Outcome<Self> {
        let driver = context.enter()?;
        // The driver clamps the priority to its range, in which lower is more urgent.
        let priority = if urgent { -100 } else { 0 };
        // SAFETY: the call stores one handle.
        let raw = Handle::new(|raw| unsafe {
            driver.cuStreamCreateWithPriority(raw, CU_STREAM_NON_BLOCKING, priority)
        })?;
        Ok(Self::around(context, &context.primary.home, raw, false))
    }

    /// # Safety
    /// `raw` is a stream of `context` whenever the queue is used. Its work has finished before the
    /// queue is dropped.
    pub unsafe fn borrow(context: &Arc<Context>, raw: *mut c_void) -> Self {
        context.expect_printing();
        Self::around(context, &context.primary.home, Handle(raw), true)
    }

    pub(super) fn around(
        context: &Arc<Context>,
        home: &'static Home,
        raw: Handle,
        borrowed: bool,
    ) -> Self {
        Self { context: context.clone(), raw, home, borrowed, handles: Mutex::default() }
    }

    /// Makes the queue's context current, until the result is dropped.
    pub fn enter(&self) -> Outcome<Entered> {
        self.context.enter()
    }

    /// Calls one of NVIDIA's libraries with the stream's own context current, so that the streams which
    /// the library makes for itself, and forks to, belong to that too.
    pub(super) fn at_home<R>(&self, call: impl FnOnce() -> Outcome<R>) -> Outcome<R> {
        let driver = self.context.enter()?;
        let is_green = self.home.raw != self.context.raw;
        let _home = is_green.then(|| Entered::new(&driver, self.home.raw)).transpose()?;
        call()
    }

    pub fn event(&self, timed: bool) -> Outcome<Event> {
        let driver = self.context.enter()?;
        let flags = if timed { CU_EVENT_DEFAULT } else { CU_EVENT_DISABLE_TIMING };
        // SAFETY: the call stores one handle.
        let raw = Handle::new(|raw| unsafe { driver.cuEventCreate(raw, flags) })?;
        Ok(Event { context: self.context.clone(), raw })
    }

    #[inline]
    pub fn record(&self, event: &Event) -> Outcome {
        // SAFETY: both handles are alive, and the driver's streams and events are thread-safe.
        unsafe { self.context.enter_to_enqueue()?.cuEventRecord(event.raw, self.raw) }
            .map_err(Into::into)
    }

    #[inline]
    pub fn wait(&self, event: &Event) -> Outcome {
        // SAFETY: both handles are alive.
        unsafe { self.context.enter_to_enqueue()?.cuStreamWaitEvent(self.raw, event.raw, 0) }
            .map_err(Into::into)
    }

    pub fn is_idle(&self) -> Outcome<bool> {
        // SAFETY: the stream is alive.
        ready(unsafe { self.context.enter()?.cuStreamQuery(self.raw) })
    }

    pub fn synchronize(&self) -> Outcome {
        // SAFETY: the stream is alive.
        unsafe { self.context.enter()?.cuStreamSynchronize(self.raw) }.map_err(Into::into)
    }

    /// See [`Queue::wait_briefly`](crate::backend::Queue::wait_briefly).
    pub fn wait_briefly(&self, is_last: impl Fn() -> bool) -> Outcome<bool> {
        let mut polled = Ok(false);
        let is_long = spin_while(|| {
            is_last() && {
                polled = self.is_idle();
                matches!(polled, Ok(false))
            }
        });
        if is_long || !is_last() {
            return Ok(false);
        }
        if needs_drivers_wait(&self.context, &polled) {
            self.synchronize()?;
        }
        Ok(true)
    }

    /// Returns once the queue's work has ended. A context in which waiting fails twice runs nothing any more.
    pub fn drain(&self) {
        let _ = self.synchronize().or_else(|_| self.synchronize());
    }

    /// The `u32` at `address`, after all the work so far.
    ///
    /// # Safety
    /// The queue contract.
    pub unsafe fn read_word(&self, address: usize) -> Outcome<u32> {
        let mut word = 0u32;
        // SAFETY: the caller's promise, and the word outlives the copy.
        unsafe {
            self.context.enter()?.cuMemcpyDtoHAsync_v2(
                (&raw mut word).cast(),
                address,
                4,
                self.raw,
            )?
        };
        self.synchronize().inspect_err(|_| self.drain()).map(|()| word)
    }

    /// # Safety
    /// The queue contract.
    #[inline]
    pub unsafe fn copy(&self, from: usize, to: usize, bytes: usize) -> Outcome {
        // SAFETY: the caller's promise.
        unsafe { self.context.enter_to_enqueue()?.cuMemcpyAsync(to, from, bytes, self.raw) }
            .map_err(Into::into)
    }

    /// Holds later work until the pinned `u32` at `flag` is 1.
    ///
    /// # Safety
    /// The queue contract, except that the host may store to the flag atomically.
    pub unsafe fn wait_for_flag(&self, flag: usize) -> Outcome {
        let driver = self.context.enter()?;
        if !self.context.without.stream_memory_ops {
            // SAFETY: the caller's promise.
            match unsafe {
                driver.cuStreamWaitValue32_v2(self.raw, flag, 1, CU_STREAM_WAIT_VALUE_EQ)
            } {
                Err(failure) if matches!(failure.code, None | Some(CUDA_ERROR_NOT_SUPPORTED)) => {}
                status => return Ok(status?),
            }
        }
        // SAFETY: the caller's promise.
        unsafe { self.wait_by_kernel(flag) }
    }

    /// # Safety
    /// The queue contract for all that the kernel does. `function` is this device's, `grid` has been
    /// checked, and `parameters` points at a value for each of the kernel's.
    #[inline(always)]
    pub unsafe fn launch(
        &self,
        function: &Function,
        grid: &Grid,
        parameters: &[*const c_void],
    ) -> Outcome {
        let ([x, y, z], [i, j, k]) = (grid.blocks(), grid.threads());
        let (x, y, z, i, j, k) = (x as u32, y as u32, z as u32, i as u32, j as u32, k as u32);
        let (shared, extra) = (grid.shared_bytes() as u32, std::ptr::null_mut());
        let driver = self.context.enter_to_enqueue()?;
        // SAFETY: the caller's promise.
        unsafe {
            driver.cuLaunchKernel(
                function.raw,
                x,
                y,
                z,
                i,
                j,
                k,
                shared,
                self.raw,
                parameters.as_ptr(),
                extra,
            )
        }
        .map_err(Into::into)
    }
}

impl Launcher for Queue {
    type Function = Function;

    fn kernels(&self) -> Outcome<&Builtins<Function>> {
        self.context.builtins()
    }

    fn multiprocessors(&self) -> usize {
        self.context.properties.multiprocessors
    }

    #[inline]
    unsafe fn launch(
        &self,
        function: &Function,
        grid: &Grid,
        parameters: &[*const c_void],
    ) -> Outcome {
        // SAFETY: the caller's promise.
        unsafe { Queue::launch(self, function, grid, parameters) }
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        if let Ok(driver) = self.context.enter() {
            if !self.borrowed {
                wait_while(|| matches!(self.is_idle(), Ok(false)));
                // SAFETY: the stream is ours alone. Its memory may be freed next, so it must finish; if
                // that fails the context is lost, and runs nothing any more.
                unsafe {
                    let _ = driver.cuStreamSynchronize(self.raw);
                    let _ = driver.cuStreamDestroy_v2(self.raw);
                }
            }
            std::mem::take(self.handles.get_mut()).give_back(&self.home.spare);
        } else {
            std::mem::forget(std::mem::take(self.handles.get_mut()));
        }
    }
}

pub(crate) struct Event {
    context: Arc<Context>,
    raw: Handle,
}

impl Event {
    pub fn is_done(&self) -> Outcome<bool> {
        // SAFETY: the event is alive.
        ready(unsafe { self.context.enter()?.cuEventQuery(self.raw) })
    }

    pub fn synchronize(&self) -> Outcome {
        let mut polled = Ok(false);
        wait_while(|| {
            polled = self.is_done();
            matches!(polled, Ok(false))
        });
        if !needs_drivers_wait(&self.context, &polled) {
            return Ok(());
        }
        // SAFETY: the event is alive.
        unsafe { self.context.enter()?.cuEventSynchronize(self.raw) }.map_err(Into::into)
    }

    /// The device's time between two timed events that are done.
    pub fn since(&self, start: &Self) -> Outcome<Duration> {
        let mut milliseconds = 0.0;
        // SAFETY: both events are alive, and the call stores one value.
        unsafe {
            self.context.enter()?.cuEventElapsedTime(&mut milliseconds, start.raw, self.raw)?
        };
        Ok(Duration::try_from_secs_f64(f64::from(milliseconds) / 1e3).unwrap_or_default())
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        if let Ok(driver) = self.context.enter() {
            // SAFETY: the event is ours alone, and the driver defers its release while it is pending.
            let _ = unsafe { driver.cuEventDestroy_v2(self.raw) };
        }
    }
}

/// Whether a wait whose last poll gave `polled` must end in the driver's own, which reports an error
/// and prints kernels' output. It takes 1.5 µs even when the work has finished.
fn needs_drivers_wait(context: &Context, polled: &Outcome<bool>) -> bool {
    polled.is_err() || context.may_print()
}

fn ready(status: Status) -> Outcome<bool> {
    match status {
        Err(failure) if failure.code == Some(CUDA_ERROR_NOT_READY) => Ok(false),
        other => Ok(other.map(|()| true)?),
    }
}
