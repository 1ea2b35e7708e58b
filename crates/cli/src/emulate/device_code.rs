//! Stands in for the three programs by which nvcc turns PTX into a fat binary. Each passes the text on instead.
//!
//! Every text starts with [`MARK`]. With separate compilation, the next line names the translation unit, so that
//! the device link can find the text again in an object file or an archive. A linked text lists the units that
//! it holds, and a later link leaves those out.

use std::collections::HashSet;
use std::ffi::{OsStr, OsString};
use std::fmt::Write as _;
use std::fs::{self, File};
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anabranch_ptx::LinkError;
use anyhow::{Context, Result, anyhow, ensure};

use super::compiler;

/// The first line of a text, by which the emulator tells it from a fat binary.
const MARK: &str = "// anabranch emulate\n";
const UNIT: &str = "// unit ";
const LINKED: &str = "// linked ";

/// The values of an option that is written as `NAME=VALUE` or `NAME VALUE`.
fn values<'a>(arguments: &'a [OsString], name: &'a str) -> impl Iterator<Item = &'a OsStr> {
    arguments.iter().enumerate().filter_map(move |(place, argument)| {
        match argument.as_bytes().strip_prefix(name.as_bytes())? {
            [] => arguments.get(place + 1).map(|value| &**value),
            [b'=', value @ ..] => Some(OsStr::from_bytes(value)),
            // A short option may touch its value.
            value => (name.len() == 2).then(|| OsStr::from_bytes(value)),
        }
    })
}

fn write(path: &OsStr, text: &str) -> Result<()> {
    fs::write(path, text).with_context(|| format!("cannot write {}", path.display()))
}

fn write_output(arguments: &[OsString], text: &str) -> Result<()> {
    let path = arguments.windows(2).rfind(|pair| pair[0] == "-o").context("no output is named")?;
    write(&path[1], text)
}

/// The text of a file of PTX, or of one that [`ptxas`] or [`nvlink`] wrote, without the mark.
fn read(path: &Path) -> Result<String> {
    let unreadable = || format!("cannot read {}", path.display());
    let mut file = File::open(path).with_context(unreadable)?;
    let mut bytes = Vec::new();
    file.by_ref().take(MARK.len() as u64).read_to_end(&mut bytes).with_context(unreadable)?;
    if bytes == MARK.as_bytes() {
        bytes.clear();
    } else {
        ensure!(
            path.extension() == Some("ptx".as_ref()),
            "{} is compiled device code; build it from its source under `anabranch emulate`",
            path.display()
        );
    }
    file.read_to_end(&mut bytes).with_context(unreadable)?;
    Ok(String::from_utf8_lossy(&bytes).trim_end_matches('\0').into())
}

pub fn ptxas(arguments: &[OsString]) -> Result<()> {
    let input = arguments.iter().find(|argument| argument.as_bytes().ends_with(b".ptx"));
    let text = read(input.context("ptxas was given no PTX")?.as_ref())?;
    // The driver is not told the length of a cubin that a program has read.
    write_output(arguments, &format!("{MARK}{text}\0"))
}

