//! Takes device code from the program, and links it.
//!
//! Only PTX is read. Where a program expects a cubin or a fat binary, the tools of `anabranch emulate` write PTX
//! after a mark. Of a real one we look at no more than the number at its start.

use std::collections::BTreeMap;
use std::ffi::{CString, OsStr};
use std::os::unix::ffi::OsStrExt;

use parking_lot::Mutex;

use super::contexts::given;
use crate::core::devices::CAPABILITY;
use crate::core::error::{unsupported, valid};
use crate::core::{Error, Handle, Result, SETTINGS, new_handle};
use crate::report;
use crate::runtime::abi::{In, Out};
use crate::runtime::registry::MARK;

/// How ELF files, fat binaries and archives start.
const COMPILED: [&[u8]; 3] = [b"\x7fELF", b"\x50\xed\x55\xba", b"!<arch>"];
/// How a `__fatBinC_Wrapper_t` starts.
const WRAPPER: &[u8] = b"\xb1\x43\x62\x46";

/// The options of the just-in-time compiler. We have no use for those that steer it, but fill in its logs.
#[derive(Clone, Copy)]
pub struct Options {
    pub count: u32,
    pub ids: In<u32>,
    pub values: Out<usize>,
}

impl Options {
    pub fn none() -> Self {
        Self { count: 0, ids: Out::NULL.input(), values: Out::NULL }
    }

    /// Gives the program the log of errors, an empty log of information, and a time.
    pub fn finish(self, errors: &str) -> Result {
        const TIME: u32 = 2;
        let ids = self.ids.all(self.count as usize)?;
        valid(ids.iter().all(|&id| id <= 34))?;
        let value =
            |id| ids.iter().position(|&one| one == id).map(|n| self.values.member::<usize>(8 * n));
        for (id, text) in [(3, ""), (5, errors)] {
            let Some((buffer, size)) = value(id).zip(value(id + 1)) else { continue };
            let Some(room) = (size.input().get()? as u32 as usize).checked_sub(1) else { continue };
            let text = &text.as_bytes()[..text.len().min(room)];
            buffer.input().cast::<Out<u8>>().get()?.set_all(&[text, &[0]].concat())?;
            size.set(text.len())?;
        }
        value(TIME).map_or(Ok(()), |time| time.set(0))
    }

    /// Fails with `error`, and says why in the log and on the standard error stream.
    pub fn refuse<T>(self, error: Error, why: &str) -> Result<T> {
        report::say(&format!("cannot load device code: {why}"));
        self.finish(why).and(Err(error))
    }
}

/// The bytes of an image up to its first zero, which is enough to tell a compiled one.
pub fn in_memory(image: In<u8>) -> Result<Vec<u8>> {
    let bytes = image.text()?;
    if bytes.starts_with(WRAPPER) { image.cast::<In<u8>>().at(1)?.text() } else { Ok(bytes) }
}

pub fn in_file(path: In<u8>) -> Result<Vec<u8>> {
    std::fs::read(OsStr::from_bytes(&path.text()?)).or(Err(Error::FileNotFound))
}

/// The word after a directive such as `.version`.
fn directive<'a>(text: &'a str, name: &str) -> Option<&'a str> {
    let rest = text.lines().find_map(|line| line.trim_start().strip_prefix(name))?;
    rest.split([' ', '\t', ',']).find(|word| !word.is_empty())
}

