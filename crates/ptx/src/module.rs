//! A module: its text, and the memory of its variables.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;

use crate::analysis::{early_loads, written};
use crate::error::{Checked, LoadError, at_most, malformed};
use crate::kernel::Kernel;
use crate::syntax::{Declaration, Outline, Reference};
use crate::types::{Space, window};
use crate::{compile, limits, lower};

/// The gap between variables, in which a short overrun of one is noticed.
const GAP: usize = 256;

/// A text of PTX. All its kernels share its `.global` variables, as they do on a GPU.
pub struct Module {
    pub(crate) text: String,
    pub(crate) outline: Outline,
    /// The place of each variable in the outline's list.
    pub(crate) variable_numbers: HashMap<String, usize>,
    /// The address of each variable in that list, or 0 for a shared one.
    pub(crate) addresses: Vec<u64>,
    memory: Box<[AtomicU8]>,
}

impl Module {
    /// Reads the declarations of `text`, and gives its variables their initial values.
    pub fn parse(text: String) -> Result<Self, LoadError> {
        at_most(text.len(), limits::TEXT_BYTES, "the bytes of PTX").map_err(|r| r.at_line(1))?;
        let outline = Outline::parse(&text)?;
        let in_memory = |variable: &Declaration| variable.space != Space::Shared;
        let mut bytes = 0;
        for (variable, line) in outline.variables.iter().filter(|(one, _)| in_memory(one)) {
            bytes += variable.bytes + variable.alignment.max(GAP) + GAP;
            at_most(bytes, limits::VARIABLE_BYTES, "the bytes of a module's variables")
                .map_err(|refusal| refusal.at_line(*line))?;
        }
        let Ok(memory) = bytemuck::try_zeroed_slice_box::<AtomicU8>(bytes) else {
            let reason = format!("there is no memory for {bytes} bytes of variables");
            return Err(LoadError::Unsupported { place: "PTX".into(), reason });
        };
        let mut end = memory.as_ptr().expose_provenance();
        let place = |(variable, _): &(Declaration, u32)| {
            if !in_memory(variable) {
                return 0;
            }
            let start = end.next_multiple_of(variable.alignment.max(GAP));
            end = start + variable.bytes + GAP;
            start as u64
        };
        let addresses = outline.variables.iter().map(place).collect();
        let names = outline.variables.iter().map(|(variable, _)| variable.name.clone());
        let variable_numbers = names.zip(0..).collect();
        let module = Self { text, outline, variable_numbers, addresses, memory };
        for ((variable, line), &address) in module.outline.variables.iter().zip(&module.addresses) {
            module.initialise(variable, address).map_err(|refusal| refusal.at_line(*line))?;
        }
        Ok(module)
    }

    fn initialise(&self, variable: &Declaration, address: u64) -> Checked {
        let write = |place: usize, word: u64| {
            let start = address as usize - self.memory.as_ptr().addr() + place;
            let bytes = self.memory[start..][..variable.element.bytes()].iter();
            bytes.zip(word.to_le_bytes()).for_each(|(byte, value)| byte.store(value, Relaxed));
        };
        variable.initial.numbers.iter().for_each(|&(place, word)| write(place, word));
        for (place, Reference { name, offset, shift }) in &variable.initial.addresses {
            let function = self.outline.function_numbers.get(name);
            let function = function.map(|&number| window::FUNCTIONS + number as u64);
            let variable = self.variable_numbers.get(name).map(|&number| self.addresses[number]);
            let Some(address @ 1..) = variable.or(function) else {
                return malformed(format!("{name} is no global variable or function"));
            };
            write(*place, address.wrapping_add_signed(*offset) >> shift);
        }
        Ok(())
    }

    /// Makes an entry point ready to run.
    pub fn kernel(self: &Arc<Self>, name: &str) -> Result<Kernel, LoadError> {
        let number = self.entry(name)?;
        compile::kernel(self, &self.outline.functions[number], lower::program(self, number)?)
    }

    fn entry(&self, name: &str) -> Result<usize, LoadError> {
        let is_kernel = |&number: &usize| {
            let function = &self.outline.functions[number];
            function.is_entry && function.body.is_some()
        };
        let number = self.outline.function_numbers.get(name).copied().filter(is_kernel);
        number.ok_or_else(|| LoadError::NoSuchKernel(name.into()))
    }

