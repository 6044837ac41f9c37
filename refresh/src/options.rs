//! What a refresh is asked for, and what it tells.

use std::sync::Arc;

use chrono::NaiveDate;
use tidemill_model::calendar::DateRange;
use tidemill_model::{Cancel, Configuration, Error, ErrorKind, Load, Model, Result, suggestion};
use tidemill_storage::history::{Run, RunStep};

/// What a refresh is doing. Several tables are worked on at once, so the counts are of the whole run.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub enum Event<'a> {
    /// Another writer holds the model, and this one waits for it.
    Waiting,
    /// Work on a table, check or script begins.
    Started(&'a str),
    /// That work has ended.
    Finished(&'a str),
    /// This many more partitions are to be loaded.
    PartitionsPlanned(usize),
    /// This many more have been loaded.
    PartitionsLoaded(usize),
    /// This many more rows have been read or computed.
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
    /// If any of `tables`, `tags`, `sources` and `scripts` is given, only what matches one of them is processed,
    /// with the tables that it uses and the derived tables that use those.
    pub tables: Vec<String>,
    /// See `tables`.
    pub tags: Vec<String>,
    /// See `tables`.
    pub sources: Vec<String>,
    /// See `tables`.
    pub scripts: Vec<String>,
    /// Leave out what the chosen tables use and are used by.
    pub no_deps: bool,
    /// Refresh the rows with these values in `company_column`, and keep all others.
    pub companies: Vec<String>,
    /// Read no source.
    pub transform_only: bool,
    /// Compute no derived table, and run no script.
    pub load_only: bool,
    /// Read no table that is stored already.
    pub skip_loaded: bool,
    /// An unreachable source keeps its old rows, with a warning.
    pub skip_offline_sources: bool,
    /// In place of the model's limit.
    pub max_parallel_reads: Option<usize>,
    /// In place of the model's limit.
    pub max_parallel_writes: Option<usize>,
    /// A configuration of the model, whose choices are added to these.
    pub configuration: Option<String>,
    /// A schedule of the model, whose choices are added to these and whose credentials are used.
    pub schedule: Option<String>,
    /// Go by the published definition, and not by the model file.
    pub published: bool,
    /// Keep the result as the draft, unless the model has no version yet.
    pub no_publish: bool,
    /// The day to take for today. It may not lie in the future.
    pub as_of: Option<NaiveDate>,
    /// Reload the partitions that these days touch, and no others.
    pub range: Option<DateRange>,
    /// Go on even if archived rows are lost.
    pub discard_archive: bool,
    /// The name in the history. By default, the login that the process runs under.
    pub user: Option<String>,
    /// Stops the refresh, and leaves the published version as it is.
    pub cancel: Cancel,
    /// Told what the refresh is doing.
    pub progress: Option<Progress>,
}

macro_rules! shared_keys {
    ($($key:ident)*) => {
        impl RefreshOptions {
            pub(crate) fn choice(&self) -> Configuration {
                Configuration { $($key: self.$key.clone(),)* }
            }

            /// These options with the choices of `choice` in place of their own.
            pub fn choosing(&self, choice: Configuration) -> Self {
                Self { $($key: choice.$key,)* ..self.clone() }
            }
        }
    };
}

shared_keys!(load tables tags sources scripts companies no_deps transform_only load_only skip_offline_sources max_parallel_reads max_parallel_writes);

impl RefreshOptions {
    pub(crate) fn tell(&self, event: Event<'_>) {
        self.progress.iter().for_each(|progress| progress(event.clone()));
    }

    pub(crate) fn user(&self) -> String {
        self.user.clone().unwrap_or_else(tidemill_storage::state::process_user)
    }

    /// Whether nothing but the default refresh is asked for.
    pub(crate) fn is_plain(&self) -> bool {
        self.choice() == Configuration::default()
            && (self.as_of, self.range, &self.configuration, &self.schedule) == (None, None, &None, &None)
    }

    /// The tables that a run with these options may process.
    pub fn reach(&self, model: &Model) -> Vec<String> {
        let Ok(graph) = model.check() else { return Vec::new() };
        let reached = graph.reach(crate::choice::chosen(model, &graph, self, None), |node| &node.used_by);
        reached
            .into_iter()
            .map(|at| &graph.nodes[at])
            .filter(|node| node.kind.is_table())
            .map(|node| node.name.clone())
            .collect()
    }

    /// These options with the choices of their schedule and configuration, checked against `model`.
    pub fn resolved(&self, model: &Model) -> Result<Self> {
        let mut choice = model.choice(self.choice(), self.configuration.as_ref())?;
        if let Some(name) = &self.schedule {
            let schedule = model.schedules.get(name).ok_or_else(|| {
                let hint = suggestion(name, model.schedules.keys().map(String::as_str));
                Error::new(ErrorKind::NotFound, format!("the model has no schedule `{name}`: {hint}"))
            })?;
            choice = model.choice(choice.adding(&schedule.into()), schedule.configuration.as_ref())?;
        }
        if self.range.is_some() && !choice.companies.is_empty() {
            return Err(Error::model("give either --range or --company"));
        }
        Ok(self.choosing(choice))
    }
}

/// What a refresh did to one table.
#[derive(Debug, Clone, Default, PartialEq)]
#[non_exhaustive]
pub struct TableReport {
    /// The table's name in the model.
    pub table_name: String,
    /// `full`, `incremental`, `quick`, `range`, `company`, `repair`, `transform`, `direct`, `offline` or `skipped`.
    pub action: String,
    /// Why the table was processed as it was.
    pub reason: String,
    /// Data rows fetched from the source.
    pub rows_read: u64,
    /// Partitions that were added, dropped or given other rows.
    pub partitions_changed: u64,
    /// The time spent on this table.
    pub seconds: f64,
}

/// What a refresh did.
#[derive(Debug, Clone, Default, PartialEq)]
#[non_exhaustive]
pub struct RefreshReport {
    /// The version that it published, or `None` if nothing had changed or it made a draft.
    pub version: Option<u64>,
    /// One entry for each table that was processed, in the model's order.
    pub tables: Vec<TableReport>,
    /// Every [`Event::Warning`].
    pub warnings: Vec<String>,
    /// Its record in the history, which also has its checks and scripts.
    pub run: Run,
}

impl RefreshReport {
    pub(crate) fn new(run: Run, model: &Model) -> Self {
        let report = |name: &String| {
            let is_own = |step: &&RunStep| step.name == *name && ["source", "transform"].contains(&step.step.as_str());
            let steps: Vec<&RunStep> = run.steps.iter().filter(is_own).collect();
            let main = steps.iter().find(|step| step.action != "skipped").or(steps.first())?;
            Some(TableReport {
                table_name: name.clone(),
                action: main.action.clone(),
                reason: main.reason.clone(),
                rows_read: steps.iter().filter(|step| step.step == "source").map(|step| step.rows).sum(),
                partitions_changed: steps.iter().map(|step| step.partitions_changed).sum(),
                seconds: steps.iter().map(|step| step.seconds).sum(),
            })
        };
        Self {
            version: run.version,
            tables: model.tables.keys().filter_map(report).collect(),
            warnings: run.warnings.clone(),
            run,
        }
    }
}
