//! Loads a data set laid out like MNIST: four IDX files in one directory.

mod idx;

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use anabranch_models::Example;
use anyhow::{Context, Result, bail, ensure};

/// The width and height of an image.
pub const SIDE: usize = 28;
/// The number of classes.
pub const CLASSES: usize = 10;

/// Where Debian's `dataset-fashion-mnist` package puts its files.
const DEFAULT_DIR: &str = "/usr/share/datasets/fashion-mnist";
const HOW_TO_GET: &str = "install Fashion-MNIST with `sudo apt install dataset-fashion-mnist`, or \
    download its four files from https://github.com/zalandoresearch/fashion-mnist and pass their \
    directory as `--data DIR`";

/// One or more labelled images.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Split {
    /// [`SIDE`]×[`SIDE`] grey pixels for each example, row by row.
    pub images: Vec<u8>,
    /// Each example's class, below [`CLASSES`].
    pub labels: Vec<u8>,
}

impl Split {
    /// Each image with its label.
    pub fn examples(&self) -> Vec<Example<'_>> {
        self.images.as_chunks().0.iter().zip(self.labels.iter().copied()).collect()
    }
}

/// The examples to learn from, and those to measure accuracy on.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Dataset {
    /// The examples in the `train-*` files.
    pub train: Split,
    /// The examples in the `t10k-*` files.
    pub test: Split,
}

/// Loads the data set in `dir`, or else Debian's copy of Fashion-MNIST.
///
/// The files are `train-images-idx3-ubyte`, `train-labels-idx1-ubyte` and their `t10k-` twins, in
/// any letter case, with a dash or a dot before `idx`, and with or without `.gz`. Their contents
/// decide whether they are decompressed.
pub fn load(dir: Option<&Path>) -> Result<Dataset> {
    let dir = dir.unwrap_or(Path::new(DEFAULT_DIR));
    let files =
        list(dir).with_context(|| format!("cannot read {} ({HOW_TO_GET})", dir.display()))?;
    let find = |name: &str| {
        let found = files.iter().find(|path| is_spelling_of(path, name));
        found.with_context(|| format!("{} has no {name}[.gz] ({HOW_TO_GET})", dir.display()))
    };
    let train = (find("train-images-idx3-ubyte")?, find("train-labels-idx1-ubyte")?);
    let test = (find("t10k-images-idx3-ubyte")?, find("t10k-labels-idx1-ubyte")?);
    Ok(Dataset { train: read_split(train.0, train.1)?, test: read_split(test.0, test.1)? })
}

/// The files in `dir`, sorted so that the choice between two spellings is always the same.
fn list(dir: &Path) -> io::Result<Vec<PathBuf>> {
    let mut paths: Vec<_> =
        fs::read_dir(dir)?.map(|entry| Ok(entry?.path())).collect::<io::Result<_>>()?;
    // Some archives unpack to directories that are named like the files.
    paths.retain(|path| !path.is_dir());
    paths.sort();
    Ok(paths)
}

fn is_spelling_of(path: &Path, name: &str) -> bool {
    let found = path.file_name().unwrap_or_default().to_string_lossy().to_ascii_lowercase();
    found.strip_suffix(".gz").unwrap_or(&found).replace(".idx", "-idx") == name
}

fn read_split(images_path: &Path, labels_path: &Path) -> Result<Split> {
    let read = |path: &Path, item_shape: &[usize]| {
        idx::read(path, item_shape).with_context(|| format!("cannot read {}", path.display()))
    };
    let images = read(images_path, &[SIDE, SIDE])?;
    let labels = read(labels_path, &[])?;

    let (images_path, labels_path) = (images_path.display(), labels_path.display());
    let count = images.len() / (SIDE * SIDE);
    ensure!(
        count == labels.len(),
        "{images_path} has {count} images, but {labels_path} has {} labels",
        labels.len()
    );
    ensure!(count > 0, "{images_path} has no examples");
    if let Some(index) = labels.iter().position(|&label| usize::from(label) >= CLASSES) {
        let (label, last) = (labels[index], CLASSES - 1);
        bail!("{labels_path} has label {label} at index {index}, expected 0 to {last}");
    }
    Ok(Split { images, labels })
}

#[cfg(test)]
mod tests;
