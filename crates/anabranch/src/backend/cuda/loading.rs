//! Loads modules, and finds their functions.

use std::ffi::c_uint;
use std::hash::BuildHasher;
use std::ptr::without_provenance_mut;
use std::sync::Arc;

use foldhash::fast::FixedState;
use sha2::{Digest, Sha256};

use super::Context;
use super::builtin::{BUILTIN_PTX, Builtins};
use super::compiler::c_string;
use super::module::{Function, Loaded, Module};
use super::sys::driver::*;
use super::sys::{Handle, text};
use crate::backend::gates::wait_for_gates;
use crate::base::error::{Cause, ErrorKind, Outcome, invalid};

/// How many modules are kept loaded that no kernel or graph has.
const MOST_UNUSED: usize = 256;

/// Unloads a module when it is dropped, for which its context must be current.
struct Evicted(&'static Driver, Handle);

impl Drop for Evicted {
    fn drop(&mut self) {
        // SAFETY: no function of the module is left, and retired code outlives the work that runs it.
        let _ = unsafe { self.0.cuModuleUnload(self.1) };
    }
}

impl Context {
    pub(super) fn builtins(&self) -> Outcome<&Builtins<Function>> {
        if let Some(builtins) = self.builtins.get() {
            return Ok(builtins);
        }
        // SAFETY: the image is terminated text.
        let module = unsafe { self.module("built-in", BUILTIN_PTX.as_bytes())? };
        let builtins = Builtins::new(|name| self.function(&module, name))?;
        Ok(self.builtins.get_or_init(|| builtins))
    }

    /// # Safety
    /// `image` is a whole cubin or fatbin, or terminated text: the driver is not told its length.
    pub(super) unsafe fn module(&self, kernel: &str, image: &[u8]) -> Outcome<Module> {
        let digest = Sha256::digest(image).into();
        let mut modules = self.modules.0.lock();
        if let Some(module) = modules.get(&digest) {
            return Ok(module.clone());
        }
        let _loading = wait_for_gates()?;
        let mut log = vec![0u8; 16 << 10];
        let mut options = [CU_JIT_ERROR_LOG_BUFFER, CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES];
        let mut values = [log.as_mut_ptr().cast(), without_provenance_mut(log.len() - 1)];
        let driver = self.enter()?;
        // SAFETY: the caller vouches for the image, and the log's length is given.
        let module = Handle::new(|module| unsafe {
            let count = options.len() as c_uint;
            driver.cuModuleLoadDataEx(
                module,
                image.as_ptr().cast(),
                count,
                options.as_mut_ptr(),
                values.as_mut_ptr(),
            )
        });
        let module = module.map_err(|failure| match (text(&log), Cause::from(failure)) {
            (log, cause) if log.is_empty() => cause,
            (log, cause) => {
                ErrorKind::Compile { kernel: kernel.into(), log: format!("{cause}\n{log}") }.into()
            }
        })?;
        let module = Arc::new(Loaded { raw: module, digest });
        modules.put(digest, module.clone());
        let unused =
            modules.iter_mut().filter_map(|(digest, module)| Arc::get_mut(module).map(|_| *digest));
        for digest in unused.skip(MOST_UNUSED).collect::<Vec<_>>() {
            modules
                .pop(&digest)
                .into_iter()
                .for_each(|old| self.retire(Box::new(Evicted(*driver, old.raw))));
        }
        Ok(module)
    }

    pub(super) fn function(&self, module: &Module, kernel: &str) -> Outcome<Function> {
        let name = c_string("kernel name", kernel)?;
        let driver = self.enter()?;
        // SAFETY: the module is alive, and the call stores one value.
        let raw = match Handle::new(|raw| unsafe {
            driver.cuModuleGetFunction(raw, module.raw, name.as_ptr())
        }) {
            Err(failure) if failure.code == Some(CUDA_ERROR_NOT_FOUND) => {
                return Err(no_such_kernel(kernel));
            }
            other => other?,
        };
        let id = FixedState::default().hash_one((module.digest, kernel));
        // SAFETY: the result keeps the module loaded.
        Ok(Function { id, _module: Some(module.clone()), ..unsafe { self.adopt(raw)? } })
    }

    /// # Safety
    /// `raw` is a function of this context, which stays loaded for as long as the result is used.
    pub(super) unsafe fn adopt(&self, raw: Handle) -> Outcome<Function> {
        let driver = self.enter()?;
        let (mut fixed, mut cluster) = (0, 0);
        // SAFETY: the caller's promise, and the calls store one value each.
        unsafe {
            // Past 48 KiB, dynamic shared memory needs this permission.
            driver.cuFuncGetAttribute(&mut fixed, CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, raw)?;
            let most = self.properties.max_shared_bytes - fixed;
            driver.cuFuncSetAttribute(
                raw,
                CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                most,
            )?;
            driver.cuFuncGetAttribute(
                &mut cluster,
                CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_WIDTH,
                raw,
            )?;
            Ok(Function {
                raw,
                id: FixedState::default().hash_one(raw.0),
                most_shared_bytes: most as usize,
                has_clusters: cluster != 0,
                _module: None,
            })
        }
    }
}

pub(crate) fn no_such_kernel(name: &str) -> Cause {
    invalid(
        "kernel name",
        format!(
            "the code has no `extern \"C\" __global__` function named {name}. In source, a C++ \
             function is named with `::` in front"
        ),
    )
}
