//! Where a store's files lie: in a folder, or in object storage. A key is a path with `/`, below the store's root.

mod bucket;
mod cache;
mod disk;
mod lease;
mod watched;

use std::fmt::Debug;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::Bytes;
use object_store::PutPayload;
use tidemill_model::Result;

pub use self::bucket::{BucketOptions, client};
pub use self::watched::{Operation, Watcher};

/// What must hold of a file once it has been put. It always appears whole.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Care {
    /// A power cut may lose it.
    None,
    /// It survives if a later manifest does.
    Data,
    /// It survives.
    Durable,
    /// It survives, and only its owner may read it.
    Private,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Standing {
    Absent,
    Held,
    /// Its holder has ended, or has not been heard from.
    Abandoned,
}

/// A lock, which ends when this is dropped or its process ends.
pub trait Lock: Debug + Send + Sync {
    /// Fails if another process has taken it over.
    fn confirm(&self) -> Result<()> {
        Ok(())
    }

    /// Whether its last holder may still be running.
    fn was_taken_over(&self) -> bool {
        false
    }
}

impl Lock for File {}

pub(crate) trait Medium: Debug + Send + Sync {
    /// The path or URL of a key.
    fn place(&self, key: &str) -> String;
    /// With `may_lag`, here and below, the answer may be a second old.
    fn get(&self, key: &str, may_lag: bool) -> Result<Option<Bytes>>;
    /// The names of the files and folders in a folder, half-written ones too.
    fn list(&self, folder: &str, may_lag: bool) -> Result<Vec<String>>;

    fn put(&self, key: &str, bytes: PutPayload, care: Care) -> Result<()>;
    /// Puts a file durably, after all [`Care::Data`] in the folder `after`, unless there is one. Returns whether it did.
    fn create(&self, key: &str, bytes: Bytes, after: &str) -> Result<bool>;
    fn delete(&self, key: &str) -> Result<()>;
    /// A local file with the content of one that never changes.
    fn open(&self, key: &str) -> Result<Option<File>>;
    /// `None` if it is held, or with `is_new` if it has ever been.
    fn try_lock(&self, key: &str, is_new: bool) -> Result<Option<Box<dyn Lock>>>;
    fn standing(&self, key: &str) -> Result<Standing>;

    /// Puts a file that is locked, and held `old` then. Returns false if another process has changed it all the same.
    fn replace(&self, key: &str, _old: Option<&Bytes>, new: Bytes, care: Care) -> Result<bool> {
        self.put(key, new.into(), care).map(|()| true)
    }

    /// Whether a writer that has lost its lock may still commit a version with this file.
    fn is_young(&self, _key: &str) -> Result<bool> {
        Ok(false)
    }

    /// The next [`Self::open`] fetches the file anew.
    fn distrust(&self, _key: &str) {}

    /// The root, if it is on a disk. Only there can a reader pin a version, or a file be appended to.
    fn folder(&self) -> Option<&Path> {
        None
    }
}

/// A store: the files of its models and of its servers.
#[derive(Debug, Clone)]
pub struct Root(pub(crate) Arc<dyn Medium>);

impl Root {
    pub fn folder(folder: PathBuf) -> Self {
        Self(Arc::new(disk::Disk(folder)))
    }

    /// `url` is like `s3://BUCKET/FOLDER`.
    pub fn bucket(url: &str, options: &BucketOptions) -> Result<Self> {
        Ok(Self(Arc::new(bucket::Bucket::new(url, options)?)))
    }

    /// This store with `watcher` asked before and after each operation.
    pub fn watched(self, watcher: Watcher) -> Self {
        Self(Arc::new(watched::Watched { medium: self.0, watcher }))
    }

    pub fn is_remote(&self) -> bool {
        self.0.folder().is_none()
    }

    pub fn is_same(&self, other: &Self) -> bool {
        let real = |root: &Self| root.0.folder().and_then(|folder| folder.canonicalize().ok());
        self.to_string() == other.to_string() || real(self).is_some_and(|own| Some(own) == real(other))
    }
}

impl std::fmt::Display for Root {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(self.0.place("").trim_end_matches('/'))
    }
}
