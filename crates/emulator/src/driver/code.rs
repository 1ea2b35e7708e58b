//! Modules and libraries, and the handles of their kernels.
//!
//! A module belongs to a context, and has `CUfunction`s. A library belongs to none, and has `CUkernel`s. For each
//! context that asks, it has a module with the same code.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;

use super::contexts::{device_of, given};
use super::images::{self, Options, in_file, in_memory};
use crate::core::error::{require, valid};
use crate::core::memory::Allocation;
use crate::core::modules::{Function, Image};
use crate::core::{Error, Handle, Result, lock, new_handle};
use crate::runtime::abi::{In, Out};

/// The context of a module.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Home {
    pub context: Handle,
    /// The context's id, which a reset changes.
    id: Handle,
    pub device: usize,
}

/// A module, or a library.
struct Code {
    image: Arc<Image>,
    /// A library has none.
    home: Option<Home>,
    /// The library that a module is of, or 0.
    library: Handle,
    /// The handle of each kernel, by its name.
    kernels: BTreeMap<Arc<str>, Handle>,
}

/// What the handle of a kernel stands for.
#[derive(Clone)]
pub struct Entry {
    /// Its module or library.
    pub code: Handle,
    pub home: Option<Home>,
    image: Arc<Image>,
    name: Arc<str>,
}

struct Table {
    code: BTreeMap<Handle, Code>,
    entries: BTreeMap<Handle, Entry>,
}

/// The state may be locked under it.
static TABLE: Mutex<Table> = Mutex::new(Table { code: BTreeMap::new(), entries: BTreeMap::new() });

impl Home {
    /// That of a context, or with null that of the calling thread's.
    fn of(context: Handle) -> Result<Self> {
        let (context, mut state) = (given(context)?, lock()?);
        let context = state.owner(context);
        state.context(context).map(|found| Self { context, id: found.id, device: found.device })
    }

    fn is_alive(self) -> bool {
        lock().is_ok_and(|mut state| state.context(self.context).is_ok_and(|one| one.id == self.id))
    }
}

impl Table {
    fn add(
        &mut self,
        image: Arc<Image>,
        names: Vec<Arc<str>>,
        home: Option<Home>,
        library: Handle,
    ) -> Handle {
        self.remove(|_, code| code.home.is_some_and(|home| !home.is_alive()));
        let handle = new_handle();
        let kernels: BTreeMap<_, _> = names.into_iter().map(|name| (name, new_handle())).collect();
        for (name, &kernel) in &kernels {
            self.entries.insert(
                kernel,
                Entry { code: handle, home, image: image.clone(), name: name.clone() },
            );
        }
        self.code.insert(handle, Code { image, home, library, kernels });
        handle
    }

    fn remove(&mut self, is_chosen: impl Fn(Handle, &Code) -> bool) {
        self.code.retain(|&handle, code| {
            if !is_chosen(handle, code) {
                return true;
            }
            code.kernels.values().for_each(|kernel| drop(self.entries.remove(kernel)));
            if code.library == 0 {
                code.image.free_managed();
            }
            false
        });
    }

    /// A module, or else a library.
    fn get(&self, handle: Handle, is_module: bool) -> Result<&Code> {
        let is_right =
            |code: &&Code| code.home.map_or(!is_module, |home| is_module && home.is_alive());
        self.code.get(&handle).filter(is_right).ok_or(Error::InvalidResourceHandle)
    }

    /// A library's module in a context.
    fn module_of(&mut self, library: Handle, home: Home) -> Result<Handle> {
        let Code { image, kernels, .. } = self.get(library, false)?;
        let found =
            self.code.iter().find(|(_, code)| (code.library, code.home) == (library, Some(home)));
        Ok(match found {
            Some((&module, _)) => module,
            None => self.add(image.clone(), kernels.keys().cloned().collect(), Some(home), library),
        })
    }
}

/// What a `CUfunction` or a `CUkernel` stands for, unless it is the runtime's or is not valid.
pub fn entry(handle: Handle) -> Option<Entry> {
    let found = TABLE.lock().entries.get(&handle).cloned();
    found.filter(|entry| entry.home.is_none_or(Home::is_alive))
}

