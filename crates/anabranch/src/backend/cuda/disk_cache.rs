//! Keeps compiled kernels and tuned plans between runs.
//!
//! An entry is a file named by the SHA-256 of its key. It holds the SHA-256 of its value, then the
//! value. Entries appear by renaming, so processes can share a folder. Any of them may be deleted.

use std::io::Write;
use std::path::{Path, PathBuf};

use sha2::{Digest, Sha256};

pub(super) struct DiskCache(Option<PathBuf>);

impl DiskCache {
    pub fn new(folder: Option<PathBuf>) -> Self {
        Self(folder)
    }

    fn path(&self, kind: &str, key: &str) -> Option<PathBuf> {
        Some(self.0.as_ref()?.join(kind).join(format!("{:x}", Sha256::digest(key))))
    }

    /// The value stored for `key`, unless it is missing or damaged.
    pub fn get(&self, kind: &str, key: &str) -> Option<Vec<u8>> {
        let entry = std::fs::read(self.path(kind, key)?).ok()?;
        let (digest, value) = entry.split_at_checked(32)?;
        (Sha256::digest(value)[..] == *digest).then(|| value.to_vec())
    }

    /// Stores a value. A folder that cannot be written only costs the next run some time.
    pub fn put(&self, kind: &str, key: &str, value: &[u8]) {
        if let Some(path) = self.path(kind, key)
            && let Err(error) = write(&path, value)
        {
            log::warn!("cannot write {}: {error}", path.display());
        }
    }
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
