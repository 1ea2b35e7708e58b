//! What all the devices that are opened on one GPU share. It lasts as long as the process.
//!
//! The last release of a primary context resets it, under any library that uses it. Destroying a handle of
//! cuBLAS or cuDNN waits for the whole context, which spoils any capture in it and can crash the driver.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::sync::{Once, OnceLock};

use parking_lot::Mutex;

use super::entered::Entered;
use super::owned::{Handles, Owned, Spare};
use super::sys::Handle;
use super::sys::cublas::CublasLt;
use super::sys::driver::*;
use crate::base::error::{Cause, Outcome};

pub(super) struct Primary {
    pub home: Home,
    green: OnceLock<Option<Green>>,
    /// It is thread-safe and has no stream, so one serves all queues.
    pub cublas_lt: Mutex<Option<&'static Owned<CublasLt>>>,
    /// Whether the driver has been made to take memory for the kernels of automatic graphs.
    pub has_room: Once,
}

/// A context, with the objects made in it that are idle. There are as many as have been in use at once.
pub(super) struct Home {
    pub raw: Handle,
    pub spare: Mutex<Spare>,
    pub recorders: Mutex<Vec<Recorder>>,
}

/// A context of our own on all of the GPU. It shares the primary one's memory and modules.
pub(super) struct Green {
    pub home: Home,
    /// Automatic graphs have a recorder to themselves, since making one may wait for all streams.
    pub for_chains: Mutex<Recorder>,
}

/// A stream that is only ever captured, with its handles of the libraries.
pub(super) struct Recorder {
    pub stream: Handle,
    pub handles: Handles,
}

impl Recorder {
    /// The primary context is current, so that the thread goes back to it.
    pub fn new(primary: &Entered, home: &Home) -> Outcome<Self> {
        let driver = Entered::new(primary, home.raw)?;
        // SAFETY: the call stores one handle.
        let stream = Handle::new(|raw| unsafe {
            driver.cuStreamCreateWithPriority(raw, CU_STREAM_NON_BLOCKING, 0)
        })?;
        Ok(Self { stream, handles: Handles::default() })
    }
}

impl Primary {
    pub fn of(driver: &'static Driver, device: c_int) -> Outcome<&'static Self> {
        static ALL: Mutex<BTreeMap<c_int, &Primary>> = Mutex::new(BTreeMap::new());
        let mut all = ALL.lock();
        if let Some(primary) = all.get(&device) {
            return Ok(primary);
        }
        // SAFETY: the call stores one handle.
        let raw = Handle::new(|raw| unsafe { driver.cuDevicePrimaryCtxRetain(raw, device) })?;
        let primary = Box::leak(Box::new(Self {
            home: Home::new(raw),
            green: OnceLock::new(),
            cublas_lt: Mutex::default(),
            has_room: Once::new(),
        }));
        all.insert(device, primary);
        Ok(primary)
    }

    /// `None` if the driver has no green contexts. The first call waits for all the GPU's streams.
    pub fn green(&self, driver: &Entered, device: c_int) -> Option<&Green> {
        let explain = |cause: &Cause| log::debug!("there is no green context: {cause}");
        self.green.get_or_init(|| Green::new(driver, device).inspect_err(explain).ok()).as_ref()
    }
}

impl Home {
    fn new(raw: Handle) -> Self {
        Self { raw, spare: Mutex::default(), recorders: Mutex::default() }
    }
}

impl Green {
    fn new(driver: &Entered, device: c_int) -> Outcome<Self> {
        let mut all = Resource([0; _]);
        // SAFETY: each call stores one value.
        let home = Home::new(unsafe {
            driver.cuDeviceGetDevResource(device, &mut all, CU_DEV_RESOURCE_TYPE_SM)?;
            let share = Handle::new(|made| driver.cuDevResourceGenerateDesc(made, &mut all, 1))?;
            let flags = CU_GREEN_CTX_DEFAULT_STREAM;
            let green = Handle::new(|made| driver.cuGreenCtxCreate(made, share, device, flags))?;
            Handle::new(|made| driver.cuCtxFromGreenCtx(made, green))?
        });
        Ok(Self { for_chains: Mutex::new(Recorder::new(driver, &home)?), home })
    }
}
