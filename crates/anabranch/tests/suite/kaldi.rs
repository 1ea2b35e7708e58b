//! Kaldi's vectors, against files that Kaldi wrote or judged, and against arbitrary input.

use std::fmt::Debug;
use std::io::{self, Read};

use anabranch::formats::kaldi::{self, Element, ErrorKind, Form, Reader};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use serde_json::{Value, json};

use crate::common::heap::LARGEST_ALLOCATION;
use crate::golden::{self, hex};

/// Gives at most `step` bytes a call, and is interrupted before each.
struct Trickle<'a> {
    rest: &'a [u8],
    step: usize,
    interrupted: bool,
}

impl Read for Trickle<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.interrupted = !self.interrupted;
        if self.interrupted {
            return Err(io::ErrorKind::Interrupted.into());
        }
        let len = buffer.len().min(self.step);
        self.rest.read(&mut buffer[..len])
    }
}

fn trickle(rest: &[u8], step: usize) -> Trickle<'_> {
    Trickle { rest, step, interrupted: false }
}

fn cases(kind: &str) -> Vec<(Value, Vec<u8>)> {
    let mut cases = golden::cases(include_str!("../data/kaldi.json"));
    cases.retain(|(case, _)| case["kind"].as_str().unwrap().starts_with(kind));
    cases
}

fn form_of(case: &Value) -> Form {
    if case["binary"] == true { Form::Binary } else { Form::Text }
}

fn file_of<T: Element>(values: &[T], form: Form) -> Vec<u8> {
    let mut bytes = Vec::new();
    kaldi::write_file(&mut bytes, values, form).unwrap();
    bytes
}

fn refusal<T: Element + Debug>(bytes: &[u8]) -> String {
    kaldi::read_file::<T>(bytes).unwrap_err().to_string()
}

fn check_verdict<T: Element + Debug + PartialEq>(
    case: &Value,
    bytes: &[u8],
    to_json: fn(&[T]) -> Value,
) {
    let (name, form, header) = (&case["file"], form_of(case), case["mode"] == "detect");
    let mut input = trickle(bytes, 3);
    let reader =
        if header { Reader::detect(&mut input) } else { Ok(Reader::new(&mut input, form)) };
    let read = reader.and_then(|mut reader| {
        let objects = (0..case["count"].as_u64().unwrap()).map(|_| reader.read::<T>());
        Ok((objects.collect::<Result<Vec<_>, _>>()?, reader.form(), reader.offset()))
    });
    let whole = kaldi::read_file::<T>(bytes);
    if case["ok"] == false || case["quirk"] == true {
        assert!(read.is_err() && whole.is_err(), "{name}");
        return;
    }
    let (objects, found_form, end) = read.unwrap();
    assert_eq!(Value::from_iter(objects.iter().map(|o| to_json(o))), case["objects"], "{name}");
    assert_eq!((found_form, &json!(end)), (form, &case["end"]), "{name}");
    assert_eq!(input.rest, &bytes[end as usize..], "{name}");

    let whole = whole.unwrap();
    assert_eq!((&whole.values, whole.form), (&objects[0], form), "{name}");
    assert_eq!(whole.trailing > 0, objects.len() > 1 || name == "odd_trailing.bin", "{name}");

    if case["canonical"] == true {
        let mut written = if header { file_of(&objects[0], form) } else { Vec::new() };
        for object in &objects[usize::from(header)..] {
            kaldi::write(&mut written, object, form).unwrap();
        }
        assert_eq!(written, bytes, "{name}");
    }
}

#[test]
fn vectors_and_pairs_get_kaldis_verdicts() {
    let (vectors, pairs) = (cases("vector"), cases("pairs"));
    assert_eq!((vectors.len(), pairs.len()), (38, 5));
    for (case, bytes) in &vectors {
        match case["elem"].as_str().unwrap() {
            "i8" => check_verdict::<i8>(case, bytes, |values| json!(values)),
            "i16" => check_verdict::<i16>(case, bytes, |values| json!(values)),
            "i32" => check_verdict::<i32>(case, bytes, |values| json!(values)),
            "i64" => check_verdict::<i64>(case, bytes, |values| json!(values)),
            "u8" => check_verdict::<u8>(case, bytes, |values| json!(values)),
            "u32" => check_verdict::<u32>(case, bytes, |values| json!(values)),
            other => panic!("no reader for {other}"),
        }
    }
    for (case, bytes) in &pairs {
        check_verdict::<[i32; 2]>(case, bytes, |values| json!(values));
    }
}

