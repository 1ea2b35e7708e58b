//! Makes the folder that stands in for a CUDA toolkit.
//!
//! ```text
//! bin/             nvidia-smi, and an nvcc that chooses the architecture and calls driver/nvcc
//! driver/          a link to NVIDIA's nvcc, its settings, and our ptxas, fatbinary and nvlink
//! include/, nvvm/  links to NVIDIA's headers and back end
//! lib64/           the emulator, and a library for each of NVIDIA's that forwards to it
//! lib64/cuda-*/    the drivers of older versions, each made when it is first asked for
//! lib64/nvrtc-*/   what stands before some copies of NVRTC, made in the same way
//! host/            gcc and its like, with line information
//! make/            a shell for Make that replaces /usr/local/cuda in its commands
//! ```
//!
//! Built programs and CMake's caches hold the folder's path, so it stays the same while the paths of this command
//! and of nvcc do. Its contents are made again when either changes.

use std::env::var_os;
use std::fs::{self, DirBuilder, File};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anabranch_emulator_settings::Version;
use anyhow::{Context, Result, ensure};
use sha2::{Digest, Sha256};

use super::compiler::{self, Parts};
use super::{libraries, nvrtc};

/// Where NVIDIA's installers put the toolkit.
pub const USUAL_HOME: &str = "/usr/local/cuda";
pub const HOST_COMPILERS: &str = "host";
/// Make reads this file before any other.
pub const MAKEFILE: &str = "make/shell.mk";
/// Lists the architectures that the compiler knows.
pub const ARCHITECTURES: &str = "driver/architectures";
/// Describes the files from which a stand-in was made. Its time is that of the latest use.
const STAMP: &str = "anabranch-stamp";
/// How many stand-ins the cache holds.
const KEPT: usize = 8;

/// nvcc reads this from the folder of the link by which it is called, and takes its programs from the `PATH`.
const PROFILE: &str = r#"TOP = @
CICC_PATH = $(TOP)/nvvm/bin
NVVMIR_LIBRARY_DIR = $(TOP)/nvvm/libdevice
PATH += $(_HERE_):$(CICC_PATH):
INCLUDES += "-I$(TOP)/include" $(_SPACE_)
SYSTEM_INCLUDES += "-isystem" "$(TOP)/include/cccl" $(_SPACE_)
LIBRARIES =+ $(_SPACE_) "-L$(TOP)/lib64/stubs" "-L$(TOP)/lib64" "-Wl,-rpath,$(TOP)/lib64"
"#;

/// Whether `folder` holds programs of a stand-in.
pub fn has_stand_ins(folder: &Path) -> bool {
    folder.join("..").join(STAMP).exists()
}

/// Whether `folder` is anywhere in a stand-in.
pub fn is_ours(folder: &Path) -> bool {
    folder.ancestors().any(|one| one.join(STAMP).exists())
}

fn digest(text: &str) -> String {
    Sha256::digest(text)[..6].iter().map(|byte| format!("{byte:02x}")).collect()
}

/// The folders that the loader must search before `lib64`, for this version of the driver and for NVRTC.
pub fn overlays(root: &Path, cuda: Version) -> Result<Vec<PathBuf>> {
    let (libraries, copies) = (root.join("lib64"), nvrtc::find(root));
    let make = |name: String, fill: &dyn Fn(&Path) -> Result<()>| {
        let folder = libraries.join(name);
        if !folder.exists() {
            let draft = tempfile::tempdir_in(&libraries)?;
            fill(draft.path()).with_context(|| format!("cannot prepare {}", folder.display()))?;
            // Another command may have been faster.
            fs::rename(draft.path(), &folder)
                .or_else(|error| if folder.exists() { Ok(()) } else { Err(error) })?;
        }
        Ok(folder)
    };
    let driver = cuda
        .folder()
        .map(|name| make(name, &|draft| libraries::write_driver(draft, &libraries, cuda)));
    let name = (!copies.is_empty()).then(|| format!("nvrtc-{}", digest(&format!("{copies:?}"))));
    driver
        .into_iter()
        .chain(name.map(|name| make(name, &|draft| nvrtc::write(draft, &copies))))
        .collect()
}

/// Gives the path of an up-to-date stand-in for `nvcc`. One without a compiler can still run programs.
pub fn prepare(nvcc: Option<&Path>) -> Result<PathBuf> {
    let command = std::env::current_exe().context("cannot find this command's own file")?;
    let cache = cache()?;
    let root = cache.join(digest(&format!("{command:?} {nvcc:?}")));
    let emulator = libraries::chosen_emulator()?;
    let stamp = || {
        // The time of the folder of headers changes when another library is installed.
        let include = root.join("include");
        let sources = [Some(&*command), nvcc, emulator.as_deref(), Some(&include)];
        let about =
            |path: &Path| path.metadata().map(|file| (file.len(), file.modified().ok())).ok();
        format!("{emulator:?} {:?}", sources.map(|source| source.and_then(about)))
    };
    let unwritable = || format!("cannot prepare {}", root.display());
    let lock = File::create(cache.join("lock")).with_context(unwritable)?;
    lock.lock().with_context(unwritable)?;
    if fs::read_to_string(root.join(STAMP)).ok() != Some(stamp()) {
        let draft = cache.join("draft");
        _ = fs::remove_dir_all(&draft);
        fill(&draft, &root, &command, nvcc).with_context(unwritable)?;
        _ = fs::remove_dir_all(&root);
        fs::rename(draft, &root).with_context(unwritable)?;
        fs::write(root.join(STAMP), stamp()).with_context(unwritable)?;
        evict(&cache)?;
    }
    File::options().append(true).open(root.join(STAMP))?.set_modified(SystemTime::now())?;
    Ok(root)
}