/// The kernel with such a handle, for a device.
pub fn loaded_function(handle: Handle, device: usize) -> Result<Arc<Function>> {
    let entry = entry(handle).ok_or(Error::InvalidDeviceFunction)?;
    require(entry.home.is_none_or(|home| home.device == device), Error::InvalidResourceHandle)?;
    entry.image.function(device, &entry.name)
}

/// The `CUfunction` in a context and the `CUkernel` for a handle of either kind. The latter is 0 without a library.
pub fn both_handles(handle: Handle, context: Handle) -> Result<(Handle, Handle)> {
    let Some(Entry { code, home, name, .. }) = entry(handle) else { return Ok((handle, 0)) };
    let mut table = TABLE.lock();
    let module = if home.is_some() { code } else { table.module_of(code, Home::of(context)?)? };
    let module = table.get(module, true)?;
    let library = table.code.get(&module.library);
    Ok((module.kernels[&name], library.map_or(0, |library| library.kernels[&name])))
}

fn load(out: Out<Handle>, bytes: &[u8], options: Options, home: Option<Home>) -> Result {
    out.make(|| {
        let text = images::text(bytes, options)?;
        let kernels = anabranch_ptx::signatures(&text);
        let kernels =
            kernels.or_else(|error| options.refuse(Error::InvalidPtx, &error.to_string()))?;
        let image = Image::unlisted(text);
        home.map_or(Ok(()), |home| image.load_on(home.device))?;
        options.finish("")?;
        Ok(TABLE.lock().add(image, kernels.into_iter().map(|one| one.0.into()).collect(), home, 0))
    })
}

fn load_module(out: Out<Handle>, bytes: Result<Vec<u8>>, options: Options) -> Result {
    let home = Home::of(0)?;
    lock()?.usable_device()?;
    load(out, &bytes?, options, Some(home))
}

/// Launches that have been issued go on.
fn unload(handle: Handle, is_module: bool) -> Result {
    let mut table = TABLE.lock();
    require(table.get(handle, is_module)?.library == 0, Error::NotPermitted)?;
    table.remove(|one, code| one == handle || code.library == handle);
    Ok(())
}

fn find_kernel(code: Handle, is_module: bool, name: In<u8>) -> Result<Handle> {
    let name = String::from_utf8_lossy(&name.text()?).into_owned();
    TABLE.lock().get(code, is_module)?.kernels.get(&*name).copied().ok_or(Error::NotFound)
}

fn kernels(code: Handle, is_module: bool) -> Result<Vec<Handle>> {
    Ok(TABLE.lock().get(code, is_module)?.kernels.values().copied().collect())
}

fn give_kernels(out: Out<Handle>, room: u32, all: Vec<Handle>) -> Result {
    out.set_all(&all[..all.len().min(room as usize)])
}

fn variable(code: Handle, is_module: bool, name: In<u8>) -> Result<Arc<Allocation>> {
    let (image, home) =
        TABLE.lock().get(code, is_module).map(|code| (code.image.clone(), code.home))?;
    let device = home.map_or_else(|| device_of(0), |home| Ok(home.device))?;
    image.variable(device, &String::from_utf8_lossy(&name.text()?))
}

fn give_variable(address: Out<usize>, bytes: Out<usize>, variable: &Allocation) -> Result {
    address.offer(variable.address);
    bytes.offer(variable.bytes);
    valid(!address.is_null() || !bytes.is_null())
}

/// The module of a `CUfunction`, or the library of a `CUkernel`.
fn code_of(kernel: Handle, is_module: bool) -> Result<Handle> {
    let found = entry(kernel).filter(|entry| entry.home.is_some() == is_module);
    found.map(|entry| entry.code).ok_or(Error::InvalidResourceHandle)
}

