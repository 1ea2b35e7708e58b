//! Loads a user's kernel from source, PTX, a binary or another library's handle.

use std::ptr::with_exposed_provenance_mut;

use super::compiler::{Request, Summary, Target, c_string};
use super::sys::Handle;
use super::sys::driver::CUDA_ERROR_INVALID_VALUE;
use super::{Context, Function, Gpu, Queue};
use crate::backend::{Image, KernelSource};
use crate::base::error::Outcome;

impl Gpu {
    /// Also gives the size of each of the kernel's parameters, if that can be known.
    pub fn load_kernel(
        &self,
        kernel: &KernelSource,
        image: Image,
    ) -> Outcome<(Function, Option<Vec<usize>>)> {
        let (context, name) = (self.context(), kernel.name);
        let load = |image: &[u8], symbol: &str| {
            // SAFETY: NVRTC's output is whole, PTX gets a terminator, and whoever gave a binary vouched for it.
            context.function(&unsafe { context.module(name, image)? }, symbol)
        };
        let (function, symbol, summary) = match image {
            Image::Source(source) => {
                let request = Request {
                    kernel: name,
                    source,
                    options: &kernel.options,
                    target: Target::Gpu(context.target),
                };
                let compiled = self.compiler.compile(&request)?;
                let symbol = compiled.symbol.unwrap_or_else(|| name.into());
                (load(&compiled.image, &symbol)?, symbol, compiled.summary)
            }
            Image::Ptx(text) => {
                // Starting with a space, the text cannot pass for one of the binary formats.
                let ptx = c_string("PTX", &format!(" {}", text.trim_start_matches('\u{feff}')))?;
                (load(ptx.as_bytes_with_nul(), name)?, name.into(), Summary::of(text))
            }
            Image::Binary(bytes) => (load(bytes, name)?, name.into(), Summary::unknown()),
            Image::Function(address) => {
                // SAFETY: whoever gave the handle vouched for it.
                let function =
                    unsafe { context.adopt(Handle(with_exposed_provenance_mut(address)))? };
                (function, name.into(), Summary::unknown())
            }
        };
        if summary.prints && self.printer.get().is_none() {
            context.expect_printing();
            let _ = self.printer.set(Queue::new(context, false)?);
        }
        let sizes = match summary.signatures.into_iter().find(|(name, _)| *name == symbol) {
            Some((_, sizes)) => Some(sizes),
            None => context.parameter_sizes(&function)?,
        };
        Ok((function, sizes))
    }

    /// The driver writes out what kernels have printed when a stream is synchronised, but not when work
    /// is found to have finished in another way. An idle stream serves, and waits for nothing.
    pub fn flush_printed(&self) -> Outcome {
        self.printer.get().map_or(Ok(()), Queue::synchronize)
    }
}

impl Summary {
    fn unknown() -> Self {
        Self { prints: true, signatures: Vec::new() }
    }
}

impl Context {
    /// Asks the driver, which can tell from 12.4 on. The list ends with a call that fails, and
    /// compute-sanitizer reports that, so this is only for code whose PTX is not at hand.
    fn parameter_sizes(&self, function: &Function) -> Outcome<Option<Vec<usize>>> {
        let driver = self.enter()?;
        let mut sizes = Vec::new();
        loop {
            let (mut offset, mut bytes) = (0, 0);
            // SAFETY: the function is alive, and the call stores two values.
            match unsafe {
                driver.cuFuncGetParamInfo(function.raw, sizes.len(), &mut offset, &mut bytes)
            } {
                Ok(()) => sizes.push(bytes),
                Err(failure) if failure.code == Some(CUDA_ERROR_INVALID_VALUE) => {
                    return Ok(Some(sizes));
                }
                Err(failure) if failure.code.is_none() => return Ok(None),
                Err(failure) => return Err(failure.into()),
            }
        }
    }
}
