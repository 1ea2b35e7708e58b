//! Hugging Face's cache: each file lies in `blobs` under its hash, and `snapshots/COMMIT` has a
//! link to it under its name.

use std::borrow::Cow;
use std::fs::{self, File, TryLockError};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use ring::digest;

use crate::temporary;

/// What a file must hold.
pub struct Content {
    /// A mirror may not tell it.
    pub size: Option<u64>,
    /// The SHA-256 of a large file, or Git's SHA-1 of a small one. A mirror may use a plain SHA-1. If it
    /// uses anything else, only the size is checked.
    pub etag: Cow<'static, str>,
}

impl Content {
    pub fn is_at(&self, path: &Path) -> bool {
        self.check(path).is_ok()
    }

    fn check(&self, path: &Path) -> Result<()> {
        let (etag, found) = (&self.etag, fs::metadata(path)?.len());
        let size = self.size.unwrap_or(found);
        ensure!(found == size, "the file has {found} bytes, expected {size}");
        let git_header = format!("blob {size}\0");
        let (algorithm, header) = match etag.len() {
            _ if !etag.bytes().all(|digit| digit.is_ascii_hexdigit()) => return Ok(()),
            64 => (&digest::SHA256, ""),
            40 => (&digest::SHA1_FOR_LEGACY_USE_ONLY, &*git_header),
            _ => return Ok(()),
        };
        let found = hash(algorithm, header, path)?;
        let is_plain = || Ok::<_, io::Error>(hash(algorithm, "", path)?.eq_ignore_ascii_case(etag));
        ensure!(
            found.eq_ignore_ascii_case(etag) || !header.is_empty() && is_plain()?,
            "the file has the hash {found}, expected {etag}"
        );
        Ok(())
    }
}

/// The digest of `header` and then a file, in hexadecimal.
fn hash(algorithm: &'static digest::Algorithm, header: &str, path: &Path) -> io::Result<String> {
    let mut hasher = digest::Context::new(algorithm);
    hasher.update(header.as_bytes());
    let (mut file, mut buffer) = (File::open(path)?, vec![0; 1 << 18]);
    while let count @ 1.. = file.read(&mut buffer)? {
        hasher.update(&buffer[..count]);
    }
    Ok(hasher.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect())
}

/// Whether a snapshot's file exists and, if it links to a blob, still has that blob's hash.
pub fn is_sound(path: &Path) -> bool {
    let Ok(file) = fs::metadata(path) else { return false };
    let blob = fs::read_link(path).unwrap_or_default();
    let etag = blob.file_name().unwrap_or_default().to_string_lossy().into_owned();
    Content { size: Some(file.len()), etag: etag.into() }.is_at(path)
}

/// Whether a name from a server or a user is safe in a path and in a URL.
pub fn is_plain_name(name: &str) -> bool {
    name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
        && name.bytes().any(|byte| byte != b'.')
}

/// One model's part of a cache.
pub struct Repository {
    folder: PathBuf,
    locks: PathBuf,
}

