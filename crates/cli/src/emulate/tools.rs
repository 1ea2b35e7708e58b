//! The programs of the stand-in that change a command's arguments, and then become the real program.

use std::ffi::{OsStr, OsString};
use std::io::Write;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, ExitCode};

use anabranch_emulator_settings::Settings;
use anyhow::{Context, Result, anyhow, ensure};

use super::{ToolArgs, compiler, device_code, smi, toolkit};

/// The compute capability of the emulated GPU.
pub const ARCHITECTURE: u32 = 80;
/// A call at the end of a function would otherwise become a jump, and a report could not give its line.
const KEEP_CALLERS: &str = "-fno-optimize-sibling-calls";

pub fn run(ToolArgs { toolkit: root, name, arguments }: ToolArgs) -> Result<ExitCode> {
    let arguments: Vec<_> = arguments.iter().map(|argument| rehome(argument, &root)).collect();
    let mut command = match name.as_str() {
        "ptxas" => return device_code::ptxas(&arguments).map(|()| ExitCode::SUCCESS),
        "fatbinary" => return device_code::fatbinary(&arguments).map(|()| ExitCode::SUCCESS),
        "nvlink" => return device_code::nvlink(&arguments).map(|()| ExitCode::SUCCESS),
        "nvidia-smi" => {
            let settings = Settings::from_environment().map_err(|why| anyhow!(why))?;
            std::io::stdout().write_all(smi::answer(&arguments, &settings)?.as_bytes())?;
            return Ok(ExitCode::SUCCESS);
        }
        "nvcc" => {
            let known = std::fs::read_to_string(root.join(toolkit::ARCHITECTURES));
            let known = known.ok().context(compiler::MISSING)?;
            let mut nvcc = Command::new(root.join("driver/nvcc"));
            nvcc.arg("-L").arg(root.join("lib64")).args(nvcc_arguments(arguments, &known)?);
            nvcc
        }
        "sh" => {
            let mut shell = Command::new("/bin/sh");
            shell.args(arguments);
            shell
        }
        _ => host_compiler(&name, &root, &arguments)?,
    };
    Err(command.exec()).with_context(|| format!("cannot run {}", command.get_program().display()))
}

/// Puts `root` in the place of `/usr/local/cuda`, with or without a version after it.
fn rehome(text: &OsStr, root: &Path) -> OsString {
    let is_in_name = |byte: &u8| byte.is_ascii_alphanumeric() || b"._-".contains(byte);
    let (mut rest, mut new) = (text.as_bytes(), Vec::new());
    while let Some((&first, others)) = rest.split_first() {
        if let Some(after) = rest.strip_prefix(toolkit::USUAL_HOME.as_bytes()) {
            let (version, after) =
                after.split_at(after.iter().take_while(|b| is_in_name(b)).count());
            let is_version = version.iter().all(|byte| !byte.is_ascii_alphabetic());
            let before = &new[new.len() - new.iter().rev().take_while(|b| is_in_name(b)).count()..];
            // The path may follow an option such as `-I`, but not the name of a folder.
            let is_start = before.is_empty()
                || before[0] == b'-' && !new[..new.len() - before.len()].ends_with(b"/");
            if is_version && is_start {
                new.extend(root.as_os_str().as_bytes());
                let target = format!("/targets/{}-linux", std::env::consts::ARCH);
                rest = after.strip_prefix(target.as_bytes()).unwrap_or(after);
                continue;
            }
        }
        new.push(first);
        rest = others;
    }
    OsString::from_vec(new)
}

/// A C or C++ compiler that records lines, and prefers our libraries.
fn host_compiler(name: &str, root: &Path, arguments: &[OsString]) -> Result<Command> {
    let real = compiler::on_path(name).with_context(|| format!("{name} is not installed"))?;
    let mut command = Command::new(real);
    // A wrapper such as ccache looks for the compiler on the path, and must not find this one again.
    let path = std::env::var_os("PATH").unwrap_or_default();
    let others = std::env::split_paths(&path)
        .filter(|one| !one.ends_with(toolkit::HOST_COMPILERS) || !toolkit::has_stand_ins(one));
    command.env("PATH", std::env::join_paths(others)?);
    let any = |test: fn(&[u8]) -> bool| arguments.iter().any(|argument| test(argument.as_bytes()));
    let is_source = |name: &[u8]| {
        [".c", ".cc", ".cpp", ".cxx"].iter().any(|end| name.ends_with(end.as_bytes()))
    };
    if any(is_source) && !any(|option| option.starts_with(b"-g") || option == b"-E") {
        command.arg("-g1");
    }
    if any(is_source) {
        command.arg(KEEP_CALLERS);
    }
    if any(|option| option.starts_with(b"-lcu")) {
        command.arg("-L").arg(root.join("lib64"));
    }
    command.args(arguments);
    Ok(command)
}

