//! A program's PTX, and its kernels and variables on each device.
//!
//! Nothing is parsed until it is used. Each device then gets a module of its own, and so its own variables.
//! A `__managed__` variable is one for all devices: it is moved to managed memory, and its name in the text is
//! replaced by that address.

use std::collections::HashMap;
use std::ffi::CString;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicUsize};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use anabranch_ptx::{Kernel, LoadError, Module, demangle};
use parking_lot::Mutex;

use super::conditional::SETTER;
use super::devices::DEFAULT_SHARED;
use super::memory::{self, Allocation, Freed, Space};
use super::work::LONG_PATIENCE;
use super::{Error, Result};
use crate::report::{self, Site};

type Variables = HashMap<String, Arc<Allocation>>;

/// One text of PTX.
pub struct Image {
    text: String,
    managed: OnceLock<Result<Variables>>,
    /// By the numbers of the devices.
    loaded: Mutex<HashMap<usize, Result<Loaded>>>,
}

struct Loaded {
    module: Arc<Module>,
    variables: Variables,
    functions: HashMap<String, Result<Arc<Function>>>,
    constant_bytes: usize,
}

/// A kernel on one device.
pub struct Function {
    /// Its code.
    pub kernel: Kernel,
    /// As the source has it.
    pub name: Arc<str>,
    /// As the PTX has it.
    pub symbol: CString,
    /// The device.
    pub device: usize,
    /// The bytes of its module's constants.
    pub constant_bytes: usize,
    /// The most dynamic shared memory that a launch may ask for.
    pub most_dynamic_shared: AtomicUsize,
    /// A hint that can be read back.
    pub carveout: AtomicI32,
    /// Whether its code can wait for a value in memory to change.
    pub(super) may_poll: bool,
    /// Whether its code can give the host a signal through memory.
    pub(super) may_signal: bool,
    /// Whether its code calls `malloc` or `free`.
    pub(super) uses_heap: bool,
    /// Whether a launch has been seen to poll memory that the host can write.
    pub(super) has_polled_host: AtomicBool,
}

static IMAGES: Mutex<Vec<Weak<Image>>> = Mutex::new(Vec::new());

/// Forgets what every image has on a device, so that its variables start afresh.
pub(super) fn unload_all(device: usize) {
    let images: Vec<_> = IMAGES.lock().iter().filter_map(Weak::upgrade).collect();
    images.iter().for_each(|image| drop(image.loaded.lock().remove(&device)));
}

fn refuse(what: &str, error: LoadError) -> Error {
    report::say(&format!("cannot load {what}: {error}"));
    match error {
        LoadError::Malformed { .. } => Error::InvalidPtx,
        LoadError::Unsupported { .. } => Error::NotSupported,
        LoadError::NoSuchKernel(_) => Error::InvalidDeviceFunction,
    }
}

/// Parses a text, with the one function that the runtime gives to kernels.
fn parse(mut text: String) -> Result<Module> {
    let (name, definition) = SETTER;
    let heading = format!(".extern .func {name}");
    if let Some(start) = text.find(&heading)
        && let Some(length) = text[start..].find(';')
    {
        // The lines after it keep their numbers.
        let breaks = "\n".repeat(text[start..][..length].matches('\n').count());
        text.replace_range(start..=start + length, &format!(".func {name}{definition}{breaks}"));
    }
    Module::parse(text).map_err(|error| refuse("the program's device code", error))
}

fn is_in_name(c: char) -> bool {
    c.is_ascii_alphanumeric() || "_$%.".contains(c)
}

/// Splits text into names and single other characters.
fn tokens(mut text: &str) -> impl Iterator<Item = &str> {
    std::iter::from_fn(move || {
        let first = text.chars().next()?.len_utf8();
        let token;
        (token, text) =
            text.split_at(text.find(|c| !is_in_name(c)).unwrap_or(text.len()).max(first));
        Some(token)
    })
}

fn declares_managed(line: &str) -> bool {
    line.contains(".attribute(.managed)")
}

impl Image {
    /// Takes the text, and does not yet read it.
    pub fn new(text: String) -> Arc<Self> {
        let image = Self::unlisted(text);
        let mut images = IMAGES.lock();
        images.retain(|image| image.strong_count() > 0);
        images.push(Arc::downgrade(&image));
        image
    }

    /// The same, for an image that a reset of the device leaves alone.
    pub fn unlisted(text: String) -> Arc<Self> {
        Arc::new(Self { text, managed: OnceLock::new(), loaded: Mutex::default() })
    }

    /// Reads the text and gives a device its variables, unless that has been done.
    pub fn load_on(&self, device: usize) -> Result {
        self.with(device, |_| Ok(()))
    }

    /// Frees its managed variables, after which it must not be used.
    pub fn free_managed(&self) {
        let all = self.managed.get().into_iter().flatten().flat_map(Variables::values);
        for variable in all.filter(|variable| variable.release().is_ok()) {
            variable.retire(Freed::Call(Site::here()));
            variable.let_go();
        }
    }

