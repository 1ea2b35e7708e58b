//! A GPU's primary context, and all that one device has made in it.

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use super::builtin::Builtins;
use super::disk_cache::DiskCache;
use super::entered::Entered;
use super::holdings::{Holdings, Peers};
use super::libraries::{self, Target};
use super::module::{Modules, OwnKernels, PlainKernels};
use super::primary::{Green, Primary};
use super::properties::{OLDEST_GPU, Properties, properties};
use super::sys::Handle;
use super::sys::driver::*;
use crate::backend::Kept;
use crate::base::config::{Config, Without};
use crate::base::error::{ErrorKind, Fault, Outcome, unsupported};
use crate::base::fork::Process;

pub(crate) struct Context {
    driver: &'static Driver,
    pub(super) raw: Handle,
    pub(super) primary: &'static Primary,
    /// `None` if the driver has no green contexts, or the settings say to do without.
    pub(super) green: Option<&'static Green>,
    process: Process,
    pub properties: Properties,
    pub without: Without,
    pub(super) target: Target,
    pub(super) peers: Peers,
    pub(super) fault: Fault,
    pub(super) library_path: Vec<PathBuf>,
    pub(super) disk_cache: DiskCache,
    pub(super) holdings: Holdings,
    pub(super) modules: Modules,
    pub(super) builtins: OnceLock<Builtins<super::Function>>,
    pub(super) plain: PlainKernels,
    pub(super) own: OwnKernels,
    pub(super) retired: Mutex<Vec<Kept>>,
    may_print: AtomicBool,
}

impl Context {
    pub(super) fn open(ordinal: usize, config: &Config) -> Outcome<Arc<Self>> {
        let driver = libraries::driver(&config.library_path)?;
        let mut properties = properties(ordinal, config)?;
        let (major, minor) = properties.capability;
        if (major, minor) < OLDEST_GPU {
            let (name, (least, tenths)) = (&properties.name, OLDEST_GPU);
            return Err(unsupported(format!(
                "{name} has compute capability {major}.{minor}, but {least}.{tenths} or more is needed"
            )));
        }
        let target = Target::gpu(driver, properties.capability);
        let driver: &Driver = driver;
        let primary = Primary::of(driver, properties.device)?;
        let raw = primary.home.raw;
        properties.can_map &= config.may_reserve_addresses()
            && has_ample_addresses(&Entered::relaxed(driver, raw)?, properties.memory);
        let green = match config.without.green_contexts {
            true => None,
            false => primary.green(&Entered::relaxed(driver, raw)?, properties.device),
        };
        let mut without = config.without;
        without.bf16 |= properties.capability < (8, 0);
        Ok(Arc::new(Self {
            without,
            target,
            peers: Peers::default(),
            driver,
            raw,
            primary,
            green,
            process: Process::current(),
            holdings: Holdings::new(driver, &properties),
            properties,
            fault: Fault::default(),
            library_path: config.library_path.clone(),
            disk_cache: DiskCache::new(config.cache_dir.clone()),
            modules: Modules::new(),
            builtins: OnceLock::new(),
            plain: PlainKernels::default(),
            own: OwnKernels::default(),
            retired: Mutex::default(),
            may_print: false.into(),
        }))
    }

    /// Makes the context current on this thread, until the result is dropped.
    #[inline]
    pub fn enter(&self) -> Outcome<Entered> {
        self.process.check()?;
        Entered::relaxed(self.driver, self.raw)
    }

    /// Like [`enter`](Self::enter), for a call that only enqueues, which no capture forbids.
    #[inline(always)]
    pub(super) fn enter_to_enqueue(&self) -> Outcome<Entered> {
        self.process.check()?;
        Entered::new(self.driver, self.raw)
    }

    pub fn raw_context(&self) -> *mut std::ffi::c_void {
        self.raw.0
    }

    /// Notes that kernels may call `printf` from now on: such a one is loaded, or foreign code has a stream.
    pub(super) fn expect_printing(&self) {
        self.may_print.store(true, Ordering::Relaxed);
    }

    pub(super) fn may_print(&self) -> bool {
        self.may_print.load(Ordering::Relaxed)
    }

    pub fn memory_info(&self) -> Outcome<(usize, usize)> {
        let (mut free, mut total) = (0, 0);
        // SAFETY: the call stores two values.
        unsafe { self.enter()?.cuMemGetInfo_v2(&mut free, &mut total)? };
        Ok((free, total))
    }

    /// Whether `cause` may be a lack of device memory. The libraries often report one as an internal error.
    pub fn may_lack_memory(&self, cause: &ErrorKind) -> bool {
        let ErrorKind::Driver { name, .. } = cause else { return false };
        let mentions = |words: &[&str]| words.iter().any(|word| name.contains(word));
        let is_nearly_full = || self.memory_info().is_ok_and(|(free, _)| free < 256 << 20);
        mentions(&["OUT_OF_MEMORY", "ALLOC"])
            || (!mentions(&["NOT_SUPPORTED", "BAD_PARAM", "INVALID", "MISMATCH"])
                && is_nearly_full())
    }
}

/// Whether there are as many addresses as a pool of `memory` bytes may come to reserve.
fn has_ample_addresses(driver: &Entered, memory: usize) -> bool {
    let (mut address, bytes) = (0, (4 * memory + (16 << 30)).next_multiple_of(1 << 30));
    // SAFETY: the first call stores one value, and the second takes it back unused.
    unsafe {
        driver.cuMemAddressReserve(&mut address, bytes, 0, 0, 0).is_ok()
            && driver.cuMemAddressFree(address, bytes).is_ok()
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        let retired = std::mem::take(self.retired.get_mut());
        let Ok(driver) = self.enter() else { return std::mem::forget(retired) };
        drop(retired);
        // SAFETY: each queue holds the context and finishes its work before letting go.
        unsafe {
            self.holdings.release(&driver);
            self.modules.unload(&driver);
        }
    }
}
