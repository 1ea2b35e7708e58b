//! Each queue's own handles of NVIDIA's libraries.

use std::ffi::c_void;
use std::ptr::with_exposed_provenance_mut;

use super::Queue;
use super::libraries;
use super::owned::{Handles, Owned};
use super::sys::blas::Cublas;
use super::sys::cublas::CublasLt;
use super::sys::cudnn::{CUDNN_DATA_FLOAT, CUDNN_NOT_PROPAGATE_NAN, CUDNN_OP_TENSOR_ADD, Cudnn};
use crate::backend::gates::wait_for_gates;
use crate::base::error::Outcome;

impl Handles {
    pub fn cublas_lt(&mut self, queue: &Queue) -> Outcome<&Owned<CublasLt>> {
        let context = &*queue.context;
        let make = || {
            let library = libraries::cublas_lt(&context.library_path, context.target)?;
            let (_loading, _current) = (wait_for_gates()?, context.enter()?);
            // SAFETY: the functions are a pair.
            let handle = unsafe {
                Owned::new(library, |raw| library.cublasLtCreate(raw), CublasLt::cublasLtDestroy)?
            };
            Ok(&*Box::leak(Box::new(handle)))
        };
        let shared = || made_once(&mut context.primary.cublas_lt.lock(), make).copied();
        made_once(&mut self.cublas_lt, shared).copied()
    }

    pub fn cudnn(&mut self, queue: &Queue) -> Outcome<&Owned<Cudnn>> {
        let context = &queue.context;
        let make = || {
            let library = libraries::cudnn(&context.library_path, context.target)?;
            let _loading = wait_for_gates()?;
            // SAFETY: the functions are a pair.
            unsafe { Owned::new(library, |raw| library.cudnnCreate(raw), Cudnn::cudnnDestroy) }
        };
        made_once(&mut self.cudnn, || {
            if queue.home.raw == context.raw {
                context.prepare_chains_for_cudnn()?;
            }
            queue.at_home(|| {
                let spare = queue.home.spare.lock().cudnn.pop();
                let handle = spare.map_or_else(make, Ok)?;
                // SAFETY: the handle is this queue's, and is given another stream before its next use.
                match unsafe { handle.library.cudnnSetStream(handle.raw, queue.raw) } {
                    Ok(()) => Ok(handle),
                    Err(failure) => {
                        queue.home.spare.lock().cudnn.push(handle);
                        Err(failure.into())
                    }
                }
            })
        })
    }

    fn cublas(&mut self, queue: &Queue) -> Outcome<&Owned<Cublas>> {
        let make = || {
            let library = libraries::cublas(&queue.context.library_path, queue.context.target)?;
            let _loading = wait_for_gates()?;
            // SAFETY: the functions are a pair.
            unsafe {
                Owned::new(library, |raw| library.cublasCreate_v2(raw), Cublas::cublasDestroy_v2)
            }
        };
        made_once(&mut self.cublas, || {
            let spare = queue.home.spare.lock().cublas.pop();
            spare.map_or_else(|| queue.at_home(make), Ok)
        })
    }
}

/// What foreign code is lent. Each lives as long as the queue, whose context must be current.
/// The handles of cuDNN and cuBLAS give the stream away too.
impl Queue {
    pub fn raw_stream(&self) -> *mut c_void {
        self.context.expect_printing();
        self.raw.0
    }

    pub fn raw_cublas_lt(&self) -> Outcome<*mut c_void> {
        Ok(self.handles.lock().cublas_lt(self)?.raw.0)
    }

    pub fn raw_cudnn(&self) -> Outcome<*mut c_void> {
        self.context.expect_printing();
        Ok(self.handles.lock().cudnn(self)?.raw.0)
    }

    /// The workspace that cuBLAS advises for this GPU.
    pub fn cublas_workspace_bytes(&self) -> usize {
        if self.context.properties.capability.0 >= 9 { 32 << 20 } else { 4 << 20 }
    }

    /// The handle, with whatever an earlier borrower changed set back.
    ///
    /// # Safety
    /// The queue contract for the workspace, for all the work given to the handle before the next call.
    pub unsafe fn raw_cublas(&self, workspace: usize) -> Outcome<*mut c_void> {
        self.context.expect_printing();
        let mut handles = self.handles.lock();
        let Owned { library, raw, .. } = *handles.cublas(self)?;
        // SAFETY: the caller's promise. Setting the stream discards the workspace, so it comes first.
        unsafe {
            library.cublasSetStream_v2(raw, self.raw)?;
            library.cublasSetWorkspace_v2(
                raw,
                with_exposed_provenance_mut(workspace),
                self.cublas_workspace_bytes(),
            )?;
            library.cublasSetPointerMode_v2(raw, super::sys::blas::CUBLAS_POINTER_MODE_HOST)?;
            library.cublasSetMathMode(raw, super::sys::blas::CUBLAS_DEFAULT_MATH)?;
        }
        Ok(raw.0)
    }

    pub fn raw_sum_descriptor(&self) -> Outcome<*mut c_void> {
        let make = || {
            let library = libraries::cudnn(&self.context.library_path, self.context.target)?;
            // SAFETY: the functions are a pair, and the descriptor is alive when it is set.
            unsafe {
                let create = |raw| library.cudnnCreateOpTensorDescriptor(raw);
                let sum = Owned::new(library, create, Cudnn::cudnnDestroyOpTensorDescriptor)?;
                library.cudnnSetOpTensorDescriptor(
                    sum.raw,
                    CUDNN_OP_TENSOR_ADD,
                    CUDNN_DATA_FLOAT,
                    CUDNN_NOT_PROPAGATE_NAN,
                )?;
                Ok(sum)
            }
        };
        Ok(made_once(&mut self.handles.lock().sum, make)?.raw.0)
    }
}

fn made_once<T>(slot: &mut Option<T>, make: impl FnOnce() -> Outcome<T>) -> Outcome<&T> {
    match slot {
        Some(value) => Ok(value),
        None => Ok(slot.insert(make()?)),
    }
}
