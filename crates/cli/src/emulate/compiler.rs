//! Finds NVIDIA's compiler, and asks it where its parts are.

use std::env::{split_paths, var_os};
use std::ffi::OsStr;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

use super::toolkit;

/// The variable by which a user names the compiler.
pub const CHOICE: &str = "ANABRANCH_NVCC";

pub const MISSING: &str = "NVIDIA's compiler, nvcc, was not found. It needs no GPU. Install Anabranch's Python \
    package with its extra `cuda`, or a CUDA toolkit of version 12 or 13, or name an nvcc in ANABRANCH_NVCC";

pub fn is_program(path: &Path) -> bool {
    path.metadata().is_ok_and(|file| file.is_file() && file.permissions().mode() & 0o111 != 0)
}

/// The first program of this name on the `PATH`, outside our stand-ins.
pub fn on_path(name: &str) -> Option<PathBuf> {
    split_paths(&var_os("PATH")?).map(|folder| folder.join(name)).find(|path| is_real(path))
}

fn is_real(program: &Path) -> bool {
    is_program(program) && !program.parent().is_some_and(toolkit::has_stand_ins)
}

/// The host's C compiler.
pub fn for_c() -> Result<PathBuf> {
    let cc = ["cc", "gcc", "clang"].into_iter().find_map(on_path);
    cc.context("`emulate` needs a C compiler; install gcc and g++")
}

/// Where NVIDIA's wheels may be, in the Python environment at `prefix`.
pub fn wheel_folders(prefix: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let pythons = prefix.join("lib").read_dir().into_iter().flatten().flatten();
    let pythons =
        pythons.filter(|entry| entry.file_name().as_encoded_bytes().starts_with(b"python"));
    let folders = pythons.flat_map(|one| ["site", "dist"].map(|kind| (one.path(), kind)));
    folders.map(|(one, kind)| one.join(format!("{kind}-packages/nvidia")))
}

/// The compiler of those wheels.
fn in_wheels(prefix: &Path) -> Option<PathBuf> {
    let all = wheel_folders(prefix).map(|nvidia| nvidia.join("cu13/bin/nvcc"));
    all.filter(|nvcc| is_program(nvcc)).max()
}

/// Looks where the user says, then in the wheels beside this command, and then in the usual places.
pub fn find() -> Result<Option<PathBuf>> {
    if let Some(choice) = var_os(CHOICE).filter(|choice| !choice.is_empty()) {
        let nvcc = std::path::absolute(choice)?;
        ensure!(is_real(&nvcc), "{CHOICE} names {}, which is not NVIDIA's nvcc", nvcc.display());
        return Ok(Some(nvcc));
    }
    let beside = |program: PathBuf| in_wheels(program.parent()?.parent()?);
    let in_home = |name| Some(PathBuf::from(var_os(name)?).join("bin/nvcc"));
    let places = [
        std::env::current_exe().ok().and_then(beside),
        var_os("CUDACXX").map(PathBuf::from),
        in_home("CUDA_HOME"),
        in_home("CUDA_PATH"),
        on_path("nvcc"),
        Some(Path::new(toolkit::USUAL_HOME).join("bin/nvcc")),
        on_path("python3").and_then(beside),
    ];
    let found = places.into_iter().flatten().find(|nvcc| is_real(nvcc));
    Ok(found.map(std::path::absolute).transpose()?)
}

/// What an installation of nvcc consists of.
pub struct Parts {
    /// CUDA's major version.
    pub major: u32,
    /// The architectures that it compiles for, one on each line, such as `compute_80`.
    pub architectures: String,
    /// The folder of nvcc and `cudafe++`.
    pub programs: PathBuf,
    /// The folder of `cicc`, which writes the PTX.
    pub back_end: PathBuf,
    pub libdevice: PathBuf,
    pub include: PathBuf,
}

impl Parts {
    pub fn of(nvcc: &Path) -> Result<Self> {
        // A link to nvcc would not find its settings, which lie beside the file.
        let nvcc = nvcc.canonicalize()?;
        let steps = output(&nvcc, ["--dryrun", "-E", "-x", "cu", "/dev/null"])?;
        let after = |start: &str| steps.lines().rev().find_map(|line| line.split_once(start));
        let setting = |name| Some(after(&format!("#$ {name}="))?.1.trim());
        let unknown = |what| format!("{} does not say where its {what} is", nvcc.display());
        let programs = PathBuf::from(setting("_HERE_").with_context(|| unknown("folder"))?);
        let libdevice = setting("NVVMIR_LIBRARY_DIR").with_context(|| unknown("libdevice"))?;
        let back_end = split_paths(setting("PATH").unwrap_or_default());
        let back_end = (setting("CICC_PATH").map(PathBuf::from).into_iter().chain(back_end))
            .find(|folder| is_program(&folder.join("cicc")));
        let include =
            setting("INCLUDES").and_then(|list| list.split('"').nth(1)?.strip_prefix("-I"));
        let major = after("__CUDACC_VER_MAJOR__=").and_then(|(_, rest)| rest.split(' ').next());
        let major = major.and_then(|major| major.parse().ok()).unwrap_or(0);
        ensure!(matches!(major, 12 | 13), "{} is not of CUDA 12 or 13", nvcc.display());
        Ok(Self {
            major,
            architectures: output(&nvcc, ["--list-gpu-arch"])?,
            programs,
            back_end: back_end.with_context(|| unknown("cicc"))?,
            libdevice: libdevice.into(),
            include: include.unwrap_or("/usr/include").into(),
        })
    }
}

/// What a program prints to both of its outputs. It is an error if the program fails.
pub fn output(program: &Path, arguments: impl IntoIterator<Item: AsRef<OsStr>>) -> Result<String> {
    let mut command = Command::new(program);
    command.args(arguments).env_remove("NVCC_PREPEND_FLAGS").env_remove("NVCC_APPEND_FLAGS");
    let output = command.stdin(Stdio::null()).output();
    let output = output.with_context(|| format!("cannot run {}", program.display()))?;
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    ensure!(output.status.success(), "{} failed: {}", program.display(), text.trim_end());
    Ok(text)
}
