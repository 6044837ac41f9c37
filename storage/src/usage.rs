//! What a server did, and for whom: a line of JSON for each event, in two files that take turns.

use std::fs::File;
use std::io::Write;

use chrono::{DateTime, Utc};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tidemill_model::Result;

use crate::{Store, envelope};

const CURRENT: &str = "usage";
const EARLIER: &str = "usage.earlier";
const FILE_BYTES_MAX: u64 = 8 << 20;

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Usage {
    pub at: DateTime<Utc>,
    pub model: String,
    /// `load`, `unload`, `query` or `refresh`.
    pub event: String,
    pub user: Option<String>,
    pub seconds: Option<f64>,
    pub rows: Option<u64>,
    pub bytes: Option<u64>,
    pub succeeded: bool,
}

#[derive(Debug)]
pub struct UsageLog {
    store: Store,
    /// With its length.
    file: Mutex<Option<(File, u64)>>,
}

impl UsageLog {
    pub fn new(server: &Store) -> Self {
        Self { store: server.clone(), file: Mutex::default() }
    }

    /// A full disk costs the line, and not the work that it tells of.
    pub fn append(&self, usage: &Usage) {
        let (Ok(mut line), mut open) = (envelope::line(usage), self.file.lock()) else { return };
        line.push(b'\n');
        let path = || self.store.folder().join(CURRENT);
        // Another server on the store may have turned the files over already.
        if open.take_if(|(_, len)| *len > FILE_BYTES_MAX).is_some()
            && path().metadata().is_ok_and(|found| found.len() > FILE_BYTES_MAX)
        {
            drop(std::fs::rename(path(), self.store.folder().join(EARLIER)));
        }
        if open.is_none() {
            let file = File::options().append(true).create(true).open(path());
            *open = file.and_then(|file| file.metadata().map(|found| (file, found.len()))).ok();
        }
        if let Some((file, len)) = &mut *open {
            *len += line.len() as u64;
            drop(file.write_all(&line));
        }
    }
}

impl Store {
    /// Oldest first. A line that a crash cut short is left out.
    pub fn usage(&self) -> Result<Vec<Usage>> {
        let files = [self.get(EARLIER)?, self.get(CURRENT)?];
        let lines = files.iter().flatten().flat_map(|bytes| bytes.split(|byte| *byte == b'\n'));
        Ok(lines.filter_map(|line| serde_json::from_slice(line).ok()).collect())
    }
}
