//! The one writer of a model: data files first, then the manifest that makes them a version.

use std::collections::HashMap;
use std::fs::{File, TryLockError};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use arrow::buffer::Buffer;
use bytes::Bytes;

use object_store::{ObjectStoreExt, PutPayload};
use tidemill_model::{Cancel, Error, ErrorKind, Result};

use crate::encoding::ALIGNMENT;
use crate::files::{new_name, stored_len};
use crate::manifest::{self, Blob, Deleted, Manifest, Segment, Tables, Unpublished};
use crate::parallel::block_on;
use crate::row_id::checksum;
use crate::store::{DATA, HISTORY, Summary, VERSIONS, version_key};
use crate::{Files, Store, envelope};

/// A smaller segment waits in memory to share a file, since syncing costs by the file more than by the byte.
const OWN_FILE_BYTES_MIN: usize = 4 << 20;
const HELD_BYTES_MAX: usize = 32 << 20;
const SHARED_FILE_BYTES_MAX: u64 = 16 << 20;
/// A shared file whose live share falls below this has its segments moved, so that it can go.
const LIVE_PERCENT_MIN: u64 = 85;
const UNPUBLISHED: &str = "unpublished";

/// Lends a buffer to `Bytes` without a copy.
pub(crate) struct Part(pub Buffer);

impl AsRef<[u8]> for Part {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

pub struct Writer {
    pub(crate) store: Store,
    pub files: Arc<Files>,
    held_bytes: AtomicUsize,
    _lock: File,
}

impl Store {
    /// Takes the model's writer lock. If another writer has it, calls `on_wait` once and waits.
    pub fn writer(&self, cancel: &Cancel, on_wait: impl FnOnce()) -> Result<Writer> {
        if !self.folder().join(HISTORY).is_dir() {
            for folder in [DATA, VERSIONS, HISTORY] {
                std::fs::create_dir_all(self.folder().join(folder)).map_err(self.failed(folder))?;
            }
            self.sync("")?;
            // The folders above may be closed to us, and then are not ours to have made.
            ["..", "../.."].into_iter().for_each(|above| drop(self.sync(above)));
        }
        let lock = File::create(self.folder().join("lock")).map_err(self.failed("lock"))?;
        let mut on_wait = Some(on_wait);
        while let Err(error) = lock.try_lock() {
            let TryLockError::WouldBlock = error else { return Err(self.failed("lock")(error)) };
            on_wait.take().into_iter().for_each(|on_wait| on_wait());
            cancel.sleep(Duration::from_millis(20))?;
        }
        Ok(Writer { store: self.clone(), files: self.files(), held_bytes: AtomicUsize::new(0), _lock: lock })
    }

    /// object_store's local store leaves syncing to its caller.
    fn sync(&self, key: &str) -> Result<()> {
        let path = self.folder().join(key);
        if cfg!(windows) && path.is_dir() {
            return Ok(());
        }
        File::options()
            .read(true)
            .write(cfg!(windows))
            .open(path)
            .and_then(|file| file.sync_all())
            .map_err(self.failed(key))
    }

    pub(crate) fn put(&self, key: &str, payload: impl Into<PutPayload>) -> Result<()> {
        block_on(self.objects()?.put(&key.into(), payload.into())).map(drop).map_err(self.failed(key))
    }

    pub(crate) fn delete(&self, key: &str) -> Result<()> {
        match std::fs::remove_file(self.folder().join(key)) {
            Err(error) if error.kind() != std::io::ErrorKind::NotFound => Err(self.failed(key)(error)),
            _ => Ok(()),
        }
    }
}

impl Writer {
    pub fn store(&self) -> &Store {
        &self.store
    }

    fn write_file(&self, parts: Vec<Buffer>) -> Result<String> {
        let name = new_name(parts.iter().map(Buffer::len).sum());
        let key = format!("{DATA}/{name}");
        self.store.put(&key, parts.into_iter().map(|part| Bytes::from_owner(Part(part))).collect::<PutPayload>())?;
        self.store.sync(&key)?;
        Ok(name)
    }

    /// Takes a segment's bytes. They can be read at once, and are in a file after [`Self::settle`].
    pub fn keep(&self, bytes: Buffer) -> Result<Blob> {
        let len = bytes.len();
        if len < OWN_FILE_BYTES_MIN && self.held_bytes.load(Ordering::Relaxed) < HELD_BYTES_MAX {
            self.held_bytes.fetch_add(len, Ordering::Relaxed);
            return Ok(self.files.hold(bytes));
        }
        Ok(Blob { file: self.write_file(vec![bytes])?, offset: 0, len: len as u64 })
    }

    /// Records all of a segment's deleted rows, which are in order.
    pub fn keep_deleted(&self, mut rows: Vec<u32>) -> Result<Deleted> {
        rows.shrink_to_fit();
        let (count, bytes) = (rows.len() as u32, Buffer::from_vec(rows));
        Ok(Deleted { rows: count, checksum: checksum(&bytes), blob: self.keep(bytes)? })
    }

