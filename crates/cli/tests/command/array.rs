use std::path::PathBuf;
use std::process::Command;

use serde_json::json;
use tempfile::TempDir;

use crate::{Run, anabranch, assert_mentions};

struct Vector(PathBuf, #[expect(dead_code, reason = "holds the file")] TempDir);

impl Vector {
    fn new(bytes: &[u8]) -> Self {
        let folder = TempDir::new().unwrap();
        let path = folder.path().join("my vector");
        std::fs::write(&path, bytes).unwrap();
        Self(path, folder)
    }

    fn with(&self, options: &[&str]) -> Command {
        let mut command = anabranch(["array"]);
        command.arg(&self.0).args(options);
        command
    }
}

const PAIRS: &[u8] = b"\0B\x02\x02\0\0\0\x01\0\x09\0\x03\0\xfc\xff";

#[test]
fn prints_length_min_and_max() {
    let (text, _) = Vector::new(b"[ 4 -7 12 ]\r\n").with(&[]).succeeds();
    assert_eq!(text, "length 3\nmin    -7\nmax    12\n");
}

#[test]
fn json_keeps_64_bit_values_exact() {
    let file = Vector::new(b"[ 18446744073709551615 9007199254740993 ]");
    let (most, least) = (u64::MAX, (1_u64 << 53) + 1);
    let expected = json!({"length": 2, "min": least, "max": most, "values": [most, least]});
    assert_eq!(file.with(&["--elem", "U64", "--json"]).json(), expected);
}

#[test]
fn an_empty_vector_has_no_extremes() {
    let expected = json!({"length": 0, "min": null, "max": null, "values": []});
    assert_eq!(Vector::new(b"[ ]").with(&["--json"]).json(), expected);
}

#[test]
fn pairs_convert_between_the_forms() {
    let options = |last: &[&'static str]| [&["--elem", "i16", "--pairs"], last].concat();
    let (text, _) = Vector::new(PAIRS).with(&options(&["--write", "text"])).succeeds();
    assert_eq!(text, "[ 1,9 3,-4 ]\n");
    let file = Vector::new(text.as_bytes());
    assert_eq!(file.with(&options(&["--write", "binary"])).output().unwrap().stdout, PAIRS);
    let expected = json!({"length": 2, "min": -4, "max": 9, "values": [[1, 9], [3, -4]]});
    assert_eq!(file.with(&options(&["--json"])).json(), expected);
}

#[test]
fn reads_standard_input() {
    let file = std::fs::File::open(&Vector::new(b"[ 5 ]").0).unwrap();
    assert_eq!(anabranch(["array", "-", "--json"]).stdin(file).json()["values"], json!([5]));
}

#[test]
fn trailing_bytes_get_a_warning() {
    let (_, warning) = Vector::new(PAIRS).with(&["--elem", "i16"]).succeeds();
    assert_mentions(&warning, &["warning", "my vector", "4 bytes", "--pairs"]);
}

#[test]
fn a_refusal_names_the_file_and_the_cause() {
    for (bytes, cause) in [
        (&b"utt1 1 2 3\n"[..], "archive"),
        (PAIRS, "--elem"),
        (b"[ 1,2 ]", "--pairs"),
        (b"", "end of the input"),
    ] {
        let (printed, error) = Vector::new(bytes).with(&[]).fails();
        assert_mentions(&error, &["my vector", cause]);
        assert_eq!(printed, "");
    }
}
