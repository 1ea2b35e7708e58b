//! Writes the emulator, and the libraries that programs link in place of NVIDIA's.
//!
//! Each library is `forward.c`, compiled for a list of functions: those that the emulator has, and all others that
//! the installed headers declare. So any program links, with any release of CUDA. The driver also has
//! the functions of its version, with or without headers.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use anabranch_emulator_settings::{DriverFunction, Version};
use anyhow::{Context, Result, anyhow};

use super::compiler::{self, Parts, output};

const EMULATOR: &str = "libanabranch_emulator.so";

struct Library {
    name: &'static str,
    /// What its functions' names start with.
    prefix: &'static str,
    headers: &'static [&'static str],
    /// The type of its functions' results, and the value that means "not supported".
    status: (&'static str, u32),
    /// The version in its file's name under CUDA 12 and under CUDA 13.
    versions: [u32; 2],
}

/// A function belongs to the first library whose prefix it has.
#[rustfmt::skip]
const LIBRARIES: [Library; 9] = [
    Library { name: "cudart", prefix: "cuda", status: ("cudaError_t", 801), versions: [12, 13],
        headers: &["cuda_runtime_api.h", "cuda_profiler_api.h", "cuda_gl_interop.h"] },
    Library { name: "cublasLt", prefix: "cublasLt", status: ("cublasStatus_t", 15), versions: [12, 13],
        headers: &["cublasLt.h"] },
    Library { name: "cublas", prefix: "cublas", status: ("cublasStatus_t", 15), versions: [12, 13],
        headers: &["cublas_v2.h", "cublas.h", "cublasXt.h"] },
    // cuRAND has no such status. This one says that the GPU lacks a feature.
    Library { name: "curand", prefix: "curand", status: ("curandStatus_t", 204), versions: [10, 10],
        headers: &["curand.h"] },
    Library { name: "cusparse", prefix: "cusparse", status: ("cusparseStatus_t", 10), versions: [12, 12],
        headers: &["cusparse.h"] },
    Library { name: "cusolver", prefix: "cusolver", status: ("cusolverStatus_t", 9), versions: [11, 12],
        headers: &["cusolverDn.h", "cusolverSp.h", "cusolverRf.h"] },
    Library { name: "cufft", prefix: "cufft", status: ("cufftResult", 16), versions: [11, 12],
        headers: &["cufft.h", "cufftXt.h"] },
    Library { name: "cuda", prefix: "cu", status: ("CUresult", 801), versions: [1, 1],
        headers: &["cuda.h", "cudaProfiler.h"] },
    Library { name: "nvidia-ml", prefix: "nvml", status: ("nvmlReturn_t", 3), versions: [1, 1],
        headers: &["nvml.h"] },
];

fn owner(function: &str) -> Option<&'static str> {
    let has = |library: &&Library| function.trim_start_matches('_').starts_with(library.prefix);
    LIBRARIES.iter().find(has).map(|library| library.name)
}

/// The file that `ANABRANCH_EMULATOR` names in place of the emulator within this command.
pub fn chosen_emulator() -> Result<Option<PathBuf>> {
    let choice = std::env::var_os("ANABRANCH_EMULATOR").filter(|choice| !choice.is_empty());
    let whole = |path: OsString| {
        fs::canonicalize(&path).with_context(|| format!("ANABRANCH_EMULATOR: {}", path.display()))
    };
    choice.map(whole).transpose()
}

/// The emulator's file. It is data here, so none of its symbols is this program's.
#[cfg(all(feature = "emulator", not(test)))]
fn embedded_emulator() -> Option<&'static [u8]> {
    unsafe extern "C" {
        static anabranch_emulator_file: usize;
    }
    let length = &raw const anabranch_emulator_file;
    // SAFETY: `build.rs` defines a length and that many bytes after it, which never change.
    Some(unsafe { std::slice::from_raw_parts(length.add(1).cast(), *length) })
}

#[cfg(not(all(feature = "emulator", not(test))))]
fn embedded_emulator() -> Option<&'static [u8]> {
    None
}

