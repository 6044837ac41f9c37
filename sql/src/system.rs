//! The tables of the schema `system`, whose rows are made when a query reads them.

use std::sync::Arc;

use async_trait::async_trait;
use chrono::NaiveDate;
use chrono_tz::Tz;
use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::catalog::{MemTable, SchemaProvider, Session, TableProvider};
use datafusion::common::Result;
use datafusion::logical_expr::{Expr, TableType};
use datafusion::physical_plan::ExecutionPlan;
use tidemill_model::window::Span;
use tidemill_storage::history::{Run, RunStep};
use tidemill_storage::manifest::Partition;
use tidemill_storage::{Columns, Store, Version};

use crate::error::external;

pub(crate) const SCHEMA: &str = "system";
pub(crate) const NAMES: [&str; 6] = ["partitions", "versions", "history", "history_steps", "all_history", "usage"];

/// Who asks, where a server decides what each may see.
pub trait Caller: Send + Sync {
    fn name(&self) -> &str;
    fn may_read(&self, model: &str) -> bool;
    fn administers(&self, model: &str) -> bool;
}

/// Carries the caller in a query's configuration.
pub(crate) struct Asking(pub Arc<dyn Caller>);

#[derive(Debug, Clone)]
pub(crate) struct System {
    pub store: Store,
    pub version: Option<Arc<Version>>,
    pub zone: Tz,
}

struct Listed<'a> {
    table: &'a str,
    mode: &'static str,
    span: Span,
    /// `None` for live rows.
    stored: Option<&'a Partition>,
}

type Made = tidemill_model::Result<RecordBatch>;

fn joined<S: AsRef<str>>(parts: impl IntoIterator<Item = S>) -> Option<String> {
    let parts: Vec<S> = parts.into_iter().collect();
    (!parts.is_empty()).then(|| parts.iter().map(S::as_ref).collect::<Vec<_>>().join(" | "))
}

/// The rows of `system.history`.
pub fn history(runs: &[Run], zone: Tz) -> Made {
    let summary = |step: &RunStep| format!("{}: {} ({})", step.name, step.action, step.reason);
    Columns::of(runs)
        .count("run_id", |run| run.id)
        .text("kind", |run| &run.kind)
        .text("status", |run| run.status.word())
        .instant("started_at", zone, |run| Some(run.started_at))
        .figure("seconds", |run| run.seconds)
        .count("version", |run| run.version)
        .count("rows_read", |run| {
            run.steps.iter().filter(|step| step.step == "source").map(|step| step.rows).sum::<u64>()
        })
        .count("partitions_changed", |run| run.steps.iter().map(|step| step.partitions_changed).sum::<u64>())
        .text("model", |run| &run.model)
        .text("run_by", |run| &run.user)
        .some_text("schedule", |run| run.schedule.as_ref())
        .some_text("tables", |run| joined(run.steps.iter().map(summary)))
        .some_text("warnings", |run| joined(&run.warnings))
        .some_text("error", |run| run.error.as_ref())
        .batch()
}

/// The rows of `system.history_steps`.
pub fn history_steps(runs: &[Run]) -> Made {
    let steps: Vec<_> = runs.iter().flat_map(|run| run.steps.iter().map(move |step| (run, step))).collect();
    Columns::of(&steps)
        .text("model", |(run, _)| &run.model)
        .count("run_id", |(run, _)| run.id)
        .text("name", |(_, step)| &step.name)
        .text("step", |(_, step)| &step.step)
        .text("status", |(_, step)| step.status.word())
        .text("action", |(_, step)| &step.action)
        .text("reason", |(_, step)| &step.reason)
        .count("row_count", |(_, step)| step.rows)
        .count("rows_per_second", |(_, step)| step.rows_per_second())
        .count("partitions_changed", |(_, step)| step.partitions_changed)
        .figure("seconds", |(_, step)| step.seconds)
        .some_text("warnings", |(_, step)| joined(&step.warnings))
        .batch()
}

/// The rows of `system.partitions`.
pub fn partitions(version: Option<&Version>, zone: Tz) -> Made {
    let mut rows = Vec::new();
    for (name, table) in version.iter().flat_map(|version| &version.manifest.tables) {
        for partition in table.partitions.iter().filter(|partition| partition.is_listed()) {
            let mode = if table.is_archive(&partition.span) { "archive" } else { "import" };
            rows.push(Listed { table: name, mode, span: partition.span, stored: Some(partition) });
        }
        let span = table.window.map_or(Span::All, |window| Span::Future(window.import_end));
        rows.extend(table.definition.has_live_rows().then_some(Listed {
            table: name,
            mode: "live",
            span,
            stored: None,
        }));
    }
    Columns::of(&rows)
        .text("table_name", |row| row.table)
        .text("name", |row| row.stored.map_or_else(|| "live".to_owned(), |_| row.span.to_string()))
        .text("mode", |row| row.mode)
        .day("range_start", |row| Some(row.span.dates()?.start))
        .day("range_end", |row| Some(row.span.dates()?.end).filter(|end| *end < NaiveDate::MAX))
        .count("row_count", |row| row.stored.map(Partition::rows))
        .count("bytes", |row| row.stored.map(Partition::bytes))
        .instant("refreshed_at", zone, |row| Some(row.stored?.refreshed_at))
        .batch()
}

