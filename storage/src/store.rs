//! One model's folder in a store.
//!
//! ```text
//! versions/0000000007   a manifest; the highest number is the published version
//! data/…-LENGTH.seg     segments
//! history/…             one record for each run
//! unpublished           what the next refresh may start from
//! lock                  held by the one writer
//! ```

use std::collections::BTreeSet;
use std::fs::File;
use std::io::ErrorKind::NotFound;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::Bytes;
use chrono::{DateTime, Utc};

use object_store::local::LocalFileSystem;
use object_store::{ObjectStore, ObjectStoreExt};
use serde::{Deserialize, Serialize};
use tidemill_model::{Error, Result};

use crate::Files;
use crate::envelope::{self, damaged};
use crate::manifest::{self, Manifest};
use crate::parallel::block_on;

pub(crate) const VERSIONS: &str = "versions";
pub(crate) const DATA: &str = "data";
pub(crate) const HISTORY: &str = "history";

/// The first line of a manifest: all that cleanup needs.
#[derive(Serialize, Deserialize)]
pub(crate) struct Summary {
    pub created_at: DateTime<Utc>,
    pub files: BTreeSet<String>,
}

#[derive(Debug, Clone)]
pub struct Store {
    folder: PathBuf,
}

/// A version that stays whole for as long as this value lives, whatever any process cleans up.
#[derive(Debug)]
pub struct Version {
    pub manifest: Manifest,
    pub files: Arc<Files>,
    /// A shared lock on the manifest, which cleanup tests.
    _pin: File,
}

pub(crate) fn version_key(number: u64) -> String {
    format!("{VERSIONS}/{number:010}")
}

impl Store {
    /// Nothing is created until a writer needs it.
    pub fn new(root: &Path, model: &str) -> Self {
        Self { folder: root.join(model) }
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    pub(crate) fn place(&self, key: &str) -> String {
        self.folder.join(key).display().to_string()
    }

    pub(crate) fn failed<E: std::fmt::Display>(&self, key: &str) -> impl Fn(E) -> Error {
        move |error| Error::io(self.place(key), error)
    }

    pub(crate) fn objects(&self) -> Result<impl ObjectStore> {
        LocalFileSystem::new_with_prefix(&self.folder).map_err(self.failed(""))
    }

    pub(crate) fn get(&self, key: &str) -> Result<Option<Bytes>> {
        if !self.folder.exists() {
            return Ok(None);
        }
        let objects = self.objects()?;
        match block_on(async { objects.get(&key.into()).await?.bytes().await }) {
            Ok(bytes) => Ok(Some(bytes)),
            Err(object_store::Error::NotFound { .. }) => Ok(None),
            Err(error) => Err(self.failed(key)(error)),
        }
    }

    /// The names in a folder, in order. Unlike object_store's listing, this shows half-written files too.
    pub(crate) fn list(&self, folder: &str) -> Result<Vec<String>> {
        let entries = match std::fs::read_dir(self.folder.join(folder)) {
            Err(error) if error.kind() == NotFound => return Ok(Vec::new()),
            entries => entries.map_err(self.failed(folder))?,
        };
        let names = entries.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned()));
        let mut names = names.collect::<std::io::Result<Vec<_>>>().map_err(self.failed(folder))?;
        names.sort_unstable();
        Ok(names)
    }

    /// The numbers of the kept versions, oldest first.
    pub fn versions(&self) -> Result<Vec<u64>> {
        Ok(self.list(VERSIONS)?.iter().filter_map(|name| name.parse().ok()).collect())
    }

    /// The published version, if there is one.
    pub fn latest(&self) -> Result<Option<Version>> {
        let mut missed = None;
        while let Some(number) = self.versions()?.pop() {
            match self.version(number)? {
                Some(version) => return Ok(Some(version)),
                None if missed == Some(number) => {
                    return Err(damaged(self.place(&version_key(number)), "it cannot be opened"));
                }
                // Newer versions landed, and this one was cleaned up, since the listing.
                None => missed = Some(number),
            }
        }
        Ok(None)
    }

    pub fn version(&self, number: u64) -> Result<Option<Version>> {
        let key = version_key(number);
        let pin = match File::open(self.folder.join(&key)) {
            Err(error) if error.kind() == NotFound => return Ok(None),
            pin => pin.map_err(self.failed(&key))?,
        };
        pin.lock_shared().map_err(self.failed(&key))?;
        // Reading by name, after the lock, shows that cleanup did not get there first.
        let Some(bytes) = self.get(&key)? else { return Ok(None) };
        let place = format!("the manifest {}", self.place(&key));
        let manifest: Manifest = envelope::open(&bytes, 1, &place)?;
        manifest::check(&manifest.tables).map_err(|broken| damaged(&place, broken))?;
        if manifest.number != number {
            return Err(damaged(&place, format!("it holds version {}", manifest.number)));
        }
        Ok(Some(Version { manifest, files: self.files(), _pin: pin }))
    }

    /// The error for asking something of a model that has no version.
    pub fn unrefreshed(&self) -> Error {
        Error::model(format!(
            "{} holds no version of the model yet; run `tidemill refresh` first",
            self.folder.display()
        ))
    }

    pub fn files(&self) -> Arc<Files> {
        Arc::new(Files::new(self.folder.join(DATA)))
    }
}
