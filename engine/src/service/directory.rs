//! What the service knows of each published model without loading it.

use std::collections::HashMap;
use std::sync::Arc;

use chrono::{DateTime, Utc};
use parking_lot::Mutex;
use tidemill_model::{Model, Result};
use tidemill_storage::manifest::{Manifest, Partition, Publication, Table};

use crate::Store;

pub(super) struct Entry {
    pub version: u64,
    pub created_at: DateTime<Utc>,
    pub model: Arc<Model>,
    pub publication: Publication,
    pub rows: u64,
    pub bytes: u64,
    /// For each stored table: its bytes, and those of them that an ordinary refresh may write again.
    pub sizes: HashMap<String, (u64, u64)>,
}

impl Entry {
    fn of(manifest: Manifest) -> Self {
        let rewritten = |table: &Table| {
            let open = table
                .partitions
                .iter()
                .filter(|partition| !table.is_archive(&partition.span) && table.definition.watermark.is_none());
            open.map(Partition::bytes).sum()
        };
        let sizes =
            manifest.tables.iter().map(|(name, table)| (name.clone(), (table.bytes(), rewritten(table)))).collect();
        let (rows, bytes) = (manifest.rows(), manifest.bytes());
        Self {
            version: manifest.number,
            created_at: manifest.created_at,
            model: manifest.model,
            publication: manifest.publication,
            rows,
            bytes,
            sizes,
        }
    }
}

pub(super) struct Directory {
    store: Store,
    known: Mutex<HashMap<String, Arc<Entry>>>,
}

impl Directory {
    pub fn new(store: &Store) -> Self {
        Self { store: store.clone(), known: Mutex::default() }
    }

    /// The model as it is published now, by whichever process.
    pub fn entry(&self, name: &str) -> Result<Option<Arc<Entry>>> {
        self.entry_in(name, &self.store.files_of(name).lagging())
    }

    /// As [`Self::entry`], for a job, which must not miss a version of a moment ago.
    pub fn current(&self, name: &str) -> Result<Option<Arc<Entry>>> {
        self.entry_in(name, &self.store.files_of(name))
    }

    fn entry_in(&self, name: &str, files: &tidemill_storage::Store) -> Result<Option<Arc<Entry>>> {
        let Some(latest) = files.versions()?.pop() else { return Ok(None) };
        if let Some(known) = self.known.lock().get(name).filter(|known| known.version == latest) {
            return Ok(Some(Arc::clone(known)));
        }
        let entry = files.latest()?.map(|version| Arc::new(Entry::of(version.manifest)));
        self.known.lock().extend(entry.clone().map(|entry| (name.to_owned(), entry)));
        Ok(entry)
    }

    /// The last that could be read of a model.
    pub fn last_known(&self, name: &str) -> Option<Arc<Entry>> {
        self.entry(name).unwrap_or_else(|_| self.known.lock().get(name).cloned())
    }
}
