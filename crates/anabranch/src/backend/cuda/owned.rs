//! The objects of NVIDIA's libraries that we own.

use parking_lot::Mutex;

use super::libraries::Loaded;
use super::sys::blas::Cublas;
use super::sys::cublas::CublasLt;
use super::sys::cudnn::Cudnn;
use super::sys::{Handle, Status};
use crate::base::error::Outcome;

/// An object of a library, destroyed on drop.
pub(super) struct Owned<T: 'static> {
    pub library: &'static Loaded<T>,
    pub raw: Handle,
    destroy: unsafe fn(&'static T, Handle) -> Status,
}

impl<T> Owned<T> {
    /// # Safety
    /// `destroy` may be called once on the handle that `create` stores.
    pub unsafe fn new(
        library: &'static Loaded<T>,
        create: impl FnOnce(*mut Handle) -> Status,
        destroy: unsafe fn(&'static T, Handle) -> Status,
    ) -> Outcome<Self> {
        Ok(Self { library, raw: Handle::new(create)?, destroy })
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: the promise made to `new`.
        let _ = unsafe { (self.destroy)(self.library, self.raw) };
    }
}

/// Each is taken on first use.
#[derive(Default)]
pub(super) struct Handles {
    pub sum: Option<Owned<Cudnn>>,
    pub cublas_lt: Option<&'static Owned<CublasLt>>,
    pub cublas: Option<Owned<Cublas>>,
    pub cudnn: Option<Owned<Cudnn>>,
}

/// The handles of queues that have gone. None is ever destroyed; see `primary.rs`.
#[derive(Default)]
pub(super) struct Spare {
    pub cublas: Vec<Owned<Cublas>>,
    pub cudnn: Vec<Owned<Cudnn>>,
}

impl Handles {
    /// The work that was given to the handles has finished.
    pub fn give_back(self, spare: &Mutex<Spare>) {
        if self.cublas.is_some() || self.cudnn.is_some() {
            let mut spare = spare.lock();
            spare.cublas.extend(self.cublas);
            spare.cudnn.extend(self.cudnn);
        }
    }
}
