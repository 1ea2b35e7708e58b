//! Runs `anabranch emulate` on commands that need no nvcc. `scripts/check-emulator` has the tests that do.

#![cfg(target_os = "linux")]

use std::fs;
use std::io::{BufRead, BufReader};
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{Command, Stdio};

fn emulate(arguments: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_anabranch"));
    command.arg("emulate").args(arguments).env("XDG_CACHE_HOME", env!("CARGO_TARGET_TMPDIR"));
    command
}

/// The exit status, and all that was printed.
fn outcome(command: &mut Command) -> (Option<i32>, String) {
    let output = command.output().unwrap();
    (output.status.code(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

#[test]
fn arguments_and_settings_reach_the_command_as_they_are() {
    let script = r#"printf '%s|' "$@" $ANABRANCH_EMULATE_GPUS $ANABRANCH_EMULATE_MEMORY; exit 3"#;
    let arguments =
        ["--gpus=2", "--memory=1K", "sh", "-c", script, "sh", "a 'b\" $(c)", "--gpus", "--"];
    assert_eq!(
        outcome(&mut emulate(&arguments)),
        (Some(3), "a 'b\" $(c)|--gpus|--|2|1024|".into())
    );
}

#[test]
fn bad_options_stop_it_before_the_command_runs() {
    for (option, words) in [
        ("--gpus=17", "16 at most"),
        ("--memory=1T", "256G at most"),
        ("--checks=speed", "no check `speed`"),
        ("--suppress=/no/such/file", "/no/such/file"),
        ("--report=/no/such/file", "cannot write the report"),
    ] {
        let (status, text) = outcome(&mut emulate(&[option, "echo", "it ran"]));
        assert!(status == Some(1) && text.contains(words) && !text.contains("it ran"), "{text}");
    }
    assert_eq!(outcome(&mut emulate(&["no-such-command"])).0, Some(127));
    assert_eq!(outcome(&mut emulate(&["/dev/null"])).0, Some(126));
}

#[test]
fn signals_pass_both_ways() {
    let status = emulate(&["sh", "-c", "kill -SEGV $$"]).status().unwrap();
    assert_eq!(status.signal(), Some(libc::SIGSEGV));

    let script = "trap 'exit 7' TERM; echo ready; while :; do sleep 0.05; done";
    let mut child = emulate(&["sh", "-c", script]).stdout(Stdio::piped()).spawn().unwrap();
    BufReader::new(child.stdout.take().unwrap()).read_line(&mut String::new()).unwrap();
    // SAFETY: the call takes two numbers, and the process is our own child.
    unsafe { libc::kill(child.id() as libc::pid_t, libc::SIGTERM) };
    assert_eq!(child.wait().unwrap().code(), Some(7));
}

/// A program in C that copies from memory that it has freed.
const MISTAKE: &str =
    "int cudaMalloc(void **, long), cudaFree(void *), cudaMemcpy(void *, void *, long, int);
int main(void) {
    void *device, *host;
    cudaMalloc(&device, 8);
    cudaFree(device);
    cudaMemcpy(&host, device, 8, 2);
}";

#[test]
fn a_report_of_any_process_gives_status_66_and_names_its_line() {
    let folder = tempfile::Builder::new().prefix("it's a \"folder\"").tempdir().unwrap();
    let run = |arguments: &[&str]| outcome(emulate(arguments).current_dir(&folder));
    fs::write(folder.path().join("a.c"), MISTAKE).unwrap();
    fs::write(folder.path().join("known"), "use-after-free:a.c").unwrap();
    for library in ["-lcudart", "-lcudart_static"] {
        let build = ["cc", "a.c", "-L/usr/local/cuda/lib64", library, "-ldl"];
        assert_eq!(run(&build), (Some(0), String::new()));
        let (status, text) = run(&["--report", "r.json", "sh", "-c", "./a.out; ./a.out; true"]);
        assert!(status == Some(66) && text.contains("a.c:6"), "{text}");
        let reports: serde_json::Value =
            serde_json::from_slice(&fs::read(folder.path().join("r.json")).unwrap()).unwrap();
        assert_eq!(reports.as_array().unwrap().len(), 2);
        assert_eq!(reports[1]["kind"], "use-after-free");
    }
    assert_eq!(run(&["--suppress", "known", "--report", "r.json", "./a.out"]).0, Some(0));
    assert_eq!(fs::read_to_string(folder.path().join("r.json")).unwrap(), "[]\n");
    let nested = format!("'{}' emulate ./a.out; true", env!("CARGO_BIN_EXE_anabranch"));
    assert_eq!(run(&["sh", "-c", &nested]).0, Some(66));
}

#[test]
fn a_missing_compiler_is_explained() {
    let mut command = emulate(&["nvcc", "a.cu"]);
    command
        .env_clear()
        .env("PATH", "/usr/bin:/bin")
        .env("XDG_CACHE_HOME", env!("CARGO_TARGET_TMPDIR"));
    if !["/usr/bin/nvcc", "/usr/local/cuda"].iter().any(|path| Path::new(path).exists()) {
        let (status, text) = outcome(&mut command);
        assert!(status == Some(1) && text.contains("extra `cuda`"), "{text}");
    }
    let (status, text) = outcome(command.env("ANABRANCH_NVCC", "/no/nvcc"));
    assert!(status == Some(1) && text.contains("/no/nvcc"), "{text}");
}

#[test]
fn the_emulator_within_the_command_is_the_one_just_built() {
    let built = Path::new(env!("CARGO_BIN_EXE_anabranch")).with_file_name("deps");
    let mut command = emulate(&["sh", "-c", r#"cmp "$CUDA_HOME/lib64/$0" "$0""#]);
    command.arg("libanabranch_emulator.so").current_dir(built).env_remove("ANABRANCH_EMULATOR");
    assert_eq!(outcome(&mut command), (Some(0), String::new()));
}

#[test]
fn the_command_exports_nothing_of_the_emulator() {
    let (status, symbols) = outcome(Command::new("nm").arg(env!("CARGO_BIN_EXE_anabranch")));
    assert!(status == Some(0) && symbols.contains(" main\n") && !symbols.contains(" cudaMalloc\n"));
}
