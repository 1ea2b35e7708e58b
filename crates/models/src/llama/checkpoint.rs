//! Moves tensors from safetensors files to a device, in pieces that many threads read at once.

use std::any::TypeId;
use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

use anabranch::{OwnedView, OwnedViewMut, Pod, Stream, ViewMut, bf16, f16};
use rayon::prelude::*;
use safetensors::Dtype;
use safetensors::tensor::Metadata;

use super::settings::Settings;
use super::{LlamaError, LlamaFloat, Result};

const SINGLE: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";
/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;
/// The elements that a thread reads into pinned memory. It reads the next piece while this one uploads.
const PIECE: usize = 1 << 20;
/// Each view starts at a multiple of so many elements, which aligns it as an array of its own would be.
const ALIGNMENT: usize = 128;

/// The tensors of a model that have not been taken yet.
pub(super) struct Checkpoint<T> {
    /// The one file, or the index of the shards.
    path: PathBuf,
    stream: Stream,
    left: Mutex<Left<T>>,
}

struct Left<T> {
    tensors: BTreeMap<String, Tensor>,
    /// The memory for them. One huge array is much quicker to allocate than many small ones.
    room: OwnedViewMut<T>,
}

struct Tensor {
    path: PathBuf,
    start: u64,
    /// `F32`, `F16` or `BF16`, once the checkpoint is open.
    dtype: Dtype,
    shape: Vec<usize>,
}

impl<T: LlamaFloat> Checkpoint<T> {
    pub fn open(stream: &Stream, folder: &Path) -> Result<Self> {
        let (single, index) = (folder.join(SINGLE), folder.join(INDEX));
        let (path, files) = match (single.exists(), index.exists()) {
            (true, _) => (single, BTreeSet::from([SINGLE.to_owned()])),
            (_, true) => (index.clone(), shards(index)?),
            _ => {
                let reason = format!("there is no {SINGLE} or {INDEX}; no other format is read");
                return Err(LlamaError::file(folder, reason));
            }
        };
        let mut tensors = BTreeMap::new();
        for path in files.iter().map(|name| folder.join(name)) {
            let (data, header) = header(&path).map_err(|error| LlamaError::file(&path, error))?;
            for (name, info) in header.tensors() {
                let (start, shape) = (data + info.data_offsets.0 as u64, info.shape.clone());
                let tensor = Tensor { path: path.clone(), start, dtype: info.dtype, shape };
                if let Some(other) = tensors.insert(name.clone(), tensor) {
                    let reason = format!("tensor `{name}` is also in {}", other.path.display());
                    return Err(LlamaError::file(&path, reason));
                }
            }
        }
        // Older files store these, though they follow from the settings.
        tensors.retain(|name, _| !name.ends_with(".rotary_emb.inv_freq"));
        let is_float = |dtype| matches!(dtype, Dtype::F32 | Dtype::F16 | Dtype::BF16);
        if let Some((name, other)) = tensors.iter().find(|(_, tensor)| !is_float(tensor.dtype)) {
            let reason =
                format!("tensor `{name}` is {}, but must be F32, F16 or BF16", other.dtype);
            return Err(LlamaError::file(&other.path, reason));
        }
        let len = tensors.values().map(|tensor| tensor.len().next_multiple_of(ALIGNMENT)).sum();
        let room = stream.alloc(len)?.named("weights").into();
        Ok(Self { path, stream: stream.clone(), left: Mutex::new(Left { tensors, room }) })
    }

    fn left(&self) -> MutexGuard<'_, Left<T>> {
        self.left.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn has(&self, name: &str) -> bool {
        self.left().tensors.contains_key(name)
    }

    /// Uploads tensors, given by name and shape, one after another into one view.
    pub fn take(&self, parts: &[(&str, &[usize])]) -> Result<OwnedView<T>> {
        let tensors = parts.iter().map(|(name, shape)| self.remove(name, shape));
        let tensors = tensors.collect::<Result<Vec<_>>>()?;
        let (stream, len) = (&self.stream, tensors.iter().map(Tensor::len).sum::<usize>());
        let mut whole =
            self.left().room.split_to(len.next_multiple_of(ALIGNMENT))?.split_to(len)?;
        let mut rest = whole.view_mut();
        for tensor in &tensors {
            let part;
            (part, rest) = rest.split_at(tensor.len())?;
            match tensor.dtype {
                Dtype::F32 => tensor.upload(stream, part, |value: f32| T::narrow(value))?,
                Dtype::F16 => tensor.upload(stream, part, |value| T::narrow(f16::to_f32(value)))?,
                _ => tensor.upload(stream, part, |value: bf16| T::from_bf16(value))?,
            }
        }
        Ok(whole.into())
    }