    /// The `__managed__` variables, by their names.
    pub fn managed(&self) -> Result<&Variables> {
        let allocate = || {
            let lines = self.text.lines().filter(|line| declares_managed(line));
            let declared = lines.flat_map(|line| tokens(line).take_while(|&token| token != "="));
            let (names, mut all) = (declared.collect::<Vec<_>>(), Variables::new());
            let module = (!names.is_empty()).then(|| parse(self.text.clone())).transpose()?;
            let variables = module.iter().flat_map(Module::variables);
            for variable in variables.filter(|variable| names.contains(&variable.name)) {
                let new = memory::allocate(Space::Managed, 0, variable.bytes.max(1))?;
                new.is_held.store(true, Relaxed);
                // SAFETY: both ranges are this long, and nothing else has either address yet.
                unsafe { (new.host as *mut u8).copy_from(variable.address as _, variable.bytes) };
                all.insert(variable.name.into(), new);
            }
            Ok(all)
        };
        self.managed.get_or_init(allocate).as_ref().map_err(|&error| error)
    }

    /// The text in which each use of a managed variable is replaced by its address.
    fn text_to_load(&self) -> Result<String> {
        let (managed, mut text) = (self.managed()?, String::with_capacity(self.text.len()));
        if managed.is_empty() {
            return Ok(self.text.clone());
        }
        for line in self.text.split_inclusive('\n') {
            for token in tokens(if declares_managed(line) { "\n" } else { line }) {
                let Some(variable) = managed.get(token) else {
                    text.push_str(token);
                    continue;
                };
                // In an initial value, `generic(name)` becomes `(address)`.
                if let Some(start) = text.strip_suffix("generic(").map(str::len) {
                    text.replace_range(start.., "(");
                }
                text.push_str(&variable.address.to_string());
            }
        }
        Ok(text)
    }

    fn load(&self, device: usize) -> Result<Loaded> {
        let module = Arc::new(parse(self.text_to_load()?)?);
        let (mut variables, mut constant_bytes) = (Variables::new(), 0);
        for variable in module.variables().filter(|variable| variable.bytes > 0) {
            let range = variable.address..variable.address + variable.bytes;
            let space = Space::Variable(module.clone());
            variables.insert(variable.name.into(), memory::adopt(space, device, range)?);
            constant_bytes += if variable.is_constant { variable.bytes } else { 0 };
        }
        Ok(Loaded { module, variables, functions: HashMap::new(), constant_bytes })
    }

    fn with<T>(&self, device: usize, take: impl FnOnce(&mut Loaded) -> Result<T>) -> Result<T> {
        let mut loaded = self.loaded.lock();
        take(loaded.entry(device).or_insert_with(|| self.load(device)).as_mut().map_err(|e| *e)?)
    }

    /// The memory of a variable on a device.
    pub fn variable(&self, device: usize, name: &str) -> Result<Arc<Allocation>> {
        let own = |one: &mut Loaded| one.variables.get(name).cloned().ok_or(Error::InvalidSymbol);
        self.managed()?.get(name).map_or_else(|| self.with(device, own), |one| Ok(one.clone()))
    }

    /// A kernel on a device.
    pub fn function(&self, device: usize, symbol: &str) -> Result<Arc<Function>> {
        self.with(device, |loaded| {
            if !loaded.functions.contains_key(symbol) {
                loaded.functions.insert(symbol.into(), self.lower(loaded, device, symbol));
            }
            loaded.functions[symbol].clone()
        })
    }

    fn lower(&self, loaded: &Loaded, device: usize, symbol: &str) -> Result<Arc<Function>> {
        let name = demangle(symbol);
        let kernel = loaded.module.kernel(symbol);
        let kernel = kernel.map_err(|error| refuse(&format!("kernel {name}"), error))?;
        let code = self.code_of(symbol);
        let words = || code.iter().flat_map(|part| part.split_ascii_whitespace());
        let has = |starts: &[&str], qualifiers: &[&str]| {
            words().any(|word| {
                starts.iter().any(|start| word.starts_with(start))
                    && qualifiers.iter().any(|qualifier| word.contains(qualifier))
                    && !word.contains(".shared")
            })
        };
        Ok(Arc::new(Function {
            name: name.into(),
            symbol: CString::new(symbol).unwrap_or_default(),
            device,
            constant_bytes: loaded.constant_bytes,
            most_dynamic_shared: DEFAULT_SHARED.saturating_sub(kernel.static_shared_bytes()).into(),
            carveout: AtomicI32::new(-1),
            may_poll: has(
                &["ld.", "atom."],
                &["atom.", ".volatile", ".acquire", ".relaxed", ".cv"],
            ),
            may_signal: has(&["st.", "atom.", "red.", "fence.", "membar."], &[".volatile", ".sys"]),
            uses_heap: words().any(|word| matches!(word, "malloc," | "free,")),
            has_polled_host: AtomicBool::new(false),
            kernel,
        }))
    }

    /// The text of a kernel, and that of all the module's device functions if it calls any.
    fn code_of(&self, symbol: &str) -> Vec<&str> {
        let parts = || self.text.split("\n}");
        let heading = format!(".entry {symbol}(");
        let Some((_, own)) = parts().find_map(|part| part.split_once(&heading)) else {
            return vec![&self.text];
        };
        let functions = parts().filter(|part| !part.contains(".entry "));
        functions.filter(|_| own.contains("call")).chain([own]).collect()
    }
}

impl Drop for Loaded {
    fn drop(&mut self) {
        self.variables.values().for_each(|one| one.retire(Freed::Call(Site::default())));
    }
}

impl Function {
    /// How long a launch may run before we take it to be waiting for the host.
    pub(super) fn patience(&self) -> Duration {
        match (self.may_poll, self.has_polled_host.load(Relaxed)) {
            (false, _) => LONG_PATIENCE,
            (true, false) => Duration::from_millis(250),
            (true, true) => Duration::from_millis(2),
        }
    }
}
