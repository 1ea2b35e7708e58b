//! Shows what streams did: a table of device time, and a trace.

mod range;

use std::fmt;
use std::sync::Arc;

pub use range::ProfileRange;

use crate::api::device::Device;
use crate::base::error::Result;
use crate::trace::{Profile, Session, TRACE_LIMIT};

/// Times the operations of some devices, until it is finished or dropped.
///
/// ```
/// let device = anabranch::Device::global()?;
/// let profiler = device.profile()?;
/// let x = device.streams().upload().array_from(&[1, 2, 3])?.named("x");
/// {
///     let _range = device.range("double");
///     device.streams().compute().duplicate(&x)?;
/// }
/// let profile = profiler.finish();
/// println!("{profile}");
/// let mut json = Vec::new();
/// profile.write_trace(&mut json)?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// A program needs none of this to be profiled. If `ANABRANCH_PROFILE=1` is set, it prints the table
/// to standard error as it exits, and if `ANABRANCH_TRACE=FILE` is, it writes the trace.
#[must_use = "dropping a profiler discards what it has measured"]
pub struct Profiler {
    session: Arc<Session>,
    devices: Vec<Device>,
}

impl Device {
    /// A new profiler that watches this device.
    #[track_caller]
    pub fn profile(&self) -> Result<Profiler> {
        let mut profiler = Profiler::new();
        profiler.watch(self).map(|()| profiler)
    }
}

impl Profiler {
    /// A profiler that watches no device yet. Its trace holds the first 100,000 operations.
    pub fn new() -> Self {
        Self::with_trace_limit(TRACE_LIMIT)
    }

    /// Like [`new`](Self::new), with another limit. The table covers all operations regardless.
    pub fn with_trace_limit(operations: usize) -> Self {
        Self { session: Session::new(operations), devices: Vec::new() }
    }

    /// Times the operations that any thread issues to `device` from now on.
    #[track_caller]
    pub fn watch(&mut self, device: &Device) -> Result<()> {
        if !self.devices.contains(device) {
            device.enter("Profiler::watch", |_| device.core.report_to(&self.session))?;
            self.devices.push(device.clone());
        }
        Ok(())
    }

    /// Waits for the devices' work, and returns what was measured. If a device has failed, that is
    /// what finished before; see [`Profile::untimed`].
    pub fn finish(self) -> Profile {
        for device in &self.devices {
            // A failure is left for the program's own next call to report.
            if device.synchronize().is_err() && device.core.check_caller().is_ok() {
                device.core.timers().into_iter().for_each(|timers| timers.collect());
            }
        }
        self.session.finish().unwrap_or_else(Profile::empty)
    }
}

impl Default for Profiler {
    fn default() -> Self {
        Self::new()
    }
}

impl Drop for Profiler {
    fn drop(&mut self) {
        for timers in self.devices.iter().filter_map(|device| device.core.timers()) {
            timers.detach(&self.session);
        }
    }
}

impl fmt::Debug for Profiler {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Profiler").field(&self.devices).finish()
    }
}