/// Fills `draft`, which will be moved to `folder`.
pub fn write(draft: &Path, folder: &Path, parts: Option<&Parts>) -> Result<()> {
    let emulator = draft.join(EMULATOR);
    match chosen_emulator()? {
        Some(file) => symlink(file, &emulator)?,
        None => {
            let lack = "this command was built without the feature `emulator`";
            fs::write(&emulator, embedded_emulator().context(lack)?)?
        }
    }
    let cc = compiler::for_c()?;
    let exports = output("nm".as_ref(), ["-DP".as_ref(), "--defined-only".as_ref(), &*emulator])?;
    let job = Job { draft, folder, parts, cc: &cc, exports: &exports, cuda: Version::DEFAULT };
    std::thread::scope(|scope| {
        let threads = LIBRARIES.each_ref().map(|library| scope.spawn(move || job.write(library)));
        threads
            .into_iter()
            .try_for_each(|one| one.join().map_err(|_| anyhow!("a thread panicked"))?)
    })?;
    // Programs link these two, but the emulator needs nothing of them.
    for name in ["libcudadevrt.a", "libculibos.a"] {
        fs::write(draft.join(name), "!<arch>\n")?;
    }
    symlink(".", draft.join("stubs"))?;
    parts.map_or(Ok(()), |parts| link_host_libraries(draft, parts))
}

/// Fills `draft` with the driver of an older version of CUDA, for the emulator in `folder`.
pub fn write_driver(draft: &Path, folder: &Path, cuda: Version) -> Result<()> {
    let job = Job { draft, folder, parts: None, cc: &compiler::for_c()?, exports: "", cuda };
    LIBRARIES
        .iter()
        .filter(|library| library.name == "cuda")
        .try_for_each(|library| job.write(library))
}

/// Links to NVIDIA's libraries that use no GPU.
fn link_host_libraries(draft: &Path, parts: &Parts) -> Result<()> {
    let folders = ["../lib64", "../lib"].map(|name| parts.include.join(name).read_dir());
    for file in folders.into_iter().flatten().flatten().flatten() {
        let name = file.file_name().to_string_lossy().into_owned();
        if name.starts_with("libnvrtc") || name.starts_with("libnvToolsExt") {
            // Wheels have no name without a version, and one folder may be a link to the other.
            let plain = name.split_inclusive(".so").next().unwrap_or(&name);
            [&name, plain].iter().for_each(|name| _ = symlink(file.path(), draft.join(name)));
        }
    }
    Ok(())
}

#[derive(Clone, Copy)]
struct Job<'a> {
    draft: &'a Path,
    folder: &'a Path,
    parts: Option<&'a Parts>,
    cc: &'a Path,
    /// The emulator's symbols, each at the start of a line.
    exports: &'a str,
    /// The driver has the functions of this version.
    cuda: Version,
}

