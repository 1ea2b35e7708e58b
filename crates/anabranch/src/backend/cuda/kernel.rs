//! Loads a user's kernel from source, PTX, a binary or another library's handle.

use std::ffi::CString;
use std::ptr::with_exposed_provenance_mut;

use super::compiler::{Request, Summary, Target, c_string};
use super::module::Module;
use super::sys::Handle;
use super::sys::driver::CUDA_ERROR_INVALID_VALUE;
use super::{Context, Function, Gpu, Queue};
use crate::backend::{Image, Interface, KernelSource, ptx_text};
use crate::base::error::{ErrorKind, Outcome, unsupported};

impl Gpu {
    /// Also gives the kernel's interface, if that can be known.
    pub fn load_kernel(
        &self,
        kernel: &KernelSource,
        image: Image,
    ) -> Outcome<(Function, Option<Interface>)> {
        let (context, name) = (self.context(), kernel.name);
        let load = |image: &[u8], symbol: &str, summary: &Summary| {
            // SAFETY: NVRTC's output is whole, PTX gets a terminator, and whoever gave a binary vouched for it.
            let original = || unsafe { context.module(name, image) };
            let coherent = context.coherent_module(kernel, symbol, summary)?;
            context.function(&coherent.map_or_else(original, Ok)?, symbol)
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
                (load(&compiled.image, &symbol, &compiled.summary)?, symbol, compiled.summary)
            }
            Image::Ptx(text) => {
                let text = ptx_text::clean(name, text)?;
                let summary = Summary::of(&text, Some(name));
                (
                    load(terminated(&text)?.as_bytes_with_nul(), name, &summary)?,
                    name.into(),
                    summary,
                )
            }
            Image::Binary(bytes) => {
                let summary = Summary::unknown();
                (load(bytes, name, &summary)?, name.into(), summary)
            }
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
        let interface = match summary.entries.into_iter().find(|entry| entry.symbol == symbol) {
            Some(entry) => Some(entry.interface),
            None => context.parameter_sizes(&function)?.map(|all| Interface::new(all, Vec::new())),
        };
        Ok((function, interface))
    }

    /// The driver writes out what kernels have printed when a stream is synchronised, but not when work
    /// is found to have finished in another way. An idle stream serves, and waits for nothing.
    pub fn flush_printed(&self) -> Outcome {
        self.printer.get().map_or(Ok(()), Queue::synchronize)
    }
}

/// Starting with a space, the text cannot pass for one of the binary formats.
fn terminated(ptx: &str) -> Outcome<CString> {
    c_string("PTX", &format!(" {ptx}"))
}

impl Context {
    /// Loads the [coherent](Summary::coherent) form of a module, if it has one. All its kernels take that form,
    /// so that they share its variables. But only one that starts early needs it.
    fn coherent_module(
        &self,
        kernel: &KernelSource,
        symbol: &str,
        summary: &Summary,
    ) -> Outcome<Option<Module>> {
        let Some(ptx) = &summary.coherent else { return Ok(None) };
        let is_needed = kernel.manner.starts_early
            && summary.entries.iter().any(|entry| entry.symbol == symbol && entry.has_late_loads);
        // SAFETY: the image is terminated text.
        let cause = match unsafe { self.module(kernel.name, terminated(ptx)?.as_bytes_with_nul()) }
        {
            Ok(module) => return Ok(Some(module)),
            Err(cause) => cause,
        };
        let is_unreadable = matches!(*cause, ErrorKind::Compile { .. } | ErrorKind::Driver { .. })
            && !self.may_lack_memory(&cause);
        match kernel.image {
            Some(Image::Source(_)) if is_unreadable && !is_needed => Ok(None),
            Some(Image::Source(_)) if is_unreadable => Err(unsupported(format!(
                "kernel {} starts early, and after its wait it reads through the non-coherent cache, which \
                 can give old values. Drop `__restrict__` and `__ldg` from those reads, or use an NVRTC no \
                 newer than the driver, which cannot read our corrected PTX: {cause}",
                kernel.name
            ))),
            _ => Err(cause),
        }
    }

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
