//! What a server did, and for whom: a line of JSON for each event, in two files that take turns.
//! Object storage cannot append, so there the lines wait in memory, and go into a file each minute.

use std::fs::File;
use std::io::Write;

use chrono::{DateTime, TimeDelta, Utc};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tidemill_model::Result;

use crate::{Store, envelope};

const CURRENT: &str = "usage";
const EARLIER: &str = "usage.earlier";
const BATCHES: &str = "usages";
const BATCHES_MAX: usize = 200;
const BATCH_TIME: TimeDelta = TimeDelta::minutes(1);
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
    /// The lines that wait, and the time of the first.
    waiting: Mutex<(Vec<u8>, DateTime<Utc>)>,
}

impl UsageLog {
    pub fn new(server: &Store) -> Self {
        Self { store: server.clone(), file: Mutex::default(), waiting: Mutex::default() }
    }

    /// A full disk costs the line, and not the work that it tells of.
    pub fn append(&self, usage: &Usage) {
        let (Ok(mut line), mut open) = (envelope::line(usage), self.file.lock()) else { return };
        line.push(b'\n');
        let Some(path) = self.store.path(CURRENT) else {
            let (lines, since) = &mut *self.waiting.lock();
            *since = if lines.is_empty() { usage.at } else { *since };
            if lines.len() < FILE_BYTES_MAX as usize {
                lines.extend(line);
            }
            return;
        };
        // Another server on the store may have turned the files over already.
        if open.take_if(|(_, len)| *len > FILE_BYTES_MAX).is_some()
            && path.metadata().is_ok_and(|found| found.len() > FILE_BYTES_MAX)
        {
            drop(std::fs::rename(&path, path.with_file_name(EARLIER)));
        }
        if open.is_none() {
            let file = File::options().append(true).create(true).open(path);
            *open = file.and_then(|file| file.metadata().map(|found| (file, found.len()))).ok();
        }
        if let Some((file, len)) = &mut *open {
            *len += line.len() as u64;
            drop(file.write_all(&line));
        }
    }

    /// Stores the lines that wait, if they have for long enough by `now`.
    pub fn flush(&self, now: DateTime<Utc>) -> Result<()> {
        let lines = match &mut *self.waiting.lock() {
            (lines, since) if !lines.is_empty() && now - *since >= BATCH_TIME => (std::mem::take(lines), *since),
            _ => return Ok(()),
        };
        let name = format!("{}-{}", lines.1.timestamp(), uuid::Uuid::new_v4().simple());
        self.store.put(&format!("{BATCHES}/{name}"), lines.0, crate::medium::Care::None)?;
        self.store
            .list(BATCHES)?
            .iter()
            .rev()
            .skip(BATCHES_MAX)
            .try_for_each(|name| self.store.delete(&format!("{BATCHES}/{name}")))
    }
}

impl Store {
    /// Oldest first. A line that a crash cut short is left out.
    pub fn usage(&self) -> Result<Vec<Usage>> {
        let batches = self.list(BATCHES)?.into_iter().map(|name| format!("{BATCHES}/{name}"));
        let keys = Vec::from_iter([EARLIER, CURRENT].map(str::to_owned).into_iter().chain(batches));
        let files = crate::parallel::map(&keys, 8, &Default::default(), |key, _| self.get(key))?;
        let lines = files.iter().flatten().flat_map(|bytes| bytes.split(|byte| *byte == b'\n'));
        Ok(lines.filter_map(|line| serde_json::from_slice(line).ok()).collect())
    }
}
