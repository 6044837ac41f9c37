//! A record of each run, whether or not it made a version, which any process can read while the run is going.
//!
//! The process that runs it holds a lock on `ID.live`. An unfinished record without that lock was left by a crash.

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use tidemill_model::{Error, ErrorKind, Result};

use crate::medium::{Care, Lock, Standing};
use crate::store::{HISTORY, numbered};
use crate::{Store, envelope};

const RUNS_MAX: usize = 1000;
const BYTES_MAX: u64 = 32 << 20;
/// Sizes are added up once in this many runs.
const WEIGHED_EVERY: u64 = 16;
const MESSAGE_CHARS_MAX: usize = 4000;
const WARNINGS_MAX: usize = 200;

/// How far a run or one of its steps has come.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum RunStatus {
    /// It waits for its turn.
    #[default]
    Queued,
    /// It is under way.
    Running,
    /// It ended well, whether or not anything had changed.
    Succeeded,
    /// It published nothing; the error says why.
    Failed,
    /// It was stopped, and published nothing.
    Cancelled,
    /// Its definition was replaced or checked out, so it published nothing.
    Discarded,
}

impl RunStatus {
    /// The status that an outcome ends in.
    pub fn of<T>(outcome: &Result<T>) -> Self {
        match outcome.as_ref().map_err(Error::kind) {
            Ok(_) => Self::Succeeded,
            Err(ErrorKind::Cancelled) => Self::Cancelled,
            Err(ErrorKind::Discarded) => Self::Discarded,
            Err(_) => Self::Failed,
        }
    }

    /// Its name in lower case.
    pub fn word(self) -> &'static str {
        ["queued", "running", "succeeded", "failed", "cancelled", "discarded"][self as usize]
    }

    /// Whether it is neither queued nor running.
    pub fn is_over(self) -> bool {
        !matches!(self, Self::Queued | Self::Running)
    }
}

/// One refresh, draft, repair, rollback or restore.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Run {
    /// The model's name.
    pub model: String,
    /// Counts up within the model.
    pub id: u64,
    /// `refresh`, `draft`, `repair`, `rollback` or `restore`.
    pub kind: String,
    /// How far it has come.
    pub status: RunStatus,
    /// Who ran it.
    pub user: String,
    /// The schedule that it is a run of.
    pub schedule: Option<String>,
    /// When it began, or was queued.
    pub started_at: DateTime<Utc>,
    /// How long it has run.
    pub seconds: f64,
    /// The version that it published.
    pub version: Option<u64>,
    /// In the order that they began.
    pub steps: Vec<RunStep>,
    /// Those of its steps too.
    pub warnings: Vec<String>,
    /// Why it did not succeed.
    pub error: Option<String>,
}

/// The work on one table, check or script.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct RunStep {
    /// Its name in the model.
    pub name: String,
    /// `source` or `transform` for a table; `check` or `script`.
    pub step: String,
    /// How far it has come.
    pub status: RunStatus,
    /// Such as `full`, `incremental` or `skipped`.
    pub action: String,
    /// Why it was done so.
    pub reason: String,
    /// Rows read from the source, computed, or exported.
    pub rows: u64,
    /// Partitions that were added, dropped or given other rows.
    pub partitions_changed: u64,
    /// How long it has run.
    pub seconds: f64,
    /// What the user should know of it.
    pub warnings: Vec<String>,
}

impl RunStep {
    /// `None` for a step without rows.
    pub fn rows_per_second(&self) -> Option<u64> {
        (self.rows > 0 && self.seconds > 0.0).then(|| (self.rows as f64 / self.seconds) as u64)
    }
}

/// The band of a duration: 0 under 10 minutes, 1 up to 30, 2 up to 90, and 3 beyond.
pub fn duration_band(seconds: f64) -> usize {
    usize::from(seconds >= 600.0) + usize::from(seconds > 1800.0) + usize::from(seconds > 5400.0)
}

fn shorten(messages: &mut Vec<String>) {
    messages.truncate(WARNINGS_MAX);
    messages.iter_mut().for_each(|message| message.truncate(message.floor_char_boundary(MESSAGE_CHARS_MAX)));
}

/// A run's claim on its record.
#[derive(Debug)]
pub struct Recording {
    store: Store,
    pub id: u64,
    _live: Box<dyn Lock>,
}

