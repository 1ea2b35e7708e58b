//! Finds NVIDIA's shared libraries.

use std::env;
use std::ffi::{CStr, OsStr, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use libloading::Library;

/// A library that stays loaded for the life of the process.
pub(super) struct Found {
    pub library: &'static Library,
    pub file: PathBuf,
}

/// Opens the first of `files` that exports `symbol` and that `accept` takes, or says what was tried.
///
/// Looks in `folders`, on the loader's path and, if the library comes in a `wheel`, in toolkits and
/// Python environments.
pub(super) fn find<T>(
    files: &[String],
    symbol: &str,
    wheel: Option<&str>,
    folders: &[PathBuf],
    accept: impl Fn(Found) -> Result<T, String>,
) -> Result<T, String> {
    let installed = wheel.map(installations).unwrap_or_default();
    let loader = PathBuf::new();
    let mut refusals = Vec::new();
    for folder in folders.iter().chain([&loader]).chain(&installed) {
        for file in files {
            let path = folder.join(file);
            if *folder != loader && !path.exists() {
                continue;
            }
            match open(&path, symbol).and_then(&accept) {
                Ok(found) => return Ok(found),
                Err(why) if why.starts_with(&format!("{file}: cannot open")) => {}
                Err(why) => refusals.push(format!("{}: {why}", path.display())),
            }
        }
    }
    if !refusals.is_empty() {
        return Err(refusals.join("; "));
    }
    let mut places: Vec<_> = folders.iter().map(|dir| format!("in {}", dir.display())).collect();
    places.push("on the loader's path".into());
    places.extend(wheel.map(|_| "in CUDA toolkits, or in pip's nvidia packages".into()));
    Err(format!("found no {} {}", files.join(" or "), places.join(", ")))
}

fn open(path: &Path, symbol: &str) -> Result<Found, String> {
    // SAFETY: a file of this name is taken to be NVIDIA's library, as the linker would take it.
    let library = unsafe { Library::new(path) }.map_err(|error| error.to_string())?;
    let library = &*Box::leak(Box::new(library));
    // SAFETY: the symbol's address is only looked at.
    let address = unsafe { library.get::<*const c_void>(symbol.as_bytes()) };
    let address = *address.map_err(|_| format!("it has no function {symbol}"))?;
    // SAFETY: zeros are a valid `Dl_info`, and `dladdr` stores a C string that lives with the library.
    let file = unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        match libc::dladdr(address, &mut info) {
            0 => path.to_owned(),
            _ => OsStr::from_bytes(CStr::from_ptr(info.dli_fname).to_bytes()).into(),
        }
    };
    Ok(Found { library, file })
}

/// The folders where toolkits and pip put the library of `wheel`.
fn installations(wheel: &str) -> Vec<PathBuf> {
    let variable = |name: &str| env::var_os(name).filter(|value| !value.is_empty());
    let list =
        |name| variable(name).map_or_else(Vec::new, |value| env::split_paths(&value).collect());
    let named = |names: &[&str]| -> Vec<PathBuf> {
        names.iter().filter_map(|name| variable(name)).map(PathBuf::from).collect()
    };

    let mut toolkits = named(&["CUDA_HOME", "CUDA_PATH", "CONDA_PREFIX"]);
    toolkits.extend(["/usr/local/cuda".into(), "/opt/cuda".into()]);
    toolkits.extend(children(Path::new("/usr/local"), "cuda-"));

    let mut prefixes = named(&["VIRTUAL_ENV", "CONDA_PREFIX"]);
    prefixes.extend(list("PATH").iter().filter_map(|bin| bin.parent().map(Path::to_owned)));
    prefixes.extend(dirs::home_dir().map(|home| home.join(".local")));
    let mut sites = list("PYTHONPATH");
    for python in prefixes.iter().flat_map(|prefix| children(&prefix.join("lib"), "python3")) {
        sites.extend([python.join("site-packages"), python.join("dist-packages")]);
    }

    let toolkits = toolkits.iter().flat_map(|root| [root.join("lib64"), root.join("lib")]);
    let wheels = sites.iter().flat_map(|site| {
        ["cu13", wheel].map(|package| site.join("nvidia").join(package).join("lib"))
    });
    // A relative folder would load code from wherever the program happens to be started.
    toolkits.chain(wheels).filter(|folder| folder.is_absolute()).collect()
}

/// The entries of `folder` whose names start with `prefix`, in falling order.
pub(super) fn children(folder: &Path, prefix: &str) -> Vec<PathBuf> {
    let entries = std::fs::read_dir(folder).into_iter().flatten().flatten();
    let matching = entries.filter(|entry| entry.file_name().to_string_lossy().starts_with(prefix));
    let mut paths: Vec<_> = matching.map(|entry| entry.path()).collect();
    paths.sort_by(|a, b| b.cmp(a));
    paths
}