/// The text of an image, unless this driver or this device would refuse it.
pub fn text(bytes: &[u8], options: Options) -> Result<String> {
    if COMPILED.iter().any(|start| bytes.starts_with(start)) {
        let why = "it was compiled for a GPU, and the emulator runs only PTX. Give it PTX, or make the cubin or \
                   fat binary again under `anabranch emulate`, with nvcc or with an NVRTC on the loader's path.";
        return options.refuse(Error::NoKernelImageForDevice, why);
    }
    let text = String::from_utf8_lossy(bytes.split(|&byte| byte == 0).next().unwrap_or(bytes));
    let version = directive(&text, ".version").and_then(|version| version.split_once('.'));
    let Some((Ok(major), Ok(minor))) = version.map(|(a, b)| (a.parse::<u32>(), b.parse::<u32>()))
    else {
        return options.refuse(Error::InvalidImage, "it is not PTX, since it has no `.version`");
    };
    // CUDA 12.0 brought PTX 8.0 and each release one more, but for 12.6. A cubin runs on any driver of its major version.
    let (cuda, is_compiled) = (SETTINGS.cuda, bytes.starts_with(MARK.to_bytes()));
    let release = cuda.0 % 1000 / 10;
    let newest = (8, if is_compiled { u32::MAX } else { release - u32::from(release > 5) });
    if cuda.0 < 13_000 && (major, minor) > newest {
        let why =
            format!("it is PTX {major}.{minor}, which is too new for the driver of CUDA {cuda}");
        let error = if is_compiled { Error::InvalidImage } else { Error::UnsupportedPtxVersion };
        return options.refuse(error, &why);
    }
    let target = directive(&text, ".target").unwrap_or_default();
    let number = target.trim_matches(|c: char| !c.is_ascii_digit()).parse().unwrap_or(0);
    let (major, minor) = CAPABILITY;
    if !is_compiled && number > 10 * major + minor {
        let why = format!(
            "its target is {target}, but the device has compute capability {major}.{minor}"
        );
        return options.refuse(Error::InvalidPtx, &why);
    }
    Ok(text.into())
}

/// A `CUlinkState`.
struct Link {
    options: Options,
    texts: Vec<String>,
    /// The program reads it until it destroys the link.
    result: Option<CString>,
}

// SAFETY: the program keeps the options valid for as long as the link lives, on whichever thread it uses it.
unsafe impl Send for Link {}

static LINKS: Mutex<BTreeMap<Handle, Link>> = Mutex::new(BTreeMap::new());

fn with_link<T>(handle: Handle, take: impl FnOnce(&mut Link) -> T) -> Result<T> {
    LINKS.lock().get_mut(&handle).map(take).ok_or(Error::InvalidResourceHandle)
}

fn add(handle: Handle, kind: u32, bytes: &[u8]) -> Result {
    let options = with_link(handle, |link| link.options)?;
    match kind {
        // The stand-in for the library of the device's runtime is an empty archive.
        4 if bytes == b"!<arch>\n" => Ok(()),
        0..=4 => {
            text(bytes, options).and_then(|text| with_link(handle, |link| link.texts.push(text)))
        }
        5 => unsupported("code for link-time optimisation"),
        _ => Err(Error::InvalidValue),
    }
}

export!(
    #[also(cuLinkCreate)]
    fn cuLinkCreate_v2(count: u32, ids: In<u32>, values: Out<usize>, out: Out<Handle>) -> Result {
        given(0).and(ids.all(count as usize))?;
        out.make(|| {
            let (handle, options) = (new_handle(), Options { count, ids, values });
            LINKS.lock().insert(handle, Link { options, texts: Vec::new(), result: None });
            Ok(handle)
        })
    }

    // These two are also given options for the compiler, and the first a name.
    #[also(cuLinkAddData)]
    fn cuLinkAddData_v2(handle: Handle, kind: u32, data: In<u8>, bytes: usize) -> Result {
        valid(bytes > 0).and_then(|()| add(handle, kind, &data.all(bytes)?))
    }

    #[also(cuLinkAddFile)]
    fn cuLinkAddFile_v2(handle: Handle, kind: u32, path: In<u8>) -> Result {
        add(handle, kind, &in_file(path)?)
    }

    fn cuLinkComplete(handle: Handle, out: Out<*const u8>, bytes: Out<usize>) -> Result {
        let (options, texts) = with_link(handle, |link| (link.options, link.texts.clone()))?;
        let linked = anabranch_ptx::link(&texts.iter().map(String::as_str).collect::<Vec<_>>());
        let linked = linked.or_else(|error| options.refuse(Error::Unknown, &error.to_string()))?;
        let image = CString::new([MARK.to_bytes(), linked.as_bytes()].concat()).unwrap_or_default();
        bytes.offer(image.count_bytes() + 1);
        out.set(with_link(handle, |link| link.result.insert(image).as_ptr().cast())?)?;
        options.finish("")
    }

    fn cuLinkDestroy(handle: Handle) -> Result {
        LINKS.lock().remove(&handle).map(drop).ok_or(Error::InvalidResourceHandle)
    }
);
