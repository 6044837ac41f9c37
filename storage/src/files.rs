//! The bytes of data files: mapped from disk, or held in memory until a writer packs them into a file.

use std::collections::HashMap;
use std::fs::File;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering};

use arrow::buffer::Buffer;
use bytes::Bytes;
use memmap2::Mmap;
use parking_lot::Mutex;
use tidemill_model::{Error, Result};

use crate::envelope::damaged;
use crate::manifest::Blob;

/// A data file's name ends in its length, so that a cut file is known before it is mapped.
pub(crate) fn new_name(len: usize) -> String {
    format!("{}-{len}.seg", uuid::Uuid::new_v4().simple())
}

/// `None` for a blob that is still in memory.
pub(crate) fn stored_len(name: &str) -> Option<u64> {
    let (id, len) = name.strip_suffix(".seg")?.split_once('-')?;
    len.parse().ok().filter(|_| id.bytes().all(|byte| byte.is_ascii_hexdigit()))
}

/// Lends a buffer to `Bytes` without a copy.
pub(crate) struct Part(pub Buffer);

impl AsRef<[u8]> for Part {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

#[derive(Debug, Default)]
pub struct Files {
    folder: PathBuf,
    open: Mutex<HashMap<String, Buffer>>,
    held_count: AtomicU64,
}

impl Files {
    pub(crate) fn new(folder: PathBuf) -> Self {
        Self { folder, ..Self::default() }
    }

    pub(crate) fn damaged(&self, blob: &Blob, cause: impl std::fmt::Display) -> Error {
        let place = format!("the segment file {}", self.folder.join(&blob.file).display());
        damaged(place, format!("{cause}. Run `tidemill verify --repair` to reload it, or `tidemill rollback`"))
    }

    /// Keeps `bytes` in memory under a name of their own.
    pub fn hold(&self, bytes: Buffer) -> Blob {
        let file = format!("memory {}", self.held_count.fetch_add(1, Ordering::Relaxed));
        let blob = Blob { file, offset: 0, len: bytes.len() as u64 };
        self.open.lock().insert(blob.file.clone(), bytes);
        blob
    }

    /// Returns whether it was held.
    pub(crate) fn forget(&self, file: &str) -> bool {
        self.open.lock().remove(file).is_some()
    }

    /// Unmaps the files that no reader uses, so that what was read does not add up in a long refresh.
    pub fn unmap(&self) {
        self.open.lock().retain(|name, _| stored_len(name).is_none());
    }

    pub(crate) fn read(&self, blob: &Blob) -> Result<Buffer> {
        let mut open = self.open.lock();
        if !open.contains_key(&blob.file) {
            open.insert(blob.file.clone(), self.map(blob)?);
        }
        slice(&open[&blob.file], blob.offset, blob.len).ok_or_else(|| self.damaged(blob, "a segment lies past its end"))
    }

    #[allow(unsafe_code)]
    fn map(&self, blob: &Blob) -> Result<Buffer> {
        let path = self.folder.join(&blob.file);
        let failed = |error: std::io::Error| match error.kind() {
            std::io::ErrorKind::NotFound => self.damaged(blob, "it is missing"),
            _ => Error::io(path.display(), error),
        };
        let file = File::open(&path).map_err(failed)?;
        let len = file.metadata().map_err(failed)?.len();
        if Some(len) != stored_len(&blob.file) {
            return Err(self.damaged(blob, format!("it holds {len} bytes, which is not the length in its name")));
        }
        // SAFETY: a data file is written once, under a new name, and is never changed or cut afterwards.
        // Cleanup only unlinks it, which leaves a mapping whole.
        let map = unsafe { Mmap::map(&file) }.map_err(failed)?;
        Ok(Bytes::from_owner(map).into())
    }
}

pub(crate) fn slice(bytes: &Buffer, offset: u64, len: u64) -> Option<Buffer> {
    (offset.checked_add(len)? <= bytes.len() as u64).then(|| bytes.slice_with_length(offset as usize, len as usize))
}
