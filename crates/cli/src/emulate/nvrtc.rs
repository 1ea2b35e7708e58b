//! Finds NVIDIA's NVRTC, and puts `nvrtc.c` before it on the loader's path.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use anyhow::Result;

use super::compiler::{self, output};
use super::toolkit;

/// The first copy of each major version, with its file's name. The loader's path comes first, then the wheels of
/// the Python on the `PATH`, and then the compiler's toolkit, which the stand-in at `root` links to.
pub fn find(root: &Path) -> Vec<(&'static str, PathBuf)> {
    let listed = std::env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
    let listed = std::env::split_paths(&listed).filter(|folder| !toolkit::is_ours(folder));
    let python = compiler::on_path("python3");
    let prefix = python.as_deref().and_then(|python| python.parent()?.parent());
    let wheels = prefix.into_iter().flat_map(compiler::wheel_folders);
    let wheels =
        wheels.flat_map(|nvidia| ["cu13/lib", "cuda_nvrtc/lib"].map(|name| nvidia.join(name)));
    let folders: Vec<_> = listed.chain(wheels).chain([root.join("lib64")]).collect();
    let names = ["libnvrtc.so.13", "libnvrtc.so.12"];
    let mut found: Vec<(&str, PathBuf)> = Vec::new();
    for (folder, name) in folders.iter().flat_map(|folder| names.map(|name| (folder, name))) {
        let is_new = found.iter().all(|one| one.0 != name);
        found.extend(
            folder.join(name).canonicalize().ok().filter(|_| is_new).map(|file| (name, file)),
        );
    }
    found
}

/// Fills `draft` with a library for each of those copies. The names with no version stand for the first.
pub fn write(draft: &Path, copies: &[(&str, PathBuf)]) -> Result<()> {
    let (cc, work) = (compiler::for_c()?, tempfile::tempdir_in(draft)?);
    let [source, versions, stub] =
        ["nvrtc.c", "versions", "stub.so"].map(|name| work.path().join(name));
    for (name, real) in copies {
        let path: String = real
            .as_os_str()
            .as_encoded_bytes()
            .iter()
            .map(|byte| format!("\\{byte:03o}"))
            .collect();
        fs::write(&source, format!("#define REAL \"{path}\"\n{}", include_str!("nvrtc.c")))?;
        fs::write(&versions, format!("{name} {{ global: *; }};"))?;
        // The two libraries have one name, so ours must need the other by its path. A stub with that path as its
        // name makes the linker write that.
        let words = |text: &'static str| text.split(' ').map(OsStr::new);
        let stub_of = [real.as_ref(), "-o".as_ref(), stub.as_ref()];
        output(&cc, words("-shared -xc /dev/null -Xlinker -soname -Xlinker").chain(stub_of))?;
        let options = format!(
            "-Wl,-z,nodelete,--no-as-needed,-soname,{name},--version-script,{}",
            versions.display()
        );
        let target = draft.join(name);
        let rest = [
            options.as_ref(),
            source.as_ref(),
            stub.as_ref(),
            "-ldl".as_ref(),
            "-o".as_ref(),
            target.as_ref(),
        ];
        output(&cc, words("-shared -fPIC").chain(rest))?;
        for plain in ["libnvrtc.so", "libnvrtc-anabranch.so"] {
            _ = symlink(name, draft.join(plain));
        }
        // NVRTC opens its companion by name.
        for file in real.with_file_name("").read_dir()?.flatten() {
            if file.file_name().as_encoded_bytes().starts_with(b"libnvrtc-builtins.so.") {
                _ = symlink(file.path(), draft.join(file.file_name()));
            }
        }
    }
    Ok(())
}
