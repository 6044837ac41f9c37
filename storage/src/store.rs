//! One model's folder in a store.
//!
//! ```text
//! versions/0000000007   a manifest; the highest number is the published version
//! drafts/…             a manifest that is not published; the highest number is the draft
//! data/…-LENGTH.seg     segments
//! history/…             one record for each run
//! unpublished           what the next refresh may start from
//! state                 whether the model is checked out, paused or deleted
//! lock                   held by the one writer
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
pub(crate) const DRAFTS: &str = "drafts";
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
    _pin: Option<File>,
}

impl Version {
    /// For a writer, whose files no cleanup can touch.
    pub fn unpinned(manifest: Manifest, files: &Arc<Files>) -> Self {
        Self { manifest, files: Arc::clone(files), _pin: None }
    }
}

pub(crate) fn numbered(folder: &str, number: u64) -> String {
    format!("{folder}/{number:010}")
}

impl Store {
    /// Nothing is created until a writer needs it.
    pub fn new(root: &Path, model: &str) -> Self {
        Self { folder: root.join(model) }
    }

    /// The names of the models that have a folder under `root`.
    pub fn models(root: &Path) -> Result<Vec<String>> {
        let mut names = Self { folder: root.to_owned() }.list("")?;
        names.retain(|name| tidemill_model::check_name(name).is_ok() && root.join(name).join(HISTORY).is_dir());
        Ok(names)
    }

    /// The folder of the server's own files, which no model can be named as.
    pub fn of_server(root: &Path) -> Self {
        Self::new(root, ".server")
    }

    pub fn name(&self) -> String {
        self.folder.file_name().unwrap_or_default().to_string_lossy().into_owned()
    }

    pub fn root(&self) -> &Path {
        self.folder.parent().unwrap_or(&self.folder)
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

    pub(crate) fn numbers(&self, folder: &str) -> Result<Vec<u64>> {
        let mut numbers: Vec<u64> = self.list(folder)?.iter().filter_map(|name| name.parse().ok()).collect();
        numbers.sort_unstable();
        Ok(numbers)
    }

    /// The numbers of the kept versions, oldest first.
    pub fn versions(&self) -> Result<Vec<u64>> {
        self.numbers(VERSIONS)
    }

    pub fn draft_number(&self) -> Result<Option<u64>> {
        Ok(self.numbers(DRAFTS)?.pop())
    }

    /// The published version, if there is one.
    pub fn latest(&self) -> Result<Option<Version>> {
        self.newest(VERSIONS)
    }

    pub fn draft(&self) -> Result<Option<Version>> {
        self.newest(DRAFTS)
    }

    fn newest(&self, folder: &str) -> Result<Option<Version>> {
        let mut missed = None;
        while let Some(number) = self.numbers(folder)?.pop() {
            match self.open(folder, number)? {
                Some(version) => return Ok(Some(version)),
                None if missed == Some(number) => {
                    return Err(damaged(self.place(&numbered(folder, number)), "it cannot be opened"));
                }
                // Newer versions landed, and this one was cleaned up, since the listing.
                None => missed = Some(number),
            }
        }
        Ok(None)
    }

    pub fn version(&self, number: u64) -> Result<Option<Version>> {
        self.open(VERSIONS, number)
    }

    /// Version `number`, or else the published one. It is an error if the store does not keep it.
    pub fn kept(&self, number: Option<u64>) -> Result<Version> {
        let Some(number) = number else { return self.latest()?.ok_or_else(|| self.unrefreshed()) };
        self.version(number)?.map_or_else(|| Err(self.not_kept(&format!("version {number}"))?), Ok)
    }

    /// The error for asking for a version that has been cleaned up, or never was.
    pub fn not_kept(&self, what: &str) -> Result<Error> {
        let kept: Vec<String> = self.versions()?.iter().map(u64::to_string).collect();
        Ok(if kept.is_empty() {
            self.unrefreshed()
        } else {
            Error::model(format!("there is no {what}; the store keeps {}", kept.join(", ")))
        })
    }

    fn open(&self, folder: &str, number: u64) -> Result<Option<Version>> {
        let key = numbered(folder, number);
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
        Ok(Some(Version { manifest, files: self.files(), _pin: Some(pin) }))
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