/// Writes the C++ that holds the text, and the wrapper that `__cudaRegisterFatBinary` gets.
pub fn fatbinary(arguments: &[OsString]) -> Result<()> {
    let image = values(arguments, "--image3").chain(values(arguments, "--image")).next();
    let image = image.context("fatbinary was given no code")?.as_bytes();
    let start = image.windows(5).position(|part| part == b"file=").map_or(0, |start| start + 5);
    let text = read(OsStr::from_bytes(&image[start..]).as_ref())?;
    if let Some(path) = values(arguments, "--create").next() {
        write(path, &format!("{MARK}{text}\0"))?;
    }
    let Some(path) = values(arguments, "--embedded-fatbin").next() else { return Ok(()) };
    // The macros are those of NVIDIA's header `crt/host_runtime.h`, which is included before this file.
    let (unit, wrapper) = match arguments.iter().any(|argument| argument == "--device-c") {
        true => (
            format!(r#""{UNIT}" __TO_STRING(__NV_MODULE_ID) "\n""#),
            r#"extern "C" const __fatBinC_Wrapper_t __FATIDNAME(__NV_MODULE_ID)"#,
        ),
        false => (String::new(), "static const __fatBinC_Wrapper_t __fatDeviceText"),
    };
    let (mark, text) = (literal(MARK), literal(&text));
    let source = format!(
        "#pragma GCC system_header\n#include \"fatbinary_section.h\"\n\
         static const char __anabranch_ptx[] __attribute__((aligned(8), used)) =\n{mark}{unit}\n{text};\n\
         {wrapper} = {{FATBINC_MAGIC, FATBINC_VERSION, (const unsigned long long *)__anabranch_ptx, 0}};\n"
    );
    write(path, &source)
}

/// `text` as a string of C.
fn literal(text: &str) -> String {
    let mut literal = String::from('"');
    for byte in text.bytes() {
        match byte {
            b'\n' => literal += "\\n\"\n\"",
            b'\t' | b' '..=b'~' if !b"\"\\?".contains(&byte) => literal.push(byte.into()),
            _ => _ = write!(literal, "\\{byte:03o}"),
        }
    }
    literal + "\""
}

/// Links the texts of all units in the objects and archives, and lists the units for NVIDIA's `link.stub`.
pub fn nvlink(arguments: &[OsString]) -> Result<()> {
    let mut found = Vec::new();
    for path in link_inputs(arguments) {
        texts_in(&path, &mut found).with_context(|| format!("cannot read {}", path.display()))?;
    }
    let lists =
        found.iter().map(|(_, text)| text.lines().map_while(|one| one.strip_prefix(LINKED)));
    let mut seen: HashSet<&str> = lists.flatten().collect();
    let (mut files, mut units, mut texts) = (Vec::new(), Vec::new(), Vec::new());
    for (file, text) in &found {
        let unit = text.strip_prefix(UNIT).and_then(|text| text.split_once('\n'));
        if let Some((unit, text)) = unit.filter(|(unit, _)| seen.insert(unit)) {
            files.push(file.display());
            units.push(unit);
            texts.push(text);
        }
    }
    let text = anabranch_ptx::link(&texts).map_err(|error| match error {
        LinkError::Duplicate { texts: [a, b], .. } => {
            anyhow!("{error}, in {} and {}", files[a], files[b])
        }
        LinkError::Malformed { text, .. } | LinkError::Undefined { text, .. } => {
            anyhow!("{error}, in {}", files[text])
        }
    });
    let text = text.context("the device code does not link")?;
    let list = |start, end| units.iter().flat_map(|&unit| [start, unit, end]).collect::<String>();
    if let Some(path) = values(arguments, "--register-link-binaries").next() {
        let registrations = list("DEFINE_REGISTER_FUNC(", ")\n");
        write(path, &format!("#define NUM_PRELINKED_OBJECTS {}\n{registrations}", units.len()))?;
    }
    write_output(arguments, &format!("{MARK}{}{text}\0", list(LINKED, "\n")))
}

/// The files that are named, and the archives that `-l` means. A shared library has linked its own device code.
fn link_inputs(arguments: &[OsString]) -> Vec<PathBuf> {
    let from_environment = std::env::var_os("LIBRARY_PATH").unwrap_or_default();
    let folders = values(arguments, "-L").map(PathBuf::from);
    let folders: Vec<_> = folders.chain(std::env::split_paths(&from_environment)).collect();
    let archives = values(arguments, "-l").filter_map(|name| {
        let name = match name.as_bytes() {
            [b':', whole @ ..] => whole.to_vec(),
            name => [b"lib", name, b".a"].concat(),
        };
        folders.iter().map(|one| one.join(OsStr::from_bytes(&name))).find(|path| path.is_file())
    });
    let named = arguments.windows(2).filter(|pair| pair[0] != "-o" && pair[0] != "--host-ccbin");
    let named = named.map(|pair| PathBuf::from(&pair[1])).filter(|path| path.is_file());
    named.chain(archives).collect()
}

/// Adds each text in an object file or an archive, without its mark. Other files have none.
fn texts_in(path: &Path, found: &mut Vec<(PathBuf, String)>) -> Result<()> {
    let (mut file, mut bytes) = (File::open(path)?, Vec::new());
    file.by_ref().take(20).read_to_end(&mut bytes)?;
    if bytes.starts_with(b"!<thin>\n") {
        // A thin archive only names its members.
        let members = compiler::output("ar".as_ref(), ["t".as_ref(), path])?;
        return members.lines().try_for_each(|member| texts_in(member.as_ref(), found));
    }
    // These bytes are the ELF header's type, "relocatable", and its machine, which is 190 in a cubin.
    let is_object =
        bytes.starts_with(b"\x7fELF") && matches!(bytes.get(16..19), Some([1, 0, ..190]));
    if is_object || bytes.starts_with(b"!<arch>\n") {
        file.read_to_end(&mut bytes)?;
        let mut rest = &bytes[..];
        while let Some(start) = memchr::memmem::find(rest, MARK.as_bytes()) {
            let text = &rest[start + MARK.len()..];
            let (text, after) = text.split_at(memchr::memchr(0, text).unwrap_or(text.len()));
            found.push((path.into(), String::from_utf8_lossy(text).into()));
            rest = after;
        }
    }
    Ok(())
}
