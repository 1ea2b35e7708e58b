use std::process::Command;

use serde_json::Value;

use crate::{Run, anabranch, assert_mentions, device};

fn check(arguments: &str) -> Command {
    anabranch(["check"].into_iter().chain(arguments.split(' ')))
}

#[test]
fn json_has_the_counts_which_the_seed_decides() {
    let counts = |seed| {
        let mut command =
            check("--json --programs 20 --shapes 30 --loops 2 --passes 50 --neighbour 0");
        command.args(["--seed", seed]).json()
    };
    let report = counts("7");
    assert_eq!(report.as_object().unwrap().len(), 8);
    assert_eq!((&report["loops"], &report["neighbour"]), (&2.into(), &Value::Null));
    let calls = report["library_calls"].as_u64().unwrap();
    assert!(calls >= 2 * 50 * 4 && report["patched_library_calls"].as_u64().unwrap() < calls);
    assert_eq!(report["shapes"], 30);
    assert_eq!((&report["programs"], &report["failures"]), (&20.into(), &0.into()));
    assert!(report["operations"].as_u64().unwrap() > 200);
    assert_ne!(counts("18446744073709551615")["operations"], report["operations"]);
}

#[test]
fn each_library_and_the_programs_are_reported() {
    let (out, _) = check("--programs 1 --runs 3 --loops 1 --passes 10 --neighbour 0").succeeds();
    assert_mentions(
        &out,
        &[
            &device(),
            "matrix products    ok",
            "convolutions       ok",
            "3 programs",
            "ok: 200 cases",
            "ok: 1 loops, 40 library calls, of which at least",
        ],
    );
}

#[test]
fn shapes_can_be_listed_as_they_start() {
    let mut command =
        check("--programs 0 --loops 0 --neighbour 0 --shapes 2 --seed 5 --list-shapes");
    assert_mentions(&command.succeeds().1, &["Shape 5: Case {", "Shape 6: Case {"]);
}

#[test]
fn only_a_gpu_gets_a_neighbour() {
    let report = check("--json --programs 0 --loops 0 --shapes 0 --neighbour 2").json();
    let neighbour = &report["neighbour"];
    assert_eq!(neighbour.is_null(), device() == "cpu");
    if !neighbour.is_null() {
        for count in ["waits", "captures", "handles", "programs", "loops", "shapes"] {
            assert!(neighbour[count].as_u64().unwrap() > 0, "{neighbour}");
        }
        assert_eq!((&neighbour["spoilt"], &neighbour["errors"]), (&0.into(), &0.into()));
    }
}

#[test]
fn a_device_that_cannot_be_opened_fails_the_check() {
    let (out, errors) = anabranch(["check", "--json", "--device", "cuda:99"]).fails();
    assert_eq!(out, "");
    assert_mentions(&errors, &["cuda:99", "unavailable"]);
}