#[test]
fn vectors_inside_models_are_read_to_their_end_and_no_further() {
    let models = cases("nnet1");
    assert_eq!(models.len(), 2);
    for (case, bytes) in &models {
        for vector in case["vectors"].as_array().unwrap() {
            let [start, end] = ["offset", "end"].map(|key| vector[key].as_u64().unwrap() as usize);
            let mut input = &bytes[start..];
            let values = Reader::new(&mut input, form_of(case)).read::<i32>().unwrap();
            assert_eq!(json!(values), vector["values"]);
            assert_eq!(input, &bytes[end..]);
        }
        assert!(!refusal::<i32>(bytes).contains("archive"));
    }
}

#[test]
fn archives_are_named_whatever_type_is_asked_for() {
    let mut archives: Vec<_> = cases("archive").into_iter().map(|(_, bytes)| bytes).collect();
    assert_eq!(archives.len(), 9);
    // What a script file points at: an entry's data, with later entries after it.
    archives.push(archives[0]["utt1 ".len()..].to_vec());
    archives.extend(
        [
            "0042 0402000000 0401000000 0402000000",
            "0042 0402000000 0401000000 04020000",
            "0402000000 fc01000000 fc02000000",
            "0042 0401000000 080100000000000000",
            "0042 0401000000 0401000000 0402000000",
        ]
        .map(hex),
    );
    let texts = ["1 2 3\n", "[7] 1 2\n", "\u{feff}é\t1 2\r\n", "utt [ 1 2 ]\n", "empty \n"];
    archives.extend(texts.map(Vec::from));
    for bytes in &archives {
        for message in [refusal::<i32>(bytes), refusal::<u8>(bytes), refusal::<[i32; 2]>(bytes)] {
            assert!(message.contains("is a Kaldi archive"), "{bytes:?}: {message}");
        }
    }
}

#[test]
fn an_archive_is_refused_without_reading_all_of_it() {
    let endless = b"utt1 \0B".chain(io::repeat(4));
    let error = kaldi::read_file::<i32>(endless).unwrap_err();
    assert!(matches!(error.kind(), ErrorKind::Archive { key: Some(key), .. } if key == "utt1"));
}

#[test]
fn a_vector_that_resembles_an_entry_is_read() {
    let values = [0x0404_0404; 5];
    let file = kaldi::read_file::<i32>(file_of(&values, Form::Binary).as_slice()).unwrap();
    assert_eq!((file.values.as_slice(), file.trailing), (&values[..], 0));
}

#[test]
fn errors_give_the_offset_the_cause_and_the_values() {
    for (bytes, message) in [
        (hex("0058"), "at byte 1: expected 'B' after the NUL of a binary header, but found 'X'"),
        (hex("0042 08 00000000"), "at byte 2: the element size is 8, but that of i32 is 4"),
        (hex("0042 04 ffffffff"), "at byte 3: the element count -1 is negative"),
        (hex("0042 04 03000000 01000000 02"), "at byte 12: the input ends after 1 of 3 elements"),
        (hex("fffe 5b00 5d00"), "at byte 0: the text is UTF-16; save it as UTF-8 or ASCII"),
        (hex("feff 005b 005d"), "at byte 0: the text is UTF-16; save it as UTF-8 or ASCII"),
        ("".into(), "at byte 0: expected '[' to open a vector, but found the end of the input"),
        ("[ 1 -2147483649 ]".into(), "at byte 4: -2147483649 is out of range for i32"),
        ("[ 1.5 ]".into(), "at byte 3: expected an integer or ']', but found '.'"),
        ("[ - 1 ]".into(), "at byte 3: expected a digit after the sign, but found ' '"),
    ] {
        assert_eq!(refusal::<i32>(&bytes), message);
    }
    assert!(refusal::<i32>(b"[ 1,2 ]").contains("only pair vectors have commas"));
    assert_eq!(refusal::<i8>(b"[ 200 ]"), "at byte 2: 200 is out of range for i8");
    assert_eq!(refusal::<u64>(b"[ -1 ]"), "at byte 2: -1 is out of range for u64");
    let endless = Reader::new(b"[ ".chain(io::repeat(b'9')), Form::Text).read::<u64>();
    assert!(matches!(endless.unwrap_err().kind(), ErrorKind::OutOfRange { .. }));
}