/// What `read` gives, unless only the columns are wanted.
fn rows<T>(wanted: bool, read: impl FnOnce() -> tidemill_model::Result<Vec<T>>) -> tidemill_model::Result<Vec<T>> {
    if wanted { read() } else { Ok(Vec::new()) }
}

impl System {
    fn make(&self, name: &str, has_rows: bool, caller: Option<&dyn Caller>) -> Made {
        let (store, zone) = (&self.store, self.zone);
        match name {
            "partitions" => partitions(self.version.as_deref().filter(|_| has_rows), zone),
            "history" => history(&rows(has_rows, || store.history(usize::MAX))?, zone),
            "history_steps" => history_steps(&rows(has_rows, || store.history(usize::MAX))?),
            "all_history" => {
                let mut runs = Vec::new();
                for model in rows(has_rows, || Store::models(store.root()))? {
                    if caller.is_none_or(|caller| caller.may_read(&model)) {
                        runs.extend(Store::new(store.root(), &model).history(usize::MAX)?);
                    }
                }
                runs.sort_by_key(|run| run.started_at);
                history(&runs, zone)
            }
            "versions" => {
                let kept = rows(has_rows, || store.versions())?;
                let manifests: Vec<_> =
                    kept.iter().filter_map(|number| Some(store.version(*number).ok()??.manifest)).collect();
                Columns::of(&manifests)
                    .count("version", |manifest| manifest.number)
                    .instant("created_at", zone, |manifest| Some(manifest.created_at))
                    .truth("published", |manifest| Some(&manifest.number) == kept.last())
                    .count("restores", |manifest| manifest.restores)
                    .count("definition_since", |manifest| manifest.publication.since)
                    .text("definition_by", |manifest| &manifest.publication.by)
                    .count("row_count", |manifest| manifest.rows())
                    .count("bytes", |manifest| manifest.bytes())
                    .batch()
            }
            _ => {
                let mut events = rows(has_rows, || Store::of_server(store.root()).usage())?;
                events.retain(|event| {
                    caller.is_none_or(|caller| {
                        event.user.as_deref() == Some(caller.name()) || caller.administers(&event.model)
                    })
                });
                Columns::of(&events)
                    .instant("happened_at", zone, |event| Some(event.at))
                    .text("model", |event| &event.model)
                    .text("event", |event| &event.event)
                    .some_text("user_name", |event| event.user.as_ref())
                    .truth("succeeded", |event| event.succeeded)
                    .figure("milliseconds", |event| event.seconds.map(|seconds| seconds * 1000.0))
                    .count("row_count", |event| event.rows)
                    .count("bytes", |event| event.bytes)
                    .batch()
            }
        }
    }
}

#[derive(Debug)]
struct SystemTable {
    system: System,
    name: String,
    schema: SchemaRef,
}

#[async_trait]
impl TableProvider for SystemTable {
    fn schema(&self) -> SchemaRef {
        Arc::clone(&self.schema)
    }

    fn table_type(&self) -> TableType {
        TableType::Base
    }

    async fn scan(
        &self,
        state: &dyn Session,
        projection: Option<&Vec<usize>>,
        filters: &[Expr],
        limit: Option<usize>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let asking = state.config().get_extension::<Asking>();
        let batch = self.system.make(&self.name, true, asking.as_ref().map(|asking| &*asking.0)).map_err(external)?;
        MemTable::try_new(batch.schema(), vec![vec![batch]])?.scan(state, projection, filters, limit).await
    }
}

#[async_trait]
impl SchemaProvider for System {
    fn table_names(&self) -> Vec<String> {
        NAMES.map(str::to_owned).into()
    }

    fn table_exist(&self, name: &str) -> bool {
        NAMES.contains(&name)
    }

    async fn table(&self, name: &str) -> Result<Option<Arc<dyn TableProvider>>> {
        if !self.table_exist(name) {
            return Ok(None);
        }
        let schema = self.make(name, false, None).map_err(external)?.schema();
        Ok(Some(Arc::new(SystemTable { system: self.clone(), name: name.to_owned(), schema })))
    }
}
