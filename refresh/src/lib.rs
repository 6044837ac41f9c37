//! Brings a model's stored tables level with their sources: plan, probe, load, commit.
//!
//! Everything here blocks, and belongs on a thread of its own.

mod compact;
mod dry_run;
mod edit;
mod guard;
mod keys;
mod load;
mod plan;
mod ranges;
mod rollback;
mod run;
mod stored;
mod table;
mod verify;
mod watermark;
mod window;
mod write;

use std::sync::Arc;

use chrono::{DateTime, NaiveDate, Utc};
use tidemill_model::calendar::DateRange;
use tidemill_model::{Cancel, Model};
use tidemill_sources::Context;
use tidemill_storage::Store;
use tidemill_storage::history::TableReport;

pub use dry_run::Step;
pub use verify::{Finding, Status, Verification};

/// Tells the time. It is passed in so that tests can move it.
pub type Clock = Arc<dyn Fn() -> DateTime<Utc> + Send + Sync>;

/// A model and the store that it is kept in.
#[derive(Clone)]
pub struct Refresher {
    pub model: Model,
    pub store: Store,
    pub context: Context,
    pub clock: Clock,
}

/// How much a refresh reads.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Load {
    /// Adds rows and, by key, updates them.
    #[default]
    Incremental,
    /// On a watermark table, only adds rows.
    Quick,
    /// Reads everything again.
    Full,
}

/// What a refresh is doing.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub enum Event<'a> {
    /// Another writer holds the model, and this one waits for it.
    Waiting,
    /// Work on a table begins.
    Table(&'a str),
    /// This many more partitions of the current table are to be loaded.
    PartitionsPlanned(usize),
    /// This many more have been loaded.
    PartitionsLoaded(usize),
    /// This many more rows have been read.
    Rows(usize),
    /// Something that the user should know, though the run goes on.
    Warning(&'a str),
}

/// Receives [`Event`]s, from any thread.
pub type Progress = Arc<dyn Fn(Event<'_>) + Send + Sync>;

/// What to refresh, and how. The default is an incremental refresh of every table, as of today.
#[derive(Clone, Default)]
pub struct RefreshOptions {
    /// How much to read.
    pub load: Load,
    /// If any of `tables`, `tags` and `sources` is given, only the tables that match one of them are refreshed.
    pub tables: Vec<String>,
    /// See `tables`.
    pub tags: Vec<String>,
    /// See `tables`.
    pub sources: Vec<String>,
    /// The day to take for today. It may not lie in the future.
    pub as_of: Option<NaiveDate>,
    /// Reload the partitions that these days touch, and no others.
    pub range: Option<DateRange>,
    /// Go on even if archived rows are lost.
    pub discard_archive: bool,
    /// Stops the refresh, and leaves the published version as it is.
    pub cancel: Cancel,
    /// Told what the refresh is doing.
    pub progress: Option<Progress>,
}

impl RefreshOptions {
    fn tell(&self, event: Event<'_>) {
        self.progress.iter().for_each(|progress| progress(event.clone()));
    }
}

/// What a refresh did.
#[derive(Debug, Clone, Default, PartialEq)]
#[non_exhaustive]
pub struct RefreshReport {
    /// The version that it published, or `None` if nothing had changed.
    pub version: Option<u64>,
    /// One entry for each table that was refreshed.
    pub tables: Vec<TableReport>,
    /// Every [`Event::Warning`].
    pub warnings: Vec<String>,
}