/// The folder of the stand-ins. Build files use its path without quotes, so it has no special character.
fn cache() -> Result<PathBuf> {
    // SAFETY: this call has no preconditions.
    let user = unsafe { libc::geteuid() };
    let places = [
        var_os("XDG_CACHE_HOME").map(|cache| Path::new(&cache).join("anabranch/emulate")),
        var_os("HOME").map(|home| Path::new(&home).join(".cache/anabranch/emulate")),
        Some(std::env::temp_dir().join(format!("anabranch-emulate-{user}"))),
    ];
    let is_plain = |byte: &u8| byte.is_ascii_alphanumeric() || b"/._-+@".contains(byte);
    let is_usable = |folder: &PathBuf| {
        folder.is_absolute()
            && folder.as_os_str().as_bytes().iter().all(is_plain)
            && DirBuilder::new().recursive(true).mode(0o700).create(folder).is_ok()
            && folder.symlink_metadata().is_ok_and(|folder| folder.uid() == user)
    };
    places.into_iter().flatten().find(is_usable).context(
        "there is no place for the emulator's files; set XDG_CACHE_HOME to a folder of your own \
         whose path has no spaces or other special characters",
    )
}

/// Removes all but the stand-ins that were used last.
fn evict(cache: &Path) -> Result<()> {
    let used = |root: PathBuf| Some((root.join(STAMP).metadata().ok()?.modified().ok()?, root));
    let mut all: Vec<_> = cache.read_dir()?.flatten().filter_map(|one| used(one.path())).collect();
    all.sort();
    all.iter().rev().skip(KEPT).for_each(|(_, root)| _ = fs::remove_dir_all(root));
    Ok(())
}

/// Writes to `draft` a stand-in that will be at `root`.
fn fill(draft: &Path, root: &Path, command: &Path, nvcc: Option<&Path>) -> Result<()> {
    for folder in ["bin", "driver", "nvvm", "lib64", "make", HOST_COMPILERS] {
        fs::create_dir_all(draft.join(folder))?;
    }
    let quoted = command.as_os_str().as_bytes().split(|&byte| byte == b'\'');
    let quoted = quoted.collect::<Vec<_>>().join(&br"'\''"[..]);
    let top = root.display();
    let tool = |folder: &str, name: &str| {
        let path = draft.join(folder).join(name);
        let call = format!("' emulate-tool {top} {name} -- \"$@\"\n");
        fs::write(&path, [b"#!/bin/sh\nexec '", &*quoted, call.as_bytes()].concat())?;
        fs::set_permissions(path, fs::Permissions::from_mode(0o755))
    };
    tool("bin", "nvcc")?;
    tool("bin", "nvidia-smi")?;
    tool("make", "sh")?;
    fs::write(draft.join(MAKEFILE), format!("SHELL = {top}/make/sh\n"))?;
    for name in ["cc", "c++", "gcc", "g++", "clang", "clang++"] {
        if compiler::on_path(name).is_some() {
            tool(HOST_COMPILERS, name)?;
        }
    }
    let parts = nvcc.map(Parts::of).transpose()?;
    if let Some(parts) = &parts {
        let include = &parts.include;
        let has_headers = include.join("cuda_runtime.h").exists();
        ensure!(has_headers, "the CUDA runtime's headers are not in {}", include.display());
        symlink(include, draft.join("include"))?;
        symlink(&parts.back_end, draft.join("nvvm/bin"))?;
        symlink(&parts.libdevice, draft.join("nvvm/libdevice"))?;
        for name in ["driver/nvcc", "driver/cudafe++", "driver/crt", "bin/crt", "bin/bin2c"] {
            let name = Path::new(name);
            symlink(parts.programs.join(name.file_name().unwrap_or_default()), draft.join(name))?;
        }
        ["ptxas", "fatbinary", "nvlink"].iter().try_for_each(|name| tool("driver", name))?;
        fs::write(draft.join("driver/nvcc.profile"), PROFILE.replace('@', &top.to_string()))?;
        fs::write(draft.join(ARCHITECTURES), &parts.architectures)?;
    }
    symlink("lib64", draft.join("lib"))?;
    libraries::write(&draft.join("lib64"), &root.join("lib64"), parts.as_ref())
}
