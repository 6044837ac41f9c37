//! A record of each refresh and rollback, whether or not it made a version.

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use tidemill_model::Result;

use crate::store::HISTORY;
use crate::{Store, Writer, envelope};

const RUNS_MAX: usize = 1000;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Run {
    pub id: u64,
    /// `refresh`, `rollback` or `repair`.
    pub kind: String,
    /// `succeeded`, `failed` or `cancelled`.
    pub status: String,
    pub started_at: DateTime<Utc>,
    pub seconds: f64,
    /// The version that the run published.
    pub version: Option<u64>,
    pub tables: Vec<TableReport>,
    pub warnings: Vec<String>,
    pub error: Option<String>,
}

/// What a refresh did to one table.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct TableReport {
    /// The table's name in the model.
    pub table_name: String,
    /// `full`, `incremental`, `quick`, `range`, `repair`, `direct` or `skipped`.
    pub action: String,
    /// Why the table was read as it was.
    pub reason: String,
    /// Data rows fetched from the source.
    pub rows_read: u64,
    /// Partitions that were added, dropped or given other rows.
    pub partitions_changed: u64,
    /// The time spent on this table.
    pub seconds: f64,
}

impl Store {
    fn run_ids(&self) -> Result<Vec<u64>> {
        Ok(self.list(HISTORY)?.iter().filter_map(|name| name.parse().ok()).collect())
    }

    /// Oldest first. A record that cannot be read shows as a run of kind `unknown` whose error names the file.
    pub fn history(&self) -> Result<Vec<Run>> {
        let mut runs = Vec::new();
        for id in self.run_ids()? {
            let Some(bytes) = self.get(&key(id))? else { continue };
            runs.push(envelope::open(&bytes, 0, &self.place(&key(id))).unwrap_or_else(|error| Run {
                id,
                kind: "unknown".to_owned(),
                status: "unknown".to_owned(),
                started_at: DateTime::UNIX_EPOCH,
                seconds: 0.0,
                version: None,
                tables: Vec::new(),
                warnings: Vec::new(),
                error: Some(error.to_string()),
            }));
        }
        Ok(runs)
    }
}

fn key(id: u64) -> String {
    format!("{HISTORY}/{id:010}")
}

impl Writer {
    /// Gives `run` the next id, stores it, and forgets the oldest runs.
    pub fn record(&self, mut run: Run) -> Result<()> {
        let ids = self.store.run_ids()?;
        run.id = ids.last().map_or(1, |last| last + 1);
        self.store.put(&key(run.id), envelope::seal(&[envelope::line(&run)?]))?;
        ids.iter().rev().skip(RUNS_MAX - 1).try_for_each(|id| self.store.delete(&key(*id)))
    }
}
