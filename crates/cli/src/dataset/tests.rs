use std::io::Write;

use flate2::Compression;
use flate2::write::GzEncoder;
use tempfile::{TempDir, tempdir};

use super::*;

const IMAGES: &str = "train-images-idx3-ubyte";
const LABELS: &str = "train-labels-idx1-ubyte";

fn idx(header: &[u32], values: &[u8]) -> Vec<u8> {
    header.iter().flat_map(|word| word.to_be_bytes()).chain(values.iter().copied()).collect()
}

fn pixels(count: usize) -> Vec<u8> {
    (0..count * 784).map(|n| (n % 251) as u8).collect()
}

fn images(count: u32) -> Vec<u8> {
    idx(&[0x803, count, 28, 28], &pixels(count as usize))
}

fn labels(values: &[u8]) -> Vec<u8> {
    idx(&[0x801, values.len() as u32], values)
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

fn directory(files: &[(&str, Vec<u8>)]) -> TempDir {
    let dir = tempdir().unwrap();
    for (name, bytes) in files {
        fs::write(dir.path().join(name), bytes).unwrap();
    }
    dir
}

/// The error for a sound data set in which `changes` replace some files.
fn error(changes: &[(&str, Vec<u8>)]) -> String {
    let sound = [
        (IMAGES, images(2)),
        (LABELS, labels(&[0, 9])),
        ("t10k-images-idx3-ubyte", images(1)),
        ("t10k-labels-idx1-ubyte", labels(&[4])),
    ];
    format!("{:#}", load(Some(directory(&[&sound, changes].concat()).path())).unwrap_err())
}

#[test]
fn reads_every_spelling_and_compression() {
    let train = images(2);
    let dir = directory(&[
        ("train-images.idx3-ubyte.gz", [gzip(&train[..10]), gzip(&train[10..])].concat()),
        ("Train-Labels-IDX1-ubyte.GZ", labels(&[0, 9])),
        ("t10k-images-idx3-ubyte", gzip(&images(1))),
        ("t10k-labels.idx1-ubyte", labels(&[4])),
    ]);
    fs::create_dir(dir.path().join(IMAGES)).unwrap();
    let dataset = load(Some(dir.path())).unwrap();
    assert_eq!(dataset.train, Split { images: pixels(2), labels: vec![0, 9] });
    assert_eq!(dataset.test, Split { images: pixels(1), labels: vec![4] });
}

#[test]
fn names_the_faulty_file_and_values() {
    let zipped = gzip(&images(2));
    let mut bad_checksum = zipped.clone();
    bad_checksum[zipped.len() - 8] ^= 1;
    for (name, bytes, cause) in [
        (IMAGES, vec![], "header is truncated"),
        (IMAGES, images(2)[..1000].to_vec(), "truncated: it has 984 of the 1568 bytes"),
        (IMAGES, idx(&[0x803, u32::MAX, 28, 28], &[0]), "has 1 of the 3367254359280 bytes"),
        (IMAGES, zipped[..zipped.len() - 20].to_vec(), "truncated or damaged"),
        (IMAGES, bad_checksum, "damaged after 1568 of"),
        (IMAGES, [images(2), vec![0]].concat(), "trailing bytes after the 1568 bytes"),
        (IMAGES, labels(&[0, 9]), "magic number is 0x00000801, expected 0x00000803"),
        (IMAGES, idx(&[0x803, 2, 14, 56], &pixels(2)), "items are 14×56, expected 28×28"),
        (IMAGES, images(3), "has 3 images, but"),
        (LABELS, labels(&[1]), "has 1 labels"),
        (LABELS, labels(&[9, 10]), "label 10 at index 1, expected 0 to 9"),
    ] {
        let message = error(&[(name, bytes)]);
        assert!(message.contains(name) && message.contains(cause), "no {cause:?} in {message:?}");
    }
    let message = error(&[(IMAGES, images(0)), (LABELS, labels(&[]))]);
    assert!(message.ends_with("train-images-idx3-ubyte has no examples"), "{message}");
}

#[test]
fn says_how_to_get_absent_data() {
    let dir = directory(&[(IMAGES, images(1))]);
    for (path, missing) in [(dir.path(), LABELS), (&dir.path().join("nowhere"), "nowhere")] {
        let message = load(Some(path)).unwrap_err().to_string();
        assert!(message.contains(missing), "{message}");
        assert!(message.contains("apt install dataset-fashion-mnist"), "{message}");
    }
}
