//! Builds stand-ins for particular releases of the libraries, in folders beside that of the driver.

use std::path::{Path, PathBuf};
use std::process::Command;

use anabranch::{Conv2d, Device, LibraryInfo, Result};

use crate::mock::CUDNN_PARTS;

/// The folder with the driver, in the process that a test's body runs in.
pub fn root() -> PathBuf {
    std::env::var("LD_LIBRARY_PATH").unwrap().split(':').next().unwrap().into()
}

pub fn build(source: &str, file: &Path, options: &[&str]) {
    std::fs::create_dir_all(file.parent().unwrap()).unwrap();
    let mut compiler = Command::new("cc");
    compiler.args(["-shared", "-fPIC", "-o"]).arg(file);
    compiler.arg(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/mock_driver").join(source));
    assert!(compiler.args(options).arg("-ldl").status().unwrap().success());
}

/// A folder under `root` for the libraries of one major version of CUDA.
pub struct Installation<'a> {
    pub root: &'a Path,
    pub folder: &'a str,
    pub cuda: u32,
}

impl Installation<'_> {
    fn file(&self, name: &str, options: &[&str]) -> &Self {
        let (cuda, soname) = (format!("-DCUDA={}", self.cuda), format!("-Wl,-soname,{name}"));
        let folder = format!("-L{}", self.root.display());
        let usual = [&cuda, &soname, &folder, "-Wl,--no-as-needed", "-l:libcuda.so.1"];
        build("release.c", &self.root.join(self.folder).join(name), &[&usual, options].concat());
        self
    }

    pub fn nvrtc(&self) -> &Self {
        self.nvrtc_of(0)
    }

    pub fn nvrtc_of(&self, minor: u32) -> &Self {
        self.file(&format!("libnvrtc-builtins.so.{}.{minor}", self.cuda), &[]);
        self.file(&format!("libnvrtc.so.{}", self.cuda), &["-DNVRTC", &format!("-DMINOR={minor}")])
    }

    pub fn cublas(&self) -> &Self {
        self.cublas_of(1)
    }

    pub fn cublas_of(&self, minor: u32) -> &Self {
        let name = format!("libcublasLt.so.{}", self.cuda);
        self.file(&name, &["-DCUBLAS", &format!("-DMINOR={minor}")])
    }

    pub fn nccl(&self) -> &Self {
        self.file("libnccl.so.2", &["-DNCCL"])
    }

    /// Like the real ones, the parts never unload. `-DUNMARKED` hides their versions from all but a caller.
    pub fn cudnn(&self, minor: u32, options: &[&str]) -> &Self {
        let common =
            [&[&*format!("-DMINOR={minor}"), "-Wl,-rpath,$ORIGIN"], options].concat().join(" ");
        let with = |more: &'static str| Vec::from_iter(common.split(' ').chain(more.split(' ')));
        for part in CUDNN_PARTS {
            self.file(&format!("libcudnn_{part}.so.9"), &with("-DPART -Wl,-z,nodelete"));
        }
        self.file("libcudnn.so.9", &with("-DSHIM"))
    }

    pub fn remove(&self, name: &str) {
        std::fs::remove_file(self.root.join(self.folder).join(name)).unwrap();
    }
}

#[track_caller]
pub fn assert_loaded(library: &Result<LibraryInfo, String>, folder: &str, version: &str) {
    let library = library.as_ref().unwrap();
    assert!(
        library.file.starts_with(root().join(folder)) && library.version == version,
        "{library:?}"
    );
}

/// The reason for a refusal must have `text`. Says whether there was one, since a machine's own
/// libraries cannot be hidden.
#[track_caller]
pub fn is_refused(library: &Result<LibraryInfo, String>, text: &str) -> bool {
    match library {
        Ok(library) => assert!(!library.file.starts_with(root()), "{library:?}"),
        Err(reason) => assert!(reason.contains(text), "{text:?} is not in: {reason}"),
    }
    library.is_err()
}

#[track_caller]
pub fn assert_advises(advice: &[String], text: &str) {
    assert!(advice.iter().any(|line| line.contains(text)), "{text:?} is not in {advice:#?}");
}

pub fn convolve(device: &Device) -> Result<()> {
    let s = device.streams().compute();
    let (x, mut y) = (s.alloc::<f32>(18 * 18)?, s.alloc(256)?);
    s.conv2d(&Conv2d::new([1, 1, 18, 18], [1, 1, 3, 3]), &x, &x.slice(..9)?, &mut y)?;
    s.synchronize()
}
