//! Loads NVIDIA's libraries on first use: the first copy that suits both the driver and the GPU.

mod advice;
mod cudnn;
mod files;
mod target;

use std::ops::Deref;
use std::path::{Path, PathBuf};

pub(crate) use advice::for_gpus as advice_for_gpus;
pub(crate) use cudnn::cudnn;
use parking_lot::Mutex;
use target::Needs;
pub(crate) use target::Target;

use super::places::{beside, sibling};
use super::search::{Found, Wanted};
use super::sys::blas::Cublas;
use super::sys::cublas::CublasLt;
use super::sys::driver::{CUDA_ERROR_STUB_LIBRARY, Driver};
use super::sys::nccl::Nccl;
use super::sys::nvrtc::Nvrtc;
use crate::base::error::{Cause, ErrorKind};
use crate::base::exit;
use crate::base::system::{self, nvidia_file};

/// A library's functions, with where they came from.
pub(crate) struct Loaded<T> {
    table: T,
    pub file: PathBuf,
    /// Major, minor and, where the library tells it, patch.
    pub version: Vec<usize>,
    /// The copies that were found before this one, each with why it was refused.
    pub passed_over: Vec<String>,
    needs: Needs,
}

impl<T> Loaded<T> {
    /// # Safety
    /// `found` is the library that `resolve` takes it for.
    unsafe fn new(
        found: Found,
        resolve: unsafe fn(&libloading::Library) -> T,
        version: Vec<usize>,
        needs: Needs,
    ) -> Self {
        let file = found.file.clone();
        Self {
            // SAFETY: the caller's promise.
            table: unsafe { resolve(&found.keep()) },
            file,
            version,
            passed_over: Vec::new(),
            needs,
        }
    }
}

impl<T> Deref for Loaded<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        &self.table
    }
}

/// Why there is no usable copy of a library.
#[derive(Debug)]
pub(crate) struct Missing {
    library: &'static str,
    pub reason: String,
    /// What the user can do about it, as sentences.
    pub remedy: Option<String>,
}

impl From<Missing> for Cause {
    fn from(Missing { library, reason, remedy }: Missing) -> Self {
        let remedy = remedy.map(|remedy| format!(". {}", remedy.trim_end_matches('.')));
        Box::new(ErrorKind::LibraryUnavailable {
            library,
            reason: reason + &remedy.unwrap_or_default(),
        })
    }
}

pub(crate) type Loading<T> = Result<&'static Loaded<T>, Missing>;

/// The loaded copies of a library: at most one for each kind of [`Needs`]. A failure is not kept, since
/// a later search may name other folders.
struct Shelf<T: 'static> {
    library: &'static str,
    remedy: fn(Target) -> Option<String>,
    loaded: Mutex<Vec<&'static Loaded<T>>>,
}

impl<T> Shelf<T> {
    const fn new(library: &'static str, remedy: fn(Target) -> Option<String>) -> Self {
        Self { library, remedy, loaded: Mutex::new(Vec::new()) }
    }

    fn get(
        &self,
        target: Target,
        load: impl FnOnce() -> Result<(Loaded<T>, Vec<String>), String>,
    ) -> Loading<T> {
        let mut loaded = self.loaded.lock();
        if let Some(library) = loaded.iter().find(|library| target.admits(library.needs).is_ok()) {
            return Ok(library);
        }
        exit::renew();
        let load = || {
            let _inside = exit::InsideLibrary::enter().ok_or("the process is exiting")?;
            load().inspect(|_| exit::renew())
        };
        let (library, passed_over) = load().map_err(|reason| {
            let remedy = (self.remedy)(target).filter(|_| system::HAS_CUDA);
            Missing { library: self.library, reason, remedy }
        })?;
        let library = Box::leak(Box::new(Loaded { passed_over, ..library }));
        loaded.push(library);
        Ok(library)
    }
}

pub(crate) fn driver(folders: &[PathBuf]) -> Loading<Driver> {
    static DRIVER: Shelf<Driver> = Shelf::new("the CUDA driver", advice::driver);
    let accept = |found: Found, ()| {
        let mut version = 0;
        // SAFETY: this is the driver, and the call only stores the version.
        let status = unsafe { Driver::resolve(&found.library).cuDriverGetVersion(&mut version) };
        if status == Some(CUDA_ERROR_STUB_LIBRARY) {
            return Err(
                "it is a toolkit's stub, for linking only; take its folder off the library path"
                    .into(),
            );
        }
        let (major, minor) = (version as usize / 1000, version as usize % 1000 / 10);
        if major < 12 {
            return Err(format!("it supports CUDA {major}.{minor}, but 12.0 or later is needed"));
        }
        // SAFETY: as above.
        Ok(unsafe { Loaded::new(found, Driver::resolve, vec![major, minor], Needs::NOTHING) })
    };
    DRIVER.get(Target::ANY, || {
        let wanted = Wanted { files: &[nvidia_file("cuda", "1")], symbol: "cuInit", wheel: None };
        wanted.find(folders, |_| Ok(()), accept)
    })
}

/// NVRTC for code that no GPU will run. It neither needs nor loads the driver.
pub(crate) fn nvrtc(folders: &[PathBuf]) -> Loading<Nvrtc> {
    nvrtc_for(folders, Target::ANY)
}

