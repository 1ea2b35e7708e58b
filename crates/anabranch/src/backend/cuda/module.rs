//! The code that a device has loaded.

use std::sync::{Arc, OnceLock};

use lru::LruCache;
use parking_lot::Mutex;

use super::entered::Entered;
use super::sys::Handle;

/// A kernel, which keeps its module loaded for as long as its device is open.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Function {
    pub(super) raw: Handle,
    /// The same for the same code, whenever it is loaded.
    pub id: u64,
    pub most_shared_bytes: usize,
    /// Whether the code fixes a size of cluster, of which a grid must be a multiple.
    pub has_clusters: bool,
    /// Absent if other code loaded the function.
    pub(super) _module: Option<Module>,
}

#[derive(Debug, PartialEq)]
pub(super) struct Loaded {
    pub raw: Handle,
    pub digest: [u8; 32],
}

/// The table has one handle to each module, and unloads only those to which there is no other.
pub(super) type Module = Arc<Loaded>;

/// Modules by the digest of their image, in the order in which they were last asked for.
pub(super) struct Modules(pub Mutex<LruCache<[u8; 32], Module>>);

impl Modules {
    pub fn new() -> Self {
        Self(Mutex::new(LruCache::unbounded()))
    }

    /// # Safety
    /// No kernel of this device runs or is launched any more.
    pub unsafe fn unload(&self, driver: &Entered) {
        for (_, module) in self.0.lock().iter() {
            // SAFETY: the caller's promise.
            let _ = unsafe { driver.cuModuleUnload(module.raw) };
        }
    }
}

/// The functions of each module of the plain routine.
pub(super) type PlainKernels = [OnceLock<Vec<Function>>; 2];
pub(super) const OWN_MODULES: usize = 8;
/// The two kernels of each module for tensor cores, as it is shipped and for `f16`.
pub(super) type OwnKernels = [[OnceLock<[Function; 2]>; 2]; OWN_MODULES];