export!(
    fn cuModuleLoad(out: Out<Handle>, path: In<u8>) -> Result {
        load_module(out, in_file(path), Options::none())
    }

    #[also(cuModuleLoadFatBinary)]
    fn cuModuleLoadData(out: Out<Handle>, image: In<u8>) -> Result {
        load_module(out, in_memory(image), Options::none())
    }

    fn cuModuleLoadDataEx(
        out: Out<Handle>,
        image: In<u8>,
        count: u32,
        ids: In<u32>,
        values: Out<usize>,
    ) -> Result {
        load_module(out, in_memory(image), Options { count, ids, values })
    }

    fn cuModuleUnload(module: Handle) -> Result {
        unload(module, true)
    }

    fn cuModuleGetLoadingMode(out: Out<u32>) -> Result {
        const LAZY: u32 = 2;
        out.set(LAZY)
    }

    fn cuModuleGetFunction(out: Out<Handle>, module: Handle, name: In<u8>) -> Result {
        let found = find_kernel(module, true, name)?;
        super::launches::function(found).and_then(|_| out.set(found))
    }

    fn cuModuleGetFunctionCount(out: Out<u32>, module: Handle) -> Result {
        out.set(kernels(module, true)?.len() as u32)
    }

    fn cuModuleEnumerateFunctions(out: Out<Handle>, room: u32, module: Handle) -> Result {
        give_kernels(out, room, kernels(module, true)?)
    }

    fn cuModuleGetGlobal_v2(
        address: Out<usize>,
        bytes: Out<usize>,
        module: Handle,
        name: In<u8>,
    ) -> Result {
        give_variable(address, bytes, &*variable(module, true, name)?)
    }

    fn cuFuncGetModule(out: Out<Handle>, function: Handle) -> Result {
        out.set(code_of(function, true)?)
    }

    // These two are also given options for the library, which are hints.
    fn cuLibraryLoadData(
        out: Out<Handle>,
        image: In<u8>,
        ids: In<u32>,
        values: Out<usize>,
        count: u32,
    ) -> Result {
        load(out, &in_memory(image)?, Options { count, ids, values }, None)
    }

    fn cuLibraryLoadFromFile(
        out: Out<Handle>,
        path: In<u8>,
        ids: In<u32>,
        values: Out<usize>,
        count: u32,
    ) -> Result {
        load(out, &in_file(path)?, Options { count, ids, values }, None)
    }

    fn cuLibraryUnload(library: Handle) -> Result {
        unload(library, false)
    }

    fn cuLibraryGetKernel(out: Out<Handle>, library: Handle, name: In<u8>) -> Result {
        out.set(find_kernel(library, false, name)?)
    }

    fn cuLibraryGetKernelCount(out: Out<u32>, library: Handle) -> Result {
        out.set(kernels(library, false)?.len() as u32)
    }

    fn cuLibraryEnumerateKernels(out: Out<Handle>, room: u32, library: Handle) -> Result {
        give_kernels(out, room, kernels(library, false)?)
    }

    fn cuLibraryGetModule(out: Out<Handle>, library: Handle) -> Result {
        let home = Home::of(0)?;
        out.make(|| TABLE.lock().module_of(library, home))
    }

    fn cuLibraryGetGlobal(
        address: Out<usize>,
        bytes: Out<usize>,
        library: Handle,
        name: In<u8>,
    ) -> Result {
        give_variable(address, bytes, &*variable(library, false, name)?)
    }

    fn cuLibraryGetManaged(
        address: Out<usize>,
        bytes: Out<usize>,
        library: Handle,
        name: In<u8>,
    ) -> Result {
        let (image, name) = (TABLE.lock().get(library, false)?.image.clone(), name.text()?);
        let found = image.managed()?.get(&*String::from_utf8_lossy(&name));
        give_variable(address, bytes, found.ok_or(Error::NotFound)?)
    }

    fn cuKernelGetLibrary(out: Out<Handle>, kernel: Handle) -> Result {
        out.set(code_of(kernel, false)?)
    }

    fn cuKernelGetFunction(out: Out<Handle>, kernel: Handle) -> Result {
        given(0).and_then(|_| super::launches::function(kernel))?;
        out.set(both_handles(kernel, 0)?.0)
    }
);
