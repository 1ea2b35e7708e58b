//! The page that maps other systems' calls to ours.

use anabranch::formats::kaldi::{self, Form};

use crate::common::{device, read, this_program};

#[test]
fn every_row_names_a_test_that_exists() {
    let listed = this_program().arg("--list").output().unwrap();
    let listed = String::from_utf8(listed.stdout).unwrap();
    let page = include_str!("../../../../docs/porting.md");
    let rows = page.split_once("## From MXNet").unwrap().1.lines();
    let tests = rows.filter_map(|row| Some(row.strip_suffix(" |")?.rsplit_once("| ")?.1));
    let tests =
        Vec::from_iter(tests.filter(|&cell| cell != "Test").map(|cell| cell.trim_matches('`')));
    assert!(tests.len() > 80);
    for test in tests {
        let left_out = test.starts_with("tensorflow::") && !cfg!(feature = "tensorflow");
        assert!(left_out || listed.lines().any(|line| line == format!("{test}: test")), "{test}");
    }
}

#[test]
fn an_array_is_read_and_written_as_kaldi_does() {
    let s = device().streams().compute();
    let file = kaldi::read_file::<i32>(&b"[ 1 2 3 ]\n"[..]).unwrap();
    let mut x = s.array_from(&file.values).unwrap();
    s.add_scalar(&mut x, -2).unwrap();
    let mut text = Vec::new();
    kaldi::write(&mut text, &read(&s, &x), Form::Text).unwrap();
    assert_eq!(text, b"[ -1 0 1 ]\n");
}