impl Repository {
    pub fn new(cache: &Path, name: &str) -> Self {
        let name = format!("models--{}", name.replace('/', "--"));
        Self { folder: cache.join(&name), locks: cache.join(".locks").join(name) }
    }

    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit)
    }

    pub fn commits(&self) -> impl Iterator<Item = String> + use<> {
        let folders = entries(&self.folder.join("snapshots"));
        folders.filter_map(|folder| Some(folder.file_name()?.to_str()?.to_owned()))
    }

    pub fn has_weights(&self, commit: &str) -> bool {
        entries(&self.snapshot(commit)).any(|it| it.extension() == Some("safetensors".as_ref()))
    }

    /// The commit that a reference, such as `main`, stood for when it was last fetched.
    pub fn reference(&self, name: &str) -> Option<String> {
        let commit =
            fs::read_to_string(self.folder.join("refs").join(name)).ok()?.trim().to_owned();
        is_plain_name(&commit).then_some(commit)
    }

    /// Does nothing in a cache that is read-only.
    pub fn set_reference(&self, name: &str, commit: &str) {
        let refs = self.folder.join("refs");
        let write = || {
            fs::create_dir_all(&refs)?;
            let file = temporary::create(&refs, &format!("{name}."))?;
            fs::write(&file, commit)?;
            io::Result::Ok(file.persist(refs.join(name))?)
        };
        if self.reference(name).as_deref() != Some(commit) {
            let _ = write();
        }
    }

    /// Gives a commit a reference, since Hugging Face's client finds no other offline, and prunes the others. A
    /// `main` that is another commit stays.
    pub fn keep(&self, commit: &str) {
        let is_taken = self.reference("main").is_some_and(|main| main != commit);
        self.set_reference(if is_taken { "anabranch" } else { "main" }, commit);
    }

    pub fn is_known_absent(&self, commit: &str, file: &str) -> bool {
        self.folder.join(".no_exist").join(commit).join(file).exists()
    }

    /// Saves a request next time, if the cache can be written.
    pub fn mark_absent(&self, commit: &str, file: &str) {
        let folder = self.folder.join(".no_exist").join(commit);
        let _ = fs::create_dir_all(&folder).and_then(|()| File::create(folder.join(file)));
    }

    /// Puts a file in a snapshot, and calls `download` unless the cache has its content.
    ///
    /// Only a whole, verified file ever gets its name, however many processes fetch it at once and
    /// wherever they are killed.
    pub fn install(
        &self,
        commit: &str,
        name: &str,
        content: &Content,
        download: impl FnOnce(&mut File) -> Result<()>,
    ) -> Result<()> {
        let (blobs, snapshot) = (self.folder.join("blobs"), self.snapshot(commit));
        let (blob, path) = (blobs.join(&*content.etag), snapshot.join(name));
        for folder in [&blobs, &snapshot] {
            fs::create_dir_all(folder).with_context(|| cannot_write(folder))?;
        }
        // The lock only saves a second download, so a file system that has no locks does without.
        let lock = self.lock(&content.etag, name);
        if content.is_at(&path) {
            return Ok(());
        }
        let is_new = !content.is_at(&blob);
        if is_new {
            if path.exists() {
                note!("{} is damaged, and is fetched again", path.display());
            }
            let prefix = format!("{}.", content.etag);
            if lock.is_ok() {
                remove_leftovers(&blobs, &prefix);
            }
            let mut file =
                temporary::create(&blobs, &prefix).with_context(|| cannot_write(&blobs))?;
            download(file.as_file_mut())?;
            content.check(file.path()).with_context(|| format!("the server's {name} is wrong"))?;
            // Otherwise a power cut could keep the rename and lose the contents.
            file.as_file().sync_all().with_context(|| cannot_write(&blob))?;
            file.persist(&blob).map_err(io::Error::from).with_context(|| cannot_write(&blob))?;
        }
        match link(&blob, &path) {
            true => Ok(()),
            false => place(&blob, &path, is_new).with_context(|| cannot_write(&path)),
        }
    }

    /// The lock dies with its process. Its file stays: deleting it would let two processes lock
    /// different files of the same name.
    fn lock(&self, etag: &str, name: &str) -> Result<File> {
        fs::create_dir_all(&self.locks)?;
        let file = File::create(self.locks.join(format!("{etag}.lock")))?;
        match file.try_lock() {
            Ok(()) => {}
            Err(TryLockError::WouldBlock) => {
                note!("Waiting for another download of {name}");
                file.lock()?;
            }
            Err(TryLockError::Error(error)) => bail!(error),
        }
        Ok(file)
    }
}

/// Makes `path` a link to `blob`, and says whether that could be done.
fn link(blob: &Path, path: &Path) -> bool {
    let target = Path::new("../../blobs").join(blob.file_name().unwrap_or_default());
    let is_linked = || fs::read_link(path).is_ok_and(|found| found == target);
    #[cfg(unix)]
    if !is_linked() {
        let _ = fs::remove_file(path);
        let _ = std::os::unix::fs::symlink(&target, path);
    }
    is_linked()
}

/// Puts a blob at `path` without a link. Other snapshots may link to one that is not new, so that is copied.
pub(super) fn place(blob: &Path, path: &Path, is_new: bool) -> io::Result<()> {
    if is_new {
        return fs::rename(blob, path);
    }
    let mut copy = temporary::create(path.parent().unwrap_or(path), "copy.")?;
    io::copy(&mut File::open(blob)?, &mut copy)?;
    copy.as_file().sync_all()?;
    copy.persist(path)?;
    Ok(())
}

/// Deletes what killed downloads of a blob have left.
fn remove_leftovers(blobs: &Path, prefix: &str) {
    for path in entries(blobs) {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        if name.starts_with(prefix) && name.ends_with(temporary::SUFFIX) {
            let _ = fs::remove_file(&path);
        }
    }
}

fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}

fn cannot_write(path: &Path) -> String {
    format!("cannot write {}", path.display())
}
