use std::path::{Path, PathBuf};
use std::process::Command;

use anabranch::f16;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{Run, anabranch, assert_mentions};

const PHOTOS: [(&str, &[u8]); 3] = [
    ("cat.png", include_bytes!("../../assets/cat.png")),
    ("coffee.png", include_bytes!("../../assets/coffee.png")),
    ("rocket.png", include_bytes!("../../assets/rocket.png")),
];

/// A folder with the photos, in which the command runs.
pub struct Album(TempDir);

impl Album {
    fn new() -> Self {
        let folder = TempDir::new().unwrap();
        for (name, bytes) in PHOTOS {
            std::fs::write(folder.path().join(name), bytes).unwrap();
        }
        Self(folder)
    }

    /// Also holds `untrained.safetensors`.
    pub fn with_weights() -> Self {
        let album = Self::new();
        std::fs::write(album.path("untrained.safetensors"), untrained_resnet18()).unwrap();
        album
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn classify(&self, args: &[&str]) -> Command {
        let mut command = anabranch(["classify"]);
        command.args(args).current_dir(self.0.path());
        command
    }

    pub fn untrained(&self, args: &[&str]) -> Command {
        let mut command = self.classify(args);
        command.args(["--weights", "untrained.safetensors"]).env("ANABRANCH_TUNING", "off");
        command
    }
}

/// A safetensors file in f16, with noise for weights.
fn untrained_resnet18() -> Vec<u8> {
    let mut tensors = vec![("fc.weight".into(), vec![1000, 512]), ("fc.bias".into(), vec![1000])];
    let mut layer = |conv: &str, norm: &str, shape: [usize; 4]| {
        tensors.push((format!("{conv}.weight"), shape.to_vec()));
        for field in ["weight", "bias", "running_mean", "running_var"] {
            tensors.push((format!("{norm}.{field}"), vec![shape[0]]));
        }
    };
    layer("conv1", "bn1", [64, 3, 7, 7]);
    for (stage, block) in (1..=4).flat_map(|stage| [(stage, 0), (stage, 1)]) {
        let (width, at) = (32 << stage, |part| format!("layer{stage}.{block}.{part}"));
        let input = if stage > 1 && block == 0 { width / 2 } else { width };
        layer(&at("conv1"), &at("bn1"), [width, input, 3, 3]);
        layer(&at("conv2"), &at("bn2"), [width, width, 3, 3]);
        if input != width {
            layer(&at("downsample.0"), &at("downsample.1"), [width, input, 1, 1]);
        }
    }
    let (mut header, mut data, mut state) = (json!({}), Vec::new(), 1_u32);
    for (name, shape) in tensors {
        let (start, len) = (data.len(), shape.iter().product::<usize>());
        let scale = (3.0 * shape[0] as f32 / len as f32).sqrt();
        let is_factor = shape.len() == 1 && (name.ends_with("weight") || name.ends_with("var"));
        for _ in 0..len {
            state = state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
            let noise = state as i32 as f32 / i32::MAX as f32;
            let value = if is_factor { 1.0 } else { noise * scale.min(0.1) };
            data.extend(f16::from_f32(value).to_le_bytes());
        }
        header[name] = json!({"dtype": "F16", "shape": shape, "data_offsets": [start, data.len()]});
    }
    let header = header.to_string().into_bytes();
    [&(header.len() as u64).to_le_bytes()[..], &header, &data].concat()
}

fn relative_error(found: &Value, expected: &Value) -> f64 {
    let [found, expected] =
        [found, expected].map(|list| serde_json::from_value::<Vec<f64>>(list.clone()).unwrap());
    assert_eq!((found.len(), expected.len()), (1000, 1000));
    let off: f64 = found.iter().zip(&expected).map(|(a, b)| (a - b).powi(2)).sum();
    (off / expected.iter().map(|x| x * x).sum::<f64>()).sqrt()
}

#[test]
fn with_no_image_the_bundled_photo_gets_five_labels() {
    let (text, _) = Album::with_weights().untrained(&[]).succeeds();
    let lines: Vec<_> = text.lines().collect();
    assert_eq!((lines.len(), lines[0]), (6, "cat.png (bundled)"));
    assert!(lines[1..].iter().all(|line| line.contains("%  ")), "{text}");
}

#[test]
fn unreadable_images_are_named_and_the_rest_keep_their_own_results() {
    let album = Album::with_weights();
    let odd = "a \"quoted\"\nname.png";
    std::fs::rename(album.path("coffee.png"), album.path(odd)).unwrap();
    std::fs::write(album.path("notes.txt"), "not a photo").unwrap();
    let images = ["cat.png", "absent.png", odd, "rocket.png", "notes.txt", odd, "cat.png"];
    let (printed, errors) = album.untrained(&images).args(["--batch", "2", "--json"]).fails();
    assert_mentions(&errors, &["absent.png: No such file", "notes.txt: not a PNG", "2 of 7"]);

    let results: Vec<Value> = serde_json::from_str(&printed).unwrap();
    let names: Vec<_> = results.iter().map(|result| result["image"].as_str().unwrap()).collect();
    assert_eq!(names, ["cat.png", odd, "rocket.png", odd, "cat.png"]);
    for (a, b) in (0..5).flat_map(|a| (0..a).map(move |b| (a, b))) {
        let error = relative_error(&results[a]["logits"], &results[b]["logits"]);
        assert_eq!(error < 1e-4, names[a] == names[b], "{a} and {b} differ by {error}");
    }
    let (top, logits) = (results[0]["top"].as_array().unwrap(), &results[0]["logits"]);
    let best = logits[top[0]["index"].as_u64().unwrap() as usize].as_f64();
    assert!(logits.as_array().unwrap().iter().all(|logit| logit.as_f64() <= best));
    assert!(top.len() == 5 && top[4]["label"].is_string() && top[4]["probability"].is_f64());
}

#[test]
fn json_is_a_list_even_if_nothing_is_readable() {
    assert_eq!(Album::with_weights().untrained(&["absent.png", "--json"]).fails().0, "[]\n");
}

#[test]
fn unsuitable_weights_and_options_are_refused_by_name() {
    let album = Album::with_weights();
    let (_, error) = album.untrained(&["--model", "resnet50"]).fails();
    assert_mentions(&error, &["untrained.safetensors holds resnet18", "resnet50"]);
    let (_, error) = album.classify(&["--weights", "cat.png"]).fails();
    assert_mentions(&error, &["cat.png", "not a safetensors file"]);
    assert_mentions(&album.untrained(&["--batch", "0"]).fails().1, &["--batch", "1..=1024"]);
    assert_mentions(&album.untrained(&["--device", "cuda:99"]).fails().1, &["cuda:99"]);
}

/// Compares with PyTorch's logits in float64.
fn check_real_weights(model: &str, precision: &str, tolerance: f64) {
    let reference: Value = serde_json::from_slice(include_bytes!("../data/logits.json")).unwrap();
    let album = Album::new();
    let mut command = album.classify(&["--json", "--model", model, "--precision", precision]);
    if let Some(folder) = std::env::var_os("ANABRANCH_TEST_WEIGHTS") {
        let file = Path::new(&folder).join(format!("{model}.safetensors"));
        command.arg("--weights").arg(std::path::absolute(file).unwrap());
    }
    let results = command.args(PHOTOS.map(|(name, _)| name)).json();
    for (index, (name, _)) in PHOTOS.into_iter().enumerate() {
        let (result, expected) = (&results[index], &reference[model][name]);
        let (error, top) = (relative_error(&result["logits"], expected), &result["top"][0]);
        println!("{model} {precision} {name}: {}, relative error {error:.2e}", top["label"]);
        assert!(error <= tolerance);
        let best = expected[top["index"].as_u64().unwrap() as usize].as_f64();
        assert!(expected.as_array().unwrap().iter().all(|logit| logit.as_f64() <= best));
    }
}

#[test]
#[ignore = "needs pretrained weights"]
fn real_weights_resnet18_f32() {
    check_real_weights("resnet18", "f32", 1e-4);
}

#[test]
#[ignore = "needs pretrained weights"]
fn real_weights_resnet18_f16() {
    check_real_weights("resnet18", "f16", 2e-2);
}

#[test]
#[ignore = "needs pretrained weights"]
fn real_weights_resnet50_f32() {
    check_real_weights("resnet50", "f32", 1e-4);
}

#[test]
#[ignore = "needs pretrained weights"]
fn real_weights_resnet50_f16() {
    check_real_weights("resnet50", "f16", 2e-2);
}