#[test]
fn failures_of_the_reader_and_the_writer_are_passed_on() {
    struct Broken;
    impl Read for Broken {
        fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
            Err(io::Error::other("unplugged"))
        }
    }
    let error = Reader::new(b"[ 1".chain(Broken), Form::Text).read::<i32>().unwrap_err();
    assert_eq!((error.offset(), error.kind().to_string()), (3, "unplugged".to_owned()));
    let error = kaldi::write(&mut [0; 4][..], &[1, 2], Form::Binary).unwrap_err();
    assert_eq!(error.kind(), io::ErrorKind::WriteZero);
}

#[test]
fn text_reads_the_same_however_it_was_saved() {
    for text in [
        "[ 1 -2 3 ]\r\n",
        "\u{feff}[ 1 -2 3 ]\n",
        "[\t1\t-2\t3\t]",
        "\r\n[\r\n1\r\n-2\r\n3\r\n]\r\n\r\n",
        "[1-2+3]",
        "[\x0b1\x0c-2 0000000000000000000000000000000000000000003]",
    ] {
        let file = kaldi::read_file::<i32>(text.as_bytes()).unwrap();
        assert_eq!((file.values, file.trailing), (vec![1, -2, 3], 0), "{text:?}");
    }
    let pairs = kaldi::read_file::<[u8; 2]>("[1, 2\r\n3,\t4]".as_bytes()).unwrap();
    assert_eq!(pairs.values, [[1, 2], [3, 4]]);
}

#[test]
fn a_long_vector_survives_both_forms() {
    let values: Vec<i32> = (-50_000..50_001).collect();
    for form in [Form::Text, Form::Binary] {
        let file = kaldi::read_file::<i32>(trickle(&file_of(&values, form), 999)).unwrap();
        assert!(file.values == values);
    }
}

/// Reads `values` back from among other bytes, and refuses every shorter prefix of their file.
fn check_round_trip<T: Element + Debug + PartialEq>(values: &[T], form: Form, step: usize) {
    let file = file_of(values, form);
    let end = file.len() - usize::from(form == Form::Text);
    let followed = [&file[..end], b"12]"].concat();
    let mut input = trickle(&followed, step);
    assert_eq!(Reader::detect(&mut input).unwrap().read::<T>().unwrap(), values);
    assert_eq!(input.rest, b"12]");
    assert_eq!(kaldi::read_file::<T>(trickle(&file, step)).unwrap().values, values);
    for cut in 0..end {
        let error = kaldi::read_file::<T>(&file[..cut]).unwrap_err();
        assert!(error.offset() <= cut as u64, "{error}");
    }
}

macro_rules! round_trips {
    ($($name:ident: $int:ty),*) => {proptest! {$(
        #[test]
        fn $name(pairs in vec(any::<[$int; 2]>(), 0..8), step in 1..9_usize) {
            for form in [Form::Text, Form::Binary] {
                check_round_trip(&pairs, form, step);
                check_round_trip(pairs.as_flattened(), form, step);
                check_round_trip(&[<$int>::MIN, <$int>::MAX], form, step);
            }
        }
    )*}};
}

round_trips!(
    round_trip_i8: i8, round_trip_i16: i16, round_trip_i32: i32, round_trip_i64: i64,
    round_trip_u8: u8, round_trip_u16: u16, round_trip_u32: u32, round_trip_u64: u64
);

proptest! {
    #![proptest_config(ProptestConfig::with_cases(4096))]

    #[test]
    fn arbitrary_bytes_take_little_memory(
        start in select(vec![&b""[..], b"[", b"\0B", b"\0B\x01", b"\0B\x04", b"\0B\x08"]),
        rest in vec(prop_oneof![any::<u8>(), select(&b"\0\0\x01\x04[]019 \n,-"[..])], 0..48),
    ) {
        let bytes = [start, &rest].concat();
        LARGEST_ALLOCATION.set(0);
        let errors = [
            kaldi::read_file::<u8>(bytes.as_slice()).err(),
            kaldi::read_file::<i32>(bytes.as_slice()).err(),
            kaldi::read_file::<[i64; 2]>(bytes.as_slice()).err(),
        ];
        prop_assert!(LARGEST_ALLOCATION.get() <= 16 << 10);
        prop_assert!(errors.iter().flatten().all(|error| error.offset() <= bytes.len() as u64));
    }

    #[test]
    fn an_entry_without_its_key_is_never_misread(
        values in vec(any::<i32>(), 1..20),
        after in vec(any::<u8>(), 0..20),
    ) {
        let mut bytes = b"\0B".to_vec();
        for value in [values.len() as i32].iter().chain(&values) {
            bytes.push(4);
            bytes.extend(value.to_le_bytes());
        }
        bytes.extend(after);
        prop_assert!(refusal::<i32>(&bytes).contains("archive"));
    }
}