fn key(id: u64) -> String {
    numbered(HISTORY, id)
}

fn live_key(id: u64) -> String {
    key(id) + ".live"
}

impl Store {
    /// The newest `limit` runs, oldest first.
    pub fn history(&self, limit: usize) -> Result<Vec<Run>> {
        let ids = self.numbers(HISTORY)?;
        let readers = if self.root().is_remote() { 16 } else { 1 };
        let runs =
            crate::parallel::map(&ids[ids.len().saturating_sub(limit)..], readers, &Default::default(), |id, _| {
                self.run(*id)
            })?;
        Ok(runs.into_iter().flatten().collect())
    }

    /// A record that cannot be read shows as a failed run of kind `unknown`, whose error names the file.
    pub fn run(&self, id: u64) -> Result<Option<Run>> {
        let read = || -> Result<Option<Run>> {
            let unknown = |error: Error| Run {
                model: self.name(),
                id,
                kind: "unknown".to_owned(),
                status: RunStatus::Failed,
                error: Some(error.to_string()),
                ..Run::default()
            };
            Ok(self
                .get(&key(id))?
                .map(|bytes| envelope::open(&bytes, 0, &self.place(&key(id))).unwrap_or_else(unknown)))
        };
        let is_abandoned = |run: &Run| match self.medium().standing(&self.key(&live_key(id))) {
            Ok(Standing::Abandoned) => true,
            Ok(Standing::Absent) => run.status == RunStatus::Running,
            _ => false,
        };
        match read()? {
            // It may have ended between the reading and the test of its lock.
            Some(run) if !run.status.is_over() && is_abandoned(&run) => Ok(read()?.map(interrupted)),
            run => Ok(run),
        }
    }

    /// Claims a new record, or the queued one `id`.
    pub fn record(&self, id: Option<u64>) -> Result<Recording> {
        let mut next = id;
        loop {
            let taken = || {
                self.list(HISTORY)
                    .map(|names| names.iter().filter_map(|name| name.split('.').next()?.parse().ok()).max())
            };
            let wanted = next.take().map_or_else(|| taken().map(|last| last.unwrap_or(0) + 1), Ok)?;
            let Some(live) = self.medium().try_lock(&self.key(&live_key(wanted)), true)? else { continue };
            if Some(wanted) == id || self.get(&key(wanted))?.is_none() {
                return Ok(Recording { store: self.clone(), id: wanted, _live: live });
            }
            self.delete(&live_key(wanted))?;
        }
    }

    /// Forgets the oldest runs.
    fn trim_history(&self, newest: u64) -> Result<()> {
        let (mut bytes, names) = (0, self.list(HISTORY)?);
        for (age, name) in names.iter().rev().enumerate() {
            let key = format!("{HISTORY}/{name}");
            if newest.is_multiple_of(WEIGHED_EVERY) {
                bytes += self.path(&key).and_then(|path| path.metadata().ok()).map_or(0, |found| found.len());
            }
            if age >= RUNS_MAX || (age > 0 && bytes > BYTES_MAX) {
                self.delete(&key)?;
            }
        }
        Ok(())
    }
}

fn interrupted(mut run: Run) -> Run {
    if !run.status.is_over() {
        (run.status, run.error) = (RunStatus::Failed, Some("its process ended before it did".to_owned()));
        run.steps.iter_mut().filter(|step| !step.status.is_over()).for_each(|step| step.status = RunStatus::Failed);
    }
    run
}

impl Recording {
    pub fn save(&self, run: &Run) -> Result<()> {
        let mut run = Run { model: self.store.name(), id: self.id, ..run.clone() };
        run.error.iter_mut().for_each(|error| error.truncate(error.floor_char_boundary(MESSAGE_CHARS_MAX)));
        shorten(&mut run.warnings);
        run.steps.iter_mut().for_each(|step| shorten(&mut step.warnings));
        self.store.put(&key(self.id), envelope::seal(&[envelope::line(&run)?]), Care::None)
    }

    /// Saves the run and gives up the claim. One that is still queued stays so, for a server to take up again.
    pub fn finish(&self, run: &Run) -> Result<()> {
        self.save(run)?;
        self.store.delete(&live_key(self.id))?;
        self.store.trim_history(self.id)
    }
}