/// Asks for one architecture and for line information, and leaves the rest as it is. `known` lists the
/// compiler's architectures.
fn nvcc_arguments(arguments: Vec<OsString>, known: &str) -> Result<Vec<OsString>> {
    let (mut kept, mut wanted) = (Vec::new(), Vec::new());
    let mut has_host_lines = false;
    let mut arguments = arguments.into_iter();
    while let Some(argument) = arguments.next() {
        let text = argument.to_string_lossy().into_owned();
        let (option, value) = text.split_once('=').map_or((&*text, None), |(a, b)| (a, Some(b)));
        match option {
            "-arch" | "--gpu-architecture" | "-gencode" | "--generate-code" | "-code"
            | "--gpu-code" => {
                let next = || Some(arguments.next()?.to_string_lossy().into_owned());
                let value = value.map(String::from).or_else(next);
                let value = value.with_context(|| format!("nvcc's {option} needs a value"))?;
                if !matches!(option, "-code" | "--gpu-code") {
                    wanted.push(architecture(&value));
                }
            }
            // Link-time optimisation writes no PTX, and code for a debugger runs many times slower.
            "-dlto"
            | "--dlink-time-opt"
            | "-lto"
            | "--lto"
            | "-gen-opt-lto"
            | "--gen-opt-lto"
            | "-G"
            | "--device-debug"
            | "-lineinfo"
            | "--generate-line-info" => {}
            // These values are code or options for other programs, and may be quoted for a shell.
            _ if option.starts_with("-X") || option.ends_with("-options") || option == "-D" => {
                kept.push(argument);
                kept.extend(value.is_none().then(|| arguments.next()).flatten());
            }
            _ => {
                has_host_lines |= matches!(option, "-g" | "--debug");
                let is_command = text.contains(['`', '"']) || text.contains("$(");
                ensure!(
                    !is_command || option.starts_with("-D") || option == "--define-macro",
                    "nvcc cannot take the name {text}, which it would hand to a shell as code"
                );
                kept.push(argument);
            }
        }
    }
    let chosen = choose(wanted, known);
    let mut ours =
        vec![format!("-gencode=arch=compute_{chosen},code=sm_{chosen}"), "-lineinfo".into()];
    ours.push(format!("-Xcompiler={KEEP_CALLERS}"));
    ours.extend((!has_host_lines).then(|| "-Xcompiler=-g1".into()));
    Ok(ours.into_iter().map(OsString::from).chain(kept).collect())
}

/// The number and the suffix of the architecture in `sm_90a` or `arch=compute_80,code=sm_86`. A word such as
/// `native` means that of the emulated GPU.
fn architecture(value: &str) -> (u32, String) {
    let name = value.split_once("arch=").map_or(value, |(_, rest)| rest);
    let name = name.split_once('_').map_or("", |(_, rest)| rest);
    let name = name.split(|c: char| !c.is_ascii_alphanumeric()).next().unwrap_or_default();
    let (number, suffix) = name.split_at(name.find(char::is_alphabetic).unwrap_or(name.len()));
    number.parse().map_or((ARCHITECTURE, String::new()), |number| (number, suffix.into()))
}

/// The code that the emulated GPU would pick if it were real, or else the oldest that was asked for.
fn choose(mut wanted: Vec<(u32, String)>, known: &str) -> String {
    wanted.retain(|(number, _)| known.lines().any(|line| architecture(line).0 == *number));
    wanted.sort();
    let chosen = wanted.iter().rfind(|(number, _)| *number <= ARCHITECTURE).or(wanted.first());
    chosen.map_or(ARCHITECTURE.to_string(), |(number, suffix)| format!("{number}{suffix}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn nvcc(line: &str) -> Result<String> {
        let known = "compute_75\ncompute_80\ncompute_90\ncompute_100";
        let arguments = nvcc_arguments(line.split(' ').map(OsString::from).collect(), known)?;
        Ok(arguments.join(" ".as_ref()).into_string().unwrap())
    }

    #[test]
    fn one_architecture_is_compiled() {
        for (line, chosen) in [
            ("a.cu", "80"),
            ("-arch=native a.cu", "80"),
            ("-arch sm_35 a.cu", "80"),
            ("-arch=compute_75 -code=sm_90 a.cu", "75"),
            ("-gencode arch=compute_100,code=sm_100 a.cu --gpu-architecture=sm_90a", "90a"),
            ("--generate-code=arch=compute_75,code=[sm_75] -arch=sm_80 -arch=sm_90 -G a.cu", "80"),
        ] {
            let code = format!("-gencode=arch=compute_{chosen},code=sm_{chosen}");
            let lines = format!("-lineinfo -Xcompiler={KEEP_CALLERS} -Xcompiler=-g1");
            assert_eq!(nvcc(line).unwrap(), format!("{code} {lines} a.cu"));
        }
    }

    #[test]
    fn options_for_other_programs_stay() {
        let line = "-g -Xcompiler -G -Xptxas=-arch=sm_52 -DNAME=\"x\" -D A=\"y\" it's.cu";
        assert!(nvcc(line).unwrap().ends_with(&format!("{KEEP_CALLERS} {line}")));
    }

    #[test]
    fn names_that_nvcc_would_run_are_refused() {
        for line in ["$(id).cu", "a.cu -o `id`", "-Ia\";id;\" a.cu"] {
            assert!(nvcc(line).is_err(), "{line}");
        }
    }

    #[test]
    fn only_the_usual_home_is_replaced() {
        let new = |text: &str| rehome(text.as_ref(), "/r".as_ref());
        let line = "/usr/local/cuda/bin/nvcc -I/usr/local/cuda-12.4/include x=/usr/local/cuda";
        assert_eq!(new(line), "/r/bin/nvcc -I/r/include x=/r");
        for same in ["/opt/usr/local/cuda", "/usr/local/cuda-samples", "/a/-b/usr/local/cuda"] {
            assert_eq!(new(same), same);
        }
    }
}
