//! The neighbour on a stand-in for NVIDIA's libraries, which needs a C compiler. The command's tests run it
//! on a GPU.

use std::process::Command;

use anabranch::sabotage::Rule;
use anabranch::{DeviceSelector, Grid, Out};
use tempfile::TempDir;

use super::*;
use crate::tests::device_under_test;
use crate::tests::teeth::without;

/// Starts a neighbour on its own copy of the stand-in, which is also installed under these `names`.
fn start(options: &[&str], names: &[&str]) -> (Neighbour, TempDir) {
    let folder = tempfile::tempdir().unwrap();
    let (source, driver) = (folder.path().join("stand_in.c"), folder.path().join("libcuda.so.1"));
    std::fs::write(&source, include_str!("stand_in.c")).unwrap();
    let mut compiler = Command::new("cc");
    compiler.args(["-shared", "-fPIC"]).args(options).arg(source).arg("-o").arg(&driver);
    assert!(compiler.status().unwrap().success());
    for name in names {
        std::os::unix::fs::symlink(&driver, folder.path().join(name)).unwrap();
    }
    let cublas_lt = folder.path().join("libcublasLt.so.13");
    // SAFETY: the stand-in has these functions, and takes any context but null.
    (unsafe { Neighbour::spawn(&driver, Ok(&cublas_lt), 1, 0) }.unwrap(), folder)
}

const BOTH: &[&str] = &["libcublasLt.so.13", "libcublas.so.13"];

/// Lets a neighbour make 40 captures or more, and checks that it leaves no object behind.
fn tally(options: &[&str], names: &[&str]) -> Tally {
    let (neighbour, folder) = start(options, names);
    assert_eq!(neighbour.lacks_cublas.is_none(), names == BOTH);
    while neighbour.tally.lock().unwrap().captures < 40 {
        std::thread::sleep(Duration::from_millis(5));
    }
    let tally = neighbour.stop();
    // SAFETY: the stand-in is loaded already, and has this function.
    let alive = unsafe {
        let library = libloading::Library::new(folder.path().join("libcuda.so.1")).unwrap();
        library.get::<extern "C" fn() -> i32>(b"stand_in_alive").unwrap()()
    };
    assert_eq!(alive, 0);
    tally
}

#[test]
fn it_does_each_of_its_three_things_within_the_rules() {
    let tally = tally(&[], BOTH);
    assert!(tally.waits > 0 && tally.handles > 0, "{tally:?}");
    assert!(tally.spoilt == 0 && tally.errors.is_empty(), "{tally:?}");
}

#[test]
fn it_uses_the_driver_alone_without_cublas() {
    let tally = tally(&[], &BOTH[..1]);
    assert!(tally.waits > 0 && tally.handles == 0 && tally.errors.is_empty(), "{tally:?}");
}

#[test]
fn spoilt_captures_and_refused_waits_are_counted() {
    let tally = tally(&["-DSPOIL", "-DREFUSE"], BOTH);
    assert_eq!(tally.spoilt, tally.captures.div_ceil(2));
    let errors = [
        ("cuCtxSynchronize gave status 900".into(), tally.waits),
        ("cuStreamEndCapture gave status 901".into(), tally.spoilt),
    ];
    assert_eq!(tally.errors, errors.into());
}

#[test]
fn a_graph_that_lacks_a_call_is_noticed() {
    let tally = tally(&["-DLOSE"], BOTH);
    assert_eq!(tally.spoilt, tally.captures);
    let errors = ["its kernels gave a wrong result", "its products gave a wrong result"];
    assert_eq!(Vec::from_iter(tally.errors.keys()), errors);
}

#[test]
fn its_kernel_adds_to_one_word_for_each_thread() {
    let (config, _turn) = device_under_test();
    let device = Device::open(config).unwrap();
    let kernel = device.kernel::<(Out<u32>, u32)>("increase").ptx(include_str!("increase.ptx"));
    let (kernel, stream) = (kernel.load().unwrap(), device.streams().compute());
    let mut words = stream.array_from(&[1, 2, 3]).unwrap();
    // SAFETY: each of the two threads touches its own word.
    unsafe { stream.launch(&kernel, Grid::linear(2, 2), (&mut words, 10)).unwrap() };
    assert_eq!(stream.to_vec(&words).unwrap().wait().unwrap(), [11, 12, 3]);
}

#[test]
fn a_whole_turn_of_checks_runs_beside_it() {
    let (config, _turn) = device_under_test();
    let (neighbour, _folder) = start(&[], BOTH);
    let report = neighbour.check_beside(&config, 0, Duration::ZERO, || {});
    assert_eq!([report.programs, report.loops, report.shapes], [PROGRAMS, 1, SHAPES]);
    assert!(report.failures.is_empty() && report.error.is_none(), "{report:?}");
    assert!(report.theirs.captures > 0 && report.theirs.errors.is_empty(), "{report:?}");
}

#[test]
fn a_failure_on_our_side_ends_the_check() {
    let (mut config, _turn) = device_under_test();
    config.device = DeviceSelector::Cpu;
    let (neighbour, _folder) = start(&[], BOTH);
    let report = without(Rule::Patch, || neighbour.check_beside(&config, 0, Duration::MAX, || {}));
    assert!(report.failures[0].1.problem.contains("should be"), "{report:?}");
}
