//! Data-parallel training. On a GPU, two processes share it and talk through NCCL on loopback.

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::Child;
use std::time::{Duration, Instant};

use anabranch_models::CnnWeights;
use safetensors::SafeTensors;

use super::Data;
use crate::{Run, assert_mentions};

/// Long enough for NCCL to start under compute-sanitizer.
const DEADLINE: Duration = Duration::from_secs(180);

/// A running rank, which is killed when this is dropped.
struct Rank {
    child: Child,
    stdout: PathBuf,
    stderr: PathBuf,
}

impl Rank {
    fn start(data: &Data, rank: usize, args: &[&str]) -> Self {
        let [stdout, stderr] = ["out", "err"].map(|kind| data.path(&format!("{rank}.{kind}")));
        let child = data
            .train(args)
            .args(["--id-file", "id", "--device", "auto"])
            .env("RANK", rank.to_string())
            .envs([("WORLD_SIZE", "2"), ("LOCAL_RANK", "0")])
            // NCCL lets two ranks share a GPU only if they seem to be on different hosts.
            .env("NCCL_HOSTID", format!("anabranch-test-{rank}"))
            .envs([("NCCL_SOCKET_IFNAME", "lo"), ("NCCL_IB_DISABLE", "1")])
            // It would print to standard output.
            .env_remove("NCCL_DEBUG")
            .stdout(File::create(&stdout).unwrap())
            .stderr(File::create(&stderr).unwrap())
            .spawn()
            .unwrap();
        Self { child, stdout, stderr }
    }

    fn output(&self) -> (String, String) {
        [&self.stdout, &self.stderr].map(|path| fs::read_to_string(path).unwrap()).into()
    }

    /// Waits until `done` holds or the process has ended.
    #[track_caller]
    fn wait_until(&mut self, done: impl Fn(&Self) -> bool) {
        let start = Instant::now();
        while !done(self) && self.child.try_wait().unwrap().is_none() {
            assert!(start.elapsed() < DEADLINE, "a rank hangs: {:?}", self.output());
            std::thread::sleep(Duration::from_millis(10));
        }
    }

    #[track_caller]
    fn exits_with(mut self, code: i32) -> (String, String) {
        self.wait_until(|_| false);
        let status = self.child.wait().unwrap();
        assert_eq!(status.code(), Some(code), "{status}: {:?}", self.output());
        self.output()
    }
}

impl Drop for Rank {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_only_two_processes_end_with_identical_weights() {
    // The last batch has one example, so one rank has none. One replays, and the other is eager.
    let data = Data::new(81);
    let args = ["--epochs", "2", "--batch", "20", "--json", "--save"];
    let first = Rank::start(&data, 0, &[&args[..], &["first"]].concat());
    let second = Rank::start(&data, 1, &[&args[..], &["second", "--eager"]].concat());
    let ((stdout, stderr), quiet) = (first.exits_with(0), second.exits_with(0));
    assert_mentions(&stdout, &["test_accuracy"]);
    assert_mentions(&stderr, &["first of 2 ranks", "Epoch 2/2"]);
    assert!(quiet.0.is_empty() && !quiet.1.contains("Epoch"), "{quiet:?}");
    let [first, second] = ["first", "second"].map(|name| fs::read(data.path(name)).unwrap());
    assert!(first == second && first != CnnWeights::random(0).to_safetensors());
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_only_a_step_of_two_processes_matches_one_on_the_combined_batch() {
    let data = Data::new(15);
    let ranks = [0, 1].map(|rank| Rank::start(&data, rank, &["--no-tf32", "--save", "two"]));
    data.train(&["--no-tf32", "--save", "one", "--device", "cuda:0"]).succeeds();
    ranks.into_iter().for_each(|rank| _ = rank.exits_with(0));
    let files = ["one", "two"].map(|name| fs::read(data.path(name)).unwrap());
    for (name, _, start) in CnnWeights::random(0).tensors() {
        let [one, two] = files.each_ref().map(|bytes| -> Vec<f32> {
            let tensor = SafeTensors::deserialize(bytes).unwrap().tensor(&name).unwrap();
            tensor.data().as_chunks().0.iter().copied().map(f32::from_le_bytes).collect()
        });
        let distance =
            |to: &[f32]| one.iter().zip(to).map(|(a, b)| (a - b).powi(2)).sum::<f32>().sqrt();
        let error = distance(&two) / distance(&start);
        println!("{name}: the updates differ by {error:e}");
        assert!(error < 0.01, "{name}: {error}");
    }
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_only_killing_one_process_makes_the_other_fail() {
    let data = Data::new(3000);
    let args = ["--epochs", "1000000", "--batch", "50", "--timeout", "10", "--save", "out"];
    let [mut first, second] = [0, 1].map(|rank| Rank::start(&data, rank, &args));
    // This line comes from the middle of an epoch.
    let training = "Epoch 1/1000000: 850/3000";
    first.wait_until(|rank| rank.output().1.contains(training));
    drop(second);
    let (_, stderr) = first.exits_with(1);
    assert_mentions(&stderr, &[training]);
    let error = stderr.lines().rfind(|line| line.starts_with("error: ")).unwrap();
    println!("{error}");
    assert!(["peer is lost", "timed out", "nccl"].iter().any(|one| error.contains(one)), "{error}");
    assert!(!data.path("out").exists());
}

#[test]
fn a_world_of_one_needs_no_other_process() {
    let data = Data::new(3);
    let weights = |args: &[&str]| {
        let mut command = data.train(args);
        command.args(["--device", "cpu", "--save", "out"]);
        command.envs([("RANK", " 0\r"), ("WORLD_SIZE", "1"), ("LOCAL_RANK", "")]).succeeds();
        fs::read(data.path("out")).unwrap()
    };
    assert!(weights(&[]) == weights(&["--id-file", "id"]));
    assert!(!data.path("id").exists());
}

#[test]
fn mistakes_in_the_launch_are_named() {
    let data = Data::new(1);
    for ([rank, size, local], args, cause) in [
        (["0", "2", "0"], &[][..], "`--id-file FILE` must name"),
        (["2", "2", "0"], &["--id-file", "id"], "RANK is 2, but must be below WORLD_SIZE"),
        (["", "2", "0"], &["--id-file", "id"], "RANK is not set"),
        (["1", "", ""], &[], "WORLD_SIZE is not set"),
        (["", "", ""], &["--id-file", "id"], "WORLD_SIZE is not set"),
        (["0", "two", "0"], &["--id-file", "id"], "WORLD_SIZE is \"two\""),
        (["0", "2", "-1"], &["--id-file", "id"], "LOCAL_RANK is \"-1\""),
        (["0", "2", "0"], &["--id-file", "id", "--device", "cpu"], "only on GPUs"),
        (["0", "2", "99"], &["--id-file", "id", "--device", "auto"], "cuda:99 is unavailable"),
        (["0", "2", "99"], &["--id-file", "id", "--device", "cuda:98"], "cuda:98 is unavailable"),
        (["", "", ""], &["--timeout", "0"], "seconds above 0"),
        (["", "", ""], &["--timeout", "nan"], "seconds above 0"),
    ] {
        let variables = [("RANK", rank), ("WORLD_SIZE", size), ("LOCAL_RANK", local)];
        assert_mentions(&data.train(args).envs(variables).fails().1, &[cause]);
    }
}