    /// Puts the segments that are still in memory into files.
    pub fn settle<'a>(&self, segments: impl Iterator<Item = &'a mut Segment>) -> Result<()> {
        self.pack(segments.flat_map(Segment::blobs_mut).filter(|blob| stored_len(&blob.file).is_none()))
    }

    /// Whether so much waits in memory that it should be settled before more is written.
    pub fn is_crowded(&self) -> bool {
        self.held_bytes.load(Ordering::Relaxed) > HELD_BYTES_MAX / 4
    }

    /// Forgets what is still in memory. Every segment that is wanted must have been settled.
    pub fn release(&self) {
        self.files.forget_all();
        self.held_bytes.store(0, Ordering::Relaxed);
    }

    /// Settles all segments of a version to come, and moves those that keep mostly dead files alive.
    pub fn settle_version(&self, tables: &mut Tables) -> Result<()> {
        let mut live = HashMap::<String, u64>::new();
        for blob in tables.values().flat_map(manifest::Table::segments).flat_map(Segment::blobs) {
            *live.entry(blob.file.clone()).or_default() += blob.len.next_multiple_of(ALIGNMENT as u64);
        }
        let blobs = tables.values_mut().flat_map(manifest::Table::segments_mut).flat_map(Segment::blobs_mut);
        // A damaged file stays where it is: it is for `verify` to report, and need not fail this refresh.
        self.pack(blobs.filter(|blob| {
            stored_len(&blob.file)
                .is_none_or(|len| live[&blob.file] * 100 < len * LIVE_PERCENT_MIN && self.files.read(blob).is_ok())
        }))
    }

    fn pack<'a>(&self, blobs: impl Iterator<Item = &'a mut Blob>) -> Result<()> {
        let mut blobs = blobs.peekable();
        while blobs.peek().is_some() {
            let (mut members, mut parts, mut len) = (Vec::new(), Vec::new(), 0);
            while let Some(blob) = blobs.next_if(|_| len < SHARED_FILE_BYTES_MAX) {
                let padded = blob.len.next_multiple_of(ALIGNMENT as u64);
                parts.extend([self.files.read(blob)?, vec![0_u8; (padded - blob.len) as usize].into()]);
                members.push((blob, len));
                len += padded;
            }
            let file = self.write_file(parts)?;
            for (blob, offset) in members {
                if stored_len(&blob.file).is_none() {
                    self.files.forget(&blob.file);
                    self.held_bytes.fetch_sub(blob.len as usize, Ordering::Relaxed);
                }
                *blob = Blob { file: file.clone(), offset, len: blob.len };
            }
        }
        Ok(())
    }

    /// Publishes `manifest`, durably and all at once, unless its number is taken.
    pub fn commit(&self, manifest: &Manifest) -> Result<()> {
        manifest::check(&manifest.tables).map_err(Error::bug)?;
        let store = &self.store;
        let summary = Summary { created_at: manifest.created_at, files: manifest::files_of(&manifest.tables) };
        let (staged, key) = (format!("{VERSIONS}/staged"), version_key(manifest.number));
        store.sync(DATA)?;
        // The number must never name a file whose bytes are not yet on disk.
        store.put(&staged, envelope::seal(&[envelope::line(&summary)?, envelope::line(manifest)?]))?;
        store.sync(&staged)?;
        match block_on(store.objects()?.copy_if_not_exists(&staged.as_str().into(), &key.as_str().into())) {
            Err(object_store::Error::AlreadyExists { .. }) => Err(Error::new(
                ErrorKind::Conflict,
                format!("another writer made {} first; run again", store.place(&key)),
            )),
            linked => linked.map_err(store.failed(&key)).and_then(|()| store.sync(VERSIONS)),
        }
    }

    /// What an earlier refresh of version `base` left. Losing it only costs work, so damage is ignored.
    pub fn unpublished(&self, base: u64) -> Result<Unpublished> {
        let saved =
            self.store.get(UNPUBLISHED)?.and_then(|bytes| envelope::open::<Unpublished>(&bytes, 0, UNPUBLISHED).ok());
        let is_sound =
            |saved: &Unpublished| manifest::check(&saved.checked).and(manifest::check(&saved.interrupted)).is_ok();
        Ok(saved
            .filter(|saved| saved.base == base && is_sound(saved))
            .unwrap_or(Unpublished { base, ..Unpublished::default() }))
    }

    pub fn save_unpublished(&self, unpublished: &Unpublished) -> Result<()> {
        if unpublished.is_empty() {
            return self.store.delete(UNPUBLISHED);
        }
        self.store.put(UNPUBLISHED, envelope::seal(&[envelope::line(unpublished)?]))
    }
}