pub(crate) fn nvrtc_for(folders: &[PathBuf], target: Target) -> Loading<Nvrtc> {
    static NVRTC: Shelf<Nvrtc> = Shelf::new("NVRTC", advice::nvrtc);
    let accept = |found: Found, must_know_gpu| {
        let (mut major, mut minor) = (0, 0);
        // SAFETY: this is NVRTC, and the call only stores the version.
        unsafe { Nvrtc::resolve(&found.library).nvrtcVersion(&mut major, &mut minor) };
        let needs = Needs::of_cuda(major as usize);
        let with_gpu = Needs::of_toolkit(major as usize, minor as usize);
        target.admits(if must_know_gpu { with_gpu } else { needs })?;
        // NVRTC 13.0 has no run path, so it finds this companion only if that is loaded already.
        let name = nvidia_file("nvrtc-builtins", &format!("{major}.{minor}"));
        let near = sibling(&found.file, &name);
        // SAFETY: the file is part of NVRTC.
        let companion = unsafe { system::open_library(&near.unwrap_or(name.clone().into()))? };
        std::mem::forget(companion.ok_or_else(|| format!("it lacks its {name}"))?);
        // SAFETY: as above.
        Ok(unsafe {
            Loaded::new(found, Nvrtc::resolve, vec![major as usize, minor as usize], needs)
        })
    };
    NVRTC.get(target, || {
        let files = &target.files("nvrtc");
        let wanted = Wanted { files, symbol: "nvrtcVersion", wheel: Some("cuda_nvrtc") };
        // One that is too old for the GPU still writes PTX for an earlier one, so it is the last resort.
        let find = |must_know_gpu| wanted.find(folders, |_| Ok(must_know_gpu), accept);
        let preferred = target.is_blackwell_or_later().then(|| find(true).ok()).flatten();
        preferred.map_or_else(|| find(false), Ok)
    })
}

pub(crate) fn cublas_lt(folders: &[PathBuf], target: Target) -> Loading<CublasLt> {
    static CUBLAS_LT: Shelf<CublasLt> = Shelf::new("cuBLASLt", advice::cublas);
    let accept = |found: Found, ()| {
        // SAFETY: this is cuBLASLt.
        unsafe {
            let version =
                split(CublasLt::resolve(&found.library).cublasLtGetVersion().unwrap_or(0));
            let needs = Needs::of_toolkit(version[0], version[1]);
            target.admits(needs).map(|()| Loaded::new(found, CublasLt::resolve, version, needs))
        }
    };
    CUBLAS_LT.get(target, || {
        let files = &target.files("cublasLt");
        Wanted { files, symbol: "cublasLtGetVersion", wheel: Some("cublas") }.find(
            folders,
            |_| Ok(()),
            accept,
        )
    })
}

pub(crate) fn cublas(folders: &[PathBuf], target: Target) -> Loading<Cublas> {
    static CUBLAS: Shelf<Cublas> = Shelf::new("cuBLAS", advice::cublas);
    // The two come together, and must be of one release.
    let lt = cublas_lt(folders, target)?;
    let target = target.only(lt.needs.cuda);
    let accept = |found, ()| {
        // SAFETY: this is cuBLAS.
        Ok(unsafe { Loaded::new(found, Cublas::resolve, lt.version.clone(), lt.needs) })
    };
    CUBLAS.get(target, || {
        let files = &target.files("cublas");
        let wanted = Wanted { files, symbol: "cublasCreate_v2", wheel: Some("cublas") };
        wanted.find(&beside(&lt.file, "cublas", folders), |_| Ok(()), accept)
    })
}

pub(crate) fn nccl(folders: &[PathBuf], target: Target) -> Loading<Nccl> {
    static NCCL: Shelf<Nccl> = Shelf::new("NCCL", advice::nccl);
    // No function tells what NCCL is built for, but its banner does.
    let inspect = |file: &Path| {
        let needs = files::number_after(file, "+cuda").map_or(Needs::NOTHING, Needs::of_cuda);
        target.admits(needs).map(|()| needs)
    };
    let accept = |found: Found, needs| {
        let mut code = 0;
        // SAFETY: this is NCCL, and the call only stores the version.
        unsafe { Nccl::resolve(&found.library).ncclGetVersion(&mut code) };
        // Earlier ones tie a call in progress to its thread, and the watchdog is another.
        if code < 22700 {
            return Err(format!("its version code is {code}, but 2.27 or later is needed"));
        }
        // SAFETY: as above.
        Ok(unsafe { Loaded::new(found, Nccl::resolve, split(code as usize), needs) })
    };
    NCCL.get(target, || {
        if !system::HAS_NCCL {
            return Err("there is no NCCL for this operating system".into());
        }
        let files = &[nvidia_file("nccl", "2")];
        Wanted { files, symbol: "ncclGetVersion", wheel: Some("nccl") }
            .find(folders, inspect, accept)
    })
}

/// Splits a version of the form 10000·major + 100·minor + patch.
fn split(version: usize) -> Vec<usize> {
    vec![version / 10000, version / 100 % 100, version % 100]
}
