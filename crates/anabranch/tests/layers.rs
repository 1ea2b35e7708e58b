//! The folders of `src` are layers, and each uses only those below it. These tests read the source.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

/// From the bottom up.
const LAYERS: [&str; 7] = ["base", "order", "trace", "backend", "runtime", "transfer", "api"];

/// A source file that is not a test, with its comments removed.
struct Source {
    /// Relative to `src`.
    path: PathBuf,
    code: String,
}

impl Source {
    fn new(path: impl Into<PathBuf>, text: &str) -> Self {
        let lines = text.lines().take_while(|line| *line != "mod tests {");
        let code = lines.map(|line| line.split("//").next().unwrap()).collect::<Vec<_>>();
        Self { path: path.into(), code: code.join("\n") }
    }

    fn layer(&self) -> usize {
        let layer = LAYERS.iter().position(|layer| self.path.starts_with(layer));
        layer.unwrap_or_else(|| panic!("{} is in no layer", self.path.display()))
    }

    /// The names that the file takes from the crate's root, but may not. What the root itself
    /// exports counts as a part of the top layer.
    fn upward_imports(&self) -> Vec<String> {
        let depth = self.path.iter().count() - usize::from(self.path.ends_with("mod.rs"));
        let roots = ["crate::".to_owned(), "super::".repeat(depth)];
        let paths = roots.iter().flat_map(|root| self.code.split(root.as_str()).skip(1));
        let names = paths.map(|path| path.split([':', ';', ',', ' ', ')']).next().unwrap());
        let layer_of = |name: &str| LAYERS.iter().position(|layer| *layer == name);
        let is_above = |name: &str| layer_of(name).unwrap_or(LAYERS.len() - 1) > self.layer();
        names.filter(|name| is_above(name)).map(String::from).collect()
    }
}

fn sources() -> Vec<Source> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let (mut folders, mut sources) = (vec![root.clone()], Vec::new());
    while let Some(folder) = folders.pop() {
        for path in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
            let name = path.file_name().unwrap().to_str().unwrap();
            if ["lib.rs", "tests", "tests.rs", "interleavings.rs"].contains(&name) {
                continue;
            }
            if path.is_dir() {
                folders.push(path);
            } else if name.ends_with(".rs") {
                let text = fs::read_to_string(&path).unwrap();
                sources.push(Source::new(path.strip_prefix(&root).unwrap(), &text));
            }
        }
    }
    assert!(sources.len() > 100);
    sources
}

#[test]
fn no_layer_imports_from_one_above_it() {
    for source in sources() {
        let upward = source.upward_imports();
        assert!(upward.is_empty(), "{} imports {upward:?}", source.path.display());
    }
}

#[test]
fn every_form_of_upward_import_is_noticed() {
    let upward = |path, text| Source::new(path, text).upward_imports();
    assert_eq!(upward("order/clock.rs", "use crate::runtime::Timeline;"), ["runtime"]);
    assert_eq!(upward("runtime/mod.rs", "fn f(_: crate::Device, _: u8) {}"), ["Device"]);
    assert_eq!(upward("base/mod.rs", "use super::api::Stream;"), ["api"]);
    assert_eq!(upward("base/sync/rank.rs", "use super::super::super::trace;"), ["trace"]);
    assert_eq!(upward("trace/table.rs", "use crate::{base, api};"), ["{base"]);
    assert!(upward("trace/table.rs", "use crate::order::Stamp; // crate::api").is_empty());
}

/// The compiler keeps the back ends' own modules private. That leaves the public ways to tell them apart.
#[test]
fn only_the_back_end_layer_asks_which_back_end_a_device_has() {
    let mut uses = Vec::new();
    for Source { path, code } in sources() {
        if !path.starts_with("backend") {
            for name in [".is_gpu()", "DeviceSelector::Cpu", "DeviceSelector::Cuda"] {
                uses.extend(code.matches(name).map(|name| format!("{}: {name}", path.display())));
            }
        }
    }
    // This one is `Device::is_gpu` itself.
    assert_eq!(uses, ["api/device.rs: DeviceSelector::Cpu"]);
}

#[test]
fn the_files_of_the_cuda_back_end_import_each_other_in_no_circle() {
    let (all, folder) = (sources(), Path::new("backend/cuda"));
    let words = |text: &str| {
        Vec::from_iter(text.split(|c: char| !c.is_alphanumeric() && c != '_').map(String::from))
    };
    // The file that each name stands for: its own, or the one from which `mod.rs` exports it.
    let (mut homes, mut imports) = (BTreeMap::new(), BTreeMap::<String, Vec<String>>::new());
    for source in &all {
        let Ok(path) = source.path.strip_prefix(folder) else { continue };
        let file = path.iter().next().unwrap().to_str().unwrap().trim_end_matches(".rs");
        if file == "mod" {
            for export in source.code.split("pub(crate) use ").skip(1) {
                let names = words(export.split(';').next().unwrap());
                homes.extend(names.iter().map(|name| (name.clone(), names[0].clone())));
            }
            continue;
        }
        homes.insert(file.to_owned(), file.to_owned());
        let depth = path.iter().count() - usize::from(path.ends_with("mod.rs"));
        for root in ["crate::backend::cuda::".to_owned(), format!(" {}", "super::".repeat(depth))] {
            for rest in source.code.split(&root).skip(1) {
                let end = rest.find(if rest.starts_with('{') { '}' } else { ':' });
                let end = end.unwrap_or(rest.len()).min(rest.find(';').unwrap_or(rest.len()));
                imports.entry(file.into()).or_default().extend(words(&rest[..end]));
            }
        }
    }
    homes.remove("");
    assert!(imports["queue"].contains(&"context".into()) && homes["Context"] == "context");
    // Files that import none of the others that are left are taken away, until only circles are.
    while let Some(leaf) = imports.iter().find_map(|(file, names)| {
        let mut used = names.iter().filter_map(|name| homes.get(name));
        used.all(|home| home == file || !imports.contains_key(home)).then(|| file.clone())
    }) {
        imports.remove(&leaf);
    }
    assert!(imports.is_empty(), "these are in a circle, or import one: {:?}", imports.keys());
}