    /// The module's `.global` and `.const` variables. Their memory lives as long as the module does.
    pub fn variables(&self) -> impl Iterator<Item = Variable<'_>> {
        let all = self.outline.variables.iter().zip(&self.addresses);
        all.filter(|(_, address)| **address != 0).map(|((variable, _), &address)| Variable {
            name: &variable.name,
            address: address as usize,
            bytes: variable.bytes,
            is_constant: variable.space == Space::Constant,
        })
    }

    /// The parameters through which an entry point is certain to write if it reaches one of its stores, each
    /// with the place of that store. This works on code that the machine cannot run.
    pub fn written_parameters(&self, kernel: &str) -> Vec<(usize, String)> {
        let program = self.entry(kernel).and_then(|number| lower::program(self, number));
        let stores = program.map(|program| written::parameters(&program)).unwrap_or_default();
        stores.into_iter().map(|(parameter, place)| (parameter, self.describe(place))).collect()
    }

    /// If an entry point reads through the non-coherent cache after `griddepcontrol.wait`, this gives the text
    /// with plain loads in those places. NVIDIA's assembler may move a non-coherent load above the wait.
    pub fn with_coherent_loads(&self, kernel: &str) -> Option<String> {
        let loads = early_loads::find(&lower::program(self, self.entry(kernel).ok()?).ok()?);
        let mut text = (!loads.is_empty()).then(|| self.text.clone())?;
        for start in loads.iter().map(|load| load.offset as usize) {
            let modifier = start + text[start..].find(".nc")?;
            // Spaces after the instruction's name keep each later place in the text where it was.
            let end = modifier
                + text[modifier..].find(|c: char| c.is_whitespace() || c == '{' || c == '%')?;
            let rest = text[modifier + 3..end].to_owned() + "   ";
            text.replace_range(modifier..end, &rest);
        }
        Some(text)
    }

    /// Names a place in the code.
    pub(crate) fn describe(&self, place: Place) -> String {
        let source = |(file, line): (u32, u32)| {
            let name = self.outline.files.get(&(file as usize));
            format!("{}:{line}", name.map_or("?", String::as_str))
        };
        match place {
            Place { line, source: (_, 0), .. } => format!("PTX line {line}"),
            Place { source: inner, caller, .. } if caller == inner => source(inner),
            Place { source: inner, caller, .. } => {
                format!("{} (inlined from {})", source(caller), source(inner))
            }
        }
    }
}

/// A variable of a [`Module`].
#[derive(Clone, Copy, Debug)]
pub struct Variable<'a> {
    /// As the PTX has it.
    pub name: &'a str,
    /// In the host's memory, with exposed provenance. Kernels know it by the same address.
    pub address: usize,
    /// Its length.
    pub bytes: usize,
    /// Whether kernels may only read it.
    pub is_constant: bool,
}

/// A symbol as its C++ source names it, without a function's parameters.
pub fn demangle(symbol: &str) -> String {
    let options = cpp_demangle::DemangleOptions::new().no_params().no_return_type();
    let parsed = symbol.starts_with("_Z").then(|| cpp_demangle::Symbol::new(symbol).ok()).flatten();
    parsed.and_then(|parsed| parsed.demangle(&options).ok()).unwrap_or_else(|| symbol.into())
}

/// The name of each entry point of `text`, with the sizes of its parameters.
pub fn signatures(text: &str) -> Result<Vec<(String, Vec<usize>)>, LoadError> {
    let entries = Outline::parse(text)?.functions.into_iter().filter(|function| function.is_entry);
    Ok(entries
        .map(|entry| (entry.name, entry.parameters.iter().map(|one| one.bytes).collect()))
        .collect())
}

/// Where an instruction was written.
#[derive(Clone, Copy, Debug, Default)]
pub struct Place {
    /// In the PTX, as a line and in bytes.
    pub line: u32,
    pub offset: u32,
    /// The number of the source's file and the line there, or zeros.
    pub source: (u32, u32),
    /// The outermost call that was inlined to put it there, or else the same.
    pub caller: (u32, u32),
}
