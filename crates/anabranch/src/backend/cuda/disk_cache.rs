//! Keeps compiled kernels and tuned plans between runs.
//!
//! An entry is a file named by the SHA-256 of its key. It holds the SHA-256 of its value, then the
//! value. Entries appear by renaming, so processes can share a folder. Any of them may be deleted.
//! Those that were used longest ago are, once there are too many of a kind.

use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use parking_lot::Mutex;
use sha2::{Digest, Sha256};

/// The most entries of one kind, and the most bytes.
const LIMITS: [u64; 2] = [16_384, 512 << 20];
/// The folder is listed only each time that this share of a limit has been written.
const SLACK: u64 = 64;

pub(super) struct DiskCache {
    folder: Option<PathBuf>,
    limits: [u64; 2],
    /// For each kind that has been pruned, the entries and bytes that have been written since.
    written: Mutex<Vec<(&'static str, [u64; 2])>>,
}

impl DiskCache {
    pub fn new(folder: Option<PathBuf>) -> Self {
        Self { folder, limits: LIMITS, written: Mutex::default() }
    }

    pub fn has_folder(&self) -> bool {
        self.folder.is_some()
    }

    /// False if nothing of this kind has been stored. That is cheaper to learn than to look for keys.
    pub fn may_have(&self, kind: &str) -> bool {
        self.folder.as_ref().is_some_and(|folder| folder.join(kind).is_dir())
    }

    fn path(&self, kind: &str, key: &str) -> Option<PathBuf> {
        Some(self.folder.as_ref()?.join(kind).join(format!("{:x}", Sha256::digest(key))))
    }

    /// The value stored for `key`, unless it is missing or damaged.
    pub fn get(&self, kind: &str, key: &str) -> Option<Vec<u8>> {
        let path = self.path(kind, key)?;
        let entry = std::fs::read(&path).ok()?;
        let _ = File::open(&path).and_then(|file| file.set_modified(SystemTime::now()));
        let (digest, value) = entry.split_at_checked(32)?;
        (Sha256::digest(value)[..] == *digest).then(|| value.to_vec())
    }

    /// Stores a value. A folder that cannot be written only costs the next run some time.
    pub fn put(&self, kind: &'static str, key: &str, value: &[u8]) {
        let Some(path) = self.path(kind, key) else { return };
        let prune = |()| match self.is_time_to_prune(kind, value.len()) {
            true => prune(path.parent().unwrap_or(&path), self.limits),
            false => Ok(()),
        };
        if let Err(error) = write(&path, value).and_then(prune) {
            log::warn!("cannot write {}: {error}", path.display());
        }
    }

    /// Counts an entry that has been written. The first of each kind finds the folder in an unknown state.
    fn is_time_to_prune(&self, kind: &'static str, bytes: usize) -> bool {
        let mut written = self.written.lock();
        let Some((_, since)) = written.iter_mut().find(|(other, _)| *other == kind) else {
            written.push((kind, [0; 2]));
            return true;
        };
        *since = [since[0] + 1, since[1] + bytes as u64];
        let is_time = since.iter().zip(self.limits).any(|(&since, limit)| since >= limit / SLACK);
        if is_time {
            *since = [0; 2];
        }
        is_time
    }
}

/// Removes the entries that were used longest ago. Files with other names are not ours, and stay.
fn prune(folder: &Path, [most_entries, most_bytes]: [u64; 2]) -> std::io::Result<()> {
    let describe = |entry: std::fs::DirEntry| {
        let (name, facts) = (entry.file_name().into_string().ok()?, entry.metadata().ok()?);
        let is_ours = name.len() == 64 && name.bytes().all(|byte| byte.is_ascii_hexdigit());
        is_ours.then_some((facts.modified().ok()?, facts.len(), entry.path()))
    };
    let mut entries: Vec<_> = std::fs::read_dir(folder)?.flatten().filter_map(describe).collect();
    entries.sort_unstable();
    let mut bytes = 0;
    for (newer, (_, len, path)) in (0..).zip(entries.iter().rev()) {
        bytes += len;
        if newer >= most_entries || bytes > most_bytes {
            // Another process may have been quicker.
            let _ = std::fs::remove_file(path);
        }
    }
    Ok(())
}

fn write(path: &Path, value: &[u8]) -> std::io::Result<()> {
    let folder = path.parent().unwrap_or(path);
    std::fs::create_dir_all(folder)?;
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(&Sha256::digest(value))?;
    file.write_all(value)?;
    file.persist(path)?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_entries_that_were_used_longest_ago_make_room() {
        for limits in [[3, u64::MAX], [u64::MAX, 3 * (32 + 5)]] {
            let folder = tempfile::tempdir().unwrap();
            let cache = DiskCache { limits, ..DiskCache::new(Some(folder.path().to_owned())) };
            let put = |key, age| {
                cache.put("plans", key, b"value");
                let file = File::open(cache.path("plans", key).unwrap()).unwrap();
                file.set_modified(SystemTime::now() - std::time::Duration::from_secs(age)).unwrap();
            };
            [("a", 30), ("b", 20), ("c", 10)].into_iter().for_each(|(key, age)| put(key, age));
            let notes = folder.path().join("plans/notes.txt");
            std::fs::write(&notes, "not an entry").unwrap();
            cache.get("plans", "a").unwrap();
            put("d", 0);
            let kept = ["a", "b", "c", "d"].map(|key| cache.get("plans", key).is_some());
            assert_eq!((kept, notes.exists()), ([true, false, true, true], true));
        }
    }

    #[test]
    fn a_damaged_entry_is_ignored_and_can_be_replaced() {
        let folder = tempfile::tempdir().unwrap();
        let cache = DiskCache::new(Some(folder.path().to_owned()));
        cache.put("kernels", "key", b"value");
        assert_eq!(cache.get("kernels", "key").unwrap(), b"value");
        assert_eq!(cache.get("kernels", "other key"), None);

        let path = cache.path("kernels", "key").unwrap();
        let whole = std::fs::read(&path).unwrap();
        for len in 0..whole.len() {
            std::fs::write(&path, &whole[..len]).unwrap();
            assert_eq!(cache.get("kernels", "key"), None);
        }
        cache.put("kernels", "key", b"new");
        assert_eq!(cache.get("kernels", "key").unwrap(), b"new");
    }
}