    fn remove(&self, name: &str, shape: &[usize]) -> Result<Tensor> {
        let Some(tensor) = self.left().tensors.remove(name) else {
            return Err(LlamaError::file(&self.path, format!("tensor `{name}` is missing")));
        };
        if tensor.shape != shape {
            let found = &tensor.shape;
            let reason = format!("tensor `{name}` is {found:?}, but config.json implies {shape:?}");
            return Err(LlamaError::file(&tensor.path, reason));
        }
        Ok(tensor)
    }

    /// Fails if a tensor is left, since the network that was saved then differs from ours.
    pub fn finish(self) -> Result<()> {
        let Some((name, tensor)) = self.left().tensors.pop_first() else { return Ok(()) };
        let reason = format!("tensor `{name}` is no part of the model that config.json describes");
        Err(LlamaError::file(&tensor.path, reason))
    }
}

impl Tensor {
    fn len(&self) -> usize {
        self.shape.iter().product()
    }

    fn upload<S: Pod, T: LlamaFloat>(
        &self,
        stream: &Stream,
        mut to: ViewMut<T>,
        convert: impl Fn(S) -> T + Sync,
    ) -> Result<()> {
        let mut pieces = Vec::new();
        while !to.is_empty() {
            let len = PIECE.min(to.len());
            let piece;
            (piece, to) = to.split_at(len)?;
            pieces.push(piece);
        }
        pieces.into_par_iter().enumerate().try_for_each(|(index, mut piece)| {
            let (start, mut staged) =
                (index * PIECE * size_of::<S>(), stream.device().pinned(piece.len())?);
            if TypeId::of::<S>() == TypeId::of::<T>() {
                self.read(start, &mut staged.write()?)?;
            } else {
                let mut stored = vec![S::zeroed(); piece.len()];
                self.read(start, &mut stored)?;
                staged.write()?.iter_mut().zip(stored).for_each(|(to, value)| *to = convert(value));
            }
            Ok(stream.copy(&staged, &mut piece)?)
        })
    }

    /// Reads from `offset` bytes into the tensor.
    fn read<S: Pod>(&self, offset: usize, to: &mut [S]) -> Result<()> {
        let read = File::open(&self.path).and_then(|mut file| {
            file.seek(SeekFrom::Start(self.start + offset as u64))?;
            file.read_exact(bytemuck::cast_slice_mut(to))
        });
        read.map_err(|error| LlamaError::file(&self.path, error))
    }
}

/// The files that an index names.
fn shards(index: PathBuf) -> Result<BTreeSet<String>> {
    let map = Settings::read(index)?.section("weight_map")?;
    let shard = |(tensor, file): (&String, &serde_json::Value)| {
        let name = file.as_str().filter(|&name| Path::new(name).file_name() == Some(name.as_ref()));
        name.map(str::to_owned).ok_or_else(|| map.refuse(tensor, "a file in the same folder"))
    };
    map.fields.iter().map(shard).collect()
}

/// Where a file's data starts, and what it holds.
fn header(path: &Path) -> io::Result<(u64, Metadata)> {
    let mut file = File::open(path)?;
    let size = file.metadata()?.len();
    let mut length = [0; 8];
    file.read_exact(&mut length).map_err(|_| io::Error::other("not a safetensors file"))?;
    if &length == b"version " {
        return Err(io::Error::other("it is a Git LFS pointer; `git lfs pull` fetches the file"));
    }
    let length = u64::from_le_bytes(length);
    if length > MAX_HEADER_BYTES {
        return Err(io::Error::other("not a safetensors file"));
    }
    let header: Metadata = serde_json::from_reader(io::BufReader::new(file.take(length)))
        .map_err(|error| io::Error::other(format!("the header is damaged: {error}")))?;
    let expected = (8 + length).saturating_add(header.data_len() as u64);
    if size != expected {
        let reason = format!("the file has {size} bytes, but its header describes {expected}");
        return Err(io::Error::other(reason));
    }
    Ok((8 + length, header))
}