impl Job<'_> {
    /// Each function of the library, and whether it returns a status.
    fn functions(&self, library: &Library) -> BTreeMap<String, bool> {
        let exports = self.exports.lines().filter_map(|line| line.split(' ').next());
        let exports = exports.map(|name| name.split_once("_abi").map_or(name, |(name, _)| name));
        let mut functions: BTreeMap<_, _> = exports.map(|name| (name.to_owned(), true)).collect();
        let of_driver = DriverFunction::all().filter(|function| function.since <= self.cuda);
        let of_driver =
            of_driver.flat_map(|function| [false, true].map(|mode| function.symbol(mode)));
        functions.extend(of_driver.map(|name| (name, true)));
        for (parts, header) in
            self.parts.iter().flat_map(|parts| library.headers.iter().map(move |one| (parts, one)))
        {
            // The runtime and the driver have a second name for each function that uses the default stream.
            let modes =
                ["-U", "-D"].into_iter().take(1 + usize::from(library.name.starts_with("cuda")));
            for mode in modes {
                let mode = format!("{mode}CUDA_API_PER_THREAD_DEFAULT_STREAM");
                let options =
                    ["-E", "-P", "-w", "-D__attribute__(x)=", &mode, "-I"].map(PathBuf::from);
                let files = [parts.include.clone(), parts.include.join(header)];
                // If a header or one that it needs is not installed, no program uses its functions.
                let text = output(self.cc, options.iter().chain(&files)).unwrap_or_default();
                let all = declarations(&text);
                functions
                    .extend(all.map(|(result, name)| (name.into(), result == library.status.0)));
            }
        }
        functions.retain(|name, _| owner(name) == Some(library.name));
        functions
    }

    fn write(&self, library: &Library) -> Result<()> {
        let work = tempfile::tempdir_in(self.draft)?;
        let file = |name: &str| work.path().join(name).display().to_string();
        let target = |name: &str| self.draft.join(name).display().to_string();
        let line = |(name, status)| format!("\"function {name}, {}\\n\"\n", u8::from(status));
        let list: String = self.functions(library).into_iter().map(line).collect();
        fs::write(file("functions.h"), list)?;
        fs::write(file("forward.c"), include_str!("forward.c"))?;
        let compile = |version: u32, options: &[&str]| {
            let common = [
                "-fPIC".into(),
                format!("-DEMULATOR=\"{EMULATOR}\""),
                format!("-DFOLDER=\"{}\"", self.folder.display()),
                format!("-DVERSION={version}"),
                format!("-DNOT_SUPPORTED={}", library.status.1),
                file("forward.c"),
            ];
            output(self.cc, common.iter().map(String::as_str).chain(options.iter().copied()))
        };
        let Library { name, versions: [old, new], .. } = *library;
        // The driver's two libraries have neither versions of symbols nor archives.
        let is_of_driver = new == 1;
        for version in old..=new {
            let name = format!("lib{name}.so.{version}");
            // Programs that were linked with NVIDIA's library ask for symbols whose version is its name.
            let symbols = if is_of_driver { "" } else { &name };
            fs::write(file("versions"), format!("{symbols} {{ global: *; }};"))?;
            let options =
                format!("-Wl,-z,nodelete,-soname,{name},--version-script,{}", file("versions"));
            compile(version, &["-shared", &options, "-ldl", "-o", &target(&name)])?;
        }
        let version = if self.parts.is_some_and(|parts| parts.major == 12) { old } else { new };
        symlink(format!("lib{name}.so.{version}"), target(&format!("lib{name}.so")))?;
        if !is_of_driver {
            compile(version, &["-DARCHIVE", "-c", "-o", &file("forward.o")])?;
            let archive = target(&format!("lib{name}_static.a"));
            output("ar".as_ref(), ["rcs", &archive, &file("forward.o")])?;
        }
        Ok(())
    }
}

/// The result's last word, which is empty for a pointer, and the name of each function that preprocessed C declares.
fn declarations(text: &str) -> impl Iterator<Item = (&str, &str)> {
    fn last_word(text: &str) -> (&str, &str) {
        let text = text.trim_end();
        text.split_at(text.trim_end_matches(|c: char| c.is_ascii_alphanumeric() || c == '_').len())
    }
    text.split('(').filter_map(|before| {
        let (before, name) = last_word(before);
        let (before, result) = last_word(before);
        let is_type = if result.is_empty() { before.ends_with('*') } else { result != "return" };
        let is_name = name.contains(char::is_uppercase) && !name.ends_with("_t");
        (is_type && is_name).then_some((result, name))
    })
}

#[test]
fn declarations_are_told_from_calls_and_types() {
    let text = "extern __attribute__((deprecated)) cudaError_t\n cudaFree(void *p); const char *cudaName (int);
        typedef cudaError_t (*cudaHook_t)(int); static int f() { x = cudaA(1); return cudaB(2); }";
    let found: Vec<_> = declarations(text).collect();
    assert_eq!(found, [("cudaError_t", "cudaFree"), ("", "cudaName")]);
}
