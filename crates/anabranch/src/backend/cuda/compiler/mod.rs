//! Compiles CUDA source with NVRTC, for a GPU or for the CPU's PTX machine.

mod fingerprint;
mod headers;
mod nvrtc;
mod summary;

use std::path::PathBuf;

pub(super) use nvrtc::c_string;
#[cfg(test)]
pub(super) use nvrtc::{Program, compile};
pub(super) use summary::Summary;

use super::disk_cache::DiskCache;
use super::libraries::{self, Loaded};
use super::sys::nvrtc::Nvrtc;
use super::sys::text;
use crate::backend::ptx_text;
use crate::base::error::{ErrorKind, Outcome};

/// The version of the format of the cache's entries, which is a part of their keys.
const FORMAT: u32 = 2;

/// What source is compiled for.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Target {
    Gpu(libraries::Target),
    /// The PTX of an A100, which has `bf16`. Every NVRTC writes it.
    Cpu,
}

pub(crate) struct Request<'a> {
    /// A function's name, or an expression such as `scale<float, 4>`.
    pub kernel: &'a str,
    pub source: &'a str,
    pub options: &'a [String],
    pub target: Target,
}

#[derive(Clone)]
pub(crate) struct Compiled {
    /// A cubin, or PTX with its terminator.
    pub image: Vec<u8>,
    /// The symbol of the kernel, if that was named by an expression.
    pub symbol: Option<String>,
    /// It is empty for the CPU, which reads the PTX itself.
    pub summary: Summary,
}

pub(crate) struct Compiler {
    library_path: Vec<PathBuf>,
    disk_cache: DiskCache,
    /// The latest result with its key, since the kernels of one source are loaded one after another.
    latest: parking_lot::Mutex<Option<(String, Compiled)>>,
}

impl Compiler {
    pub fn new(library_path: Vec<PathBuf>, cache_dir: Option<PathBuf>) -> Self {
        Self { library_path, disk_cache: DiskCache::new(cache_dir), latest: Default::default() }
    }

    /// Compiles a source, unless the result is in the cache.
    pub fn compile(&self, request: &Request) -> Outcome<Compiled> {
        let nvrtc = match request.target {
            Target::Gpu(gpu) => libraries::nvrtc_for(&self.library_path, gpu)?,
            Target::Cpu => libraries::nvrtc(&self.library_path)?,
        };
        let folders = headers::folders(&nvrtc.file);
        let mut options = target_options(nvrtc, request)?;
        options.extend(folders.iter().map(|folder| format!("--include-path={}", folder.display())));
        options.extend_from_slice(request.options);
        let expression = request.kernel.contains(['<', ':']).then_some(request.kernel);
        let compile = || compile_with_headers(nvrtc, request, &options, expression);

        let fingerprint = || fingerprint::of_headers(request.source, request.options, &folders);
        let Some(included) = fingerprint() else {
            return compile();
        };
        let Request { source, target, .. } = request;
        let key = format!(
            "{FORMAT} {:?} {target:?} {options:?} {expression:?} {included} {source}",
            nvrtc.version
        );
        if let Some((_, compiled)) =
            self.latest.lock().as_ref().filter(|(latest, _)| *latest == key)
        {
            return Ok(compiled.clone());
        }
        let compiled = match self.disk_cache.get("kernels", &key).and_then(|entry| decode(&entry)) {
            Some(stored) => stored,
            None => {
                let new = compile()?;
                // A header may have been saved meanwhile.
                if fingerprint() != Some(included) {
                    return Ok(new);
                }
                self.disk_cache.put("kernels", &key, &encode(&new));
                new
            }
        };
        *self.latest.lock() = Some((key, compiled.clone()));
        Ok(compiled)
    }
}

/// The options that choose the architecture and record the lines of the source, unless the user's do.
fn target_options(nvrtc: &'static Loaded<Nvrtc>, request: &Request) -> Outcome<Vec<String>> {
    let given = |names: &[&str]| {
        request
            .options
            .iter()
            .any(|option| names.iter().any(|name| option.trim_start().starts_with(name)))
    };
    let mut options = Vec::new();
    if !given(&["-arch", "--gpu-architecture"]) {
        options.push(match request.target {
            Target::Gpu(gpu) => {
                nvrtc::architecture(nvrtc, (10 * gpu.capability.0 + gpu.capability.1) as _)?
            }
            Target::Cpu => "--gpu-architecture=compute_80".into(),
        });
    }
    // With lines, the assembler of NVRTC 12.0 crashes on some kernels for compute capability 9.0.
    let takes_lines = matches!(request.target, Target::Cpu) || nvrtc.version[..] >= [12, 4][..];
    if takes_lines && !given(&["-lineinfo", "--generate-line-info", "-G", "--device-debug"]) {
        options.push("--generate-line-info".into());
    }
    // NVRTC would start the driver for a cache of its own, and a forked child could not use a GPU then.
    if matches!(request.target, Target::Cpu) && nvrtc.version[..] >= [12, 9][..] {
        options.push("--no-cache".into());
    }
    Ok(options)
}

/// Tries the source as it is first, so that our headers cannot clash with what it declares itself.
fn compile_with_headers(
    nvrtc: &'static Loaded<Nvrtc>,
    request: &Request,
    options: &[String],
    expression: Option<&str>,
) -> Outcome<Compiled> {
    let attempt = |headers: &[(String, String)], options: &[String]| {
        nvrtc::compile(
            nvrtc,
            &nvrtc::Program { source: request.source, headers, options, expression },
        )
    };
    let output = match attempt(&[], options)? {
        Ok(output) => output,
        Err(bare) => {
            let options = [options, &[headers::PRELUDE_OPTION.into()]].concat();
            attempt(&headers::ours(), &options)?.map_err(|with_ours| {
                // The attempt that got further has the errors that matter.
                let errors = |log: &str| log.matches("error:").count();
                let is_better = !bare.contains("could not open")
                    && !bare.contains("cannot open")
                    && errors(&bare) <= errors(&with_ours);
                ErrorKind::Compile {
                    kernel: request.kernel.into(),
                    log: if is_better { bare } else { with_ours },
                }
            })?
        }
    };
    let summary = match request.target {
        Target::Gpu(_) => Summary::of(&ptx_text::clean(request.kernel, &text(&output.ptx))?, None),
        Target::Cpu => Summary::default(),
    };
    let is_ptx = matches!(request.target, Target::Cpu) || output.cubin.is_empty();
    Ok(Compiled {
        image: if is_ptx { output.ptx } else { output.cubin },
        symbol: output.symbol,
        summary,
    })
}

/// An entry of the cache is a line for the symbol, the summary, a zero and the image.
fn encode(Compiled { image, symbol, summary }: &Compiled) -> Vec<u8> {
    let heading = format!("{}\n{}", symbol.as_deref().unwrap_or_default(), summary.encode());
    [heading.as_bytes(), &[0], image].concat()
}

fn decode(entry: &[u8]) -> Option<Compiled> {
    let end = entry.iter().position(|&byte| byte == 0)?;
    let (symbol, summary) = std::str::from_utf8(&entry[..end]).ok()?.split_once('\n')?;
    Some(Compiled {
        image: entry[end + 1..].to_vec(),
        symbol: (!symbol.is_empty()).then(|| symbol.into()),
        summary: Summary::decode(summary)?,
    })
}
